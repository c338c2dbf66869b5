"""The probes that run inside the examined Python: `python -c SOURCE NAME [ARGUMENT]` prints one line of JSON.

That Python may be as old as 3.8 and may lack Octavo, so this file stands alone, on the standard library.
"""

from __future__ import annotations

import sys

sys.path[:] = [folder for folder in sys.path if folder]  # A torch/ in the current folder is not the installed one.

import importlib  # noqa: E402
import importlib.metadata  # noqa: E402
import importlib.util  # noqa: E402
import json  # noqa: E402
import os  # noqa: E402
import platform  # noqa: E402
import re  # noqa: E402
import shutil  # noqa: E402
import sysconfig  # noqa: E402
from pathlib import Path  # noqa: E402
from typing import Any  # noqa: E402

SHARED_OBJECT = re.compile(r"\.so(\.\d+)*$")


def packages() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for distribution in importlib.metadata.distributions():
        try:
            metadata = distribution.metadata
            name = re.sub(r"[-_.]+", "-", metadata["Name"]).lower()
            if name not in found:
                needs = [text for text in metadata.get_all("Requires-Dist") or () if re.match(r"torch(?![\w.-])", text)]
                files = shared_objects(distribution, name)
                found[name] = {"version": metadata["Version"], "torch": needs, "files": files}
        except Exception:  # An interrupted installation leaves metadata in any state.
            continue
    return {
        "python": " ".join(sys.version.split()),
        "platform": platform.platform(),
        "libc": "-".join(platform.libc_ver()),
        "executable": os.path.realpath(sys.executable),
        "python_headers": Path(sysconfig.get_paths()["include"], "Python.h").exists(),
        "packages": found,
    }


def shared_objects(distribution: importlib.metadata.Distribution, name: str) -> list[str]:
    listed = (line.partition(",")[0] for line in (distribution.read_text("RECORD") or "").splitlines())
    paths = [str(distribution.locate_file(path)) for path in listed if SHARED_OBJECT.search(path)]
    is_editable = '"editable": true' in (distribution.read_text("direct_url.json") or "")
    if is_editable or distribution.read_text("RECORD") is None:  # Then no list holds what the build made.
        for module in (distribution.read_text("top_level.txt") or name.replace("-", "_")).split():
            spec = importlib.util.find_spec(module) if module.isidentifier() else None
            if spec is not None:
                paths += [
                    str(path) for root in spec.submodule_search_locations or () for path in Path(root).rglob("*.so")
                ]
                paths += [spec.origin] if SHARED_OBJECT.search(spec.origin or "") and spec.origin else []
    return paths


def torch() -> dict[str, Any] | None:
    if importlib.util.find_spec("torch") is None:
        return None
    module = importlib.import_module("torch")
    is_available = module.cuda.is_available()
    hip = getattr(module.version, "hip", None)
    devices = [module.cuda.get_device_properties(index) for index in range(module.cuda.device_count() * is_available)]
    return {
        "version": str(module.__version__),
        "debug": module.version.debug,
        "cuda": module.version.cuda,
        "hip": hip,
        "cxx11_abi": module.compiled_with_cxx11_abi(),
        "architectures": getattr(module._C, "_cuda_getArchFlags", str)(),
        "available": is_available,
        "cudnn": module.backends.cudnn.version() if is_available else None,
        "gpus": [
            [gpu.name, gpu.gcnArchName.partition(":")[0] if hip else f"{gpu.major}.{gpu.minor}", gpu.total_memory >> 20]
            for gpu in devices
        ],
    }


def octavo() -> str | None:
    return str(importlib.import_module("octavo").__version__) if importlib.util.find_spec("octavo") else None


def dependency(name: str) -> None:
    importlib.import_module(name)


def kernels() -> str:
    """Load the kernels and run their self-test, as a start does, but compile nothing."""
    build = importlib.import_module("octavo.backends.cpu.build")
    library = importlib.import_module("octavo.backends.cpu.library")

    def is_built(variant: object) -> bool:
        return bool((build.LIBRARIES / build.library_name(variant)).exists())

    has_compiler = shutil.which((os.environ.get("CC") or "cc").partition(" ")[0])
    if has_compiler and not (is_built(build.BASELINE) and is_built(library.supported_variants()[0])):
        return "not compiled yet; the first start does that"
    args = importlib.import_module("octavo.core.engine_args").EngineArgs(model="", backend="cpu")
    return str(importlib.import_module("octavo.backends.select").create_backend(args).describe().kernels)


if __name__ == "__main__":
    print("\n" + json.dumps({"answer": globals()[sys.argv[1]](*sys.argv[2:])}), flush=True)
    os._exit(0)  # A broken library may also crash or hang on its way out.
