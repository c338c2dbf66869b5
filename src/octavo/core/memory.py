"""Memory arithmetic: the cache's size, the context and the token budget.

Everything here is a pure function of the settings and of facts about the model and the device.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from octavo.core.cache_layout import CacheGroup, CacheLayout, LayerState, lay_out_cache
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import DeviceInfo, ModelInfo
from octavo.core.errors import SettingError
from octavo.core.slot_budget import SlotBudget, count_seats

GIB = 1 << 30
DEFAULT_CACHE_BYTES = 4 * GIB
OVERHEAD_BYTES = 256 << 20
"""Set aside for the interpreter, the tokenizer and a step's activations."""
GPU_OVERHEAD_BYTES = 2 * GIB
"""An allowance for a GPU's context, captured graphs, collectives and activations, until they are measured."""
DEFAULT_GPU_SHARE = 0.92
MAX_COUNT = 2**31 - 1
"""Positions and block numbers are 32-bit integers on the device."""

_UNPROFILED_BYTES = 256 << 20
"""For what a profiling run cannot show: steps of other sizes fragment the memory."""
_CPU_SEQUENCES = 128
_GPU_SEQUENCES = 256
_STEP_SECONDS = 1.0
_BUDGET_UNIT = 64
_MAX_DEFAULT_BUDGET = 2048
_CPU_ENCODER_BUDGET = 512
"""Longer steps are no faster, as their activations leave the caches, and a query waits for the step in progress."""
_LARGE_GPU_BYTES = 64 * GIB
LARGE_GPU_BUDGET = 8192


@dataclass(frozen=True)
class MemorySizes:
    layout: CacheLayout
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int

    @property
    def cache_bytes(self) -> int:
        return self.layout.total_bytes


def format_bytes(count: int) -> str:
    for unit, size in (("GiB", GIB), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count} bytes"


# The blocks of one sequence


def peak_blocks(group: CacheGroup, context: int, chunk: int) -> int:
    """The most blocks of a group that one sequence holds on its way to `context` tokens, `chunk` at most a step."""
    whole = _ceil_div(context, group.block_size)
    if group.window is None:
        return whole
    reach = group.window - 1 + chunk
    return min(whole, 1 + _ceil_div(reach - 1, group.block_size))  # The first position may be the last of its block.


def blocks_for_context(layout: CacheLayout, context: int, chunk: int) -> int:
    return sum(peak_blocks(group, context, chunk) for group in layout.groups)


def longest_context(layout: CacheLayout, limit: int, chunk: int) -> int:
    """The most tokens, up to `limit`, that one sequence can reach in the layout's pool."""
    contexts = range(1, limit + 1)
    return bisect_right(contexts, layout.num_blocks, key=lambda context: blocks_for_context(layout, context, chunk))


def bytes_per_token(states: Sequence[LayerState]) -> int:
    """What each further token costs for as long as its sequence lives."""
    return round(sum(state.entry_bytes / state.tokens_per_entry for state in states if state.window is None))


