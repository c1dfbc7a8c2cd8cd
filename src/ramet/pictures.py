"""A picture, known by what it shows, and the token that stands for it in a prompt.

Pillow is imported only when there is a picture.
"""

import base64
import hashlib
import io
import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Self

from ramet.errors import UsageError, first_line
from ramet.types import Message, Problem

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE = "<image>"
"""In the text of a message, this marks the place of each of the message's `images`."""
MAX_PIXELS, MAX_BYTES = 50_000_000, 2**26
THUMBNAIL_SIDE = 384
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
"""Pillow would give some others, such as EPS, to an outside program."""
_spool_lock = threading.Lock()


@dataclass(frozen=True, slots=True)
class Spooled:
    """Bytes that wait in this process's temporary file."""

    offset: int
    length: int

    @classmethod
    def of(cls, data: bytes) -> Self:
        with _spool_lock:
            offset = _spool().seek(0, os.SEEK_END)
            _spool().write(data)
            _spool().flush()
        return cls(offset, len(data))

    def read_bytes(self) -> bytes:
        return os.pread(_spool().fileno(), self.length, self.offset)


@cache
def _spool() -> IO[bytes]:
    return tempfile.TemporaryFile(prefix="ramet-")


@dataclass(frozen=True, slots=True)
class Picture:
    """A picture in a row, as the methods of a `Task` get it. It holds no pixels until it is opened.

    Args:
        digest: A hash of its pixels, which is the same in any file and any lossless format.
        size: Its width and height.
        source: Its file, or what draws it.

    Examples:
        >>> from PIL import Image
        >>> ramet.Picture.of(Image.new("L", (4, 3))).open().size
        (4, 3)
    """

    digest: str
    size: tuple[int, int]
    source: "bytes | Path | Spooled | Callable[[], Image]" = field(compare=False, repr=False)

    @classmethod
    def of(cls, source: "bytes | Path | Image | Callable[[], Image]") -> Self:
        """Reads all of it, and raises a ValueError if it is missing, damaged or too large."""
        image = _as_viewed(source)
        if isinstance(source, bytes | Path) or callable(source):
            return cls(_digest(image), image.size, source)
        return cls(_digest(image), image.size, _png(image))  # Its owner may draw on it again.

    def open(self) -> "Image":
        """As a viewer shows it: upright, in RGB, and on white where it is transparent."""
        source = self.source
        if not isinstance(source, Path):
            return _as_viewed(source.read_bytes() if isinstance(source, Spooled) else source)
        try:
            if _digest(image := _as_viewed(source)) == self.digest:
                return image
        except ValueError:
            pass
        raise UsageError(f"{source} has changed or gone since the run began. Put it back.")

    def file_bytes(self) -> bytes:
        source = self.source
        if isinstance(source, Path | Spooled):
            return source.read_bytes()
        return source if isinstance(source, bytes) else _png(source())

    def thumbnail(self) -> bytes:
        """A small copy, as a WebP file."""
        image, file = self.open(), io.BytesIO()
        image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        image.save(file, "WEBP", method=0)
        return file.getvalue()

    def data_url(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(_png(self.open())).decode()}"

    def __str__(self) -> str:
        return IMAGE

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process may be on a machine that lacks the file."""
        source = self.source if callable(self.source) else self.file_bytes()
        return Picture, (self.digest, self.size, source)


class PictureToken(int):
    """Takes each of the `num_tokens` places in a prompt where the model reads a picture's features.

    Its value is below 0, and comes from the picture's digest. So whatever compares tokens, as the
    prefix tree and the cache do, tells two pictures apart, and a picture goes with its prompt.
    """

    picture: Picture
    num_tokens: int

    def __new__(cls, picture: Picture, num_tokens: int) -> Self:
        token = super().__new__(cls, -1 - int(picture.digest[:15], 16))
        token.picture, token.num_tokens = picture, num_tokens
        return token

    def __reduce__(self) -> tuple[Any, ...]:
        return PictureToken, (self.picture, self.num_tokens)


def find_pictures(tokens: Iterable[int]) -> list[tuple[PictureToken, list[int]]]:
    """Each picture's token, and the places that it has among these."""
    found: list[tuple[PictureToken, list[int]]] = []
    for place, token in enumerate(tokens):
        if isinstance(token, PictureToken):
            if not found or len(found[-1][1]) == found[-1][0].num_tokens:
                found.append((token, []))
            found[-1][1].append(place)
    return found


def pictures_of(messages: Iterable[Message]) -> list[Picture]:
    return [picture for message in messages for picture in message.get("images", ())]


def problem_pictures(problem: Problem) -> list[Picture]:
    return [*pictures_of(problem.messages), *problem.pictures]


def map_pictures(change: Callable[[Picture], Any], value: Any) -> Any:
    """With each picture inside the value changed. A value without any is returned as it is."""
    if isinstance(value, Picture):
        return change(value)
    if isinstance(value, Mapping):
        items = {key: map_pictures(change, item) for key, item in value.items()}
        return value if all(items[key] is item for key, item in value.items()) else items
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float | str):
        changed = [map_pictures(change, item) for item in value]
        return value if all(a is b for a, b in zip(changed, value, strict=True)) else changed
    return value


def is_pillow(value: object) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def _as_viewed(source: Any) -> "Image":
    from PIL import Image, ImageOps, UnidentifiedImageError

    name = str(source) if isinstance(source, Path) else "the picture"
    try:
        if isinstance(source, Path) and not source.is_file():
            raise FileNotFoundError
        num_bytes = source.stat().st_size if isinstance(source, Path) else 0
        if (len(source) if isinstance(source, bytes) else num_bytes) > MAX_BYTES:
            raise Image.DecompressionBombError
        if isinstance(source, bytes | Path):
            data = source.read_bytes() if isinstance(source, Path) else source
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                source = Image.open(io.BytesIO(data), formats=FORMATS)
        image = source() if callable(source) else source
        if not 0 < image.width * image.height <= MAX_PIXELS:
            raise Image.DecompressionBombError
        return _in_rgb(ImageOps.exif_transpose(image))
    except FileNotFoundError:
        raise ValueError(f"there is no file {name:.300}") from None
    except Image.DecompressionBombError:
        raise ValueError(
            f"{name} is past the limit of {MAX_PIXELS:,} pixels or {MAX_BYTES // 2**20} MiB, or "
            "has no pixels. Scale it down"
        ) from None
    except UnidentifiedImageError:
        raise ValueError(f"{name} is damaged, or none of {', '.join(FORMATS)}") from None
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise ValueError(f"{name:.300} cannot be read ({first_line(error)})") from None


def _in_rgb(image: "Image") -> "Image":
    from PIL import Image

    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, and not scale them.
        is_wide = image.mode != "I" or any(image.point(lambda level: level / 256).tobytes())
        scale = 257 if is_wide else 1
        image = image.convert("I").point(lambda level: level / scale + 0.5).convert("L")
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _digest(image: "Image") -> str:
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:24]


def _png(image: "Image") -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
