"""What `LLMEngine` and `AsyncLLM` share: a loaded model, as one engine for each data-parallel replica.

Replicas live and die together, since a server that lost one would go on quietly at a part of its speed.
"""

import asyncio
import itertools
import random
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, TypeVar, cast

from octavo.api.adapters import Adapters
from octavo.api.beam_search import BeamRequest
from octavo.api.control import Control
from octavo.api.engine_process.choice import wants_own_process
from octavo.api.engine_thread import EngineThread, Submitted
from octavo.api.intake import CheckedRequest, Intake
from octavo.api.pooling_intake import CheckedBatch, CheckedInput, PoolingIntake
from octavo.api.pooling_request import PoolingRequest
from octavo.api.request import Request
from octavo.api.startup import on_chosen_processors, read_small_files
from octavo.api.trainer_link import TrainerLink
from octavo.compat.model_config import ModelSummary
from octavo.compat.tokenizer import ScriptTokenizer
from octavo.core.adapter import Adapter
from octavo.core.beam_params import BeamSampling
from octavo.core.checks import wrong
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import EngineStats
from octavo.core.errors import EngineDeadError, ValidationError
from octavo.core.lora_request import LoRARequest
from octavo.core.processors import chosen_processors
from octavo.engine.engine import Engine
from octavo.engine.startup import start_engines
from octavo.text.grammar.pool import GrammarPool

T = TypeVar("T")
U = TypeVar("U")

LOAD_TOLERANCE = 1 / 8
"""A replica counts as busier only beyond this much more load, or a full server would lose hits over one sequence."""


