import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
import timm
import torch
from onnx import numpy_helper
from PIL import Image

from pipeline import events
from pipeline.convert.to_onnx import to_onnx
from pipeline.data.sources import open_data
from pipeline.engines.openvino import compile_for_shape
from pipeline.errors import BadInput
from pipeline.images.preprocessing import Preprocess
from pipeline.int8.prune import prune_dead_channels
from pipeline.int8.quantizer import Quantizer
from pipeline.int8.recipe import Int8Recipe
from pipeline.int8.search import RecipeSearch
from pipeline.measure.budget import AccuracyEstimator
from pipeline.precisions.parity import relative_error
from tests.helpers import needs_openvino, pipe
from tests.onnx_models import chain, correlated_images, run

PLAIN = Int8Recipe(equalise="none", rounding="nearest", correct_bias=False)


def unbalanced_model(activation, spread):
    """Two convolutions, between which the channels differ in size by up to `spread`."""
    rng = np.random.default_rng(0)
    sizes = np.geomspace(1, 1 / spread, 16)
    first = rng.normal(size=(16, 8, 3, 3)) * sizes[:, None, None, None]
    second = rng.normal(size=(10, 16, 4, 4)) / sizes[:, None, None]
    return chain(
        (8, 4, 4),
        ("Conv", [first], {"pads": [1] * 4}),
        (activation, [], {}),
        ("Conv", [second], {}),
        ("Flatten", [], {}),
    )


def error_of(model, recipe, target="cpu"):
    calibration = correlated_images(256, (8, 4, 4))
    images = correlated_images(64, (8, 4, 4), seed=1)
    quantized = Quantizer(model, lambda: [calibration]).quantize(recipe, target)
    return relative_error(run(quantized, images, simulate=True), run(model, images))


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
@pytest.mark.parametrize(("activation", "equalise"), [("Relu", "folded"), ("Abs", "everywhere")])
def test_equalization_preserves_small_channels(target, activation, equalise):
    model = unbalanced_model(activation, 100)
    assert error_of(model, replace(PLAIN, equalise=equalise), target) < error_of(model, PLAIN, target) / 4


def test_only_dead_channels_are_dropped():
    rng = np.random.default_rng(0)
    first = rng.normal(size=(32, 8, 1, 1))
    bias = np.zeros(32)
    second = rng.normal(size=(10, 32, 4, 4))
    first[:12] *= 1e-9
    bias[:12] = [-1] * 4 + [0] * 4 + [1] * 4  # the last four still give a constant
    second[:, 12:20] *= 1e-9
    first[20] *= 1e-9
    second[:, 20] *= 1e9  # a tiny channel with large outgoing weights is alive
    model = chain(
        (8, 4, 4), ("Conv", [first, bias], {}), ("Relu", [], {}), ("Conv", [second], {}), ("Flatten", [], {})
    )
    graph = prune_dead_channels(model)
    images = correlated_images(8, (8, 4, 4))
    assert [(layer.name, layer.weight.shape[:2]) for layer in graph.layers] == [
        ("step0", (16, 8)),
        ("step2", (10, 16)),
    ]
    assert relative_error(run(graph.to_model(graph.nodes, {}), images), run(model, images)) < 1e-5


@pytest.mark.parametrize("change", [{"rounding": "compensated"}, {"correct_bias": True}], ids=str)
def test_each_correction_lowers_the_error(change):
    weight = np.random.default_rng(0).normal(size=(64, 8, 4, 4))
    weight[:, 0, 0, 0] = 60  # which leaves the other weights few levels
    model = chain((8, 4, 4), ("Conv", [weight], {}), ("Flatten", [], {}))
    assert error_of(model, replace(PLAIN, **change), "tensorrt") < 0.8 * error_of(model, PLAIN, "tensorrt")


@pytest.mark.parametrize("ranges", ["mse", "percentile"])
def test_a_range_can_ignore_one_outlier(ranges):
    images = correlated_images(2000, (8, 16, 16))
    images[0, 0, 0, 0] = 60
    model = chain((8, 16, 16), ("Conv", [np.ones((2, 8, 1, 1))], {}), ("Flatten", [], {}))
    quantizer = Quantizer(model, lambda: [images])

    def input_scale(recipe):
        tensors = quantizer.quantize(recipe, "cpu").graph.initializer
        return next(numpy_helper.to_array(tensor) for tensor in tensors if tensor.name == "images/scale")

    assert input_scale(Int8Recipe(ranges)) < 0.9 * input_scale(Int8Recipe("minmax"))


