"""ONNX files that describe themselves, scale their own input, or have an unusual input or output."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from pipeline.errors import BadInput, Unavailable
from pipeline.images.preprocessing import IMAGENET, PreprocessChanges
from pipeline.measure.accuracy import log_softmax
from pipeline.onnx_io.ort_session import open_session
from stages.common.context import Context
from stages.common.inputs import Inputs
from stages.common.options import BuildOptions
from stages.export import export
from stages.load import LoadOptions, load
from tests.helpers import colour_folders, pipe
from tests.onnx_models import SIDE, classifier

PIXELS = np.random.default_rng(0).integers(0, 256, (6, SIDE, SIDE, 3), np.uint8)
RAW = np.float32(PIXELS.transpose(0, 3, 1, 2))
PLAIN = PreprocessChanges(mean=(0,) * 3, std=(1,) * 3)
ULTRALYTICS = {"task": "classify", "imgsz": "[8, 8]", "names": "{0: 'b', 1: \"g's\", 2: 'r'}"}
MEAN = np.reshape(IMAGENET.mean, (3, 1, 1))
node = helper.make_node


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(nodes, shape, constants, *, metadata=None, opset=13, outputs=None, dtype=np.float32, producer=""):
    """Save a graph from x to y as m.onnx."""
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    arrays = {name: np.asarray(value) for name, value in constants.items()}
    initializers = [
        numpy_helper.from_array(array.astype(dtype) if array.dtype.kind == "f" else array, name)
        for name, array in arrays.items()
    ]
    inputs = [helper.make_tensor_value_info("x", element, shape)]
    outputs = outputs or [helper.make_tensor_value_info("y", element, None)]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", 1)]
    graph = helper.make_graph(nodes, "g", inputs, outputs, initializers)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8, producer_name=producer)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, "m.onnx")
    return "m.onnx"


def channel_means(start=(), constants=None, side=SIDE, **options):
    """Save a model whose scores are the channels' means. `start` leads from x to z."""
    nodes = [
        *(start or [node("Identity", ["x"], ["z"])]),
        node("Conv", ["z", "w"], ["a"]),
        node("GlobalAveragePool", ["a"], ["b"]),
        node("Flatten", ["b"], ["y"]),
    ]
    weights = {"w": np.eye(3).reshape(3, 3, 1, 1)}
    return save(nodes, ["n", 3, side, side], weights | (constants or {}), **options)


def logits_of(bundle, pixels=PIXELS):
    session = open_session(bundle.path / "model.onnx")
    return session.run(None, {"images": bundle.preprocess.normalize(pixels)})[0]


def run_original(inputs):
    session = open_session(Path("m.onnx"))
    return session.run(None, {session.get_inputs()[0].name: inputs})[-1]


def test_ultralytics_metadata_gives_everything(notes):
    bundle = load(channel_means(side="side", metadata=ULTRALYTICS), LoadOptions())
    assert bundle.manifest.labels.names == ("b", "g's", "r")
    assert (bundle.preprocess.size, bundle.preprocess.crop_fraction) == ((8, 8), 1)
    np.testing.assert_allclose(logits_of(bundle), RAW.mean((2, 3)) / 255, atol=1e-5)
    assert "--size 8 --mean 0,0,0" in notes[0]
    assert not [note for note in notes if "Assuming" in note]


def test_names_alone_say_nothing_of_the_pixels():
    bundle = load(channel_means(metadata={"stride": "32", "names": ULTRALYTICS["names"]}), LoadOptions())
    assert bundle.preprocess.mean == IMAGENET.mean


def test_another_task_is_refused_by_name():
    with pytest.raises(BadInput, match="the task 'segment'"):
        load(channel_means(metadata=ULTRALYTICS | {"task": "segment"}), LoadOptions())


