"""The program of a decoder's process. decoders.py has the other side, and the messages.

A file's size in pixels does not bound what Pillow spends on it: a few megabytes of empty chunks hold the GIL for
seconds. So a file is read under the kernel's limits on time and memory, which follow its size.
"""

import pickle
import resource
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from io import BufferedIOBase

from PIL import Image, PngImagePlugin

from octavo.core import host
from octavo.core.process_limits import cpu_limit, reset_signals, set_limit
from octavo.media import decode
from octavo.media.decoders import Task, send
from octavo.media.errors import PictureError

_SECONDS_PER_PIXEL = 2e-7
"""About ten times what a photo takes."""
_BASE_BYTES = 256 << 20
_BYTES_PER_PIXEL = 32
"""WebP's decoder keeps four copies of a picture, and a transparent, turned one needs three more."""


def main(descriptor: int) -> None:
    reset_signals()
    set_limit(resource.RLIMIT_CORE, 0)
    warnings.simplefilter("ignore")  # One file can cause thousands, which would reach the server's log.
    # Our limits take the place of Pillow's, which refuse a PNG with a large colour profile or XMP.
    Image.MAX_IMAGE_PIXELS = None
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    Image.init()
    with (
        suppress(EOFError, OSError, pickle.UnpicklingError),
        socket.socket(fileno=descriptor).makefile("rwb") as stream,
    ):
        while True:
            try:
                _work(stream, pickle.load(stream))
            except PictureError as error:
                send(stream, PictureError(str(error)))


def _work(stream: BufferedIOBase, task: Task) -> None:
    # WebP's decoder takes its memory as the file is opened.
    is_webp = task.data.startswith(b"WEBP", 8)
    with _limited(task, task.seconds, task.max_pixels if is_webp else 0):
        image = decode.open_file(task.data, task.max_pixels)
    with closing(image):
        send(stream, num_pixels := image.width * image.height)
        pickle.load(stream)
        with _limited(task, task.seconds + _SECONDS_PER_PIXEL * num_pixels, num_pixels):
            seen = decode.as_seen(image, task.background)
        picture = task.processor.prepare(seen)
        seen.close()
    send(stream, picture)


@contextmanager
def _limited(task: Task, seconds: float, num_pixels: int) -> Iterator[None]:
    usual, _ = resource.getrlimit(resource.RLIMIT_DATA)
    set_limit(
        resource.RLIMIT_DATA, host.data_bytes() + _BASE_BYTES + 2 * len(task.data) + _BYTES_PER_PIXEL * num_pixels
    )
    try:
        with cpu_limit(seconds):
            yield
    finally:
        set_limit(resource.RLIMIT_DATA, usual)


if __name__ == "__main__":
    main(int(sys.argv[1]))
