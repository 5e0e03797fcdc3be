"""Gives a bundle's ONNX files: one for each precision, self-contained, and checked against the reference."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline import events
from pipeline.bundle.manifest import FOREIGN_ONNX, WEIGHTS, Provenance
from pipeline.data.sources import FAKE, open_data
from pipeline.engines.registry import ENGINES
from pipeline.errors import CheckFailed, PipeError, Unavailable
from pipeline.feeds.registry import open_feed
from pipeline.images.preprocessing import FLOAT32, UINT8, Floats, Pixels
from pipeline.measure.accuracy import require_finite
from pipeline.onnx_io import contract
from pipeline.onnx_io.contract import FORMS, FP16, FP32, OnnxVariant
from pipeline.onnx_io.ort_session import open_session
from pipeline.system import environment
from stages.common import int8
from stages.common.calibration import Calibration
from stages.common.context import Job

if TYPE_CHECKING:
    from torch import nn

# Raise it with any change to what is written, so that older files are made again.
_REVISION = 4


@dataclass(frozen=True)
class Artifact:
    precision: str
    target: str
    path: Path
    sha256: str
    bytes: int
    reused: bool
    details: dict[str, Any]


def budget_error(artifacts: Sequence[Artifact]) -> CheckFailed | None:
    """The error for the first that misses the budget. Any other in doubt gets a warning."""
    short = [each for each in artifacts if int8.standing(each.details) != "met"]
    failing = next((each for each in short if int8.standing(each.details) == "missed"), None)
    for artifact in (each for each in short if each is not failing):
        events.warn(int8.shortfall(artifact.path.name, artifact.details))
    return CheckFailed(int8.shortfall(failing.path.name, failing.details)) if failing else None


class Exporter:
    """Gives each ONNX file, and makes it first unless it is current."""

    def __init__(self, job: Job, *, calibrates_on_data: bool = False, keeps_request: bool = True) -> None:
        """Under `keeps_request`, an int8 flag that is left out means what it did when the file was made."""
        self.job, self.bundle, self._keeps_request = job, job.bundle, keeps_request
        self.calibration = Calibration(job, follows_data=calibrates_on_data)
        self.int8 = int8.Int8Maker(self.bundle, self.calibration, lambda: self.onnx(FP32).path)
        self._outcomes: dict[str, Artifact | PipeError] = {}

    @property
    def budget(self) -> float:
        return self._asked().keep_accuracy

    def _asked(self, form: OnnxVariant | None = None) -> int8.Request:
        before = int8.Request.stored_in(self.bundle, form) if self._keeps_request else int8.Request()
        return before.changed_by(self.job.inputs.make)

    def _request(self, form: OnnxVariant) -> int8.Request:
        """A new budget is no reason to remake a file that is on record as meeting it."""
        asked, record = self._asked(form), self.bundle.manifest.files.get(form.file)
        if self._keeps_request and record and "int8" in record.details:
            stored = int8.Request.stored_in(self.bundle, form)
            suffices = record.details["int8"]["judgement"]["kept"] >= max(
                asked.keep_accuracy, stored.keep_accuracy
            )
            if suffices and replace(asked, keep_accuracy=stored.keep_accuracy) == stored:
                return stored
        return asked

    def kept_in_fp32(self) -> list[str]:
        """The modules that the fp16 file leaves alone."""
        named, record = self.job.inputs.make.keep_float, self.bundle.manifest.files.get(FP16.file)
        if named is None and self._keeps_request and record:
            return list(record.made_from.settings.get("keep_float", ()))
        return list(named or ())

    def forms(self, precisions: Sequence[str], input_types: Sequence[str]) -> list[OnnxVariant]:
        wanted = [OnnxVariant.of(precision, "cpu").precision for precision in self.resolve(precisions)]
        kinds = input_types or [FLOAT32]
        return [
            form._replace(input_type=kind) for form in FORMS if form.precision in wanted for kind in kinds
        ]

    def resolve(self, precisions: Sequence[str]) -> Sequence[str]:
        """The precisions that were named, or else all that can be made."""
        if not precisions and not self.calibration.is_possible:
            events.note("Left out int8, which needs real images: add --data or --calibration.")
            return [precision for precision in contract.PRECISIONS if precision != "int8"]
        wanted = precisions or contract.PRECISIONS
        if "int8" in wanted:
            self.calibration.digests()  # if it is to fail, it does so before the long work
        return wanted

    def can_give(self, engine: str) -> bool:
        """Whether the kind of file that this engine reads can be had."""
        return ENGINES[engine].reads != "weights" or not self.bundle.manifest.architecture.is_onnx

    @cached_property
    def weights(self) -> Artifact:
        if not self.can_give("torch"):
            raise Unavailable("This model came as ONNX, which PyTorch does not run. Use --engine ort.")
        self.bundle.verified(WEIGHTS)
        return self._describe(WEIGHTS, FP32.precision, "torch", reused=True)

    def onnx(self, form: OnnxVariant) -> Artifact:
        def make() -> Artifact:
            settings, tools = self._settings(), environment.versions("onnx")
            if form.input_type != FLOAT32:
                source = form._replace(input_type=FLOAT32)
                inputs = {source.file: self.onnx(source).sha256}
            elif form.precision == "int8":
                inputs = {FP32.file: self.onnx(FP32).sha256} | self.calibration.record()
                settings["int8"] = self._request(form).to_json()
                tools |= environment.versions("onnxruntime")
            elif form == FP16:
                inputs = {FP32.file: self.onnx(FP32).sha256}
                settings |= {"keep_float": kept} if (kept := self.kept_in_fp32()) else {}
            elif self.bundle.manifest.architecture.is_onnx:
                inputs = self.bundle.hashes(FOREIGN_ONNX)
            else:
                inputs = self.bundle.hashes(WEIGHTS)  # checked when they are read, which is seldom
                tools |= environment.versions("torch", "torchvision", "timm", "onnxscript")
            made_from = Provenance(inputs, settings, tools)
            return self.provide(
                form.file,
                form.precision,
                form.target,
                made_from,
                lambda temporary: self._write(form, temporary),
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
        self,
        name: str,
        precision: str,
        target: str,
        made_from: Provenance,
        write: Callable[[Path], dict[str, Any]],
    ) -> Artifact:
        def is_usable() -> bool:
            return not self.job.inputs.make.force and self.bundle.is_current(name, made_from)

        if not (reused := is_usable()):
            with self.bundle.making(name):
                if not (reused := is_usable()):
                    with self.bundle.writing(name, made_from) as (temporary, details):
                        details.update(write(temporary))
        return self._describe(name, precision, target, reused=reused)

    def _describe(self, name: str, precision: str, target: str, *, reused: bool) -> Artifact:
        record, path = self.bundle.manifest.files[name], self.bundle.path / name
        return Artifact(precision, target, path, record.sha256, record.bytes, reused, record.details)

    def _settings(self) -> dict[str, Any]:
        manifest = self.bundle.manifest
        model = json.dumps([contract.metadata(manifest), manifest.architecture.args]).encode()
        return {"revision": _REVISION, "opset": contract.OPSET, "model": hashlib.sha256(model).hexdigest()}

    def _write(self, form: OnnxVariant, temporary: Path) -> dict[str, Any]:
        events.begin(f"Exporting {form}")
        import onnx

        from pipeline.convert import byte_input, parity, to_half

        pictures, reference, origin = self._check_batch
        images = self.bundle.preprocess.normalize(pictures) if form.input_type == FLOAT32 else pictures
        details: dict[str, Any] = {}
        if form.input_type != FLOAT32:
            source = self.onnx(form._replace(input_type=FLOAT32))
            model, details = onnx.load(source.path), source.details
            byte_input.take_bytes(model, self.bundle.preprocess)
        elif form.precision == "int8":
            model, details["int8"] = self.int8.make(form.target, self._request(form))
        elif form == FP16:
            model = to_half.to_half(onnx.load(self.onnx(FP32).path), self.kept_in_fp32())
        elif self.bundle.manifest.architecture.is_onnx:
            model = onnx.load(self.bundle.verified(FOREIGN_ONNX), load_external_data=False)
        else:
            from pipeline.convert import to_onnx

            model = to_onnx.to_onnx(self._model, self.bundle.preprocess)
        properties = {"precision": form.precision, "input_type": form.input_type}
        if "int8" in details:
            properties["int8_recipe"] = json.dumps(details["int8"]["recipe"])
        onnx.helper.set_model_props(model, contract.metadata(self.bundle.manifest) | properties)
        if model.ByteSize() > onnx.checker.MAXIMUM_PROTOBUF:
            raise PipeError(
                f"In {form} this model is over the 2 GB that one ONNX file holds. Use a smaller one."
            )
        onnx.save(model, temporary)
        events.begin(f"Checking {form} against the reference")
        # A file that is known to miss the budget is reported as such, and not searched for again each time.
        check = parity.check(temporary, form, images, reference, may_be_far=int8.standing(details) != "met")
        return details | {"check": check | {"data": origin}}

    @cached_property
    def _model(self) -> "nn.Module":
        from pipeline.models import weights

        return weights.restore(self.bundle)

    @cached_property
    def _check_batch(self) -> tuple[Pixels, Floats, str]:
        """Pictures to check each file on, the reference's logits for them, and where they came from."""
        from pipeline.convert import parity

        data = self.job.data or self.job.inputs.calibration
        if data and data.source != FAKE:
            pool = data.first_of("train", "val")
        else:
            try:
                pool = self.calibration.images
            except PipeError:
                events.note("With no real images at hand, the export is checked on generated ones.")
                pool = open_data(FAKE).first_of()
        sample = pool.sample(parity.IMAGES, seed=1)
        order = np.resize(np.arange(len(sample)), max(2, len(sample)))
        feed = open_feed("pillow", sample, self.bundle.preprocess, len(order), input_type=UINT8)
        pictures = np.asarray(next(feed.batches(order)).whole())
        require_finite(reference := self._reference(self.bundle.preprocess.normalize(pictures)))
        return pictures, reference, sample.source

    def _reference(self, images: Floats) -> Floats:
        if self.bundle.manifest.architecture.is_onnx:
            return np.asarray(
                open_session(self.bundle.verified(FOREIGN_ONNX)).run(None, {contract.INPUT: images})[0]
            )
        import torch

        with torch.inference_mode():
            return np.asarray(self._model(torch.from_numpy(images)).numpy())
