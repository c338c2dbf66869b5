"""The values of --lora-modules."""

import json
from typing import Any

from octavo.core.engine_args import EngineArgs
from octavo.core.errors import ValidationError
from octavo.core.lora_request import LoRARequest

_OPTIONAL_KEYS = {"base_model_name", "is_3d_lora_weight"}


def parse_lora_modules(texts: list[str], args: EngineArgs) -> list[LoRARequest]:
    requests = [_parse(text, number) for number, text in enumerate(filter(None, texts), 1)]
    if requests and not args.enable_lora:
        raise ValidationError("--lora-modules needs --enable-lora; add it.")
    names = args.served_model_name or args.model
    taken = {names} if isinstance(names, str) else set(names)
    for request in requests:
        if request.name in taken:
            raise ValidationError(f"--lora-modules gives the name {request.name!r} to a second model; choose another.")
        taken.add(request.name)
    return requests


def _parse(text: str, number: int) -> LoRARequest:
    fields: Any = dict(zip(("name", "path"), text.split("=", 1), strict=False))
    if text.lstrip().startswith("{"):
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError):
            fields = {}
    if fields.keys() - _OPTIONAL_KEYS != {"name", "path"}:
        raise ValidationError(
            f"--lora-modules takes name=path, or a JSON object of name, path and base_model_name, not {text!r}."
        )
    try:
        return LoRARequest(fields.pop("name"), number, fields.pop("path"), **fields)
    except ValidationError as error:
        raise ValidationError(f"--lora-modules {text!r} is wrong: {error}") from None
