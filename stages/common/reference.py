"""The model as the user brought it, and its outputs on a few images, for the parity check of exports."""

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pipeline import events
from pipeline.bundle.manifest import FOREIGN_ONNX
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import Dataset
from pipeline.data.sources import FAKE, open_data
from pipeline.errors import PipeError
from pipeline.feeds.registry import open_feed
from pipeline.images.preprocessing import UINT8, Floats, Pixels
from pipeline.measure.accuracy import require_finite
from pipeline.onnx_io.ort_session import open_session, run_batches
from stages.common.calibration import Calibration
from stages.common.inputs import BundleData, Inputs

if TYPE_CHECKING:
    import onnx
    from torch import nn


class ParityBatch(NamedTuple):
    pixels: Pixels
    logits: Floats
    source: str
    """The data that the images came from."""


class Reference:
    def __init__(self, bundle: Bundle, inputs: Inputs, data: BundleData, calibration: Calibration) -> None:
        self._bundle = bundle
        self._inputs = inputs
        self._data = data
        self._calibration = calibration
        self._is_onnx = bundle.manifest.architecture.is_onnx

    def to_onnx(self) -> "onnx.ModelProto":
        import onnx

        if self._is_onnx:
            return onnx.load(self._bundle.verified(FOREIGN_ONNX), load_external_data=False)
        from pipeline.convert.to_onnx import to_onnx

        return to_onnx(self._module, self._bundle.preprocess)

    @cached_property
    def parity_batch(self) -> ParityBatch:
        from pipeline.precisions import parity

        preprocess = self._bundle.preprocess
        sample = self._available_images().sample(parity.IMAGES, seed=1)
        # At least two, so that the check covers a batch size other than 1.
        order = np.resize(np.arange(len(sample)), max(2, len(sample)))
        feed = open_feed("pillow", sample, preprocess, len(order), input_type=UINT8)
        pixels = np.asarray(next(feed.batches(order)).checked_images())
        logits = self._logits(preprocess.normalize(pixels))
        require_finite(logits)
        return ParityBatch(pixels, logits, sample.source)

    def _available_images(self) -> Dataset:
        data = self._data.splits or self._inputs.calibration
        if data and data.source != FAKE:
            return data.first_of("train", "val")
        try:
            return self._calibration.calibration_set
        except PipeError:
            events.note("There are no real images, so the export is checked on generated ones.")
            return open_data(FAKE).first_of()

    @cached_property
    def _module(self) -> "nn.Module":
        from pipeline.models import weights

        return weights.restore(self._bundle)

    def _logits(self, images: Floats) -> Floats:
        if self._is_onnx:
            return run_batches(open_session(self._bundle.verified(FOREIGN_ONNX)), [images])
        import torch

        module = self._module  # made outside inference mode, or torch 2.9 could not export its weights
        with torch.inference_mode():
            return np.asarray(module(torch.from_numpy(images)).numpy())
