"""Opens the card, or the interpreter that stands in for one."""

import os

import torch

from octavo.backends.gpu.device import Gpu
from octavo.backends.gpu.target import INTERPRETED, Target


def open_gpu(dtype: torch.dtype, *, batch_invariant: bool = False, index: int = 0) -> Gpu:
    if os.environ.get("TRITON_INTERPRET") == "1":
        return Gpu(INTERPRETED, torch.device("cpu"), dtype, batch_invariant)
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    return Gpu(_describe_card(index), device, dtype, batch_invariant)


def _describe_card(index: int) -> Target:
    from triton.runtime import driver

    card, facts = driver.active.get_current_target(), driver.active.utils.get_device_properties(index)
    arch = f"sm_{card.arch}" if card.backend == "cuda" else card.arch
    return Target(arch, facts["max_shared_mem"], facts["multiprocessor_count"])
