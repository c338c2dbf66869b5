"""The op contract: everything that a model or the runner may ask of a device.

A back end owns the layout of its weights, activations and cache, so callers treat them as opaque. Activations are
matrices with one row per token, float32 on a CPU. No op's result for a row depends on the other rows, on how a
sequence is cut into chunks, or on the number of threads; on a GPU that takes --batch-invariant. The portable back end
spells out what each op computes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from octavo.backends.host_weights import IntegerTensor as IntegerTensor
from octavo.backends.host_weights import LowRank as LowRank
from octavo.backends.host_weights import PackedTensor as PackedTensor
from octavo.backends.host_weights import QuantisedTensor as QuantisedTensor
from octavo.core.cache_layout import CacheLayout
from octavo.core.engine_info import DeviceInfo

if TYPE_CHECKING:
    from octavo.backends.latent import LatentOps
    from octavo.backends.recurrent import RecurrentOps
    from octavo.backends.shared_experts import ExpertExchange, SharedExperts

Ints: TypeAlias = NDArray[np.int32]
Floats: TypeAlias = NDArray[np.float32]
HostTensor: TypeAlias = NDArray[Any]
"""A C-contiguous bfloat16, float16 or float32 array. It may be read-only and unaligned, and is not kept."""
HostMatrix: TypeAlias = HostTensor | PackedTensor

Array: TypeAlias = Any
Matrix: TypeAlias = Any
Stack: TypeAlias = Any
Vector: TypeAlias = Any
Rope: TypeAlias = Any
Cache: TypeAlias = Any
DeviceBatch: TypeAlias = Any


@dataclass(frozen=True, slots=True)
class Carried:
    """Row `rows[i]` takes token `places[i]` of those that an `Accelerator` has drawn, and the host has not seen."""

    token_ids: Array
    rows: Ints
    places: Ints


NO_SLOT = -1
ROPE_AXES = 3
"""M-RoPE's time, row and column."""


@dataclass(frozen=True, slots=True)
class SlotAccess:
    """The slots that a batch's recurrent states come from and go to, or `NO_SLOT`. `recurrent.py` has the rules."""

    sources: Ints
    """[sequences]"""
    num_pending: Ints
    """[sequences]"""
    saves: Ints
    """[tokens]"""
    pending_slots: Ints
    """[tokens]"""
    pending_indices: Ints
    """[tokens]"""


@dataclass(frozen=True, slots=True)
class PictureRows:
    """What a vision tower has made for some of a batch's rows."""

    rows: Ints
    """[count], distinct."""
    embeddings: Floats
    """[count, any width]"""


class Repeated(NamedTuple):
    """A batch's first sequences are those at `places` in an earlier batch."""

    listed_tables: object
    """The earlier batch's."""
    places: Ints
    grown: Sequence[int]
    """Only these of them may have tables that have grown since."""


@dataclass(slots=True)
class Batch:
    """A step's tokens, on the host. Each sequence has adjacent rows at consecutive positions.

    A back end never changes it. It is not frozen only because every step makes several, which would take longer.
    """

    token_ids: Ints
    """[tokens]"""
    positions: Ints
    """[tokens]"""
    row_starts: Ints
    """[sequences + 1]: sequence s has rows row_starts[s] to row_starts[s + 1] - 1."""
    block_tables: Ints
    """[groups, sequences, blocks]. Entries that no position in reach falls in may hold anything."""
    output_rows: Ints
    """[outputs], possibly none: the rows whose logits are wanted."""
    adapter_slots: Ints | None = None
    """[tokens]. Slot 0 is the base model, which is what None gives every token."""
    carried: Carried | None = None
    listed_tables: Sequence[Sequence[Sequence[int]]] | None = None
    """Only for an `Accelerator`, and `block_tables` then has no blocks: each sequence's own list for each group.

    Such a list may grow but never change, so the device keeps a copy from step to step, and is sent only its new end.
    """
    repeated: Repeated | None = None
    slot_access: SlotAccess | None = None
    """Only for a model with recurrent states."""
    token_type_ids: Ints | None = None
    """[tokens]: which text of a pair each token is from. None gives every token type 0."""
    picture_rows: PictureRows | None = None
    rope_offsets: Ints | None = None
    """[tokens, ROPE_AXES]: added to a token's position, for the ropes that have axes. None is all zeros."""
    lookahead: Ints | None = None
    """[tokens]: how many of its sequence's next rows a token sees in the layers that `look_ahead`. None is all zeros.

    No token sees less far than the one before it.
    """
    least_rows: int = 0
    """An accelerator that pads the batch pads it to at least this many, as another replica has in the same round."""
    op_by_op: bool = False
    """An accelerator replays no graph for it, since a rank that it exchanges with cannot."""


