"""After Gupta, Singh and Shrivastava, "PatchVAE: Learning Local Latent Codes for Recognition" (CVPR 2020).

An image is explained by a few parts. Each has a map of where it occurs, and one appearance for all of those
places, so that the trunk has to learn what repeats. The trunk then serves a classifier.
"""

import math
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.bundle.architecture import AUTOENCODER, PATCHVAE, Architecture
from pipeline.errors import BadInput, require_choice, require_range
from pipeline.images.preprocessing import Preprocess

NAMES = (PATCHVAE, AUTOENCODER)
_TRUNK_ARGS = ("encoder", "width", "scale")
_KINDS = ("resnet", "pyramid")
_SCALES = (2, 4, 8, 16, 32)
# Smaller images are enlarged, because pretraining does not help with maps as small as 4 x 4.
_PREPROCESS = Preprocess((64, 64), mean=(0.5,) * 3, std=(0.5,) * 3)
# The temperature of the relaxed samples decays exponentially from 1, at this rate per step.
_TEMPERATURE_DECAY = 3e-5
_MIN_TEMPERATURE = 0.4
_POOLED_SIDE = 4
_HIDDEN_UNITS = 512


@dataclass(frozen=True)
class Design:
    """Each field is a flag of `pipe pretrain`."""

    encoder: str = "resnet"
    width: int = 64
    scale: int = 8
    """The encoder's total stride: an image's side divided by that of its occurrence maps."""
    decoder: str = "pyramid"
    decoder_width: int = 64
    parts: int = 16
    hidden_size: int = 6
    categorical: bool = False
    independent: bool = False
    hard: bool = False
    kl_weight: float = 0.005
    """The weight of the KL terms, which is the assumed noise variance. At 1, all parts but one collapse."""

    def __post_init__(self) -> None:
        require_choice("--encoder", self.encoder, _KINDS)
        require_choice("--decoder", self.decoder, _KINDS)
        require_choice("--scale", str(self.scale), list(map(str, _SCALES)))
        require_range("--width", self.width, 4, 512)
        require_range("--decoder-width", self.decoder_width, 4, 512)
        require_range("--parts", self.parts, 2, 256)
        require_range("--hidden-size", self.hidden_size, 1, 256)
        if not 0 <= self.kl_weight <= 100:
            raise BadInput(f"--kl-weight takes a number from 0 to 100, not {self.kl_weight:g}.")

    @property
    def halvings(self) -> int:
        return int(math.log2(self.scale))


class Code(NamedTuple):
    latent: Tensor
    """Each part's appearance wherever it was sampled to occur: N, parts x hidden size, H, W."""
    occurrence: Tensor
    """Each part's probability at each position: N, parts, H, W."""
    divergence: Tensor
    """For each image, the sum of the KL divergences of the occurrences and appearances from their priors."""


class _Block(nn.Module):
    def __init__(self, in_channels: int, channels: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)
        self.downsample: nn.Module = nn.Identity()
        if in_channels != channels or stride != 1:
            self.downsample = _with_batch_norm(nn.Conv2d(in_channels, channels, 1, stride, bias=False))

    def forward(self, features: Tensor) -> Tensor:
        residual = self.bn1(self.conv1(features)).relu_()
        residual = self.bn2(self.conv2(residual))
        return functional.relu(residual + self.downsample(features))


def _with_batch_norm(layer: nn.Conv2d | nn.ConvTranspose2d, *after: nn.Module) -> nn.Sequential:
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), *after)


