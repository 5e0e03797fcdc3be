from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from pipeline.engines.tensorrt import library as tensorrt_library
from pipeline.errors import BadInput, Unavailable
from pipeline.images.preprocessing import PreprocessChanges
from pipeline.measure.accuracy import log_softmax
from pipeline.onnx_io.ort_session import open_session
from pipeline.precisions.variants import FP32_ONNX
from stages.build import build
from stages.common.context import Context
from stages.common.inputs import Inputs
from stages.common.options import BuildOptions
from stages.export import export
from stages.load import LoadOptions, load
from tests.helpers import colour_folders, pipe
from tests.onnx_models import SIDE, classifier

PIXELS = np.random.default_rng(0).integers(0, 256, (6, SIDE, SIDE, 3), np.uint8)
PLAIN = PreprocessChanges(mean=(0,) * 3, std=(1,) * 3)
# The batch axis moves to the middle for a while, so no guess can make it dynamic.
TANGLED = [
    ("Reshape", np.array([2, 192]), {}),
    ("Transpose", None, {}),
    ("Reshape", np.array([96, 2, 2]), {}),
    ("Reshape", np.array([192, 2]), {}),
    ("Transpose", None, {}),
]
KINDS = {
    "old, with a batch of one": {"opset": 7, "batch": 1},
    "a batch of four": {"batch": 4},
    "keras": {"layout": "NHWC", "end": ["Softmax"], "opset": 11},
    "grey": {"channels": 1, "batch": 1},
    "bytes": {"layout": "NHWC", "element": TensorProto.UINT8},
    "doubles": {"element": TensorProto.DOUBLE},
    "our names, swapped": {"names": ("logits", "images")},
    "external weights": {"save_as_external_data": True, "location": "m.data", "size_threshold": 100},
    "probabilities spelt out": {"end": ["LogSoftmax", "Exp"]},
    "one sigmoid": {"classes": 1, "end": ["Sigmoid"]},
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same_probabilities(bundle, kind):
    pixels = PIXELS[..., :1].repeat(3, axis=3) if kind.get("channels") == 1 else PIXELS
    session = open_session(Path("m.onnx"))
    inputs = pixels[..., : kind.get("channels", 3)]
    inputs = inputs if kind.get("layout") == "NHWC" else inputs.transpose(0, 3, 1, 2)
    inputs = {TensorProto.UINT8: inputs, TensorProto.DOUBLE: inputs / 255}.get(
        kind.get("element"), np.float32(inputs / 255)
    )
    batch = kind.get("batch", 1)
    theirs = np.concatenate(
        [
            session.run(None, {session.get_inputs()[0].name: image[None].repeat(batch, 0)})[0][:1]
            for image in inputs
        ]
    )
    Path("m.data").unlink(missing_ok=True)
    (logits,) = open_session(Context(bundle).artifacts.onnx(FP32_ONNX).path).run(
        ["logits"], {"images": bundle.preprocess.normalize(pixels)}
    )
    expected = theirs if kind.get("end") else np.exp(log_softmax(theirs))
    np.testing.assert_allclose(np.exp(log_softmax(logits))[:, -expected.shape[1] :], expected, atol=1e-5)


@pytest.mark.parametrize("name", KINDS)
def test_it_gives_its_own_probabilities_and_is_converted_like_any_other(name, tmp_path, notes):
    kind = KINDS[name]
    bundle = load(
        classifier("m.onnx", **kind),
        LoadOptions(preprocess=PreprocessChanges() if name == "bytes" else PLAIN),
    )
    assert_same_probabilities(bundle, kind)
    assert not [note for note in notes if "an image at a time" in note]
    context = Context(
        bundle, Inputs(build=BuildOptions(str(colour_folders(tmp_path / "data", 10)), search_time=0))
    )
    artifacts = export(context)
    assert [artifact.precision for artifact in artifacts] == ["fp32", "fp16", "int8", "int8"]
    assert all(artifact.details["check"]["relative_error"] < 0.2 for artifact in artifacts)
    if tensorrt_library.installed() and name in ("old, with a batch of one", "bytes"):
        assert build(context, ["int8"])[0].details["tensors"][0]["shape"] == [-1, 3, SIDE, SIDE]


def logits_of(bundle):
    session = open_session(Context(bundle).artifacts.onnx(FP32_ONNX).path)
    return session.run(None, {"images": bundle.preprocess.normalize(PIXELS)})[0]


ROUNDED = [(kind, np.array(1 / 255, np.float32), {}) for kind in ("QuantizeLinear", "DequantizeLinear")]


@pytest.mark.parametrize(
    ("classes", "end"),
    [
        (100, ["Softmax", *ROUNDED]),
        (1000, ["Softmax", *ROUNDED, "Flatten", *ROUNDED]),
        (1, ["Sigmoid", *ROUNDED]),
        (1, ["Sigmoid", ("Gather", np.array(0), {"axis": 1})]),
    ],
)
def test_probabilities_that_are_quantized_or_indexed_get_no_second_softmax(classes, end):
    options = LoadOptions(preprocess=PLAIN)
    expected = logits_of(load(classifier("plain.onnx", classes=classes, end=end[:1]), options))
    actual = logits_of(load(classifier("m.onnx", classes=classes, end=end), options))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_onnx_runtimes_own_quantized_softmax_is_removed(form):
    from onnxruntime import quantization

    images = np.float32(PIXELS.transpose(0, 3, 1, 2) / 255)
    batches = iter([{"data": images}, {"data": np.ones_like(images)}, {"data": np.zeros_like(images)}])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    plain = classifier("plain.onnx", classes=100, end=["Softmax"])
    quantization.quantize_static(
        plain,
        "m.onnx",
        reader,
        quantization.QuantFormat[form],
        activation_type=quantization.QuantType.QUInt8,
        reduce_range=True,  # without VNNI, 8-bit weights overflow
    )
    actual = logits_of(load("m.onnx", LoadOptions(preprocess=PLAIN)))
    expected = logits_of(load(plain, LoadOptions(preprocess=PLAIN)))
    np.testing.assert_allclose(actual, expected, atol=0.05)


def test_a_class_token_gets_a_dynamic_batch_size(notes):
    import timm
    import torch

    model = timm.create_model("test_vit", img_size=32, depth=1).eval()
    images = torch.randn(3, 3, 32, 32)
    torch.onnx.export(model, (images[:1],), "m.onnx", dynamo=False)
    session = open_session(Context(load("m.onnx", LoadOptions())).artifacts.onnx(FP32_ONNX).path)
    assert not [note for note in notes if "an image at a time" in note]
    np.testing.assert_allclose(
        session.run(None, {"images": images.numpy()})[0], model(images).detach(), atol=1e-4
    )


def test_a_batch_size_that_cannot_be_made_dynamic_runs_an_image_at_a_time(notes):
    kind = {"batch": 2, "flatten": TANGLED}
    bundle = load(classifier("m.onnx", **kind), LoadOptions(preprocess=PLAIN))
    assert "an image at a time" in notes[0]
    assert [artifact.precision for artifact in export(Context(bundle))] == ["fp32"]
    assert_same_probabilities(bundle, kind)
    with pytest.raises(Unavailable, match="no weights that can be put in fp16"):
        export(Context(bundle), ["fp16"])


def test_onnx_runtime_is_the_reference_and_torch_is_never_imported(tmp_path):
    data = colour_folders(tmp_path / "data", 20)
    stderr = pipe(
        "load", classifier("m.onnx", layout="NHWC"), "--labels", data, "--data", data, cwd=tmp_path
    ).stderr
    assert "Assuming --mean 0,0,0 --std 1,1,1" in stderr
    arguments = (
        "--engine",
        "torch,ort",
        "--precision",
        "int8,fp32",
        "--device",
        "cpu",
        "--rounds",
        2,
        "--iterations",
        2,
    )
    done = pipe(
        "bench",
        *arguments,
        "--feed",
        "pillow",
        "--json",
        cwd=tmp_path,
        status=3,
        python_flags=["-X", "importtime"],
    )
    assert "| torch\n" not in done.stderr
    rows = {row["id"]: row for row in done.json["rows"]}
    assert "was loaded from ONNX" in rows["torch-cpu-fp32-b32-pillow"]["reason"]
    int8 = rows["ort-cpu-int8-b32-pillow"]
    assert (done.json["reference"], int8["top1"], int8["speedup"]["against"]) == (
        "ort-cpu-fp32-b32-pillow",
        1,
        done.json["reference"],
    )
    assert "PyTorch" not in done.json["ship"]["sentence"]


def test_pipes_own_file_brings_its_labels_and_preprocessing(digits, notes):
    model = onnx.load(digits.path / FP32_ONNX.file)
    model.doc_string = "Changed, so that its bundle is not found by its hash."
    onnx.save(model, "m.onnx")
    bundle = load("m.onnx", LoadOptions())
    assert (bundle.preprocess, bundle.manifest.labels, notes) == (
        digits.preprocess,
        digits.manifest.labels,
        [],
    )


def save_edited(change):
    model = onnx.load(classifier("m.onnx"))
    change(model.graph)
    onnx.save(model, "m.onnx")


def output(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda graph: graph.output[0].CopyFrom(output("net1/Relu")),
            r"not an image classifier: it returns \[3, 8, 8\]",
        ),
        (lambda graph: graph.input.append(output("mask")), "not an image classifier: it has 2 inputs"),
        (
            lambda graph: graph.input[0].CopyFrom(
                helper.make_tensor_value_info("data", TensorProto.INT64, [1, 9])
            ),
            "not an image classifier: its input is",
        ),
        (lambda graph: graph.output.append(output("net2/Reshape")), "`pipe load --onnx-output`"),
        (lambda graph: setattr(graph.node[1], "op_type", "Unheard"), "ONNX Runtime cannot run"),
    ],
)
def test_what_is_not_a_classifier_is_refused(change, message):
    save_edited(change)
    with pytest.raises(BadInput, match=message):
        load("m.onnx", LoadOptions())


