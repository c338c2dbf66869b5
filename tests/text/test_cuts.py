# ruff: noqa: RUF001
"""A text that is tokenised in pieces gets the ids that the library gives the whole, and the pieces are short."""

import json
import random
from functools import cache
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from octavo.text import piecewise
from octavo.text import tokenizer as tokenizer_module
from octavo.text.control_tokens import ChatPrompt
from octavo.text.gguf_splitters import SPLITTERS
from octavo.text.split_pattern import SplitPattern, UnknownPatternError
from octavo.text.tokenizer import Tokenizer

ADDED = [
    AddedToken("<s>", special=True, normalized=False),
    AddedToken("</s>", special=True, normalized=False, rstrip=True),
    AddedToken("<mask>", special=True, normalized=False, lstrip=True),
    AddedToken("<b.a>", normalized=True),
    AddedToken("xy", normalized=False, single_word=True),
    AddedToken("\t\t", normalized=False),
]
UNITS = [
    *"aabsStlA'.,/#19٣ \n\r\t\xa0\u3000▁日本のßΣİéﬁ＜¨🦩\U000e0041\u0378\0",
    *(" ", " ", " a", "all bats", "Sat 19", "'ll", "'re"),
    *("e\u0301", "\u0323", "\u1100", "\u1161", "\u11a8", "가", "\u200d", "\u0600", "\uff9e"),
    *(token.content for token in ADDED),
]
QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def random_text(rng, num_runs):
    return "".join(rng.choice(UNITS) * rng.choice([1, 1, 1, 1, 1, 1, 2, 3, 14]) for _ in range(num_runs))


def byte_level(*patterns, behavior="isolated", invert=False, add_prefix_space=False):
    words = [splitters.Split(Regex(pattern), behavior, invert) for pattern in patterns]
    return splitters.Sequence([*words, splitters.ByteLevel(add_prefix_space, use_regex=not patterns)])


def spaced(*steps):
    return normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])


# The model, the normalizer and the pre-tokenizer.
PIPELINES = {
    **{
        name: ("whole words" if splitter.keeps_known_words else "bytes", None, byte_level(*splitter.patterns))
        for splitter, name in {splitter: name for name, splitter in SPLITTERS.items()}.items()
    },
    "gpt2": ("bytes", None, byte_level()),
    "prefix space": ("bytes", None, byte_level(add_prefix_space=True)),
    "a space before each word": ("bytes", None, byte_level(QWEN, add_prefix_space=True)),
    "digits": ("bytes", None, splitters.Sequence([splitters.Digits(True), byte_level()])),
    "falcon": (
        "bytes",
        None,
        splitters.Sequence([splitters.Punctuation("contiguous"), byte_level(), splitters.Digits()]),
    ),
    "qwen": ("bytes", normalizers.NFC(), byte_level(QWEN)),
    "phi4": ("bytes", None, byte_level(QWEN, behavior="removed", invert=True)),
    "clip": ("bytes", normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()]), byte_level()),
    "llama2": ("fallback", spaced(normalizers.Prepend("▁")), None),
    "mistral": ("fallback", None, splitters.Metaspace(prepend_scheme="first", split=False)),
    "metaspace": ("fallback", None, splitters.Metaspace()),
    "gemma": ("fallback", spaced(), splitters.Split(" ", "merged_with_previous")),
    "unknown tokens": ("unknown", normalizers.NFD(), splitters.Whitespace()),
    "bert": ("word pieces", normalizers.BertNormalizer(), splitters.BertPreTokenizer()),
    "t5": (
        "unigram",
        normalizers.Sequence([normalizers.NFKC(), normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), "▁")]),
        splitters.Metaspace(),
    ),
}
UNKNOWN = {
    "look-behind": ("bytes", None, byte_level(r"(?<=a\s)\S+")),
    "fixed length": ("fallback", None, splitters.FixedLength(5)),
    "replacing a pair": ("fallback", normalizers.Replace("a ", "b"), splitters.Metaspace()),
}


