"""What the server logs: periodic statistics, HTTP access, answers, and what it ignores in requests."""

import asyncio
import ipaddress
import logging
import re
import string
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from urllib.parse import quote

from octavo.api.async_llm import AsyncLLM
from octavo.api.outputs import RequestOutput
from octavo.core import environment
from octavo.core.engine_info import EngineStats
from octavo.server.admission import Queue

logger = logging.getLogger(__name__)

MAX_IGNORED_NAMES = 64
MAX_IGNORED_NAME_LENGTH = 64
_PLAIN = string.punctuation.replace('"', "")
_ADDRESS_AND_PORT = re.compile(r"([0-9A-Fa-f:.]+):\d{1,5}")


async def log_stats(llm: AsyncLLM, queue: Queue, label: str = "") -> None:
    """An idle server writes no line, and sets no timer for one. `label` begins each line."""
    interval = environment.number("VLLM_LOG_STATS_INTERVAL")
    before = llm.stats()
    while True:
        await queue.busy.wait()
        start = time.monotonic()
        await asyncio.sleep(interval)
        now = llm.stats()
        logger.info("%s%s", label, format_stats(before, now, time.monotonic() - start))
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
    accepted = now.accepted_tokens - before.accepted_tokens
    drafted = now.draft_tokens - before.draft_tokens
    return (
        f", Mean acceptance length: {1 + accepted / num_drafts:.2f}, Accepted: {accepted} tokens, "
        f"Drafted: {drafted} tokens, Avg Draft acceptance rate: {accepted / drafted:.1%}"
    )


class AccessFilter(logging.Filter):
    """For uvicorn's access log. It keeps a client's text inside its own field."""

    def __init__(self, root_path: str, unlogged_paths: Sequence[str] = ()) -> None:
        super().__init__()
        # The page polls these, which would drown the log.
        self._polled = [prefix + path for path in ("/metrics?plots", "/v1/models?page") for prefix in ("", root_path)]
        self._unlogged = {prefix + path for path in unlogged_paths for prefix in ("", root_path)}

    def filter(self, record: logging.LogRecord) -> bool:
        assert isinstance(record.args, tuple)
        client, method, target, version, status = record.args
        if str(target).partition("?")[0] in self._unlogged:
            return False
        shown = client if not client or _is_address(str(client)) else "unknown"  # A Unix socket's peer has none.
        record.args = (shown, method, quote(str(target), _PLAIN), version, status)
        return not (method == "GET" and target in self._polled and status == 200)


def _is_address(client: str) -> bool:
    """uvicorn takes any text in a trusted proxy's X-Forwarded-For for the address."""
    match = _ADDRESS_AND_PORT.fullmatch(client)
    try:
        ipaddress.ip_address(match[1] if match else "")
    except ValueError:
        return False
    return True


class OutputLog:
    """--enable-log-outputs: a line for each sample of one prompt, when it ends, whether or not it was streamed."""

    def __init__(self, job_id: str, first_choice: int, max_length: int | None) -> None:
        self._job_id = job_id
        self._first_choice = first_choice
        self._max_length = max_length
        self._texts: dict[int, list[str]] = defaultdict(list)

    def observe(self, output: RequestOutput) -> None:
        for sample in output.outputs:
            self._texts[sample.index].append(sample.text)
            if sample.finish_reason is not None:
                self._log(sample.index, sample.finish_reason)

    def close(self) -> None:
        """What a client was sent before it left."""
        for index in list(self._texts):
            self._log(index, "abort")

    def _log(self, index: int, reason: str) -> None:
        text = "".join(self._texts.pop(index))[: self._max_length]
        choice = self._first_choice + index
        logger.info("Generated response %r, choice %d: %r, finish_reason %s", self._job_id, choice, text, reason)


class IgnoredLog:
    """Logs once each thing that requests hold and the server ignores. Any thread may use it.

    Clients choose the names, so their number is capped, which bounds both the log and the memory.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fields: set[str] = set()
        self._omissions: set[str] = set()

    def note_fields(self, names: Iterable[str]) -> None:
        for name in islice(names, MAX_IGNORED_NAMES):
            if self._is_new(self._fields, short := name[:MAX_IGNORED_NAME_LENGTH]):
                logger.warning("Ignoring the unknown request field %r, now and from here on.", short)

    def note_omission(self, what: str, reason: str) -> None:
        if self._is_new(self._omissions, what):
            logger.warning("Leaving out %s, now and from here on, as %s.", what, reason)

    def _is_new(self, logged: set[str], name: str) -> bool:
        with self._lock:
            if name in logged or len(logged) == MAX_IGNORED_NAMES:
                return False
            logged.add(name)
            return True
