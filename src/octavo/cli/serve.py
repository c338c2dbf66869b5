"""`octavo serve`. Whatever can fail quickly comes first, and nothing heavy is imported until it has passed."""

import gc
import importlib
import json
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from octavo.cli.model_list import check_names, own_values
from octavo.cli.summary import format_set_summary, format_summary
from octavo.compat.arg_utils import engine_flags
from octavo.compat.command_line import parse, read_config, wants_help
from octavo.compat.verdicts import reconcile, with_vllm_flags
from octavo.core import host
from octavo.core.background import in_background
from octavo.core.engine_args import EngineArgs
from octavo.core.errors import EngineDeadError, OctavoError, StartupError, ValidationError
from octavo.core.flags import Flag, build, flags_of, format_help
from octavo.core.log import set_log_level
from octavo.core.lora_request import LoRARequest
from octavo.server.args import ModelSettings, ServerArgs, check_api_key, served_names
from octavo.server.http.listener import Listener, listen

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from octavo.server.service import Served, Service

logger = logging.getLogger(__name__)

USAGE = """usage: octavo serve MODEL [MODEL ...] [FLAG ...]

Serve a model from the Hugging Face hub or a folder. Flags are vLLM's. Several models share the port, and each is loaded
when a request names it."""
CONFIG_FLAG = Flag("--config", placeholder="FILE", help="A YAML file of flags, which the command line beats.")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
LAST_STEP_SECONDS = 2.0


def run(argv: Sequence[str]) -> int:
    if wants_help(argv):
        print(format_help(USAGE, _sections()))
        return 0
    for number in STOP_SIGNALS:
        signal.signal(number, _abandon_start)
    values = read_values(argv, several=True)
    listed = model_settings(own_values(values))
    listener = listen(listed[0].args)
    try:
        if len(listed) > 1 or listed[0].args.loads_on_demand:
            _serve_set(listed, values.get("gpu_memory_utilization"), listener)
        else:
            _serve(listed[0].engine_args, listed[0].args, listed[0].loras, listener)
    except Exception as error:
        if findings := _examine(error):
            raise StartupError(findings) from error
        raise
    return 0


def parse_args(argv: Sequence[str]) -> tuple[EngineArgs, ServerArgs]:
    return settings_from(read_values(argv))


def model_settings(models: Sequence[dict[str, Any]]) -> list[ModelSettings]:
    pairs = map(settings_from, models)
    listed = [ModelSettings(engine, args, parse_lora_modules(args.lora_modules, engine)) for engine, args in pairs]
    check_names(listed)
    return listed


def settings_from(values: dict[str, Any], *, listens: bool = True) -> tuple[EngineArgs, ServerArgs]:
    """A command that opens no port has no use for VLLM_API_KEY."""
    if listens and "api_key" not in values and (key := os.environ.get("VLLM_API_KEY")) is not None:
        values = values | {"api_key": [check_api_key("VLLM_API_KEY", key)]}
    if (level := values.get("log_level")) is not None:
        set_log_level(level)
    values = reconcile(values)
    if parser := values.get("structured_outputs_config", {}).pop("reasoning_parser", None):
        values.setdefault("reasoning_parser", parser)
    return build(EngineArgs, values), build(ServerArgs, values)


def read_values(
    argv: Sequence[str], other_flags: Sequence[Flag] = (), *, lenient: bool = False, several: bool = False
) -> dict[str, Any]:
    """What the command line and its --config file set. `other_flags` add to serve's, and replace those so named.

    `lenient` lets the model be missing, or come as --model. With `several`, "models" may take the place of "model",
    and lists each one's own values.
    """
    flags = [*with_vllm_flags([flag for section in _sections().values() for flag in section]), *other_flags]
    values, models = parse(argv, flags)
    if "model" in values:
        if not lenient:
            logger.warning("--model still works, but the model belongs first: octavo serve MODEL.")
        models.append(values["model"])
    # Only words before the first flag can be several models, or `--enable-lora true` would serve one called true.
    if len(set(models)) > 1 and not (several and list(argv[: len(models)]) == models):
        how = "; several go together before the flags, and" if several else ";"
        raise ValidationError(f"Name one model, not {' and '.join(map(repr, models))}{how} a switch takes no value.")
    if "config" in values:
        in_file = read_config(Path(values["config"]).expanduser(), flags)
        if "config" in in_file:
            raise ValidationError("A --config file cannot name another.")
        values = in_file | values
    if "models" in values:
        if not several:
            raise ValidationError("This command takes one model, so its --config file cannot list models.")
        if models or "model" in values:
            raise ValidationError("The --config file lists models, so name none outside that list.")
        return values
    if len(set(models)) > 1:
        return values | {"models": [{"model": name} for name in dict.fromkeys(models)]}
    if models:
        values["model"] = models[0]
    if not values.get("model") and not lenient:
        raise ValidationError("Name a model before the flags, as in: octavo serve HuggingFaceTB/SmolLM2-360M-Instruct")
    return values


def _sections() -> dict[str, list[Flag]]:
    return {"server": [CONFIG_FLAG, *flags_of(ServerArgs)], "engine": engine_flags()}


def parse_lora_modules(texts: list[str], args: EngineArgs) -> list[LoRARequest]:
    requests = [_parse_lora(text, number) for number, text in enumerate(filter(None, texts), 1)]
    if requests and not args.enable_lora:
        raise ValidationError("--lora-modules needs --enable-lora; add it.")
    taken = set(served_names(args))
    for request in requests:
        if request.name in taken:
            raise ValidationError(f"--lora-modules gives the name {request.name!r} to a second model; choose another.")
        taken.add(request.name)
    return requests


