"""The engine: sequences go in, and each step is schedule, execute, update. One thread at a time may call it.

An executor may ask for several steps in flight. `step` then tops them up, and waits only for the oldest. A plan that
depends on that one's drafts is made before the wait, and submitted right after it.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

from octavo.core.engine_info import EngineInfo, EngineStats, StepSummary
from octavo.core.errors import EngineDeadError, ValidationError
from octavo.core.new_weights import NewWeights
from octavo.core.sequence import SequenceRequest, SequenceUpdate, from_bare_tokens
from octavo.engine.encoder_scheduler import EncoderScheduler
from octavo.engine.scheduler import Scheduler, Step
from octavo.engine.tiers import Tiers
from octavo.engine.tower_queue import check_spans
from octavo.executor.base import Executor, Local, Remote


class Engine:
    def __init__(self, info: EngineInfo, scheduler: Scheduler, executor: Executor, tiers: Tiers | None = None) -> None:
        self.info = info
        self.last_step = StepSummary()
        self.has_remote_ranks = isinstance(executor, Remote)
        self._scheduler = scheduler
        self._executor = executor
        self._tiers = tiers
        self._max_in_flight = 1 if info.model.pooling else executor.max_steps_in_flight  # See pooling.py.
        self.can_run_at_once = isinstance(scheduler, EncoderScheduler) and isinstance(executor, Local)
        self._in_flight: deque[Step | None] = deque()
        """Oldest first. None stands for a step whose result is no longer wanted."""
        self._closed = self._has_lost_ranks = False
        self._is_suspended = False
        """From `sleep` or `stage_weights` until `wake`. Sequences stay queued meanwhile."""

    @property
    def has_work(self) -> bool:
        return not self._is_suspended and (self._scheduler.has_work or bool(self._in_flight))

    def add(self, request: SequenceRequest) -> None:
        """Queue a sequence. One that could never finish is refused, since it would hold up all behind it."""
        self._check_open()
        num_prompt, context = len(request.prompt_token_ids), self.info.max_model_len
        if not 0 < num_prompt <= context:
            raise ValidationError(f"The prompt has {num_prompt} tokens, but must have 1 to {context}.", "prompt")
        if not 0 <= request.max_tokens <= context - num_prompt:
            raise ValidationError(
                f"max_tokens is {request.max_tokens}, but the context leaves 0 to {context - num_prompt}.", "max_tokens"
            )
        if request.sequence_id in self._scheduler:
            raise ValidationError(f"Sequence {request.sequence_id} is already in the engine.", "sequence_id")
        if request.tile_spans:
            check_spans(request, self.info.model.vision, self.info.model.why_no_vision)
        self._scheduler.add(request)

    def abort(self, sequence_id: int) -> None:
        """Drop a sequence and free its blocks, with no further update. An unknown id is ignored."""
        self._scheduler.remove(sequence_id)

    def on_late_masks(self, callback: Callable[[], object]) -> None:
        """Have it called, on any thread, when a slow grammar answers. That ends a stall."""
        self._scheduler.held.on_ready = callback

    def step(self) -> list[SequenceUpdate]:
        """If the executor raises, or Ctrl-C interrupts it, the sequences stay queued and are recomputed later."""
        bare_tokens: list[int] = []
        updates = self.step_compactly(bare_tokens)
        return from_bare_tokens(bare_tokens) + updates if bare_tokens else updates

    def step_compactly(self, bare_tokens: list[int]) -> list[SequenceUpdate]:
        """`step`, for a caller that sends the updates on. Those with nothing but a token may go to `bare_tokens`."""
        self._check_open()
        self.last_step = StepSummary()
        if updates := self._scheduler.update_held():
            return updates
        try:
            unsettled = self._submit_steps()
            if not self._in_flight:
                self.last_step.is_stalled = not (self._tiers and self._tiers.wait())
                return []
            step = self._in_flight.popleft()
            result = self._executor.collect()
            if unsettled:
                self._scheduler.settle(unsettled, result)
                self._submit(unsettled)
        except BaseException as error:
            self._has_lost_ranks = isinstance(error, EngineDeadError)
            self._discard_plans()
            raise
        if step is None:
            return []
        self.last_step.num_tokens = step.num_tokens
        updates = self._scheduler.update(step, result, bare_tokens)
        if self._in_flight and (following := self._in_flight[0]) and following.plan.late_masks:
            self._executor.supply_masks(self._scheduler.find_late_masks(following))
        if self._tiers:
            if not self.has_work:
                self._scheduler.cache.begin_step()  # It publishes the last step's snapshots.
            self._tiers.save(len(self._in_flight))
        return updates

    def run_at_once(self, requests: Sequence[SequenceRequest]) -> list[SequenceUpdate] | None:
        """An idle encoder's step for checked sequences that need just one, or None if they are to be queued.

        It changes no state, not even `stats`, so unlike `step` it may be interrupted anywhere.
        """
        scheduler = cast(EncoderScheduler, self._scheduler)
        is_free = self.can_run_at_once and not (self._closed or self._is_suspended or self.has_work)
        if not is_free or not (plan := scheduler.plan_at_once(requests)):
            return None
        results = cast(Local, self._executor).execute(plan).chunks
        pairs = zip(requests, results, strict=True)
        return [SequenceUpdate(one.sequence_id, finish_reason="stop", pooled=[result.pooled]) for one, result in pairs]

    def hold(self) -> int:
        """Run no step until the next `step`. Returns how many have ended unseen, as they can in another process."""
        return 0

    def check_ranks(self) -> None:
        """For idle times, when no step would show that a rank has died or frozen."""
        if isinstance(self._executor, Remote):
            self._has_lost_ranks = True
            self._executor.check()
            self._has_lost_ranks = False

    def count_cached_tokens(self, request: SequenceRequest) -> int:
        """How much of the prompt the cache has just now. This only looks keys up, so any thread may call it."""
        return self._scheduler.count_cached_tokens(request)

    def stats(self) -> EngineStats:
        stats = self._scheduler.stats()
        return replace(stats, restored_tokens=self._tiers.num_restored_tokens) if self._tiers else stats

    def reset_prefix_cache(self, recompute_running: bool = False) -> bool:
        """Forget every cached prefix. Running sequences make it do nothing and return False, or else start again."""
        if recompute_running:
            self._discard_plans()
        return self._scheduler.reset_prefix_cache()

    def reset_encoder_cache(self) -> None:
        self._scheduler.reset_encoder_cache()

    def stage_weights(self, weights: NewWeights | None) -> str:
        """Load new weights beside the old, or with None those that `sleep` dropped. Returns why that failed, if so."""
        self._is_suspended = True
        if self._in_flight or self.info.device.is_gpu:  # A card gives its cache up to make room.
            self._forget_cache()
        return next(filter(None, self._executor.call("stage", weights)), "")

    def settle_weights(self, *, adopt: bool, are_new: bool) -> None:
        """Serve the staged weights, or drop them."""
        self._executor.call("settle", adopt)
        if adopt and are_new:
            self.note_new_weights()

    def note_new_weights(self) -> None:
        """Nothing that the old ones computed may be used again, so open sequences are recomputed too."""
        self._forget_cache()

    def sleep(self, drops_weights: bool) -> None:
        self._is_suspended = True
        self._forget_cache()
        self._executor.call("sleep", drops_weights)

    def wake(self) -> None:
        """Go on, once the weights are in place."""
        self._executor.call("wake")
        self._is_suspended = False

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            if self._tiers and not self._has_lost_ranks:
                with suppress(EngineDeadError):
                    self._tiers.flush()
            self._executor.close()

    def _submit_steps(self) -> Step | None:
        """Returns a step that is planned, but has to be settled first."""
        if self._tiers:
            self._tiers.poll()
        while len(self._in_flight) < self._max_in_flight:
            step = self._scheduler.schedule()
            if step.started_ids:
                self.last_step.started_ids = [*self.last_step.started_ids, *step.started_ids]
            if step.provisional:
                return step
            if not (step.sequences or step.repeated or step.plan.tower):
                break
            self._submit(step)
        return None

    def _submit(self, step: Step) -> None:
        if self._tiers:
            self._tiers.precede_plan()
        rows = [chunk.end - chunk.start + len(chunk.drafts) for chunk in step.plan.chunks]
        step.num_tokens = len(step.repeated) + sum(rows)
        self._executor.submit(step.plan)
        self._in_flight.append(step)

    def _discard_plans(self) -> None:
        self._in_flight = deque([None] * len(self._in_flight))
        self._scheduler.discard_plans()

    def _forget_cache(self) -> None:
        while self._in_flight:
            self._in_flight.popleft()
            self._executor.collect()
        self._scheduler.discard_plans()
        if self._tiers:
            self._tiers.flush()

    def _check_open(self) -> None:
        if self._closed:
            raise EngineDeadError("The engine has been shut down.")
