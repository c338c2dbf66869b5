"""Hyper-connections on the kernels of streams.h. `StreamOps` documents the methods."""

from ctypes import Structure, c_float, c_int32, c_void_p

from octavo.backends.cpu import abi
from octavo.backends.cpu.memory import Activations
from octavo.backends.cpu.step import Dispatcher
from octavo.backends.streams import MAX_STREAMS, StreamGates


class SpreadArguments(Structure):
    _fields_ = abi.fields(abi.Rows, "x out")


class Gates(Structure):
    _fields_ = (
        abi.fields(abi.Rows, "logits")
        + abi.fields(c_void_p, "scale base")
        + abi.fields(c_int32, "streams sinkhorn_rounds")
        + abi.fields(c_float, "eps")
    )


class CollapseArguments(Structure):
    _fields_ = abi.fields(abi.Rows, "streams out") + abi.fields(Gates, "gates")


class MergeArguments(Structure):
    _fields_ = abi.fields(abi.Rows, "streams update out") + abi.fields(Gates, "gates")


class CpuStreams:
    def __init__(self, dispatch: Dispatcher) -> None:
        self._dispatch = dispatch

    def spread(self, x: Activations, num_streams: int) -> Activations:
        out = self._dispatch.new_like(x, num_streams * x.width)
        self._dispatch.call("spread_streams", SpreadArguments(x.native, out.native))
        return out

    def collapse(self, streams: Activations, logits: Activations, gates: StreamGates) -> Activations:
        out = self._dispatch.new_like(streams, streams.width // gates.num_streams)
        self._dispatch.call("collapse_streams", CollapseArguments(streams.native, out.native, _native(logits, gates)))
        return out

    def merge(self, streams: Activations, update: Activations, logits: Activations, gates: StreamGates) -> Activations:
        count = gates.num_streams
        assert streams.width == count * update.width and logits.width == count * (2 + count)
        out = self._dispatch.new_like(streams, streams.width)
        arguments = MergeArguments(streams.native, update.native, out.native, _native(logits, gates))
        self._dispatch.call("merge_streams", arguments)
        return out


def _native(logits: Activations, gates: StreamGates) -> Gates:
    assert gates.num_streams <= MAX_STREAMS and logits.width == len(gates.base)
    scale, base = abi.address(gates.scale), abi.address(gates.base)
    return Gates(logits.native, scale, base, gates.num_streams, gates.sinkhorn_rounds, gates.eps)
