"""The server's settings: with dashes, the flags of `octavo serve` that are not the engine's."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from octavo.core import environment
from octavo.core.engine_args import EngineArgs, option
from octavo.core.errors import ValidationError
from octavo.core.lora_request import LoRARequest
from octavo.text.parsing.choice import check_parser_names

_HOST_NAME = re.compile(r"\*|(\*\.)?[\w.-]+|\[?[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*\]?", re.ASCII)

SET_FLAGS = ("max_loaded_models", "idle_unload_seconds", "memory_budget")


@dataclass
class ServerArgs:
    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 lets other machines connect.")
    port: int = option(8000, "The port to listen on; 0 picks a free one.")
    uds: str | None = option(None, "A Unix socket to listen on, in place of the host and port.")
    api_key: list[str] = option([], "Keys to accept, in place of VLLM_API_KEY.")
    allowed_hosts: list[str] = option(
        [], "Names to take in the Host header besides loopback's: llm.example, *.example, or * for any."
    )
    ssl_certfile: str | None = option(None, "A PEM file with the certificate chain; it turns TLS on.")
    ssl_keyfile: str | None = option(None, "A PEM file with the private key, unless it is in --ssl-certfile.")
    ssl_ca_certs: str | None = option(None, "A PEM file with the authorities that sign clients' certificates.")
    ssl_cert_reqs: int = option(0, "Whether clients show a certificate: 0 never, 1 if they like, 2 always.")
    ssl_ciphers: str | None = option(None, "The ciphers for TLS 1.2, in OpenSSL's notation.")
    root_path: str = option("", "The prefix under which a proxy serves the routes.")
    allowed_origins: list[str] = option([], "The origins whose pages may call the server, or *.", json=True)
    allowed_methods: list[str] = option(["*"], "The methods that those pages may use.", json=True)
    allowed_headers: list[str] = option(["*"], "The headers that those pages may send.", json=True)
    allow_credentials: bool = option(False, "Let those pages send cookies.")
    middleware: list[str] = option([], "Import paths of ASGI middleware classes or async functions.", adds=True)

    max_num_queued_reqs: int = option(32768, "The most open sequences, running or waiting; more get a 503.")
    max_num_queued_tokens: int = option(
        16 << 20, "The most prompt tokens of sequences that await their first token; more get a 503.", size=True
    )
    max_request_cost: int = option(
        64 << 20, "The most that one request may cost, in tokens of output; more gets a 400.", size=True
    )
    shutdown_timeout: float = option(0.0, "The seconds that open requests get to finish after SIGTERM or Ctrl-C.")

    max_loaded_models: int | None = option(
        None, "The most models in memory at once; the one used longest ago makes room."
    )
    idle_unload_seconds: float | None = option(None, "Unload a model that has had no request for so many seconds.")
    memory_budget: int | None = option(
        None, "The memory for all loaded models and their caches; by default, what is free at the start.", size=True
    )

    sse_keep_alive_interval: float = option(
        0.0, "Send a comment in a stream that has been idle so many seconds; 0 never."
    )

    lora_modules: list[str] = option([], "Adapters to serve, each as name=path or as JSON.")

    chat_template: str | None = option(None, "A Jinja file, or the template itself, in place of the model's.")
    chat_template_content_format: Literal["auto", "string", "openai"] = option(
        "auto", "Whether the template gets a message's content as a string or as a list of parts."
    )
    default_chat_template_kwargs: dict[str, Any] = option({}, "Variables for the template.")
    trust_request_chat_template: bool = option(False, "Let a request bring its own chat template.")
    trust_request_mm_kwargs: bool = option(False, "Let a request bring mm_processor_kwargs and media_io_kwargs.")
    response_role: str = option("assistant", "The role that the answers of /v1/chat/completions carry.")

    enable_auto_tool_choice: bool | None = option(None, "Let the model choose to call tools; on if a parser is known.")
    tool_call_parser: str | None = option(None, "The format of tool calls, or none; by default the template's.")
    exclude_tools_when_tool_choice_none: bool = option(
        False, "Under tool_choice none, keep the tools out of the prompt."
    )
    tool_parser_plugin: str | None = option(None, "A Python file with more formats for --tool-call-parser to name.")
    reasoning_parser: str | None = option(None, "The format of reasoning, or none; by default the template's.")

    enable_prompt_tokens_details: bool = option(False, "Report cached_tokens in usage.")
    enable_force_include_usage: bool = option(False, "Put usage in every chunk of every stream.")
    return_tokens_as_token_ids: bool = option(False, "Spell the tokens in logprobs as token_id:N.")

    log_level: str | None = option(None, "DEBUG, INFO, WARNING, ERROR or CRITICAL, in place of VLLM_LOGGING_LEVEL.")
    uvicorn_log_level: Literal["critical", "error", "warning", "info", "debug", "trace"] | None = option(
        None, "The level of the HTTP server's log, in place of VLLM_LOGGING_LEVEL."
    )
    disable_uvicorn_access_log: bool = option(False, "Log no line for each HTTP request.")
    disable_access_log_for_endpoints: str = option("", "Paths to leave out of that log, as in /health,/metrics.")
    enable_log_requests: bool = option(False, "Log each request's prompt and sampling parameters.")
    enable_log_outputs: bool = option(False, "Log the text of each answer when it ends.")
    max_log_len: int | None = option(None, "The most characters or token ids of a prompt or an answer to log.")
    enable_request_id_headers: bool = option(False, "Put X-Request-Id in every response.")
    enable_server_load_tracking: bool = option(False, "Count the open requests in /load.")
    otlp_traces_endpoint: str | None = option(None, "An OpenTelemetry collector, to be sent a span for each prompt.")
    enable_tokenizer_info_endpoint: bool = option(
        False, "Publish the tokenizer's settings and template at /tokenizer_info."
    )
    disable_fastapi_docs: bool = option(False, "Do not publish /openapi.json.")

    @property
    def allows_lora_updates(self) -> bool:
        return environment.is_on("VLLM_ALLOW_RUNTIME_LORA_UPDATING")

    @property
    def loads_on_demand(self) -> bool:
        """Whether the flags ask for that even of a sole model."""
        return any(getattr(self, name) is not None for name in SET_FLAGS)

    @property
    def unlogged_paths(self) -> list[str]:
        return [path.strip() for path in self.disable_access_log_for_endpoints.split(",") if path.strip()]

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise ValidationError(f"--port must be from 0 to 65535, not {self.port}.", "port")
        if self.max_log_len is not None and self.max_log_len < 0:
            raise ValidationError(f"--max-log-len must be 0 or more, not {self.max_log_len}.", "max_log_len")
        for name in ("max_num_queued_reqs", "max_num_queued_tokens", "max_request_cost", "max_loaded_models"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise ValidationError(f"--{name.replace('_', '-')} must be 1 or more, not {getattr(self, name)}.", name)
        for name in ("shutdown_timeout", "sse_keep_alive_interval", "idle_unload_seconds"):
            if not 0 <= (seconds := getattr(self, name) or 0) < math.inf:
                raise ValidationError(f"--{name.replace('_', '-')} must be 0 or more seconds, not {seconds}.", name)
        if self.memory_budget is not None and self.memory_budget < 1 << 20:
            raise ValidationError(f"--memory-budget is {self.memory_budget} bytes; give a size such as 8G.")
        if not all(path.startswith("/") for path in self.unlogged_paths):
            raise ValidationError("--disable-access-log-for-endpoints takes paths that begin with /, between commas.")
        check_parser_names(self.tool_call_parser, self.reasoning_parser, self.tool_parser_plugin)
        self.root_path = f"/{self.root_path.strip('/')}".rstrip("/")
        self.api_key = [check_api_key("--api-key", key) for key in self.api_key]
        if not self.host.strip():  # The system would take it for every interface.
            raise ValidationError("--host is empty; give 127.0.0.1, or 0.0.0.0 to let other machines connect.", "host")
        for name in self.allowed_hosts:
            if not _HOST_NAME.fullmatch(name):
                expected = "bare names, with no port, as in: --allowed-hosts llm.example 10.0.0.5"
                raise ValidationError(f"--allowed-hosts cannot take {name!r}; give {expected}", "allowed_hosts")


@dataclass(frozen=True)
class ModelSettings:
    """All that the flags say of one served model."""

    engine_args: EngineArgs
    args: ServerArgs
    loras: Sequence[LoRARequest]

    @property
    def names(self) -> list[str]:
        return served_names(self.engine_args)


def served_names(args: EngineArgs) -> list[str]:
    names = args.served_model_name or args.model
    return [names] if isinstance(names, str) else names


def check_api_key(source: str, key: str) -> str:
    """The key without the white space round it, which a file of secrets often adds and a header cannot carry."""
    if not (bare := key.strip()):
        raise ValidationError(f"{source} is empty; give a key, or remove it to serve without one.", "api_key")
    return bare
