"""A file as people save it, turned into the upright, opaque 8-bit RGB picture that they see.

Only the header is read until the picture's size is known to be within the limit.
"""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from PIL import ExifTags, Image, ImageChops, UnidentifiedImageError

from octavo.media.errors import PictureError
from octavo.media.settings import Colour

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
"""A closed list, since each further decoder is more code that any client can reach, and one runs Ghostscript."""
MAX_SIDE = 1 << 16
_MAX_PASSES = 32
"""Each scan of a JPEG is a pass over the picture, and costs the file a few bytes. Encoders write at most about 10."""
_SCAN = b"\xff\xda\0"
"""The marker, with the first byte of its length. Without that, it turns up in the video that phones append."""

_OTHER_FILES = {
    "a HEIC or AVIF picture, or a video": (4, (b"ftyp",)),
    "a TIFF picture": (0, (b"II*\0", b"MM\0*")),
    "a PDF document": (0, (b"%PDF",)),
    "SVG or a web page": (0, (b"<",)),
}
"""What people send by mistake, by the offset and the bytes that tell it."""
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF's orientation. `exif_transpose` also writes the other tags back, and fails on those of some cameras."""
_loading = threading.Lock()


def open_file(data: bytes, max_pixels: int) -> Image.Image:
    """The picture with its header read. Of an animation, it is the first frame."""
    with _explained():
        try:
            image = Image.open(io.BytesIO(data), formats=FORMATS)
        except UnidentifiedImageError:
            kinds = (kind for kind, (offset, signs) in _OTHER_FILES.items() if data.startswith(signs, offset))
            kind = next(kinds, "not a picture, or has a broken header" if data else "empty")
            raise PictureError(f"is {kind}; Octavo reads JPEG, PNG, WebP, GIF and BMP") from None
    _check_size(image, max_pixels)
    if image.format in ("JPEG", "MPO") and data.count(_SCAN) * image.width * image.height > _MAX_PASSES * max_pixels:
        raise PictureError("is a JPEG with too many scans for its size")
    return image


def open_object(source: Any, max_pixels: int) -> Image.Image:
    """A script's own picture: Pillow's, or an array of bytes with the channels last or first."""
    if not isinstance(source, Image.Image):
        if not hasattr(source, "__array__"):
            raise PictureError(
                f"must be a URL, or from Python a PIL image, bytes or an array, not {type(source).__name__}"
            )
        import numpy as np  # A decoder's process starts sooner without it.

        array = np.asarray(source)
        if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
            array = array.transpose(1, 2, 0)
        if array.dtype != np.uint8 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))):
            raise PictureError("must be an array of uint8 with 1, 3 or 4 channels; Octavo takes no embeddings")
        source = Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
    image: Image.Image = source
    _check_size(image, max_pixels)
    with _loading, _explained():  # Requests may share a picture that has not read its file yet.
        image.load()
        _orientation(image)
    return image


def as_seen(image: Image.Image, background: Colour) -> Image.Image:
    """This decodes the picture. The argument is left as it is."""
    with _explained():
        image.load()
        turn = _UPRIGHT.get(_orientation(image))
        if image.mode == "F" or image.mode.startswith("I"):
            image = _narrowed(image)
        if image.has_transparency_data:
            layer = image if image.mode == "RGBA" else image.convert("RGBA")
            image = Image.new("RGB", image.size, background)
            image.paste(layer, mask=layer)
        elif image.mode != "RGB":
            image = image.convert("RGB")
        return image if turn is None else image.transpose(turn)


def _orientation(image: Image.Image) -> Any:
    """As viewers do, this passes over EXIF that cannot be read."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except Exception:
        return None


def _narrowed(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit grey to 255, which leaves a scan all white."""
    if not image.mode.startswith("I;16"):
        raise PictureError(f"has the mode {image.mode}, whose range of values is unknown; convert it to RGB")
    data = image.tobytes()
    halves = [Image.frombytes("L", image.size, data[first::2]) for first in (0, 1)]
    grey, low = halves if image.mode == "I;16B" else halves[::-1]
    if (key := image.info.get("transparency")) is not None:
        pairs = zip((grey, low), divmod(key, 256), strict=True)
        differences = [half.point([255 * (value != byte) for value in range(256)]) for half, byte in pairs]
        grey.putalpha(ImageChops.lighter(*differences))
    return grey


def _check_size(image: Image.Image, max_pixels: int) -> None:
    size = f"{image.width} x {image.height} pixels"
    if image.width * image.height > max_pixels:
        raise PictureError(f"has {size}, and may have {max_pixels} in all (VLLM_MAX_IMAGE_PIXELS)")
    if not 0 < min(image.size) <= max(image.size) <= MAX_SIDE:
        raise PictureError(f"has {size}, and each side must have from 1 to {MAX_SIDE}")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except PictureError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise PictureError("has too many pixels, more than Pillow decodes") from None
    except MemoryError:
        raise PictureError("takes far more memory to decode than a picture of its size should") from None
    except Exception as error:  # On a damaged file, the decoders raise errors of a dozen kinds.
        raise PictureError(f"is a damaged file ({str(error)[:120] or type(error).__name__})") from None
