"""Applies flags.toml, the table of vLLM's flags, to what a user gave, be it a command line or keywords."""

import logging
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args

from octavo.core.errors import SettingError
from octavo.core.flags import Flag, FlagKind, read_value

logger = logging.getLogger(__name__)

Verdict = Literal["renamed", "refused", "ignored", "server_only"]
"""In the order in which they apply: what a renaming gives may be refused."""


@dataclass(frozen=True)
class Rule:
    """A flag of the table, whose head explains the fields."""

    name: str
    verdict: Verdict
    because: str = ""
    to: str = ""
    kind: FlagKind = "value"
    aliases: Sequence[str] = ()
    allow: Sequence[Any] = ()
    only: Sequence[str] = ()
    values: Mapping[str, str] = field(default_factory=dict)
    scope: Literal["engine", "server", "dropped"] = "engine"

    @property
    def key(self) -> str:
        return _key(self.name)

    @property
    def flag(self) -> Flag:
        return Flag(self.name, self.kind, read_value, tuple(self.aliases), is_listed=False)

    def applies_to(self, value: Any) -> bool:
        if self.only:
            return value in self.only
        return value is not False and value not in (None, "None", "", {}, [], *self.allow)


@cache
def rules() -> tuple[Rule, ...]:
    table = tomllib.loads(Path(__file__).with_name("flags.toml").read_text())
    return tuple(
        Rule(f"--{name}", verdict, group.get("because", ""), **details)
        for verdict in get_args(Verdict)
        for group in table[verdict]
        for name, details in group.items()
        if name != "because"
    )


def with_vllm_flags(flags: Sequence[Flag]) -> list[Flag]:
    """Octavo's flags and the table's, so that all of vLLM's parse and each can then get its verdict."""
    own = {flag.name: flag for flag in flags}
    for rule in rules():
        if rule.only:
            own[rule.name] = _also_taking(own[rule.name], rule.only)
    return [*own.values(), *(rule.flag for rule in rules() if rule.name not in own)]


def _also_taking(flag: Flag, values: Sequence[str]) -> Flag:
    return replace(flag, convert=lambda text: text if text in values else flag.convert(text))


def is_refused(key: str, value: Any) -> bool:
    return any(rule.verdict == "refused" and rule.key == key and rule.applies_to(value) for rule in rules())


def reconcile(given: Mapping[str, Any], *, are_keywords: bool = False) -> dict[str, Any]:
    """The settings that are left for Octavo, by field name. Messages spell a name as the user did."""
    values, spell = dict(given), _key if are_keywords else str
    for rule in rules():
        if rule.key not in values or (rule.verdict == "server_only" and not are_keywords):
            continue
        if rule.only and not rule.applies_to(values[rule.key]):
            continue
        if not rule.applies_to(value := values.pop(rule.key)):
            continue
        name = spell(rule.name) + (f" {value}" if rule.only else "")
        if rule.verdict == "refused":
            remedy = f"remove it or set it to {rule.allow[0]}" if rule.allow else "remove it"
            raise SettingError(f"{name} cannot be honoured, as {rule.because}; {remedy}.")
        if rule.verdict == "renamed":
            logger.warning("%s is an old spelling of %s.", name, spell(rule.to))
            _rename(values, rule, value, spell)
        else:
            logger.warning("%s has no effect, as %s.", name, rule.because)
    return values


def _rename(values: dict[str, Any], rule: Rule, value: Any, spell: Callable[[str], str]) -> None:
    target, _, fixed_value = rule.to.partition(" ")
    key, _, inner = _key(target).partition(".")
    holder = values
    if inner:
        if not isinstance(whole := values.get(key) or {}, Mapping):
            raise SettingError(f"{spell(target.partition('.')[0])} must be a JSON object, not {whole!r}.")
        holder = values[key] = dict(whole)
    value, place = read_value(fixed_value) if fixed_value else rule.values.get(str(value), value), inner or key
    if holder.get(place) not in (None, value):
        raise SettingError(f"{spell(rule.name)} and {spell(target)} disagree; remove the first.")
    holder[place] = value


def _key(name: str) -> str:
    return name.lstrip("-").replace("-", "_")
