"""`--quantization`: which weights are quantised at load and into what, or which kind of checkpoint is expected."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from octavo.checkpoint.formats import WEIGHT_DTYPES, Format, IntegerFormat, PackedFormat, Packing, RunFormat, Weight
from octavo.checkpoint.packed_cache import PackedCache, cache_root
from octavo.checkpoint.quantised_tensors import QuantisedTensors
from octavo.checkpoint.slices import FormatOf
from octavo.checkpoint.tensors import Tensors
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import SettingError
from octavo.runner.split.roles import Role, role_of
from octavo.runner.split.shares import Share

if TYPE_CHECKING:
    from octavo.backends.cpu.library import Library

CHECKPOINT_METHODS = {
    **dict.fromkeys(["awq", "awq_marlin", "auto_awq"], ("awq",)),
    **dict.fromkeys(["gptq", "gptq_marlin", "auto_gptq"], ("gptq",)),
    **{method: (method,) for method in ("compressed-tensors", "fbgemm_fp8", "gguf")},
    "compressed_tensors": ("compressed-tensors",),
    "moe_wna16": ("awq", "gptq"),
    "fp8": ("fp8", None),
}
"""vLLM's names, each with the values of `quant_method` that it goes with. Octavo picks its own kernels."""
AT_LOAD = ("int8", "int4", "fp8")
TABLES = (Role.EMBEDDING, Role.HEAD)
SCALES = RunFormat(WEIGHT_DTYPES["bfloat16"])
ROTATION = 64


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
        root, variant, parallel = cache_root(), str(self._name), share.rank.parallel
        if parallel.tensor > 1:
            variant += f"-{'ep' if parallel.experts else 'tp'}{parallel.tensor}.{share.rank.tensor}"
        cache = PackedCache(root, files, variant, config) if root and files else None
        with ExitStack() as stack:
            library = functools.cache(lambda: self._kernels(stack))
            yield QuantisedTensors(tensors, targets, share.slices, cache, library)

    def _targets(self, share: Share) -> dict[str, Weight]:
        """The weights to quantise, with their new formats."""
        targets = {}
        for product in share.inventory.products if self._name else ():
            is_table = role_of(product.label) in TABLES
            if product.unpacked or (product.plain and (self._name == "fp8" or not is_table)):
                continue
            for name in product.sources:
                kind = self._format(name, product.inputs)
                if _is_worth_converting(share.format_of(name), kind):
                    targets[name] = Weight(share.inventory.weights[name].shape, kind)
        return targets

    def _format(self, name: str, inputs: int) -> PackedFormat:
        if self._name == "fp8":
            return Packing("fp8", (1, inputs))
        role, rotation = role_of(name), math.gcd(inputs, ROTATION)
        # Attention's values are few, and at 4 bits would make up a quarter of the loss.
        if self._name == "int8" or role in TABLES or name.endswith(".v_proj.weight"):
            return IntegerFormat(8, 128, 256, SCALES, rotation=rotation)
        # An MLP's largest activations meet weights near 0. Those round to exactly 0, unless they are rotated.
        return IntegerFormat(4, 8, 64, SCALES, rotation=1 if role is Role.MLP_OUTPUT else rotation)

    def _kernels(self, stack: ExitStack) -> "Library | None":
        if self._args.backend == "portable":  # It must work where the kernels do not.
            return None
        from octavo.backends.cpu.library import load_library

        return stack.enter_context(closing(load_library()))


def _check_method(name: str, stored: str | None) -> None:
    if name not in CHECKPOINT_METHODS:
        raise SettingError(
            f"--quantization {name} cannot be honoured, as Octavo quantises to {', '.join(AT_LOAD)} and reads "
            "AWQ, GPTQ, compressed-tensors, FP8 and GGUF; pass int8 or int4, or remove it."
        )
    if stored not in CHECKPOINT_METHODS[name]:
        found = f"is quantised with {stored}; remove the flag" if stored else "is not quantised; pass int8 or int4"
        raise SettingError(f"--quantization {name} cannot be honoured, as the checkpoint {found}.")


def _is_worth_converting(stored: Format, kind: PackedFormat) -> bool:
    """Integers that are narrow enough already would only lose by a second rounding."""
    if isinstance(kind, Packing):
        return not isinstance(stored, PackedFormat)
    return not (isinstance(stored, IntegerFormat) and stored.bits <= kind.bits)
