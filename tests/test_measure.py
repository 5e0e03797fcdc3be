import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from pipeline.errors import PipeError
from pipeline.measure import clock
from pipeline.measure.accuracy import Scorer


def score(logits, targets):
    scorer = Scorer(len(targets), targets)
    for indices in np.array_split(np.random.default_rng(0).permutation(len(targets)), 7):
        scorer.add(indices, logits[indices])
    return scorer.accuracy()


def test_accuracy_is_scikit_learns():
    random = np.random.default_rng(0)
    targets = random.choice(12, 500, p=np.arange(1, 13) / 78)
    logits = (random.normal(size=(500, 12)) + np.eye(12)[targets]).astype(np.float32)
    accuracy = score(logits, targets)
    assert accuracy.top1 == metrics.accuracy_score(targets, logits.argmax(1))
    assert accuracy.top5 == metrics.top_k_accuracy_score(targets, logits, k=5)
    assert accuracy.balanced_top1 == pytest.approx(metrics.balanced_accuracy_score(targets, logits.argmax(1)))
    assert accuracy.loss == pytest.approx(metrics.log_loss(targets, softmax(logits.astype(float), axis=1)))


def test_equal_logits_score_at_chance():
    accuracy = score(np.zeros((10, 10), np.float32), np.arange(10))
    assert (accuracy.top1, accuracy.top5) == (0.1, 0.5)


def test_top5_does_not_apply_to_five_classes():
    assert score(np.eye(5, dtype=np.float32)[np.arange(10) % 5], np.arange(10) % 5).top5 is None


@pytest.mark.parametrize("indices", [[0, 1], [0, 1, 2, 2]])
def test_an_image_missed_or_repeated_is_an_error(indices):
    scorer = Scorer(3, np.zeros(3, np.int64))
    scorer.add(np.array(indices), np.zeros((len(indices), 2), np.float32))
    with pytest.raises(PipeError, match="twice or not at all"):
        scorer.accuracy()


def test_an_image_whose_outputs_are_not_finite_is_wrong():
    scorer = Scorer(2, np.array([0, 1]))
    scorer.add(np.array([0, 1]), np.array([[np.nan, 0], [0, 1]], np.float32))
    assert (scorer.top_labels().tolist(), scorer.accuracy().top1) == ([-1, 1], 0.5)


@pytest.mark.parametrize(
    ("span", "calls"), [(clock.Duration(3), 3), (clock.Duration(1, 2.0), 8), (clock.Duration(0), 0)]
)
def test_the_loop_goes_on_until_both_calls_and_seconds_are_spent(monkeypatch, span, calls):
    ticks = []
    monkeypatch.setattr(clock.time, "perf_counter", lambda: sum(ticks))
    assert clock.time_calls(lambda: ticks.append(0.25), span) == [0.25] * calls


def test_percentiles_and_rate():
    assert clock.percentiles_ms(np.arange(101) / 1000) == pytest.approx({"p50": 50, "p90": 90, "p99": 99})
    assert clock.rate(32, [0.1, 0.3]) == 160
