"""Compiles the kernels that take a step's time, at the large models' shapes, and reads their machine code.

Run it as a module, with an architecture and perhaps some cases. It prints a JSON line for each kernel, and needs a
Triton that does not interpret.
"""

import json
import re
import sys
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import torch

from octavo.backends.base import AttentionLayer, Batch
from octavo.backends.cache_formats import FP8, HeadCoding, LatentCoding
from octavo.backends.gpu.backend import GpuBackend
from octavo.backends.gpu.kernels.matmul import multiply
from octavo.backends.gpu.kernels.moe import sort_by_expert
from octavo.backends.gpu.kernels.selection import draw_tokens, score_rows
from octavo.backends.gpu.kernels.weights import upload
from octavo.backends.gpu.runtime.cards import TARGETS
from octavo.backends.gpu.runtime.device import Gpu
from octavo.backends.latent import Entries, LatentAttention
from octavo.core.cache_layout import LayerState, lay_out_cache
from tests.support.coded_weights import FORMS, REPACKED_INT4
from tests.support.gpu_forms import launch_recurrent
from tests.support.sass import product_loops

ROWS = 256
MULTIPLYING = ("attend", "matmul", "score_keys")
HOT = (*MULTIPLYING, "keep_best", "survey", "shortlist", "draw", "collect_best", "convolve", "scan")
"""How the kernels' names begin."""
UNGATED = {"is_gated": False, "activation": None}
"""The epilogue's options are run-time flags, and do not reach the binary."""


