"""Puts every variant of the CPU kernels in the wheel, so that running Octavo needs no compiler."""

import os
import runpy
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "octavo/backends/cpu"


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # a checkout compiles what it needs when it starts
            return
        build = runpy.run_path(str(Path(self.root, "src", PACKAGE, "build.py")))
        self._folder = tempfile.TemporaryDirectory()
        targets = {variant: Path(self._folder.name, build["library_name"](variant)) for variant in build["variants"]()}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(build["compile_library"], targets, targets.values()))
        build_data["force_include"].update({str(path): f"{PACKAGE}/lib/{path.name}" for path in targets.values()})
        build_data["pure_python"] = False
        build_data["tag"] = build["wheel_tag"]()

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if version != "editable":
            self._folder.cleanup()
