"""The engine for scripts that run their own loop: add requests, and collect outputs step by step."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any, Self

from octavo.api.engine_thread import Submitted
from octavo.api.inputs import PromptType
from octavo.api.metrics import Metric, read_metrics
from octavo.api.outputs import RequestOutput
from octavo.api.pooling_request import PoolingRequest
from octavo.api.replicas import Replicas
from octavo.api.request import Request
from octavo.api.training_methods import TrainingMethods
from octavo.compat.refusals import RefusedMethods
from octavo.compat.training import model_executor
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import ValidationError
from octavo.core.lora_request import LoRARequest
from octavo.core.sampling_params import SamplingParams


class LLMEngine(Replicas, TrainingMethods, RefusedMethods):
    """The model runs on its own thread, so it does not wait for `step`. One thread at a time may step."""

    def __init__(self, engine_args: EngineArgs) -> None:
        super().__init__(engine_args)
        names = engine_args.served_model_name or engine_args.model
        self._model_name = names if isinstance(names, str) else names[0]
        self._unfinished: dict[str, Request] = {}
        self._due: SimpleQueue[str] = SimpleQueue()
        self._control = self.control
        self._trainer = self.trainer

    @property
    def model_executor(self) -> SimpleNamespace:
        """Made anew, as a kept one would refer back to the engine, and a dropped model would wait for the collector."""
        return model_executor(self.trainer.take, self.collective_rpc)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(engine_args)

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        *,
        priority: int = 0,
    ) -> str:
        """Start a request and return its id, or raise `ValidationError`."""
        checked = self.intake.check(prompt, params, priority, tokenization_kwargs)
        if arrival_time is not None:
            checked = replace(checked, arrival_time=arrival_time)
        if lora_request is not None:
            checked = replace(checked, lora_request=lora_request, adapter=self.adapters.add(lora_request))
        request = self.create(request_id, checked, partial(self._due.put, request_id))
        self.submit([request])
        self._unfinished[request_id] = request
        return request_id

    def submit(self, requests: Sequence[Submitted[Any]]) -> None:
        self._prepare_to_run()
        super().submit(requests)

    def run_here(self, request: PoolingRequest) -> bool:
        self._prepare_to_run()
        return super().run_here(request)

    def step(self) -> list[RequestOutput]:
        """Wait until some request has an output, and return one for each that has. With no request, return []."""
        while self._unfinished:
            # What the engine gave before it died is read before the error.
            died = self.errored
            due = list(self._unfinished) if died else self._wait_for_news()
            requests = [self._unfinished[one_id] for one_id in due if one_id in self._unfinished]
            if outputs := [output for request in requests if (output := request.read()) is not None]:
                self.release([self._unfinished.pop(output.request_id) for output in outputs if output.finished])
                return outputs
            if died:
                self.check_health()
        return []

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drop requests, which give no further output. Unknown ids are ignored."""
        ids = [request_ids] if isinstance(request_ids, str) else request_ids
        self.release([self._unfinished.pop(one_id) for one_id in ids if one_id in self._unfinished])

    def has_unfinished_requests(self) -> bool:
        return bool(self._unfinished)

    def get_num_unfinished_requests(self) -> int:
        return len(self._unfinished)

    def get_metrics(self) -> list[Metric]:
        replicas = enumerate(self.replica_stats())
        return [metric for index, stats in replicas for metric in read_metrics(stats, self._model_name, index)]

    def _prepare_to_run(self) -> None:
        if self.control.is_sleeping:  # The caller would wait for itself.
            raise ValidationError("The model is asleep; call wake_up first.")
        self.trainer.finish_taken()

    def _wait_for_news(self) -> list[str]:
        first = self._due.get()
        return list(dict.fromkeys([first, *(self._due.get() for _ in range(self._due.qsize()))]))
