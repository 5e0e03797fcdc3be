"""A trained model, with its architecture, preprocessing and labels."""

from typing import NamedTuple

from torch import nn

from pipeline.bundle.architecture import Architecture
from pipeline.data.labels import Labels
from pipeline.errors import BadInput, summarize
from pipeline.images.preprocessing import Preprocess


class Pretrained(NamedTuple):
    model: nn.Module
    architecture: Architecture
    preprocess: Preprocess
    labels: Labels | None


class DownloadFailed(BadInput):
    pass


def download_failed(name: str, error: Exception) -> DownloadFailed:
    return DownloadFailed(
        f"Could not get the weights of {name} ({summarize(error)}). Check the network, or fetch them "
        f"elsewhere and pass the file instead, with --arch {name}."
    )
