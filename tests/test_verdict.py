import re

import numpy as np
import pytest

from pipeline.measure.accuracy import NO_LABEL, Scorer
from pipeline.results import columns
from tests.helpers import check_schema, pipe, ruin_range
from tests.made_up import result, row, spoiled, truth


def test_the_fastest_row_that_is_not_lost_is_named():
    targets, labels = truth()
    outcome = result(
        targets,
        row("torch fp32", labels, 100),
        row("ort fp32", labels, 200),
        row("openvino fp32", labels, 201),
        row("ort int8", spoiled(labels, 0.05), 900),
        row("openvino int8", spoiled(labels, 0.002), 500),
    )
    check_schema(outcome.to_json())
    assert [judged.verdict for judged in outcome.rows] == ["kept", "kept", "kept", "lost", "kept"]
    assert (
        outcome.ship["latency"]["row"] == outcome.ship["throughput"]["row"] == "openvino-cpu-int8-b32-pillow"
    )
    assert outcome.ship["sentence"].startswith(
        "Ship onnx/int8.onnx with openvino for both latency and throughput. Speed: "
    )
    low, high = outcome.rows[-1].speedup["interval"]
    assert low < 5 < high
    rank = columns.speed_rank(outcome.rows)
    assert [rank.cell(ranked) for ranked in outcome.rows] == ["5", "3=", "3=", "1", "2"]
    lost = outcome.rows[3].comparison
    assert lost["top1_change"] == pytest.approx(outcome.rows[3].top1 - outcome.rows[0].top1)
    assert lost["labels_changed"] == np.sum(spoiled(labels, 0.05) != labels)


def test_latency_is_judged_at_the_smallest_batch_against_pytorch_there():
    targets, labels = truth()
    rows = [
        ("torch fp32", 100, 32),
        ("torch fp32", 50, 1),
        ("ort fp32", 150, 1),
        ("ort int8", 100, 1),
        ("ort int8", 400, 32),
    ]
    ship = result(targets, *(row(name, labels, rate, size) for name, rate, size in rows)).ship
    assert (ship["latency"]["row"], ship["throughput"]["row"]) == (
        "ort-cpu-fp32-b1-pillow",
        "ort-cpu-int8-b32-pillow",
    )
    assert ship["latency"]["speedup"]["ratio"] == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize("labelled", [True, False])
def test_an_undecided_row_is_named_plainly_and_never_under_strict(labelled):
    targets, labels = truth(100)

    def ship(strict):
        rows = row("torch fp32", labels, 100), row("ort int8", labels, 400)
        return result(targets, *rows, strict=strict, labelled=labelled).ship

    assert ship(False)["throughput"]["verdict"] == "undecided"
    sentence = ship(False)["sentence"]
    assert sentence.startswith("Fastest, but its accuracy is not confirmed: ")
    assert re.search(
        r"about 3\d\d test images are needed \(100 given\)" if labelled else "not measured", sentence
    )
    assert ("Fastest with confirmed accuracy: onnx/fp32.onnx with torch." in sentence) == labelled
    assert "Ship" not in sentence
    assert ship(True)["throughput"]["row"] == "torch-cpu-fp32-b32-pillow"


def test_without_labels_a_row_that_changes_many_is_not_named():
    targets, labels = truth(500)
    rows = (
        row("torch fp32", labels, 100),
        row("ort fp32", labels, 200),
        row("ort int8", spoiled(labels, 0.3), 400),
    )
    assert result(targets, *rows, labelled=False).ship["throughput"]["row"] == rows[1].id


def test_a_tuned_row_on_streams_is_not_passed_over_for_pytorch():
    targets, labels = truth()
    rows = row("torch fp32", labels, 100), row("ort int8", labels, 400, batch_size=4, streams=2)
    assert result(targets, *rows).ship["latency"]["row"] == rows[1].id


def test_a_rare_class_that_regresses_loses_the_row_though_the_total_holds():
    targets, labels = truth(classes=9)
    targets[:12] = labels[:12] = 9
    blind = np.where(labels == 9, 0, labels)
    outcome = result(
        targets, row("torch fp32", labels, 100), row("ort int8", blind, 400), names=[*"012345678", "crack"]
    )
    assert outcome.rows[1].top1 > 0.998 * outcome.rows[0].top1
    assert (outcome.rows[1].verdict, outcome.ship["throughput"]["row"]) == ("lost", outcome.reference)
    assert "The recall of class 'crack' falls from 100% to 0%" in outcome.rows[1].verdict_reason


def test_one_output_that_is_not_finite_loses_the_row():
    scorer = Scorer(3, np.array([0, 1, 0]))
    scorer.add(np.arange(3), np.array([[2, 0], [0, 2], [np.nan, 0]], np.float32))
    assert (scorer.top_labels().tolist(), scorer.accuracy().top1) == ([0, 1, NO_LABEL], 2 / 3)
    assert scorer.accuracy().loss == pytest.approx(np.log1p(np.exp(-2)))
    targets, labels = truth()
    outcome = result(
        targets, row("torch fp32", labels, 100), row("ort fp16", np.append(labels[:-1], NO_LABEL), 400)
    )
    assert (outcome.rows[1].verdict, outcome.ship["latency"]["row"]) == ("lost", outcome.reference)


@pytest.mark.parametrize(("noise", "warned"), [(0.02, False), (0.3, True)])
def test_a_noisy_machine_gets_a_warning(notes, noise, warned):
    targets, labels = truth(100)
    result(targets, row("torch fp32", labels, 100, noise=noise))
    assert any("noisy" in note for note in notes) == warned


def test_a_lost_row_fails_the_command_only_if_it_was_named(digits, tmp_path):
    ruin_range(digits, "linear", 200)
    common = "bench", "--engine", "ort", "--device", "cpu", "--iterations", 4
    done = pipe(*common, cwd=tmp_path)
    assert done.stdout.splitlines()[-3].startswith("Ship onnx/fp32.onnx with ort")
    assert "Lost: ort-cpu-int8" in done.stdout
    assert "too few for a reliable p99 or p90" in done.stderr
    document = pipe(*common, "--precision", "int8", "--json", cwd=tmp_path, status=1).json
    assert (document["rows"][1]["verdict"], document["ship"]["latency"]["row"]) == (
        "lost",
        document["reference"],
    )
