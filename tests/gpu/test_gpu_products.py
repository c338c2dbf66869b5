"""The gpu back end's products, experts and adapters, against the portable ones."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

from octavo.backends import host_weights
from octavo.backends.base import Activation, Batch, IntegerTensor, LowRank
from octavo.backends.gpu.backend import GpuBackend
from octavo.backends.gpu.kernels import int4, matmul
from octavo.backends.gpu.kernels.inputs import hadamard
from octavo.backends.portable.backend import PortableBackend
from octavo.backends.shared_experts import MODEL_PASS, SharedExperts
from tests.support.coded_weights import FORMS, REPACKED_INT4
from tests.support.gpu_rig import NARROW, ON_CARD, make_gpu

pytestmark = pytest.mark.full

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, NARROW], ids=["float32", "16 bits"])


def backend_for(dtype=torch.float32, *, batch_invariant=False, fp8_instructions=False):
    gpu = replace(make_gpu(dtype, batch_invariant=batch_invariant), max_adapters=3, max_lora_rank=20)
    if fp8_instructions and not ON_CARD:
        gpu.target = replace(gpu.target, arch="sm_90")
    return GpuBackend(gpu)


def run(backend, scenario):
    """A scenario takes a back end and a generator, which gives each back end the same numbers."""
    return backend.to_host(scenario(backend, np.random.default_rng(0)))


class Fp8Oracle(PortableBackend):
    """Exact products of inputs that were rounded as the card's FP8 instructions need them."""

    def __init__(self, dtype, group):
        super().__init__(exact=True)
        self._dtype, self._group = dtype, group

    def rounded(self, x):
        x = torch.from_numpy(x).to(self._dtype).float().numpy()
        runs = np.split(x, range(self._group, x.shape[1], self._group), axis=1)
        scales = [np.maximum(np.abs(run).max(1, keepdims=True), np.float32(2**-24)) / np.float32(448) for run in runs]
        codes = [(run / scale).astype(ml_dtypes.float8_e4m3fn) for run, scale in zip(runs, scales, strict=True)]
        return np.hstack([own.astype(np.float32) * scale for own, scale in zip(codes, scales, strict=True)])

    def linear(self, x, matrix, residual=None):
        return super().linear(self.rounded(x), matrix, residual)

    def mix_experts(self, x, routes, gate_up, down, residual):
        out, (ids, weights) = residual.copy(), np.hsplit(routes, 2)
        for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
            own = self.linear(self.gated_linear(self.rounded(x), first), second)
            out += own * (weights * (ids == expert)).sum(1, keepdims=True)
        return out


def check(backend, scenario, form="", tolerance=None):
    oracle = PortableBackend(exact=True)
    if form in ("fp8", "fp8 by row") and backend.gpu.target.has_fp8 and backend.gpu.dtype != torch.float32:
        oracle = Fp8Oracle(backend.gpu.dtype, 128)
    got, expected = run(backend, scenario), run(oracle, scenario)
    atol = (tolerance or TOLERANCES[backend.gpu.dtype]) * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(got, expected, rtol=0, atol=atol, equal_nan=False, strict=True)


def rows(ops, rng, count, width):
    return ops.from_host(rng.standard_normal((count, width), np.float32))


def parts(form, rng, sizes, inputs):
    drawn = [(FORMS | REPACKED_INT4)[form](rng, size, inputs) for size in sizes]
    if isinstance(drawn[0], IntegerTensor):
        return [replace(part, input_order=drawn[0].input_order) for part in drawn]
    return drawn


def low_rank(rng, first, outputs, inputs, rank):
    a, b = rng.standard_normal((rank, inputs), np.float32), rng.standard_normal((outputs, rank), np.float32)
    return LowRank(first, a / np.float32(inputs**0.5), b / np.float32(rank**0.5))


def slots_of(ops, values):
    return ops.from_host(np.array(values, np.float32)[:, None])


