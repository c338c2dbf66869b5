"""Sending a job's outputs, whole or as server-sent events (SSE), for as long as the client stays.

A protocol only says how outputs are serialised, through `Reply`. Its methods are plain functions, as they run for every
token and compete with the kernels. What is too long to serialise at once they give as `Pieces`, which are made off
the event loop, and only as fast as the client reads.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from typing import Any, Protocol

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from octavo.api.offload import offload
from octavo.api.outputs import RequestOutput
from octavo.core.sampling_params import RequestOutputKind
from octavo.server.admission import Cost
from octavo.server.errors import CLIENT_LEFT, ApiError, as_api_error
from octavo.server.http.json_writer import PIECE_CHARACTERS, Pieces, to_json, write_json
from octavo.server.leaving import race_departure
from octavo.server.service import Job, Service

_STREAM_HEADERS = ((b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache"))
_JSON_HEADERS = ((b"content-type", b"application/json"),)


class Reply(Protocol):
    def whole(self, outputs: Sequence[RequestOutput]) -> dict[str, Any] | Pieces:
        """The body of an answer that is not streamed, from each prompt's final output."""

    def events(self, prompt_index: int, output: RequestOutput) -> str | Pieces:
        """The events for one delta."""

    def closing_events(self) -> str: ...

    def error_events(self, error: ApiError) -> str: ...


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


async def long_json_response(content: Any, size: int) -> Response:
    """For an answer that no job makes. `size` is that of writing it, for `offload`."""
    body = Pieces(write_json(content), size)
    first = await offload(size, body.take)
    return Response(first, media_type="application/json") if len(first) < PIECE_CHARACTERS else _LongJson(first, body)


class _LongJson(Response):
    """The rest is made as fast as the client reads, and only while it stays."""

    def __init__(self, first: bytes, rest: Pieces) -> None:
        super().__init__()
        self._first, self._rest = first, rest

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
        work = asyncio.create_task(_send_long_body(send, self._first, self._rest))
        await race_departure(work, receive)
        if work.done():
            work.result()


class QueuedResponse(Response, ABC):
    """Runs a job when it is sent. A client that leaves aborts the job, whether or not anything was written yet."""

    def __init__(self, service: Service, cost: Cost) -> None:
        super().__init__()
        self.service = service
        self._cost = cost
        self._has_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.service.queue.holding(self._cost):  # It is a 503 if the queue has filled since the job was admitted.
            await self._send_while_wanted(scope, receive, send)

    @abstractmethod
    async def produce(self, send: Send) -> Response | None:
        """Send the answer, or return it if it is one piece."""

    async def send_json(self, send: Send, body: Pieces) -> Response | None:
        first = await offload(body.size, body.take)
        if len(first) < PIECE_CHARACTERS:
            return Response(first, media_type="application/json")
        await self.start(send, _JSON_HEADERS)
        await _send_long_body(send, first, body)
        return None

    async def start(self, send: Send, headers: Sequence[tuple[bytes, bytes]]) -> None:
        self._has_started = True
        await send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _send_while_wanted(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._answer(send))
        await race_departure(work, receive)
        response = work.result() if work.done() else None
        if not self._has_started:
            # Middleware takes a request that gets no response for a fault, even if nobody is there to read one.
            await (response or Response(status_code=CLIENT_LEFT))(scope, receive, send)

    async def _answer(self, send: Send) -> Response | None:
        await self.service.queue.reserve_output(self._cost)
        try:
            return await self.produce(send)
        finally:
            self.service.queue.free_output(self._cost)


class JobResponse(QueuedResponse):
    def __init__(self, service: Service, job: Job, reply: Reply) -> None:
        super().__init__(service, job.cost)
        self._job = job
        self._reply = reply

    async def produce(self, send: Send) -> Response | None:
        if self._job.params.output_kind is not RequestOutputKind.DELTA:
            return await self._gather(send)
        await self._stream(send)
        return None

    async def _stream(self, send: Send) -> None:
        await self.start(send, _STREAM_HEADERS)
        try:
            async with aclosing(self.service.run(self._job)) as outputs:
                async for index, output in outputs:
                    if isinstance(events := self._reply.events(index, output), Pieces):
                        await _send_pieces(send, events)
                    else:
                        await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
            ending = self._reply.closing_events()
        except Exception as error:
            ending = self._reply.error_events(as_api_error(error))
        await send({"type": "http.response.body", "body": ending.encode()})

    async def _gather(self, send: Send) -> Response | None:
        async with aclosing(self.service.run(self._job)) as outputs:
            by_index = {index: output async for index, output in outputs}
        body = self._reply.whole([by_index[index] for index in sorted(by_index)])
        return await self.send_json(send, body) if isinstance(body, Pieces) else json_response(body)


async def _send_long_body(send: Send, first: bytes, rest: Pieces) -> None:
    await send({"type": "http.response.body", "body": first, "more_body": True})
    await _send_pieces(send, rest)
    await send({"type": "http.response.body", "body": b""})


async def _send_pieces(send: Send, pieces: Pieces) -> None:
    while True:
        piece = await offload(pieces.size, pieces.take)
        await send({"type": "http.response.body", "body": piece, "more_body": True})
        if len(piece) < PIECE_CHARACTERS:
            return


class KeepStreamsAlive:
    """--sse-keep-alive-interval: comments in idle streams, so that a proxy does not cut a request that waits."""

    def __init__(self, app: ASGIApp, seconds: float) -> None:
        self._app = app
        self._seconds = seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = _Stream(send, self._seconds)
        try:
            await self._app(scope, receive, stream.send)
        finally:
            if stream.timer:
                stream.timer.cancel()


class _Stream:
    def __init__(self, send: Send, seconds: float) -> None:
        self._send = send
        self._seconds = seconds
        self._sending = asyncio.Lock()
        self._last_sent = 0.0
        self._is_between_events = True
        """A long event is sent in pieces, and a comment between them would corrupt it."""
        self.timer: asyncio.Task[None] | None = None

    async def send(self, message: Message) -> None:
        async with self._sending:
            await self._send(message)
            self._last_sent = time.monotonic()
            if message["type"] == "http.response.start":
                if (
                    Headers(raw=list(message.get("headers", ())))
                    .get("content-type", "")
                    .startswith("text/event-stream")
                ):
                    self.timer = asyncio.create_task(self._comment_when_idle())
            elif not message.get("more_body"):
                self._is_between_events = False
            elif body := message.get("body"):
                self._is_between_events = body.endswith(b"\n\n")

    async def _comment_when_idle(self) -> None:
        while True:
            await asyncio.sleep(self._last_sent + self._seconds - time.monotonic())
            async with self._sending:
                if time.monotonic() >= self._last_sent + self._seconds:
                    if self._is_between_events:
                        await self._send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})
                    self._last_sent = time.monotonic()
