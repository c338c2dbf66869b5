"""vLLM's methods, classes and routes for features that Octavo lacks. Each says why when it is called."""

from collections.abc import Callable, Mapping
from typing import NoReturn

from octavo.core.errors import UnsupportedError

_BEAM_SEARCH = "Octavo has no beam search; ask for n samples with logprobs, and choose among them"
_SLEEP = "Octavo has no sleep mode; drop the engine to free its memory"
_WORKERS = "Octavo has no torch model and no workers for a function to run on"
_PROFILER = "Octavo has no profiler of its own; run the program under perf or py-spy"

_MODEL_TASKS = {
    "embeddings": ("/v1/embeddings", "/v2/embed", "/pooling"),
    "classification": ("/classify",),
    "scoring": ("/score", "/v1/score", "/generative_scoring"),
    "reranking": ("/rerank", "/v1/rerank", "/v2/rerank"),
    "transcriptions": ("/v1/audio/transcriptions", "/v1/realtime"),
    "translations of audio": ("/v1/audio/translations",),
    "speech": ("/v1/audio/speech",),
    "images": ("/v1/images/generations", "/v1/images/edits"),
    "moderation": ("/v1/moderations",),
}
TASK_OF_ROUTE: Mapping[str, str] = {path: task for task, paths in _MODEL_TASKS.items() for path in paths}
"""The routes that need a model of another kind."""

_ABSENT_ROUTES = {
    "start the server with --enable-tokenizer-info-endpoint": "/tokenizer_info",
    "start the server with VLLM_SERVER_DEV_MODE=1": "/reset_prefix_cache /reset_mm_cache",
    "start the server with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1": "/v1/load_lora_adapter /v1/unload_lora_adapter",
    "the server was started with --disable-fastapi-docs": "/openapi.json",
    "Octavo describes its routes in /openapi.json alone": "/docs /redoc",
    "/health fails once a step fails or stalls, so probe that": "/health_generate",
    "use /v1/chat/completions or /v1/completions": "/invocations /inference/v1/generate /cohere/v2/chat",
    "send the chats at the same time, or use `octavo run-batch`": "/v1/chat/completions/batch /v1/batches",
    "/tokenize gives the tokens of a prompt or a chat": (
        "/v1/chat/completions/render /v1/completions/render /v1/messages/render /v1/responses/render"
    ),
    "Octavo has no sleep mode": "/sleep /wake_up /is_sleeping /release_kv_cache_memory",
    "only AsyncLLM can pause, and a client aborts a request by hanging up": "/pause /resume /is_paused /abort_requests",
    "Octavo never changes its weights once they are loaded": (
        "/init_weight_transfer_engine /start_weight_update /update_weights /finish_weight_update"
    ),
    "the tower's outputs are keyed by their pixels, so they never go stale": "/reset_encoder_cache",
    "the summary at start-up, /v1/models and /metrics have the settings": "/server_info",
    _WORKERS: "/collective_rpc",
    _PROFILER: "/start_profile /stop_profile",
}
WHY_ABSENT: Mapping[str, str] = {path: why for why, paths in _ABSENT_ROUTES.items() for path in paths.split()}
"""The other routes that a server may lack."""


def refusing(name: str, reason: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise UnsupportedError(f"{name} is not supported: {reason}.")

    return refuse


class BeamSearchParams:
    __init__ = refusing("BeamSearchParams", _BEAM_SEARCH)


class RefusedMethods:
    beam_search = refusing("beam_search", _BEAM_SEARCH)
    sleep = refusing("sleep", _SLEEP)
    wake_up = refusing("wake_up", _SLEEP)
    collective_rpc = refusing("collective_rpc", _WORKERS)
    apply_model = refusing("apply_model", _WORKERS)
    start_profile = refusing("start_profile", _PROFILER)
    stop_profile = refusing("stop_profile", _PROFILER)
