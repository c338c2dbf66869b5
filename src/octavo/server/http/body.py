"""A request's JSON body: received within limits, then parsed and validated, off the event loop if it is large."""

import asyncio
import reprlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, ParamSpec, TypeVar

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo.api.offload import offload
from octavo.server.admission import Budget
from octavo.server.errors import ApiError, malformed, unavailable
from octavo.server.http.json_reader import PIECE_BYTES, InvalidJsonError, count_values, parse_json
from octavo.server.http.json_writer import Json
from octavo.server.leaving import check_while_wanted

P = ParamSpec("P")
T = TypeVar("T")
Model = TypeVar("Model")

MAX_BODY_BYTES = 16 << 20
MAX_PICTURE_BODY_BYTES = 64 << 20
"""For a chat with a model that takes pictures, as every turn brings all of them again."""
MAX_BOXED_VALUES = 1 << 20
"""Keys, strings, arrays and objects. A body of nothing but empty lists would parse to twenty times its size."""
MIN_BUDGET_BYTES = 512 << 20
INLINE_BYTES = 8192
"""Reading the fields of a body of this size, or rendering it, takes less time than the trip to a thread."""
_RESERVATION = "octavo.body_reservation"
_MAX_PARAM_LENGTH = 64


@dataclass(frozen=True)
class Body(Generic[Model]):
    fields: Model
    num_bytes: int

    async def offload(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function whose time follows the size of this body: off the event loop, unless the body is small."""
        return await offload(offload_size(self.num_bytes), function, *args, **kwargs)


def offload_size(num_bytes: int) -> int:
    """The size, for `offload`, of a pass over a body's fields."""
    return num_bytes if num_bytes > INLINE_BYTES else 0


class _Reservation:
    """One request's part of the memory budget for bodies."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._num_bytes = 0

    def resize(self, num_bytes: int) -> None:
        self._budget.used -= self._num_bytes
        self._num_bytes = 0
        if self._budget.shortfall(num_bytes):
            raise unavailable("The server holds as many large requests as it has memory for; try again later.")
        self._num_bytes = self._budget.share(num_bytes)
        self._budget.used += self._num_bytes


class BoundBodies:
    """Bounds the memory of all open requests' bodies, each from its first byte to the end of its answer."""

    def __init__(self, app: ASGIApp, max_queued_tokens: int) -> None:
        """Bodies must have room for all the prompts that the queue takes, at 32 bytes a token."""
        self._app = app
        self._budget = Budget(max(MIN_BUDGET_BYTES, 32 * max_queued_tokens))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reservation = scope[_RESERVATION] = _Reservation(self._budget)
        try:
            await self._app(scope, receive, send)
        finally:
            reservation.resize(0)


async def answer_body(
    request: Request, validate: Callable[[Json], Model], answer: Callable[[Body[Model]], Awaitable[T]], max_bytes: int
) -> T:
    """A large body may queue for a thread at every stage, so its place and its memory go when its client does."""
    # Browsers send other types across origins unasked, so this also keeps web pages off a loopback server.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise malformed("The Content-Type header must be application/json.")
    _check_size(int(request.headers.get("content-length", 0)), max_bytes)
    reservation: _Reservation = request.scope[_RESERVATION]
    received = [await _receive(request, reservation, max_bytes)]

    async def read_and_answer() -> T:
        return await answer(await _read(received.pop(), validate, reservation))  # The bytes go once they are parsed.

    if len(received[0]) <= INLINE_BYTES:
        return await read_and_answer()
    return await check_while_wanted(asyncio.create_task(read_and_answer()), request.receive)


async def _read(data: bytes, validate: Callable[[Json], Model], reservation: _Reservation) -> Body[Model]:
    if len(data) > PIECE_BYTES:
        counts = await offload(len(data), count_values, data)
        if (count := counts.num_boxed) > MAX_BOXED_VALUES:
            raise malformed(f"The body may hold {MAX_BOXED_VALUES} keys, strings, arrays and objects, not {count}.")
        # Its text is held three times: as it came, parsed, and rendered as a prompt.
        reservation.resize(3 * len(data) + 24 * counts.num_commas + 80 * counts.num_boxed)
    return Body(await offload(offload_size(len(data)), lambda: validate(_parse(data))), len(data))


async def _receive(request: Request, reservation: _Reservation, max_bytes: int) -> bytes:
    data = bytearray()
    async for piece in request.stream():
        data += piece
        _check_size(len(data), max_bytes)
        if len(data) > INLINE_BYTES:
            reservation.resize(len(data))
    return bytes(data).removeprefix(b"\xef\xbb\xbf")


def _parse(data: bytes) -> Json:
    try:
        fields = parse_json(data)
    except InvalidJsonError as error:
        place = "" if error.field is None else f" in {reprlib.repr(error.field)}"
        param = error.field and error.field[:_MAX_PARAM_LENGTH]
        raise malformed(f"The body is not valid JSON{place}: {error}.", param) from None
    if not isinstance(fields, dict):
        raise malformed("The body must be a JSON object.")
    return fields


def _check_size(num_bytes: int, max_bytes: int) -> None:
    if num_bytes > max_bytes:
        raise ApiError(413, "Content Too Large", f"The body is over the limit of {max_bytes} bytes.")
