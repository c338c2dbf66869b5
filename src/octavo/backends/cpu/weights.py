"""Packs weights and adapters into the panels that kernels/matrix.h describes, and quantises weights to integers."""

import math
from collections.abc import Mapping, Sequence
from ctypes import addressof, c_void_p
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from octavo.backends.base import Floats, HostMatrix, HostTensor, IntegerTensor, Ints, LowRank, QuantisedTensor
from octavo.backends.cpu import abi
from octavo.backends.cpu.library import Library
from octavo.backends.cpu.memory import Arena, Bytes, round_up
from octavo.backends.host_weights import FP4_LEVELS, SCALE_DTYPES, RunValues, for_each_row

# float16 has more significant bits than the 12-bit code can hold.
_INTEGER_FORMATS = {abi.Format.BFLOAT16: abi.Format.FIXED12, abi.Format.FLOAT16: abi.Format.FIXED16}
_SPLIT_FORMATS = dict.fromkeys(_INTEGER_FORMATS, abi.Format.SPLIT16)
_SPLIT_STEP = 64
"""The inputs that one of its tiles takes."""
_FIXED_FORMATS = {*_INTEGER_FORMATS.values(), abi.Format.SPLIT16}


@dataclass
class PackedMatrix:
    """Recorded calls point at `native`, so they see the adapters that are set later."""

    native: abi.Matrix
    data: Bytes
    bias: Floats | None
    input_order: Ints | None
    input_scales: Floats | None
    adapters: dict[int, tuple["PackedMatrix", "PackedMatrix"]] = field(default_factory=dict)
    adapter_table: object = None

    def export(self) -> list[Bytes]:
        """Of unquantised weights with no adapter: its fields, data, bias and input scales."""
        native = abi.Matrix.from_buffer_copy(self.native)
        native.data = native.bias = native.input_scales = None
        assert not any(getattr(native, name) for name, kind, *_ in native._fields_ if kind is c_void_p)
        vectors = (np.empty(0, np.float32) if one is None else one for one in (self.bias, self.input_scales))
        return [np.frombuffer(bytes(native), np.uint8), self.data, *(vector.view(np.uint8) for vector in vectors)]

    @cached_property
    def alone(self) -> c_void_p:
        """The list of matrices that a dense product takes."""
        return c_void_p(addressof(self.native))


class PackedStack:
    def __init__(self, matrices: Sequence[PackedMatrix]) -> None:
        shapes = {(m.native.N, m.native.K, m.native.gated) for m in matrices}
        assert len(shapes) == 1, "the matrices of a stack have one shape"
        self.N, self.K, _ = shapes.pop()
        self.matrices = list(matrices)
        self.addresses = np.array([addressof(matrix.native) for matrix in matrices], np.uint64)


