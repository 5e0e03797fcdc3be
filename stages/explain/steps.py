"""From the reference to a row, changing one thing at a time."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from pipeline import events
from pipeline.data.dataset import Dataset, Indices
from pipeline.engines.base import RunConfig
from pipeline.engines.registry import ENGINES
from pipeline.errors import PipeError, attempt
from pipeline.feeds.registry import open_feed
from pipeline.images.preprocessing import Floats, Preprocess
from pipeline.measure.accuracy import NO_LABEL, mean_kl_divergence, require_finite, top_labels
from pipeline.measure.paired import ALPHA, PairedCounts
from pipeline.onnx_io.ort_session import open_session, run_batches
from pipeline.precisions.registry import PRECISIONS
from pipeline.precisions.variants import FP32_ONNX, OnnxVariant
from pipeline.runtime.session import EngineSession, SessionSpec, start_session
from stages.common.context import Context
from stages.explain.findings import Step

_BATCH = 8


def batches(
    preprocess: Preprocess, images: Dataset, count: int | None = None, feed: str = "pillow"
) -> Iterator[Floats]:
    opened = open_feed(feed, images, preprocess, _BATCH)
    return (np.asarray(batch.whole()) for batch in opened.batches(np.arange(len(images))[:count]))


def logits_of(path: Path, inputs: Iterator[Floats], *, simulate_int8: bool = False) -> Floats:
    return run_batches(open_session(path, simulate_int8=simulate_int8), inputs)


def can_be_simulated(precision: str) -> bool:
    """TF32 cannot: it rounds only inside a GPU's matrix products, so its cost shows in the engine's step."""
    record = PRECISIONS[precision]
    return bool(record.convert or record.torch_dtype)


def float_layers(context: Context, config: RunConfig) -> list[str]:
    """Return the layers that the configuration's file already leaves in fp32."""
    precision = PRECISIONS[config.precision]
    if precision.convert is None or ENGINES[config.engine].reads == "weights":
        return []
    variant = OnnxVariant.of(config.precision, ENGINES[config.engine].target)
    if precision.needs_calibration:
        return list(
            context.artifacts.onnx(variant).details[precision.name].get("recipe", {}).get("keep_float", [])
        )
    return list(context.options.keep_float(variant))


def walk(
    context: Context, config: RunConfig, feed: str, images: Dataset, targets: Indices | None
) -> tuple[list[Step], Floats]:
    """The steps, and the fp32 file's logits on the reference's pixels."""
    bundle, preprocess = context.bundle, context.bundle.preprocess

    def on_engine(config: RunConfig, feed: str) -> Floats:
        spec = SessionSpec(bundle.path, config, context.artifacts.for_config(config).path, feed, images)
        with start_session(spec) as worker:
            return worker.call(EngineSession.logits, activity=f"Running {config}")

    def in_exact_arithmetic() -> Floats:
        """Rounded where the file says, with nothing of any engine's own."""
        inputs = batches(preprocess, images, feed=feed)
        if PRECISIONS[config.precision].torch_dtype is None:
            made = context.artifacts.onnx(OnnxVariant.of(config.precision, ENGINES[config.engine].target))
            return logits_of(made.path, inputs, simulate_int8=True)
        if bundle.manifest.architecture.is_graph:
            raise PipeError("This model has no modules to round one by one, so the next step holds both.")
        from stages.explain import half_precision

        return half_precision.logits(bundle, config.precision, float_layers(context, config), inputs)

    events.begin("Running the reference")
    engine = bundle.manifest.reference_engine
    last = on_engine(RunConfig(engine, ENGINES[engine].best_device(), "fp32", _BATCH), "pillow")
    require_finite(last)
    fp32 = context.artifacts.onnx(FP32_ONNX).path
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
        "precision": not can_be_simulated(config.precision),
    }
    found = [Step("reference", f"{engine} in fp32, fed by pillow", _top1(last, targets))]
    for name, change, run in plan:
        events.begin(f"Changing the {name}")
        with attempt() as outcome:
            logits = last if unchanged.get(name) else run()
        if outcome.error:
            found.append(Step(name, change, reason=str(outcome.error)))
            continue
        found.append(_step(name, "no change" if unchanged.get(name) else change, last, logits, targets))
        last = logits
    return found, baseline


def _top1(logits: Floats, targets: Indices | None) -> float | None:
    return None if targets is None else float(np.mean(top_labels(logits) == targets))


def _step(name: str, change: str, before: Floats, after: Floats, targets: Indices | None) -> Step:
    old, new = top_labels(before), top_labels(after)
    finite = (old != NO_LABEL) & (new != NO_LABEL)
    pairs = None if targets is None else PairedCounts.of(old == targets, new == targets)
    return Step(
        name,
        change,
        _top1(after, targets),
        pairs.difference if pairs else None,
        bool(pairs and pairs.mcnemar() <= ALPHA),
        int((old != new).sum()),
        max(mean_kl_divergence(before[finite], after[finite]), 0),
        int(((old != NO_LABEL) & (new == NO_LABEL)).sum()),
    )