def dense_tables(listed_tables: Sequence[Sequence[Sequence[int]]]) -> Ints:
    """`Batch.block_tables`, from each sequence's list for each group."""
    width = max(len(table) for tables in listed_tables for table in tables)
    dense = np.zeros((len(listed_tables[0]), len(listed_tables), width), np.int32)
    for index, tables in enumerate(listed_tables):
        for group, table in enumerate(tables):
            dense[group, index, : len(table)] = table
    return dense


BatchIndex: TypeAlias = Literal["positions", "token_types"]


@dataclass(frozen=True)
class StepLimits:
    max_tokens: int
    max_sequences: int
    max_context: int


ActivationFunction: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "tanh"]


@dataclass(frozen=True)
class Activation:
    """What a product's epilogue applies after the bias: f(x), or in a gated matrix f(gate) * (up + up_offset)."""

    function: ActivationFunction = "silu"
    alpha: float = 1.0
    """Only for silu, which is x * sigmoid(alpha * x)."""
    limit: float | None = None
    """Only if gated. First of all, the gate is capped at it, and the other half clipped to plus or minus it."""
    up_offset: float = 0.0


SILU = Activation()


@dataclass(frozen=True)
class AttentionLayer:
    """One layer's grouped-query attention. Its state has `2 * num_kv_heads * head_dim` values in a `HeadCoding`."""

    state: int
    """Its index in `CacheLayout.places`."""
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    """It rotates the first columns of each head, two for each of its frequencies, and leaves the rest."""
    window: int | None = None
    query_norm: Vector | None = None
    key_norm: Vector | None = None
    """With `query_norm`: RMS norms over each head, applied before the rotation."""
    norm_eps: float = 0.0
    output: Matrix | None = field(default=None, compare=False, repr=False)
    """The matrix that reads the result, in its columns from `first_output_column` on.

    It changes no mathematics. It tells a back end how much each channel of the values matters, before they are rounded.
    """
    first_output_column: int = 0
    adjacent_pairs: bool = False
    """Whether rope's pair i is columns 2i and 2i + 1, or else column i of each half of the rotated ones."""
    norms_span_heads: bool = False
    """Whether one norm covers all of a token's queries, and one its keys. The weights then cover this rank's heads.

    It goes with neither `output_gate` nor `shares_state`.
    """
    normalises_values: bool = False
    """An RMS norm with no weight over each head of the values."""
    soft_cap: float | None = None
    """Each scaled score becomes soft_cap * tanh(score / soft_cap)."""
    sinks: Vector | None = None
    """[heads]: a logit, neither scaled nor capped, that takes weight and has no value."""
    output_gate: bool = False
    """Whether each head's query is followed by `head_dim` gates, whose sigmoids multiply the head's result."""
    shares_state: bool = False
    """Whether an earlier layer of the pass writes the state. The input then has no keys or values."""
    looks_ahead: bool = False
    """Whether the batch's `lookahead` applies. A window still counts back from the token itself."""

    @property
    def query_width(self) -> int:
        return self.num_heads * self.head_dim * (1 + self.output_gate)

    @property
    def input_width(self) -> int:
        return self.query_width + (0 if self.shares_state else 2 * self.num_kv_heads * self.head_dim)


@dataclass(frozen=True)
class RelativeBias:
    """Added to each scaled score: table[buckets[reach + clip(key's row - query's row, -reach, reach)], head]."""

    table: Vector
    """[buckets, the whole model's heads], flattened."""
    buckets: Vector
    """[2 * reach + 1] whole numbers."""
    total_heads: int
    first_head: int = 0
    """Of this rank. `Ops` sets it."""


