"""vLLM's command-line grammar, which is wider than argparse's. docs/cli.md describes it for users."""

import contextlib
import difflib
import json
import logging
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from octavo.cli.flags import Flag, parse_size
from octavo.core.errors import ValidationError

logger = logging.getLogger(__name__)

_LOOKS_LIKE_FLAG = re.compile(r"--?[A-Za-z]")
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
        if name.startswith("--") and matches:
            if len(set(matches.values())) == 1:
                return next(iter(matches.values()))
            raise ValidationError(f"{name} is ambiguous: it could be {', '.join(sorted(matches))}.")
        close = difflib.get_close_matches(name, self._spellings, n=1, cutoff=0.7)
        remedy = f"did you mean {close[0]}?" if close else "--help lists the flags."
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
        elif not texts or (len(texts) > 1 and flag.kind != "list"):
            raise ValidationError(f"{flag.name} needs {'a' if flag.kind == 'list' else 'one'} value.")
        elif path:
            _set_dotted(self._dotted.setdefault(flag.key, {}), flag, path, texts[0])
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


def _set_dotted(root: dict[str, Any], flag: Flag, path: str, text: str) -> None:
    *parents, last = path.removesuffix("+").split(".")
    node: Any = root
    for key in parents:
        node = node.setdefault(key, {}) if isinstance(node, dict) else None
    appends = path.endswith("+")
    if not isinstance(node, dict) or (appends and not isinstance(node.get(last, []), list)):
        raise ValidationError(f"{flag.name}.{path} conflicts with an earlier key of {flag.name}.")
    if appends:
        node.setdefault(last, []).extend(_dotted_value(item) for item in text.split(","))
        return
    if last in node:
        logger.warning("%s.%s is given more than once; the last one counts.", flag.name, path)
    node[last] = _dotted_value(text)


def _dotted_value(text: str) -> Any:
    for read in (json.loads, parse_size):
        with contextlib.suppress(ValueError, RecursionError):
            return read(text)
    return text
