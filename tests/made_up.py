"""Results with a known truth."""

import numpy as np

from pipeline.engines.base import RunConfig
from pipeline.measure import clock
from pipeline.results import recommendation, verdict
from pipeline.results.records import Result, Row
from pipeline.system import environment
from pipeline.system.devices import CPU


def truth(images=10_000, classes=10):
    """The targets, and the labels of a reference that gets nine in ten right."""
    random = np.random.default_rng(0)
    targets = np.arange(images) % classes
    return targets, np.where(random.random(images) < 0.9, targets, (targets + 1) % classes)


def spoiled(labels, share, seed=1):
    return np.where(
        np.random.default_rng(seed).random(len(labels)) < share, (labels + 1) % (labels.max() + 1), labels
    )


def row(name, labels, rate, batch_size=32, noise=0.02, seed=0, pace=1.0):
    engine, precision = name.split()
    made = Row.of(RunConfig(engine, CPU, precision, batch_size), "pillow")
    rates = pace * rate * np.exp(np.random.default_rng([seed, int(rate)]).normal(0, noise, 10))
    durations = np.repeat(batch_size / rates, 10)
    made.options, made.hardware = {"streams": 1, "input_type": "float32"}, "CPU"
    made.artifact = {"path": f"/bundle/onnx/{precision}.onnx", "sha256": "0", "bytes": 10**6}
    made.top_labels, made.images, made.timed_batches = labels.tolist(), len(labels), len(durations)
    made.images_per_s, made.fed_images_per_s, made.feed_wait_share = rates.mean(), 0.8 * rates.mean(), 0.1
    made.latency_ms, made.latency_samples_ms = (
        clock.percentiles_ms(durations),
        clock.samples_ms(durations, 200),
    )
    made.rounds = {
        "images_per_s": rates.tolist(),
        "fed_images_per_s": (0.8 * rates).tolist(),
        "machine_pace": [pace] * 10,
    }
    return made


def result(targets, *rows, names=None, strict=False, labelled=True):
    data = {
        "source": "made up",
        "split": "val",
        "images": len(targets),
        "labelled": labelled,
        "fingerprint": "f",
    }
    data |= {"labels": names, "targets": targets.tolist() if labelled else None, "changed": []}
    for each in rows:
        each.top1 = float(np.mean(targets == each.top_labels)) if labelled and each.top_labels else None
    made = Result(
        "bench", "/bundle", "2026-01-01T00:00", environment.describe(), data, rows[0].id, list(rows), []
    )
    made.strict = strict
    verdict.judge(made)
    made.ship = recommendation.recommend(made)
    return made
