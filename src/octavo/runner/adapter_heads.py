"""Runs a classifier's head for an adapter that replaces some of its layers.

A back end never frees a matrix, and adapters come and go. So the replaced layers, which are small, run on the host with
the portable ops, whose bits do not depend on the batch. The other layers run on the device, with the adapter's slot.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from octavo.backends.base import Array, Backend, Floats, HostTensor
from octavo.models.layers.heads import Dense, HeadLayer, Norm
from octavo.models.ops import Ops, Rows


class AdapterHeads:
    def __init__(self, backend: Backend, ops: Ops, layers: Sequence[HeadLayer]) -> None:
        self._backend = backend
        self._ops = ops
        self._layers = layers

    def __call__(self, x: Floats, slots: Array | None, tensors: Mapping[str, HostTensor]) -> Floats:
        """[rows, hidden] to [rows, labels], for rows of the one adapter whose `head` is `tensors`."""
        backend = self._backend
        for layer in self._layers:
            if isinstance(layer, Dense | Norm) and f"{layer.module}.weight" in tensors:
                x = _on_host(layer, x, tensors[f"{layer.module}.weight"], tensors.get(f"{layer.module}.bias"))
            else:
                x = backend.to_host(self._ops.values(layer(self._ops, Rows(backend.from_host(x), slots))))
        return x


@np.errstate(all="ignore")  # The pooler reports an output that is not finite.
def _on_host(layer: Dense | Norm, x: Floats, weight: HostTensor, bias: HostTensor | None) -> Floats:
    from octavo.backends.portable.backend import PortableBackend  # Few servers ever come here.

    host = PortableBackend(exact=True)
    rows = host.from_host(x)
    if isinstance(layer, Dense):
        return host.to_host(host.linear(rows, host.load_matrix([weight], bias, activation=layer.activation)))
    shift = None if bias is None else host.load_vector(bias)
    return host.to_host(host.layer_norm(rows, host.load_vector(weight), shift, layer.eps))
