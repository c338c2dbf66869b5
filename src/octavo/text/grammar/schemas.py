"""JSON schemas on their way to llguidance: held to limits, and given the request's options."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from octavo.core.checks import wrong
from octavo.core.errors import ValidationError

MAX_DEPTH = 64
DEFAULT_WHITESPACE = r" |\n[ \t]{0,32}"
"""Enough to pretty-print, and too little for a model to loop on."""

_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


@dataclass(frozen=True)
class JsonStyle:
    whitespace: str
    """The regex for a gap between two JSON tokens. Empty allows no gap."""
    closes_objects: bool
    """Whether an object that lists properties takes no others, unless it says so."""


def load_json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValidationError(f"{name} is not valid JSON: {error}.") from None


def styled_schema(schema: Any, style: JsonStyle) -> dict[str, Any]:
    """The schema with llguidance's options inside it. The caller gives up `schema`, which may be changed."""
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise wrong("the schema", "a JSON object", schema)
    _check_depth(schema)
    if style.closes_objects:
        _close_objects(schema)
    options = {"whitespace_pattern": style.whitespace} if style.whitespace else {"whitespace_flexible": False}
    if not isinstance(own := schema.get("x-guidance", {}), dict):
        raise wrong("x-guidance", "an object", own)
    names_whitespace = "whitespace_pattern" in own or "whitespace_flexible" in own
    return schema | {"x-guidance": own if names_whitespace else options | own}


def _check_depth(schema: dict[str, Any]) -> None:
    level: list[Any] = [schema]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise ValidationError(f"the schema is nested more than {MAX_DEPTH} levels deep.")


def _close_objects(schema: dict[str, Any]) -> None:
    """The parts of an allOf stay open, since each would forbid the others' properties."""
    if ("properties" in schema or "patternProperties" in schema) and "allOf" not in schema:
        schema.setdefault("additionalProperties", False)
    for child in _subschemas(schema):
        if isinstance(child, dict):
            _close_objects(child)


def _subschemas(schema: dict[str, Any]) -> Iterator[Any]:
    for keyword, value in schema.items():
        if keyword in _NAME_SCHEMAS and isinstance(value, dict):
            yield from value.values()
        elif keyword in _HOLD_SCHEMAS:
            yield from value if isinstance(value, list) else [value]