@cache
def random_model(kind):
    """Its tokens pay no heed to words, so a wrong split changes them. Some cannot be reached by merging."""
    rng = random.Random(0)
    text = random_text(rng, 1500)
    letters = sorted(set(text) - set("本🦩\u0378"))
    if kind in ("bytes", "whole words"):
        ((text, _),) = splitters.ByteLevel(False, use_regex=False).pre_tokenize_str(text)
        letters = sorted(splitters.ByteLevel.alphabet())
    elif kind in ("fallback", "unigram"):
        text = text.replace(" ", "▁")
    # Runs of these may be cut within a word.
    loners = "本🦩\u0378" if "本" in text else ("ģó", "©ð", "¬æ")
    parts = (text[start : start + rng.choice([2, 2, 3, 4, 7])] for start in rng.choices(range(len(text)), k=3000))
    tokens = ["<unk>", *letters, *(part for part in parts if not any(one in part for one in loners))]
    if kind == "unigram":
        return models.Unigram([(token, -rng.random()) for token in dict.fromkeys(tokens)], 0)
    tokens += [f"<0x{byte:02X}>" for byte in range(256)] * (kind == "fallback")
    tokens += [f"##{token}" for token in tokens] * (kind == "word pieces")
    ids = {token: token_id for token_id, token in enumerate(dict.fromkeys(tokens))}
    if kind == "word pieces":
        return models.WordPiece(ids, unk_token="<unk>", max_input_chars_per_word=10)
    halves = ((token[:cut], token[cut:]) for token in ids for cut in range(1, len(token)))
    merges = [pair for pair in halves if pair[0] in ids and pair[1] in ids]
    options = {"byte_fallback": kind == "fallback", "ignore_merges": kind == "whole words"}
    return models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, **options)


def build(folder, pipeline):
    kind, normalizer, pre_tokenizer = pipeline
    library = tokenizers.Tokenizer(random_model(kind))
    library.normalizer, library.pre_tokenizer = normalizer, pre_tokenizer
    library.add_tokens(ADDED)
    ends = [(token, library.token_to_id(token)) for token in ("<s>", "</s>")]
    library.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=ends)
    library.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def published(folder, name):
    path = hf_hub_download(name, "tokenizer.json")
    (folder / "tokenizer.json").write_bytes(Path(path).read_bytes())
    return Tokenizer(folder), tokenizers.Tokenizer.from_file(path)


@pytest.fixture
def calls(monkeypatch):
    """The texts that the library is given."""
    texts, encode = [], piecewise._encode_at_once
    monkeypatch.setattr(piecewise, "_encode_at_once", lambda *args: texts.append(args[1]) or encode(*args))
    return texts


def check_random_texts(tokenizer, library, monkeypatch, count):
    """With a cut tried at nearly every place."""
    rng = random.Random(count)
    for _ in range(count):
        monkeypatch.setattr(piecewise, "PIECE_CHARACTERS", rng.choice([2, 2, 3, 8]))
        text, is_framed = random_text(rng, 40), rng.random() < 0.5
        assert tokenizer.encode(text, is_framed) == library.encode(text, add_special_tokens=is_framed).ids, repr(text)


@pytest.mark.parametrize("count", [60, pytest.param(400, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", PIPELINES)
def test_pieces_have_the_tokens_of_the_whole(name, count, tmp_path, monkeypatch, calls):
    check_random_texts(*build(tmp_path, PIPELINES[name]), monkeypatch, count)
    assert len(calls) > 3 * count  # Two for each piece.


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("sentence-transformers/all-MiniLM-L6-v2", marks=pytest.mark.full),
        pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.full),
    ],
)
def test_published_tokenizers_cut_to_the_same_tokens(name, tmp_path, monkeypatch, calls):
    tokenizer, library = published(tmp_path, name)
    library.no_truncation()
    library.no_padding()
    check_random_texts(tokenizer, library, monkeypatch, 300)
    assert len(calls) > 3 * 300


@pytest.mark.parametrize(("stage", "key"), [("normalizer", "normalizers"), ("pre_tokenizer", "pretokenizers")])
def test_a_sequence_within_a_sequence_is_followed(stage, key, tmp_path, monkeypatch, calls):
    """Only a file can have one, as the library's constructors flatten them."""
    _, library = build(tmp_path, PIPELINES["clip"])
    fields = json.loads(library.to_str())
    fields[stage] = {"type": "Sequence", key: [fields[stage]]}
    (tmp_path / "tokenizer.json").write_text(json.dumps(fields))
    check_random_texts(Tokenizer(tmp_path), library, monkeypatch, 20)
    assert len(calls) > 3 * 20


@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_stage_allows_no_cut(name, tmp_path, monkeypatch, calls):
    check_random_texts(*build(tmp_path, UNKNOWN[name]), monkeypatch, 10)
    assert len(calls) == 10


