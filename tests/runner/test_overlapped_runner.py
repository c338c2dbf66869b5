"""Every way of choosing tokens gives the same output when tokens reach the next step without passing the host.

The cpu back end plays the accelerator, since it is fast. tests/gpu has the same on the gpu back end's own kernels.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from octavo import LLM, LoRARequest, SamplingParams
from octavo.backends.accelerator import NOT_CARRIED
from octavo.backends.base import Draw, LogitEdits, dense_tables
from octavo.backends.cpu.backend import CpuBackend
from octavo.core.plan import SamplingRule
from octavo.core.sequence import SequenceRequest
from octavo.runner import runner
from octavo.sampling_params import StructuredOutputsParams
from octavo.text.grammar.pool import Lookahead
from tests.support.speculation import make_drafts_free
from tests.support.tiny_adapters import random_adapter

NUM_BLOCKS = 64
MOST_SLOTS = 256


class Queued:
    def __init__(self, values, log):
        self.on_device, self._log = values, log

    def wait(self):
        self._log.append("wait")
        return self.on_device


class PlainCounts:
    def __init__(self, backend):
        self._backend, self._prompts, self._outputs = backend, {}, {}

    def reset(self, seat, prompt_token_ids):
        self._backend.num_tokens_sent += len(prompt_token_ids)
        self._prompts[seat], self._outputs[seat] = list(prompt_token_ids), []

    def add(self, seats, token_ids):
        self._backend.num_tokens_sent += len(token_ids)
        for seat, token_id in zip(seats, token_ids, strict=True):
            self._outputs[seat].append(token_id)

    def penalise(self, logits, penalties):
        for (row, seat, place, start, stop), strengths in zip(penalties.rows, penalties.strengths, strict=True):
            carried = [] if place == NOT_CARRIED else [penalties.carried[place]]
            self._outputs[seat] += carried
            counts = Counter([*self._outputs[seat], *penalties.drafts[start:stop]])
            token_ids = np.array(list({*counts, *self._prompts[seat]}), np.int32)
            penalty = np.array([counts[i] * strengths[1] + (i in counts) * strengths[2] for i in token_ids])
            zeros = np.zeros(len(token_ids))
            edits = LogitEdits(None, None, token_ids, zeros, zeros + strengths[0], penalty)
            self._backend.edit_logits(logits, [(row, edits)])


def on_host(batch):
    """As the cpu back end takes it."""
    if carried := batch.carried:
        batch = replace(batch, token_ids=batch.token_ids.copy())
        batch.token_ids[carried.rows] = carried.token_ids[carried.places]
    return replace(batch, block_tables=dense_tables(batch.listed_tables)) if batch.listed_tables else batch


class PretendedAccelerator(CpuBackend):
    takes_values = True

    def __init__(self):
        super().__init__(exact=False)
        self.log, self.head_reads, self.num_tokens_sent = [], [], 0

    def describe(self):
        return replace(super().describe(), backend="gpu", total_memory_bytes=8 << 30, free_memory_bytes=8 << 30)

    def allocate_cache(self, layout):
        slots = replace(layout.slots, count=MOST_SLOTS * bool(layout.slots.count))
        return super().allocate_cache(replace(layout, num_blocks=NUM_BLOCKS, slots=slots))

    def resize_cache(self, layout, max_context):
        assert layout.num_blocks == NUM_BLOCKS and layout.slots.count <= MOST_SLOTS
        self.log.clear()

    def working_bytes(self):
        return 0

    def begin_profile(self):
        pass

    release_cache = begin_profile

    def mark_steps(self):
        return lambda: self.log.append("wait")

    def edit_logits(self, logits, edited):
        self.sample(logits, [Draw(row, 0, 0, 1, 0, 0, 0, edits) for row, edits in edited], keep_processed=True)

    def new_token_counts(self, num_seats, vocab_size):
        return PlainCounts(self)

    def draw(self, logits, numbers, filters, *, keep_processed):
        pairs = zip(numbers.tolist(), filters.tolist(), strict=True)
        draws = [Draw(row, heat, top_k, top_p, min_p, *rest) for (row, top_k, *rest), (heat, top_p, min_p) in pairs]
        self.head_reads.append(len(draws))
        return self.sample(logits, draws, keep_processed=keep_processed)

    def queue_tokens(self, parts):
        return Queued(np.concatenate(parts), self.log)

    def take_rows(self, x, rows):
        return x[rows] if isinstance(x, np.ndarray) else self.from_host(self.to_host(x)[rows])

    def upload_tokens(self, token_ids):
        return token_ids

    def queue_score(self, logits, rows, token_ids, count, *, normalise):
        return Queued(self.score(logits, rows, token_ids.clip(0), count, normalise=normalise), [])

    def upload(self, batch):
        return super().upload(on_host(batch))

    def capture(self, forward, limits):
        step = super().capture(forward, limits)

        def carrying(batch):
            self.log.append("carried" if batch.carried else "pass")
            return step(on_host(batch))

        return carrying


SETTINGS = {"num_gpu_blocks_override": NUM_BLOCKS, "block_size": 4, "max_model_len": 64, "max_num_batched_tokens": 16}
PROMPTS = ["The sea", "One two three, one two three, one two three, one two three, one two", "A"]


@pytest.fixture(autouse=True)
def masks_come_in_time(monkeypatch):
    """However busy the machine is. tests/engine has masks that come late."""
    monkeypatch.setattr(Lookahead, "wait_briefly", lambda self: bool(self.answer.result()))


@pytest.fixture(scope="module")
def plain(tiny_model):
    return LLM(tiny_model("llama"), **SETTINGS)


@pytest.fixture(scope="module")
def overlapped(tiny_model):
    backend = PretendedAccelerator()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "create_backend", lambda *_: backend)
        return LLM(tiny_model("llama"), **SETTINGS), backend.log


def answers(llm, styles):
    params = [SamplingParams(**{"max_tokens": 12, "seed": 3} | style) for style in styles]
    outputs = llm.generate(PROMPTS, params, use_tqdm=False)
    return [(output.prompt_logprobs, output.outputs) for output in outputs]


FEW = {"allowed_token_ids": [1004, 1005, 1006]}
STYLES = {
    "plain": {"temperature": 0},
    "samples": {"n": 2, "top_p": 0.9},
    "penalties": {"repetition_penalty": 3.0, "frequency_penalty": 2.0, "presence_penalty": 1.0, **FEW},
    "stop tokens": {"stop_token_ids": [1005], "min_tokens": 3, **FEW},
    "stop strings": {"stop": ["e", "a"], "min_tokens": 2},
    "logprobs": {"logprobs": 2, "frequency_penalty": 2.0, **FEW},
    "prompt logprobs": {"prompt_logprobs": 1},
    "grammar": {"structured_outputs": StructuredOutputsParams(regex="(ab|cd){3}[0-9]")},
}


@pytest.mark.parametrize("style", STYLES)
def test_beside_plain_requests(plain, overlapped, style):
    llm, log = overlapped
    log.clear()
    styles = [STYLES[style], {"max_tokens": 20}, STYLES[style]]
    assert answers(llm, styles) == answers(plain, styles)
    assert "carried" in log


def test_a_grammar_that_misses_its_step_has_the_token_drawn_again(plain, overlapped, monkeypatch):
    styles = [STYLES["grammar"] | {"frequency_penalty": 2.0}, {"max_tokens": 20}, STYLES["grammar"]]
    expected = answers(plain, styles)
    monkeypatch.setattr(Lookahead, "wait_briefly", lambda self: False)
    assert answers(overlapped[0], styles) == expected


def test_looked_up_drafts_are_checked_on_the_device_under_penalties(plain, tiny_model, monkeypatch):
    monkeypatch.setattr(runner, "create_backend", lambda *_: PretendedAccelerator())
    llm = LLM(tiny_model("llama"), spec_method="ngram", spec_tokens=3, **SETTINGS)
    repetitive = {"allowed_token_ids": [1004, 1005], "frequency_penalty": -0.5, "logprobs": 1, "max_tokens": 30}
    styles = [repetitive, repetitive | {"repetition_penalty": 1.5}, STYLES["penalties"]]
    assert answers(llm, styles) == answers(plain, styles)
    assert llm.llm_engine.stats().accepted_tokens > 0


@pytest.mark.full
def test_a_drafter_takes_its_penalties_and_tables_from_the_device(plain, tiny_model, monkeypatch):
    """The model drafts for itself, so a guess is wrong only if its penalties are."""
    styles = [STYLES["penalties"], {"temperature": 0}, STYLES["logprobs"]]
    expected = answers(plain, styles)
    make_drafts_free(monkeypatch)
    monkeypatch.setattr(runner, "create_backend", lambda *_: PretendedAccelerator())
    monkeypatch.setattr("octavo.runner.logit_edits._history", lambda *_: pytest.fail("a history was read"))
    monkeypatch.setattr("octavo.runner.batching.dense_tables", lambda *_: pytest.fail("whole tables were copied"))
    llm = LLM(tiny_model("llama"), spec_model=str(tiny_model("llama")), spec_tokens=3, **SETTINGS)
    assert answers(llm, styles) == expected
    stats = llm.llm_engine.stats()
    assert stats.accepted_tokens == stats.draft_tokens > 15


def test_repeated_rows_keep_their_adapters_while_others_take_turns(tiny_model, tmp_path, monkeypatch):
    model, settings = tiny_model("llama"), SETTINGS | {"enable_lora": True, "max_loras": 2, "block_size": 16}
    folders = [random_adapter(tmp_path / name, model, seed) for seed, name in enumerate("abc")]
    adapters = [None, *(LoRARequest(str(path), index, str(path)) for index, path in enumerate(folders, 1))]
    params = [SamplingParams(temperature=0, max_tokens=count, ignore_eos=True) for count in (30, 20, 4, 8)]

    def generate():
        outputs = LLM(model, **settings).generate([[5, 6, 7]] * 4, params, lora_request=adapters, use_tqdm=False)
        return [tuple(output.outputs[0].token_ids) for output in outputs]

    expected = generate()
    assert len({token_ids[:4] for token_ids in expected}) == 4
    monkeypatch.setattr(runner, "create_backend", lambda *_: PretendedAccelerator())
    assert generate() == expected


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_draw_that_fails_leaves_no_step_behind_in_the_runner(plain, tiny_model, monkeypatch, overlaps):
    def run(engine, failing_draws=()):
        engine.add(SequenceRequest(1 << 40, [5, 6, 7], SamplingRule(frequency_penalty=2.0), 12))
        token_ids = []
        failures.extend(index in failing_draws for index in range(12))
        while engine.has_work:
            with suppress(MemoryError):
                token_ids += [token_id for update in engine.step() for token_id in update.token_ids]
        return token_ids

    def failing_draw(*given, **more):
        if failures and failures.pop(0):
            raise MemoryError
        return draw(*given, **more)

    backend, failures = PretendedAccelerator(), []
    draw, backend.draw = backend.draw, failing_draw
    monkeypatch.setattr(runner, "create_backend", lambda *_: backend)
    llm = LLM(tiny_model("llama"), async_scheduling=overlaps, **SETTINGS)
    found = llm.llm_engine.ask(lambda engine: run(engine, {4}), list).result()
    assert found == plain.llm_engine.ask(run, list).result()
    assert len(set(found[0])) > 6


def test_a_bad_word_sees_the_token_in_flight(plain, overlapped):
    tokenizer = plain.get_tokenizer()
    token_ids = tokenizer.encode(" red blue")
    styles = [{"allowed_token_ids": token_ids, "bad_words": ["red blue"]}] * 3
    expected = answers(plain, styles)
    assert expected != answers(plain, [{"allowed_token_ids": token_ids}] * 3)
    assert answers(overlapped[0], styles) == expected


@pytest.mark.parametrize("style", ["plain", "penalties", "logprobs", "grammar"])
def test_the_next_pass_starts_before_any_wait(overlapped, style):
    llm, log = overlapped
    log.clear()
    llm.generate("A", SamplingParams(max_tokens=4, ignore_eos=True, **STYLES[style]), use_tqdm=False)
    assert log == ["pass", "carried", "wait", "carried", "wait", "carried", "wait", "wait"]


def test_a_decoding_sequence_gets_a_chunk_only_for_its_prompt_and_its_last_token(overlapped, monkeypatch):
    starts, submit = [], runner.Runner.submit
    monkeypatch.setattr(
        runner.Runner, "submit", lambda self, plan: starts.extend(c.start for c in plan.chunks) or submit(self, plan)
    )
    params = SamplingParams(max_tokens=14, ignore_eos=True, top_p=0.9, repetition_penalty=1.1)
    overlapped[0].generate([[5, 6]], params, use_tqdm=False)
    assert starts == [0, 14]


def test_a_long_prompt_stays_one_step_ahead_of_the_device(overlapped):
    llm, log = overlapped
    log.clear()
    llm.generate([list(range(100, 160))], SamplingParams(max_tokens=1), use_tqdm=False)
    assert log == ["pass", "pass", "wait", "pass", "wait", "pass", "wait", "wait"]


def test_no_async_scheduling_waits_for_each_step(tiny_model, monkeypatch):
    backend = PretendedAccelerator()
    monkeypatch.setattr(runner, "create_backend", lambda *_: backend)
    llm = LLM(tiny_model("llama"), async_scheduling=False, **SETTINGS)
    llm.generate("A", SamplingParams(max_tokens=2, ignore_eos=True), use_tqdm=False)
    assert backend.log == ["pass", "wait"] * 2


def test_logprobs_and_penalties_in_a_large_batch_take_one_read_of_the_head_and_no_history(tiny_model, monkeypatch):
    backend = PretendedAccelerator()
    monkeypatch.setattr(runner, "create_backend", lambda *_: backend)
    llm = LLM(tiny_model("llama"), **SETTINGS | {"max_num_batched_tokens": 128, "block_size": 8})
    backend.head_reads.clear()
    backend.num_tokens_sent = 0
    common = {"max_tokens": 6, "ignore_eos": True, "repetition_penalty": 1.2}
    params = [SamplingParams(logprobs=3, **common), *[SamplingParams(**common)] * (NUM_BLOCKS - 1)]
    monkeypatch.setattr("octavo.runner.device_sampler.MAX_LOGIT_ROWS", 4)
    llm.generate([[5, 6]] * NUM_BLOCKS, params, use_tqdm=False)
    assert backend.head_reads == [NUM_BLOCKS] * 6
    assert backend.num_tokens_sent == NUM_BLOCKS * 2
