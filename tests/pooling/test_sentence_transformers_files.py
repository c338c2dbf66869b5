"""The files of sentence-transformers mean here what they mean there."""

import json
import shutil

import numpy as np
import pytest

from octavo import LLM, EngineArgs, PoolingParams, StartupError, ValidationError
from octavo.cli.batch_origin import Origin
from octavo.cli.main import main
from tests.support.tiny_poolers import assert_same_bits, data, texts, write_json, write_modules

TEXTS = texts(30, 1, 12)
MEAN = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
IDENTITY, TANH = "torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Tanh"
TURNS = (
    "{{ task[0] if task }} {% for turn in messages %}[CLS] {{ turn.role[0] }} {{ turn.CONTENT }} [SEP] {% endfor %}"
    "{% if add_generation_prompt %}yes {{ end }}{% endif %}"
)


@pytest.fixture
def copy(pooler, tmp_path):
    return lambda name="bert", head="": shutil.copytree(pooler(name, head)[0], tmp_path / f"{name}{head}")


def their_model(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu")


def save(model, folder):
    model.save(str(saved := folder.with_name("saved")), create_model_card=False)
    return saved


@pytest.mark.parametrize(
    ("name", "pooling", "dense", "normalise"),
    [
        ("bert", MEAN, (), False),
        ("bert", {"pooling_mode": "cls"}, [(48, 20, TANH)], True),
        ("qwen3", {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, (), True),
        ("gemma3_text", MEAN, [(48, 96, IDENTITY), (96, 48, IDENTITY)], True),
    ],
)
def test_modules(copy, name, pooling, dense, normalise):
    write_modules(folder := copy(name), pooling, dense, normalise)
    theirs = their_model(folder)
    expected = theirs.encode(TEXTS)
    np.testing.assert_allclose(data(LLM(folder, dtype="float32").embed(TEXTS)), expected, atol=1e-4)
    saved = save(theirs, folder)  # In today's spelling.
    np.testing.assert_allclose(data(LLM(saved, dtype="float32").embed(TEXTS)), expected, atol=1e-4)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_prompts_lower_case_and_length(copy, include_prompt):
    write_modules(folder := copy(), MEAN | {"include_prompt": include_prompt})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 20, "do_lower_case": True})
    prompts = {"prompts": {"query": "Q r ", "document": "d "}, "default_prompt_name": "document"}
    write_json(folder / "config_sentence_transformers.json", prompts)
    theirs, llm = their_model(folder), LLM(folder, dtype="float32")
    for name in (None, "query"):
        ours = llm.embed(TEXTS, pooling_params=PoolingParams(prompt_name=name, truncate_prompt_tokens=-1))
        np.testing.assert_allclose(data(ours), theirs.encode(TEXTS, prompt_name=name), atol=1e-4)
    bare = llm.embed(TEXTS[1:], pooling_params=PoolingParams(prompt_name=""))
    np.testing.assert_allclose(data(bare), theirs.encode(TEXTS[1:], prompt=""), atol=1e-4)
    with pytest.raises(ValidationError, match="maximum context length is 20 tokens, and the input has 33"):
        llm.embed(TEXTS)
    with pytest.raises(ValidationError, match=r"one of the model's prompts \(query, document\)"):
        llm.embed(TEXTS, pooling_params=PoolingParams(prompt_name="passage"))
    assert len(LLM(folder, max_model_len=100).embed(TEXTS)[0].prompt_token_ids) == 33


def test_a_saved_length_of_vectors_is_the_default(copy):
    write_modules(folder := copy(), MEAN, [(48, 20, TANH)])
    theirs = their_model(folder)
    theirs.truncate_dim = 12
    llm = LLM(save(theirs, folder), dtype="float32")
    for length in (None, 8, 20):
        ours = llm.embed(TEXTS, pooling_params=PoolingParams(dimensions=length))
        expected = theirs.encode(TEXTS, truncate_dim=length, normalize_embeddings=True)
        np.testing.assert_allclose(data(ours), expected, atol=1e-4)


