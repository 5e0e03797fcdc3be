"""The model that a run starts with: random, pretrained, or as a checkpoint left it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from pipeline import events
from pipeline.bundle import workspace
from pipeline.bundle.architecture import PATCHVAE
from pipeline.bundle.manifest import BEST, LAST, Manifest
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import Dataset
from pipeline.data.labels import Labels
from pipeline.errors import BadInput
from pipeline.images.deep_sample import DeepSample
from pipeline.models import heads, state_dicts, weights
from pipeline.models.checkpoints import checkpoint
from pipeline.models.graph_classifier import HEAD_KEYS, GraphClassifier
from pipeline.models.zoo import patchvae, registry
from pipeline.models.zoo.pretrained import Pretrained
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.training import checkpoints, imagenet_example
from pipeline.training.checkpoints import Checkpoint
from stages.train import defaults, graph_backbone, user_module
from stages.train.graph_backbone import GraphBackbone
from stages.train.options import TrainOptions

_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".th", ".tar", ".ckpt", ".safetensors")


@dataclass(frozen=True)
class ModelInit:
    model: nn.Module
    manifest: Manifest
    new_head: list[str] = field(default_factory=list)
    """The state-dict keys of a head that replaces the pretrained one."""
    checkpoint: Checkpoint | None = None
    """The checkpoint to resume."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings that a checkpoint of the PyTorch ImageNet example was trained with."""
    fine_tunes: bool = False
    is_from_bundle: bool = False
    serialize: Callable[[state_dicts.State], bytes] = weights.serialize
    """Converts a state dict to the content of the bundle's weights file."""


def create(options: TrainOptions, images: Dataset, labels: Labels | None, group: ProcessGroup) -> ModelInit:
    """Return the model to start with. `labels` is None for a task that has none, as in `pipe pretrain`."""
    if options.module is not None:
        assert labels is not None
        return _with_value_range(_from_user_module(options.module, options, images, labels, group), images)
    if options.resumed_bundle:
        return _with_value_range(_resumed(options.resumed_bundle, options, group), images)
    return create_new(options, images, labels)


def create_new(options: TrainOptions, images: Dataset, labels: Labels | None) -> ModelInit:
    """Return the model of a run that has no bundle yet."""
    if labels is None:
        init = _for_pretraining(options)
    elif options.resume_from:
        init = _from_imagenet_example(options.resume_from, options, labels)
    elif options.pretrained is not None:
        init = _from_pretrained(options.pretrained, options, labels)
    else:
        init = _from_scratch(options, images, labels)
    return _with_value_range(init, images)


def _with_value_range(init: ModelInit, images: Dataset) -> ModelInit:
    preprocess = init.manifest.preprocess
    deep_images = DeepSample.of_files(images.paths)
    if not (preprocess.value_range or init.checkpoint or init.is_from_bundle):
        preprocess = defaults.with_value_range(preprocess, deep_images)
    deep_images.warn_if_flat(preprocess.value_range)
    return replace(init, manifest=replace(init.manifest, preprocess=preprocess))


def _resumed(path: Path, options: TrainOptions, group: ProcessGroup) -> ModelInit:
    manifest, resumed = group.run_on_rank0(partial(_read_last_checkpoint, path))
    architecture = manifest.architecture
    if not (architecture.is_graph and options.pretrained):
        return ModelInit(registry.build(architecture), manifest, checkpoint=resumed)
    assert manifest.labels is not None
    model: nn.Module
    if manifest.model_file in manifest.files:
        content = group.run_on_rank0((path / manifest.model_file).read_bytes)
        model = graph_backbone.classifier_from(
            content, architecture, manifest.preprocess, architecture.classes
        )
    else:  # no epoch has ended, so only the source has the graph
        model = _from_pretrained(options.pretrained, options, manifest.labels).model
    assert isinstance(model, GraphClassifier)
    return ModelInit(model, manifest, checkpoint=resumed, serialize=model.serialize)


def _from_scratch(options: TrainOptions, images: Dataset, labels: Labels) -> ModelInit:
    assert options.arch is not None
    architecture, preprocess = registry.describe(options.arch, len(labels.names))
    preprocess = options.preprocess.apply(defaults.preprocess_from_scratch(preprocess, architecture, images))
    architecture = registry.configure(architecture, preprocess.size, options.model_args)
    return ModelInit(registry.build(architecture), Manifest(architecture, labels, preprocess))


