"""Puts a plan through the checks that `octavo serve` makes before it reads a weight, by calling serve's own code."""

from dataclasses import replace
from pathlib import Path

from octavo.api.adapters import Adapters
from octavo.api.startup import read_small_files
from octavo.checkpoint.gguf.model import TOKENS
from octavo.checkpoint.locate import open_model, tokenizer_metadata
from octavo.checkpoint.source import VOCABULARY_FILES
from octavo.cli.serve import check_named_files, parse_lora_modules
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import ModelInfo
from octavo.core.errors import StartupError
from octavo.core.speculation import blaming_the_draft
from octavo.loading.model_spec import ModelSpec
from octavo.loading.with_draft import SpecWithDraft
from octavo.server.args import ServerArgs
from octavo.server.http.listener import tls_context
from octavo.server.service import served_parsers


def check_as_serve_does(engine_args: EngineArgs, args: ServerArgs, spec: ModelSpec, model: ModelInfo) -> list[str]:
    """Raises what serve would. A config.json alone can be planned, so the files that it lacks are returned instead."""
    loras = parse_lora_modules(args.lora_modules, engine_args)
    tls_context(args)
    args = check_named_files(engine_args, args, loras)
    lacks = [spec.lack_of_weights()]
    try:
        served_parsers(read_small_files(engine_args)[1], args)
    except StartupError as error:
        if engine_args.skip_tokenizer_init or _has_tokenizer(engine_args):
            raise
        read_small_files(replace(engine_args, skip_tokenizer_init=True))
        lacks.append(str(error))
    spec.check_files()
    if isinstance(spec, SpecWithDraft):
        with blaming_the_draft():
            lacks.append(spec.draft.lack_of_weights())
            spec.draft.check_files()
    for lora in loras:
        Adapters(engine_args, model).read(lora)
    return [lack for lack in lacks if lack]


def _has_tokenizer(args: EngineArgs) -> bool:
    metadata = tokenizer_metadata(args, open_model(args))
    if isinstance(metadata, Path):
        return any((metadata / name).exists() for name in ("tokenizer.json", *VOCABULARY_FILES))
    return TOKENS in metadata.values
