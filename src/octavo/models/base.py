"""What a model is, and what it may ask for while it is being built.

A model's constructor names each weight and cache state that it needs, says how it splits, and keeps the opaque handle
that it gets back. It never sees a file or an array, so one constructor serves to size, shard and run a model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol, runtime_checkable

from octavo.backends.base import SILU, Activation, Cache, DeviceBatch, Floats, Ints, Matrix, Rope, Stack, Vector
from octavo.backends.cache_formats import UNROTATED, Coding
from octavo.core.cache_layout import RecurrentState
from octavo.models.ops import Ops, Rows
from octavo.models.splits import Split, Units, User


class MlpNames(NamedTuple):
    """What a checkpoint calls the three projections of a gated MLP."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"

    def under(self, parent: str) -> "MlpNames":
        return MlpNames(f"{parent}.{self.gate}", f"{parent}.{self.up}", f"{parent}.{self.down}")


USUAL_MLP_NAMES = MlpNames()


@dataclass(frozen=True)
class SeparateExperts:
    """Each expert has three modules of its own, such as `{parent}.7.gate_proj`."""

    parent: str
    names: MlpNames = USUAL_MLP_NAMES

    def modules(self, expert: int) -> MlpNames:
        return self.names.under(f"{self.parent}.{expert}")


@dataclass(frozen=True)
class FusedExperts:
    """Two modules hold them all: [experts, 2 * width, hidden], the gate's rows first, and [experts, hidden, width]."""

    gate_up: str
    down: str


@dataclass(frozen=True)
class Experts:
    """A layer's routed experts."""

    layout: SeparateExperts | FusedExperts
    count: int
    per_token: int
    hidden: int
    width: int
    activation: Activation = SILU
    first: int = 0
    """The checkpoint's number for the first of them, where these are not all."""
    gated: bool = True
    """Without a gate, an expert has only `up` and `down`, and a fused `gate_up` has only `width` rows."""
    bias: bool = False
    """On every module. A fused one's is [experts, rows]."""

    @property
    def ids(self) -> range:
        return range(self.first, self.first + self.count)

    def modules(self, expert: int) -> MlpNames:
        """Fused experts get the names that separate ones would have, which are those that adapters use."""
        if isinstance(self.layout, SeparateExperts):
            return self.layout.modules(expert)
        block = self.layout.down.rpartition(".")[0].removesuffix(".experts")
        return SeparateExperts(f"{block}.experts").modules(expert)


class Role(Enum):
    """What `--quantization` has to know about a module."""

    TABLE = auto()
    """An embedding or a head."""
    VALUES = auto()
    """Attention's value projection."""
    MLP_OUTPUT = auto()


