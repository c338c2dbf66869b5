"""What a model gets in place of a weight that is split. Each tells `SplitOps` what is left to do after the product."""

from dataclasses import dataclass

from octavo.backends.base import Matrix, Stack


@dataclass(frozen=True, slots=True)
class InputsPart:
    """Some columns. The ranks' results add up."""

    matrix: Matrix


@dataclass(frozen=True, slots=True)
class OutputsPart:
    """The rows from `first` on, of `total`. The ranks' results lie side by side."""

    matrix: Matrix
    first: int
    total: int
    gathered_inputs: int | None = None
    """The width of the whole input, if each rank comes with only a part of it."""


@dataclass(frozen=True, slots=True)
class ExpertsPart:
    """Some whole experts, or some columns of them all. The ranks' results add up."""

    stack: Stack
    first: int
