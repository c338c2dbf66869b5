"""The profiling run: made-up steps that need every kernel, and as much memory, as any real step within the limits."""

from collections.abc import Iterator
from dataclasses import replace

from octavo.backends.base import StepLimits
from octavo.core.adapter import Adapter
from octavo.core.cache_layout import CacheLayout
from octavo.core.pictures import Normalisation, Tile, VisionInfo
from octavo.core.plan import Chunk, SamplingRule, StateRoute, StepPlan, TowerOrder, TowerRun

_NO_UPDATES = Adapter("profiling", "profiling", {})
"""Under --enable-lora it makes a step take the adapters' path."""
_PLAIN = SamplingRule(temperature=1.0)
_DEMANDING = replace(_PLAIN, repetition_penalty=1.1, logit_bias={0: 1.0}, allowed_token_ids=[0], num_logprobs=0)


def profiling_steps(layout: CacheLayout, limits: StepLimits) -> Iterator[StepPlan]:
    """They use only block 0 and slot 0. The largest come first, so that the others fit in what those free."""

    def chunk(start: int, end: int, rule: SamplingRule = _PLAIN) -> Chunk:
        tables = [[0] * -(-end // group.block_size) for group in layout.groups]
        route = StateRoute(None, 0, ((end, 0),)) if layout.slots.count else None
        return Chunk([0] * end, end, start, end, tables, rule, samples=True, adapter=_NO_UPDATES, state_route=route)

    def prompts(num_tokens: int) -> list[Chunk]:
        return [chunk(0, min(left, limits.max_context)) for left in range(num_tokens, 0, -limits.max_context)]

    # One token at the end of the context sizes all that grows with it, and takes little time.
    num_tokens = limits.max_tokens
    while num_tokens:
        far = [chunk(limits.max_context - 1, limits.max_context)]
        yield StepPlan(far + prompts(num_tokens - 1)[: limits.max_sequences - 1])
        if limits.max_sequences == 1 and num_tokens > 1:
            yield StepPlan([chunk(max(limits.max_context - num_tokens, 0), limits.max_context)])
        num_tokens = 1 << (num_tokens - 1).bit_length() >> 1
    for rule in (_PLAIN, _DEMANDING):
        # The token counts as output, for the penalty.
        yield StepPlan([replace(chunk(0, 1, rule), num_prompt_tokens=0) for _ in range(limits.max_sequences)])


def profiling_tiles(vision: VisionInfo, max_context: int, piece_flops: float) -> Iterator[StepPlan]:
    """The largest tile, and where sizes vary, ever smaller ones. No output is kept."""
    num_tokens = min(vision.max_tile_tokens, max_context)
    while num_tokens:
        height = vision.tile_size or vision.token_size
        width = vision.tile_size or vision.token_size * num_tokens
        tile = Tile(b"", bytes(3 * height * width), height, width, Normalisation())
        yield StepPlan([], tower=TowerOrder(runs=[TowerRun(b"", tile, 1.0)], piece_flops=piece_flops))
        num_tokens = 0 if vision.tile_size else num_tokens // 2
    yield StepPlan([], tower=TowerOrder(clears=True))
