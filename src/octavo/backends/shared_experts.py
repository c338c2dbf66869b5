"""Routed experts that are dealt among data-parallel replicas, as DeepSeek is served across devices.

Each replica attends to its own sequences, over its own cache. At a layer of experts it sends its rows to the replicas
that hold their experts, and adds up the answers in the replicas' order. A row's bits therefore don't depend on which
replica has it, or on what the others are doing.

All replicas take part in each exchange, so passes run in rounds. A replica with no pass of its own stands in: it goes
through the layers of experts with no rows, and only answers. If the others replay a graph, it replays its own on
padding instead, as NCCL requires. `executor/lockstep.py` arranges the rounds.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from octavo.backends.base import Backend, Buffer, Floats, Stack

MODEL_PASS = 0
MIXED_ROWS = 2048
"""The rows of all replicas go through the experts about this many at a time, which bounds their memory."""


class ExpertExchange(Protocol):
    """One replica's end."""

    @property
    def size(self) -> int:
        """The replicas."""

    @property
    def most_rows(self) -> int | None:
        """Those of the replica that has the most in this round. None outside of any, as while a step is captured."""

    @property
    def replays(self) -> bool:
        """Whether all who have a pass in this round can replay a graph. Then every replica does, or else none."""

    def round(self, number: int, num_rows: int, *, can_replay: bool = False) -> AbstractContextManager[None]:
        """Wait until all replicas are ready to run or stand in for the pass of this number."""

    def stand_in_with(self, answer: Callable[[int], None]) -> None:
        """It is given a pass's number. It runs within `round` or on another thread, but never beside other work."""

    def gather(self, part: Buffer, out: Buffer) -> None:
        """As `Collectives` has it, across the replicas."""

    def all_to_all(self, rows: Buffer, out: Buffer, counts: Sequence[int], out_counts: Sequence[int]) -> None:
        """Each replica in turn is sent so many of `rows`, and fills so many rows of `out`."""


@dataclass(frozen=True, eq=False)
class SharedExperts:
    """One replica's part of a layer."""

    gate_up: Stack
    down: Stack
    bounds: tuple[int, ...]
    """Replica r holds the experts from bounds[r] to before bounds[r + 1]."""
    first: int
    hidden_size: int
    top_k: int
    pass_number: int
    """`MODEL_PASS`, or else the layer is an MTP layer, and is a pass by itself."""

    def round_if_alone(self, exchange: ExpertExchange, num_rows: int) -> AbstractContextManager[None]:
        is_alone = self.pass_number != MODEL_PASS and exchange.most_rows is None
        return exchange.round(self.pass_number, num_rows) if is_alone else nullcontext()


def mix_on_host(
    backend: Backend, x: Floats, routes: Floats, experts: SharedExperts, exchange: ExpertExchange
) -> Floats:
    """`mix_shared_experts` where the host can read the routes, so a row goes only to the replicas that it needs."""
    width = x.shape[1]
    owners = np.searchsorted(experts.bounds, routes[:, : experts.top_k], side="right") - 1
    wanted = [np.flatnonzero((owners == replica).any(axis=1)) for replica in range(exchange.size)]
    counts, ones = np.array([len(rows) for rows in wanted]), [1] * exchange.size
    asked_counts = np.empty_like(counts)
    questions = np.hstack([x, routes])[np.concatenate(wanted)]
    answers = np.empty((len(questions), width), np.float32)
    with experts.round_if_alone(exchange, len(x)):
        exchange.all_to_all(counts, asked_counts, ones, ones)
        asked = np.empty((asked_counts.sum(), questions.shape[1]), np.float32)
        exchange.all_to_all(questions, asked, counts.tolist(), asked_counts.tolist())
        mixed = np.empty((len(asked), width), np.float32)
        for start in range(0, len(asked), MIXED_ROWS):
            rows = slice(start, start + MIXED_ROWS)
            inputs = (backend.from_host(np.ascontiguousarray(part)) for part in np.hsplit(asked[rows], [width]))
            own = backend.mix_experts(
                next(inputs), next(inputs), experts.gate_up, experts.down, first_expert=experts.first
            )
            mixed[rows] = backend.to_host(own)
        exchange.all_to_all(mixed, answers, asked_counts.tolist(), counts.tolist())
    out = np.zeros_like(x)
    with np.errstate(all="ignore"):
        for own_rows, term in zip(wanted, np.split(answers, counts.cumsum()[:-1]), strict=True):
            out[own_rows] += term
    return out
