"""The routes, and how their failures are answered."""

import reprlib
from collections.abc import Sequence
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from octavo.compat.refusals import TASK_OF_ROUTE, WHY_ABSENT
from octavo.core import environment
from octavo.core.errors import OctavoError
from octavo.core.pooling import PoolingInfo
from octavo.server.args import ServerArgs
from octavo.server.errors import ApiError, as_api_error
from octavo.server.extensions import load_middleware
from octavo.server.http.access import RequireApiKey, RequireKnownHost
from octavo.server.http.body import BoundBodies
from octavo.server.http.middleware import CountRequests, RequestIdHeaders, SetRootPath, route_path
from octavo.server.http.sending import KeepStreamsAlive
from octavo.server.page import static_file
from octavo.server.protocols import operations, training
from octavo.server.protocols.endpoints import Handler, bind, deferred
from octavo.server.protocols.errors import error_response
from octavo.server.protocols.openai.chat import create_chat_completion
from octavo.server.protocols.responses.store import ResponseStore
from octavo.server.service import Served
from octavo.server.telemetry.metrics import HttpMetrics

Routes = tuple[tuple[str, str, Handler], ...]

# Most servers are asked in one protocol, so the others are imported when they are first called.
_anthropic = deferred("anthropic.routes")
_completions = deferred("openai.completions")
_pooling = deferred("pooling.routes")
_responses = deferred("responses.routes")
_tokens = deferred("openai.tokens")

GENERATION_ROUTES: Routes = (
    ("POST", "/v1/chat/completions", create_chat_completion),
    ("POST", "/v1/completions", _completions("create_completion")),
    ("POST", "/v1/responses", _responses("create_response")),
    ("POST", "/v1/responses/input_tokens", _responses("count_input_tokens")),
    ("GET", "/v1/responses/{response_id}", _responses("get_response")),
    ("DELETE", "/v1/responses/{response_id}", _responses("delete_response")),
    ("POST", "/v1/responses/{response_id}/cancel", _responses("cancel_response")),
    ("POST", "/v1/messages", _anthropic("create_message")),
    ("POST", "/v1/messages/count_tokens", _anthropic("count_tokens")),
)
EMBEDDING_ROUTES: Routes = (
    ("POST", "/v1/embeddings", _pooling("create_embedding")),
    ("POST", "/v2/embed", _pooling("cohere_embed")),
)
SCORING_ROUTES: Routes = (
    *(("POST", path, _pooling("rerank")) for path in ("/v1/rerank", "/rerank", "/v2/rerank")),
    *(("POST", path, _pooling("score")) for path in ("/v1/score", "/score")),
)
CLASSIFYING_ROUTES: Routes = (("POST", "/classify", _pooling("classify")),)
POOLING_ROUTES: Routes = (("POST", "/pooling", _pooling("create_pooling")),)
TASK_ROUTES = GENERATION_ROUTES + EMBEDDING_ROUTES + SCORING_ROUTES + CLASSIFYING_ROUTES + POOLING_ROUTES
COMMON_ROUTES: Routes = (
    ("GET", "/v1/models", operations.list_models),
    ("POST", "/tokenize", _tokens("tokenize")),
    ("POST", "/detokenize", _tokens("detokenize")),
    ("GET", "/health", operations.health),
    ("GET", "/ping", operations.health),
    ("POST", "/ping", operations.health),
    ("GET", "/load", operations.load),
    ("GET", "/version", operations.version),
    ("GET", "/metrics", operations.metrics),
    ("GET", "/", static_file),
    ("GET", "/static/{name:path}", static_file),
)
LORA_ROUTES = (
    ("POST", "/v1/load_lora_adapter", operations.load_adapter),
    ("POST", "/v1/unload_lora_adapter", operations.unload_adapter),
)
DEV_ROUTES = (
    ("POST", "/reset_prefix_cache", operations.reset_prefix_cache),
    ("POST", "/reset_mm_cache", operations.reset_mm_cache),
    ("POST", "/reset_encoder_cache", operations.reset_encoder_cache),
    *training.ROUTES,
)
TOKENIZER_ROUTES = (("GET", "/tokenizer_info", _tokens("tokenizer_info")),)
SCHEMA_ROUTES = (("GET", "/openapi.json", operations.openapi),)


