"""Which images calibrate and judge int8 in this command. It is decided once, before any file is made."""

from functools import cached_property

from pipeline import events
from pipeline.bundle import splits
from pipeline.bundle.splits import CALIBRATION, PRECISION_VALIDATION
from pipeline.data.dataset import Dataset
from pipeline.data.sources import FAKE
from pipeline.errors import BadInput, Unavailable
from stages.common.context import Job

_ROLES = (CALIBRATION, PRECISION_VALIDATION)


class Calibration:
    """The bundle keeps the images that it has, so that scoring on other data measures the same file.

    They are chosen anew only from --calibration, from --data under `follows_data`, or if it has none.
    """

    def __init__(self, job: Job, *, follows_data: bool) -> None:
        self._job, self._bundle = job, job.bundle
        named = job.inputs.data if follows_data else None
        self._named = job.inputs.calibration or (named if named and named.source != FAKE else None)
        self._is_kept = self._named is None and all(map(self._bundle.is_intact, _ROLES))
        self._is_recorded = self._is_kept

    @property
    def is_possible(self) -> bool:
        if self._is_kept or self._named:
            return True
        return self._job.data is not None and self._job.data.source != FAKE

    def digests(self) -> set[str]:
        """Of every image that shapes int8, and so may not be scored beside it."""
        if self._is_kept:
            return splits.recorded(self._bundle, *_ROLES)
        return {*self.images.digests, *self.judges.digests}

    @cached_property
    def images(self) -> Dataset:
        return self._found_again(CALIBRATION) if self._is_kept else self._chosen.calibration

    @cached_property
    def judges(self) -> Dataset:
        return self._found_again(PRECISION_VALIDATION) if self._is_kept else self._chosen.validation

    def record(self) -> dict[str, str]:
        """Make sure that the bundle lists the images, and return those lists as a recipe's inputs."""
        if not self._is_recorded:
            images, judges, carved = self._chosen
            splits.record(self._bundle, CALIBRATION, images, carved=carved)
            splits.record(self._bundle, PRECISION_VALIDATION, judges, carved=carved)
            self._is_recorded = True
            others = "the same" if judges.digests[0] in images.digests else f"{len(judges):,} others"
            origin = (
                f"int8 is calibrated on {len(images):,} images of {images.describe()} and judged on {others}"
            )
            origin += f" ({judges.split})" * (judges.split != images.split)
            events.note(
                f"With no others at hand, {origin}, picked with a fixed seed and never scored beside it. "
                "To score every image, name others with --calibration."
                if carved
                else f"{origin}."
            )
        return self._bundle.hashes(*_ROLES)

    @cached_property
    def _chosen(self) -> splits.CalibrationSplits:
        if (source := self._named or self._job.data) is None:
            raise BadInput("int8 needs real images to calibrate on. Add --calibration FOLDER, or --data.")
        return splits.for_int8(self._bundle, source, self._job.held_out)

    def _found_again(self, role: str) -> Dataset:
        source = self._bundle.manifest.files[role].made_from.settings["source"]
        data = self._job.reopen(source)
        if images := data and splits.find_again(self._bundle, role, data):
            return images
        raise Unavailable(
            f"int8 has to be made again, and its calibration images are no longer all in {source}. "
            "Name them, or others, with --calibration."
        )
