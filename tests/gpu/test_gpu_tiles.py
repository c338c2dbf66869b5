"""Which tile a product takes, and that every one of them gives the same results."""

from dataclasses import astuple, replace

import numpy as np
import pytest
import torch

from octavo.backends.base import Activation, LowRank
from octavo.backends.gpu.backend import GpuBackend
from octavo.backends.gpu.kernels import matmul, tiles
from octavo.backends.gpu.kernels.pairs import Pairs, choose_expert_block_m
from octavo.backends.gpu.kernels.weights import WeightFormat, Weights
from octavo.backends.gpu.runtime.cards import TARGETS
from octavo.backends.portable.backend import PortableBackend
from tests.support import interpreter
from tests.support.coded_weights import FORMS
from tests.support.gpu_rig import NARROW, ON_CARD, make_gpu

OPERANDS = {"plain": torch.bfloat16, "fp8": torch.float8_e4m3fn}
MIXTRAL_ON_4, MIXTRAL = (8, 2, 3584, 4096), (8, 2, 14336, 4096)
QWEN3, QWEN3_ON_8, DEEPSEEK_ON_8 = (128, 8, 768, 2048), (128, 8, 192, 4096), (256, 8, 256, 7168)
"""The experts, the routes of a token, an expert's width on one rank, and the model's."""


def stack_of(kind, members, outputs, inputs):
    codes = torch.empty(members * outputs, inputs, device="meta")
    return Weights(WeightFormat(kind), inputs, {"codes": codes}, members=members)


@pytest.mark.parametrize(
    ("arch", "kind", "model", "tokens", "measured"),
    [
        ("sm_90", "plain", QWEN3, 24, (16, 64, 128, 4)),
        ("sm_90", "plain", QWEN3, 512, (64, 128, 64, 4)),
        ("sm_90", "plain", QWEN3, 4096, (128, 256, 64, 8)),
        ("sm_90", "plain", QWEN3_ON_8, 96, (16, 64, 64, 4)),
        ("sm_90", "plain", QWEN3_ON_8, 4096, (128, 128, 64, 8)),
        ("sm_90", "plain", MIXTRAL, 1, (16, 128, 128, 4)),
        ("sm_90", "plain", MIXTRAL, 64, (32, 128, 128, 4)),
        ("sm_90", "fp8", DEEPSEEK_ON_8, 8, (16, 64, 128, 4)),
        ("sm_90", "fp8", DEEPSEEK_ON_8, 4096, (64, 128, 128, 4)),
        ("sm_80", "plain", MIXTRAL_ON_4, 4, (16, 64, 128, 4)),
        ("sm_80", "plain", MIXTRAL_ON_4, 96, (32, 128, 128, 8)),  # Theirs has 4 warps, with which ours would spill.
        ("sm_80", "plain", MIXTRAL_ON_4, 4096, (128, 128, 64, 8)),
        ("sm_120", "plain", QWEN3_ON_8, 64, (16, 64, 64, 4)),
        ("gfx942", "plain", MIXTRAL_ON_4, 4096, (128, 128, 64, 8)),
    ],
)
def test_experts_take_the_tiles_that_others_measured(arch, kind, model, tokens, measured):
    """Rows, outputs, inputs and warps from vLLM's tables. Their entries scatter, and the rule meets only some."""
    count, top_k, width, hidden = model
    pairs = Pairs(tokens, top_k, choose_expert_block_m(tokens * top_k, count), torch.empty(0))
    tile = tiles.choose_tile(TARGETS[arch], stack_of(kind, count, 2 * width, hidden), OPERANDS[kind], pairs)
    assert astuple(tile)[:4] == measured


@pytest.mark.parametrize("kind", ["plain", "fp8", "fp4", "integer", "int4"])
@pytest.mark.parametrize("model", [MIXTRAL, QWEN3, QWEN3_ON_8, DEEPSEEK_ON_8], ids=str)
def test_a_height_has_one_tile_whatever_the_batch(kind, model):
    """Or a step would have to compile a binary that the start had not."""
    count, top_k, width, hidden = model
    weights, operand = stack_of(kind, count, 2 * width, hidden), OPERANDS.get(kind, torch.bfloat16)
    batches = [Pairs(n, top_k, choose_expert_block_m(n * top_k, count), torch.empty(0)) for n in range(1, 4096, 37)]
    for target in TARGETS.values():
        chosen = {(pairs.block_m, tiles.choose_tile(target, weights, operand, pairs)) for pairs in batches}
        assert sorted(height for height, _ in chosen) == [16, 32, 64, 128], target.arch
        assert all(height % tile.block_m == 0 and tile.block_n >= 64 for height, tile in chosen)


