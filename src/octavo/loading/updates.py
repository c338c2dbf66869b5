"""From the spec of a served model to the spec of the same model with other weights."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

from octavo.checkpoint.locate import config_metadata, open_model
from octavo.checkpoint.source import ModelSource
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import StartupError
from octavo.core.new_weights import NewTensors, NewWeights
from octavo.core.parallelism import Rank
from octavo.loading.model_spec import ModelSpec

_FREE_SETTINGS = ("dtype", "eos_token_ids", "tied_embeddings")
"""Trainers change these as they save. The weights decide the type and the tie, and the stop tokens stay."""


def updated_spec(served: ModelSpec, weights: NewWeights, args: EngineArgs, rank: Rank) -> ModelSpec:
    """Raises `StartupError` for weights that are not this model's, as far as that shows without reading them."""
    if isinstance(weights, NewTensors):
        return served.with_tensors(weights.updates, is_partial=weights.is_partial)
    args = replace(args, load_format="auto")
    name = served.source.name if weights.name is None else weights.name
    source = open_model(args if name == args.model else replace(args, model=name, revision=None))
    if isinstance(source, ModelSource) and not (source.metadata / "config.json").is_file():
        first_config = config_metadata(args, open_model(args))
        if isinstance(first_config, Path) and args.hf_config_path in (None, args.model):
            args = replace(args, hf_config_path=f"{first_config}/.")  # Spelled as the model is, it would mean `source`.
    spec = type(served)(replace(args, tokenizer=args.tokenizer or args.model), rank, source)
    spec.is_update = True
    if spec.family.model_type != served.family.model_type:
        raise StartupError(f"{name} is a {spec.family.model_type} model, not {served.family.model_type}.")
    for key, old, new in _differences(_settings(served), _settings(spec)):
        raise StartupError(f"{name} describes another model: its {key} is {new}, not {old}.")
    return spec


def _settings(spec: ModelSpec) -> dict[str, Any]:
    return {"tower": spec.tower and asdict(spec.tower.info), **asdict(cast(Any, spec.config))}


def _differences(old: dict[str, Any], new: dict[str, Any]) -> Iterator[tuple[str, object, object]]:
    for key, value in old.items():
        if isinstance(value, dict) and isinstance(new[key], dict) and value.keys() == new[key].keys():
            yield from _differences(value, new[key])
        elif key not in _FREE_SETTINGS and value != new[key]:
            yield key, value, new[key]
