"""The command line, run as a user runs it."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from PIL import Image

import pipeline
from pipeline.data.sources import open_data
from pipeline.engines.tensorrt import library as tensorrt_library
from pipeline.system import environment
from stages.cli import entry
from stages.cli import registry as command_registry
from stages.listing import listing
from tests.helpers import digit_files, interrupt, needs_no_gpu, needs_tensorrt, pipe

HEAVY = {"torch", "timm", "onnx", "onnxruntime", "sklearn", "nvidia", "tensorrt_rtx", "openvino"}


def imported(done):
    return set(re.findall(r"^import time:.*\| +(\w+)$", done.stderr, re.MULTILINE))


@pytest.fixture
def seven(tmp_path):
    images = open_data("digits").split("train")
    (tmp_path / "pictures").mkdir()
    Image.fromarray(images.images[images.targets == 7][0]).save(tmp_path / "pictures/[bold]seven.png")
    return tmp_path / "pictures/[bold]seven.png"


def test_run_with_no_arguments_goes_through_every_stage(demo):
    document = demo.json
    assert len(document["history"]) == 30
    made = {artifact["path"] for artifact in document["artifacts"]}
    assert made >= {row["artifact"]["path"] for row in document["rows"] if row["engine"] != "torch"}
    if not document["environment"]["gpus"]:
        assert {artifact["target"] for artifact in document["artifacts"]} == {"any", "cpu"}
        assert {artifact["precision"] for artifact in document["artifacts"]} == {"fp32", "int8"}
    assert all(Path(artifact["path"]).is_file() for artifact in document["artifacts"])
    assert {row["engine"] for row in document["rows"]} >= {"torch", "ort"}
    for row in document["rows"]:
        assert (row["status"], row["images"]) == ("ok", 355)
        assert min(row["top1"], row["agreement"]) >= 0.97
        assert row["latency_ms"]["p50"] <= row["latency_ms"]["p90"] <= row["latency_ms"]["p99"]
        assert min(row["images_per_s"], row["fed_images_per_s"], row["peak_memory_mb"]) > 0
        assert row["tuned"] or row["feed"] == ("dali" if environment.version("dali") else "pillow")
        assert (row["hardware"] == document["environment"]["cpu"]) == (row["device"] == "cpu")
    (tuned,) = (row for row in document["rows"] if row["tuned"])
    assert (tuned["engine"], tuned["objective"]) == (document["tuning"]["engine"], "throughput")
    assert "pipe run --data my-photos" in demo.stderr


@pytest.mark.slow
def test_the_stages_follow_one_another_with_no_arguments(tmp_path):
    trained = pipe("train", "--epochs", 4, cwd=tmp_path)
    exported = pipe("export", cwd=tmp_path)
    benched = pipe("bench", "--save", "out/result.json", cwd=tmp_path, env={"COLUMNS": "80"})
    assert "Using the newest bundle, artifacts/digits-cifar_resnet8" in benched.stderr
    assert "Exporting" not in benched.stderr
    for done in (trained, exported, benched):
        assert "pipe run --data my-photos" in done.stdout
        assert "\x1b" not in done.stdout + done.stderr
    for row in json.loads((tmp_path / "out/result.json").read_text())["rows"]:
        name = rf"{row['engine']} (?:{row['device']} )?{row['precision']}"
        (line,) = re.findall(rf"^{name} +{row['top1']:.2%} +{row['verdict']} .*x$", benched.stdout, re.M)
        assert len(line) <= 80


def test_verbose_shows_the_other_columns(digits, tmp_path):
    arguments = "bench", "--engine", "ort", "--precision", "fp32", "--rounds", 2, "--iterations", 2
    assert "peak" not in pipe(*arguments, cwd=tmp_path).stdout
    assert "peak" in pipe(*arguments, "--verbose", cwd=tmp_path).stdout


@pytest.mark.parametrize("command", command_registry.NAMES)
def test_help_has_an_example_and_imports_nothing_heavy(command, tmp_path):
    done = pipe(command, "--help", cwd=tmp_path, python_flags=["-X", "importtime"])
    assert f"Example: pipe {command}" in done.stdout
    assert imported(done) & (HEAVY | {"typer"}) == {"typer"}


def test_predict_on_onnx_runtime_never_imports_torch(digits, seven, tmp_path):
    done = pipe("predict", seven, "--bundle", "digits", cwd=tmp_path, python_flags=["-X", "importtime"])
    name, *guesses = done.stdout.splitlines()
    assert (name, len(guesses), guesses[0].split()[1]) == (str(seven), 5, "7")
    assert imported(done) & HEAVY == {"onnxruntime"}


@pytest.mark.parametrize("flags", [("--engine", "torch"), ("--precision", "int8", "--device", "cpu")])
def test_predict_finishes_the_good_files_and_names_the_bad(digits, seven, tmp_path, flags):
    (seven.parent / "a.jpg").write_text("not an image")
    arguments = "predict", "pictures", "gone.png", "--bundle", digits.path, "--top", 99, "--json"
    good, bad, gone = pipe(*arguments, *flags, cwd=tmp_path, status=2).json["predictions"]
    assert "a.jpg" in bad["error"]
    assert "gone.png" in gone["error"]
    assert (good["top"][0]["index"], good["top"][0]["label"]) == (7, "7")
    assert sum(guess["probability"] for guess in good["top"]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("frobnicate", "No such command"),
        ("bench --no-such-flag", "--no-such-flag"),
        ("bench --engine tensorflow", "torch, torch-compile, ort, openvino, trt"),
        ("bench --device gpu", "cuda[:N]"),
        ("bench --batch-size 0", "from 1"),
        ("bench --batch-size 1,x", "whole numbers"),
        ("bench --data nowhere", "'nowhere' does not exist"),
        ("bench --save artifacts", "Cannot write"),
        ("eval nowhere", "nowhere does not exist"),
        ("eval --data digits --split dev", "train, val, test"),
        ("export artifacts", "not a bundle"),
        ("export --precision int4", "fp32, tf32, fp16, bf16, int8"),
        ("export digits --precision tf32", "no file of its own"),
        ("export --keep-accuracy 99", "as in 0.99"),
        ("export --recipe artifacts/digits/bundle.json", "A recipe has no"),
        ("export --recipe artifacts/digits/onnx/fp32.onnx", "holds no recipe"),
        ("tune --objective speed", "throughput, latency"),
        ("tune --max-latency nan", "milliseconds"),
        ("bench digits --tuned --engine ort", "as it is"),
        ("predict artifacts --save labels.xlsx", ".jsonl or .csv"),
        ("predict artifacts --format csv", "both write to standard output"),
        ("pack --target docker", "standalone, triton"),
        ("pack --engine torch", "takes --engine ort or openvino"),
        ("pack --with-plan", "only with --target triton"),
        ("list models", "bundles, architectures, data"),
        ("export --workspace 1", "No such option"),
        ("profile --cuda-graphs off", "only to whole batches"),
        ("pretrain --label-smoothing 0.1", "only where there are labels"),
        ("load", "SOURCE"),
        ("load gone.pth", "gone.pth does not exist"),
        ("load artifacts/digits/onnx/fp32.onnx --arch resnet18", "--arch does not apply"),
        ("load artifacts/digits", "is a bundle already"),
        ("load gone.py:Net", "gone.py does not exist"),
        ("bench --timeout 0", "--timeout"),
        ("bench --cuda-graphs yes", "on, off"),
        ("build --optimization-level 6", "from 0 to 5"),
        ("load artifacts/digits/bundle.json --arch cifar_resnet8", "not a checkpoint"),
        ("load timm/resnet18 --size 1x2x3", "N or HxW"),
        ("predict gone.jpg", "gone.jpg does not exist"),
        ("predict artifacts", "no images"),
        ("train --data digit", "Did you mean digits"),
        ("train --out artifacts/digits", "--overwrite"),
        ("train --batch-size 70000", "65,536"),
        ("train --epochs 0", "--epochs"),
        ("train --lr 1e39", "--lr"),
        ("train --momentum nan", "--momentum"),
        ("train --optimizer lion", "sgd, adam, adamw"),
        ("train --augment blur", "pad-crop"),
        ("train --augment none,mirror", "none cannot be combined with other augmentations"),
        ("train --schedule cosine --step-every 3", "--schedule step"),
        ("train --freeze -1", "or all"),
        ("train --model-arg shortcut", "NAME=VALUE"),
        ("train --config gone.toml", "gone.toml"),
        ("train artifacts/digits", "add --resume"),
        ("train nowhere --resume", "no run to resume in nowhere"),
        ("train --precision int8", "fp32, bf16, fp16"),
        ("summary resnet18 --arch resnet50", "Name one"),
        ("train --data ~nobody-at-all/x", "does not exist"),
        ("load artifacts/digits/weights.safetensors --arch=", "--arch"),
        ("run timm/resnet18 --epochs 3", "only when pipe trains"),
        ("run artifacts/digits --size 64", "only to a new bundle"),
        ("run --calibration nowhere", "does not exist"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(digits, tmp_path, arguments, message):
    done = pipe(*arguments.split(), "--json", cwd=tmp_path, status=2)
    assert message in done.json["error"]
    assert done.stderr == f"Error: {done.json['error']}\n"


@needs_no_gpu
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        pytest.param("bench --engine trt", "built, but needs an NVIDIA GPU to run", marks=needs_tensorrt),
        ("bench --engine ort --device cuda", "needs an NVIDIA GPU"),
        ("eval --device cuda:1", "needs an NVIDIA GPU"),
        ("train --device cuda", "needs an NVIDIA GPU"),
        ("predict pictures --bundle digits --device cuda", "needs an NVIDIA GPU"),
    ],
)
def test_a_gpu_that_is_not_there_is_status_3_and_no_figure(digits, seven, tmp_path, arguments, message):
    document = pipe(*arguments.split(), "--json", cwd=tmp_path, status=3).json
    assert message in document["error"]
    assert all(row["status"] == "skipped" and row["latency_ms"] is None for row in document.get("rows", []))


def test_a_senseless_combination_is_a_skipped_row(digits, tmp_path):
    arguments = "eval", "--engine", "torch,ort", "--precision", "int8", "--device", "cpu", "--json"
    skipped, ran = pipe(*arguments, cwd=tmp_path).json["rows"]
    assert (skipped["status"], ran["status"]) == ("skipped", "ok")
    assert "--engine ort" in skipped["reason"]


@needs_no_gpu
def test_doctor(tmp_path):
    done = pipe("doctor", "--json", cwd=tmp_path, env={"CXX": "no-such-compiler"})
    checks = {(check["name"], check["device"]): check for check in done.json["checks"]}
    assert "Install no-such-compiler" in checks["torch-compile", "cpu"]["detail"]
    assert checks["onnxruntime package", None]["status"] == "ok"
    assert {checks[name, "cpu"]["status"] for name in ("torch", "ort", "pillow", "memory")} == {"ok"}
    assert {checks[name, "cuda"]["status"] for name in ("torch", "ort", "trt", "dali")} == {"unavailable"}
    assert (checks["trt build", None]["status"] == "ok") == (tensorrt_library.installed() == "tensorrt_rtx")
    assert not list(tmp_path.iterdir())


def test_a_closed_pipe_is_no_failed_check_and_loses_no_result(digits, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = "eval", "--engine", "ort", "--precision", "fp32", "--save", "kept.json"
    pipe(*arguments, cwd=tmp_path, stdout=writer, status=141)
    os.close(writer)
    assert json.loads((tmp_path / "kept.json").read_text())["rows"][0]["images"] == 355


def test_list(digits, tmp_path):
    from pipeline.models.zoo import registry

    done = pipe("list", "--json", cwd=tmp_path, python_flags=["-X", "importtime"])
    (bundle,) = done.json["bundles"]
    assert (bundle["path"], bundle["classes"], bundle["results"]) == (str(digits.path), 10, 1)
    assert {"fp32", "int8-cpu"} <= {*bundle["onnx"]}
    assert {"name": "cifar10", "state": "to download"} in done.json["data_sets"]
    assert not imported(done) & HEAVY
    assert {*done.json["architectures"]} <= {*registry.names()}
    assert listing("architectures", "VISION/resnet1?")["architectures"] == [
        f"torchvision/resnet{n}" for n in (101, 152, 18)
    ]


def test_version_and_completion(tmp_path):
    assert pipe("--version", cwd=tmp_path).stdout == f"pipe {pipeline.__version__}\n"
    for typed, expected in (
        ("pipe bench-", ["bench-train", "bench-feed"]),
        ("pipe pack --tar", ["--target"]),
    ):
        env = {"_PIPE_COMPLETE": "complete_bash", "COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
        assert pipe(cwd=tmp_path, env=env).stdout.split() == expected


NOISY = """
import logging, os, warnings
from torch import nn

