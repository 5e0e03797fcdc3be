"""`pipe explain`: where a row's accuracy went. It changes one thing at a time, then looks at layers."""

from dataclasses import dataclass, replace

from pipeline import events, formatting
from pipeline.bundle.targets import targets_for
from pipeline.data.dataset import Dataset
from pipeline.data.sources import FAKE
from pipeline.engines.base import RunConfig
from pipeline.engines.registry import ENGINES, require_supported
from pipeline.errors import BadInput
from pipeline.feeds.registry import FEEDS, default_feed
from pipeline.precisions.registry import PRECISIONS
from pipeline.precisions.variants import FP32_ONNX, OnnxVariant, all_variants
from pipeline.results import result_files
from pipeline.results.records import Row
from pipeline.system.devices import CPU
from stages.bench import evaluation_set
from stages.common.context import Context
from stages.explain import steps, suspects
from stages.explain.findings import Layer, Step, Suspect

DEFAULT_IMAGES = 500
_LAYER_IMAGES = 32
_NOTABLE = 1e-4  # a divergence under this is the noise of arithmetic


@dataclass(frozen=True)
class Explanation:
    row: str
    images: int
    cause: str | None
    """`preprocessing`, a step's name, or None if nothing was lost."""
    sentence: str
    remedy: str | None
    steps: list[Step]
    layers: list[Layer]
    suspects: list[Suspect]


def explain(context: Context, named: RunConfig | None) -> Explanation:
    bundle = context.bundle
    if context.data.test_set is None or context.data.test_set.source == FAKE:
        raise BadInput("Explaining needs real images, best with labels. Add --data FOLDER.")
    config, feed = (named, default_feed()) if named else _worst_row(context)
    feed = next(iter(context.data_options.feeds), feed)
    require_supported(config)
    FEEDS[feed].require()
    images = context.data.test_set
    if PRECISIONS[config.precision].needs_calibration:
        images = evaluation_set.without_calibration(images, context.calibration.digests())
    images = images.take(images.stratified_order()[: context.data_options.limit or DEFAULT_IMAGES])
    targets = targets_for(bundle, images)

    found, baseline = steps.walk(context, config, feed, images, targets)
    if targets is None:
        events.note("These images have no labels, so the preprocessing cannot be checked.")
    tried = (
        []
        if targets is None
        else suspects.examine(bundle, context.artifacts.onnx(FP32_ONNX).path, images, targets, baseline)
    )
    layers = _layers(context, config, images)
    return Explanation(
        Row.of(config, feed).id,
        len(images),
        *_conclude(context, config, found, layers, tried),
        found,
        layers,
        tried,
    )


def _worst_row(context: Context) -> tuple[RunConfig, str]:
    """The row of the newest result that agrees least with the reference; or else the narrowest file."""
    stored = result_files.newest_in(context.bundle)
    rows = [row for row in stored.result.ran if not stored.result.is_plain(row)] if stored else []
    if not rows:
        made = (
            form.precision for form in reversed(all_variants()) if form.file in context.bundle.manifest.files
        )
        return RunConfig("ort", CPU, next(made, "fp32")), default_feed()
    row = min(rows, key=lambda row: (row.verdict != "lost", row.agreement or 0, row.precision == "fp32"))
    events.note(f"Explaining {row.id}, the row of the newest result that is furthest from the reference.")
    return row.config, row.feed


def _layers(context: Context, config: RunConfig, images: Dataset) -> list[Layer]:
    if config.precision != "int8" and PRECISIONS[config.precision].torch_dtype is None:
        return []
    events.begin("Comparing layer by layer")
    batches = steps.batches(context.bundle.preprocess, images, _LAYER_IMAGES)
    if config.precision == "int8":
        from stages.explain import int8_layers

        form = OnnxVariant.of("int8", ENGINES[config.engine].target)
        return int8_layers.rank(
            context.artifacts.onnx(FP32_ONNX).path, context.artifacts.onnx(form).path, form.target, batches
        )
    if context.bundle.manifest.architecture.is_graph:
        return []
    from stages.explain import half_precision

    return half_precision.rank(context.bundle, config.precision, steps.float_layers(context, config), batches)


def _conclude(
    context: Context, config: RunConfig, found: list[Step], layers: list[Layer], tried: list[Suspect]
) -> tuple[str | None, str, str | None]:
    """The cause, a sentence about it, and what to type."""
    path = formatting.command(context.bundle.path)
    worst = max((step for step in found[1:] if step.divergence is not None), key=lambda step: step.harm())
    if worst.name == "engine" and layers and layers[0].fault:  # engines part ways on a file that is faulty
        worst = replace(worst, name="precision", change=f"fp32 to {config.precision}, as the engine runs it")
    guilty = next((suspect for suspect in tried if suspect.likely), None)
    if guilty and (guilty.top1 - (found[0].top1 or 0) >= -(worst.top1_change or 0) or not worst.significant):
        evidence = "as the model was published" if guilty.published else "which fits the labels better"
        return (
            "preprocessing",
            f"The preprocessing looks wrong ({guilty.name}): with {guilty.flags}, {evidence}, "
            f"top-1 goes from {found[0].top1:.2%} to {guilty.top1:.2%}.",
            f"Load the model again with {guilty.flags}",
        )
    if not worst.labels_changed and (worst.divergence or 0) < _NOTABLE:
        return None, "Nothing is lost: every step gives the reference's labels, and nearly its outputs.", None
    effect = f"changes {worst.labels_changed:,} label(s)"
    if worst.top1_change is not None:
        effect += f" and moves top-1 by {100 * worst.top1_change:+.2f} points"
        effect += "" if worst.significant else ", which is within the noise"
    sentence = f"The {worst.name} ({worst.change}) matters most: it {effect}."
    if worst.name == "precision" and layers:
        first, faulty = layers[0], [layer for layer in layers if layer.fault] or layers[:1]
        sentence += f" They part most at {first.name}{f', which {first.fault}' if first.fault else ''}."
        names = dict.fromkeys(name for layer in faulty for name in layer.keep_float)
        if PRECISIONS[config.precision].convert is None or ENGINES[config.engine].reads == "weights":
            return worst.name, sentence, "Use --precision fp32"
        flag = formatting.command(",".join([*steps.float_layers(context, config), *names]))
        return worst.name, sentence, f"pipe export {path} --precision {config.precision} --keep-float {flag}"
    remedies = {
        "feed": "Use --feed pillow, which gives the reference's very pixels",
        "export": "Try a newer torch and onnxscript, and then `pipe export --force`",
        "engine": "Use another --engine or --device",
    }
    return worst.name, sentence, remedies.get(worst.name)
