import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
import timm
import torch
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from pipeline.convert.to_onnx import to_onnx
from pipeline.data.sources import open_data
from pipeline.errors import BadInput
from pipeline.images.preprocessing import Preprocess
from pipeline.int8.prune import pruned
from pipeline.int8.quantizer import Quantizer
from pipeline.int8.recipe import Int8Recipe
from pipeline.int8.search import Search
from pipeline.measure.budget import AccuracyEstimator
from pipeline.onnx_io.ort_session import open_session
from pipeline.precisions.parity import relative_error
from tests.helpers import needs_openvino, pipe

PLAIN = Int8Recipe(equalise="none", rounding="nearest", correct_bias=False)


def chain(shape, *steps):
    """A model of these operators in a row, each with its constants and attributes."""
    nodes, constants, value = [], [], "images"
    for number, (kind, arrays, attributes) in enumerate(steps):
        names = [f"step{number}.{role}" for role in ("weight", "bias")[: len(arrays)]]
        constants += [
            numpy_helper.from_array(np.float32(a), name) for a, name in zip(arrays, names, strict=True)
        ]
        output = "logits" if number == len(steps) - 1 else f"value{number}"
        nodes.append(helper.make_node(kind, [value, *names], [output], **attributes))
        value = output
    source = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", *shape])
    result = helper.make_tensor_value_info("logits", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "chain", [source], [result], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def run(model, images, simulate=False):
    return open_session(model.SerializeToString(), simulate_int8=simulate).run(None, {"images": images})[0]


def pictures(count, shape, seed=0):
    """With channels that move together, as real ones do."""
    random = np.random.default_rng(seed)
    return np.float32(
        random.normal(size=(count, 1, *shape[1:])) + 0.2 * random.normal(size=(count, *shape)) + 1
    )


def lopsided(activation, spread):
    """Two convolutions, between which the channels differ in size by up to `spread`."""
    random, sizes = np.random.default_rng(0), np.geomspace(1, 1 / spread, 16)
    first = random.normal(size=(16, 8, 3, 3)) * sizes[:, None, None, None]
    second = random.normal(size=(10, 16, 4, 4)) / sizes[:, None, None]
    return chain(
        (8, 4, 4),
        ("Conv", [first], {"pads": [1] * 4}),
        (activation, [], {}),
        ("Conv", [second], {}),
        ("Flatten", [], {}),
    )


def error_of(model, recipe, target="cpu"):
    calibration, images = pictures(256, (8, 4, 4)), pictures(64, (8, 4, 4), seed=1)
    made = Quantizer(model, lambda: [calibration]).quantize(recipe, target)
    return relative_error(run(made, images, simulate=True), run(model, images))


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
@pytest.mark.parametrize(("activation", "equalise"), [("Relu", "folded"), ("Abs", "everywhere")])
def test_equalising_rescues_quiet_channels(target, activation, equalise):
    model = lopsided(activation, 100)
    assert error_of(model, replace(PLAIN, equalise=equalise), target) < error_of(model, PLAIN, target) / 4


def test_only_dead_channels_are_dropped():
    random = np.random.default_rng(0)
    first, bias, second = random.normal(size=(32, 8, 1, 1)), np.zeros(32), random.normal(size=(10, 32, 4, 4))
    first[:12] *= 1e-9
    bias[:12] = [-1] * 4 + [0] * 4 + [1] * 4  # the last four still give a constant
    second[:, 12:20] *= 1e-9
    first[20] *= 1e-9
    second[:, 20] *= 1e9  # faint, but listened to
    model = chain(
        (8, 4, 4), ("Conv", [first, bias], {}), ("Relu", [], {}), ("Conv", [second], {}), ("Flatten", [], {})
    )
    graph, images = pruned(model), pictures(8, (8, 4, 4))
    assert [(layer.name, layer.weight.shape[:2]) for layer in graph.layers] == [
        ("step0", (16, 8)),
        ("step2", (10, 16)),
    ]
    assert relative_error(run(graph.rebuilt(graph.nodes, {}), images), run(model, images)) < 1e-5


@pytest.mark.parametrize("change", [{"rounding": "compensated"}, {"correct_bias": True}], ids=str)
def test_each_correction_lowers_the_error(change):
    weight = np.random.default_rng(0).normal(size=(64, 8, 4, 4))
    weight[:, 0, 0, 0] = 60  # which leaves the other weights few levels
    model = chain((8, 4, 4), ("Conv", [weight], {}), ("Flatten", [], {}))
    assert error_of(model, replace(PLAIN, **change), "tensorrt") < 0.8 * error_of(model, PLAIN, "tensorrt")


@pytest.mark.parametrize("ranges", ["mse", "percentile"])
def test_a_range_can_ignore_one_wild_value(ranges):
    images = pictures(2000, (8, 16, 16))
    images[0, 0, 0, 0] = 60
    model = chain((8, 16, 16), ("Conv", [np.ones((2, 8, 1, 1))], {}), ("Flatten", [], {}))
    quantizer = Quantizer(model, lambda: [images])

    def step(recipe):
        tensors = quantizer.quantize(recipe, "cpu").graph.initializer
        return next(numpy_helper.to_array(each) for each in tensors if each.name == "images/scale")

    assert step(Int8Recipe(ranges)) < 0.9 * step(Int8Recipe("minmax"))


def in_openvino(model, images):
    import openvino

    core = openvino.Core()
    return core.compile_model(
        core.read_model(model.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )(images)[0]


@pytest.mark.parametrize("runtime", [run, pytest.param(in_openvino, marks=needs_openvino)])
@pytest.mark.parametrize(
    ("channels", "groups", "kernel"),
    [(3, 1, 3), (6, 1, 3), (32, 1, 1), (32, 1, 3), (32, 32, 3), (32, 4, 3), (20, 4, 3)],
)
@pytest.mark.parametrize("rounding", ["compensated", "nearest"])
def test_the_brightest_input_saturates_no_sum(runtime, channels, groups, kernel, rounding):
    """The integers are held to the limit on any CPU. On one without VNNI, the run proves that it suffices."""
    random = np.random.default_rng(0)
    weight = random.uniform(0.3, 1, (32, channels // groups, kernel, kernel))
    weight[:, 1::2] *= 0.1  # so that every even channel is free to take eight bits
    model = chain(
        (channels, 6, 6), ("Conv", [weight], {"group": groups}), ("Relu", [], {}), ("Flatten", [], {})
    )
    images = np.float32(random.random((16, channels, 6, 6)))
    images[0] = 1
    made = Quantizer(model, lambda: [images]).quantize(Int8Recipe(rounding=rounding), "cpu")
    (integers,) = (numpy_helper.to_array(t).astype(int) for t in made.graph.initializer if len(t.dims) == 4)
    if groups < channels:
        as_stored = integers.transpose(0, 2, 3, 1).reshape(32, -1)
        assert (as_stored[:, :-1:2] + as_stored[:, 1::2]).max() <= 128
        assert (integers.max() > 100) == (channels // groups % 2 == 0)
    np.testing.assert_allclose(runtime(made, images), run(model, images), rtol=0.05)


@pytest.fixture(
    scope="module",
    params=["test_efficientnet", "test_vit", pytest.param("test_convnext", marks=pytest.mark.slow)],
)
def network(request):
    torch.manual_seed(0)
    module = timm.create_model(
        request.param, num_classes=10, **{"img_size": 32} if "vit" in request.param else {}
    )
    images = pictures(64, (3, 32, 32))
    with torch.no_grad():
        for _ in range(30):  # gives batch normalisation its statistics
            module(torch.from_numpy(images))
    model = to_onnx(module, Preprocess((32, 32), (0, 0, 0), (1, 1, 1)))
    return model, Quantizer(model, lambda: [images]), images


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
def test_equalising_alone_changes_no_output(network, target):
    model, quantizer, images = network
    every_layer = tuple(layer.name for layer in quantizer.graph.layers)
    made = quantizer.quantize(Int8Recipe(equalise="everywhere", keep_float=every_layer), target)
    onnx.checker.check_model(made, full_check=True)
    assert relative_error(run(made, images), run(model, images)) < 1e-4
    made = quantizer.quantize(Int8Recipe(equalise="everywhere"), target)
    assert 1e-4 < relative_error(run(made, images, target != "cpu"), run(model, images)) < 0.2


def test_layers_go_by_their_module_names(network):
    _, quantizer, _ = network
    block = ".".join(quantizer.graph.layers[2].name.split(".")[:2])
    inside = [layer.name for layer in quantizer.named([block])]
    assert (block in ("blocks.0", "blocks.1", "stages.0"), len(inside) > 1) == (True, True)
    assert all(name.startswith(f"{block}.") for name in inside)
    with pytest.raises(BadInput, match=f"Did you mean {inside[0]}"):
        quantizer.named([inside[0] + "x"])


def searched(ruined, seconds=60):
    """Four layers. Before each ruined one a large value is added, which no grid holds beside the rest."""
    random, steps = np.random.default_rng(0), []
    for number in range(4):
        weight = np.linalg.qr(random.normal(size=(16, 16)))[0]
        offset = np.full(16, 3000.0 * (number in ruined))
        steps += [("Add", [offset], {}), ("Gemm", [weight, -offset @ weight], {})]
    model, images = chain((16,), *steps), np.float32(3 * random.normal(size=(600, 16)))
    search = Search(
        Quantizer(model, lambda: [images[:200]]),
        "cpu",
        lambda made, count: run(made, images[200:][:count]),
        AccuracyEstimator(run(model, images[200:])),
        0.99,
    )
    return search.find(Int8Recipe(), seconds), search


@pytest.mark.parametrize(
    ("ruined", "expected"), [((), set()), ((2,), {"step5"}), ((0, 3), {"step1", "step7"})]
)
def test_the_search_leaves_the_fewest_layers_in_float(ruined, expected):
    found, search = searched(ruined)
    assert (set(found.recipe.keep_float), found.judgement.status(0.99)) == (expected, "met")
    assert (len(search.trials) == 1) == (not ruined)


def test_the_search_gives_up_rather_than_leave_most_in_float_or_overrun():
    found, search = searched((0, 1, 2))
    assert (found.judgement.status(0.99), search.ran_out_of_time) == ("missed", False)
    assert found.judgement.divergence == min(trial.judgement.divergence for trial in search.trials)
    _, search = searched((2,), seconds=1e-9)
    assert (len(search.trials), search.ran_out_of_time) == (1, True)


def test_a_recipe_is_recorded_kept_to_and_replayed(digits, tmp_path):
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


def test_a_missed_budget_exits_1_and_tuning_passes_the_file_over(digits, tmp_path):
    """Calibrated on dim images, the ranges clip the real ones that judge."""
    for split, divisor in (("train", 2.6), ("val", 1)):
        (tmp_path / "dim" / split).mkdir(parents=True)
        for number, picture in enumerate(open_data("digits").split(split).images[:180]):
            Image.fromarray(np.uint8(picture / divisor)).save(tmp_path / "dim" / split / f"{number}.png")
    flags = "--precision", "int8", "--calibration", "dim", "--search-time", 0, "--json"
    document = pipe("export", *flags, cwd=tmp_path, status=1).json
    assert "int8-cpu.onnx misses the accuracy budget of 99.0%" in document["error"]
    assert "--search-time" in document["error"]
    done = pipe("tune", "--engine", "ort", "--device", "cpu", "--time-limit", 0, "--json", cwd=tmp_path)
    assert done.json["tuning"]["precision"] != "int8"
    assert "Tuning leaves out int8" in done.stderr
