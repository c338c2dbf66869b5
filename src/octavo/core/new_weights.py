"""What an update of the weights consists of, and the settings of `--weight-transfer-config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeAlias

from octavo.core.errors import SettingError


@dataclass(frozen=True)
class NewCheckpoint:
    name: str | None
    """A folder, a GGUF file or a name on the hub. None reads the current checkpoint again."""


@dataclass(frozen=True)
class NewTensors:
    """Tensors in safetensors files, which ranks in other processes can read too."""

    updates: tuple[tuple[Path, ...], ...]
    """The files of this update, and then of the earlier ones. What none of them holds comes from the checkpoint."""
    is_partial: bool
    """Whether this update may leave parameters out."""


NewWeights: TypeAlias = NewCheckpoint | NewTensors


@dataclass(frozen=True)
class WeightTransferConfig:
    backend: str = "nccl"
    """vLLM's name. Tensors are packed on the host, so they travel over Gloo under either."""
    partial: bool = False
    """Whether a trainer's update may leave parameters out."""

    @classmethod
    def read(cls, settings: "Mapping[str, Any] | WeightTransferConfig | None") -> Self | None:
        if settings is None:
            return None
        given = vars(settings) if isinstance(settings, WeightTransferConfig) else settings
        if not isinstance(given, Mapping) or given.keys() - {"backend", "partial"}:
            raise SettingError(f"--weight-transfer-config takes the keys backend and partial, not {given!r}.")
        config = cls(**given)
        if config.backend not in ("nccl", "gloo"):
            raise SettingError(
                f"--weight-transfer-config cannot have the backend {config.backend!r}, as Octavo receives weights "
                "only over torch.distributed; use nccl."
            )
        if not isinstance(config.partial, bool):
            raise SettingError(f"partial in --weight-transfer-config must be true or false, not {config.partial!r}.")
        return config
