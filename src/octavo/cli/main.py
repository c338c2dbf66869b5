"""The entry point. A command's module is imported only when it runs, so `--help` and `--version` are instant."""

import difflib
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from octavo.core.errors import OctavoError, SettingError, ValidationError
from octavo.core.version import __version__

COMMANDS = {
    "serve": "Serve a model over an OpenAI-compatible API.",
    "chat": "Chat in the terminal, with a model that it starts or with a running server.",
    "complete": "Continue prompts in the terminal, in the same two ways.",
    "run-batch": "Answer an OpenAI batch file, resuming where an earlier run stopped.",
    "run": "Run a Python program that was written for vLLM, with `import vllm` giving Octavo.",
    "bench": "Measure throughput and latency, of any OpenAI-compatible server or of a model in this process.",
    "plan": "Work out whether a model fits, and for how many users, from its config alone.",
    "compile": "Build a model's GPU kernels for a card that need not be present, to see whether they would run.",
    "doctor": "Find out why an environment, a report or a log is broken.",
    "collect-env": "Describe this environment, for a bug report.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status: 2 for a wrong flag or setting, 1 for any other failure."""
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except OctavoError as error:
        print(f"octavo: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, SettingError | ValidationError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As under `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def api_server() -> int:
    """`serve` as `python -m octavo.entrypoints.openai.api_server` starts it, where --model deserves no remark."""
    words = sys.argv[1:]
    for index, word in enumerate(words):
        if word.startswith("--model="):
            return main(["serve", word.removeprefix("--model="), *words[:index], *words[index + 1 :]])
        if word == "--model" and index + 1 < len(words) and not words[index + 1].startswith("-"):
            return main(["serve", words[index + 1], *words[:index], *words[index + 2 :]])
    return main(["serve", *words])


def _dispatch(argv: list[str]) -> int:
    name = argv[0] if argv else "--help"
    if name in ("-h", "--help"):
        commands = "".join(f"  {command:13}{summary}\n" for command, summary in COMMANDS.items())
        print(f"usage: octavo [--version] COMMAND ...\n\n{commands}\n`octavo COMMAND --help` lists a command's flags.")
        return 0
    if name in ("-v", "--version"):
        print(__version__)
        return 0
    if name not in COMMANDS:
        choices = difflib.get_close_matches(name, COMMANDS, n=1) or COMMANDS
        raise ValidationError(f"There is no command {name!r}; try {' or '.join(choices)}.")

    from octavo.core.log import configure_logging

    configure_logging()
    if name != "serve":
        return _run(name, argv[1:])

    from octavo.cli.method_cache import cached_dataclass_methods

    with cached_dataclass_methods():
        return _run(name, argv[1:])


def _run(name: str, words: list[str]) -> int:
    status: int = importlib.import_module(f"octavo.cli.{name.replace('-', '_')}").run(words)
    return status
