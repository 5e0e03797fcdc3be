"""Every command on a compressed bundle that is a cascade."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import pipe_classifier as pc
from pipeline.bundle import workspace
from pipeline.bundle.store import Bundle
from pipeline.data.sources import open_data
from pipeline.engines.base import RunConfig
from pipeline.engines.cascade import CascadeStreams
from pipeline.engines.streams import Streams
from pipeline.feeds.base import Batch
from pipeline.measure.accuracy import top_two_margins
from pipeline.onnx_io.ort_session import open_session
from pipeline.results import result_files
from pipeline.system import environment
from pipeline.system.devices import CPU, CUDA
from stages.common.context import Context
from tests import cuda_double, cuda_engines
from tests.compressed import make_cascade
from tests.helpers import needs_openvino, needs_tensorrt, pipe

TEST_SET = open_data("digits").split("test")
ORT = RunConfig("ort", CPU, "fp32", 8)


@pytest.fixture(scope="module")
def made(demo, tmp_path_factory):
    bundle = make_cascade(Bundle(Path(demo.json["bundle"])), tmp_path_factory.mktemp("cascade") / "small")
    pc.export_onnx(bundle.path, precision="fp32")
    return Bundle(bundle.path)


@pytest.fixture
def cascade(made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Bundle(shutil.copytree(made.path, tmp_path / "artifacts" / "small"))


@pytest.fixture(scope="module")
def expected(made):
    """The test images' logits, and which are passed on, from each model run apart."""
    cheap, original = (
        Streams(ORT, bundle, bundle.path / "onnx/fp32.onnx").logits_of_pixels(TEST_SET.images)
        for bundle in (made, made.original())
    )
    is_passed_on = top_two_margins(cheap) < made.manifest.compression.min_margin
    assert 0.15 < is_passed_on.mean() < 0.55
    assert np.abs(cheap - original).max(axis=1).min() > 0.01
    return np.where(is_passed_on[:, None], original, cheap), is_passed_on


def files_of(folder, count=30):
    paths = [folder / f"{index:03}.png" for index in range(count)]
    for path, pixels in zip(paths, TEST_SET.images, strict=False):
        Image.fromarray(pixels).save(path)
    return paths


@pytest.mark.parametrize(
    "how",
    [
        {"engine": "torch"},
        {"engine": "ort", "batch_size": 1},
        {"engine": "ort", "batch_size": 8, "streams": 2},
        pytest.param({"engine": "openvino", "batch_size": 16, "streams": 2}, marks=needs_openvino),
    ],
)
def test_each_image_gets_the_logits_of_the_model_that_answers_it(cascade, expected, how):
    classifier = pc.Classifier.open(cascade.path, **how)
    assert classifier.logits(TEST_SET.images) == pytest.approx(expected[0], abs=1e-3)
    assert classifier.logits(TEST_SET.images[:3]) == pytest.approx(expected[0][:3], abs=1e-3)


def test_it_runs_on_the_cuda_double(cascade, expected, monkeypatch):
    config = RunConfig("ort", CUDA, "fp32", 8)
    cuda_engines.open_runner(monkeypatch, cuda_double.install(monkeypatch), config, cascade)
    streams = CascadeStreams(
        config, cascade, cascade.path / "onnx/fp32.onnx", Context(cascade).second_stage(ORT)
    )
    assert streams.logits_of_pixels(TEST_SET.images) == pytest.approx(expected[0], abs=1e-3)


def test_one_unsure_image_does_not_hold_back_the_rest_for_long(cascade, expected):
    streams = CascadeStreams(
        ORT, cascade, cascade.path / "onnx/fp32.onnx", Context(cascade).second_stage(ORT)
    )
    images = cascade.preprocess.normalize(TEST_SET.images)
    read = []

    def batches():
        for number in range(1000):
            read.append(number)
            yield Batch(images[expected[1] == (number == 0)][:1], np.array([number]))

    batch, logits = next(streams.infer(batches()))
    assert (batch.indices[0], len(read) <= 20) == (0, True)
    assert logits[0] == pytest.approx(expected[0][expected[1]][0], abs=1e-3)


def test_bench_sets_it_beside_the_original_and_everything_takes_the_result(cascade, expected, demo, tmp_path):
    flags = ["--engine", "ort", "--precision", "fp32,int8", "--feed", "pillow", "--iterations", 2, "--json"]
    done = pipe("bench", "small", *flags, cwd=tmp_path)
    rows = {row["id"]: row for row in done.json["rows"]}
    assert {row["model"] for row in rows.values()} == {"original", "compressed"}
    assert done.json["reference"] == "torch-cpu-fp32-b32-pillow"
    assert "/original/onnx/" in rows["ort-cpu-int8-b32-pillow"]["artifact"]["path"]
    own = rows["ort-cpu-fp32-b32-pillow-compressed"]
    assert own["top_labels"] == expected[0].argmax(1).tolist()
    assert own["passed_on"] == expected[1].mean()
    assert own["worst_case_ms"] > own["latency_ms"]["p50"]
    assert own["verdict"] in ("kept", "undecided")
    assert "speed depends on the images" in done.stderr
    assert "passed on" in pc.write_report(cascade.path, save="report.html").read_text("utf-8")

    steps = pipe("explain", "small", "--limit", 50, "--json", cwd=tmp_path).json["explanation"]["steps"]
    assert [step["name"] for step in steps[:2]] == ["reference", "compression"]


