"""The rows of a benchmark, from choosing them to giving each its file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline import events
from pipeline.bundle.compression import ORIGINAL
from pipeline.engines.base import DEFAULT_BATCH_SIZE, RunConfig
from pipeline.engines.cascade import SecondStage
from pipeline.engines.registry import unsupported_reason
from pipeline.errors import PipeError, Unavailable, attempt
from pipeline.feeds.registry import FEEDS, default_feed
from pipeline.measure.budget import BudgetStatus
from pipeline.precisions.registry import PRECISIONS, default_precisions
from pipeline.results.records import Row
from pipeline.results.tuning import THROUGHPUT, Tuning
from stages.bench import selection
from stages.common import budget, tunings
from stages.common.context import Context
from stages.common.options import RunOptions


@dataclass
class PendingRow:
    """A row of the result, with what is needed while it is being measured."""

    config: RunConfig
    row: Row
    is_required: bool = False
    """Whether the command fails if this row is skipped."""
    budget_status: BudgetStatus | None = None
    """Whether its calibrated file met the accuracy budget on the validation images."""
    artifact: Path | None = None
    error: PipeError | None = None
    """Set if what happened to this row should also fail the command."""
    bundle: Path | None = None
    """The bundle of its model. In a compressed bundle's table, some rows run the original's."""
    second_stage: SecondStage | None = None

    @classmethod
    def of(
        cls, config: RunConfig, feed: str, model: str = ORIGINAL, *, is_required: bool = False
    ) -> "PendingRow":
        return cls(config, Row.of(config, feed, model), is_required)

    @property
    def is_ok(self) -> bool:
        return self.row.status == "ok"

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        """Mark this row as skipped or failed if the block raises, and let the other rows go on."""
        with attempt() as outcome:
            yield
        if outcome.error:
            is_skipped = isinstance(outcome.error, Unavailable)
            self.row.status = "skipped" if is_skipped else "failed"
            self.row.reason = str(outcome.error)
            if self.is_required or not is_skipped:
                self.error = outcome.error

    def clear_failure(self) -> None:
        self.row.status = "ok"
        self.row.reason = None
        self.error = None

    def provide_artifact(self, context: Context) -> None:
        """Find or make the file that this row runs."""
        reason = unsupported_reason(self.config)
        if reason:
            self.row.status = "skipped"
            self.row.reason = reason
            return
        if self.row.model == ORIGINAL:
            context = context.original
        self.bundle = context.bundle.path
        with self.recording_failure():
            artifact = context.artifacts.for_config(self.config)
            self.second_stage = context.second_stage(self.config)
            context.artifacts.warn_if_not_fp32()
            self.artifact = artifact.path
            self.row.artifact = {
                "path": str(artifact.path),
                "sha256": artifact.sha256,
                "bytes": artifact.bytes,
            }
            if budget.estimate(artifact.precision, artifact.details):
                self.budget_status = budget.status(artifact.precision, artifact.details)


def select_rows(
    context: Context, options: RunOptions, *, everything: bool, is_eval: bool
) -> list[PendingRow]:
    """Return a row for each selected configuration with each feed. `everything` is the flag --all."""
    feeds = context.data_options.feeds or (default_feed(),)
    for feed in feeds:
        FEEDS[feed].require()
    left_out = _precisions_to_leave_out(context, options, everything=everything, is_eval=is_eval)
    if not everything and options == RunOptions():
        events.note("Running the default rows for this machine. --all adds every other device and precision.")
    return [
        PendingRow.of(selected.config, feed, context.bundle.manifest.model, is_required=selected.is_required)
        for selected in selection.select_configs(options, everything=everything, left_out=left_out)
        for feed in feeds
        if options.engines or context.supports(selected.config.engine)
    ]


def add_tuned_rows(rows: list[PendingRow], stored: Sequence[Tuning], model: str) -> None:
    """Add a row for each tuning, or mark the row that already has its configuration."""
    for tuning in stored:
        row_id = Row.of(tuning.config, tuning.feed, model).id
        tuned = next((pending for pending in rows if pending.row.id == row_id), None)
        if tuned is None:
            tuned = PendingRow.of(tuning.config, tuning.feed, model, is_required=True)
            rows.append(tuned)
        tuned.row.tuned = True
        tuned.row.objective = tuning.objective


def add_original_rows(context: Context, rows: list[PendingRow]) -> None:
    """Set the original beside a compressed model: as tuned, and in the precision of the search."""
    compression = context.bundle.manifest.compression
    if compression is None:
        return
    for pending in list(rows):
        objective = pending.row.objective
        tuned = tunings.current(context.original, objective) if objective else []
        wants_twin = objective or pending.config.precision == compression.precision
        twin = PendingRow.of(pending.config, pending.row.feed)
        is_listed = any(other.row.id == twin.row.id for other in rows)
        if tuned:
            add_tuned_rows(rows, tuned, ORIGINAL)
        elif wants_twin and not is_listed and context.original.supports(pending.config.engine):
            rows.append(twin)


def find_reference(context: Context, rows: list[PendingRow]) -> PendingRow | None:
    """Return the original's first fp32 row on its own engine: torch, or ort if loaded from ONNX."""
    engine = context.original.bundle.manifest.reference_engine
    for pending in rows:
        row = pending.row
        if pending.is_ok and (row.model, row.engine, row.precision) == (ORIGINAL, engine, "fp32"):
            return pending
    return None


def new_reference(context: Context, rows: list[PendingRow], *, only_tuned: bool) -> PendingRow:
    """Return a reference row to add, for when `find_reference` finds none among these working rows."""
    engine = context.original.bundle.manifest.reference_engine
    config = selection.reference_for([pending.config for pending in rows], engine)
    if only_tuned and rows[0].row.objective == THROUGHPUT:
        # The tuned batch size and threads may suit many streams. The reference has one, and would look slow.
        config = replace(config, batch_size=max(config.batch_size, DEFAULT_BATCH_SIZE), threads=None)
    return PendingRow.of(config, rows[0].row.feed)


def _precisions_to_leave_out(
    context: Context, options: RunOptions, *, everything: bool, is_eval: bool
) -> list[str]:
    """Return the precisions that cannot be made, or whose calibration would use up needed test images."""
    calibrated = [name for name, precision in PRECISIONS.items() if precision.needs_calibration]
    to_make = context.precisions_to_make(context.artifacts.narrow(options.precisions))
    if set(calibrated).isdisjoint(to_make):
        return [name for name in (*default_precisions(), *calibrated) if name not in to_make]
    if options.precisions or everything:  # the user asked for them, even if that costs test images
        return []
    images = context.data.test_set_or_fake
    remaining = len(images.without(context.calibration.digests()))
    # `bench` gives up some test images for an int8 row, but `eval` reports on the whole test set.
    if remaining == 0 or (is_eval and remaining < len(images)):
        events.note(
            "Left out int8, so that every test image is used: it is calibrated on some of them. "
            "Add --calibration with other images, or --precision int8."
        )
        return calibrated
    return []