@pytest.mark.parametrize("content", ["content", "content[0].text"])
def test_an_embedder_that_was_trained_inside_its_chat_template(copy, content):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    folder = copy("qwen3")
    (folder / "chat_template.jinja").write_text(TURNS.replace("CONTENT", content))
    options = {"chat_template": {"add_generation_prompt": True, "end": "no"}, "text": {"max_length": 24}}
    modules = [Transformer(str(folder), processing_kwargs=options), Pooling(48, "mean", include_prompt=False)]
    modules[0].tokenizer.add_tokens(["0"])  # It finds the template's end by trying digits, which must differ.
    theirs = SentenceTransformer(modules=modules, prompts={"query": "q r"}, device="cpu")
    llm = LLM(save(theirs, folder), dtype="float32")
    for name, encode in ((None, theirs.encode), ("query", theirs.encode_query), ("document", theirs.encode_document)):
        params = PoolingParams(prompt_name=name, truncate_prompt_tokens=-1)
        np.testing.assert_allclose(data(llm.embed(TEXTS, pooling_params=params)), encode(TEXTS), atol=1e-4)
    with pytest.raises(ValidationError, match="maximum context length is 24"):
        llm.embed(TEXTS)
    (output,) = llm.embed("b c")
    assert_same_bits(llm.embed([output.prompt_token_ids]), [output])
    assert_same_bits(llm.embed("a " * 10**5 + "a b c", truncate_prompt_tokens=7), llm.embed("a a"))
    assert_same_bits(llm.embed("a b c", tokenization_kwargs={"max_length": 7, "truncation_side": "left"}), [output])
    (scored,) = llm.score("b c", "b c d e", max_tokens_per_doc=2)
    assert scored.prompt_token_ids == 2 * output.prompt_token_ids


@pytest.mark.parametrize("content", ["content", "content[0].text"])
def test_a_reranker_that_was_trained_inside_its_chat_template(copy, content):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder.modules import LogitScore
    from sentence_transformers.sentence_transformer.modules import Transformer

    folder = copy("qwen3", "ForCausalLM")
    (folder / "chat_template.jinja").write_text(TURNS.replace("CONTENT", content))
    options = {"chat_template": {"add_generation_prompt": True, "end": "no"}}
    network = Transformer(str(folder), transformer_task="text-generation", processing_kwargs=options)
    theirs = CrossEncoder(modules=[network, LogitScore(4, 5)], device="cpu")
    ours = LLM(save(theirs, folder), dtype="float32").score(TEXTS[0], TEXTS)
    expected = theirs.predict([(TEXTS[0], text) for text in TEXTS], batch_size=1)
    np.testing.assert_allclose([output.outputs.score for output in ours], expected, atol=1e-4)


