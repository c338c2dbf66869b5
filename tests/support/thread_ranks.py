"""A split model whose ranks are threads of this process, behind the interface of one `Runner`.

They take turns, changing over at each exchange, since Triton's interpreter is not safe for threads.
"""

import queue
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np

from octavo import LLM, EngineArgs
from octavo.engine.tiers import Tiers
from octavo.runner.runner import Runner
from tests.support.runner_rig import Rig, make_backend

PATIENCE_SECONDS = 500
_TURN = threading.Lock()


def settings_of(layout):
    """Of a layout such as "tp2 pp2 ep"."""
    sizes = dict(re.findall(r"(tp|pp)(\d+)", layout))
    return {
        "tensor_parallel_size": int(sizes.get("tp", 1)),
        "pipeline_parallel_size": int(sizes.get("pp", 1)),
        "enable_expert_parallel": "ep" in layout.split(),
    }


class ThreadCollectives:
    def __init__(self, rank, board, barrier, pipes):
        """The board and the barrier are those of the rank's stage. `pipes` has each rank's inbox."""
        self.size = rank.parallel.tensor
        self.calls = []
        self._rank = rank
        self._board = board
        self._barrier = barrier
        self._pipes = pipes

    def sum(self, buffer):
        first, *others = self._exchange("sum", buffer)
        with np.errstate(all="ignore"):
            _view(buffer)[:] = sum(others, first)

    def gather(self, part, out):
        _view(out)[:] = self._exchange("gather", part)

    def send(self, buffer):
        self.calls.append(("send", tuple(buffer.shape)))
        self._pipes[self._rank.index + self.size].put(_view(buffer).copy())

    def receive(self, buffer):
        sent = self._pipes[self._rank.index].get(timeout=PATIENCE_SECONDS)
        assert sent.shape == tuple(buffer.shape)
        _view(buffer)[:] = sent

    def _exchange(self, kind, buffer):
        self.calls.append((kind, tuple(buffer.shape)))
        self._board[self._rank.tensor] = _view(buffer).copy()
        _TURN.release()
        try:
            self._barrier.wait()
            parts = list(self._board)
            self._barrier.wait()
        finally:
            _TURN.acquire()
        assert len({part.shape for part in parts}) == 1
        return parts


def _view(buffer):
    view = np.asarray(buffer)
    assert view.dtype == np.float32 and view.size and view.flags.c_contiguous
    return view


class ThreadRanks:
    def __init__(self, args, layout, backend="cpu"):
        args = replace(args, **settings_of(layout), **({"backend": "gpu"} if backend == "gpu" else {}))
        parallel = args.parallelism
        self.ranks = parallel.ranks()
        boards = [[None] * parallel.tensor for _ in range(parallel.pipeline)]
        self._barriers = [threading.Barrier(parallel.tensor, timeout=PATIENCE_SECONDS) for _ in boards]
        pipes = [queue.SimpleQueue() for _ in self.ranks]
        self.collectives = [ThreadCollectives(r, boards[r.stage], self._barriers[r.stage], pipes) for r in self.ranks]

        def new_backend():
            """The runner chooses all but the portable ones, by its settings."""
            return make_backend(backend, exact=args.dtype == "float32") if backend in ("numpy", "torch") else None

        self.runners = [
            Runner(args, new_backend(), rank=rank, collectives=collectives)
            for rank, collectives in zip(self.ranks, self.collectives, strict=True)
        ]
        self._pool = ThreadPoolExecutor(parallel.tensor)
        self.model_info, self.device_info = self.runners[0].model_info, self.runners[0].device_info
        assert all(runner.model_info == self.model_info for runner in self.runners)

    def load(self, layout, **limits):
        self.loaded_bytes = [runner.load(layout, **limits) for runner in self.runners]
        return max(self.loaded_bytes)

    def execute(self, plan):
        """Stage after stage, so that a failure leaves no later one waiting."""
        size = self.ranks[0].parallel.tensor
        for first in range(0, len(self.runners), size):
            futures = [self._pool.submit(self._run, runner, plan) for runner in self.runners[first : first + size]]
            errors = [error for future in futures if (error := future.exception())]
            if errors:
                raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))
        result, *others = (future.result() for future in futures)
        assert all([c.token_id for c in other.chunks] == [c.token_id for c in result.chunks] for other in others)
        return result

    def submit(self, plan):
        return SimpleNamespace(result=partial(self.execute, plan))

    def transfer(self, order):
        return [answer for runner in self.runners for answer in runner.transfer(order)]

    def close(self):
        self._pool.shutdown()
        for runner in self.runners:
            runner.close()

    def _run(self, runner, plan):
        try:
            with _TURN:
                return runner.execute(plan)
        except BaseException:
            for barrier in self._barriers:
                barrier.abort()
            raise


class SplitRig(Rig):
    def __init__(self, model, layout, backend="cpu", **options):
        self._layout = layout
        super().__init__(model, backend, **options)

    def make_runner(self, args, backend):
        return ThreadRanks(args, self._layout, backend)


def split_llm(model, *, layout, **settings):
    """Its engine takes the ranks for one runner, except that each answers for its own tiers."""
    num_ranks = EngineArgs("", **settings_of(layout)).num_ranks
    with (
        mock.patch("octavo.executor.in_process.Runner", lambda args, **_: ThreadRanks(args, layout)),
        mock.patch("octavo.engine.startup.Tiers", lambda cache, transfer, _: Tiers(cache, transfer, num_ranks)),
    ):
        return LLM(model, **settings)
