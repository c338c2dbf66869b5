"""config.json with the user's overrides, in one dialect.

Published checkpoints say `torch_dtype`, `rope_theta` and `rope_scaling`; transformers 5 saves `dtype` and
`rope_parameters`. The file and the overrides are each brought to the second form before they merge, so either may use
either. Of a multimodal checkpoint, the result is the text model's config.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from octavo.checkpoint.json_file import read_json_object
from octavo.checkpoint.locate import Metadata
from octavo.core.errors import SettingError, StartupError
from octavo.models.settings import Settings
from octavo.models.wrappers import text_config, text_overrides

_OLDER_LAYER_TYPES = {"attention": "full_attention", "deepseek_sparse_attention": "indexed_attention"}


def read_settings(metadata: Metadata, overrides: Mapping[str, Any]) -> Settings:
    stored = _read_config(metadata)
    if not isinstance(overrides, Mapping):
        raise SettingError("--hf-overrides must be a JSON object; pass the keys to replace in config.json.")
    overrides = text_overrides(overrides)
    config = modernised(_with_rope_type(text_config(stored)))
    changes = modernised(overrides)
    if any(key in overrides and overrides[key] is None for key in ("rope_scaling", "rope_parameters")):
        changes["rope_parameters"].setdefault("rope_type", "default")
    _drop_outdated(config, changes)
    return Settings(_merged(config, changes))


def unread_overrides(
    metadata: Metadata, overrides: Mapping[str, Any], read: Callable[[Settings], object]
) -> Iterator[str]:
    """The dotted keys that `read` never looks at. Every read is checked, so only these may hold any nonsense."""
    for key, spoiled in _each_spoiled(overrides):
        with contextlib.suppress(StartupError):
            read(read_settings(metadata, spoiled))
            yield key


def _read_config(metadata: Metadata) -> dict[str, Any]:
    if not isinstance(metadata, Path):
        from octavo.checkpoint.gguf.config import model_config

        return model_config(metadata)
    if not (path := metadata / "config.json").exists():
        if (metadata / "adapter_config.json").exists():
            raise StartupError(
                f"{metadata} holds an adapter and has no config.json; pass its base model, with "
                f"--enable-lora --lora-modules NAME={metadata}, or merge the two."
            )
        raise StartupError(f"{metadata} has no config.json; pass a model in the Hugging Face format, or in GGUF.")
    return read_json_object(path)


def _each_spoiled(values: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from ((f"{key}.{inner}", {**values, key: spoiled}) for inner, spoiled in _each_spoiled(value))
        else:
            yield key, {**values, key: object()}


def _with_rope_type(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Some families are scaled by default, but not if the file has `rope_parameters` that name no scaling."""
    rope = Settings(config).section("rope_parameters").values
    if not rope or {"type", "rope_type", "factor"} & set(rope) or any(isinstance(v, Mapping) for v in rope.values()):
        return config
    return {**config, "rope_parameters": {**rope, "rope_type": "default"}}


def modernised(values: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(values)
    settings = Settings(values)
    if (dtype := result.pop("torch_dtype", None)) and not settings.has("dtype"):
        result["dtype"] = dtype
    if (quantisation := result.pop("compression_config", None)) and not settings.has("quantization_config"):
        result["quantization_config"] = quantisation
    if isinstance(kinds := values.get("layer_types"), list):
        result["layer_types"] = [_OLDER_LAYER_TYPES.get(str(kind), kind) for kind in kinds]
    rope = {**settings.section("rope_parameters").values}
    if scaling := settings.section("rope_scaling").values:
        rope = {key: value for key, value in rope.items() if key == "rope_theta"} | dict(scaling)
    if "type" in rope:
        rope.setdefault("rope_type", rope.pop("type"))
    for key in ("rope_theta", "partial_rotary_factor"):
        if settings.has(key) and not Settings(rope).section("full_attention").has(key):
            rope.setdefault(key, values[key])
    if settings.has("original_max_position_embeddings"):  # This one beats the inner value in transformers.
        rope["original_max_position_embeddings"] = values["original_max_position_embeddings"]
    for key in ("rope_scaling", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"):
        result.pop(key, None)
    return result | {"rope_parameters": rope}


def _drop_outdated(config: dict[str, Any], changes: Mapping[str, Any]) -> None:
    """Forget what the file derived from, or tuned for, a value that is being replaced."""
    rope = config["rope_parameters"]
    scaled = full if isinstance(full := rope.get("full_attention"), Mapping) else rope
    if changes["rope_parameters"].get("rope_type") not in (None, scaled.get("rope_type")):
        kept = ("rope_theta", "partial_rotary_factor", "mrope_section")
        unscaled = {key: scaled[key] for key in kept if key in scaled}
        config["rope_parameters"] = unscaled if scaled is rope else rope | {"full_attention": unscaled}
    if changes.get("architectures"):
        config.pop("model_type", None)
    if any(key in changes and changes[key] != config.get(key) for key in ("use_sliding_window", "max_window_layers")):
        config.pop("layer_types", None)
    elif type(depth := changes.get("num_hidden_layers")) is int and isinstance(config.get("layer_types"), list):
        kinds = config["layer_types"]
        config["layer_types"] = kinds[:depth] if depth <= len(kinds) else None


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = _merged(base[key], value) if nested else value
    return result
