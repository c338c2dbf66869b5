"""The executor for ranks in other processes. Every rank gets every plan, and one of the last stage answers."""

import logging
import pickle
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from octavo.core import environment, host
from octavo.core.cache_layout import CacheLayout
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import DeviceInfo, ModelInfo
from octavo.core.errors import EngineDeadError, StartupError
from octavo.core.plan import StepPlan, StepResult
from octavo.core.transfers import Answer, TransferOrder
from octavo.core.version import __version__
from octavo.executor.group import LOOPBACK, RankGroup, RankLostError, Seat
from octavo.executor.plan_codec import PlanEncoder
from octavo.executor.worker import Description, Failure, Reply

logger = logging.getLogger(__name__)

_LONGEST_WAIT_SECONDS = 3600.0
_REMINDER_SECONDS = 120.0
_BLAME_SECONDS = 2.0
"""A rank that loses a peer may report its broken connection before the peer's end is noticed."""


class DistributedExecutor:
    """To start it: `begin_describing`, `describe`, set the two infos, `begin_joining` and `join`."""

    model_info: ModelInfo
    device_info: DeviceInfo

    def __init__(self, args: EngineArgs, group: RankGroup, logged: set[str]) -> None:
        """`logged` has the messages that are in the log already, since all ranks tend to say the same."""
        overlaps = args.overlaps(on_gpu=group.seats[0].card is not None)
        self.max_steps_in_flight = 2 if overlaps else args.pipeline_parallel_size
        self._args = args
        self._group = group
        self._logged = logged
        self._everyone = range(len(group.seats))
        self._reporter = next(seat.rank.index for seat in group.seats if seat.rank.reports)
        self._plans = PlanEncoder(patience=4 * self.max_steps_in_flight, max_adapters=2 * args.max_loras)
        self._answers: list[deque[Any]] = [deque() for _ in self._everyone]
        self._transfer_answers: list[Answer] = []
        self._is_profiling = self._is_loading = False
        self._num_in_flight = 0
        self._num_unasked = 0
        """The latest plans in flight, whose results the ranks have not been told to read."""
        self._process_ids: dict[int, int] = {}
        self._error_type: type[StartupError | EngineDeadError] = StartupError
        self._slow_seconds = environment.number("VLLM_ENGINE_ITERATION_TIMEOUT_S")
        self._frozen_seconds = environment.number("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS")

    def begin_describing(self) -> None:
        level = logging.getLogger("octavo").getEffectiveLevel()
        for index, seat in enumerate(self._group.seats):
            self._order([index], "describe", self._args, seat, __version__, level)

    def describe(self) -> list[Description]:
        descriptions: list[Description] = self._gather()
        for index, description in enumerate(descriptions):
            self._process_ids[index] = description.process_id
            logger.info("Started %s, with %s.", self._name(index), description.holdings)
        return descriptions

    def begin_joining(self) -> None:
        """Have the ranks connect, and try each kind of exchange once."""
        self._order(self._everyone, "join")

    def join(self) -> None:
        seconds = self._args.distributed_timeout_seconds
        if silent := self._wait(dict.fromkeys(self._everyone, 1), seconds):
            cause = self._name_stopped() or explain_hung_start(self._group.seats)
            raise StartupError(
                f"The ranks' first exchange did not finish in {seconds} s (--distributed-timeout-seconds), with no "
                f"answer from {self._names(silent)}: {cause}."
            )
        self._gather()

    def begin_profile(self, layout: CacheLayout, **limits: int) -> None:
        if not self._is_profiling:
            self._is_profiling = True
            self._order(self._everyone, "profile", layout, limits)

    def profile(self, layout: CacheLayout, **limits: int) -> int:
        self.begin_profile(layout, **limits)
        return int(max(self._gather()))

    def begin_load(self, layout: CacheLayout, **limits: int) -> None:
        if not self._is_loading:
            self._is_loading = True
            self._order(self._everyone, "load", layout, limits)

    def load(self, layout: CacheLayout, **limits: int) -> int:
        """Returns the bytes of the fullest rank's weights."""
        self.begin_load(layout, **limits)
        loaded_bytes: int = max(self._gather())
        self._error_type = EngineDeadError
        return loaded_bytes

    def submit(self, plan: StepPlan) -> None:
        """A rank waits for its card when it reads a result, so it is asked for one only once it has the next plan."""
        is_read_later = self._is_queued_on_cards or bool(plan.late_masks)
        self._order(self._everyone, "submit" if is_read_later else "execute", self._plans.encode(plan))
        self._num_in_flight += 1
        self._num_unasked += is_read_later

    def supply_masks(self, masks: Mapping[int, bytes | None]) -> None:
        self._order(self._everyone, "supply_masks", masks)
        if not self._is_queued_on_cards:
            self._ask_for_result()

    def collect(self) -> StepResult:
        if self._num_unasked == self._num_in_flight:
            self._ask_for_result()
        self._await_progress({self._reporter: 1})
        self._num_in_flight -= 1
        result: StepResult = self._answers[self._reporter].popleft()
        return result

    def check(self) -> None:
        self._order(self._everyone, "check")
        num_owed = self._num_in_flight - self._num_unasked
        self._await_progress(dict.fromkeys(self._everyone, 1) | {self._reporter: num_owed + 1})
        for answers in self._answers:
            answers.pop()

    def transfer(self, order: TransferOrder) -> list[Answer]:
        self._order(self._everyone, "transfer", order)
        if order.wait_seconds:
            self.check()
        answers, self._transfer_answers = self._transfer_answers, []
        return answers

    def call(self, method: str, *arguments: object) -> list[Any]:
        self._order(self._everyone, "call", method, arguments)
        return [result for (result,) in self._gather()]

    def close(self) -> None:
        self._group.close()

    @property
    def _is_queued_on_cards(self) -> bool:
        return self.device_info.is_gpu and self._args.overlaps(on_gpu=True)

    def _ask_for_result(self) -> None:
        self._order(self._everyone, "collect")
        self._num_unasked -= 1

    def _order(self, indices: Sequence[int], method: str, *arguments: object) -> None:
        order = pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL)
        for index in indices:
            self._group.send(index, order)

    def _gather(self) -> list[Any]:
        """There is no limit, as a download may take hours, but the log says whom the start is waiting for."""
        while silent := self._wait(dict.fromkeys(self._everyone, 1), _REMINDER_SECONDS):
            cause = self._name_stopped()
            logger.info("Still waiting for %s%s.", self._names(silent), f": {cause}" if cause else " to load")
        return [answers.popleft() for answers in self._answers]

    def _await_progress(self, counts: dict[int, int]) -> None:
        patience = min(self._slow_seconds, self._frozen_seconds)
        if silent := self._wait(counts, patience):
            logger.warning("%s", self._describe_silence(silent, patience))
            if silent := self._wait(counts, self._frozen_seconds - patience):
                raise EngineDeadError(self._describe_silence(silent, self._frozen_seconds))

    def _wait(self, counts: dict[int, int], seconds: float) -> list[int]:
        """Until each of these ranks has so many answers ready. Returns those that are short when time is up."""
        deadline = time.monotonic() + seconds
        while silent := [index for index, count in counts.items() if len(self._answers[index]) < count]:
            if (left := deadline - time.monotonic()) <= 0:
                break
            if heard := self._receive(min(left, _LONGEST_WAIT_SECONDS)):
                index, reply = heard
                if reply.failure:
                    self._fail(index, reply.failure)
                if reply.value is not None:
                    self._answers[index].append(reply.value)
        return silent

    def _receive(self, seconds: float) -> tuple[int, Reply] | None:
        try:
            heard = self._group.receive(seconds)
        except RankLostError as lost:
            raise self._error_type(f"The process of {self._name(lost.index)} {lost.how}.") from None
        if heard is None:
            return None
        reply: Reply = pickle.loads(heard[1])
        self._transfer_answers += reply.transfer_answers
        for name, level, text in reply.records:
            if text not in self._logged:
                self._logged.add(text)
                logging.getLogger(name).log(level, "%s", text)
        return heard[0], reply

    def _fail(self, index: int, failure: Failure) -> NoReturn:
        if failure.refusal:
            raise failure.refusal
        self._order(self._everyone, "check")  # Ray tells of a rank's end only in answer to an order.
        deadline = time.monotonic() + _BLAME_SECONDS
        while len(self._everyone) > 1 and (left := deadline - time.monotonic()) > 0:
            self._receive(left)
        logger.error("The traceback of %s:\n%s", self._name(index), failure.traceback.rstrip())
        cause = RuntimeError(failure.traceback)
        raise self._error_type(f"There was an error in {self._name(index)}: {failure.summary}") from cause

    def _describe_silence(self, silent: Sequence[int], seconds: float) -> str:
        cause = self._name_stopped() or "a rank is frozen or cut off, or the step is very slow"
        return f"There has been no answer from {self._names(silent)} for {seconds:g} s: {cause}."

    def _name_stopped(self) -> str | None:
        seats = self._group.seats
        local = {index: pid for index, pid in self._process_ids.items() if seats[index].address == LOOPBACK}
        stopped = [index for index, pid in local.items() if host.is_stopped(pid)]
        return f"a signal or a debugger has stopped {self._names(stopped)}" if stopped else None

    def _names(self, indices: Sequence[int]) -> str:
        return " and ".join(map(self._name, indices))

    def _name(self, index: int) -> str:
        seat = self._group.seats[index]
        name = f"rank {index}" + f" of replica {seat.replica}" * (self._args.data_parallel_size > 1)
        where = [f"pid {self._process_ids[index]}"] if index in self._process_ids else []
        where += [f"on {seat.address}"] * (seat.address != LOOPBACK)
        return f"{name} ({' '.join(where)})" if where else name


def explain_hung_start(seats: Sequence[Seat]) -> str:
    """The likely cause when ranks do not connect."""
    on_cards = seats[0].card is not None
    if len(addresses := sorted({seat.address for seat in seats})) > 1:
        return (
            f"most likely a firewall stands between {', '.join(addresses)}, or the ranks chose the wrong network; "
            f"open all TCP ports between them, or name the interface in {'NCCL' if on_cards else 'GLOO'}_SOCKET_IFNAME"
        )
    if on_cards:
        return (
            "most likely ACS or the IOMMU diverts the traffic between the GPUs; turn those off, or set "
            "NCCL_P2P_DISABLE=1 (NCCL_DEBUG=INFO shows where it stops)"
        )
    if seats[0].shared_memory is not None:
        return "they meet in shared memory, so most likely the machine is swapping or overloaded"
    return "most likely a firewall drops connections on loopback, or the machine is swapping; check both"
