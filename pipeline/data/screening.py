"""`--skip-bad`: leaves out the files that cannot be read, before anything else uses the data."""

from dataclasses import replace

import numpy as np

from pipeline import events
from pipeline.data.dataset import Dataset, map_files
from pipeline.errors import BadInput
from pipeline.images.reading import read_image

_MAX_NAMED = 5


def readable(dataset: Dataset) -> Dataset:
    """Return the images that can be decoded, and warn of the others."""
    paths = dataset.paths
    if paths is None:
        return dataset
    results = events.track(map_files(_is_readable, paths), f"Checking {dataset.describe()}", len(paths))
    is_readable = np.fromiter(results, np.bool_)
    bad_paths = [paths[index] for index in np.flatnonzero(~is_readable)]
    if bad_paths:
        named = ", ".join(bad_paths[:_MAX_NAMED])
        if len(bad_paths) > _MAX_NAMED:
            named += f" and {len(bad_paths) - _MAX_NAMED:,} more"
        events.warn(f"Left out {len(bad_paths):,} of {len(paths):,} files, which cannot be read: {named}.")
    return replace(dataset.take(np.flatnonzero(is_readable)), skipped=len(bad_paths))


def _is_readable(path: str) -> bool:
    try:
        read_image(path, min_side=1)  # at the smallest scale, a JPEG is still read to its end
    except BadInput:
        return False
    return True
