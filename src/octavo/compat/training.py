"""The shapes that trainers written for vLLM expect: its requests, its helpers, and the path to its torch model."""

import os
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol

from octavo.compat.model_config import ModelSummary
from octavo.core.checks import wrong
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import UnsupportedError, ValidationError

if TYPE_CHECKING:
    import torch

_RELOAD_PARAMETERS = ("weights_iterator", "weights_path", "is_checkpoint_format")


@dataclass
class WeightTransferInitRequest:
    init_info: dict[str, Any] = field(default_factory=dict)


@dataclass
class WeightTransferUpdateRequest:
    update_info: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ParamMeta:
    name: str
    dtype: "torch.dtype"
    shape: tuple[int, ...]


class WeightSource(Protocol):
    """A trainer subclasses it, to list its tensors and then gather them one at a time."""

    @property
    def metadata(self) -> list[ParamMeta]: ...

    def iter_full(self) -> Iterator[tuple[str, "torch.Tensor"]]:
        """Each whole tensor, in the order of `metadata`."""


def request_field(request: object, name: str) -> Any:
    """vLLM takes either request as a dict too."""
    return request.get(name) if isinstance(request, Mapping) else getattr(request, name, None)


def run_rpc(
    from_path: Callable[[Any], None],
    from_tensors: Callable[[Any], None],
    method: object,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
) -> None:
    if method != "reload_weights":
        raise UnsupportedError(
            "collective_rpc is not supported for any method but reload_weights: Octavo has no torch model and no "
            "workers for a function to run on."
        )
    given = dict(zip(_RELOAD_PARAMETERS, args, strict=False)) | dict(kwargs or {})
    if len(args) > len(_RELOAD_PARAMETERS) or given.keys() - _RELOAD_PARAMETERS:
        raise ValidationError(f"reload_weights takes only {', '.join(_RELOAD_PARAMETERS)}.", "kwargs")
    tensors, path = given.get("weights_iterator"), given.get("weights_path")
    if given.get("is_checkpoint_format", True) is not True:
        raise wrong("is_checkpoint_format", "true, as Octavo packs weights itself", given["is_checkpoint_format"])
    if tensors is None:
        from_path(path)
    elif path is None:
        from_tensors(tensors)
    else:
        raise ValidationError("reload_weights takes weights_iterator or weights_path, not both.", "kwargs")


def model_executor(take: Callable[[Iterable[tuple[str, Any]]], None], rpc: Callable[..., object]) -> SimpleNamespace:
    """`llm_engine.model_executor`, as far as the two ways in which TRL gives weights to its model runner."""

    def reload_weights(*args: Any, **kwargs: Any) -> None:
        rpc("reload_weights", args=args, kwargs=kwargs)

    def load_weights(weights: Iterable[tuple[str, Any]]) -> set[str]:
        names = set()

        def noting_names() -> Iterator[tuple[str, Any]]:
            for name, tensor in weights:
                names.add(name)
                yield name, tensor

        take(noting_names())
        return names

    runner = SimpleNamespace(model=SimpleNamespace(load_weights=load_weights), reload_weights=reload_weights)
    return SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner))


def trainer_view(args: EngineArgs, summary: ModelSummary) -> dict[str, Any]:
    """The part of vLLM's config that trainers read from /server_info."""
    # Trainers ask whether plain tensors will do. Under --quantization they will, so only the checkpoint's counts.
    stored = getattr(summary.hf_config, "quantization_config", None) or {}
    model = {
        "model": args.model,
        "dtype": summary.dtype,
        "quantization": stored.get("quant_method"),
        "max_model_len": summary.max_model_len,
        "logprobs_mode": args.logprobs_mode,
        "enable_sleep_mode": args.enable_sleep_mode,
        "return_sampling_mask": False,
    }
    sizes = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
    return {
        "model_config": model,
        "parallel_config": {name: getattr(args, name) for name in sizes},
        "lora_config": {"max_lora_rank": args.max_lora_rank, "max_loras": args.max_loras} if args.enable_lora else None,
        "weight_transfer_config": args.weight_transfer_config,
    }


def get_ip() -> str:
    """Where a trainer listens for servers. Unless VLLM_HOST_IP says otherwise, only its own machine can reach it."""
    return os.environ.get("VLLM_HOST_IP") or "127.0.0.1"


def get_open_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
