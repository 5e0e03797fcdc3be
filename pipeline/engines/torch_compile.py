"""PyTorch under `torch.compile`, with the weights frozen into the graph."""

import os
import shutil
import sys
from pathlib import Path

from pipeline.bundle import Bundle
from pipeline.devices import Device
from pipeline.engines.base import Setting, padded
from pipeline.engines.pytorch import TorchEngine
from pipeline.errors import PipeError, Unavailable, summarise
from pipeline.feeds import Images
from pipeline.preprocess import Floats

_COMPILERS = {"win32": "cl", "darwin": "clang++"}


class CompiledTorchEngine(TorchEngine):
    by_default = False  # compiling takes a minute or so

    def __init__(self, setting: Setting, bundle: Bundle, artifact: Path) -> None:
        super().__init__(setting, bundle, artifact)
        import numpy as np
        from torch._inductor import config

        self._batch_size = setting.batch_size
        # Freezing folds each batch normalisation into its convolution, and lays the weights out once.
        config.freezing = True
        self._model = self._torch.compile(self._model, dynamic=False)  # type: ignore[assignment]
        self.options["frozen"] = True
        try:  # here, so that no clock sees it
            self.infer(np.zeros((setting.batch_size, *bundle.preprocess.shape), np.float32))
        except self._torch._dynamo.exc.TorchDynamoException as error:
            raise PipeError(f"torch.compile failed ({summarise(error)}). Use --engine torch.") from error

    @staticmethod
    def require(device: Device) -> None:
        TorchEngine.require(device)
        compiler = os.environ.get("CXX") or _COMPILERS.get(sys.platform, "g++")
        if device.kind == "cpu" and not shutil.which(compiler):
            raise Unavailable(f"torch.compile needs a C++ compiler. Install {compiler}, or name one in CXX.")

    def put(self, images: Images) -> None:
        self._count = images.shape[0]
        super().put(padded(images, self._batch_size))  # another shape would be compiled anew

    def logits(self) -> Floats:
        return super().logits()[: self._count]
