"""Finds image files, and reads one as the upright RGB image that a viewer shows."""

import io
import os
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from pipeline import events
from pipeline.errors import BadInput

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp"),
    *(".tif", ".tiff", ".avif", ".ppm", ".pgm"),
)
# Some of Pillow's other formats run a program, as EPS does.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "AVIF", "PPM")
MAX_PIXELS = 300_000_000
_DECODE_ERRORS = (
    *(OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError),
    *(struct.error, Image.DecompressionBombError),
)


class UnreadableImage(BadInput):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)  # both, so that it can be pickled
        self.name = name
        self.cause = cause

    def __str__(self) -> str:
        return f"Cannot read {self.name}: {self.cause}. Replace it, or leave such files out with --skip-bad."

    @property
    def single_image_message(self) -> str:
        """The message for an image that is not in a data set, where --skip-bad does not apply."""
        return f"Cannot read {self.name}: {self.cause}. Replace it."


def allow_large_images() -> None:
    """Raise Pillow's size limit. It is global, so importing pipe does not do this."""
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow refuses twice this


def is_hidden(name: str) -> bool:
    """Whether a file or folder was left by an operating system or an editor."""
    return name.startswith(".") or name == "__MACOSX"


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not is_hidden(name)


def find_images(folder: Path, other_suffixes: Counter[str] | None = None) -> list[str]:
    return list(walk_images(folder, other_suffixes))


def warn_of_other_files(folder: Path, other_suffixes: Counter[str]) -> None:
    if not other_suffixes:
        return
    kinds = [f"{count:,} {suffix or 'with no suffix'}" for suffix, count in other_suffixes.most_common(5)]
    events.warn(
        f"Left out {other_suffixes.total():,} file(s) in {folder} that are not of an image type that pipe "
        f"reads: {', '.join(kinds)}. If they are images, convert them to JPEG or PNG."
    )


def has_images(folder: Path) -> bool:
    return any(walk_images(folder))


def walk_images(folder: Path, other_suffixes: Counter[str] | None = None) -> Iterator[str]:
    """Yield the image files at any depth under `folder`, in a fixed order. Each link is followed once.

    The visible files that are not images are counted in `other_suffixes`.
    """
    # The folders above count as visited, since a link back up would bring in the other classes' images.
    ancestors = Path(os.path.realpath(folder.parent), folder.name).parents
    visited = set(map(str, ancestors)) - {os.path.realpath(folder)}

    def reraise(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, followlinks=True, onerror=reraise):
        real = os.path.realpath(parent)
        if real in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        for name in sorted(names):
            if is_image_name(name):
                yield f"{parent}{os.sep}{name}"
            elif other_suffixes is not None and not is_hidden(name):
                other_suffixes[Path(name).suffix.lower()] += 1


def read_image(path: str, min_side: int | None = None) -> Image.Image:
    """Read upright RGB. With `min_side`, a JPEG is decoded faster, at a scale with no side under that."""
    with _opened(path, path) as image:
        if min_side:
            image.draft(None, (min_side, min_side))
        return _upright(image)


def decode_image(content: bytes, name: str) -> Image.Image:
    with _opened(io.BytesIO(content), name) as image:
        return _upright(image)


def upright_rgb(image: Image.Image, name: str) -> Image.Image:
    """Return an upright RGB copy, and leave the caller's image as it is."""
    with _reporting_unreadable(name, image):
        return _to_rgb(ImageOps.exif_transpose(image))


def stored_size(path: str) -> tuple[int, int]:
    """Return the width and height from the header alone, before any EXIF rotation."""
    with _opened(path, path) as image:
        return image.size


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return _to_rgb(image)


@contextmanager
def _opened(source: str | io.BytesIO, name: str) -> Iterator[Image.Image]:
    with _reporting_unreadable(name, source), Image.open(source, formats=_FORMATS) as image:
        yield image


@contextmanager
def _reporting_unreadable(name: str, source: object) -> Iterator[None]:
    """Turn the many errors that Pillow raises for a bad file into UnreadableImage."""
    try:
        yield
    except UnidentifiedImageError as error:
        size = len(source.getvalue()) if isinstance(source, io.BytesIO) else Path(name).stat().st_size
        cause = "it is not an image of a known kind" if size else "it is empty"
        raise UnreadableImage(name, cause) from error
    except _DECODE_ERRORS as error:
        raise unreadable(name, error) from error


def unreadable(path: str, error: Exception) -> UnreadableImage:
    if isinstance(error, Image.DecompressionBombError):
        megapixels = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
        return UnreadableImage(path, f"it has over {megapixels} megapixels")
    return UnreadableImage(path, getattr(error, "strerror", None) or str(error).rstrip("."))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":  # floats, which usually run from 0 to 1
        values = np.nan_to_num(np.asarray(image))
        scale = 255 if values.max() <= 1 else 1
        image = Image.fromarray((values * scale).clip(0, 255).round().astype(np.uint8))
    elif image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")
