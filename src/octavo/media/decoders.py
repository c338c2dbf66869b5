"""The processes that decode clients' files, where a costly one can be stopped, and a crash ends no other request.

A process starts when no other is idle, and takes one `Task` at a time. It answers with the picture's count of pixels,
waits to be told to go on, and answers with the `Picture`. Either answer may be a `PictureError` instead.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from typing import Any, NamedTuple

from octavo.media.errors import PictureError
from octavo.media.processors.base import Picture, Processor
from octavo.media.settings import Colour

MAX_DECODERS = 4
BASE_SECONDS = 1.0


class Task(NamedTuple):
    data: bytes
    processor: Processor
    background: Colour
    max_pixels: int
    seconds: float
    """Of CPU time, for the header and again for the rest, which also gets some for each pixel."""


def send(stream: BufferedIOBase, message: object) -> None:
    pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)
    stream.flush()


class Decoders:
    """Any thread may use it."""

    def __init__(self, max_pixels: int) -> None:
        self._max_pixels = max_pixels
        self._places = threading.Semaphore(MAX_DECODERS)
        self._gate = _PixelGate(max_pixels)
        self._idle: list[_Decoder] = []

    def prepare(self, data: bytes, processor: Processor, background: Colour) -> Picture:
        """Raises `PictureError`."""
        with self._places, self._borrowed() as decoder:
            num_pixels = decoder.ask(Task(data, processor, background, self._max_pixels, BASE_SECONDS))
            with self._gate.holding(num_pixels):
                picture: Picture = decoder.ask(None)
                return picture

    def close(self) -> None:
        """End the idle processes. A busy one ends when this object goes."""
        while decoder := self._take_idle():
            decoder.close()

    @contextmanager
    def _borrowed(self) -> Iterator["_Decoder"]:
        while (decoder := self._take_idle()) and not decoder.is_alive:
            decoder.close()
        decoder = decoder or _Decoder()
        try:
            yield decoder
        except PictureError:
            self._idle.append(decoder)
            raise
        except BaseException:  # As after Ctrl-C, its answer may yet come, and would pass for the next one.
            decoder.close()
            raise
        self._idle.append(decoder)

    def _take_idle(self) -> "_Decoder | None":
        with suppress(IndexError):
            return self._idle.pop()
        return None


class _Decoder:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "octavo.media.decoder_program", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                process_group=0,  # Ctrl-C is for the server alone.
            )
            ours.setblocking(True)  # A script may have set a default timeout.
            theirs.setblocking(True)
            self._stream = ours.makefile("rwb")
        self.close = weakref.finalize(self, _end, self._process, self._stream)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, message: Task | None) -> Any:
        try:
            send(self._stream, message)
            answer = pickle.load(self._stream)
        except (EOFError, OSError, pickle.UnpicklingError):
            answer = self._explain_death()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _explain_death(self) -> Exception:
        status = self._process.wait()
        if status == -signal.SIGPROF:
            return PictureError("takes far longer to decode than a picture of its size should")
        if -status in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE):
            return PictureError("is a damaged file (its decoder crashed)")
        return RuntimeError(f"The process that decodes pictures ended with status {status}.")


def _end(process: "subprocess.Popen[bytes]", stream: BufferedIOBase) -> None:
    process.kill()
    process.wait()
    with suppress(OSError):
        stream.close()


class _PixelGate:
    """All the pictures that are being decoded have no more pixels together than one may have alone."""

    def __init__(self, max_pixels: int) -> None:
        self._free = max_pixels
        self._turn = threading.Lock()  # Held while waiting, so that small pictures cannot starve a large one.
        self._freed = threading.Condition()

    @contextmanager
    def holding(self, num_pixels: int) -> Iterator[None]:
        with self._turn, self._freed:
            self._freed.wait_for(lambda: self._free >= num_pixels)
            self._free -= num_pixels
        try:
            yield
        finally:
            with self._freed:
                self._free += num_pixels
                self._freed.notify()
