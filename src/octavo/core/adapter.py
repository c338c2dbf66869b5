"""A LoRA adapter once it is read. It never changes, and lasts as long as a name, a request or a plan refers to it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True, eq=False)
class WeightUpdate:
    """Adds `scale * b @ a` to a module's [outputs, inputs] weight. The arrays are on the host, of any float type."""

    a: Any
    """[lora_rank, inputs]"""
    b: Any
    """[outputs, lora_rank]"""
    scale: float


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str
    """For people only."""
    digest: str
    """A hash of the content. Adapters share cache blocks and a slot exactly when they share this."""
    updates: Mapping[str, WeightUpdate] = field(repr=False)
    """By the names in `ModelInfo.adapter_targets`."""
    changes_tower: bool = False
    """Whether its file also has updates for a vision tower, which are not applied."""
    head: Mapping[str, Any] = field(default_factory=dict, repr=False, kw_only=True)
    """The arrays that replace whole layers of a classifier's head, by the names in `ModelInfo.classifier_shapes`."""
