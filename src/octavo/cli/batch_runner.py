"""Answering a batch's lines through the server's own app, many at once and in bounded memory."""

import asyncio
import json
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from octavo.cli.batch_input import BatchLine
from octavo.cli.http_client import error_message
from octavo.core.errors import EngineDeadError
from octavo.server.in_process import InProcessClient
from octavo.server.service import Service

# In units of --max-num-seqs: the requests in the engine, and the lines that may begin behind an unfinished one.
RUNNING_BATCHES = 2
WINDOW_BATCHES = 16
WINDOW_CHARACTERS = 256 << 20
"""Of those lines together, as one with pictures has millions."""
QUEUE_RETRY_SECONDS = 0.1


@dataclass(frozen=True)
class Outcome:
    line: BatchLine
    response: dict[str, Any] | None
    error: dict[str, Any] | None


class BatchRunner:
    def __init__(self, service: Service, seed: int) -> None:
        self._service = service
        self._seed = seed
        self._client = InProcessClient(service)
        self._places = asyncio.Semaphore(RUNNING_BATCHES * service.llm.info.max_num_seqs)

    async def run(self, lines: Iterable[BatchLine], deliver: Callable[[Outcome], None]) -> None:
        """Deliver the outcomes in the lines' order."""
        window: deque[asyncio.Task[Outcome]] = deque()
        max_lines, num_characters = WINDOW_BATCHES * self._service.llm.info.max_num_seqs, 0
        try:
            for line in lines:
                while len(window) == max_lines or num_characters > WINDOW_CHARACTERS:
                    deliver(outcome := await window.popleft())
                    num_characters -= outcome.line.num_characters
                num_characters += line.num_characters
                window.append(asyncio.create_task(self._answer(line)))
            while window:
                deliver(await window.popleft())
        finally:
            for task in window:
                task.cancel()
            await asyncio.gather(*window, return_exceptions=True)

    async def _answer(self, line: BatchLine) -> Outcome:
        if line.body is None:
            return Outcome(line, None, _error(line, "invalid_line", line.problem))
        if line.body.get("encoding_format") in ("bytes", "bytes_only"):
            return Outcome(line, None, _error(line, "invalid_line", "A batch's results are JSON; ask for base64."))
        async with self._places:
            status, text = await self._post(line.url, json.dumps(self._seeded(line.body, line)).encode())
        try:
            body = json.loads(text)
        except ValueError:
            body = text.decode(errors="replace")
        response = {"status_code": status, "request_id": f"req_{line.digest}", "body": body}
        if status == 200:
            return Outcome(line, response, None)
        reason = error_message(text)
        if not reason or reason in ("Not Found", "Method Not Allowed"):
            reason = f"There is no route POST {line.url}."
        return Outcome(line, response, _error(line, "request_failed", reason))

    def _seeded(self, body: dict[str, Any], line: BatchLine) -> dict[str, Any]:
        """The engine's own seeds would begin again after a restart, and so repeat the samples of equal requests."""
        if body.get("seed") not in (None, -1) or not line.url.startswith("/v1/") or self._service.pooling:
            return body
        return body | {"seed": (int(line.digest, 16) + (self._seed << 32)) % 2**62}

    async def _post(self, url: str, body: bytes) -> tuple[int, bytes]:
        """A full queue or a dead engine is no fault of the request's, so neither may become its result."""
        while True:
            answer = await self._client.post(url, body)
            if answer.status >= 500 and self._service.llm.errored:
                raise EngineDeadError("The engine failed, as the log above shows; the same command will resume.")
            if answer.status != 503:
                return answer.status, answer.body
            await asyncio.sleep(QUEUE_RETRY_SECONDS)


def _error(line: BatchLine, code: str, reason: str | None) -> dict[str, Any]:
    return {"code": code, "message": f"Line {line.number}: {reason}", "line": line.number}
