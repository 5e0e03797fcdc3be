"""Writes a bundle's TensorRT engine files, which TensorRT calls plans."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from pipeline import events, files
from pipeline.bundle.manifest import Provenance
from pipeline.bundle.store import Bundle
from pipeline.engines.base import RunConfig
from pipeline.engines.registry import onnx_variant
from pipeline.engines.tensorrt import library as tensorrt_library
from pipeline.engines.tensorrt.builder import PlanBuilder
from pipeline.precisions.registry import ANY_TARGET, PRECISIONS
from pipeline.precisions.variants import OnnxVariant
from pipeline.system import environment
from pipeline.system.devices import nvidia_gpus, only_visible
from pipeline.system.worker import Worker
from stages.common.stored_options import EffectiveOptions


class Plan:
    """The plan for one configuration, this GPU and this version of TensorRT."""

    def __init__(self, bundle: Bundle, options: EffectiveOptions, config: RunConfig) -> None:
        self._bundle = bundle
        self._config = config
        self.source = onnx_variant(config)
        self.target = tensorrt_library.target(config.device)
        stem = OnnxVariant(config.precision, ANY_TARGET, config.input_type, self.source.has_features)
        self.file = f"engines/{stem}-b{config.batch_size}-{self.target}.plan"
        self._build_settings = options.tensorrt_settings(self.file, config.precision, config.batch_size)
        self.settings = tensorrt_library.binding(config.device) | asdict(self._build_settings)

    def provenance(self) -> Provenance:
        tools = environment.versions(tensorrt_library.require())
        return Provenance(self._bundle.hashes(self.source.file), self.settings, tools)

    def write(self, path: Path) -> dict[str, Any]:
        """Build the plan from its source, which must exist. Returns the details for its record."""
        precision = self._config.precision
        activity = f"Building the {precision} TensorRT engine"
        events.begin(activity)
        on_gpu = bool(nvidia_gpus())
        require_hardware = PRECISIONS[self.source.precision].require_hardware
        if on_gpu and require_hardware:
            require_hardware(self._config.device)
        timing_cache = files.cache_folder("tensorrt", f"{self.target}.cache")
        env = only_visible(self._config.device) if on_gpu else None
        source_path = self._bundle.path / self.source.file
        with Worker(partial(PlanBuilder, on_gpu, timing_cache), env=env) as builder:
            tensors = builder.call(PlanBuilder.build, source_path, path, self._build_settings, activity)

        details = self.settings | {"tensors": tensors}
        source_details = self._bundle.manifest.files[self.source.file].details
        if precision in source_details:  # the converter's record, with the accuracy estimate
            details[precision] = source_details[precision]
        return details
