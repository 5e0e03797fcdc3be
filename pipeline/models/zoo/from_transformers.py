"""transformers' image classifiers, as `hf/ORG/NAME` or a saved folder. A repository's own code never runs."""

from dataclasses import asdict
from typing import Any

from torch import nn

from pipeline.data.labels import Labels
from pipeline.errors import BadInput, Unavailable, summarize
from pipeline.images.preprocessing import Preprocess, PreprocessChanges
from pipeline.system import environment

_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_CONVNEXT_SQUASHES_FROM = 384


def pretrained(name: str, changes: PreprocessChanges) -> tuple[nn.Module, PreprocessChanges, Labels | None]:
    """The model, its published preprocessing under the user's changes, and its labels."""
    if not environment.version("transformers"):
        raise Unavailable(f"{name} needs transformers. Run `pip install transformers`.")
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        model, report = transformers.AutoModelForImageClassification.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True
        )
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except ValueError as error:
        raise BadInput(
            f"{name} is no image classifier that transformers knows ({summarize(error)})."
        ) from error
    except Exception as error:  # each HTTP library underneath has exceptions of its own
        raise BadInput(
            f"Could not get {name} ({summarize(error)}). Check the name and the network."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise BadInput(
            f"{name} is no trained classifier: it has no weights for {missing[0]}. Choose a fine-tuned model."
        )
    preprocess = changes.apply(_preprocess(processor.to_dict()))
    return model, PreprocessChanges(**asdict(preprocess)), _labels(model.config.id2label)


def _preprocess(config: dict[str, Any]) -> Preprocess:
    size, crop = config.get("size") or {}, (config.get("do_center_crop") and config.get("crop_size")) or None
    if not (frame := size.get("shortest_edge") or size.get("height")):
        raise BadInput("pipe cannot follow this model's image processor. Export it to ONNX, and load that.")
    resize = "crop" if size.get("shortest_edge") else "squash"
    shape = (crop["height"], crop["width"]) if crop else (frame, size.get("width") or frame)
    fraction = Preprocess.fraction_for(shape[0], frame)
    if config.get("crop_pct") and size.get("shortest_edge") and not crop:  # ConvNeXt's, which ResNets use too
        resize, fraction = (
            ("squash", 1.0) if frame >= _CONVNEXT_SQUASHES_FROM else ("crop", config["crop_pct"])
        )
    mean, std = (config["image_mean"], config["image_std"]) if config.get("do_normalize") else (0.0, 1.0)
    # Some scale to -1..1 first, and EfficientNet's divides by the std twice.
    scale = 255 * config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 255
    offset, twice = float(bool(config.get("rescale_offset"))), config.get("include_top", False)
    means, stds = ([each] * 3 if isinstance(each, float | int) else each for each in (mean, std))
    step = -1 if config.get("do_flip_channel_order") else 1
    return Preprocess(
        shape,
        tuple(round((each + offset) / scale, 9) for each in means)[::step],
        tuple(round(each ** (2 if twice else 1) / scale, 9) for each in stds)[::step],
        resize,
        fraction,
        _FILTERS.get(int(config.get("resample", 2)), "bilinear"),
        "bgr" if step < 0 else "rgb",
    )


def _labels(names_by_index: dict[int, str]) -> Labels | None:
    """From `id2label`, since `label2id` has lost one of ImageNet's two cranes."""
    from pipeline.models.zoo.from_timm import imagenet_labels

    names = tuple(names_by_index[index] for index in range(len(names_by_index)))
    if names[0] == "LABEL_0":
        return None
    imagenet = imagenet_labels()
    same = sum(
        ours.split(",")[0] == theirs.split(",")[0]
        for ours, theirs in zip(names, imagenet.names, strict=False)
    )
    return Labels(
        names, imagenet.synsets if len(names) == len(imagenet.names) and same > 0.9 * len(names) else None
    )