def test_weights_that_torch_saved(copy):
    import torch
    from safetensors.torch import load_file

    write_modules(folder := copy(), MEAN, [(48, 20, TANH)])
    expected = LLM(folder).embed(TEXTS)
    for path in list(folder.rglob("*.safetensors")):
        torch.save(load_file(path), path.with_name("pytorch_model.bin"))
        path.unlink()
    assert_same_bits(LLM(folder).embed(TEXTS), expected)
    assert main(["plan", str(folder)]) == 0
    torch.save({}, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    with pytest.raises(StartupError, match=r"format of torch before 1\.6; convert it"):
        LLM(folder)


@pytest.mark.parametrize("file", ["2_Dense/model.safetensors", "1_Pooling/config.json"])
def test_a_batch_knows_that_a_module_has_changed(copy, file):
    write_modules(folder := copy(), MEAN, [(48, 20, TANH)])
    before = Origin(EngineArgs(str(folder)), None, [])._shared["model"]
    (folder / file).write_bytes((folder / file).read_bytes() + b" ")
    assert Origin(EngineArgs(str(folder)), None, [])._shared["model"] != before


def test_a_saved_adapter_is_told_from_a_model(copy):
    (folder := copy()).joinpath("config.json").rename(folder / "adapter_config.json")
    with pytest.raises(StartupError, match=r"holds an adapter .* --lora-modules"):
        LLM(folder)


def test_a_language_model_that_may_attend_both_ways(copy, caplog):
    write_modules(folder := copy("qwen3"), MEAN)
    for changes in ({"is_causal": False}, {"use_bidirectional_attention": True}):
        with pytest.raises(StartupError, match="does not support bidirectional attention in this family"):
            LLM(folder, hf_overrides=changes)
    LLM(folder, hf_overrides={"auto_map": {"AutoModel": "own.Model"}})
    assert "names code of its own, which Octavo never runs" in caplog.text


def test_a_cross_encoder_made_of_modules(copy):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Pooling, Transformer

    folder = copy("modernbert")
    scores = Dense(48, 1, activation_function=None, module_output_name="scores")
    modules = [Transformer(str(folder)), Pooling(48, "cls"), Dense(48, 48, bias=False), LayerNorm(48), scores]
    saved = save(theirs := CrossEncoder(modules=modules, device="cpu"), folder)
    expected = theirs.predict([(TEXTS[0], text) for text in TEXTS])
    ours = LLM(saved, dtype="float32").score(TEXTS[0], TEXTS)
    np.testing.assert_allclose([output.outputs.score for output in ours], expected, atol=1e-4)
    assert_same_bits(LLM(saved, convert="embed").embed(TEXTS), LLM(folder).embed(TEXTS))


def test_a_language_model_with_these_files_is_an_embedder_unless_told_otherwise(copy):
    write_modules(folder := copy("qwen3", "ForCausalLM"), {"pooling_mode": "lasttoken"})
    with pytest.raises(ValidationError, match="does embed and token_embed, and generates no text"):
        LLM(folder).generate("a b")
    generator = LLM(folder, runner="generate")
    assert generator.generate("a b", use_tqdm=False)[0].outputs[0].token_ids
    with pytest.raises(ValidationError, match="load it with --convert embed"):
        generator.embed("a b")


def test_files_saved_on_windows(copy):
    write_modules(folder := copy(), MEAN, [(48, 20, TANH)])
    expected = LLM(folder).embed(TEXTS)
    for path in folder.rglob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    assert_same_bits(LLM(folder).embed(TEXTS), expected)


def _listing(*kinds, path="1_Pooling"):
    first = {"path": "", "type": "sentence_transformers.models.Transformer"}
    return [first, *({"path": path, "type": kind} for kind in kinds)]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "pooling mode max_tokens"),
        ("1_Pooling/config.json", MEAN | {"pooling_mode_cls_token": True}, r"pooling mode cls \+ mean"),
        ("1_Pooling/config.json", None, "lacks 1_Pooling/config.json"),
        ("2_Dense/model.safetensors", None, "lacks 2_Dense/model.safetensors"),
        ("2_Dense/config.json", {"in_features": 48, "out_features": 21}, r"has shape \[20, 48\] where \[21, 48\]"),
        ("2_Dense/config.json", {"out_features": 20, "activation_function": "my.Tanh"}, "activation my.Tanh"),
        ("modules.json", _listing("pylate.models.Dense"), "modules pylate.models.Dense with no Pooling"),
        ("modules.json", _listing("sentence_transformers.models.Pooling", path="../x"), "outside the checkpoint"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special"),
        ("modules.json", {"0": "Transformer"}, "is not a list of modules"),
    ],
)
def test_what_cannot_be_computed_is_refused(copy, file, content, message):
    write_modules(folder := copy(), MEAN, [(48, 20, TANH)])
    (folder / file).unlink() if content is None else write_json(folder / file, content)
    with pytest.raises(StartupError, match=message):
        LLM(folder)
