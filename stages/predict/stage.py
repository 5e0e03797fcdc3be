"""`pipe predict`: the top labels of image files. On ONNX Runtime it never imports torch."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline import events, files
from pipeline.bundle import workspace
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import short_digest
from pipeline.data.sources import DIGITS
from pipeline.engines.base import RunConfig
from pipeline.engines.registry import ENGINES, require_supported
from pipeline.feeds.registry import FEEDS
from pipeline.results.tuning import Tuning
from pipeline.runtime.labeller import FileLabeller
from pipeline.runtime.spec import ModelSpec
from stages.common import compression_verdict, tunings
from stages.common.context import Context
from stages.common.options import RunOptions
from stages.common.ranks import SINGLE_PROCESS, Ranks
from stages.load import LoadOptions, load
from stages.predict import sharing
from stages.predict.answers import Answer, Extras
from stages.predict.heat_maps import HeatMaps
from stages.predict.image_paths import ImagePaths

DEFAULT_MODEL = "timm/resnet50.a1_in1k"
_FEW_IMAGES = 8
_NO_EXTRAS = Extras()


@dataclass(frozen=True)
class PredictConfig:
    config: RunConfig
    feed: str
    tuned: bool = False


def choose_bundle(path: Path | None) -> Bundle:
    if path is not None:
        return workspace.open_bundle(path, for_inference=True)
    newest = workspace.newest_bundle(lambda bundle: bundle.manifest.data != DIGITS)
    if newest:
        return workspace.writable(newest, for_inference=True)
    events.note(
        f"There is no bundle for photos here, so pipe is using {DEFAULT_MODEL}. To choose, add --bundle."
    )
    return load(DEFAULT_MODEL, LoadOptions())


def choose_config(
    context: Context, named: RunConfig | None, images: ImagePaths, ranks: Ranks = SINGLE_PROCESS
) -> PredictConfig:
    """Return what was named, or else the tuning if there are enough images to repay its start-up time."""

    def repays_startup(tuning: Tuning) -> bool:
        return images.count is None or images.count >= tuning.startup_s * tuning.fed_images_per_s

    feeds = context.data_options.feeds
    if named is None and not feeds:
        tuning = tunings.for_inference(context, suits=repays_startup)
        if tuning:
            advice = "" if tuning.config.precision == "fp32" else " For fp32, add --precision fp32."
            events.note(f"Using the tuned configuration, {tuning.config}.{advice}")
            return PredictConfig(ranks.share_of(tuning.config), tuning.feed, tuned=True)
    config = named or RunOptions().config()
    require_supported(config)
    if ENGINES[config.engine].reads != "plan":  # a smaller batch size would need a new TensorRT build
        batch_size = min(config.batch_size, images.at_least)
        config = replace(config, batch_size=batch_size, fast_start=images.at_least <= _FEW_IMAGES)
    # Pillow is the default: it starts at once, and gives the pixels that the model's authors used.
    return PredictConfig(ranks.with_own_threads(config), feeds[0] if feeds else "pillow")


def model_spec(context: Context, how: PredictConfig, extras: Extras = _NO_EXTRAS) -> ModelSpec:
    FEEDS[how.feed].require()
    compression_verdict.warn_if_lost(context.bundle)
    return context.model_spec(how.config, how.feed, with_features=extras.features)


def describe_run(spec: ModelSpec, top: int, extras: Extras) -> dict[str, Any]:
    """Return all that decides an image's answer, as JSON."""
    manifest = spec.bundle.manifest
    description = {
        "model": manifest.files[manifest.model_file].sha256,
        "file": files.sha256(spec.artifact) if ENGINES[spec.config.engine].reads == "onnx" else None,
        "labels": manifest.labels.names if manifest.labels else None,
        "preprocess": manifest.preprocess.to_json(),
        "threshold": manifest.threshold.details if manifest.threshold else None,
        "tag_thresholds": manifest.tag_thresholds,
        "min_margin": spec.second_stage.min_margin if spec.second_stage else None,
    }
    return {
        "model": short_digest(json.dumps(description).encode()),
        "engine": spec.config.engine,
        "precision": spec.config.precision,
        "feed": spec.feed,
        "top": top,
        "features": extras.features,
    }


def predict(
    spec: ModelSpec,
    images: ImagePaths,
    top: int = 5,
    extras: Extras = _NO_EXTRAS,
    workers: int | None = None,
    ranks: Ranks = SINGLE_PROCESS,
) -> Iterator[Answer]:
    """Yield one answer for each image, in order, as each batch finishes. Only rank 0 gets them."""
    if workers is None:
        workers = ranks.own_workers(spec.feed, spec.config.device)
    labeller = ranks.run_on_own(lambda: FileLabeller(spec, workers))
    heat_maps = HeatMaps(extras.heat_maps, spec.bundle.preprocess, labeller) if extras.heat_maps else None

    def label(paths: list[str]) -> Iterator[Answer]:
        for prediction, features in labeller.label(paths, top):
            picture = heat_maps.save(prediction.image) if heat_maps and not prediction.error else None
            yield Answer(prediction, features if extras.features else None, picture)

    yield from sharing.label_all(images, label, ranks)
