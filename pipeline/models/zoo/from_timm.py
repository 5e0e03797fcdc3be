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
    _config(architecture.name)  # rejects a name such as hf-hub:ORG/NAME, which would download
    model: nn.Module = timm.create_model(
        architecture.name.removeprefix(PREFIX), num_classes=architecture.classes, **architecture.args
    )
    return model


def size_args(name: str, size: tuple[int, int]) -> dict[str, Any]:
    config = _config(name)
    if not config.get("fixed_input_size") or size == tuple(config["input_size"][1:]):
        return {}
    height, width = size
    return {"img_size": height if height == width else [height, width]}


def pretrained(name: str, args: dict[str, Any]) -> Pretrained:
    published = _config(name)
    if not (published.get("hf_hub_id") or published.get("url")):
        raise BadInput(f"timm publishes no weights for {name}. Train it with `pipe train --arch {name}`.")
    try:
        model = timm.create_model(name.removeprefix(PREFIX), pretrained=True, **args)
    except Exception as error:  # each HTTP library underneath has exceptions of its own
        raise download_failed(name, error) from error
    config = model.pretrained_cfg
    subset = infer_imagenet_subset(config)
    architecture = Architecture(name, model.num_classes, args)
    labels = imagenet_labels(subset) if subset else None
    return Pretrained(model, architecture, _preprocess(config), labels)


def imagenet_labels(subset: str = "imagenet-1k") -> Labels:
    info = ImageNetInfo(subset)
    return Labels(tuple(info.label_descriptions()), tuple(info.label_names()))


def _config(name: str) -> dict[str, Any]:
    timm_name = name.removeprefix(PREFIX)
    try:
        if timm.is_model(timm_name):
            config = timm.get_pretrained_cfg(timm_name) or timm.models.PretrainedCfg()
            return dict(config.to_dict())
    except RuntimeError:  # a known architecture with an unknown tag
        pass
    known = [PREFIX + model for model in (*names(), *timm.list_pretrained())]
    hint = near_matches(name, known) or " See timm.list_models()."
    raise BadInput(f"timm has no model '{timm_name}'.{hint}")


def _preprocess(config: dict[str, Any]) -> Preprocess:
    return Preprocess(
        size=tuple(config["input_size"][1:]),
        mean=tuple(map(float, config["mean"])),
        std=tuple(map(float, config["std"])),
        resize=_RESIZE_MODES[config["crop_mode"]],
        crop_fraction=float(config["crop_pct"]),
        interpolation=config["interpolation"],
    )
