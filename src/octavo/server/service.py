"""What every protocol stands on: the served model, and jobs that are checked whole before any of them runs."""

import asyncio
import copy
import logging
import reprlib
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from octavo.api.async_llm import AsyncLLM
from octavo.api.inputs import PromptType
from octavo.api.intake import CheckedRequest
from octavo.api.offload import offload, text_size
from octavo.api.outputs import RequestOutput
from octavo.core import environment
from octavo.core.checks import wrong
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import SettingError, ValidationError
from octavo.core.lora_request import LoRARequest
from octavo.core.pooling import PoolingInfo
from octavo.core.sampling_params import SamplingParams
from octavo.core.sequence import NAN_IN_LOGITS
from octavo.media.processors.base import Picture
from octavo.server.admission import Cost, Queue, check_num_sequences, fit_to_limit
from octavo.server.args import ServerArgs, served_names
from octavo.server.errors import ApiError, unavailable
from octavo.server.extensions import start_traces
from octavo.server.leaving import check_while_wanted
from octavo.server.lifecycle import Lifecycle
from octavo.server.telemetry.logs import IgnoredLog, OutputLog, log_stats
from octavo.server.telemetry.metrics import AdapterCollector, HasRegistry, Metrics, RequestTracker
from octavo.text.parsing.choice import Parsers
from octavo.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from octavo.server.telemetry.traces import Traces

logger = logging.getLogger(__name__)

# A text that cannot be cut takes hundreds of bytes a token to tokenise, so it needs a tighter limit than a body's.
MIN_TEXT_LIMIT = 1 << 20
CHARACTERS_PER_TOKEN = 8

T = TypeVar("T")
Outputs = AsyncGenerator[tuple[int, RequestOutput], None]
"""Each output with the index of its prompt."""


@dataclass(frozen=True)
class Placement:
    """What a request asks of the queue."""

    lora: LoRARequest | None
    request_id: str
    priority: int
    replica: int | None
    cache_salt: str | None
    wait_for_disconnect: Callable[[], Awaitable[object]]


@dataclass(frozen=True)
class Options(Placement):
    """With what a generating request asks of its reply's form."""

    stream: bool
    echo: bool
    usage_at_end: bool
    usage_in_chunks: bool
    return_token_ids: bool
    tokens_as_ids: bool


@dataclass(frozen=True)
class Job:
    """One HTTP request's work, which can no longer fail on bad input."""

    id: str
    """For the client and the log. Clients may choose it, so it need not be unique."""
    prompts: Sequence[CheckedRequest]
    params: SamplingParams
    cost: Cost
    lora: LoRARequest | None
    replica: int | None


class Served(Protocol):
    """One model, or a set of them. A handler that takes this, and not a `Service`, causes no model to be loaded."""

    args: ServerArgs
    ignored: IgnoredLog
    traces: "Traces | None"

    @property
    def model_names(self) -> list[str]: ...

    @property
    def adapters(self) -> Mapping[str, LoRARequest]: ...

    @property
    def pooling(self) -> PoolingInfo | None: ...

    @property
    def takes_pictures(self) -> bool: ...

    @property
    def metrics(self) -> HasRegistry | None: ...

    def ask_to_stop(self) -> None:
        """The first call drains the server, and the second ends it."""

    async def run_until_stopped(self) -> None:
        """Return once every open job has been ended."""


