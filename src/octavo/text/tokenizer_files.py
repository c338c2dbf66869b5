"""Reading what a checkpoint's folder says about text: special tokens and chat templates."""

from pathlib import Path
from typing import Any

from octavo.checkpoint.json_file import read_json_object
from octavo.core.errors import StartupError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Cannot read {path} ({error}); repair the file or download it again.") from None


def read_optional_json(path: Path) -> dict[str, Any]:
    """A file that is absent counts as empty."""
    return read_json_object(path) if path.exists() else {}


def read_special_tokens(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """The tokens that have a role, by names such as `bos_token`. `config` is tokenizer_config.json."""
    older = read_optional_json(folder / "special_tokens_map.json")
    # A config that lists its added tokens is complete. Before that was the custom, the separate file had the last word.
    sources = (older, config) if "added_tokens_decoder" in config else (config, older)
    tokens = {}
    for source in sources:
        for name, value in source.items():
            text = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(text, str):
                tokens[name] = text
    return tokens


def read_chat_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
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
