"""Latent attention for prompts, in the expanded form.

The absorbed form multiplies each query with a whole latent, twice: 1,088 products a pair at DeepSeek's sizes. A
prompt's many queries repay making each head's keys and values first, after which a pair takes 320. The prompts'
contexts are copied out of the cache end to end, and expanded for as many heads at a time as a workspace holds.

The choice needs the sequences' lengths on the host, and the two forms round differently. So a captured step, and any
under --batch-invariant, stays absorbed.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from octavo.backends.base import Ints
from octavo.backends.cache_formats import CacheDtype
from octavo.backends.gpu.kernels.cache import (
    GpuCache,
    locate,
    pool_arguments,
    read_entries,
    reading_arguments,
    state_arguments,
)
from octavo.backends.gpu.kernels.kv_splits import start_softmax, store_result, weigh_scores
from octavo.backends.gpu.kernels.weights import Weights
from octavo.backends.gpu.runtime.batch import GpuBatch, send
from octavo.backends.gpu.runtime.cards import KIB
from octavo.backends.gpu.runtime.device import Gpu
from octavo.backends.latent import LatentAttention

WORKSPACE_VALUES = 2**28
"""All of it is taken whatever the step, so the profiling run sees the most. The copied contexts may have half."""
LEAST_STEP_ROWS = 256
LEAST_PROMPT_ROWS = 32
_COPIED_KEYS = 128

Absorbed = Callable[[torch.Tensor, torch.Tensor, GpuBatch], torch.Tensor]
"""The absorbed form, from unrotated and rotated queries to the heads' values."""


class _Prompt(NamedTuple):
    first_row: int
    num_rows: int
    context: int
    first_key: int
    """Among the copied contexts."""


def may_expand(gpu: Gpu, batch: GpuBatch, to_latent: Weights, from_latent: Weights) -> bool:
    is_plain = to_latent.format.kind == from_latent.format.kind == "plain"
    return is_plain and batch.on_host is not None and batch.num_rows >= LEAST_STEP_ROWS and not gpu.batch_invariant


