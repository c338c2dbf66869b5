"""vLLM's syntax for flags, on a command line and in a --config file. It is wider than argparse's.

docs/cli.md describes it for users.
"""

import contextlib
import difflib
import json
import logging
import re
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octavo.core.errors import ValidationError
from octavo.core.flags import Flag, parse_size

logger = logging.getLogger(__name__)

_LOOKS_LIKE_FLAG = re.compile(r"--?[A-Za-z]")
_NO_BREAK_SPACE = re.compile("\N{NO-BREAK SPACE}".encode())
_SWITCH_WORDS = re.compile(r"^-*(no[-_])?((en|dis)able[-_])?")
_SHORT_WITH_DIGITS = re.compile(r"(-[A-Za-z]+)(\d+)")


@dataclass(frozen=True)
class Spelling:
    """What a name means."""

    flag: Flag
    negated: bool = False


class Settings:
    """The values that one source gives, be it a command line or a file."""

    def __init__(self, flags: Sequence[Flag]) -> None:
        self._spellings = _spellings(flags)
        self._whole: dict[str, Any] = {}
        self._dotted: dict[str, dict[str, Any]] = {}

    @property
    def values(self) -> dict[str, Any]:
        """By field name. Dotted keys replace a whole JSON value of the same flag, whichever came first."""
        return self._whole | self._dotted

    def resolve(self, written: str) -> Spelling:
        name = written.partition(".")[0].replace("_", "-")
        if name in self._spellings:
            return self._spellings[name]
        matches = {full: spelling for full, spelling in self._spellings.items() if full.startswith(name)}
        # A prefix of one honoured flag means that flag, whatever else vLLM has that begins alike.
        matches = {full: spelling for full, spelling in matches.items() if spelling.flag.is_listed} or matches
        if name.startswith("--") and matches:
            if len(set(matches.values())) == 1:
                return next(iter(matches.values()))
            raise ValidationError(f"{name} is ambiguous: it could be {', '.join(sorted(matches))}.")
        close = closest(name, self._spellings)
        remedy = f"did you mean {close}?" if close else "--help lists the flags."
        raise ValidationError(f"There is no flag {name}; {remedy}")

    def assign(self, written: str, texts: Sequence[str], *, on: bool = True) -> None:
        """Record one flag with its values. `on` is for a file, which can set a switch to false."""
        spelling, path = self.resolve(written), written.partition(".")[2]
        flag = spelling.flag
        if path and flag.kind != "json":
            raise ValidationError(f"{flag.name} takes no dotted keys, as its value is not JSON.")
        if flag.kind == "switch":
            if texts:
                raise ValidationError(f"{written} takes no value; write {flag.name} or --no-{flag.name[2:]}.")
            self._set(flag, on != spelling.negated)
        elif flag.kind == "optional" and not texts:
            self._set(flag, on)
        elif not texts or (len(texts) > 1 and flag.kind != "list"):
            raise ValidationError(f"{flag.name} needs {'a' if flag.kind == 'list' else 'one'} value.")
        elif path:
            set_dotted(self._dotted.setdefault(flag.key, {}), flag.name, path, texts[0])
        else:
            values = [_convert(flag, text) for text in texts]
            self._set(flag, values if flag.kind == "list" else values[0])

    def _set(self, flag: Flag, value: Any) -> None:
        if flag.adds:
            value = self._whole.get(flag.key, []) + value
        elif flag.key in self._whole:
            logger.warning("%s is given more than once; the last one counts.", flag.name)
        self._whole[flag.key] = value


def parse(argv: Sequence[str], flags: Sequence[Flag]) -> tuple[dict[str, Any], list[str]]:
    """The flags' values by field name, and the positional arguments."""
    settings, rest = Settings(flags), deque(argv)
    positionals: list[str] = []
    while rest:
        word = rest.popleft()
        if word == "--":
            positionals += rest
            break
        if not _LOOKS_LIKE_FLAG.match(word):
            positionals.append(word)
            continue
        if short := _SHORT_WITH_DIGITS.fullmatch(word):
            word = f"{short[1]}={short[2]}"
        written, equals, attached = word.partition("=")
        kind = settings.resolve(written).flag.kind
        texts = [attached] if equals else []
        while not equals and kind != "switch" and rest and rest[0] != "--" and not _LOOKS_LIKE_FLAG.match(rest[0]):
            texts.append(rest.popleft())
            if kind != "list":
                break
        settings.assign(written, texts)
    return settings.values, positionals


def closest(name: str, known: Iterable[str]) -> str | None:
    """The name that this one may be a slip for. A shared "--enable-" does not make two names alike."""
    stem = _SWITCH_WORDS.sub("", name)

    def likeness(one: str, other: str) -> float:
        return difflib.SequenceMatcher(None, one, other).ratio()

    alike = [one for one in known if likeness(stem, _SWITCH_WORDS.sub("", one)) >= 0.75]
    return max(alike, key=lambda one: likeness(name, one), default=None)


def wants_help(argv: Sequence[str]) -> bool:
    return any(word in ("-h", "--help") or word.startswith("--help=") for word in argv)


def _spellings(flags: Sequence[Flag]) -> dict[str, Spelling]:
    derived = {}
    for flag in flags:
        if flag.kind == "switch":
            derived[f"--no-{flag.name[2:]}"] = Spelling(flag, negated=True)
            for verb, twin in (("--enable-", "--disable-"), ("--disable-", "--enable-")):
                if flag.name.startswith(verb):
                    derived[twin + flag.name.removeprefix(verb)] = Spelling(flag, negated=True)
    return derived | {name: Spelling(flag) for flag in flags for name in (flag.name, *flag.aliases)}


