"""`EngineArgs` as scripts for vLLM use it: with all of vLLM's keywords, and with argparse."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from octavo.compat.command_line import closest, load_config, set_dotted
from octavo.compat.refusals import refusing
from octavo.compat.verdicts import reconcile, rules, with_vllm_flags
from octavo.core import engine_args
from octavo.core.errors import ValidationError
from octavo.core.flags import Flag, flags_of

Parser = TypeVar("Parser", bound=argparse.ArgumentParser)

DEFAULT_MODEL = "Qwen/Qwen3-0.6B"
"""vLLM's, for a script that is run without --model."""


class _TakesVllmKeywords(type):
    """A metaclass, since an `__init__` that took any keyword would hide the fields from editors and type checkers."""

    def __call__(cls: Any, *args: Any, **keywords: Any) -> Any:
        return type.__call__(cls, *args, **_own_keywords(keywords, [field.name for field in fields(cls)]))


class EngineArgs(engine_args.EngineArgs, metaclass=_TakesVllmKeywords):
    """The engine's settings. vLLM's other keywords are renamed, ignored or refused, just as its flags are."""

    @staticmethod
    def add_cli_args(parser: Parser) -> Parser:
        group, defaults = parser.add_argument_group("engine"), vars(engine_args.EngineArgs(DEFAULT_MODEL))
        for flag in _script_flags():
            shown = flag.help.replace("%", "%%") if flag.is_listed else argparse.SUPPRESS
            group.add_argument(flag.name, *flag.aliases, default=defaults.get(flag.key), help=shown, **_action(flag))
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """The namespace's other attributes are the script's own."""
        return cls(**{flag.key: getattr(args, flag.key) for flag in _script_flags() if hasattr(args, flag.key)})

    create_model_config = refusing("create_model_config", "Octavo settles it as it loads; read llm.model_config")
    create_engine_config = refusing("create_engine_config", "Octavo has no VllmConfig; call from_engine_args")


AsyncEngineArgs = EngineArgs


def _own_keywords(given: Mapping[str, Any], known: Sequence[str]) -> dict[str, Any]:
    """As in vLLM, None leaves a keyword at its default."""
    values = reconcile(given, are_keywords=True)
    if parser := values.pop("reasoning_parser", None):
        config = values.get("structured_outputs_config") or {}
        values["structured_outputs_config"] = {"reasoning_parser": parser, **config}
    for name in values:
        if name not in known:
            close = closest(name, [*known, *(rule.key for rule in rules())])
            advice = f"did you mean {close}?" if close else "the keywords are the fields of EngineArgs."
            raise TypeError(f"There is no keyword {name}; {advice}")
    if values.get("max_model_len") == "auto":
        del values["max_model_len"]
    for name in ("dtype", "lora_dtype"):
        if type(values.get(name)).__module__ == "torch":
            values[name] = str(values[name]).removeprefix("torch.")
    return {name: value for name, value in values.items() if value is not None}


def _script_flags() -> list[Flag]:
    """Those of today's vLLM. Scripts define some of the others for themselves, such as --backend and --task."""
    left_out = {"--backend", "--device"}
    left_out |= {rule.name for rule in rules() if rule.scope != "engine" or rule.verdict == "renamed"}
    flags = with_vllm_flags([*engine_flags(), Flag("--reasoning-parser", help="The format of reasoning.")])
    return [flag for flag in flags if flag.name not in left_out]


def engine_flags() -> list[Flag]:
    aliases = {
        "--gpu-memory-utilization": ("--device-memory-utilization",),
        "--quantization": ("-q",),
        "--tensor-parallel-size": ("-tp",),
        "--pipeline-parallel-size": ("-pp",),
        "--data-parallel-size": ("-dp",),
        "--enable-expert-parallel": ("-ep",),
        "--speculative-config": ("-sc",),
    }
    flags = flags_of(engine_args.EngineArgs, aliases, reads_none=True)
    return [_also_taking_pairs(flag) if flag.name == "--limit-mm-per-prompt" else flag for flag in flags]


def _also_taking_pairs(flag: Flag) -> Flag:
    """Recipes still have vLLM's older spelling, image=4,video=0."""

    def convert(text: str) -> Any:
        pairs = [re.fullmatch(r"(\w+)=(\d+)", pair) for pair in text.split(",")]
        return {pair[1]: int(pair[2]) for pair in pairs if pair} if all(pairs) else flag.convert(text)

    return replace(flag, convert=convert)


def _action(flag: Flag) -> dict[str, Any]:
    if flag.kind == "switch":
        return {"action": argparse.BooleanOptionalAction}
    counts: dict[str, dict[str, Any]] = {"list": {"nargs": "+"}, "optional": {"nargs": "?", "const": True}}
    return {"type": _argparse_type(flag), "metavar": flag.placeholder.removesuffix(" ..."), **counts.get(flag.kind, {})}


def _argparse_type(flag: Flag) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return flag.convert(text)
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"must be {expected}, not {text!r}") from None

    return convert


class FlexibleArgumentParser(argparse.ArgumentParser):
    """argparse with vLLM's syntax: `_` for `-`, `--disable-X` for `--no-enable-X`, dotted JSON keys and --config."""

    def __init__(self, *args: Any, add_json_tip: bool = True, **keywords: Any) -> None:
        """`add_json_tip` is about a note in vLLM's help, which this one lacks."""
        super().__init__(*args, **keywords)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        end = words.index("--") if "--" in words else len(words)
        try:
            return super().parse_known_args([*self._translate(words[:end]), *words[end:]], namespace)
        except ValidationError as error:
            self.error(str(error))

    def _translate(self, words: Sequence[str]) -> list[str]:
        """The words in argparse's own syntax. A file's go before the first flag, so that the others beat them."""
        plain: list[str] = []
        from_file: list[str] = []
        dotted: dict[str, dict[str, Any]] = {}
        rest = iter(words)
        for word in rest:
            written, equals, value = word.partition("=")
            stem, _, path = written.partition(".")
            name = self._known_name(stem)
            if written == "--config" and written not in self._option_string_actions:
                from_file += self._read_config(Path(value if equals else next(rest, "")).expanduser())
            elif name and path:
                if not equals and not (value := next(rest, "")):
                    raise ValidationError(f"{written} needs one value.")
                set_dotted(dotted.setdefault(name, {}), name, path, value)
            else:
                plain.append(name + equals + value if name else word)
        start = next((index for index, word in enumerate(plain) if word.startswith("-")), len(plain))
        return [*plain[:start], *from_file, *plain[start:], *(f"{n}={json.dumps(v)}" for n, v in dotted.items())]

    def _known_name(self, written: str) -> str | None:
        name = written.replace("_", "-")
        twins = name.replace("--disable-", "--no-enable-"), name.replace("--enable-", "--no-disable-")
        return next((one for one in (written, name, *twins) if one in self._option_string_actions), None)

    def _read_config(self, path: Path) -> Iterator[str]:
        typed, verbatim = load_config(path)
        for key, value in typed.items():
            name = self._known_name(f"--{key}") or f"--{key}"
            if value is False:
                yield from filter(None, [self._known_name(f"--no-{key}")])
            elif value is True:
                yield name
            elif isinstance(value, dict):
                yield f"{name}={json.dumps(value, default=str)}"
            elif value not in (None, []):
                yield from [name, *map(str, verbatim[key])] if isinstance(value, list) else [f"{name}={verbatim[key]}"]
