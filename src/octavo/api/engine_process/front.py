"""The front's end of the engine's process: stand-ins for its engines and for its pool of grammars."""

import contextlib
import itertools
import logging
import pickle
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import replace
from functools import partial
from typing import Any, cast

from octavo.api.engine_process.choice import SWITCH
from octavo.api.engine_process.wire import Order, Packer, PoolStandIn, Report
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import EngineInfo, EngineStats, StepSummary
from octavo.core.errors import EngineDeadError, SettingError, StartupError
from octavo.core.sequence import SequenceRequest, SequenceUpdate, from_bare_tokens
from octavo.engine.engine import Engine
from octavo.executor.local.group import describe_end, end_process, spawn
from octavo.executor.local.rank import frame, read_frame
from octavo.text.grammar.messages import Vocabulary
from octavo.text.grammar.pool import Grammar, GrammarPool
from octavo.text.grammar.recipe import Recipe
from octavo.text.grammar.supervisor import Budget

logger = logging.getLogger(__name__)

PROGRAM = "octavo.api.engine_process.program"
_CLOSING_SECONDS = 60.0
"""How long a shutdown waits for the step in progress, and for whatever the engine saves."""


class EngineProcess:
    """It ends once all its engines are closed, and never outlives this process. Any thread may send it orders."""

    def __init__(self, args: EngineArgs) -> None:
        """Raises what `start_engines` raises there."""
        self.death: str | None = None
        self._packer = Packer(args)
        self._sending = threading.RLock()
        self._tickets = itertools.count()
        self._answers: dict[int, Future[Any]] = {}
        self._engines: list[RemoteEngine] = []
        self._connection, theirs = socket.socketpair()
        self._connection.setblocking(True)
        with theirs:
            theirs.setblocking(True)
            self._process = spawn([theirs.fileno()], shows_progress=True, program=PROGRAM)
        threading.Thread(target=self._read, name="octavo-engine-news", daemon=True).start()
        try:
            started = self._start(args)
        except BaseException:
            self._end()
            raise
        logger.info("The engine runs in a process of its own (pid %d).", self._process.pid)
        self._engines = [RemoteEngine(self, index, *facts) for index, facts in enumerate(started)]
        self._open = set(range(len(started)))

    @property
    def engines(self) -> list[Engine]:
        return cast(list[Engine], self._engines)

    def open_grammars(self, vocabulary: Callable[[], Vocabulary], budget: Budget) -> GrammarPool:
        self.tell(None, "open_grammars", vocabulary, budget)
        return cast(GrammarPool, RemoteGrammars(self))

    def tell(self, replica: int | None, method: str, *arguments: object, ticket: int | None = None) -> None:
        with self._sending, contextlib.suppress(ConnectionError):  # `_read` will say how it ended.
            if self.death is None:
                order = Order(ticket, replica, method, self._packer.pack(arguments))
                self._connection.sendall(frame(pickle.dumps(order, pickle.HIGHEST_PROTOCOL)))

    def expect(self) -> tuple[int, Future[Any]]:
        """A ticket, and its answer to come."""
        ticket = next(self._tickets)
        answer: Future[Any] = Future()
        self._answers[ticket] = answer
        answer.add_done_callback(lambda _: self._answers.pop(ticket))
        if self.death is not None:
            _settle(answer, EngineDeadError(self.death), is_failure=True)
        return ticket, answer

    def ask(self, replica: int | None, method: str, *arguments: object) -> Future[Any]:
        ticket, answer = self.expect()
        try:
            self.tell(replica, method, *arguments, ticket=ticket)
        except BaseException:
            answer.cancel()
            raise
        return answer

    def close(self, replica: int) -> None:
        with contextlib.suppress(EngineDeadError, TimeoutError):
            self.ask(replica, "call", "close", (), {}).result(_CLOSING_SECONDS)
        self._open.discard(replica)
        if not self._open:
            with contextlib.suppress(EngineDeadError, TimeoutError):
                self.ask(None, "close_grammars").result(1)
            self._end()

    def _start(self, args: EngineArgs) -> list[tuple[EngineInfo, EngineStats]]:
        try:
            answer = self.ask(None, "start", args, logging.getLogger("octavo").getEffectiveLevel())
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise SettingError(f"A setting cannot reach the engine's process ({error}); set {SWITCH}=0.") from None
        try:
            return cast(list[tuple[EngineInfo, EngineStats]], answer.result())
        except EngineDeadError as error:
            raise StartupError(str(error)) from None

    def _end(self) -> None:
        self._die("The engine was shut down.")
        end_process(self._process)

    def _read(self) -> None:
        try:
            while True:
                self._take(*pickle.loads(read_frame(self._connection)))
        except EOFError:
            self._die(f"The engine's process (pid {self._process.pid}) {describe_end(self._process)}.")
        except Exception as error:
            self._die(f"A message from the engine's process could not be read: {type(error).__name__}: {error}")
            self._process.kill()
        with self._sending:
            self._connection.close()

    def _take(self, kind: str, number: int, content: Any) -> None:
        if kind == "report":
            self._engines[number].hear(content)
        elif kind == "log":
            logging.getLogger(content[0]).log(number, "%s", content[1])
        elif kind == "death":
            self._die(content)
        elif answer := self._answers.get(number):
            _settle(answer, content, is_failure=kind == "failure")

    def _die(self, message: str) -> None:
        self.death = self.death or message
        for answer in self._answers.copy().values():
            _settle(answer, EngineDeadError(self.death), is_failure=True)
        for engine in self._engines:
            engine.wake_thread()


