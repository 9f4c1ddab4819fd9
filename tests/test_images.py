"""Images as people's files have them, and broken ones."""

import base64
import io
import random
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
from support.seeing import picture

from outcrop.errors import RequestError
from outcrop.images import MAX_BYTES, Image, read_part

RED = PIL.Image.new("RGB", (24, 16), (200, 30, 30))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def decoded(data):
    return np.asarray(Image(data, "here").decode(), int)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(RED), (200, 30, 30)),
        (saved(RED, "JPEG", progressive=True), (200, 30, 30)),
        (saved(RED.convert("CMYK"), "JPEG"), (200, 30, 30)),
        (saved(RED, "WEBP"), (200, 30, 30)),
        (saved(RED, "GIF", save_all=True, append_images=[PIL.Image.new("RGB", RED.size)]), (200, 30, 30)),
        (saved(PIL.Image.new("RGBA", RED.size, (0, 0, 0, 0))), (255, 255, 255)),
        (saved(PIL.Image.new("RGBA", RED.size, (0, 0, 255, 128)), "WEBP", lossless=True), (127, 127, 255)),
        (saved(PIL.Image.new("LA", RED.size, (0, 64))), (191, 191, 191)),
        (saved(PIL.Image.new("P", RED.size, 0), "GIF", transparency=0), (255, 255, 255)),
        (saved(PIL.Image.new("I;16", RED.size, 0x4000)), (64, 64, 64)),
        (saved(PIL.Image.new("1", RED.size, 1)), (255, 255, 255)),
    ],
    ids=lambda value: value if isinstance(value, tuple) else len(value),
)
def test_every_kind_of_file_gives_its_colour(data, colour):
    assert decoded(data).shape == (16, 24, 3)
    assert np.abs(decoded(data) - colour).max() <= 5


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 10))
def test_a_photo_stands_upright(kind, orientation):
    exif = PIL.Image.Exif()
    exif[0x112] = orientation
    data = saved(picture(0, (24, 16)), kind, exif=exif)
    expected = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
    assert Image(data, "here").size == expected.size
    assert np.array_equal(decoded(data), np.asarray(expected))


def claiming(width, height):
    data = bytearray(saved(RED))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (claiming(9000, 9000), "over 64,000,000 pixels"),
        (claiming(10_000, 10_000), "over 64,000,000 pixels"),
        (claiming(10**5, 10**5), "over 64,000,000 pixels"),
        (saved(RED).ljust(MAX_BYTES + 1), "over 24 MiB"),
        (saved(RED, "TIFF"), "not a PNG, JPEG, WebP or GIF"),
        (b"", "not a PNG, JPEG, WebP or GIF"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_what_is_refused_before_decoding(data, problem):
    with pytest.raises(RequestError, match=f"The image at here .*{problem}"):
        Image(data, "here")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_damaged_file_decodes_or_is_refused(kind):
    rng, sound, refusals = random.Random(kind), saved(picture(0, (24, 16)), kind), 0
    for _ in range(200):
        data = bytearray(sound[: rng.choice([len(sound), rng.randrange(1, len(sound))])])
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            image = Image(bytes(data), "here")
            assert image.decode().mode == "RGB"
        except RequestError as error:
            assert "The image at here" in str(error)
            refusals += 1
    assert 50 < refusals < 200


def test_only_python_can_name_a_file(tmp_path):
    path = tmp_path / "réd image.png"
    path.write_bytes(saved(RED))
    for text in (str(path), path.as_uri()):
        assert read_part({"image_url": {"url": text}}, "here") is read_part({"image": text}, "here") is None
    lines = "data:image/png;base64," + base64.encodebytes(path.read_bytes()).decode().rstrip("=\n")
    for source in (path, path.read_bytes(), RED, lines):
        assert read_part({"image": source}, "here").decode() == RED
