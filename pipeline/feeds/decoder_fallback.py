"""Which files DALI may decode itself. The rest go through Pillow, so that both feeds see one picture.

DALI refuses some formats, reads others wrongly with no error, and fills in a cut-off JPEG in silence.
Headers are read by hand because this runs for every file, on the thread that feeds the GPU.
"""

import io
import os
from contextlib import suppress
from pathlib import Path

from PIL import Image

from pipeline.feeds.pillow import filter_of
from pipeline.images.preprocessing import Preprocess
from pipeline.images.reading import read_image

_PLAIN_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_START_OF_SCAN = 0xDA
# DALI holds three whole batches at their full size, so Pillow reduces larger photos one at a time.
_MOST_PIXELS, _MOST_BYTES = 26 * 10**6, 10**8


def bytes_for_dali(path: str, preprocess: Preprocess, *, distrust: bool = False) -> bytes:
    """The file as it is if it is plain, or else Pillow's reading of it. Raises BadInput if unreadable."""
    content = b""
    with suppress(OSError), Path(path).open("rb") as file:  # read_image words the error
        content = b"" if distrust or os.fstat(file.fileno()).st_size > _MOST_BYTES else file.read()
    if _is_plain_jpeg(content) or _is_plain_png(content):
        return content
    picture = read_image(path)
    if picture.width * picture.height > _MOST_PIXELS:
        rows, columns = preprocess.axes(picture.height, picture.width)
        if rows.resized * columns.resized < _MOST_PIXELS:
            picture = picture.resize((columns.resized, rows.resized), filter_of(preprocess))
    return uncompressed(picture)


def uncompressed(picture: Image.Image) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, "BMP")
    return buffer.getvalue()


def _is_plain_jpeg(content: bytes) -> bool:
    """Whole, 8 bits deep, and grey or colour but not CMYK."""
    if not (content.startswith(b"\xff\xd8") and content.endswith(b"\xff\xd9")):
        return False
    at = 2
    while at + 10 < len(content) and content[at] == 0xFF and content[at + 1] != _START_OF_SCAN:
        if content[at + 1] in _PLAIN_FRAMES:
            pixels = int.from_bytes(content[at + 5 : at + 7]) * int.from_bytes(content[at + 7 : at + 9])
            is_turned_by_xmp = content.find(b"tiff:Orientation", 0, at) >= 0  # which only Pillow reads
            return (
                content[at + 4] == 8
                and content[at + 9] in (1, 3)
                and 0 < pixels <= _MOST_PIXELS
                and not is_turned_by_xmp
            )
        at += 2 + int.from_bytes(content[at + 2 : at + 4])
    return False


def _is_plain_png(content: bytes) -> bool:
    """Whole, 8-bit grey or RGB, with no transparency, animation or orientation."""
    return (
        content.startswith(b"\x89PNG\r\n\x1a\n")
        and content[-8:-4] == b"IEND"
        and content[24:26] in (b"\x08\x00", b"\x08\x02")
        and int.from_bytes(content[16:20]) * int.from_bytes(content[20:24]) <= _MOST_PIXELS
        and not any(
            word in content for word in (b"tRNS", b"acTL", b"eXIf", b"Raw profile", b"tiff:Orientation")
        )
    )
