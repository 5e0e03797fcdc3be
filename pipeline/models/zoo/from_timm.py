"""timm's classifiers, with the preprocessing and labels that timm publishes for them."""

from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import nn

from pipeline.bundle.architecture import Architecture
from pipeline.data.labels import Labels
from pipeline.errors import BadInput, near_matches
from pipeline.images.preprocessing import Preprocess
from pipeline.models.zoo.pretrained import Pretrained, download_failed

PREFIX = "timm/"
_RESIZE_MODES = {"center": "crop", "squash": "squash", "border": "pad"}


def names() -> list[str]:
    return list(timm.list_models())


def describe(name: str, classes: int) -> tuple[Architecture, Preprocess]:
    return Architecture(name, classes), _preprocess(_config(name))


def build(architecture: Architecture) -> nn.Module:
    _config(architecture.name)  # a name such as hf-hub:ORG/NAME would download
    model: nn.Module = timm.create_model(
        architecture.name.removeprefix(PREFIX), num_classes=architecture.classes, **architecture.args
    )
    return model


def size_args(name: str, size: tuple[int, int]) -> dict[str, Any]:
    config = _config(name)
    is_rebuilt = config.get("fixed_input_size") and size != tuple(config["input_size"][1:])
    return {"img_size": size[0] if size[0] == size[1] else list(size)} if is_rebuilt else {}


def pretrained(name: str, args: dict[str, Any]) -> Pretrained:
    if not any(_config(name).get(place) for place in ("hf_hub_id", "url")):
        raise BadInput(f"timm publishes no weights for {name}. Train it with `pipe train --arch {name}`.")
    try:
        model = timm.create_model(name.removeprefix(PREFIX), pretrained=True, **args)
    except Exception as error:  # each HTTP library underneath has exceptions of its own
        raise download_failed(name, error) from error
    config = model.pretrained_cfg
    subset = infer_imagenet_subset(config)
    architecture = Architecture(name, model.num_classes, args)
    return Pretrained(model, architecture, _preprocess(config), imagenet_labels(subset) if subset else None)


def imagenet_labels(subset: str = "imagenet-1k") -> Labels:
    info = ImageNetInfo(subset)
    return Labels(tuple(info.label_descriptions()), tuple(info.label_names()))


def _config(name: str) -> dict[str, Any]:
    bare = name.removeprefix(PREFIX)
    try:
        if timm.is_model(bare):
            return dict((timm.get_pretrained_cfg(bare) or timm.models.PretrainedCfg()).to_dict())
    except RuntimeError:  # a known architecture with an unknown tag
        pass
    known = [PREFIX + model for model in (*names(), *timm.list_pretrained())]
    raise BadInput(f"timm has no model '{bare}'.{near_matches(name, known) or ' See timm.list_models().'}")


def _preprocess(config: dict[str, Any]) -> Preprocess:
    return Preprocess(
        size=tuple(config["input_size"][1:]),
        mean=tuple(map(float, config["mean"])),
        std=tuple(map(float, config["std"])),
        resize=_RESIZE_MODES[config["crop_mode"]],
        crop_fraction=float(config["crop_pct"]),
        interpolation=config["interpolation"],
    )