def _convert(flag: Flag, text: str) -> Any:
    try:
        return flag.convert(text)
    except ValueError as expected:
        raise ValidationError(f"{flag.name} must be {expected}, not {text!r}.") from None


def set_dotted(root: dict[str, Any], name: str, path: str, text: str) -> None:
    *parents, last = path.removesuffix("+").split(".")
    node: Any = root
    for key in parents:
        node = node.setdefault(key, {}) if isinstance(node, dict) else None
    appends = path.endswith("+")
    if not isinstance(node, dict) or (appends and not isinstance(node.get(last, []), list)):
        raise ValidationError(f"{name}.{path} conflicts with an earlier key of {name}.")
    if appends:
        node.setdefault(last, []).extend(_dotted_value(item) for item in text.split(","))
        return
    if last in node:
        logger.warning("%s.%s is given more than once; the last one counts.", name, path)
    node[last] = _dotted_value(text)


def _dotted_value(text: str) -> Any:
    for read in (json.loads, parse_size):
        with contextlib.suppress(ValueError, RecursionError):
            return read(text)
    return text


def read_config(path: Path, flags: Sequence[Flag]) -> dict[str, Any]:
    """The file's values by field name, as `parse` gives a command line's. Under "models" is a list of such."""
    typed, verbatim = load_config(path)
    try:
        listed = {"models": _read_models(typed.pop("models"), verbatim["models"], flags)} if "models" in typed else {}
        return _read_mapping(typed, verbatim, flags) | listed
    except ValidationError as error:
        raise ValidationError(f"In {path}: {error}") from None


def _read_mapping(typed: dict[Any, Any], verbatim: dict[Any, Any], flags: Sequence[Flag]) -> dict[str, Any]:
    settings = Settings(flags)
    for key, value in typed.items():
        _assign(settings, f"--{str(key).lstrip('-')}", value, verbatim.get(key, value))
    return settings.values


def _read_models(typed: Any, verbatim: Any, flags: Sequence[Flag]) -> list[dict[str, Any]]:
    if not (isinstance(typed, list) and typed):
        raise ValidationError("models must be a list, with a line such as `- model: NAME` for each.")
    models = []
    for number, (entry, text) in enumerate(zip(typed, verbatim, strict=True), 1):
        try:
            values = _read_mapping(entry, text, flags) if isinstance(entry, dict) else {"model": text}
        except ValidationError as error:
            raise ValidationError(f"in entry {number} of models: {error}") from None
        if entry is None or not (isinstance(values.get("model"), str) and values["model"]):
            raise ValidationError(f"entry {number} of models names no model; give it a key `model`.")
        models.append(values)
    return models


def load_config(path: Path) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The file with YAML's types, and again as text: YAML would make 83 of the key 0123, and 3.1 of the tag 3.10."""
    import yaml

    if path.suffix.lower() not in (".yaml", ".yml"):
        raise ValidationError(f"--config takes a .yaml or .yml file, not {path}.")
    try:
        content = path.read_bytes()
        typed, verbatim = yaml.safe_load(content), yaml.load(content, yaml.BaseLoader)
    except OSError as error:
        raise ValidationError(f"Cannot read the --config file {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        problem = str(error).partition("\n")[0]
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            problem = f"{error.problem} on line {error.problem_mark.line + 1}"
            if spaces := _NO_BREAK_SPACE.search(content):
                line = content.count(b"\n", 0, spaces.start()) + 1
                problem += f"; line {line} has a no-break space, which YAML takes for a letter"
        raise ValidationError(f"{path} is not valid YAML: {problem}.") from None
    if typed is None:
        return {}, {}
    if not isinstance(typed, dict):
        raise ValidationError(f"{path} must map flags to values, as in `max-model-len: 4096`.")
    return typed, verbatim


def _assign(settings: Settings, written: str, value: Any, verbatim: Any) -> None:
    flag = settings.resolve(written).flag
    kind, takes_json = flag.kind, flag.kind == "json" or flag.placeholder == "JSON"
    if flag.name == "--api-key" and _has_no_key(value):
        raise ValidationError("api-key is empty, or lists an empty key. Put quotes round a key that begins with #.")
    if value is None or (value == [] and kind == "list"):
        return
    if kind == "switch" or (kind == "optional" and isinstance(value, bool)):
        if isinstance(value, str):
            value = {"true": True, "false": False}.get(value.lower())
        if not isinstance(value, bool):
            raise ValidationError(f"{written} must be true or false, not {verbatim!r}.")
        settings.assign(written, [], on=value)
    elif isinstance(value, dict) or (takes_json and not isinstance(value, str)):
        settings.assign(written, [json.dumps(value, default=str)])
    elif isinstance(value, list):
        items = zip(value, verbatim, strict=True)
        settings.assign(written, [text if isinstance(text, str) else json.dumps(v, default=str) for v, text in items])
    else:
        settings.assign(written, [str(verbatim)])


def _has_no_key(value: Any) -> bool:
    """Any other flag that is null counts as absent, which here would start a server with no key."""
    keys = value if isinstance(value, list) and value else [value]
    return any(key in (None, [], {}) for key in keys)
