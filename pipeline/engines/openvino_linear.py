"""Runs int8 linear layers as 1x1 convolutions, on the CPUs where OpenVINO's own kernel for them is slow.

With AVX2 alone it gives them to a generic matrix product, which is slower than fp32. Its convolutions have
kernels of their own, for the same integer arithmetic.
"""

import math
from typing import Any

from pipeline.onnx_io.contract import TO_CHANNELS_FIRST, TO_CHANNELS_LAST
from pipeline.system import environment


def is_needed() -> bool:
    return environment.cpu_features() == ["avx2"]


def replace_with_convolutions(model: Any) -> None:
    """Change an OpenVINO model with static shapes, in place."""
    for node in model.get_ordered_ops():
        if _is_int8_layer_over_tokens(node):
            _replace(node)


def _is_int8_layer_over_tokens(node: Any) -> bool:
    if node.get_type_name() != "MatMul" or any(node.get_attributes().values()):  # which transpose an operand
        return False
    tokens, weight = node.input_values()
    if not (tokens.partial_shape.is_static and weight.partial_shape.is_static):
        return False
    if len(tokens.shape) < 3 or len(weight.shape) != 2:
        return False
    source = weight.get_node()
    while source.get_type_name() in ("Multiply", "Subtract", "Convert"):  # the steps of DequantizeLinear
        source = source.input_value(0).get_node()
    return bool(source.get_type_name() == "Constant" and source.get_element_type().get_type_name() == "i8")


def _replace(product: Any) -> None:
    from openvino import opset13 as ops

    tokens, weight = product.input_values()
    batch_size, *positions, _ = tokens.shape
    inputs, outputs = weight.shape
    image = ops.reshape(tokens, [batch_size, math.prod(positions), 1, inputs], special_zero=False)
    kernel = ops.reshape(ops.transpose(weight, [1, 0]), [outputs, inputs, 1, 1], special_zero=False)
    convolved = ops.convolution(
        ops.transpose(image, TO_CHANNELS_FIRST),
        kernel,
        strides=[1, 1],
        pads_begin=[0, 0],
        pads_end=[0, 0],
        dilations=[1, 1],
        name=product.get_friendly_name(),
    )
    channels_last = ops.transpose(convolved, TO_CHANNELS_LAST)
    result = ops.reshape(channels_last, [batch_size, *positions, outputs], special_zero=False)
    product.output(0).replace(result.output(0))
