"""Runs each grammar in a worker process of its own, within budgets of time and memory.

A worker is only a cache. A sequence's place in a grammar is the list of its tokens, so a worker may be ended at any
time, and the next one replays them. A sequence fails only if its own task fails twice, the second time alone.

The pool has one thread, with an event loop. Other threads only queue tasks and read their futures.
"""

import asyncio
import itertools
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from octavo.core.errors import EngineDeadError, ValidationError
from octavo.text.grammar.messages import Answer, Assignment, Batch, Start, Task, Vocabulary
from octavo.text.grammar.recipe import Recipe
from octavo.text.grammar.supervisor import SLICE_SECONDS, Budget, Supervisor, Worker

QUICK_SECONDS = 0.004
"""A step waits only for grammars whose last masks took less CPU time than this, each, and for one time slice."""
_SHUT_DOWN = "The engine has been shut down."
_TOO_COSTLY = "too much time, memory or depth of references"


class Grammar:
    """A compiled grammar, which all the requests with one recipe share. It is its worker's `Tenant`."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.start: Future[Start] = Future()
        self.start.set_running_or_notify_cancel()  # So that one request's leaving does not cancel it for the others.
        self.is_quick = False
        """Whether its worker is expected to answer within the step."""
        self.is_heavy = False
        self.queue: deque[Lookahead] = deque()
        self.open_ids: set[int] = set()
        """The cursors that have begun and are not yet closed, and the requests that wait for its start."""
        self.news = asyncio.Event()
        self.serving: asyncio.Task[None] | None = None

    @property
    def is_idle(self) -> bool:
        return not self.open_ids

    @property
    def has_tasks(self) -> bool:
        return bool(self.queue)

    def evict(self) -> None:
        if self.serving is not None:
            self.serving.cancel()


@dataclass(slots=True)
class Cursor:
    """One sequence's place in a grammar."""

    grammar: Grammar
    id: int
    seconds: float
    """The CPU time that it has in hand."""
    history: list[int] = field(default_factory=list)
    takes_drafts: bool = True
    is_closed: bool = False


class Lookahead:
    """The positions after some tokens, once the worker has found them. It is the engine's `PendingMasks`."""

    def __init__(self, cursor: Cursor, token_ids: Sequence[int], is_draft: bool) -> None:
        self.cursor, self.token_ids, self.is_draft = cursor, token_ids, is_draft
        self.answer: Future[Answer] = Future()
        self.is_suspect = False
        """Whether a worker has already failed while it held this."""
        self._deadline = time.monotonic() + SLICE_SECONDS

    def wait_briefly(self) -> bool:
        if not self.answer.done() and self.cursor.grammar.is_quick:
            with suppress(TimeoutError):
                self.answer.result(max(self._deadline - time.monotonic(), 0))
        return self.answer.done()

    def is_done(self) -> bool:
        return self.answer.done()

    def when_done(self, callback: Callable[[], object]) -> None:
        self.answer.add_done_callback(lambda _: callback())


