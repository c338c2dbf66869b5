"""The terminal of `octavo chat` and `octavo complete`: answers go to standard output, all else to standard error."""

import contextlib
import importlib
import io
import os
import sys
from collections.abc import Iterator
from typing import TextIO

# A terminal obeys control characters, so all but tabs and line feeds are shown as pictures. Returns are dropped.
_HARMLESS: dict[int, str] = (
    {code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\t\n"}
    | dict.fromkeys(range(0x7F, 0xA0), "\N{REPLACEMENT CHARACTER}")
    | {ord("\r"): ""}
)


def harmless(text: str) -> str:
    return text.translate(_HARMLESS)


class Terminal:
    def __init__(self) -> None:
        for stream in (sys.stdin, sys.stdout):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="replace")
        self.is_interactive = sys.stdin.isatty() and sys.stdout.isatty()
        self._open_line: TextIO | None = None

    def read_lines(self) -> Iterator[str]:
        """Lines that are not blank, up to Ctrl-D or the end of a pipe. Ctrl-C drops the line being typed."""
        if not self.is_interactive:
            yield from (line.removeprefix("\ufeff").rstrip("\r\n") for line in sys.stdin if line.strip())
            return
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # It gives `input` editing keys and a history.
        while True:
            try:
                if (line := input("\n> ")).strip():
                    yield line
            except KeyboardInterrupt:
                print()
            except EOFError:
                print()
                return

    def answer(self, text: str) -> None:
        self._write(sys.stdout, text, dim=False)

    def reasoning(self, text: str) -> None:
        self._write(sys.stderr, text, dim=True)

    def note(self, text: str, *, dim: bool = True) -> None:
        self.end_line()
        self._write(sys.stderr, text + "\n", dim=dim)

    def end_line(self) -> None:
        if self._open_line is not None:
            print(file=self._open_line, flush=True)
            self._open_line = None

    def _write(self, stream: TextIO, text: str, *, dim: bool) -> None:
        if not (text := harmless(text)):
            return
        if self._open_line is not stream:
            self.end_line()
        self._open_line = None if text.endswith("\n") else stream
        has_styles = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        print(f"\x1b[2m{text}\x1b[0m" if dim and has_styles else text, end="", file=stream, flush=True)
