"""PyTorch under `torch.compile`, with the weights frozen into the graph."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import numpy as np

from pipeline.bundle.store import Bundle
from pipeline.engines.base import RunConfig, Runner
from pipeline.engines.pytorch import TorchEngine, load_forward, runner_for
from pipeline.errors import OutOfMemory, PipeError, Unavailable, is_out_of_memory, summarize
from pipeline.system.devices import Device

_COMPILERS = {"win32": "cl", "darwin": "clang++"}


class CompiledTorchEngine(TorchEngine):
    by_default = False  # compiling takes a minute or so
    dynamic_batch_devices = ()
    tuning_order = 4

    @staticmethod
    def require(device: Device) -> None:
        TorchEngine.require(device)
        compiler = os.environ.get("CXX") or _COMPILERS.get(sys.platform, "g++")
        if device.kind == "cpu" and not shutil.which(compiler):
            raise Unavailable(f"torch.compile needs a C++ compiler. Install {compiler}, or name one in CXX.")
        if device.kind == "cuda" and not importlib.util.find_spec("triton"):
            raise Unavailable("torch.compile needs Triton on a GPU. Install it, or use --engine torch.")

    @staticmethod
    def open(config: RunConfig, bundle: Bundle, artifact: Path) -> Runner:
        import torch
        from torch._inductor import config as inductor_config

        # Freezing folds each BatchNorm into its convolution, and prepacks the weights.
        inductor_config.freezing = True
        inductor_config.cpp.enable_kernel_profile = config.profiled
        # The layers are not named for the profiler, because hooks would cause graph breaks.
        forward = torch.compile(load_forward(config, bundle), dynamic=False)
        try:  # the first batch compiles the model, so it runs here and is never timed
            runner = runner_for(config, bundle, forward, static_shape=True)
            runner.infer(np.zeros((config.batch_size, *bundle.preprocess.shape), np.float32))
        except torch._dynamo.exc.TorchDynamoException as error:
            if is_out_of_memory(error):
                raise OutOfMemory from error
            raise PipeError(f"torch.compile failed ({summarize(error)}). Use --engine torch.") from error
        runner.options["frozen"] = True
        return runner
