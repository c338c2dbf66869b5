"""Runs steps of one model on one device. It keeps nothing about requests: each plan is complete in itself."""

from collections.abc import Callable
from functools import partial

import numpy as np

from octavo.backends.base import Array, Backend, Batch, StepLimits
from octavo.backends.collectives import Collectives
from octavo.backends.select import create_backend
from octavo.core.cache_layout import CacheLayout
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import StartupError
from octavo.core.parallelism import SOLE_RANK, Rank
from octavo.core.plan import StepPlan, StepResult
from octavo.models.base import Model
from octavo.runner.adapter_slots import AdapterSlots, forward_with_adapters, with_slots
from octavo.runner.batching import build_batch
from octavo.runner.model_spec import ModelSpec
from octavo.runner.sampler import Sampler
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
        They must all be loaded with one layout, and given every plan. Those of the last stage return the same result,
        and the others an empty one. `collectives` is first used by `load`.
        """
        self._args = args
        self._rank = rank
        self._spec = ModelSpec(args, rank, collectives)
        self._backend = backend or create_backend(args)
        self._forward: Callable[[Batch], Array] | None = None
        self._model: Model | None = None
        self._adapters: AdapterSlots | None = None
        self._sampler = Sampler(self._backend, args.logprobs_mode)
        try:
            self.device_info = self._backend.describe()
            self.model_info = self._spec.describe(self._backend.cache_dtype, self.device_info.bfloat16_bits)
        except BaseException:
            self.close()
            raise

    def load(self, layout: CacheLayout, *, max_tokens: int, max_sequences: int, max_context: int) -> int:
        """Load the weights, reserve the cache and prepare the step. Returns the bytes that the weights take."""
        backend = self._backend
        try:
            model, adapter_map = self._spec.load(backend)
            run = model.forward if adapter_map is None else partial(forward_with_adapters, model)
            forward = partial(run, backend, backend.allocate_cache(layout))
            if self._args.enforce_eager:
                self._forward = lambda batch: forward(backend.upload(batch))
            else:
                self._forward = backend.capture(forward, StepLimits(max_tokens, max_sequences, max_context))
        except MemoryError as error:
            raise StartupError(
                "Memory ran out while loading; free some, lower --kv-cache-memory-bytes or use a smaller model."
            ) from error
        self._model = model
        if adapter_map:
            self._adapters = AdapterSlots(backend, adapter_map, self._args.max_loras)
        return backend.loaded_bytes()

    def execute(self, plan: StepPlan) -> StepResult:
        assert self._forward is not None, "the runner is not loaded"
        if not plan.chunks:
            return StepResult([])
        batch = build_batch(plan.chunks)
        if self._adapters:
            batch = self._adapters.prepare(plan.chunks, batch)
        hidden = self._forward(batch)
        if not self._rank.in_last_stage:
            return StepResult([])
        return StepResult(sample_and_verify(self._sampler, plan.chunks, partial(self._logits, batch, hidden)))

    def close(self) -> None:
        """End the back end's threads and let go of the weights and the cache."""
        self._forward = self._model = self._adapters = None
        self._backend.close()

    def _logits(self, batch: Batch, hidden: Array, start: int, stop: int) -> Array:
        assert self._model is not None
        ops = self._backend
        if batch.adapter_slots is not None:
            slots = batch.adapter_slots[batch.output_rows[start:stop], None]
            ops = with_slots(ops, ops.from_host(slots.astype(np.float32)))
        return self._model.logits(ops, ops.slice_rows(hidden, start, stop))
