"""Vocabularies that come without a tokenizer.json: tekken.json, tiktoken.model, vocab.json with merges.txt, vocab.txt.

Each becomes the `tokenizers` object that gives the same ids as its own library, so that the detokeniser, grammars and
control tokens have one kind of tokenizer to deal with. No code from a checkpoint runs.
"""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from octavo.checkpoint.json_file import read_json_object
from octavo.core.errors import StartupError
from octavo.text.chat_template import ChatRenderer
from octavo.text.detokenizer import CHARACTER_OF_BYTE
from octavo.text.gguf_splitters import SPLITTERS
from octavo.text.mistral_chat import MistralChat

_NUM_KIMI_RESERVED = 256
_OLD_TEKKEN_SPECIALS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
"""Up to version 7, the file may list none."""

_BERT_ROLES = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_ANGLE_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_ROBERTA_ROLES = _ANGLE_ROLES | {"sep_token": "</s>", "cls_token": "<s>", "mask_token": "<mask>"}
_END_OF_TEXT = "<|endoftext|>"


@dataclass(frozen=True)
class Vocabulary:
    backend: tokenizers.Tokenizer
    roles: Mapping[str, Any]
    """Tokens by names such as `bos_token`, for those that tokenizer_config.json leaves out."""
    chat: ChatRenderer | None = None
    """The chat format that the file implies."""


def read_vocabulary(folder: Path, config: Mapping[str, Any], model_type: str) -> Vocabulary | None:
    """From the first of the files that the folder has. `config` is tokenizer_config.json."""
    # As in transformers, the class that the config names decides, and else the model's type.
    kind = str(config.get("tokenizer_class") or model_type).removesuffix("Fast").removesuffix("Tokenizer").lower()
    for name, read in _READERS.items():
        if (path := folder / name).is_file():
            try:
                return read(path, config, kind)
            except StartupError:
                raise
            except Exception as error:  # The library raises nothing narrower.
                raise StartupError(f"Cannot load {path} ({error!r}); download it again, or pass --tokenizer.") from None
    return None


def _tekken(path: Path, config: Mapping[str, Any], kind: str) -> Vocabulary:
    stored = read_json_object(path)
    settings = stored["config"]
    num_special = settings["default_num_special_tokens"]
    listed = sorted(stored.get("special_tokens") or (), key=lambda token: token["rank"])
    special = [token["token_str"] for token in listed] or list(_OLD_TEKKEN_SPECIALS)
    special += (f"<SPECIAL_{token_id}>" for token_id in range(len(special), num_special))
    used = stored["vocab"][: settings["default_vocab_size"] - num_special]
    ids = {_spelled(token["token_bytes"]): num_special + token["rank"] for token in used}
    backend = _ranked_pairs(ids, dict(enumerate(special)), settings["pattern"])
    backend.add_special_tokens([AddedToken(text, normalized=False) for text in special])
    backend.post_processor = _framing("<s> $A", "<s> $A <s> $B", backend)
    roles = {name: token for name, token in _ANGLE_ROLES.items() if token in special}
    return Vocabulary(backend, roles, MistralChat.for_tekken(stored, special))


def _tiktoken(path: Path, config: Mapping[str, Any], kind: str) -> Vocabulary:
    """The file has only ranks. How text is cut into words is in a program beside it, and we know Moonshot's."""
    program = str(config.get("auto_map", {}).get("AutoTokenizer", "kimi"))
    if "kimi" not in program and "moonshot" not in program:
        raise _unknown(path, program)
    ids = {_spelled(token): int(rank) for token, rank in map(str.split, filter(str.strip, _lines(path)))}
    listed = {int(token_id): token for token_id, token in config.get("added_tokens_decoder", {}).items()}
    added = {
        token_id: listed.get(token_id) or {"content": f"<|reserved_token_{token_id}|>", "special": True}
        for token_id in range(len(ids), max(len(ids) + _NUM_KIMI_RESERVED, max(listed, default=0) + 1))
    }
    (pattern,) = SPLITTERS["kimi-k2"].patterns
    backend = _ranked_pairs(ids, {token_id: token["content"] for token_id, token in added.items()}, pattern)
    backend.add_tokens(
        [AddedToken(token["content"], special=bool(token.get("special")), normalized=False) for token in added.values()]
    )
    return Vocabulary(backend, {})


