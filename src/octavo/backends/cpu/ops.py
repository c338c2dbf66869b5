"""Describes ops to the kernels: each allocates its output and fills in a structure of `abi.py`."""

import math
from collections.abc import Sequence
from ctypes import addressof
from functools import partial
from typing import get_args

import numpy as np

from octavo.backends.base import (
    MAX_EXPERTS,
    MAX_HC_MULT,
    NORMALISING_EPS,
    Activation,
    ActivationFunction,
    Collectives,
    Draw,
    Floats,
    HyperConnectionGates,
    Ints,
    LogitEdits,
    RoutingRule,
    Scores,
    Scoring,
)
from octavo.backends.cpu import abi
from octavo.backends.cpu.exchange import SharedMemoryCollectives
from octavo.backends.cpu.library import Library
from octavo.backends.cpu.memory import Activations
from octavo.backends.cpu.step import Dispatcher, NativeBatch
from octavo.backends.cpu.weights import PackedMatrix, PackedStack

# Products, of which dense, grouped and routed ones are a single kernel, and the ops on columns

_ABSENT = abi.Rows()


def native_activation(activation: Activation) -> abi.Activation:
    function = 1 + get_args(ActivationFunction).index(activation.function)
    limit = math.inf if activation.limit is None else activation.limit
    return abi.Activation(function, activation.alpha, limit, activation.up_offset)


def with_activation(matrix: PackedMatrix, activation: Activation | None) -> PackedMatrix:
    if activation is not None:
        matrix.native.activation = native_activation(activation)
    return matrix


def dense(
    dispatch: Dispatcher, x: Activations, matrix: PackedMatrix, residual: Activations | None, slots: Activations | None
) -> Activations:
    assert x.width == matrix.native.K and (residual is None or residual.width == matrix.native.N)
    out = dispatch.new_like(x, matrix.native.N)
    rows = natives(x, out, residual, None, slots)
    dispatch.call("linear", abi.LinearArguments(*rows, addressof(matrix.alone), 1, 1))
    return out


def stacked(
    dispatch: Dispatcher,
    x: Activations,
    stack: PackedStack,
    routes: Activations | None,
    slots: Activations | None,
    first: int = 0,
) -> Activations:
    """Side by side, each row's products with the matrices that its routes name, or else with all of them."""
    uses = len(stack.matrices) if routes is None else routes.width // 2
    assert x.width in (stack.K, uses * stack.K)
    out = dispatch.new_like(x, uses * stack.N)
    rows = natives(x, out, None, routes, slots)
    dispatch.call("linear", abi.LinearArguments(*rows, abi.address(stack.addresses), len(stack.matrices), uses, first))
    return out


def combine(
    dispatch: Dispatcher,
    x: Activations,
    width: int,
    residual: Activations | None,
    *,
    routes: Activations | None = None,
    experts: range = range(0),
    first_column: int = 0,
    factor: float = 1.0,
) -> Activations:
    assert residual is None or residual.width == width
    out = dispatch.new_like(x, width)
    rows = natives(x, out, residual, routes)
    dispatch.call("combine", abi.CombineArguments(*rows, first_column, factor, experts.start, experts.stop))
    return out


def scale_columns(dispatch: Dispatcher, x: Activations, factors: Floats | None) -> Activations:
    """Multiplies each run of as many columns as there are factors. The caller keeps them alive."""
    if factors is None:
        return x
    assert x.width % len(factors) == 0
    out = dispatch.new_like(x, x.width)
    dispatch.call("scale_columns", abi.ScaleColumnsArguments(x.native, out.native, abi.address(factors), len(factors)))
    return out


def join(dispatch: Dispatcher, parts: Sequence[Activations]) -> Activations:
    """Each copy ends with a whole vector, so it spills into the next part's place, or into a margin after the last."""
    out = dispatch.new_like(parts[0], sum(part.width for part in parts) + abi.PANEL)
    first = 0
    for part in parts:
        place = abi.Rows(out.native.data + first * out.data.itemsize, out.native.count, part.width, out.native.stride)
        dispatch.call("combine", abi.CombineArguments(part.native, place, factor=1.0))
        first += part.width
    return Activations(out.data, first, out.count, out.owner)


def natives(*arrays: Activations | None) -> list[abi.Rows]:
    return [_ABSENT if array is None else array.native for array in arrays]


