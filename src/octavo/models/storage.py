"""How a model's weights will be stored, going by config.json alone.

This sizes a model before it is downloaded, and types dummy weights. Loading goes by the files' own headers, and takes
only the FP8 block size from here.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from octavo.checkpoint.formats import E8M0, FLOAT32, FP4, USUAL_FP8_BLOCK, WEIGHT_DTYPES, Format, Packing
from octavo.core.errors import StartupError
from octavo.models.config_file import Settings

BLOCK_WIDTH_UNIT = 8
LAYER_NAME = re.compile(r"model\.layers\.([0-9]{1,9})\.")


@dataclass(frozen=True)
class Conventions:
    """The habits of a family's checkpoints that their configs do not state."""

    rename: Callable[[str], str] = str
    """Takes any spelling of a tensor's name to the one that the model asks for, and leaves that one as it is."""
    scale_name: Literal["weight_scale_inv", "scale"] = "weight_scale_inv"
    expert_dtype: Literal["fp8", "fp4"] = "fp8"
    """For quantised configs that lack the key."""
    float32_norms: bool = False


class Storage:
    def __init__(self, settings: Settings, conventions: Conventions, dtype: str | None) -> None:
        quantisation = settings.section("quantization_config")
        self.method = quantisation.text("quant_method", "") or None
        self.config = quantisation.values
        self.dtype = WEIGHT_DTYPES.get(dtype or "", FLOAT32)
        self.norm_dtype = FLOAT32 if conventions.float32_norms else self.dtype
        self.fp8_block = _read_block(quantisation) if quantisation.values else USUAL_FP8_BLOCK
        self.scale_name = conventions.scale_name
        self.stated_format: Callable[[str], Format | None] = lambda name: None
        """Of a weight, where the config comes with a table of them, as in GGUF."""
        self._linears: Format = self.dtype
        self._experts: Format = self.dtype
        if quantisation.values:
            self._linears = Packing("fp8", self.fp8_block)
            expert_dtype = settings.text("expert_dtype", conventions.expert_dtype)
            if expert_dtype not in ("fp8", "fp4"):
                raise settings.invalid("expert_dtype", "fp8 or fp4")
            self._experts = FP4 if expert_dtype == "fp4" else self._linears
        # The only sign of E8M0 scales is FP4 experts: V3.2 says `scale_fmt: ue8m0` too, and stores float32.
        self.scale_dtype: np.dtype[Any] = E8M0 if self._experts is FP4 else FLOAT32
        self._unconverted = _module_pattern(
            quantisation.items("modules_to_not_convert", str) + quantisation.items("ignored_layers", str)
        )

    def format(self, module: str, *, is_expert: bool = False) -> Format:
        """Of a module that quantisation applies to unless the config exempts it."""
        if self._unconverted and self._unconverted.search(module):
            return self.dtype
        return self._experts if is_expert else self._linears


def mtp_layers(settings: Settings) -> range:
    """V3 numbers its multi-token prediction layers on from the model's own."""
    first = settings.size("num_hidden_layers", 0, minimum=0)
    return range(first, first + settings.size("num_nextn_predict_layers", 0, minimum=0)) if first else range(0)


def is_mtp(tensor_name: str, layers: range) -> bool:
    match = LAYER_NAME.match(tensor_name)
    return int(match[1]) in layers if match else tensor_name.startswith(("mtp.", "model.mtp."))


def _read_block(quantisation: Settings) -> tuple[int, int]:
    if (method := quantisation.text("quant_method", "an unnamed method")) != "fp8":
        raise StartupError(
            f"The checkpoint is quantised ({method!r}), and the only method that Octavo reads is block-scaled fp8; "
            "use an unquantised or FP8 copy of the model."
        )
    if quantisation.text("fmt", "e4m3") != "e4m3":
        raise quantisation.invalid("fmt", "e4m3")
    if quantisation.text("activation_scheme", "dynamic") != "dynamic":
        raise quantisation.invalid("activation_scheme", "dynamic")
    if not quantisation.has("weight_block_size"):
        raise StartupError(
            "The checkpoint is quantised ('fp8') with no weight_block_size, and Octavo reads FP8 only with block "
            "scales; use an unquantised or block-scaled copy of the model."
        )
    match quantisation.items("weight_block_size", int):
        case [height, width] if 0 < height < 2**31 and 0 < width < 2**31 and width % BLOCK_WIDTH_UNIT == 0:
            return height, width
    raise quantisation.invalid("weight_block_size", f"two sizes, the second a multiple of {BLOCK_WIDTH_UNIT}")


def _module_pattern(names: list[str]) -> re.Pattern[str] | None:
    """Matches a module whose path holds one of the names as whole components. A `*` stands for any one component."""
    options = "|".join(r"\.".join("[^.]+" if p == "*" else re.escape(p) for p in name.split(".")) for name in names)
    return re.compile(rf"(?:^|\.)(?:{options})(?:\.|$)") if names else None