def test_compare_takes_the_compressed_rows_and_not_the_originals_beside_them(cascade):
    how = {"engine": "torch", "precision": "fp32", "feed": "pillow"}
    base = pc.evaluate(cascade.original().path, **how)
    new = pc.evaluate(cascade.path, **how)
    assert [row.model for row in new.rows] == ["original", "compressed"]
    new.rows[1].top_labels[:60] = [0] * 60
    new.rows[1].top1 = new.marks(new.rows[1]).mean()
    with pytest.raises(pc.CheckFailed):
        pc.compare_results(base, new)


def test_once_it_has_lost_accuracy_predict_and_pack_name_the_original(cascade, caplog):
    result = pc.evaluate(cascade.path, engine="ort", precision="fp32")
    result.rows[1].verdict = "lost"
    result.created = "2100" + result.created[4:]
    result_files.save(Bundle(cascade.path), result)
    pc.Classifier.open(cascade.path)
    assert "Use the original" in caplog.text
    with pytest.raises(pc.CheckFailed, match="Use the original"):
        pc.pack_model(cascade.path)


def test_tuning_adds_only_what_the_engine_loses_to_the_searchs_estimate(cascade):
    def tuned(kept):
        # With no margin, the cheap model answers all, and differs from the original on many images.
        compression = replace(cascade.manifest.compression, min_margin=0.0, kept_in_fp32=kept)
        Bundle(cascade.path).update(compression=compression)
        return pc.tune_settings(cascade.path, engine="ort", precision="fp16", device="cpu", time_limit=1)

    assert tuned(kept=0.995)["judgement"]["kept"] == pytest.approx(0.995, abs=0.001)
    with pytest.raises(pc.CheckFailed, match=r"keeps about 9[78]\.\d%"):
        tuned(kept=0.98)


def test_it_is_tuned_and_predict_warns_when_it_passes_on_far_more(cascade, expected, tmp_path):
    pc.tune_settings(cascade.path, engine="ort", precision="fp32", time_limit=1)
    paths = files_of(tmp_path, 90)
    (tmp_path / "bad.png").write_bytes(b"no")
    done = pipe("predict", *paths, "bad.png", "--bundle", "small", "--json", cwd=tmp_path, status=2)
    assert [answer["top"][0]["index"] for answer in done.json["predictions"][:-1]] == expected[0][:90].argmax(
        1
    ).tolist()
    assert "The cascade passed" not in done.stderr
    hard = [path for path, is_passed_on in zip(paths, expected[1], strict=False) if is_passed_on]
    assert (
        "The cascade passed 100%" in pipe("predict", *hard, *hard, "--bundle", "small", cwd=tmp_path).stderr
    )


@pytest.mark.parametrize("has_threshold", [False, True])
def test_both_packs_give_the_same_answers(cascade, expected, tmp_path, has_threshold):
    if has_threshold:
        pc.fit_threshold(cascade.path, min_accuracy=0.97)
    paths = files_of(tmp_path)
    answers = pc.Classifier.open(cascade.path).predict(paths)
    for engine in ("ort", *(["openvino"] if environment.version("openvino") else [])):
        pack = pc.pack_model(cascade.path, engine=engine, precision="fp32", overwrite=True)
        printed = subprocess.check_output([sys.executable, pack.path / "predict.py", *paths], text=True)
        for line, answer in zip(map(json.loads, printed.splitlines()), answers, strict=True):
            assert line["top"][0]["probability"] == pytest.approx(answer.probability, abs=1e-4)
            assert line.get("accepted") == answer.accepted
    assert "It is a cascade" in (pack.path / "README.md").read_text("utf-8")

    model = (
        pc.pack_model(cascade.path, target="triton", precision="fp32").path / "small_classifier/1/model.onnx"
    )
    onnx.checker.check_model(model, full_check=True)
    images = cascade.preprocess.normalize(TEST_SET.images)
    session = open_session(model)
    for rows in (slice(30), np.flatnonzero(~expected[1])[:2], np.flatnonzero(expected[1])[:1]):
        assert session.run(None, {"images": images[rows]})[0] == pytest.approx(expected[0][rows], abs=1e-3)
    if has_threshold:
        assert session.run(None, {"images": images[:30]})[1][:, 0].tolist() == [
            answer.accepted for answer in answers
        ]
    with pytest.raises(pc.BadInput, match="only on ONNX Runtime"):
        pc.pack_model(cascade.path, target="triton", engine="trt")


@needs_tensorrt
def test_both_models_get_a_tensorrt_engine(cascade):
    plans = pc.build_engines(cascade.path, precision="fp32", batch_size=4, optimization_level=0)
    assert [plan.path.parent.parent.name for plan in plans] == ["small", "original"]


def test_a_read_only_copy_holds_the_original_too(cascade, expected, monkeypatch):
    monkeypatch.setattr(workspace.files, "takes_files", lambda folder: folder != cascade.path)
    copy = workspace.writable(cascade)
    assert copy.path != cascade.path
    assert pc.Classifier.open(copy.path).logits(TEST_SET.images[:30]) == pytest.approx(
        expected[0][:30], abs=1e-3
    )


def test_its_format_and_its_original_are_checked_and_go_with_it(cascade, demo):
    assert cascade.manifest.to_json()["format"] == 4
    moved = (cascade.path / "original").rename("elsewhere")
    with pytest.raises(pc.BadInput, match="does not hold the model that this bundle was compressed from"):
        pc.Classifier.open(cascade.path)
    moved.rename(cascade.path / "original")
    pc.load_model(f"{demo.json['bundle']}/onnx/fp32.onnx", out=cascade.path, overwrite=True)
    assert not (cascade.path / "original").exists()
