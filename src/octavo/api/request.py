"""One request in flight: the sequences it gives the engine, and the outputs it makes of their updates.

The engine's thread only posts updates. Decoding and building outputs happen on the reader's thread. An update takes
tens of times the memory of its contents, so the reader is woken to absorb them even when no output is due.
"""

import asyncio
import copy
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from octavo.api.intake import CheckedRequest
from octavo.api.outputs import (
    CompletionOutput,
    FlatLogprobs,
    PositionLogprobs,
    RequestMetrics,
    RequestOutput,
    position_logprobs,
)
from octavo.core.plan import TokenLogprobs
from octavo.core.sampling_params import RequestOutputKind
from octavo.core.sequence import FinishReason, SequenceRequest, SequenceUpdate
from octavo.text.detokenizer import Detokenizer
from octavo.text.output_text import OutputText
from octavo.text.tokenizer import Tokenizer

_MAX_BACKLOG = 32
"""The tokens after which a reader who wants only the final output is woken, to pack their logprobs."""


@dataclass(slots=True)
class _Sample:
    """What one sample has that its reader has not taken; only a DELTA reader takes anything."""

    index: int
    output_text: OutputText | None
    logprobs: list[PositionLogprobs] | FlatLogprobs | None
    cumulative_logprob: float = 0.0
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None


