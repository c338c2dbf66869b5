"""A batch as the kernels see it, and a forward pass recorded once and replayed in a single native call.

Only an exchange with ranks that share no memory cuts that call in two.
"""

from collections.abc import Callable
from ctypes import Structure, addressof, c_int32
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import TypeAlias, cast

import numpy as np

from octavo.backends.base import Batch, Floats, Ints
from octavo.backends.cpu import abi
from octavo.backends.cpu.library import Call, Library
from octavo.backends.cpu.memory import Activations, Buffers

_ARRAYS = (
    *("token_ids", "positions", "row_starts", "block_tables", "output_rows"),
    *("adapter_slots", "token_type_ids", "rope_offsets", "lookahead"),
)
_SLOT_ARRAYS = ("sources", "num_pending", "saves", "pending_slots", "pending_indices")

Pause: TypeAlias = Callable[[], None]


@dataclass(frozen=True, eq=False)
class Rope:
    inverse_frequencies: Floats
    magnitude: float
    axes: Ints | None = None


class NativeBatch:
    """Stays at one address while its contents change, so recorded calls can point at it."""

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self._native = abi.Batch()
        self.address = addressof(self._native)
        self.tokens = c_int32.from_buffer(self._native, abi.Batch.tokens.offset)
        self.outputs = c_int32.from_buffer(self._native, abi.Batch.outputs.offset)
        self.cos_sin: dict[Rope, Activations] = {}
        """The first layer that uses a rope computes its angles for all the others."""

    def fill(self, batch: Batch) -> None:
        assert max(len(batch.token_ids), len(batch.output_rows)) <= self.max_tokens, "the step exceeds its limits"
        native = self._native
        given = {name: getattr(batch, name) for name in _ARRAYS}
        if batch.slot_access is not None:
            given |= {name: getattr(batch.slot_access, name) for name in _SLOT_ARRAYS}
        native.pictured = 0
        if (pictures := batch.picture_rows) is not None:
            given["picture_rows"] = pictures.rows
            self._embeddings = np.ascontiguousarray(pictures.embeddings, np.float32)
            native.embeddings = abi.address(self._embeddings)
            native.pictured, native.embedding_width = self._embeddings.shape
        self._arrays = [None if array is None else np.ascontiguousarray(array, np.int32) for array in given.values()]
        for name, array in zip(given, self._arrays, strict=True):
            setattr(native, name, abi.address(array))
        native.tokens = len(batch.token_ids)
        native.outputs = len(batch.output_rows)
        _, native.sequences, native.table_width = batch.block_tables.shape


class RecordedStep:
    def __init__(
        self, library: Library, calls: list[Call | Pause], batch: NativeBatch, result: Activations, owners: object
    ) -> None:
        """`owners` keep alive the memory that the calls point at."""
        self._segments: list[Callable[[], None]] = []
        for are_pauses, run in groupby(calls, callable):
            if are_pauses:
                self._segments += cast(list[Pause], list(run))
            else:
                self._segments.append(partial(library.run, library.link(cast(list[Call], list(run)))))
        self._batch = batch
        self._result = result
        self._owners = (calls, owners)

    def __call__(self, batch: Batch) -> Activations:
        self._batch.fill(batch)
        for segment in self._segments:
            segment()
        return self._result


class Dispatcher:
    """Where ops get their outputs and send their calls: straight to the kernels, or into a recording."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._buffers = Buffers()
        self._recorded: list[Call | Pause] | None = None

    def new(self, capacity: int, width: int, count: c_int32) -> Activations:
        return self._buffers.take(capacity, width, count)

    def new_like(self, x: Activations, width: int) -> Activations:
        return self.new(x.capacity, width, x.count)

    def call(self, name: str, arguments: Structure) -> None:
        if self._recorded is None:
            self._library.call(name, arguments)
        else:
            self._recorded.append((name, arguments))

    def pause(self, action: Pause) -> None:
        """Have Python act on activations between the calls so far and the next."""
        if self._recorded is None:
            action()
        else:
            self._recorded.append(action)

    def cos_sin(self, rope: Rope, batch: NativeBatch) -> Activations:
        """Each token's cosines, and then its sines."""
        if rope not in batch.cos_sin:
            out = batch.cos_sin[rope] = self.new(batch.max_tokens, 2 * len(rope.inverse_frequencies), batch.tokens)
            frequencies, axes = abi.address(rope.inverse_frequencies), abi.address(rope.axes)
            self.call("cos_sin", abi.CosSinArguments(out.native, batch.address, frequencies, axes, rope.magnitude))
        return batch.cos_sin[rope]

    def record(self, forward: Callable[[NativeBatch], Activations], max_tokens: int) -> RecordedStep:
        # A recording has buffers of its own, since each replay writes to them again.
        batch = NativeBatch(max_tokens)
        shared_buffers = self._buffers
        self._buffers = Buffers(recording=True)
        self._recorded = []
        try:
            return RecordedStep(self._library, self._recorded, batch, forward(batch), (self._buffers, forward))
        finally:
            self._buffers = shared_buffers
            self._recorded = None
