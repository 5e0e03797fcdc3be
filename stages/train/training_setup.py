"""Everything that is decided before the first step. `train`, `bench-train` and `profile` share it."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from pipeline import events, formatting
from pipeline.bundle import image_lists
from pipeline.bundle.manifest import Manifest
from pipeline.bundle.splits import TrainingSplits, for_training
from pipeline.bundle.store import Bundle
from pipeline.bundle.targets import renumber
from pipeline.data import screening
from pipeline.data.dataset import ALL_SPLIT, Dataset, DatasetSplits
from pipeline.data.labels import Labels
from pipeline.errors import BadInput
from pipeline.images.reading import find_images, is_image_name
from pipeline.measure.tagging import DEFAULT_THRESHOLD
from pipeline.models import blocks, heads
from pipeline.models.graph_classifier import GraphClassifier
from pipeline.models.zoo import registry
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.tasks.base import LabellingTask, TrainingTask
from pipeline.tasks.registry import head_task, training_task_class
from pipeline.training import optimizers
from pipeline.training.loop import AugmentBatch, LabelledFeed, StepOptions, Trainer
from pipeline.training.settings import ALL, TrainSettings
from stages.common.options import AUTO
from stages.train import defaults, feeding, model_init
from stages.train.backbone_choice import Trial
from stages.train.model_init import ModelInit
from stages.train.options import TrainOptions

_MAX_PIXELS_FOR_GRAPH = 128 * 64 * 64
# A graph replays one path through a model. The user's own may choose its path in Python, step by step.
_FAMILIES_WITHOUT_BRANCHES = ("cifar_resnet", "timm/", "torchvision/")


@dataclass(frozen=True)
class TrainingSetup:
    options: TrainOptions
    """The user's options, with the default model filled in if they name none."""
    init: ModelInit
    task: TrainingTask
    manifest: Manifest
    splits: TrainingSplits
    settings: TrainSettings
    feed: str
    threads: int
    trials: list[Trial]
    """What --pretrained auto measured."""

    @property
    def model(self) -> nn.Module:
        return self.init.model

    def open_feeds(self, group: ProcessGroup) -> tuple[LabelledFeed, LabelledFeed]:
        """Return the training feed and the validation feed."""
        return feeding.open_for_rank(
            self.feed, self.splits, self.manifest, self.settings, group, workers=self.options.workers
        )

    def head_task(self, training: LabelledFeed) -> LabellingTask:
        return head_task(self.manifest, training.targets if self.settings.balance else None)

    def create_trainer(
        self, training: LabelledFeed, group: ProcessGroup, step_options: StepOptions | None = None
    ) -> Trainer:
        if step_options is None:  # a benchmark or a profile must see each phase, so it gets no graph
            step_options = StepOptions(cuda_graph=self._gains_from_cuda_graph(group))
        step_options = replace(step_options, compiled=bool(self.options.compile))
        return Trainer(
            self.model,
            training,
            self.settings,
            group,
            task=self.task,
            step_options=step_options,
            augment_batch=self._batch_augmenter(group.device),
            lr_scales=self._lr_scales(),
        )

    def _gains_from_cuda_graph(self, group: ProcessGroup) -> bool:
        """Whether launching kernels takes longer than running them, and every step launches the same ones."""
        settings = self.settings
        if group.device.type != "cuda" or group.is_distributed or settings.deterministic:
            return False
        if settings.accumulate > 1 or not settings.epochs:  # a replay overwrites the last one's gradients
            return False
        is_small = settings.batch_size * math.prod(self.manifest.preprocess.size) <= _MAX_PIXELS_FOR_GRAPH
        return is_small and self.manifest.architecture.name.startswith(_FAMILIES_WITHOUT_BRANCHES)

    def _batch_augmenter(self, device: torch.device) -> AugmentBatch | None:
        if not self.settings.batch_augment:
            return None
        from pipeline.training.batch_augmentation import BatchAugmenter  # torchvision is slow to import

        classes = self.manifest.architecture.classes
        return BatchAugmenter(self.settings, self.manifest.preprocess, classes, device)

    def _lr_scales(self) -> dict[str, float]:
        if self.settings.layer_decay == 1:
            return {}
        head = heads.new_layers(self.model, self.manifest.architecture)
        block_numbers = blocks.block_numbers(self.model, head)
        return optimizers.layer_scales(block_numbers, self.settings.layer_decay, has_head=bool(head))


