"""The work between a tower's pauses is bounded, and the cuts change no bit."""

import numpy as np
import pytest

from octavo.backends.cpu.backend import CpuBackend
from octavo.core import pictures
from octavo.engine import tower_queue
from octavo.runner.pictures import Pictures
from tests.support.tiny_vision import make_prompt, random_tile, run

TOWERS = ["idefics3", "gemma3", "gemma4_small", "qwen2_5_vl", "qwen3_vl"]
PIECE_FLOPS = 60_000


@pytest.fixture
def work(monkeypatch):
    """The FLOPs of each product and attention that the CPU back end is given."""
    counts, linear, gated, attention = [], CpuBackend.linear, CpuBackend.gated_linear, CpuBackend.encoder_attention

    def counting(product, factor):
        def counted(self, x, *arguments, **options):
            out = product(self, x, *arguments, **options)
            counts.append(factor * x.values.size * out.width)
            return out

        return counted

    def counted_attention(self, qkv, layer, batch):
        lengths = np.diff(batch.row_starts)
        num_keys = np.repeat(lengths, lengths)
        counts.append(4 * layer.num_heads * layer.head_dim * num_keys[layer.queries or slice(None)].sum())
        return attention(self, qkv, layer, batch)

    def upload(self, batch, upload=CpuBackend.upload):
        native = upload(self, batch)
        native.row_starts = batch.row_starts
        return native

    monkeypatch.setattr(CpuBackend, "linear", counting(linear, 2))
    monkeypatch.setattr(CpuBackend, "gated_linear", counting(gated, 4))
    monkeypatch.setattr(CpuBackend, "encoder_attention", counted_attention)
    monkeypatch.setattr(CpuBackend, "upload", upload)
    return counts


@pytest.fixture
def reader_of(engine_of, monkeypatch):
    """Starts an engine, and gives a function that reads a tile: its embeddings, and the share done at each pause."""
    runners, init = [], Pictures.__init__
    monkeypatch.setattr(Pictures, "__init__", lambda self, *parts: runners.append(self) or init(self, *parts))

    def start(name, size, **settings):
        tile = random_tile(engine_of(name, **settings).info.model.vision, *size, 0)

        def read(piece_flops, at_pause=lambda: None):
            runner, shares = runners[-1], []
            for share in runner._read(runner._tower, b"", tile, piece_flops):
                shares.append(share)
                at_pause()
            return runner._outputs.pop(b""), shares

        return read

    return start


@pytest.mark.parametrize("name", TOWERS)
def test_pieces_are_bounded_and_change_no_bit(reader_of, work, name):
    read, pieces = reader_of(name, (5, 7), backend="cpu"), []
    work.clear()
    expected, _ = read(pictures.PIECE_FLOPS)
    total = sum(work)
    work.clear()
    actual, shares = read(PIECE_FLOPS, lambda: (pieces.append(sum(work)), work.clear()))
    np.testing.assert_array_equal(actual, expected)
    assert sum(pieces) + sum(work) == total and shares[-1] == pytest.approx(1)
    # A tile of SigLIP or Gemma 4 is small enough for its patch embedding and its projection to stay whole.
    assert max([*pieces, sum(work)] if name.startswith("qwen") else pieces[1:]) <= PIECE_FLOPS < total / 10


@pytest.mark.parametrize("settings", [{"backend": "portable"}, {"dtype": "auto"}], ids=str)
def test_single_rows_change_no_bit(reader_of, settings):
    read = reader_of("qwen2_5_vl", (2, 3), **settings)
    np.testing.assert_array_equal(read(1)[0], read(pictures.PIECE_FLOPS)[0])


def test_an_ordinary_tile_is_not_cut(reader_of, work):
    read = reader_of("idefics3", (1, 1), backend="cpu")
    work.clear()
    read(pictures.PIECE_FLOPS)
    assert len(work) == 1 + 2 * 5 + 1


def test_a_step_of_a_large_tile_takes_at_most_its_share_and_a_piece(engine_of, work, monkeypatch):
    monkeypatch.setattr("octavo.engine.startup.tower_step_flops", lambda *sizes: 2 * PIECE_FLOPS)
    monkeypatch.setattr(tower_queue, "tower_piece_flops", lambda step_flops: PIECE_FLOPS)
    steps, run_order = [], Pictures.run

    def counted(self, order):
        work.clear()
        run_order(self, order)
        steps.append(sum(work))

    monkeypatch.setattr(Pictures, "run", counted)
    engine = engine_of("qwen3_vl", backend="cpu")
    run(engine, make_prompt(engine.info.model.vision, (7, 8, 0), 2).request())
    assert len(steps) > 200 and max(steps) <= 3 * PIECE_FLOPS


@pytest.mark.full
def test_tensor_ranks_cut_alike(engine_of, monkeypatch):
    def answer():
        engine = engine_of("qwen3_vl", tensor_parallel_size=2, max_num_batched_tokens=16)
        return run(engine, make_prompt(engine.info.model.vision, (3, 5, 0), 2).request())

    expected = answer()
    monkeypatch.setattr(tower_queue, "tower_piece_flops", lambda step_flops: PIECE_FLOPS)
    assert answer() == expected
