"""What stays on the device between steps: the penalties' counts, the block tables and the graphs."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

from octavo.backends.accelerator import NOT_CARRIED, Penalties
from octavo.backends.base import StepLimits
from octavo.backends.gpu.backend import GpuBackend
from octavo.backends.gpu.runtime.batch import send_batch
from octavo.backends.gpu.runtime.cards import TARGETS
from octavo.backends.gpu.runtime.device import Gpu
from octavo.backends.gpu.runtime.graphs import CapturedStep, graph_shapes
from octavo.backends.gpu.runtime.tables import TablePool
from octavo.backends.gpu.tracing_backend import TracingBackend
from octavo.core.cache_layout import lay_out_cache
from octavo.core.engine_args import EngineArgs
from octavo.core.plan import Chunk, SamplingRule
from octavo.runner.batching import build_batch, repeat_rows
from octavo.runner.runner import Runner
from tests.support.tiny_models import write_tiny_model


def test_penalties_follow_the_prompt_the_output_the_token_in_flight_and_the_drafts(gpu):
    vocab_size, rng = 4100, np.random.default_rng(0)
    counts = GpuBackend(gpu).new_token_counts(3, vocab_size)
    counts.reset(2, [9, 10])
    counts.add(np.array([2]), np.array([11]))
    prompts, outputs = {2: [1, 1, 2, 4099], 0: []}, {2: [2, 3, 3, 3], 0: [4099, 7]}
    for seat, prompt in prompts.items():
        counts.reset(seat, prompt)
        counts.add(np.full(len(outputs[seat]), seat), np.array(outputs[seat]))
    carried, drafts = [5, 3, -1], [8, 1, 6, 6]
    rows = [(3, 2, 1, 0, 0), (0, 0, 2, 0, 0), (1, 2, NOT_CARRIED, 0, 2), (4, 2, NOT_CARRIED, 1, 4)]
    strengths = np.array([(1.5, 0.25, 0.5), (1, -1, 2), (0.5, 0, 0), (2, 1, 1)], np.float32)
    expected = rng.standard_normal((5, vocab_size), np.float32)
    expected[3, 2] = -np.inf
    logits = gpu.tensor(expected)
    on_device = gpu.tensor(np.array(carried, np.int32))
    for step in (slice(0, 2), slice(2, 4)):
        given = np.array(rows[step], np.int32), strengths[step], on_device, np.array(drafts, np.int32)
        counts.penalise(logits, Penalties(*given))

    for (row, seat, place, start, stop), (repetition, frequency, presence) in zip(rows, strengths, strict=True):
        outputs[seat] += [carried[place]] * (place != NOT_CARRIED)
        said = Counter(outputs[seat] + drafts[start:stop])
        for token_id in {*prompts[seat], *said} - {-1}:
            value = expected[row, token_id]
            value = value / repetition if value > 0 else value * repetition
            expected[row, token_id] = value - (said[token_id] * frequency + presence * (token_id in said))
    np.testing.assert_array_equal(logits.cpu().numpy(), expected)


def decoding_batch(sequences):
    chunks = [Chunk([1], 1, 0, 1, tables, SamplingRule(), True) for tables in sequences]
    return build_batch(chunks, lists_tables=True)


@pytest.mark.parametrize("num_ints", [100, 600, 10_000])
def test_rows_find_their_tables_as_they_grow_and_are_replaced_and_the_pool_fills(gpu, num_ints):
    rng, pool = random.Random(0), TablePool(gpu, num_ints)
    sequences = [[[1], [2]] for _ in range(5)]
    for _ in range(200):
        rng.choice(rng.choice(sequences)).extend(rng.choices(range(999), k=rng.choice([1, 1, 1, 20])))
        if rng.random() < 0.1:
            sequences[rng.randrange(5)] = [[rng.randrange(999)], [rng.randrange(999)]]
        chosen = rng.sample(sequences, rng.randint(1, 3))
        batch = send_batch(gpu, decoding_batch(chosen), pool)
        for row, tables in enumerate(chosen):
            for starts, table in zip(batch.table_starts, tables, strict=True):
                assert batch.block_tables[starts[row] :][: len(table)].tolist() == table


@pytest.mark.parametrize("num_ints", [100, 300, 10_000])
def test_repeated_rows_find_their_tables_even_after_the_pool_starts_again(gpu, num_ints):
    rng, pool = random.Random(0), TablePool(gpu, num_ints)
    sequences = [[[1], [2]], [[3], [4]]]
    send_batch(gpu, on_host := decoding_batch(sequences), pool)
    for _ in range(40):
        places = rng.sample(range(len(sequences)), rng.randint(1, min(len(sequences), 2)))
        new = [[[rng.randrange(999)], rng.choices(range(999), k=3)] for _ in range(rng.randrange(2))]
        sequences = [sequences[place] for place in places] + new
        grown = [index for index in range(len(places)) if rng.random() < 0.3]
        for index in grown:
            rng.choice(sequences[index]).append(rng.randrange(999))
        on_host = repeat_rows(on_host, places, grown, decoding_batch(new) if new else None)
        batch = send_batch(gpu, on_host, pool)
        for row, tables in enumerate(sequences):
            for starts, table in zip(batch.table_starts, tables, strict=True):
                assert batch.block_tables[starts[row] :][: len(table)].tolist() == table


def test_a_decoding_step_sends_only_its_new_blocks(gpu):
    pool, sequences = TablePool(gpu), [[list(range(500))] for _ in range(4)]
    sizes = []
    for table in (sequences[0][0], [], sequences[3][0], []):
        sizes.append(pool.place(decoding_batch(sequences))[1].shape[1])
        table.append(7)
    assert sizes == [2000, 1, 0, 1]


def test_graphs_reach_a_full_batch_beside_a_prompt():
    def rows(max_tokens, max_sequences):
        return [shape.rows for shape in graph_shapes(StepLimits(max_tokens, max_sequences, 64), 1, 64)]

    assert (rows(8192, 256)[-1], rows(8192, 1024)[-1], rows(20, 8)[-1]) == (1024, 2048, 24)
    assert graph_shapes(StepLimits(8192, 256, 64), 1, 64)[-1].outputs == 1024


def test_a_start_records_each_graph_once(tmp_path, monkeypatch):
    args = EngineArgs(str(write_tiny_model(tmp_path, "llama", vocab_size=101, num_hidden_layers=1)))
    recorded, replayer = [], CapturedStep._replayer
    monkeypatch.setattr(
        CapturedStep, "_replayer", lambda *given: recorded.append(given[2].num_rows) or replayer(*given)
    )
    monkeypatch.setattr(Gpu, "launch", lambda *call, **keywords: None)
    runner = Runner(args, TracingBackend.for_settings(Gpu(TARGETS["sm_90"], torch.device("meta"), torch.half), args))
    layout = lay_out_cache(runner.model_info.states, 16, 8)
    runner.profile(layout, max_tokens=4, max_sequences=1, max_context=16)
    assert not recorded
    runner.load(layout, max_tokens=4, max_sequences=1, max_context=16)
    assert recorded == [4, 2, 1]
