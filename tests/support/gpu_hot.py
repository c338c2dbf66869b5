"""Compiles the kernels that take a step's time, at the large models' shapes, and reads their machine code.

Run it as a module, with an architecture and perhaps some cases. It prints a JSON line for each kernel, and needs a
Triton that does not interpret.
"""

import json
import sys
from dataclasses import asdict
from functools import partial

import numpy as np
import torch

from octavo.backends.base import AttentionLayer, Batch
from octavo.backends.cache_formats import FP8, HeadCoding, LatentCoding
from octavo.backends.gpu.backend import GpuBackend
from octavo.backends.gpu.runtime.cards import TARGETS
from octavo.backends.gpu.runtime.device import Gpu
from octavo.backends.latent import Entries, LatentAttention
from octavo.core.cache_layout import LayerState, lay_out_cache
from tests.support.coded_weights import FORMS, REPACKED_INT4
from tests.support.sass import product_loops

ROWS = 256


def prompt(ops, coding, width):
    cache = ops.allocate_cache(lay_out_cache([LayerState(coding.entry_bytes(ops.cache_dtype, width))], 32, 1))
    positions, tables = np.arange(ROWS, dtype=np.int32), np.zeros((1, 1, ROWS // 32), np.int32)
    return cache, ops.upload(Batch(positions, positions, np.int32([0, ROWS]), tables, positions[:1]))


def grouped_query(gpu, heads=32, kv_heads=8, dim=128, cache_dtype=None):
    ops, qkv = GpuBackend(gpu, cache_dtype), gpu.empty(ROWS, (heads + 2 * kv_heads) * dim)
    ops.attention(
        qkv, AttentionLayer(0, heads, kv_heads, dim, 0.1, None), *prompt(ops, HeadCoding(dim), 2 * kv_heads * dim)
    )


def latent(gpu, heads=128, *, sparse=False):
    ops, entries = GpuBackend(gpu), Entries(0, 576, coding=LatentCoding(64))
    step, layer = prompt(ops, entries.coding, 576), LatentAttention(heads, 512, 0.1, history=entries)
    selection = gpu.empty(ROWS, 2048, dtype=torch.int32) if sparse else None
    ops.latent.attend([gpu.empty(ROWS, heads * 512), gpu.empty(ROWS, heads * 64)], layer, *step, selection)


def compressed(gpu):
    ops, coding = GpuBackend(gpu), LatentCoding(64, byte_scales=True)
    states = {"window": Entries(0, 512, window=128, coding=coding), "history": Entries(0, 512, 4, coding=coding)}
    layer, selection = LatentAttention(64, 512, 0.1, **states), gpu.empty(ROWS, 512, dtype=torch.int32)
    ops.latent.attend([gpu.empty(ROWS, 64 * 512)], layer, *prompt(ops, coding, 512), selection)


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


def invariant(launch, gpu):
    gpu.batch_invariant = True
    launch(gpu)


INT4_DECODING = {f"{form}, 1 row": partial(product, form=form, rows=1) for form in ("Octavo's", "AWQ", "Q4_0")}
CASES = INT4_DECODING | {
    "Llama": grouped_query,
    "Llama, FP8 cache": partial(grouped_query, cache_dtype=FP8),
    "Llama, invariant": partial(invariant, grouped_query),
    "Qwen3.5": partial(grouped_query, heads=16, kv_heads=2, dim=256),
    "DeepSeek-V3": latent,
    "DeepSeek-V3, invariant": partial(invariant, latent),
    "DeepSeek-V3, a prompt": expanded,
    "DeepSeek-V3.2": partial(latent, sparse=True),
    "DeepSeek-V4": compressed,
    **{
        f"{form}, {rows} rows": partial(product, form=form, rows=rows)
        for form in ("bfloat16", "fp8", "fp4", "AWQ")
        for rows in (64, 128)
    },
}

if __name__ == "__main__":
    target = TARGETS[sys.argv[1]]
    for case in sys.argv[2:] or CASES:
        gpu = Gpu(target, torch.device("meta"), torch.bfloat16)
        CASES[case](gpu)
        for kernel in (one for one in gpu.traced if one.name.startswith(("attend", "matmul"))):
            sizes = {one.name: one.constant for one in kernel.parameters if isinstance(one.constant, int)}
            report = {"case": case, "sizes": sizes | dict(kernel.options)} | asdict(kernel.compile(target))
            if case in INT4_DECODING and not target.is_amd:
                [report["loop"]] = product_loops(kernel.build(target))
            print(json.dumps(report), flush=True)
