"""The three ways in which a request can constrain its output."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from octavo.api.constraints import is_constrained, prompt_ending
from octavo.core.checks import wrong
from octavo.core.errors import ValidationError
from octavo.core.sampling_params import SamplingParams
from octavo.core.structured_outputs import KINDS, Reasoning, StructuredOutputsParams
from octavo.server.body import Body
from octavo.server.service import Service

_KEYS = tuple(field.name for field in dataclasses.fields(StructuredOutputsParams) if not field.kw_only)
_OLD_FIELDS = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "structural_tag": "structural_tag",
}


def read_structured_outputs(body: Body) -> StructuredOutputsParams | None:
    """At most one field may give a constraint. The options in `structured_outputs` apply to whichever does."""
    body.skip("guided_decoding_backend")
    options = {key: value for key, value in (body.mapping("structured_outputs") or {}).items() if value is not None}
    if unknown := [key for key in options if key not in _KEYS]:
        raise wrong("structured_outputs", f"made of {', '.join(_KEYS)}", unknown[0])
    if options.get("json_object") is False:
        del options["json_object"]
    if (pattern := body.text("guided_whitespace_pattern")) is not None:
        options.setdefault("whitespace_pattern", pattern)

    by_field = {
        "structured_outputs": {kind: options.pop(kind) for kind in KINDS if kind in options},
        "response_format": _read_response_format(body.mapping("response_format")),
        **{name: {kind: body.take(name)} for name, kind in _OLD_FIELDS.items() if body.take(name) is not None},
    }
    given = [name for name, constraint in by_field.items() if constraint]
    if len(given) == 2 and by_field["response_format"] == {"json_object": True}:
        # Clients add JSON mode to a schema that they send in vLLM's own fields.
        given = [name for name in given if "json" in by_field[name]] or given
    if len(given) > 1:
        raise ValidationError(f"{given[0]} and {given[1]} both constrain the output; send only one.", given[1])
    return StructuredOutputsParams(**by_field[given[0]], **options, param=given[0]) if given else None


def locate_raw_reasoning(service: Service, prompts: Sequence[Any], params: SamplingParams) -> Reasoning | None:
    """Nothing parses a completion, so its constraint makes room for reasoning only if the request shows that it expects
    some: by a prompt that opens it, or by a budget."""
    markers, tokenizer = service.parsers.reasoning_format, service.tokenizer
    if markers is None or tokenizer is None or not is_constrained(params):
        return None
    endings = (prompt.get("prompt") or prompt_ending(tokenizer, prompt["prompt_token_ids"]) for prompt in prompts)
    opens = {ending.rstrip().endswith(markers.start) for ending in endings}
    if len(opens) > 1:
        raise ValidationError(f"With a constraint, every prompt or none must end with {markers.start}.", "prompt")
    is_open = opens.pop()
    return (
        Reasoning(markers.start, markers.end, is_open) if is_open or params.thinking_token_budget is not None else None
    )


def _read_response_format(response_format: dict[str, Any] | None) -> dict[str, Any]:
    if response_format is None:
        return {}
    match response_format.get("type"):
        case "text":
            return {}
        case "json_object":
            return {"json_object": True}
        case "json_schema":
            named = response_format.get("json_schema")
            if not isinstance(named, dict) or not isinstance(named.get("schema"), dict):
                raise wrong("response_format", "given a json_schema that holds a name and a schema", named)
            if not isinstance(named.get("name"), str):
                raise wrong("response_format", "given a string as json_schema.name", named.get("name"))
            return {"json": named["schema"]}
        case "structural_tag":
            return {"structural_tag": response_format}
        case other:
            raise wrong("response_format", "of type text, json_object, json_schema or structural_tag", other)
