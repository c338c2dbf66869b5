"""The families that the matrices run: every one in the registry, each by the tiny config of its `model_type`.

`make test` holds each to transformers, and runs it with every feature at once. Of the other matrices it runs only the
`REPRESENTATIVE` families, and the slow suite runs the rest.
"""

import pkgutil
from importlib import import_module

import pytest

from octavo.models.registry import all_families
from tests.support import tiny
from tests.support.tiny_deepseek import DEEPSEEK_CONFIGS, write_tiny_deepseek
from tests.support.tiny_models import TINY_CONFIGS, write_random_model, write_tiny_model

_MODULES = [import_module(f"{tiny.__name__}.{found.name}") for found in pkgutil.iter_modules(tiny.__path__)]
ENTRIES = {name: module for module in _MODULES for name in getattr(module, "CONFIGS", ())}
CONFIGS = TINY_CONFIGS | DEEPSEEK_CONFIGS | {name: module.CONFIGS[name] for name, module in ENTRIES.items()}
FAMILY_NAMES = [family.model_type for family in all_families()]
assert set(FAMILY_NAMES) <= set(CONFIGS), "each family needs a module in tests/support/tiny"

REPRESENTATIVE = {
    "deepseek_v32",
    "deepseek_v4",
    "gemma4_text",
    "granitemoe",
    "mistral",
    "qwen2_moe",
    "qwen3_5_text",
}
"""Between them they have every kind of product and of cache state."""


def cases(names=FAMILY_NAMES, quick=REPRESENTATIVE):
    """For `parametrize`, with all but the `quick` ones in the slow suite."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.full) for name in names]


def has_experts(name):
    return any(key in CONFIGS[name] for key in ("num_experts_per_tok", "top_k_experts"))


def write_family(folder, name, **changes):
    if entry := ENTRIES.get(name):
        config = CONFIGS[name] | changes
        return write_random_model(folder, name, config, entry.tensor_shapes(config), getattr(entry, "spread", None))
    return (write_tiny_deepseek if name in DEEPSEEK_CONFIGS else write_tiny_model)(folder, name, **changes)
