"""The engine's process. Its arguments are the descriptor of its socket and the front's process id.

The main thread reads orders. Each replica's engine has a thread, which steps for as long as it has work and is not
held, and reports after every step without waiting for the front.
"""

import contextlib
import gc
import logging
import os
import pickle
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

from octavo.api.engine_process.wire import NewsKind, Order, Report, Unpacker, take_bare_tokens
from octavo.checkpoint.locate import open_model, tokenizer_metadata
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import EngineInfo, EngineStats, StepSummary
from octavo.core.errors import EngineDeadError, OctavoError
from octavo.core.sequence import SequenceRequest, SequenceUpdate
from octavo.engine.engine import Engine
from octavo.engine.startup import start_engines
from octavo.executor.local.rank import end_with_parent, frame, read_frame
from octavo.executor.worker import collect_garbage_rarely
from octavo.text.grammar.messages import Vocabulary
from octavo.text.grammar.pool import Grammar, GrammarPool
from octavo.text.grammar.recipe import Recipe
from octavo.text.grammar.supervisor import Budget
from octavo.text.tokenizer import Tokenizer

logger = logging.getLogger("octavo.api.engine_process")


class _Outbox(logging.Handler):
    """Any thread may send. The front's handlers write the log."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self._connection = connection
        self._sending = threading.RLock()

    def send(self, kind: NewsKind, number: int, content: object) -> None:
        message = frame(pickle.dumps((kind, number, content), pickle.HIGHEST_PROTOCOL))
        with self._sending, contextlib.suppress(ConnectionError):  # The main thread sees that too, and exits.
            self._connection.sendall(message)

    def answer(self, ticket: int, work: Callable[[], object]) -> None:
        try:
            self.send("answer", ticket, work())
        except Exception as error:
            self.fail(ticket, error)

    def fail(self, ticket: int, error: Exception) -> None:
        if not isinstance(error, OctavoError):
            error.add_note(f"In the engine's process:\n{traceback.format_exc()}")
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            error = RuntimeError(traceback.format_exc())
        self.send("failure", ticket, error)

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", record.levelno, (record.name, self.format(record)))


class _Replica:
    """Its public methods are orders."""

    def __init__(self, index: int, engine: Engine, outbox: _Outbox) -> None:
        self.engine = engine
        self.inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._index = index
        self._outbox = outbox
        self._is_held = False
        self._num_orders = 0
        engine.on_late_masks(partial(self.inbox.put, lambda: None))
        threading.Thread(target=self._run, name="octavo-engine", daemon=True).start()

    def obey(self, order: Order, arguments: Sequence[Any]) -> None:
        self._num_orders += 1
        work = partial(getattr(self, order.method), *arguments)
        if order.ticket is None:
            work()
        else:
            self._outbox.answer(order.ticket, work)

    def apply(self, changes: Sequence[SequenceRequest | int], is_held: bool) -> None:
        """Add these sequences, and abort those with these ids."""
        self._is_held = is_held
        for change in changes:
            if isinstance(change, int):
                self.engine.abort(change)
            else:
                self.engine.add(change)

    def check_ranks(self) -> None:
        self.engine.check_ranks()

    def call(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """The report comes before the answer, so that the front knows the engine's state by then."""
        self._is_held = True
        try:
            return getattr(self.engine, name)(*arguments, **keywords)
        finally:
            self._report(StepSummary())

    def _run(self) -> None:
        try:
            self._step_for_ever()
        except EngineDeadError as error:
            message = str(error)
        except BaseException as error:
            logger.exception("The engine failed")
            message = f"The engine failed: {type(error).__name__}: {error}"
        self._outbox.send("death", self._index, message)

    def _step_for_ever(self) -> None:
        engine, inbox, may_step = self.engine, self.inbox, False
        while True:
            if not may_step:
                inbox.get()()
            while not inbox.empty():
                inbox.get()()
            if self._is_held or not engine.has_work:
                self._report(StepSummary())
                may_step = False
                continue
            began_at = time.time()
            bare_tokens: list[int] = []
            updates = take_bare_tokens(engine.step_compactly(bare_tokens), bare_tokens)
            engine.last_step.began_at = began_at
            self._report(engine.last_step, updates, bare_tokens)
            may_step = engine.has_work and not engine.last_step.is_stalled

    def _report(self, summary: StepSummary, updates: Sequence[SequenceUpdate] = (), tokens: Sequence[int] = ()) -> None:
        report = Report(self.engine.stats(), summary, self.engine.has_work, self._num_orders, updates, tokens)
        self._outbox.send("report", self._index, report)


