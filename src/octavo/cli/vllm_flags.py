"""Lets the flags in core/vllm_flags.py parse like any other, so that each can then get its verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from octavo.cli.flags import Flag
from octavo.core.compatibility import read_value, reconcile, rules
from octavo.core.errors import SettingError, ValidationError


def with_vllm_flags(flags: Sequence[Flag]) -> list[Flag]:
    foreign = [Flag(rule.name, rule.kind, read_value, rule.aliases) for rule in rules() if not rule.only]
    return [*map(_with_vllm_values, flags), *foreign]


def reconcile_flags(values: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return reconcile(values, spell=str)
    except SettingError as error:
        raise ValidationError(str(error)) from None


def _with_vllm_values(flag: Flag) -> Flag:
    values = {value for rule in rules() if rule.name == flag.name for value in rule.only}
    return replace(flag, convert=lambda text: text if text in values else flag.convert(text)) if values else flag
