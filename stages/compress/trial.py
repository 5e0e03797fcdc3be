"""Tries one cheap model as it would ship: exported, in the search's precision and engine, and timed."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from pipeline import events
from pipeline.bundle.manifest import Manifest
from pipeline.bundle.store import Bundle
from pipeline.compress.selection import Choice, ClassSelector, Selector, Validation
from pipeline.compress.tag_selection import TagSelector
from pipeline.data.dataset import Dataset
from pipeline.engines.cascade import BATCH_RATIO
from pipeline.images.preprocessing import Floats
from pipeline.int8.graph import Graph
from pipeline.measure.accuracy import require_finite
from pipeline.precisions.variants import FP32_ONNX
from pipeline.runtime.session import EngineSession, start_session
from pipeline.tasks.base import PredictionTask
from pipeline.tasks.multi_label import MultiLabelTask
from pipeline.tasks.registry import prediction_task
from stages.common import budget
from stages.common.context import Context
from stages.common.options import DEFAULT_TIMEOUT, BuildOptions
from stages.compress.baseline import Baseline
from stages.compress.cheap_models import CheapModel

_MAX_BATCH = 256


@dataclass(frozen=True)
class Trial:
    method: str
    description: str
    bundle: Bundle
    multiply_adds: int
    speedup: float
    """Over the original, from files to labels, if it answers every image."""
    selector: Selector
    kept_by_rounding: float
    """The share of its own accuracy in fp32 that it keeps in the search's precision."""

    def speedup_as(self, choice: Choice) -> float:
        return 1 / (1 / self.speedup + choice.passed_on)


def run(
    model: CheapModel,
    baseline: Baseline,
    images: Dataset,
    validation: Validation,
    folder: Path,
    build: BuildOptions,
) -> Trial:
    inputs = copy.copy(baseline.context.inputs)
    inputs.build_options = build
    context = Context(_store(model, baseline.context.bundle, folder), inputs)
    config = replace(baseline.config, batch_size=min(BATCH_RATIO * baseline.config.batch_size, _MAX_BATCH))
    with events.silenced():  # its files are not judged by a budget of their own
        spec = context.session_spec(config, baseline.feed, baseline.timing_images)
    with start_session(spec, DEFAULT_TIMEOUT) as worker, events.silenced():
        logits = worker.call(EngineSession.logits, images)
        require_finite(logits)
        speedup = baseline.speedup_of(worker)
    selector = _selector(context.bundle, validation, logits, may_remember=model.may_remember)
    artifact = context.artifacts.for_config(config)
    rounding = budget.estimate(artifact.precision, artifact.details)
    kept_by_rounding = rounding["kept"] if rounding and rounding["kept"] else 1.0
    return Trial(
        model.method,
        model.description,
        context.bundle,
        multiply_adds(context),
        speedup,
        selector,
        kept_by_rounding,
    )


def multiply_adds(context: Context) -> int:
    graph = Graph(onnx.load(context.artifacts.onnx(FP32_ONNX).path))
    return sum(layer.multiply_adds for layer in graph.layers)


def accuracy_and_agreement(
    task: PredictionTask, validation: Validation, logits: Floats
) -> tuple[float | None, float]:
    rows = validation.is_representative
    accuracy = None if validation.targets is None else task.accuracy(logits[rows], validation.targets[rows])
    return accuracy, 1 - float(task.changed(validation.reference[rows], logits[rows]).mean())


def _selector(bundle: Bundle, validation: Validation, logits: Floats, *, may_remember: bool) -> Selector:
    task = prediction_task(bundle.manifest)
    if isinstance(task, MultiLabelTask):
        return TagSelector(task, validation, logits, may_remember=may_remember)
    return ClassSelector(validation, logits, may_remember=may_remember)


def _store(model: CheapModel, original: Bundle, folder: Path) -> Bundle:
    """Write its bundle, with the original's record of the splits and of the calibration images."""
    old = original.manifest
    manifest = Manifest(
        model.architecture,
        old.labels,
        old.preprocess,
        data=old.data,
        columns=old.columns,
        tag_thresholds=old.tag_thresholds,
    )
    bundle = Bundle.create(folder, manifest)
    lists = [name for name in old.files if name.startswith("roles/") and not name.startswith("roles/tuning-")]
    bundle.copy_files(original, lists)
    bundle.write_model(model.serialize())
    return bundle
