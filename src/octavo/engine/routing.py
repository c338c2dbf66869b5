"""Which data-parallel replica gets a request."""

from collections.abc import Sequence

TOLERANCE = 1 / 8
"""A replica counts as busier only beyond this much more load, or a full server would lose hits over one sequence."""


def choose_replica(loads: Sequence[int], cached_tokens: Sequence[int], turn: int) -> int:
    """Of the least busy, the one with the most of the prompt in its cache. Equals take turns, from `turn` on."""
    limit = min(loads) * (1 + TOLERANCE)
    return min(
        (index for index, load in enumerate(loads) if load <= limit),
        key=lambda index: (-cached_tokens[index], loads[index], (index - turn) % len(loads)),
    )
