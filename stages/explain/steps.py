"""From the reference to a row, changing one thing at a time."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from pipeline import events
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import Dataset, Indices
from pipeline.engines.base import RunConfig
from pipeline.engines.registry import ENGINES
from pipeline.engines.streams import Streams
from pipeline.errors import BadInput, PipeError
from pipeline.feeds.registry import open_feed
from pipeline.images.preprocessing import Floats, Preprocess
from pipeline.measure.accuracy import NO_LABEL, log_softmax, require_finite
from pipeline.measure.paired import ALPHA, PairedCounts
from pipeline.onnx_io.contract import FP32, INPUT, OnnxVariant
from pipeline.onnx_io.ort_session import open_session
from pipeline.system.worker import Worker
from stages.common.artifacts import artifact_for
from stages.common.exporter import Exporter
from stages.explain.findings import Step

UNROUNDED = ("fp32", "tf32")
"""TF32 rounds only inside a GPU's products, so its cost shows in the engine's step."""
_BATCH = 8


def batches(
    preprocess: Preprocess, images: Dataset, count: int | None = None, feed: str = "pillow"
) -> Iterator[Floats]:
    opened = open_feed(feed, images, preprocess, _BATCH)
    return (np.asarray(batch.whole()) for batch in opened.batches(np.arange(len(images))[:count]))


def logits_of(path: Path, inputs: Iterator[Floats], *, simulate_int8: bool = False) -> Floats:
    session = open_session(path, simulate_int8=simulate_int8)
    return np.concatenate([session.run(None, {INPUT: images})[0] for images in inputs])


def kept_in_fp32(exporter: Exporter, config: RunConfig) -> list[str]:
    has_file = config.precision == "fp16" and ENGINES[config.engine].reads != "weights"
    return exporter.kept_in_fp32() if has_file else []


def already_in_float(exporter: Exporter, config: RunConfig) -> list[str]:
    if config.precision != "int8":
        return kept_in_fp32(exporter, config)
    made = exporter.onnx(OnnxVariant.of("int8", ENGINES[config.engine].target))
    return list(made.details["int8"]["recipe"]["keep_float"])


def walk(
    exporter: Exporter, config: RunConfig, feed: str, images: Dataset, targets: Indices | None
) -> tuple[list[Step], Floats]:
    """The steps, and the fp32 file's logits on the reference's pixels."""
    bundle, preprocess = exporter.bundle, exporter.bundle.preprocess

    def on_engine(config: RunConfig, feed: str) -> Floats:
        with Worker(_Runner) as worker:
            artifact = artifact_for(exporter, config).path
            return np.asarray(worker.call("logits", bundle.path, config, artifact, feed, images))

    def in_exact_arithmetic() -> Floats:
        """Rounded where the file says, with nothing of any engine's own."""
        inputs = batches(preprocess, images, feed=feed)
        if config.precision == "int8":
            made = exporter.onnx(OnnxVariant.of("int8", ENGINES[config.engine].target))
            return logits_of(made.path, inputs, simulate_int8=True)
        if bundle.manifest.architecture.is_graph:
            raise PipeError("This model has no modules to round one by one, so the next step holds both.")
        from stages.explain import half_precision

        return half_precision.logits(bundle, config.precision, kept_in_fp32(exporter, config), inputs)

    events.begin("Running the reference")
    engine = bundle.manifest.reference_engine
    last = on_engine(RunConfig(engine, ENGINES[engine].best_device(), "fp32", _BATCH), "pillow")
    require_finite(last)
    fp32 = exporter.onnx(FP32).path
    baseline = logits_of(fp32, batches(preprocess, images))
    plan: list[tuple[str, str, Callable[[], Floats]]] = [
        ("export", "PyTorch to ONNX", lambda: baseline),
        ("feed", f"pillow to {feed}", lambda: logits_of(fp32, batches(preprocess, images, feed=feed))),
        ("precision", f"fp32 to {config.precision}", in_exact_arithmetic),
        (
            "engine",
            f"exact arithmetic to {config.engine} on {config.device}",
            lambda: on_engine(config, feed),
        ),
    ]
    unchanged = {
        "export": engine == "ort",
        "feed": feed == "pillow",
        "precision": config.precision in UNROUNDED,
    }
    found = [Step("reference", f"{engine} in fp32, fed by pillow", _top1(last, targets))]
    for name, change, run in plan:
        events.begin(f"Changing the {name}")
        try:
            logits = last if unchanged.get(name) else run()
        except BadInput:
            raise
        except PipeError as error:
            found.append(Step(name, change, reason=str(error)))
            continue
        found.append(_step(name, "no change" if unchanged.get(name) else change, last, logits, targets))
        last = logits
    return found, baseline


def _labels(logits: Floats) -> Indices:
    return np.where(np.isfinite(logits).all(axis=1), logits.argmax(axis=1), NO_LABEL)


def _top1(logits: Floats, targets: Indices | None) -> float | None:
    return None if targets is None else float(np.mean(_labels(logits) == targets))


def _step(name: str, change: str, before: Floats, after: Floats, targets: Indices | None) -> Step:
    old, new = _labels(before), _labels(after)
    finite = (old != NO_LABEL) & (new != NO_LABEL)
    expected, actual = log_softmax(before[finite]), log_softmax(after[finite])
    pairs = None if targets is None else PairedCounts.of(old == targets, new == targets)
    return Step(
        name,
        change,
        _top1(after, targets),
        pairs.difference if pairs else None,
        bool(pairs and pairs.mcnemar() <= ALPHA),
        int((old != new).sum()),
        max(float((np.exp(expected) * (expected - actual)).sum() / max(finite.sum(), 1)), 0),
        int(((old != NO_LABEL) & (new == NO_LABEL)).sum()),
    )


class _Runner:
    def logits(self, path: Path, config: RunConfig, artifact: Path, feed: str, images: Dataset) -> Floats:
        streams = Streams(config, Bundle(path), artifact)
        opened = streams.feed(feed, images)
        return streams.logits(events.track(opened.batches(), f"Running {config}", len(opened)))
