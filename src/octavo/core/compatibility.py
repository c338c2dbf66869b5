"""Applies the table of vLLM's flags to what a user gave, be it a command line or keywords."""

import difflib
import json
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from octavo.core import vllm_flags
from octavo.core.errors import SettingError

logger = logging.getLogger(__name__)

FlagKind = Literal["switch", "value", "list", "json"]
Verdict = Literal["renamed", "refused", "ignored"]
_KINDS: Mapping[str, FlagKind] = {"": "value", "switch": "switch", "list": "list", "json": "json"}


@dataclass(frozen=True)
class Rule:
    name: str
    aliases: tuple[str, ...]
    kind: FlagKind
    verdict: Verdict
    detail: str
    """The reason, or today's spelling."""
    neutral: tuple[str, ...]
    """Values that the rule lets pass."""
    only: tuple[str, ...]
    """If any, the rule is about these values of a flag that Octavo has."""

    @property
    def key(self) -> str:
        return _key(self.name)

    def applies_to(self, value: Any) -> bool:
        if self.only:
            return value in self.only
        return value is not False and value not in (None, "", {}, [], *map(read_value, self.neutral))


@cache
def rules() -> tuple[Rule, ...]:
    """The renamings come first, since what they give may be refused."""
    return (
        *(_read(entry, "renamed", today) for entry, today in vllm_flags.RENAMED.items()),
        *(_read(entry, "refused", why) for why, entries in vllm_flags.REFUSED.items() for entry in entries),
        *(_read(entry, "ignored", why) for why, entries in vllm_flags.IGNORED.items() for entry in entries),
    )


def read_value(text: str) -> Any:
    """A value from a command line as it would be given in Python."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def is_refused(key: str, value: Any) -> bool:
    return any(rule.verdict == "refused" and rule.key == key and rule.applies_to(value) for rule in rules())


def reconcile(given: Mapping[str, Any], spell: Callable[[str], str]) -> dict[str, Any]:
    """The settings that are left for Octavo. `spell` gives a flag's name as this user writes it."""
    values = dict(given)
    for rule in rules():
        if rule.key not in values or (rule.only and not rule.applies_to(values[rule.key])):
            continue
        value = values.pop(rule.key)
        if not rule.applies_to(value):
            continue
        name = spell(rule.name) + (f" {value}" if rule.only else "")
        if rule.verdict == "refused":
            remedy = f"remove it or set it to {rule.neutral[0]}" if rule.neutral else "remove it"
            raise SettingError(f"{name} cannot be honoured, as {rule.detail}; {remedy}.")
        if rule.verdict == "ignored":
            logger.warning("%s has no effect, as %s.", name, rule.detail)
        else:
            logger.warning("%s is an old spelling of %s.", name, spell(rule.detail))
            _rename(values, rule, value, spell)
    return values


def reconcile_keywords(given: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """As in vLLM, None leaves a keyword at its default."""
    values = reconcile(given, _key)
    if parser := values.pop("reasoning_parser", None):
        values["structured_outputs_config"] = {
            "reasoning_parser": parser,
            **(values.get("structured_outputs_config") or {}),
        }
    for name in [name for name in values if name not in known]:
        if name not in vllm_flags.SERVER_KEYWORDS:
            close = difflib.get_close_matches(name, known, n=1)
            advice = f"did you mean {close[0]}?" if close else "the keywords are the fields of EngineArgs."
            raise TypeError(f"There is no keyword {name}; {advice}")
        if values.pop(name):
            logger.warning("%s has no effect, as only `octavo serve` acts on it.", name)
    if values.get("max_model_len") == "auto":
        del values["max_model_len"]
    return {name: value for name, value in values.items() if value is not None}


def _rename(values: dict[str, Any], rule: Rule, value: Any, spell: Callable[[str], str]) -> None:
    target, _, fixed_value = rule.detail.partition(" ")
    key, _, inner = _key(target).partition(".")
    holder = values
    if inner:
        if not isinstance(whole := values.get(key) or {}, Mapping):
            raise SettingError(f"{spell(target.partition('.')[0])} must be a JSON object, not {whole!r}.")
        holder = values[key] = dict(whole)
    value, place = fixed_value or value, inner or key
    if holder.get(place) not in (None, value):
        raise SettingError(f"{spell(rule.name)} and {spell(target)} disagree; remove the first.")
    holder[place] = value


def _key(name: str) -> str:
    return name.lstrip("-").replace("-", "_")


def _read(entry: str, verdict: Verdict, detail: str) -> Rule:
    entry, _, only = entry.partition(" :")
    entry, _, neutral = entry.partition(" =")
    names, _, kind = entry.partition(" ")
    name, *aliases = names.split(",")
    return Rule(name, tuple(aliases), _KINDS[kind], verdict, detail, _split(neutral), _split(only))


def _split(values: str) -> tuple[str, ...]:
    return tuple(values.split("|")) if values else ()