@pytest.mark.parametrize(
    ("letters", "template"),
    [("ab ", "$A <s> $A"), ("b ", "<s> $A"), ("b", None)],
    ids=["the text twice", "no token for a", "an error for a"],
)
def test_an_unknown_frame_allows_no_cut(letters, template, tmp_path, monkeypatch):
    ids = {token: token_id for token_id, token in enumerate(["<s>", *letters])}
    library = tokenizers.Tokenizer(models.BPE(ids, []) if template else models.WordLevel(ids))
    library.pre_tokenizer = splitters.WhitespaceSplit()
    library.post_processor = processors.TemplateProcessing(single=template or "<s> $A", special_tokens=[("<s>", 0)])
    library.save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr(piecewise, "PIECE_CHARACTERS", 4)
    assert Tokenizer(tmp_path).encode("b " * 20) == library.encode("b " * 20).ids


NORMALIZERS = [
    *(normalizers.NFC(), normalizers.NFD(), normalizers.NFKC(), normalizers.NFKD(), normalizers.Lowercase()),
    *(normalizers.BertNormalizer(), normalizers.StripAccents(), normalizers.Strip(), normalizers.Prepend("▁")),
    *(normalizers.Replace(" ", "▁"), normalizers.Replace("b", " ,"), normalizers.Replace(Regex(" {2,}"), " ")),
]
BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]


def random_splitter(rng):
    pattern = rng.choice([" ", ".", Regex(QWEN), Regex(r"\p{N}{1,3}"), Regex(r"\s?\p{L}+"), Regex(r"\s+")])
    return rng.choice(
        [
            *[splitters.Split(pattern, rng.choice(BEHAVIORS), rng.random() < 0.3)] * 3,
            splitters.Metaspace(prepend_scheme=rng.choice(["always", "first", "never"]), split=rng.random() < 0.5),
            splitters.ByteLevel(rng.random() < 0.5, use_regex=rng.random() < 0.5),
            *(splitters.Punctuation(rng.choice(BEHAVIORS)), splitters.Digits(rng.random() < 0.5)),
            rng.choice([splitters.Whitespace(), splitters.WhitespaceSplit(), splitters.BertPreTokenizer()]),
        ]
    )


@pytest.mark.parametrize("count", [25, pytest.param(300, marks=pytest.mark.full)])
def test_any_order_of_stages_cuts_to_the_same_tokens(count, tmp_path, monkeypatch, calls):
    rng = random.Random(count)
    for _ in range(count):
        kind = rng.choice(["bytes", "whole words", "fallback", "unknown", "word pieces", "unigram"])
        normalizer = normalizers.Sequence(rng.sample(NORMALIZERS, rng.randint(0, 3)))
        pre_tokenizer = splitters.Sequence([random_splitter(rng) for _ in range(rng.randint(0, 3))])
        check_random_texts(*build(tmp_path, (kind, normalizer, pre_tokenizer)), monkeypatch, 12)
    assert len(calls) > 5 * 12 * count


