"""`pipe bench` and `pipe eval`: accuracy, and for the first also speed, with a row for each setting."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pipeline import environment, events, roles
from pipeline.bundle import Bundle, Recipe, now
from pipeline.data import FAKE, Dataset, open_data
from pipeline.engines import DEFAULT_BATCH_SIZE, objection
from pipeline.errors import BadInput, PipeError
from pipeline.feeds import FEEDS, default_feed
from pipeline.files import to_json
from pipeline.results import Result, Row
from pipeline.tuning import THROUGHPUT, Tuning
from stages import tune
from stages.bench import plan
from stages.bench.runner import Workload
from stages.bench.schedule import Entry, measure
from stages.build import artifact_for
from stages.export import Exporter
from stages.job import Job
from stages.options import RunOptions, Selection, Timing, TuneOptions


@dataclass(frozen=True)
class Outcome:
    result: Result
    saved_as: Path | None
    error: PipeError | None
    """The gravest thing that went wrong. The other rows stand all the same."""


def bench(job: Job, options: RunOptions, timing: Timing, selection: Selection | None = None) -> Outcome:
    return _select_and_compare("bench", job, options, timing, selection or Selection())


def evaluate(job: Job, options: RunOptions, selection: Selection | None = None) -> Outcome:
    if job.held_out is None or job.held_out.targets is None:
        raise BadInput(
            "Accuracy needs labelled images. Add --data FOLDER, with a folder for each class in it."
        )
    return _select_and_compare("eval", job, options, None, selection or Selection())


def _select_and_compare(
    command: str, job: Job, options: RunOptions, timing: Timing | None, selection: Selection
) -> Outcome:
    exporter, asked = Exporter(job), TuneOptions(selection.objective)
    is_named = options != RunOptions() or bool(job.inputs.options.feeds)
    if selection.only_tuned:
        if is_named or selection.everything:
            raise BadInput(
                "--tuned runs the stored setting as it is. Leave out --all, --feed and the running flags."
            )
        tunings = tune.current(exporter, asked.objective)[:1] or [tune.tune(exporter, options, asked)]
        return compare_rows(command, exporter, None, timing, tunings)
    tunings = tune.current(exporter, asked.objective) if (timing and not is_named) or asked.objective else []
    return compare_rows(command, exporter, options, timing, tunings, everything=selection.everything)


def compare_rows(
    command: str,
    exporter: Exporter,
    options: RunOptions | None,
    timing: Timing | None,
    tunings: Sequence[Tuning] = (),
    *,
    everything: bool = False,
) -> Outcome:
    """With no `options`, only the tuned rows and the reference."""
    job, bundle = exporter.job, exporter.bundle
    with events.collecting_notes() as notes:
        images = job.held_out or open_data(FAKE).first_of()
        roles.targets_for(bundle, images)  # if the classes do not match, say so before the long work
        entries = (
            _plan(exporter, images, options, everything=everything, is_eval=timing is None) if options else []
        )
        _add_tuned(entries, tunings)
        for entry in entries:
            _provide(entry, exporter)
        alive = [entry for entry in entries if entry.alive]
        reference = next((entry for entry in alive if plan.is_reference(entry.setting)), None)
        if (timing or not options) and alive and reference is None:
            setting = plan.reference_for([entry.setting for entry in alive])
            if not options and tunings[0].objective == THROUGHPUT:  # a batch for one core would slow it
                setting = replace(
                    setting, batch_size=max(setting.batch_size, DEFAULT_BATCH_SIZE), threads=None
                )
            reference = Entry(setting, Row.of(setting, alive[0].row.feed))
            _provide(reference, exporter)
            entries.insert(0, reference)

        is_judged = any(entry.row.tuned and entry.setting.precision != "fp32" for entry in alive)
        if is_judged or any(entry.setting.precision == "int8" for entry in alive):
            images = _without_calibration(images, exporter.calibration.digests())
        images = images.sample(job.inputs.options.limit)
        if alive:
            _remark_on_data(bundle, images)
        workload = Workload(
            bundle.path, images, roles.targets_for(bundle, images), job.inputs.options.workers
        )
        measure(entries, workload, timing)
        rows = [entry.row for entry in entries]
        reference_row = reference.row if reference and reference.alive else None
        _relate(rows, reference_row, images, bundle.manifest.architecture.classes)

    data = {
        "source": images.source,
        "split": images.split,
        "images": len(images),
        "labelled": images.targets is not None,
        "fingerprint": images.fingerprint,
    }
    reference_id = reference_row.id if reference_row else None
    result = Result(command, str(bundle.path), now(), environment.describe(), data, reference_id, rows, notes)
    saved_as = _save(bundle, result) if any(row.status != "skipped" for row in rows) else None
    errors = [entry.error for entry in entries if entry.error]
    return Outcome(result, saved_as, max(errors, key=lambda error: error.exit_status, default=None))


def _plan(
    exporter: Exporter, images: Dataset, options: RunOptions, *, everything: bool, is_eval: bool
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
        Entry(candidate.setting, Row.of(candidate.setting, feed), candidate.demanded)
        for candidate in plan.candidates(options, everything=everything, with_int8=with_int8)
        for feed in feeds
    ]


def _add_tuned(entries: list[Entry], tunings: Sequence[Tuning]) -> None:
    for found in tunings:
        entry = Entry(found.setting, Row.of(found.setting, found.feed), demanded=True)
        if same := [each for each in entries if each.row.id == entry.row.id]:
            entry = same[0]
        else:
            entries.append(entry)
        entry.row.tuned, entry.row.objective = True, found.objective


def _provide(entry: Entry, exporter: Exporter) -> None:
    if reason := objection(entry.setting):
        entry.row.status, entry.row.reason = "skipped", reason
        return
    with entry.guard():
        artifact = artifact_for(exporter, entry.setting)
        entry.artifact = artifact.path
        entry.row.artifact = {"path": str(artifact.path), "sha256": artifact.sha256, "bytes": artifact.bytes}


def _without_calibration(images: Dataset, calibrated_on: set[str]) -> Dataset:
    rest = images.without(calibrated_on)
    if not rest:
        raise BadInput(
            f"int8 was calibrated or judged on all of {images.describe()}, which leaves nothing to score. "
            "Name other images with --data or --calibration."
        )
    if len(rest) < len(images):
        events.note(
            f"Every row leaves out the {len(images) - len(rest):,} image(s) that calibrated or judged int8."
        )
    return rest


def _remark_on_data(bundle: Bundle, images: Dataset) -> None:
    if images.targets is None:
        cause = "These are generated images" if images.source == FAKE else "These images have no labels"
        events.note(f"{cause}, so no accuracy was measured. For accuracy, add --data with class folders.")
        return
    trained_on = roles.recorded(bundle, roles.TRAINING, roles.PRETRAINING)
    judged_on = roles.recorded(bundle, roles.JUDGING)
    if seen := sum(digest in trained_on for digest in images.digests):
        events.warn(
            f"The model was trained on {seen:,} of the {len(images):,} scored images: it is flattered."
        )
    if seen := sum(digest in judged_on for digest in images.digests):
        events.note(
            f"{seen:,} of the scored images picked the best epoch, which flatters the score a little."
        )


def _relate(rows: list[Row], reference: Row | None, images: Dataset, classes: int) -> None:
    scored = [row for row in rows if row.status == "ok"]
    if reference:
        for row in scored:
            row.agreement = float(np.mean(np.asarray(row.top_labels) == reference.top_labels))
    best, chance = max((row.top1 for row in scored if row.top1 is not None), default=None), 1 / classes
    margin = max(3 * math.sqrt(chance * (1 - chance) / len(images)), chance * (1 - chance) / 4)
    if best is not None and best < min(chance + margin, (1 + chance) / 2):
        events.warn(
            f"Top-1 is near chance ({chance:.1%}). Check the preprocessing flags and the order of the labels."
        )


def _save(bundle: Bundle, result: Result) -> Path | None:
    stamp = "".join(filter(str.isdigit, result.created))
    name = f"results/{stamp[:8]}-{stamp[8:14]}-{stamp[14:17]}-{result.command}.json"
    try:
        with bundle.writing(name, Recipe()) as (draft, _):
            draft.write_text(to_json(result.to_json()), encoding="utf-8")
    except OSError as error:
        events.warn(f"The result is not saved in the bundle ({error.strerror}). To keep it, add --save FILE.")
        return None
    return bundle.path / name
