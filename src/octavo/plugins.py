"""What a plugin may import. docs/operations.md shows one."""

from octavo.core.model_config import ModelConfig
from octavo.models.base import Builder, Model
from octavo.models.config_file import Settings
from octavo.models.dense import DenseModel
from octavo.models.dense_config import read_dense_config
from octavo.models.family import Family
from octavo.models.plugins import Registry

__all__ = ["Builder", "DenseModel", "Family", "Model", "ModelConfig", "Registry", "Settings", "read_dense_config"]
