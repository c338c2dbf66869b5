"""The format that each weight gets under `--quantization`.

`int4` is a mixture, as GGUF's Q4_K_M is: a few matrices cause most of the loss, so those keep more bits.
"""

import math
import re

from octavo.backends.host_weights import IntegerBits
from octavo.checkpoint.formats import WEIGHT_DTYPES, IntegerFormat, PackedFormat, Packing, RunFormat
from octavo.loading.inventory import Inventory, Part, Product
from octavo.models.base import Role

SCALES = RunFormat(WEIGHT_DTYPES["bfloat16"])
ROTATION = 64
_END_SHARE = 8
"""The first and the last eighth of the layers are a model's ends."""
_LAYER = re.compile(r"\.(\d+)\.")


def choose_format(method: str, product: Product, part: Part, whole: Inventory) -> PackedFormat:
    """`product` may be a rank's slice. Widths follow from the `whole` model, so every layout has the same."""
    if method == "fp8":
        return Packing("fp8", (1, product.inputs))
    rotation = math.gcd(product.inputs, ROTATION)
    # Attention's value projection is small, and at 4 bits would make up a quarter of the loss.
    if method == "int8" or part.role is Role.VALUES:
        return IntegerFormat(8, 128, 256, SCALES, rotation=rotation)
    is_first, is_last = _ends(part.tensor, whole.num_layers or 0)
    bits: IntegerBits
    if part.role is Role.MLP_OUTPUT and (is_first or is_last):
        # Massive activations arise here, and meet weights near 0. Those round to exactly 0, unless they are rotated.
        bits, rotation = 6, 1
    elif part.role is Role.TABLE or (is_last and product.activation is not None):
        bits = 6
    else:
        *_, outputs, inputs = whole.weights[part.tensor].shape
        bits = 5 if _is_narrow(outputs if part.role is Role.MLP_OUTPUT else inputs) else 4
    return IntegerFormat(bits, 2 ** (bits - 1), 64, SCALES, rotation=rotation)


def _ends(tensor: str, num_layers: int) -> tuple[bool, bool]:
    """Whether its layer is among the first, and among the last."""
    if not (found := _LAYER.search(tensor)):
        return False, False
    layer, count = int(found[1]), num_layers // _END_SHARE
    return layer < count, num_layers - count <= layer < num_layers


def _is_narrow(hidden: int) -> bool:
    """Only small models have such widths, and they lose the most. Q4_K_M gives most of their weights 5.5 bits."""
    return hidden < 2048 and hidden % 256 != 0
