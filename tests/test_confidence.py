"""The threshold's statistics, against models whose true accuracy is known."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn.metrics import precision_recall_fscore_support

from pipeline.measure import confidence, reliability
from pipeline.measure.accuracy import NO_LABEL
from pipeline.measure.per_class import scores_by_class
from stages.report.summary import wilson_interval

GRID = np.linspace(0.5, 1, 2001)[:-1]
# For each confidence of the grid, the chance that the answer is right.
MODELS = {
    "calibrated": GRID,
    "overconfident": GRID**3,
    "wrong labels": 0.97 * GRID,
    "just short everywhere": np.full_like(GRID, 0.9499),
    "worst where surest": np.where(GRID > 0.995, 0.9, 0.96),
}
SHARES = GRID**20 / (GRID**20).sum()


def trials(model, images, min_accuracy, count):
    """Yield the true accuracy and coverage of each threshold that is found."""
    random = np.random.default_rng(0)
    for _ in range(count):
        drawn = random.choice(len(GRID), images, p=SHARES)
        is_right = random.random(images) < MODELS[model][drawn]
        lowest = confidence.lowest_threshold(GRID[drawn], is_right, min_accuracy)
        if isinstance(lowest, float):
            accepted = lowest <= GRID
            yield np.average(MODELS[model][accepted], weights=SHARES[accepted]), SHARES[accepted].sum()


@pytest.mark.parametrize("images", [150, 1500])
@pytest.mark.parametrize("model", MODELS)
def test_the_promise_is_kept_95_times_in_100(model, images):
    broken = sum(accuracy < 0.95 for accuracy, _ in trials(model, images, 0.95, 400))
    assert stats.binomtest(int(broken), 400, 0.05, alternative="greater").pvalue > 0.05


def test_it_gives_away_little():
    coverages = [coverage for _, coverage in trials("calibrated", 3000, 0.975, 50)]
    accuracies = np.cumsum((SHARES * GRID)[::-1]) / np.cumsum(SHARES[::-1])
    shares = np.cumsum(SHARES[::-1])
    three_standard_errors = 3 * np.sqrt(0.025 * 0.975 / 2000)  # about 2,000 images are accepted
    assert len(coverages) >= 48
    assert np.median(coverages) > shares[accuracies >= 0.975 + three_standard_errors][-1]


def test_149_right_answers_show_98_percent_and_one_mistake_among_them_does_not():
    assert confidence.images_needed(0.98) == 149
    confidences = np.linspace(1, 0.9, 149)
    is_right = np.ones(149, bool)
    assert confidence.lowest_threshold(confidences, is_right, 0.98) == 0.9
    is_right[70] = False
    assert confidence.lowest_threshold(confidences, is_right, 0.98) == (149, 1)


def test_a_threshold_never_splits_equal_confidences():
    is_right = np.arange(400) < 300
    assert confidence.lowest_threshold(np.ones(400), is_right, 0.9) == (400, 100)


@pytest.mark.parametrize("temperature", [0.4, 1, 3])
def test_the_temperature_is_recovered(temperature):
    random = np.random.default_rng(0)
    logits = np.float32(2 * random.normal(size=(5000, 6)))
    targets = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    assert confidence.fit_temperature(logits * temperature, targets) == pytest.approx(temperature, rel=0.05)


def test_a_set_with_no_mistake_leaves_room_for_doubt():
    logits = np.float32([[4, 0]] * 98)
    temperature = confidence.fit_temperature(logits, np.zeros(98, int))
    assert special.expit(4 / temperature) == pytest.approx(0.99, abs=1e-3)


def test_only_a_clear_shortfall_refutes_a_threshold():
    assert [confidence.is_refuted(500, wrong, 0.98) for wrong in (0, 12, 15, 16)] == [
        False,
        False,
        False,
        True,
    ]


def test_the_curves():
    confidences = np.linspace(0.01, 1, 100)
    is_right = confidences > 0.405
    assert [accuracy for _, accuracy in reliability.by_confidence(confidences, is_right)] == [0, 0, 1, 1, 1]
    curve = dict(reliability.by_coverage(confidences, is_right, images=200))
    assert (curve[0.3], curve[0.4], curve[0.5]) == (1, 0.75, 0.6)


@pytest.mark.parametrize("seed", range(5))
def test_the_scores_of_each_class_are_scikit_learns(seed):
    random = np.random.default_rng(seed)
    targets = random.choice([0, 1, 2, 5], 60)
    predictions = np.where(random.random(60) < 0.6, targets, random.choice([NO_LABEL, 0, 1, 3], 60))
    predictions[predictions == 5] = 7  # a class that is never predicted, and two that have no image
    scores = scores_by_class(targets, predictions)
    assert list(scores) == sorted({*targets, *predictions} - {NO_LABEL})
    *ratios, images = precision_recall_fscore_support(
        targets, predictions, labels=list(scores), zero_division=0
    )
    np.testing.assert_allclose(list(scores.values()), np.transpose([images, *ratios]))


@pytest.mark.parametrize(("right", "images"), [(0, 10), (712, 736), (50, 50)])
def test_the_interval_of_the_summary_is_scipys(right, images):
    expected = stats.binomtest(right, images).proportion_ci(method="wilson")
    assert wilson_interval(right / images, images) == pytest.approx(tuple(expected), abs=1e-9)