@pytest.mark.parametrize("kind", ["plain", "fp8", "fp4", "integer", "int4"])
def test_a_narrow_matrix_is_cut_alike_at_every_height(kind):
    weights = stack_of(kind, 1, 512, 8192)
    for target in TARGETS.values():
        heights = [Pairs.in_groups(rows, 1) for rows in (1, 32, 64, 128)]
        chosen = [tiles.choose_tile(target, weights, OPERANDS.get(kind, torch.bfloat16), pairs) for pairs in heights]
        assert len({tile.block_k for tile in chosen}) == 1, target.arch


@pytest.fixture
def hopper(monkeypatch):
    """A back end on which small matrices take the tiles of large ones, and the list of those that it has taken."""
    gpu = replace(make_gpu(NARROW, batch_invariant=True), max_adapters=1, max_lora_rank=4)
    taken, run = [], matmul._run_matmul
    if not ON_CARD:
        gpu.target = TARGETS["sm_90"]
    monkeypatch.setattr(tiles, "_LEAST_PROGRAMS", 0)
    monkeypatch.setattr(tiles, "_THIN", 0)
    monkeypatch.setattr(matmul, "_run_matmul", lambda *args: taken.append(astuple(args[5])[:3]) or run(*args))
    return GpuBackend(gpu), taken


@pytest.mark.full
def test_the_largest_tile_with_every_epilogue(hopper):
    def scenario(ops):
        rng, draw = np.random.default_rng(0), FORMS["float16"]
        bias, x = rng.standard_normal(300, np.float32), ops.from_host(rng.standard_normal((150, 80), np.float32))
        gate_up = ops.load_gated_matrix(draw(rng, 150, 80), draw(rng, 150, 80), bias, activation=Activation(limit=2))
        matrix = ops.load_matrix([draw(rng, 300, 80)], bias)
        ops.set_adapter(matrix, 1, [LowRank(0, FORMS["float32"](rng, 4, 80), FORMS["float32"](rng, 300, 4))])
        residual = ops.from_host(rng.standard_normal((150, 300), np.float32))
        slots = ops.from_host(np.arange(150, dtype=np.float32)[:, None] % 2)
        results = ops.gated_linear(x, gate_up), ops.linear(x, matrix, residual), ops.linear(x, matrix, slots=slots)
        return np.hstack([ops.to_host(one) for one in results])

    backend, taken = hopper
    got, expected = scenario(backend), scenario(PortableBackend(exact=True))
    np.testing.assert_allclose(got, expected, rtol=0, atol=0.2 if ON_CARD else 0.02)
    assert ON_CARD or taken == [(128, 256, 64)] * 3


@pytest.mark.full
@pytest.mark.parametrize(("outputs", "inputs"), [(130, 512), (8, 1664)], ids=["wide", "narrow"])
def test_every_tile_adds_in_the_same_order(outputs, inputs, hopper, monkeypatch):
    """The second half of each sum cancels the first, so a result is nothing but its rounding."""
    if not ON_CARD:
        interpreter.round_as_instructions_do(monkeypatch)
    (ops, taken), rng = hopper, np.random.default_rng(0)
    half, x = FORMS["float16"](rng, outputs, inputs // 2), 1000 * rng.standard_normal((70, inputs // 2), np.float32)
    matrix, x = ops.load_matrix([np.hstack([half, half])]), ops.from_host(np.hstack([x, -x]))
    last_rows = [ops.to_host(ops.linear(x[-count:], matrix))[-1] for count in (1, 20, 40, 70)]
    assert len(set(taken)) == 4
    assert all(np.array_equal(row, last_rows[0]) for row in last_rows)
    assert ON_CARD or 0 < np.abs(last_rows[0]).max() < 0.01
