"""Loads an inventory onto a back end, holding only the tensors of one matrix at a time."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from octavo.backends.base import Backend, HostMatrix, HostTensor, Matrix, PackedTensor, Stack
from octavo.checkpoint.formats import FLOAT32, Format, IntegerFormat, PackedFormat
from octavo.checkpoint.respell import respell
from octavo.checkpoint.slices import take_rows
from octavo.checkpoint.tensors import Tensors
from octavo.core.errors import StartupError
from octavo.loading.inventory import Inventory, Part, Product
from octavo.loading.weight_map import LoadedMatrix, WeightMap


class Loader:
    def __init__(
        self, backend: Backend, tensors: Tensors, dtype: np.dtype[Any] | None, on_read: Callable[[int], None]
    ) -> None:
        """`tensors` gives a rank's slices, whose shapes have been checked.

        Plain weights are converted to `dtype`, if one is given. `on_read` is told each tensor's number of values.
        """
        self._backend = backend
        self._tensors = tensors
        self._dtype = dtype
        self._on_read = on_read
        self._ready: Iterator[Matrix] | None = None
        self._last_cut: dict[tuple[str, int | None, Format], HostMatrix] = {}
        """The tensor that a part last took some rows of, so that it is read once for all its parts."""

    def load(self, inventory: Inventory, ready: Iterable[Matrix] | None = None) -> WeightMap:
        """`ready` has the matrices of an earlier load of the same inventory, in the order of its map's `loaded`."""
        self._ready = None if ready is None else iter(ready)
        weights = WeightMap(inventory.slices)
        for listed in dict.fromkeys(inventory.products):
            weights.handles[listed] = [
                self._product(product, weights) for product in listed.separated(self._tensors.format)
            ]
        self._last_cut.clear()
        for name, float32 in inventory.vectors.items():
            values = self._floats(name, FLOAT32) if float32 else self._vector(name)
            if offset := inventory.vector_offsets.get(name):
                values = values.astype(np.float32) + np.float32(offset)
            weights.vectors[name] = self._backend.load_vector(values.reshape(-1))
        return weights

    def _product(self, product: Product, weights: WeightMap) -> Matrix | Stack:
        matrices = []
        for parts, kind in zip(product.members, product.formats(self._tensors.format, self._dtype), strict=True):
            matrices.append(self._matrix(product, parts, kind) if self._ready is None else next(self._ready))
            weights.loaded.append(LoadedMatrix(matrices[-1], parts, product))
        return self._backend.load_stack(matrices) if product.is_stack else matrices[0]

    def _matrix(self, product: Product, parts: Sequence[Part], kind: Format) -> Matrix:
        if product.id_bound is not None:
            self._on_read(product.outputs * product.inputs)
            return self._backend.load_matrix(
                [self._tensors.read_ids(parts[0].tensor, product.id_bound).astype(np.float32)]
            )
        pieces = [self._rows(part, kind) for part in parts]
        if product.transposed:
            pieces = [np.ascontiguousarray(np.asarray(piece).T) for piece in pieces]
        bias = np.concatenate([self._bias(part) for part in parts]) if product.bias else None
        if product.gated:
            gate, up = pieces
            assert product.activation is not None
            return self._backend.load_gated_matrix(
                gate, up, bias, activation=product.activation, in_bulk=product.in_bulk
            )
        return self._backend.load_matrix(pieces, bias, activation=product.activation, in_bulk=product.in_bulk)

    def _bias(self, part: Part) -> HostTensor:
        values = self._vector(f"{part.tensor.removesuffix('.weight')}.bias", part.member)
        return values[part.first_row :][: part.num_rows].astype(np.float32)

    def _rows(self, part: Part, kind: Format) -> HostMatrix:
        name = part.tensor
        member = part.member
        if (weight := self._last_cut.get(key := (name, member, kind))) is None:
            self._last_cut.clear()
            weight = self._read(name, member) if isinstance(kind, PackedFormat) else self._floats(name, kind, member)
            if (
                isinstance(kind, IntegerFormat)
                and isinstance(weight, PackedTensor)
                and kind != self._tensors.format(name)
            ):
                weight = respell(weight, kind)
        if part.first_row is None:
            return weight
        self._last_cut[key] = weight
        return take_rows(weight, range(part.first_row, part.first_row + part.num_rows))

    def _vector(self, name: str, member: int | None = None) -> HostTensor:
        return self._floats(name, FLOAT32 if self._dtype is None else self._dtype, member)

    def _floats(self, name: str, dtype: np.dtype[Any], member: int | None = None) -> HostTensor:
        stored = self._read(name, member)
        tensor: HostTensor = stored.dequantise() if isinstance(stored, PackedTensor) else stored
        if tensor.dtype == dtype:
            return tensor
        with np.errstate(over="ignore"):
            converted = tensor.astype(dtype)
        if dtype == np.float16 and np.isinf(converted).any():
            raise StartupError(f"{name!r} holds values too large for float16; use --dtype auto or bfloat16.")
        return converted

    def _read(self, name: str, member: int | None) -> HostMatrix:
        tensor = self._tensors.read(name, member)
        self._on_read(math.prod(tensor.shape))
        return tensor


@contextmanager
def progress_bar(description: str, total: int, *, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar. Only a terminal gets one, so logs stay clean and rich is not imported."""
    if not shown or sys.stderr is None or not sys.stderr.isatty():
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(description, total=total)
        yield lambda amount: progress.advance(task, amount)
