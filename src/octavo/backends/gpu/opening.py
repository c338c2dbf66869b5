"""Opens the card, or the interpreter that stands in for one."""

import torch

from octavo.backends.cache_formats import gpu_activation_type
from octavo.backends.gpu.kernels.rows import rms_norm
from octavo.backends.gpu.runtime.cards import INTERPRETED, Target, is_interpreted
from octavo.backends.gpu.runtime.device import Gpu
from octavo.core.engine_args import EngineArgs
from octavo.doctor import tables
from octavo.doctor.environment import release


def open_gpu(dtype: torch.dtype, *, batch_invariant: bool = False) -> Gpu:
    """The thread's current card. Whatever makes it unusable is raised from here, before any weight is read."""
    if is_interpreted():
        return Gpu(INTERPRETED, torch.device("cpu"), dtype, batch_invariant)
    import triton

    needs = tables.load("torch")["octavo_needs"]
    for name, version in (("torch", torch.__version__), ("triton", triton.__version__)):
        if release(version) < release(needs[name]):
            raise RuntimeError(f"{name} is {version}, and must be {needs[name]} or later")
    index = torch.cuda.current_device()
    driver = triton.runtime.driver.active
    card = driver.get_current_target()
    facts = driver.utils.get_device_properties(index)
    if card.backend == "cuda" and divmod(card.arch, 10) < release(needs["capability"]):
        raise RuntimeError(f"the card is sm_{card.arch}, older than compute capability {needs['capability']}")
    arch = f"sm_{card.arch}" if card.backend == "cuda" else card.arch
    target = Target(arch, facts["max_shared_mem"], facts["multiprocessor_count"])
    gpu = Gpu(target, torch.device("cuda", index), dtype, batch_invariant)
    _self_test(gpu)
    return gpu


def activation_type(args: EngineArgs, checkpoint_dtype: str | None) -> torch.dtype:
    """The interpreter takes float32 in place of bfloat16."""
    dtype: torch.dtype = getattr(torch, gpu_activation_type(args.dtype, checkpoint_dtype).name)
    return torch.float32 if dtype == torch.bfloat16 and is_interpreted() else dtype


def _self_test(gpu: Gpu) -> None:
    """One kernel each of torch's, of its BLAS and of Triton's."""
    ones = gpu.zeros(16, 16) + 1
    result = rms_norm(gpu, ones @ ones, ones[0].float() * 3, 0.0)
    if not torch.allclose(result.float(), torch.full_like(result, 3).float(), rtol=0.01):
        raise RuntimeError("a trial kernel gave wrong values")
