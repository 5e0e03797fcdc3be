"""The model that a run starts with: random, pretrained, or as a checkpoint left it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from pipeline import events
from pipeline.bundle import splits, workspace
from pipeline.bundle.architecture import AUTOENCODER, PATCHVAE, Architecture
from pipeline.bundle.manifest import BEST, LAST, Manifest
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import Dataset
from pipeline.data.labels import Labels
from pipeline.errors import BadInput
from pipeline.models import heads, state_dicts, weights
from pipeline.models.checkpoints import checkpoint
from pipeline.models.zoo import registry
from pipeline.models.zoo.patchvae import TRUNK_ARGS
from pipeline.models.zoo.pretrained import Pretrained
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.training import checkpoints, imagenet_example
from pipeline.training.checkpoints import Checkpoint
from stages.train import defaults, user_module
from stages.train.options import TrainOptions


@dataclass(frozen=True)
class ModelInit:
    model: nn.Module
    manifest: Manifest
    new_head: list[str] = field(default_factory=list)
    """The keys that a pretrained model could not supply."""
    seen: set[str] = field(default_factory=set)
    """The hashes of the images that a pretrained bundle was trained on."""
    checkpoint: Checkpoint | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """Those that a foreign checkpoint was trained with, or that suit a model which is no classifier."""
    fine_tunes: bool = False
    serialize: Callable[[state_dicts.State], bytes] = weights.serialize
    """From a state dict to the bundle's weights file."""


def choose(options: TrainOptions, images: Dataset, labels: Labels | None, team: ProcessGroup) -> ModelInit:
    if options.module is not None:
        return _live(options.module, options, images, labels, team)
    if options.resumed_bundle:
        manifest, resumed = team.run_on_rank0(partial(_last_of, options.resumed_bundle))
        return ModelInit(registry.build(manifest.architecture), manifest, checkpoint=resumed)
    if labels is None:
        return _autoencoder(options)
    if options.resume_from:
        return _continued(options.resume_from, options, labels)
    if options.pretrained is not None:
        return _fine_tuned(options.pretrained, options, labels)
    assert options.arch is not None
    architecture, usual = registry.describe(options.arch, len(labels.names))
    preprocess = options.preprocess.apply(defaults.from_scratch(usual, architecture, images))
    architecture = registry.configure(architecture, preprocess.size, options.model_args)
    return ModelInit(registry.build(architecture), Manifest(architecture, labels, preprocess))


def _live(
    module: nn.Module, options: TrainOptions, images: Dataset, labels: Labels | None, team: ProcessGroup
) -> ModelInit:
    assert labels is not None
    if options.resumed_bundle:
        manifest, resumed = team.run_on_rank0(partial(_last_of, options.resumed_bundle))
        if found := state_dicts.mismatched_keys(resumed.model, module.state_dict()):
            raise BadInput(
                f"{options.resumed_bundle} trained another model. Keys {found}. Pass the same one."
            )
    else:
        size = options.preprocess.size or (defaults.usual_size(images) if defaults.is_small(images) else None)
        manifest, resumed = (
            user_module.manifest_of(module, labels, replace(options.preprocess, size=size)),
            None,
        )
    model = copy.deepcopy(module).to("cpu")
    return ModelInit(
        model, manifest, checkpoint=resumed, serialize=partial(user_module.serialize, module, manifest)
    )


def _autoencoder(options: TrainOptions) -> ModelInit:
    for flag, value in {
        "--pretrained": options.pretrained,
        "--freeze": options.chosen.get("freeze"),
        "A checkpoint from elsewhere": options.resume_from,
    }.items():
        if value:
            raise BadInput(f"{flag} does not apply to pretraining. Leave it out.")
    architecture, usual = registry.describe(AUTOENCODER, 0)
    architecture = replace(architecture, args=options.model_args)
    preprocess = options.preprocess.apply(usual)
    return ModelInit(
        registry.build(architecture), Manifest(architecture, None, preprocess), settings=defaults.PRETRAINING
    )


def _on_trunk(parent: Bundle, options: TrainOptions, labels: Labels) -> ModelInit:
    """Its two layers are new, and most of its weights, so it trains as from scratch."""
    if options.arch not in (None, PATCHVAE) or options.model_args:
        raise BadInput(f"{parent.path} decides the trunk. Use --arch {PATCHVAE}, with no --model-arg.")
    args = {name: value for name, value in parent.manifest.architecture.args.items() if name in TRUNK_ARGS}
    architecture = Architecture(PATCHVAE, len(labels.names), args)
    model = registry.build(architecture)
    model.get_submodule("features").load_state_dict(
        weights.restore(parent).get_submodule("features").state_dict()
    )
    manifest = Manifest(
        architecture, labels, options.preprocess.apply(parent.preprocess), str(parent.path.resolve())
    )
    return ModelInit(model, manifest, seen=splits.recorded(parent, splits.TRAINING))


