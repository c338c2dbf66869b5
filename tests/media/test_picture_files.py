"""Files as people save them give the picture that they see, and broken ones a message."""

import random
import struct
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from octavo.core.engine_args import EngineArgs
from octavo.core.pictures import VisionInfo
from octavo.media import decode, decoders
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
SCAN = b"\xff\xda\0\x08"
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
    image = Image.fromarray(np.array([[0, 7, 100 * 256, 65535]], np.uint16))
    assert seen(saved(image))[0, :, 1].tolist() == [0, 0, 100, 255]
    assert seen(saved(image, transparency=7))[0, :, 1].tolist() == [0, 255, 100, 255]
    big_endian = Image.frombytes("I;16B", (1, 1), bytes([100, 7]))
    assert decode.as_seen(big_endian, WHITE).getpixel((0, 0)) == (100, 100, 100)


def chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def png_with(chunks):
    data = saved(CLEAN)
    return data[:33] + chunks + data[33:]


def png_claiming(width, height):
    data = saved(CLEAN)
    return data[:8] + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)) + data[33:]


def test_what_else_a_file_holds_is_no_fault_and_stays_out_of_the_log(capfd):
    read, tag_beyond_the_end = reader().read, b"II*\0" + struct.pack("<IHHHII", 8, 1, 1000, 7, 99, 1 << 20)
    files = [png_with(chunk(b"eXIf", exif)) for exif in (b"no TIFF header", tag_beyond_the_end)]
    files += [saved(CLEAN, "WEBP", lossless=True, exif=b"no TIFF header"), saved(CLEAN, icc_profile=bytes(2 << 20))]
    assert [read(data, recipe()).tiles[0].pixels for data in files] == [PIXELS.tobytes()] * 4
    assert capfd.readouterr().err == ""


def test_a_phones_video_after_a_photo_holds_no_scans():
    photo = saved(noise(1024, 512), "JPEG", progressive=True, quality=1)
    assert np.array_equal(seen(photo + b"\xff\xda\x77" * 5000), seen(photo))


def test_a_file_that_is_costly_to_read_is_stopped_and_the_next_is_read(monkeypatch):
    read = reader().read
    with monkeypatch.context() as patch, pytest.raises(PictureError, match="far longer"):
        patch.setattr(decoders, "BASE_SECONDS", 0.02)
        read(png_with(chunk(b"abCd", b"") * 1_000_000), recipe())
    assert read(saved(CLEAN), recipe()).tiles[0].pixels == PIXELS.tobytes()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux bounds a process's mapped memory")
def test_a_header_cannot_fill_the_memory():
    """Pillow makes this frame's background, of 20,000 pixels a side, before it tells the size."""
    size = struct.pack("<HH", 20_000, 20_000)
    data = b"GIF89a" + size + b"\0\0\0!\xf9\x04\x08\0\0\0\0,\0\0\0\0" + size + b"\0\x02\x02L\x01\0;"
    with pytest.raises(PictureError, match="far more memory"):
        reader().read(data, recipe())


def test_a_decoder_is_used_again_replaced_if_it_dies_and_ended_with_its_reader():
    own = reader(mm_processor_cache_gb=0)
    expected = own.read(saved(CLEAN), recipe())
    [first] = own.decoders._idle
    with pytest.raises(PictureError, match="damaged"):
        own.read(saved(noise(48, 32))[:-99], recipe())
    assert own.decoders._idle == [first] and first.is_alive
    first.close()
    assert own.read(saved(CLEAN), recipe()) == expected
    [second] = own.decoders._idle
    own.decoders.close()
    assert not second.is_alive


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
        (saved(noise(1024, 512), "JPEG", progressive=True, quality=1) + SCAN * 5000, "too many scans"),
        (saved(noise(1024, 512), "JPEG", quality=1) + SCAN * 5000, "too many scans"),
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
    busy, ask, read = threading.Lock(), decoders._Decoder.ask, reader().read

    def alone(decoder, task):
        if task is not None:  # That reads only the header.
            return ask(decoder, task)
        assert busy.acquire(blocking=False)
        threading.Event().wait(0.01)
        busy.release()
        return ask(decoder, task)

    monkeypatch.setattr(decoders._Decoder, "ask", alone)
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda seed: read(saved(noise(64, 64, seed)), recipe()), range(8)))) == 8