class CpuRouting:
    """`RoutingOps` documents the methods."""

    def __init__(self, dispatch: Dispatcher) -> None:
        self._dispatch = dispatch

    def route(
        self,
        logits: Activations,
        rule: RoutingRule,
        bias: Floats | None = None,
        expert_ids: Activations | None = None,
        expert_scales: Floats | None = None,
    ) -> Activations:
        group_size, stray = divmod(logits.width, rule.num_groups)
        assert logits.width <= MAX_EXPERTS and not stray
        assert rule.top_groups <= rule.num_groups and rule.top_k <= rule.top_groups * group_size
        assert (bias is None or len(bias) == logits.width) and (expert_ids is None or expert_ids.width == rule.top_k)
        out = self._dispatch.new_like(logits, 2 * rule.top_k)
        arguments = abi.RouteArguments(
            logits=logits.native,
            expert_ids=abi.Rows() if expert_ids is None else expert_ids.native,
            out=out.native,
            bias=abi.address(bias),
            expert_scales=abi.address(expert_scales),
            scoring=get_args(Scoring).index(rule.scoring),
            top_k=rule.top_k,
            groups=rule.num_groups,
            top_groups=rule.top_groups,
            normalise=rule.normalise,
            eps=NORMALISING_EPS,
            scaling=rule.scaling,
        )
        self._dispatch.call("route", arguments)
        return out

    def gate(self, x: Activations, logit: Activations, residual: Activations | None = None) -> Activations:
        assert logit.width == 1 and (residual is None or residual.width == x.width)
        out = self._dispatch.new_like(x, x.width)
        added = abi.Rows() if residual is None else residual.native
        self._dispatch.call("sigmoid_gate", abi.GateArguments(x.native, logit.native, added, out.native))
        return out


