"""`octavo plan`: whether a model fits, before any weight is downloaded."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from octavo.cli.doctor import read_paste
from octavo.cli.model_list import own_values
from octavo.cli.serve import model_settings, read_values
from octavo.compat.command_line import wants_help
from octavo.compat.verdicts import is_refused, reconcile
from octavo.core.engine_args import EngineArgs, option
from octavo.core.engine_info import DeviceInfo
from octavo.core.errors import OctavoError, ValidationError
from octavo.core.flags import build, flags_of, format_help
from octavo.core.processors import chosen_processors, shares_of_machine
from octavo.doctor.environment import Gpu
from octavo.doctor.paste import Paste
from octavo.doctor.reading import read_environment
from octavo.doctor.tables import identify_gpu
from octavo.engine.settings import check_settings
from octavo.server.args import ModelSettings

if TYPE_CHECKING:
    from octavo.cli.plan_set import Subject
    from octavo.loading.capacity import Setup

USAGE = """usage: octavo plan MODEL [MODEL ...] [FLAG ...] [--gpu NAME | --report FILE]

Work out from config.json whether a model fits, with what context and for how many users. It also takes every flag of
`octavo serve`. The exit status is 0 if it fits, 1 if not, and 2 if a flag is wrong."""
UNPLANNED = (
    "load_format",
    "decode_context_parallel_size",
    "cpu_offload_gb",
)
"""Flags that would change the memory in ways that the arithmetic lacks."""
FAST_DEVICE_FLOPS = 1e15
"""For a device that is not at hand. It gives the largest default token budget, so errs towards more memory."""


@dataclass(frozen=True)
class PlanArgs:
    gpu: str | None = option(None, "Plan for a GPU: H100, '2x RTX 5090', or any name with a size, as in 'X1 48GB'.")
    report: str | None = option(None, "Plan for the machine in a report from collect-env, Octavo's or vLLM's.")
    json: bool = option(False, "Print JSON.")

    def __post_init__(self) -> None:
        if self.gpu is not None and self.report is not None:
            raise ValidationError("Give --gpu or --report, not both.")


def run(argv: Sequence[str]) -> int:
    flags = flags_of(PlanArgs)
    if wants_help(argv):
        print(format_help(USAGE, {"flags": flags}))
        return 0
    return _print_plan(read_values(argv, flags, several=True))


def _print_plan(values: dict[str, Any]) -> int:
    args = build(PlanArgs, values)
    models = own_values(values)
    refused = [{k: v for k, v in one.items() if k not in UNPLANNED and is_refused(k, v)} for one in models]
    listed = model_settings(
        [{k: one[k] for k in one if k not in out} for one, out in zip(models, refused, strict=True)]
    )
    subjects = [_subject(args, settings, out) for settings, out in zip(listed, refused, strict=True)]

    from octavo.cli.plan_report import format_report
    from octavo.cli.plan_set import describe_set, format_set_report

    is_set = len(listed) > 1 or listed[0].args.loads_on_demand
    report = describe_set(subjects, values.get("gpu_memory_utilization")) if is_set else subjects[0].report()
    print(json.dumps(report, indent=2) if args.json else (format_set_report if is_set else format_report)(report))
    return int(not report["fits"])


def _subject(args: PlanArgs, settings: ModelSettings, refused: Mapping[str, Any]) -> "Subject":
    engine_args = settings.engine_args
    check_settings(engine_args)
    elsewhere = _other_machine(args, engine_args)

    from octavo.cli.plan_checks import check_as_serve_does
    from octavo.cli.plan_set import Subject
    from octavo.loading.capacity import Sharding
    from octavo.loading.draft_specs import open_spec

    spec = open_spec(engine_args)
    setup = _setup(engine_args, elsewhere)
    sharding = Sharding.on(setup.device, engine_args, spec)
    refusals = _refusals(refused) + check_as_serve_does(engine_args, settings.args, spec, sharding.whole)
    return Subject(settings, setup, sharding, refusals)


def _setup(engine_args: EngineArgs, elsewhere: tuple[DeviceInfo, int | None] | None) -> "Setup":
    from octavo.loading.capacity import Setup

    device, count = elsewhere or _this_machine(engine_args)
    return Setup(engine_args, device, engine_args.parallelism, num_devices=count)


def _this_machine(engine_args: EngineArgs) -> tuple[DeviceInfo, int | None]:
    """With the checks that a start makes of it. Under Ray, the ranks may be on other machines."""
    from octavo.backends.select import create_backend
    from octavo.executor.launch import check_extras, count_cards

    check_extras(engine_args)
    chosen_processors()
    is_local = engine_args.is_distributed and engine_args.distributed_executor_backend != "ray"
    if is_local:
        shares_of_machine(engine_args.num_ranks)
    with closing(create_backend(engine_args)) as backend:
        return backend.describe(), (count_cards(engine_args) or None) if is_local else None


def _is_exact(engine_args: EngineArgs) -> bool:
    return engine_args.dtype in ("float", "float32")


def _other_machine(args: PlanArgs, engine_args: EngineArgs) -> tuple[DeviceInfo, int | None] | None:
    """The device that --gpu or --report names, and how many there are, if that is known."""
    if args.gpu is not None:
        counted = re.fullmatch(r"([1-9]\d{0,3}) ?[x*] ?(.+)", args.gpu.strip(), re.ASCII)
        return _device(identify_gpu(counted[2] if counted else args.gpu)), int(counted[1]) if counted else None
    if args.report is None:
        return None
    env = read_environment(Paste(read_paste(args.report)))
    if env.gpus:
        return min(map(_device, env.gpus), key=lambda device: device.total_memory_bytes), len(env.gpus)
    if env.memory_bytes is None:
        raise ValidationError(f"{args.report!r} gives neither a GPU nor the machine's memory; use --gpu.")
    is_packed = "avx2" in env.cpu_flags and engine_args.backend != "portable" and not _is_exact(engine_args)
    memory = env.memory_bytes
    bits = 12 if is_packed else 16
    return DeviceInfo("cpu", env.cpu or "CPU", "", memory, memory, FAST_DEVICE_FLOPS, bits), None


def _device(gpu: Gpu) -> DeviceInfo:
    if not gpu.memory_bytes:
        raise ValidationError(f"The memory of {gpu.name!r} is not known; give it, as in --gpu {gpu.name + ' 48GB'!r}.")
    return DeviceInfo("gpu", gpu.name, "", gpu.memory_bytes, gpu.memory_bytes, FAST_DEVICE_FLOPS)


def _refusals(refused: Mapping[str, Any]) -> list[str]:
    """What keeps this version's `serve` from running the plan."""
    refusals = []
    for key, value in refused.items():
        try:
            reconcile({key: value})
        except OctavoError as error:
            refusals.append(str(error).partition(";")[0] + ".")
    return refusals
