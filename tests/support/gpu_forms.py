"""Compiles the kernels for the most involved packed weights, 8-bit latents, attention's options and recurrent ops.

Run it as a module, with architectures. It prints a JSON list, and needs a Triton that does not interpret.
"""

import json
import sys
from dataclasses import asdict

import numpy as np
import torch

from octavo.backends.base import Batch
from octavo.backends.cache_formats import FP8, LatentCoding
from octavo.backends.gpu.backend import GpuBackend
from octavo.backends.gpu.kernels.pooling import mean_rows
from octavo.backends.gpu.runtime.cards import TARGETS
from octavo.backends.gpu.runtime.device import Gpu
from octavo.backends.latent import Entries, LatentAttention
from octavo.core.cache_layout import LayerState, lay_out_cache
from tests.support.attention_rig import Shape
from tests.support.coded_weights import FORMS, integer
from tests.support.op_options import EncoderShape, OptionContext, encoded, row_ops
from tests.support.recurrent_rig import RecurrentRig, convolution, delta_rule, gated_norm, selective_scan

LATENTS = {576: (128, LatentCoding(64)), 512: (64, LatentCoding(64, byte_scales=True))}
"""DeepSeek-V3's and V4's: by an entry's width, the heads and the coding."""


def launch_all(gpu):
    ops, rng = GpuBackend(gpu, FP8), np.random.default_rng(0)
    weights = integer(5, 32, offsets=True, bases_each=8, reordered=True)(rng, 256, 1024)
    ops.linear(gpu.empty(2048, 1024), ops.load_matrix([weights]))
    for form in ("nvfp4", "int4 with levels", "int3 with steps", "int2 with steps and offsets"):
        ops.linear(gpu.empty(1, 512), ops.load_matrix([FORMS[form](rng, 16384, 512)]))
    ops.linear(gpu.empty(1, 512), ops.load_matrix([integer(3, 128)(rng, 16384, 512)]))  # A group fills its tile.
    first = np.zeros(1, np.int32)
    batch = ops.upload(Batch(first, first, np.int32([0, 1]), first[None, None], first))
    for width, (heads, coding) in LATENTS.items():
        entries = Entries(0, width, coding=coding)
        cache = ops.allocate_cache(lay_out_cache([LayerState(coding.entry_bytes(FP8, width))], 32, 1))
        ops.latent.store([gpu.empty(1, width)], entries, cache, batch)
        ops.latent.attend(
            [gpu.empty(1, heads * width)], LatentAttention(heads, 512, 0.1, history=entries), cache, batch
        )


def launch_options(gpu):
    """Gemma 4's heads of 512 need the most shared memory."""
    ops = GpuBackend(gpu)
    for dim, options in [(512, ("normalises_values", "soft_cap")), (256, ("rope", "output_gate", "sinks"))]:
        OptionContext(ops, Shape(8, 2, dim, 32, norms=True, lengths=(4,)), options).run([4])
    OptionContext(ops, Shape(8, 2, 256, 32, lengths=(4,)), ("partial_rope", "adjacent_pairs", "norms_span_heads")).run(
        [4]
    )
    encoded(ops, EncoderShape(2, 1, 256, (4,), reach=2, rope_and_norms=True, bias=True))
    row_ops(ops, 384)


def launch_recurrent(gpu):
    """At the shapes of Qwen3.5-0.8B and Granite 4.0 H Tiny."""
    ops = GpuBackend(gpu)
    RecurrentRig(ops, convolution, (3328, 4, True), 2).whole()
    RecurrentRig(ops, delta_rule, (16, 16, 128, 128), 2).whole()
    RecurrentRig(ops, selective_scan, (48, 1, 64, 128, (0, np.inf)), 2).whole()
    gated_norm(ops, [0], 128, 128, 2048, False)
    gated_norm(ops, [0], 3072, 3072, 3072, True)
    mean_rows(gpu, gpu.empty(4, 4096), gpu.empty(1, 4, dtype=torch.int32), gpu.empty(1, 4096, dtype=torch.float32))


if __name__ == "__main__":
    builds = []
    for arch in sys.argv[1:]:
        gpu = Gpu(TARGETS[arch], torch.device("meta"), torch.bfloat16, batch_invariant=True)
        launch_all(gpu)
        launch_options(gpu)
        launch_recurrent(gpu)
        builds += [{"arch": arch, "name": one.name} | asdict(one.compile(gpu.target)) for one in gpu.traced]
    print(json.dumps(builds))