library = logging.getLogger("library")
library.addHandler(logging.StreamHandler())
library.warning("noise from a logger")
library.warning("noise from a slip:", 3)
warnings.warn("noise from a warning")
os.write(2, b"noise from native code")

def net():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
"""


def test_what_libraries_say_goes_to_the_bundles_log(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    done = pipe("load", "noisy.py:net", "--size", 8, "--out", "net", cwd=tmp_path)
    assert "noise" not in done.stdout + done.stderr
    log = (tmp_path / "net/pipe.log").read_text()
    assert {*re.findall(r"noise from \w+ \w+", log)} == {*re.findall(r"noise from \w+ \w+", NOISY)}
    assert "pipe load noisy.py:net" in log


def test_a_run_that_is_stopped_keeps_its_log(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_DISPLAY_ENV", "true")  # at which torch's OpenMP prints as it loads
    interrupt("train", "--out", "net", cwd=tmp_path, after="Epoch  2 ", sent=signal.SIGINT, status=130)
    assert "OPENMP DISPLAY" in (tmp_path / "net/pipe.log").read_text()


def test_predict_expands_wildcards_as_windows_shells_do_not(digits, seven, tmp_path):
    (found,) = pipe("predict", "pictures/*.png", "--bundle", "digits", "--json", cwd=tmp_path).json[
        "predictions"
    ]
    assert found["top"][0]["label"] == "7"


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
@pytest.mark.parametrize("output", [(), ("--json",), ("--format", "csv")])
def test_a_full_standard_output_gets_one_message(digits, tmp_path, output):
    image = digit_files(tmp_path)[0]
    with Path("/dev/full").open("w") as full:
        failed = pipe("predict", image, "--bundle", "digits", *output, cwd=tmp_path, stdout=full, status=4)
    (message,) = failed.stderr.splitlines()
    assert message.startswith("Error: ")


def test_a_closed_standard_output_gets_one_message(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdout", None)
    with pytest.raises(SystemExit, match="2"):
        entry.main()
    assert "Standard output is closed" in capsys.readouterr().err
