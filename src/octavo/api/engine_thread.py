"""The thread that owns the engine.

Other threads reach it through an inbox, which it empties before each step and sleeps on when there is no work.
Signals go to the main thread, so Ctrl-C can never leave a step half done. The exception is `run_here`, whose step
keeps no state.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Protocol, TypeAlias, TypeVar

from octavo.api.beam_search import BeamRequest
from octavo.api.step_log import StepLog
from octavo.core.engine_info import EngineStats
from octavo.core.errors import EngineDeadError, ValidationError
from octavo.core.sequence import SequenceRequest, SequenceUpdate
from octavo.engine.engine import Engine

logger = logging.getLogger(__name__)
T = TypeVar("T")
Output = TypeVar("Output", covariant=True)

IDLE_CHECK_SECONDS = 5.0
"""How often an idle engine asks ranks in other processes for a sign of life."""


class Submitted(Protocol[Output]):
    """A request as the engine's thread sees it: `Request` documents the members, and `PoolingRequest` has them too."""

    request_id: str
    sequences: list[SequenceRequest]
    replica: int | None
    notify: Callable[[], object]
    loop: asyncio.AbstractEventLoop | None

    @property
    def finished(self) -> bool: ...

    def post(self, update: SequenceUpdate, now: float) -> bool: ...

    def note_scheduled(self, now: float) -> None: ...

    def absorb(self) -> None: ...

    def read(self) -> Output | None: ...


_Request: TypeAlias = Submitted[Any]


