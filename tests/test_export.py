import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from PIL import Image

from pipeline import files
from pipeline.bundle import image_lists
from pipeline.bundle.image_lists import ImageList
from pipeline.bundle.store import Bundle
from pipeline.convert import to_onnx
from pipeline.convert.byte_input import add_uint8_input
from pipeline.data.sources import open_data
from pipeline.errors import BadInput, CheckFailed, Unavailable
from pipeline.models import weights
from pipeline.onnx_io.ort_session import open_session
from pipeline.precisions import parity
from pipeline.precisions.registry import default_precisions
from pipeline.precisions.variants import FP32_ONNX, OnnxVariant, all_variants
from pipeline.system import environment
from stages import Classifier
from stages.common import tunings
from stages.common.context import Context
from stages.common.inputs import Inputs
from stages.common.options import BuildOptions, DataOptions
from stages.export import export
from tests.helpers import colour_folders, pipe


def remade(bundle, precisions=(), **make):
    artifacts = export(Context(bundle, Inputs(build=BuildOptions(**make))), precisions)
    return [artifact.path.stem for artifact in artifacts if not artifact.reused]


def quantised(bundle, target):
    graph = onnx.load(bundle.path / OnnxVariant("int8", target).file).graph
    return graph, {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}


@pytest.mark.parametrize(
    "form", [form for form in all_variants() if form.precision in default_precisions()], ids=str
)
def test_each_file_stands_alone_and_takes_any_batch(digits, form, tmp_path):
    alone = shutil.copy(digits.path / form.file, tmp_path / "alone.onnx")
    session = open_session(alone)
    for count in (1, 5, 100):
        (logits,) = session.run(["logits"], {"images": np.zeros((count, 3, 8, 8), np.float32)})
        assert (logits.shape, logits.dtype) == ((count, 10), np.float32)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["labels"]) == list("0123456789")
    assert json.loads(metadata["preprocess"])["size"] == [8, 8]
    assert b"site-packages" not in alone.read_bytes()


@pytest.mark.parametrize("order", ["rgb", "bgr"])
def test_a_uint8_file_takes_the_pictures_themselves(digits, order):
    preprocess = replace(digits.preprocess, mean=(0.1, 0.3, 0.6), std=(0.2, 0.4, 0.3), channel_order=order)
    model = onnx.load(digits.path / FP32_ONNX.file)
    add_uint8_input(model, preprocess)
    pictures = np.random.default_rng(0).integers(0, 256, (5, 8, 8, 3), np.uint8)
    (expected,) = open_session(digits.path / FP32_ONNX.file).run(
        None, {"images": preprocess.normalize(pictures)}
    )
    (logits,) = open_session(model.SerializeToString()).run(None, {"images": pictures})
    np.testing.assert_allclose(logits, expected, atol=1e-3)


def test_fp16_holds_its_weights_in_half(digits):
    tensors = onnx.load(digits.path / "onnx/fp16.onnx").graph.initializer
    assert {tensor.data_type for tensor in tensors if len(tensor.dims) == 4} == {onnx.TensorProto.FLOAT16}


