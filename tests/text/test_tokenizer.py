import json
import random

import pytest
import tokenizers

from octavo.checkpoint.source import ModelSource
from octavo.core.errors import StartupError, ValidationError
from octavo.text.tokenizer import Tokenizer
from tests.support.tiny_tokenizers import BOS, EOS, KINDS, TOOL, random_text, write_tokenizer


@pytest.fixture(scope="module")
def smollm_folder(smollm):
    return ModelSource(smollm).metadata_folder()


@pytest.mark.parametrize("kind", ["smollm", *KINDS])
def test_encoding_and_decoding_equal_transformers(kind, tmp_path, smollm_folder):
    from transformers import PreTrainedTokenizerFast

    folder = smollm_folder if kind == "smollm" else tmp_path
    if kind != "smollm":
        write_tokenizer(folder, kind)
    ours, theirs = Tokenizer(folder), PreTrainedTokenizerFast.from_pretrained(folder)
    assert (ours.bos_token_id, ours.eos_token_id, len(ours)) == (theirs.bos_token_id, theirs.eos_token_id, len(theirs))
    rng = random.Random(0)
    for num_words in [0, 1, 2, 5, 20, 50, 2000]:
        text = random_text(rng, num_words) + ours.eos_token + random_text(rng, 3)
        for special in (False, True):
            ids = ours.encode(text, add_special_tokens=special)
            assert ids == theirs.encode(text, add_special_tokens=special)
            assert ours.decode(ids, skip_special_tokens=special) == theirs.decode(ids, skip_special_tokens=special)
    assert ours.convert_ids_to_tokens(ids) == theirs.convert_ids_to_tokens(ids)
    assert ours.convert_tokens_to_ids(ours.convert_ids_to_tokens(ids)) == ids


def test_every_token_of_a_real_vocabulary_has_the_librarys_text(smollm_folder):
    ours, theirs = Tokenizer(smollm_folder), tokenizers.Tokenizer.from_file(str(smollm_folder / "tokenizer.json"))
    ids = range(len(ours))
    assert [ours.token_text(i) for i in ids] == [theirs.decode([i], skip_special_tokens=False) for i in ids]


@pytest.mark.parametrize("kind", KINDS)
def test_token_bytes_are_exact(kind, tmp_path):
    write_tokenizer(tmp_path, kind)
    tokenizer = Tokenizer(tmp_path)
    pieces = [tokenizer.token_bytes(i) for i in tokenizer.encode("red 🦩 blue", add_special_tokens=False)]
    assert b"".join(pieces).lstrip() == "red 🦩 blue".encode()
    assert {b"\xf0", b" blue"} <= set(pieces)
    assert [tokenizer.token_bytes(i) for i in (-1, len(tokenizer), 2**70)] == [b""] * 3


def test_saved_truncation_and_padding_are_off(tmp_path):
    library = write_tokenizer(tmp_path, "byte_level")
    texts = ["red", "red green " * 9]
    expected = [library.encode(text).ids for text in texts]
    library.enable_truncation(8)
    library.enable_padding(length=8)
    library.save(str(tmp_path / "tokenizer.json"))
    assert list(map(Tokenizer(tmp_path).encode, texts)) == expected


def test_special_tokens_come_from_either_file_in_either_form(tmp_path):
    write_tokenizer(tmp_path, "byte_level", bos_token={"content": "<s>"}, eos_token=None, add_bos_token=True)
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<tool>"}}))
    tokenizer = Tokenizer(tmp_path)
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id) == (BOS, TOOL, None)
    write_tokenizer(tmp_path, "byte_level", added_tokens_decoder={})
    assert Tokenizer(tmp_path).eos_token_id == EOS


@pytest.mark.parametrize("text", ["a\ud800", "é" * 5000 + "\udfff"], ids=["short", "long"])
def test_a_lone_surrogate_is_refused(text, tmp_path):
    write_tokenizer(tmp_path, "byte_level")
    with pytest.raises(ValidationError, match="surrogate") as caught:
        Tokenizer(tmp_path).encode(text)
    assert caught.value.param == "prompt"


@pytest.mark.parametrize("from_end", [False, True])
def test_only_one_end_of_an_enormous_text_is_encoded(from_end, tmp_path):
    library = write_tokenizer(tmp_path, "byte_level")
    rng = random.Random(1)
    head, tail = random_text(rng, 500), random_text(rng, 500)
    text = head + " red" * 10_000_000 + tail
    ids, whole = Tokenizer(tmp_path).encode_enough(text, 100, from_end=from_end, add_special_tokens=True)
    assert not whole
    assert 100 < len(ids) < 300_000
    if from_end:
        assert ids[-100:] == library.encode(tail).ids[-100:]
    else:
        assert ids[:100] == library.encode(head).ids[:100]


def test_a_long_text_of_few_tokens_is_encoded_whole(tmp_path):
    library = write_tokenizer(tmp_path, "byte_level")
    library.add_tokens(["x" * 500])
    library.save(str(tmp_path / "tokenizer.json"))
    ids, whole = Tokenizer(tmp_path).encode_enough("x" * 300_000, 1000, from_end=True, add_special_tokens=False)
    assert whole
    assert ids == [library.token_to_id("x" * 500)] * 600


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("tokenizer.json", None, "no tokenizer.json"),
        ("tokenizer.json", b'{"version": "1.0", "trunc', "Cannot load"),
        ("tokenizer_config.json", b"{", "not valid JSON"),
        ("tokenizer_config.json", b"[]", "JSON object"),
        ("tokenizer_config.json", b'{"chat_template": [3]}', "malformed"),
        ("chat_template.jinja", b"\xff", "Cannot read"),
    ],
)
def test_a_broken_file_gives_one_sentence(name, content, phrase, tmp_path):
    write_tokenizer(tmp_path, "byte_level")
    if content is None:
        (tmp_path / name).unlink()
    else:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(StartupError, match=phrase) as caught:
        Tokenizer(tmp_path)
    assert "\n" not in str(caught.value)


def test_a_decoder_that_looks_ahead_is_refused(tmp_path):
    library = write_tokenizer(tmp_path, "byte_level")
    library.decoder = tokenizers.decoders.BPEDecoder()
    library.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(StartupError, match="BPEDecoder"):
        Tokenizer(tmp_path)