def attend(
    gpu: Gpu,
    unrotated: torch.Tensor,
    rotated: torch.Tensor,
    to_latent: Weights,
    from_latent: Weights,
    layer: LatentAttention,
    cache: GpuCache,
    dtype: CacheDtype,
    batch: GpuBatch,
    absorbed: Absorbed,
) -> torch.Tensor:
    """[rows, heads * from_latent.N]. The rows of sequences that would not gain go through `absorbed`."""
    assert layer.history is not None and batch.on_host is not None
    heads, latent, width = layer.num_heads, layer.value_dim, layer.history.width
    key_dim, value_dim = to_latent.K, from_latent.N
    prompts = _choose_prompts(batch.on_host.row_starts, batch.on_host.positions, latent, width, key_dim + value_dim)
    out = gpu.empty(batch.num_rows, heads * value_dim)

    is_left = np.ones(batch.num_rows, bool)
    for prompt in prompts:
        is_left[prompt.first_row : prompt.first_row + prompt.num_rows] = False
    left, step = np.flatnonzero(is_left), max(WORKSPACE_VALUES // (2 * heads * latent), 1)
    for start in range(0, len(left), step):
        rows = send(gpu, left[start : start + step])
        part = replace(batch, positions=batch.positions[rows], table_starts=tuple(t[rows] for t in batch.table_starts))
        out[rows] = absorbed(unrotated[rows], rotated[rows], part).to(out.dtype)
    if not prompts:
        return out

    num_keys = prompts[-1].first_key + prompts[-1].context
    workspace = gpu.empty(WORKSPACE_VALUES)
    entries = workspace[: num_keys * width].view(num_keys, width)
    room = workspace[triton.cdiv(entries.numel(), 128) * 128 :]
    runs = [
        (prompt.first_row, first, min(first + _COPIED_KEYS, prompt.context), prompt.first_key)
        for prompt in prompts
        for first in range(0, prompt.context, _COPIED_KEYS)
    ]
    keywords = pool_arguments(cache, batch) | state_arguments(layer.history, cache, batch)
    keywords |= reading_arguments(gpu, layer.history, dtype) | {"DIM": max(triton.next_power_of_2(width), 16)}
    gpu.launch(_copy_contexts, (len(runs),), send(gpu, np.array(runs, np.int32)), entries, **keywords)

    sizes = _choose_tile(gpu, key_dim, width - latent, value_dim)
    tiles = [
        (p.first_row + first, min(sizes["TILE"], p.num_rows - first), p.context - p.num_rows + first, p.first_key)
        for p in prompts
        for first in range(0, p.num_rows, sizes["TILE"])
    ]
    tiles.sort(key=lambda tile: -tile[2])  # Those with the most to do start first.
    table = send(gpu, np.array(tiles, np.int32))
    queries = unrotated.to(gpu.dtype).contiguous(), rotated.to(gpu.dtype).contiguous()
    key_weights = to_latent.codes.view(heads, latent, key_dim).transpose(1, 2).to(gpu.dtype)
    value_weights = from_latent.codes.view(heads, value_dim, latent).to(gpu.dtype)
    weights = torch.cat([key_weights, value_weights], dim=1)
    per_round = min(len(room) // (num_keys * (key_dim + value_dim)), heads)
    for first_head in range(0, heads, per_round):
        own = weights[first_head : first_head + per_round]
        expanded = room[: num_keys * len(own) * (key_dim + value_dim)].view(num_keys, -1)
        torch.mm(entries[:, :latent], own.flatten(0, 1).T, out=expanded)
        arrays = *queries, expanded, entries, table, out
        numbers = first_head, len(own), heads, layer.scale * math.log2(math.e)
        gpu.launch(
            _attend_expanded, (len(tiles) * len(own),), *arrays, *numbers, latent, **sizes, enable_fp_fusion=True
        )
    return out


def _choose_prompts(row_starts: Ints, positions: Ints, latent: int, width: int, head_values: int) -> list[_Prompt]:
    """The sequences for which the expanded form takes fewer products, as far as the workspace goes."""
    saved_by_pair = 2 * latent - head_values
    most_keys = WORKSPACE_VALUES // 2 // max(width, head_values) - 128
    prompts, num_keys = [], 0
    counts = np.diff(row_starts)
    for sequence in np.flatnonzero(counts >= LEAST_PROMPT_ROWS):
        first_row, num_rows = int(row_starts[sequence]), int(counts[sequence])
        cached = int(positions[first_row])
        gains = (cached + num_rows // 2) * num_rows * saved_by_pair >= cached * latent * head_values
        if gains and num_keys + cached + num_rows <= most_keys:
            prompts.append(_Prompt(first_row, num_rows, cached + num_rows, num_keys))
            num_keys += cached + num_rows
    return prompts


def _choose_tile(gpu: Gpu, key_dim: int, rotated_dim: int, value_dim: int) -> dict[str, int]:
    dims = {"KEY_DIM": key_dim, "ROTATED_DIM": rotated_dim, "VALUE_DIM": value_dim}
    query_bytes, rotated_bytes, value_bytes = (_padded(dim) * gpu.dtype.itemsize for dim in dims.values())
    query_bytes += rotated_bytes
    room = gpu.target.shared_bytes - 8 * KIB
    tile = next((tile for tile in (128, 64, 32) if tile * max(query_bytes, 2 * value_bytes) <= min(room, 64 * KIB)), 16)
    if 2 * tile * query_bytes > room:
        tile = max(tile // 2, 16)
    room -= tile * query_bytes
    keys = next((keys for keys in (64, 32) if 3 * keys * (query_bytes + value_bytes) <= room), 16)
    stages = 2 if gpu.target.is_amd else 3
    padded = {f"PADDED_{name}": _padded(dim) for name, dim in dims.items()}
    return dims | padded | {"TILE": tile, "KEYS": keys, "num_warps": 8, "num_stages": stages}


def _padded(dim: int) -> int:
    return int(max(triton.next_power_of_2(dim), 16))


@triton.jit
def _copy_contexts(
    runs: tl.tensor,
    entries: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    pool: tl.tensor,
    page_bytes: tl.tensor,
    table_starts: tl.tensor,
    offset: tl.tensor,
    PER_BLOCK: tl.constexpr,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    CODED: tl.constexpr,
    GROUP: tl.constexpr,
    BYTE_SCALES: tl.constexpr,
    BODY: tl.constexpr,
    SCALES: tl.constexpr,
    HAS_FP8: tl.constexpr,
    OPERAND: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """The cache to entries [keys, WIDTH]. Grid: (runs,).

    runs [runs, 4] has a row of the sequence, the first position and the end, and where the context begins in `entries`.
    """
    runs += 4 * tl.program_id(0)
    table = block_tables + tl.load(table_starts + tl.load(runs))
    end, first_key = tl.load(runs + 2), tl.load(runs + 3)
    columns = tl.arange(0, DIM)[None, :]
    for start in range(tl.load(runs + 1), end, 4):
        keys = start + tl.arange(0, 4)
        bodies, scales = locate(keys, keys < end, table, offset, page_bytes, PER_BLOCK, BODY, SCALES)
        values = read_entries(
            pool, bodies, scales, keys < end, 0, DIM, FORMAT, WIDTH, CODED, GROUP, BYTE_SCALES, BODY, HAS_FP8, OPERAND
        )
        places = (first_key + keys)[:, None] * WIDTH + columns
        tl.store(entries + places, values, mask=(keys < end)[:, None] & (columns < WIDTH))


@triton.jit(do_not_specialize=["first_head", "own_heads", "num_heads"])
def _attend_expanded(
    unrotated: tl.tensor,
    rotated: tl.tensor,
    expanded: tl.tensor,
    entries: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    first_head: tl.tensor,
    own_heads: tl.tensor,
    num_heads: tl.tensor,
    scale: tl.tensor,
    LATENT: tl.constexpr,
    KEY_DIM: tl.constexpr,
    ROTATED_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    PADDED_ROTATED_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    TILE: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Queries over expanded [keys, own_heads, KEY_DIM + VALUE_DIM] and the entries' rotated ends, to `out`.

    Grid: (own_heads * tiles,). tiles [tiles, 4] has the first row, the rows, the first position and the first key.
    """
    num_tiles = tl.num_programs(0) // own_heads
    head = tl.program_id(0) // num_tiles
    tiles += 4 * (tl.program_id(0) % num_tiles)
    num_rows, origin, first_key = tl.load(tiles + 1), tl.load(tiles + 2), tl.load(tiles + 3)
    tokens = tl.minimum(tl.arange(0, TILE), num_rows - 1)
    pairs = (tl.load(tiles) + tokens) * num_heads + first_head + head
    query = _load_rows(unrotated, pairs.to(tl.int64) * KEY_DIM, KEY_DIM, PADDED_KEY_DIM)
    rotated_query = _load_rows(rotated, pairs.to(tl.int64) * ROTATED_DIM, ROTATED_DIM, PADDED_ROTATED_DIM)

    row_max, exp_sum, acc = start_softmax(None, pairs, PADDED_VALUE_DIM)
    clear = (origin + 1) // KEYS * KEYS
    for is_edge in tl.static_range(2):  # Only the keys among the tile's own tokens need a mask.
        for start in range(clear if is_edge else 0, origin + num_rows if is_edge else clear, KEYS):
            key_positions = start + tl.arange(0, KEYS)
            keys = first_key + (tl.minimum(key_positions, origin + num_rows - 1) if is_edge else key_positions)
            heads = (keys * own_heads + head) * (KEY_DIM + VALUE_DIM)
            key = _load_rows(expanded, heads, KEY_DIM, PADDED_KEY_DIM)
            rotated_key = _load_rows(entries, keys * (LATENT + ROTATED_DIM) + LATENT, ROTATED_DIM, PADDED_ROTATED_DIM)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            scores = tl.dot(rotated_query, tl.trans(rotated_key), scores, input_precision="ieee")
            if is_edge:
                scores = tl.where(key_positions[None, :] <= origin + tokens[:, None], scores, -float("inf"))
            weights, decay, row_max, exp_sum = weigh_scores(scores, scale, row_max, exp_sum)
            values = _load_rows(expanded, heads + KEY_DIM, VALUE_DIM, PADDED_VALUE_DIM)
            acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
    pairs = tl.where(tl.arange(0, TILE) < num_rows, pairs, -1)
    store_result(row_max, exp_sum, acc, pairs, num_heads, None, out, VALUE_DIM)


@triton.jit
def _load_rows(values: tl.tensor, starts: tl.tensor, DIM: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(values + starts[:, None] + columns, mask=columns < DIM, other=0)
