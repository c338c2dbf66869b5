"""A checkpoint's settings for its pictures."""

from typing import Any

from octavo.checkpoint.json_file import read_json_object
from octavo.checkpoint.locate import open_model
from octavo.checkpoint.source import ModelSource
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import StartupError


def read_processor_file(args: EngineArgs) -> dict[str, Any]:
    """As in transformers, the newer file wins. They are fetched only here, so that a model starts without them."""
    if isinstance(source := open_model(args), ModelSource):
        source.metadata_folder()
        newer = source.files.fetch("processor_config.json")
        if newer and isinstance(nested := read_json_object(newer).get("image_processor"), dict):
            return nested
        if older := source.files.fetch("preprocessor_config.json"):
            return read_json_object(older)
    raise StartupError(f"{args.model} has no preprocessor_config.json; copy it from the model that it was made of.")