def test_int8_for_cpus_fuses(digits, tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(digits.path / "onnx/int8-cpu.onnx", options, ["CPUExecutionProvider"])
    operators = [node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node]
    assert (operators.count("QLinearConv"), operators.count("QLinearAdd")) == (7, 3)


def test_int8_for_tensorrt_is_symmetric(digits):
    graph, tensors = quantised(digits, "tensorrt")
    zero_points = [tensors[node.input[2]] for node in graph.node if node.op_type == "DequantizeLinear"]
    assert len(zero_points) >= 16
    assert all(point.dtype == np.int8 and not point.any() for point in zero_points)


def test_only_what_is_stale_is_remade(digits, tmp_path, monkeypatch):
    assert remade(digits) == []
    (digits.path / "onnx/int8-cpu.onnx").write_bytes(b"damaged")
    assert remade(digits) == ["int8-cpu"]
    assert remade(digits, calibration=str(digit_files(tmp_path / "other"))) == ["int8-cpu", "int8-tensorrt"]
    assert remade(digits) == []
    real = environment.version
    monkeypatch.setattr(environment, "version", lambda name: "99" if name == "onnxruntime" else real(name))
    assert remade(digits) == []
    assert remade(digits, ["fp32"], force=True) == ["fp32"]


def test_int8_outlives_an_fp32_file_that_is_exported_again_with_other_bytes(digits, monkeypatch):
    def as_a_newer_torch_would(*arguments):
        model = real(*arguments)
        model.producer_version = "99"
        return model

    real = to_onnx.to_onnx
    monkeypatch.setattr(to_onnx, "to_onnx", as_a_newer_torch_would)
    before = digits.hashes(FP32_ONNX.file)
    (digits.path / FP32_ONNX.file).unlink()
    assert remade(digits, ["int8"]) == []
    assert not (digits.path / FP32_ONNX.file).exists()
    assert remade(digits) == ["fp32"]
    assert digits.hashes(FP32_ONNX.file) != before
    assert remade(digits) == []
    assert len(tunings.current(Context(digits))) == 1


def test_a_store_that_may_not_build_says_what_is_missing(digits):
    variant = OnnxVariant("int8", "cpu")
    assert Context(digits, may_build=False).artifacts.onnx(variant).reused
    (digits.path / variant.file).unlink()
    with pytest.raises(Unavailable, match=r"int8-cpu\.onnx is missing .* `pipe export .* --precision int8"):
        Classifier.open(digits.path, precision="int8", device="cpu", build=False)
    assert not (digits.path / variant.file).exists()
    (tuning,) = tunings.current(Context(digits))
    (digits.path / tuning.file).unlink()
    with pytest.raises(Unavailable, match="`pipe export "):
        Classifier.open(digits.path, tuned=True, build=False)


def test_opening_without_building_writes_nothing(digits, monkeypatch):
    monkeypatch.setattr(files, "temporary_beside", lambda path: pytest.fail(f"It wrote {path}"))
    assert Classifier.open(digits.path, precision="int8", device="cpu", build=False).precision == "int8"


def digit_files(folder):
    folder.mkdir()
    for number, picture in enumerate(open_data("digits").split("train").sample(40).images):
        Image.fromarray(picture).save(folder / f"{number}.png")
    return folder


def test_new_weights_or_preprocessing_make_every_file_stale(digits, monkeypatch):
    class Remaking(Exception):
        pass

    def stop(*_):
        raise Remaking

    monkeypatch.setattr(to_onnx, "to_onnx", stop)
    original = digits.preprocess
    digits.update(preprocess=replace(original, channel_order="bgr"))
    with pytest.raises(Remaking):
        remade(digits, ["int8"])
    digits.update(preprocess=original)
    model = weights.restore(digits)
    model.linear.bias.data += 1
    digits.write_model(weights.serialize(model.state_dict()))
    with pytest.raises(Remaking):
        remade(digits, ["int8"])


def test_scoring_other_data_keeps_the_int8_file(digits, tmp_path):
    job = Context(digits, Inputs(DataOptions(str(colour_folders(tmp_path / "other", 5)))))
    assert job.artifacts.onnx(OnnxVariant("int8", "cpu")).reused


def test_a_wrong_file_is_not_kept(digits, monkeypatch):
    wrong = onnx.load(digits.path / FP32_ONNX.file)
    head = next(tensor for tensor in wrong.graph.initializer if tensor.name == "linear.weight")
    head.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(head) * np.float32(1.01), head.name))
    monkeypatch.setattr(to_onnx, "to_onnx", lambda *_: wrong)
    with pytest.raises(CheckFailed, match="differ from the reference's by"):
        remade(digits, ["fp32"], force=True)
    assert Bundle(digits.path).is_intact(FP32_ONNX.file)
    assert not list((digits.path / "onnx").glob(".*"))