class Service:
    """One loaded model."""

    def __init__(
        self, llm: AsyncLLM, engine_args: EngineArgs, args: ServerArgs, adapters: Sequence[LoRARequest]
    ) -> None:
        """`adapters` come from `llm.prepare_lora`."""
        self.llm = llm
        self.args = args
        self.pooling = llm.info.model.pooling
        self.model = engine_args.model
        self.model_names = served_names(engine_args)
        self.adapters = {adapter.name: adapter for adapter in adapters}
        self.changing_adapters = asyncio.Lock()
        self.tokenizer = None if engine_args.skip_tokenizer_init else llm.get_tokenizer()
        self.parsers = served_parsers(self.tokenizer, args)
        self.metrics = None if engine_args.disable_log_stats else Metrics(self.model_names[0], llm)
        if self.metrics and engine_args.enable_lora:
            self.metrics.registry.register(AdapterCollector(engine_args.max_loras, llm.stats))
        self.ignored = IgnoredLog()
        self.created = int(time.time())
        self.traces = start_traces(args, self.model_names[0])
        max_kept = args.max_request_cost * len(llm.step_logs)
        self.queue = Queue(args.max_num_queued_reqs, args.max_num_queued_tokens, max_kept, llm.count_prefilled_tokens)
        self.lifecycle = Lifecycle(llm, self.queue, args.shutdown_timeout)
        self.max_text_length = max(MIN_TEXT_LIMIT, CHARACTERS_PER_TOKEN * llm.info.max_model_len)
        self._running: set[str] = set()
        self._checking: set[asyncio.Task[Any]] = set()

    @property
    def takes_pictures(self) -> bool:
        return not self.llm.pictures.why_not

    def find_model(self, name: str | None) -> LoRARequest | None:
        """The adapter that has this name now, or None for the base model."""
        if not name or name in self.model_names:
            return None
        if name not in self.adapters and not environment.is_on("VLLM_SKIP_MODEL_NAME_VALIDATION"):
            raise unknown_model(name, self)
        return self.adapters.get(name)

    async def encode(
        self, text: str, param: str, *, add_special_tokens: bool, pictures: Sequence[Picture] = ()
    ) -> Sequence[int]:
        """For the routes that only count or list tokens, where the context does not bound the text."""
        if len(text) > self.max_text_length:
            raise wrong(param, f"at most {self.max_text_length} characters long", len(text))
        if not pictures:
            return await offload(text_size(text), self.llm.get_tokenizer().encode_compactly, text, add_special_tokens)
        if (count := sum(picture.num_tokens for picture in pictures)) > self.max_text_length:
            raise wrong(param, f"a chat whose pictures have at most {self.max_text_length} tokens", count)
        tokenise = partial(self.llm.pictures.tokenise, add_special_tokens=add_special_tokens)
        return (await offload(text_size(text) + count, tokenise, text, pictures, param))[0]

    async def admit(
        self,
        job_id: str,
        prompts: Sequence[PromptType],
        params: SamplingParams,
        options: Options,
        *,
        add_special_tokens: bool,
    ) -> Job:
        self.lifecycle.check_admitting()
        self.llm.check_replica(options.replica)
        check_num_sequences(len(prompts) * params.n)
        self.queue.check_capacity(len(prompts) * params.n)
        params = copy.copy(params)
        params.flat_logprobs = True
        tokenization = {"add_special_tokens": add_special_tokens}
        check = partial(self.llm.check_prompts, prompts, params, options.priority, tokenization)
        checked = await (self.unless_abandoned(check, options) if len(prompts) > 1 else check())
        if options.lora:
            checked = [await self.llm.with_adapter(one, options.lora) if one.pictures else one for one in checked]
        checked, cost = fit_to_limit(checked, self.args.max_request_cost)
        self.queue.check_capacity(cost.num_sequences, cost)
        add_guides = partial(self.llm.add_guides, checked)
        checked = await (self.unless_abandoned(add_guides, options) if params.structured_outputs else add_guides())
        if self.args.enable_log_requests:
            await offload(cost.prompt_tokens // params.n, self._log, job_id, checked)
        return Job(job_id, checked, params, cost, options.lora, options.replica)

    @contextmanager
    def running(self) -> Iterator[str]:
        """An id for a request to the engine, under which `abort_all` ends it."""
        self.lifecycle.check_running()
        self._running.add(request_id := uuid.uuid4().hex)
        try:
            yield request_id
        finally:
            self._running.remove(request_id)

    def run(self, job: Job) -> Outputs:
        """Closing the generator aborts the job."""
        key = object()  # The scheduler shares the batch fairly between keys, so no client may choose one.
        streams = [self._run_prompt(job, index, key) for index in range(len(job.prompts))]
        return streams[0] if len(streams) == 1 else _merge(streams)

    def ask_to_stop(self) -> None:
        self.lifecycle.ask_to_stop()

    async def run_until_stopped(self, label: str = "") -> None:
        """`label` begins the lines of statistics."""
        await self.lifecycle.run(*([log_stats(self.llm, self.queue, label)] if self.metrics else []))
        await self.abort_all()

    async def abort_all(self) -> None:
        """Once the server is stopping, end every open job with an error, without waiting for the step in progress."""
        for task in self._checking:
            task.cancel()
        if not self.llm.errored:  # A dead engine has ended its requests itself.
            await self.llm.abort(list(self._running))

    def close(self) -> None:
        if self.traces:
            self.traces.close()

    async def unless_abandoned(self, checking: Callable[[], Coroutine[Any, Any, T]], options: Placement) -> T:
        """A grammar or a batch may take long to check, so that ends when the client leaves or the server stops."""
        self.lifecycle.check_running()
        task = asyncio.create_task(checking())
        self._checking.add(task)
        try:
            return await check_while_wanted(task, options.wait_for_disconnect)
        except asyncio.CancelledError:
            if task.cancelled():
                raise unavailable("The server is shutting down.") from None
            raise
        finally:
            self._checking.remove(task)

    def _log(self, job_id: str, prompts: Sequence[CheckedRequest]) -> None:
        for index, prompt in enumerate(prompts):
            shown = (prompt.text or prompt.token_ids)[: self.args.max_log_len]
            logger.info("Received request %r: prompt %r, %s", job_id, shown, "as above" if index else prompt.params)

    async def _run_prompt(self, job: Job, index: int, key: object) -> Outputs:
        self.lifecycle.check_running()
        request_id = uuid.uuid4().hex
        start = time.time()
        output = None
        tracker = self.metrics and RequestTracker(self.metrics, job.params)
        log = OutputLog(job.id, index * job.params.n, self.args.max_log_len) if self.args.enable_log_outputs else None
        self._running.add(request_id)
        try:
            outputs = self.llm.run(
                job.prompts[index],
                request_id,
                lora_request=job.lora,
                job_id=key,
                data_parallel_rank=job.replica,
                on_routed=tracker.count_under if tracker else None,
            )
            async with aclosing(outputs):
                async for output in outputs:
                    self.lifecycle.check_running()
                    if tracker:
                        tracker.observe(output)
                    if log:
                        log.observe(output)
                    for sample in output.outputs:
                        if sample.finish_reason == "error" and sample.stop_reason == NAN_IN_LOGITS:
                            logger.error("Request %r failed. %s", job.id, NAN_IN_LOGITS)
                            raise ApiError(500, "InternalServerError", NAN_IN_LOGITS)
                        if sample.finish_reason == "error":
                            wanted = job.params.structured_outputs
                            raise ValidationError(str(sample.stop_reason), wanted.param if wanted else None)
                    yield index, output
        finally:
            self._running.remove(request_id)
            if log:
                log.close()
            if tracker:
                tracker.close(failed=self.llm.errored)
            if self.traces:
                self.traces.record(job.id, job.params, start, output, failed=self.llm.errored)


def unknown_model(name: str, served: Served) -> ApiError:
    known = ", ".join(served.model_names) + (" and the adapters that /v1/models lists" if served.adapters else "")
    message = f"The model {reprlib.repr(name)} does not exist; this server has {known}."
    return ApiError(404, "NotFoundError", message, "model")


def served_parsers(tokenizer: Tokenizer | None, args: ServerArgs) -> Parsers:
    named = args.tool_call_parser, args.reasoning_parser
    if tokenizer is None and any(named):
        raise SettingError("Parsers read text, so they cannot be used with --skip-tokenizer-init.")
    parsers = Parsers() if tokenizer is None else tokenizer.choose_parsers(*named, args.chat_template)
    if args.enable_auto_tool_choice and parsers.tools is None:
        raise SettingError("--enable-auto-tool-choice needs --tool-call-parser, as the template shows no known format.")
    return replace(parsers, plugin=args.tool_parser_plugin)


async def _merge(streams: Sequence[Outputs]) -> Outputs:
    # The bound makes a slow reader's outputs wait in the engine's front end, which joins them, rather than here.
    queue: asyncio.Queue[tuple[int, RequestOutput] | Exception] = asyncio.Queue(len(streams))

    async def forward(stream: Outputs) -> None:
        try:
            async with aclosing(stream):
                async for item in stream:
                    await queue.put(item)
        except Exception as error:
            await queue.put(error)

    tasks = []
    try:
        for stream in streams:
            tasks.append(asyncio.create_task(forward(stream)))
            await asyncio.sleep(0)  # Starting a thousand prompts in one turn of the loop would hold up other streams.
        num_open = len(streams)
        while num_open:
            if isinstance(item := await queue.get(), Exception):
                raise item
            num_open -= item[1].finished
            yield item
    finally:
        for task in tasks:
            task.cancel()
