"""The set of models: finds the one that a request names, and carries out the policy's decisions on the event loop."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import partial
from typing import Any, cast

from octavo.api.offload import off_loop
from octavo.core.errors import EngineDeadError, SettingError
from octavo.core.lora_request import LoRARequest
from octavo.core.pooling import PoolingInfo
from octavo.server.args import ModelSettings
from octavo.server.errors import ApiError, unavailable
from octavo.server.extensions import start_traces
from octavo.server.model_set.member import Member
from octavo.server.model_set.metrics import SetMetrics
from octavo.server.model_set.policy import Policy
from octavo.server.model_set.sizing import divide, memory_budget
from octavo.server.service import Service
from octavo.server.telemetry.logs import IgnoredLog

logger = logging.getLogger(__name__)

_STOPPING = "The server is shutting down."


class ModelSet:
    def __init__(self, listed: Sequence[ModelSettings], memory_share: float | None) -> None:
        """Reads every model's config, and loads none. A wrong flag stops the start; a model's bad files do not."""
        self.args = args = listed[0].args
        self.members = [Member(settings) for settings in listed]
        self.device = self.members[0].device
        budget_bytes = memory_budget(args, self.device, memory_share)
        idle_seconds = math.inf if args.idle_unload_seconds is None else args.idle_unload_seconds
        self.policy = Policy(budget_bytes, args.max_loaded_models or len(listed), idle_seconds)
        self._measure_all()
        if self.device.backend == "cpu":
            from octavo.backends.cpu.library import load_library

            with contextlib.closing(load_library()) as library:
                library.share_cores()
        has_metrics = not all(settings.engine_args.disable_log_stats for settings in listed)
        self.metrics = SetMetrics(self.members) if has_metrics else None
        self.traces = start_traces(args, model_name="")  # For its middleware. Each model reports its own spans.
        self.ignored = IgnoredLog()
        self.created = int(time.time())
        self.changing_adapters = asyncio.Lock()
        self.num_requests = 0
        """Open ones, be they waiting for their model or not."""
        self.failed = False
        self._drained = asyncio.Event()
        self._asked = asyncio.Event()
        self._ending = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        # A GPU's cache is sized by measuring the card's memory, which another load would disturb.
        self._loading = asyncio.Semaphore(1 if self.device.is_gpu else len(listed))

    @property
    def model_names(self) -> list[str]:
        return [name for member in self.members for name in member.names]

    @property
    def adapters(self) -> dict[str, LoRARequest]:
        return {name: lora for member in self.members for name, lora in member.adapters.items()}

    @property
    def pooling(self) -> PoolingInfo | None:
        """None if any model may generate."""
        return self.members[0].pooling if all(member.pooling for member in self.members) else None

    @property
    def takes_pictures(self) -> bool:
        return any(member.footprint and member.footprint.model.vision for member in self.members)

    @property
    def services(self) -> list[Service]:
        """Of the models that are loaded and whose engines live."""
        loaded = (member.service for member in self.members if member.state == "loaded")
        return [service for service in loaded if service and not service.llm.errored]

    @property
    def is_stopping(self) -> bool:
        return self._asked.is_set() or self._ending.is_set()

    def find(self, name: str) -> Member | None:
        return next((member for member in self.members if name in member.names or name in member.adapters), None)

    async def acquire(self, member: Member, check: Callable[[], None]) -> Service:
        """Wait for the model, which then stays until `release`. `check` may refuse as soon as its config is known."""
        if self.is_stopping:
            raise unavailable(_STOPPING)
        if member.num_waiting >= (limit := member.settings.args.max_num_queued_reqs):
            raise unavailable(f"The queue is full (--max-num-queued-reqs is {limit}); try again later.")
        self.num_requests += 1
        try:
            if member.footprint:
                check()
            if not member.has_files:
                await self._fetch(member)
                check()
            await self._wait_for_turn(member)
        except BaseException:
            self._count_out()
            raise
        if member.service is None:  # Its engine died in the moment between.
            self.release(member)
            raise member.failure()
        return member.service

    def release(self, member: Member) -> None:
        if member.num_open == 1 and member.service and member.service.queue.num_jobs:
            self._start(self._release_when_empty(member, member.service))  # A response runs in the background.
            return
        self._count_out()
        member.finish_request(time.monotonic())
        self._decide()

    def ask_to_stop(self) -> None:
        (self._ending if self._asked.is_set() else self._asked).set()

    async def run_until_stopped(self) -> None:
        draining = asyncio.create_task(self._drain())
        await self._ending.wait()
        draining.cancel()
        for member in self.members:
            if member.fetching:
                member.fetching.cancel()
            _fail(member.take_waiting(), partial(unavailable, _STOPPING))
            if member.service:
                member.service.lifecycle.end()
                await member.service.abort_all()

    @property
    def is_loading(self) -> bool:
        return any(member.fetching or member.state == "loading" for member in self.members)

    def close(self) -> None:
        """Once the event loop has ended."""
        for service in filter(None, (member.service for member in self.members)):
            service.llm.shutdown()
            service.close()
        if self.traces:
            self.traces.close()

    def _measure_all(self) -> None:
        for member in self.members:
            try:
                member.measure(self.policy.budget_bytes)
            except SettingError as error:
                raise SettingError(f"{member.name}: {error}") from None
            except Exception as error:
                if member is self.members[-1] and not any(one.footprint for one in self.members):
                    raise
                member.note_failure(error)
        self._divide_budget()

    def _divide_budget(self) -> None:
        known = {member: member.footprint for member in self.members if member.footprint}
        parts = divide(list(known.values()), self.policy.budget_bytes, self.policy.max_loaded)
        for member, part in zip(known, parts, strict=True):
            if member.state == "unloaded":
                member.num_bytes = part

    async def _fetch(self, member: Member) -> None:
        """A model asks for room only once its files are here, so that no download keeps another model out."""

        async def fetch() -> None:
            try:
                await off_loop(member.measure, self.policy.budget_bytes, download=True)
                member.has_files = True
                self._divide_budget()
            except Exception as error:
                member.note_failure(error)
            member.fetching = None

        member.fetching = member.fetching or asyncio.create_task(fetch())
        member.num_awaiting_files += 1
        try:
            await asyncio.wait([member.fetching])
        finally:
            member.num_awaiting_files -= 1
        if self._ending.is_set():
            raise unavailable(_STOPPING)
        if not member.has_files:
            raise member.failure()

    async def _wait_for_turn(self, member: Member) -> None:
        ticket: asyncio.Future[ApiError | None] = asyncio.get_running_loop().create_future()
        member.waiting[ticket] = time.monotonic()
        self._decide()
        try:
            refusal = ticket.result() if ticket.done() else await asyncio.shield(ticket)
        except asyncio.CancelledError:
            member.waiting.pop(ticket, None)
            if ticket.done() and ticket.result() is None:
                member.finish_request(time.monotonic())
            self._decide()
            raise
        if refusal:
            raise refusal

    def _decide(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._ending.is_set():
            return
        for member in self.members:
            llm = member.service.llm if member.service and member.state == "loaded" else None
            member.is_pinned = llm is not None and llm.is_altered
        decision = self.policy.decide(self.members, now := time.monotonic())
        for ticket in decision.admit:
            cast(asyncio.Future[None], ticket).set_result(None)
        _fail(decision.refuse, self._no_room)
        for member in cast(list[Member], decision.load):
            self._start(self._host(member))
        for member in cast(list[Member], decision.unload):
            cast(Service, member.service).lifecycle.end()
        if decision.again_at < math.inf:
            self._timer = asyncio.get_running_loop().call_later(decision.again_at - now, self._decide)

    async def _host(self, member: Member) -> None:
        """One stay of a model in memory, from its load to its unloading."""
        try:
            async with self._loading:
                await member.load()
        except Exception as error:
            member.note_failure(error)
            _fail(member.take_waiting(), member.failure)
        else:
            await self._serve(member, cast(Service, member.service))
        if not self._ending.is_set():
            member.state = "unloading"
            await member.unload()
            member.state = "unloaded"
            self._divide_budget()
            self._decide()

    async def _serve(self, member: Member, service: Service) -> None:
        member.finish_load(time.monotonic())
        self._decide()
        await service.run_until_stopped(label=f"{member.name}: ")
        try:
            await service.llm.check_health()
        except EngineDeadError as error:
            member.note_failure(error)
        # A frozen step never gives its memory back, and a new load would not have the weights that a trainer sent.
        if service.lifecycle.froze or (service.llm.errored and service.llm.is_altered):
            self.failed = True
            self._ending.set()

    async def _release_when_empty(self, member: Member, service: Service) -> None:
        await service.queue.empty.wait()
        self.release(member)

    async def _drain(self) -> None:
        await self._asked.wait()
        if (seconds := self.args.shutdown_timeout) and self.num_requests:
            logger.info("Giving %d requests %g s to finish; a second signal ends them.", self.num_requests, seconds)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._drained.wait(), seconds)
        self._ending.set()

    def _count_out(self) -> None:
        self.num_requests -= 1
        if self.is_stopping and not self.num_requests:
            self._drained.set()

    def _no_room(self) -> ApiError:
        pinned = ", ".join(member.name for member in self.members if member.is_pinned)
        return unavailable(
            f"There is no room for this model beside {pinned}, which cannot be unloaded while it is paused or asleep, "
            "or once its weights have been changed; raise --max-loaded-models or --memory-budget."
        )

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)


def _fail(tickets: Iterable[object], error: Callable[[], ApiError]) -> None:
    for ticket in tickets:
        cast(asyncio.Future[ApiError], ticket).set_result(error())
