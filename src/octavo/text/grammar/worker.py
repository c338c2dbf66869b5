"""The programs of the grammar processes: a fork server that indexes the vocabulary, and a worker for each grammar.

llguidance cannot be interrupted. A grammar of a few characters can hold it for hours, fill the memory or overflow the
stack, at any token. So a worker runs under the kernel's limits, and simply dies when it breaks one.
"""

import gc
import os
import pickle
import resource
import signal
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, BinaryIO, NoReturn

from llguidance import LLMatcher

from octavo.core import host
from octavo.core.errors import ValidationError
from octavo.core.process_limits import cpu_limit, reset_signals, set_limit
from octavo.text.grammar.compiler import GrammarCompiler, describe_error
from octavo.text.grammar.masks import allows
from octavo.text.grammar.messages import COMMAND, FORK, HEADER, Answer, Assignment, Batch, Position, Start, Task, frame

STACK_BYTES = 4 << 20
BATCH_SECONDS = 0.01
"""After this long a worker sends the answers that it has, so that their sequences don't wait for the others."""


class Matchers:
    """One grammar, and the place of each sequence in it."""

    def __init__(self, compiler: GrammarCompiler, assignment: Assignment) -> None:
        self._assignment, self._inherited_bytes = assignment, host.data_bytes()
        self._most_matchers = 1
        set_limit(resource.RLIMIT_DATA, self._inherited_bytes + assignment.num_bytes)
        with cpu_limit(assignment.compile_seconds):
            self._first, mask = compiler.compile(assignment.recipe)
        self.start = Start(Position(mask, self._first.is_accepting()), compiler.eos_token_ids)
        self._matchers: dict[int, LLMatcher] = {}

    def answer(self, batch: Batch) -> list[Answer]:
        for matcher_id in batch.closed_ids:
            self._matchers.pop(matcher_id, None)
        answers, end = [], time.monotonic() + BATCH_SECONDS
        for task in batch.tasks:
            answers.append(self._run(task))
            if answers[-1].error is not None or time.monotonic() > end:
                break
        return answers

    def _replay(self, matcher_id: int, history: Sequence[int]) -> None:
        assignment = self._assignment
        matcher = self._matchers[matcher_id] = self._first.deep_copy()
        if len(self._matchers) > self._most_matchers:
            self._most_matchers = len(self._matchers)
            num_bytes = assignment.num_bytes + assignment.bytes_per_sequence * (self._most_matchers - 1)
            set_limit(resource.RLIMIT_DATA, self._inherited_bytes + min(num_bytes, assignment.max_bytes))
        for token_id in history:
            with cpu_limit(assignment.replay_seconds):
                matcher.consume_token(token_id)

    def _run(self, task: Task) -> Answer:
        if task.history is not None:
            self._replay(task.matcher_id, task.history)
        matcher = self._matchers[task.matcher_id]
        positions: list[Position] = []
        began = time.thread_time()
        with cpu_limit(task.seconds):
            matcher = matcher.deep_copy() if task.is_draft else matcher
            for token_id in task.token_ids:
                if positions and not allows(positions[-1].mask, token_id):
                    break
                matcher.consume_token(token_id)
                may_end, mask = matcher.is_accepting(), matcher.compute_bitmask()
                if matcher.is_error():
                    return Answer(positions, error=f"the grammar failed: {describe_error(matcher)}")
                positions.append(Position(mask, may_end))
        return Answer(positions, time.thread_time() - began)


def _work(connection: socket.socket, compiler: GrammarCompiler | ValidationError) -> None:
    stream = connection.makefile("rb")
    connection.sendall(frame(os.getpid()))
    assignment: Assignment = _read(stream)
    set_limit(resource.RLIMIT_STACK, STACK_BYTES)
    set_limit(resource.RLIMIT_CORE, 0)
    try:
        if isinstance(compiler, ValidationError):
            raise compiler
        matchers = Matchers(compiler, assignment)
    except ValidationError as error:
        connection.sendall(frame(str(error)))
        return
    connection.sendall(frame(matchers.start))
    while True:
        connection.sendall(frame(matchers.answer(_read(stream))))


def _read(stream: BinaryIO) -> Any:
    (length,) = HEADER.unpack(stream.read(HEADER.size))
    return pickle.loads(stream.read(length))


def _become_worker(control: socket.socket, descriptor: int, compiler: GrammarCompiler | ValidationError) -> NoReturn:
    try:
        control.close()
        # A panic's message quotes the client's grammar, which must not reach the server's log.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        _work(socket.socket(fileno=descriptor), compiler)
    finally:
        os._exit(0)


def _serve_forks(control: socket.socket, compiler: GrammarCompiler | ValidationError, pids: dict[int, int]) -> None:
    while True:
        command, descriptors, _, _ = socket.recv_fds(control, COMMAND.size, 1)
        if not command:
            return
        number, action = COMMAND.unpack(command)
        if action == FORK:
            with suppress(OSError):  # The pool then finds the worker's socket closed.
                pids[number] = os.fork() or _become_worker(control, descriptors[0], compiler)
            os.close(descriptors[0])
        elif number in pids:
            _end(pids.pop(number))


def _end(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def main(descriptor: int) -> None:
    reset_signals()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it were ignored, the kernel would reap workers unasked.
    compiler: GrammarCompiler | ValidationError
    try:
        compiler = GrammarCompiler(pickle.load(sys.stdin.buffer))
    except ValidationError as error:
        compiler = error
    gc.freeze()  # Or a worker's first collection would copy every page that holds an object.
    pids: dict[int, int] = {}
    try:
        _serve_forks(socket.socket(fileno=descriptor), compiler, pids)
    finally:
        for pid in pids.values():
            _end(pid)
        os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
