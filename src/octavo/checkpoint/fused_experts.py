"""Shows a layer's fused experts as one tensor a module, for models that ask for them so.

transformers holds experts fused, and publishers and quantisers save them either way. Each part is a run of the fused
tensor's bytes, so nothing is copied. Only Qwen3-VL is published with them transposed, and those are copied as read.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from octavo.checkpoint.safetensors_file import StoredTensor

_MODULES = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}
_PARTS = {
    "": "weight",
    ".weight": "weight",
    "_scale_inv": "weight_scale_inv",  # These two are transformers' FP8, as in Mistral Small 4.
    "_activation_scale": "activation_scale",
    "_packed": "weight_packed",  # These two are compressed-tensors'.
    "_scale": "weight_scale",
}
"""From the ending of a fused tensor's name, to the last component of its parts' names."""
_FUSED = re.compile(rf"(.*\.experts)\.({'|'.join(_MODULES)})({'|'.join(map(re.escape, _PARTS))})")


def first_weight(name: str) -> str:
    """The first of the weights that a fused tensor holds or scales. Any other name stays as it is."""
    fused = _FUSED.fullmatch(name)
    return f"{fused[1]}.0.{_MODULES[fused[2]][0]}.weight" if fused else name


def separate_experts(
    stored: Mapping[str, StoredTensor], rename: Callable[[str], str], shapes: Mapping[str, tuple[int, ...]], height: int
) -> dict[str, StoredTensor]:
    """`rename` gives the names of the model's `shapes`, and `height` is the rows that share one of FP8's scales.

    A fused tensor stays whole if it can't be cut, or if the files also have its parts, so that it is refused as unused.
    """
    separated = dict(stored)
    found = [
        (name, tensor, fused, shape)
        for name, tensor in stored.items()
        if (fused := _FUSED.fullmatch(name)) and (shape := shapes.get(rename(first_weight(name))))
    ]
    is_transposed = any(
        tensor.shape[:0:-1] == (len(_MODULES[fused[2]]) * shape[0], shape[1]) != tensor.shape[1:]
        for _, tensor, fused, shape in found
    )
    for name, tensor, fused, shape in found:
        if is_transposed and len(tensor.shape) == 3:
            tensor = tensor.transposed()
        parent, modules, part = fused[1], _MODULES[fused[2]], _PARTS[fused[3]]
        parts = {
            rename(f"{parent}.{index // len(modules)}.{modules[index % len(modules)]}.{part}"): piece
            for index, piece in enumerate(_cut(tensor, len(modules), shape[0], height))
        }
        if parts and not parts.keys() & separated.keys():
            del separated[name]
            separated |= parts
    return separated


def _cut(tensor: StoredTensor, num_modules: int, outputs: int, height: int) -> list[StoredTensor]:
    """Each expert's modules in turn, from [experts, rows, columns] or from one value an expert."""
    if not (tensor.shape and tensor.num_bytes):
        return []
    experts, *matrix = tensor.shape
    if all(size == 1 for size in matrix):
        values = replace(tensor, shape=(experts,))
        return [values.member(expert) for expert in range(experts) for _ in range(num_modules)]
    if len(matrix) != 2:
        return []
    rows, columns = matrix
    if num_modules == 1 or rows == 1:
        return [tensor.member(expert) for expert in range(experts) for _ in range(num_modules)]
    if rows % num_modules or num_modules * outputs not in (rows, rows * height):  # A block would span both modules.
        return []
    if tensor.is_transposed:
        half = rows // num_modules
        return [
            replace(tensor.member(expert), shape=(half, columns), columns=(first, rows))
            for expert in range(experts)
            for first in range(0, rows, half)
        ]
    pieces = replace(tensor, shape=(experts * num_modules, rows // num_modules, columns))
    return [pieces.member(index) for index in range(experts * num_modules)]
