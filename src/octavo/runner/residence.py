"""Which weights a rank holds, and whether it holds them and a cache at all.

New weights get a new runner and back end, loaded beside the old. Whatever follows from weights (packing, scales,
recorded steps, graphs) is thus made as at a start, and a load that fails has touched nothing.

`stage` can refuse, and makes no exchange with other ranks. The others cannot refuse, and all ranks get them together.
"""

import logging
from collections.abc import Callable

from octavo.core.cache_layout import CacheLayout
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import StartupError
from octavo.core.memory import format_bytes
from octavo.core.new_weights import NewWeights
from octavo.core.parallelism import SOLE_RANK, Rank
from octavo.core.transfers import Answer, TransferOrder
from octavo.loading.updates import updated_spec
from octavo.runner.runner import Runner

logger = logging.getLogger(__name__)


class Residence:
    def __init__(self, new_runner: Callable[..., Runner], args: EngineArgs, rank: Rank = SOLE_RANK) -> None:
        """`new_runner` may be given a `spec`."""
        self._new_runner = new_runner
        self._args = args
        self._rank = rank
        self._runner: Runner | None = new_runner()
        self._staged: Runner | None = None
        self._has_cache = False
        self.model_info = self._runner.model_info
        self.device_info = self._runner.device_info

    @property
    def runner(self) -> Runner:
        assert self._runner is not None, "the weights are asleep"
        return self._runner

    def load(self, layout: CacheLayout, **limits: int) -> int:
        self._layout = layout
        self._limits = limits
        self._first_bytes = self.runner.load(layout, **limits)
        self._has_cache = True
        return self._first_bytes

    def transfer(self, order: TransferOrder) -> list[Answer]:
        return self.runner.transfer(order) if self._has_cache else order.find_nothing()

    def stage(self, weights: NewWeights | None) -> str:
        """Load new weights, or with None those that `sleep` dropped. Returns why that failed, or an empty string."""
        if self._runner and weights is None:
            return ""
        if self.device_info.is_gpu:  # A card is full, and the cache would be worthless afterwards anyway.
            self._release_cache()
        try:
            served = self._runner.spec if self._runner else self._dropped_spec
            spec = served if weights is None else updated_spec(served, weights, self._args, self._rank)
            spec.check_unchanged()
            self._staged = self._new_runner(spec=spec)
            self._check_fit(self._staged)
            self._check_size(self._staged.read_weights(self._layout))
            spec.check_unchanged()  # A trainer may still have been saving.
        except Exception as error:  # Whatever it is, the old weights are whole.
            self.settle(adopt=False)
            if isinstance(error, StartupError):
                return str(error)
            logger.exception("New weights failed to load")
            return f"{type(error).__name__}: {error}"
        return ""

    def settle(self, adopt: bool) -> None:
        """Replace the weights by the staged ones, if there are any, or let go of those."""
        staged, self._staged = self._staged, None
        if staged and adopt:
            self._drop_runner()
            self._runner = staged
        elif staged:
            staged.close()

    def sleep(self, drops_weights: bool) -> None:
        """A card's weights always go. They come back from their files, which the host's page cache holds."""
        self._release_cache()
        if drops_weights or self.device_info.is_gpu:
            self._drop_runner()

    def wake(self) -> None:
        """With the weights in place, make the rest of what a step needs."""
        if not self._has_cache:
            self.runner.load(self._layout, **self._limits)
            self._has_cache = True

    def close(self) -> None:
        for runner in filter(None, (self._staged, self._runner)):
            runner.close()

    def _release_cache(self) -> None:
        if self._has_cache:
            self.runner.release_cache()
        self._has_cache = False

    def _drop_runner(self) -> None:
        if self._runner:
            self._dropped_spec = self._runner.spec
            self._runner.close()
        self._runner = None
        self._has_cache = False

    def _check_fit(self, runner: Runner) -> None:
        old, new = self.model_info, runner.model_info
        if any(getattr(old, name) != getattr(new, name) for name in ("states", "recurrent_states", "pooling")):
            raise StartupError("The new checkpoint needs another cache, or pools in another way.")
        # A host would not refuse the memory, but kill the process that touches it.
        neighbours = 1 if self._args.distributed_executor_backend == "ray" else self._args.num_ranks
        needed, free = new.weight_bytes * neighbours, runner.device_info.free_memory_bytes
        if self._runner and not self.device_info.is_gpu and needed > free:
            raise StartupError(
                f"The new weights need {format_bytes(needed)} beside the old, and {format_bytes(free)} is free, so "
                "sleep at level 2 first."
            )

    def _check_size(self, loaded_bytes: int) -> None:
        if self.device_info.is_gpu and loaded_bytes > self._first_bytes:
            raise StartupError(
                f"The new weights take {format_bytes(loaded_bytes)}, and the cache leaves them only "
                f"{format_bytes(self._first_bytes)}, so send them in the format that the server started with."
            )
