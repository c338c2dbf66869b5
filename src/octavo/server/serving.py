"""uvicorn's life here: asleep when idle, and prompt to stop."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
from collections.abc import Callable, Iterator

import uvicorn
import uvloop
from starlette.types import ASGIApp

from octavo.core import environment, host
from octavo.server.http.connection import Connection
from octavo.server.http.listener import Listener
from octavo.server.service import Served
from octavo.server.telemetry.logs import AccessFilter

# How long clients get to read their error event before their connections are cut.
GRACE_SECONDS = 1.0
MAX_OPEN_FILES = 65535


def serve(app: ASGIApp, service: Served, listener: Listener, on_ready: Callable[[], None]) -> None:
    """Serve until SIGINT, SIGTERM or the engine's failure. This must run on the main thread."""
    config = uvicorn.Config(
        app,
        http=Connection,
        timeout_keep_alive=environment.count("VLLM_HTTP_TIMEOUT_KEEP_ALIVE"),
        ws="none",
        lifespan="off",
        log_config=None,
        log_level=service.args.uvicorn_log_level,
        access_log=not service.args.disable_uvicorn_access_log,
        # uvicorn would believe the X-Forwarded-For of any loopback client, and of a proxy that merely passes it on.
        proxy_headers=bool(os.environ.get("FORWARDED_ALLOW_IPS")),
        workers=1,
    )
    config.load()
    logging.getLogger("uvicorn.access").addFilter(AccessFilter(service.args.root_path, service.args.unlogged_paths))
    config.ssl = listener.tls
    _allow_many_connections()
    uvloop.run(_Server(config, service, on_ready).serve([listener.open()]))


def _allow_many_connections() -> None:
    """Each takes a file descriptor, and the usual soft limit of 1,024 is below the queue's."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(host.max_open_files(), MAX_OPEN_FILES)), hard))


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Served, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._service = service
        self._on_ready = on_ready

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own handlers need its ticks to be noticed, and raise the signal again at the end."""
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._service.ask_to_stop)
        yield

    async def main_loop(self) -> None:
        """In place of uvicorn's, which wakes ten times a second."""
        self._on_ready()
        await self._service.run_until_stopped()
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._cut_connections)

    def _cut_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
