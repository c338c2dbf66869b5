"""One model's header, gathered from its parts, with values that are checked as they are read."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from octavo.checkpoint.gguf.header import File, Strings, read_header
from octavo.checkpoint.safetensors_file import damaged
from octavo.core.errors import StartupError

PART_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf")
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "a string", Strings: "strings"}

Value = TypeVar("Value")


def part_names(name: str) -> list[str]:
    """The files of the model that this one is a part of, or the whole of."""
    if not (match := PART_NAME.fullmatch(name)) or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{part:05}-of-{match[3]}.gguf" for part in range(1, int(match[3]) + 1)]


class GgufModel:
    def __init__(self, name: str, open_file: Callable[[str], File]) -> None:
        """`name` is that of any of its files."""
        files = [open_file(part) for part in part_names(name)]
        first = read_header(files[0])
        self.path, self.values, self.tensors = files[0].path, first.values, first.tensors
        if (num_parts := self.get("split.count", int, 0)) > 1 and num_parts != len(files):
            raise StartupError(
                f"{self.path} is one of {num_parts} parts; "
                f"put them in one folder, under names that end as -00001-of-{num_parts:05}.gguf does."
            )
        for file in files[1:]:
            tensors = read_header(file).tensors
            if repeated := tensors.keys() & self.tensors.keys():
                raise damaged(file.path, f"holds tensor {min(repeated)!r}, as an earlier part does")
            self.tensors |= tensors

    def __str__(self) -> str:
        return str(self.path)

    @property
    def architecture(self) -> str:
        return self.get("general.architecture", str)

    def get(self, key: str, kind: type[Value], default: Value | None = None) -> Value:
        value: Any = self.values.get(key, default)
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise self.invalid(key, _TYPE_NAMES[kind])
        return value  # type: ignore[no-any-return]

    def numbers(self, key: str, count: int, default: float) -> NDArray[Any]:
        values = self.values[key] if key in self.values else np.full(count, default)
        if not isinstance(values, np.ndarray) or len(values) < count:
            raise self.invalid(key, f"{count} numbers")
        return values[:count]

    def invalid(self, key: str, wanted: str) -> StartupError:
        fault = f"has a {key} that is not {wanted}" if key in self.values else f"lacks {key}"
        return StartupError(f"{self.path} {fault}; download it again, or convert the model with a recent llama.cpp.")