class Packer:
    def __init__(self, library: Library, *, exact: bool) -> None:
        self.arena = Arena(256 << 20)
        self._adapter_arena = Arena(8 << 20)  # small regions, since one is freed only when all its adapters are
        self._library = library
        self.exact = exact
        self.integer_products = library.variant.integer_products and not exact
        """Whether 16-bit weights multiply as int16."""
        self.bfloat16_products = library.variant.bfloat16_products and not exact

    def pack(
        self,
        parts: Sequence[HostMatrix],
        bias: HostTensor | None,
        *,
        gated: bool,
        in_bulk: bool = False,
        arena: Arena | None = None,
    ) -> PackedMatrix:
        K = parts[0].shape[1]
        num_rows = sum(part.shape[0] for part in parts)
        assert all(part.shape[1] == K for part in parts)
        source: _Source | _IntegerSource
        if integers := [part for part in parts if isinstance(part, IntegerTensor)]:
            source = _IntegerSource(integers, K, abi.Format.INT8, gated=gated)
            source.arguments.matrix.activation_bytes = 0 if self.exact else 1
        elif fp4 := [part for part in parts if isinstance(part, QuantisedTensor) and part.kind != "fp8"]:
            source = _IntegerSource([_fp4_pairs(part) for part in fp4], K, abi.Format.INT4, gated=gated)
            source.arguments.matrix.activation_bytes = 0 if self.exact else fp4[0].activation_bytes
        elif in_bulk and self.integer_products and self._library.has_tiles and K % _SPLIT_STEP == 0:
            source = _Source(parts, _SPLIT_FORMATS)
        elif self.bfloat16_products:
            source = _Source(parts, {abi.Format.BFLOAT16: abi.Format.BFLOAT16_QUADS})
        else:
            source = _Source(parts, _INTEGER_FORMATS if self.integer_products else {})
        native = source.arguments.matrix
        native.N = num_rows // 2 if gated else num_rows
        native.K = K
        native.gated = gated
        arena = arena or self.arena
        input_scales = None
        if isinstance(source, _Source) and native.format in _FIXED_FORMATS:
            input_scales = self._input_scales(source, K, arena)
        native.input_scales = abi.address(input_scales)
        data = arena.take(self._library.matrix_bytes(native))
        packed_bias = None if bias is None else _pack_bias(bias, 2 if gated else 1)
        native.data, native.bias = abi.address(data), abi.address(packed_bias)
        self._library.call("pack", source.arguments)
        return PackedMatrix(native, data, packed_bias, source.input_order, input_scales)

    def adopt(self, pieces: Sequence[Bytes]) -> list[PackedMatrix]:
        """The inverse of `export`."""
        matrices = []
        for fields, data, *vectors in zip(*[iter(pieces)] * 4, strict=True):
            bias, input_scales = (vector.view(np.float32) if len(vector) else None for vector in vectors)
            native = abi.Matrix.from_buffer_copy(fields.data)
            native.data, native.bias, native.input_scales = map(abi.address, (data, bias, input_scales))
            self.arena.used_bytes += round_up(len(data), 64) + round_up(len(vectors[1]), 64)
            matrices.append(PackedMatrix(native, data, bias, None, input_scales))
        return matrices

    def set_adapter(self, matrix: PackedMatrix, slot: int, parts: Sequence[LowRank]) -> None:
        assert slot >= 1
        matrix.adapters.pop(slot, None)
        if parts:
            matrix.adapters[slot] = self._pack_adapter(matrix.native, parts)
        table = (abi.Adapter * (max(matrix.adapters, default=0) + 1))()
        for index, (shrink, expand) in matrix.adapters.items():
            table[index] = abi.Adapter(addressof(shrink.native), addressof(expand.native))
        matrix.adapter_table = table
        matrix.native.adapters = addressof(table)
        matrix.native.adapter_slots = len(table)

    def _input_scales(self, source: "_Source", K: int, arena: Arena) -> Floats | None:
        """None stands for all ones."""
        scales = np.empty(K, np.float32)
        addresses = abi.address(source.rows), abi.address(scales)
        self._library.call("input_scales", abi.InputScalesArguments(*addresses, source.stored, len(source.rows), K))
        return None if (scales == 1).all() else arena.keep(scales)

    def _pack_adapter(self, base: abi.Matrix, parts: Sequence[LowRank]) -> tuple[PackedMatrix, PackedMatrix]:
        """Joins the parts into one pair of factors, which multiply as int16 if their base multiplies integers."""
        as_integers = base.format in _FIXED_FORMATS or (base.activation_bytes and self.integer_products)
        dtype = ml_dtypes.bfloat16 if as_integers else np.float32
        parts = [_normalise_lora_a(part) for part in parts] if as_integers else parts
        a = np.concatenate([part.a for part in parts]).astype(dtype, order="C")
        b = np.zeros((base.N * (2 if base.gated else 1), len(a)), dtype)
        first = 0
        assert a.shape[1] == base.K
        for part in parts:
            b[part.first_output : part.first_output + len(part.b), first : first + len(part.a)] = part.b
            first += len(part.a)
        arena = self._adapter_arena
        return self.pack([a], None, gated=False, arena=arena), self.pack([b], None, gated=base.gated, arena=arena)


