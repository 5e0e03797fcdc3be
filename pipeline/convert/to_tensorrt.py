"""ONNX to a TensorRT plan. One path serves TensorRT 10, 11 and RTX: the graph carries the precision."""

from pathlib import Path
from typing import Any

from pipeline import tensorrt_library
from pipeline.errors import PipeError


class PlanBuilder:
    """Meant to live in a Worker: the builder is native code that can crash, and it keeps its memory."""

    def build(self, source: Path, destination: Path, batch_size: int, on_gpu: bool) -> list[dict[str, Any]]:
        """Write a plan for batches of 1 to `batch_size`, and return its inputs and outputs."""
        trt, logger = tensorrt_library.load()
        logger.errors.clear()
        builder = trt.Builder(logger)
        typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        network = builder.create_network(0 if typed is None else 1 << int(typed))
        parser = trt.OnnxParser(network, logger)
        # An empty file parses well, and has no input.
        if not parser.parse_from_file(str(source)) or network.num_inputs != 1:
            cause = _describe(parser.get_error(0)) if parser.num_errors else "it does not have one input"
            raise PipeError(f"TensorRT cannot read {source.name}: {cause}. Use --engine ort for this model.")

        config = builder.create_builder_config()
        if hasattr(trt.BuilderFlag, "TF32"):  # on by default, which would make fp32 a 19-bit type
            config.clear_flag(trt.BuilderFlag.TF32)
        rtx_on_gpu = on_gpu and hasattr(config, "set_compute_capability")
        if rtx_on_gpu:  # RTX's default targets leave out Turing
            config.num_compute_capabilities = 1
            config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
        images, profile = network.get_input(0), builder.create_optimization_profile()
        shape = tuple(images.shape)[1:]
        profile.set_shape(images.name, (1, *shape), (batch_size, *shape), (batch_size, *shape))
        config.add_optimization_profile(profile)

        plan = builder.build_serialized_network(network, config)
        if plan is None:
            advice = "Try a smaller --batch-size, or another --precision."
            advice += " On a data-centre GPU, run `pip install tensorrt`." if rtx_on_gpu else ""
            raise PipeError(f"TensorRT could not build {source.name}: {logger.cause()}. {advice}")
        destination.write_bytes(memoryview(plan))
        # With no GPU a plan cannot be opened again to ask.
        tensors = [images, *map(network.get_output, range(network.num_outputs))]
        return [{"name": t.name, "shape": list(t.shape), "dtype": t.dtype.name} for t in tensors]


def _describe(error: Any) -> str:
    node = f"node {error.node_name()} ({error.node_operator()}): " if error.node_name() else ""
    return node + " ".join(error.desc().split()).rstrip(".")
