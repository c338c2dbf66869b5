"""`--quantization`: which weights are quantised at load and into what, or which kind of checkpoint is expected."""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from octavo.backends.base import HostMatrix, HostTensor, IntegerTensor, PackedTensor, QuantisedTensor
from octavo.backends.host_weights import RunValues
from octavo.checkpoint.formats import (
    FLOAT32,
    Format,
    IntegerFormat,
    PackedFormat,
    Packing,
    Weight,
)
from octavo.checkpoint.slices import FormatOf
from octavo.checkpoint.tensors import Tensors
from octavo.core.cache_folder import cache_root
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import SettingError
from octavo.loading.bit_widths import choose_format
from octavo.loading.packed_cache import PackedCache
from octavo.loading.quantiser import quantise
from octavo.loading.shares import Share
from octavo.models.base import Role

if TYPE_CHECKING:
    from octavo.backends.cpu.library import Library

logger = logging.getLogger(__name__)

CHECKPOINT_METHODS = {
    **dict.fromkeys(["awq", "awq_marlin", "auto_awq"], ("awq",)),
    **dict.fromkeys(["gptq", "gptq_marlin", "auto_gptq"], ("gptq",)),
    **{method: (method,) for method in ("compressed-tensors", "fbgemm_fp8", "mxfp4", "gguf")},
    **dict.fromkeys(["modelopt", "modelopt_fp4", "modelopt_mixed"], ("modelopt",)),
    "compressed_tensors": ("compressed-tensors",),
    "moe_wna16": ("awq", "gptq"),
    "fp8": ("fp8", None),
}
"""vLLM's names, each with the values of `quant_method` that it goes with. Octavo picks its own kernels."""
AT_LOAD = ("int8", "int4", "fp8")


class Quantisation:
    def __init__(self, args: EngineArgs, stored_method: str | None) -> None:
        """Refuses a name that is unknown, or that the checkpoint's method belies."""
        self._args = args
        name = None if args.quantization is None else str(args.quantization).lower()
        if name not in (None, "none", "int8", "int4"):
            _check_method(str(name), stored_method)
        self._name = name if name in AT_LOAD and not (name == "fp8" and stored_method) else None

    def formats(self, share: Share) -> FormatOf:
        """How a rank will hold each of its weights."""
        targets = self._targets(share)
        return lambda name: targets[name].format if name in targets else share.format_of(name)

    @contextmanager
    def applied(self, tensors: Tensors, share: Share, files: Sequence[Path], config: object) -> Iterator[Tensors]:
        """`tensors` gives the share's slices, so a rank rounds only its own, and no cut falls inside a run.

        `files` and `config` identify the weights, for the cache. Dummy ones have no files, and are not kept.
        """
        if not (targets := self._targets(share)):
            yield tensors
            return
        root = cache_root()
        variant = str(self._name)
        parallel = share.rank.parallel
        if parallel.tensor > 1:
            variant += f"-{'ep' if parallel.experts else 'tp'}{parallel.tensor}.{share.rank.tensor}"
        if parallel.replicas > 1:
            variant += f"-dp{parallel.replicas}.{share.rank.replica}"
        cache = PackedCache(root, files, variant, config) if root and files else None
        with ExitStack() as stack:
            library = functools.cache(lambda: self._kernels(stack))
            yield QuantisedTensors(tensors, targets, share.inventory.slices, cache, library)

    def _targets(self, share: Share) -> dict[str, Weight]:
        """The weights to quantise, with their new formats."""
        targets = {}
        for product in share.inventory.products if self._name else ():
            if product.dequantised or product.float32:
                continue
            for part in product.parts:
                if product.plain and (self._name == "fp8" or part.role is not Role.TABLE):
                    continue
                kind = choose_format(str(self._name), product, part, share.whole)
                if _is_worth_converting(share.format_of(part.tensor), kind):
                    targets[part.tensor] = Weight(share.inventory.weights[part.tensor].shape, kind)
        return targets

    def _kernels(self, stack: ExitStack) -> "Library | None":
        if self._args.backend == "portable":  # It must work where the kernels do not.
            return None
        from octavo.backends.cpu.library import load_library

        return stack.enter_context(closing(load_library()))


def _check_method(name: str, stored: str | None) -> None:
    if name not in CHECKPOINT_METHODS:
        raise SettingError(
            f"--quantization {name} cannot be honoured, as Octavo quantises to {', '.join(AT_LOAD)} and reads "
            "AWQ, GPTQ, compressed-tensors, ModelOpt, FP8, MXFP4 and GGUF; pass int8 or int4, or remove it."
        )
    if stored not in CHECKPOINT_METHODS[name]:
        found = f"is quantised with {stored}; remove the flag" if stored else "is not quantised; pass int8 or int4"
        raise SettingError(f"--quantization {name} cannot be honoured, as the checkpoint {found}.")


def _is_worth_converting(stored: Format, kind: PackedFormat) -> bool:
    """Integers and FP4 that are narrow enough already would only lose by a second rounding."""
    if isinstance(kind, Packing):
        return not isinstance(stored, PackedFormat)
    if isinstance(stored, Packing):
        return stored.name == "fp8"
    return not (isinstance(stored, IntegerFormat) and stored.bits <= kind.bits)


class QuantisedTensors:
    """Any source of weights, with some of them quantised as they are read, or fetched from the packed cache."""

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
        pairs = codes
        codes = np.empty(outputs * inputs, np.uint8)
        low, high = np.array_split(codes, 2)
        np.bitwise_and(pairs, 15, out=low)
        np.floor_divide(pairs[: len(high)], 16, out=high)
    codes = codes.reshape(outputs, inputs)
    return IntegerTensor(kind.bits, codes, kind.zero, kind.run, RunValues(scales), rotation=kind.rotation)
