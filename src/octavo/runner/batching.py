"""Lays a plan's chunks out as one batch."""

from collections.abc import Sequence

import numpy as np

from octavo.backends.base import Batch
from octavo.core.plan import Chunk


def build_batch(chunks: Sequence[Chunk]) -> Batch:
    """Its outputs are each sampling chunk's last row and its drafts' rows, and then the rows that score prompts."""
    token_ids: list[int] = []
    positions: list[int] = []
    row_starts = [0]
    sampling_rows: list[int] = []
    scoring_rows: list[int] = []
    width = max(len(table) for chunk in chunks for table in chunk.block_tables)
    block_tables = np.zeros((len(chunks[0].block_tables), len(chunks), width), np.int32)
    for index, chunk in enumerate(chunks):
        if chunk.scored:
            shift = len(token_ids) - chunk.start - 1
            scoring_rows += range(chunk.scored.start + shift, chunk.scored.stop + shift)
        token_ids += chunk.token_ids[chunk.start : chunk.end]
        if chunk.samples:
            sampling_rows += range(len(token_ids) - 1, len(token_ids) + len(chunk.drafts))
            token_ids += chunk.drafts
        positions += range(chunk.start, chunk.start + chunk.num_rows)
        row_starts.append(len(token_ids))
        for group, table in enumerate(chunk.block_tables):
            block_tables[group, index, : len(table)] = table
    return Batch(
        token_ids=np.array(token_ids, np.int32),
        positions=np.array(positions, np.int32),
        row_starts=np.array(row_starts, np.int32),
        block_tables=block_tables,
        output_rows=np.array(sampling_rows + scoring_rows, np.int32),
    )
