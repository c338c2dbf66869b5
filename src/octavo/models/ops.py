"""The ops that a model computes with: the back end's, with adapters and sums over ranks applied.

A model never sees the back end, so an op that is not written here cannot be called. Activations are `Rows`, which carry
their adapter slots, and which give a back end their values only once those are summed over the ranks.

Each op's mathematics and shapes are stated in the back end's contract, under the same name.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from octavo.backends.base import (
    Activation,
    Array,
    AttentionLayer,
    Backend,
    Batch,
    BatchIndex,
    Cache,
    Collectives,
    DeviceBatch,
    EncoderAttention,
    Floats,
    HyperConnectionGates,
    Matrix,
    RelativeBias,
    RoutingRule,
    Stack,
    Vector,
)
from octavo.backends.latent import Compressor, Entries, ExpandsLatents, LatentAttention, Rotation
from octavo.backends.recurrent import Convolution, DeltaRule, GatedNorm, SelectiveScan
from octavo.backends.shared_experts import ExpertExchange, SharedExperts
from octavo.core.parallelism import SOLE_RANK, Rank


@dataclass(slots=True)
class Rows:
    """Activations, one row a token. Only `Ops` looks inside."""

    _values: Array
    slots: Array | None = None
    """[rows, 1]: each row's adapter slot. None gives every row the base model."""
    is_partial: bool = False
    """Whether the values are only this rank's term of a sum over the tensor ranks."""


@dataclass(frozen=True, slots=True)
class InputsShard:
    """Some columns of a matrix. The ranks' products add up."""

    matrix: Matrix


@dataclass(frozen=True, slots=True)
class OutputsShard:
    """A matrix's rows from `first` on, of `total`. The ranks' products are gathered side by side."""

    matrix: Matrix
    first: int
    total: int
    gathered_inputs: int | None = None
    """The width of the whole input, if each rank comes with only a part of it."""


@dataclass(frozen=True, slots=True)
class ExpertsShard:
    """The down projections of the experts from `first` on, or some columns of all. The ranks' results add up."""

    stack: Stack
    first: int
    total: int
    """The experts that the router chooses among."""


