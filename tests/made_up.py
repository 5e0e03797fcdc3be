"""Results with a known truth."""

from dataclasses import replace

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


def row(name, labels, rate, batch_size=32, noise=0.02, seed=0, pace=1.0, feed="pillow", device=CPU, **config):
    """A timed row. `name` is an engine and a precision, and `pace` is the machine's own speed."""
    engine, precision = name.split()
    timed = Row.of(RunConfig(engine, device, precision, batch_size, **config), feed)
    rates = pace * rate * np.exp(np.random.default_rng([seed, int(rate)]).normal(0, noise, 10))
    durations = np.repeat(batch_size / rates, 10)
    return replace(
        timed,
        options={"streams": timed.streams, "input_type": timed.input_type},
        hardware="CPU",
        artifact={"path": f"/bundle/onnx/{precision}.onnx", "sha256": "0", "bytes": 10**6},
        top_labels=labels.tolist(),
        images=len(labels),
        timed_batches=len(durations),
        images_per_s=rates.mean(),
        fed_images_per_s=0.8 * rates.mean(),
        feed_wait_share=0.1,
        latency_ms=clock.percentiles_ms(durations),
        latency_samples_ms=clock.samples_ms(durations, 200),
        rounds={
            "images_per_s": rates.tolist(),
            "fed_images_per_s": (0.8 * rates).tolist(),
            "machine_pace": [pace] * 10,
        },
    )


def result(targets, *rows, names=None, strict=False, labelled=True):
    """A judged result, whose reference is the first row."""
    data = {
        "source": "made up",
        "split": "val",
        "images": len(targets),
        "labelled": labelled,
        "fingerprint": "f",
        "labels": names,
        "targets": targets.tolist() if labelled else None,
        "changed": [],
    }
    for scored in rows:
        has_top1 = labelled and scored.top_labels
        scored.top1 = float(np.mean(targets == scored.top_labels)) if has_top1 else None
    judged = Result(
        command="bench",
        bundle="/bundle",
        created="2026-01-01T00:00",
        environment=environment.describe(),
        data=data,
        reference=rows[0].id,
        rows=list(rows),
        notes=[],
        strict=strict,
    )
    verdict.compare_with_reference(judged)
    judged.ship = recommendation.recommend(judged)
    return judged
