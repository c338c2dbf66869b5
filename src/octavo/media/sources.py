"""The bytes behind a picture's URL: data:, file:, http: or https:."""

import binascii
import os
import stat
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from octavo.media.errors import PictureError
from octavo.media.settings import MediaSettings

_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_PIECE_BYTES = 1 << 16
"""Of base64, whose decoder holds the GIL."""


def scheme_of(source: Any) -> str | None:
    """None for a picture that is no URL."""
    return source[:16].lstrip().partition(":")[0].lower() if isinstance(source, str) else None


def is_remote(source: Any) -> bool:
    return scheme_of(source) in ("http", "https")


def read_url(url: str, settings: MediaSettings) -> bytes:
    if is_remote(url):
        from octavo.media.fetch import fetch  # It imports ssl.

        return fetch(url.strip(), settings.fetching)
    if scheme_of(url) == "data":
        return _read_data_url(url)
    if scheme_of(url) == "file":
        return _read_file_url(url.strip(), settings.local_folder, settings.fetching.max_bytes)
    raise PictureError("must be a data:, http:, https: or file: URL, as in data:image/png;base64,...")


def _read_data_url(url: str) -> bytes:
    """The stated type is ignored, since clients call everything image/jpeg."""
    head, _, payload = url.partition(",")
    if not head.rstrip().lower().endswith(";base64"):
        raise PictureError("is a data: URL without ;base64 before its comma")
    try:
        # Tools wrap the lines, drop or escape the padding, or use the alphabet for URLs.
        text = payload[:-6].encode("ascii") + unquote_to_bytes(payload[-6:])
        text = text.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
        pieces = (text[start : start + _PIECE_BYTES] for start in range(0, len(text), _PIECE_BYTES))
        return b"".join(binascii.a2b_base64(piece + b"=" * (-len(piece) % 4), strict_mode=True) for piece in pieces)
    except ValueError:
        raise PictureError("is not valid base64") from None


def _read_file_url(url: str, folder: Path | None, max_bytes: int) -> bytes:
    if folder is None:
        raise PictureError("is a file: URL, which needs --allowed-local-media-path")
    try:
        parts = urlsplit(url)
        path = Path(os.path.realpath(unquote(parts.path, errors="surrogateescape")))
        # Whether a file outside exists must not show.
        if parts.netloc not in ("", "localhost") or not parts.path.startswith("/") or not path.is_relative_to(folder):
            raise PictureError("is not an absolute path under --allowed-local-media-path")
        descriptor = _open_beneath(folder, path.relative_to(folder).parts)
        try:
            if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                raise PictureError("is not a regular file")
            if status.st_size > max_bytes:
                raise PictureError.too_large(max_bytes)
            with open(descriptor, "rb", closefd=False) as file:
                return file.read(status.st_size)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise PictureError(f"cannot be read ({error.strerror})") from None
    except ValueError:
        raise PictureError("is not a valid file: URL") from None


def _open_beneath(folder: Path, names: tuple[str, ...]) -> int:
    """The path has been resolved, so a link on it now was put there since. A pipe must not make the open wait."""
    descriptor = os.open(folder, os.O_RDONLY)
    for name in names:
        parent = descriptor
        try:
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        finally:
            os.close(parent)
    return descriptor