@dataclass(frozen=True)
class EncoderAttention:
    """One layer's attention both ways, with no cache. The fields that `AttentionLayer` also has mean the same."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None = None
    reach: int | None = None
    """A token sees this many on each side, and itself. None means its whole sequence."""
    query_norm: Vector | None = None
    key_norm: Vector | None = None
    norm_eps: float = 0.0
    relative_bias: RelativeBias | None = None
    queries: range | None = None
    """Only these rows of the batch attend. The result has just theirs, with the same bits, and `qkv` is kept.

    It needs a layer with no `reach`, and a pass that is not captured.
    """


@dataclass(frozen=True, slots=True)
class LogitEdits:
    """Changes to one row of logits, made in the order of these fields."""

    mask: bytes | None
    """Token i becomes -inf unless bit `i % 8` of byte `i // 8` is set. It has a bit for every token."""
    allowed: Ints | None
    """Every other token becomes -inf."""
    token_ids: Ints
    """Distinct ids. The arrays below have one value for each."""
    bias: Floats
    """Added; -inf bans the token."""
    repetition: Floats
    """Divides a positive logit and multiplies any other."""
    penalty: Floats
    """Subtracted."""


class Draw(NamedTuple):
    """How to pick a token from one row of logits.

    A row that holds NaN after the edits gives no token, which is -1.

    Temperature 0 takes the largest logit, the lowest id among equals, as does a row with no finite maximum. Otherwise
    a token's weight is exp((logit - max) / temperature), and three filters run in turn: a weight of at least `min_p`;
    fewer than `top_k` larger logits; larger logits that hold less than `top_p` of the weight still kept. The winner
    has the largest weight / -log1p(-u), where, in 64-bit unsigned arithmetic,

        u = ((mix(mix(mix(seed) + position) + token * GOLDEN) >> 11) + 0.5) / 2**53

    with SplitMix64's two multiplications and three shifts as mix, and GOLDEN = 0x9E3779B97F4A7C15.
    """

    row: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    position: int
    edits: LogitEdits | None = None


@dataclass(frozen=True, slots=True)
class Scores:
    """[rows] values and 1-based ranks of the given tokens, and the [rows, count] best, falling, ties by id.

    A row that holds NaN has the value NaN. For the rest, NaN counts as -inf.
    """

    values: Floats
    token_ranks: Ints
    top_token_ids: Ints
    top_values: Floats


class RowRun(NamedTuple):
    """Rows `start` to `stop` - 1 are added to a sum so far, one by one in float32, and that is divided by `divisor`."""

    start: int
    stop: int
    divisor: int = 1
    normalise: bool = False
    """Whether the mean is then divided by its Euclidean length, or by 1e-12 if that is more."""


# `ops.routing`: from a router's logits to the routes that `mix_experts` takes

Scoring: TypeAlias = Literal["softmax", "sigmoid", "sqrtsoftplus"]

MAX_EXPERTS = 16384
NORMALISING_EPS = 1e-20


@dataclass(frozen=True)
class RoutingRule:
    """How a token picks its experts and weighs them.

    `scoring` turns the logits into scores. An expert's choice score is its score plus any bias, with NaN counting as
    -inf. The `top_k` by choice score are chosen, best first and the lowest id among equals. Their weights are their
    scores, divided by (their sum + NORMALISING_EPS) if `normalise` is set, and then multiplied by `scaling`.
    """

    top_k: int
    scoring: Scoring = "softmax"
    normalise: bool = True
    scaling: float = 1.0
    num_groups: int = 1
    top_groups: int = 1
    """Experts fall into equal groups, and only those of the best `top_groups` can be chosen.

    A group scores the sum of its two best choice scores, so it needs two experts. Those kept must hold `top_k` experts.
    """


class RoutingOps(Protocol):
    def route(
        self,
        logits: Array,
        rule: RoutingRule,
        bias: Vector | None = None,
        expert_ids: Array | None = None,
        expert_scales: Vector | None = None,
    ) -> Array:
        """[rows, experts] to [rows, 2 * top_k]: the ids, which are valid whatever the logits, and then the weights.

        Given valid [rows, top_k] `expert_ids`, it chooses nothing and only weighs those. Last of all, each weight is
        multiplied by its expert's value in `expert_scales`.
        """

    def gate(self, x: Array, logit: Array, residual: Array | None = None) -> Array:
        """x * sigmoid(logit) + residual, for a [rows, 1] logit."""


# `ops.hyper_connections`: DeepSeek-V4's residual

MAX_HC_MULT = 64


@dataclass(frozen=True)
class HyperConnectionGates:
    """How a token's row of logits becomes its weights. The row has three parts:

        [hc_mult]             pre    sigmoid + eps
        [hc_mult]             post   2 sigmoid
        [hc_mult, hc_mult]    comb   a softmax over each row + eps, made nearly doubly stochastic by Sinkhorn's method

    Gates that only `collapse` need just the first part of `scale` and of `base`.
    """

    hc_mult: int
    scale: Vector
    """One factor for each of the three parts."""
    base: Vector
    """Then added, logit by logit."""
    eps: float
    sinkhorn_rounds: int
    """Each divides the rows and then the columns by their sums + eps. In the first, the softmax stands for the rows."""


class HyperConnectionOps(Protocol):
    """`hc_mult` residuals in place of one, side by side in each row.

    A sublayer reads a weighted sum of them. Its output is added to each, while they mix with one another.
    """

    def expand(self, x: Array, hc_mult: int) -> Array:
        """[rows, width] to [rows, hc_mult * width]: every residual starts as a copy."""

    def collapse(self, residuals: Array, logits: Array, gates: HyperConnectionGates) -> Array:
        """DeepSeek's hc_pre. [rows, width]: the sum over i, in order, of pre[i] * residual i."""

    def merge(self, residuals: Array, update: Array, logits: Array, gates: HyperConnectionGates) -> Array:
        """DeepSeek's hc_post. Residual j becomes post[j] * update + comb[i, j] * residual i, for each i in order."""