class Request:
    def __init__(
        self,
        request_id: str,
        checked: CheckedRequest,
        *,
        sequence_ids: Sequence[int],
        job_id: Hashable,
        seed: int,
        tokenizer: Tokenizer | None,
        vocabulary: Sequence[int],
        notify: Callable[[], object],
        loop: asyncio.AbstractEventLoop | None,
        stream_interval: int,
    ) -> None:
        """`notify` tells the reader to read. It is called on `loop`, or without one on any thread.

        `vocabulary` is `Intake.vocabulary`.
        """
        params = checked.params
        self.request_id = request_id
        self.notify = notify
        self.loop = loop
        self.replica: int | None = None
        """The engine that runs it, which is chosen on submission unless it is set before."""
        self._checked = checked
        self._stream_interval = stream_interval
        self._num_posted: Counter[int] = Counter()
        self._backlog = 0
        self._prompt = tuple(checked.token_ids)  # Outputs hand the list to the user, who may change it.
        self._vocabulary = vocabulary
        tokenizer = tokenizer if params.detokenize else None
        self._token_text = None if tokenizer is None else tokenizer.token_text
        detokenizer = None if tokenizer is None else start_detokenizer(tokenizer, checked)
        self._output_text = partial(_output_text, detokenizer, checked)
        self._final_only = params.output_kind is RequestOutputKind.FINAL_ONLY
        self._delta = params.output_kind is RequestOutputKind.DELTA

        self.sequences = [self._sequence(index, sequence_ids, job_id, seed) for index in range(params.n)]
        self._samples = {
            sequence_id: _Sample(index, self._output_text(), self._no_logprobs())
            for index, sequence_id in enumerate(sequence_ids)
        }
        self._updates: deque[tuple[SequenceUpdate, float]] = deque()
        self._changed: dict[int, _Sample] = {}
        self._num_unfinished = params.n
        self._is_read = False
        self._metrics = RequestMetrics(checked.arrival_time)
        self._num_cached_tokens = 0
        self._prompt_logprobs: list[PositionLogprobs | None] | FlatLogprobs | None = None
        self._awaits_prompt_logprobs = params.prompt_logprobs is not None

    @property
    def finished(self) -> bool:
        """Whether the last output has been read."""
        return self._is_read

    def post(self, update: SequenceUpdate, now: float) -> bool:
        """Leave an update for the reader, from any thread, and say whether it is worth waking for."""
        self._updates.append((update, now))
        if update.finish_reason is not None:
            return True
        if self._final_only:
            self._backlog += len(update.token_ids)
            if is_due := self._backlog >= _MAX_BACKLOG:
                self._backlog = 0
            return is_due or bool(update.prompt_logprobs)
        if self._stream_interval == 1:
            return True
        before = self._num_posted[update.sequence_id]
        self._num_posted[update.sequence_id] += len(update.token_ids)
        return -before % self._stream_interval < len(update.token_ids)

    def note_scheduled(self, now: float) -> None:
        """The engine's thread is running one of the sequences for the first time."""
        self._metrics.scheduled_time = self._metrics.scheduled_time or now

    def absorb(self) -> None:
        """Fold the updates posted so far into the samples, on the reader's thread."""
        while self._updates:
            self._apply(*self._updates.popleft())

    def read(self) -> RequestOutput | None:
        """One output for all the updates posted so far, if one is due."""
        self.absorb()
        if not self._changed or self._awaits_prompt_logprobs or (self._final_only and self._num_unfinished):
            return None
        self._is_read = self._num_unfinished == 0
        samples = [self._changed[index] for index in sorted(self._changed)] if self._delta else self._samples.values()
        self._changed.clear()
        metrics = self._metrics
        output = RequestOutput(
            self.request_id,
            self._checked.text,
            self._checked.token_ids,
            self._prompt_logprobs,
            [self._completion(sample) for sample in samples],
            self.finished,
            RequestMetrics(
                metrics.arrival_time,
                metrics.first_token_time,
                metrics.last_token_time,
                metrics.finished_time,
                metrics.num_generation_tokens,
                metrics.scheduled_time,
            ),
            self._num_cached_tokens,
            self._checked.lora_request,
        )
        if self._delta:
            self._prompt_logprobs = None
        return output

    def _completion(self, sample: _Sample) -> CompletionOutput:
        text, token_ids, logprobs = sample.text, sample.token_ids, sample.logprobs
        if self._delta:
            sample.text, sample.token_ids, sample.logprobs = "", [], self._no_logprobs()
        elif not self._is_read:
            token_ids, logprobs = token_ids.copy(), None if logprobs is None else logprobs.copy()
        total = None if logprobs is None else sample.cumulative_logprob
        return CompletionOutput(
            sample.index, text, token_ids, total, logprobs, sample.finish_reason, sample.stop_reason
        )

    def _no_logprobs(self) -> list[PositionLogprobs] | FlatLogprobs | None:
        params = self._checked.params
        return None if params.logprobs is None else FlatLogprobs(self._token_text) if params.flat_logprobs else []

    def _sequence(self, index: int, sequence_ids: Sequence[int], job_id: Hashable, seed: int) -> SequenceRequest:
        checked = self._checked
        # The first sample scores the prompt for all of them.
        num_prompt_logprobs = checked.rule.num_prompt_logprobs if index == 0 else None
        return SequenceRequest(
            sequence_id=sequence_ids[index],
            prompt_token_ids=self._prompt,
            rule=replace(checked.rule, seed=(seed + index) % 2**64, num_prompt_logprobs=num_prompt_logprobs),
            max_tokens=checked.max_tokens,
            eos_token_id=checked.eos_token_id,
            # The engine gets a matcher of its own, so that its thread shares no state with the reader's.
            make_stop_matcher=None if checked.stop_strings is None else self._output_text,
            make_guide=checked.make_guide,
            priority=checked.priority,
            cache_salt=checked.cache_salt,
            family_id=sequence_ids[0] if len(sequence_ids) > 1 else None,
            job_id=job_id,
            adapter=checked.adapter,
            tile_spans=checked.tile_spans,
        )

    def _apply(self, update: SequenceUpdate, now: float) -> None:
        sample = self._samples[update.sequence_id]
        if sample.finish_reason is not None:  # An abort can cross a step.
            return
        self._changed[sample.index] = sample
        if sample.index == 0:
            self._note_prompt(update)
        if update.token_ids:
            self._add_tokens(sample, update)
            self._metrics.first_token_time = self._metrics.first_token_time or now
            self._metrics.last_token_time = now
            self._metrics.num_generation_tokens += len(update.token_ids)
        if update.finish_reason is not None:
            sample.finish_reason, sample.stop_reason = update.finish_reason, update.stop_reason
            if sample.output_text is not None:
                sample.text += sample.output_text.finish()
            self._num_unfinished -= 1
            if self._num_unfinished == 0:
                self._metrics.finished_time = now

    def _note_prompt(self, update: SequenceUpdate) -> None:
        self._num_cached_tokens = max(self._num_cached_tokens, update.num_cached_tokens)
        self._awaits_prompt_logprobs = False
        if update.prompt_logprobs is not None:
            self._prompt_logprobs = self._score_prompt(update.prompt_logprobs)

    def _score_prompt(self, positions: Sequence[TokenLogprobs]) -> list[PositionLogprobs | None] | FlatLogprobs:
        if not self._checked.params.flat_logprobs:
            return [None, *(position_logprobs(position, self._token_text) for position in positions)]
        flat = FlatLogprobs(self._token_text, num_unscored=1)
        for position in positions:
            flat.append(position)
        return flat

    def _add_tokens(self, sample: _Sample, update: SequenceUpdate) -> None:
        for token_id in update.token_ids:
            sample.token_ids.append(self._vocabulary[token_id])
            if sample.output_text is not None:
                sample.text += sample.output_text.add(token_id)
        for position in update.logprobs:
            sample.cumulative_logprob += position.logprob
            if isinstance(sample.logprobs, FlatLogprobs):
                sample.logprobs.append(position)
            elif sample.logprobs is not None:
                sample.logprobs.append(position_logprobs(position, self._token_text))


def start_detokenizer(tokenizer: Tokenizer, checked: CheckedRequest) -> Detokenizer:
    """The decoder for what follows a request's prompt."""
    params = checked.params
    return tokenizer.detokenizer(
        checked.token_ids,
        skip_special_tokens=params.skip_special_tokens,
        spaces_between_special_tokens=params.spaces_between_special_tokens,
        kept_token_ids=params.kept_token_ids or (),
    )


def _output_text(detokenizer: Detokenizer | None, checked: CheckedRequest) -> OutputText | None:
    """Not a method, since sequences hold it, and a cycle would keep a finished request until the next collection."""
    if detokenizer is None:
        return None
    return OutputText(
        copy.copy(detokenizer),
        checked.stop_strings,
        stop_token_ids=checked.rule.stop_token_ids,
        min_tokens=checked.params.min_tokens,
        include_stop=checked.params.include_stop_str_in_output,
        reasoning=checked.params.reasoning,
    )
