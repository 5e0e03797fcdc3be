"""`pipe compress`: runs the search, and writes the best model so far after each step."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from pipeline import events, formatting
from pipeline.bundle import lineage, workspace
from pipeline.bundle.compression import ORIGINAL, Compression
from pipeline.bundle.store import Bundle
from pipeline.compress.selection import MIN_UNSEEN, images_needed
from pipeline.errors import BadInput, Stopped
from pipeline.results.records import Row
from pipeline.tasks.registry import prediction_task
from stages import tune
from stages.common.context import Context
from stages.common.inputs import Inputs
from stages.common.options import RunOptions
from stages.compress import images as compression_images
from stages.compress import trial
from stages.compress.baseline import Baseline
from stages.compress.clock import Clock
from stages.compress.images import CompressionImages
from stages.compress.options import DISTILL, CompressOptions
from stages.compress.output import Output
from stages.compress.records import Candidate, Findings
from stages.compress.search import Offer, Search
from stages.compress.students import Students

_SHARE_FOR_VALIDATION = 0.25  # of the time limit


def compress(bundle: Bundle, inputs: Inputs, options: CompressOptions, named: RunOptions) -> Findings:
    """The original bundle is only read. After an interrupt, Stopped has the findings so far as its result."""
    clock = Clock(options.time_limit)
    if bundle.manifest.compression:
        original = formatting.command(bundle.path / ORIGINAL)
        raise BadInput(
            f"{bundle.path} is compressed already. To search again, name its original, {original}."
        )
    untouched = Context(bundle, inputs, may_build=False)
    budget = untouched.options.keep_accuracy
    if budget >= 1:
        raise BadInput("No number of images can show that all the accuracy is kept. Lower --keep-accuracy.")
    output = Output(bundle, options.destination)
    student = lineage.bundle_of(workspace.locate(Path(options.student))) if options.student else None
    images = compression_images.choose(untouched, budget, student)
    if options.student:
        Students(bundle, options.student, images.validation).require_usable(
            is_distilled=DISTILL in options.methods
        )

    with output.claimed(), ExitStack() as processes:
        context = Context(output.copy_of_original(), inputs).calibrating_on_data(keeps_stored_options=True)
        _remember_data(context)
        configuration = tune.likely_fastest(context, named)
        events.note(f"Every model is checked and timed as {configuration.config}.")
        baseline = Baseline(context, configuration.config, configuration.feed, images.validation, processes)
        seconds = _SHARE_FOR_VALIDATION * clock.limit
        validation = baseline.validate(images.validation, images.is_seen, seconds, 2 * images_needed(budget))
        search = Search(baseline, images, validation, options, clock, output.scratch)
        _note_validation_set(search, available=len(images.validation))

        reporter = _Reporter(bundle, baseline, images, search, output)
        try:
            search.run(reporter.publish_progress, output.checkpoints)
        except KeyboardInterrupt:
            raise reporter.stopped() from None
        reporter.publish(finished=True)
        if search.ran_out_of_time:
            events.note(
                "The search stopped at its time limit. A longer --time-limit may find a faster model."
            )
        if search.best and bundle.manifest.threshold:
            min_accuracy = bundle.manifest.threshold.details["min_accuracy"]
            command = formatting.command("pipe", "threshold", output.path, "--min-accuracy", min_accuracy)
            events.warn(
                f"The original's threshold does not apply to the new model. Fit one with `{command}`."
            )
        return reporter.findings()


def _remember_data(context: Context) -> None:
    """Make this the new bundle's data, unless it has no labels and the original names other data."""
    data = context.data.splits
    test_set = context.data.test_set
    assert data is not None
    assert test_set is not None
    if test_set.targets is not None or context.bundle.manifest.data is None:
        context.bundle.update(data=data.source, columns=data.columns)


def _note_validation_set(search: Search, available: int) -> None:
    is_seen = search.validation.is_seen
    sentence = f"Choosing on {len(is_seen):,} validation images"
    if len(is_seen) < available:
        sentence += f", of {available:,} that a longer --time-limit would use"
    if is_seen.any():
        sentence += f". The original may have been trained on {is_seen.sum():,} of them, which is allowed for"
    events.note(f"{sentence}.")
    if is_seen.any() and (~is_seen).sum() < MIN_UNSEEN:
        events.warn(
            "Few validation images are known to be new to the original, so the choice is cautious, and a "
            "cascade may pass on more of other images. For a faster model, add new images as a val split "
            "beside train and test."
        )