class Replicas:
    """Any thread may use it. Dropping it, or the end of the program, shuts the engine down."""

    def __init__(self, args: EngineArgs) -> None:
        self.generation_defaults, self._tokenizer, config = read_small_files(args)
        with on_chosen_processors(has_ranks=args.is_distributed):
            process = None
            if wants_own_process(args):
                from octavo.api.engine_process.front import EngineProcess

                process = EngineProcess(args)
            self._engines = process.engines if process else start_engines(args)
            self._threads = [EngineThread(engine) for engine in self._engines]
        self._finalizer = weakref.finalize(self, _stop, self._threads)
        self.stopped: Future[None] = Future()
        """Done once any replica has ended, and the readers of all have been told."""
        self.stopped.set_running_or_notify_cancel()
        for thread in self._threads:
            thread.stopped.add_done_callback(partial(_end_together, self._threads, thread, self.stopped))
        self.step_logs = [thread.step_log for thread in self._threads]
        self.info = self._engines[0].info
        self.model_config = ModelSummary.of(args, self.info, config)
        open_pool = process.open_grammars if process else GrammarPool
        self.intake = Intake(args, self.info, self._tokenizer, self.generation_defaults, open_pool)
        self.pooling_intake = PoolingIntake(self.intake, self.info)
        # A step that ran on the caller's thread would leave the processors that the engine is bound to.
        self._may_run_here = self._engines[0].can_run_at_once and not chosen_processors()
        self.adapters = Adapters(args, self.info.model)
        self.control = Control(self, args)
        self.trainer = TrainerLink(self.control, args, self.info.model)
        self._seeds = random.Random(args.seed)
        self._sequence_ids = itertools.count()
        self._stream_interval = args.stream_interval
        self._next_replica = 0
        self._choosing = threading.Lock()

    @property
    def errored(self) -> bool:
        return self._death() is not None

    def check_health(self) -> None:
        if error := self._death():
            raise error

    def stats(self) -> EngineStats:
        return EngineStats.total(self.replica_stats())

    def replica_stats(self) -> list[EngineStats]:
        return [thread.stats for thread in self._threads]

    def count_prefilled_tokens(self) -> int:
        return sum(thread.count_prefilled_tokens() for thread in self._threads)

    def get_tokenizer(self) -> ScriptTokenizer:
        return cast(ScriptTokenizer, self.intake.require_tokenizer("prompt"))

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read an adapter ahead of its first request, or raise `ValidationError`."""
        self.adapters.add(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        """Forget an adapter, and say whether there was one. Requests that have begun keep it to their ends."""
        return self.adapters.remove(lora_id)

    def list_loras(self) -> set[int]:
        return self.adapters.ids()

    def choose_seed(self, checked: CheckedRequest) -> int:
        """Requests without a seed draw theirs in the order of these calls."""
        if checked.params.seed is not None:
            return checked.params.seed
        # Greedy requests draw nothing, so they don't shift the seeds of the others.
        return self._seeds.getrandbits(64) if checked.rule.temperature else 0

    def create(
        self,
        request_id: str,
        checked: CheckedRequest,
        notify: Callable[[], object],
        loop: asyncio.AbstractEventLoop | None = None,
        *,
        job_id: Hashable | None = None,
        seed: int | None = None,
    ) -> Request:
        """Without a `job_id` the request is a job of its own. A `seed` comes from `choose_seed`."""
        if not isinstance(request_id, str):
            raise wrong("request_id", "a string", request_id)
        sequence_ids = list(itertools.islice(self._sequence_ids, checked.params.n))
        is_search = isinstance(checked.params, BeamSampling)
        kind: Callable[..., Request] = partial(BeamRequest, more_ids=self._sequence_ids) if is_search else Request
        return kind(
            request_id,
            checked,
            sequence_ids=sequence_ids,
            job_id=object() if job_id is None else job_id,
            seed=self.choose_seed(checked) if seed is None else seed,
            tokenizer=self._tokenizer,
            vocabulary=self.intake.vocabulary,
            notify=notify,
            loop=loop,
            stream_interval=self._stream_interval,
        )

    def create_pooling(
        self,
        request_id: str,
        batch: CheckedBatch,
        inputs: Sequence[CheckedInput],
        notify: Callable[[], object],
        job_id: Hashable,
        adapter: Adapter | None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> PoolingRequest:
        """For some of a batch's inputs."""
        return PoolingRequest(
            request_id, batch, inputs, self._sequence_ids, job_id=job_id, adapter=adapter, notify=notify, loop=loop
        )

    def run_here(self, request: PoolingRequest) -> bool:
        """Run it on this thread, if the engine is idle and one step will do. That saves two hand-offs."""
        return self._may_run_here and self._threads[0].run_here(request)

    def submit(self, requests: Sequence[Submitted[Any]]) -> None:
        """A request's samples stay together, so that they share their prompt."""
        if len(self._threads) == 1:
            for request in requests:
                request.replica = 0
            self._threads[0].submit(requests)
            return
        with self._choosing:
            loads = [thread.count_open_sequences() for thread in self._threads]
            for request in requests:
                if any(request.request_id in thread for thread in self._threads):
                    raise ValidationError(f"A request with the id {request.request_id!r} is running.", "request_id")
                if request.replica is None:
                    cached = [engine.count_cached_tokens(request.sequences[0]) for engine in self._engines]
                    request.replica = choose_replica(loads, cached, self._next_replica)
                    self._next_replica = request.replica + 1
                loads[request.replica] += len(request.sequences)
            for index, thread in enumerate(self._threads):
                if own := [request for request in requests if request.replica == index]:
                    thread.submit(own)

    def read(self, request: Submitted[T]) -> T | None:
        """The request's next output, if one is due. What the engine gave before it died is read before the error."""
        error = self._death()
        output = request.read()
        if request.finished:
            self.release([request])
        elif error is not None:
            if output is None:
                raise error
            request.notify()
        return output

    def release(self, requests: Iterable[Submitted[Any]]) -> None:
        requests = list(requests)
        for thread in self._threads:
            thread.release(requests)

    def abort(self, request_id: str) -> None:
        for thread in self._threads:
            thread.abort(request_id)

    def reset_prefix_cache(self, recompute_running: bool = False) -> Future[bool]:
        return self.ask(lambda engine: engine.reset_prefix_cache(recompute_running), all)

    def reset_encoder_cache(self) -> Future[None]:
        return self.ask(lambda engine: engine.reset_encoder_cache(), lambda _: None)

    def has_work(self) -> Future[bool]:
        return self.ask(lambda engine: engine.has_work, any)

    def pause(self, *, freeze: bool) -> Future[list[str]]:
        return _joined([thread.pause(freeze=freeze) for thread in self._threads], lambda ids: list(chain(*ids)))

    def resume(self) -> Future[None]:
        return _joined([thread.resume() for thread in self._threads], lambda _: None)

    @property
    def is_paused(self) -> bool:
        return all(thread.is_paused for thread in self._threads)

    def shutdown(self) -> None:
        self._finalizer()
        self.intake.close()
        self.control.spool.close()

    def _death(self) -> EngineDeadError | None:
        return next(filter(None, (thread.death() for thread in self._threads)), None)

    def ask(self, question: Callable[[Engine], T], combine: Callable[[list[T]], U]) -> Future[U]:
        return _joined([thread.ask(question) for thread in self._threads], combine)


def choose_replica(loads: Sequence[int], cached_tokens: Sequence[int], turn: int) -> int:
    """Of the least busy, the one with the most of the prompt in its cache. Equals take turns, from `turn` on."""
    limit = min(loads) * (1 + LOAD_TOLERANCE)
    return min(
        (index for index, load in enumerate(loads) if load <= limit),
        key=lambda index: (-cached_tokens[index], loads[index], (index - turn) % len(loads)),
    )


def _stop(threads: Sequence[EngineThread]) -> None:
    for thread in threads:
        thread.stop()


def _end_together(threads: Sequence[EngineThread], first: EngineThread, stopped: Future[None], _: object) -> None:
    for thread in threads:
        if thread is not first:
            thread.end_with(str(first.death()))
    with suppress(InvalidStateError):  # The others come here too.
        stopped.set_result(None)


def _joined(parts: Sequence[Future[T]], combine: Callable[[list[T]], U]) -> Future[U]:
    """Done once all the parts are, or with the first error."""
    whole: Future[U] = Future()
    whole.set_running_or_notify_cancel()
    lock = threading.Lock()

    def settle(part: Future[T]) -> None:
        with lock:
            if whole.done():
                return
            if error := part.exception():
                whole.set_exception(error)
            elif all(one.done() and not one.exception() for one in parts):
                whole.set_result(combine([one.result() for one in parts]))

    for part in parts:
        part.add_done_callback(settle)
    return whole
