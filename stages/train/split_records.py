"""The bundle's record of a run's training and validation images. Only rank 0 uses it."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from pipeline import events
from pipeline.bundle import image_lists, leakage, lineage
from pipeline.bundle.image_lists import COMPRESSION, INHERITED, TRAINING, VALIDATION, ImageList
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import Dataset
from pipeline.data.identities import MAX_IMAGES, Identities
from pipeline.errors import BadInput
from stages.train.training_setup import TrainingSetup


class SplitRecords:
    def __init__(self, setup: TrainingSetup) -> None:
        self._setup = setup

    def check(self) -> None:
        """Refuse to resume on other images than the bundle lists, and warn of data leakage."""
        training, validation, _ = self._setup.splits
        self._require_same_images(TRAINING, training)
        self._require_same_images(VALIDATION, validation)
        if training.paths and len(training) > MAX_IMAGES:
            events.note(
                f"With over {MAX_IMAGES:,} training images, only exact copies of files are looked for."
            )
        for warning in leakage.describe(self._lists[TRAINING], validation, "validation"):
            events.warn(warning)

    def write(self, bundle: Bundle) -> None:
        for list_name, image_list in self._lists.items():
            image_list.store(bundle, list_name)

    def _require_same_images(self, list_name: str, images: Dataset) -> None:
        manifest = self._setup.manifest
        record = manifest.files.get(list_name)  # a new run has no lists yet
        if record and record.made_from.settings["fingerprint"] != images.fingerprint:
            resumed = self._setup.options.resumed_bundle
            raise BadInput(
                f"The images in {manifest.data} have changed since this run started. Give the original "
                f"images with --data, or start a new run with --pretrained {resumed}."
            )

    @cached_property
    def _lists(self) -> dict[str, ImageList]:
        training, validation, _ = self._setup.splits
        lists = {
            TRAINING: self._list_of(TRAINING, training),
            VALIDATION: self._list_of(VALIDATION, validation),
        }
        inherited = self._inherited()
        if inherited.digests:
            lists[INHERITED] = inherited
        return lists

    def _list_of(self, list_name: str, images: Dataset) -> ImageList:
        resumed = self._setup.options.resumed_bundle
        stored = image_lists.identities_in(Bundle(resumed), list_name) if resumed else None
        identities = stored or Identities.of(images)
        return ImageList.of(images, is_held_out=self._setup.splits.is_held_out, identities=identities)

    def _inherited(self) -> ImageList:
        """Return the training images of the bundle whose weights this run starts from."""
        weights = self._setup.options.weights
        source = weights.resolve() if weights else Path(self._setup.manifest.source or "")
        is_from_file = source.is_absolute() and not self._setup.options.resumed_bundle
        parent = lineage.bundle_of(source) if is_from_file else None
        list_names = image_lists.inheritable(parent, TRAINING, INHERITED, COMPRESSION) if parent else []
        if parent is None or not list_names:
            return ImageList([])
        return replace(ImageList.read(parent, *list_names), settings={})
