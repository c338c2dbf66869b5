"""The integer dialects: values of (code - zero point) * scale, in groups that may be scattered over the inputs."""

import hashlib
import math
from abc import ABC, abstractmethod
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from octavo.backends.base import HostTensor, IntegerTensor, Ints
from octavo.backends.host_weights import RunValues
from octavo.checkpoint.dialects.parts import Block, Parts
from octavo.checkpoint.formats import RUN_UNIT, IntegerFormat, RunFormat
from octavo.checkpoint.slices import Slice

Bits = Literal[4, 8]
WIDTHS: tuple[Bits, ...] = (4, 8)
WORDS = (np.dtype(np.int32),)
WORD_BITS = 32


class IntegerWeight(ABC):
    """Codes and zero points are unsigned here. All but the codes are [outputs, groups]."""

    def __init__(self, parts: Parts, bits: Bits, block: Block, scales: str, groups: str, *, is_symmetric: bool) -> None:
        """`scales` and `groups` name parts. The second, if it is there, gives each input's group."""
        if block[1] < parts.inputs and block[1] % RUN_UNIT:
            raise parts.fault(scales, f"is for groups of {block[1]}", f"use a multiple of {RUN_UNIT}")
        self.parts, self.bits, self.block = parts, bits, block
        self._order = self._input_order(groups) if groups in parts else None
        dtype = parts[scales].dtype
        self.format = IntegerFormat(
            bits,
            2 ** (bits - 1),
            block[1],
            RunFormat(dtype),
            None if is_symmetric else RunFormat(dtype, has_steps=True),
            input_order=None if self._order is None else hashlib.sha256(self._order.data).digest(),
        )

    @abstractmethod
    def codes(self, member: int | None, rows: range, columns: range) -> NDArray[np.uint8]: ...

    @abstractmethod
    def scales(self, member: int | None) -> HostTensor: ...

    @abstractmethod
    def zero_points(self, member: int | None) -> NDArray[np.uint8]: ...

    def read(self, member: int | None, part: Slice) -> IntegerTensor:
        scales, middle = np.ascontiguousarray(self.scales(member)), self.format.zero
        run, columns = min(self.block[1], self.parts.inputs), part.columns or range(self.parts.inputs)
        offsets = None
        if self.format.offsets:  # With the sign in the base, the steps of 8 bits fit a signed byte.
            steps = np.subtract(self.zero_points(member), middle, order="C").view(np.int8)
            offsets = part.of_runs(RunValues(-scales, steps), run)
        pieces = [self.codes(member, rows, columns) for rows in part.rows or [range(self.parts.outputs)]]
        codes = np.concatenate(pieces) if pieces[1:] else pieces[0]
        codes = np.ascontiguousarray(codes) if self._order is None else codes.take(self._order, axis=1)
        shorter = run if part.columns is None else math.gcd(run, len(columns))
        return IntegerTensor(
            self.bits, codes, middle, shorter, part.of_runs(RunValues(scales), run), offsets, self._order
        )

    def _map_codes(self, part: str, member: int | None, rows: range, columns: range) -> HostTensor:
        return self.parts.map(part, member, lazily=(len(rows), len(columns)) != (self.parts.outputs, self.parts.inputs))

    def _input_order(self, part: str) -> Ints | None:
        """The order that brings each group's inputs together, unless they are together already."""
        parts = self.parts
        parts.require_type(part, (np.dtype(np.int32), np.dtype(np.int64)))
        if parts[part].shape != (parts.inputs,):
            raise parts.fault(part, f"has shape {list(parts[part].shape)} where [{parts.inputs}] is expected")
        groups, in_order = parts[part].map(), np.arange(parts.inputs) // self.block[1]
        if np.array_equal(groups, in_order) or (groups == -1).all():  # compressed-tensors starts them at -1.
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], in_order):
            raise parts.fault(part, f"does not deal the inputs into groups of {min(self.block[1], parts.inputs)}")
        return order


def num_words(count: int, bits: int) -> int:
    return -(-count * bits // WORD_BITS)


def words_of(values: range, bits: int) -> tuple[slice, slice]:
    """The words that hold these values, and where the values lie once those words are unpacked."""
    first, lead = divmod(values.start, WORD_BITS // bits)
    return slice(first, num_words(values.stop, bits)), slice(lead, lead + len(values))


def find_bits(parts: Parts, part: str, axis: int, count: int) -> Bits:
    """The width at which `count` values fill that axis of the part's words."""
    parts.require_type(part, WORDS)
    shape = parts[part].shape
    for bits in WIDTHS:
        if len(shape) >= 2 and shape[axis] == num_words(count, bits):
            return bits
    raise parts.fault(
        part,
        f"has shape {list(shape)}, which is not {parts.outputs} outputs and {parts.inputs} inputs of 4 or 8 bits",
        "use a copy of the model at one of those widths, with its own config.json",
    )


def unpack(words: HostTensor, bits: int, count: int) -> NDArray[np.uint8]:
    """The first `count` values of each row, which fill its words from the lowest bits up."""
    values = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        pairs = values.astype(np.uint16)
        pairs |= pairs << 4
        pairs &= 0x0F0F
        values = pairs.view(np.uint8)
    return values[:, :count]
