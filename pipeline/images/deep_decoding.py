"""Gets a deep image's true values out of Pillow, which cuts 16-bit colour and misreads some TIFF files."""

import io
import sys
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from pipeline.images.deep import DeepValues

_OTHER_BYTE_ORDER = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B" if sys.byteorder == "little" else ";16L"}
_GREY_ALPHA_16 = "LA;16B"
# libtiff has put these in the machine's byte order already, and Pillow would swap them again.
_NATIVE_RAW_MODES = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
_UNSIGNED = (1,)
_SEPARATE_PLANES = 2


def values_of(image: Any) -> DeepValues | None:
    """Return the upright values of an opened image, or None, without decoding it, if it has 8 bits."""
    if image.mode == "F" or image.mode.startswith("I"):
        return _grey_values(image)
    if image.format not in ("PNG", "TIFF") or image.mode not in ("RGB", "RGBA") or not image.tile:
        return None
    tags = getattr(image, "tag_v2", {})
    if tags.get(Tag.PlanarConfiguration) == _SEPARATE_PLANES and 16 in tags.get(Tag.BitsPerSample, ()):
        return _planar_values(image)
    return _color_values(image) if _raw_mode(image).endswith(tuple(_OTHER_BYTE_ORDER)) else None


def _grey_values(image: Any) -> DeepValues:
    if image.format != "TIFF":
        return _upright_values(image)
    if image.tile and image.use_load_libtiff and _raw_mode(image) in _NATIVE_RAW_MODES:
        return _unpacked_as(image, _NATIVE_RAW_MODES[_raw_mode(image)])
    is_unsigned_32 = image.mode == "I" and image.tag_v2.get(Tag.SampleFormat, _UNSIGNED) == _UNSIGNED
    values = _upright_values(image)
    return values.view(np.uint32) if is_unsigned_32 else values


def _color_values(image: Any) -> DeepValues:
    """Pillow keeps the high byte of each sample, or the low byte if it is told the opposite byte order."""
    raw_mode = _raw_mode(image)
    if raw_mode == _GREY_ALPHA_16:  # its four bytes fit one RGBA pixel
        pixel_bytes = _unpacked_as(image, "RGBA")
        high = pixel_bytes[..., 0]
        low = pixel_bytes[..., 1]
    else:
        high = _unpacked_as(image, raw_mode)[..., :3]
        low = _unpacked_as(image, raw_mode[:-4] + _OTHER_BYTE_ORDER[raw_mode[-4:]])[..., :3]
    return np.asarray(high.astype(np.uint16) << 8 | low)


def _planar_values(image: Any) -> DeepValues:
    """Of colour in separate planes Pillow gives only the high bytes, and only if the file is compressed."""
    if image.use_load_libtiff:
        high = _upright_values(image)[..., :3]
        if high.max() >= 16:  # or the picture lies in the low 12 bits
            return high.astype(np.uint16) * 257
    raise ValueError(
        "its 16-bit colours are in separate planes, and only interleaved ones can be read in full"
    )


def _unpacked_as(image: Any, raw_mode: str) -> DeepValues:
    """Decode a second copy of the file, with its samples taken to be in this layout."""
    if image.fp is None:
        raise ValueError("it is closed")
    image.fp.seek(0)
    copy: Any = Image.open(io.BytesIO(image.fp.read()), formats=(image.format,))
    copy.seek(image.tell())
    is_png = image.format == "PNG"
    copy.tile = [tile._replace(args=raw_mode if is_png else (raw_mode, *tile.args[1:])) for tile in copy.tile]
    return _upright_values(copy)


def _raw_mode(image: Any) -> str:
    arguments = image.tile[0].args
    return str(arguments if image.format == "PNG" else arguments[0])


def _upright_values(image: Image.Image) -> DeepValues:
    return np.asarray(ImageOps.exif_transpose(image))
