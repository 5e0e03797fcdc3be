"""How `run`, `bench` and `eval` end: one table and a recommendation, within 100 columns."""

from dataclasses import replace
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest

from pipeline.results import recommendation
from pipeline.results.records import Row
from pipeline.system.devices import CUDA, Device
from stages.bench import Outcome
from stages.cli import advice
from stages.cli.benchmark_output import print_benchmark
from stages.cli.terminal import Terminal
from stages.common.artifacts import Artifact
from tests.made_up import result, row, spoiled, truth

TARGETS, LABELS = truth()
PLAN = "engines/int8-b128-tensorrt-10.13.3.9-NVIDIA-H100-80GB-HBM3.plan"


@pytest.fixture
def printed(capsys, monkeypatch):
    monkeypatch.setattr(advice, "next_steps", lambda *_, **__: None)
    monkeypatch.delenv("COLUMNS", raising=False)

    def lines(measured, artifacts=None, **how):
        bundle = SimpleNamespace(path=Path("/bundle"))
        terminal = Terminal(measured.command, as_json=False)
        print_benchmark(terminal, bundle, Outcome(measured, None, None), None, artifacts, **how)
        return capsys.readouterr().out.splitlines()

    return lines


def table_count(lines):
    return sum(line.startswith("───") for line in lines)


def crowded():
    """GPU rows at several batch sizes, feeds and input types, and two tuned rows."""
    rows = [row("torch fp32", LABELS, 1000, device=CUDA, feed="dali")]
    for name, batch_size, feed, graphs in product(
        ("torch-compile fp16", "trt int8"), (1, 1024), ("dali", "pillow"), (True, False)
    ):
        config = {"feed": feed, "device": Device("cuda", 1), "input_type": "uint8", "cuda_graphs": graphs}
        rows.append(row(name, spoiled(LABELS, 0.01), 1_200_000, batch_size, **config))
        rows[-1].options["cuda_graphs"] = graphs
        rows[-1].artifact["path"] = f"/bundle/{PLAN}"
        rows[-1].copy_ms = {"host_to_device": 1.5, "device_to_host": 0.01}
    for objective, streams in (("throughput", 16), ("latency", 1)):
        tuned = row("openvino int8", LABELS, 3000, 4, feed="simd", threads=16, streams=streams)
        rows.append(replace(tuned, tuned=True, objective=objective))
    return result(TARGETS, *rows)


def test_many_kinds_of_row_fit_one_table(printed):
    measured = crowded()
    lines = printed(measured)
    assert (table_count(lines), max(map(len, lines)) <= 100) == (1, True)
    assert sum(f"{measured.rows[1].top1:.2%}  inconclusive" in line for line in lines) == 16
    assert "Tuned for throughput: batch 4, feed simd, streams 16" in lines
    assert "…" not in "".join(lines)


def test_verbose_has_the_other_columns(printed):
    for header in ("p99", "McNemar", "copy in", "rank"):
        assert header in "".join(printed(crowded(), verbose=True))
        assert header not in "".join(printed(crowded()))


@pytest.mark.parametrize("width", [60, 80])
def test_a_narrow_terminal_cuts_no_number(printed, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    measured = result(TARGETS, row("torch fp32", LABELS, 100), row("openvino int8", LABELS, 12_000, 4))
    lines = printed(measured)
    assert max(map(len, lines)) <= width
    assert f"{measured.rows[1].images_per_s:,.0f}" in "".join(lines)
    assert "…" not in "".join(lines)


def test_it_ends_with_the_recommendation(printed):
    measured = result(TARGETS, row("torch fp32", LABELS, 100, noise=0), row("ort int8", LABELS, 400, noise=0))
    top1 = f"{measured.rows[0].top1:.2%}"
    ending = printed(measured)[-3:]
    assert ending == [
        "Ship onnx/int8.onnx with ort for both latency and throughput.",
        "  Speed: 80.0 ms per batch of 32, 320 img/s end-to-end, 4.00x PyTorch's throughput.",
        f"  Accuracy: top-1 {top1} against the reference's {top1}, confirmed to keep 99% of it.",
    ]
    assert " ".join(ending).split() == measured.ship["sentence"].split()


def test_nothing_is_shipped_while_one_pick_is_unconfirmed():
    rows = [
        row("torch fp32", LABELS, 100),
        row("ort fp32", LABELS, 150, batch_size=1),
        row("openvino fp32", LABELS, 200),
        row("ort int8", spoiled(LABELS, 0.01), 400),
    ]
    latency, throughput, confirmed = recommendation.describe(result(TARGETS, *rows))
    assert latency.headline == "Best latency: onnx/fp32.onnx with ort."
    assert throughput.headline.startswith("Best throughput, but its accuracy is not confirmed: ")
    assert confirmed.headline == "Fastest with confirmed accuracy: onnx/fp32.onnx with openvino."


def test_eval_has_one_table_of_accuracy(printed):
    untimed = dict.fromkeys(("latency_ms", "images_per_s", "fed_images_per_s", "rounds"))
    rows = [replace(timed, top5=0.99, balanced_top1=0.9, loss=0.5, **untimed) for timed in crowded().rows]
    lines = printed(result(TARGETS, *rows))
    assert (table_count(lines), max(map(len, lines)) <= 100) == (1, True)
    assert ("top-5" in "".join(lines), "img/s" in "".join(lines)) == (True, False)


def test_the_files_fit_too(printed):
    int8 = {"judgement": {"kept": 0.999}, "recipe": {"keep_float": ["conv1", "fc"]}, "share_in_float": 0.1}
    plan = Artifact("int8", "tensorrt", Path("/bundle", PLAN), "0", 10**8, True, {"int8": int8})
    lines = printed(crowded(), [plan])
    assert max(map(len, lines)) <= 100
    assert any(line.startswith(f"{PLAN}  100.0 MB") for line in lines)


def test_a_compressed_model_shares_the_table_and_is_no_baseline(printed):
    reference = row("torch fp32", LABELS, 100)
    small = row("torch fp32", LABELS, 300)
    small = replace(small, id=Row.of(small.config, small.feed, "compressed").id, model="compressed")
    measured = result(TARGETS, reference, small)
    assert (small.id, small.speedup["against"]) == (f"{reference.id}-compressed", reference.id)
    assert any(line.startswith("compressed torch fp32 ") for line in printed(measured))