def in_openvino(model, images):
    compiled = compile_for_shape(model.SerializeToString(), images.shape, {"INFERENCE_PRECISION_HINT": "f32"})
    return compiled(images)[0]


@pytest.mark.parametrize("runtime", [run, pytest.param(in_openvino, marks=needs_openvino)])
@pytest.mark.parametrize(
    ("channels", "groups", "kernel"),
    [(3, 1, 3), (6, 1, 3), (32, 1, 1), (32, 1, 3), (32, 32, 3), (32, 4, 3), (20, 4, 3)],
)
@pytest.mark.parametrize("rounding", ["compensated", "nearest"])
def test_the_brightest_input_saturates_no_sum(runtime, channels, groups, kernel, rounding):
    """The integers are held to the limit on any CPU. On one without VNNI, the run proves that it suffices."""
    rng = np.random.default_rng(0)
    weight = rng.uniform(0.3, 1, (32, channels // groups, kernel, kernel))
    weight[:, 1::2] *= 0.1  # so that every even channel is free to take eight bits
    model = chain(
        (channels, 6, 6), ("Conv", [weight], {"group": groups}), ("Relu", [], {}), ("Flatten", [], {})
    )
    images = np.float32(rng.random((16, channels, 6, 6)))
    images[0] = 1
    quantized = Quantizer(model, lambda: [images]).quantize(Int8Recipe(rounding=rounding), "cpu")
    (integers,) = (
        numpy_helper.to_array(t).astype(int) for t in quantized.graph.initializer if len(t.dims) == 4
    )
    if groups < channels:
        as_stored = integers.transpose(0, 2, 3, 1).reshape(32, -1)
        assert (as_stored[:, :-1:2] + as_stored[:, 1::2]).max() <= 128
        assert (integers.max() > 100) == (channels // groups % 2 == 0)
    np.testing.assert_allclose(runtime(quantized, images), run(model, images), rtol=0.05)


@pytest.fixture(
    scope="module",
    params=["test_efficientnet", "test_vit", pytest.param("test_convnext", marks=pytest.mark.slow)],
)
def network(request):
    torch.manual_seed(0)
    module = timm.create_model(
        request.param, num_classes=10, **{"img_size": 32} if "vit" in request.param else {}
    )
    images = correlated_images(64, (3, 32, 32))
    with torch.no_grad():
        for _ in range(30):  # gives batch normalisation its statistics
            module(torch.from_numpy(images))
    model = to_onnx(module, Preprocess((32, 32), (0, 0, 0), (1, 1, 1)))
    return model, Quantizer(model, lambda: [images]), images


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
def test_equalization_alone_changes_no_output(network, target):
    model, quantizer, images = network
    every_layer = tuple(layer.name for layer in quantizer.graph.layers)
    quantized = quantizer.quantize(Int8Recipe(equalise="everywhere", keep_float=every_layer), target)
    onnx.checker.check_model(quantized, full_check=True)
    assert relative_error(run(quantized, images), run(model, images)) < 1e-4
    quantized = quantizer.quantize(Int8Recipe(equalise="everywhere"), target)
    assert 1e-4 < relative_error(run(quantized, images, target != "cpu"), run(model, images)) < 0.2


def test_layers_go_by_their_module_names(network):
    _, quantizer, _ = network
    block = ".".join(quantizer.graph.layers[2].name.split(".")[:2])
    inside = [layer.name for layer in quantizer.find_layers([block])]
    assert block in ("blocks.0", "blocks.1", "stages.0")
    assert len(inside) > 1
    assert all(name.startswith(f"{block}.") for name in inside)
    with pytest.raises(BadInput, match=f"Did you mean {inside[0]}"):
        quantizer.find_layers([inside[0] + "x"])


def run_search(sensitive, seconds=60):
    """Search a model of four layers. The input of each sensitive one has an offset too large for int8."""
    rng = np.random.default_rng(0)
    steps = []
    for number in range(4):
        weight = np.linalg.qr(rng.normal(size=(16, 16)))[0]
        offset = np.full(16, 3000.0 if number in sensitive else 0.0)
        steps += [("Add", [offset], {}), ("Gemm", [weight, -offset @ weight], {})]
    model = chain((16,), *steps)
    images = np.float32(3 * rng.normal(size=(600, 16)))
    search = RecipeSearch(
        Quantizer(model, lambda: [images[:200]]),
        "cpu",
        lambda quantized, count: run(quantized, images[200:][:count]),
        AccuracyEstimator(run(model, images[200:])),
        0.99,
    )
    return search.find(Int8Recipe(), seconds), search


@pytest.mark.parametrize(
    ("sensitive", "expected"), [((), set()), ((2,), {"step5"}), ((0, 3), {"step1", "step7"})]
)
def test_the_search_leaves_the_fewest_layers_in_float(sensitive, expected):
    best, search = run_search(sensitive)
    assert (set(best.recipe.keep_float), best.estimate.status(0.99)) == (expected, "met")
    assert (len(search.trials) == 1) == (not sensitive)


def test_the_search_gives_up_rather_than_leave_most_in_float_or_overrun():
    best, search = run_search((0, 1, 2))
    assert (best.estimate.status(0.99), search.ran_out_of_time) == ("missed", False)
    assert best.estimate.divergence == min(trial.estimate.divergence for trial in search.trials)
    _, search = run_search((2,), seconds=1e-9)
    assert (len(search.trials), search.ran_out_of_time) == (1, True)


def test_the_search_shows_the_time_left(monkeypatch):
    emitted = []
    monkeypatch.setattr(events, "emit", emitted.append)
    _, search = run_search((2,), seconds=60)
    progress = [event for event in emitted if isinstance(event, events.Progress)]
    seconds_left = [event.seconds_left for event in progress if event.activity.startswith("Trying int8")]
    assert len(seconds_left) == len(search.trials) - 1
    assert seconds_left == sorted(seconds_left, reverse=True)
    assert 0 < seconds_left[-1] < seconds_left[0] <= 60


def test_a_recipe_is_recorded_reused_and_replayed(digits, tmp_path):
    def export(*flags):
        return pipe("export", "--precision", "int8", *flags, "--json", cwd=tmp_path).json["artifacts"][0]

    (tmp_path / "recipe.json").write_text(json.dumps({"ranges": "mse"}), encoding="utf-8-sig")
    first = export("--recipe", "recipe.json", "--keep-float", "layer2.0, linear")
    recipe = first["details"]["int8"]["recipe"]
    assert (recipe["ranges"], recipe["keep_float"]) == ("mse", ["layer2.0", "linear"])
    (row,) = pipe(
        "eval", "--engine", "ort", "--device", "cpu", "--precision", "int8", "--json", cwd=tmp_path
    ).json["rows"]
    assert row["artifact"]["sha256"] == first["sha256"]
    replayed = export("--recipe", first["path"], "--force")
    assert (replayed["sha256"], replayed["reused"]) == (first["sha256"], False)


def test_a_missed_budget_exits_1_and_tuning_leaves_the_file_out(digits, tmp_path):
    """Ranges that are calibrated on dim images clip the validation images."""
    for split, divisor in (("train", 2.6), ("val", 1)):
        (tmp_path / "dim" / split).mkdir(parents=True)
        for number, image in enumerate(open_data("digits").split(split).images[:180]):
            Image.fromarray(np.uint8(image / divisor)).save(tmp_path / "dim" / split / f"{number}.png")
    flags = "--precision", "int8", "--calibration", "dim", "--search-time", 0, "--json"
    document = pipe("export", *flags, cwd=tmp_path, status=1).json
    assert "int8-cpu.onnx misses the accuracy budget of 99.0%" in document["error"]
    assert "--search-time" in document["error"]
    tuned = pipe("tune", "--engine", "ort", "--device", "cpu", "--time-limit", 0, "--json", cwd=tmp_path)
    assert tuned.json["tuning"]["precision"] != "int8"
    assert "Tuning leaves out int8" in tuned.stderr
