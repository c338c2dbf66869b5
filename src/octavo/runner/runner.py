"""Runs steps of one model on one device. What it keeps about requests is only a cache of what plans have said.

A step may be submitted before the last one is collected. On an accelerator, tokens are drawn on the device and go from
there into the next step's batch (see device_sampler.py). Elsewhere a step is sampled as late as it can be. On either, a
step that lacks some grammars' masks runs its pass at once, and is sampled when they have come.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import numpy as np

from octavo.backends.accelerator import Accelerator
from octavo.backends.base import Array, Backend, Batch, Cache, Collectives, DeviceBatch, StepLimits
from octavo.backends.select import create_backend
from octavo.backends.shared_experts import ExpertExchange, SharedExperts
from octavo.core.cache_layout import CacheLayout
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import StartupError
from octavo.core.parallelism import SOLE_RANK, Rank
from octavo.core.pictures import tower_piece_flops, tower_step_flops
from octavo.core.plan import Chunk, StepPlan, StepResult
from octavo.core.transfers import Answer, Load, TransferOrder
from octavo.loading.draft_specs import MtpSpec, open_spec
from octavo.loading.eagle_spec import EagleSpec
from octavo.loading.model_spec import ModelSpec
from octavo.loading.with_draft import SpecWithDraft
from octavo.models.base import Model, MtpModel
from octavo.models.eagle3 import Eagle3
from octavo.models.layers.decoder import DenseModel
from octavo.models.layers.heads import PoolingModel
from octavo.models.ops import Ops
from octavo.runner.adapter_heads import AdapterHeads
from octavo.runner.adapter_slots import AdapterSlots
from octavo.runner.batching import build_batch, fill_in, repeat_rows, spell_out, with_last_tokens
from octavo.runner.device_sampler import DeviceSampler, QueuedStep
from octavo.runner.pictures import Pictures
from octavo.runner.pooler import Pooler, pooling_profile
from octavo.runner.profiling import profiling_steps, profiling_tiles
from octavo.runner.sampler import Head, Sampler
from octavo.runner.shared_experts import in_rounds
from octavo.runner.speculation import Drafter, DraftModel, EagleDrafter, Forward, MtpDrafter, sample_and_verify
from octavo.runner.stage import Stage
from octavo.runner.tier_setup import check_tiers, open_transfers
from octavo.runner.transfers import Transfers


@dataclass(slots=True)
class _Step:
    chunks: Sequence[Chunk]
    """On an accelerator, the batch's repeated rows come before them."""
    batch: Batch | None = None
    head: Head | None = None
    """Set until it is sampled."""
    num_spelt_out: int = 0
    """The first chunks, which stand for the plan's repeated rows."""
    previous: "_Step | None" = None
    """Set until it is sampled, or for as long as it awaits the drafter."""
    awaits_drafter: bool = False
    """On an accelerator: whether the drafter has yet to follow it, from its tokens on the host."""
    queued: QueuedStep | None = None
    """Its draws, on an accelerator."""
    result: StepResult = field(default_factory=lambda: StepResult([]))
    """Empty until it is read, and for good if sampling failed."""


