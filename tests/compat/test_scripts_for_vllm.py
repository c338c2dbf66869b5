"""The parser, tokenizer and settings that vLLM's examples and libraries use. transformers is the tokenizer's oracle."""

import argparse
import gc
import json
import shutil
import weakref

import pytest

from octavo import LLM, EngineArgs, SamplingParams, StartupError
from octavo.distributed import cleanup_dist_env_and_memory
from octavo.tokenizers import get_tokenizer
from octavo.utils.argparse_utils import FlexibleArgumentParser
from tests.support.tiny_tokenizers import write_tokenizer

TEXTS = ["Owls hunt at night, by ear.", "né 🦉", ""]


def parser_of_a_script():
    parser = FlexibleArgumentParser(description="100%% of a script")
    parser.add_argument("--backend")
    EngineArgs.add_cli_args(parser)
    parser.add_argument("--task")
    parser.add_argument("--max-tokens", type=int)
    return parser


def test_a_namespace_becomes_the_keywords_of_llm(tiny_model, caplog):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model=str(tiny_model("llama")))
    llm = LLM(**vars(parser.parse_args(["--max_model_len", "64"])))
    config = json.loads((tiny_model("llama") / "config.json").read_text())
    assert (llm.model_config.max_model_len, llm.model_config.get_vocab_size()) == (64, config["vocab_size"])
    assert llm.model_config.hf_config.num_hidden_layers == config["num_hidden_layers"]
    assert caplog.messages == []

    tokenizer = llm.get_tokenizer()
    (output,) = llm.generate(TEXTS[0], SamplingParams.from_optional(temperature=None, max_tokens=2), use_tqdm=False)
    assert tokenizer(TEXTS[0]).input_ids == output.prompt_token_ids
    engine = weakref.ref(llm.llm_engine)
    gc.disable()
    try:
        del llm
        cleanup_dist_env_and_memory()
    finally:
        gc.enable()
    assert engine() is None


def test_vllms_syntax_in_a_script(tmp_path):
    (tmp_path / "c.yaml").write_text("revision: 1.10\nseed: 1\nenable_chunked_prefill: false\nmax_tokens: 3")
    line = f"""--model M --seed 2 --config {tmp_path}/c.yaml -tp 2 --max-model-len=2K --disable-prefix-caching -O2
        --hf_overrides.a.b_c 1k --hf-overrides.d=x --hf-token --backend hf --task embed -q None"""
    parser = parser_of_a_script()
    args = parser.parse_args(line.split())
    assert (args.max_tokens, args.backend, args.task) == (3, "hf", "embed")
    assert EngineArgs.from_cli_args(args) == EngineArgs(
        "M",
        revision="1.10",
        seed=2,
        enable_chunked_prefill=False,
        tensor_parallel_size=2,
        max_model_len=2048,
        enable_prefix_caching=False,
        hf_overrides={"a": {"b_c": 1000}, "d": "x"},
        hf_token=True,
    )
    assert "--max-model-len" in parser.format_help() and "eplb" not in parser.format_help()


def test_a_script_gets_the_verdicts(capsys):
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    with pytest.raises(ValueError, match="enable_elastic_ep cannot be honoured"):
        EngineArgs.from_cli_args(parser.parse_args(["--enable-elastic-ep"]))
    with pytest.raises(SystemExit):
        parser.parse_args(["--max-num-seqs", "many"])
    assert "must be a whole number, not 'many'" in capsys.readouterr().err


def test_none_is_the_default_but_for_max_tokens():
    assert SamplingParams.from_optional(n=None, top_p=None, top_k=3) == SamplingParams(top_k=3)
    assert SamplingParams.from_optional(max_tokens=None).max_tokens is None


@pytest.mark.parametrize("kind", ["byte_level", "metaspace"])
def test_the_tokenizer_agrees_with_transformers(tmp_path, kind):
    from transformers import PreTrainedTokenizerFast

    write_tokenizer(tmp_path, kind)
    ours, theirs = get_tokenizer(tmp_path), PreTrainedTokenizerFast.from_pretrained(tmp_path)
    ours.pad_token = theirs.pad_token = theirs.eos_token
    assert (ours.vocab_size, len(ours), ours.get_vocab()) == (theirs.vocab_size, len(theirs), theirs.get_vocab())
    assert ours.tokenize(TEXTS[0]) == theirs.tokenize(TEXTS[0])
    for side in ("right", "left"):
        ours.padding_side = theirs.padding_side = ours.truncation_side = theirs.truncation_side = side
        for options in (
            {},
            {"add_special_tokens": False, "return_attention_mask": False},
            {"truncation": True, "max_length": 4},
            {"padding": True},
            {"padding": "max_length", "max_length": 5, "truncation": True},
        ):
            assert ours(TEXTS, **options) == dict(theirs(TEXTS, **options)), options
            assert ours(TEXTS[0], **options) == dict(theirs(TEXTS[0], **options)), options
    ids = ours(TEXTS, padding=True, return_tensors="pt").input_ids
    assert ids.equal(theirs(TEXTS, padding=True, return_tensors="pt").input_ids)
    assert ours.batch_decode(ids, skip_special_tokens=True) == theirs.batch_decode(ids, skip_special_tokens=True)
    bare = theirs.encode(TEXTS[0], add_special_tokens=False)
    assert get_tokenizer(tmp_path, add_bos_token=True).encode(TEXTS[0]) == [theirs.bos_token_id, *bare]
    assert get_tokenizer(tmp_path, add_bos_token=False).encode(TEXTS[0]) == bare


def test_ignored_weight_files_are_not_read(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "weights.safetensors")
    (folder / "model.safetensors").write_text("damaged")
    with pytest.raises(StartupError):
        LLM(folder, max_model_len=64)
    with pytest.raises(StartupError, match="--ignore-patterns leaves out"):
        LLM(folder, max_model_len=64, ignore_patterns="*.safetensors")
    assert LLM(folder, max_model_len=64, ignore_patterns=["original/**/*", "model.*"]).generate("x", use_tqdm=False)


@pytest.mark.parametrize("shown", [True, False])
def test_the_bar_for_loading(tiny_model, monkeypatch, capsys, shown):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    LLM(tiny_model("llama"), max_model_len=64, use_tqdm_on_load=shown)
    assert ("Loading weights" in capsys.readouterr().err) == shown


def test_a_bare_token_asks_the_hub_for_the_saved_one(monkeypatch, tmp_path):
    tokens = []
    monkeypatch.setattr("huggingface_hub.HfApi", lambda token: tokens.append(token))
    with pytest.raises(StartupError):
        LLM("owner/model", hf_token=True, download_dir=str(tmp_path))
    assert tokens == [True]
