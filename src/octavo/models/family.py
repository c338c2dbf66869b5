"""What makes a model family: how to know its checkpoints, read their config, and build the model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from octavo.models.base import Builder, FamilyConfig, Model
from octavo.models.config_file import Settings
from octavo.models.storage import Conventions

Config = TypeVar("Config", bound=FamilyConfig)


@dataclass(frozen=True)
class Family(Generic[Config]):
    model_type: str
    architecture: str
    read_config: Callable[[Settings], Config]
    build: Callable[[Builder, Config], Model]
    conventions: Conventions = field(default_factory=Conventions)
