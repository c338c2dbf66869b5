"""Beam search, with the choices of transformers' `generate(num_beams=...)`.

The engine knows nothing of it. Each round asks for the likeliest next tokens of every beam, and the prefix cache spares
it all but a beam's last block. So beams compose with whatever the engine does, and get the same bits under any load.
"""

import heapq
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from octavo.core.beam_params import BeamSampling
from octavo.core.plan import TokenLogprobs
from octavo.core.sequence import FinishReason, SequenceRequest, SequenceUpdate

if TYPE_CHECKING:
    from octavo.api.request import Request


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


class Round:
    """One token for each beam, as the engine's thread takes requests. It has the search's id, so an abort finds it."""

    def __init__(self, search: "Request", sequences: list[SequenceRequest]) -> None:
        self.request_id = search.request_id
        self.sequences = sequences
        self.replica = search.replica
        self.notify = search.notify
        self.loop = search.loop
        self.note_scheduled = search.note_scheduled
        self.updates: dict[int, SequenceUpdate] = {}
        self.finished = False

    def post(self, update: SequenceUpdate, now: float) -> bool:
        if update.finish_reason == "abort" or update.sequence_id not in self.updates:  # An abort can cross a step.
            self.updates[update.sequence_id] = update
        return len(self.updates) == len(self.sequences)

    def absorb(self) -> None:
        """Updates are kept as they are."""

    def read(self) -> bool | None:
        self.finished = len(self.updates) == len(self.sequences)
        return self.finished or None


def search_beams(request: "Request", params: BeamSampling, sequence_ids: Iterator[int]) -> Iterator[Round]:
    """Run each round to its end before asking for the next. `request` is never submitted, and gets the best beams."""
    first = request.sequences[0]
    width, stop_ids = params.n, first.rule.stop_token_ids
    # A family shares its blocks even without prefix caching.
    template = replace(first, max_tokens=1, make_stop_matcher=None, family_id=first.sequence_id)
    running = [_Beam()]
    ended: list[_Beam] = []

    def score(beam: _Beam) -> float:
        return float(beam.logprob / len(beam.token_ids) ** params.length_penalty)

    for length in range(1, first.max_tokens + 1):
        prompts = ((*first.prompt_token_ids, *beam.token_ids) for beam in running)
        this = Round(request, [replace(template, sequence_id=next(sequence_ids), prompt_token_ids=p) for p in prompts])
        yield this
        request.replica = this.replica
        updates = [this.updates[sequence.sequence_id] for sequence in this.sequences]
        if length == 1:
            request.post(SequenceUpdate(first.sequence_id, num_cached_tokens=updates[0].num_cached_tokens), time.time())
        if failed := next((update for update in updates if update.finish_reason in ("abort", "error")), None):
            assert failed.finish_reason is not None
            for index in range(width):
                _report(request, index, running[index % len(running)], failed.finish_reason, failed.stop_reason)
            return
        beams = _extensions(running, [update.logprobs[0] for update in updates], params.logprobs)
        running = []
        for place, beam in enumerate(beams):
            stops = beam.token_ids[-1] in stop_ids
            if place < width and (stops or length == first.max_tokens):
                ended.append(beam)
            if not stops:
                running.append(beam)
            if len(running) == width:
                break
        ended = sorted(ended, key=score, reverse=True)[:width]
        if len(ended) == width and score(running[0]) <= score(ended[-1]):
            break
    for index, beam in enumerate(ended):
        stops = (last := beam.token_ids[-1]) in stop_ids
        _report(
            request, index, beam, "stop" if stops else "length", last if stops and last != first.eos_token_id else None
        )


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


def _report(request: "Request", index: int, beam: _Beam, reason: FinishReason, cause: int | str | None) -> None:
    sequence_id = request.sequences[index].sequence_id
    update = SequenceUpdate(sequence_id, beam.token_ids, beam.positions, finish_reason=reason, stop_reason=cause)
    request.post(update, time.time())