def test_the_users_flags_win_with_a_warning(notes):
    changes = PreprocessChanges(size=(16, 16), pixel_range=255)
    path = channel_means(side="side", metadata=ULTRALYTICS)
    bundle = load(path, LoadOptions(labels=("x", "y", "z"), preprocess=changes))
    assert (bundle.manifest.labels.names, bundle.preprocess.size) == (("x", "y", "z"), (16, 16))
    np.testing.assert_allclose(bundle.preprocess.normalize(PIXELS), RAW)
    assert "itself asks for --mean 0,0,0 --std 1,1,1 --pixel-range 1" in notes[-1]


@pytest.mark.parametrize(
    ("nominal_range", "expected"),
    [
        ("NominalRange_0_255", RAW),
        ("normalized_0_1", RAW / 255),
        ("Normalized_1_1", RAW / 127.5 - 1),
        ("NominalRange_16_235", 16 + RAW * 219 / 255),
    ],
)
def test_onnxs_image_metadata(nominal_range, expected, notes):
    metadata = {
        "Image.NominalPixelRange": nominal_range,
        "image.bitmappixelformat": "Bgr8",
        "Image.ColorSpaceGamma": "Linear",
    }
    bundle = load(channel_means(metadata=metadata), LoadOptions())
    np.testing.assert_allclose(bundle.preprocess.normalize(PIXELS), expected[:, ::-1], atol=1e-4)
    assert "ColorSpaceGamma 'Linear'" in notes[0]
    assert notes[-1].endswith("Assuming --resize crop --crop-fraction 1 --interpolation bilinear.")


@pytest.mark.parametrize(
    "metadata",
    [
        {"labels": '["c", "a", "b"]'},
        {"labels": "c, a, b"},
        {"Classes": "c\na\nb\n"},
        {"class_names": "['c', 'a', 'b']"},
        {"id2label": '{"1": "a", "2": "b", "0": "c"}'},
        {"class_to_idx": '{"a": 1, "b": 2, "c": 0}'},
    ],
)
def test_labels_in_the_metadata(metadata):
    assert load(channel_means(metadata=metadata), LoadOptions()).manifest.labels.names == ("c", "a", "b")


def test_too_few_labels_in_the_metadata_are_reported(notes):
    assert load(channel_means(metadata={"labels": "a,b"}), LoadOptions()).manifest.labels is None
    assert "2 class names for 3 outputs" in notes[0]


SCALINGS = {
    "times 1/255": ([node("Mul", ["k", "x"], ["z"])], {"k": 1 / 255}, 255),
    "a Constant node behind a cast": (
        [
            node("Cast", ["x"], ["c"], to=TensorProto.FLOAT),
            node("Constant", [], ["k"], value_float=255.0),
            node("Div", ["c", "k"], ["z"]),
        ],
        {},
        255,
    ),
    "to -1..1": (
        [node("Div", ["x", "k"], ["d"]), node("Sub", ["d", "o"], ["z"])],
        {"k": 127.5, "o": 1.0},
        255,
    ),
    "Caffe's mean": ([node("Add", ["x", "k"], ["z"])], {"k": -255 * MEAN}, 255),
    "a computed mean": (
        [node("Sqrt", ["k"], ["m"]), node("Sub", ["x", "m"], ["d"]), node("Div", ["d", "s"], ["z"])],
        {"k": MEAN**2, "s": 0.22},
        1,
    ),
    "times 255": ([node("Mul", ["x", "k"], ["z"])], {"k": 255.0}, 1),
    "a batch norm": (
        [node("BatchNormalization", ["x", "one", "one", "m", "v"], ["z"])],
        {"one": [1.0] * 3, "m": [120.0] * 3, "v": [3600.0] * 3},
        255,
    ),
    "ImageScaler": ([node("ImageScaler", ["x"], ["z"], scale=2 / 255, bias=[-1.0, -0.9, -0.8])], {}, 255),
}


@pytest.mark.parametrize("name", SCALINGS)
def test_a_graph_that_scales_its_input_gets_plain_pixels(name, notes):
    start, constants, pixel_range = SCALINGS[name]
    bundle = load(channel_means(start, constants, opset=8 if name == "ImageScaler" else 13), LoadOptions())
    np.testing.assert_allclose(logits_of(bundle), run_original(RAW * (pixel_range / 255)), atol=1e-3)
    assert "scales the pixels itself" in notes[0]
    assert "--mean" not in notes[-1]


