"""How a caller names a LoRA adapter."""

from dataclasses import dataclass, field
from os import PathLike, fspath

from octavo.core.checks import check_flag, check_integer, check_text, wrong

MAX_NAME_LENGTH = 256
MAX_PATH_LENGTH = 4096


@dataclass(frozen=True)
class LoRARequest:
    """An adapter, which is read when it is first used. Two requests are equal if their names and ids are."""

    lora_name: str
    lora_int_id: int
    """At least 1. The engine keeps one adapter under each id."""
    lora_path: str | PathLike[str] = field(compare=False)
    """A folder that PEFT saved, or a name on the Hugging Face hub."""
    base_model_name: str | None = field(default=None, compare=False)
    """What /v1/models reports as the parent."""
    load_inplace: bool = field(default=False, compare=False)
    """Read the files again, even if the adapter is loaded."""
    is_3d_lora_weight: bool = field(default=False, compare=False)
    """Accepted for vLLM's sake: the layout of experts is told from the file."""

    def __post_init__(self) -> None:
        if not check_text("lora_name", self.lora_name, MAX_NAME_LENGTH).isprintable():
            raise wrong("lora_name", "free of control characters", self.lora_name)
        check_integer("lora_int_id", self.lora_int_id, 1)
        path = fspath(self.lora_path) if isinstance(self.lora_path, PathLike) else self.lora_path
        if not check_text("lora_path", path, MAX_PATH_LENGTH).isprintable():
            raise wrong("lora_path", "free of control characters", path)
        if self.base_model_name is not None:
            check_text("base_model_name", self.base_model_name, MAX_PATH_LENGTH)
        check_flag("load_inplace", self.load_inplace)
        check_flag("is_3d_lora_weight", self.is_3d_lora_weight)

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return fspath(self.lora_path)
