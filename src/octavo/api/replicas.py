"""The engines behind one front end, one for each data-parallel replica, and the choice between them.

They live and die together, since a server that lost one would go on quietly at a part of its speed.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import TypeVar

from octavo.api.engine_thread import EngineThread
from octavo.api.request import Request
from octavo.core.errors import EngineDeadError, ValidationError
from octavo.engine.engine import Engine
from octavo.engine.routing import choose_replica

T = TypeVar("T")
U = TypeVar("U")


class Replicas:
    def __init__(self, engines: Sequence[Engine]) -> None:
        self.threads = [EngineThread(engine) for engine in engines]
        self.stopped: Future[None] = Future()
        """Done once any replica has ended, and the readers of all have been told."""
        self.stopped.set_running_or_notify_cancel()
        self._engines = engines
        self._turn = 0
        self._routing = threading.Lock()
        for thread in self.threads:
            thread.stopped.add_done_callback(partial(_stop_all, self.threads, thread, self.stopped))

    def death(self) -> EngineDeadError | None:
        return next(filter(None, (thread.death() for thread in self.threads)), None)

    def submit(self, requests: Sequence[Request]) -> None:
        """A request's samples stay together, so that they share their prompt."""
        if len(self.threads) == 1:
            for request in requests:
                request.replica = 0
            self.threads[0].submit(requests)
            return
        with self._routing:
            loads = [thread.count_open_sequences() for thread in self.threads]
            for request in requests:
                if any(request.request_id in thread for thread in self.threads):
                    raise ValidationError(f"A request with the id {request.request_id!r} is running.", "request_id")
                if request.replica is None:
                    cached = [engine.count_cached_tokens(request.sequences[0]) for engine in self._engines]
                    request.replica = choose_replica(loads, cached, self._turn)
                    self._turn = request.replica + 1
                loads[request.replica] += len(request.sequences)
            for index, thread in enumerate(self.threads):
                if own := [request for request in requests if request.replica == index]:
                    thread.submit(own)

    def release(self, requests: Iterable[Request]) -> None:
        requests = list(requests)
        for thread in self.threads:
            thread.release(requests)

    def abort(self, request_id: str) -> None:
        for thread in self.threads:
            thread.abort(request_id)

    def ask(self, question: Callable[[Engine], T], combine: Callable[[list[T]], U]) -> Future[U]:
        return _joined([thread.ask(question) for thread in self.threads], combine)

    def pause(self, *, freeze: bool) -> Future[list[str]]:
        return _joined([thread.pause(freeze=freeze) for thread in self.threads], lambda ids: list(chain(*ids)))

    def resume(self) -> Future[None]:
        return _joined([thread.resume() for thread in self.threads], lambda _: None)

    def stop(self) -> None:
        for thread in self.threads:
            thread.stop()


def _stop_all(threads: Sequence[EngineThread], first: EngineThread, stopped: Future[None], _: object) -> None:
    for thread in threads:
        if thread is not first:
            thread.end_with(str(first.death()))
    with suppress(InvalidStateError):  # The others come here too.
        stopped.set_result(None)


def _joined(parts: Sequence[Future[T]], combine: Callable[[list[T]], U]) -> Future[U]:
    """Done once all the parts are, or with the first error."""
    whole: Future[U] = Future()
    whole.set_running_or_notify_cancel()
    lock = threading.Lock()

    def settle(part: Future[T]) -> None:
        with lock:
            if whole.done():
                return
            if error := part.exception():
                whole.set_exception(error)
            elif all(one.done() and not one.exception() for one in parts):
                whole.set_result(combine([one.result() for one in parts]))

    for part in parts:
        part.add_done_callback(settle)
    return whole