def build_app(service: Served, hosts: Sequence[str] | None = None, routes: Routes | None = None) -> Starlette:
    """With `hosts`, it answers only to those names and to loopback's. A set of models brings its own `routes`."""
    app = Starlette()
    app.state.response_store = ResponseStore() if environment.is_on("VLLM_ENABLE_RESPONSES_API_STORE") else None
    routes = app.state.routes = routes or task_routes(service.pooling) + other_routes(service.args)
    for method, path, handler in routes:
        app.add_route(path, bind(handler, service), [method], name=handler.__name__)
    app.router.default = partial(_explain_absence, service)
    for kind in (OctavoError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer_error)
    app.add_exception_handler(ClientDisconnect, _answer_nobody)
    _add_middleware(app, service, hosts, paths={path for _, path, _ in routes})
    return app


def task_routes(model: PoolingInfo | None) -> Routes:
    """Those that this kind of model can answer."""
    if model is None:
        return GENERATION_ROUTES
    routes = EMBEDDING_ROUTES * ("embed" in model.tasks) + SCORING_ROUTES * model.can_score
    return routes + CLASSIFYING_ROUTES * ("classify" in model.tasks) + POOLING_ROUTES


def other_routes(args: ServerArgs) -> Routes:
    routes = COMMON_ROUTES + (LORA_ROUTES if args.allows_lora_updates else ())
    routes += DEV_ROUTES if environment.is_on("VLLM_SERVER_DEV_MODE") else ()
    routes += TOKENIZER_ROUTES if args.enable_tokenizer_info_endpoint else ()
    return routes + (() if args.disable_fastapi_docs else SCHEMA_ROUTES)


def unsupported(path: str, name: str, model: PoolingInfo | None) -> ApiError:
    """A request that the model cannot serve is a 400: clients would retry a 501, and take a 404 for a wrong URL."""
    task = TASK_OF_ROUTE.get(path, "generating text")
    first_paths = {handler: path for _, path, handler in reversed(task_routes(model))}
    does = f"it answers on {', '.join(reversed(first_paths.values()))}" if model else "it only generates text"
    return ApiError(400, "BadRequestError", f"The model {name} does not support {task}; {does}.")


def _add_middleware(app: Starlette, service: Served, hosts: Sequence[str] | None, paths: set[str]) -> None:
    """From the innermost out: CORS is outside the keys, as a preflight has none and a 401 needs CORS headers."""
    args = service.args
    app.add_middleware(BoundBodies, max_queued_tokens=args.max_num_queued_tokens)
    if args.sse_keep_alive_interval:
        app.add_middleware(KeepStreamsAlive, seconds=args.sse_keep_alive_interval)
    if service.traces:
        app.add_middleware(service.traces.middleware)
    if args.api_key:
        app.add_middleware(RequireApiKey, keys=args.api_key, respond=error_response)
    if args.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=args.allowed_origins,
            allow_methods=args.allowed_methods,
            allow_headers=args.allowed_headers,
            allow_credentials=args.allow_credentials,
        )
    if hosts is not None:
        app.add_middleware(RequireKnownHost, names=hosts, respond=error_response)
    if args.enable_request_id_headers:
        app.add_middleware(RequestIdHeaders)
    if service.metrics:
        app.add_middleware(CountRequests, metrics=HttpMetrics(service.metrics.registry), paths=paths)
    for path in args.middleware:
        app.add_middleware(load_middleware(path))
    if args.root_path:
        app.add_middleware(SetRootPath, root_path=args.root_path)


async def _explain_absence(service: Served, scope: Scope, receive: Receive, send: Send) -> None:
    path = route_path(scope).rstrip("/")
    generates = any(path.startswith(route) for _, route, _ in GENERATION_ROUTES) and service.pooling is not None
    if path in TASK_OF_ROUTE or generates:
        raise unsupported(path, service.model_names[0], service.pooling)
    if reason := WHY_ABSENT.get(path):
        raise ApiError(404, "Not Found", f"There is no route {path}: {reason}.")
    raise ApiError(404, "Not Found", f"There is no route {reprlib.repr(path)}; OpenAI's and Anthropic's are under /v1.")


async def _answer_error(request: Request, error: Exception) -> Response:
    headers = error.headers if isinstance(error, HTTPException) else None
    return error_response(request.scope, as_api_error(error), headers)


async def _answer_nobody(request: Request, error: Exception) -> Response:
    """The client left in the middle of its body. That is no fault of the server's, so nothing is logged."""
    return Response(status_code=400)