def _trunk(design: Design) -> tuple[nn.Sequential, int]:
    """Return the encoder, as the sequence of blocks that --freeze counts, and its output channels."""
    width = design.width
    halvings = design.halvings
    if design.encoder == "pyramid":
        widths = [3, *(width * 2**level for level in range(halvings))]
        steps = (
            _with_batch_norm(nn.Conv2d(*pair, 4, 2, 1, bias=False), nn.LeakyReLU(0.2))
            for pair in pairwise(widths)
        )
        return nn.Sequential(*steps), widths[-1]
    # ResNet-18 up to its second stage. A finer scale has less stride in the stem, and a coarser more stages.
    pool = [nn.MaxPool2d(3, 2, 1)] if halvings > 2 else []
    stem = _with_batch_norm(nn.Conv2d(3, width, 7, min(halvings, 2), 3, bias=False), nn.ReLU(), *pool)
    widths = [width, *(width * 2**level for level in range(max(halvings - 1, 2)))]
    stages = [
        nn.Sequential(
            _Block(in_channels, channels, stride=channels // in_channels), _Block(channels, channels)
        )
        for in_channels, channels in pairwise(widths)
    ]
    return nn.Sequential(stem, *stages), widths[-1]


def _decoder(design: Design, channels: int, width: int) -> nn.Sequential:
    widths = [width * 2**level for level in reversed(range(design.halvings))]

    def upsampling_block(in_channels: int, out_channels: int) -> nn.Module:
        if design.decoder == "resnet":
            return nn.Sequential(nn.Upsample(scale_factor=2), _Block(in_channels, out_channels))
        return _with_batch_norm(
            nn.ConvTranspose2d(in_channels, out_channels, 4, 2, 1, bias=False), nn.LeakyReLU(0.2)
        )

    first = _with_batch_norm(nn.Conv2d(channels, widths[0], 1, bias=False), nn.LeakyReLU(0.2))
    return nn.Sequential(
        first, *starmap(upsampling_block, pairwise(widths)), nn.ConvTranspose2d(width, 3, 4, 2, 1)
    )


class PatchVae(nn.Module):
    steps: Tensor

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design = design
        parts = design.parts
        hidden = design.hidden_size
        self.features, channels = _trunk(design)
        self.occurrence = nn.Conv2d(channels, parts, 3, padding=1)
        self.appearance = nn.Conv2d(channels, 2 * parts * hidden, 3, padding=1)
        nn.init.constant_(self.occurrence.get_parameter("bias"), -math.log(parts - 1))  # the prior
        if design.independent:  # narrower, so that together they cost about what one would
            narrow = max(design.decoder_width // math.isqrt(parts), 4)
            self.decoders = nn.ModuleList(_decoder(design, hidden, narrow) for _ in range(parts))
        else:
            self.decoders = nn.ModuleList([_decoder(design, parts * hidden, design.decoder_width)])
        # A buffer, so that the temperature schedule continues in a resumed run.
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

    def forward(self, images: Tensor) -> Tensor:
        """Return each image's loss: half its squared error plus the weighted KL terms, per input value."""
        if any(side % self.design.scale for side in images.shape[2:]):
            raise BadInput(f"--size must be a multiple of --scale {self.design.scale}. Change one of them.")
        code = self.encode(images)
        error = (self.decode(code.latent).float() - images).square().sum((1, 2, 3)) / 2
        return (error + self.design.kl_weight * code.divergence) / images[0].numel()

    def encode(self, images: Tensor) -> Code:
        features = self.features(images)
        # Outside training the noise is the same each time, so that two epochs' losses can be compared.
        noise = None if self.training else torch.Generator(images.device).manual_seed(0)
        if self.training:
            self.steps += 1
        probabilities, sample, occurrence_kl = self._occurrences(self.occurrence(features).float(), noise)
        maps = self.appearance(features).float().unflatten(1, (2, self.design.parts, -1))
        weights = probabilities / (probabilities.sum((2, 3), keepdim=True) + 1e-6)
        mean, log_variance = torch.einsum("nkpdhw,nphw->knpd", maps, weights)
        epsilon = torch.randn(mean.shape, generator=noise, device=mean.device)
        appearance = mean + epsilon * (log_variance / 2).exp()
        appearance_kl = (mean.square() + log_variance.exp() - log_variance - 1).sum((1, 2)) / 2
        latent = (appearance[..., None, None] * sample[:, :, None]).flatten(1, 2)
        return Code(latent, probabilities, occurrence_kl.sum((1, 2, 3)) + appearance_kl)

    def decode(self, latent: Tensor) -> Tensor:
        chunks = latent.contiguous(memory_format=torch.channels_last).chunk(len(self.decoders), dim=1)
        outputs = [decoder(chunk) for decoder, chunk in zip(self.decoders, chunks, strict=True)]
        return torch.stack(outputs).sum(0)

    def _occurrences(self, logits: Tensor, noise: torch.Generator | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return the probabilities, a relaxed sample, and the KL divergence from a prior of 1 / parts."""
        temperature = (-_TEMPERATURE_DECAY * self.steps).exp().clamp(min=_MIN_TEMPERATURE)
        uniform = torch.rand(logits.shape, generator=noise, device=logits.device).clamp(1e-6, 1 - 1e-6)
        parts = self.design.parts
        if self.design.categorical:
            log_on = logits.log_softmax(1)
            sample = ((logits - (-uniform.log()).log()) / temperature).softmax(1)
            rounded = sample == sample.amax(1, keepdim=True)
            divergence = log_on.exp() * (log_on + math.log(parts))
        else:
            log_on = functional.logsigmoid(logits)
            log_off = functional.logsigmoid(-logits)
            sample = ((logits + uniform.logit()) / temperature).sigmoid()
            rounded = sample > 0.5
            on_term = log_on.exp() * (log_on + math.log(parts))
            off_term = log_off.exp() * (log_off - math.log(1 - 1 / parts))
            divergence = on_term + off_term
        if self.design.hard:  # the straight-through estimator
            sample = rounded + (sample - sample.detach())
        return log_on.exp(), sample, divergence


class PatchClassifier(nn.Module):
    NEW_LAYERS = ("hidden.",)
    """The layers, besides the last, that pretraining does not supply and that --freeze leaves trainable."""

    def __init__(self, design: Design, classes: int) -> None:
        super().__init__()
        self.features, channels = _trunk(design)
        self.pool = nn.AdaptiveAvgPool2d(_POOLED_SIDE)
        widen = nn.Linear(channels * _POOLED_SIDE**2, _HIDDEN_UNITS, bias=False)
        self.hidden = nn.Sequential(nn.Flatten(), widen, nn.BatchNorm1d(_HIDDEN_UNITS), nn.ReLU())
        self.linear = nn.Linear(_HIDDEN_UNITS, classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.linear(self.hidden(self.pool(self.features(images))))
        return logits


def classifier_architecture(autoencoder: Architecture, classes: int) -> Architecture:
    """Return the classifier that has the same trunk as this autoencoder."""
    args = {name: value for name, value in autoencoder.args.items() if name in _TRUNK_ARGS}
    return Architecture(PATCHVAE, classes, args)


def copy_trunk(autoencoder: nn.Module, classifier: nn.Module) -> None:
    trunk_weights = autoencoder.get_submodule("features").state_dict()
    classifier.get_submodule("features").load_state_dict(trunk_weights)


def describe(name: str, classes: int) -> tuple[Architecture, Preprocess]:
    return Architecture(name, classes if name == PATCHVAE else 0), _PREPROCESS


def size_args(name: str, size: tuple[int, int]) -> dict[str, Any]:
    return {}


def build(architecture: Architecture) -> nn.Module:
    design = Design(**architecture.args)
    return PatchVae(design) if architecture.is_autoencoder else PatchClassifier(design, architecture.classes)
