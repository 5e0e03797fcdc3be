"""The CIFAR ResNets of He et al., "Deep Residual Learning for Image Recognition" (2016), section 4.2."""

import re
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from pipeline.bundle.architecture import Architecture
from pipeline.errors import BadInput, require_choice
from pipeline.images.preprocessing import Preprocess

NAMES = tuple(f"cifar_resnet{depth}" for depth in (8, 14, 20, 32, 44, 56, 110))
PREPROCESS = Preprocess(size=(32, 32), mean=(0.4914, 0.4822, 0.4465), std=(0.247, 0.2435, 0.2616))


class Block(nn.Module):
    def __init__(self, in_channels: int, channels: int, shortcut: str) -> None:
        super().__init__()
        self.added_channels = channels - in_channels
        self.conv1 = nn.Conv2d(in_channels, channels, 3, 2 if self.added_channels else 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)
        self.shortcut = None
        if self.added_channels and shortcut == "projection":  # the paper's option B
            projection = nn.Conv2d(in_channels, channels, 1, 2, bias=False)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(channels))

    def forward(self, features: Tensor) -> Tensor:
        residual = self.bn1(self.conv1(features)).relu_()
        residual = self.bn2(self.conv2(residual))
        if self.shortcut is not None:
            features = self.shortcut(features)
        elif self.added_channels:  # option A: subsample, and pad the channels with zeros
            padding = self.added_channels // 2
            # The same values either way, but a slice's gradient is not channels-last, which slows training.
            use_pool = self.training and not features.is_contiguous()
            subsampled = functional.avg_pool2d(features, 1, 2) if use_pool else features[:, :, ::2, ::2]
            features = functional.pad(subsampled, (0, 0, 0, 0, padding, padding))
        return functional.relu(residual.add_(features), inplace=True)


class CifarResNet(nn.Module):
    """Uses PyTorch's default initialization. Before a batch norm, the paper's larger one learns slower."""

    def __init__(self, depth: int, classes: int, shortcut: str = "pad") -> None:
        super().__init__()
        require_choice("shortcut", shortcut, ("pad", "projection"))

        def stage(in_channels: int, channels: int) -> nn.Sequential:
            rest = (Block(channels, channels, shortcut) for _ in range(depth // 6 - 1))
            return nn.Sequential(Block(in_channels, channels, shortcut), *rest)

        self.conv1 = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(16)
        self.layer1 = stage(16, 16)
        self.layer2 = stage(16, 32)
        self.layer3 = stage(32, 64)
        self.linear = nn.Linear(64, classes)

    def forward(self, images: Tensor) -> Tensor:
        features = self.bn1(self.conv1(images)).relu_()
        features = self.layer3(self.layer2(self.layer1(features)))
        logits: Tensor = self.linear(features.mean((2, 3)))
        return logits


def depth_of(name: str) -> int | None:
    """Return the depth in a name such as cifar_resnet20, or None for a name of another family."""
    match = re.fullmatch(r"cifar_resnet(\d+)", name)
    if not match:
        return None
    depth = int(match[1])
    if depth % 6 != 2 or not 8 <= depth <= 1202:
        raise BadInput(f"There is no {name}: the depth must be 6n+2, as in 8, 14, 20, 32 or 56, up to 1202.")
    return depth


def describe(name: str, classes: int) -> tuple[Architecture, Preprocess]:
    return Architecture(name, classes), PREPROCESS


def size_args(name: str, size: tuple[int, int]) -> dict[str, Any]:
    return {}


def build(architecture: Architecture) -> nn.Module:
    depth = depth_of(architecture.name)
    assert depth is not None
    return CifarResNet(depth, architecture.classes, **architecture.args)
