"""General plugins: functions that other packages announce under an entry point, each called once in a process."""

import logging
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

from octavo.models.family import Family

logger = logging.getLogger(__name__)

GROUP = "octavo.general_plugins"


class Registry:
    """What a plugin's function is given."""

    def __init__(self) -> None:
        self.families: list[Family[Any]] = []

    def register_family(self, family: Family[Any]) -> None:
        """Serve checkpoints of the family's architecture, in place of any built-in family of that name."""
        if not isinstance(family, Family):
            raise TypeError(f"register_family takes a Family, not {type(family).__name__}.")
        self.families.append(family)


@cache
def load_plugins() -> tuple[Family[Any], ...]:
    """Run the plugins that VLLM_PLUGINS allows, and return their families. One that fails leaves none."""
    wanted = os.environ.get("VLLM_PLUGINS")
    names = None if wanted is None else {name.strip() for name in wanted.split(",")} - {""}
    if not (_any_installed() if names is None else names):
        return ()
    from importlib.metadata import entry_points

    found = entry_points(group=GROUP)
    for name in sorted((names or set()) - found.names):
        logger.warning("VLLM_PLUGINS names %r, but no such plugin is installed for Octavo.", name)
    families = []
    for entry in found:
        if names is not None and entry.name not in names:
            continue
        registry = Registry()
        try:
            entry.load()(registry)
        except (Exception, SystemExit) as error:
            logger.warning("Skipping the plugin %s (%s), which failed: %r", entry.name, entry.value, error)
        else:
            logger.info("Loaded the plugin %s (%s).", entry.name, entry.value)
            families += registry.families
    return tuple(families)


def _any_installed() -> bool:
    """A glance that spares most starts the parsing of every package's metadata."""
    files = (file for folder in sys.path for file in Path(folder).glob("*-info/entry_points.txt"))
    try:
        return any(GROUP.encode() in file.read_bytes() for file in files)
    except OSError:
        return True
