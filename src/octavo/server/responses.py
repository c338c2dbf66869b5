"""Sending a job's outputs, whole or as server-sent events, for as long as the client stays.

A protocol only says how outputs are spelled, through `Reply`. Its methods are plain functions, as they run for every
token on cores that the kernels want.
"""

import asyncio
import json
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from octavo.api.outputs import RequestOutput
from octavo.core.sampling_params import RequestOutputKind
from octavo.server.errors import CLIENT_LEFT, ApiError, as_api_error
from octavo.server.service import Job, Service

# ASCII output keeps U+2028 and its like from reading as line ends in a client's event parser.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode

_STREAM_HEADERS = ((b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache"))
# Spelling out more logprobs or tokens than this would hold up other streams for milliseconds.
_INLINE_ENTRIES = 1000


class Reply(Protocol):
    def whole(self, outputs: Sequence[RequestOutput]) -> dict[str, Any]:
        """The body of an answer that is not streamed, from each prompt's final output."""

    def events(self, prompt_index: int, output: RequestOutput) -> str:
        """The events for one delta."""

    def closing_events(self) -> str: ...

    def error_events(self, error: ApiError) -> str: ...


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


class JobResponse(Response):
    """Runs a job when it is sent. A client that leaves aborts the job, whether or not anything was written yet."""

    def __init__(self, service: Service, job: Job, reply: Reply) -> None:
        super().__init__()
        self._service, self._job, self._reply = service, job, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.holding(self._job):
            await self._send_while_wanted(scope, receive, send)

    async def _send_while_wanted(self, scope: Scope, receive: Receive, send: Send) -> None:
        streamed = self._job.params.output_kind is RequestOutputKind.DELTA
        work = asyncio.create_task(self._stream(send) if streamed else self._gather())
        # The body has been read, so the only message left is that of the client's leaving.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((work, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            work.cancel()
        response = work.result() if work.done() else None
        if not streamed:
            # Middleware takes a request that gets no response for a fault, even if nobody is there to read one.
            await (response or Response(status_code=CLIENT_LEFT))(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async with aclosing(self._service.run(self._job)) as outputs:
                async for index, output in outputs:
                    if output.prompt_logprobs:
                        events = await asyncio.to_thread(self._reply.events, index, output)
                    else:
                        events = self._reply.events(index, output)
                    await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
            ending = self._reply.closing_events()
        except Exception as error:
            ending = self._reply.error_events(as_api_error(error))
        await send({"type": "http.response.body", "body": ending.encode()})

    async def _gather(self) -> Response:
        async with aclosing(self._service.run(self._job)) as outputs:
            by_index = {index: output async for index, output in outputs}
        finals = [by_index[index] for index in sorted(by_index)]

        def build() -> Response:
            return json_response(self._reply.whole(finals))

        return await asyncio.to_thread(build) if sum(map(_count_entries, finals)) > _INLINE_ENTRIES else build()


def _count_entries(output: RequestOutput) -> int:
    count = len(output.outputs) * sum(map(len, filter(None, output.prompt_logprobs or ())))
    return count + sum(1 + sum(map(len, sample.logprobs or ())) for sample in output.outputs)
