"""The supported families, those that plugins add, and how a config finds its own.

A plugin is a function that another package announces under an entry point. Each is called once in a process.
"""

import logging
import os
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from octavo.core.errors import StartupError
from octavo.models.family import Family
from octavo.models.settings import Settings

logger = logging.getLogger(__name__)

GROUP = "octavo.general_plugins"
_MODULES = (
    "deepseek_v3",
    "deepseek_v32",
    "deepseek_v4",
    "gemma2",
    "gemma3",
    "gemma4",
    "glm4_moe",
    "glm4_moe_lite",
    "glm_moe_dsa",
    "gpt2",
    "gpt_oss",
    "granite",
    "granitemoe",
    "granitemoehybrid",
    "llama",
    "minimax_m2",
    "ministral3",
    "mistral",
    "mistral4",
    "mixtral",
    "nemotron_h",
    "olmo2",
    "olmo3",
    "phi3",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_moe",
    "qwen3_next",
    "smollm3",
)
"""Each is named for its `model_type`, less any "_text". Only the one that a config names is imported at the start."""
_SAME_MATHEMATICS = {
    "gemma4_unified_text": "gemma4_text",
    "ministral": "mistral",
    "kimi_k2": "deepseek_v3",
    "qwen2_vl_text": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}
_SAME_ARCHITECTURE = {"MinistralForCausalLM": "MistralForCausalLM", "Gemma4UnifiedForCausalLM": "Gemma4ForCausalLM"}


@cache
def all_families() -> tuple[Family[Any], ...]:
    """The built-in ones that generate."""
    return tuple(map(_import_family, _MODULES))


@cache
def all_encoders() -> tuple[Family[Any], ...]:
    """The families that only pool."""
    from octavo.models.encoders import bert, modernbert

    return (*bert.FAMILIES, modernbert.FAMILY)


def plainly_named(settings: Settings) -> Family[Any] | None:
    """The usual case, which needs no search: the `model_type` and the sole architecture are one built-in family's."""
    model_type = settings.text("model_type", "")
    if (module := model_type.removesuffix("_text")) not in _MODULES or load_plugins():
        return None
    family = _import_family(module)
    is_named = family.model_type == model_type and settings.items("architectures", str) == [family.architecture]
    return family if is_named else None


def _import_family(module: str) -> Family[Any]:
    family: Family[Any] = import_module(f"octavo.models.families.{module}").FAMILY
    return family


def find_family(settings: Settings) -> Family[Any]:
    """`architectures` must be ours where it is given, since a classifier has the `model_type` of its generator."""
    if named := plainly_named(settings):
        return named
    architectures = settings.items("architectures", str)
    architectures += [_SAME_ARCHITECTURE[name] for name in architectures if name in _SAME_ARCHITECTURE]
    model_type = settings.text("model_type", "")
    families = (*load_plugins(), *all_families())
    computed_as = _SAME_MATHEMATICS.get(model_type, model_type)
    for family in families:
        if family.architecture in architectures or (not architectures and family.model_type == computed_as):
            return _of_model_type(model_type, family) if model_type and family in all_families() else family
    if not (architectures or model_type):
        raise StartupError("config.json names no architecture; set its model_type, or architectures.")
    name = architectures[0] if architectures else model_type
    known = ", ".join(dict.fromkeys(one.known_as or one.architecture for one in (*families, *all_encoders())))
    raise StartupError(f"Octavo does not support the architecture {name!r}; use one of these models: {known}.")


def _of_model_type(model_type: str, named: Family[Any]) -> Family[Any]:
    """transformers builds what `model_type` says, so where that differs from the architecture it decides."""
    for family in all_families():
        if family.model_type == _SAME_MATHEMATICS.get(model_type, model_type):
            return family
    raise StartupError(
        f"Octavo does not support the model_type {model_type!r}; if it computes just what {named.architecture} does, "
        f"""pass --hf-overrides '{{"model_type": "{named.model_type}"}}'."""
    )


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
    """Searches the files' bytes, so that a start with no plugin does not parse every package's metadata."""
    files = (file for folder in sys.path for file in Path(folder).glob("*-info/entry_points.txt"))
    try:
        return any(GROUP.encode() in file.read_bytes() for file in files)
    except OSError:
        return True
