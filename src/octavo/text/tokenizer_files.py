"""Reading a tokenizer from a checkpoint's folder: tokenizer.json, what the files beside it change, and templates."""

import codecs
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers

from octavo.checkpoint.json_file import read_json_object
from octavo.core.errors import StartupError
from octavo.text.chat_template import ChatRenderer
from octavo.text.tokenizer_steps import list_steps
from octavo.text.vocabulary_files import Vocabulary, read_vocabulary

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
"""In the order in which transformers gives them ids, if the vocabulary lacks them."""
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SPACE = "▁"


class TokenizerParts(NamedTuple):
    backend: tokenizers.Tokenizer
    roles: dict[str, str]
    """Tokens by names such as `bos_token`."""
    templates: dict[str, str]
    chat: ChatRenderer | None = None
    """The chat format that the vocabulary implies, if there is no template."""


def read_tokenizer_folder(folder: Path) -> TokenizerParts:
    config = read_optional_json(folder / "tokenizer_config.json")
    templates = _read_chat_templates(folder, config)
    vocabulary = _load_vocabulary(folder, config, has_template=bool(templates))
    backend = vocabulary.backend
    older = read_optional_json(folder / "special_tokens_map.json")
    # A config that lists its added tokens is complete. Before that was the custom, the separate file had the last word.
    is_complete = "added_tokens_decoder" in config
    _set_prefix_space(backend, folder, config)
    try:
        named = _named_tokens(dict(vocabulary.roles), *((older, config) if is_complete else (config, older)))
        extra = _extra_tokens(config) or ([] if is_complete else _extra_tokens(older))
        special = [*named.values(), *extra]
        listed = _listed_tokens(config) if is_complete else _older_listed_tokens(folder, backend, special)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        problem = f"The added or special tokens in {folder} are malformed ({error!r})"
        raise StartupError(f"{problem}; repair its tokenizer's files or download them again.") from None
    _add_tokens(backend, listed, special)
    backend.encode_special_tokens = config.get("split_special_tokens") is True
    roles = {name: token.content for name, token in named.items()}
    return TokenizerParts(backend, roles, templates, None if templates else vocabulary.chat)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Cannot read {path} ({error}); repair the file or download it again.") from None


def read_optional_json(path: Path) -> dict[str, Any]:
    """A file that is absent counts as empty."""
    return read_json_object(path) if path.exists() else {}


def _load_vocabulary(folder: Path, config: dict[str, Any], *, has_template: bool) -> Vocabulary:
    """tekken.json also tells the chat format, so it comes first where no template does."""
    path = folder / "tokenizer.json"
    if path.is_file() and (has_template or not (folder / "tekken.json").is_file()):
        return Vocabulary(_load_backend(path), {})
    model_type = str(read_optional_json(folder / "config.json").get("model_type", ""))
    if (vocabulary := read_vocabulary(folder, config, model_type)) is None:
        raise StartupError(
            f"There is no tokenizer.json in {folder}, nor a tekken.json, tiktoken.model, vocab.json or vocab.txt; "
            "name a model that has one with --tokenizer, or pass --skip-tokenizer-init and send token ids."
        )
    return vocabulary