def test_inceptions_change_of_normalization_is_no_scaling_of_pixels():
    start = [node("Mul", ["x", "k"], ["d"]), node("Add", ["d", "o"], ["z"])]
    bundle = load(channel_means(start, {"k": 0.45, "o": 2 * MEAN - 1}), LoadOptions())
    assert bundle.preprocess.mean == IMAGENET.mean


def test_a_mean_of_0_to_1_keeps_its_units_where_the_graph_scales():
    path = channel_means(*SCALINGS["times 1/255"][:2])
    halves = PreprocessChanges(mean=(0.5,) * 3, std=(0.5,) * 3)
    assert load(path, LoadOptions(preprocess=halves)).preprocess.pixel_range == 1
    assert load(path, LoadOptions(preprocess=PLAIN)).preprocess.pixel_range == 255


def flat(shape, start=None, **options):
    values = np.prod(shape[1:])
    nodes = [
        start or node("Identity", ["x"], ["z"]),
        node("Flatten", ["z"], ["a"]),
        node("MatMul", ["a", "w"], ["y"]),
    ]
    constants = {"w": np.random.default_rng(0).normal(size=(values, 4)), "hwc": [-1, SIDE, SIDE, 3]}
    return save(nodes, shape, constants, **options)


@pytest.mark.parametrize("shape", [[1, 64, 1], ["n", 64], ["n", 1, 64], ["n", 1, 1, 64], ["n", 64, 1, 1]])
def test_a_flat_input_needs_a_size(shape):
    with pytest.raises(BadInput, match="Give --size 8 for a grayscale"):
        load(flat(shape), LoadOptions())
    with pytest.raises(BadInput, match="--size 9x9 does not give"):
        load("m.onnx", LoadOptions(preprocess=PreprocessChanges(size=(9, 9))))
    bundle = load("m.onnx", LoadOptions(preprocess=PreprocessChanges(size=(SIDE, SIDE))))
    expected = run_original(RAW[0, 0].reshape(1, *shape[1:]) / 255)
    np.testing.assert_allclose(logits_of(bundle, PIXELS[..., :1].repeat(3, 3))[:1], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "options", "pixels", "is_assumed"),
    [
        (["n", 192], {}, RAW, True),
        (["n", 192], {"producer": "tf2onnx"}, PIXELS, True),
        (["n", 192], {"start": node("Reshape", ["x", "hwc"], ["z"])}, PIXELS, False),
        (["n", 64, 3], {}, PIXELS, False),
    ],
)
def test_the_order_of_a_flat_color_picture(shape, options, pixels, is_assumed, notes):
    bundle = load(flat(shape, **options), LoadOptions(preprocess=PreprocessChanges(size=(SIDE, SIDE))))
    expected = run_original(np.float32(pixels / 255).reshape(-1, *shape[1:]))
    np.testing.assert_allclose(logits_of(bundle), expected, atol=1e-4)
    assert ("laid flat" in notes[0]) == is_assumed


@pytest.mark.parametrize("end", [[], [("Gather", np.array(0), {"axis": 1})]])
def test_one_logit_is_two_classes_if_they_are_named(end):
    with pytest.raises(BadInput, match=r"one output.*--labels"):
        load(classifier("m.onnx", classes=1, end=end), LoadOptions())
    bundle = load("m.onnx", LoadOptions(labels=("no", "yes"), preprocess=PLAIN))
    expected = 1 / (1 + np.exp(-run_original(RAW / 255).ravel()))
    np.testing.assert_allclose(np.exp(log_softmax(logits_of(bundle)))[:, 1], expected, atol=1e-5)


def test_one_probability_is_not_taken_for_a_logit():
    path = classifier("m.onnx", end=["Softmax", ("Gather", np.array([1]), {"axis": 1})])
    with pytest.raises(BadInput, match="from Softmax, which could be a probability"):
        load(path, LoadOptions(labels=("no", "yes")))


