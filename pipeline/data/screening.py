"""`--skip-bad`: leaves out the files that cannot be read, before any row or role sees them."""

from dataclasses import replace

import numpy as np

from pipeline import events
from pipeline.data.dataset import Dataset, for_each_file
from pipeline.errors import BadInput
from pipeline.images.reading import read_image

_NAMED = 5


def readable(images: Dataset) -> Dataset:
    if not isinstance(images.images, list):
        return images
    checked = for_each_file(_is_readable, images.images)
    is_good = np.fromiter(events.track(checked, f"Checking {images.describe()}", len(images)), np.bool_)
    if bad := [images.images[index] for index in np.flatnonzero(~is_good)]:
        more = f" and {len(bad) - _NAMED:,} more" * (len(bad) > _NAMED)
        events.warn(
            f"Left out {len(bad):,} of {len(images):,} files, which cannot be read: "
            f"{', '.join(bad[:_NAMED])}{more}."
        )
    return replace(images.take(np.flatnonzero(is_good)), skipped=len(bad))


def _is_readable(path: str) -> bool:
    try:
        read_image(path, enough=1)  # a JPEG is still read to its end
    except BadInput:
        return False
    return True
