"""The sampling defaults and EOS ids that come with a model, in generation_config.json or a GGUF header."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octavo.checkpoint.locate import Metadata
from octavo.core.checks import check_integer
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import SettingError, StartupError, ValidationError
from octavo.core.sampling_params import SamplingParams
from octavo.text.tokenizer_files import read_optional_json

logger = logging.getLogger(__name__)

FILE_NAME = "generation_config.json"
_FIELD_OF_KEY = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "skip_special_tokens": "skip_special_tokens",
    "max_new_tokens": "max_tokens",
}
_UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(["suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings"]),
    **dict.fromkeys(["min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "penalty_alpha", "dola_layers", "watermarking_config"]),
    **dict.fromkeys(["token_healing", "epsilon_cutoff", "eta_cutoff", "top_h", "mirostat", "xtc_probability"]),
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"], 1),
}
"""Keys by which a model's own library would choose other tokens. Each is off when empty or 0, or at this value."""


@dataclass(frozen=True)
class GenerationDefaults:
    sampling: Mapping[str, Any]
    """Keywords of `SamplingParams`, `max_tokens` among them, for the fields that a request leaves out."""
    max_tokens_cap: int | None
    """No request gets more new tokens than this, whatever it asks for. Submitting a request applies it."""
    eos_token_ids: tuple[int, ...]


def load_generation_defaults(args: EngineArgs, metadata: Metadata) -> GenerationDefaults:
    """--override-generation-config beats the file that --generation-config chooses."""
    if isinstance(metadata, Path):
        stored = read_optional_json(metadata / FILE_NAME)
    else:
        from octavo.checkpoint.gguf.config import generation_config

        stored = generation_config(metadata)
    own = _without_nulls(stored)
    override = _without_nulls(args.override_generation_config)
    if ignored := sorted(override.keys() - _FIELD_OF_KEY.keys() - {"eos_token_id"}):
        logger.warning("--override-generation-config has no use for %s", ", ".join(map(repr, ignored)))
    explicit = _read_named_folder(args.generation_config) | override
    chosen = (own if args.generation_config == "auto" else {}) | explicit
    for key, neutral in _UNSUPPORTED.items():
        is_on = chosen.get(key) and chosen[key] != neutral
        if is_on and key not in args.override_generation_config:
            raise StartupError(
                f"The generation config sets {key}, which Octavo does not support; drop it with "
                f"""--override-generation-config '{{"{key}": null}}', or pass --generation-config vllm."""
            )

    sampling = {field: chosen[key] for key, field in _FIELD_OF_KEY.items() if key in chosen}
    try:
        SamplingParams(**sampling)
        if "max_new_tokens" in chosen:
            check_integer("max_new_tokens", chosen["max_new_tokens"], 1)
    except ValidationError as error:
        raise SettingError(
            f"In the generation config, {str(error).removesuffix('.')}; "
            "set it with --override-generation-config, or pass --generation-config vllm."
        ) from None
    return GenerationDefaults(sampling, explicit.get("max_new_tokens"), _eos_ids(own) + _eos_ids(explicit))


def _read_named_folder(choice: str) -> dict[str, Any]:
    if choice in ("auto", "vllm"):
        return {}
    path = Path(choice).expanduser() / FILE_NAME
    if not path.is_file():
        raise SettingError(f"There is no {path}; give --generation-config auto, vllm or a folder with that file.")
    return _without_nulls(read_optional_json(path))


def _without_nulls(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def _eos_ids(config: Mapping[str, Any]) -> tuple[int, ...]:
    value = config.get("eos_token_id", [])
    ids = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(type(token_id) is int for token_id in ids):
        raise StartupError(f"The generation config's eos_token_id is {value!r}; make it an id or a list of ids.")
    return ids
