"""The file of results, which is also the record that a run resumes from.

Results are written in the order of their requests, and each one's id is its request's digest. So the file proves
which input it belongs to, and how far the last run came.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from octavo.cli.batch_input import BatchInput, BatchLine
from octavo.core.errors import OctavoError


class BatchOutput:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.num_written = 0
        self.num_failed = 0

    def write(self, line: BatchLine, response: dict[str, Any] | None, error: dict[str, Any] | None) -> None:
        result = {"id": _result_id(line), "custom_id": line.custom_id, "response": response, "error": error}
        self._file.write(json.dumps(result).encode() + b"\n")
        self._file.flush()
        self._count(result)

    def resume(self, batch: BatchInput, path: Path) -> None:
        """Count the results that are there, and drop a last one that was cut short. A foreign file is left alone."""
        requests, length = iter(batch), 0
        self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            if text.strip():
                request = next(requests, None)
                opening = request and json.dumps({"id": _result_id(request)}).encode().removesuffix(b"}")
                # After a power cut, a file may end in zeros.
                if opening and not text.endswith(b"\n") and opening.startswith(text.rstrip(b"\0")[: len(opening)]):
                    self._file.truncate(length)
                    return
                result = _read_result(text)
                if request is None or result.get("id") != _result_id(request):
                    raise OctavoError(
                        f"Line {number} of {path} is no result of this input and model, so this run cannot resume "
                        "there; name another output file, or delete that one."
                    )
                self._count(result)
            length += len(text)

    def _count(self, result: dict[str, Any]) -> None:
        self.num_written += 1
        self.num_failed += result.get("error") is not None


@contextmanager
def open_results(path: Path, batch: BatchInput) -> Iterator[BatchOutput]:
    if path == Path("/dev/stdout") or (path.exists() and not path.is_file()):
        with path.open("ab") as stream:
            yield BatchOutput(stream)
        return
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OctavoError(f"Another run is writing to {path}; wait for it, or name another output file.") from None
        output = BatchOutput(file)
        output.resume(batch, path)
        yield output
        os.fsync(file.fileno())


def _result_id(line: BatchLine) -> str:
    return f"batch_req_{line.digest}"


def _read_result(text: bytes) -> dict[str, Any]:
    try:
        result = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return result if isinstance(result, dict) else {}
