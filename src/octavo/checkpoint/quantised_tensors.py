"""Any source of weights, with some of them quantised as they are read, or fetched from the packed cache."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from octavo.backends.base import HostMatrix, HostTensor, IntegerTensor, PackedTensor, QuantisedTensor
from octavo.backends.host_weights import RunValues
from octavo.checkpoint.formats import FLOAT32, Format, IntegerFormat, PackedFormat, Weight
from octavo.checkpoint.packed_cache import PackedCache
from octavo.checkpoint.quantiser import quantise
from octavo.checkpoint.tensors import Tensors

if TYPE_CHECKING:
    from octavo.backends.cpu.library import Library

logger = logging.getLogger(__name__)


class QuantisedTensors:
    def __init__(
        self,
        source: Tensors,
        targets: Mapping[str, Weight],
        slices: Mapping[str, object],
        cache: PackedCache | None,
        library: "Callable[[], Library | None]",
    ) -> None:
        """`targets` has the weights to quantise, with their new formats, and `slices` says which part the source gives.

        Only a weight that is not in the cache asks for the `library`.
        """
        self._source = source
        self._targets = targets
        self._slices = slices
        self._cache = cache
        self._library = library
        self._has_missed = False

    def format(self, name: str) -> Format:
        return self._targets[name].format if name in self._targets else self._source.format(name)

    def read(self, name: str, member: int | None = None) -> HostMatrix:
        if name not in self._targets:
            return self._source.read(name, member)
        shape, kind = self._targets[name]
        details = shape, kind, self._slices.get(name)
        assert isinstance(kind, PackedFormat)
        entry = name if member is None else f"{name}.{member}"
        if self._cache and (content := self._cache.get(entry, details)) is not None:
            return _decode(content, shape[-2], shape[-1], kind)
        self._announce()
        tensor = quantise(name, self._source.read(name, member), kind, self._library())
        if self._cache:
            self._cache.put(entry, details, _encode(tensor))
        return tensor

    def read_ids(self, name: str, bound: int) -> HostTensor:
        return self._source.read_ids(name, bound)

    def _announce(self) -> None:
        if self._cache and not self._has_missed:
            reason = "; what was there is damaged or outdated" if self._cache.num_rejected else ""
            logger.info("Quantising the weights, and keeping them in %s%s", self._cache.folder, reason)
        self._has_missed = True


def _encode(tensor: PackedTensor) -> list[NDArray[np.uint8]]:
    """The scales, and then the codes. Of 4-bit ones, the second half goes in the high nibbles of the first."""
    codes = tensor.codes.reshape(-1)
    if isinstance(tensor, IntegerTensor) and tensor.bits == 4:
        low, high = np.array_split(codes, 2)
        codes = low.copy()
        codes[: len(high)] |= high * 16
    scales = tensor.scales.base if isinstance(tensor, IntegerTensor) else tensor.scales
    return [scales.reshape(-1).view(np.uint8), codes]


def _decode(content: NDArray[np.uint8], outputs: int, inputs: int, kind: PackedFormat) -> PackedTensor:
    dtype, run = (kind.scales.dtype, kind.run) if isinstance(kind, IntegerFormat) else (FLOAT32, inputs)
    scale_bytes, codes = np.split(content, [outputs * math.ceil(inputs / run) * dtype.itemsize])
    scales = scale_bytes.view(dtype).reshape(outputs, -1)
    if not isinstance(kind, IntegerFormat):
        return QuantisedTensor(kind.name, codes.reshape(outputs, inputs), scales, kind.block)
    if kind.bits == 4:
        pairs, codes = codes, np.empty(outputs * inputs, np.uint8)
        low, high = np.array_split(codes, 2)
        np.bitwise_and(pairs, 15, out=low)
        np.floor_divide(pairs[: len(high)], 16, out=high)
    codes = codes.reshape(outputs, inputs)
    return IntegerTensor(kind.bits, codes, kind.zero, kind.run, RunValues(scales), rotation=kind.rotation)