class GrammarPool:
    """Any thread may call it. Its processes start with the first grammar, and end with `close`."""

    def __init__(self, vocabulary: Callable[[], Vocabulary], budget: Budget) -> None:
        self._budget = budget
        self._ids = itertools.count()
        self._lock = threading.RLock()  # The garbage collector may close a cursor while its thread holds the lock.
        self._grammars: weakref.WeakValueDictionary[Recipe, Grammar] = weakref.WeakValueDictionary()
        self._woken: set[Grammar] = set()
        self._is_closed = False

        self._supervisor = Supervisor(vocabulary, budget)
        self._served: set[Grammar] = set()
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._run, name="octavo-grammars", daemon=True)
        self._thread.start()

    def compile(self, recipes: Sequence[Recipe]) -> Future[Grammar]:
        """The first that compiles, or the last one's `ValidationError`. Cancelling the future stops the work."""
        with self._lock:
            if self._is_closed:
                raise EngineDeadError(_SHUT_DOWN)
            return asyncio.run_coroutine_threadsafe(self._first_that_compiles(recipes), self._loop)

    def find(self, recipe: Recipe) -> Grammar:
        """It compiles nothing. A grammar that has no worker gets one with its first task."""
        with self._lock:
            return self._grammars.setdefault(recipe, Grammar(recipe))

    def open_cursor(self, grammar: Grammar) -> Cursor:
        return Cursor(grammar, next(self._ids), self._budget.mask_seconds)

    def look_ahead(self, cursor: Cursor, token_ids: Sequence[int], *, is_draft: bool) -> Lookahead:
        """The cursor moves past the tokens, unless they are drafts. The first must be one that its mask allows."""
        lookahead, grammar = Lookahead(cursor, token_ids, is_draft), cursor.grammar
        if is_draft and not (grammar.is_quick and cursor.takes_drafts):
            lookahead.answer.set_result(Answer([], error="the grammar is too slow for drafts."))
            return lookahead
        with self._lock:
            grammar.open_ids.add(cursor.id)
            grammar.queue.append(lookahead)
            self._wake(grammar)
        return lookahead

    def close_cursor(self, cursor: Cursor) -> None:
        cursor.is_closed = True
        if cursor.id in cursor.grammar.open_ids:
            cursor.grammar.open_ids.discard(cursor.id)
            self._wake(cursor.grammar)

    def close(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            self._loop.call_soon_threadsafe(self._loop.stop)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _wake(self, grammar: Grammar) -> None:
        """One system call serves all the tasks that a step queues."""
        with self._lock:
            if self._is_closed:
                self._fail(grammar, EngineDeadError(_SHUT_DOWN))
                return
            if not self._woken:
                self._loop.call_soon_threadsafe(self._attend)
            self._woken.add(grammar)

    def _fail(self, grammar: Grammar, error: Exception) -> None:
        """It cannot be compiled. The next request for it tries again."""
        with self._lock:
            if self._grammars.get(grammar.recipe) is grammar:
                del self._grammars[grammar.recipe]
            if not grammar.start.done():
                grammar.start.set_exception(error)
            while grammar.queue:
                grammar.queue.popleft().answer.set_result(Answer([], error=f"the grammar failed: {error}"))

    # The rest runs on the pool's thread.

    def _run(self) -> None:
        self._loop.run_forever()
        for grammar in (*self._served, *self._woken):
            grammar.evict()
            self._wake(grammar)
        self._loop.run_until_complete(_wait_for_other_tasks())
        self._loop.close()
        self._supervisor.close()

    async def _first_that_compiles(self, recipes: Sequence[Recipe]) -> Grammar:
        for recipe in recipes[:-1]:
            with suppress(ValidationError):
                return await self._compiled(recipe)
        return await self._compiled(recipes[-1])

    async def _compiled(self, recipe: Recipe) -> Grammar:
        grammar = self.find(recipe)
        if not grammar.start.done():
            grammar.open_ids.add(waiter_id := next(self._ids))
            self._wake(grammar)
            try:
                await asyncio.wrap_future(grammar.start)
            finally:
                grammar.open_ids.discard(waiter_id)
                self._wake(grammar)
        return grammar

    def _attend(self) -> None:
        with self._lock:
            woken, self._woken = self._woken, set()
        for grammar in woken:
            grammar.news.set()
            if self._is_closed:
                self._wake(grammar)
            elif grammar.is_idle:
                if not grammar.start.done() or grammar.is_heavy:  # Nobody waits for what it is doing.
                    grammar.evict()
            elif grammar.serving is None and (grammar.queue or not grammar.start.done()):
                self._served.add(grammar)
                grammar.serving = self._loop.create_task(self._serve(grammar))
                grammar.serving.add_done_callback(partial(self._note_unserved, grammar))
        if any(grammar.is_idle for grammar in woken):
            self._supervisor.trim()

    def _note_unserved(self, grammar: Grammar, _: object) -> None:
        grammar.is_quick, grammar.serving = False, None
        self._served.discard(grammar)
        self._wake(grammar)

    async def _serve(self, grammar: Grammar) -> None:
        """The life of one worker."""
        try:
            async with self._supervisor.start_worker(grammar) as worker:
                await self._compile(grammar, worker)
                await self._answer_tasks(grammar, worker)
        except Exception as error:
            self._fail(grammar, error)

    async def _compile(self, grammar: Grammar, worker: Worker) -> None:
        budget = self._budget
        max_bytes = max(budget.total_bytes, budget.worker_bytes)
        assignment = Assignment(
            grammar.recipe,
            budget.compile_seconds,
            budget.mask_seconds,
            budget.worker_bytes,
            budget.bytes_per_sequence,
            max_bytes,
        )
        try:
            start = await self._supervisor.ask(worker, assignment)
        except EOFError:
            raise ValidationError(f"it is too complex: compiling it takes {_TOO_COSTLY}.") from None
        if isinstance(start, str):
            raise ValidationError(start)
        grammar.is_quick = True
        if not grammar.is_heavy:
            worker.let_next_start()
        if not grammar.start.done():
            grammar.start.set_result(start)

    async def _answer_tasks(self, grammar: Grammar, worker: Worker) -> None:
        """Returns once the worker has failed. Copies of a matcher share their lexer, which an error may spoil."""
        known_ids: set[int] = set()
        while True:
            grammar.news.clear()
            if not (batch := _take_batch(grammar.queue)):
                _note_progress(grammar, worker)
                await grammar.news.wait()
                continue
            # A suspect also gets the memory of the other matchers, which are replayed when they are next needed.
            closed_ids = known_ids - ({batch[0].cursor.id} if batch[0].is_suspect else grammar.open_ids)
            known_ids -= closed_ids
            tasks = [self._task(lookahead, is_known=lookahead.cursor.id in known_ids) for lookahead in batch]
            try:
                answers: list[Answer] = await self._supervisor.ask(worker, Batch(tasks, list(closed_ids)))
                for answer in answers:
                    lookahead = batch.popleft()
                    if answer.error is not None:
                        _blame(lookahead, answer)
                        return
                    known_ids.add(lookahead.cursor.id)
                    self._settle(lookahead, answer)
            except EOFError:
                while batch:
                    _blame(batch.pop(), Answer([], error=f"the grammar is too complex: a mask takes {_TOO_COSTLY}."))
                return
            finally:
                grammar.queue.extendleft(reversed(batch))
            _note_progress(grammar, worker)
            num_masks = sum(len(answer.positions) for answer in answers)
            grammar.is_quick = sum(answer.seconds for answer in answers) < QUICK_SECONDS * num_masks

    def _task(self, lookahead: Lookahead, *, is_known: bool) -> Task:
        cursor = lookahead.cursor
        history = None if is_known else cursor.history
        return Task(cursor.id, history, lookahead.token_ids, lookahead.is_draft, self._seconds_for(lookahead))

    def _seconds_for(self, lookahead: Lookahead) -> float:
        earned = self._budget.seconds_per_token * len(lookahead.token_ids)
        return min(lookahead.cursor.seconds + earned, self._budget.mask_seconds)

    def _settle(self, lookahead: Lookahead, answer: Answer) -> None:
        if not lookahead.is_draft:
            lookahead.cursor.seconds = max(self._seconds_for(lookahead) - answer.seconds, 0)
            lookahead.cursor.history += lookahead.token_ids[: len(answer.positions)]
        lookahead.answer.set_result(answer)


async def _wait_for_other_tasks() -> None:
    while others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(others)


def _note_progress(grammar: Grammar, worker: Worker) -> None:
    grammar.is_heavy = False
    worker.let_next_start()


def _take_batch(queue: deque[Lookahead]) -> deque[Lookahead]:
    """A suspect goes alone, so that a second failure is known to be its own."""
    batch: deque[Lookahead] = deque()
    while queue and not (batch and (batch[0].is_suspect or queue[0].is_suspect)):
        if not (lookahead := queue.popleft()).cursor.is_closed:
            batch.append(lookahead)
    return batch


def _blame(lookahead: Lookahead, failure: Answer) -> None:
    """Drafts are never tried again, and never fail their sequence: speculation must change no output."""
    if lookahead.is_suspect or lookahead.is_draft:
        lookahead.cursor.takes_drafts = False
        lookahead.answer.set_result(failure)
    else:
        lookahead.is_suspect = True
        lookahead.cursor.grammar.queue.appendleft(lookahead)