class _Program:
    """The methods after `take` are orders. They are quick, but for `start`."""

    _unpacker: Unpacker

    def __init__(self, outbox: _Outbox) -> None:
        self._outbox = outbox
        self._replicas: list[_Replica] = []
        self._compiling: dict[int, Future[Grammar]] = {}

    def take(self, order: Order) -> None:
        try:
            arguments = (self._unpacker.unpack if self._replicas else pickle.loads)(order.arguments)
        except Exception as error:  # An argument may be of a class that only the user's script has.
            if order.ticket is None:
                raise
            self._outbox.fail(order.ticket, error)
            if order.replica is None:
                return
            order, arguments = Order(None, order.replica, "apply", b""), ((), True)  # It still counts as an order.
        if order.replica is not None:
            replica = self._replicas[order.replica]
            replica.inbox.put(partial(replica.obey, order, arguments))
        elif order.ticket is None:
            getattr(self, order.method)(*arguments)
        else:
            self._outbox.answer(order.ticket, partial(getattr(self, order.method), *arguments))

    def start(self, args: EngineArgs, log_level: int) -> list[tuple[EngineInfo, EngineStats]]:
        # The front has read the tokenizer too, and logged whatever there is to say about it.
        tokenizer = None if args.skip_tokenizer_init else Tokenizer(tokenizer_metadata(args, open_model(args)))
        self._unpacker = Unpacker(args, tokenizer)
        logging.getLogger("octavo").setLevel(log_level)
        engines = start_engines(args)
        self._replicas = [_Replica(index, engine, self._outbox) for index, engine in enumerate(engines)]
        collect_garbage_rarely()
        return [(engine.info, engine.stats()) for engine in engines]

    def count_cached_tokens(self, replica: int, request: SequenceRequest) -> int:
        return self._replicas[replica].engine.count_cached_tokens(request)

    def open_grammars(self, vocabulary: Callable[[], Vocabulary], budget: Budget) -> None:
        self._unpacker.pool = GrammarPool(vocabulary, budget)

    def compile(self, ticket: int, recipes: Sequence[Recipe]) -> None:
        """The answer comes later: the recipe that has compiled, and its start."""

        def finish(future: Future[Grammar]) -> None:
            del self._compiling[ticket]
            if not future.cancelled():
                self._outbox.answer(ticket, lambda: (future.result().recipe, future.result().start.result()))

        self._compiling[ticket] = future = self._unpacker.find_pool().compile(recipes)
        future.add_done_callback(finish)

    def cancel_compile(self, ticket: int) -> None:
        if future := self._compiling.get(ticket):
            future.cancel()

    def close_grammars(self) -> None:
        if self._unpacker.pool is not None:
            self._unpacker.pool.close()


def main(descriptor: int, parent_id: int) -> None:
    end_with_parent(parent_id)
    gc.disable()  # Objects made at start-up live on, so the collector need not scan them.
    connection = socket.socket(fileno=descriptor)
    outbox = _Outbox(connection)
    root = logging.getLogger("octavo")
    root.handlers, root.propagate = [outbox], False
    root.setLevel(logging.CRITICAL)
    program = _Program(outbox)
    with contextlib.suppress(EOFError):
        while True:
            program.take(pickle.loads(read_frame(connection)))
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
