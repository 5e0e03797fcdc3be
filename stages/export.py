"""`pipe export`: one self-contained ONNX file for each precision, each checked against PyTorch."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline import environment, events, roles
from pipeline.bundle import WEIGHTS, Recipe
from pipeline.convert import contract
from pipeline.convert.contract import FORMS, FP32, Form
from pipeline.data import FAKE, Data, Dataset, open_data
from pipeline.errors import BadInput, PipeError
from pipeline.feeds import open_feed
from pipeline.measure.accuracy import require_finite
from pipeline.preprocess import Floats
from stages.job import Job

if TYPE_CHECKING:
    from torch import nn

    from pipeline.convert.quantise import Ranges

# Raise it with any change to what is written, so that older files are made again.
_REVISION = 1


@dataclass(frozen=True)
class Artifact:
    precision: str
    target: str
    path: Path
    sha256: str
    bytes: int
    reused: bool
    details: dict[str, Any]


def export(job: Job, precisions: Sequence[str] = ()) -> list[Artifact]:
    exporter = Exporter(job, recalibrate=True)
    wanted = exporter.resolve(precisions)
    artifacts = [exporter.onnx(form) for form in FORMS if form.precision in wanted]
    job.remember_data()
    return artifacts


class Exporter:
    """Gives each ONNX file, and makes it first unless it is current.

    With `recalibrate`, int8 follows the job's data. Without, it stays as it was calibrated, so that
    scoring on other images measures the same file.
    """

    def __init__(self, job: Job, *, recalibrate: bool = False) -> None:
        self.job, self.bundle = job, job.bundle
        self._recalibrate = recalibrate or job.inputs.calibration is not None or job.inputs.make.force
        self._prefers_given_data = recalibrate
        self._outcomes: dict[str, Artifact | PipeError] = {}

    def resolve(self, precisions: Sequence[str]) -> Sequence[str]:
        """The precisions that were named, or else all that can be made."""
        if "int8" in precisions:
            self.calibration_digests()  # if it is to fail, it does so before the long work
        if precisions or self.can_calibrate():
            return precisions or contract.PRECISIONS
        events.note("Left out int8, which needs real images: add --data or --calibration.")
        return [precision for precision in contract.PRECISIONS if precision != "int8"]

    def can_calibrate(self) -> bool:
        source = self._calibration_source
        return self._keeps_calibration() or (source is not None and source.source != FAKE)

    def calibration_digests(self) -> set[str]:
        """The images that int8 is, or is going to be, calibrated on."""
        if self._keeps_calibration():
            return roles.recorded(self.bundle, roles.CALIBRATION)
        return set(self._calibration[0].digests)

    @cached_property
    def weights(self) -> Artifact:
        self.bundle.verified(WEIGHTS)
        return self._describe(WEIGHTS, FP32.precision, "torch", reused=True)

    def onnx(self, form: Form) -> Artifact:
        def make() -> Artifact:
            inputs = {WEIGHTS: self.weights.sha256}
            if form.precision == "int8":
                inputs[FP32.file] = self.onnx(FP32).sha256
                if not (
                    self._keeps_calibration() and self._is_current(form.file, self._recipe(form, inputs))
                ):
                    self._record_calibration()
            return self.provide(
                form.file, *form, self._recipe(form, inputs), lambda to: self._write(form, to)
            )

        return self.once(form.file, make)

    def once(self, name: str, make: Callable[[], Artifact]) -> Artifact:
        """Try for a file once in a command, however many rows want it."""
        if name not in self._outcomes:
            try:
                self._outcomes[name] = make()
            except PipeError as error:
                self._outcomes[name] = error
        if isinstance(outcome := self._outcomes[name], PipeError):
            raise outcome
        return outcome

    def provide(
        self, name: str, precision: str, target: str, recipe: Recipe, write: Callable[[Path], dict[str, Any]]
    ) -> Artifact:
        if not (reused := self._is_current(name, recipe)):
            with self.bundle.writing(name, recipe) as (draft, details):
                details.update(write(draft))
        return self._describe(name, precision, target, reused=reused)

    def _is_current(self, name: str, recipe: Recipe) -> bool:
        return not self.job.inputs.make.force and self.bundle.is_current(name, recipe)

    def _describe(self, name: str, precision: str, target: str, *, reused: bool) -> Artifact:
        record, path = self.bundle.manifest.files[name], self.bundle.path / name
        return Artifact(precision, target, path, record.sha256, record.bytes, reused, record.details)

    def _recipe(self, form: Form, inputs: dict[str, str]) -> Recipe:
        manifest = self.bundle.manifest
        described = json.dumps([contract.metadata(manifest), manifest.architecture.args]).encode()
        settings = {
            "revision": _REVISION,
            "opset": contract.OPSET,
            "model": hashlib.sha256(described).hexdigest(),
        }
        if form.precision == "int8":
            inputs = inputs | self.bundle.hashes(roles.CALIBRATION)
            return Recipe(inputs, settings, environment.versions("onnx", "onnxruntime"))
        return Recipe(
            inputs, settings, environment.versions("torch", "torchvision", "timm", "onnx", "onnxscript")
        )

    def _write(self, form: Form, draft: Path) -> dict[str, Any]:
        events.begin(f"Exporting {form}")
        import onnx

        from pipeline.convert import parity, quantise, to_onnx

        images, reference, origin = self._check_batch
        if form.precision == "int8":
            model = quantise.quantise(self.onnx(FP32).path, self._ranges, form.target)
        else:
            model = to_onnx.to_onnx(self._model, self.bundle.preprocess, form.precision)
        onnx.helper.set_model_props(
            model, contract.metadata(self.bundle.manifest) | {"precision": form.precision}
        )
        if model.ByteSize() > onnx.checker.MAXIMUM_PROTOBUF:
            raise PipeError(
                f"In {form} this model is over the 2 GB that one ONNX file holds. Use a smaller one."
            )
        onnx.save(model, draft)
        events.begin(f"Checking {form} against PyTorch")
        return {"check": parity.check(draft, form, images, reference) | {"data": origin}}

    @cached_property
    def _ranges(self) -> "Ranges":
        from pipeline.convert.quantise import CALIBRATION_BATCH, calibrate

        feed = open_feed("pillow", self._calibration[0], self.bundle.preprocess, CALIBRATION_BATCH)
        batches = events.track(feed.batches(), "Calibrating int8", len(feed))
        return calibrate(self.onnx(FP32).path, (np.asarray(batch.whole()) for batch in batches))

    @cached_property
    def _model(self) -> "nn.Module":
        from pipeline.models import weights

        return weights.restore(self.bundle)

    @cached_property
    def _check_batch(self) -> tuple[Floats, Floats, str]:
        """Images to check each file on, PyTorch's logits for them, and where they came from."""
        import torch

        from pipeline.convert import parity

        data = self.job.data or self._calibration_source
        if data is None:
            events.note("With no --data, the export is checked on generated images.")
        sample = (data or open_data(FAKE)).first_of("train", "val").sample(parity.IMAGES, seed=1)
        order = np.resize(np.arange(len(sample)), max(2, len(sample)))
        (batch,) = open_feed("pillow", sample, self.bundle.preprocess, len(order)).batches(order)
        images = np.asarray(batch.whole())
        with torch.inference_mode():
            reference = self._model(torch.from_numpy(images)).numpy()
        require_finite(reference)
        return images, reference, sample.source

    def _keeps_calibration(self) -> bool:
        chooses_anew = self._recalibrate and self._calibration_source is not None
        return not chooses_anew and self.bundle.is_intact(roles.CALIBRATION)

    @cached_property
    def _calibration_source(self) -> Data | None:
        job = self.job
        given = job.inputs.calibration or (job.inputs.data if self._prefers_given_data else None)
        return given or job.reopen(roles.recorded_source(self.bundle, roles.CALIBRATION)) or job.data

    @cached_property
    def _calibration(self) -> tuple[Dataset, bool]:
        if self._calibration_source is None:
            raise BadInput("int8 needs real images to calibrate on. Add --calibration FOLDER, or --data.")
        return roles.for_calibration(self.bundle, self._calibration_source, self.job.held_out)

    def _record_calibration(self) -> None:
        images, carved = self._calibration
        roles.record(self.bundle, roles.CALIBRATION, images, carved=carved)
        origin = f"{len(images):,} images of {images.describe()}"
        events.note(
            f"With no others at hand, int8 is calibrated on {origin}, picked with a fixed seed and never "
            "scored beside it. To score every image, name others with --calibration."
            if carved
            else f"int8 is calibrated on {origin}."
        )
