"""`LLM` on a tiny model: what sampling parameters do, and what outputs hold."""

import math

import numpy as np
import pytest
import tokenizers

from octavo import LLM, SamplingParams
from tests.support.generation import answer, ask, greedy

PROMPT = "Once upon a time"
EOS = 2


@pytest.fixture(scope="module")
def library(tiny_model):
    return tokenizers.Tokenizer.from_file(str(tiny_model("llama") / "tokenizer.json"))


@pytest.fixture(scope="module")
def plain(llm):
    return answer(llm, PROMPT, greedy(12))


def test_every_form_of_prompt_gives_the_same_answer(llm, library, plain):
    ids = library.encode(PROMPT).ids
    forms = [PROMPT, {"prompt": PROMPT}, {"prompt_token_ids": ids}, ids, np.array(ids), {"prompt_token_ids": (*ids,)}]
    outputs = llm.generate(forms, greedy(12), use_tqdm=False)
    assert [output.prompt for output in outputs] == [PROMPT] * 2 + [None] * 4
    assert all(output.finished and output.prompt_token_ids == ids for output in outputs)
    assert [output.outputs for output in outputs] == [[plain]] * 6
    assert answer(llm, ids, greedy(12)) == plain
    assert (plain.text, plain.finish_reason, plain.logprobs) == (library.decode(plain.token_ids), "length", None)
    assert llm.generate([]) == []


def test_outputs_keep_the_order_of_the_prompts(llm):
    outputs = llm.generate(list("abc"), [greedy(9), greedy(1), greedy(4)], use_tqdm=False)
    assert [(output.prompt, len(output.outputs[0].token_ids)) for output in outputs] == [("a", 9), ("b", 1), ("c", 4)]
    times = outputs[0].metrics
    assert times.arrival_time <= times.first_token_time < times.last_token_time == times.finished_time


def test_the_progress_bar_goes_to_standard_error(llm, capsys):
    llm.generate(["a", "b"], greedy(1))
    shown = capsys.readouterr()
    assert "2/2" in shown.err
    assert shown.out == ""


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_cuts_the_text_and_ends_the_tokens(llm, library, plain, include):
    boundary = len(library.decode(plain.token_ids[:4]))
    stop = plain.text[boundary - 2 : boundary + 1]
    cut = answer(llm, PROMPT, greedy(5, stop=["@@never@@", stop], include_stop_str_in_output=include))
    assert cut.text == plain.text[: boundary + 1 if include else boundary - 2]
    assert (cut.token_ids, cut.finish_reason, cut.stop_reason) == (plain.token_ids[:5], "stop", stop)


def test_held_back_text_is_released_at_the_end(llm, plain):
    assert answer(llm, PROMPT, greedy(12, stop=plain.text[-5:] + "@")) == plain


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_token_counts_but_is_not_shown(llm, library, plain, include):
    stop = plain.token_ids[3]
    cut = answer(llm, PROMPT, greedy(stop_token_ids=[stop], ignore_eos=True, include_stop_str_in_output=include))
    assert (cut.token_ids, cut.finish_reason, cut.stop_reason) == (plain.token_ids[:4], "stop", stop)
    assert cut.text == library.decode(plain.token_ids[: 4 if include else 3])


def test_eos_ends_a_sample_unless_ignored_or_too_early(llm):
    eager = {"logit_bias": {EOS: 100}}
    ended = answer(llm, PROMPT, greedy(**eager))
    assert (ended.token_ids, ended.text, ended.finish_reason, ended.stop_reason) == ([EOS], "", "stop", None)
    assert answer(llm, PROMPT, greedy(min_tokens=3, **eager)).token_ids.index(EOS) == 3
    assert answer(llm, PROMPT, greedy(2, ignore_eos=True, **eager)).text == ""
    shown = answer(llm, PROMPT, greedy(2, ignore_eos=True, skip_special_tokens=False, **eager))
    assert (shown.text, shown.finish_reason) == ("<|im_end|>" * 2, "length")


def test_min_tokens_holds_off_stop_strings(llm, library):
    cut = answer(llm, PROMPT, greedy(20, stop=" ", min_tokens=10, allowed_token_ids=library.encode(" red").ids))
    assert (cut.text, len(cut.token_ids)) == (" red" * 10, 11)


def test_bad_words_are_banned_with_and_without_a_space(llm, library):
    red, spaced_red, blue, bird = (library.token_to_id(t) for t in ["red", "Ġred", "Ġblue", "Ġbird"])
    bias = {red: 100, spaced_red: 100, blue: 70, bird: 40}
    assert answer(llm, PROMPT, greedy(3, logit_bias=bias, bad_words=["red"])).text == " blue" * 3
    cut = answer(llm, PROMPT, greedy(4, logit_bias=bias, bad_words=["red", "blue blue"]))
    assert cut.text == " blue bird" * 2


def test_sample_i_uses_seed_plus_i(llm):
    samples = ask(llm, PROMPT, SamplingParams(n=4, seed=11, max_tokens=6)).outputs
    singles = [answer(llm, PROMPT, SamplingParams(seed=11 + i, max_tokens=6)) for i in range(4)]
    assert [sample.index for sample in samples] == [0, 1, 2, 3]
    assert [sample.token_ids for sample in samples] == [single.token_ids for single in singles]
    assert len({sample.text for sample in samples}) == 4


