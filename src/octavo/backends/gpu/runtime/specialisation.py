"""One binary's worth of a kernel: what Triton would compile for a launch, worked out from the arguments alone."""

import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from octavo.backends.gpu.runtime.cards import Target

_ALIGNMENT = 16
_TYPE_NAMES = {
    torch.bool: "i1",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
_MATRIX_INSTRUCTION = re.compile(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma_|v_wmma_)")


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    constant: Any = None
    is_aligned: bool = False


@dataclass(frozen=True)
class Binary:
    shared_bytes: int
    registers: int
    """For each thread."""
    spilled_bytes: int
    """For each thread: what did not fit in its registers, and goes through memory."""
    has_products: bool
    """Whether the source multiplies tiles of a type that matrix instructions take."""
    has_matrix_instructions: bool


@dataclass(frozen=True)
class Specialisation:
    kernel: Any
    parameters: tuple[Parameter, ...]
    options: tuple[tuple[str, Any], ...]

    @property
    def name(self) -> str:
        return str(self.kernel.__name__).strip("_")

    def describe(self) -> str:
        constants = (one for one in self.parameters if one.type == "constexpr" and one.name.isupper())
        listed = ", ".join(f"{one.name}={one.constant}" for one in constants if one.name != "ASSEMBLY")
        return f"{self.name}({listed})"

    def build(self, target: Target) -> Any:
        """Triton's compiled kernel. It needs no card, and lands in Triton's cache."""
        source = ASTSource(
            self.kernel,
            {one.name: one.type for one in self.parameters},
            {one.name: one.constant for one in self.parameters if one.type == "constexpr"},
            {(at,): [["tt.divisibility", _ALIGNMENT]] for at, one in enumerate(self.parameters) if one.is_aligned},
        )
        maker, arch = ("hip", target.arch) if target.is_amd else ("cuda", target.capability)
        return triton.compile(source, GPUTarget(maker, arch, target.warp_size), dict(self.options))

    def compile(self, target: Target) -> Binary:
        built = self.build(target)
        if target.is_amd:
            usage, names = built.asm["amdgcn"], (r"\.vgpr_count", r"\.private_segment_fixed_size")
        else:
            usage, names = dump_cubin(built, "--dump-resource-usage"), ("REG", "STACK")
        registers, spilled_bytes = (int(re.findall(rf"{name}: *(\d+)", usage)[0]) for name in names)
        products = re.findall(r"tt\.dot .*: tensor<\w+x(\w+)> \*", built.asm["ttir"])
        return Binary(
            shared_bytes=built.metadata.shared,
            registers=registers,
            spilled_bytes=spilled_bytes,
            has_products=any(kind != "f32" for kind in products),
            has_matrix_instructions=bool(_MATRIX_INSTRUCTION.search(built.asm["amdgcn" if target.is_amd else "ptx"])),
        )


def dump_cubin(built: Any, option: str) -> str:
    """What the cuobjdump that comes with Triton says of a kernel."""
    tools = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        environment = os.environ | {"NVDISASM_PATH": str(tools)}
        command = [str(tools / "cuobjdump"), option, file.name]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def specialise(kernel: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Specialisation:
    values = dict(zip(kernel.arg_names, args, strict=False)) | dict(keywords)
    parameters = tuple(_parameter(declared, values.pop(declared.name, declared.default)) for declared in kernel.params)
    return Specialisation(kernel, parameters, tuple(sorted(values.items())))


def _parameter(declared: Any, value: Any) -> Parameter:
    """Triton's own rules: it folds None and 1 into the code, and notes what is a multiple of 16."""
    name = declared.name
    is_special = not declared.do_not_specialize
    if declared.is_constexpr or value is None:
        return Parameter(name, "constexpr", value)
    if isinstance(value, torch.Tensor):
        is_aligned = value.storage_offset() * value.element_size() % _ALIGNMENT == 0
        return Parameter(name, f"*{_TYPE_NAMES[value.dtype]}", is_aligned=is_special and is_aligned)
    if isinstance(value, bool):
        return Parameter(name, "i1")
    if isinstance(value, float):
        return Parameter(name, "fp32")
    assert isinstance(value, int), f"{name} is a {type(value).__name__}"
    if is_special and value == 1:
        return Parameter(name, "constexpr", 1)
    kind = "i32" if -(2**31) <= value < 2**31 else "i64"
    return Parameter(name, kind, is_aligned=is_special and value % _ALIGNMENT == 0)
