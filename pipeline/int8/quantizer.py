"""Quantizes a model by a recipe. It calibrates once, however many recipes are tried."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx

from pipeline import events
from pipeline.errors import BadInput, Unavailable, near_matches
from pipeline.images.preprocessing import Floats
from pipeline.int8.assemble import LayerWeights, assemble
from pipeline.int8.attention import score_products, streamline
from pipeline.int8.channels import ChannelGroup, channel_groups
from pipeline.int8.equalize import channel_divisors
from pipeline.int8.graph import Graph, OnnxLayer
from pipeline.int8.observe import Observations, observe
from pipeline.int8.patches import gather_patches
from pipeline.int8.placement import (
    CPU,
    FP8,
    TENSORRT,
    concatenated,
    quantizable_layers,
    quantized_pools,
    quantized_tensors,
    split_pieces,
)
from pipeline.int8.prune import prune_dead_channels
from pipeline.int8.ranges import Fp8Params, QuantParams, choose_quant_params
from pipeline.int8.recipe import Int8Recipe
from pipeline.int8.rounding import quantize_weight, quantize_weight_to_fp8
from pipeline.int8.runtimes import pool_in_int8
from pipeline.int8.shuffles import fold_shuffles
from pipeline.onnx_io.contract import QDQ_OPSET
from pipeline.onnx_io.graphs import modules_of, with_opset

_MAX_INTEGER_BIAS = 2**30  # the int32 accumulator must have room for the products too


def graph_to_quantize(model: onnx.ModelProto) -> Graph:
    """Return the equivalent float graph from which every int8 file is made."""
    graph = prune_dead_channels(model)
    graph = fold_shuffles(graph)
    graph = gather_patches(graph)
    return streamline(graph)


class Quantizer:
    def __init__(
        self,
        model: onnx.ModelProto,
        batches: Callable[[], Iterable[Floats]],
        targets: Sequence[str] = (CPU, TENSORRT),
    ) -> None:
        """`batches` returns the calibration images. It is called once, when they are first needed."""
        self.graph = graph_to_quantize(model)
        if not self.graph.layers:
            raise Unavailable("This graph has no fp32 layer that can be quantized. Use --precision fp32.")
        if FP8 in targets and not quantizable_layers(self.graph, FP8):
            raise Unavailable("No layer of this model is wide enough for fp8. Use --precision int8 or fp16.")
        self._targets = targets
        self._batches = batches
        self._channel_groups = channel_groups(self.graph)
        products = score_products(self.graph)
        self._keys = {product.input[1] for product in products}
        self._queries_and_keys = {name for product in products for name in product.input}
        self._weight_cache: dict[OnnxLayer, tuple[object, LayerWeights]] = {}
        """Each layer's latest int8 weights, with the settings that produced them."""

    def find_layers(self, names: Iterable[str]) -> list[OnnxLayer]:
        """Return the layers with these names, and those inside the modules with these names."""
        return [layer for name in names for layer in self._layers_in(name)]

    def quantized_layers(self, recipe: Int8Recipe, target: str) -> list[OnnxLayer]:
        float_layers = self.find_layers(recipe.keep_float)
        return [layer for layer in quantizable_layers(self.graph, target) if layer not in float_layers]

    def share_in_float(self, recipe: Int8Recipe, target: str) -> float:
        """Return the share of the layers' multiply-adds that stays in float."""
        quantized = sum(layer.multiply_adds for layer in self.quantized_layers(recipe, target))
        total = sum(layer.multiply_adds for layer in self.graph.layers)
        return (total - quantized) / max(total, 1)

    def quantize(self, recipe: Int8Recipe, target: str, only: OnnxLayer | None = None) -> onnx.ModelProto:
        """Return the quantized model, with the rest in fp32. With `only`, no other layer is quantized."""
        layers = [only] if only else self.quantized_layers(recipe, target)
        equalized = self._equalize(recipe, target)
        quant_params = self._quantize_activations(layers, equalized, recipe, target)
        input_divisors = {layer: divisors for group, divisors in equalized for layer in group.consumers}
        output_divisors = {layer: divisors for group, divisors in equalized for layer in group.producers}

        weights = {}
        for layer in self.graph.layers:
            in_divisors = input_divisors.get(layer, np.ones(layer.weight.shape[1] * layer.groups, np.float32))
            out_divisors = output_divisors.get(layer, np.ones(len(layer.weight), np.float32))
            weight = layer.weight * layer.along_inputs(in_divisors) / layer.along_outputs(out_divisors)
            weights[layer] = LayerWeights(weight, layer.bias / out_divisors)
            if layer in layers and layer.input in quant_params:
                weights[layer] = self._quantize_layer(
                    layer, weights[layer], in_divisors, quant_params[layer.input], recipe, target
                )
        model = assemble(self.graph, weights, quant_params, equalized, integer_biases=target == CPU)
        if target == CPU:
            pool_in_int8(model, quantized_pools(self.graph, quant_params))
        return with_opset(model, QDQ_OPSET) if target == FP8 else model

    def _layers_in(self, module: str) -> list[OnnxLayer]:
        prefixes = (f"{module}.", f"{module}#")
        layers = [
            layer for layer in self.graph.layers if layer.name == module or layer.name.startswith(prefixes)
        ]
        if layers:
            return layers
        if not any(module in modules_of(node) for node in self.graph.nodes):
            names = [layer.name for layer in self.graph.layers]
            raise BadInput(
                f"The model has no convolution or linear layer '{module}' to keep in float."
                f"{near_matches(module, names)} `pipe summary` lists its layers."
            )
        events.note(
            f"{module} has no convolution or linear layer, so keeping it in float changes only fp16 and bf16."
        )
        return []

    @cached_property
    def _observations(self) -> Observations:
        tensors = [layer.input for layer in self.graph.layers]
        for target in (CPU, *self._targets):  # the CPU's has both operands of every residual sum
            tensors += quantized_tensors(self.graph, self.graph.layers, target)
        return observe(self.graph, dict.fromkeys(tensors), self._batches())

    def _equalize(self, recipe: Int8Recipe, target: str) -> list[tuple[ChannelGroup, Floats]]:
        """Return the channel groups that the recipe equalizes, each with its channels' divisors."""
        if recipe.equalise == "none":
            return []
        quantized = set(quantized_tensors(self.graph, self.graph.layers, target))
        quantized -= self._queries_and_keys  # a factor before their product would take it out of int8
        pieces = split_pieces(self.graph, quantized)
        quantized -= {*pieces, *pieces.values()}  # they share a scale, and so cannot each have factors
        equalized = []
        for group in self._channel_groups:
            stats = [self._observations.activations[name] for name in group.tensors if name in quantized]
            if stats and (group.is_closed or recipe.equalise == "everywhere"):
                equalized.append((group, channel_divisors(stats)))
        return equalized

    def _quantize_activations(
        self,
        layers: list[OnnxLayer],
        equalized: list[tuple[ChannelGroup, Floats]],
        recipe: Int8Recipe,
        target: str,
    ) -> dict[str, QuantParams]:
        """Return the scale and zero point of each activation that these layers need quantized."""
        tensor_divisors = {tensor: divisors for group, divisors in equalized for tensor in group.tensors}
        scale_sources = quantized_tensors(self.graph, layers, target)
        quant_params = {}
        for tensor in dict.fromkeys(scale_sources.values()):
            stats = self._observations.activations[tensor]
            divisors = tensor_divisors.get(tensor, np.ones(stats.highs.shape[1], np.float32))
            params = choose_quant_params(
                stats.divided_by(divisors),
                method=recipe.ranges,
                importance=self._channel_importance(tensor, divisors),
                # OpenVINO fuses int8 attention only if both queries and keys are signed.
                signed=target != CPU or tensor in self._queries_and_keys,
                floor=self.graph.floor_of(tensor) / divisors.min(),
            )
            # Keys take the place of weights, so on a CPU they get seven bits: see `rounding`.
            if target == CPU and tensor in self._keys:
                params = replace(params, scale=2 * params.scale)
            quant_params[tensor] = Fp8Params.with_range_of(params) if target == FP8 else params
        if target != CPU:
            _share_scales(quant_params, concatenated(self.graph, scale_sources), scale_sources)
        return {tensor: quant_params[source] for tensor, source in scale_sources.items()}

    def _channel_importance(self, tensor: str, divisors: Floats) -> Floats:
        """Estimate how much a squared error in each channel matters, from the weights that read it."""
        consumers = next((group.consumers for group in self._channel_groups if tensor in group.tensors), [])
        importance = np.full_like(divisors, 0.1)
        for layer in consumers:
            energy = layer.input_energy()
            importance = importance + energy / max(energy.mean(), 1e-20)
        return importance * divisors**2

    def _quantize_layer(
        self,
        layer: OnnxLayer,
        float_weights: LayerWeights,
        input_divisors: Floats,
        input_params: QuantParams,
        recipe: Int8Recipe,
        target: str,
    ) -> LayerWeights:
        settings = (
            recipe.ranges,
            recipe.equalise,
            recipe.rounding,
            recipe.correct_bias,
            target,
            input_params,
        )
        cached = self._weight_cache.get(layer)
        if cached and cached[0] == settings:
            return cached[1]

        moments = self._observations.moments[layer]
        covariance = None
        if recipe.rounding == "compensated" and moments.covariance is not None:
            divisors = _per_patch_element(layer, input_divisors)
            covariance = moments.covariance / divisors[:, :, None] / divisors[:, None, :]
            covariance = np.asarray(covariance, np.float32)
        min_scales = np.maximum(np.abs(float_weights.bias) / (input_params.scale * _MAX_INTEGER_BIAS), 1e-20)
        weight = float_weights.weight
        if target == FP8:
            quantized, scales = quantize_weight_to_fp8(weight, covariance, min_scales)
        else:
            quantized, scales = quantize_weight(layer, weight, covariance, min_scales, for_cpu=target == CPU)
        bias = float_weights.bias
        if recipe.correct_bias:
            dequantized = quantized.astype(np.float32) * layer.along_outputs(scales)
            error = self._mean_output_error(layer, weight, dequantized, input_divisors, input_params)
            bias = (bias - error).astype(np.float32)
        weights = LayerWeights(quantized, bias, scales)
        self._weight_cache[layer] = (settings, weights)
        return weights

    def _mean_output_error(
        self,
        layer: OnnxLayer,
        weight: Floats,
        dequantized_weight: Floats,
        input_divisors: Floats,
        input_params: QuantParams,
    ) -> Floats:
        """Return how far quantizing the layer's weight and input shifts the mean of each output channel."""
        samples = self._observations.activations[layer.input].samples / input_divisors
        input_error = (input_params.fake_quantize(samples) - samples).mean(axis=0)
        mean_patch = self._observations.moments[layer].mean / _per_patch_element(layer, input_divisors)
        quantized_patch = mean_patch + _per_patch_element(layer, input_error)
        return _apply_weight(dequantized_weight, quantized_patch) - _apply_weight(weight, mean_patch)


def _share_scales(
    quant_params: dict[str, QuantParams], groups: list[list[str]], scale_sources: dict[str, str]
) -> None:
    """Give each group of tensors its widest range. Later groups go first, as a Concat may feed another."""
    for group in reversed(groups):
        sources = [scale_sources[tensor] for tensor in group]
        widest = max((quant_params[source] for source in sources), key=lambda params: params.scale)
        quant_params.update(dict.fromkeys(sources, widest))


def _per_patch_element(layer: OnnxLayer, per_channel: Floats) -> Floats:
    """Repeat one value per input channel over the kernel: [groups, patch size]."""
    return np.repeat(per_channel, layer.weight[0, 0].size).reshape(layer.groups, -1)


def _apply_weight(weight: Floats, patch: Floats) -> Floats:
    """Return a layer's outputs, without bias, for one patch of shape [groups, patch size]."""
    groups, patch_size = patch.shape
    return np.asarray((weight.reshape(groups, -1, patch_size) @ patch[:, :, None]).ravel())
