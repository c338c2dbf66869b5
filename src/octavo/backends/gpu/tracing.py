"""The back end on torch's meta device, where tensors have no values and a launch only notes its kernel."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial

import numpy as np

from octavo.backends.base import HostMatrix, HostTensor
from octavo.backends.gpu.backend import GpuBackend
from octavo.backends.gpu.products import GpuMatrix


class TracingBackend(GpuBackend):
    """Matrices that differ only in their values are laid out once, as a large model has tens of thousands."""

    takes_values = False
    _known: dict[Hashable, GpuMatrix] | None = None

    def load_matrix(self, parts: Sequence[HostMatrix], bias: HostTensor | None = None) -> GpuMatrix:
        return self._once(partial(super().load_matrix, parts, bias), *parts, bias)

    def load_gated_matrix(
        self, gate: HostMatrix, up: HostMatrix, bias: HostTensor | None = None, *, limit: float | None = None
    ) -> GpuMatrix:
        return self._once(partial(super().load_gated_matrix, gate, up, bias, limit=limit), gate, up, bias, limit)

    def _once(self, load: Callable[[], GpuMatrix], *arguments: object) -> GpuMatrix:
        key, self._known = tuple(map(_outline, arguments)), self._known or {}
        if key not in self._known:
            self._known[key] = load()
        return GpuMatrix(replace(self._known[key].stack))


def _outline(value: object) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.name
    return tuple(_outline(getattr(value, one.name)) for one in fields(value)) if is_dataclass(value) else value
