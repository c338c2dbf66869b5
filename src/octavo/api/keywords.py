"""The keywords of `LLM`, made into `EngineArgs`."""

import dataclasses
import difflib
import logging
from collections.abc import Mapping
from typing import Any

from octavo.core.engine_args import EngineArgs
from octavo.core.errors import SettingError

logger = logging.getLogger(__name__)

# vLLM's keywords for features that Octavo lacks, each with the values that ask for what Octavo does anyway.
_NEUTRAL_VALUES: Mapping[str, Mapping[str, tuple[Any, ...]]] = {
    "Octavo runs a model as one process on one device": {
        "tensor_parallel_size": (1,),
        "pipeline_parallel_size": (1,),
        "data_parallel_size": (1,),
        "enable_expert_parallel": (False,),
        "fully_sharded_loras": (False, True),
        "disable_custom_all_reduce": (False, True),
        "distributed_executor_backend": ("uni", "mp"),
    },
    "Octavo does not quantise weights": {"quantization": ()},
    "Octavo does not speculate": {"speculative_config": ()},
    "Octavo serves only models that generate text": {
        "runner": ("auto", "generate"),
        "task": ("auto", "generate"),
        "convert": ("auto", "none"),
    },
    "Octavo keeps its weights and cache where it computes": {"cpu_offload_gb": (0,), "enable_sleep_mode": (False,)},
}
_REMOVED_FROM_VLLM = ("swap_space", "max_seq_len_to_capture", "disable_log_requests", "use_v2_block_manager")


def engine_args_from_keywords(model: str, keywords: Mapping[str, Any]) -> EngineArgs:
    names = [field.name for field in dataclasses.fields(EngineArgs)]
    settings = {}
    for name, value in keywords.items():
        if name in names:
            settings[name] = value
        elif name in _REMOVED_FROM_VLLM:
            logger.warning("%s has no effect", name)
        else:
            _check_neutral(name, value, names)
    if settings.get("max_model_len") == "auto":
        del settings["max_model_len"]
    return EngineArgs(model, **settings)


def _check_neutral(name: str, value: Any, known_names: list[str]) -> None:
    for reason, neutral_values in _NEUTRAL_VALUES.items():
        if name in neutral_values:
            if value is not None and value not in neutral_values[name]:
                raise SettingError(f"{name}={value!r} cannot be honoured, as {reason}; leave it out.")
            return
    close = difflib.get_close_matches(name, known_names, n=1)
    advice = f"did you mean {close[0]}?" if close else "its keywords are chat_template and the fields of EngineArgs."
    raise TypeError(f"LLM has no keyword {name}; {advice}")