# `ops.ranks`: how the processes of a split model exchange activations, over a transport that an executor supplies

Buffer: TypeAlias = Any
"""Contiguous, writable float32 values, at least one: a numpy array, or a torch tensor on the rank's device."""


class Collectives(Protocol):
    """One rank's end. All ranks of a stage make the same calls in the same order, with buffers of the same shape.

    A buffer may be reused as soon as the call returns, or on a GPU by later work in the current stream.
    """

    @property
    def size(self) -> int:
        """The ranks in this rank's stage."""

    def sum(self, buffer: Buffer) -> None:
        """Replace each value with ((rank 0's + rank 1's) + rank 2's) + ..., whatever the buffer's size."""

    def gather(self, part: Buffer, out: Buffer) -> None:
        """On every rank of the stage, fill `out`, which is [size, *part.shape], with each rank's part."""

    def send(self, buffer: Buffer) -> None:
        """To the rank with the same tensor index in the next stage. It need not wait to be received."""

    def receive(self, buffer: Buffer) -> None:
        """Fill the buffer with the oldest one that the previous stage has sent."""


class RankOps(Protocol):
    """These may be captured like any other op. With no rows they exchange nothing."""

    def sum(self, x: Array, collectives: Collectives) -> Array:
        """The sum of the ranks' x, in rank order. `x` is used up."""

    def gather(self, x: Array, width: int, collectives: Collectives) -> Array:
        """[rows, width]: the ranks' x side by side. Each has ceil(width / ranks) columns, or the last one fewer."""

    def send(self, x: Array, collectives: Collectives) -> None:
        """Pass [tokens, width] on to the next stage."""

    def receive(self, width: int, batch: DeviceBatch, collectives: Collectives) -> Array:
        """The previous stage's [tokens, width]."""


# The back end itself. `latent.py` has the contract of `ops.latent`, `recurrent.py` that of `ops.recurrent`, and
# `accelerator.py` what a GPU's back end adds.


