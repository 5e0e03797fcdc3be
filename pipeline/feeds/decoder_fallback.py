"""Decides which files DALI may decode. The rest go through Pillow, so that both feeds see the same pixels.

DALI refuses some formats, reads others wrongly with no error, and silently fills in a truncated JPEG.
Headers are read by hand because this runs for every file, and holds the GIL.
"""

import io
import os
import struct
from contextlib import suppress

from PIL import Image

from pipeline.archives import tree
from pipeline.feeds.pillow import resampling_filter
from pipeline.images.preprocessing import Preprocess
from pipeline.images.reading import read_image

_PLAIN_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_FRAME_HEADER = struct.Struct(">BHHB")
_START_OF_SCAN = 0xDA
_PNG_EXTRAS = (b"tRNS", b"acTL", b"eXIf", b"Raw profile", b"tiff:Orientation")
# DALI holds three whole batches at their full size, so Pillow reduces larger photos first.
_MAX_PIXELS = 26 * 10**6
_MAX_BYTES = 10**8


def plain_content(path: str) -> bytes | None:
    """Return the content of a JPEG or PNG that DALI decodes as Pillow does, and None for any other file."""
    content = b""
    with suppress(OSError), tree.open_file(path) as file:  # `decoded_by_pillow` reports the error
        if file.seek(0, os.SEEK_END) <= _MAX_BYTES:
            file.seek(0)
            content = file.read()
    return content if _is_plain_jpeg(content) or _is_plain_png(content) else None


def decoded_by_pillow(path: str, preprocess: Preprocess) -> bytes:
    """Return any image as a BMP file. Raises UnreadableImage."""
    image = read_image(path, value_range=preprocess.value_range)
    if image.width * image.height > _MAX_PIXELS:
        rows, columns = preprocess.axes(image.height, image.width)
        if rows.resized * columns.resized < _MAX_PIXELS:
            image = image.resize((columns.resized, rows.resized), resampling_filter(preprocess))
    return encode_bmp(image)


def encode_bmp(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "BMP")
    return buffer.getvalue()


def _is_plain_jpeg(content: bytes) -> bool:
    """Whether it is a complete 8-bit JPEG, grey or colour but not CMYK, that is not too large."""
    if not (content.startswith(b"\xff\xd8") and content.endswith(b"\xff\xd9")):
        return False
    offset = 2
    while offset + 10 < len(content) and content[offset] == 0xFF:
        marker = content[offset + 1]
        if marker == _START_OF_SCAN:
            break
        if marker in _PLAIN_FRAMES:
            bit_depth, height, width, channels = _FRAME_HEADER.unpack_from(content, offset + 4)
            is_rotated_by_xmp = content.find(b"tiff:Orientation", 0, offset) >= 0  # only Pillow reads that
            return (
                bit_depth == 8
                and channels in (1, 3)
                and 0 < height * width <= _MAX_PIXELS
                and not is_rotated_by_xmp
            )
        offset += 2 + int.from_bytes(content[offset + 2 : offset + 4])
    return False


def _is_plain_png(content: bytes) -> bool:
    """Whether it is a complete 8-bit grey or RGB PNG, with no transparency, animation or orientation."""
    return (
        content.startswith(b"\x89PNG\r\n\x1a\n")
        and content[-8:-4] == b"IEND"
        and content[24:26] in (b"\x08\x00", b"\x08\x02")  # bit depth and colour type
        and int.from_bytes(content[16:20]) * int.from_bytes(content[20:24]) <= _MAX_PIXELS
        and not any(extra in content for extra in _PNG_EXTRAS)
    )
