"""What a plugin may import. docs/operations.md and docs/tools-and-reasoning.md each show one."""

from octavo.core.model_config import ModelConfig
from octavo.models.base import Builder, Model
from octavo.models.config_file import Settings
from octavo.models.dense import DenseModel
from octavo.models.dense_config import read_dense_config
from octavo.models.family import Family
from octavo.models.plugins import Registry
from octavo.text.parsing.tool_formats import ArgumentTags, JsonCall, Layout, NamedCall, ToolFormat

__all__ = [
    "ArgumentTags",
    "Builder",
    "DenseModel",
    "Family",
    "JsonCall",
    "Layout",
    "Model",
    "ModelConfig",
    "NamedCall",
    "Registry",
    "Settings",
    "ToolFormat",
    "read_dense_config",
]
