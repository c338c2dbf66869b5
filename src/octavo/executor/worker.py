"""One rank in a process of its own: a runner that takes pickled orders and gives pickled replies.

An order is the name of a method and its arguments. Nothing heavy is imported until the rank has taken its processors.
"""

import gc
import logging
import os
import pickle
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from octavo.core.cache_layout import CacheLayout
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import DeviceInfo, ModelInfo
from octavo.core.errors import OctavoError, StartupError
from octavo.core.host import bind_to, usable_cores
from octavo.core.plan import StepResult
from octavo.core.processors import binding_is_off, format_list, shares_of_machine
from octavo.core.transfers import Answer, TransferOrder
from octavo.core.version import __version__
from octavo.executor.group import Seat
from octavo.executor.plan_codec import EncodedPlan, PlanDecoder, compact

if TYPE_CHECKING:
    from octavo.executor.transport import Transport
    from octavo.runner.residence import Residence


@dataclass(frozen=True)
class Failure:
    summary: str
    traceback: str
    refusal: OctavoError | None
    """The error itself, if its message is written for users."""


@dataclass(slots=True)
class Reply:
    value: Any = None
    """None in a reply that carries only log records or a failure."""
    failure: Failure | None = None
    records: list[tuple[str, int, str]] = field(default_factory=list)
    """The logger, level and text of what the rank has logged."""
    transfer_answers: list[Answer] = field(default_factory=list)
    """They come from every rank, and whenever they are ready, so nothing waits for them as for a value."""


@dataclass(frozen=True)
class Description:
    model: ModelInfo
    device: DeviceInfo
    process_id: int
    holdings: str
    """For people: its card or its processors."""


class RecordKeeper(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: list[tuple[str, int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append((record.name, record.levelno, self.format(record)))


class Worker:
    _residence: "Residence"
    _seat: Seat

    def __init__(self) -> None:
        self._transport: Transport | None = None
        self._plans = PlanDecoder()
        self._keeper = RecordKeeper()
        self._transfer_answers: list[Answer] = []
        self._has_failed = False
        self._turn: Callable[[], AbstractContextManager[None]] = nullcontext
        logger = logging.getLogger("octavo")
        logger.handlers = [self._keeper]
        logger.propagate = False

    def handle(self, order: bytes) -> bytes | None:
        """A rank that has failed stays, doing nothing, so that its peers do not fail too and hide the cause."""
        if self._has_failed:
            return None
        reply = Reply()
        try:
            method, arguments = pickle.loads(order)
            with self._turn():
                reply.value = getattr(self, method)(*arguments)
        except Exception as error:
            self._has_failed = True
            refusal = error if isinstance(error, OctavoError) else None
            reply.failure = Failure(f"{type(error).__name__}: {error}", traceback.format_exc(), refusal)
        reply.records = self._keeper.records
        self._keeper.records = []
        reply.transfer_answers, self._transfer_answers = self._transfer_answers, []
        return None if reply == Reply() else pickle.dumps(reply, pickle.HIGHEST_PROTOCOL)

    def describe(self, args: EngineArgs, seat: Seat, version: str, log_level: int) -> Description:
        if version != __version__:
            raise StartupError(f"{seat.address} has Octavo {__version__}, not {version}; install one version on all.")
        logging.getLogger("octavo").setLevel(log_level)
        gc.disable()  # Objects made at start-up live on, so the collector need not scan them.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        self._seat = seat
        holdings = _take_processors(seat) if seat.card is None else _take_card(seat.card)
        if seat.rank.parallel.num_devices > 1:
            from octavo.executor.transport import choose_transport

            self._transport = choose_transport(args, seat)
        elif seat.rank.parallel.replicas > 1:
            from octavo.executor.replica_exchange import ReplicaExchange

            exchange = ReplicaExchange(seat)
            self._transport, self._turn = cast("Transport", exchange), exchange.turn
        from octavo.runner.residence import Residence
        from octavo.runner.runner import Runner

        new_runner = partial(Runner, args, rank=seat.rank, collectives=self._transport)
        self._residence = Residence(new_runner, args, seat.rank)
        return Description(self._residence.model_info, self._residence.device_info, os.getpid(), holdings)

    def join(self) -> bool:
        if self._transport:
            self._transport.join()
        return True

    def profile(self, layout: CacheLayout, limits: dict[str, int]) -> int:
        return self._residence.runner.profile(layout, **limits)

    def load(self, layout: CacheLayout, limits: dict[str, int]) -> int:
        loaded_bytes = self._residence.load(layout, **limits)
        collect_garbage_rarely()
        return loaded_bytes

    def submit(self, plan: EncodedPlan) -> None:
        self._residence.runner.submit(self._plans.decode(plan))

    def supply_masks(self, masks: Mapping[int, bytes | None]) -> None:
        self._residence.runner.supply_masks(masks)

    def collect(self) -> StepResult | None:
        result = self._residence.runner.collect()
        return compact(result) if self._seat.rank.reports else None

    def execute(self, plan: EncodedPlan) -> StepResult | None:
        self.submit(plan)
        return self.collect()

    def transfer(self, order: TransferOrder) -> None:
        self._transfer_answers = self._residence.transfer(order)

    def call(self, method: str, arguments: tuple[object, ...]) -> list[Any]:
        """The result comes in a list, since None would be no answer."""
        return [getattr(self._residence, method)(*arguments)]

    def check(self) -> bool:
        return True


def collect_garbage_rarely() -> None:
    """For a process that only runs steps, once it has loaded. A step makes thousands of objects, and frees them all."""
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()


def _take_processors(seat: Seat) -> str:
    """Threads that are made later inherit the binding."""
    threads = max(usable_cores() // seat.num_neighbours, 1)
    holdings = "any processor"
    if not binding_is_off():
        shares = shares_of_machine(seat.num_neighbours)
        own = shares[seat.place]
        taken = set().union(*shares)
        threads = max(len(own) * min(usable_cores(), len(taken)) // sum(map(len, shares)), 1)
        bind_to(own)
        holdings = f"processor{'s' * (len(own) > 1)} {format_list(own)}"
    if not os.environ.get("OCTAVO_NUM_THREADS"):
        os.environ["OCTAVO_NUM_THREADS"] = str(min(threads, seat.max_threads or threads))
    return holdings


def _take_card(card: int) -> str:
    import torch

    torch.cuda.set_device(card)
    return f"GPU {card}"