def _normalise_lora_a(part: LowRank) -> LowRank:
    """Scales each row of A to about 1 by a power of two, and B's column by the inverse.

    Input scales would do this for a single adapter. They can't in a fused matrix, whose B's parts share no row.
    """
    _, exponents = np.frexp(np.median(np.abs(part.a), axis=1))
    return LowRank(part.first_output, np.ldexp(part.a, -exponents[:, None]), np.ldexp(part.b, exponents))


class _Source:
    """The address of each weight row of some parts, and of its scales."""

    input_order = None

    def __init__(self, parts: Sequence[HostMatrix], conversions: Mapping[abi.Format, abi.Format]) -> None:
        plain = [part for part in parts if isinstance(part, np.ndarray)]
        scaled = [part for part in parts if isinstance(part, QuantisedTensor)]
        formats = {abi.FLOAT_FORMATS[part.dtype.type] for part in plain} | {abi.Format.FP8 for _ in scaled}
        widths = {round_up(p.block[1], abi.GROUP if p.block[1] >= p.shape[1] else 1) for p in scaled} or {abi.GROUP}
        assert len(formats) == len(widths) == 1, "the parts of a matrix are stored alike"
        self.stored = formats.pop()
        block_inputs = widths.pop()
        assert block_inputs % 8 == 0
        self.rows = np.concatenate([abi.row_addresses(array) for array in plain or [part.codes for part in scaled]])
        self._scales = [np.ascontiguousarray(part.scales, np.float32) for part in scaled]
        scale_rows = [
            abi.row_addresses(scales)[np.arange(part.shape[0]) // part.block[0]]
            for part, scales in zip(scaled, self._scales, strict=True)
        ]
        self._scale_rows = np.concatenate(scale_rows) if scaled else None
        held = conversions.get(self.stored, self.stored)
        matrix = abi.Matrix(format=held, scale_inputs=math.gcd(block_inputs, abi.GROUP))
        addresses = abi.address(self.rows), abi.address(self._scale_rows)
        self.arguments = abi.PackArguments(matrix, *addresses, self.stored, block_inputs)


def _pack_bias(bias: HostTensor, halves: int) -> Floats:
    columns = abi.PANEL // halves
    outputs = len(bias) // halves
    padded = np.zeros((halves, round_up(outputs, columns)), np.float32)
    padded[:, :outputs] = bias.reshape(halves, outputs)
    return padded.reshape(halves, -1, columns).transpose(1, 0, 2).flatten()


# Integer weights, which kernels/integers.h lays out

_BASE_FORMATS = abi.FLOAT_FORMATS | {SCALE_DTYPES["fp4"]: abi.Format.E8M0}


def _fp4_pairs(part: QuantisedTensor) -> IntegerTensor:
    """FP4 as integer levels and halved scales, which byte products can take. Its codes stay two to a byte."""
    assert part.block[0] == 1
    scales = part.narrow_scales
    if part.row_scales is None:  # The kernels read an exponent of 0 as 0, so scales of 2 ** -126 and less vanish.
        halved = RunValues((np.maximum(scales.view(np.uint8), 1) - 1).view(scales.dtype))
    else:
        halved = RunValues(np.broadcast_to(part.row_scales / 2, scales.shape), scales)
    return IntegerTensor(4, part.codes, 0, part.block[1], halved, levels=for_each_row(FP4_LEVELS, len(scales)))


class _IntegerSource:
    """The arguments that pack some parts, and the arrays that they point at."""

    def __init__(self, parts: Sequence[IntegerTensor], K: int, stored: abi.Format, *, gated: bool) -> None:
        """`stored` is INT8 if codes come one to a byte, and INT4 if two."""
        first = parts[0]
        kinds = {(p.bits, p.zero, p.run, p.rotation, p.offsets is None, p.levels is None) for p in parts}
        assert len(kinds) == 1, "the parts of a matrix are stored alike"
        self._step_format = abi.Format.INT4 if first.bits == 2 else abi.Format.INT8
        scale_inputs = abi.GROUP if first.run >= K else math.gcd(first.run, abi.GROUP)
        assert scale_inputs % 16 == 0 and math.gcd(K, abi.GROUP) % first.rotation == 0
        self.input_order = None if first.input_order is None else np.array(first.input_order, np.int32)
        codes = [np.ascontiguousarray(part.codes) for part in parts]
        self._rows = np.concatenate([abi.row_addresses(part) for part in codes])
        self._tables: list[NDArray[Any] | None] = [*codes]
        self._runs = np.arange(0, K, scale_inputs) // first.run
        self.arguments = arguments = abi.PackArguments(rows=abi.address(self._rows), source_format=stored)
        matrix = arguments.matrix
        matrix.format = abi.Format[f"INT{first.bits}"]
        matrix.zero = first.zero
        if tables := [part.levels for part in parts if part.levels is not None]:
            assert all((table == (table if gated else tables[0])[0]).all() for table in tables), "a half has one table"
            matrix.levels[:] = [*tables[0][0], *tables[-1][0]]
            is_small = all(-16 <= level < 16 for level in matrix.levels)
            matrix.format, matrix.zero = (abi.Format.SMALL_LUT4, 16) if is_small else (abi.Format.LUT4, 128)
        matrix.scale_inputs = scale_inputs
        matrix.rotation = first.rotation
        matrix.input_order = abi.address(self.input_order)
        matrix.scales, arguments.scales = self._describe([part.scales for part in parts], scale_inputs)
        if offsets := [part.offsets for part in parts if part.offsets is not None]:
            matrix.offsets, arguments.offsets = self._describe(offsets, scale_inputs)

    def _describe(self, parts: Sequence[RunValues], scale_inputs: int) -> tuple[abi.RunLayout, abi.RunSource]:
        stepped = [part.steps for part in parts if part.steps is not None]
        values = RunValues(self._join([part.base for part in parts]), self._join(stepped) if stepped else None)
        bases = values.base
        layout = abi.RunLayout(_BASE_FORMATS[bases.dtype.type], base_inputs=scale_inputs)
        if values.steps is not None:
            layout.has_steps = True
            layout.step_format = self._step_format if values.steps.dtype == np.int8 else abi.Format.FP8
            if (shared := values.shared_bases(abi.GROUP // scale_inputs)) is not None:
                bases, layout.base_inputs = shared, abi.GROUP
        self._tables += bases, values.steps
        return layout, abi.RunSource(abi.address(bases), abi.address(values.steps))

    def _join(self, tables: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """One table for all parts, with a run's value repeated wherever a group cuts the run."""
        joined = np.concatenate(tables)
        return np.ascontiguousarray(joined if joined.shape[1] == len(self._runs) else joined[:, self._runs])


def round_to_integers(
    library: Library, rows: Floats, divisors: Floats, zero: int, run: int, rotation: int
) -> tuple[NDArray[np.uint8], HostTensor]:
    """[N, K] weights to codes [N, K] and bfloat16 scales [N, K / run]."""
    N, K = rows.shape
    assert rows.flags.c_contiguous and rows.flags.aligned
    assert run <= abi.GROUP and run % rotation == K % rotation == 0
    codes = np.empty(rows.shape, np.uint8)
    scales = np.empty((N, -(-K // run)), ml_dtypes.bfloat16)
    addresses = abi.address(rows), abi.address(divisors), abi.address(codes), abi.address(scales)
    library.call("quantise", abi.QuantiseArguments(*addresses, N, K, len(divisors), zero, run, rotation))
    return codes, scales
