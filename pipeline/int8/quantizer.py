"""Applies a recipe to an observed model."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
import onnx

from pipeline import events
from pipeline.errors import BadInput, Unavailable, near_matches
from pipeline.images.preprocessing import Floats
from pipeline.int8 import equalize, ranges
from pipeline.int8.assemble import Parameters, assemble
from pipeline.int8.channels import ChannelGroup, channel_groups
from pipeline.int8.graph import Layer
from pipeline.int8.observe import Observations, observe
from pipeline.int8.placement import quantized_tensors
from pipeline.int8.prune import pruned
from pipeline.int8.ranges import QuantParams
from pipeline.int8.recipe import Int8Recipe
from pipeline.int8.rounding import round_weights
from pipeline.onnx_io.graphs import modules_of

_LARGEST_BIAS = 2**30  # in the steps of a 32-bit sum, which must have room for the products too


class Quantizer:
    def __init__(self, model: onnx.ModelProto, batches: Callable[[], Iterable[Floats]]) -> None:
        """`batches` gives the calibration images. It is called once, when they are first needed."""
        self.graph, self._batches = pruned(model), batches
        if not self.graph.layers:
            raise Unavailable("This graph has no fp32 layer that can be put in int8. Use --precision fp32.")
        self._strands = channel_groups(self.graph)
        self._rounded: dict[Layer, tuple[object, Parameters]] = {}

    def named(self, names: Iterable[str]) -> list[Layer]:
        """The layers with these names, and those inside modules with these names."""
        found = []
        for name in names:
            inside = [
                x for x in self.graph.layers if x.name == name or x.name.startswith((f"{name}.", f"{name}#"))
            ]
            if not inside and any(name in modules_of(node) for node in self.graph.nodes):
                events.note(
                    f"{name} has no convolution or linear layer, so keeping it in float changes only fp16."
                )
            elif not inside:
                known = [layer.name for layer in self.graph.layers]
                raise BadInput(
                    f"The model has no convolution or linear layer '{name}' to keep in float."
                    f"{near_matches(name, known)} `pipe summary` lists its layers."
                )
            found += inside
        return found

    def share_in_float(self, recipe: Int8Recipe) -> float:
        """Of the layers' multiply-adds."""
        in_float = sum(layer.multiply_adds for layer in set(self.named(recipe.keep_float)))
        return in_float / max(sum(layer.multiply_adds for layer in self.graph.layers), 1)

    def quantize(self, recipe: Int8Recipe, target: str, only: Layer | None = None) -> onnx.ModelProto:
        """With `only`, every other layer stays in float."""
        graph, in_float = self.graph, self.named(recipe.keep_float)
        layers = [only] if only else [layer for layer in graph.layers if layer not in in_float]
        equalised = self._equalised(recipe, target)
        divisors = {name: values for strand, values in equalised for name in strand.tensors}
        owners = quantized_tensors(graph, layers, target)
        chosen = {name: self._grid(name, divisors, recipe, target) for name in dict.fromkeys(owners.values())}
        grids = {name: chosen[owner] for name, owner in owners.items()}
        reads = {layer: values for strand, values in equalised for layer in strand.readers}
        writes = {
            each: values for strand, values in equalised for each in strand.writers if isinstance(each, Layer)
        }

        parameters = {}
        for layer in graph.layers:
            into = reads.get(layer, np.ones(layer.weight.shape[1] * layer.groups, np.float32))
            out = writes.get(layer, np.ones(len(layer.weight), np.float32))
            exact = Parameters(
                layer.weight * layer.along_inputs(into) / layer.along_outputs(out), layer.bias / out
            )
            if layer in layers and layer.input in grids:
                key = recipe.ranges, recipe.equalise, recipe.rounding, recipe.correct_bias, target
                if self._rounded.get(layer, (None,))[0] != key:
                    self._rounded[layer] = (
                        key,
                        self._round(layer, exact, into, grids[layer.input], recipe, target),
                    )
                exact = self._rounded[layer][1]
            parameters[layer] = exact
        return assemble(graph, parameters, grids, equalised, integer_biases=target == "cpu")

    @cached_property
    def _seen(self) -> Observations:
        placed = (quantized_tensors(self.graph, self.graph.layers, target) for target in ("cpu", "tensorrt"))
        tensors = [layer.input for layer in self.graph.layers] + [name for each in placed for name in each]
        return observe(self.graph, dict.fromkeys(tensors), self._batches())

    def _equalised(self, recipe: Int8Recipe, target: str) -> list[tuple[ChannelGroup, Floats]]:
        rounded = quantized_tensors(self.graph, self.graph.layers, target)
        found = []
        for strand in self._strands if recipe.equalise != "none" else ():
            activations = [self._seen.activations[name] for name in strand.tensors if name in rounded]
            if activations and (strand.is_closed or recipe.equalise == "everywhere"):
                found.append((strand, equalize.divisors(activations)))
        return found

    def _grid(self, tensor: str, divisors: dict[str, Floats], recipe: Int8Recipe, target: str) -> QuantParams:
        activation = self._seen.activations[tensor]
        by = divisors.get(tensor, np.ones(activation.highs.shape[1], np.float32))
        readers = next((strand.readers for strand in self._strands if tensor in strand.tensors), [])
        energies = [layer.input_energy() for layer in readers]
        weights = sum((each / max(each.mean(), 1e-20) for each in energies), np.full_like(by, 0.1)) * by**2
        floor = self.graph.floor_of(tensor) / by.min()
        return ranges.choose(
            activation.over(by), recipe.ranges, weights, signed=target == "tensorrt", floor=floor
        )

    def _round(
        self,
        layer: Layer,
        exact: Parameters,
        into: Floats,
        grid: QuantParams,
        recipe: Int8Recipe,
        target: str,
    ) -> Parameters:
        moments, taps = self._seen.moments[layer], layer.weight[0, 0].size
        by = np.repeat(into, taps).reshape(moments.mean.shape)
        covariance = moments.covariance if recipe.rounding == "compensated" else None
        if covariance is not None:
            covariance = np.asarray(covariance / by[:, :, None] / by[:, None, :], np.float32)
        finest = np.maximum(np.abs(exact.bias) / (grid.scale * _LARGEST_BIAS), 1e-20)
        integers, scales = round_weights(
            layer, exact.weight, covariance, finest, for_cpu=target != "tensorrt"
        )
        if not recipe.correct_bias:
            return Parameters(integers, exact.bias, scales)

        def times(weight: Floats, patch: Floats) -> Floats:
            return np.asarray((weight.reshape(layer.groups, -1, patch.shape[1]) @ patch[:, :, None]).ravel())

        samples = self._seen.activations[layer.input].samples / into
        shift = np.repeat((grid.rounded(samples) - samples).mean(axis=0), taps).reshape(by.shape)
        mean = moments.mean / by
        drift = times(integers * layer.along_outputs(scales), mean + shift) - times(exact.weight, mean)
        return Parameters(integers, (exact.bias - drift).astype(np.float32), scales)