def _ranked_pairs(ids: Mapping[str, int], added: Mapping[int, str], pattern: str) -> tokenizers.Tokenizer:
    """tiktoken joins the two neighbours that make the token of lowest rank, so each way to cut a token is a merge.

    Only one of a token's cuts ever comes up, so their order among themselves makes no difference.
    """
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=ids.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    vocabulary = {**ids, **{text: token_id for token_id, text in added.items()}}
    return _byte_level(models.BPE(vocabulary, merges, ignore_merges=True), pattern)


def _byte_pairs(path: Path, config: Mapping[str, Any], kind: str) -> Vocabulary:
    lines = [line for line in _lines(path.with_name("merges.txt")) if line and not line.startswith("#version")]
    model = models.BPE(read_json_object(path), [(left, right) for left, right in map(str.split, lines)])
    if kind.startswith("qwen"):
        backend = _byte_level(model, *SPLITTERS["qwen35" if kind.startswith("qwen3_5") else "qwen2"].patterns)
        backend.normalizer = normalizers.NFC()
        return Vocabulary(backend, dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT))
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()
    if kind == "roberta":
        backend.post_processor = _framing("<s> $A </s>", "<s> $A </s> </s> $B </s>", backend)
        return Vocabulary(backend, _ROBERTA_ROLES)
    if kind != "gpt2":
        raise _unknown(path, kind)
    if config.get("add_bos_token"):
        bos = _role(config, "bos_token", _END_OF_TEXT)
        backend.post_processor = _framing(f"{bos} $A", f"{bos} $A {bos} $B", backend)
    return Vocabulary(backend, dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT))


def _word_pieces(path: Path, config: Mapping[str, Any], kind: str) -> Vocabulary:
    if kind not in ("bert", "distilbert", "electra", "mpnet"):
        raise _unknown(path, kind)
    roles = _ROBERTA_ROLES | {"unk_token": "[UNK]"} if kind == "mpnet" else _BERT_ROLES
    unknown, first, last = (_role(config, name, roles[name]) for name in ("unk_token", "cls_token", "sep_token"))
    ids = {token: token_id for token_id, token in enumerate(_lines(path))}
    backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents"),
        lowercase=config.get("do_lower_case", True),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    single = f"{first} $A {last}"
    pair = f"{single} {last} $B {last}" if kind == "mpnet" else f"{single} $B:1 {last}:1"
    backend.post_processor = _framing(single, pair, backend)
    return Vocabulary(backend, roles)


def _byte_level(model: models.BPE, pattern: str) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    words = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _framing(single: str, pair: str, backend: tokenizers.Tokenizer) -> processors.TemplateProcessing:
    """The special tokens round a text, `$A`, and round a pair of texts."""
    ids = {token: backend.token_to_id(token) for token in single.split() if token != "$A"}
    if missing := [token for token, token_id in ids.items() if token_id is None]:
        raise ValueError(f"the vocabulary lacks {min(missing)}")
    return processors.TemplateProcessing(single=single, pair=pair, special_tokens=list(ids.items()))


def _role(config: Mapping[str, Any], name: str, default: str) -> str:
    token = config.get(name) or default
    return str(token["content"] if isinstance(token, dict) else token)


def _spelled(encoded: str) -> str:
    """A token's bytes, given in base64, in the characters of a byte-level vocabulary."""
    return base64.b64decode(encoded, validate=True).decode("latin-1").translate(CHARACTER_OF_BYTE)


def _lines(path: Path) -> Sequence[str]:
    """Tokens hold characters at which `splitlines` would cut."""
    return path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")


def _unknown(path: Path, kind: str) -> StartupError:
    return StartupError(
        f"There is no tokenizer.json in {path.parent}, and Octavo does not know how {kind or 'this model'} reads "
        f"{path.name}; save the tokenizer with transformers' save_pretrained, or pass --tokenizer."
    )


_READERS: Mapping[str, Callable[[Path, Mapping[str, Any], str], Vocabulary]] = {
    "tekken.json": _tekken,
    "tiktoken.model": _tiktoken,
    "vocab.json": _byte_pairs,
    "vocab.txt": _word_pieces,
}
