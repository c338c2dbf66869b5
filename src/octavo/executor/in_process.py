"""The executor for one device: a runner in this process, on the caller's thread."""

from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any

from octavo.core.cache_layout import CacheLayout
from octavo.core.engine_args import EngineArgs
from octavo.core.plan import StepPlan, StepResult
from octavo.core.transfers import Answer, TransferOrder
from octavo.runner.residence import Residence
from octavo.runner.runner import Runner


class InProcessExecutor:
    def __init__(self, args: EngineArgs) -> None:
        self._residence = Residence(partial(Runner, args), args)
        self._plans: deque[StepPlan] = deque()
        """Without overlap, a plan runs when it is collected."""
        self.model_info = self._residence.model_info
        self.device_info = self._residence.device_info
        # On a CPU the thread that plans is the one that computes, so planning ahead would only delay results.
        self.max_steps_in_flight = 2 if self.device_info.is_gpu and args.overlaps(on_gpu=True) else 1

    def profile(self, layout: CacheLayout, **limits: int) -> int:
        return self._residence.runner.profile(layout, **limits)

    def load(self, layout: CacheLayout, *, max_tokens: int, max_sequences: int, max_context: int) -> int:
        return self._residence.load(layout, max_tokens=max_tokens, max_sequences=max_sequences, max_context=max_context)

    def submit(self, plan: StepPlan) -> None:
        if self.max_steps_in_flight > 1:
            self._residence.runner.submit(plan)
        else:
            self._plans.append(plan)

    def supply_masks(self, masks: Mapping[int, bytes | None]) -> None:
        self._residence.runner.supply_masks(masks)

    def collect(self) -> StepResult:
        return (
            self._residence.runner.execute(self._plans.popleft()) if self._plans else self._residence.runner.collect()
        )

    def execute(self, plan: StepPlan) -> StepResult:
        return self._residence.runner.execute(plan)

    def transfer(self, order: TransferOrder) -> list[Answer]:
        return self._residence.transfer(order)

    def call(self, method: str, *arguments: object) -> list[Any]:
        return [getattr(self._residence, method)(*arguments)]

    def close(self) -> None:
        self._plans.clear()
        self._residence.close()
