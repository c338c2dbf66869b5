"""Whether the server is well, and when it ends: on a signal, once drained, or when the engine dies or freezes."""

import asyncio
import contextlib
import logging
from collections.abc import Coroutine
from typing import Any

from octavo.api.async_llm import AsyncLLM
from octavo.core import environment
from octavo.server.admission import Queue
from octavo.server.errors import unavailable

logger = logging.getLogger(__name__)


class Lifecycle:
    def __init__(self, llm: AsyncLLM, queue: Queue, drain_seconds: float) -> None:
        self._llm = llm
        self._queue = queue
        self._drain_seconds = drain_seconds
        self._slow_seconds = environment.number("VLLM_ENGINE_ITERATION_TIMEOUT_S")
        self._frozen_seconds = environment.number("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS")
        self._asked = asyncio.Event()
        self._asked_again = asyncio.Event()
        self._ended = False
        self.froze = False

    @property
    def is_healthy(self) -> bool:
        return self._is_admitting and self._step_seconds < self._slow_seconds

    def check_admitting(self) -> None:
        if not self._is_admitting:
            raise unavailable(self._reason)
        if reason := self._llm.why_closed:
            raise unavailable(reason)

    def check_running(self) -> None:
        """For jobs that are admitted, which go on while the server drains."""
        if self._ended and not self._llm.errored:  # A dead engine gives its own error, which has the cause.
            raise unavailable(self._reason)

    def ask_to_stop(self) -> None:
        (self._asked_again if self._asked.is_set() else self._asked).set()

    def end(self) -> None:
        """Stop without draining."""
        self._asked_again.set()

    async def run(self, *companions: Coroutine[Any, Any, None]) -> None:
        """Return when it is time to end the open jobs. The companions run until then."""
        endings = (self._drain(), self._asked_again.wait(), self._llm.wait_until_stopped(), self._watch_steps())
        tasks = [asyncio.create_task(work) for work in (*endings, *companions)]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        self._ended = True
        for task in pending:
            task.cancel()
        for task in done:
            task.result()

    @property
    def _step_seconds(self) -> float:
        return max(log.step_seconds for log in self._llm.step_logs)

    @property
    def _is_admitting(self) -> bool:
        return not (self._asked.is_set() or self._ended or self._llm.errored)

    @property
    def _reason(self) -> str:
        return "The engine has failed." if self._llm.errored or self.froze else "The server is shutting down."

    async def _drain(self) -> None:
        await self._asked.wait()
        if self._drain_seconds and (count := self._queue.num_jobs):
            logger.info("Giving %d requests %g s to finish; a second signal ends them.", count, self._drain_seconds)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._queue.empty.wait(), self._drain_seconds)

    async def _watch_steps(self) -> None:
        """Sleeps until a step could first be overdue, and for good when there is neither a step nor a job."""
        while (taken := self._step_seconds) < self._frozen_seconds:
            if not taken:
                await self._queue.busy.wait()
            await asyncio.sleep(self._frozen_seconds - taken)
        self.froze = True
        logger.error("A step has taken %.0f s; if that is no fault, raise VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS.", taken)
