"""`--pretrained auto`: times each backbone, scores its frozen features on a sample, and picks one."""

from dataclasses import replace

import numpy as np
import torch

from pipeline import events
from pipeline.data import holdout
from pipeline.data.dataset import Dataset, Targets, renumbered
from pipeline.data.labels import Labels
from pipeline.errors import BadInput, Unavailable
from pipeline.feeds.registry import open_feed
from pipeline.feeds.tensors import StreamingLoader
from pipeline.images.preprocessing import Floats
from pipeline.measure.tagging import DEFAULT_THRESHOLD
from pipeline.models import heads, layout
from pipeline.models.zoo import registry
from pipeline.models.zoo.pretrained import DownloadFailed
from pipeline.system import environment
from pipeline.tasks.base import LabellingTask
from pipeline.tasks.classification import ClassificationTask
from pipeline.tasks.multi_label import MultiLabelTask
from pipeline.training import linear_probe, runtime
from pipeline.training.logistic_regression import Examples, held_out_logits
from stages.train import backbone_choice, backbone_latency, backbone_list, defaults, model_init
from stages.train.backbone_choice import Trial
from stages.train.backbone_list import Candidate
from stages.train.model_init import ModelInit
from stages.train.options import TrainOptions

_IMAGES_PER_CLASS = 10
_MIN_SAMPLE = 400
_MAX_SAMPLE = 3000
_FOLDS = 5
_BATCH_SIZE = 16


def search(options: TrainOptions, images: Dataset, labels: Labels, device: torch.device) -> list[Trial]:
    """Return a trial for each candidate that could be had, with one of them chosen."""
    threads = options.threads or environment.default_threads()
    size = int(np.clip(_IMAGES_PER_CLASS * len(labels.names), _MIN_SAMPLE, _MAX_SAMPLE))
    sample = images.sample(size)
    inits = _load_all(options, sample, labels)
    timed_on = backbone_latency.timing_device(device)
    latencies = backbone_latency.measure(list(inits.values()), timed_on, threads)
    trials = [
        Trial(candidate.backbone, init.manifest.preprocess.size, latency.ms, latency.engine)
        for (candidate, init), latency in zip(inits.items(), latencies, strict=True)
    ]

    precision = options.given_settings.get("precision")
    task, targets = _task_and_targets(sample)
    logits = {}
    with runtime.prepared(threads, deterministic=False):
        for index, init in enumerate(inits.values()):
            if trials[index].latency_ms <= (options.max_latency_ms or np.inf):
                activity = f"Trying {trials[index].backbone} at {trials[index].size_text} pixels"
                features = frozen_features(init, sample, device, activity, precision)
                logits[index] = _cross_validated(features, sample, task, targets)
                trials[index] = _scored(trials[index], logits[index], task, targets)
    if not logits:
        fastest = min(trials, key=lambda trial: trial.latency_ms)
        raise BadInput(
            f"No backbone is within --max-latency {options.max_latency_ms:g}. The fastest is "
            f"{fastest.backbone} at {fastest.size_text} pixels, with {fastest.latency_ms:.1f} ms. Raise the "
            "limit, or give a smaller --size."
        )
    best = most_accurate(logits, task, targets)
    trials[best] = replace(trials[best], chosen=True)

    events.note(
        f"Latency for one image in fp32 on {timed_on}, and accuracy by cross-validation on "
        f"{len(sample):,} training images. Of those that tie within its noise, the lowest loss wins."
    )
    for line in backbone_choice.table(trials):
        events.note(line)
    return trials


def _load_all(options: TrainOptions, sample: Dataset, labels: Labels) -> dict[Candidate, ModelInit]:
    candidates = backbone_list.read(options.backbones, options.preprocess.size)
    inits = {}
    passed_over = set()
    for candidate in events.track(candidates, "Loading backbones", len(candidates)):
        if candidate.backbone in passed_over:
            continue
        try:
            with events.silenced():  # the winner's notes come when it is loaded to be trained
                init = model_init.create_new(options.with_backbone(*candidate), sample, labels)
        except (DownloadFailed, Unavailable) as error:
            events.note(f"Passing over {candidate.backbone}. {error}")
            passed_over.add(candidate.backbone)
            continue
        if init.manifest.architecture.is_onnx:
            raise BadInput(
                f"{candidate.backbone} is an ONNX model. Give it as --pretrained, not in --backbones."
            )
        registry.require_fit(init.model, init.manifest.architecture, init.manifest.preprocess)
        inits[candidate] = init
    if not inits:
        raise BadInput(
            "None of the backbones could be had. Check the network, or name local ones in --backbones."
        )
    return inits


def frozen_features(
    init: ModelInit, images: Dataset, device: torch.device, activity: str, precision: str | None = None
) -> torch.Tensor:
    """Return what the model's head would read, as one vector for each image."""
    model = init.model
    layout.to_channels_last(model, device)
    feed = StreamingLoader(open_feed("pillow", images, init.manifest.preprocess, _BATCH_SIZE), device)
    head = heads.head_of(model, init.manifest.architecture)
    with runtime.autocast(device, precision or defaults.precision_for_features(model, device)):
        inputs = linear_probe.head_inputs(
            model, head, feed.tensors(np.arange(len(images))), activity, len(images)
        )
    model.cpu()
    return torch.cat(list(inputs.values()), dim=1)


def _task_and_targets(sample: Dataset) -> tuple[LabellingTask, Targets]:
    """Only the classes that the sample has are numbered."""
    assert sample.targets is not None
    present = list(sample.classes_with_images())
    new_numbers = np.full(len(sample.classes), -1, np.int64)
    new_numbers[present] = np.arange(len(present))
    targets = renumbered(sample.targets, new_numbers, len(present))
    if sample.is_multi_label:
        return MultiLabelTask([DEFAULT_THRESHOLD] * len(present)), targets
    return ClassificationTask(), targets


def _cross_validated(
    features: torch.Tensor, sample: Dataset, task: LabellingTask, targets: Targets
) -> Floats:
    examples = Examples(features, torch.from_numpy(targets), torch.ones(len(sample)), task.image_losses)
    folds = torch.from_numpy(holdout.folds(sample, _FOLDS))
    return held_out_logits(examples, folds, len(sample.classes_with_images())).numpy()


def _scored(trial: Trial, logits: Floats, task: LabellingTask, targets: Targets) -> Trial:
    top1, mean_ap = task.as_top1_and_map(task.accuracy(logits, targets))
    return replace(trial, top1=top1, map=mean_ap, loss=float(task.cross_entropies(logits, targets).mean()))


def most_accurate(logits: dict[int, Floats], task: LabellingTask, targets: Targets) -> int:
    """Return the best one's key. Where accuracy is within the sample's noise, the steadier loss decides."""
    leader = max(logits.values(), key=lambda each: task.accuracy(each, targets))
    tied = [key for key in logits if not task.paired(leader, logits[key], targets).differs()]
    return min(tied, key=lambda key: task.cross_entropies(logits[key], targets).mean())
