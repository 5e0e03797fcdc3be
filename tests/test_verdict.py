import numpy as np
import pytest

from pipeline.measure.accuracy import NO_LABEL, Scorer
from pipeline.results import cells
from tests.helpers import check_schema, pipe, ruin_range
from tests.made_up import result, row, spoiled, truth


def test_the_fastest_row_that_is_not_lost_is_named():
    targets, labels = truth()
    made = result(
        targets,
        row("torch fp32", labels, 100),
        row("ort fp32", labels, 200),
        row("openvino fp32", labels, 201),
        row("ort int8", spoiled(labels, 0.05), 900),
        row("openvino int8", spoiled(labels, 0.002), 500),
    )
    check_schema(made.to_json())
    assert [each.verdict for each in made.rows] == ["kept", "kept", "kept", "lost", "kept"]
    assert made.ship["latency"]["row"] == made.ship["throughput"]["row"] == "openvino-cpu-int8-b32-pillow"
    assert made.ship["sentence"].startswith(
        "Ship onnx/int8.onnx with openvino for both latency and throughput ("
    )
    low, high = made.rows[-1].speedup["interval"]
    assert low < 5 < high
    assert [place.endswith("=") for place in cells.places(made.rows)] == [
        False,
        True,
        True,
        False,
        False,
    ]
    lost = made.rows[3].comparison
    assert lost["top1_change"] == pytest.approx(made.rows[3].top1 - made.rows[0].top1)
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
    assert ("undecided on 100 images, about 3" if labelled else "accuracy not measured") in ship(False)[
        "sentence"
    ]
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
    rows = row("torch fp32", labels, 100), row("ort int8", labels, 400, batch_size=4)
    rows[1].options["streams"] = 2
    assert result(targets, *rows).ship["latency"]["row"] == rows[1].id


def test_a_rare_class_that_is_ruined_loses_the_row_though_the_total_holds():
    targets, labels = truth(classes=9)
    targets[:12] = labels[:12] = 9
    blind = np.where(labels == 9, 0, labels)
    made = result(
        targets, row("torch fp32", labels, 100), row("ort int8", blind, 400), names=[*"012345678", "crack"]
    )
    assert made.rows[1].top1 > 0.998 * made.rows[0].top1
    assert (made.rows[1].verdict, made.ship["throughput"]["row"]) == ("lost", made.reference)
    assert "'crack', whose recall falls from 100% to 0%" in made.rows[1].verdict_reason


def test_one_output_that_is_not_finite_loses_the_row():
    scorer = Scorer(3, np.array([0, 1, 0]))
    scorer.add(np.arange(3), np.array([[2, 0], [0, 2], [np.nan, 0]], np.float32))
    assert (scorer.top_labels().tolist(), scorer.accuracy().top1) == ([0, 1, NO_LABEL], 2 / 3)
    assert scorer.accuracy().loss == pytest.approx(np.log1p(np.exp(-2)))
    targets, labels = truth()
    made = result(
        targets, row("torch fp32", labels, 100), row("ort fp16", np.append(labels[:-1], NO_LABEL), 400)
    )
    assert (made.rows[1].verdict, made.ship["latency"]["row"]) == ("lost", made.reference)


@pytest.mark.parametrize(("noise", "warned"), [(0.02, False), (0.3, True)])
def test_a_noisy_machine_gets_a_warning(notes, noise, warned):
    targets, labels = truth(100)
    result(targets, row("torch fp32", labels, 100, noise=noise))
    assert any("noisy" in note for note in notes) == warned


def test_a_lost_row_fails_the_command_only_if_it_was_named(digits, tmp_path):
    ruin_range(digits, "linear", 200)
    common = "bench", "--engine", "ort", "--device", "cpu", "--iterations", 4
    done = pipe(*common, cwd=tmp_path)
    assert done.stdout.splitlines()[-1].startswith("Ship onnx/fp32.onnx with ort")
    assert "Lost: ort-cpu-int8" in done.stdout
    assert "too few for a firm p99 or p90" in done.stderr
    document = pipe(*common, "--precision", "int8", "--json", cwd=tmp_path, status=1).json
    assert (document["rows"][1]["verdict"], document["ship"]["latency"]["row"]) == (
        "lost",
        document["reference"],
    )
