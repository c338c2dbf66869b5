"""Reading an OpenAI batch file a line at a time, in whatever way it was saved."""

import hashlib
import io
import json
import reprlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TextIO

MAX_LINE_CHARACTERS = 32 << 20
# Joined files have byte order marks in the middle, and DOS tools end theirs with Ctrl-Z.
_PADDING = " \t\n\ufeff\x1a\u00a0"


@dataclass(frozen=True)
class BatchLine:
    number: int
    digest: str
    """Of the model, the line's text and its rank among the requests: no way of saving the file changes it."""
    custom_id: str | int | None = None
    url: str = ""
    body: dict[str, Any] | None = None
    problem: str | None = None
    """Why the line is no request."""
    num_characters: int = 0
    """Of a line that has a body."""


class BatchInput:
    """Each iteration reads the file from its start."""

    def __init__(self, text: TextIO, model: str) -> None:
        self._text = text
        self._model = model

    def __iter__(self) -> Iterator[BatchLine]:
        filled = ((number, text) for number, line in enumerate(self._lines(), 1) if (text := line.strip(_PADDING)))
        for rank, (number, text) in enumerate(filled):
            digest = hashlib.sha256(json.dumps([self._model, rank, text]).encode()).hexdigest()[:32]
            yield _parse(number, digest, text)

    def _lines(self) -> Iterator[str]:
        self._text.seek(0)
        while line := self._text.readline(2 * MAX_LINE_CHARACTERS):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = self._text.readline(MAX_LINE_CHARACTERS)
            yield line


@contextmanager
def open_batch(path: Path, model: str) -> Iterator[BatchInput]:
    with ExitStack() as stack:
        file: BinaryIO = stack.enter_context(path.open("rb"))
        if not file.seekable():
            pipe = file
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.seek(0)
        encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        # Bytes that are no text become surrogates, so that they fail their own line and no other.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        yield BatchInput(io.TextIOWrapper(file, encoding, errors), model)


def _parse(number: int, digest: str, text: str) -> BatchLine:
    def failed(problem: str, custom_id: str | int | None = None) -> BatchLine:
        return BatchLine(number, digest, custom_id, problem=problem)

    if len(text) > MAX_LINE_CHARACTERS:
        return failed(f"It is longer than {MAX_LINE_CHARACTERS} characters.")
    if not text.startswith("{"):
        return failed("It is not a JSON object; a batch file has one request on each line, and no list around them.")
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        return failed(f"It is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}).")
    except (ValueError, RecursionError):
        return failed("It holds a number that is too long, or nesting that is too deep.")
    if type(custom_id := fields.get("custom_id")) not in (str, int):
        return failed("It needs a custom_id, which is a string.")
    if problem := _check_encoding(text) or _check_request(fields):
        return failed(problem, custom_id)
    return BatchLine(number, digest, custom_id, fields["url"], fields["body"], num_characters=len(text))


def _check_encoding(text: str) -> str | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return f"Column {error.start + 1} is not UTF-8; save the file as UTF-8."
    return None


def _check_request(fields: dict[str, Any]) -> str | None:
    if str(method := fields.get("method", "POST")).upper() != "POST":
        return f"Its method must be POST, not {reprlib.repr(method)}."
    if not isinstance(url := fields.get("url"), str) or not (url.startswith("/") and url.isascii()):
        return "It needs a url that is a route, such as /v1/chat/completions."
    if not isinstance(body := fields.get("body"), dict):
        return "It needs a body, which is a JSON object."
    if body.get("stream"):
        return "A batch cannot stream; remove stream from the body."
    return None