def test_unseeded_requests_differ_but_follow_the_engines_seed(tiny_model):
    def run(seed):
        engine = LLM(tiny_model("llama"), seed=seed, max_model_len=64, skip_tokenizer_init=True)
        return [answer(engine, [5], SamplingParams(max_tokens=4)).token_ids for _ in range(2)]

    first = run(3)
    assert first[0] != first[1]
    assert run(3) == first != run(4)


def test_extreme_values_still_sample_sensibly(llm, plain):
    for options in [{"top_p": 1e-300, "seed": 2**63 - 1, "n": 2}, {"top_k": 1, "seed": -(2**63)}, {"min_p": 1}]:
        assert ask(llm, PROMPT, SamplingParams(max_tokens=12, **options)).outputs[-1].token_ids == plain.token_ids
    unfiltered = [answer(llm, PROMPT, SamplingParams(seed=1, top_k=top_k, max_tokens=3)) for top_k in (-1, 10**30)]
    assert unfiltered[0] == unfiltered[1]
    prompt = [700, 800]
    assert set(answer(llm, prompt, greedy(repetition_penalty=1e-300)).token_ids) <= set(prompt)


def test_logprobs_put_the_sampled_token_first(llm, library):
    sample = answer(llm, PROMPT, SamplingParams(seed=0, logprobs=3, max_tokens=6))
    for token_id, position in zip(sample.token_ids, sample.logprobs, strict=True):
        assert next(iter(position)) == token_id
        assert {entry.rank for entry in position.values()} == {1, 2, 3, position[token_id].rank}
        assert all(entry.decoded_token == library.decode([i]) for i, entry in position.items())
    assert sample.cumulative_logprob == sum(
        p[i].logprob for i, p in zip(sample.token_ids, sample.logprobs, strict=True)
    )
    assert [len(position) for position in answer(llm, PROMPT, greedy(2, logprobs=0)).logprobs] == [1, 1]


def test_minus_one_reports_the_whole_vocabulary(tiny_model):
    engine = LLM(tiny_model("llama"), max_logprobs=-1, max_model_len=64)
    (position,) = answer(engine, PROMPT, greedy(1, logprobs=-1)).logprobs
    assert len(position) == 49152
    assert math.fsum(math.exp(entry.logprob) for entry in position.values()) == pytest.approx(1, abs=1e-4)


def test_scoring_a_prompt_gives_the_logprobs_that_generating_it_did(llm):
    generated = ask(llm, PROMPT, greedy(70, logprobs=2, ignore_eos=True))
    whole = generated.prompt_token_ids + generated.outputs[0].token_ids
    scored = ask(llm, whole, greedy(0, prompt_logprobs=2, n=2))
    assert scored.prompt_logprobs[0] is None
    assert scored.prompt_logprobs[len(generated.prompt_token_ids) :] == generated.outputs[0].logprobs
    assert [(sample.token_ids, sample.finish_reason) for sample in scored.outputs] == [([], "length")] * 2
    assert ask(llm, [5], greedy(0, prompt_logprobs=0)).prompt_logprobs == [None]
    assert ask(llm, whole, greedy(0)).prompt_logprobs is None


def test_without_detokenising_there_is_no_text(llm, plain):
    bare = answer(llm, PROMPT, greedy(12, detokenize=False, logprobs=0))
    assert (bare.text, bare.token_ids) == ("", plain.token_ids)
    assert bare.logprobs[0][bare.token_ids[0]].decoded_token is None


def test_the_prefix_cache_obeys_salts_and_resets(llm):
    def cached(**fields):
        return ask(llm, {"prompt_token_ids": list(range(900, 970)), **fields}, greedy(1)).num_cached_tokens

    assert [cached(), cached(), cached(cache_salt="a"), cached(cache_salt="a")] == [0, 64, 0, 64]
    assert llm.reset_prefix_cache()
    assert cached() == 0


def test_lower_priorities_go_first(tiny_model):
    engine = LLM(tiny_model("llama"), scheduling_policy="priority", max_num_seqs=1, max_model_len=64)
    outputs = engine.generate(list("abc"), greedy(2), priority=[5, -1, 2], use_tqdm=False)
    assert [output.prompt for output in sorted(outputs, key=lambda o: o.metrics.finished_time)] == list("bca")


def test_chat_renders_one_conversation_or_many(llm):
    chats = [[{"role": "system", "content": "S"}, {"role": "user", "content": text}] for text in "ab"]
    outputs = llm.chat(chats, greedy(2), use_tqdm=False)
    rendered = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    assert [output.prompt for output in outputs] == [rendered.format(text) for text in "ab"]
    assert llm.chat(chats[1], greedy(2), use_tqdm=False)[0].outputs == outputs[1].outputs


def test_a_real_model_answers_a_chat(smollm):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (output,) = LLM(smollm, max_model_len=256).chat(question, greedy(30), use_tqdm=False)
    assert "Paris" in output.outputs[0].text
    assert (output.outputs[0].finish_reason, output.outputs[0].token_ids[-1]) == ("stop", EOS)
