"""What a chat's output is made of, in the order that it comes. No event holds empty text."""

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(slots=True)
class Thought:
    text: str


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class CallStart:
    name: str


@dataclass(slots=True)
class Arguments:
    """A fragment of the JSON arguments of the call that started last."""

    text: str


Piece: TypeAlias = Thought | Text | CallStart | Arguments