def prepare(options: TrainOptions, data: DatasetSplits, group: ProcessGroup) -> TrainingSetup:
    """Split the data, build the model, and fill in every setting that the user left out."""
    splits, labels = _split_data(data, options, needs_labels=training_task_class(options.arch).needs_labels)
    is_multi_label = labels is not None and splits.training.is_multi_label
    task_class = training_task_class(options.arch, is_multi_label=is_multi_label)

    trials = []
    if options.pretrained == AUTO and labels:
        trials = group.run_on_rank0(partial(_search_backbones, options, splits.training, labels, group))
        chosen = next(trial for trial in trials if trial.chosen)
        options = options.with_backbone(chosen.backbone, chosen.size)
    if not options.resume_from:
        options = defaults.with_default_model(options, splits.training)
    torch.manual_seed(options.given_settings.get("seed", 0))
    init = model_init.create(options, splits.training, labels, group)
    manifest = replace(init.manifest, data=data.source, columns=data.columns)
    if is_multi_label:
        manifest = _as_multi_label(manifest)
    elif manifest.tag_thresholds:
        raise BadInput(f"This run is multi-label, and {data.source} is not. Leave out --no-multi-label.")
    registry.require_fit(init.model, manifest.architecture, manifest.preprocess)

    facts = defaults.RunFacts(
        model=init.model,
        architecture=manifest.architecture,
        size=manifest.preprocess.size,
        images=splits.training,
        mirror=data.mirror,
        fine_tunes=init.fine_tunes,
        is_pretrained=bool(manifest.source),
        prefers_frozen=bool(trials) or isinstance(init.model, GraphClassifier),
    )
    # The user's settings win over a checkpoint's, and those over the task's.
    overrides = {**task_class.default_settings, **init.settings, **options.given_settings}
    settings = defaults.settings(options, facts, group, overrides)
    if settings.freeze:
        frozen_blocks = None if settings.freeze == ALL else int(settings.freeze)
        blocks.freeze(init.model, heads.new_layers(init.model, manifest.architecture), frozen_blocks)

    targets = renumber(splits.training, manifest.labels) if manifest.labels else None
    task = task_class.for_training(
        manifest, label_smoothing=settings.label_smoothing, balanced_on=targets if settings.balance else None
    )
    is_untrained = not (manifest.source or init.checkpoint or options.module)
    if is_untrained and targets is not None and (bias := task.initial_bias(targets)) is not None:
        heads.set_bias(init.model, manifest.architecture, torch.from_numpy(bias))

    return TrainingSetup(
        options=options,
        init=init,
        task=task,
        manifest=manifest,
        splits=splits,
        settings=settings,
        feed=feeding.choose(options.feed, splits, manifest, settings, group),
        threads=options.threads or defaults.threads(facts, settings.batch_size, group.dist.local_world_size),
        trials=trials,
    )


def _as_multi_label(manifest: Manifest) -> Manifest:
    """The first validation chooses the thresholds."""
    if manifest.training and not manifest.tag_thresholds:
        raise BadInput("This run gives each image one label, and the data now has several. Start a new run.")
    thresholds = manifest.tag_thresholds or [DEFAULT_THRESHOLD] * manifest.architecture.classes
    return replace(manifest, tag_thresholds=thresholds, columns=replace(manifest.columns, multi_label=True))


def _search_backbones(
    options: TrainOptions, images: Dataset, labels: Labels, group: ProcessGroup
) -> list[Trial]:
    from stages.train import backbone_search  # it imports ONNX, which other runs do not need

    return backbone_search.search(options, images, labels, group.device)


def _split_data(
    data: DatasetSplits, options: TrainOptions, *, needs_labels: bool
) -> tuple[TrainingSplits, Labels | None]:
    """Return the training and validation sets, cut to --limit, and the labels if the task has any."""
    if options.resumed_bundle and not _was_split_by_group(options.resumed_bundle):
        data = data.map(lambda images: replace(images, groups=None))
    if needs_labels:
        splits = _alike(for_training(data))
        labels = data.labels(_training_classes(splits))
    else:
        # Class folders are split as usual, so that a later classifier's test images are held out here too.
        splits = for_training(_with_loose_images(data, skip_bad=options.skip_bad), needs_labels=False)
        labels = None
    training = splits.training.sample(options.limit)
    validation = splits.validation.sample(options.limit)
    return TrainingSplits(training, validation, splits.is_held_out), labels


def _alike(splits: TrainingSplits) -> TrainingSplits:
    """If either set is multi-label, both are, though one may have a single tag on every image."""
    if splits.training.is_multi_label == splits.validation.is_multi_label:
        return splits
    training = splits.training.as_multi_label()
    return TrainingSplits(training, splits.validation.as_multi_label(), splits.is_held_out)


def _was_split_by_group(bundle_path: Path) -> bool:
    """A run that an older release started keeps its splits, which ignore groups."""
    return "grouped" in image_lists.settings_of(Bundle(bundle_path), image_lists.TRAINING)


def _training_classes(splits: TrainingSplits) -> tuple[str, ...]:
    """Return the classes that have training images. There must be two, and no others in validation."""
    training = splits.training
    classes = _classes_in(training)
    untrained = sorted(set(_classes_in(splits.validation)) - set(classes))
    if untrained:
        raise BadInput(
            f"The class '{untrained[0]}' has no images to train on in {training.source}. "
            "Add some, or remove the class."
        )
    if training.is_multi_label:
        _check_tags(splits, classes)
    if len(classes) < 2:
        raise BadInput(f"{training.describe()} has one class. Put its images in a folder for each class.")
    return classes


def _check_tags(splits: TrainingSplits, tags: tuple[str, ...]) -> None:
    training = splits.training
    if len(tags) < 2:
        raise BadInput(
            f"{training.describe()} has under two tags. For one, give the other images a class such as "
            "'none', and leave out --multi-label."
        )
    if not _classes_in(splits.validation):
        raise BadInput(f"No validation image of {training.source} has a tag. Add more tagged images.")
    unused = [tag for tag in training.classes if tag not in tags]
    if unused:
        events.warn(f"The model leaves out {formatting.some_of(unused)}, which no training image has.")


def _classes_in(images: Dataset) -> tuple[str, ...]:
    return tuple(images.classes[index] for index in images.classes_with_images())


def _with_loose_images(data: DatasetSplits, *, skip_bad: bool) -> DatasetSplits:
    """If a folder has images outside any class folder, return all its images as one unlabelled set."""
    root = Path(data.source)
    is_unsplit_folder = list(data.readers) == [ALL_SPLIT] and root.is_dir()
    if not is_unsplit_folder or not any(is_image_name(path.name) for path in root.iterdir()):
        return data
    images = Dataset(data.source, ALL_SPLIT, find_images(root))
    return DatasetSplits(data.source, {ALL_SPLIT: lambda: screening.readable(images) if skip_bad else images})
