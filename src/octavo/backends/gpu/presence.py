"""Whether the gpu back end has something to run on, found without importing torch."""

import os

from octavo.doctor.live import cards


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on")


def has_card() -> bool:
    """One that the kernel's driver shows and that no variable hides, whether or not anything can use it."""
    return (cards.has_nvidia() and _shows("CUDA_VISIBLE_DEVICES")) or (
        bool(cards.amd_targets()) and all(_shows(f"{name}_VISIBLE_DEVICES") for name in ("CUDA", "HIP", "ROCR"))
    )


def _shows(variable: str) -> bool:
    return os.environ.get(variable, "all").strip() not in ("", "-1")
