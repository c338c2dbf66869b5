"""Runs steps of one model on one device. It keeps nothing about requests but the last step's tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from octavo.backends.accelerator import Accelerator
from octavo.backends.base import Array, Backend, Batch, Carried, DeviceBatch, StepLimits
from octavo.backends.collectives import Collectives
from octavo.backends.select import create_backend
from octavo.core.cache_layout import CacheLayout
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import StartupError
from octavo.core.parallelism import SOLE_RANK, Rank
from octavo.core.plan import Chunk, StepPlan, StepResult
from octavo.models.base import Model
from octavo.runner.adapter_slots import AdapterSlots, forward_with_adapters, with_slots
from octavo.runner.batching import build_batch
from octavo.runner.overlap import StartedStep
from octavo.runner.rehearsal import rehearsal_plans
from octavo.runner.sampler import Head, Sampler
from octavo.runner.speculation.drafter import Drafter, Forward
from octavo.runner.speculation.specs import DraftingSpec, open_spec
from octavo.runner.speculation.verification import sample_and_verify


class Runner:
    def __init__(
        self,
        args: EngineArgs,
        backend: Backend | None = None,
        *,
        rank: Rank = SOLE_RANK,
        collectives: Collectives | None = None,
    ) -> None:
        """Describe the model and the device, reading no weight. The runner owns its back end, given or chosen.

        The ranks of a split model all report one `model_info`, whose bytes and cache states cover any one of them.
        They must all be loaded with one layout, and given every plan. Those of the last stage return the same tokens,
        and the others an empty result. `collectives` is first used by `load`.
        """
        self._args = args
        self._rank = rank
        self._spec = open_spec(args, rank, collectives)
        self._backend = backend or create_backend(args, self._spec.config.dtype)
        self._accelerator = self._backend if isinstance(self._backend, Accelerator) else None
        self._speculates = args.speculation is not None
        self._latest: StartedStep | None = None
        self._forward: Forward | None = None
        self._model: Model | None = None
        self._adapters: AdapterSlots | None = None
        self._drafter: Drafter | None = None
        self._sampler = Sampler(self._backend, args.logprobs_mode)
        try:
            self.device_info = self._backend.describe()
            self.model_info = self._spec.describe(self._backend.cache_dtype, self.device_info.bfloat16_bits)
        except BaseException:
            self.close()
            raise

    def profile(self, layout: CacheLayout, **limits: int) -> int:
        """On an accelerator: load, run the most demanding steps, and return the bytes in use beside the cache."""
        assert self._accelerator is not None
        loaded_bytes = self.load(replace(layout, num_blocks=1), **limits)
        with _refusing_without_memory("lower --max-num-batched-tokens, --max-num-seqs or --max-model-len"):
            for plan in rehearsal_plans(layout, StepLimits(**limits)):
                self.execute(plan)
        return loaded_bytes + self._accelerator.working_bytes()

    def load(self, layout: CacheLayout, *, max_tokens: int, max_sequences: int, max_context: int) -> int:
        """Load the weights, reserve the cache and prepare the step. Returns the bytes that the weights take."""
        with _refusing_without_memory("free some, lower --kv-cache-memory-bytes or use a smaller model"):
            if self._accelerator and self._forward:  # `profile` has done the rest.
                self._accelerator.resize_cache(layout, max_context)
            else:
                self._load(layout, StepLimits(max_tokens, max_sequences, max_context))
        return self._backend.loaded_bytes()

    def execute(self, plan: StepPlan) -> StepResult:
        return self.submit(plan).result() if plan.chunks else StepResult([])

    def submit(self, plan: StepPlan) -> StartedStep:
        """An accelerator goes on with the step after this returns."""
        may_queue = self._rank.in_last_stage and not self._speculates
        self._latest = StartedStep(self, plan.chunks, self._latest, self._accelerator if may_queue else None)
        return self._latest

    def start(self, chunks: Sequence[Chunk], carried: Carried | None) -> Head:
        assert self._forward is not None, "the runner is not loaded"
        batch = build_batch(chunks)
        if self._adapters:
            batch = self._adapters.prepare(chunks, batch)
        return partial(self._logits, batch, self._forward(replace(batch, carried=carried) if carried else batch))

    def finish(self, chunks: Sequence[Chunk], head: Head) -> StepResult:
        if not self._rank.in_last_stage:
            return StepResult([])
        results = sample_and_verify(self._sampler, chunks, head)
        if self._drafter:
            self._drafter(chunks, results)
        return StepResult(results)

    def close(self) -> None:
        """End the back end's threads and let go of the weights and the cache."""
        self._forward = self._model = self._adapters = self._drafter = self._latest = None
        self._backend.close()

    def _load(self, layout: CacheLayout, limits: StepLimits) -> None:
        backend = self._backend
        model, adapter_map = self._spec.load(backend)
        run = model.forward if adapter_map is None else partial(forward_with_adapters, model)
        cache = backend.allocate_cache(layout)
        forward = self._capture(limits, partial(run, backend, cache))
        if isinstance(self._spec, DraftingSpec):  # A drafter is also fed the token that each sequence has just drawn.
            capture = partial(self._capture, replace(limits, max_tokens=limits.max_tokens + limits.max_sequences))
            self._drafter = self._spec.load_drafter(backend, model, cache, layout, capture)
        self._forward = self._drafter.watch(forward) if self._drafter else forward
        self._model = model
        if adapter_map:
            self._adapters = AdapterSlots(backend, adapter_map, self._args.max_loras)

    def _capture(self, limits: StepLimits, forward: Callable[[DeviceBatch], Array]) -> Forward:
        backend = self._backend
        if self._args.enforce_eager:
            return lambda batch: forward(backend.upload(batch))
        return backend.capture(forward, limits)

    def _logits(self, batch: Batch, hidden: Array, start: int, stop: int) -> Array:
        assert self._model is not None
        ops = self._backend
        if batch.adapter_slots is not None:
            slots = batch.adapter_slots[batch.output_rows[start:stop], None]
            ops = with_slots(ops, ops.from_host(slots.astype(np.float32)))
        return self._model.logits(ops, ops.slice_rows(hidden, start, stop))


@contextmanager
def _refusing_without_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or "out of memory" in str(error):  # A card's comes as one of torch's errors.
            raise StartupError(f"Memory ran out while loading; {remedy}.") from error
        raise