def bytes_per_sequence(states: Sequence[LayerState]) -> int:
    """What windows and carries cost at most, however long the sequence."""
    return sum(state.entry_bytes * state.window // state.tokens_per_entry for state in states if state.window)


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


# The sizes


def size_memory(
    args: EngineArgs, model: ModelInfo, device: DeviceInfo, environ: Mapping[str, str], used_bytes: int | None = None
) -> MemorySizes:
    """Choose whatever `args` leaves open, or refuse with the numbers and the remedy.

    `used_bytes` is all that a profiling run took beside the cache. It replaces the estimates.
    """
    if model.is_encoder:
        return _size_encoder(args, model, device, used_bytes)
    asked_context = _asked_context(args, model, environ)
    wanted_context = asked_context or min(model.max_context, MAX_COUNT)
    max_num_seqs = sequence_limit(args, device)
    budget = args.max_num_batched_tokens or max(default_token_budget(model, device), max_num_seqs)
    chunk = budget + model.max_overrun if args.enable_chunked_prefill else wanted_context

    layout = lay_out_cache(model.states, args.block_size)
    context_bytes = blocks_for_context(layout, wanted_context, chunk) * layout.page_bytes
    overhead = GPU_OVERHEAD_BYTES if device.is_gpu else OVERHEAD_BYTES
    if used_bytes is not None:
        overhead = max(used_bytes - model.weight_bytes, 0) + _UNPROFILED_BYTES
        measured = min(model.weight_bytes, used_bytes)
        model = replace(model, weight_bytes=measured, adapter_bytes=0, activation_bytes=0, tower_bytes=0)
    slot_budget = SlotBudget.of(args, model, max_num_seqs)
    asked = _asked_cache(args, {} if device.is_gpu else environ, layout.page_bytes, slot_budget.usual_bytes)
    wanted_bytes = context_bytes + slot_budget.usual_bytes
    cache_bytes, remedy = _size_cache(args, model, device, asked, wanted_bytes, budget, overhead)
    slots = slot_budget.layout
    if args.num_gpu_blocks_override is None:
        slots = slot_budget.within(cache_bytes, context_bytes, context_is_asked=bool(asked_context))
    num_blocks = max(cache_bytes - slots.total_bytes, 0) // layout.page_bytes
    layout = replace(layout, num_blocks=min(num_blocks, MAX_COUNT), slots=slots)
    if slots.count:
        max_num_seqs = min(max_num_seqs, count_seats(slots.count))
    states = f" beside {format_bytes(slot_budget.least_bytes)} of recurrent states" * bool(slots.count)

    context = longest_context(layout, wanted_context, chunk)
    if context == 0:
        raise SettingError(
            f"A KV cache of {format_bytes(cache_bytes)} is too small, as even one token needs "
            f"{format_bytes(len(layout.groups) * layout.page_bytes)}{states}: lower --block-size or {remedy}."
        )
    if asked_context and context < asked_context:
        raise SettingError(
            f"A context of {asked_context} tokens needs {format_bytes(context_bytes)} of KV cache{states}, "
            f"but there is {format_bytes(cache_bytes)}: lower --max-model-len to {context} or {remedy}."
        )
    if not args.enable_chunked_prefill and budget < context:
        if args.max_num_batched_tokens:
            raise SettingError(
                f"Without chunked prefill a prompt runs in one step, so --max-num-batched-tokens ({budget}) must "
                f"cover the context ({context} tokens): raise it, lower --max-model-len or enable chunked prefill."
            )
        budget = context
    return MemorySizes(layout, context, min(max_num_seqs, budget), budget)


def _size_encoder(args: EngineArgs, model: ModelInfo, device: DeviceInfo, used_bytes: int | None) -> MemorySizes:
    """It keeps no cache, so its pool is one empty block. A sequence beyond the budget gets its own step."""
    context = model.max_context if args.max_model_len in (None, -1) else args.max_model_len or 0
    if context > model.max_context:
        raise SettingError(f"--max-model-len {context} is beyond the model's {model.max_context} positions; lower it.")
    usual = default_token_budget(model, device)
    budget = args.max_num_batched_tokens or (usual if device.is_gpu else min(usual, _CPU_ENCODER_BUDGET))
    overhead = GPU_OVERHEAD_BYTES if device.is_gpu else OVERHEAD_BYTES
    if used_bytes is None:  # This refuses a model that does not fit.
        _size_cache(args, model, device, None, 0, max(budget, context), overhead)
    seats = min(sequence_limit(args, device), budget)
    return MemorySizes(lay_out_cache((), context, num_blocks=1), context, seats, budget)


def sequence_limit(args: EngineArgs, device: DeviceInfo) -> int:
    return args.max_num_seqs or (_GPU_SEQUENCES if device.is_gpu else _CPU_SEQUENCES)


def default_token_budget(model: ModelInfo, device: DeviceInfo) -> int:
    """The tokens that take about a second, at a multiplication and an addition for each active parameter."""
    tokens = int(device.flops * _STEP_SECONDS / (2 * model.num_active_parameters))
    is_roomy = device.is_gpu and device.total_memory_bytes >= _LARGE_GPU_BYTES
    return min(max(tokens - tokens % _BUDGET_UNIT, _BUDGET_UNIT), LARGE_GPU_BUDGET if is_roomy else _MAX_DEFAULT_BUDGET)


def _asked_context(args: EngineArgs, model: ModelInfo, environ: Mapping[str, str]) -> int | None:
    if args.max_model_len is None or args.max_model_len == -1:
        return None
    allowed = environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").strip().lower() in ("1", "true")
    if args.max_model_len > model.max_context and not allowed:
        raise SettingError(
            f"--max-model-len {args.max_model_len} is beyond the {model.max_context} tokens that the model's config "
            "allows: lower it, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 and expect poor output past that point."
        )
    return args.max_model_len


def _size_cache(
    args: EngineArgs,
    model: ModelInfo,
    device: DeviceInfo,
    asked: tuple[int, str] | None,
    wanted_bytes: int,
    budget: int,
    overhead: int,
) -> tuple[int, str]:
    """The cache's bytes, and what a user would do to get more."""
    limit, remedy = device.free_memory_bytes, "free some memory"
    limit_text = f"only {format_bytes(limit)} of memory is free"
    share = args.gpu_memory_utilization or (DEFAULT_GPU_SHARE if device.is_gpu else None)
    if share is not None and share * device.total_memory_bytes < limit:
        limit, remedy = int(share * device.total_memory_bytes), "raise --gpu-memory-utilization"
        limit_text = f"--gpu-memory-utilization {share} allows only {format_bytes(limit)}"

    room = limit - model.weight_bytes - overhead
    if room <= 0:
        raise SettingError(
            f"The model needs {format_bytes(model.weight_bytes)} for its weights and {format_bytes(overhead)} "
            f"to run, but {limit_text}: {remedy} or choose a smaller model."
        )
    if model.adapter_bytes >= room:
        raise SettingError(
            f"The adapters' slots need {format_bytes(model.adapter_bytes)}, but {limit_text}, which leaves "
            f"{format_bytes(room)} beside the model: lower --max-loras or --max-lora-rank, or {remedy}."
        )
    room -= model.adapter_bytes
    if asked is None:
        # Long steps of a wide model outgrow the overhead. Their size is an estimate, so it never takes all the room.
        working_bytes = budget * model.activation_bytes + model.tower_bytes
        working_bytes += model.vision.cache_bytes if model.vision and not device.is_gpu else 0
        room -= min(max(0, working_bytes - overhead), room // 2)
        # A CPU's memory is shared with other programs; a GPU is ours.
        return room if device.is_gpu else min(max(DEFAULT_CACHE_BYTES, wanted_bytes), room), remedy
    cache_bytes, setting = asked
    if cache_bytes > room:
        raise SettingError(
            f"{setting} asks for {format_bytes(cache_bytes)} of KV cache, but {limit_text}, which leaves "
            f"{format_bytes(room)} beside the model: ask for less or {remedy}."
        )
    return cache_bytes, f"raise {setting}"


def _asked_cache(
    args: EngineArgs, environ: Mapping[str, str], page_bytes: int, slots_bytes: int
) -> tuple[int, str] | None:
    """The cache's bytes and the setting that gives them, if any does."""
    if args.num_gpu_blocks_override is not None:
        return args.num_gpu_blocks_override * page_bytes + slots_bytes, "--num-gpu-blocks-override"
    if args.kv_cache_memory_bytes is not None:
        return args.kv_cache_memory_bytes, "--kv-cache-memory-bytes"
    text = environ.get("VLLM_CPU_KVCACHE_SPACE", "").strip() or "0"
    try:
        cache_bytes = int(float(text) * GIB)
    except (ValueError, OverflowError):
        cache_bytes = None
    if cache_bytes is None or cache_bytes < 0:
        raise SettingError(f"VLLM_CPU_KVCACHE_SPACE is {text!r}: set it to a number of GiB, or unset it.")
    return (cache_bytes, "VLLM_CPU_KVCACHE_SPACE") if cache_bytes else None
