"""The gpu back end with no card, for finding out which kernels a model launches."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial

import numpy as np

from octavo.backends.base import SILU, Activation, HostMatrix, HostTensor
from octavo.backends.gpu.backend import GpuBackend, GpuMatrix


class TracingBackend(GpuBackend):
    """The back end on torch's meta device, where tensors have no values and a launch only notes its kernel.

    Matrices that differ only in their values are laid out once, as a large model has tens of thousands.
    """

    takes_values = False
    _known: dict[Hashable, GpuMatrix] | None = None

    def load_matrix(
        self,
        parts: Sequence[HostMatrix],
        bias: HostTensor | None = None,
        *,
        activation: Activation | None = None,
        in_bulk: bool = False,
    ) -> GpuMatrix:
        return self._once(partial(super().load_matrix, parts, bias, activation=activation), *parts, bias, activation)

    def load_gated_matrix(
        self,
        gate: HostMatrix,
        up: HostMatrix,
        bias: HostTensor | None = None,
        *,
        activation: Activation = SILU,
        in_bulk: bool = False,
    ) -> GpuMatrix:
        return self._once(
            partial(super().load_gated_matrix, gate, up, bias, activation=activation),
            gate,
            up,
            bias,
            activation,
            "gated",
        )

    def _once(self, load: Callable[[], GpuMatrix], *arguments: object) -> GpuMatrix:
        key = tuple(map(_outline, arguments))
        self._known = self._known or {}
        if key not in self._known:
            self._known[key] = load()
        return GpuMatrix(replace(self._known[key].stack))


def _outline(value: object) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.name
    return tuple(_outline(getattr(value, one.name)) for one in fields(value)) if is_dataclass(value) else value
