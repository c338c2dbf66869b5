"""A model in this process, behind the same two methods as a server's `HttpClient`."""

import asyncio
import json
import threading
from collections.abc import Generator
from queue import SimpleQueue
from typing import Any

from octavo.cli.http_client import RequestError, error_message
from octavo.server.in_process import InProcessClient
from octavo.server.service import Service


class LocalClient:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._client = InProcessClient(service)
        # On a thread of its own, the loop never meets a Ctrl-C.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def first_model(self) -> str:
        return self._service.model_names[0]

    def lines(self, path: str, body: dict[str, Any]) -> Generator[bytes, None, None]:
        pieces: SimpleQueue[bytes | None] = SimpleQueue()
        posting = self._client.post(path, json.dumps(body).encode(), pieces.put)
        future = asyncio.run_coroutine_threadsafe(posting, self._loop)
        try:
            future.add_done_callback(lambda _: pieces.put(None))
            while (piece := pieces.get()) is not None:
                yield from piece.splitlines()  # The app sends whole events.
            if (answer := future.result()).status != 200:
                raise RequestError(f"HTTP {answer.status}: {error_message(answer.body)}", answer.status)
        finally:
            future.cancel()
