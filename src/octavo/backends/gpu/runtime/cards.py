"""Whether there is a card, and what kernels may assume of one. Every start imports it, so it needs no torch."""

import os
from dataclasses import dataclass

from octavo.doctor.live import cards as live_cards


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on")


def has_card() -> bool:
    """One that the kernel's driver shows and that no variable hides, whether or not anything can use it."""
    return (live_cards.has_nvidia() and _shows("CUDA_VISIBLE_DEVICES")) or (
        bool(live_cards.amd_targets()) and all(_shows(f"{name}_VISIBLE_DEVICES") for name in ("CUDA", "HIP", "ROCR"))
    )


def _shows(variable: str) -> bool:
    return os.environ.get(variable, "all").strip() not in ("", "-1")


KIB = 1024


@dataclass(frozen=True)
class Target:
    arch: str
    """Such as sm_90 or gfx942."""
    shared_bytes: int
    """The shared memory that one program may have."""
    num_units: int
    """Multiprocessors or compute units. It may size a grid, but never decide the order of a sum."""

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 120; 0 on AMD."""
        return 0 if self.is_amd else int(self.arch.removeprefix("sm_"))

    @property
    def has_fp8(self) -> bool:
        """Whether it converts and multiplies E4M3 as checkpoints store it. gfx942's FP8 is another format."""
        return self.capability >= 89 or self.arch == "gfx950"

    @property
    def holds_a_buffer(self) -> bool:
        """Whether its matrix instructions read shared memory while the loop goes on, as from Hopper to the B300."""
        return 90 <= self.capability < 120

    def paged_stages(self, num_buffers: int) -> int:
        """Triton's `num_stages` for a loop that loads through a block table, if so many tiles fit shared memory.

        Half of the stages go to the table's own load.
        """
        if self.is_amd:
            return 2 if num_buffers >= 2 else 1
        return 2 * min(max(num_buffers - self.holds_a_buffer, 0), 2) + 1

    @property
    def warp_size(self) -> int:
        return 64 if self.arch.startswith("gfx9") else 32


TARGETS = {
    target.arch: target
    for target in (
        Target("sm_80", 163 * KIB, 108),
        Target("sm_86", 99 * KIB, 84),
        Target("sm_89", 99 * KIB, 128),
        Target("sm_90", 227 * KIB, 132),
        Target("sm_100", 227 * KIB, 148),
        Target("sm_120", 99 * KIB, 170),
        Target("gfx90a", 64 * KIB, 104),
        Target("gfx942", 64 * KIB, 304),
        Target("gfx950", 160 * KIB, 256),
    )
}
"""The cards that `octavo compile` knows. A card that is present describes itself."""

INTERPRETED = Target("sm_80", 163 * KIB, 2)
"""What Triton's interpreter stands for: a card that has no FP8 instructions, with few programs to a grid."""
