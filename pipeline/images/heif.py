"""HEIC photos, which need a Pillow plugin. It is an extra, because its wheels bundle a GPL encoder."""

import functools
import importlib.util

SUFFIXES = (".heic", ".heif", ".hif")
FORMAT = "HEIF"
HEADER_BYTES = 12
INSTALL_ADVICE = "To read HEIC photos, run `pip install pillow-heif`"
_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")


def is_heif(header: bytes) -> bool:
    return header[4:8] == b"ftyp" and header[8:12] in _BRANDS


@functools.cache
def has_plugin() -> bool:
    return importlib.util.find_spec("pillow_heif") is not None


@functools.cache
def register_plugin() -> None:
    """Teach Pillow the format. The plugin turns a photo upright itself, and resets its EXIF orientation."""
    import pillow_heif

    pillow_heif.register_heif_opener()
