"""From settings to a running engine. Whatever can be refused is refused before any weight is read."""

import logging
import os
from collections.abc import Sequence

from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import EngineInfo, ModelInfo
from octavo.core.memory import MemoryPlan, format_bytes, plan_memory
from octavo.core.speculation import warn_of_ignored_keys
from octavo.engine.cache_manager import CacheManager
from octavo.engine.engine import Engine
from octavo.engine.scheduler import Scheduler, SchedulerConfig
from octavo.engine.settings import check_settings
from octavo.engine.speculation.costs import Costs
from octavo.engine.speculation.speculator import Speculator
from octavo.executor.base import Executor, Remote

logger = logging.getLogger(__name__)


def start_engines(args: EngineArgs) -> list[Engine]:
    """One for each data-parallel replica."""
    check_settings(args)
    executors = _start_executors(args)
    try:
        return build_engines(args, executors)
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


def build_engines(args: EngineArgs, executors: Sequence[Executor]) -> list[Engine]:
    """Size the cache, have the executors load the model, and put a scheduler in front of each."""
    model, device = executors[0].model_info, executors[0].device_info
    plan = plan_memory(args, model, device, os.environ)
    _log_surprises(args, model, plan)
    limits = {
        "max_tokens": min(plan.max_num_batched_tokens, plan.max_num_seqs * plan.max_model_len),
        "max_sequences": plan.max_num_seqs,
        "max_context": plan.max_model_len,
    }
    for executor in executors:
        if isinstance(executor, Remote):
            executor.begin_load(plan.layout, **limits)
    loaded_weight_bytes = max(executor.load(plan.layout, **limits) for executor in executors)
    info = EngineInfo(
        model=model,
        device=device,
        max_model_len=plan.max_model_len,
        max_num_seqs=plan.max_num_seqs,
        max_num_batched_tokens=plan.max_num_batched_tokens,
        block_size=plan.layout.largest_block_size,
        num_blocks=plan.layout.num_blocks,
        cache_bytes=plan.cache_bytes,
        loaded_weight_bytes=loaded_weight_bytes,
        enable_prefix_caching=args.enable_prefix_caching,
        enable_chunked_prefill=args.enable_chunked_prefill,
    )
    return [Engine(info, build_scheduler(args, plan, info), executor) for executor in executors]


def build_scheduler(args: EngineArgs, plan: MemoryPlan, info: EngineInfo) -> Scheduler:
    budget = plan.max_num_batched_tokens
    config = SchedulerConfig(
        max_num_seqs=plan.max_num_seqs,
        max_num_batched_tokens=budget,
        chunked_prefill=args.enable_chunked_prefill,
        by_priority=args.scheduling_policy == "priority",
        max_adapters=args.max_loras if args.enable_lora else 0,
        num_stages=args.pipeline_parallel_size,
    )
    speculation = args.speculation
    lookahead = int(speculation is not None and speculation.method == "mtp")
    cache = CacheManager(
        plan.layout, max_chunk=budget, prefix_caching=args.enable_prefix_caching, key_lookahead=lookahead
    )
    if speculation is None:
        return Scheduler(config, cache)
    drafter = info.model.drafter
    reach = speculation.max_model_len or (drafter.max_context if drafter else plan.max_model_len)
    costs = Costs(info.model, info.device, args.parallelism)
    return Scheduler(config, cache, Speculator(speculation, costs, cache, reach))


def _log_surprises(args: EngineArgs, model: ModelInfo, plan: MemoryPlan) -> None:
    warn_of_ignored_keys(args.speculative_config)
    if args.max_model_len in (None, -1) and plan.max_model_len < model.max_context:
        logger.warning(
            "The context is %d tokens rather than the model's %d, as no more fit in %s of KV cache.",
            plan.max_model_len,
            model.max_context,
            format_bytes(plan.cache_bytes),
        )
    if plan.max_model_len > model.max_context:
        logger.warning("Expect poor output past the model's own context of %d tokens.", model.max_context)
    if plan.layout.largest_block_size != args.block_size:
        logger.info(
            "--block-size %d is rounded up to %d, so that a block holds whole compressed entries.",
            args.block_size,
            plan.layout.largest_block_size,
        )
    if plan.max_num_seqs < args.max_num_seqs:
        logger.info("At most %d sequences run at once, one for each token of a step.", plan.max_num_seqs)