def _load_backend(path: Path) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_buffer(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except Exception as error:  # The library raises nothing narrower.
        raise StartupError(f"Cannot load {path} ({error}); download it again, or pass --tokenizer.") from None
    backend.no_truncation()
    backend.no_padding()
    return backend


def _token(value: str | dict[str, Any], **changes: bool) -> AddedToken:
    fields = {"content": value} if isinstance(value, str) else value
    return AddedToken(fields["content"], **{flag: fields[flag] for flag in _FLAGS if flag in fields} | changes)


def _named_tokens(*sources: dict[str, Any]) -> dict[str, AddedToken]:
    """The last source that names a token decides."""
    tokens = {}
    for source in sources:
        extra = source.get("extra_special_tokens")
        values = {name: value for name, value in source.items() if name.endswith("_token")}
        for name, value in (values | (extra if isinstance(extra, dict) else {})).items():
            if isinstance(value.get("content") if isinstance(value, dict) else value, str):
                tokens[name] = _token(value, special=True)
    return {name: tokens[name] for name in (*_ROLES, *tokens) if name in tokens}


def _extra_tokens(source: dict[str, Any]) -> list[AddedToken]:
    lists = (source.get(key) for key in ("extra_special_tokens", "additional_special_tokens"))
    return [_token(value, special=True) for value in next((one for one in lists if one and isinstance(one, list)), [])]


def _listed_tokens(config: dict[str, Any]) -> list[AddedToken]:
    by_id = config["added_tokens_decoder"] or {}
    return [_token(by_id[key]) for key in sorted(by_id, key=int)]


def _older_listed_tokens(folder: Path, backend: tokenizers.Tokenizer, special: list[AddedToken]) -> list[AddedToken]:
    """Those of added_tokens.json whose ids tokenizer.json does not list."""
    ids, taken = read_optional_json(folder / "added_tokens.json"), backend.get_added_tokens_decoder()
    texts = {token.content for token in special}
    return [_token(text, special=text in texts) for text in sorted(ids, key=ids.__getitem__) if ids[text] not in taken]


def _add_tokens(backend: tokenizers.Tokenizer, listed: list[AddedToken], special: list[AddedToken]) -> None:
    """As in transformers, a listed token's flags replace those of tokenizer.json, and a new one takes the next id."""
    present = {token.content: token.__getstate__() for token in backend.get_added_tokens_decoder().values()}
    known = {*present, *(token.content for token in listed)}
    missing = [token for token in listed if present.get(token.content) != token.__getstate__()]
    if missing := missing + [token for token in special if token.content not in known]:
        backend.add_tokens(missing)


def _set_prefix_space(backend: tokenizers.Tokenizer, folder: Path, config: dict[str, Any]) -> None:
    """`add_prefix_space` and `legacy` count only where transformers builds a class of its own for the tokenizer."""
    adds_space, is_legacy = config.get("add_prefix_space"), config.get("legacy")
    if (adds_space, is_legacy) == (None, None):
        return
    if not str(read_optional_json(folder / "config.json").get("model_type", "llama")).startswith(("llama", "qwen")):
        return
    kind = str(config.get("tokenizer_class")).removesuffix("Fast")
    # DeepSeek's byte-level tokenizers carry Llama's label too.
    if kind == "LlamaTokenizer" and getattr(backend.model, "byte_fallback", False):
        scheme = "never" if adds_space is False else "always" if is_legacy else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(steps if adds_space is False else [*steps, decoders.Strip(" ", 1, 0)])
    elif kind in ("GPT2Tokenizer", "Qwen2Tokenizer") and isinstance(adds_space, bool):
        splits = list_steps(backend.pre_tokenizer)
        for step in splits:
            if isinstance(step, pre_tokenizers.ByteLevel):
                step.add_prefix_space = adds_space
        if isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence):  # Its steps were copies.
            backend.pre_tokenizer = pre_tokenizers.Sequence(splits)


def _read_chat_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """Templates by name. A model that has just one calls it "default"."""
    stored = read_optional_json(folder / "chat_template.json").get("chat_template") or config.get("chat_template") or {}
    if isinstance(stored, str):
        stored = {"default": stored}
    elif isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {entry.get("name"): entry.get("template") for entry in stored}
    if not isinstance(stored, dict) or not all(isinstance(text, str) for pair in stored.items() for text in pair):
        raise StartupError(f"The chat_template in {folder} is malformed; make it a string or a list of named ones.")

    templates = dict(stored)
    for path in sorted(folder.glob("additional_chat_templates/*.jinja")):
        templates[path.stem] = read_text(path)
    if (path := folder / "chat_template.jinja").exists():
        templates["default"] = read_text(path)
    return templates
