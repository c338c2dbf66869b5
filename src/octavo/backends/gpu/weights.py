"""Matrices on the device. Quantised ones stay packed, and `widening.py` reads them.

A stack's members follow each other as the rows of one matrix. A gated matrix's rows alternate, the gate's first, so
that one tile of sums holds both halves of its outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch

from octavo.backends.base import HostMatrix, HostTensor, IntegerTensor, QuantisedTensor
from octavo.backends.gpu.device import Gpu
from octavo.backends.host_weights import RunValues

WHOLE_ROW = 2**30
"""The run of a scale that serves all inputs, however many they are."""
FP8_GROUP = 128
"""The inputs that share a scale where activations are rounded to FP8 too."""
NARROWING = 16
"""A matrix is narrow if it has this many inputs for each output."""

_BASE_RUN, _THIN = 256, 64
_RUN_PLANES = ("scales", "scale_steps", "offsets", "offset_steps")


@dataclass(frozen=True)
class Form:
    """How values are coded. `IntegerTensor` explains the fields."""

    kind: Literal["plain", "fp8", "fp4", "integer"]
    bits: int = 8
    run: int = WHOLE_ROW
    base_run: int = WHOLE_ROW
    """The inputs that share a base, where there are steps."""
    zero: int = 0
    rotation: int = 1
    is_native: bool = False
    """Whether the codes are the card's own FP8."""


@dataclass(frozen=True)
class Weights:
    form: Form
    inputs: int
    planes: dict[str, torch.Tensor] = field(repr=False)
    """Each has a row for each row of weights.

    `codes` holds the values, or their low four bits, and `high_bits` the rest, each from the low end of a byte on.
    `_RUN_PLANES` have a column for each run. They lie by rows too, so that one fetch serves a kernel for several steps:
    loads so small are not made ahead of time. There may be a `bias`.
    """
    input_order: torch.Tensor | None = None
    """[members, inputs]"""
    members: int = 1
    is_gated: bool = False
    limit: float | None = None

    @property
    def codes(self) -> torch.Tensor:
        return self.planes["codes"]

    @property
    def outputs(self) -> int:
        """Of one member, before any gating."""
        return len(self.codes) // self.members

    @property
    def num_bytes(self) -> int:
        order_bytes = 0 if self.input_order is None else self.input_order.nbytes
        return order_bytes + sum(plane.nbytes for plane in self.planes.values())

    def arguments(self) -> dict[str, Any]:
        """The keywords of a kernel that calls `load_weights`."""
        high_bits = self.planes.get("high_bits")
        return {name: self.planes.get(name) for name in ("high_bits", *_RUN_PLANES)} | {
            "codes": self.codes.view(torch.float8_e4m3fn) if self.form.is_native else self.codes,
            "code_stride": self.codes.shape[1],
            "high_stride": None if high_bits is None else high_bits.shape[1],
            "inputs": self.inputs,
            "zero": float(self.form.zero),
            "KIND": self.form.kind,
            "BITS": self.form.bits,
            "RUN": self.form.run,
            "BASE_RUN": self.form.base_run,
        }


def upload(
    gpu: Gpu, parts: Sequence[HostMatrix], bias: HostTensor | None, *, is_gated: bool, limit: float | None
) -> Weights:
    """The parts, one under another. A gated matrix has two."""
    orders: list[Any] = [part.input_order if isinstance(part, IntegerTensor) else None for part in parts]
    assert all(np.array_equal(order, orders[0]) for order in orders), "the parts of a matrix share their input order"
    outputs, inputs = sum(part.shape[0] for part in parts), parts[0].shape[1]
    # float32 stays only where it costs little, which is where it matters: routers, streams' mixers and tables of ids.
    is_thin = min(outputs, inputs) <= _THIN or outputs * NARROWING <= inputs
    form, planes = _join([_upload_part(gpu, part, keep_float32=is_thin) for part in parts])
    if bias is not None:
        planes["bias"] = gpu.tensor(bias, torch.float32)
    if is_gated:
        planes = {name: alternate_halves(plane) for name, plane in planes.items()}
    order = None if orders[0] is None else gpu.tensor(orders[0][None], torch.int32)
    return Weights(form, inputs, _contiguous(planes), order, is_gated=is_gated, limit=limit)


