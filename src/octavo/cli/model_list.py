"""The flags of several models: which of them each model has for itself, and which the whole server."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from octavo.core.errors import ValidationError
from octavo.server.args import SET_FLAGS, ModelSettings

SERVER_FLAGS = frozenset(
    {
        *SET_FLAGS,
        *("config", "host", "port", "uds", "api_key", "allowed_hosts", "root_path", "middleware", "backend", "device"),
        *("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"),
        *("allowed_origins", "allowed_methods", "allowed_headers", "allow_credentials"),
        *("shutdown_timeout", "sse_keep_alive_interval", "otlp_traces_endpoint", "log_level", "uvicorn_log_level"),
        *("disable_uvicorn_access_log", "disable_access_log_for_endpoints", "enable_request_id_headers"),
        *("enable_server_load_tracking", "enable_tokenizer_info_endpoint", "disable_fastapi_docs"),
    }
)
_NAMING_FLAGS = ("served_model_name", "lora_modules")


def own_values(values: dict[str, Any]) -> list[dict[str, Any]]:
    """For each model, the flags that all share, beaten by those of its entry."""
    if (entries := values.get("models")) is None:
        return [values]
    shared = {key: value for key, value in values.items() if key != "models"}
    for entry in entries:
        if misplaced := sorted(SERVER_FLAGS & entry.keys()):
            raise ValidationError(
                f"{_flag(misplaced[0])} is for the whole server; move it out of the entry of {entry['model']}."
            )
    if len(entries) > 1:
        if misplaced := [key for key in _NAMING_FLAGS if key in shared]:
            raise ValidationError(
                f"{_flag(misplaced[0])} is for one model; put it in that model's entry in a --config file's `models:`."
            )
        shared.pop("gpu_memory_utilization", None)  # It bounds the models together.
    return [deepcopy(shared | entry) for entry in entries]


def check_names(listed: Sequence[ModelSettings]) -> None:
    owners: dict[str, ModelSettings] = {}
    for one in listed:
        for name in (*one.names, *(lora.name for lora in one.loras)):
            if owners.setdefault(name, one) is not one:
                raise ValidationError(
                    f"Two models or adapters have the name {name!r}; give one of them another, with served-model-name."
                )
        if one.engine_args.distributed_executor_backend == "ray" and (len(listed) > 1 or one.args.loads_on_demand):
            raise ValidationError("Models that load on demand share this machine's memory, so they cannot run on Ray.")


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"
