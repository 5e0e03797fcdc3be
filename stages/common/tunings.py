"""Which of a bundle's stored tunings a command can use."""

from collections.abc import Callable

from pipeline import events
from pipeline.errors import PipeError, Unavailable
from pipeline.feeds.registry import FEEDS
from pipeline.results import history, result_files, tuning
from pipeline.results.tuning import THROUGHPUT, Tuning
from stages.common.context import Context


def current(
    context: Context, objective: str | None = None, suits: Callable[[Tuning], bool] = lambda _: True
) -> list[Tuning]:
    """Return this machine's tunings that are not out of date, the newest first.

    `suits` is asked first, because checking a tuning may make its file again.
    """
    return [
        stored
        for stored in tuning.stored(context.bundle)
        if objective in (None, stored.objective) and suits(stored) and _is_current(context, stored)
    ]


def for_inference(
    context: Context, objective: str | None = None, suits: Callable[[Tuning], bool] = lambda _: True
) -> Tuning | None:
    """Return a current tuning that has not lost accuracy on the test set. Throughput is preferred."""
    candidates = sorted(tuning.stored(context.bundle), key=lambda stored: stored.objective != THROUGHPUT)
    for stored in candidates:
        is_wanted = objective in (None, stored.objective) and suits(stored)
        if is_wanted and _is_current(context, stored) and not _lost_accuracy(context, stored):
            return stored
    return None


def _is_current(context: Context, stored: Tuning) -> bool:
    bundle = context.bundle
    try:
        FEEDS[stored.feed].require()
        meets_budget = stored.request["keep_accuracy"] >= context.options.keep_accuracy
        if meets_budget and tuning.is_current(bundle, stored):
            context.artifacts.for_config(stored.config)
            context.second_stage(stored.config)
            if tuning.is_current(bundle, stored):  # that call may have replaced the tuned file
                return True
    except (PipeError, OSError) as error:
        if isinstance(error, Unavailable) and not context.may_build:
            raise  # it names the command that makes the missing file
    events.note(f"The tuning for {stored.objective} is out of date. Run `pipe tune` to renew it.")
    return False


def _lost_accuracy(context: Context, stored: Tuning) -> bool:
    """The tuner checks accuracy on validation images. A later loss on the test set overrules that."""
    results = (saved.result for saved in result_files.all_in(context.bundle))
    digests = context.bundle.manifest.files[stored.file].digests
    evidence = history.best_evidence(results, stored.config, digests, stored.feed)
    lost_row = evidence.lost_row(stored.config.engine) if evidence else None
    if lost_row:
        events.warn(
            f"The tuned configuration is not used, because it lost accuracy on the test set. "
            f"{lost_row.verdict_reason}"
        )
    return lost_row is not None