@pytest.mark.parametrize(
    ("attribute", "keys", "key_type"),
    [("strings", ["r", "g", "b"], TensorProto.STRING), ("int64s", [7, 3, 5], TensorProto.INT64)],
)
def test_a_zipmap_gives_the_scores_and_the_labels(attribute, keys, key_type):
    """The graph is as skl2onnx writes a logistic regression."""
    linear = {
        "coefficients": np.random.default_rng(0).normal(0, 0.2, 3 * 64).tolist(),
        "intercepts": [0.0] * 3,
        "post_transform": "SOFTMAX",
        f"classlabels_{attribute.replace('64', '')}": keys,
    }
    nodes = [
        node("LinearClassifier", ["x"], ["label", "p"], domain="ai.onnx.ml", **linear),
        node("Normalizer", ["p"], ["q"], domain="ai.onnx.ml", norm="L1"),
        node("ZipMap", ["q"], ["y"], domain="ai.onnx.ml", **{f"classlabels_{attribute}": keys}),
    ]
    one_map = helper.make_map_type_proto(key_type, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    outputs = [
        helper.make_tensor_value_info("label", key_type, ["n"]),
        helper.make_value_info("y", helper.make_sequence_type_proto(one_map)),
    ]
    path = save(nodes, ["n", 64], {}, outputs=outputs, opset=9)
    bundle = load(path, LoadOptions(preprocess=PreprocessChanges(size=(SIDE, SIDE))))
    assert bundle.manifest.labels.names == tuple(map(str, keys))
    expected = [[row[key] for key in keys] for row in run_original(RAW[:, 0].reshape(-1, 64) / 255)]
    logits = logits_of(bundle, PIXELS[..., :1].repeat(3, 3))
    np.testing.assert_allclose(np.exp(log_softmax(logits)), expected, atol=1e-5)
    assert [artifact.precision for artifact in export(Context(bundle))] == ["fp32"]


@pytest.mark.parametrize("batch", ["n", 2])
def test_a_dynamically_quantized_file_scores_each_image_alone(batch, tmp_path, notes):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    quantize_dynamic(classifier("fp32.onnx", batch=batch), "m.onnx", weight_type=QuantType.QUInt8)
    bundle = load("m.onnx", LoadOptions(preprocess=PLAIN))
    assert "already in int8" in notes[0]
    pixels = PIXELS // np.arange(1, 7, dtype=np.uint8).reshape(-1, 1, 1, 1)
    expected = [run_original(np.stack([image] * 2))[0] for image in bundle.preprocess.normalize(pixels)]
    np.testing.assert_allclose(logits_of(bundle, pixels), expected, atol=1e-6)
    context = Context(bundle, Inputs(build=BuildOptions(str(colour_folders(tmp_path / "data", 10)))))
    assert [artifact.precision for artifact in export(context)] == ["fp32"]
    assert "Left out fp16 and int8: this model is in int8 already." in notes
    with pytest.raises(Unavailable, match="no fp32 layer that can be quantized"):
        export(context, ["int8"])


def test_a_file_in_fp16_runs_without_int8_and_its_result_says_what_fp32_means(tmp_path):
    data = colour_folders(tmp_path / "data", 10)
    flags = ("--engine", "ort", "--feed", "pillow", "--time-limit", 0, "--rounds", 2, "--iterations", 2)
    done = pipe("run", channel_means(dtype=np.float16), "--data", data, *flags, "--json", cwd=tmp_path)
    assert "int8" not in {row["precision"] for row in done.json["rows"]}
    assert "Here fp32 means the model as it was loaded, whose weights are in fp16." in done.json["notes"]


def test_a_bundles_imported_file_keeps_its_preprocessing_when_it_is_loaded_again():
    changes = PreprocessChanges(mean=(0.3,) * 3, std=(0.2,) * 3, channel_order="bgr", value_range=(0, 4095))
    first = load(channel_means(), LoadOptions(preprocess=changes))
    second = load(str(first.path / "model.onnx"), LoadOptions())
    assert second.path != first.path
    assert second.preprocess == first.preprocess
