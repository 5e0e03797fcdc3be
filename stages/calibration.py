"""Which images calibrate int8 in this command. It is decided once, before any file is made."""

from functools import cached_property

from pipeline import events, roles
from pipeline.data import FAKE, Dataset
from pipeline.errors import BadInput, Unavailable
from stages.job import Job


class Calibration:
    """The bundle keeps the images that it has, so that scoring on other data measures the same file.

    They are chosen anew only from --calibration, from --data under `follows_data`, or if it has none.
    """

    def __init__(self, job: Job, *, follows_data: bool) -> None:
        self._job, self._bundle = job, job.bundle
        named = job.inputs.data if follows_data else None
        self._named = job.inputs.calibration or (named if named and named.source != FAKE else None)
        self._is_kept = self._named is None and self._bundle.is_intact(roles.CALIBRATION)
        self._is_recorded = self._is_kept

    @property
    def is_possible(self) -> bool:
        if self._is_kept or self._named:
            return True
        return self._job.data is not None and self._job.data.source != FAKE

    def digests(self) -> set[str]:
        return (
            roles.recorded(self._bundle, roles.CALIBRATION) if self._is_kept else set(self.images().digests)
        )

    def images(self) -> Dataset:
        return self._found_again if self._is_kept else self._chosen[0]

    def record(self) -> dict[str, str]:
        """Make sure that the bundle lists the images, and return that list as a recipe's input."""
        if not self._is_recorded:
            images, carved = self._chosen
            roles.record(self._bundle, roles.CALIBRATION, images, carved=carved)
            self._is_recorded = True
            origin = f"int8 is calibrated on {len(images):,} images of {images.describe()}"
            events.note(
                f"With no others at hand, {origin}, picked with a fixed seed and never scored beside it. "
                "To score every image, name others with --calibration."
                if carved
                else f"{origin}."
            )
        return self._bundle.hashes(roles.CALIBRATION)

    @cached_property
    def _chosen(self) -> tuple[Dataset, bool]:
        if (source := self._named or self._job.data) is None:
            raise BadInput("int8 needs real images to calibrate on. Add --calibration FOLDER, or --data.")
        return roles.for_calibration(self._bundle, source, self._job.held_out)

    @cached_property
    def _found_again(self) -> Dataset:
        source = self._bundle.manifest.files[roles.CALIBRATION].made_from.settings["source"]
        data = self._job.reopen(source)
        if images := data and roles.find_calibration(self._bundle, data):
            return images
        raise Unavailable(
            f"int8 has to be made again, and its calibration images are no longer all in {source}. "
            "Name them, or others, with --calibration."
        )
