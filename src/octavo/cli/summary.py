"""The lines that end a start-up."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import EngineInfo
from octavo.core.lora_request import LoRARequest
from octavo.core.memory import format_bytes
from octavo.core.version import __version__
from octavo.server.args import ServerArgs
from octavo.server.http.listener import Listener
from octavo.text.parsing.choice import Parsers

if TYPE_CHECKING:
    from octavo.server.model_set.models import ModelSet


def format_summary(
    info: EngineInfo,
    engine_args: EngineArgs,
    args: ServerArgs,
    loras: Sequence[LoRARequest],
    parsers: Parsers,
    listener: Listener,
) -> str:
    model, device = info.model, info.device
    features = {
        "prefix caching": info.enable_prefix_caching,
        "chunked prefill": info.enable_chunked_prefill,
        "async scheduling": info.overlaps_planning,
        "graphs": device.is_gpu and not engine_args.enforce_eager,
        "batch invariance": device.is_gpu and engine_args.batch_invariant,
        "LoRA": engine_args.enable_lora,
        "priority scheduling": engine_args.scheduling_policy == "priority",
        "random weights": engine_args.load_format == "dummy",
        "metrics": not engine_args.disable_log_stats,
        "traces": bool(args.otlp_traces_endpoint),
        "CORS": bool(args.allowed_origins),
        "API key": bool(args.api_key),
    }
    parameters = _count(model.num_parameters)
    slots = info.slots
    states = f"{slots.count} of {format_bytes(slots.slot_bytes)} beside it: one a sequence, and the rest snapshots"
    cache = (
        f"up to {format_bytes(info.cache_bytes - slots.total_bytes)} of {model.cache_dtype} KV cache "
        f"({info.num_blocks} blocks of {info.block_size} tokens)"
    )
    cache = "no cache" if model.is_encoder else cache
    formats = f"tools: {parsers.tools or 'none'}; reasoning: {parsers.reasoning or 'none'}"
    rows = {
        "Model": f"{engine_args.model} ({model.family}, {parameters} parameters, {model.weight_dtype})",
        "Device": f"{device.name} ({device.backend} back end)",
        "Kernels": device.kernels,
        **({"Ranks": _ranks(engine_args)} if engine_args.is_distributed else {}),
        "Memory": f"{format_bytes(info.loaded_weight_bytes)} of weights, and {cache}"
        + ", on each rank" * (engine_args.num_ranks > 1),
        **({"States": f"up to {states}"} if slots.count else {}),
        **({"Prefixes": _tiers(engine_args)} if info.has_tiers else {}),
        "Context": f"{info.max_model_len} tokens; a step takes up to {info.max_num_batched_tokens} tokens "
        f"and {info.max_num_seqs} sequences",
        "Features": ", ".join(name for name, is_on in features.items() if is_on) or "none",
        **({"Tasks": model.pooling.describe()} if model.pooling else {"Parsers": formats}),
        **({"Adapters": _adapters(info, engine_args, args, loras)} if engine_args.enable_lora else {}),
        "Drafts": info.speculation,
        "URL": _url(args, listener),
    }
    return _table(rows.items())


def format_set_summary(models: "ModelSet", listener: Listener) -> str:
    rows: list[tuple[str, str]] = []
    for member in models.members:
        text = f"cannot be loaded: {member.error}"
        if known := member.footprint:
            text = f"{', '.join(known.model.tasks)}; {known.context} tokens; up to {format_bytes(member.num_bytes)}"
        rows.append(("" if rows else "Models", f"{', '.join([*member.names, *member.adapters])} ({text})"))
    policy, device, idle_seconds = models.policy, models.device, models.args.idle_unload_seconds
    limits = f"on demand, up to {policy.max_loaded} at once within {format_bytes(policy.budget_bytes)}"
    rows += {
        "Loading": limits + (f"; unloaded after {idle_seconds:g} idle seconds" if idle_seconds is not None else ""),
        "Device": f"{device.name} ({device.backend} back end)",
        "Kernels": device.kernels,
        "URL": _url(models.args, listener),
    }.items()
    return _table(rows)


def _table(rows: Iterable[tuple[str, str]]) -> str:
    return f"Octavo {__version__} is ready.\n" + "".join(f"  {label:10}{text}\n" for label, text in rows)


def _url(args: ServerArgs, listener: Listener) -> str:
    if args.uds:
        reach = "a Unix socket"
    elif listener.is_loopback:
        reach = "loopback only; pass --host 0.0.0.0 to let other machines connect"
    else:
        reach = "open to other machines" + ("" if args.api_key else ", with no --api-key")
    return f"{listener.url} ({reach})"


def _tiers(args: EngineArgs) -> str:
    tiers = [f"{args.kv_offloading_size:g} GiB of host memory"] if args.kv_offloading_size else []
    if args.prefix_cache_dir is not None:
        tiers.append(f"{format_bytes(args.prefix_cache_dir_size)} in {args.prefix_cache_dir}")
    return "also kept in up to " + " and ".join(tiers)


def _ranks(args: EngineArgs) -> str:
    sizes = {
        "tensor": args.tensor_parallel_size,
        "pipeline": args.pipeline_parallel_size,
        "data": args.data_parallel_size,
    }
    layout = " x ".join(f"{name} {size}" for name, size in sizes.items() if size > 1) or "the whole model"
    experts = ", sharing the experts" if args.parallelism.replicas > 1 else ", with whole experts"
    return f"{args.num_ranks} ({layout}{experts * args.enable_expert_parallel})"


def _adapters(info: EngineInfo, engine_args: EngineArgs, args: ServerArgs, loras: Sequence[LoRARequest]) -> str:
    return (
        f"{', '.join(lora.name for lora in loras) or 'none'}; a step takes up to {engine_args.max_loras} of rank "
        f"{engine_args.max_lora_rank} or less, in {format_bytes(info.model.adapter_bytes)}"
        + ("; clients may load and unload them" if args.allows_lora_updates else "")
    )


def _count(number: int) -> str:
    return f"{number / 1e9:.1f}B" if number >= 1e9 else f"{number / 1e6:.3g}M"
