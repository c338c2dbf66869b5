"""The contract between the engine and whatever runs its plans."""

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from octavo.core.cache_layout import CacheLayout
from octavo.core.engine_info import DeviceInfo, ModelInfo
from octavo.core.plan import StepPlan, StepResult
from octavo.core.transfers import Answer, TransferOrder


class Executor(Protocol):
    """Plans run whole and in the order of submission, so a plan may rely on what an earlier one writes."""

    @property
    def model_info(self) -> ModelInfo:
        """Known before `load`, as `device_info` is."""

    @property
    def device_info(self) -> DeviceInfo: ...

    @property
    def max_steps_in_flight(self) -> int:
        """How many plans the engine should submit, if it has the work, before it collects the first."""

    def profile(self, layout: CacheLayout, *, max_tokens: int, max_sequences: int, max_context: int) -> int:
        """On GPUs, before `load`: read the weights, and return the most bytes that any needs beside the cache."""

    def load(self, layout: CacheLayout, *, max_tokens: int, max_sequences: int, max_context: int) -> int:
        """Read the weights and reserve the cache, for steps within these limits. Returns the weights' bytes."""

    def submit(self, plan: StepPlan) -> None:
        """Queue a plan, without waiting for it."""

    def supply_masks(self, masks: Mapping[int, bytes | None]) -> None:
        """Before the next `submit`, for the latest plan's `late_masks`. A chunk that gets none is drawn without."""

    def collect(self) -> StepResult:
        """Wait for the result of the oldest plan not yet collected."""

    def transfer(self, order: TransferOrder) -> list[Answer]:
        """Give every rank the order, after the plans so far. Returns those of their answers that have come."""

    def call(self, method: str, *arguments: object) -> list[Any]:
        """Call a method of each rank's `Residence`, with no plan in flight, and return their results."""

    def close(self) -> None: ...


@runtime_checkable
class Local(Protocol):
    """An executor whose runner is in this process."""

    def execute(self, plan: StepPlan) -> StepResult:
        """Run a plan on the caller's thread, while none is in flight."""


@runtime_checkable
class Remote(Protocol):
    """An executor whose ranks are other processes. They work by themselves, and can fail between steps."""

    def begin_profile(self, layout: CacheLayout, *, max_tokens: int, max_sequences: int, max_context: int) -> None:
        """Start on what `profile` will ask for."""

    def begin_load(self, layout: CacheLayout, *, max_tokens: int, max_sequences: int, max_context: int) -> None:
        """Start on what `load` will ask for."""

    def check(self) -> None:
        """Wait for a sign of life from every rank, or raise `EngineDeadError`."""
