"""Any of transformers' image backbones, as a program that gives one vector of features for each image."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.errors import BadInput, summarize
from pipeline.images.preprocessing import Preprocess
from pipeline.models.capture import surgery, tracing
from pipeline.models.capture.program import Program
from pipeline.models.zoo import from_transformers

_CLASS_TOKEN_NAMES = ("cls_token", "class_embedding")


def load(name: str) -> tuple[nn.Module, Preprocess]:
    """Return the model without any head, and its published preprocessing."""
    model, missing_keys, preprocess = from_transformers.download(name, "AutoModel")
    # A classifier's checkpoint has no weights for the pooler, which only the bare model has.
    untrained = [key for key in missing_keys if "pooler" not in key]
    if untrained:
        raise BadInput(f"{name} has no weights for {untrained[0]}. Choose a pretrained image backbone.")
    if getattr(model.config, "mask_ratio", 0):
        raise BadInput(f"{name} hides random patches of each image. Choose a backbone that sees all of it.")
    image_tower = getattr(model, "vision_model", model)  # CLIP and SigLIP also have one for text
    return _PooledFeatures(image_tower, has_trained_pooler=not missing_keys).float().eval(), preprocess


def capture(name: str, backbone: nn.Module, preprocess: Preprocess) -> Program:
    try:
        with torch.no_grad():
            backbone(torch.zeros(1, *preprocess.shape))
    except (RuntimeError, ValueError, TypeError, AttributeError) as error:
        raise BadInput(
            f"{name} gives no features for an image of {preprocess.flags()['size']} ({summarize(error)}). "
            "Use the size that it was made for, or another backbone."
        ) from error
    program = tracing.capture(backbone, preprocess.shape)
    return surgery.with_resampling_folded(program, preprocess.shape)


class _PooledFeatures(nn.Module):
    def __init__(self, model: nn.Module, *, has_trained_pooler: bool) -> None:
        super().__init__()
        self.model = model
        self._has_trained_pooler = has_trained_pooler
        self._has_class_token = any(name.endswith(_CLASS_TOKEN_NAMES) for name, _ in model.named_parameters())
        self._first_patch = 1 + getattr(model.config, "num_register_tokens", 0)
        self._arguments: dict[str, Any] = {}
        takes_any_size = any(
            "interpolate_pos_encoding" in inspect.signature(module.forward).parameters
            for module in model.modules()
        )
        if takes_any_size:
            self._arguments["interpolate_pos_encoding"] = True

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images, **self._arguments)
        hidden: Tensor = output.last_hidden_state
        if self._has_class_token and hidden.ndim == 3:  # as in DINOv2's own classifier
            return torch.cat([hidden[:, 0], hidden[:, self._first_patch :].mean(1)], dim=1)
        pooled: Tensor | None = getattr(output, "pooler_output", None)
        if pooled is not None and self._has_trained_pooler:
            return pooled.flatten(1)
        return hidden.mean(1) if hidden.ndim == 3 else hidden.mean((2, 3))
