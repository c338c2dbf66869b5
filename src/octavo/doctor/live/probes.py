"""Runs a probe in a process of its own, so that whatever it does, the report goes on."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

_MAX_OUTPUT_BYTES = 16 << 20
_DYING_SECONDS = 1.0


@dataclass(frozen=True)
class Outcome:
    answer: Any = None
    trouble: str | None = None
    """Opens with failed, crashed or hung. A program that is not installed gives neither this nor an answer."""


def run_command(command: Sequence[str], timeout_seconds: float) -> Outcome:
    # Files, not pipes: a child that the probe leaves behind would hold a pipe open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env=os.environ | {"LC_ALL": "C.UTF-8"},
            )
        except FileNotFoundError:
            return Outcome()
        except OSError as error:
            return Outcome(trouble=f"failed: {error.strerror}")
        try:
            status = process.wait(timeout_seconds)
        except subprocess.TimeoutExpired:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # One that is stuck in a driver never dies.
                process.wait(_DYING_SECONDS)
            return Outcome(trouble=f"hung: no answer in {timeout_seconds:g} s")
        if status < 0:
            return Outcome(trouble=f"crashed: {signal.strsignal(-status)}")
        if status > 0:
            return Outcome(trouble=f"failed: {_last_error(_tail(errors) or _tail(output)) or f'exit status {status}'}")
        return Outcome(_tail(output))


def run_inside(python: str, probe: Sequence[str], timeout_seconds: float) -> Outcome:
    """Call a function of inside.py in the given Python."""
    source = (Path(__file__).parent / "inside.py").read_text(encoding="utf-8")
    outcome = run_command([python, "-c", source, *probe], timeout_seconds)
    if outcome.trouble:
        return outcome
    try:
        return Outcome(json.loads((outcome.answer or "").rpartition("\n")[2])["answer"])
    except (ValueError, KeyError, TypeError):
        return Outcome(trouble="failed: it ended without an answer")


def _tail(file: IO[bytes]) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - _MAX_OUTPUT_BYTES, 0))
    return file.read().decode(errors="replace").strip("\n")


def _last_error(text: str) -> str:
    """A traceback's exceptions with what follows each, or else the end of the text."""
    tail = text[-8000:]
    messages = re.findall(r"^[\w.]*(?:Error|Exception): .*(?:\n(?!Traceback|During|The above).*)*", tail, re.MULTILINE)
    return " ".join(" ".join(message[-600:] for message in messages[:3] or [tail]).split())
