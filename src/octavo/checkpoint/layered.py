"""Weights that several sources hold between them."""

from collections.abc import Mapping

from octavo.backends.base import HostMatrix, HostTensor
from octavo.checkpoint.formats import Format
from octavo.checkpoint.slices import ALL, Slice
from octavo.checkpoint.tensors import Source


class LayeredTensors:
    def __init__(self, holders: Mapping[str, Source]) -> None:
        """`holders` has the source of each weight."""
        self._holders = holders

    def format(self, name: str) -> Format:
        return self._holders[name].format(name)

    def read(self, name: str, member: int | None = None, part: Slice = ALL) -> HostMatrix:
        return self._holders[name].read(name, member, part)

    def read_ids(self, name: str, bound: int) -> HostTensor:
        return self._holders[name].read_ids(name, bound)