class Runner:
    def __init__(
        self,
        args: EngineArgs,
        backend: Backend | None = None,
        *,
        rank: Rank = SOLE_RANK,
        collectives: Collectives | None = None,
        spec: ModelSpec | None = None,
    ) -> None:
        """Describe the model and the device, reading no weight. The runner owns its back end, given or chosen.

        The ranks of a split model all report one `model_info`, whose bytes and cache states cover any one of them.
        They must all be loaded with one layout, and given every plan. Those of the last stage return the same tokens,
        and the others an empty result. `collectives` is first used by `load`.
        """
        check_tiers(args)
        self._args = args
        self._rank = rank
        self._collectives = collectives
        self._spec = spec or open_spec(args, rank)
        self._backend = backend or create_backend(args, self._spec.activation_dtype)
        self._accelerator = self._backend if isinstance(self._backend, Accelerator) else None
        self._in_flight: deque[_Step] = deque()
        self._latest: _Step | None = None
        self._model: Model | None = None
        self._draft_model: Model | None = None
        self._forward: Forward | None = None
        self._stage: Stage | None = None
        self._shared_experts: list[SharedExperts] = []
        self._adapters: AdapterSlots | None = None
        self._drafter: Drafter | None = None
        self._pooler: Pooler | None = None
        self._pictures: Pictures | None = None
        self._cache: Cache = None
        self._transfers: Transfers | None = None
        self._sampler = Sampler(self._backend, args.logprobs_mode)
        self._device_sampler: DeviceSampler | None = None
        try:
            self.device_info = self._backend.describe()
            self.model_info = self._spec.describe(self._backend.cache_dtype, self.device_info.bfloat16_bits)
        except BaseException:
            self.close()
            raise

    @property
    def spec(self) -> ModelSpec:
        return self._spec

    def read_weights(self, layout: CacheLayout) -> int:
        """The first half of `load`, which makes no exchange with other ranks. Returns the bytes that they take."""
        backend = self._backend
        if self._model is None:
            with _refusing_without_memory("free some, or use a smaller model"):
                self._model, weights = self._spec.load(backend)
                self._shared_experts = list(weights.shared_experts.values())
                if self._args.enable_lora:
                    self._adapters = AdapterSlots(backend, weights, self._args.max_loras)
                if isinstance(self._spec, SpecWithDraft) and self._spec.runs_draft:
                    self._draft_model = self._spec.load_draft(backend, layout, self._model)
        return backend.loaded_bytes()

    def release_cache(self) -> None:
        """Let go of all but the weights, with no step in flight. `load` makes it again."""
        self._close_transfers()
        self._forward = self._stage = self._drafter = self._pooler = self._latest = self._device_sampler = None
        self._pictures = None
        if self._accelerator:
            self._accelerator.release_cache()

    def profile(self, layout: CacheLayout, **limits: int) -> int:
        """On an accelerator: load, run the most demanding steps, and return the bytes in use beside the cache."""
        assert self._accelerator is not None
        self._accelerator.begin_profile()
        slots = replace(layout.slots, count=min(layout.slots.count, 1))
        loaded_bytes = self.load(replace(layout, num_blocks=1, slots=slots), **limits)
        with _refusing_without_memory("lower --max-num-batched-tokens, --max-num-seqs or --max-model-len"):
            plans = profiling_steps(layout, StepLimits(**limits))
            for plan in pooling_profile(plans, self.model_info.pooling) if self.model_info.pooling else plans:
                self.execute(plan)
            if self.model_info.vision:
                step_flops = tower_step_flops(limits["max_tokens"], self.model_info.num_active_parameters)
                piece_flops = tower_piece_flops(step_flops)
                for plan in profiling_tiles(self.model_info.vision, limits["max_context"], piece_flops):
                    self.execute(plan)
        return loaded_bytes + self._accelerator.working_bytes()

    def load(self, layout: CacheLayout, *, max_tokens: int, max_sequences: int, max_context: int) -> int:
        """Load the weights, reserve the cache and prepare the step. Returns the bytes that the weights take."""
        with _refusing_without_memory("free some, lower --kv-cache-memory-bytes or use a smaller model"):
            if self._accelerator and self._forward:  # `profile` has done the rest.
                self._accelerator.resize_cache(layout, max_context)
            else:
                self._load(layout, StepLimits(max_tokens, max_sequences, max_context))
        if self._transfers:  # They were for the profiling run's cache.
            self._transfers.close()
        if not self.model_info.is_encoder:
            self._transfers = open_transfers(self._args, self._rank, self._spec, self._backend, self._cache, layout)
        return self._backend.loaded_bytes()

    def execute(self, plan: StepPlan) -> StepResult:
        if not (plan.chunks or plan.repeated or plan.tower):
            return StepResult([])
        if self._pooler:
            return self._pooler(plan.chunks)
        self.submit(plan)
        return self.collect()

    def submit(self, plan: StepPlan) -> None:
        """Start a step. An accelerator goes on with it after this returns."""
        assert self._forward is not None, "the runner is not loaded"
        chunks: Sequence[Chunk] = plan.chunks
        if self._pooler:
            self._in_flight.append(_Step(chunks, result=self._pooler(chunks)))
            return
        if self._pictures and plan.tower:
            self._pictures.run(plan.tower)
        if not (chunks or plan.repeated):
            assert self._stage is not None
            self._stage.keep_pace()
            self._in_flight.append(_Step(chunks))
            return
        previous = self._latest or _Step(())
        self._sample(previous)  # This step overwrites the rows that its head reads.
        if previous.awaits_drafter:  # It goes first.
            self._result(previous)
        if plan.repeated or any(chunk.awaited is not None or chunk.last_tokens for chunk in chunks):
            chunks = list(map(with_last_tokens, chunks))
            if not self._accelerator:
                chunks = spell_out(plan.repeated, chunks, previous.chunks, previous.result)
        batch = build_batch(chunks, lists_tables=self._accelerator is not None) if chunks else None
        if plan.repeated and self._accelerator:
            batch = repeat_rows(cast(Batch, previous.batch), plan.repeated, plan.grown, batch)
        assert batch is not None
        if self._pictures:
            batch = self._pictures.prepare(chunks, batch)
        if self._adapters:
            batch = self._adapters.prepare(chunks, batch)
        if previous.queued:
            batch.carried = previous.queued.carry_into(chunks, batch)
        head = partial(self._logits, batch, self._forward(batch))
        self._latest = step = _Step(chunks, batch, head, len(chunks) - len(plan.chunks), previous)
        if self._accelerator and not plan.late_masks:
            self._sample(step)
        self._in_flight.append(step)  # Last, since nobody collects a step whose submission has failed.

    def supply_masks(self, masks: Mapping[int, bytes | None]) -> None:
        """Those of the latest plan's `late_masks`, by their chunks' indices."""
        assert self._latest is not None
        for index, mask in masks.items():
            self._latest.chunks[self._latest.num_spelt_out + index].mask = mask
        if self._accelerator:
            self._sample(self._latest)

    def collect(self) -> StepResult:
        """The result of the oldest step that has not been collected."""
        return self._result(self._in_flight.popleft())

    def transfer(self, order: TransferOrder) -> list[Answer]:
        if self._drafter and self._latest and any(isinstance(read, Load) for read in order.reads):
            self._result(self._latest)  # Or the drafter might yet write to a block that is now to be loaded.
        return self._transfers(order) if self._transfers else order.find_nothing()

    def close(self) -> None:
        """End the back end's threads and let go of the weights and the cache."""
        self._close_transfers()
        self._forward = self._stage = self._adapters = self._drafter = self._pooler = self._latest = None
        self._device_sampler = self._pictures = None
        self._model = self._draft_model = None
        self._in_flight.clear()
        self._shared_experts = []
        self._backend.close()

    def _close_transfers(self) -> None:
        if self._transfers:
            self._transfers.close()
        self._transfers = self._cache = None

    def _sample(self, step: _Step) -> None:
        head, previous, drafter = step.head, step.previous or _Step(()), self._drafter
        if head is None:
            return
        step.head = step.previous = None
        if not self._rank.in_last_stage:
            return
        if self._device_sampler is None:
            results = sample_and_verify(self._sampler, step.chunks, head)
            if drafter:
                drafter(step.chunks, results, None)
            step.result = StepResult(results)
            return
        batch, read_previous = cast(Batch, step.batch), partial(self._result, previous)
        step.queued = self._device_sampler.queue(step.chunks, batch, head, previous.queued, read_previous)
        if drafter and any(chunk.drafts or chunk.draft_order for chunk in step.chunks):
            step.previous, step.awaits_drafter = previous, True
        elif drafter:
            drafter.keep_up(step.chunks, batch, step.queued.drawn(batch))

    def _result(self, step: _Step) -> StepResult:
        self._sample(step)
        if step.queued is not None and not step.result.entries:
            step.result = step.queued.read()
        if step.awaits_drafter:
            self._draft(step)
        return step.result

    def _draft(self, step: _Step) -> None:
        """On an accelerator, once the step's tokens have been read."""
        assert self._drafter and self._device_sampler and step.previous
        previous, step.previous, step.awaits_drafter = step.previous, None, False
        chunks = [chunk if chunk.awaited is None else fill_in(chunk, self._result(previous)) for chunk in step.chunks]
        self._drafter(chunks, step.result.chunks, self._device_sampler.penalise_guesses)

    def _load(self, layout: CacheLayout, limits: StepLimits) -> None:
        backend = self._backend
        self.read_weights(layout)
        model = cast(Model, self._model)
        ops = Ops(backend, self._rank, self._collectives, adapters=self._args.enable_lora)
        feature_layers = self._spec.feature_layers if isinstance(self._spec, EagleSpec) else ()
        self._stage = Stage(model, ops, self._rank, feature_layers)
        self._cache = cache = backend.allocate_cache(layout)
        forward = self._capture(limits, partial(self._stage.forward, cache))
        if self._shared_experts:
            forward = in_rounds(forward, backend, self._shared_experts, cast(ExpertExchange, self._collectives))
        self._drafter = self._make_drafter(model, cache, limits)
        self._forward = self._drafter.watch(forward) if self._drafter else forward
        if self._accelerator:
            sizes = {"max_sequences": limits.max_sequences, "vocab_size": self.model_info.vocab_size}
            self._device_sampler = DeviceSampler(self._accelerator, self._args.logprobs_mode, **sizes)
        if vision := self.model_info.vision:
            tower = cast(DenseModel[Any], model).tower if self._rank.stage == 0 else None
            self._pictures = Pictures(backend, vision, tower, Ops(backend, self._rank, self._collectives))
        if isinstance(model, PoolingModel):
            head = self._stage.logits if model.head else None
            self._pooler = Pooler(backend, forward, head, self._adapters, AdapterHeads(backend, ops, model.head))

    def _make_drafter(self, model: Model, cache: Cache, limits: StepLimits) -> Drafter | None:
        """None on a rank that has no part in drafting. Drafts are made without adapters."""
        backend = self._backend
        spec = self._spec
        if isinstance(spec, MtpSpec) and self._rank.in_last_stage:
            return MtpDrafter(backend, cast(MtpModel, model), Ops(backend, self._rank, self._collectives), cache)
        if isinstance(self._draft_model, Eagle3):
            return EagleDrafter(backend, self._draft_model, Ops(backend, self._rank, self._collectives), cache)
        if self._draft_model is not None:
            draft = Stage(self._draft_model, Ops(backend))
            # A draft model is also fed the token that each sequence has just drawn.
            limits = replace(limits, max_tokens=limits.max_tokens + limits.max_sequences)
            return DraftModel(backend, draft, self._capture(limits, partial(draft.forward, cache)))
        return None

    def _capture(self, limits: StepLimits, forward: Callable[[DeviceBatch], Array]) -> Forward:
        backend = self._backend
        if self._args.enforce_eager:
            return lambda batch: forward(backend.upload(batch))
        return backend.capture(forward, limits)

    def _logits(self, batch: Batch, hidden: Array, start: int, stop: int) -> Array:
        assert self._stage is not None
        slots = None
        if batch.adapter_slots is not None:
            slots = self._backend.from_host(batch.adapter_slots[batch.output_rows[start:stop], None].astype(np.float32))
        return self._stage.logits(self._backend.slice_rows(hidden, start, stop), slots)


@contextmanager
def _refusing_without_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or "out of memory" in str(error):  # A card's comes as one of torch's errors.
            raise StartupError(f"Memory ran out while loading; {remedy}.") from error
        raise
