"""`pipe export`: one self-contained ONNX file for each precision, each checked against PyTorch."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline import environment, events
from pipeline.bundle import WEIGHTS, Recipe
from pipeline.convert import contract
from pipeline.convert.contract import FORMS, FP32, Form
from pipeline.data import FAKE, open_data
from pipeline.errors import PipeError
from pipeline.feeds import open_feed
from pipeline.measure.accuracy import require_finite
from pipeline.preprocess import Floats
from stages.calibration import Calibration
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
    exporter = Exporter(job, calibrates_on_data=True)
    wanted = exporter.resolve(precisions)
    artifacts = [exporter.onnx(form) for form in FORMS if form.precision in wanted]
    job.remember_data()
    return artifacts


class Exporter:
    """Gives each ONNX file, and makes it first unless it is current."""

    def __init__(self, job: Job, *, calibrates_on_data: bool = False) -> None:
        self.job, self.bundle = job, job.bundle
        self.calibration = Calibration(job, follows_data=calibrates_on_data)
        self._outcomes: dict[str, Artifact | PipeError] = {}

    def resolve(self, precisions: Sequence[str]) -> Sequence[str]:
        """The precisions that were named, or else all that can be made."""
        if not precisions and not self.calibration.is_possible:
            events.note("Left out int8, which needs real images: add --data or --calibration.")
            return [precision for precision in contract.PRECISIONS if precision != "int8"]
        wanted = precisions or contract.PRECISIONS
        if "int8" in wanted:
            self.calibration.digests()  # if it is to fail, it does so before the long work
        return wanted

    @cached_property
    def weights(self) -> Artifact:
        self.bundle.verified(WEIGHTS)
        return self._describe(WEIGHTS, FP32.precision, "torch", reused=True)

    def onnx(self, form: Form) -> Artifact:
        def make() -> Artifact:
            if form.precision == "int8":
                inputs = {FP32.file: self.onnx(FP32).sha256} | self.calibration.record()
                tools = environment.versions("onnx", "onnxruntime")
            else:
                inputs = {WEIGHTS: self.weights.sha256}
                tools = environment.versions("torch", "torchvision", "timm", "onnx", "onnxscript")
            recipe = Recipe(inputs, self._settings(), tools)
            return self.provide(form.file, *form, recipe, lambda draft: self._write(form, draft))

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
        reused = not self.job.inputs.make.force and self.bundle.is_current(name, recipe)
        if not reused:
            with self.bundle.writing(name, recipe) as (draft, details):
                details.update(write(draft))
        return self._describe(name, precision, target, reused=reused)

    def _describe(self, name: str, precision: str, target: str, *, reused: bool) -> Artifact:
        record, path = self.bundle.manifest.files[name], self.bundle.path / name
        return Artifact(precision, target, path, record.sha256, record.bytes, reused, record.details)

    def _settings(self) -> dict[str, Any]:
        manifest = self.bundle.manifest
        model = json.dumps([contract.metadata(manifest), manifest.architecture.args]).encode()
        return {"revision": _REVISION, "opset": contract.OPSET, "model": hashlib.sha256(model).hexdigest()}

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

        feed = open_feed("pillow", self.calibration.images(), self.bundle.preprocess, CALIBRATION_BATCH)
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

        data = self.job.data or self.job.inputs.calibration
        if data and data.source != FAKE:
            pool = data.first_of("train", "val")
        else:
            try:
                pool = self.calibration.images()
            except PipeError:
                events.note("With no real images at hand, the export is checked on generated ones.")
                pool = open_data(FAKE).first_of()
        sample = pool.sample(parity.IMAGES, seed=1)
        order = np.resize(np.arange(len(sample)), max(2, len(sample)))
        (batch,) = open_feed("pillow", sample, self.bundle.preprocess, len(order)).batches(order)
        images = np.asarray(batch.whole())
        with torch.inference_mode():
            reference = self._model(torch.from_numpy(images)).numpy()
        require_finite(reference)
        return images, reference, sample.source
