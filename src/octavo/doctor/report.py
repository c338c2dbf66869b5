"""Octavo's report: sections of labelled values, as JSON or as text. The labels are vLLM's wherever it has one."""

import json
from typing import TypeAlias

Report: TypeAlias = dict[str, dict[str, str | list[str]]]

_RULE = "=" * 30


def format_report(report: Report) -> str:
    lines = []
    for title, entries in report.items():
        lines += ["", _RULE, title.center(len(_RULE)).rstrip(), _RULE]
        for label, value in entries.items():
            if isinstance(value, str):
                lines.append(f"{label:29}: {value}")
            elif value:
                lines += [f"{label}:", *value]
    return "\n".join(lines[1:])


def as_text(pasted: str) -> str:
    """The text form of a report that was saved as JSON. Anything else is returned as it is."""
    opening = pasted[:200].lstrip("\ufeff \r\n")
    if opening.startswith("{") and '"System Info"' in opening:
        try:
            return format_report(json.loads(pasted.lstrip("\ufeff")))
        except (ValueError, TypeError, AttributeError, RecursionError):
            pass
    return pasted
