"""What makes a model family: how to know its checkpoints, read their config, and build the model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from octavo.checkpoint.heads import Tables
from octavo.checkpoint.text_names import is_of_a_tower, text_name, tower_name
from octavo.models.base import Builder, FamilyConfig, Model, MtpModel
from octavo.models.settings import Settings

Config = TypeVar("Config", bound=FamilyConfig)


@dataclass(frozen=True)
class Conventions:
    """The habits of a family's checkpoints that their configs do not state."""

    rename: Callable[[str], str] = str
    """Takes any spelling of a tensor's name to the one that the model asks for, and leaves that one as it is."""
    scale_name: Literal["weight_scale_inv", "scale"] = "weight_scale_inv"
    expert_dtype: Literal["fp8", "fp4"] = "fp8"
    """For quantised configs that lack the key."""
    float32_norms: bool = False
    overflows_float16: bool = False
    """Whether the activations of its models exceed that type's range."""
    tables: Tables = field(default_factory=Tables)
    transposed: tuple[str, ...] = ()
    """The endings of the weights that are stored [inputs, outputs]."""
    interleaved: tuple[str, ...] = ()
    """The endings of the fused experts' tensors in which the gate's rows and the other half's take turns."""

    def model_name(self, spelling: str) -> str:
        """`rename`, for a name that may also have a multimodal wrapper's prefix."""
        return tower_name(spelling) if is_of_a_tower(spelling) else self.rename(text_name(spelling))


@dataclass(frozen=True)
class Family(Generic[Config]):
    model_type: str
    architecture: str
    read_config: Callable[[Settings], Config]
    build: Callable[[Builder, Config], Model]
    conventions: Conventions = field(default_factory=Conventions)
    build_with_mtp: Callable[[Builder, Config], MtpModel] | None = None
    """The model with its multi-token prediction layer, which is built only for speculation."""
    has_mtp: Callable[[Config], bool] | None = None
    """For a family whose configs do not say so with `num_nextn_predict_layers`."""
    known_as: str = ""
    """What people call its models, for messages."""