def stack(members: Sequence[Weights]) -> Weights:
    assert len({(one.outputs, one.inputs, one.is_gated, one.limit) for one in members}) == 1, "members are alike"
    form, planes = _join([(one.form, one.planes) for one in members])
    orders = None
    if any(one.input_order is not None for one in members):
        unchanged = torch.arange(members[0].inputs, dtype=torch.int32, device=members[0].codes.device)[None]
        orders = torch.cat([unchanged if one.input_order is None else one.input_order for one in members])
    return replace(members[0], form=form, planes=_contiguous(planes), input_order=orders, members=len(members))


def alternate_halves(rows: torch.Tensor) -> torch.Tensor:
    return torch.stack(rows.chunk(2), dim=1).flatten(0, 1)


Part = tuple[Form, dict[str, torch.Tensor]]


def _upload_part(gpu: Gpu, part: HostMatrix, *, keep_float32: bool) -> Part:
    if isinstance(part, QuantisedTensor):
        return _upload_floats(gpu, part)
    if isinstance(part, IntegerTensor):
        return _upload_integers(gpu, part)
    dtype = torch.float32 if keep_float32 and part.dtype == np.float32 else gpu.dtype
    return Form("plain"), {"codes": gpu.tensor(part, dtype)}


def _upload_floats(gpu: Gpu, part: QuantisedTensor) -> Part:
    (outputs, inputs), (height, width) = part.shape, part.block
    run = width if width < inputs else WHOLE_ROW
    codes, scales = gpu.tensor(part.codes), gpu.tensor(part.scales)
    if height > 1:
        scales = scales[torch.arange(outputs, device=gpu.device) // height]
    if part.kind == "fp4":
        exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
        return Form("fp4", 4, run), {"codes": codes, "scales": exponents}
    return Form("fp8", 8, run, is_native=gpu.target.has_fp8), {"codes": codes, "scales": scales}


def _upload_integers(gpu: Gpu, part: IntegerTensor) -> Part:
    codes = gpu.tensor(part.codes)
    planes = {"codes": codes if part.bits == 8 else _pack(codes & 15, 4)}
    if part.bits in (5, 6):
        planes["high_bits"] = _pack(codes >> 4, part.bits - 4)
    run = part.run if part.run < part.shape[1] else WHOLE_ROW
    values = {"scale": part.scales} | ({} if part.offsets is None else {"offset": part.offsets})
    stepped = [one for one in values.values() if one.steps is not None]
    sharing = _BASE_RUN // run if _BASE_RUN % run == 0 else 1
    sharing = sharing if stepped and all(_shares_bases(one, sharing) for one in stepped) else 1
    for name, one in values.items():
        planes[f"{name}s"] = gpu.tensor(one.base if one.steps is None else one.base[:, ::sharing])
        if one.steps is not None:
            planes[f"{name}_steps"] = gpu.tensor(one.steps)
    return Form("integer", part.bits, run, run * sharing, part.zero, part.rotation), planes


def _shares_bases(values: RunValues, sharing: int) -> bool:
    return np.array_equal(values.base[:, ::sharing].repeat(sharing, axis=1)[:, : values.base.shape[1]], values.base)


def _pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % (8 // bits)))
    while bits < 8:
        codes, bits = codes[:, 0::2] | codes[:, 1::2] << bits, 2 * bits
    return codes


def _join(parts: Sequence[Part]) -> Part:
    if len({form.base_run for form, _ in parts}) > 1:
        parts = [_with_a_base_a_run(*part) for part in parts]
    form, first = parts[0]
    assert all(other == form and planes.keys() == first.keys() for other, planes in parts), "parts are stored alike"
    if len(parts) == 1:
        return form, dict(first)
    return form, {name: torch.cat([planes[name] for _, planes in parts]) for name in first}


def _with_a_base_a_run(form: Form, planes: dict[str, torch.Tensor]) -> Part:
    repeated = {
        f"{name}s": planes[f"{name}s"].repeat_interleave(form.base_run // form.run, dim=1)[:, : steps.shape[1]]
        for name in ("scale", "offset")
        if (steps := planes.get(f"{name}_steps")) is not None
    }
    return replace(form, base_run=form.run), planes | repeated


def _contiguous(planes: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: plane.contiguous() for name, plane in planes.items()}