def routes_of(ops, rng, count, num_experts, top_k):
    """Expert 0 is in most of them, and the last in none."""
    ids = np.argsort(rng.random((count, num_experts - 1)) * np.r_[0.2, np.ones(num_experts - 2)])[:, :top_k]
    return ops.from_host(np.hstack([ids, rng.uniform(0.1, 1, ids.shape)]).astype(np.float32))


def load_experts(ops, rng, form, count, hidden, width):
    gate_ups = [
        ops.load_gated_matrix(*parts(form, rng, [width] * 2, hidden), activation=Activation(limit=1.5))
        for _ in range(count)
    ]
    downs = [ops.load_matrix(parts(form, rng, [hidden], width)) for _ in range(count)]
    return gate_ups, downs, ops.load_stack(gate_ups), ops.load_stack(downs)


@DTYPES
@pytest.mark.parametrize("form", FORMS)
def test_linear_with_bias_and_residual(form, dtype):
    def scenario(ops, rng):
        inputs = 288 if "rotated" in form else 278
        matrix = ops.load_matrix(parts(form, rng, [37, 30], inputs), rng.standard_normal(67, np.float32))
        return ops.linear(rows(ops, rng, 19, inputs), matrix, rows(ops, rng, 19, 67))

    check(backend_for(dtype, batch_invariant=True), scenario, form)


@pytest.mark.parametrize("form", FORMS)
def test_embedding_of_a_rank_s_tokens(form):
    def scenario(ops, rng):
        ids = np.array([7, 4, 5, 27, 28, 7], np.int32)
        batch = Batch(ids, ids * 0, np.arange(7, dtype=np.int32), np.zeros((1, 6, 1), np.int32), ids[:0])
        return ops.embed(ops.load_matrix(parts(form, rng, [23], 288)), ops.upload(batch), 5)

    check(backend_for(), scenario)


def test_a_table_of_ids_stays_exact_among_narrow_activations():
    ops, ids, table = backend_for(NARROW), np.arange(2, dtype=np.int32), np.float32([[16383, 2049], [257, 0]])
    batch = Batch(ids, ids, np.int32([0, 2]), np.zeros((1, 1, 1), np.int32), ids)
    assert np.array_equal(ops.to_host(ops.embed(ops.load_matrix([table]), ops.upload(batch))), table)


@DTYPES
@pytest.mark.parametrize("count", [0, 1, 70, 200])
@pytest.mark.parametrize(("form", "batch_invariant"), [("float16", False), ("fp4", True)])
def test_gated_mlp_at_each_block_m(form, batch_invariant, count, dtype):
    def scenario(ops, rng):
        gate_up = ops.load_gated_matrix(
            *parts(form, rng, [66] * 2, 50), rng.standard_normal(132, np.float32), activation=Activation(limit=1)
        )
        down, x = ops.load_matrix(parts(form, rng, [50], 66)), rows(ops, rng, count, 50)
        return ops.linear(ops.gated_linear(x, gate_up), down, ops.linear(ops.gated_linear(x, gate_up), down))

    check(backend_for(dtype, batch_invariant=batch_invariant), scenario)


@pytest.mark.parametrize(("form", "outputs"), [("int6 with steps", 140), ("float16", 5)])
def test_split_k(form, outputs):
    def scenario(ops, rng):
        return ops.linear(rows(ops, rng, 3, 1700), ops.load_matrix(parts(form, rng, [outputs], 1700)))

    check(backend_for(), scenario)


def test_a_router_s_logits_are_not_rounded():
    def scenario(ops, rng):
        x, router = (rng.integers(-100, 100, (count, 1100)).astype(np.float32) for count in (3, 60))
        return ops.linear(ops.from_host(x), ops.load_matrix([router.astype(np.float16)]))

    check(backend_for(NARROW), scenario, tolerance=1e-7)