def test_a_fixed_batch_size_fails_the_check(digits, tmp_path):
    fixed = onnx.load(digits.path / FP32_ONNX.file)
    images = np.ones((4, 3, 8, 8), np.float32)
    (logits,) = open_session(digits.path / FP32_ONNX.file).run(None, {"images": images})
    fixed.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 4
    onnx.save(fixed, tmp_path / "fixed.onnx")
    with pytest.raises(CheckFailed, match="does not run"):
        parity.check(tmp_path / "fixed.onnx", FP32_ONNX, images, logits)


def test_int8_is_never_calibrated_on_nothing(digits, notes):
    records = {
        name: record for name, record in digits.manifest.files.items() if name != image_lists.CALIBRATION
    }
    digits.update(data=None, files=records)
    assert [artifact.precision for artifact in export(Context(digits))] == ["fp32", "fp16"]
    assert "Left out int8" in notes[0]
    for calibration in (None, "fake"):
        with pytest.raises(BadInput, match="--calibration"):
            remade(digits, ["int8"], calibration=calibration)


def test_int8_is_remade_from_the_very_images_or_not_at_all(digits, tmp_path):
    form, folder = OnnxVariant("int8", "cpu"), digit_files(tmp_path / "calibration")
    remade(digits, ["int8"], calibration=str(folder))
    before = digits.hashes(image_lists.CALIBRATION, form.file)

    def export_with_other_data():
        return Context(digits, Inputs(DataOptions("digits"), BuildOptions())).artifacts.onnx(form)

    Image.new("RGB", (8, 8)).save(folder / "added.png")
    (digits.path / form.file).unlink()
    assert not export_with_other_data().reused
    assert digits.hashes(image_lists.CALIBRATION, form.file) == before

    for image in folder.glob("[0-2]*.png"):
        image.unlink()
    (digits.path / form.file).unlink()
    with pytest.raises(Unavailable, match="no longer all in"):
        export_with_other_data()


def test_only_labelled_data_becomes_the_bundles_own(digits):
    digits.update(data=None)
    for name, remembered in (("fake", None), ("digits", "digits")):
        assert all(artifact.reused for artifact in export(Context(digits, Inputs(DataOptions(name)))))
        assert digits.manifest.data == remembered


def test_int8_is_not_recorded_against_images_that_another_command_chose(digits, tmp_path, monkeypatch):
    def export_while_another_command_records(*arguments):
        other = Bundle(digits.path)
        ImageList.of(open_data("digits").split("test").sample(20)).store(other, image_lists.CALIBRATION)
        return real(*arguments)

    real = to_onnx.to_onnx
    monkeypatch.setattr(to_onnx, "to_onnx", export_while_another_command_records)
    (digits.path / FP32_ONNX.file).unlink()
    with pytest.raises(BadInput, match="Another command changed the calibration images"):
        remade(digits, ["int8"], calibration=str(digit_files(tmp_path / "own")))


def test_run_fails_when_a_file_that_a_row_needs_cannot_be_made(digits, tmp_path):
    folder = digit_files(tmp_path / "calibration")
    remade(digits, ["int8"], calibration=str(folder))
    shutil.rmtree(folder)
    (digits.path / "onnx/int8-cpu.onnx").unlink()
    done = pipe("run", digits.path, "--precision", "int8", "--device", "cpu", cwd=tmp_path, status=3)
    assert "calibration images are no longer all in" in done.stderr.splitlines()[-1]


@pytest.mark.slow
def test_run_makes_only_the_files_that_its_rows_need(digits, tmp_path):
    shutil.rmtree(digits.path / "onnx")
    shutil.rmtree(digits.path / "engines", ignore_errors=True)
    quick = ("--time-limit", 0, "--rounds", 2, "--limit", 32, "--device", "cpu")
    pipe("run", digits.path, "--engine", "torch,ort", *quick, cwd=tmp_path)
    assert sorted(path.name for path in digits.path.glob("onnx/*")) == ["fp32.onnx", "int8-cpu.onnx"]
    assert not (digits.path / "engines").exists()
