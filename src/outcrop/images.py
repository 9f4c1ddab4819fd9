"""An image that a user gave: measured and named from its bytes at once, and decoded only when its pixels are needed."""

import base64
import hashlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from PIL.ExifTags import Base as ExifTag
from PIL.Image import Transpose

from outcrop.errors import RequestError

MAX_BYTES = 24 << 20
MAX_PIXELS = 64_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
BACKGROUND = "white"  # It shows where an image is transparent.

# What each EXIF orientation asks for. From 5 on, width and height trade places.
_UPRIGHT = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


class Image:
    """Owns an encoded image that is within the limits. Nothing changes, so any thread may call it."""

    def __init__(self, data: bytes, place: str) -> None:
        """Errors call the image by its `place` in the request."""
        self.place = place
        self._data = data
        if len(data) > MAX_BYTES:
            raise RequestError(f"The image at {place} has over {MAX_BYTES >> 20} MiB. Send a smaller one.")
        with self._opened() as header:
            width, height = header.size
            self._orientation = _orientation(header)
        if width * height > MAX_PIXELS:
            raise self._too_many_pixels()
        self.size = (height, width) if self._orientation in (5, 6, 7, 8) else (width, height)
        self.digest = hashlib.sha256(data).digest()

    def _too_many_pixels(self) -> RequestError:
        return RequestError(f"The image at {self.place} has over {MAX_PIXELS:,} pixels. Send a smaller one.")

    @contextmanager
    def _opened(self) -> Iterator[PIL.Image.Image]:
        try:
            with PIL.Image.open(io.BytesIO(self._data), formats=FORMATS) as image:
                yield image
        except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
            raise self._too_many_pixels() from None
        except PIL.UnidentifiedImageError:
            raise RequestError(f"The image at {self.place} is not a PNG, JPEG, WebP or GIF file. Convert it.") from None
        except Exception as error:  # Pillow's decoders raise errors of many kinds.
            raise RequestError(f"The image at {self.place} is damaged ({error!s:.100}). Send it again.") from None

    def data_url(self) -> str:
        return "data:;base64," + base64.b64encode(self._data).decode()

    def decode(self) -> PIL.Image.Image:
        """Upright and in RGB. Of an animation, this is the first frame."""
        with self._opened() as image:
            pixels = _in_rgb(image)
        return pixels.transpose(_UPRIGHT[self._orientation]) if self._orientation in _UPRIGHT else pixels


def _orientation(header: PIL.Image.Image) -> object:
    """`getexif` would decode a whole PNG, in case its EXIF comes last. Damaged EXIF does not spoil the pixels."""
    exif = PIL.Image.Exif()
    try:
        exif.load(header.info.get("exif", b""))
        return exif.get(ExifTag.Orientation)
    except Exception:
        return None


def _in_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit greys, and not scale them.
        image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = image.convert("RGBA")
    background = PIL.Image.new("RGB", image.size, BACKGROUND)
    background.paste(layer, mask=layer)
    return background


def read_part(part: Mapping[str, Any], place: str) -> Image | None:
    """The image in a part of a message, or None if the part only refers to one that lies elsewhere.

    JSON can give nothing but text here, which is never taken for a path. So only a caller in Python can name a file.
    """
    source = part.get("image_url", part.get("image"))
    if isinstance(source, Mapping):
        source = source.get("url")
    if isinstance(source, Image):
        return source
    if isinstance(source, bytes):
        return Image(source, place)
    if isinstance(source, os.PathLike):
        return read_file(Path(source))
    if isinstance(source, PIL.Image.Image):
        file = io.BytesIO()
        (source.convert("RGB") if source.mode == "CMYK" else source).save(file, "PNG", exif=source.getexif())
        return Image(file.getvalue(), place)
    start = _DATA_URL.match(source) if isinstance(source, str) else None
    if not start:
        return None
    try:
        data = base64.b64decode(start.string[start.end() :] + "==", altchars=b"-_")
    except ValueError:
        raise RequestError(f"The image at {place} is not valid base64. Send it again.") from None
    return Image(data, place)


def read_file(path: Path) -> Image:
    try:
        with path.open("rb") as file:
            return Image(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise RequestError(f"Cannot read the image {path}: {error.strerror}. Check the path.") from None