@pytest.mark.parametrize(
    ("form", "count", "group"), [("fp8", 5, 128), ("fp8", 70, 128), ("fp8 by row", 5, 128), ("fp8 by row", 20, 304)]
)
def test_fp8_products_against_an_exact_oracle(form, count, group, monkeypatch):
    """The last takes torch's scaled product, which scales whole rows. Only the result's own rounding is allowed."""
    backend, calls, scaled_mm = backend_for(torch.bfloat16, fp8_instructions=True), [], torch._scaled_mm
    if not backend.gpu.target.has_fp8 or (group > 128 and backend.gpu.target.capability not in (89, 90)):
        pytest.skip("this card lacks the product")
    monkeypatch.setattr(torch, "_scaled_mm", lambda *args, **options: calls.append(1) or scaled_mm(*args, **options))

    def scenario(ops, rng):
        x = np.ldexp(
            rng.standard_normal((count, 304), np.float32), rng.integers(-3, 3, (count, 3)).repeat(128, 1)[:, :304]
        )
        return ops.linear(ops.from_host(x), ops.load_matrix(parts(form, rng, [144], 304)))

    got, exact, unrounded = (
        run(ops, scenario) for ops in (backend, Fp8Oracle(torch.bfloat16, group), PortableBackend(exact=True))
    )
    # A card's FP8 instructions keep about 14 bits of their running sums.
    allowed = 2**-8 * np.abs(exact) + (2**-10 if ON_CARD else 2**-20) * np.abs(exact).max(1, keepdims=True)
    assert (np.abs(got - exact) <= allowed).all()
    assert (np.abs(got - unrounded) > allowed).mean() > 0.5
    assert len(calls) == (group > 128)