class EngineThread:
    def __init__(self, engine: Engine) -> None:
        self._stats = engine.stats()
        """Replaced before any reader hears of the step that changed it."""
        self._num_tokens_run_here = 0
        self.step_log = StepLog()
        self.stopped: Future[None] = Future()
        """Done once the engine has failed or was shut down, and its readers have been told."""
        self.stopped.set_running_or_notify_cancel()
        self._inbox: SimpleQueue[Callable[[Engine], None] | None] = SimpleQueue()
        self._owners: dict[int, _Request] = {}
        """By sequence id. Only the engine's thread changes it."""
        self._held: list[_Request] | None = None
        """During a pause, the requests that came since it began."""
        self._frozen = False
        self._engine: Engine | None = engine
        self._using_engine = threading.RLock()
        """The engine's thread holds it except while it sleeps."""

        # The garbage collector may close a generator, and so release its request, while its thread holds the lock.
        self._lock = threading.RLock()
        self._live: dict[str, _Request] = {}
        self._answers: set[Future[Any]] = set()
        self._death: str | None = None
        self._cause: BaseException | None = None

        self._is_stalled = False
        """Whether no step can end until a command comes: all wait for grammars, or the step is in another process."""
        engine.on_late_masks(partial(self._inbox.put, _do_nothing))
        self._thread = threading.Thread(target=self._run, args=(engine,), name="octavo-engine", daemon=True)
        self._thread.start()

    @property
    def stats(self) -> EngineStats:
        stats, more = self._stats, self._num_tokens_run_here
        return replace(stats, prompt_tokens=stats.prompt_tokens + more) if more else stats

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._live

    def count_open_sequences(self) -> int:
        return sum(len(request.sequences) for request in self._live.copy().values())

    def death(self) -> EngineDeadError | None:
        """The error to raise, once the engine takes no more requests."""
        if self._death is None and self._thread.is_alive():
            return None
        error = EngineDeadError(self._death or "The engine belongs to the process that this one was forked from.")
        error.__cause__ = self._cause
        return error

    def submit(self, requests: Sequence[_Request]) -> None:
        """Admit all of the requests before the same step, or none."""
        with self._lock:
            if error := self.death():
                raise error
            for request in requests:
                if request.request_id in self._live:
                    raise ValidationError(f"A request with the id {request.request_id!r} is running.", "request_id")
            self._live.update((request.request_id, request) for request in requests)
            self._inbox.put(partial(self._add, requests))

    def run_here(self, request: _Request) -> bool:
        """Try `Engine.run_at_once` on the caller's thread, and say whether the request now has all its updates."""
        try:
            if not self._using_engine.acquire(blocking=False) or self.is_paused or self.death() or not self._engine:
                return False
            start = time.time()
            if (updates := self._engine.run_at_once(request.sequences)) is None:
                return False
            num_tokens = sum([len(sequence.prompt_token_ids) for sequence in request.sequences])
            self.step_log.step_tokens.add(num_tokens)
            self._num_tokens_run_here += num_tokens
        finally:
            with suppress(RuntimeError):  # It was not acquired. A flag would miss a Ctrl-C just after that call.
                self._using_engine.release()
        now = time.time()
        request.note_scheduled(start)
        for update in updates:
            request.post(update, now)
        return True

    def release(self, requests: Iterable[_Request]) -> None:
        """Free the requests' ids, and stop whatever they still run. Releasing twice does no harm."""
        unfinished = []
        with self._lock:
            for request in requests:
                if self._live.get(request.request_id) is request:
                    del self._live[request.request_id]
                    if not request.finished:
                        unfinished.append(request)
            if unfinished and self._death is None:
                self._inbox.put(partial(self._remove, unfinished))

    def abort(self, request_id: str) -> None:
        if (request := self._live.get(request_id)) is None:
            return
        self.release([request])
        now = time.time()
        for sequence in request.sequences:
            request.post(SequenceUpdate(sequence.sequence_id, finish_reason="abort"), now)
        self._wake([request])

    def pause(self, *, freeze: bool) -> Future[list[str]]:
        """Hold new requests back until `resume`, and give the ids of the others. `freeze` stops their steps too."""
        return self.ask(partial(self._pause, freeze))

    def resume(self) -> Future[None]:
        return self.ask(self._resume)

    @property
    def is_paused(self) -> bool:
        return self._held is not None

    def ask(self, question: Callable[[Engine], T]) -> Future[T]:
        """Call a function between two steps."""
        answer: Future[T] = Future()
        answer.set_running_or_notify_cancel()  # A future that runs cannot be cancelled under the engine's hands.
        with self._lock:
            if error := self.death():
                raise error
            self._answers.add(answer)
            self._inbox.put(partial(self._answer, question, answer))
        return answer

    def count_prefilled_tokens(self) -> int:
        owners = filter(None, map(self._owners.get, self.step_log.last_token_times.copy()))
        return sum(len(request.sequences[0].prompt_token_ids) for request in owners)

    def end_with(self, message: str) -> None:
        """Die of a cause that is in the log already. Readers hear at once, as the step in progress may never end."""
        self._announce_death(message, None)
        self._inbox.put(None)

    def stop(self) -> None:
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _announce_death(self, message: str, cause: BaseException | None) -> None:
        with self._lock:
            if self._death is None:
                self._cause, self._death = cause, message
            stranded = list(self._live.values())
        self._wake(stranded)

    # The rest runs on the engine's thread.

    def _run(self, engine: Engine) -> None:
        self._using_engine.acquire()
        try:
            while self._empty_inbox(engine):
                self._step(engine)
            self._die("The engine was shut down.", None)
        except EngineDeadError as error:  # It names a rank, and this thread's traceback would add nothing.
            logger.error("%s", error)
            self._die(str(error), error)
        except BaseException as error:
            logger.exception("The engine failed")
            self._die(f"The engine failed: {type(error).__name__}: {error}", error)
        finally:
            self._engine = None
            engine.close()

    def _empty_inbox(self, engine: Engine) -> bool:
        """Run every waiting command, sleeping for more while there is nothing to step. False means stop."""
        while self._frozen or self._is_stalled or not (engine.has_work and self._inbox.empty()):
            if (command := self._next_command(engine)) is None:
                return False
            command(engine)
            self._is_stalled = False
            del command  # Or its requests would live for as long as the thread sleeps.
            if self._inbox.empty():
                self._stats = engine.stats()
        return True

    def _next_command(self, engine: Engine) -> Callable[[Engine], None] | None:
        self._using_engine.release()
        try:
            return self._inbox.get(timeout=IDLE_CHECK_SECONDS if engine.has_remote_ranks else None)
        except Empty:
            return self._check_ranks
        finally:
            self._using_engine.acquire()

    def _check_ranks(self, engine: Engine) -> None:
        """It is timed as a step is, so that a frozen rank shows in the same way."""
        if engine.last_step.is_under_way:
            return
        self.step_log.begin_step()
        engine.check_ranks()
        self.step_log.cancel_step()

    def _add(self, requests: Sequence[_Request], engine: Engine) -> None:
        if self._held is not None:
            self._held += requests
            return
        for request in requests:
            self._add_sequences(request, engine)

    def _add_sequences(self, request: _Request, engine: Engine) -> None:
        for sequence in request.sequences:
            self._owners[sequence.sequence_id] = request
            engine.add(sequence)

    def _remove(self, requests: Sequence[_Request], engine: Engine) -> None:
        if self._held:
            self._held = [request for request in self._held if request not in requests]
        for request in requests:
            for sequence in request.sequences:
                if self._owners.pop(sequence.sequence_id, None) is not None:
                    engine.abort(sequence.sequence_id)
                    self.step_log.forget(sequence.sequence_id)

    def _pause(self, freeze: bool, engine: Engine) -> list[str]:
        self._held, self._frozen = self._held or [], freeze
        return list({request.request_id for request in self._owners.values()})

    def _resume(self, engine: Engine) -> None:
        held, self._held, self._frozen = self._held or [], None, False
        self._add(held, engine)

    def _answer(self, question: Callable[[Engine], T], answer: Future[T], engine: Engine) -> None:
        for _ in range(engine.hold()):
            self._step(engine)
        answer.set_result(question(engine))
        self._answers.remove(answer)

    def _step(self, engine: Engine) -> None:
        start = time.time()
        self.step_log.begin_step()
        updates = engine.step()
        now = time.time()
        self._is_stalled = engine.last_step.is_stalled
        if engine.last_step.is_under_way:
            return
        self.step_log.end_step(engine.last_step.num_tokens, updates)
        for sequence_id in engine.last_step.started_ids:
            self._owners[sequence_id].note_scheduled(engine.last_step.began_at or start)
        self._stats = engine.stats()
        due = []
        for update in updates:
            request = self._owners[update.sequence_id]
            if update.finish_reason is not None:
                del self._owners[update.sequence_id]
            if request.post(update, now):
                due.append(request)
            elif isinstance(request, BeamRequest) and request.is_between_rounds():
                self._add_sequences(request, engine)
        self._wake(due)

    def _wake(self, requests: Iterable[_Request]) -> None:
        """Each wake-up of an event loop is a system call, so a loop gets one for all its requests."""
        by_loop: dict[asyncio.AbstractEventLoop | None, list[_Request]] = {}
        for request in requests:
            by_loop.setdefault(request.loop, []).append(request)
        for loop, group in by_loop.items():
            if loop is None:
                _notify(group)
                continue
            try:
                loop.call_soon_threadsafe(_absorb_and_notify, group)
            except RuntimeError:  # The loop was closed, so nobody will ever read these.
                self.release(group)

    def _die(self, message: str, cause: BaseException | None) -> None:
        self._announce_death(message, cause)
        self._owners.clear()
        for answer in self._answers:
            answer.set_exception(EngineDeadError(self._death))
        self.stopped.set_result(None)


def _do_nothing(engine: Engine) -> None:
    """A command that only wakes the thread."""


def _absorb_and_notify(requests: Sequence[_Request]) -> None:
    """On the readers' loop. A reader may be far behind, or only want the end, and updates take more room than text."""
    for request in requests:
        request.absorb()
    _notify(requests)


def _notify(requests: Iterable[_Request]) -> None:
    for request in requests:
        request.notify()
