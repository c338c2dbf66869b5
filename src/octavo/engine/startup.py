"""From settings to a running engine. Whatever can be refused is refused before any weight is read."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace

from octavo.core.default_speculation import Choice, choose_speculation
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import EngineInfo, ModelInfo
from octavo.core.errors import StartupError
from octavo.core.memory import MAX_COUNT, MemorySizes, format_bytes, size_memory
from octavo.core.pictures import tower_step_flops
from octavo.core.slot_budget import USUAL_SEATS
from octavo.core.speculation import warn_of_ignored_keys
from octavo.engine.cache_manager import CacheManager
from octavo.engine.encoder_scheduler import EncoderScheduler, NoCache
from octavo.engine.engine import Engine
from octavo.engine.overlap import OverlappingScheduler
from octavo.engine.scheduler import Scheduler, SchedulerConfig
from octavo.engine.settings import check_settings
from octavo.engine.snapshots import SnapshottingCacheManager
from octavo.engine.speculation.costs import Costs
from octavo.engine.speculation.speculator import Speculator
from octavo.engine.tiers import Tiers
from octavo.engine.tower_queue import TowerQueue
from octavo.executor.base import Executor, Remote

logger = logging.getLogger(__name__)


def start_engines(args: EngineArgs) -> list[Engine]:
    """One for each data-parallel replica."""
    check_settings(args)
    try:
        return _start_engines(args)
    except _MtpDeclinedError as declined:
        choice = declined.instead
    return _start_engines(choice.args, choice)


class _MtpDeclinedError(Exception):
    """The runners were made for an MTP layer that nobody asked for, and have to be made again without it."""

    def __init__(self, instead: Choice) -> None:
        self.instead = instead


def _start_engines(args: EngineArgs, choice: Choice | None = None) -> list[Engine]:
    executors = _start_executors(args)
    try:
        return build_engines(args, executors, choice)
    except BaseException:
        for executor in executors:
            executor.close()
        raise


def start_engine(args: EngineArgs) -> Engine:
    """For a caller that drives one engine itself."""
    assert args.data_parallel_size == 1
    return start_engines(args)[0]


def build_engine(args: EngineArgs, executor: Executor) -> Engine:
    return build_engines(args, [executor])[0]


def _start_executors(args: EngineArgs) -> Sequence[Executor]:
    """Either import brings in numpy and the models."""
    if args.is_distributed:
        from octavo.executor.launch import launch

        return launch(args)
    from octavo.executor.in_process import InProcessExecutor

    return [InProcessExecutor(args)]


def build_engines(args: EngineArgs, executors: Sequence[Executor], choice: Choice | None = None) -> list[Engine]:
    """Settle the speculation, and leave a default MTP layer out if it does not fit or does not load."""
    model, device = executors[0].model_info, executors[0].device_info
    choice = choice or choose_speculation(args, model, device, os.environ)
    if model.without_drafter and choice.model is not model:
        raise _MtpDeclinedError(choice)
    try:
        return _load_engines(choice.args, executors, choice.describe())
    except StartupError as error:
        if model.without_drafter is None:
            raise
        plain = replace(model.without_drafter, why_no_mtp=f"it did not load ({error})")
        raise _MtpDeclinedError(choose_speculation(args, plain, device, os.environ)) from error


def _load_engines(args: EngineArgs, executors: Sequence[Executor], speculation: str) -> list[Engine]:
    """Size the cache, have the executors load the model, and put a scheduler in front of each."""
    model = executors[0].model_info
    device = executors[0].device_info
    sizes = size_memory(args, model, device, os.environ)
    if device.is_gpu:
        sizes = _size_by_profiling_run(args, executors, sizes)
    _log_surprises(args, model, sizes)
    limits = _step_limits(sizes, model)
    for executor in executors:
        if isinstance(executor, Remote):
            executor.begin_load(sizes.layout, **limits)
    loaded_weight_bytes = max(executor.load(sizes.layout, **limits) for executor in executors)
    caches_prefixes = args.enable_prefix_caching and not model.is_encoder
    info = EngineInfo(
        model=model,
        device=device,
        max_model_len=sizes.max_model_len,
        max_num_seqs=sizes.max_num_seqs,
        max_num_batched_tokens=sizes.max_num_batched_tokens,
        block_size=sizes.layout.largest_block_size,
        num_blocks=sizes.layout.num_blocks,
        cache_bytes=sizes.cache_bytes,
        loaded_weight_bytes=loaded_weight_bytes,
        enable_prefix_caching=caches_prefixes,
        enable_chunked_prefill=args.enable_chunked_prefill and not model.is_encoder,
        has_tiers=args.has_tiers and caches_prefixes,
        slots=sizes.layout.slots,
        speculation=speculation,
        overlaps_planning=executors[0].max_steps_in_flight > args.pipeline_parallel_size and not model.pooling,
    )
    _log_idle_flags(args, info)
    engines = []
    for executor in executors:
        scheduler, tiers = build_scheduler(args, sizes, info), None
        if info.has_tiers:
            tiers = Tiers(scheduler.cache, executor.transfer, args.parallelism.num_devices)
        engines.append(Engine(info, scheduler, executor, tiers))
    return engines


def build_scheduler(args: EngineArgs, sizes: MemorySizes, info: EngineInfo) -> Scheduler:
    budget = sizes.max_num_batched_tokens
    config = SchedulerConfig(
        max_num_seqs=sizes.max_num_seqs,
        max_num_batched_tokens=budget,
        chunked_prefill=info.enable_chunked_prefill,
        by_priority=args.scheduling_policy == "priority",
        max_adapters=args.max_loras if args.enable_lora else 0,
        num_stages=args.pipeline_parallel_size,
    )
    speculation = args.drafting
    lookahead = speculation.lookahead if speculation else 0
    manager = SnapshottingCacheManager if sizes.layout.slots.count else CacheManager
    manager = NoCache if info.model.is_encoder else manager
    max_chunk = budget + info.model.max_overrun
    cache = manager(
        sizes.layout, max_chunk=max_chunk, prefix_caching=info.enable_prefix_caching, key_lookahead=lookahead
    )
    kind = OverlappingScheduler if info.overlaps_planning else Scheduler
    tower_flops = tower_step_flops(budget, info.model.num_active_parameters)
    tower = TowerQueue(info.model.vision, tower_flops) if info.model.vision else None
    if speculation is None:
        return (EncoderScheduler if info.model.is_encoder else kind)(config, cache, None, tower)
    drafter = info.model.drafter
    reach = speculation.max_model_len or (drafter.max_context if drafter else sizes.max_model_len)
    costs = Costs(info.model, info.device, args.parallelism)
    return kind(config, cache, Speculator(speculation, costs, cache, reach), tower)


def _size_by_profiling_run(args: EngineArgs, executors: Sequence[Executor], estimate: MemorySizes) -> MemorySizes:
    model = executors[0].model_info
    if args.enable_chunked_prefill:  # The measured room may allow a longer context than the estimate does.
        is_open = args.max_model_len in (None, -1)
        estimate = replace(estimate, max_model_len=min(model.max_context, MAX_COUNT)) if is_open else estimate
    else:  # Without chunking a step is as long as the context, so the context stays as it was profiled.
        model = replace(model, max_context=min(model.max_context, estimate.max_model_len))
    logger.info("Loading the weights, compiling kernels and measuring the memory that a step takes.")
    limits = _step_limits(estimate, model)
    for executor in executors:
        if isinstance(executor, Remote):
            executor.begin_profile(estimate.layout, **limits)
    used_bytes = max(executor.profile(estimate.layout, **limits) for executor in executors)
    return size_memory(args, model, executors[0].device_info, os.environ, used_bytes)


def _step_limits(sizes: MemorySizes, model: ModelInfo) -> dict[str, int]:
    max_tokens = min(sizes.max_num_batched_tokens + model.max_overrun, sizes.max_num_seqs * sizes.max_model_len)
    max_tokens = max(max_tokens, sizes.max_model_len) if model.is_encoder else max_tokens
    return {"max_tokens": max_tokens, "max_sequences": sizes.max_num_seqs, "max_context": sizes.max_model_len}


def _log_idle_flags(args: EngineArgs, info: EngineInfo) -> None:
    if args.async_scheduling and args.pipeline_parallel_size > 1:
        logger.info("--async-scheduling has no effect, as a pipeline keeps its stages busy with other sequences.")
    elif args.async_scheduling and info.model.pooling:
        logger.info("--async-scheduling has no effect, as a pooling model runs one step at a time.")
    elif args.async_scheduling and not info.overlaps_planning:
        logger.info("--async-scheduling has no effect, as on a CPU the thread that plans is the one that computes.")
    sizes_cache = args.kv_cache_memory_bytes or args.num_gpu_blocks_override or args.has_tiers
    if info.model.is_encoder and (sizes_cache or args.kv_cache_dtype != "auto"):
        logger.info("The flags of the KV cache have no effect, as an encoder keeps none.")
    if args.enable_expert_parallel and args.data_parallel_size > 1 and args.keeps_experts_apart:
        logger.warning("Under %s, replicas don't share their experts: each holds them all.", args.keeps_experts_apart)
    elif args.enable_expert_parallel and args.tensor_parallel_size == args.data_parallel_size == 1:
        logger.warning("--enable-expert-parallel has no effect; raise --tensor-parallel-size or --data-parallel-size.")


def _log_surprises(args: EngineArgs, model: ModelInfo, sizes: MemorySizes) -> None:
    warn_of_ignored_keys(args.speculative_config)
    if args.max_model_len in (None, -1) and sizes.max_model_len < model.max_context:
        logger.warning(
            "The context is %d tokens rather than the model's %d, as no more fit in %s of KV cache.",
            sizes.max_model_len,
            model.max_context,
            format_bytes(sizes.cache_bytes),
        )
    if model.context_warning:
        logger.warning("%s", model.context_warning)
    if sizes.max_model_len > model.max_context:
        logger.warning("Expect poor output past the model's own context of %d tokens.", model.max_context)
    if model.is_encoder:
        return
    if sizes.layout.largest_block_size != args.block_size:
        logger.info(
            "--block-size %d is rounded up to %d, so that a block holds whole compressed entries.",
            args.block_size,
            sizes.layout.largest_block_size,
        )
    if sizes.max_num_seqs == sizes.max_num_batched_tokens < (args.max_num_seqs or 0):
        logger.info("At most %d sequences run at once, one for each token of a step.", sizes.max_num_seqs)
    elif sizes.max_num_seqs < min(args.max_num_seqs or USUAL_SEATS, sizes.max_num_batched_tokens):
        logger.warning(
            "At most %d sequences run at once, as each has %s of recurrent state and the cache has %s in all.",
            sizes.max_num_seqs,
            format_bytes(sizes.layout.slots.slot_bytes),
            format_bytes(sizes.cache_bytes),
        )