@pytest.mark.parametrize("size", [4, 128])
def test_the_hadamard_transform_keeps_a_nan_to_its_own_run(size, gpu):
    x = np.random.default_rng(0).standard_normal((3, 3 * size), np.float32)
    x[1, -1] = np.nan
    got = hadamard(gpu, gpu.tensor(x), size).cpu().numpy()
    np.testing.assert_allclose(got, host_weights.hadamard(x, size), rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_fp8_activations_do_not_hide_nan():
    ops, rng = backend_for(NARROW, fp8_instructions=True), np.random.default_rng(0)
    x = rows(ops, rng, 3, 256)
    x[0, 200], x[1, 3] = torch.nan, torch.inf
    out = ops.to_host(ops.linear(x, ops.load_matrix(parts("fp8", rng, [32], 256))))
    assert np.isfinite(out).mean(1).tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("form", "inputs", "dtype"),
    [
        *((form, 512, torch.bfloat16) for form in REPACKED_INT4),
        ("Q4_0", 384, torch.float16),
        ("AWQ", 384, torch.float16),
    ],
    ids=str,
)
def test_repacked_int4_as_a_product_and_as_a_table(form, inputs, dtype):
    def scenario(ops, rng):
        matrix, ids = ops.load_matrix(parts(form, rng, [67], inputs)), np.int32([66, 0, 40])
        assert isinstance(ops, PortableBackend) or matrix.stack.weights.format.kind == "int4"
        batch = Batch(ids, ids * 0, np.arange(4, dtype=np.int32), np.zeros((1, 3, 1), np.int32), ids[:0])
        embedded = ops.scale(ops.embed(matrix, ops.upload(batch)), inputs**0.5)
        return ops.join_columns([ops.linear(rows(ops, rng, 3, inputs), matrix), embedded])

    check(backend_for(dtype), scenario, tolerance=TOLERANCES[dtype] / 3)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_the_assembly_of_int4_step_by_step(dtype):
    """The interpreter runs no PTX, so this does, by the manual's definitions of its four instructions."""
    halfwords = np.arange(2**16, dtype=np.uint16)
    scales, offsets = np.random.default_rng(0).standard_normal((2, 2**16)).astype(dtype)

    def fma(*words):
        a, b, c = (np.broadcast_to(word, 2**15).copy().view(dtype).astype(np.float64) for word in words)
        return (a * b + c).astype(dtype).view(np.uint32)

    def lop3(a, b, c, table):
        terms = [(a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table >> i & 1]
        return np.bitwise_or.reduce(terms)

    steps = {"mov.b32": np.uint32, "shr.b32": np.right_shift, "lop3.b32": lop3}
    steps["fma.rn.f16x2" if dtype == np.float16 else "fma.rn.bf16x2"] = fma
    for shift in (0, 4, 8, 12):
        held = {"$1": halfwords, "$2": np.uint32([shift]), "$4": scales, "$5": offsets}
        held = {name: values.view(np.uint32) for name, values in held.items()}
        for line in int4.assembly(getattr(torch, np.dtype(dtype).name)).split(";")[1:-1]:
            name, target, *operands = line.replace(",", "").split()
            held[target] = steps[name](*(held[one] if one in held else np.uint32(int(one, 0)) for one in operands))
        expected = ((halfwords >> shift & 15) - 8.0) * scales.astype(np.float64) + offsets.astype(np.float64)
        np.testing.assert_array_equal(held["$0"].view(dtype), expected.astype(dtype))


def test_experts_tiles_follow_from_the_experts_of_all_ranks(monkeypatch):
    """Four of 64 experts get 2 of the 128 pairs each, not 32."""
    ops, rng, heights = backend_for(), np.random.default_rng(0), []
    monkeypatch.setattr(matmul, "_run_matmul", lambda *args: heights.append(args[5].block_m))
    *_, gate_up, down = load_experts(ops, rng, "float32", 4, 16, 16)
    for total in (64, None):
        ops.mix_experts(rows(ops, rng, 16, 16), routes_of(ops, rng, 16, 64, 8), gate_up, down, num_experts=total)
    assert heights == [16, 16, 64, 64]


@pytest.mark.parametrize("form", ["bfloat16", "fp8 in small blocks", "int4 reordered and rotated"])
@pytest.mark.parametrize(("count", "groups"), [(0, 3), (21, 3), (2, 1)])
def test_grouped_linear(form, count, groups):
    def scenario(ops, rng):
        stack = ops.load_stack([ops.load_matrix(parts(form, rng, [21], 48)) for _ in range(groups)])
        return ops.grouped_linear(rows(ops, rng, count, groups * 48), stack)

    check(backend_for(), scenario)


def test_members_may_differ_in_whether_they_share_bases():
    def scenario(ops, rng):
        first, second = parts("int5 with unshared bases", rng, [9, 9], 288)
        second = replace(second, scales=replace(second.scales, base=second.scales.base[:, [0] * 9]))
        return ops.grouped_linear(
            rows(ops, rng, 2, 576), ops.load_stack([ops.load_matrix([p]) for p in (first, second)])
        )

    check(backend_for(), scenario)


@pytest.mark.parametrize(
    ("form", "bits"),
    [
        ("fp8", 8.25),
        ("fp4", 4.25),
        ("int6 with steps", 6.5625),
        ("int5 with steps and offsets", 5.625),
        ("int2 with steps and offsets", 2.625),
        ("nvfp4", 4.5625),
    ],
)
def test_weights_stay_packed(form, bits):
    ops, rng = backend_for(), np.random.default_rng(0)
    ops.load_stack([ops.load_matrix(parts(form, rng, [128], 512)) for _ in range(2)])
    assert ops.loaded_bytes() * 8 == bits * 2 * 128 * 512


@DTYPES
@pytest.mark.parametrize(
    ("form", "count"),
    [("bfloat16", 0), ("bfloat16", 1), ("bfloat16", 23), ("fp8", 400), ("fp4", 90), ("int4 reordered and rotated", 23)],
)
def test_experts(form, count, dtype):
    # On a card, an inner value that differs in its last bit may round to the next FP8 code.
    tolerance = 0.04 if form == "fp8" and ON_CARD and dtype == NARROW else None

    def scenario(ops, rng):
        *_, gate_up, down = load_experts(ops, rng, form, 6, 48, 32)
        x, routes = rows(ops, rng, count, 48), routes_of(ops, rng, count, 6, 3)
        return ops.mix_experts(x, routes, gate_up, down, rows(ops, rng, count, 48))

    check(backend_for(dtype, fp8_instructions=form == "fp8"), scenario, form, tolerance)


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_replicas_share_their_experts(batch_invariant):
    """Three replicas with 3, 1 and no rows. Each runs again, until what it receives has all been sent."""
    counts, bounds, board = [3, 1, 0], (0, 2, 3, 5), {}

    class Exchange:
        size, most_rows = 3, 3

        def __init__(self, replica):
            self.replica, self.calls = replica, 0

        def gather(self, part, out):
            self.all_to_all(part.repeat(3, 1), out)

        def all_to_all(self, sent, out, *counts):
            self.calls += 1
            board[self.calls, self.replica] = sent.clone().chunk(3)
            assert len(sent) == len(out) == 3 * 4  # The size of the graph that would hold three rows.
            for peer, place in enumerate(out.chunk(3)):
                place[:] = board[self.calls, peer][self.replica] if (self.calls, peer) in board else -1

    def replica(index):
        ops, rng = backend_for(batch_invariant=batch_invariant), np.random.default_rng(0)
        gate_ups = [
            ops.load_gated_matrix(*parts("float32", rng, [11] * 2, 20), activation=Activation(limit=1.5))
            for _ in range(5)
        ]
        downs = [ops.load_matrix(parts("float32", rng, [20], 11)) for _ in range(5)]
        stacks = [ops.load_stack(matrices[bounds[index] : bounds[index + 1]]) for matrices in (gate_ups, downs)]
        own = slice(sum(counts[:index]), sum(counts[: index + 1]))
        x, routes = rows(ops, rng, 4, 20)[own], routes_of(ops, rng, 4, 6, 2)[own]
        experts = SharedExperts(*stacks, bounds, bounds[index], 20, 2, MODEL_PASS)
        return ops.to_host(ops.mix_shared_experts(x, routes, experts, Exchange(index)))

    def whole(ops, rng):
        *_, gate_up, down = load_experts(ops, rng, "float32", 5, 20, 11)
        return ops.mix_experts(rows(ops, rng, 4, 20), routes_of(ops, rng, 4, 6, 2), gate_up, down)

    results = [replica(index) for index in (0, 1, 2, 1, 0, 1)]
    np.testing.assert_allclose(np.vstack(results[-2:]), run(PortableBackend(exact=True), whole), rtol=0, atol=2e-5)


def test_a_rank_skips_the_experts_that_it_lacks():
    def scenario(ops, rng):
        *_, gate_up, down = load_experts(ops, rng, "float32", 3, 20, 11)
        return ops.mix_experts(rows(ops, rng, 19, 20), routes_of(ops, rng, 19, 9, 2), gate_up, down, first_expert=2)

    check(backend_for(), scenario)


@pytest.mark.parametrize(("form", "dtype"), [("float16", NARROW), ("int4 reordered", torch.float32)])
def test_adapters_of_mixed_lora_ranks_and_parts(form, dtype):
    def scenario(ops, rng):
        gate_up = ops.load_gated_matrix(*parts(form, rng, [35, 35], 1100))
        qkv = ops.load_matrix(parts(form, rng, [100, 20, 20], 35))
        ops.set_adapter(gate_up, 1, [low_rank(rng, 35, 35, 1100, 20)])
        ops.set_adapter(gate_up, 3, [low_rank(rng, 0, 70, 1100, 3)])
        ops.set_adapter(qkv, 2, [low_rank(rng, 0, 100, 35, 20), low_rank(rng, 120, 20, 35, 17)])
        ops.set_adapter(qkv, 3, [low_rank(rng, 100, 20, 35, 1)])
        slots = slots_of(ops, [1, 0, 3, 2] * 4 + [3, 3])
        return ops.linear(ops.gated_linear(rows(ops, rng, 18, 1100), gate_up, slots=slots), qkv, slots=slots)

    check(backend_for(dtype), scenario)


@pytest.mark.parametrize("count", [5, 66])
def test_adapters_on_experts_and_groups(count):
    def scenario(ops, rng):
        gate_ups, downs, gate_up, down = load_experts(ops, rng, "float32", 4, 24, 10)
        for expert, slot in [(0, 1), (0, 2), (2, 2)]:
            ops.set_adapter(gate_ups[expert], slot, [low_rank(rng, 0, 10, 24, 2), low_rank(rng, 10, 10, 24, 2)])
            ops.set_adapter(downs[expert], slot, [low_rank(rng, 0, 24, 10, 5)])
        slots, x = slots_of(ops, np.arange(count) % 3), rows(ops, rng, count, 24)
        mixed = ops.mix_experts(x, routes_of(ops, rng, count, 4, 2), gate_up, down, slots=slots)
        return ops.join_columns([mixed, ops.grouped_linear(rows(ops, rng, count, 40), down, slots=slots)])

    check(backend_for(), scenario)


def test_a_replaced_adapter_keeps_its_addresses_and_leaves_nothing_behind():
    backend, addresses = backend_for(), set()

    def scenario(ops, rng):
        matrix = ops.load_matrix(parts("float32", rng, [30], 20))
        spoilt = low_rank(rng, 0, 30, 20, 20)
        spoilt.a[:], spoilt.b[:] = np.nan, np.nan
        for slot, factors in [(1, [spoilt]), (2, [spoilt]), (1, [low_rank(rng, 0, 30, 20, 2)]), (2, [])]:
            ops.set_adapter(matrix, slot, factors)
            if ops is backend:
                addresses.add(
                    tuple(one.data_ptr() for one in vars(matrix.stack.adapters).values() if torch.is_tensor(one))
                )
        ops.set_adapter(matrix, 3, [spoilt])
        out = ops.linear(rows(ops, rng, 4, 20), matrix, slots=slots_of(ops, [0, 1, 2, 3]))
        return ops.slice_rows(out, 0, 3)

    check(backend, scenario)
    assert [len(one) for one in addresses] == [3]


@pytest.mark.parametrize("form", ["bfloat16", "fp8", "fp4", "int5 with steps and offsets", *["AWQ"] * ON_CARD])
def test_a_row_s_bits_do_not_depend_on_its_neighbours(form):
    """Only a card can show it across heights of tile, since the interpreter's sums are numpy's."""
    ops, rng = backend_for(NARROW, batch_invariant=True, fp8_instructions=True), np.random.default_rng(0)
    counts, hidden = ([1, 40, 300, 900], 1280) if ON_CARD else ([1, 17], 64)
    gate_ups, _, gate_up, down = load_experts(ops, rng, form, 4, hidden, hidden // 2)
    matrix = ops.load_matrix(parts(form, rng, [hidden], hidden))
    ops.set_adapter(gate_ups[0], 1, [low_rank(rng, 0, hidden, hidden, 4)])
    x, routes = rows(ops, rng, counts[-1], hidden), routes_of(ops, rng, counts[-1], 4, 2)
    x[counts[-1] % 2 :: 2], slots = torch.nan, slots_of(ops, np.arange(counts[-1])[::-1] % 3 == 2)
    last_rows = [
        ops.to_host(ops.mix_experts(ops.linear(x[-n:], matrix), routes[-n:], gate_up, down, slots=own))[-1]
        for n in counts
        for own in (None, slots[-n:])
    ]
    assert all(np.array_equal(row, last_rows[0]) for row in last_rows)
