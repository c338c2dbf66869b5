"""uvicorn's life here: asleep when idle, and prompt to stop."""

import asyncio
import contextlib
import signal
from collections.abc import Callable, Iterator

import uvicorn
import uvloop

from octavo.server.app import build_app
from octavo.server.listener import Listener
from octavo.server.service import Service

# How long clients get to read their error event before their connections are cut.
GRACE_SECONDS = 1.0


def serve(service: Service, listener: Listener, on_ready: Callable[[], None]) -> None:
    """Serve until SIGINT, SIGTERM or the engine's failure. This must run on the main thread."""
    config = uvicorn.Config(
        build_app(service),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level=service.args.uvicorn_log_level,
        access_log=not service.args.disable_uvicorn_access_log,
        workers=1,
    )
    config.load()
    uvloop.run(_Server(config, service, on_ready).serve([listener.open()]))


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._service, self._on_ready = service, on_ready

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own handlers need its ticks to be noticed, and raise the signal again at the end."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._service.stopping.set)
        yield

    async def main_loop(self) -> None:
        """In place of uvicorn's, which wakes ten times a second."""
        self._on_ready()
        await self._service.stopping.wait()
        await self._service.abort_all()
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._cut_connections)

    def _cut_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
