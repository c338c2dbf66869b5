"""Beam search, with the choices of transformers' `generate(num_beams=...)`.

The engine knows nothing of it. Each round asks for the likeliest next tokens of every beam, and the prefix cache spares
it all but a beam's last block. So beams compose with whatever the engine does, and get the same bits under any load.

The engine's thread begins each round as the last one ends, so to a pause or an abort a search is one open request.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from octavo.api.request import Request
from octavo.core.beam_params import BeamSampling
from octavo.core.plan import TokenLogprobs
from octavo.core.sequence import FinishReason, SequenceUpdate


@dataclass(frozen=True, slots=True)
class _Beam:
    token_ids: tuple[int, ...] = ()
    logprob: float = 0.0
    positions: tuple[TokenLogprobs, ...] = ()
    """Empty unless the request reports logprobs."""


class _Candidate(NamedTuple):
    """The likeliest sorts first."""

    surprise: float
    beam: int
    place: int


class BeamRequest(Request):
    """Its `sequences` are those of the current round, and its samples get the best beams at the end."""

    def __init__(self, *arguments: Any, more_ids: Iterator[int], **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._params = cast(BeamSampling, self._checked.params)
        self._sample_ids = [sequence.sequence_id for sequence in self.sequences]
        self._first = first = self.sequences[0]
        # A family shares its blocks even without prefix caching.
        self._template = replace(first, max_tokens=1, make_stop_matcher=None, family_id=first.sequence_id)
        self._more_ids = more_ids
        self._ended: list[_Beam] = []
        self._is_reported = False
        self._begin_round([_Beam()])

    def post(self, update: SequenceUpdate, now: float) -> bool:
        """Only an abort comes from another thread than the engine's."""
        if self._is_reported:
            return False
        running = self._running
        if update.finish_reason in ("abort", "error"):
            for index in range(self._params.n):
                self._report(index, running[index % len(running)], update.finish_reason, update.stop_reason, now)
            return True
        if not running[0].token_ids:
            super().post(SequenceUpdate(self._sample_ids[0], num_cached_tokens=update.num_cached_tokens), now)
        self._next_tokens[update.sequence_id] = update.logprobs[0]
        if len(self._next_tokens) < len(running):
            return False
        if following := self._choose_beams():
            self._begin_round(following)
            return False
        for index, beam in enumerate(self._ended):
            stops = (last := beam.token_ids[-1]) in self._first.rule.stop_token_ids
            cause = last if stops and last != self._first.eos_token_id else None
            self._report(index, beam, "stop" if stops else "length", cause, now)
        return True

    def is_between_rounds(self) -> bool:
        """Once an update is posted: whether that ended a round, so that `sequences` are yet to be run."""
        return not (self._next_tokens or self._is_reported)

    def _begin_round(self, running: list[_Beam]) -> None:
        prompts = ((*self._prompt, *beam.token_ids) for beam in running)
        self.sequences = [
            replace(self._template, sequence_id=next(self._more_ids), prompt_token_ids=p) for p in prompts
        ]
        self._running = running
        self._next_tokens: dict[int, TokenLogprobs] = {}

    def _choose_beams(self) -> list[_Beam]:
        """Those of the next round, or none if the search is over."""
        width, stop_ids = self._params.n, self._first.rule.stop_token_ids
        is_last = len(self._running[0].token_ids) + 1 == self._first.max_tokens
        nexts = [self._next_tokens[sequence.sequence_id] for sequence in self.sequences]
        running: list[_Beam] = []
        for place, beam in enumerate(_extensions(self._running, nexts, self._params.logprobs)):
            stops = beam.token_ids[-1] in stop_ids
            if place < width and (stops or is_last):
                self._ended.append(beam)
            if not stops:
                running.append(beam)
            if len(running) == width:
                break
        ended = self._ended = sorted(self._ended, key=self._score, reverse=True)[:width]
        is_settled = len(ended) == width and self._score(running[0]) <= self._score(ended[-1])
        return [] if is_last or is_settled else running

    def _score(self, beam: _Beam) -> float:
        return float(beam.logprob / len(beam.token_ids) ** self._params.length_penalty)

    def _report(self, index: int, beam: _Beam, reason: FinishReason, cause: int | str | None, now: float) -> None:
        self._is_reported = True
        sample_id = self._sample_ids[index]
        update = SequenceUpdate(sample_id, beam.token_ids, beam.positions, finish_reason=reason, stop_reason=cause)
        super().post(update, now)


def _extensions(beams: Sequence[_Beam], nexts: Sequence[TokenLogprobs], num_reported: int | None) -> Iterator[_Beam]:
    """Every beam with each of its likeliest next tokens, the likeliest first."""

    def candidates(index: int) -> Iterator[_Candidate]:
        so_far = beams[index].logprob
        return (_Candidate(-so_far - logprob, index, place) for place, logprob in enumerate(nexts[index].top_logprobs))

    for surprise, index, place in heapq.merge(*map(candidates, range(len(beams)))):
        beam, ids, logprobs = beams[index], nexts[index].top_token_ids, nexts[index].top_logprobs
        positions = beam.positions
        if num_reported is not None:
            rank = 1 + logprobs.index(logprobs[place])
            positions += (
                TokenLogprobs(ids[place], logprobs[place], rank, ids[:num_reported], logprobs[:num_reported]),
            )
        yield _Beam((*beam.token_ids, ids[place]), -surprise, positions)
