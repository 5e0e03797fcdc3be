"""Sets each row of a result against the reference: did it keep the accuracy, and how much faster is it?"""

import statistics
from typing import Any

import numpy as np

from pipeline import events
from pipeline.measure import rounds
from pipeline.measure.accuracy import NO_LABEL
from pipeline.measure.paired import MOST_IMAGES, PairedCounts, ruined_classes
from pipeline.results.records import Result, Row

_NOISY = 0.1
_FEWEST_BATCHES = {"p99": 100, "p90": 10}


def judge(result: Result) -> None:
    """Fill in each row's agreement, comparison, verdict, speed-ups and ties."""
    reference = result.row(result.reference)
    for row in result.ran:
        if reference:
            _compare_accuracy(result, row, reference)
        if broken := (row.top_labels or []).count(NO_LABEL):
            row.verdict, row.verdict_reason = "lost", f"Its outputs are not finite for {broken:,} image(s)."
    if timed := [row for row in result.ran if row.rounds]:
        for row in timed:
            _compare_speed(result, row, timed, reference)
        _warn_of_noise(timed)


def _compare_accuracy(result: Result, row: Row, reference: Row) -> None:
    changed = int(np.not_equal(row.top_labels or [], reference.top_labels or []).sum())
    row.agreement, budget = 1 - changed / result.data["images"], result.keep_accuracy
    before, after = result.marks(reference), result.marks(row)
    if row is reference:
        row.verdict, row.verdict_reason = "kept", "It is the reference."
        return
    row.comparison = {"labels_changed": changed} | dict.fromkeys(
        ("lost", "gained", "top1_change", "interval", "mcnemar_p", "images_to_decide", "ruined_classes")
    )
    if before is None or after is None:
        row.verdict, row.verdict_reason = "undecided", "The images have no labels."
        return
    pairs = PairedCounts.of(before, after)
    ruined = ruined_classes(before, after, np.array(result.data["targets"]), budget)
    classes = sorted((_class(result, *each) for each in ruined.items()), key=lambda each: each["recall"])
    overall = pairs.verdict(budget)
    row.verdict = "lost" if ruined else overall
    needed = pairs.images_to_decide(budget) if row.verdict == "undecided" else None
    row.comparison |= {
        "lost": pairs.lost,
        "gained": pairs.gained,
        "top1_change": pairs.difference,
        "interval": list(pairs.interval()),
        "mcnemar_p": pairs.mcnemar(),
        "images_to_decide": needed,
        "ruined_classes": classes,
    }
    share = f"{100 * budget:g}% of the reference's top-1"
    if ruined and overall != "lost":
        worst, others = classes[0], f", and {len(classes) - 1} more class(es)" * (len(classes) > 1)
        row.verdict_reason = (
            f"It ruins the class '{worst['label']}', whose recall falls from {worst['reference_recall']:.0%} "
            f"to {worst['recall']:.0%}{others}."
        )
    elif overall == "undecided":
        remedy = f"about {needed:,} would" if needed else f"not even {MOST_IMAGES:,} may"
        row.verdict_reason = f"{pairs.images:,} images cannot show whether it keeps {share}; {remedy} decide."
    else:
        row.verdict_reason = f"It keeps {'at least' if overall == 'kept' else 'less than'} {share}."


def _class(result: Result, index: int, pairs: PairedCounts) -> dict[str, Any]:
    return {
        "index": index,
        "label": result.label(index),
        "images": pairs.images,
        "recall": (pairs.both + pairs.gained) / pairs.images,
        "reference_recall": (pairs.both + pairs.lost) / pairs.images,
    }


def rates(row: Row, kind: str = "images_per_s") -> list[float]:
    """One for each round."""
    return (row.rounds or {}).get(kind, [])


def _compare_speed(result: Result, row: Row, timed: list[Row], reference: Row | None) -> None:
    row.tied_with = [other.id for other in timed if other is not row and are_tied(row, other)]
    if reference is None:
        return
    # A batch of 1 is set against the reference's batch of 1, where that was timed too.
    alike = [each for each in timed if result.is_plain(each) and each.batch_size == row.batch_size]
    baseline = max(alike, key=lambda each: (each.feed == row.feed, each is reference), default=reference)

    def speedup(kind: str) -> dict[str, Any] | None:
        if not (rates(row, kind) and rates(baseline, kind)):
            return None
        return rounds.speedup(rates(row, kind), rates(baseline, kind), baseline.id)

    row.speedup, row.fed_speedup = speedup("images_per_s"), speedup("fed_images_per_s")


def are_tied(row: Row, other: Row, kind: str = "images_per_s") -> bool:
    return rounds.are_tied(rates(row, kind), rates(other, kind))


def _warn_of_noise(timed: list[Row]) -> None:
    if (noise := statistics.median(rounds.spread(rates(row)) for row in timed)) > _NOISY:
        events.warn(
            f"The machine is noisy: speeds vary by {noise:.0%} from round to round. Trust the speed-ups' "
            "intervals more than the rates. Stop other work, or raise --rounds."
        )
    fewest = min(row.timed_batches or 0 for row in timed)
    if thin := [name for name, needed in _FEWEST_BATCHES.items() if fewest < needed]:
        events.warn(
            f"As few as {fewest} batches were timed, too few for a firm {' or '.join(thin)}. "
            f"For that, add --iterations {max(_FEWEST_BATCHES.values())}."
        )
