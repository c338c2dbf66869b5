"""With no flag: what is guessed from, and where the default yields."""

import json
from dataclasses import replace

import numpy as np
import pytest

from octavo import LLM
from octavo.cli.main import main
from octavo.core import default_speculation
from octavo.core.default_speculation import choose_speculation
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import SettingError
from octavo.core.memory import size_memory
from tests.engine.fake_model import HYBRID_SHAPES, RECURRENT, SHAPES, device_info, model_info
from tests.speculation.test_same_outputs import BASE, PLAIN, answers, assert_drafts_went_both_ways
from tests.support.quantiser import write_checkpoint
from tests.support.tiny_deepseek import DEEPSEEK_CONFIGS, random_tensors


@pytest.fixture
def _cheap_mtp(monkeypatch):
    """A tiny model has too few layers for one more to be cheap."""
    monkeypatch.setattr(default_speculation, "MAX_PROMPT_SHARE", 10)


@pytest.mark.usefixtures("_free_drafts")
@pytest.mark.parametrize(("name", "source"), [("llama", "(ngram)"), ("deepseek_v3", "from the MTP layer (")])
def test_the_default_drafts_and_changes_no_bit(narrow_model, name, source, _cheap_mtp):
    llm, plain = LLM(narrow_model(name), **BASE), LLM(narrow_model(name), **PLAIN)
    assert source in llm.llm_engine.info.speculation
    assert answers(llm) == answers(plain)
    assert_drafts_went_both_ways(llm)
    assert plain.llm_engine.stats().draft_tokens == 0
    assert plain.llm_engine.info.speculation == "none, as --no-speculation is set"


def test_an_mtp_layer_that_would_slow_prompts_gives_way_to_ngrams(narrow_model):
    info = LLM(narrow_model("deepseek_v3"), **BASE).llm_engine.info
    assert "(ngram); not from the MTP layer, as it would add" in info.speculation
    assert info.model.drafter is None


@pytest.mark.usefixtures("_cheap_mtp")
def test_an_mtp_layer_never_costs_context(narrow_model, capsys):
    model, settings = narrow_model("deepseek_v3"), {"skip_tokenizer_init": True, "kv_cache_memory_bytes": 65536}
    plain, default, asked = (
        LLM(model, **settings, **more).llm_engine.info for more in ({"speculation": False}, {}, {"spec_method": "mtp"})
    )
    assert asked.max_model_len < default.max_model_len == plain.max_model_len
    assert default.loaded_weight_bytes == plain.loaded_weight_bytes
    assert "(ngram); not from the MTP layer, as its memory" in default.speculation
    assert main(["plan", str(model), "--json", "--kv-cache-memory-bytes", "65536"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["speculation"], plan["context"]) == (default.speculation, default.max_model_len)


@pytest.mark.usefixtures("_cheap_mtp")
@pytest.mark.parametrize(("fault", "reason"), [("dropped", "lacks tensor"), ("damaged", "holds NaN")])
def test_a_faulty_mtp_layer_refuses_no_start(tmp_path, fault, reason):
    config = DEEPSEEK_CONFIGS["deepseek_v4"] | {"vocab_size": 211}
    tensors = random_tensors(config)
    weight = tensors.pop("mtp.0.enorm.weight")
    if fault == "damaged":
        tensors["mtp.0.enorm.weight"] = np.full_like(weight, np.nan)
    info = LLM(write_checkpoint(tmp_path, config, tensors), skip_tokenizer_init=True).llm_engine.info
    assert "(ngram); not from the MTP layer" in info.speculation and reason in info.speculation


@pytest.mark.parametrize(
    ("backend", "settings", "expected"),
    [
        ("gpu", {"batch_invariant": False, "async_scheduling": False}, "none, as they could change a GPU's bits"),
        ("gpu", {"batch_invariant": True}, "none, as they would hold up async scheduling"),
        ("gpu", {"batch_invariant": True, "async_scheduling": False}, "up to 16 tokens"),
        ("cpu", {"async_scheduling": True, "tensor_parallel_size": 2}, "none, as they would hold up"),
        ("cpu", {"pipeline_parallel_size": 2}, "up to 16 tokens"),
        ("portable", {}, "none, as the portable back end"),
    ],
)
def test_where_the_default_is_off(backend, settings, expected):
    device = replace(device_info(), backend=backend)
    choice = choose_speculation(EngineArgs("fake", **settings), model_info(SHAPES["full"]), device, {})
    assert choice.describe().startswith(expected)
    assert (choice.args.drafting is None) == expected.startswith("none")


def test_drafts_of_a_hybrid_shorten_before_it_loses_context_or_a_seat():
    model, device, lengths = model_info(HYBRID_SHAPES["hybrid"]), device_info(), set()
    for cache_bytes in range(4 * RECURRENT.num_bytes(0), 600_000, 4001):
        args = EngineArgs("fake", kv_cache_memory_bytes=cache_bytes, max_num_seqs=8)
        chosen = choose_speculation(args, model, device, {}).args
        plain, sizes = (size_memory(one, model, device, {}) for one in (args, chosen))
        assert sizes.max_model_len >= plain.max_model_len and sizes.max_num_seqs >= plain.max_num_seqs
        lengths.add(chosen.spec_tokens)
    assert lengths == {None, 2, 8}


def test_turning_it_off_contradicts_a_config():
    with pytest.raises(SettingError, match="--no-speculation and --speculative-config disagree"):
        LLM("/no/such/model", speculation=False, spec_method="ngram")
