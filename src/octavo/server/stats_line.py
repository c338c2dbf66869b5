"""The periodic line of statistics. An idle server writes none, and sets no timer for one."""

import asyncio
import logging
import time

from octavo.api.async_llm import AsyncLLM
from octavo.core import environment
from octavo.core.engine_info import EngineStats
from octavo.server.admission import Queue

logger = logging.getLogger(__name__)


async def log_stats(llm: AsyncLLM, queue: Queue) -> None:
    interval, before = environment.number("VLLM_LOG_STATS_INTERVAL"), llm.stats()
    while True:
        await queue.busy.wait()
        start = time.monotonic()
        await asyncio.sleep(interval)
        now = llm.stats()
        logger.info("%s", format_stats(before, now, time.monotonic() - start))
        before = now


def format_stats(before: EngineStats, now: EngineStats, seconds: float) -> str:
    """The labels are vLLM's, since people search their logs for them. Every figure is of this interval alone."""
    computed = now.prompt_tokens - before.prompt_tokens - (now.cached_prompt_tokens - before.cached_prompt_tokens)
    queries = now.prefix_cache_queries - before.prefix_cache_queries
    hit_rate = (now.prefix_cache_hits - before.prefix_cache_hits) / max(queries, 1)
    return (
        f"Avg prompt throughput: {computed / seconds:.1f} tokens/s, "
        f"Avg generation throughput: {(now.generated_tokens - before.generated_tokens) / seconds:.1f} tokens/s, "
        f"Running: {now.num_running} reqs, Waiting: {now.num_waiting} reqs, "
        f"Preemptions: {now.num_preemptions - before.num_preemptions}, "
        f"KV cache usage: {now.cache_usage:.1%}, Prefix cache hit rate: {hit_rate:.1%}"
    ) + _format_speculation(before, now)


def _format_speculation(before: EngineStats, now: EngineStats) -> str:
    if not (num_drafts := now.num_drafts - before.num_drafts):
        return ""
    accepted, drafted = now.accepted_tokens - before.accepted_tokens, now.draft_tokens - before.draft_tokens
    return (
        f", Mean acceptance length: {1 + accepted / num_drafts:.2f}, Accepted: {accepted} tokens, "
        f"Drafted: {drafted} tokens, Avg Draft acceptance rate: {accepted / drafted:.1%}"
    )