class _Reporter:
    """Turns the state of the search into a bundle, and into findings."""

    def __init__(
        self, original: Bundle, baseline: Baseline, images: CompressionImages, search: Search, output: Output
    ) -> None:
        self._original = original
        self._task = prediction_task(original.manifest)
        self._baseline = baseline
        self._search = search
        self._output = output
        self._budget = baseline.context.options.keep_accuracy
        self._multiply_adds = trial.multiply_adds(baseline.context)
        self._used = images.used
        self._published: Compression | None = None

    def publish_progress(self) -> None:
        """A later try may leave no model safe, so an earlier bundle is not replaced until the search ends."""
        if not self._output.had_bundle:
            self.publish(finished=False)

    def publish(self, *, finished: bool) -> None:
        best = self._search.best
        if best is None:
            if self._published:
                self._output.withdraw()
                self._published = None
            return
        compression = Compression(
            method=best.method,
            description=best.description,
            original_sha256=self._output.original_sha256,
            keep_accuracy=self._budget,
            precision=self._baseline.config.precision,
            min_margin=best.choice.min_margin,
            passed_on=best.choice.passed_on,
            finished=finished,
            kept_in_fp32=min(best.choice.kept / best.trial.kept_by_rounding, 1.0),
        )
        if self._published == compression:
            return
        if self._published == replace(compression, finished=False):
            self._output.mark_finished(compression)
        else:
            self._write(best, compression)
        self._published = compression

    def _write(self, best: Offer, compression: Compression) -> None:
        validation = self._search.validation
        estimate = self._task.estimator(validation.reference, validation.targets)(best.choice.logits)
        estimate = replace(
            estimate, kept=best.choice.kept, kept_at_most=2 * best.choice.kept - best.choice.kept_at_least
        )
        original = self._baseline.context.bundle
        self._output.publish(best.trial.bundle, original, compression, self._used, estimate, best.speedup)

    def stopped(self) -> Stopped:
        best = self._search.best
        if self._output.earlier_speedup > (best.speedup if best else 0):
            outcome = f"{self._output.path} keeps the faster model of the earlier search"
        else:
            self.publish(finished=False)
            outcome = (
                f"The best model so far is in {self._output.path}"
                if best
                else "No faster model was found yet"
            )
        error = Stopped(
            f"Interrupted. {outcome}. The same command searches again, and resumes a distillation."
        )
        error.result = self.findings()
        return error

    def findings(self) -> Findings:
        validation = self._search.validation
        original = self._original_as_candidate()
        best = self._search.best
        return Findings(
            bundle=str(self._output.path.absolute() if best else self._original.path),
            original=str(self._original.path),
            chosen=self._as_candidate(best) if best else original,
            candidates=[original, *map(self._as_candidate, self._search.offers)],
            keep_accuracy=self._budget,
            metric=self._task.metric,
            measured_with=Row.of(self._baseline.config, self._baseline.feed).id,
            validation_images=len(validation.is_seen),
            unseen_images=int((~validation.is_seen).sum()),
            images_needed=None if best else self._search.images_needed(),
        )

    def _original_as_candidate(self) -> Candidate:
        validation = self._search.validation
        accuracy, agreement = trial.accuracy_and_agreement(self._task, validation, validation.as_shipped)
        kept = self._task.estimator(validation.reference, validation.targets)(validation.as_shipped).kept
        top1, mean_ap = self._task.as_top1_and_map(accuracy)
        return Candidate(
            method=ORIGINAL,
            description="the original",
            multiply_adds=self._multiply_adds,
            images_per_s=self._baseline.images_per_s,
            top1=top1,
            map=mean_ap,
            agreement=agreement,
            passed_on=None,
            kept=kept,
            kept_at_least=None,
            within_budget=True,
        )

    def _as_candidate(self, offer: Offer) -> Candidate:
        choice = offer.choice
        accuracy, agreement = trial.accuracy_and_agreement(self._task, self._search.validation, choice.logits)
        top1, mean_ap = self._task.as_top1_and_map(accuracy)
        return Candidate(
            method=offer.method,
            description=offer.description,
            multiply_adds=offer.trial.multiply_adds + round(choice.passed_on * self._multiply_adds),
            images_per_s=offer.speedup * self._baseline.images_per_s,
            top1=top1,
            map=mean_ap,
            agreement=agreement,
            passed_on=None if choice.min_margin is None else choice.passed_on,
            kept=choice.kept,
            kept_at_least=choice.kept_at_least,
            within_budget=choice.is_within_budget,
        )
