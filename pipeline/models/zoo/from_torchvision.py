"""torchvision's classifiers, as `torchvision/NAME` or `torchvision/NAME.WEIGHTS`."""

from dataclasses import replace
from typing import Any

from torch import nn
from torchvision import models
from torchvision.models.vision_transformer import interpolate_embeddings

from pipeline.bundle.architecture import Architecture
from pipeline.data.labels import Labels
from pipeline.errors import BadInput, near_matches
from pipeline.images.preprocessing import Preprocess
from pipeline.models import state_dicts
from pipeline.models.zoo.pretrained import Pretrained, download_failed

PREFIX = "torchvision/"
# Their auxiliary heads are only for training, and their published weights need `transform_input`.
_INCEPTIONS = ("googlenet", "inception_v3")
AUXILIARY_HEADS = ("AuxLogits.", "aux1.", "aux2.")


def names() -> list[str]:
    return list(models.list_models(models))


def describe(name: str, classes: int) -> tuple[Architecture, Preprocess]:
    builder, weights = _resolve(name)
    preprocess = _preprocess(weights.transforms())
    args: dict[str, Any] = {}
    if builder in _INCEPTIONS:
        args = {"aux_logits": False, "transform_input": True, "init_weights": False}
    elif builder.startswith("vit_"):
        args = {"image_size": preprocess.size[0]}
    return Architecture(name, classes, args), preprocess


def build(architecture: Architecture) -> nn.Module:
    builder, _ = _resolve(architecture.name)
    model: nn.Module = models.get_model(builder, num_classes=architecture.classes, **architecture.args)
    return model


def size_args(name: str, size: tuple[int, int]) -> dict[str, Any]:
    builder, _ = _resolve(name)
    if builder.startswith("vit_"):
        return {"image_size": size[0]}
    return {"input_size": list(size)} if builder.startswith("maxvit") and size != (224, 224) else {}


def pretrained(name: str, args: dict[str, Any]) -> Pretrained:
    from pipeline.models.zoo.from_timm import imagenet_labels

    builder, weights = _resolve(name)
    try:
        published = models.get_model(builder, weights=weights).state_dict()
    except (OSError, RuntimeError) as error:
        raise download_failed(name, error) from error
    categories = tuple(weights.meta["categories"])
    architecture, preprocess = describe(name, len(categories))
    architecture = replace(architecture, args=architecture.args | args)
    model: Any = build(architecture)
    if builder.startswith("vit_") and model.image_size != preprocess.size[0]:
        published = interpolate_embeddings(model.image_size, model.patch_size, published)
    if not architecture.args.get("aux_logits"):
        published = {key: t for key, t in published.items() if not key.startswith(AUXILIARY_HEADS)}
    elif builder == "googlenet":  # torchvision drops these heads, whose published weights are untrained
        fresh_heads = {key: t for key, t in model.state_dict().items() if key.startswith(AUXILIARY_HEADS)}
        published = fresh_heads | published
    if mismatches := state_dicts.mismatched_keys(published, model.state_dict()):
        raise BadInput(
            f"The weights of {name} no longer fit. Keys {mismatches}. Check --model-arg and --size."
        )
    state_dicts.load(model, published)
    # torchvision names ImageNet's classes but ships no synsets, which are the names of its folders.
    synsets = imagenet_labels().synsets if len(categories) == 1000 else None
    architecture = replace(architecture, name=f"{PREFIX}{builder}.{weights.name}")
    return Pretrained(model, architecture, preprocess, Labels(categories, synsets))


def _resolve(name: str) -> tuple[str, Any]:
    """Return the name of the model's builder function, and its entry in the weights enum."""
    builder, _, tag = name.removeprefix(PREFIX).partition(".")
    if builder not in names():
        hint = near_matches(name, [PREFIX + known for known in names()])
        raise BadInput(f"torchvision has no classifier '{builder}'.{hint or ' See its list_models().'}")
    choices = models.get_model_weights(builder).__members__
    weights_name = tag.upper() or "DEFAULT"
    if weights_name not in choices:
        raise BadInput(f"{PREFIX}{builder} has no weights '{tag}'. Choose from {', '.join(choices)}.")
    return builder, choices[weights_name]


def _preprocess(transforms: Any) -> Preprocess:
    side = transforms.crop_size[0]
    return Preprocess(
        size=(side, side),
        mean=tuple(transforms.mean),
        std=tuple(transforms.std),
        crop_fraction=Preprocess.fraction_for(side, transforms.resize_size[0]),
        interpolation=transforms.interpolation.value,
    )
