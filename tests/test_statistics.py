"""Seeded simulations with a known truth."""

import functools

import numpy as np
import pytest
from scipy import stats

from pipeline.measure import rounds
from pipeline.measure.paired import PairedCounts, regressed_classes

DRAWS = 2000


def draws(images, both, lost, gained):
    counts = np.random.default_rng(0).multinomial(
        images, [both, lost, gained, 1 - both - lost - gained], DRAWS
    )
    return [PairedCounts(images, *cells[:3]) for cells in counts.tolist()]


@pytest.mark.parametrize(
    ("images", "lost", "gained"),
    [
        (650, 0.03, 0.02),
        (10_000, 0.01, 0.004),
        (100, 0.2, 0.05),
        (355, 0.003, 0),
        (355, 0.01, 0),
        (50, 0.002, 0.002),
        (200, 0, 0),
    ],
)
def test_the_interval_covers_the_true_difference(images, lost, gained):
    interval = functools.cache(PairedCounts.interval)
    intervals = [
        interval(PairedCounts(images, 0, pairs.lost, pairs.gained))
        for pairs in draws(images, 0.7, lost, gained)
    ]
    covered = np.mean([low <= gained - lost <= high for low, high in intervals])
    assert covered >= 0.94
    assert covered <= 0.965 or images * lost < 5  # where events are few, no interval can be exact
    assert all(low < high for low, high in intervals)


def test_the_interval_with_no_disagreement_is_wilsons():
    edge = stats.binomtest(0, 355).proportion_ci(method="wilson").high
    assert PairedCounts(355, 300, 0, 0).interval() == pytest.approx((-edge, edge))


@pytest.mark.parametrize(("lost", "gained"), [(0, 1), (5, 0), (7, 7), (12, 3), (130, 95), (3, 900)])
def test_mcnemar_agrees_with_scipy(lost, gained):
    assert PairedCounts(2000, 500, lost, gained).mcnemar() == pytest.approx(
        stats.binomtest(lost, lost + gained).pvalue
    )


@pytest.mark.parametrize(
    ("images", "gained"), [(350, 0), (650, 0), (650, 0.01), (100, 0.005), (10_000, 0.02), (2000, 0.001)]
)
def test_on_the_budget_itself_each_wrong_verdict_has_its_five_percent(images, gained):
    lost = 0.008 + gained  # of a reference that is right on 80%
    verdicts = [pairs.verdict(0.99) for pairs in draws(images, 0.8 - lost, lost, gained)]
    assert max(verdicts.count("kept"), verdicts.count("lost")) / DRAWS <= 0.063
    assert images < 10_000 or min(verdicts.count("kept"), verdicts.count("lost")) / DRAWS >= 0.037


def test_verdicts_at_the_edges():
    assert (PairedCounts(355, 351, 0, 0).verdict(0.99), PairedCounts(355, 351, 0, 0).mcnemar()) == ("kept", 1)
    assert [PairedCounts(n, n, 0, 0).verdict(0.99) for n in (298, 299)] == [
        "undecided",
        "kept",
    ]  # 0.99 ** 299 < 5%
    assert PairedCounts(100, 50, 40, 0).verdict(0.99) == "lost"
    assert [PairedCounts(100, 0, 0, 0).verdict(0.99), PairedCounts(100, 90, 0, 0).verdict(1)] == [
        "undecided"
    ] * 2
    assert PairedCounts(100, 0, 90, 0).verdict(0) == "kept"


def test_the_images_that_would_decide():
    assert 299 / 0.8 <= PairedCounts(100, 80, 0, 0).images_to_decide(0.99) <= 1.15 * 299 / 0.8
    needed = PairedCounts(650, 520, 9, 7).images_to_decide(0.99)
    assert [
        PairedCounts(*(round(share * needed / 650 * n) for n in (650, 520, 9, 7))).verdict(0.99)
        for share in (0.5, 1.2)
    ] == [
        "undecided",
        "kept",
    ]
    assert PairedCounts(1000, 990, 10, 0).images_to_decide(0.99) is None


@pytest.mark.parametrize(("classes", "per_class"), [(10, 1000), (100, 100), (1000, 50)])
def test_a_ruined_class_is_found_and_chance_ruins_none(classes, per_class):
    random, targets = np.random.default_rng(0), np.repeat(np.arange(classes), per_class)
    alarms = 0
    for _ in range(40):
        kind = random.choice(4, len(targets), p=[0.76, 0.028, 0.02, 0.192])  # every class is on the budget
        before, after = kind < 2, kind % 2 == 0
        alarms += bool(regressed_classes(before, after, targets, 0.99))
    assert alarms <= 4
    assert 7 in regressed_classes(before, after & (targets != 7), targets, 0.99)


def test_a_speed_ups_interval_covers_the_truth_on_a_drifting_machine():
    random, covered, ties = np.random.default_rng(0), 0, 0
    for _ in range(DRAWS):
        drift = np.exp(random.normal(0, 0.1, 10).cumsum())
        ours, theirs = (rate * drift * np.exp(random.normal(0, 0.05, 10)) for rate in (300, 100))
        _, low, high = rounds.paired_ratio(ours, theirs)
        covered, ties = covered + (low <= 3 <= high), ties + rounds.are_tied(ours / 3, theirs)
    assert covered / DRAWS == ties / DRAWS == pytest.approx(0.95, abs=0.015)
