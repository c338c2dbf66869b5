"""What the files beside tokenizer.json change, against transformers."""

import json

import pytest

from octavo.core.errors import StartupError
from octavo.text.tokenizer import Tokenizer
from tests.support.tiny_tokenizers import write_tokenizer

CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
TEXTS = ["red <think> a</think>b <tool> c<x> <y> <pad> <loose> pink", " red</s>green <s> blue", "<think>", "red"]
LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}


def listed(tokens):
    return {"added_tokens_decoder": {str(token_id): {"content": text, **flags} for token_id, text, flags in tokens}}


def cases(size):
    unflagged = {"special": False, "normalized": False}
    return {
        "only listed": {CONFIG: listed([(size + 2, "</think>", unflagged), (size + 1, "<think>", unflagged)])},
        "listed as special": {
            CONFIG: listed([(size, "<loose>", {"special": True}), (size + 1, "<x>", {"special": True})])
        },
        "other flags": {CONFIG: listed([(3, "<tool>", {"special": True, "lstrip": True, "rstrip": True})])},
        "named": {CONFIG: {"mask_token": "<x>", "pad_token": "<pad>", "image_token": "<y>", **listed([])}},
        "additional": {CONFIG: {"additional_special_tokens": ["<y>", "<x>", "pink"], **listed([])}},
        "extra list": {CONFIG: {"extra_special_tokens": ["<y>", "<x>"]}},
        "extra names": {CONFIG: {"extra_special_tokens": {"image_token": "<y>"}}},
        "older map": {MAP: {"pad_token": {"content": "<pad>", "lstrip": True}, "additional_special_tokens": ["<x>"]}},
        "older list": {ADDED: {"<x>": size + 2, "<think>": size + 1, "<loose>": size}, MAP: {"pad_token": "<x>"}},
        "older files unread": {
            CONFIG: listed([]),
            ADDED: {"<x>": size + 1},
            MAP: {"additional_special_tokens": ["<y>"]},
        },
        "split": {CONFIG: {"split_special_tokens": True}},
        "no effect": {CONFIG: {"add_bos_token": False, "add_eos_token": True, "clean_up_tokenization_spaces": True}},
    }


def assert_same(ours, theirs):
    assert len(ours) == len(theirs)
    assert (ours.eos_token_id, ours.pad_token_id) == (theirs.eos_token_id, theirs.pad_token_id)
    for text in TEXTS:
        ids = ours.encode(text)
        assert ids == theirs.encode(text)
        for skips in (False, True):
            assert ours.decode(ids, skips) == theirs.decode(ids, skip_special_tokens=skips)


@pytest.mark.parametrize("case", cases(0))
def test_added_tokens_equal_transformers(tmp_path, case):
    from transformers import PreTrainedTokenizerFast

    size = write_tokenizer(tmp_path, "byte_level").get_vocab_size()
    files = cases(size)[case]
    library = write_tokenizer(tmp_path, "byte_level", **files.pop(CONFIG, {}))
    library.add_tokens(["<loose>"])
    library.save(str(tmp_path / "tokenizer.json"))
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert_same(Tokenizer(tmp_path), PreTrainedTokenizerFast.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("model_type", "kind", "config"),
    [
        ("llama", "byte_fallback", LLAMA | {"legacy": False}),
        ("llama", "byte_fallback", LLAMA | {"legacy": True}),
        ("llama", "byte_fallback", LLAMA | {"add_prefix_space": False}),
        ("mistral", "byte_fallback", LLAMA | {"legacy": False}),
        ("llama", "byte_level", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True, "unk_token": "<unk>"}),
    ],
)
def test_the_space_before_a_text_equals_transformers(tmp_path, model_type, kind, config):
    from transformers import AutoTokenizer

    write_tokenizer(tmp_path, kind, **config)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert_same(Tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.parametrize("depth", [1, 2])
def test_the_space_before_a_text_reaches_a_step_in_nested_sequences(tmp_path, depth):
    library = write_tokenizer(tmp_path, "byte_level", tokenizer_class="GPT2Tokenizer", add_prefix_space=True)
    file = json.loads(library.to_str())
    for _ in range(depth):
        file["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [file["pre_tokenizer"]]}
    (tmp_path / "tokenizer.json").write_text(json.dumps(file))
    assert Tokenizer(tmp_path).encode("red") == library.encode(" red").ids != library.encode("red").ids


def test_a_chat_keeps_its_own_tokens_where_special_ones_are_split(tmp_path):
    write_tokenizer(tmp_path, "byte_level", split_special_tokens=True, chat_template="{{ messages[0].content }}</s>")
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "</s>"}]).count(tokenizer.eos_token_id) == 1


def test_tokenizer_json_may_have_a_byte_order_mark(tmp_path):
    library = write_tokenizer(tmp_path, "byte_level")
    (tmp_path / "tokenizer.json").write_text(library.to_str(), encoding="utf-8-sig")
    assert Tokenizer(tmp_path).encode("red 日本") == library.encode("red 日本").ids


@pytest.mark.parametrize("value", [{"x": {"content": "a"}}, {"9": {}}, {"9": 3}, ["a"]])
def test_a_malformed_list_of_tokens_is_named(tmp_path, value):
    write_tokenizer(tmp_path, "byte_level", added_tokens_decoder=value)
    with pytest.raises(StartupError, match="added or special tokens"):
        Tokenizer(tmp_path)
