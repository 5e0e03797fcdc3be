"""Which files DALI may decode itself. The rest go through Pillow, so that both feeds see one picture.

DALI refuses some formats, reads others wrongly with no error, and fills in a cut-off JPEG in silence.
Headers are read by hand because this runs for every file, on the thread that feeds the GPU.
"""

import io
from pathlib import Path

from PIL import Image

from pipeline.images import read_image

_PLAIN_FRAMES = (0xC0, 0xC1, 0xC2)  # baseline, extended and progressive
_START_OF_SCAN = 0xDA


def bytes_for_dali(path: str, *, distrust: bool = False) -> bytes:
    """The file as it is if it is plain, or else Pillow's reading of it. Raises BadInput if unreadable."""
    try:
        content = b"" if distrust else Path(path).read_bytes()
    except OSError:
        content = b""  # read_image words the error
    return content if _is_plain_jpeg(content) or _is_plain_png(content) else uncompressed(read_image(path))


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
            return content[at + 4] == 8 and content[at + 9] in (1, 3)
        at += 2 + int.from_bytes(content[at + 2 : at + 4])
    return False


def _is_plain_png(content: bytes) -> bool:
    """Whole, 8-bit grey or RGB, with no transparency, animation or orientation."""
    return (
        content.startswith(b"\x89PNG\r\n\x1a\n")
        and content[-8:-4] == b"IEND"
        and content[24:26] in (b"\x08\x00", b"\x08\x02")
        and not any(chunk in content for chunk in (b"tRNS", b"acTL", b"eXIf"))
    )
