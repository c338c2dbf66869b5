"""The names in vLLM's Python API for features that Octavo lacks. They can be imported, and say why when called."""

from collections.abc import Callable
from typing import NoReturn

from octavo.core.errors import UnsupportedError

_POOLING = "Octavo runs only models that generate text; to score a text, ask generate for prompt_logprobs"
_BEAM_SEARCH = "Octavo has no beam search; ask for n samples with logprobs, and choose among them"
_SLEEP = "Octavo has no sleep mode; drop the engine to free its memory"
_WORKERS = "Octavo has no torch model and no workers for a function to run on"
_PROFILER = "Octavo has no profiler of its own; run the program under perf or py-spy"


def _refusing(name: str, reason: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise UnsupportedError(f"{name} is not supported: {reason}.")

    return refuse


class PoolingParams:
    __init__ = _refusing("PoolingParams", _POOLING)


class BeamSearchParams:
    __init__ = _refusing("BeamSearchParams", _BEAM_SEARCH)


class RefusedMethods:
    embed = _refusing("embed", _POOLING)
    encode = _refusing("encode", _POOLING)
    classify = _refusing("classify", _POOLING)
    score = _refusing("score", _POOLING)
    reward = _refusing("reward", _POOLING)
    beam_search = _refusing("beam_search", _BEAM_SEARCH)
    sleep = _refusing("sleep", _SLEEP)
    wake_up = _refusing("wake_up", _SLEEP)
    collective_rpc = _refusing("collective_rpc", _WORKERS)
    apply_model = _refusing("apply_model", _WORKERS)
    start_profile = _refusing("start_profile", _PROFILER)
    stop_profile = _refusing("stop_profile", _PROFILER)
