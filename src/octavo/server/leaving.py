"""Work that is done for a client ends when the client leaves."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.types import Receive

from octavo.server.errors import CLIENT_LEFT, ApiError

T = TypeVar("T")


async def client_leaves(receive: Receive) -> None:
    """Return once it has. Any part of the body that is unread is dropped."""
    while (await receive())["type"] != "http.disconnect":
        pass


async def race_departure(work: "asyncio.Task[T]", wait_for_disconnect: Callable[[], Awaitable[object]]) -> None:
    """Return when the task is done, or else cancel it when the client leaves.

    Once the body has been read, `receive` serves to wait: the only message left is that of the client's leaving.
    """
    leaving = asyncio.ensure_future(wait_for_disconnect())
    try:
        await asyncio.wait((work, leaving), return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        work.cancel()


async def check_while_wanted(work: "asyncio.Task[T]", wait_for_disconnect: Callable[[], Awaitable[object]]) -> T:
    await race_departure(work, wait_for_disconnect)
    if not work.done():
        raise ApiError(CLIENT_LEFT, "Client Closed Request", "The client left while its request was being checked.")
    return work.result()
