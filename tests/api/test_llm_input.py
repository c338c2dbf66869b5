"""What `LLM` accepts, limits and refuses, and where its defaults come from."""

import json

import pytest

from octavo import LLM, SamplingParams, StartupError, ValidationError
from tests.support.generation import answer, ask, greedy
from tests.support.tiny_tokenizers import BOS, write_tokenizer

VOCAB, EOS = 49152, 2


@pytest.mark.parametrize(
    ("prompt", "options", "param"),
    [
        *[(empty, {}, "prompt") for empty in ("", [], {"prompt": ""}, {"prompt_token_ids": []}, {})],
        *[([5, token_id], {}, "prompt") for token_id in (-1, VOCAB, 2**70, 1.5, True, "x")],
        *[(junk, {}, "prompt") for junk in (None, 3.5, b"bytes", {"prompt": 3}, {"prompt_token_ids": "12"}, "\ud800")],
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, {}, "multi_modal_data"),
        *[({"prompt": "a", "cache_salt": salt}, {}, "cache_salt") for salt in ("", "x" * 129, 5, "\ud800")],
        ("a", {"logit_bias": {VOCAB: 5}}, "logit_bias"),
        ("a", {"stop_token_ids": [VOCAB], "min_tokens": 3}, "stop_token_ids"),
        ("a", {"allowed_token_ids": [1, 9999999]}, "allowed_token_ids"),
        ("a", {"logprobs": 21}, "logprobs"),
        ("a", {"prompt_logprobs": -1}, "prompt_logprobs"),
        ("a", {"truncate_prompt_tokens": 257}, "truncate_prompt_tokens"),
        ("a", {"allowed_token_ids": [EOS], "min_tokens": 1}, "allowed_token_ids"),
        ("a", {"allowed_token_ids": ["Ġred"], "bad_words": ["red"]}, "allowed_token_ids"),
        ("a", {"allowed_token_ids": ["Ġred"], "bad_words": ["red red"]}, "allowed_token_ids"),
    ],
)
def test_a_bad_prompt_names_its_field_and_nothing_of_its_batch_runs(llm, prompt, options, param):
    if options.get("allowed_token_ids") == ["Ġred"]:
        options = options | {"allowed_token_ids": llm.get_tokenizer().encode(" red")}
    before = llm.llm_engine.stats().generated_tokens
    with pytest.raises(ValidationError) as caught:
        llm.generate(["fine", prompt], [greedy(), greedy(**options)], use_tqdm=False)
    assert caught.value.param == param
    answer(llm, "next", greedy(1))
    assert llm.llm_engine.stats().generated_tokens == before + 1


@pytest.mark.parametrize(
    "options",
    [
        {"priority": [1]},
        {"priority": [0, 0]},
        {"lora_request": object()},
        {"tokenization_kwargs": {"padding": True}},
        {"sampling_params": [greedy(), greedy()]},
        {"sampling_params": {"temperature": 0}},
    ],
)
def test_bad_arguments_are_refused_by_name(llm, options):
    with pytest.raises(ValidationError) as caught:
        llm.generate("a", **options)
    assert [caught.value.param] == list(options)


def test_parameters_changed_after_construction_are_checked(llm):
    params = greedy()
    params.temperature = float("nan")
    with pytest.raises(ValidationError, match="temperature"):
        llm.generate("a", params)


def test_the_context_limit_refuses_prompts_and_clamps_outputs(llm):
    for length in (256, 400):
        with pytest.raises(ValidationError, match=f"maximum context length is 256 tokens.* has {length} tokens"):
            ask(llm, " red" * length, greedy())
    with pytest.raises(ValidationError, match=r"maximum context length is 256 tokens.* more than"):
        ask(llm, " red" * 5_000_000, greedy())
    for length, max_tokens in [(255, 16), (250, None), (250, 10**30)]:
        sample = answer(llm, " red" * length, greedy(max_tokens, ignore_eos=True))
        assert (len(sample.token_ids), sample.finish_reason) == (256 - length, "length")


def test_truncation_keeps_the_end_unless_told_otherwise(llm):
    ids = list(range(1000, 1400))
    assert ask(llm, ids, greedy(1, truncate_prompt_tokens=5)).prompt_token_ids == ids[-5:]
    assert ask(llm, ids, greedy(1, truncate_prompt_tokens=-1, truncation_side="right")).prompt_token_ids == ids[:255]
    output = ask(llm, "red " * 1_000_000 + "the end", greedy(1), tokenization_kwargs={"truncate_prompt_tokens": 3})
    assert llm.get_tokenizer().decode(output.prompt_token_ids) == " red the end"


