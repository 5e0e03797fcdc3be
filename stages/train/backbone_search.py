"""`--pretrained auto`: times each backbone, scores its frozen features on a sample, and picks one."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline import events
from pipeline.convert.to_onnx import to_onnx
from pipeline.data import holdout
from pipeline.data.dataset import Dataset
from pipeline.data.labels import Labels
from pipeline.errors import BadInput, Unavailable
from pipeline.feeds.registry import open_feed
from pipeline.feeds.tensors import StreamingLoader
from pipeline.measure import clock
from pipeline.measure.interleave import interleaved
from pipeline.models import heads, layout
from pipeline.models.zoo import registry
from pipeline.models.zoo.pretrained import DownloadFailed
from pipeline.onnx_io import ort_session
from pipeline.system import environment
from pipeline.system.devices import CPU, Device
from pipeline.training import linear_probe, runtime
from pipeline.training.logistic_regression import Examples, held_out_logits
from stages.train import backbone_choice, backbone_list, defaults, model_init
from stages.train.backbone_choice import Trial
from stages.train.backbone_list import Candidate
from stages.train.model_init import ModelInit
from stages.train.options import TrainOptions

_IMAGES_PER_CLASS = 10
_MIN_SAMPLE = 400
_MAX_SAMPLE = 3000
_FOLDS = 5
_BATCH_SIZE = 16
_TIMING_ROUNDS = 5
_ROUND = clock.Duration(calls=4, seconds=0.1)


class _Score(NamedTuple):
    is_right: NDArray[np.bool_]
    loss: float


def search(options: TrainOptions, images: Dataset, labels: Labels, device: torch.device) -> list[Trial]:
    """Return a trial for each candidate that could be had, with one of them chosen."""
    threads = options.threads or environment.default_threads()
    size = int(np.clip(_IMAGES_PER_CLASS * len(labels.names), _MIN_SAMPLE, _MAX_SAMPLE))
    sample = images.sample(size)
    inits = _load_all(options, sample, labels)
    timed_on = _timing_device(device)
    trials = [
        Trial(candidate.backbone, init.manifest.preprocess.size, latency)
        for (candidate, init), latency in zip(
            inits.items(), _latencies_ms(inits, timed_on, threads), strict=True
        )
    ]

    precision = options.given_settings.get("precision")
    scores = {}
    with runtime.prepared(threads, deterministic=False):
        for index, init in enumerate(inits.values()):
            if trials[index].latency_ms <= (options.max_latency_ms or np.inf):
                score = scores[index] = _score(trials[index], init, sample, device, precision)
                trials[index] = replace(trials[index], top1=float(score.is_right.mean()), loss=score.loss)
    if not scores:
        fastest = min(trials, key=lambda trial: trial.latency_ms)
        raise BadInput(
            f"No backbone is within --max-latency {options.max_latency_ms:g}. The fastest is "
            f"{fastest.backbone} at {fastest.size_text} pixels, with {fastest.latency_ms:.1f} ms. Raise the "
            "limit, or give a smaller --size."
        )
    is_right, losses = zip(*scores.values(), strict=True)
    best = list(scores)[backbone_choice.most_accurate(list(is_right), list(losses))]
    trials[best] = replace(trials[best], chosen=True)

    events.note(
        f"Latency for one image in fp32 on ONNX Runtime ({timed_on}), and top-1 by cross-validation on "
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


def _timing_device(training_device: torch.device) -> Device:
    """Return the training device if ONNX Runtime starts on it, or else the CPU. The table says which."""
    device = Device(training_device.type, training_device.index or 0)
    return device if device == CPU or not ort_session.start_failure(device) else CPU


def _latencies_ms(inits: dict[Candidate, ModelInit], device: Device, threads: int) -> list[float]:
    sessions = {}
    for candidate, init in events.track(inits.items(), "Exporting backbones to time them", len(inits)):
        content = to_onnx(init.model, init.manifest.preprocess).SerializeToString()
        sessions[candidate] = ort_session.open_session(content, device, threads=threads, fixed_batch=1)
    durations: dict[Candidate, list[float]] = {candidate: [] for candidate in inits}
    for _, candidate in interleaved(list(inits), _TIMING_ROUNDS, "Timing backbones"):
        image = np.zeros((1, *inits[candidate].manifest.preprocess.shape), np.float32)
        run = partial(ort_session.run_batches, sessions[candidate], [image])
        durations[candidate] += clock.time_calls(run, _ROUND)[1:]  # the first call refills the caches
    return [clock.percentiles_ms(seconds)["p50"] for seconds in durations.values()]


def _score(
    trial: Trial, init: ModelInit, sample: Dataset, device: torch.device, precision: str | None
) -> _Score:
    assert sample.targets is not None
    model = init.model
    layout.to_channels_last(model, device)
    feed = StreamingLoader(open_feed("pillow", sample, init.manifest.preprocess, _BATCH_SIZE), device)
    head = heads.head_of(model, init.manifest.architecture)
    activity = f"Trying {trial.backbone} at {trial.size_text} pixels"
    with runtime.autocast(device, precision or defaults.precision_for_features(model, device)):
        inputs = linear_probe.head_inputs(
            model, head, feed.tensors(np.arange(len(sample))), activity, len(sample)
        )
    model.cpu()

    classes, targets = torch.from_numpy(sample.targets).unique(return_inverse=True)
    examples = Examples(torch.cat(list(inputs.values()), dim=1), targets, torch.ones(len(sample)))
    logits = held_out_logits(examples, torch.from_numpy(holdout.folds(sample, _FOLDS)), len(classes))
    loss = torch.nn.functional.cross_entropy(logits, targets)
    return _Score((logits.argmax(1) == targets).numpy(), float(loss))
