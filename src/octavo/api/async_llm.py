"""The engine for asyncio programs, the server among them."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import aclosing
from copy import deepcopy
from dataclasses import replace
from itertools import islice
from typing import Any, Self, cast

from octavo.api.async_pooling import AsyncPoolingMethods
from octavo.api.generation_defaults import GenerationDefaults
from octavo.api.inputs import PromptType, TokensPrompt
from octavo.api.intake import CheckedRequest, slice_checks
from octavo.api.offload import offload
from octavo.api.outputs import RequestOutput
from octavo.api.pictures import PictureIntake, pictures_of
from octavo.api.replicas import Replicas
from octavo.api.step_log import StepLog
from octavo.api.training_methods import AsyncTrainingMethods
from octavo.compat.model_config import ModelSummary
from octavo.compat.refusals import RefusedMethods
from octavo.compat.tokenizer import ScriptTokenizer
from octavo.compat.training import trainer_view
from octavo.core.engine_args import EngineArgs
from octavo.core.engine_info import EngineInfo, EngineStats
from octavo.core.lora_request import LoRARequest
from octavo.core.sampling_params import SamplingParams
from octavo.media.processors.base import Picture

_SAMPLE_SIZE = 32
"""The size, for `offload`, of building one sample's state."""


class PreparedPrompt(dict[str, Any]):
    """A `TokensPrompt` that brings its checks along, so that `generate` does not repeat them."""

    def __init__(self, checked: CheckedRequest, owner: object, params: SamplingParams) -> None:
        super().__init__(prompt_token_ids=checked.token_ids[:], prompt=checked.text, cache_salt=checked.cache_salt)
        if checked.pictures:
            self["multi_modal_data"] = {"image": tuple(checked.pictures)}
        self._checked = checked
        self._given = (owner, deepcopy(params), checked.priority, checked.token_ids, checked.text, checked.cache_salt)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain dict, since the checks hold only for this engine."""
        return dict, (dict(self),)

    def checked_for(self, owner: object, params: SamplingParams, priority: int) -> CheckedRequest | None:
        """None if it comes with other arguments than it was prepared with, or was changed since."""
        given = (owner, params, priority, self.get("prompt_token_ids"), self.get("prompt"), self.get("cache_salt"))
        # One with pictures is checked again, which is quick, as they have been read.
        is_same = len(self) == 3 and not self._checked.pictures and isinstance(given[3], list) and given == self._given
        return replace(self._checked, arrival_time=time.time()) if is_same else None


class AsyncLLM(AsyncPoolingMethods, AsyncTrainingMethods, RefusedMethods):
    """Streams the outputs of many requests at once. The engine runs on a thread of its own."""

    def __init__(self, engine_args: EngineArgs) -> None:
        self._replicas = Replicas(engine_args)
        self._control = self._replicas.control
        self._trainer = self._replicas.trainer
        self.trainer_view = trainer_view(engine_args, self.model_config)
        self._identity = object()
        """What a prepared prompt knows this engine by, without keeping it alive."""

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        """Load the model, or raise `StartupError`. This blocks, and needs no event loop."""
        return cls(engine_args)

    @property
    def info(self) -> EngineInfo:
        return self._replicas.info

    @property
    def model_config(self) -> ModelSummary:
        return self._replicas.model_config

    @property
    def generation_defaults(self) -> GenerationDefaults:
        """The model's defaults. `generate` does not apply `.sampling`: it takes its parameters as they are."""
        return self._replicas.generation_defaults

    @property
    def errored(self) -> bool:
        """Whether the engine has failed or was shut down."""
        return self._replicas.errored

    def stats(self) -> EngineStats:
        """The engine's state at the last boundary between steps. Any thread may ask."""
        return self._replicas.stats()

    def replica_stats(self) -> list[EngineStats]:
        """The same for each data-parallel replica, of which `stats` is the total."""
        return self._replicas.replica_stats()

    @property
    def step_logs(self) -> list[StepLog]:
        """For each replica, the sizes and times of steps, the one in progress included."""
        return self._replicas.step_logs

    def count_prefilled_tokens(self) -> int:
        """The prompt tokens of the open sequences that have had their first token."""
        return self._replicas.count_prefilled_tokens()

    @property
    def pictures(self) -> PictureIntake:
        return self._replicas.intake.pictures

    def get_tokenizer(self) -> ScriptTokenizer:
        """The tokenizer. Under `skip_tokenizer_init` this raises `ValidationError`."""
        return self._replicas.get_tokenizer()

    async def prepare(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        *,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> TokensPrompt:
        """Make every check that `generate` would, submit nothing, and return the prompt tokenised and truncated.

        `generate` takes the result without checking it again. `tokenization_kwargs` may hold `add_special_tokens`
        (true unless given; a rendered chat wants false), `truncate_prompt_tokens` and `truncation_side`.
        A `max_tokens` beyond what the context leaves is clamped and never refused, even above `max_model_len`.
        """
        checked = await self._check(prompt, sampling_params, priority, tokenization_kwargs)
        return cast(TokensPrompt, PreparedPrompt(checked, self._identity, sampling_params))

    async def check_prompts(
        self,
        prompts: Sequence[PromptType],
        params: SamplingParams,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[CheckedRequest]:
        """The first half of `generate`'s checks, for prompts with the same parameters. `add_guides` is the second."""
        prompts = [await self._with_pictures_read(prompt) for prompt in prompts]
        checks = self._replicas.intake.check_prompts(prompts, params, priority, tokenization_kwargs)
        checked: list[CheckedRequest] = []
        for count, size in slice_checks(prompts, params):
            await offload(size, checked.extend, islice(checks, count))
        return checked

    async def add_guides(self, checked: list[CheckedRequest]) -> list[CheckedRequest]:
        """Compile the prompts' constraint, if they have one. `run` takes each of the results. Cancelling stops it."""
        begin = self._replicas.intake.begin_guides
        if checked[0].params.structured_outputs is None:
            return begin(checked).result()
        pending = await asyncio.to_thread(begin, checked)  # It writes the schema out as text.
        await asyncio.gather(*map(asyncio.wrap_future, pending.futures), return_exceptions=True)
        return pending.result()

    async def prepare_lora(self, lora_request: LoRARequest) -> LoRARequest:
        """Read an adapter, and return a request for it that holds the weights itself, for as long as it is kept.

        `generate` accepts the result. It takes up no id, so `add_lora` and `remove_lora` cannot change what it means.
        """
        return await asyncio.to_thread(self._replicas.adapters.read, lora_request)

    async def with_adapter(self, checked: CheckedRequest, lora_request: LoRARequest) -> CheckedRequest:
        """Raises `ValidationError` if the adapter cannot be read, or cannot serve this prompt."""
        return replace(checked, lora_request=lora_request, adapter=await self._find_adapter(lora_request))

    async def generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        data_parallel_rank: int | None = None,
        on_routed: Callable[[int], object] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield an output after each step that gives a token; a slow reader gets several steps in one.

        The request is submitted on the first iteration. Closing the generator, or cancelling the task that reads it,
        aborts the request. Raises `ValidationError` for bad input or a `request_id` in use, and `EngineDeadError`.
        `data_parallel_rank` names the replica that is to run it, and `on_routed` is told which one does.
        """
        self.check_replica(data_parallel_rank)
        checked = await self._check(prompt, sampling_params, priority, tokenization_kwargs)
        outputs = self.run(
            checked, request_id, lora_request=lora_request, data_parallel_rank=data_parallel_rank, on_routed=on_routed
        )
        async with aclosing(outputs):
            async for output in outputs:
                yield output

    async def run(
        self,
        checked: CheckedRequest,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        job_id: Hashable | None = None,
        data_parallel_rank: int | None = None,
        on_routed: Callable[[int], object] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """`generate`, after its checks. Requests with an equal `job_id` share seats with other jobs as one."""
        replicas, news = self._replicas, asyncio.Event()
        if lora_request is not None:
            checked = await self.with_adapter(checked, lora_request)
        size = _SAMPLE_SIZE * checked.params.n + len(checked.token_ids) // 64
        loop, seed = asyncio.get_running_loop(), replicas.choose_seed(checked)
        request = await offload(size, replicas.create, request_id, checked, news.set, loop, job_id=job_id, seed=seed)
        request.replica = data_parallel_rank
        try:
            self._replicas.submit([request])
            if on_routed and request.replica is not None:
                on_routed(request.replica)
            while not request.finished:
                await news.wait()
                news.clear()
                if (output := self._replicas.read(request)) is not None:
                    yield output
        finally:
            self._replicas.release([request])

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End requests at once; their last outputs have the finish reason "abort". Unknown ids are ignored."""
        for one_id in [request_id] if isinstance(request_id, str) else request_id:
            self._replicas.abort(one_id)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read an adapter ahead of its first request, or raise `ValidationError`. Other requests run meanwhile."""
        return await asyncio.to_thread(self._replicas.add_lora, lora_request)

    async def remove_lora(self, lora_id: int) -> bool:
        """Forget an adapter, and say whether there was one. Requests that have begun keep it to their ends."""
        return self._replicas.remove_lora(lora_id)

    async def list_loras(self) -> set[int]:
        return self._replicas.list_loras()

    async def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Forget every cached prefix. False means that requests are running, unless they are to be recomputed."""
        return await asyncio.wrap_future(self._replicas.reset_prefix_cache(reset_running_requests))

    async def reset_mm_cache(self) -> None:
        """Forget the resized pictures that are kept for later requests."""
        self.pictures.forget()

    async def reset_encoder_cache(self) -> None:
        """Forget the tower's outputs, but for those that open requests need."""
        await asyncio.wrap_future(self._replicas.reset_encoder_cache())

    async def is_paused(self) -> bool:
        return self._replicas.is_paused

    async def check_health(self) -> None:
        """Raise `EngineDeadError` if the engine has failed or was shut down."""
        self._replicas.check_health()

    async def wait_until_stopped(self) -> None:
        """Return once the engine has failed or was shut down."""
        await asyncio.wrap_future(self._replicas.stopped)

    def shutdown(self) -> None:
        """Wait for the step in progress and free the model. Open requests end with `EngineDeadError`."""
        self._replicas.shutdown()

    async def _with_pictures_read(self, prompt: Any) -> Any:
        attachments, options = pictures_of(prompt)
        if all(isinstance(one.source, Picture) for one in attachments):
            return prompt
        pictures = [picture async for picture in self.pictures.read_async(attachments, options)]
        return {**prompt, "multi_modal_data": {"image": pictures}}

    async def _check(
        self, prompt: PromptType, params: SamplingParams, priority: int, tokenization_kwargs: Mapping[str, Any] | None
    ) -> CheckedRequest:
        prepared = prompt if isinstance(prompt, PreparedPrompt) and not tokenization_kwargs else None
        if prepared and (known := prepared.checked_for(self._identity, params, priority)):
            return known
        (checked,) = await self.add_guides(await self.check_prompts([prompt], params, priority, tokenization_kwargs))
        return checked


AsyncLLMEngine = AsyncLLM
