"""vLLM's environment variables: those that Octavo reads, and what it says about the rest."""

import logging
import math
import os
from collections.abc import Mapping

from octavo.core.errors import SettingError

logger = logging.getLogger(__name__)

NUMBERS: Mapping[str, tuple[float, str]] = {
    "VLLM_LOG_STATS_INTERVAL": (10.0, "Seconds between the lines of statistics"),
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": (5, "Seconds for which an idle connection stays open"),
    "VLLM_ENGINE_ITERATION_TIMEOUT_S": (60.0, "Seconds that a step may take before `/health` fails"),
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": (300.0, "Seconds that a step may take before the server exits"),
    "VLLM_MAX_N_SEQUENCES": (16384, "The most samples of a request, over all its prompts"),
    "VLLM_MAX_COMPLETION_PROMPTS": (1024, "The most prompts of a request"),
    "VLLM_MAX_STOP_STRINGS": (1024, "The most stop strings of a request"),
    "VLLM_MAX_STOP_TOKEN_IDS": (128, "The most stop token ids of a request"),
    "VLLM_MAX_NUM_BAD_WORDS": (128, "The most bad words of a request"),
    "VLLM_IMAGE_FETCH_TIMEOUT": (5.0, "Seconds in which a picture's URL must deliver it, redirects included"),
    "VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB": (64, "The most MiB of a picture that a URL names"),
    "VLLM_MAX_IMAGE_PIXELS": (80_000_000, "The most pixels of a picture"),
}
"""Each with its default, whose type says whether it must be whole."""

SWITCHES: Mapping[str, str] = {
    "VLLM_SERVER_DEV_MODE": "Adds `/reset_prefix_cache`, and the routes for [sleep and new weights](training.md)",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "Adds the routes that load and unload adapters",
    "VLLM_ENABLE_RESPONSES_API_STORE": "Keeps the answers of `/v1/responses` in memory",
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "Lets `--max-model-len` exceed the model's context",
    "VLLM_SKIP_MODEL_NAME_VALIDATION": "Answers any unknown `model` with the base model",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "Gives the engine a process of its own, as a GPU does unless this is 0",
    "VLLM_BATCH_INVARIANT": "Turns on `--batch-invariant`",
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0 refuses a picture whose URL is redirected",
}

TEXTS: Mapping[str, str] = {
    "VLLM_HOST_IP": "Where a [trainer](training.md#from-a-trainer) listens for servers; 127.0.0.1 by default",
    "VLLM_API_KEY": "The API key, unless `--api-key` is given",
    "VLLM_LOGGING_LEVEL": "`DEBUG`, `INFO` (the default), `WARNING`, `ERROR` or `CRITICAL`",
    "VLLM_CONFIGURE_LOGGING": "0 leaves logging as Python sets it up",
    "VLLM_LOGGING_CONFIG_PATH": "A JSON file for `logging.config.dictConfig`; its `vllm` logger stands for `octavo`",
    "VLLM_CPU_KVCACHE_SPACE": "The size of the KV cache in GiB",
    "VLLM_CPU_OMP_THREADS_BIND": "The processors that the engine computes on, such as `0-7,16`; bars separate ranks",
    "VLLM_PLUGINS": "The names of the plugins to load, with commas between; unset loads all",
}

IGNORED: Mapping[str, tuple[str, ...]] = {
    "Octavo sends no usage statistics": ("VLLM_NO_USAGE_STATS", "VLLM_DO_NOT_TRACK", "VLLM_USAGE_SOURCE"),
    "Octavo downloads only from the Hugging Face hub, into its cache": ("VLLM_USE_MODELSCOPE", "VLLM_CACHE_ROOT"),
    "a start has no time limit, since a download can take hours": ("VLLM_ENGINE_READY_TIMEOUT_S",),
    "ranks are always fresh processes, on loopback or at Ray's addresses": (
        "VLLM_WORKER_MULTIPROC_METHOD",
        "VLLM_PORT",
    ),
    "Octavo tries a picture's URL once, on threads of its own, and keeps no download": (
        "VLLM_MEDIA_FETCH_MAX_RETRIES",
        "VLLM_MEDIA_LOADING_THREAD_COUNT",
        "VLLM_MEDIA_CACHE",
    ),
    "vLLM has dropped it too": (
        "VLLM_USE_V1",
        "VLLM_ATTENTION_BACKEND",
        "VLLM_TORCH_PROFILER_DIR",
        "VLLM_ALL2ALL_BACKEND",
    ),
}


def is_on(name: str, *, default: bool = False) -> bool:
    assert name in SWITCHES
    text = os.environ.get(name, "").strip().lower()
    if text not in ("", "0", "false", "1", "true"):
        raise SettingError(f"{name} is {text!r}; set it to 1 or 0.")
    return text in ("1", "true") if text else default


def number(name: str) -> float:
    default, _ = NUMBERS[name]
    if not (text := os.environ.get(name, "").strip()):
        return default
    try:
        if 0 < (value := type(default)(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise SettingError(f"{name} is {text!r}; set it to a {'whole ' * isinstance(default, int)}number above 0.")


def count(name: str) -> int:
    return int(number(name))


def check_environment(*, refuses_unknown: bool = False) -> None:
    """Refuse a bad value before any weight is read, and name each variable that will have no effect."""
    reasons = {name: reason for reason, names in IGNORED.items() for name in names}
    for name in sorted(name for name in os.environ if name.startswith("VLLM_")):
        if name in NUMBERS:
            number(name)
        elif name in SWITCHES:
            is_on(name)
        elif name in reasons:
            logger.info("%s has no effect, as %s.", name, reasons[name])
        elif name not in TEXTS and refuses_unknown:
            raise SettingError(
                f"{name!r} is not a variable that Octavo knows; unset it (--fail-on-environ-validation)."
            )
        elif name not in TEXTS:
            logger.warning("%r is not a variable that Octavo knows, so it has no effect.", name)
