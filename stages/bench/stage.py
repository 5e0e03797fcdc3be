"""`pipe bench` and `pipe eval`: accuracy, and for the first also speed, with a row for each setting."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline import events
from pipeline.bundle.manifest import now
from pipeline.bundle.targets import targets_for
from pipeline.data.dataset import Dataset
from pipeline.engines.base import DEFAULT_BATCH_SIZE
from pipeline.engines.registry import unsupported_reason
from pipeline.errors import BadInput, CheckFailed, PipeError, most_severe
from pipeline.feeds.registry import FEEDS, default_feed
from pipeline.measure.accuracy import NO_LABEL
from pipeline.results import recommendation, result_files, verdict
from pipeline.results.records import Result, Row
from pipeline.results.tuning import THROUGHPUT, Tuning
from pipeline.system import environment
from pipeline.system.distributed.dist_info import from_torchrun
from stages import tune
from stages.bench import plan, scored
from stages.bench.ranks import ALONE, Ranks
from stages.bench.runner import Workload
from stages.bench.schedule import Entry, measure, score
from stages.common import int8
from stages.common.artifacts import artifact_for
from stages.common.context import Job
from stages.common.exporter import Exporter
from stages.common.options import RowFilter, RunOptions, Timing, TuneOptions


@dataclass(frozen=True)
class Outcome:
    result: Result
    saved_as: Path | None
    error: PipeError | None
    """The gravest thing that went wrong. The other rows stand all the same."""


def bench(job: Job, options: RunOptions, timing: Timing, selection: RowFilter | None = None) -> Outcome:
    if (dist := from_torchrun()) and dist.world_size > 1:
        raise BadInput("Ranks would disturb each other's timings. Start `pipe bench` without torchrun.")
    return _select_and_compare("bench", job, options, timing, selection or RowFilter(), ALONE)


def evaluate(
    job: Job, options: RunOptions, selection: RowFilter | None = None, ranks: Ranks = ALONE
) -> Outcome:
    """Every rank gets the whole result, and rank 0 saves it."""
    if job.held_out is None or job.held_out.targets is None:
        raise BadInput(
            "Accuracy needs labelled images. Add --data FOLDER, with a folder for each class in it."
        )
    if ranks.dist.world_size > 1:
        if job.inputs.make.force:
            raise BadInput("Each rank would remake the files. Run `pipe export --force` first, on its own.")
        if any(":" in device for device in options.devices):
            raise BadInput("Under torchrun each rank takes the GPU of its own number. Use --device cuda.")
    return _select_and_compare("eval", job, options, None, selection or RowFilter(), ranks)


def _select_and_compare(
    command: str, job: Job, options: RunOptions, timing: Timing | None, selection: RowFilter, ranks: Ranks
) -> Outcome:
    exporter, asked = Exporter(job), TuneOptions(selection.objective)
    is_named = options != RunOptions() or bool(job.inputs.options.feeds)
    if selection.only_tuned:
        if is_named or selection.everything:
            raise BadInput(
                "--tuned runs the stored setting as it is. Leave out --all, --feed and the running flags."
            )
        tunings = tune.current(exporter, asked.objective)[:1] or [tune.tune(exporter, options, asked)]
        return compare_rows(command, exporter, None, timing, tunings, selection, ranks)
    tunings = tune.current(exporter, asked.objective) if (timing and not is_named) or asked.objective else []
    return compare_rows(command, exporter, options, timing, tunings, selection, ranks)


def compare_rows(
    command: str,
    exporter: Exporter,
    options: RunOptions | None,
    timing: Timing | None,
    tunings: Sequence[Tuning],
    selection: RowFilter,
    ranks: Ranks = ALONE,
) -> Outcome:
    """With no `options`, only the tuned rows and the reference."""
    job, bundle = exporter.job, exporter.bundle
    with events.collecting_notes() as notes:
        images = job.timed_on
        targets_for(bundle, images)  # if the classes do not match, say so before the long work
        entries = _plan(exporter, images, options, selection.everything, timing is None) if options else []
        _add_tuned(entries, tunings)
        for entry in entries:
            _provide(entry, exporter)
        alive = [entry for entry in entries if entry.alive]
        plain = bundle.manifest.reference_engine, "fp32"
        reference = next((entry for entry in alive if (entry.row.engine, entry.row.precision) == plain), None)
        if (timing or not options) and alive and reference is None:
            config = plan.reference_for([entry.config for entry in alive], plain[0])
            if not options and tunings[0].objective == THROUGHPUT:  # a batch for one core would slow it
                config = replace(config, batch_size=max(config.batch_size, DEFAULT_BATCH_SIZE), threads=None)
            reference = Entry(config, Row.of(config, alive[0].row.feed))
            _provide(reference, exporter)
            entries.insert(0, reference)

        is_judged = any(entry.row.tuned and entry.config.precision != "fp32" for entry in alive)
        if is_judged or any(entry.config.precision == "int8" for entry in alive):
            images = scored.without_calibration(images, exporter.calibration.digests())
        images = images.sample(job.inputs.options.limit)
        if alive:
            scored.remark_on(bundle, images)
        targets = targets_for(bundle, images)
        workload = Workload(bundle.path, images, targets, job.inputs.options.workers, selection.timeout)
        if timing:
            measure(entries, workload, timing)
        else:
            _require_same_work(ranks, entries, images)
            score(entries, workload, ranks)
        rows = [entry.row for entry in entries]
        reference_row = reference.row if reference and reference.alive else None
        data = scored.describe(bundle, images, targets, rows, reference_row) | {
            "limit": job.inputs.options.limit
        }
        result = Result(
            command,
            str(bundle.path),
            now(),
            environment.describe(),
            data,
            reference_row.id if reference_row else None,
            rows,
            notes,
            exporter.budget,
            selection.strict,
        )
        verdict.judge(result)
        result.ship = recommendation.recommend(result)
        scored.warn_of_chance(result, bundle.manifest.architecture.classes)

    is_kept = ranks.dist.is_rank0 and any(row.status != "skipped" for row in rows)
    saved_as = result_files.save(bundle, result) if is_kept else None
    errors = [entry.error for entry in entries if entry.error] + _losses(result, options, is_eval=not timing)
    return Outcome(result, saved_as, most_severe(errors))


def _require_same_work(ranks: Ranks, entries: list[Entry], images: Dataset) -> None:
    rows = [(entry.row.id, entry.row.status) for entry in entries]
    ranks.require_same("engines or devices", rows, "Start one rank for each GPU, or add --device cpu.")
    ranks.require_same("images", images.fingerprint, "Give every machine the same data.")
    # Each machine builds its own plans.
    files = [e.row.artifact["sha256"] for e in entries if e.row.artifact and e.row.engine != "trt"]
    ranks.require_same("model files", files, "Run `pipe export` once, and copy that bundle to every machine.")


def _losses(result: Result, options: RunOptions | None, *, is_eval: bool) -> list[PipeError]:
    """A lost row fails the command if it was named. `eval` fails only on outputs that are not finite."""

    def is_named(row: Row) -> bool:
        if options is None or row.precision in options.precisions or row.id == result.reference:
            return True
        siblings = (each for each in result.ran if each.engine == row.engine)
        return row.engine in options.engines and all(each.verdict == "lost" for each in siblings)

    return [
        CheckFailed(f"{row.id} lost accuracy. {row.verdict_reason} `pipe explain` finds where.")
        for row in result.ran
        if row.verdict == "lost" and (NO_LABEL in (row.top_labels or ()) if is_eval else is_named(row))
    ]


def _plan(
    exporter: Exporter, images: Dataset, options: RunOptions, everything: bool, is_eval: bool
) -> list[Entry]:
    feeds = exporter.job.inputs.options.feeds or (default_feed(),)
    for feed in feeds:
        FEEDS[feed].require()
    with_int8 = "int8" in exporter.resolve(options.precisions)
    if with_int8 and not (options.precisions or everything):
        left = len(images.without(exporter.calibration.digests()))
        if not left or (is_eval and left < len(images)):
            with_int8 = False
            events.note(
                "Left out int8, so that every image is scored: it calibrates on some of them. "
                "Add --calibration with other images, or --precision int8."
            )
    if not everything and options == RunOptions():
        events.note("These are the rows that matter most here. --all adds every other device and precision.")
    return [
        Entry(candidate.config, Row.of(candidate.config, feed), candidate.demanded)
        for candidate in plan.candidates(options, everything=everything, with_int8=with_int8)
        for feed in feeds
        if exporter.can_give(candidate.config.engine) or options.engines
    ]


def _add_tuned(entries: list[Entry], tunings: Sequence[Tuning]) -> None:
    for found in tunings:
        entry = Entry(found.config, Row.of(found.config, found.feed), demanded=True)
        if same := [each for each in entries if each.row.id == entry.row.id]:
            entry = same[0]
        else:
            entries.append(entry)
        entry.row.tuned, entry.row.objective = True, found.objective


def _provide(entry: Entry, exporter: Exporter) -> None:
    if reason := unsupported_reason(entry.config):
        entry.row.status, entry.row.reason = "skipped", reason
        return
    with entry.guard():
        artifact = artifact_for(exporter, entry.config)
        entry.artifact = artifact.path
        entry.budget = int8.standing(artifact.details) if "int8" in artifact.details else None
        entry.row.artifact = {"path": str(artifact.path), "sha256": artifact.sha256, "bytes": artifact.bytes}
