"""Files as people save them give the picture that they see, and broken ones a message."""

import random
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from octavo.core.engine_args import EngineArgs
from octavo.core.pictures import VisionInfo
from octavo.media import decode
from octavo.media.errors import PictureError
from octavo.media.processors import PROCESSORS
from octavo.media.reader import PictureReader, Recipe
from octavo.media.settings import WHITE, MediaSettings
from tests.support.picture_files import data_url, noise, saved

COLOURS = np.array(
    [[[200, 30, 30], [30, 200, 30], [30, 30, 200]], [[0, 0, 0], [120, 120, 120], [250, 250, 0]]], np.uint8
)
PIXELS = COLOURS.repeat(16, 0).repeat(16, 1)
CLEAN = Image.fromarray(PIXELS)
PROCESSOR = PROCESSORS["qwen3_vl"].read(VisionInfo("qwen3_vl", 1, 2, 2, None, 1 << 14), "<i>", {"min_pixels": 16})


def seen(data, background=WHITE):
    return np.asarray(decode.as_seen(decode.open_file(data, 80_000_000), background)).astype(int)


def reader(**keywords):
    return PictureReader(MediaSettings.read(EngineArgs("m", **keywords)))


def recipe(salt=None):
    return Recipe(PROCESSOR, WHITE, salt)


@pytest.mark.parametrize(
    ("mode", "kind", "options", "error"),
    [
        ("RGB", "JPEG", {"progressive": True, "quality": 95, "subsampling": 0}, 2),
        ("CMYK", "JPEG", {"quality": 95}, 2),
        ("RGB", "MPO", {"save_all": True, "append_images": [noise(8, 8)], "quality": 95, "subsampling": 0}, 2),
        ("P", "PNG", {}, 0),
        ("RGBA", "WEBP", {"lossless": True}, 0),
        ("P", "GIF", {"save_all": True, "append_images": [noise(48, 32)]}, 0),
        ("RGB", "BMP", {}, 0),
    ],
)
def test_formats(mode, kind, options, error):
    image = CLEAN.quantize() if mode == "P" else CLEAN.convert(mode)
    assert np.abs(seen(saved(image, kind, **options)) - PIXELS).max() <= error


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_a_picture_upright(kind):
    for orientation in range(10):
        (exif := Image.Exif())[0x0112] = orientation
        data = saved(CLEAN, kind, exif=exif)
        expected = ImageOps.exif_transpose(decode.open_file(data, 1 << 20))
        assert expected.size == ((32, 48) if 5 <= orientation <= 8 else (48, 32))
        assert np.array_equal(seen(data), np.asarray(expected))


def test_transparency_shows_the_background():
    rgba = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 128], [9, 9, 9, 255]]], np.uint8))
    for image in (rgba, rgba.convert("LA")):
        assert seen(saved(image))[0, :, 0].tolist() == [255, 127, 9]
    assert seen(saved(rgba), (1, 2, 3))[0, 0].tolist() == [1, 2, 3]
    palette = CLEAN.quantize()
    files = [saved(palette, kind, transparency=palette.getpixel((0, 16))) for kind in ("PNG", "GIF")]
    for data in [*files, saved(CLEAN, transparency=(0, 0, 0))]:
        assert np.array_equal(seen(data), np.where(PIXELS.any(-1, keepdims=True), PIXELS, 255))


def test_16_bit_grey_keeps_its_shades():
    image = Image.fromarray(np.array([[0, 100 * 257, 65535]], np.uint16))
    assert seen(saved(image))[0, :, 1].tolist() == [0, 100, 255]
    assert seen(saved(image, transparency=0))[0, :, 1].tolist() == [255, 100, 255]


def png_claiming(width, height):
    data, header = saved(CLEAN), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "is empty"),
        (b"hello", "not a picture"),
        (b"%PDF-1.7", "PDF"),
        (b"<svg/>", "SVG"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
        (saved(CLEAN, "TIFF"), "TIFF"),
        (saved(CLEAN, "EPS"), "not a picture"),
        (png_claiming(10_000, 10_000), "VLLM_MAX_IMAGE_PIXELS"),
        (png_claiming(60_000, 60_000), "too many pixels"),
        (png_claiming(1, 1 << 20), "each side"),
        (saved(noise(1024, 512), "JPEG", progressive=True, quality=1) + b"\xff\xda" * 5000, "too many scans"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_refused_is_never_decoded(data, problem, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    with pytest.raises(PictureError, match=problem):
        seen(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", decode.FORMATS)
def test_damage_gives_a_picture_or_a_message(kind):
    data, rng = saved(noise(24, 16), kind), random.Random(0)
    with pytest.raises(PictureError, match="damaged|broken"):  # noqa: RUF043
        seen(data[: len(data) * 3 // 4])
    outcomes = set()
    for _ in range(100):
        damaged = bytearray(data)
        damaged[rng.randrange(60)] = rng.randrange(256)
        try:
            outcomes.add(decode.as_seen(decode.open_file(bytes(damaged), 1 << 16), WHITE).mode)
        except PictureError:
            outcomes.add("refused")
    assert "refused" in outcomes and outcomes <= {"RGB", "refused"}


def test_every_form_of_a_picture_gives_the_same_tiles():
    read = reader().read
    forms = [CLEAN, PIXELS, PIXELS.transpose(2, 0, 1), saved(CLEAN), data_url(CLEAN), read(CLEAN, recipe())]
    assert {read(form, recipe()).tiles[0].pixels for form in forms} == {PIXELS.tobytes()}
    for wrong in (PIXELS / 255, 5, CLEAN.convert("F"), Image.new("RGB", (0, 0))):
        with pytest.raises(PictureError):
            read(wrong, recipe())


def test_the_cache_is_bounded_and_kept_apart_by_salt():
    read = reader(mm_processor_cache_gb=2.5 * 64 * 64 * 3 / 2**30 + 2**-18).read
    a, b, c = (data_url(noise(64, 64, seed)) for seed in range(3))
    first, second = read(a, recipe()), read(b, recipe())
    assert read(a, recipe()) is first
    read(c, recipe())
    assert read(a, recipe()) is first and read(b, recipe()) is not second
    assert read(a, recipe("another key")) is not first and read(a, recipe("another key")) == first


def test_a_file_that_changes_is_read_again(tmp_path):
    read, path = reader(allowed_local_media_path=str(tmp_path)).read, tmp_path / "a.png"
    CLEAN.save(path)
    first = read(path.as_uri(), recipe())
    assert read(path.as_uri(), recipe()) is first
    noise(48, 32).save(path)
    assert read(path.as_uri(), recipe()) != first


def test_large_pictures_are_decoded_one_at_a_time(monkeypatch):
    monkeypatch.setenv("VLLM_MAX_IMAGE_PIXELS", "6000")
    busy, as_seen, read = threading.Lock(), decode.as_seen, reader().read

    def alone(image, background):
        assert busy.acquire(blocking=False)
        threading.Event().wait(0.01)
        busy.release()
        return as_seen(image, background)

    monkeypatch.setattr(decode, "as_seen", alone)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda seed: read(saved(noise(64, 64, seed)), recipe()), range(8)))) == 8