class CpuHyperConnections:
    """`HyperConnectionOps` documents the methods."""

    def __init__(self, dispatch: Dispatcher) -> None:
        self._dispatch = dispatch

    def expand(self, x: Activations, hc_mult: int) -> Activations:
        out = self._dispatch.new_like(x, hc_mult * x.width)
        self._dispatch.call("hc_expand", abi.ExpandArguments(x.native, out.native))
        return out

    def collapse(self, residuals: Activations, logits: Activations, gates: HyperConnectionGates) -> Activations:
        out = self._dispatch.new_like(residuals, residuals.width // gates.hc_mult)
        self._dispatch.call("hc_collapse", abi.CollapseArguments(residuals.native, out.native, _gates(logits, gates)))
        return out

    def merge(
        self, residuals: Activations, update: Activations, logits: Activations, gates: HyperConnectionGates
    ) -> Activations:
        count = gates.hc_mult
        assert residuals.width == count * update.width and logits.width == count * (2 + count)
        out = self._dispatch.new_like(residuals, residuals.width)
        arguments = abi.MergeArguments(residuals.native, update.native, out.native, _gates(logits, gates))
        self._dispatch.call("hc_merge", arguments)
        return out


def _gates(logits: Activations, gates: HyperConnectionGates) -> abi.HyperConnectionGates:
    assert gates.hc_mult <= MAX_HC_MULT and logits.width == len(gates.base)
    scale, base = abi.address(gates.scale), abi.address(gates.base)
    return abi.HyperConnectionGates(logits.native, scale, base, gates.hc_mult, gates.sinkhorn_rounds, gates.eps)


class CpuRanks:
    """`RankOps`. Through shared memory each is a native call. A recorded step pauses for any other transport."""

    def __init__(self, dispatch: Dispatcher) -> None:
        self._dispatch = dispatch

    def sum(self, x: Activations, collectives: Collectives) -> Activations:
        if not isinstance(collectives, SharedMemoryCollectives):
            self._dispatch.pause(partial(_sum, collectives, x.borrow()))
        elif collectives.size > 1:
            self._dispatch.call("sum_ranks", collectives.arguments(x.native, x.native))
        return x

    def gather(self, x: Activations, width: int, collectives: Collectives) -> Activations:
        out = self._dispatch.new_like(x, width)
        if isinstance(collectives, SharedMemoryCollectives):
            self._dispatch.call("gather_ranks", collectives.arguments(x.native, out.native))
        else:
            self._dispatch.pause(partial(_gather, collectives, x.borrow(), out.borrow()))
        return out

    def send(self, x: Activations, collectives: Collectives) -> None:
        if isinstance(collectives, SharedMemoryCollectives):
            self._dispatch.call("send_to_stage", collectives.arguments(x.native))
        else:
            self._dispatch.pause(partial(_send, collectives, x.borrow()))

    def receive(self, width: int, batch: NativeBatch, collectives: Collectives) -> Activations:
        out = self._dispatch.new(batch.max_tokens, width, batch.tokens)
        if isinstance(collectives, SharedMemoryCollectives):
            self._dispatch.call("receive_from_stage", collectives.arguments(out=out.native))
        else:
            self._dispatch.pause(partial(_receive, collectives, out.borrow()))
        return out


# Rows that fill whole panels, as every real model's do, are contiguous already: numpy then skips both copies.


def _sum(collectives: Collectives, x: Activations) -> None:
    if x.count.value:
        collectives.sum(buffer := np.ascontiguousarray(x.values))
        x.values[:] = buffer


def _receive(collectives: Collectives, out: Activations) -> None:
    collectives.receive(buffer := np.ascontiguousarray(out.values))
    out.values[:] = buffer


def _send(collectives: Collectives, x: Activations) -> None:
    collectives.send(np.ascontiguousarray(x.values))


def _gather(collectives: Collectives, x: Activations, out: Activations) -> None:
    if not x.count.value:
        return
    share = -(-out.width // collectives.size)
    part = np.ascontiguousarray(x.values) if x.width == share else np.pad(x.values, ((0, 0), (0, share - x.width)))
    parts = np.empty((collectives.size, *part.shape), np.float32)
    collectives.gather(part, parts)
    for first, columns in zip(range(0, out.width, share), parts, strict=True):
        out.values[:, first : first + share] = columns[:, : out.width - first]


# Sampling and scoring, which are never recorded


def sample(library: Library, logits: Activations, draws: Sequence[Draw], keep_processed: bool) -> Ints:
    width = logits.width
    assert all(8 * len(d.edits.mask) >= width for d in draws if d.edits and d.edits.mask is not None)
    edits = {draw.row: _NativeEdits(draw.edits) for draw in draws if draw.edits}
    native = (abi.Draw * len(draws))()
    for index, d in enumerate(draws):
        own = edits[d.row].address if d.edits else None
        native[index] = abi.Draw(d.row, d.position, min(d.top_k, width), d.temperature, d.top_p, d.min_p, d.seed, own)
    token_ids = np.empty(len(draws), np.int32)
    arguments = abi.SampleArguments(
        logits.native, addressof(native), abi.address(token_ids), len(draws), keep_processed
    )
    library.call("sample", arguments)
    return token_ids


def score(library: Library, logits: Activations, rows: Ints, token_ids: Ints, count: int, normalise: bool) -> Scores:
    assert 0 <= count <= logits.width
    rows = np.ascontiguousarray(rows, np.int32)
    token_ids = np.ascontiguousarray(token_ids, np.int32)
    scores = Scores(
        values=np.empty(len(rows), np.float32),
        token_ranks=np.empty(len(rows), np.int32),
        top_token_ids=np.empty((len(rows), count), np.int32),
        top_values=np.empty((len(rows), count), np.float32),
    )
    arrays = (rows, token_ids, scores.values, scores.top_values, scores.token_ranks, scores.top_token_ids)
    library.call("score", abi.ScoreArguments(logits.native, *map(abi.address, arrays), len(rows), count, normalise))
    return scores


class _NativeEdits:
    def __init__(self, edits: LogitEdits) -> None:
        allowed = None if edits.allowed is None else np.ascontiguousarray(edits.allowed, np.int32)
        self._arrays = (
            None if edits.mask is None else np.frombuffer(edits.mask, np.uint8),
            allowed,
            np.ascontiguousarray(edits.token_ids, np.int32),
            *(np.ascontiguousarray(values, np.float32) for values in (edits.bias, edits.repetition, edits.penalty)),
        )
        counts = (0 if allowed is None else len(allowed), len(edits.token_ids))
        self._native = abi.LogitEdits(*map(abi.address, self._arrays), *counts)
        self.address = addressof(self._native)