@pytest.mark.parametrize("name", [*PIPELINES, *UNKNOWN])
def test_one_end_of_a_text_has_the_tokens_of_the_whole(name, tmp_path, monkeypatch):
    (tokenizer, library), rng, num_cut = build(tmp_path, (PIPELINES | UNKNOWN)[name]), random.Random(3), 0
    monkeypatch.setattr(piecewise, "PIECE_CHARACTERS", 8)
    for from_end, is_framed in [*product([False, True], repeat=2)] * 5:
        text, count = random_text(rng, 100), rng.randint(1, 10)
        monkeypatch.setattr(tokenizer_module, "_WINDOW_CHARACTERS", len(text) // 4 + 1)
        some, is_all = tokenizer.encode_enough(text, count, from_end=from_end, add_special_tokens=is_framed)
        whole = library.encode(text, add_special_tokens=is_framed).ids
        assert some == whole if is_all else count < len(some) < len(whole)
        assert some == (whole[-len(some) :] if from_end else whole[: len(some)]), repr(text)
        num_cut += not is_all
    assert bool(num_cut) == (name in PIPELINES)


def test_the_end_of_a_long_number_is_grouped_from_its_start(tmp_path):
    tokenizer, library = build(tmp_path, PIPELINES["falcon3"])
    text = "a " * 150_000 + "19" * 150_000
    some, is_all = tokenizer.encode_enough(text, 100, from_end=True, add_special_tokens=False)
    assert not is_all
    assert some == library.encode_batch_fast([text], add_special_tokens=False)[0].ids[-len(some) :]


@pytest.mark.parametrize("from_end", [False, True])
def test_an_enormous_text_with_no_cut_costs_only_a_window(from_end, tmp_path, calls):
    tokenizer, library = build(tmp_path, UNKNOWN["replacing a pair"])
    text = "all bats " * 500_000
    some, is_all = tokenizer.encode_enough(text, 100, from_end=from_end, add_special_tokens=True)
    assert not is_all and list(map(len, calls)) == [1 << 18]
    kept = slice(-100, None) if from_end else slice(100)
    assert some[kept] == library.encode(text[:9000]).ids[kept]


def test_a_word_that_is_taken_whole_is_not_left_over_by_a_cut(tmp_path, monkeypatch):
    library = tokenizers.Tokenizer(models.BPE({"a": 0, "b": 1, "a" * 9: 2}, [], ignore_merges=True))
    library.save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr(piecewise, "PIECE_CHARACTERS", 9)
    assert Tokenizer(tmp_path).encode("a" * 9 + "b" * 40) == [0] * 9 + [1] * 40


@pytest.mark.parametrize("name", ["qwen", "falcon3", "llama2", "mistral"])
def test_a_chat_in_pieces_keeps_its_seams(name, tmp_path, monkeypatch, calls):
    (tokenizer, _), rng = build(tmp_path, PIPELINES[name]), random.Random(1)
    prompts = [ChatPrompt(random_text(rng, 80)) for _ in range(60)]
    for prompt in prompts:
        prompt.seams = [at + 1 for at, character in enumerate(prompt) if character == "<" and rng.random() < 0.5]
    expected = [tokenizer.encode(prompt) for prompt in prompts]
    assert expected != [tokenizer.encode(str(prompt)) for prompt in prompts]
    calls.clear()
    monkeypatch.setattr(piecewise, "PIECE_CHARACTERS", 2)
    assert [tokenizer.encode(prompt) for prompt in prompts] == expected
    assert len(calls) > 10 * len(prompts)


def random_pattern(rng, depth=0):
    def item():
        if depth < 2 and rng.random() < 0.15:
            return f"(?:{random_pattern(rng, depth + 1)}){rng.choice(['', '?'])}"
        return rng.choice(["a", "b", " ", "[ab]", "[^a]", r"\S"]) + rng.choice(["", "", "+", "+", "*", "?", "{1,2}"])

    alternatives = ("".join(item() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 3)))
    return "|".join(one + rng.choice([""] * 5 + [r"(?!\S)"]) for one in alternatives)


def test_what_is_claimed_of_a_random_pattern_holds_for_every_short_text():
    rng, num_claims = random.Random(2), {True: 0, False: 0}
    sides = ["".join(letters) for length in (1, 2, 3) for letters in product("ab ", repeat=length)]
    for source in (random_pattern(rng) for _ in range(250)):
        try:
            pattern, split = SplitPattern(source), splitters.Split(Regex(source), "isolated")
        except UnknownPatternError:
            continue

        def words(text, split=split):
            return [word for word, _ in split.pre_tokenize_str(text)]

        for before, after in product(sides, repeat=2):
            if pattern.parts(before[-1], after[0]):
                num_claims[True] += 1
                assert words(before + after) == words(before) + words(after), (source, before, after)
            elif before[-1] == after[0] and pattern.keeps_together(after[0]):
                num_claims[False] += 1
                (*left, last), (first, *right) = words(before), words(before[-1] + after)
                assert words(before + after) == [*left, last + first[1:], *right], (source, before, after)
    assert min(num_claims.values()) > 2000


LONG = {
    "prose": "It is a truth, they say. ",
    "digits": "1",
    "tags": "\U000e0041",
    "Chinese": "天地玄黄，宇宙洪荒。",
    "JSON": json.dumps({"key": [1.5, None]}, separators=(",", ":")),
    "turns": "<|im_start|>user\na<|im_end|>\n",
}


@pytest.mark.parametrize("name", LONG)
def test_the_library_gets_little_of_a_long_text_at_once(name, smollm, tmp_path, calls):
    tokenizer, library = published(tmp_path, smollm)
    text = LONG[name] * (120_000 // len(LONG[name]))
    token_ids = tokenizer.encode_compactly(text, True)
    assert (token_ids.itemsize, token_ids.tolist()) == (4, library.encode(text).ids)
    assert max(map(len, calls)) < 50_000


def test_long_texts_that_cannot_be_cut_take_turns(tmp_path):
    class Reader:
        def encode_batch_fast(self, texts, add_special_tokens):
            return [SimpleNamespace(ids=[piecewise._UNCUT_LOCK.locked()])]

    encoder = piecewise.PieceEncoder(build(tmp_path, UNKNOWN["fixed length"])[1])
    assert [list(encoder.encode(Reader(), "é" * length, False)) for length in (100_000, 200_000)] == [
        [[False]],
        [[True]],
    ]
