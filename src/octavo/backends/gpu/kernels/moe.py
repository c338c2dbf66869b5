"""A mixture of experts, around its products: routing, sorting by expert, and the weighted sum. Routes are float32."""

import torch
import triton
import triton.language as tl

from octavo.backends.base import NORMALISING_EPS, RoutingRule
from octavo.backends.gpu.kernels.pairs import Pairs, choose_expert_block_m
from octavo.backends.gpu.kernels.primitives import without_nan
from octavo.backends.gpu.runtime.device import Gpu

_EPS = tl.constexpr(NORMALISING_EPS)
_COLUMNS = 1024
_EXPERTS_PER_WARP = 512


class GpuRouting:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def route(
        self,
        logits: torch.Tensor,
        rule: RoutingRule,
        bias: torch.Tensor | None = None,
        expert_ids: torch.Tensor | None = None,
        expert_scales: torch.Tensor | None = None,
    ) -> torch.Tensor:
        rows, num_experts = logits.shape
        routes = self._gpu.empty(rows, 2 * rule.top_k, dtype=torch.float32)
        groups = rule.num_groups if rule.top_groups < rule.num_groups else 1
        sizes = {"GROUPS": groups, "SIZE": num_experts // groups, "PLACES": rule.top_k}
        sizes = {name: triton.next_power_of_2(size) for name, size in sizes.items()}
        given = None if expert_ids is None else expert_ids.contiguous()
        numbers = groups, num_experts // groups, rule.top_groups, rule.top_k, rule.normalise, float(rule.scaling)
        warps = min(triton.cdiv(sizes["GROUPS"] * sizes["SIZE"], _EXPERTS_PER_WARP), 8)
        arrays = logits.contiguous(), bias, given, expert_scales, routes
        self._gpu.launch(_route, (rows,), *arrays, *numbers, SCORING=rule.scoring, **sizes, num_warps=warps)
        return routes

    def gate(self, x: torch.Tensor, logit: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        rows, width = x.shape
        out = self._gpu.empty(rows, width)
        added = None if residual is None else residual.contiguous()
        grid = rows, triton.cdiv(width, _COLUMNS)
        self._gpu.launch(_gate, grid, x.contiguous(), logit.contiguous(), added, out, width, COLUMNS=_COLUMNS)
        return out


@triton.jit(do_not_specialize=["num_groups", "group_size", "top_groups", "top_k"])
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    given_ids: tl.tensor,
    expert_scales: tl.tensor,
    routes: tl.tensor,
    num_groups: tl.tensor,
    group_size: tl.tensor,
    top_groups: tl.tensor,
    top_k: tl.tensor,
    normalise: tl.tensor,
    scaling: tl.tensor,
    SCORING: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    """logits [rows, experts] and bias [experts] to routes [rows, 2 * top_k], as `RoutingRule` says. Grid: (rows,).

    A row's experts are held as [GROUPS, SIZE]. `is_open` marks those that can still be chosen.
    """
    row = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, GROUPS)[:, None]
    members = tl.arange(0, SIZE)[None, :]
    experts = groups * group_size + members
    is_open = (groups < num_groups) & (members < group_size)
    own = tl.load(logits + row * num_groups * group_size + experts, mask=is_open, other=float("-inf"))
    scores = _scores(own.to(tl.float32), SCORING)
    choice_scores = scores
    if bias is not None:
        choice_scores += tl.load(bias + experts, mask=is_open, other=0)
    choice_scores = without_nan(choice_scores)
    if GROUPS > 1:
        is_open &= _best_groups(
            tl.where(is_open, choice_scores, float("-inf")), groups, members, num_groups, top_groups
        )

    places = tl.arange(0, PLACES)
    ids = tl.zeros([PLACES], tl.int32)
    weights = tl.zeros([PLACES], tl.float32)
    for place in range(top_k):
        if given_ids is None:
            expert = _best(choice_scores, experts, is_open)
        else:
            expert = tl.load(given_ids + row * top_k + place).to(tl.int32)
        is_chosen = (experts == expert) & (members < group_size)
        is_open &= ~is_chosen
        ids = tl.where(places == place, expert, ids)
        weights = tl.where(places == place, tl.sum(tl.where(is_chosen, scores, 0)), weights)
    if normalise:
        weights /= tl.sum(weights) + _EPS
    weights *= scaling
    if expert_scales is not None:
        weights *= tl.load(expert_scales + ids)
    tl.store(routes + row * 2 * top_k + places, ids.to(tl.float32), mask=places < top_k)
    tl.store(routes + (row * 2 + 1) * top_k + places, weights, mask=places < top_k)


@triton.jit
def _scores(logits: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    if SCORING == "sigmoid":
        scores = tl.sigmoid(logits)
    elif SCORING == "sqrtsoftplus":
        small = tl.exp(-tl.abs(logits))
        log1p = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        scores = tl.sqrt(tl.maximum(logits, 0) + log1p)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    return scores


@triton.jit
def _best(choice_scores: tl.tensor, ids: tl.tensor, is_open: tl.tensor) -> tl.tensor:
    """The lowest id among the open ones with the greatest choice score."""
    is_best = choice_scores == tl.max(tl.where(is_open, choice_scores, float("-inf")))
    return tl.min(tl.where(is_open & is_best, ids, 1 << 30))


@triton.jit
def _best_groups(
    choice_scores: tl.tensor, groups: tl.tensor, members: tl.tensor, num_groups: tl.tensor, top_groups: tl.tensor
) -> tl.tensor:
    """[GROUPS, 1]: which groups are among the `top_groups` by the sum of their two best choice scores."""
    first = tl.max(choice_scores, 1)[:, None]
    leaders = tl.min(tl.where(choice_scores == first, members, 1 << 30), 1)[:, None]
    sums = without_nan(first + tl.max(tl.where(members == leaders, float("-inf"), choice_scores), 1)[:, None])
    is_left = groups < num_groups
    for _ in range(top_groups):
        is_left &= groups != _best(sums, groups, is_left)
    return ~is_left


@triton.jit
def _gate(
    x: tl.tensor, logit: tl.tensor, residual: tl.tensor, out: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    """out [rows, width] = x * sigmoid(logit [rows]) + residual. Grid: (rows, column tiles)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    places = row * width + columns
    mask = columns < width
    total = tl.load(x + places, mask=mask).to(tl.float32) * tl.sigmoid(tl.load(logit + row).to(tl.float32))
    if residual is not None:
        total += tl.load(residual + places, mask=mask).to(tl.float32)
    tl.store(out + places, total, mask=mask)


# Sorting the routes by expert, for `matmul.py`

_SCAN = 1024


def sort_by_expert(gpu: Gpu, routes: torch.Tensor, experts: range, all_experts: int) -> Pairs:
    """Sort the routes that lead to these experts. There is room for the worst case, so no count reaches the host."""
    num_rows = len(routes)
    per_row = routes.shape[1] // 2
    num_pairs = num_rows * per_row
    first_expert, num_experts = experts.start, len(experts)
    block_m = choose_expert_block_m(num_pairs, all_experts)
    num_tiles = (num_pairs + min(num_experts, num_pairs) * (block_m - 1)) // block_m
    counts = gpu.empty(num_experts, dtype=torch.int32)
    order = gpu.empty(num_tiles, block_m, dtype=torch.int32)
    members = gpu.empty(num_tiles, dtype=torch.int32)
    if num_pairs:
        shared = routes, counts, num_pairs, per_row, first_expert
        gpu.launch(_count_pairs, (num_experts,), *shared, SCAN=_SCAN)
        gpu.launch(_sort_pairs, (num_experts,), *shared, order, members, num_tiles, block_m, SCAN=_SCAN)
    return Pairs(num_rows, per_row, block_m, order, members)


@triton.jit
def _leads_to(
    expert: tl.tensor, routes: tl.tensor, pairs: tl.tensor, num_pairs: tl.tensor, per_row: tl.tensor
) -> tl.tensor:
    """1 for each pair whose route, in routes [rows, 2 * per_row], names the expert."""
    ids = tl.load(routes + pairs // per_row * per_row + pairs, mask=pairs < num_pairs, other=-1)
    return (ids.to(tl.int32) == expert).to(tl.int32)


@triton.jit(do_not_specialize=["num_pairs", "per_row", "first_expert"])
def _count_pairs(
    routes: tl.tensor,
    counts: tl.tensor,
    num_pairs: tl.tensor,
    per_row: tl.tensor,
    first_expert: tl.tensor,
    SCAN: tl.constexpr,
) -> None:
    """routes [rows, 2 * per_row] to counts [experts]. Grid: (experts,)."""
    member = tl.program_id(0)
    found = tl.zeros([SCAN], tl.int32)
    for start in range(0, num_pairs, SCAN):
        found += _leads_to(first_expert + member, routes, start + tl.arange(0, SCAN), num_pairs, per_row)
    tl.store(counts + member, tl.sum(found))


@triton.jit(do_not_specialize=["num_pairs", "per_row", "first_expert", "num_tiles", "block_m"])
def _sort_pairs(
    routes: tl.tensor,
    counts: tl.tensor,
    num_pairs: tl.tensor,
    per_row: tl.tensor,
    first_expert: tl.tensor,
    order: tl.tensor,
    tile_members: tl.tensor,
    num_tiles: tl.tensor,
    block_m: tl.tensor,
    SCAN: tl.constexpr,
) -> None:
    """routes and counts to order [tiles, block_m] and tile_members [tiles]. Grid: (experts,).

    A program fills one expert's tiles, and the last also marks the spare ones. No place is written twice.
    """
    member = tl.program_id(0)
    offsets = tl.arange(0, SCAN)
    first_tile = 0
    for start in range(0, member, SCAN):
        earlier = tl.load(counts + start + offsets, mask=start + offsets < member, other=0)
        first_tile += tl.sum((earlier + block_m - 1) // block_m)
    count = tl.load(counts + member)
    end_tile = first_tile + (count + block_m - 1) // block_m
    marked = tl.where(member == tl.num_programs(0) - 1, num_tiles, end_tile)
    for start in range(first_tile, marked, SCAN):
        tl.store(
            tile_members + start + offsets,
            tl.where(start + offsets < end_tile, member, -1),
            mask=start + offsets < marked,
        )
    if count > 0:
        place = first_tile * block_m
        for start in range(0, num_pairs, SCAN):
            is_mine = _leads_to(first_expert + member, routes, start + offsets, num_pairs, per_row)
            tl.store(order + place + tl.cumsum(is_mine, 0) - 1, start + offsets, mask=is_mine > 0)
            place += tl.sum(is_mine)
        tl.store(order + place + offsets, -1, mask=place + offsets < end_tile * block_m)


# Adding up the experts' outputs


def add_routes(
    gpu: Gpu, outputs: torch.Tensor, routes: torch.Tensor, experts: range, residual: torch.Tensor | None
) -> torch.Tensor:
    """Weigh and add each row's [routes, width] outputs. Those of other experts were never written, and are not read."""
    rows = len(routes)
    width = outputs.shape[1]
    out = gpu.empty(rows, width)
    added = None if residual is None else residual.contiguous()
    arguments = outputs, routes, added, out, width, experts.start, experts.stop
    gpu.launch(_add_routes, (rows, triton.cdiv(width, _COLUMNS)), *arguments, routes.shape[1] // 2, _COLUMNS)
    return out


@triton.jit(do_not_specialize=["first_expert", "end_expert"])
def _add_routes(
    outputs: tl.tensor,
    routes: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    first_expert: tl.tensor,
    end_expert: tl.tensor,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """outputs [rows, TOP_K, width], weighted by routes [rows, 2 * TOP_K], + residual, to out [rows, width].

    Grid: (rows, column tiles).
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for place in tl.static_range(TOP_K):
        expert = tl.load(routes + row * 2 * TOP_K + place).to(tl.int32)
        is_here = (expert >= first_expert) & (expert < end_expert)
        mask = columns < tl.where(is_here, width, 0)
        values = tl.load(outputs + (row * TOP_K + place) * width + columns, mask=mask, other=0)
        total += values.to(tl.float32) * tl.where(is_here, tl.load(routes + (row * 2 + 1) * TOP_K + place), 0)
    if residual is not None:
        total += tl.load(residual + row * width + columns, mask=columns < width).to(tl.float32)
    tl.store(out + row * width + columns, total, mask=columns < width)
