"""Checks that a trial keeps the accuracy budget, on the engine that would really run it."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from pipeline import events
from pipeline.data.dataset import Dataset
from pipeline.engines.base import RunConfig
from pipeline.errors import Unavailable
from pipeline.feeds.reduced import REDUCED
from pipeline.measure.budget import Estimator
from pipeline.precisions.variants import FP32_ONNX
from pipeline.results.tuning import needs_accuracy_check
from pipeline.runtime.session import EngineSession, start_session
from pipeline.system.devices import CPU
from stages.common import budget
from stages.common.context import Context
from stages.common.options import DEFAULT_TIMEOUT
from stages.tune.search import Trial

Estimate = dict[str, Any]

_REFERENCE = RunConfig("ort", CPU, "fp32", batch_size=8)


class AccuracyCheck:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._estimates: dict[tuple[object, ...], Estimate | None] = {}
        self.validation_set: Dataset | None = None
        """Set once a trial has been run on it."""

    @property
    def has_estimates(self) -> bool:
        return any(self._estimates.values())

    def rejection(self, trial: Trial) -> str | None:
        """Return why the trial's accuracy is not good enough, or None if it is."""
        if not needs_accuracy_check(trial.candidate.config, trial.candidate.feed):
            return None
        estimate = self.estimate(trial)
        if estimate is None:
            return "Its validation images were not found. Name others with --calibration."
        if estimate["standing"] == "met":
            return None
        # What met the budget at export, or in a search, is not rejected for the noise of a second look.
        if estimate["standing"] == "unclear" and (self._is_as_exported(trial) or self._is_as_searched(trial)):
            return None
        metric = budget.metric_of(estimate)
        return (
            f"It keeps about {estimate['kept']:.1%} of fp32's {metric}, which is under the accuracy budget."
        )

    def estimate(self, trial: Trial) -> Estimate | None:
        """Return the trial's accuracy estimate. fp32 with the full decoder needs none."""
        config = trial.candidate.config
        if not needs_accuracy_check(config, trial.candidate.feed):
            return None
        # Batch size, threads and streams do not change the outputs.
        key = (config.engine, str(config.device), config.precision, config.nhwc, trial.candidate.feed)
        if key not in self._estimates:
            self._estimates[key] = self._measure(trial)
        return self._estimates[key]

    def _measure(self, trial: Trial) -> Estimate | None:
        assert trial.worker
        try:
            images = self._context.original.calibration.validation_set
        except Unavailable:
            events.note("The validation images were not found. Using the accuracy recorded at export.")
            return self._estimate_at_export(trial) if self._is_as_exported(trial) else None
        self.validation_set = images
        estimate = self._estimator(trial.worker.call(EngineSession.logits, images))
        compression = self._context.bundle.manifest.compression
        if compression:  # one budget covers compression and precision together
            left = compression.kept_in_fp32
            estimate = replace(estimate, kept=left * estimate.kept, kept_at_most=left * estimate.kept_at_most)
        return estimate.to_json(self._context.options.keep_accuracy)

    @cached_property
    def _estimator(self) -> Estimator:
        """A compressed model is compared with itself in fp32.

        The estimate takes the reference's answers for the likeliest. Against the original, a student that
        is as accurate, but errs on other images, would seem to lose.
        """
        context = self._context
        if context.original is context:
            return context.calibration.estimator(context.artifacts.onnx(FP32_ONNX).path)
        calibration = context.original.calibration
        spec = context.session_spec(_REFERENCE, "pillow", calibration.validation_set)
        with start_session(spec, DEFAULT_TIMEOUT) as worker:
            reference = worker.call(EngineSession.logits, None, "Running fp32 on the validation images")
        return calibration.estimator_against(reference)

    def _is_as_exported(self, trial: Trial) -> bool:
        """Whether its file has an estimate from the export, which a reduced feed would not be covered by."""
        return trial.candidate.feed != REDUCED and self._estimate_at_export(trial) is not None

    def _is_as_searched(self, trial: Trial) -> bool:
        compression = self._context.bundle.manifest.compression
        if compression is None or trial.candidate.feed == REDUCED:
            return False
        is_same_precision = trial.candidate.config.precision == compression.precision
        return is_same_precision and self._context.options.keep_accuracy <= compression.keep_accuracy

    def _estimate_at_export(self, trial: Trial) -> Estimate | None:
        artifact = self._context.artifacts.for_config(trial.candidate.config)
        return budget.estimate(artifact.precision, artifact.details)