def _settle(answer: Future[Any], content: Any, *, is_failure: bool) -> None:
    with contextlib.suppress(InvalidStateError):  # It was cancelled, or a death has crossed it.
        (answer.set_exception if is_failure else answer.set_result)(content)


class RemoteEngine:
    """Stands in for `Engine`, which documents it. The real one steps by itself, and `step` gives out its reports.

    Any other method of `Engine` is forwarded by name. That holds the real one's steps until the next `step` here.
    """

    can_run_at_once = False
    has_remote_ranks = True

    def __init__(self, process: EngineProcess, index: int, info: EngineInfo, stats: EngineStats) -> None:
        self.info = info
        self.last_step = StepSummary()
        self.wake_thread: Callable[[], object] = lambda: None
        self._process = process
        self._index = index
        self._changes: list[SequenceRequest | int] = []
        """The sequences to add and the ids to abort, which travel together."""
        self._open_ids: set[int] = set()
        self._num_orders = 0
        self._is_held = False
        self._reports: deque[Report] = deque()
        self._latest = Report(stats, StepSummary())

    @property
    def has_work(self) -> bool:
        """Also true once the process has died, so that `step` says so."""
        latest = self._latest
        is_behind = latest.num_orders < self._num_orders
        return bool(latest.has_work or is_behind or self._changes or self._reports or self._process.death)

    def add(self, request: SequenceRequest) -> None:
        self._open_ids.add(request.sequence_id)
        # A copy of an object() would equal no other.
        self._changes.append(request if request.job_id is None else replace(request, job_id=hash(request.job_id)))

    def abort(self, sequence_id: int) -> None:
        self._open_ids.discard(sequence_id)
        self._changes.append(sequence_id)

    def on_late_masks(self, callback: Callable[[], object]) -> None:
        """Here a report ends a stall too."""
        self.wake_thread = callback

    def step(self) -> list[SequenceUpdate]:
        """It never waits for a step, so that new sequences are passed on at once."""
        death, latest = self._process.death, self._latest
        if not self._reports:
            if death:
                raise EngineDeadError(death)
            self._send_changes(is_held=False)
            is_busy = latest.num_orders < self._num_orders or (latest.has_work and not latest.summary.is_stalled)
            self.last_step = StepSummary(is_stalled=True, is_under_way=is_busy)
            return []
        self._send_changes(is_held=self._is_held)
        report, open_ids = self._reports.popleft(), self._open_ids
        # An abort may have crossed the step.
        started_ids = [one for one in report.summary.started_ids if one in open_ids]
        given = from_bare_tokens(report.bare_tokens) + list(report.updates)
        updates = [one for one in given if one.sequence_id in open_ids]
        open_ids.difference_update([one.sequence_id for one in report.updates if one.finish_reason is not None])
        self.last_step = replace(report.summary, started_ids=started_ids, is_stalled=False)
        return updates

    def hold(self) -> int:
        self._call("hold")
        return len(self._reports)

    def check_ranks(self) -> None:
        """The answer is a report, which is awaited as a step's is."""
        if self._process.death:
            raise EngineDeadError(self._process.death)
        self._num_orders += 1
        self._process.tell(self._index, "check_ranks")

    def count_cached_tokens(self, request: SequenceRequest) -> int:
        spans = [span._replace(tile=replace(span.tile, pixels=b"")) for span in request.tile_spans]  # Keys are enough.
        bare = replace(request, make_stop_matcher=None, make_guide=None, job_id=None, tile_spans=spans)
        return cast(int, self._process.ask(None, "count_cached_tokens", self._index, bare).result())

    def stats(self) -> EngineStats:
        return self._latest.stats

    def close(self) -> None:
        self._process.close(self._index)

    def hear(self, report: Report) -> None:
        """On the thread that reads the socket. A report of no step is queued only to end a wait."""
        self._latest = report
        if report.summary.began_at is not None or not self._reports:
            self._reports.append(report)
        self.wake_thread()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_") or not callable(getattr(Engine, name, None)):
            raise AttributeError(f"Engine.{name} is no public method, so it does not reach the engine's process.")
        return partial(self._call, name)

    def _call(self, name: str, /, *arguments: object, **keywords: object) -> Any:
        self._send_changes(is_held=True)
        answer = self._process.ask(self._index, "call", name, arguments, keywords)
        self._num_orders += 1
        return answer.result()

    def _send_changes(self, *, is_held: bool) -> None:
        if self._changes or is_held != self._is_held:
            changes, self._changes, self._is_held = self._changes, [], is_held
            self._num_orders += 1
            self._process.tell(self._index, "apply", changes, is_held)


class RemoteGrammars(PoolStandIn):
    """Compiles in the engine's `GrammarPool`. The grammars that it gives have only their recipes and their starts."""

    def __init__(self, process: EngineProcess) -> None:
        self._process = process

    def compile(self, recipes: Sequence[Recipe]) -> Future[Grammar]:
        ticket, answer = self._process.expect()
        compiled: Future[Grammar] = Future()

        def pass_on(_: object) -> None:
            if answer.cancelled():
                self._process.tell(None, "cancel_compile", ticket)
            elif error := answer.exception():
                _settle(compiled, error, is_failure=True)
            else:
                recipe, start = answer.result()
                grammar = Grammar(recipe)
                grammar.start.set_result(start)
                _settle(compiled, grammar, is_failure=False)

        answer.add_done_callback(pass_on)
        compiled.add_done_callback(lambda _: answer.cancel())
        self._process.tell(None, "compile", ticket, recipes)
        return compiled

    def close(self) -> None:
        """The pool ends with its process."""
