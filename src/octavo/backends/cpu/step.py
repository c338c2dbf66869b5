"""A batch as the kernels see it, and a forward pass recorded once and replayed in a single native call."""

from ctypes import Structure, addressof, c_int32
from dataclasses import dataclass

import numpy as np

from octavo.backends.base import Batch, Floats
from octavo.backends.cpu import abi
from octavo.backends.cpu.library import Call, Library
from octavo.backends.cpu.memory import Activations, Buffers

_ARRAYS = ("token_ids", "positions", "row_starts", "block_tables", "output_rows")


@dataclass(frozen=True, eq=False)
class Rope:
    inverse_frequencies: Floats
    magnitude: float


class NativeBatch:
    """Stays at one address while its contents change, so recorded calls can point at it."""

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self._native = abi.Batch()
        self.address = addressof(self._native)
        self.tokens = c_int32.from_buffer(self._native, abi.Batch.tokens.offset)
        self.outputs = c_int32.from_buffer(self._native, abi.Batch.outputs.offset)
        self.rotations: dict[Rope, Activations] = {}
        """The first layer that uses a rope computes its angles for all the others."""

    def fill(self, batch: Batch) -> None:
        assert max(len(batch.token_ids), len(batch.output_rows)) <= self.max_tokens, "the step exceeds its limits"
        native = self._native
        self._arrays = [np.ascontiguousarray(getattr(batch, name), np.int32) for name in _ARRAYS]
        for name, array in zip(_ARRAYS, self._arrays, strict=True):
            setattr(native, name, abi.address(array))
        native.tokens, native.outputs = len(batch.token_ids), len(batch.output_rows)
        _, native.sequences, native.table_width = batch.block_tables.shape


class Recording:
    """Collects the calls of a forward pass instead of making them."""

    def __init__(self) -> None:
        self.buffers = Buffers()
        self.calls: list[Call] = []

    def call(self, name: str, arguments: Structure) -> None:
        self.calls.append((name, arguments))


class RecordedStep:
    def __init__(
        self, library: Library, recording: Recording, batch: NativeBatch, result: Activations, forward: object
    ) -> None:
        self._library = library
        self._table = library.link(recording.calls)
        self._batch = batch
        self._result = result
        self._pointed_at = (recording, forward)  # the arguments and buffers, and the weights and cache

    def __call__(self, batch: Batch) -> Activations:
        self._batch.fill(batch)
        self._library.run(self._table)
        return self._result