def test_without_a_tokenizer_only_ids_are_taken(variant, llm):
    bare = LLM(variant(tokenizer=None), skip_tokenizer_init=True, max_model_len=64)
    sample = answer(bare, [5, 6], greedy())
    assert (sample.text, sample.token_ids) == ("", answer(llm, [5, 6], greedy()).token_ids)
    assert answer(bare, [5], greedy(logit_bias={EOS: 100})).finish_reason == "stop"
    for prompt, options in [("text", {}), ([5], {"stop": "x"}), ([5], {"bad_words": ["x"]})]:
        with pytest.raises(ValidationError, match="skip-tokenizer-init"):
            ask(bare, prompt, greedy(**options))


def test_another_tokenizer_and_template_can_be_named(tiny_model, tmp_path):
    library = write_tokenizer(tmp_path, "byte_fallback")
    template = "{{ bos_token }}{{ messages[0].content }}"
    engine = LLM(tiny_model("llama"), tokenizer=str(tmp_path), chat_template=template, max_model_len=64)
    (chat,) = engine.chat([{"role": "user", "content": "red"}], greedy(1), use_tqdm=False)
    assert chat.prompt_token_ids == ask(engine, "red", greedy(1)).prompt_token_ids == [BOS, library.token_to_id("▁red")]
    assert answer(engine, "red", greedy(2, allowed_token_ids=[library.token_to_id("▁blue")])).text == " blue blue"
    assert answer(engine, "red", greedy(2, allowed_token_ids=[VOCAB - 1], logprobs=1)).text == ""
    with pytest.raises(ValidationError, match="empty"):
        ask(engine, "", greedy())


def test_the_models_defaults_apply_only_without_parameters(variant):
    config = {"temperature": 0.5, "top_k": 1, "top_p": None, "max_new_tokens": 3, "do_sample": False}
    engine = LLM(variant(generation_config=config), max_model_len=64)
    assert engine.get_default_sampling_params() == SamplingParams(temperature=0.5, top_k=1, max_tokens=3)
    assert answer(engine, "a") == answer(engine, "a", greedy(3))
    assert len(answer(engine, "a", greedy(5)).token_ids) == 5


@pytest.mark.parametrize("source", ["override", "folder"])
def test_explicit_defaults_win_and_their_length_is_a_cap(source, variant, tmp_path):
    mine = {"temperature": 0.25, "max_new_tokens": 2}
    (tmp_path / "generation_config.json").write_text(json.dumps(mine))
    options = {"override_generation_config": mine} if source == "override" else {"generation_config": str(tmp_path)}
    engine = LLM(variant(generation_config={"temperature": 0.5, "top_k": 7}), max_model_len=64, **options)
    top_k = 7 if source == "override" else 0
    assert engine.get_default_sampling_params() == SamplingParams(temperature=0.25, top_k=top_k, max_tokens=2)
    assert len(answer(engine, "a", greedy(9)).token_ids) == 2


def test_every_files_eos_stops_even_when_defaults_are_skipped(variant):
    folder = variant(generation_config={"temperature": 9, "eos_token_id": [700, 701, VOCAB + 5]})
    with pytest.raises(StartupError, match=r"temperature.*--generation-config vllm"):
        LLM(folder)
    engine = LLM(folder, generation_config="vllm", hf_overrides={"eos_token_id": 800}, max_model_len=64)
    assert engine.get_default_sampling_params() == SamplingParams()
    for token_id, reason in [(EOS, None), (700, 700), (701, 701), (800, 800)]:
        sample = answer(engine, "a", greedy(min_tokens=1, logit_bias={token_id: 100}))
        assert (sample.token_ids[1:], sample.stop_reason) == ([token_id], reason)


def test_keywords_are_honoured_or_refused(tiny_model):
    folder = tiny_model("llama")
    engine = LLM(folder, tensor_parallel_size=1, quantization=None, swap_space=4, max_model_len="auto")
    assert engine.llm_engine.model_config.max_model_len == 4096
    with pytest.raises(TypeError, match="did you mean max_model_len"):
        LLM(folder, max_model_length=5)
    with pytest.raises(ValueError, match="decode_context_parallel_size cannot be honoured"):
        LLM(folder, decode_context_parallel_size=2)
    with pytest.raises(ValueError, match="--tensor-parallel-size must be a whole number from 1"):
        LLM(folder, tensor_parallel_size=0)
    with pytest.raises(StartupError, match="generation-config"):
        LLM(folder, generation_config=str(folder / "missing"))


def test_a_missing_config_is_reported_before_a_missing_tokenizer(variant, tmp_path):
    with pytest.raises(StartupError, match=r"no config\.json"):
        LLM(tmp_path)
    with pytest.raises(StartupError, match=r"no tokenizer\.json"):
        LLM(variant(tokenizer=None))