def test_an_output_can_be_chosen_and_a_fixed_size_cannot_be_changed():
    save_edited(lambda graph: graph.output.insert(0, output("net2/Reshape")))
    assert load("m.onnx", LoadOptions(onnx_output="out")).manifest.architecture.classes == 3
    with pytest.raises(BadInput, match="takes only 8x8"):
        load("m.onnx", LoadOptions(onnx_output="out", preprocess=PreprocessChanges(size=(9, 9))))


@pytest.mark.parametrize("location", ["gone.data", "../m.data"])
def test_external_weights_are_read_only_from_the_models_folder(location):
    model = onnx.load(classifier("m.onnx", **KINDS["external weights"]), load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = location
    Path("inner").mkdir()
    Path("inner/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(BadInput, match="Cannot read the weights"):
        load("inner/m.onnx", LoadOptions())


@pytest.mark.parametrize(
    ("name", "flags", "right"),
    [
        ("resnet_2b.onnx", ["--mean", "0.4914,0.4822,0.4465", "--std", "0.2471,0.2435,0.2616"], 6925),
        ("keras_cifar10.onnx", [], 6715),
    ],
)
def test_published_files_score_their_right_answers(real_data, tmp_path, name, flags, right):
    pipe(
        "load", real_data / "models" / name, *flags, "--data", real_data / "cifar-10-batches-py", cwd=tmp_path
    )
    (row,) = pipe("eval", "--engine", "ort", "--precision", "fp32", "--json", cwd=tmp_path).json["rows"]
    assert round(row["top1"] * 10_000) == right


def test_the_model_zoos_mnist_gives_its_published_outputs(real_data, tmp_path):
    folder = real_data / "models/mnist-8"
    expected = []
    for number, case in enumerate(sorted(folder.glob("test_data_set_*"))):
        pixels, scores = (
            numpy_helper.to_array(onnx.load_tensor(case / f"{end}_0.pb")) for end in ("input", "output")
        )
        Image.fromarray(np.uint8(pixels[0, 0])).save(f"{number}.png")
        expected.append(scores[0])
    bundle = load(str(folder / "model.onnx"), LoadOptions(preprocess=PreprocessChanges(pixel_range=255)))
    pixels = np.stack([Image.open(f"{number}.png").convert("RGB") for number in range(3)])
    (logits,) = open_session(Context(bundle).artifacts.onnx(FP32_ONNX).path).run(
        None, {"images": bundle.preprocess.normalize(pixels)}
    )
    np.testing.assert_allclose(logits, expected, rtol=1e-4, atol=1e-2)
    predictions = pipe("predict", "0.png", "1.png", "2.png", "--json", cwd=tmp_path).json["predictions"]
    assert [prediction["top"][0]["index"] for prediction in predictions] == [2, 0, 9]