def _last_of(path: Path) -> tuple[Manifest, Checkpoint]:
    manifest = Bundle(path).manifest
    assert manifest.training is not None
    try:
        return manifest, checkpoints.read(path / LAST, manifest.training["run"])
    except BadInput as error:
        if not (path / BEST).is_file():
            raise BadInput(f"{error} Restore it, or start the run again.") from error
        events.warn(f"{error} Going back to the best checkpoint.")
        return manifest, checkpoints.read(path / BEST, manifest.training["run"])


def _continued(path: Path, options: TrainOptions, labels: Labels) -> ModelInit:
    origin, settings, resumed = imagenet_example.read(
        path, options.arch, options.model_args, len(labels.names)
    )
    if options.chosen.get("optimizer", "sgd") != "sgd":
        raise BadInput(f"{path} holds the state of SGD. For another --optimizer, use --pretrained {path}.")
    if resumed.position.epochs_done >= (settings | options.chosen)["epochs"]:
        raise BadInput(f"{path} has done {resumed.position.epochs_done} epochs already. Raise --epochs.")
    if "step_at" in options.chosen:
        settings["step_every"] = None
    preprocess = options.preprocess.apply(origin.preprocess)
    manifest = Manifest(origin.architecture, labels, preprocess, str(path.resolve()))
    return ModelInit(origin.model, manifest, checkpoint=resumed, settings=settings)


def _fine_tuned(source: str, options: TrainOptions, labels: Labels) -> ModelInit:
    events.begin(f"Loading {source}", minor=True)
    if source and (holder := workspace.holder_of(workspace.locate(Path(source)))):
        if (out := options.destination.out) and out.resolve() == holder.resolve():
            raise BadInput(f"An interrupted run would lose the weights in {out}. Choose another --out.")
        if Bundle(holder).manifest.architecture.is_autoencoder:
            return _on_trunk(Bundle(holder), options, labels)
    origin, name = _open(source, options)
    parent = workspace.holder_of(Path(name)) if Path(name).is_absolute() else None
    preprocess = options.preprocess.apply(origin.preprocess)
    architecture = registry.configure(origin.architecture, preprocess.size, options.model_args)
    if architecture != origin.architecture and not Path(name).is_absolute():
        origin = registry.pretrained(name, architecture.args)  # which resamples position embeddings
    architecture = replace(architecture, classes=len(labels.names))
    model, state = registry.build(architecture), origin.model.state_dict()
    same_classes = origin.labels is not None and (
        origin.labels.names == labels.names or (labels.synsets and origin.labels.synsets == labels.synsets)
    )
    head = [] if same_classes else heads.head_of(model, architecture)
    fresh = model.state_dict()
    state |= {key: fresh[key] for key in head}
    if found := state_dicts.mismatched_keys(state, fresh):
        raise BadInput(f"The weights of {source} no longer fit. Keys {found}. Check --model-arg and --size.")
    state_dicts.load(model, state)
    seen = splits.recorded(Bundle(parent), splits.TRAINING, splits.INHERITED) if parent else set()
    return ModelInit(model, Manifest(architecture, labels, preprocess, name), head, seen, fine_tunes=True)


def _open(source: str, options: TrainOptions) -> tuple[Pretrained, str]:
    """The model, and its hub name or absolute path."""
    path = workspace.locate(Path(source))
    if source and (holder := workspace.holder_of(path)):
        origin, name = _from_bundle(path, Bundle(holder)), str(path.resolve())
    elif path.is_file():
        origin = checkpoint.load_checkpoint(path, options.arch, options.model_args)
        if unknown := [f"--{name}" for name in ("mean", "std") if name not in options.preprocess.given()]:
            events.note(
                "A checkpoint does not say how its images were prepared. Assuming the architecture's usual "
                f"{' and '.join(unknown)}."
            )
        return origin._replace(preprocess=defaults.whole_frame(origin.preprocess)), str(path.resolve())
    elif source.partition("/")[0] not in registry.HUBS and (
        len(path.parts) != 1 or path.suffix in (".pt", ".pth", ".th", ".tar", ".ckpt", ".safetensors")
    ):
        cause = "is not a bundle" if path.is_dir() else "does not exist"
        raise BadInput(
            f"'{source}' {cause}. --pretrained takes timm/NAME, torchvision/NAME, a bundle or a file."
        )
    else:
        origin = registry.pretrained(source)
        origin, name = (
            origin._replace(preprocess=defaults.whole_frame(origin.preprocess)),
            origin.architecture.name,
        )
    implied = origin.architecture.name
    if options.arch and _bare(options.arch) != _bare(implied):
        raise BadInput(f"--pretrained {source} is a {implied}, not a {options.arch}. Leave out --arch.")
    return origin, name


def _from_bundle(path: Path, bundle: Bundle) -> Pretrained:
    manifest = bundle.manifest
    registry.outline(manifest.architecture)  # which refuses a model that cannot be trained
    if path.is_dir():
        model = weights.restore(bundle)
    else:
        model = checkpoint.load_checkpoint(path, manifest.architecture.name, manifest.architecture.args).model
    return Pretrained(model, manifest.architecture, manifest.preprocess, manifest.labels)


def _bare(name: str) -> str:
    return name.rpartition("/")[2].partition(".")[0]
