"""The server's settings: with dashes, the flags of `octavo serve` that are not the engine's."""

import os
from dataclasses import dataclass
from typing import Any, Literal

from octavo.core.engine_args import option
from octavo.core.errors import ValidationError


@dataclass
class ServerArgs:
    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 lets other machines connect.")
    port: int = option(8000, "The port to listen on; 0 picks a free one.")
    api_key: list[str] = option([], "Bearer tokens to accept, in place of VLLM_API_KEY.")

    lora_modules: list[str] = option([], "Adapters to serve, each as name=path or as JSON.")

    chat_template: str | None = option(None, "A Jinja file, or the template itself, in place of the model's.")
    chat_template_content_format: Literal["auto", "string", "openai"] = option(
        "auto", "Whether the template gets a message's content as a string or as a list of parts."
    )
    default_chat_template_kwargs: dict[str, Any] = option({}, "Variables for the template.")
    trust_request_chat_template: bool = option(False, "Let a request bring its own chat template.")

    enable_prompt_tokens_details: bool = option(False, "Report cached_tokens in usage.")
    enable_force_include_usage: bool = option(False, "Put usage in every chunk of every stream.")
    return_tokens_as_token_ids: bool = option(False, "Spell the tokens in logprobs as token_id:N.")

    uvicorn_log_level: Literal["critical", "error", "warning", "info", "debug", "trace"] | None = option(
        None, "The level of the HTTP server's log, in place of VLLM_LOGGING_LEVEL."
    )
    disable_uvicorn_access_log: bool = option(False, "Log no line for each HTTP request.")
    enable_log_requests: bool = option(False, "Log each request's prompt and sampling parameters.")
    max_log_len: int | None = option(None, "The most characters or token ids of a prompt to log.")

    @property
    def allows_lora_updates(self) -> bool:
        return os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true")

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise ValidationError(f"--port must be from 0 to 65535, not {self.port}.", "port")
        if self.max_log_len is not None and self.max_log_len < 0:
            raise ValidationError(f"--max-log-len must be 0 or more, not {self.max_log_len}.", "max_log_len")
        if not all(self.api_key):
            raise ValidationError("--api-key is empty; give a key, or remove the flag to serve without one.", "api_key")
        if not self.api_key and (key := os.environ.get("VLLM_API_KEY")):
            self.api_key = [key]