class Ops:
    def __init__(
        self,
        backend: Backend,
        rank: Rank = SOLE_RANK,
        collectives: Collectives | None = None,
        *,
        adapters: bool = False,
    ) -> None:
        """With `adapters`, rows that start from a batch take its adapter slots."""
        self._backend = backend
        self._rank = rank
        self._collectives = collectives
        self._has_adapters = adapters

    # Into and out of a pass

    def embed(self, table: Matrix, batch: DeviceBatch) -> Rows:
        if isinstance(table, OutputsShard):
            return Rows(self._backend.embed(table.matrix, batch, table.first), self._slots(batch), is_partial=True)
        return Rows(self._backend.embed(table, batch), self._slots(batch))

    def add_embedding(self, x: Rows, table: Vector, batch: DeviceBatch, index: BatchIndex, offset: int = 0) -> Rows:
        return Rows(self._backend.add_embedding(self.values(x), table, batch, index, offset), x.slots)

    def from_host(self, rows: Floats) -> Rows:
        """Only for a tower, whose passes are not captured."""
        return Rows(self._backend.from_host(rows))

    def upload(self, batch: Batch) -> DeviceBatch:
        """Likewise."""
        return self._backend.upload(batch)

    def slice_rows(self, x: Rows, start: int, stop: int) -> Rows:
        """Likewise."""
        return Rows(self._backend.slice_rows(self.values(x), start, stop))

    def pad_rows(self, x: Rows, count: int) -> Rows:
        """Likewise."""
        return Rows(self._backend.pad_rows(self.values(x), count))

    def put_rows(self, x: Rows, start: int, part: Rows) -> Rows:
        """Likewise."""
        return Rows(self._backend.put_rows(self.values(x), start, self.values(part)))

    def place_pictures(self, x: Rows, batch: DeviceBatch, first_column: int = 0, *, add: bool = False) -> Rows:
        return Rows(self._backend.place_pictures(self.values(x), batch, first_column, add=add), x.slots)

    def receive(self, width: int, batch: DeviceBatch) -> Rows:
        """From the previous pipeline stage."""
        return Rows(self._backend.ranks.receive(width, batch, self._peers), self._slots(batch))

    def send(self, x: Rows) -> None:
        """To the next pipeline stage."""
        self._backend.ranks.send(self.values(x), self._peers)

    def values(self, x: Rows) -> Array:
        """The back end's array. A partial sum is completed here, when first read, and keeps the result."""
        if x.is_partial:
            x._values = self._backend.ranks.sum(x._values, self._peers)
            x.is_partial = False
        return x._values

    def select_outputs(self, x: Rows, batch: DeviceBatch) -> Rows:
        slots = None if x.slots is None else self._backend.select_outputs(x.slots, batch)
        return Rows(self._backend.select_outputs(self.values(x), batch), slots)

    # Products. Each passes on its rows' slots.

    def linear(self, x: Rows, matrix: Matrix, residual: Rows | None = None) -> Rows:
        backend = self._backend
        values = self.values(x)
        if isinstance(matrix, InputsShard):
            term = backend.linear(values, matrix.matrix, self._term(residual), slots=x.slots)
            return Rows(term, x.slots, is_partial=True)
        if not isinstance(matrix, OutputsShard):
            return Rows(backend.linear(values, matrix, self._optional(residual), slots=x.slots), x.slots)
        if matrix.gathered_inputs:
            values = backend.ranks.gather(values, matrix.gathered_inputs, self._peers)
        part = backend.linear(values, matrix.matrix, slots=x.slots)
        out = Rows(backend.ranks.gather(part, matrix.total, self._peers), x.slots)
        return out if residual is None else self.scale(out, 1, residual)

    def gated_linear(self, x: Rows, matrix: Matrix) -> Rows:
        return Rows(self._backend.gated_linear(self.values(x), matrix, slots=x.slots), x.slots)

    def grouped_linear(self, x: Rows, stack: Stack) -> Rows:
        return Rows(self._backend.grouped_linear(self.values(x), stack, slots=x.slots), x.slots)

    def mix_experts(self, x: Rows, routes: Rows, gate_up: Stack, down: Stack, residual: Rows | None = None) -> Rows:
        mix = self._backend.mix_experts
        inputs = (self.values(x), self.values(routes), gate_up)
        if isinstance(down, SharedExperts):
            mixed = Rows(self._backend.mix_shared_experts(*inputs[:2], down, cast(ExpertExchange, self._peers)))
            return mixed if residual is None else self.scale(mixed, 1, residual)
        if isinstance(down, ExpertsShard):
            term = mix(
                *inputs,
                down.stack,
                self._term(residual),
                slots=x.slots,
                first_expert=down.first,
                num_experts=down.total,
            )
            return Rows(term, x.slots, is_partial=True)
        return Rows(mix(*inputs, down, self._optional(residual), slots=x.slots), x.slots)

    # Row by row

    def rms_norm(self, x: Rows, weight: Vector, eps: float, residual: Rows | None = None) -> Rows:
        return Rows(self._backend.rms_norm(self.values(x), weight, eps, self._optional(residual)), x.slots)

    def layer_norm(self, x: Rows, weight: Vector, bias: Vector | None, eps: float) -> Rows:
        return Rows(self._backend.layer_norm(self.values(x), weight, bias, eps), x.slots)

    def scale(self, x: Rows, factor: float, residual: Rows | None = None) -> Rows:
        return Rows(self._backend.scale(self.values(x), factor, self._optional(residual)), x.slots)

    def scale_columns(self, x: Rows, factors: Vector) -> Rows:
        return Rows(self._backend.scale_columns(self.values(x), factors), x.slots)

    def scale_by_position(self, x: Rows, columns: int, beta: float, period: int, batch: DeviceBatch) -> Rows:
        return Rows(self._backend.scale_by_position(self.values(x), columns, beta, period, batch), x.slots)

    def multiply(self, x: Rows, y: Rows) -> Rows:
        return Rows(self._backend.multiply(self.values(x), self.values(y)), x.slots)

    def activate(self, x: Rows, activation: Activation) -> Rows:
        return Rows(self._backend.activate(self.values(x), activation), x.slots)

    def clip(self, x: Rows, low: Vector, high: Vector) -> Rows:
        return Rows(self._backend.clip(self.values(x), low, high), x.slots)

    def soft_cap(self, x: Rows, cap: float) -> Rows:
        return Rows(self._backend.soft_cap(self.values(x), cap), x.slots)

    def slice_columns(self, x: Rows, start: int, stop: int) -> Rows:
        return Rows(self._backend.slice_columns(self.values(x), start, stop), x.slots)

    def slice_heads(self, x: Rows, head_dim: int, start: int, stop: int) -> Rows:
        return Rows(self._backend.latent.slice_heads(self.values(x), head_dim, start, stop), x.slots)

    def join_columns(self, parts: Sequence[Rows]) -> Rows:
        return Rows(self._backend.join_columns(self._each(parts)), parts[0].slots)

    def gather_columns(self, x: Rows, width: int) -> Rows:
        """Every tensor rank's `width` columns, side by side."""
        whole = self._backend.ranks.gather(self.values(x), width * self._rank.parallel.tensor, self._peers)
        return Rows(whole, x.slots)

    def own_columns(self, x: Rows, width: int) -> Rows:
        """The inverse of `gather_columns`."""
        return self.slice_columns(x, self._rank.tensor * width, (self._rank.tensor + 1) * width)

    # Attention

    def attention(self, qkv: Rows, layer: AttentionLayer, cache: Cache, batch: DeviceBatch) -> Rows:
        if isinstance(layer.output, InputsShard):
            layer = replace(layer, output=layer.output.matrix)
        elif isinstance(layer.output, OutputsShard):  # It has the columns of every rank's heads.
            first_column = self._rank.tensor * layer.num_heads * layer.head_dim
            layer = replace(layer, output=layer.output.matrix, first_output_column=first_column)
        mean_squares = self._mean_squares(qkv, layer) if layer.norms_span_heads else None
        return Rows(self._backend.attention(self.values(qkv), layer, cache, batch, mean_squares), qkv.slots)

    def encoder_attention(self, qkv: Rows, layer: EncoderAttention, batch: DeviceBatch) -> Rows:
        if isinstance(bias := layer.relative_bias, RelativeBias) and layer.num_heads < bias.total_heads:
            layer = replace(layer, relative_bias=replace(bias, first_head=self._rank.tensor * layer.num_heads))
        return Rows(self._backend.encoder_attention(self.values(qkv), layer, batch), qkv.slots)

    def rotate(self, x: Rows, rotation: Rotation, batch: DeviceBatch, *, inverse: bool = False) -> Rows:
        return Rows(self._backend.latent.rotate(self.values(x), rotation, batch, inverse=inverse), x.slots)

    def store(self, parts: Sequence[Rows], entries: Entries, cache: Cache, batch: DeviceBatch) -> None:
        self._backend.latent.store(self._each(parts), entries, cache, batch)

    def compress(self, x: Rows, compressor: Compressor, cache: Cache, batch: DeviceBatch) -> None:
        self._backend.latent.compress(self.values(x), compressor, cache, batch)

    def select(self, queries: Rows, weights: Rows, keys: Entries, count: int, cache: Cache, batch: DeviceBatch) -> Rows:
        chosen = self._backend.latent.select(self.values(queries), self.values(weights), keys, count, cache, batch)
        return Rows(chosen, queries.slots)

    def attend(
        self,
        queries: Sequence[Rows],
        layer: LatentAttention,
        cache: Cache,
        batch: DeviceBatch,
        selection: Rows | None = None,
    ) -> Rows:
        heads = self._backend.latent.attend(self._each(queries), layer, cache, batch, self._optional(selection))
        return Rows(heads, queries[0].slots)

    def attend_absorbed(
        self,
        unrotated: Rows,
        rotated: Rows,
        to_latent: Stack,
        from_latent: Stack,
        layer: LatentAttention,
        cache: Cache,
        batch: DeviceBatch,
        selection: Rows | None = None,
    ) -> Rows:
        """Each head's query goes into the latent space through one stack, and its result out through the other."""
        if selection is None and isinstance(self._backend, ExpandsLatents):
            queries, slots = (self.values(unrotated), self.values(rotated)), unrotated.slots
            heads = self._backend.attend_expanded(*queries, to_latent, from_latent, layer, cache, batch, slots=slots)
            if heads is not None:
                return Rows(heads, slots)
        latents = self.attend([self.grouped_linear(unrotated, to_latent), rotated], layer, cache, batch, selection)
        return self.grouped_linear(latents, from_latent)

    # Recurrent layers

    def convolve(self, x: Rows, layer: Convolution, cache: Cache, batch: DeviceBatch) -> Rows:
        return Rows(self._backend.recurrent.convolve(self.values(x), layer, cache, batch), x.slots)

    def delta_rule(self, qkv: Rows, gates: Rows, layer: DeltaRule, cache: Cache, batch: DeviceBatch) -> Rows:
        heads = self._backend.recurrent.delta_rule(self.values(qkv), self.values(gates), layer, cache, batch)
        return Rows(heads, qkv.slots)

    def selective_scan(self, xbc: Rows, gates: Rows, layer: SelectiveScan, cache: Cache, batch: DeviceBatch) -> Rows:
        heads = self._backend.recurrent.selective_scan(self.values(xbc), self.values(gates), layer, cache, batch)
        return Rows(heads, xbc.slots)

    def gated_norm(self, x: Rows, gates: Rows, norm: GatedNorm) -> Rows:
        return Rows(self._backend.recurrent.gated_norm(self.values(x), self.values(gates), norm), x.slots)

    # Routing

    def route(
        self,
        logits: Rows,
        rule: RoutingRule,
        bias: Vector | None = None,
        expert_ids: Rows | None = None,
        expert_scales: Vector | None = None,
    ) -> Rows:
        routes = self._backend.routing.route(self.values(logits), rule, bias, self._optional(expert_ids), expert_scales)
        return Rows(routes, logits.slots)

    def gate(self, x: Rows, logit: Rows, residual: Rows | None = None) -> Rows:
        """It is linear in x, so a partial sum stays one: shared and routed experts then cost a single exchange."""
        gate = self._backend.routing.gate
        if x.is_partial:
            return Rows(gate(x._values, self.values(logit), self._term(residual)), x.slots, is_partial=True)
        return Rows(gate(self.values(x), self.values(logit), self._optional(residual)), x.slots)

    # Hyper-connections

    def expand(self, x: Rows, hc_mult: int) -> Rows:
        return Rows(self._backend.hyper_connections.expand(self.values(x), hc_mult), x.slots)

    def collapse(self, residuals: Rows, logits: Rows, gates: HyperConnectionGates) -> Rows:
        return Rows(
            self._backend.hyper_connections.collapse(self.values(residuals), self.values(logits), gates),
            residuals.slots,
        )

    def merge(self, residuals: Rows, update: Rows, logits: Rows, gates: HyperConnectionGates) -> Rows:
        merged = self._backend.hyper_connections.merge(
            self.values(residuals), self.values(update), self.values(logits), gates
        )
        return Rows(merged, residuals.slots)

    @property
    def _peers(self) -> Collectives:
        assert self._collectives is not None, "one of several ranks needs the others"
        return self._collectives

    def _mean_squares(self, qkv: Rows, layer: AttentionLayer) -> Array:
        """Ranks hold equal shares, so the mean of their means is the whole one, even where they repeat a KV head."""
        own = self._backend.mean_squares(self.values(qkv), layer.query_width, layer.num_kv_heads * layer.head_dim)
        if (num_ranks := self._rank.parallel.tensor) == 1:
            return own
        return self._backend.scale(self._backend.ranks.sum(own, self._peers), 1 / num_ranks)

    def _slots(self, batch: DeviceBatch) -> Array | None:
        return self._backend.adapter_slots(batch) if self._has_adapters else None

    def _optional(self, x: Rows | None) -> Array | None:
        return None if x is None else self.values(x)

    def _each(self, parts: Sequence[Rows]) -> list[Array]:
        return [self.values(part) for part in parts]

    def _term(self, addend: Rows | None) -> Array | None:
        """What this rank adds to its own term, so that the sum over the ranks includes `addend` once."""
        if addend is None:
            return None
        return addend._values if addend.is_partial or self._rank.tensor == 0 else None
