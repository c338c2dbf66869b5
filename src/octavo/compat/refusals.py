"""vLLM's methods, classes and routes for features that Octavo lacks. Each says why when it is called."""

from collections.abc import Callable, Mapping
from typing import NoReturn

from octavo.core.errors import UnsupportedError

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
    "start the server with VLLM_SERVER_DEV_MODE=1": (
        "/reset_prefix_cache /pause /resume /is_paused /sleep /wake_up /is_sleeping /collective_rpc /server_info "
        "/get_world_size /init_weight_transfer_engine /shutdown_weight_transfer_engine /start_weight_update "
        "/update_weights /finish_weight_update /reset_mm_cache /reset_encoder_cache"
    ),
    "start the server with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1": "/v1/load_lora_adapter /v1/unload_lora_adapter",
    "the server was started with --disable-fastapi-docs": "/openapi.json",
    "Octavo describes its routes in /openapi.json alone": "/docs /redoc",
    "/health fails once a step fails or stalls, so probe that": "/health_generate",
    "use /v1/chat/completions or /v1/completions": "/invocations /inference/v1/generate /cohere/v2/chat",
    "send the chats at the same time, or use `octavo run-batch`": "/v1/chat/completions/batch /v1/batches",
    "/tokenize gives the tokens of a prompt or a chat": (
        "/v1/chat/completions/render /v1/completions/render /v1/messages/render /v1/responses/render"
    ),
    "/sleep frees the cache": "/release_kv_cache_memory",
    "/pause aborts all requests, and a client aborts its own by hanging up": "/abort_requests",
    "a draft model keeps its weights, and an MTP layer's go in an ordinary update": "/start_draft_weight_update",
    "Octavo keeps no versions or checksums of its weights": "/weight_info /update_weight_version /weight_checker",
    _PROFILER: "/start_profile /stop_profile",
}
WHY_ABSENT: Mapping[str, str] = {path: why for why, paths in _ABSENT_ROUTES.items() for path in paths.split()}
"""The other routes that a server may lack."""


def refusing(name: str, reason: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise UnsupportedError(f"{name} is not supported: {reason}.")

    return refuse


class RefusedMethods:
    apply_model = refusing("apply_model", _WORKERS)
    start_profile = refusing("start_profile", _PROFILER)
    stop_profile = refusing("stop_profile", _PROFILER)
