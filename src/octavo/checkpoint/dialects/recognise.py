"""Tells each weight's dialect by the names and types of its tensors, so one checkpoint may mix them."""

from collections.abc import Mapping

from octavo.checkpoint.dialects.parts import Dialect, Parts, StoredWeight
from octavo.checkpoint.dialects.qweight import QWeight
from octavo.checkpoint.dialects.weight_scale import INT8, ScaledFloats, ScaledIntegers
from octavo.checkpoint.formats import CODE_DTYPES, Shape
from octavo.checkpoint.safetensors_file import StoredTensor

ACTIVATION_PARTS = (
    *("input_scale", "input_scale_ub", "input_zero_point", "activation_scale", "output_scale", "output_zero_point"),
    *("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "q_zero_point", "k_zero_point", "v_zero_point"),
)
"""Calibrations for activations and the cache. Octavo finds such scales as it runs, which is at least as precise."""


def recognise(
    stored: Mapping[str, StoredTensor], shapes: Mapping[str, Shape], dialect: Dialect
) -> tuple[dict[str, StoredWeight], set[str]]:
    """Those of the model's weights that are stored in a dialect, checked, and the tensors that they account for."""
    weights = {}
    used = {name for name in stored if name.rpartition(".")[2] in ACTIVATION_PARTS}
    for name, shape in shapes.items():
        if name.endswith(".weight") and len(shape) >= 2:
            parts = Parts(name.removesuffix(".weight"), shape, stored)
            if weight := _open(parts, dialect):
                weights[name] = weight
                used |= parts.used
                # AutoGPTQ gave every module a bias, of zeros if the model has none.
                if (bias := f"{parts.module}.bias") not in shapes and bias in stored and not stored[bias].map().any():
                    used.add(bias)
    return weights, used


def _open(parts: Parts, dialect: Dialect) -> StoredWeight | None:
    if "qweight" in parts:
        return QWeight(parts, dialect)
    if "weight_packed" in parts:
        return ScaledIntegers(parts, dialect)
    if "weight_scale" in parts:
        parts.require_type("weight", (CODE_DTYPES["fp8"], INT8))
        is_integer = parts["weight"].dtype == INT8
        return ScaledIntegers(parts, dialect) if is_integer else ScaledFloats(parts, dialect, "weight_scale")
    if "weight_scale_inv" in parts and len(parts["weight_scale_inv"].shape) < 2:  # As Mistral's, one for the tensor.
        parts.require_type("weight", (CODE_DTYPES["fp8"],))
        return ScaledFloats(parts, dialect, "weight_scale_inv")
    return None