class Backend(Protocol):
    cache_dtype: np.dtype[Any]
    """What the cache holds. `cache_formats.py` gives the types, and the layout and size of an entry in each."""

    @property
    def latent(self) -> "LatentOps": ...

    @property
    def recurrent(self) -> "RecurrentOps": ...

    @property
    def routing(self) -> RoutingOps: ...

    @property
    def hyper_connections(self) -> HyperConnectionOps: ...

    @property
    def ranks(self) -> RankOps: ...

    def describe(self) -> DeviceInfo: ...

    def close(self) -> None:
        """End any threads. No op may follow."""

    # Loading

    def load_matrix(
        self,
        parts: Sequence[HostMatrix],
        bias: HostTensor | None = None,
        *,
        activation: Activation | None = None,
        in_bulk: bool = False,
    ) -> Matrix:
        """Stack [N, K] parts, stored alike, along N. Quantised ones stay packed.

        `in_bulk` says that only `linear` reads it, for whole texts or pictures and never in decoding, so that it may
        take a form that suits many rows.
        """

    def load_gated_matrix(
        self,
        gate: HostMatrix,
        up: HostMatrix,
        bias: HostTensor | None = None,
        *,
        activation: Activation = SILU,
        in_bulk: bool = False,
    ) -> Matrix:
        """Load the two halves of `gated_linear`. The bias is the gate's followed by the other's."""

    def load_stack(self, matrices: Sequence[Matrix]) -> Stack:
        """Join matrices of one shape: a layer's experts, heads or groups. Each keeps its own adapters."""

    def set_adapter(self, matrix: Matrix, slot: int, parts: Sequence[LowRank]) -> None:
        """Replace what a slot, from 1 on, adds to the matrix. It may be called between any steps, captured or not."""

    def load_vector(self, values: HostTensor) -> Vector: ...

    def load_rope(self, inverse_frequencies: Floats, magnitude: float, axes: Ints | None = None) -> Rope:
        """Pair i of a head's columns rotates by position * frequency i, in float32, and is scaled.

        With `axes`, which only the two attention ops take, its position has the batch's `rope_offsets` on axis i added.
        """

    def loaded_bytes(self) -> int:
        """The memory that the weights loaded so far take."""

    def allocate_cache(self, layout: CacheLayout) -> Cache:
        """Reserve the pool. A block or a slot may hold anything, NaN too, wherever it has not been written."""

    def read_cache(self, cache: Cache, start: int, out: NDArray[np.uint8]) -> None:
        """Copy bytes of the pool to the host. Any thread may call it, beside steps that do not write them."""

    def write_cache(self, cache: Cache, start: int, content: NDArray[np.uint8]) -> None:
        """The reverse, beside steps that do not touch them. It is complete when it returns."""

    # Running

    def upload(self, batch: Batch) -> DeviceBatch: ...

    def capture(self, forward: Callable[[DeviceBatch], Array], limits: StepLimits) -> Callable[[Batch], Array]:
        """Return a function equal to `forward(upload(batch))`, whose result lasts until its next call.

        `forward` may be called just once, here, and its ops replayed; so it must call the same ops for every batch.
        """

    def from_host(self, rows: Floats) -> Array: ...

    def to_host(self, x: Array) -> Floats: ...

    def slice_rows(self, x: Array, start: int, stop: int) -> Array: ...

    def pad_rows(self, x: Array, count: int) -> Array:
        """A new array of `count` rows, which begins with x. The rest is undefined."""

    def put_rows(self, x: Array, start: int, part: Array) -> Array:
        """x with `part` as its rows from `start` on; `x` is used up."""

    def copy(self, x: Array) -> Array: ...

    # A model's ops

    def embed(self, table: Matrix, batch: DeviceBatch, first_token: int = 0) -> Array:
        """The table's row for each token. The same matrix may serve `linear`.

        A rank's table has the rows from `first_token` on, and gives zeros for the tokens that it lacks.
        """

    def adapter_slots(self, batch: DeviceBatch) -> Array:
        """[tokens, 1]. As a product's `slots`, it adds to each row what the matrix holds in that row's slot."""

    def add_embedding(self, x: Array, table: Vector, batch: DeviceBatch, index: BatchIndex, offset: int = 0) -> Array:
        """x + each token's row `index + offset` of a flattened table as wide as x. Past its end, the last row."""

    def place_pictures(self, x: Array, batch: DeviceBatch, first_column: int, *, add: bool) -> Array:
        """The batch's `picture_rows` of x take their embeddings from `first_column` on, or add them; `x` is used up."""

    def rms_norm(self, x: Array, weight: Vector, eps: float, residual: Array | None = None) -> Array:
        """Over each run of as many columns as the weight has, and then + residual."""

    def layer_norm(self, x: Array, weight: Vector, bias: Vector | None, eps: float) -> Array:
        """Over whole rows."""

    def mean_squares(self, x: Array, first: int, second: int) -> Array:
        """[rows, 2], in float32: of the `first` columns of x, and of the `second` that follow."""

    def linear(self, x: Array, matrix: Matrix, residual: Array | None = None, *, slots: Array | None = None) -> Array:
        """[M, K] to [M, N]: x W^T + bias, through the matrix's activation if it has one, + residual."""

    def gated_linear(self, x: Array, matrix: Matrix, *, slots: Array | None = None) -> Array:
        """[M, K] to [M, N]: x gate^T and x up^T, joined by the matrix's activation."""

    def grouped_linear(self, x: Array, stack: Stack, *, slots: Array | None = None) -> Array:
        """[M, groups * K] to [M, groups * N]: each K columns through their own matrix."""

    def mix_experts(
        self,
        x: Array,
        routes: Array,
        gate_up: Stack,
        down: Stack,
        residual: Array | None = None,
        *,
        slots: Array | None = None,
        first_expert: int = 0,
        num_experts: int | None = None,
    ) -> Array:
        """The weighted outputs of each row's MLPs, gated or not, added in the order of its routes, + residual.

        `routes` is [rows, 2k]: k experts, and then their k weights. A rank's stacks have the experts from
        `first_expert` on, and a route to any other is skipped. `num_experts`, those of all ranks, only tells how many
        rows each can expect.
        """

    def mix_shared_experts(
        self, x: Array, routes: Array, experts: "SharedExperts", exchange: "ExpertExchange"
    ) -> Array:
        """`mix_experts` over those of all replicas, as `shared_experts.py` describes. There may be no rows."""

    def slice_columns(self, x: Array, start: int, stop: int) -> Array: ...

    def join_columns(self, parts: Sequence[Array]) -> Array: ...

    def scale(self, x: Array, factor: float, residual: Array | None = None) -> Array:
        """x * factor + residual."""

    def scale_columns(self, x: Array, factors: Vector) -> Array:
        """Each run of as many columns as there are factors, times those. A single factor thus scales all of x."""

    def scale_by_position(self, x: Array, columns: int, beta: float, period: int, batch: DeviceBatch) -> Array:
        """A token's first `columns` times 1 + beta * log(1 + position // period); `x` is used up."""

    def multiply(self, x: Array, y: Array) -> Array:
        """Value by value. `y` may have just one column."""

    def activate(self, x: Array, activation: Activation) -> Array:
        """For where something comes between a product and its activation."""

    def clip(self, x: Array, low: Vector, high: Vector) -> Array:
        """Each bound is a single value. NaN stays."""

    def soft_cap(self, x: Array, cap: float) -> Array:
        """cap * tanh(x / cap); `x` is used up."""

    def attention(
        self, qkv: Array, layer: AttentionLayer, cache: Cache, batch: DeviceBatch, mean_squares: Array | None = None
    ) -> Array:
        """[tokens, layer.input_width] to [tokens, heads * head_dim], causally; `qkv` is used up.

        Normalises and rotates, writes every row's key and value to the cache, and then reads only the cache. Norms that
        span the heads take the [tokens, 2] `mean_squares` of all ranks' queries and keys.
        """

    def encoder_attention(self, qkv: Array, layer: EncoderAttention, batch: DeviceBatch) -> Array:
        """[tokens, (heads + 2 kv_heads) * head_dim] to [tokens, heads * head_dim]; `qkv` is used up.

        Each sequence is whole in the batch, and its tokens see one another. No block table is read.
        """

    def select_outputs(self, x: Array, batch: DeviceBatch) -> Array:
        """The batch's `output_rows` of x."""

    # The runner's ops

    def sample(self, logits: Array, draws: Sequence[Draw], *, keep_processed: bool = False) -> Ints:
        """One token a draw; draws have distinct rows. Their rows of `logits` are used up.

        With `keep_processed` they end up edited, divided by the temperature, and -inf where a filter dropped them.
        """

    def spread_logits(self, logits: Array, token_ids: Vector, vocab_size: int) -> Array:
        """[rows, vocab_size]: column i goes to its distinct token in `token_ids`, and every other token gets -inf."""

    def score(self, logits: Array, rows: Ints, token_ids: Ints, count: int, *, normalise: bool) -> Scores:
        """Report one token and the `count` best for each of `rows`: as logprobs if `normalise`, else as logits."""

    def mean_rows(self, x: Array, runs: Sequence[RowRun], sums_so_far: Floats | None = None) -> Floats:
        """[runs, width], on the host. A mean that is not finite is NaN throughout."""
