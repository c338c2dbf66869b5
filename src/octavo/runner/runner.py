"""Runs steps of one model on one device. It keeps nothing about requests: each plan is complete in itself."""

from collections.abc import Callable
from functools import partial

from octavo.backends.base import Array, Backend, Batch, StepLimits
from octavo.backends.select import create_backend
from octavo.core.cache_layout import CacheLayout
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import StartupError
from octavo.core.plan import StepPlan, StepResult
from octavo.runner.batching import build_batch
from octavo.runner.model_spec import ModelSpec
from octavo.runner.sampler import Sampler


class Runner:
    def __init__(self, args: EngineArgs, backend: Backend | None = None) -> None:
        """Describe the model and the device, reading no weight. The runner owns its back end, given or chosen."""
        self._args = args
        self._spec = ModelSpec(args)
        self._backend = backend or create_backend(args)
        self._forward: Callable[[Batch], Array] | None = None
        self._sampler: Sampler | None = None
        try:
            self.model_info = self._spec.describe(self._backend.cache_dtype)
            self.device_info = self._backend.describe()
        except BaseException:
            self.close()
            raise

    def load(self, layout: CacheLayout, *, max_tokens: int, max_sequences: int, max_context: int) -> int:
        """Load the weights, reserve the cache and prepare the step. Returns the bytes that the weights take."""
        backend = self._backend
        try:
            model = self._spec.load(backend)
            forward = partial(model.forward, backend, backend.allocate_cache(layout))
            if self._args.enforce_eager:
                self._forward = lambda batch: forward(backend.upload(batch))
            else:
                self._forward = backend.capture(forward, StepLimits(max_tokens, max_sequences, max_context))
        except MemoryError as error:
            raise StartupError(
                "Memory ran out while loading; free some, lower --kv-cache-memory-bytes or use a smaller model."
            ) from error
        self._sampler = Sampler(backend, model, self._args.logprobs_mode)
        return backend.loaded_bytes()

    def execute(self, plan: StepPlan) -> StepResult:
        assert self._forward is not None and self._sampler is not None, "the runner is not loaded"
        if not plan.chunks:
            return StepResult([])
        hidden = self._forward(build_batch(plan.chunks))
        return StepResult(self._sampler(plan.chunks, hidden))

    def close(self) -> None:
        """End the back end's threads and let go of the weights and the cache."""
        self._forward = self._sampler = None
        self._backend.close()
