"""The tensors that together stand for one quantised weight."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from octavo.backends.base import HostMatrix, HostTensor
from octavo.checkpoint.formats import WEIGHT_DTYPES, WHOLE, PackedFormat, Shape
from octavo.checkpoint.safetensors_file import StoredTensor
from octavo.checkpoint.slices import Slice
from octavo.core.errors import StartupError

REMEDY = "check that config.json and any --hf-overrides describe these weights"
Block = tuple[int, int]


@dataclass(frozen=True)
class Dialect:
    """What the config must tell, because the headers leave it open."""

    qweight: Literal["awq", "gptq", "gptq_v2"] | None = None
    """Three formats use this name."""
    blocks: tuple[Block, ...] = ()
    """The outputs and inputs that share a scale, anywhere in the model. A group is one output high."""


class StoredWeight(Protocol):
    @property
    def format(self) -> PackedFormat: ...

    def read(self, member: int | None, part: Slice) -> HostMatrix: ...


class Parts:
    """A module's tensors, by the last components of their names. Shapes leave out the first axis of a stack."""

    def __init__(self, module: str, shape: Shape, stored: Mapping[str, StoredTensor]) -> None:
        self.module = module
        self.stack, (self.outputs, self.inputs) = shape[:-2], shape[-2:]
        self.used: set[str] = set()
        self._stored = stored

    def __contains__(self, part: str) -> bool:
        return f"{self.module}.{part}" in self._stored

    def __getitem__(self, part: str) -> StoredTensor:
        if part not in self:
            raise StartupError(f"The checkpoint lacks tensor {f'{self.module}.{part}'!r}; {REMEDY}.")
        self.used.add(name := f"{self.module}.{part}")
        return self._stored[name]

    def require_type(self, part: str, dtypes: Collection[Any]) -> None:
        if (dtype := self[part].dtype) not in dtypes:
            wanted = " or ".join(np.dtype(option).name for option in dtypes)
            raise self.fault(part, f"is {dtype.name} where {wanted} is expected", "use another copy of the model")

    def require_shape(self, part: str, *shape: int) -> None:
        if (found := self[part].shape) != (*self.stack, *shape):
            raise self.fault(part, f"has shape {list(found)} where {[*self.stack, *shape]} is expected")

    def block(self, part: str, dialect: Dialect, *, transposed: bool = False) -> Block:
        """The block that the shape of these scales implies."""
        self.require_type(part, WEIGHT_DTYPES.values())
        found = self[part].shape
        if found == (*self.stack, self.outputs) and not transposed:
            return 1, WHOLE
        if found in (self.stack, (*self.stack, 1)):
            return WHOLE, WHOLE
        # Of two group sizes that give as many groups, the one that leaves no short group is meant.
        options = [(1, WHOLE), (WHOLE, WHOLE), *sorted(dialect.blocks, key=lambda block: self.inputs % block[1])]
        shapes = {block: (*self.stack, *self.grid(block)[:: -1 if transposed else 1]) for block in options}
        for block, shape in shapes.items():
            if shape == found:
                return block
        raise self.fault(part, f"has shape {list(found)} where {list([*shapes.values()][-1])} is expected")

    def grid(self, block: Block) -> tuple[int, int]:
        return -(-self.outputs // block[0]), -(-self.inputs // block[1])

    def by_row(self, values: HostTensor, block: Block) -> HostTensor:
        """A value for each block, repeated for each of its outputs."""
        return values.reshape(self.grid(block))[np.arange(self.outputs) // block[0]]

    def map(self, part: str, member: int | None, *, lazily: bool = False) -> HostTensor:
        return (self[part] if member is None else self[part].member(member)).map(lazily=lazily)

    def scales(self, part: str, member: int | None) -> HostTensor:
        if not np.isfinite(scales := self.map(part, member)).all():
            raise self.fault(part, "holds a scale that is not finite", "download the checkpoint again")
        return scales

    def fault(self, part: str, problem: str, remedy: str = REMEDY) -> StartupError:
        return StartupError(f"{f'{self.module}.{part}'!r} {problem}; {remedy}.")
