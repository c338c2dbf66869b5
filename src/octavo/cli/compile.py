"""`octavo compile`: whether a model's kernels would run on a card, which need not be present."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING

from octavo.backends.gpu.runtime.cards import KIB, TARGETS, Target
from octavo.cli.serve import read_values
from octavo.compat.command_line import wants_help
from octavo.compat.verdicts import reconcile
from octavo.core.engine_args import EngineArgs, option
from octavo.core.errors import StartupError, ValidationError
from octavo.core.extras import pip_install
from octavo.core.flags import build, flags_of, format_help
from octavo.engine.settings import check_settings

if TYPE_CHECKING:
    from octavo.backends.gpu.runtime.specialisation import Specialisation

USAGE = """usage: octavo compile MODEL --arch ARCH [ARCH ...] [FLAG ...]

Build every GPU kernel that the model needs, from its config alone, and check that each fits the card's shared memory.
It prints the registers that a thread uses and the bytes that it spills, which cost only speed.
It also takes every flag of `octavo serve`. The exit status is 0 if all would run and 1 if not."""


@dataclass(frozen=True)
class CompileArgs:
    arch: list[str] = option([], f"The cards' architectures: {', '.join(TARGETS)}.", adds=True)
    json: bool = option(False, "Print JSON.")

    def __post_init__(self) -> None:
        if not self.arch or any(arch not in TARGETS for arch in self.arch):
            raise ValidationError(f"--arch must name one or more of {', '.join(TARGETS)}.")


@dataclass(frozen=True)
class Outcome:
    kernel: str
    failure: str | None
    shared_bytes: int | None = None
    registers: int | None = None
    spilled_bytes: int | None = None
    multiplies_tiles: bool | None = None
    matrix_instructions: bool | None = None


def run(argv: Sequence[str]) -> int:
    flags = flags_of(CompileArgs)
    if wants_help(argv):
        print(format_help(USAGE, {"flags": flags}))
        return 0
    values = read_values(argv, flags)
    args = build(CompileArgs, values)
    engine_args = build(EngineArgs, reconcile(values))
    check_settings(engine_args)
    if not (find_spec("torch") and find_spec("triton")):
        raise StartupError(
            f"Compiling needs torch, of any build, and Triton; install them with: {pip_install()} torch triton"
        )
    os.environ.pop("TRITON_INTERPRET", None)
    import triton

    from octavo.runner.tracing import list_kernels

    report = {}
    for target in (TARGETS[arch] for arch in dict.fromkeys(args.arch)):
        report[target.arch] = [_build(kernel, target) for kernel in list_kernels(engine_args, target)]
        if not args.json:
            print(_format(report[target.arch], target, triton.__version__), flush=True)
    if args.json:
        by_arch = {arch: list(map(asdict, outcomes)) for arch, outcomes in report.items()}
        print(json.dumps({"triton": triton.__version__, "kernels": by_arch}, indent=2))
    return int(any(outcome.failure for outcomes in report.values() for outcome in outcomes))


def _build(kernel: "Specialisation", target: Target) -> Outcome:
    try:
        binary = kernel.compile(target)
    except Exception as error:  # Triton, its assemblers and its linker can fail with anything.
        while error.__cause__ is not None and isinstance(error.__cause__, Exception):
            error = error.__cause__
        return Outcome(kernel.describe(), (str(error).strip() or type(error).__name__).splitlines()[-1])
    failure = None
    if binary.shared_bytes > target.shared_bytes:
        failure = f"it needs {_kib(binary.shared_bytes)} of shared memory, and the card has {_kib(target.shared_bytes)}"
    usage = binary.shared_bytes, binary.registers, binary.spilled_bytes
    return Outcome(kernel.describe(), failure, *usage, binary.has_products, binary.has_matrix_instructions)


def _format(outcomes: Sequence[Outcome], target: Target, version: str) -> str:
    lines = [f"{target.arch}, with Triton {version} and {_kib(target.shared_bytes)} of shared memory:"]
    row = "  {:5} {:>9} {:>7} {:>9} {:6}  {}".format
    lines.append(row("", "registers", "spilled", "shared", "units", "kernel"))
    for outcome in outcomes:
        usage = ("", "", "")
        if outcome.shared_bytes is not None:
            usage = str(outcome.registers), f"{outcome.spilled_bytes} B", _kib(outcome.shared_bytes)
        verdict = "FAILS" if outcome.failure else "ok"
        units = "matrix" if outcome.matrix_instructions else ""
        lines.append(row(verdict, *usage, units, outcome.kernel))
    failures = [f"{outcome.kernel} would not run: {outcome.failure}" for outcome in outcomes if outcome.failure]
    return "\n".join(lines + (failures or [f"All {len(outcomes)} kernels compile and fit."]))


def _kib(count: int) -> str:
    return f"{count / KIB:.1f} KiB"
