"""From settings to a running engine. Whatever can be refused is refused before any weight is read."""

import logging
import os

from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import EngineInfo, ModelInfo
from octavo.core.errors import SettingError
from octavo.core.memory import MemoryPlan, format_bytes, plan_memory
from octavo.core.speculation import warn_of_ignored_keys
from octavo.engine.cache_manager import CacheManager
from octavo.engine.engine import Engine
from octavo.engine.scheduler import Scheduler, SchedulerConfig
from octavo.engine.settings import check_settings
from octavo.engine.speculation.costs import Costs
from octavo.engine.speculation.speculator import Speculator
from octavo.executor.base import Executor

logger = logging.getLogger(__name__)


def start_engine(args: EngineArgs) -> Engine:
    check_settings(args)
    if args.parallelism.num_devices * args.data_parallel_size > 1 or args.distributed_executor_backend == "ray":
        raise SettingError("Octavo cannot start more than one rank yet.")
    from octavo.executor.in_process import InProcessExecutor  # Brings in numpy and the back ends.

    executor = InProcessExecutor(args)
    try:
        return build_engine(args, executor)
    except BaseException:
        executor.close()
        raise


def build_engine(args: EngineArgs, executor: Executor) -> Engine:
    """Size the cache, have the executor load the model, and put a scheduler in front of it."""
    model, device = executor.model_info, executor.device_info
    plan = plan_memory(args, model, device, os.environ)
    _log_surprises(args, model, plan)
    loaded_weight_bytes = executor.load(
        plan.layout,
        max_tokens=min(plan.max_num_batched_tokens, plan.max_num_seqs * plan.max_model_len),
        max_sequences=plan.max_num_seqs,
        max_context=plan.max_model_len,
    )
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
    return Engine(info, build_scheduler(args, plan, info), executor)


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
    return Scheduler(config, cache, Speculator(speculation, Costs(info.model, info.device), cache, reach))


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
