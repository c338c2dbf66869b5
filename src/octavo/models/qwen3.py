"""Qwen3: Qwen2 with a norm on each query and key head, and with biases only where the config asks."""

from dataclasses import replace

from octavo.core.model_config import ModelConfig
from octavo.models import qwen2
from octavo.models.config_file import Settings


def read_config(settings: Settings) -> ModelConfig:
    bias = settings.flag("attention_bias")
    config = qwen2.read_config(settings.with_defaults(head_dim=128))
    return replace(config, qk_norm=True, qkv_bias=bias, output_bias=bias)
