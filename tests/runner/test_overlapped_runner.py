"""Every way of choosing tokens gives the same output when tokens reach the next step without passing the host.

The cpu back end plays the accelerator, since it is fast. tests/gpu has the same on the gpu back end's own kernels.
"""

from dataclasses import replace

import pytest

from octavo import LLM, SamplingParams
from octavo.backends.cpu.backend import CpuBackend
from octavo.runner import runner
from octavo.sampling_params import StructuredOutputsParams

NUM_BLOCKS = 64


class Queued:
    def __init__(self, token_ids, log):
        self.on_device, self._log = token_ids, log

    def wait(self):
        self._log.append("wait")
        return self.on_device


class PretendedAccelerator(CpuBackend):
    takes_values = True

    def __init__(self):
        super().__init__(exact=False)
        self.log = []

    def describe(self):
        return replace(super().describe(), backend="gpu", total_memory_bytes=8 << 30, free_memory_bytes=8 << 30)

    def allocate_cache(self, layout):
        return super().allocate_cache(replace(layout, num_blocks=NUM_BLOCKS))

    def resize_cache(self, layout, max_context):
        assert layout.num_blocks == NUM_BLOCKS
        self.log.clear()

    def working_bytes(self):
        return 0

    def queue_sample(self, logits, draws):
        return Queued(self.sample(logits, draws), self.log)

    def capture(self, forward, limits):
        step = super().capture(forward, limits)

        def carrying(batch):
            self.log.append("carried" if batch.carried else "pass")
            if carried := batch.carried:
                assert not batch.token_ids[carried.rows].any()
                batch.token_ids[carried.rows] = carried.token_ids[carried.places]
            return step(batch)

        return carrying


SETTINGS = {"num_gpu_blocks_override": NUM_BLOCKS, "block_size": 4, "max_model_len": 64, "max_num_batched_tokens": 16}
PROMPTS = ["The sea", "One two three, one two three, one two three, one two three, one two", "A"]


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


def test_a_bad_word_sees_the_token_in_flight(plain, overlapped):
    tokenizer = plain.get_tokenizer()
    token_ids = tokenizer.encode(" red blue")
    styles = [{"allowed_token_ids": token_ids, "bad_words": ["red blue"]}] * 3
    expected = answers(plain, styles)
    assert expected != answers(plain, [{"allowed_token_ids": token_ids}] * 3)
    assert answers(overlapped[0], styles) == expected


@pytest.mark.parametrize("style", ["plain", "penalties"])
def test_the_next_pass_starts_before_any_wait(overlapped, style):
    llm, log = overlapped
    log.clear()
    llm.generate("A", SamplingParams(max_tokens=4, ignore_eos=True, **STYLES[style]), use_tqdm=False)
    assert log == ["pass", "carried", "wait", "carried", "wait", "carried", "wait", "wait"]


def test_no_async_scheduling_waits_for_each_step(tiny_model, monkeypatch):
    backend = PretendedAccelerator()
    monkeypatch.setattr(runner, "create_backend", lambda *_: backend)
    llm = LLM(tiny_model("llama"), async_scheduling=False, **SETTINGS)
    llm.generate("A", SamplingParams(max_tokens=2, ignore_eos=True), use_tqdm=False)
    assert backend.log == ["pass", "wait"] * 2
