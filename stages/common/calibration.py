"""The images that calibrate int8 and fp8, and the validation images on which their accuracy is estimated."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from pipeline import events
from pipeline.bundle import image_lists, splits
from pipeline.bundle.image_lists import CALIBRATION, PRECISION_VALIDATION, ImageList
from pipeline.bundle.store import Bundle
from pipeline.bundle.targets import targets_for
from pipeline.data.dataset import Dataset, Indices
from pipeline.data.identities import Identities
from pipeline.data.sources import FAKE
from pipeline.errors import BadInput, Unavailable
from pipeline.feeds.base import Feed
from pipeline.feeds.registry import open_feed
from pipeline.images.preprocessing import Floats
from pipeline.measure.budget import Estimator
from pipeline.onnx_io.ort_session import open_session, run_batches
from pipeline.tasks.registry import prediction_task
from stages.common.inputs import BundleData, Inputs

IMAGE_LISTS = (CALIBRATION, PRECISION_VALIDATION)
"""The bundle's files that list the two sets of images."""
_VALIDATION_BATCH = 8
_MIN_VALIDATION_IMAGES = 100


class Calibration:
    """A bundle keeps its two sets of images, so that testing on other data still measures the same file.

    They are chosen anew only if it has none, or from --calibration, or from --data if `calibrates_on_data`.
    """

    def __init__(self, bundle: Bundle, inputs: Inputs, data: BundleData, *, calibrates_on_data: bool) -> None:
        self._bundle = bundle
        self._data = data
        self._named = inputs.calibration
        if self._named is None and calibrates_on_data and inputs.data and inputs.data.source != FAKE:
            self._named = inputs.data
        self._keeps_stored = self._named is None and all(map(bundle.is_intact, IMAGE_LISTS))
        self._list_hashes = bundle.hashes(*IMAGE_LISTS) if self._keeps_stored else {}
        self._estimator: Estimator | None = None

    @property
    def is_named(self) -> bool:
        """Whether this command was given images in place of the bundle's."""
        return self._named is not None

    @property
    def is_possible(self) -> bool:
        if self._keeps_stored or self._named:
            return True
        return self._data.splits is not None and self._data.splits.source != FAKE

    @cached_property
    def calibration_set(self) -> Dataset:
        return self._find_stored(CALIBRATION) if self._keeps_stored else self._chosen.calibration

    @cached_property
    def validation_set(self) -> Dataset:
        return self._find_stored(PRECISION_VALIDATION) if self._keeps_stored else self._chosen.validation

    def digests(self) -> set[str]:
        """Return the hashes of the images in both sets. None of them may be a test image for int8."""
        if not self._keeps_stored:
            return {*self.calibration_set.digests, *self.validation_set.digests}
        test_set = self._data.test_set
        if test_set and image_lists.settings_of(self._bundle, CALIBRATION)["carved"]:
            return image_lists.recognized(self._bundle, test_set, *IMAGE_LISTS)
        return image_lists.recorded(self._bundle, *IMAGE_LISTS)

    def record(self, precision: str) -> None:
        """List newly chosen images in the bundle. Files that were calibrated on others become stale."""
        if self._list_hashes:
            return
        calibration, validation, from_test_set = self._chosen
        for list_name, images in ((CALIBRATION, calibration), (PRECISION_VALIDATION, validation)):
            # Only those taken from the test set could come back as test images, once they are saved again.
            identities = Identities.of(images) if from_test_set else None
            ImageList.of(images, is_held_out=from_test_set, identities=identities).store(
                self._bundle, list_name
            )
            self._list_hashes |= self._bundle.hashes(list_name)
        events.note(_describe(precision, calibration, validation, from_test_set=from_test_set))

    def require_unchanged(self) -> None:
        """Raise BadInput if another command has since recorded other images than this one uses."""
        if self._bundle.hashes(*self._list_hashes) != self._list_hashes:
            raise BadInput(
                f"Another command changed the calibration images of {self._bundle.path} meanwhile. Run this "
                "one again."
            )

    def require_usable(self) -> None:
        """Raise BadInput now, and not after the long work, if there are no images to calibrate on."""
        self.digests()

    def calibration_batches(
        self, batch_size: int, activity: str, most: int | None = None
    ) -> Iterator[Floats]:
        """Yield all the calibration images, or a sample that fills `most` batches."""
        images = self.calibration_set.sample(most * batch_size if most else None)
        feed = open_feed("pillow", images, self._bundle.preprocess, batch_size)
        for batch in events.track(feed.batches(), activity, len(feed)):
            yield np.asarray(batch.checked_images())

    def validation_logits(self, model: Path | bytes, target: str, count: int | None = None) -> Floats:
        session = open_session(model, simulate=target == "tensorrt")
        order = np.arange(len(self.validation_set))[:count]
        return run_batches(
            session, (batch.checked_images() for batch in self._validation_feed.batches(order))
        )

    def estimator(self, fp32: Path) -> Estimator:
        if self._estimator is None:
            events.begin("Running fp32 on the validation images", minor=True)
            self._estimator = self.estimator_against(self.validation_logits(fp32, "cpu"))
        return self._estimator

    def estimator_against(self, reference: Floats) -> Estimator:
        """`reference` has a model's logits for the validation images."""
        if len(self.validation_set) < _MIN_VALIDATION_IMAGES:
            events.warn(
                f"The accuracy budget is checked on only {len(self.validation_set)} validation image(s), "
                "too few to detect a loss of 1%. Name a few hundred with --calibration."
            )
        return prediction_task(self._bundle.manifest).estimator(reference, self._validation_targets())

    @cached_property
    def _validation_feed(self) -> Feed:
        return open_feed("memory", self.validation_set, self._bundle.preprocess, _VALIDATION_BATCH)

    def _validation_targets(self) -> Indices | None:
        try:
            with events.silenced():
                return targets_for(self._bundle, self.validation_set)
        except BadInput:  # the folders under --calibration need not be the model's classes
            return None

    @cached_property
    def _chosen(self) -> splits.CalibrationSplits:
        source = self._named or self._data.splits
        if source is None:
            raise BadInput(
                "Quantization needs real images to calibrate on. Add --calibration FOLDER, or --data."
            )
        return splits.for_int8(self._bundle, source, self._data.test_set)

    def _find_stored(self, list_name: str) -> Dataset:
        source = image_lists.settings_of(self._bundle, list_name)["source"]
        data = self._data.reopen(source)
        images = splits.find_recorded(self._bundle, list_name, data) if data else None
        if not images:
            raise Unavailable(
                f"A quantized file has to be made, and the bundle's calibration images are no longer all in "
                f"{source}. Name them, or others, with --calibration."
            )
        return images


def _describe(precision: str, calibration: Dataset, validation: Dataset, *, from_test_set: bool) -> str:
    if validation.digests[0] in calibration.digests:
        validated_on = "the same images"
    else:
        validated_on = f"{len(validation):,} others"
    if validation.split != calibration.split:
        validated_on += f" ({validation.split})"
    sentence = (
        f"{precision} is calibrated on {len(calibration):,} images of {calibration.describe()} and "
        f"validated on {validated_on}."
    )
    if from_test_set:
        sentence += (
            " There are no other images, so these are a seeded sample of the test set, and are not tested "
            "on. To test on every image, name others with --calibration."
        )
    return sentence
