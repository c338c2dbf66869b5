"""`LLM.beam_search`, and its outputs."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING

from octavo.api.beam_search import Round
from octavo.api.inputs import PromptType, as_batch, one_each
from octavo.api.outputs import CompletionOutput, PositionLogprobs, RequestOutput
from octavo.core.adapter import Adapter
from octavo.core.beam_params import BeamSearchParams
from octavo.core.checks import check_integer, wrong
from octavo.core.lora_request import LoRARequest
from octavo.core.sequence import FinishReason

if TYPE_CHECKING:
    from octavo.api.llm_engine import LLMEngine


@dataclass(slots=True)
class BeamSearchSequence:
    tokens: list[int]
    """The prompt's and the beam's, as in `text`."""
    logprobs: list[PositionLogprobs]
    """For the beam's own tokens."""
    cum_logprob: float
    text: str | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None
    lora_request: LoRARequest | None


@dataclass(slots=True)
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
    """The best first."""


class BeamMethods:
    llm_engine: "LLMEngine"
    _request_ids: Iterator[str]

    if TYPE_CHECKING:

        def _adapters(self, loras: Sequence[LoRARequest | None]) -> list[Adapter | None]: ...

    def beam_search(
        self,
        prompts: PromptType | Sequence[PromptType],
        params: BeamSearchParams,
        lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
        use_tqdm: bool = False,
        concurrency_limit: int | None = None,
    ) -> list[BeamSearchOutput]:
        """One output a prompt, in the prompts' order. At most `concurrency_limit` are searched at a time."""
        if not isinstance(params, BeamSearchParams):
            raise wrong("params", "a BeamSearchParams", params)
        engine, batch, sampling = self.llm_engine, as_batch(prompts), params.as_sampling()
        limit = len(batch) if concurrency_limit is None else check_integer("concurrency_limit", concurrency_limit, 1)
        loras = one_each("lora_request", lora_request, len(batch))
        due: SimpleQueue[int] = SimpleQueue()
        requests, job_id = [], object()
        for index, (prompt, lora, adapter) in enumerate(zip(batch, loras, self._adapters(loras), strict=True)):
            checked = replace(engine.intake.check(prompt, sampling, 0, None), lora_request=lora, adapter=adapter)
            requests.append(engine.create(next(self._request_ids), checked, partial(due.put, index), job_id=job_id))
        ended = self._run_rounds([engine.search_beams(request, sampling) for request in requests], due, limit)
        outputs: Iterator[RequestOutput] = filter(None, (requests[index].read() for index in ended))
        if use_tqdm and requests:
            from octavo.api.progress import show_progress  # rich is slow to import.

            outputs = show_progress(outputs, len(requests))
        by_id = {output.request_id: output for output in outputs}
        decode = None
        if engine.intake.has_tokenizer:
            decode = partial(engine.get_tokenizer().decode, skip_special_tokens=params.skip_special_tokens)
        in_order = (by_id[request.request_id] for request in requests)
        return [BeamSearchOutput([_sequence(output, beam, decode) for beam in output.outputs]) for output in in_order]

    def _run_rounds(self, searches: Sequence[Iterator[Round]], due: SimpleQueue[int], limit: int) -> Iterator[int]:
        """Gives the index of each search as it ends."""
        engine = self.llm_engine
        unstarted = deque(range(len(searches)))
        rounds: dict[int, Round] = {}
        try:
            while unstarted or rounds:
                if unstarted and len(rounds) < limit:
                    index = unstarted.popleft()
                elif (index := due.get()) in rounds and engine.read(rounds[index]):
                    del rounds[index]
                else:
                    continue
                if following := next(searches[index], None):
                    rounds[index] = following
                    engine.submit([following])
                else:
                    yield index
        finally:
            engine.release(rounds.values())


def _sequence(
    output: RequestOutput, beam: CompletionOutput, decode: Callable[[list[int]], str] | None
) -> BeamSearchSequence:
    tokens = output.prompt_token_ids + beam.token_ids
    return BeamSearchSequence(
        tokens,
        list(beam.logprobs or ()),
        beam.cumulative_logprob or 0.0,
        decode(tokens) if decode else None,
        beam.finish_reason,
        beam.stop_reason,
        output.lora_request,
    )
