"""A draft model, an MTP layer and EAGLE-3 under overlapped steps, against the same drafter with one step at a time."""

import pytest

from octavo import LLM, SamplingParams
from octavo.runner import runner, speculation
from tests.runner.test_overlapped_runner import SETTINGS, PretendedAccelerator
from tests.speculation.test_eagle3 import DEPTH, VOCAB, Draft
from tests.speculation.test_same_outputs import FEW, PARAMS, PROMPTS, answers, assert_drafts_went_both_ways
from tests.support.families import write_family

pytestmark = pytest.mark.usefixtures("_free_drafts")
BASE = SETTINGS | {"skip_tokenizer_init": True, "max_num_batched_tokens": 32, "max_num_seqs": 8}


@pytest.fixture(params=["draft model", "mtp", "eagle3", "hybrid draft model", "hybrid mtp"])
def drafted(request, narrow_model, tmp_path):
    """A model and its speculative config."""
    if request.param == "eagle3":
        model = write_family(tmp_path / "model", "llama", vocab_size=VOCAB, num_hidden_layers=DEPTH)
        config = {"method": "eagle3", "model": Draft("every option").write(tmp_path / "draft")}
    else:
        name, draft = {
            "draft model": ("llama", "mistral"),
            "mtp": ("deepseek_v3", None),
            "hybrid draft model": ("qwen3_5_text", "qwen3_next"),
            "hybrid mtp": ("qwen3_5_text", None),
        }[request.param]
        model, config = narrow_model(name), {"model": str(narrow_model(draft))} if draft else {"method": "mtp"}
    return model, config | {"num_speculative_tokens": 3}


@pytest.fixture
def guesses(monkeypatch):
    """The logprob of each guessed token, by all that it follows from."""
    found, add = {}, speculation._Draft.add

    def recording_add(draft, drawn):
        feed = draft.feed
        key = feed.rule.temperature, feed.rule.seed, len(draft.guess.grades), *feed.token_ids[: feed.end]
        found[key] = drawn.logprobs.logprob
        return add(draft, drawn)

    monkeypatch.setattr(speculation._Draft, "add", recording_add)
    return found


def overlapping(monkeypatch, model, config):
    backend = PretendedAccelerator()
    monkeypatch.setattr(runner, "create_backend", lambda *_: backend)
    llm = LLM(model, speculative_config=config, **BASE)
    assert llm.llm_engine.info.overlaps_planning
    return llm, backend


def assert_same_guesses(found, expected):
    common = found.keys() & expected.keys()
    assert len(common) > len(expected) / 3
    assert {key: found[key] for key in common} == pytest.approx({key: expected[key] for key in common}, abs=1e-5)


def test_the_same_outputs_and_guesses(drafted, guesses, monkeypatch):
    model, config = drafted
    requests = PROMPTS[:4], PARAMS[:4]
    expected, expected_guesses = answers(LLM(model, speculative_config=config, **BASE), *requests), dict(guesses)
    guesses.clear()
    llm, _ = overlapping(monkeypatch, model, config)
    monkeypatch.setattr("octavo.runner.logit_edits._history", lambda *_: pytest.fail("a history was read"))
    assert answers(llm, *requests) == expected
    assert_drafts_went_both_ways(llm)
    assert_same_guesses(guesses, expected_guesses)


def test_while_nobody_drafts_no_pass_waits_and_the_drafter_keeps_up(drafted, guesses, monkeypatch):
    """Drafts begin once the shorter sequence has ended, from what the drafter was fed until then."""
    model, config = drafted[0], drafted[1] | {"disable_by_batch_size": 2}
    params = [SamplingParams(temperature=2.0, frequency_penalty=0.3, **FEW | {"max_tokens": n}) for n in (9, 24)]
    requests = PROMPTS[:2], params
    expected, expected_guesses = answers(LLM(model, speculative_config=config, **BASE), *requests), dict(guesses)
    guesses.clear()
    llm, backend = overlapping(monkeypatch, model, config)
    backend.num_tokens_sent = 0
    assert answers(llm, *requests) == expected
    assert " ".join(backend.log).count("carried wait") >= 7
    assert_same_guesses(guesses, expected_guesses)
    assert backend.num_tokens_sent < 24, "the penalties' counts were rebuilt"
