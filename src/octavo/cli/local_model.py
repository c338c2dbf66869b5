"""The model of a command that runs the server's code for itself, without a port."""

import asyncio
import json
import threading
from collections.abc import Generator
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from octavo.cli import serve
from octavo.cli.http_client import RequestError, error_message
from octavo.core.errors import ValidationError
from octavo.engine.settings import check_settings
from octavo.server.args import SET_FLAGS

if TYPE_CHECKING:
    from octavo.server.service import Service


class LocalModel:
    """Checks the flags at once, and loads later."""

    def __init__(self, values: dict[str, Any]) -> None:
        for key in values:
            if key in ("host", "port", "uds", "allowed_hosts", *SET_FLAGS) or key.startswith("ssl_"):
                raise ValidationError(f"--{key.replace('_', '-')} is for `octavo serve`; this command opens no port.")
        self.engine_args, self._args = serve.settings_from(values, listens=False)
        check_settings(self.engine_args)
        self._loras = serve.parse_lora_modules(self._args.lora_modules, self.engine_args)

    def load(self) -> "Service":
        return serve.load_service(self.engine_args, self._args, self._loras)


class LocalClient:
    """A loaded model behind the same two methods as a server's `HttpClient`."""

    def __init__(self, service: "Service") -> None:
        from octavo.server.in_process import InProcessClient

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
