"""Thumbnails that a page holds within itself."""

import base64
import io
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from pipeline import events
from pipeline.data import downloads
from pipeline.data.dataset import content_digest
from pipeline.data.sources import open_data
from pipeline.errors import PipeError
from pipeline.images.reading import read_stretched
from pipeline.results.records import Result

SIDE = 112


def thumbnail(name: str, picture: Image.Image | None) -> dict[str, Any]:
    """Return what the template's `picture` macro takes. `picture` is None if the image is not here."""
    short_name = name.replace("\\", "/").rpartition("/")[2]
    if picture is None:
        return {"name": short_name, "url": None}
    picture.thumbnail((SIDE, SIDE))
    is_tiny = max(picture.size) < SIDE
    image_format = "png" if is_tiny else "jpeg"
    buffer = io.BytesIO()
    picture.save(buffer, image_format, quality=80)
    encoded = base64.b64encode(buffer.getvalue()).decode()
    return {"name": short_name, "url": f"data:image/{image_format};base64,{encoded}", "is_tiny": is_tiny}


def of_result(result: Result, indices: Collection[int]) -> dict[int, dict[str, Any]]:
    """Return a thumbnail of each of these test images. One that has changed since gets no picture."""
    images = [result.image(index) for index in indices]
    pictures = _from_arrays(result, {image["digest"] for image in images if not image["path"]})
    for image in images:
        with suppress(OSError, PipeError):
            if image["path"] and content_digest(image["path"]) == image["digest"]:
                pictures[image["digest"]] = read_stretched(image["path"], min_side=SIDE)
    return {
        image["index"]: thumbnail(image["path"] or f"image {image['index']}", pictures.get(image["digest"]))
        for image in images
    }


def _from_arrays(result: Result, digests: set[str]) -> dict[str, Image.Image]:
    """Return the pictures of a data set such as CIFAR by their hashes, unless it would need a download."""
    source = result.data["source"]
    if not digests or (source in downloads.SETS and not downloads.is_cached(source)):
        return {}
    pictures = {}
    with suppress(OSError, PipeError), events.silenced():
        dataset = open_data(source).split(result.data["split"])
        for index, digest in enumerate(dataset.digests if dataset.paths is None else ()):
            if digest in digests:
                pictures[digest] = Image.fromarray(np.asarray(dataset.images[index]))
    return pictures