def prompt(ops, coding, width):
    cache = ops.allocate_cache(lay_out_cache([LayerState(coding.entry_bytes(ops.cache_dtype, width))], 32, 1))
    positions, tables = np.arange(ROWS, dtype=np.int32), np.zeros((1, 1, ROWS // 32), np.int32)
    return cache, ops.upload(Batch(positions, positions, np.int32([0, ROWS]), tables, positions[:1]))


def grouped_query(gpu, heads=32, kv_heads=8, dim=128, cache_dtype=None):
    ops, qkv = GpuBackend(gpu, cache_dtype), gpu.empty(ROWS, (heads + 2 * kv_heads) * dim)
    ops.attention(
        qkv, AttentionLayer(0, heads, kv_heads, dim, 0.1, None), *prompt(ops, HeadCoding(dim), 2 * kv_heads * dim)
    )


def latent(gpu, heads=128, *, sparse=False, cache_dtype=None):
    ops, entries = GpuBackend(gpu, cache_dtype), Entries(0, 576, coding=LatentCoding(64))
    step, layer = prompt(ops, entries.coding, 576), LatentAttention(heads, 512, 0.1, history=entries)
    selection = gpu.empty(ROWS, 2048, dtype=torch.int32) if sparse else None
    ops.latent.attend([gpu.empty(ROWS, heads * 512), gpu.empty(ROWS, heads * 64)], layer, *step, selection)


def compressed(gpu, cache_dtype=None):
    ops, coding = GpuBackend(gpu, cache_dtype), LatentCoding(64, byte_scales=True)
    states = {"window": Entries(0, 512, window=128, coding=coding), "history": Entries(0, 512, 4, coding=coding)}
    layer, selection = LatentAttention(64, 512, 0.1, **states), gpu.empty(ROWS, 512, dtype=torch.int32)
    ops.latent.attend([gpu.empty(ROWS, 64 * 512)], layer, *prompt(ops, coding, 512), selection)


def indexer(gpu, cache_dtype=None):
    ops, keys = GpuBackend(gpu, cache_dtype), Entries(0, 128)
    queries, weights = gpu.empty(ROWS, 64 * 128), gpu.empty(ROWS, 64, dtype=torch.float32)
    ops.latent.select(queries, weights, keys, 2048, *prompt(ops, keys.coding, 128))


def sampling(gpu):
    logits, filters = (gpu.empty(ROWS, width, dtype=torch.float32) for width in (151_936, 3))
    draw_tokens(gpu, logits, gpu.empty(ROWS, 4, dtype=torch.int64), filters, keep_processed=False)
    score_rows(gpu, logits, gpu.empty(ROWS, 2, dtype=torch.int32), 20)


def expanded(gpu):
    ops, entries = GpuBackend(gpu), Entries(0, 576, coding=LatentCoding(64))
    shapes, layer = [(512, 128), (128, 512)], LatentAttention(2, 512, 0.1, history=entries)
    stacks = [ops.load_stack([ops.load_matrix([np.zeros(shape, np.float16)]) for _ in range(2)]) for shape in shapes]
    ops.attend_expanded(gpu.empty(ROWS, 256), gpu.empty(ROWS, 128), *stacks, layer, *prompt(ops, entries.coding, 576))


def product(gpu, form, rows):
    """A stack never goes to torch. Only the sizes' alignment reaches the binary."""
    ops, rng = GpuBackend(gpu), np.random.default_rng(0)
    stack = ops.load_stack([ops.load_matrix([(FORMS | REPACKED_INT4)[form](rng, 256, 512)]) for _ in range(2)])
    ops.grouped_linear(gpu.empty(rows, 1024), stack)


def experts(gpu, form, rows, count=128, top_k=8, outputs=1536, inputs=2048):
    """By default, Qwen3-30B-A3B's gates and ups. `rows` are a tile's."""
    one = upload(gpu, [(FORMS | REPACKED_INT4)[form](np.random.default_rng(0), 128, inputs)], None, **UNGATED)
    planes = {name: plane.new_empty(count * outputs, plane.shape[1]) for name, plane in one.planes.items()}
    x = gpu.empty(rows * count // top_k * 5 // 8, inputs)
    pairs = sort_by_expert(gpu, gpu.empty(len(x), 2 * top_k, dtype=torch.float32), range(count), count)
    assert pairs.block_m == rows
    multiply(gpu, x, replace(one, planes=planes, members=count), pairs)


def instructions(built, target):
    """The kinds of matrix instruction, less the number of rows, and how many neighbouring inputs a thread holds."""
    names = re.findall(r"\b(?:mma\.sync|wgmma\.mma_async|v_mfma)\S+", built.asm["amdgcn" if target.is_amd else "ptx"])
    return sorted(
        {re.sub(r"n\d+k", "k", name) for name in names} | set(re.findall(r"kWidth = \d+", built.asm["ttgir"]))
    )


def invariant(launch, gpu):
    gpu.batch_invariant = True
    launch(gpu)


INT4_DECODING = {f"{form}, 1 row": partial(product, form=form, rows=1) for form in ("Octavo's", "AWQ", "Q4_0")}
EXPERT_FORMS = ("bfloat16", "fp8", "fp4", "AWQ", "int6 with steps")
EXPERTS = {
    f"{form} experts, {rows} rows": partial(experts, form=form, rows=rows)
    for form in EXPERT_FORMS
    for rows in (16, 32, 64, 128)
}
CASES = (
    INT4_DECODING
    | EXPERTS
    | {
        "Llama": grouped_query,
        "Llama, FP8 cache": partial(grouped_query, cache_dtype=FP8),
        "Llama, invariant": partial(invariant, grouped_query),
        "Qwen3.5": partial(grouped_query, heads=16, kv_heads=2, dim=256),
        "DeepSeek-V3": latent,
        "DeepSeek-V3, invariant": partial(invariant, latent),
        "DeepSeek-V3, FP8 cache": partial(latent, cache_dtype=FP8),
        "DeepSeek-V3, a prompt": expanded,
        "DeepSeek-V3.2": partial(latent, sparse=True),
        "DeepSeek-V3.2, FP8 cache": partial(latent, sparse=True, cache_dtype=FP8),
        "DeepSeek-V4": compressed,
        "DeepSeek-V4, FP8 cache": partial(compressed, cache_dtype=FP8),
        "the indexer": indexer,
        "the indexer, FP8 cache": partial(indexer, cache_dtype=FP8),
        "recurrent layers": launch_recurrent,
        "sampling": sampling,
        **{
            f"{form}, {rows} rows": partial(product, form=form, rows=rows)
            for form in EXPERT_FORMS
            for rows in (64, 128)
        },
    }
)

if __name__ == "__main__":
    target = TARGETS[sys.argv[1]]
    for case in sys.argv[2:] or CASES:
        gpu = Gpu(target, torch.device("meta"), torch.bfloat16)
        CASES[case](gpu)
        for kernel in (one for one in gpu.traced if one.name.startswith(HOT)):
            sizes = {one.name: one.constant for one in kernel.parameters if isinstance(one.constant, int)}
            report = {"case": case, "kernel": kernel.name, "sizes": sizes | dict(kernel.options)}
            report |= asdict(kernel.compile(target))
            if case in INT4_DECODING and not target.is_amd:
                [report["loop"]] = product_loops(kernel.build(target))
            if case in EXPERTS:
                report["instructions"] = instructions(kernel.build(target), target)
            print(json.dumps(report), flush=True)
