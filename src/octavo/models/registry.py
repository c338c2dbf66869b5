"""The supported families, and how a config finds its own."""

from collections.abc import Callable
from dataclasses import dataclass

from octavo.core.errors import StartupError
from octavo.core.model_config import ModelConfig
from octavo.models import llama, mistral, qwen2, qwen3
from octavo.models.base import Builder, Model
from octavo.models.config_file import Settings
from octavo.models.dense import DenseModel


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    read_config: Callable[[Settings], ModelConfig]
    build: Callable[[Builder, ModelConfig], Model]


FAMILIES = (
    Family("llama", "LlamaForCausalLM", llama.read_config, DenseModel),
    Family("mistral", "MistralForCausalLM", mistral.read_config, DenseModel),
    Family("qwen2", "Qwen2ForCausalLM", qwen2.read_config, DenseModel),
    Family("qwen3", "Qwen3ForCausalLM", qwen3.read_config, DenseModel),
)


def find_family(settings: Settings) -> Family:
    """`architectures` decides where it is given, since a classifier has the same `model_type` as its generator."""
    architectures, model_type = settings.items("architectures", str), settings.text("model_type", "")
    for family in FAMILIES:
        if family.architecture in architectures or (not architectures and family.model_type == model_type):
            return family
    supported = ", ".join(family.architecture for family in FAMILIES)
    if not (architectures or model_type):
        raise StartupError(f"config.json names no architecture; set architectures to one of {supported}.")
    name = architectures[0] if architectures else model_type
    raise StartupError(f"Octavo does not support the architecture {name!r}; use one of {supported}.")
