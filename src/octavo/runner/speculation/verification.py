"""Checks drafts by drawing each of their tokens just as a step of its own would have."""

from collections.abc import Sequence
from itertools import islice

from octavo.core.plan import Chunk, ChunkResult
from octavo.runner.sampler import Head, Sampler


def sample_and_verify(sampler: Sampler, chunks: Sequence[Chunk], head: Head) -> list[ChunkResult]:
    if not any(chunk.drafts for chunk in chunks):
        return sampler(chunks, head)
    drawn = iter(sampler([draw for chunk in chunks for draw in (chunk, *_after_drafts(chunk))], head))
    return [_accept(chunk.drafts, list(islice(drawn, 1 + len(chunk.drafts)))) for chunk in chunks]


def _after_drafts(chunk: Chunk) -> list[Chunk]:
    """The chunks that would come next, were the drafts right: penalties and bans see them as output."""
    if not chunk.drafts:
        return []
    token_ids = [*chunk.token_ids[: chunk.end], *chunk.drafts]
    masks = chunk.draft_masks or [None] * len(chunk.drafts)
    return [
        Chunk(token_ids, chunk.num_prompt_tokens, start, start + 1, chunk.block_tables, chunk.rule, True, mask=mask)
        for start, mask in enumerate(masks, chunk.end)
    ]


def _accept(drafts: Sequence[int], drawn: list[ChunkResult]) -> ChunkResult:
    count = 0
    while count < len(drafts) and drawn[count].token_id == drafts[count]:
        count += 1
    drawn[0].followers = drawn[1 : 1 + count]
    return drawn[0]
