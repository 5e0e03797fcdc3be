import numpy as np
import pytest

from pipeline.measure.accuracy import log_softmax
from pipeline.measure.budget import AccuracyEstimator


def model(images, seed=0):
    """Logits, and labels drawn from their own probabilities."""
    random = np.random.default_rng(seed)
    logits = (4 * random.normal(size=(images, 10))).astype(np.float32)
    return logits, (log_softmax(logits) + random.gumbel(size=logits.shape)).argmax(axis=1)


def disturbed(logits, noise, seed=1):
    return logits + (noise * np.random.default_rng(seed).normal(size=logits.shape)).astype(np.float32)


def counted(logits, reference, targets):
    return np.sum(logits.argmax(1) == targets) / np.sum(reference.argmax(1) == targets)


@pytest.mark.parametrize("noise", [0.3, 1.0])
@pytest.mark.parametrize("scale", [0.2, 1, 5])
def test_the_estimate_is_the_true_share_however_sure_the_model_sounds(noise, scale):
    reference, targets = model(30_000)
    logits = disturbed(reference, noise)
    truth = np.exp(log_softmax(reference))[np.arange(30_000), logits.argmax(1)].sum()
    truth /= np.exp(log_softmax(reference)).max(axis=1).sum()
    assert AccuracyEstimator(reference * scale, targets)(logits * scale).kept == pytest.approx(
        truth, abs=0.002
    )


def test_it_is_far_steadier_than_counting_right_answers():
    estimates, counts = [], []
    for seed in range(60):
        reference, targets = model(300, seed)
        logits = disturbed(reference, 0.3, seed + 100)
        estimates.append(AccuracyEstimator(reference)(logits).kept)
        counts.append(counted(logits, reference, targets))
    assert np.std(estimates) < np.std(counts) / 4


def test_standings():
    reference, _ = model(500)
    judge = AccuracyEstimator(reference)
    assert judge(reference).to_json(1.0) == pytest.approx(
        {
            "images": 500,
            "divergence": 0,
            "agreement": 1,
            "kept": 1,
            "kept_at_most": 1,
            "keep_accuracy": 1,
            "standing": "met",
        }
    )
    near = judge(disturbed(reference, 1))
    budgets = near.kept - 1e-6, (near.kept + near.kept_at_most) / 2, near.kept_at_most + 1e-6
    assert list(map(near.standing, budgets)) == ["met", "unclear", "missed"]
    assert judge(np.full_like(reference, np.nan)).status(0.01) == "missed"


def test_labels_overrule_a_loss_that_the_probabilities_hide():
    reference = np.tile(np.array([[9, 0], [0.01, 0]], np.float32), (100, 1))
    logits = reference.copy()
    logits[1:40:2] = 0, 0.01
    targets = np.zeros(200, np.int64)
    targets[100:] = 1  # so that it is right no more often than its near ties suggest
    assert AccuracyEstimator(reference)(logits).status(0.99) == "met"
    assert AccuracyEstimator(reference, targets)(logits).status(0.99) == "missed"