class Builder(Protocol):
    """Modules go by their checkpoint names, without the closing `.weight` or `.bias`. Sizes are the whole model's.

    A `split` of None leaves the weight or state undeclared, and the model is then refused on several tensor ranks.
    """

    def used_by(self, *users: User) -> "Builder":
        """A builder for what these parts of the pass use. On a pipeline stage that runs none, its handles are None."""

    def for_tower(self) -> "Builder":
        """A builder for a vision tower, on the first stage. Its weights take no adapters and no `--quantization`.

        What its splits cannot divide stays whole, so a tower rules out no layout.
        """

    def in_bulk(self) -> "Builder":
        """A builder for layers that take whole texts or pictures, and never a decoding step."""

    def count(self, units: Units) -> int:
        """How many of them this rank holds."""

    def matrix(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        split: Split | None = None,
        bias: bool = False,
        plain: bool = False,
        role: Role | None = None,
        activation: Activation | None = None,
    ) -> Matrix:
        """One or more modules, each with its number of outputs, stacked into one product.

        `plain` marks what quantised checkpoints are expected to leave as it was, such as embeddings and routers.
        Stack only modules that are stored alike: unlike ones have to be dequantised, which `projections` avoids.
        """

    def projections(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        split: Split | None = None,
        bias: bool = False,
        roles: Mapping[str, Role] | None = None,
    ) -> Sequence[Matrix]:
        """Modules with one input, in order, as few matrices as their formats allow."""

    def gated_matrix(
        self,
        gate: str,
        up: str,
        outputs: int,
        inputs: int,
        *,
        split: Split | None = None,
        bias: bool = False,
        activation: Activation = SILU,
    ) -> Matrix:
        """For `gated_linear`. The split is that of each half. One module may be both, with the gate's rows first."""

    def experts(self, experts: Experts, *, split: Split | None = None) -> tuple[Stack, Stack]:
        """The first matrices and the down projections, for `mix_experts`.

        The split is that of an expert's width. Under expert parallelism, or with biases, ranks take whole experts.
        """

    def grouped(self, module: str, groups: int, outputs: int, inputs: int, *, split: Split | None = None) -> Stack:
        """A [groups * outputs, inputs] module cut into one matrix a group, for `grouped_linear`.

        Ranks that share a group each take their own part of its inputs, so a `ByInputs` product must follow.
        """

    def absorbed(
        self, module: str, heads: int, key_dim: int, value_dim: int, latent: int, *, split: Split | None = None
    ) -> tuple[Stack, Stack]:
        """A [heads * (key_dim + value_dim), latent] module, dequantised and cut by head, for `grouped_linear`.

        The first stack has the keys' rows transposed, [latent, key_dim], so it takes a query into the latent space.
        The second has the values' rows as they are, [value_dim, latent].
        """

    def vector(self, module: str, size: int, *, split: Split | None = None, offset: float = 0) -> Vector:
        """The module's weight plus `offset`, which is added in float32."""

    def named_vector(self, name: str, shape: tuple[int, ...], *, split: Split | None = None) -> Vector:
        """The tensor with this full name, flattened, in float32 whatever `--dtype` says. Splits cut its first axis."""

    def named_matrix(self, name: str, outputs: int, inputs: int, *, split: Split | None = None) -> Matrix:
        """The tensor with this full name, in float32 whatever `--dtype` says."""

    def id_table(self, name: str, rows: int, columns: int, bound: int, *, split: Split | None = None) -> Matrix:
        """The integer tensor with this full name, for `embed`. Its values are checked to lie from 0 to `bound` - 1."""

    def unread(self, module: str, outputs: int, inputs: int) -> None:
        """A module that the model does without, but that an adapter may name."""

    def constant(self, values: Floats) -> Vector:
        """A vector that no checkpoint holds. Every rank has it."""

    def rope(self, inverse_frequencies: Floats, magnitude: float, axes: Ints | None = None) -> Rope: ...

    def state(
        self,
        name: str,
        values_per_entry: int,
        window: int | None,
        *,
        split: Split | None = None,
        coding: Coding = UNROTATED,
        tokens_per_entry: int = 1,
        float32: bool = False,
    ) -> int:
        """Declare something kept in the cache, under a name of its own, and return its index in `CacheLayout.places`.

        Its values are stored in the cache's type as `coding` says, unless `float32` is set.
        """

    def recurrent_state(self, name: str, size: RecurrentState) -> int:
        """Declare a recurrent op's state, and return its index in `SlotLayout.offsets`.

        A state goes with its heads, so `size` is the op's `state_size` for those that `count` gives this rank.
        """


class FamilyConfig(Protocol):
    """What every family's config tells the engine. The rest of it is the family's own business."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def max_context(self) -> int: ...

    @property
    def eos_token_ids(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> str | None: ...


class Model(Protocol):
    def forward(self, ops: Ops, cache: Cache, batch: DeviceBatch) -> Rows:
        """The final hidden rows of the batch's `output_rows`. It calls the same ops whatever the batch holds."""

    def logits(self, ops: Ops, hidden: Rows) -> Rows:
        """[rows, hidden] to [rows, vocabulary]."""

    def is_spare(self, tensor_name: str) -> bool:
        """Whether a checkpoint may hold this tensor although the model does not read it. MTP layers always may."""


class Layer(Protocol):
    def __call__(self, ops: Ops, x: Rows, cache: Cache, batch: DeviceBatch, *, is_last: bool) -> Rows:
        """The last layer returns only the batch's `output_rows`."""


@runtime_checkable
class LayeredModel(Model, Protocol):
    """A model whose `forward` is `begin`, each layer in turn, and `finish`."""

    @property
    def layers(self) -> Sequence[Layer]: ...

    @property
    def residual_width(self) -> int:
        """Of the rows that pass from layer to layer."""

    def begin(self, ops: Ops, batch: DeviceBatch) -> Rows: ...

    def finish(self, ops: Ops, x: Rows) -> Rows: ...


class MtpModel(Model, Protocol):
    def predict(self, ops: Ops, cache: Cache, batch: DeviceBatch, previous: Rows) -> Rows:
        """The hidden rows of the batch's outputs. Each token is the one after its row of `previous`.

        `previous` comes from `forward`, or from this method.
        """

    def predicted_logits(self, ops: Ops, hidden: Rows) -> Rows: ...
