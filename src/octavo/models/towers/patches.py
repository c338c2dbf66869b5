"""A tile as rows of patches, in the order that makes merging cheap: each token's patches follow one another.

Attention does not depend on the order of rows, as long as each row keeps its position.
"""

import numpy as np
from numpy.typing import ArrayLike

from octavo.backends.base import ROPE_AXES, Batch, DeviceBatch, Floats, Ints
from octavo.core.pictures import Tile, VisionInfo
from octavo.models.ops import Ops, Rows

_ALL = slice(None)


class Patches:
    def __init__(self, tile: Tile, vision: VisionInfo, window: int | None = None) -> None:
        """With `window`, tokens are grouped into squares of so many each way. Else they go row by row."""
        self._tile = tile
        self._size = vision.patch_size
        self.height, self.width = tile.height // self._size, tile.width // self._size
        self.count = self.height * self.width
        merge = vision.merge_size
        self.per_token = merge * merge
        token_rows, token_columns = np.divmod(np.arange(self.count // self.per_token), self.width // merge)
        side = window or self.count
        windows = token_rows // side * self.width + token_columns // side
        self.token_order = np.argsort(windows, kind="stable")
        self.window_starts = np.r_[0, np.unique(windows, return_counts=True)[1].cumsum() * self.per_token]
        inner_rows, inner_columns = np.divmod(np.arange(self.per_token), merge)
        self.rows: Ints = (token_rows[self.token_order, None] * merge + inner_rows).ravel()
        self.columns: Ints = (token_columns[self.token_order, None] * merge + inner_columns).ravel()

    def values(self, rows: slice = _ALL, *, channels_first: bool = True, frames: int = 1) -> Floats:
        """Normalised, each as [3, frames, size, size] or else as [size, size, 3]. Every frame is the picture."""
        tile, size = self._tile, self._size
        mean, std, rescale = tile.normalisation
        pixels = np.frombuffer(tile.pixels, np.uint8).reshape(tile.height, tile.width, 3)
        pixels = pixels[: self.height * size, : self.width * size].reshape(self.height, size, self.width, size, 3)
        patches = pixels[self.rows[rows], :, self.columns[rows]].reshape(-1, size * size, 3)
        values = np.empty((len(patches), 3, frames, size * size) if channels_first else patches.shape, np.float32)
        for channel in range(3):
            out = values[:, channel] if channels_first else values[:, None, :, channel]
            np.multiply(patches[:, None, :, channel], np.float32(rescale / std[channel]), out=out)
            out -= np.float32(mean[channel] / std[channel])
        return values.reshape(len(patches), -1)

    def grid(self, ops: Ops, *, in_windows: bool = False) -> DeviceBatch:
        """For attention, with each patch's row and column on rope's first two axes."""
        offsets = np.zeros((self.count, ROPE_AXES), np.int32)
        offsets[:, 0], offsets[:, 1] = self.rows, self.columns
        return _upload(ops, np.zeros(self.count, np.int32), self.window_starts if in_windows else None, offsets)

    def of_each_token(self, ops: Ops, x: Rows, tokens: slice = _ALL) -> list[Rows]:
        """Each token's first patch, then each one's second, and so on. The tokens are row by row again."""
        firsts = np.argsort(self.token_order)[tokens] * self.per_token
        return [ops.select_outputs(x, numbered(ops, firsts + index)) for index in range(self.per_token)]

    def merged(self, ops: Ops, x: Rows, tokens: slice = _ALL) -> Rows:
        """Each token's patches side by side."""
        return ops.join_columns(self.of_each_token(ops, x, tokens))

    def pooled(self, ops: Ops, x: Rows) -> Rows:
        """The mean of each token's patches."""
        mean = None
        for part in self.of_each_token(ops, x):
            mean = ops.scale(part, 1 / self.per_token, mean)
        assert mean is not None
        return mean


def numbered(ops: Ops, numbers: ArrayLike) -> DeviceBatch:
    """One sequence, in which these are the tokens, the positions and the output rows alike."""
    return _upload(ops, numbers, None, None)


def _upload(ops: Ops, numbers: ArrayLike, row_starts: Ints | None, rope_offsets: Ints | None) -> DeviceBatch:
    ids = np.array(numbers, np.int32)
    starts = np.array([0, len(ids)] if row_starts is None else row_starts, np.int32)
    tables = np.zeros((1, len(starts) - 1, 1), np.int32)
    return ops.upload(Batch(ids, ids, starts, tables, ids, rope_offsets=rope_offsets))