def _from_user_module(
    module: nn.Module, options: TrainOptions, images: Dataset, labels: Labels, group: ProcessGroup
) -> ModelInit:
    resumed = None
    if options.resumed_bundle:
        manifest, resumed = group.run_on_rank0(partial(_read_last_checkpoint, options.resumed_bundle))
        mismatch = state_dicts.mismatched_keys(resumed.model, module.state_dict())
        if mismatch:
            raise BadInput(
                f"{options.resumed_bundle} trained another model. Keys {mismatch}. Pass the module that the "
                "run started with."
            )
    else:
        changes = options.preprocess
        if not changes.size and defaults.is_small(images):
            changes = replace(changes, size=defaults.typical_size(images))
        manifest = user_module.create_manifest(module, labels, changes)
    model = copy.deepcopy(module).to("cpu")
    serialize = partial(user_module.serialize, module, manifest)
    return ModelInit(model, manifest, checkpoint=resumed, serialize=serialize)


def _for_pretraining(options: TrainOptions) -> ModelInit:
    """Return a random model for a task that has no labels."""
    unsupported = {
        "--pretrained": options.pretrained,
        "--freeze": options.given_settings.get("freeze"),
        "A checkpoint from another program": options.resume_from,
    }
    offending = [name for name, value in unsupported.items() if value]
    if offending:
        raise BadInput(f"{offending[0]} does not apply to pretraining. Leave it out.")
    assert options.arch is not None
    architecture, preprocess = registry.describe(options.arch, 0)
    architecture = replace(architecture, args=options.model_args)
    manifest = Manifest(architecture, None, options.preprocess.apply(preprocess))
    return ModelInit(registry.build(architecture), manifest)


def _read_last_checkpoint(path: Path) -> tuple[Manifest, Checkpoint]:
    """Read the bundle's last checkpoint or, if that is damaged, its best."""
    manifest = Bundle(path).manifest
    assert manifest.training is not None
    run_id = manifest.training["run"]
    try:
        return manifest, checkpoints.read(path / LAST, run_id)
    except BadInput as error:
        if not (path / BEST).is_file():
            raise BadInput(f"{error} Restore it, or start the run again.") from error
        events.warn(f"{error} Going back to the best checkpoint.")
        return manifest, checkpoints.read(path / BEST, run_id)


def _from_imagenet_example(path: Path, options: TrainOptions, labels: Labels) -> ModelInit:
    saved, settings, resumed = imagenet_example.read(
        path, options.arch, options.model_args, len(labels.names)
    )
    if options.given_settings.get("optimizer", "sgd") != "sgd":
        raise BadInput(f"{path} holds the state of SGD. For another --optimizer, use --pretrained {path}.")
    epochs_done = resumed.state.epochs_done
    if epochs_done >= (settings | options.given_settings)["epochs"]:
        raise BadInput(f"{path} has done {epochs_done} epochs already. Raise --epochs.")
    if "step_at" in options.given_settings:
        settings["step_every"] = None
    preprocess = options.preprocess.apply(saved.preprocess)
    manifest = Manifest(saved.architecture, labels, preprocess, str(path.resolve()))
    return ModelInit(saved.model, manifest, checkpoint=resumed, settings=settings)


def _from_pretrained(source: str, options: TrainOptions, labels: Labels) -> ModelInit:
    """Start from what --pretrained names: a bundle or a checkpoint in one, a file, or a hub model."""
    events.begin(f"Loading {source}", minor=True)
    if source.startswith("hf/timm/"):  # timm loads its own repositories
        source = source.removeprefix("hf/")
    path = workspace.locate(Path(source))
    bundle_path = workspace.bundle_containing(path) if source else None
    out = options.destination.out
    if bundle_path and out and out.resolve() == bundle_path.resolve():
        raise BadInput(f"An interrupted run would lose the weights in {out}. Choose another --out.")
    backbone = graph_backbone.open_backbone(source, options, labels) if source else None
    if backbone:
        return _from_graph(backbone, labels)
    if bundle_path:
        parent = Bundle(bundle_path)
        if parent.manifest.architecture.is_autoencoder:
            return _from_pretrained_trunk(parent, options, labels)
        pretrained = _load_from_bundle(parent, path)
        _require_matching_arch(source, pretrained, options)
        if pretrained.labels:
            labels = labels.numbered_like(pretrained.labels)
        init = _for_fine_tuning(pretrained, str(path.resolve()), options, labels)
        return replace(init, is_from_bundle=True)
    if path.is_file():
        return _for_fine_tuning(_load_from_file(path, options), str(path.resolve()), options, labels)
    pretrained = _load_from_hub(source, path, options)
    return _for_fine_tuning(pretrained, pretrained.architecture.name, options, labels)


def _from_graph(backbone: GraphBackbone, labels: Labels) -> ModelInit:
    if backbone.bundle and backbone.bundle.labels:
        labels = labels.numbered_like(backbone.bundle.labels)
    model = backbone.with_head(len(labels.names))
    return ModelInit(
        model,
        backbone.manifest(labels),
        new_head=list(HEAD_KEYS),
        fine_tunes=True,
        is_from_bundle=backbone.bundle is not None,
        serialize=model.serialize,
    )