def _parse_lora(text: str, number: int) -> LoRARequest:
    fields: Any = dict(zip(("name", "path"), text.split("=", 1), strict=False))
    if text.lstrip().startswith("{"):
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError):
            fields = {}
    if fields.keys() - {"base_model_name", "is_3d_lora_weight"} != {"name", "path"}:
        raise ValidationError(
            f"--lora-modules takes name=path, or a JSON object of name, path and base_model_name, not {text!r}."
        )
    try:
        return LoRARequest(fields.pop("name"), number, fields.pop("path"), **fields)
    except ValidationError as error:
        raise ValidationError(f"--lora-modules {text!r} is wrong: {error}") from None


def check_named_files(engine_args: EngineArgs, args: ServerArgs, loras: Sequence[LoRARequest]) -> ServerArgs:
    """Returns the settings with the template read. `octavo plan` calls it too, so put new checks here."""
    from octavo.checkpoint.adapter_file import check_adapter
    from octavo.text.chat_template import load_chat_template

    if args.chat_template is not None:
        args = replace(args, chat_template=load_chat_template(args.chat_template))
    if args.middleware or args.otlp_traces_endpoint:
        from octavo.server.extensions import check_extensions

        check_extensions(args)
    for lora in loras:
        check_adapter(lora, engine_args)
    return args


def load_service(engine_args: EngineArgs, args: ServerArgs, loras: Sequence[LoRARequest]) -> "Service":
    _prepare_process(engine_args)
    import asyncio

    from octavo.api.async_llm import AsyncLLM
    from octavo.server.service import Service

    args = check_named_files(engine_args, args, loras)
    # The main thread only waits, and so answers a signal at once. Importing meanwhile would be slower than in turn, as
    # a load from the packed cache is mostly Python too, and two threads would fight for the GIL.
    llm = in_background(lambda: AsyncLLM.from_engine_args(engine_args)).result()
    gc.freeze()
    gc.enable()
    return Service(llm, engine_args, args, [asyncio.run(llm.prepare_lora(lora)) for lora in loras])


def _prepare_process(engine_args: EngineArgs) -> None:
    if engine_args.backend != "portable":
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads would spin beside the kernels'.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # Looking for them reads every package's metadata.
    gc.disable()  # Start-up makes objects that last, so collecting among them is wasted time.


def _serve(engine_args: EngineArgs, args: ServerArgs, loras: Sequence[LoRARequest], listener: Listener) -> None:
    _prepare_process(engine_args)
    importlib.import_module("octavo.server.serving")
    from octavo.server.app import build_app

    service = load_service(engine_args, args, loras)
    llm = service.llm
    _run(build_app, service, listener, format_summary(llm.info, engine_args, args, loras, service.parsers, listener))
    _finish([llm.shutdown, service.close], failed=llm.errored or service.lifecycle.froze)


def _serve_set(listed: Sequence[ModelSettings], memory_share: float | None, listener: Listener) -> None:
    _prepare_process(listed[0].engine_args)
    listed = [replace(one, args=check_named_files(one.engine_args, one.args, one.loras)) for one in listed]
    from octavo.server.model_set.models import ModelSet
    from octavo.server.model_set.routes import build_app

    models = ModelSet(listed, memory_share)
    gc.enable()
    _run(build_app, models, listener, format_set_summary(models, listener))
    if models.is_loading:
        os._exit(int(models.failed))  # A load cannot be interrupted, and leaves nothing that a later one would trust.
    _finish([models.close], failed=models.failed)


def _run(build_app: Callable[..., "ASGIApp"], served: "Served", listener: Listener, summary: str) -> None:
    from octavo.server.http.access import allowed_hosts
    from octavo.server.serving import serve

    def on_ready() -> None:
        gc.freeze()
        host.keep_heaps_small()
        print(summary, end="", file=sys.stderr, flush=True)

    serve(build_app(served, allowed_hosts(served.args, listener)), served, listener, on_ready)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    listener.close()


def _finish(closers: Sequence[Callable[[], None]], *, failed: bool) -> None:
    if wait([in_background(close) for close in closers], LAST_STEP_SECONDS).not_done:
        os._exit(int(failed))  # Nobody waits for that step's tokens any more, nor for a collector that is away.
    if failed:
        raise EngineDeadError("The engine failed, so the server has stopped; the log above has the cause.")


def _examine(error: Exception) -> str | None:
    """A message with the doctor's findings, if it has any. A plain cause keeps its one sentence."""
    is_ours = isinstance(error, OctavoError)
    if is_ours and error.__cause__ is None:
        return None
    from octavo.doctor.startup import explain

    if not (findings := explain(error)):
        error.add_note("`octavo doctor` checks this installation.")
        return None
    if not is_ours:
        traceback.print_exception(error)
    return f"{error if is_ours else 'The server cannot run in this environment.'}\n\n{findings}"


def _abandon_start(number: int, frame: FrameType | None) -> NoReturn:
    """Downloads and native calls can't be interrupted, and leave nothing that the next start would trust."""
    show_cursor = b"\x1b[?25h\n" if os.isatty(2) else b""  # A progress bar may have hidden it.
    try:
        os.write(2, show_cursor + b"octavo: stopped before the server was ready.\n")
    finally:
        os._exit(128 + number)
