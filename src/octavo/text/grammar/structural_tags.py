"""Reads a structural tag: free text, with JSON between given markers."""

from dataclasses import dataclass
from typing import Any

from octavo.core.checks import check_list, check_text, check_unicode, wrong
from octavo.core.errors import ValidationError

MAX_TAGS = 256


@dataclass(frozen=True)
class Tag:
    trigger: str
    begin: str
    """It starts with the trigger."""
    schema: Any
    end: str


def read_tags(description: Any) -> list[Tag]:
    """Takes `structures` with `triggers`, and the `triggered_tags` format that says the same."""
    description = _object("structural_tag", description)
    if "format" in description:
        description = _from_triggered_tags(_object("format", description["format"]))
    triggers = [check_text("triggers", one) for one in check_list("triggers", description.get("triggers"), MAX_TAGS)]
    tags = []
    for structure in check_list("structures", description.get("structures"), MAX_TAGS):
        begin, end = check_text("begin", _object("a structure", structure).get("begin")), structure.get("end")
        if not isinstance(end, str):
            raise wrong("end", "a string", end)
        if (trigger := next(filter(begin.startswith, triggers), None)) is None:
            raise wrong("begin", "a text that starts with one of the triggers", begin)
        tags.append(Tag(trigger, begin, structure.get("schema"), check_unicode("end", end)))
    if not tags:
        raise ValidationError("structural_tag has no tags.")
    return tags


def _from_triggered_tags(layout: dict[str, Any]) -> dict[str, Any]:
    if layout.get("type") != "triggered_tags":
        raise _unsupported("a format other than triggered_tags")
    for option in ("at_least_one", "stop_after_first", "excludes"):
        if layout.get(option):
            raise _unsupported(option)
    structures = []
    for tag in check_list("tags", layout.get("tags"), MAX_TAGS):
        content = _object("content", _object("a tag", tag).get("content"))
        if content.get("type") != "json_schema" or content.get("style", "json") != "json":
            raise _unsupported("content other than JSON under a json_schema")
        structures.append(tag | {"schema": content.get("json_schema")})
    return {"triggers": layout.get("triggers"), "structures": structures}


def _unsupported(what: str) -> ValidationError:
    return ValidationError(f"{what} is not supported in a structural tag; say the same in a Lark grammar.")


def _object(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise wrong(name, "an object", value)
    return value