def _from_pretrained_trunk(parent: Bundle, options: TrainOptions, labels: Labels) -> ModelInit:
    """Put a classifier on a trunk from `pipe pretrain`. Most weights are new, so this is not fine-tuning."""
    if options.arch not in (None, PATCHVAE) or options.model_args:
        raise BadInput(f"{parent.path} decides the trunk. Use --arch {PATCHVAE}, with no --model-arg.")
    architecture = patchvae.classifier_architecture(parent.manifest.architecture, len(labels.names))
    model = registry.build(architecture)
    patchvae.copy_trunk(weights.restore(parent), model)
    preprocess = options.preprocess.apply(parent.preprocess)
    manifest = Manifest(architecture, labels, preprocess, str(parent.path.resolve()))
    return ModelInit(model, manifest, is_from_bundle=True)


def _for_fine_tuning(pretrained: Pretrained, source: str, options: TrainOptions, labels: Labels) -> ModelInit:
    """Copy the pretrained weights to a model for these labels. `source` is a hub name or an absolute path."""
    preprocess = options.preprocess.apply(pretrained.preprocess)
    architecture = registry.configure(pretrained.architecture, preprocess.size, options.model_args)
    is_from_hub = not Path(source).is_absolute()
    if is_from_hub and architecture != pretrained.architecture:
        # Load it again with the new arguments, so that its library resamples the position embeddings.
        pretrained = registry.pretrained(source, architecture.args)
    architecture = replace(architecture, classes=len(labels.names))
    model = registry.build(architecture)

    new_head = [] if _has_same_classes(pretrained, labels) else heads.head_of(model, architecture)
    random_weights = model.state_dict()
    initial_weights = pretrained.model.state_dict()
    initial_weights |= {key: random_weights[key] for key in new_head}
    mismatch = state_dicts.mismatched_keys(initial_weights, random_weights)
    if mismatch:
        raise BadInput(
            f"The weights of {options.pretrained} no longer fit. Keys {mismatch}. "
            "Check --model-arg and --size."
        )
    state_dicts.load(model, initial_weights)
    manifest = Manifest(architecture, labels, preprocess, source)
    return ModelInit(model, manifest, new_head=new_head, fine_tunes=True)


def _has_same_classes(pretrained: Pretrained, labels: Labels) -> bool:
    if pretrained.labels is None:
        return False
    if labels.synsets and pretrained.labels.synsets == labels.synsets:
        return True
    return pretrained.labels.names == labels.names


def _load_from_bundle(bundle: Bundle, path: Path) -> Pretrained:
    """`path` is the bundle's folder, or a checkpoint in it."""
    architecture = bundle.manifest.architecture
    if path.is_dir():
        model = weights.restore(bundle)
    else:
        model = checkpoint.load_checkpoint(path, architecture.name, architecture.args).model
    return Pretrained(model, architecture, bundle.manifest.preprocess, bundle.manifest.labels)


def _load_from_file(path: Path, options: TrainOptions) -> Pretrained:
    pretrained = checkpoint.load_checkpoint(path, options.arch, options.model_args)
    assumed = [f"--{name}" for name in ("mean", "std") if name not in options.preprocess.as_dict()]
    if assumed:
        events.note(
            "A checkpoint does not record its preprocessing. Assuming the architecture's usual "
            f"{' and '.join(assumed)}."
        )
    return pretrained._replace(preprocess=defaults.without_center_crop(pretrained.preprocess))


def _load_from_hub(source: str, path: Path, options: TrainOptions) -> Pretrained:
    names_hub = source.partition("/")[0] in registry.HUBS
    looks_like_path = len(path.parts) != 1 or path.suffix in _CHECKPOINT_SUFFIXES
    if looks_like_path and not names_hub:
        cause = "is not a bundle" if path.is_dir() else "does not exist"
        raise BadInput(
            f"'{source}' {cause}. --pretrained takes auto, timm/NAME, torchvision/NAME, hf/ORG/NAME, "
            "my_net.py:Net, a bundle or a file."
        )
    pretrained = registry.pretrained(source)
    _require_matching_arch(source, pretrained, options)
    return pretrained._replace(preprocess=defaults.without_center_crop(pretrained.preprocess))


def _require_matching_arch(source: str, pretrained: Pretrained, options: TrainOptions) -> None:
    implied = pretrained.architecture.name
    if options.arch and _base_name(options.arch) != _base_name(implied):
        raise BadInput(f"--pretrained {source} is a {implied}, not a {options.arch}. Leave out --arch.")


def _base_name(name: str) -> str:
    """Return "resnet18" for "timm/resnet18.a1_in1k"."""
    return name.rpartition("/")[2].partition(".")[0]
