"""A sample of a set's deep images, which gives their range and shows whether another range flattens them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from pipeline import events
from pipeline.archives import tree
from pipeline.images import deep
from pipeline.images.deep import ImageSample
from pipeline.images.preprocessing import ValueRange, format_range
from pipeline.images.reading import UnreadableImage, read_deep_values

_MAX_HEADERS = 256
_MAX_IMAGES = 64
_TOLERATED_FRACTION = 0.02  # many sets have a blank frame or two


@dataclass(frozen=True)
class DeepSample:
    images: dict[str, ImageSample]
    """By name. It is empty for a set of 8-bit images."""

    @classmethod
    def of_files(cls, paths: Sequence[str] | None) -> "DeepSample":
        """Draw a seeded sample. Of an 8-bit file, only the header is read."""
        return cls(dict(islice(_sampled_files(paths or ()), _MAX_IMAGES)))

    @property
    def value_range(self) -> ValueRange | None:
        return deep.choose_range(self.images.values())

    def warn_if_flat(self, value_range: ValueRange | None) -> bool:
        """Warn if the images lose their contrast under this range, and return whether they do."""
        flat = {name: image for name, image in self.images.items() if deep.loses_contrast(image, value_range)}
        if len(flat) <= _TOLERATED_FRACTION * len(self.images):
            return False
        in_use = f"--value-range {format_range(value_range)}" if value_range else "no --value-range"
        flat_range = DeepSample(flat).value_range
        assert flat_range  # an image that loses contrast has some
        if len(flat) == len(self.images) or self.value_range != value_range:
            better_range = format_range(self.value_range or flat_range)
            advice = f"Give --value-range {better_range} to `pipe train` or `pipe load`."
        else:
            advice = (
                f"Their values fit {format_range(flat_range)}. If the others' scale differs, convert them."
            )
        events.warn(
            f"{len(flat)} of {len(self.images)} sampled 16-bit or float image(s), such as {min(flat)}, come "
            f"out flat or mostly clipped, as the model has {in_use}. {advice}"
        )
        return True


def _sampled_files(paths: Sequence[str]) -> Iterator[tuple[str, ImageSample]]:
    for index in np.random.default_rng(0).permutation(len(paths))[:_MAX_HEADERS]:
        path = paths[index]
        if not tree.is_file(path):  # a pipe can be read only once
            continue
        try:
            values = read_deep_values(path)
        except UnreadableImage:  # the feed reports it
            continue
        events.heartbeat()
        if values is not None:
            yield path, deep.sample_values(values)
