import csv
import io
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

from pipeline.data.dataset import content_digest
from pipeline.engines.base import RunConfig
from pipeline.files import write_json
from pipeline.results.records import Row
from pipeline.results.result_files import Stored
from pipeline.system.devices import CUDA
from stages import report
from stages.report import charts
from stages.report.classes import confident_mistakes
from tests.helpers import opened, photo, pipe
from tests.made_up import result, row, spoiled, truth

AWKWARD = "=1+1 <img src=//x.invalid/a> [link](//x.invalid) | [bold]\x1b[31m " + "long" * 12


def stored(classes, folder):
    """With a lost row, a failed one, and awkward text wherever there is room for text."""
    targets, labels = truth(3000, classes)
    failed = Row.of(RunConfig("trt", CUDA, "fp16"), "dali")
    failed.status, failed.reason = "failed", AWKWARD
    worse = spoiled(labels, 0.1)
    rows = row("torch fp32", labels, 100), row("ort fp32", labels, 200), row("ort int8", worse, 500), failed
    outcome = result(targets, *rows, names=[f"{AWKWARD} {index}" for index in range(classes)])
    for scored in outcome.ran:
        scored.confidences = np.linspace(0.4, 1, len(targets)).tolist()
    photo(300, 200).save(picture := folder / "<b>cat.jpg")
    here, gone = np.flatnonzero(worse != labels)[:2].tolist()
    outcome.data["changed"] = [
        {"index": here, "digest": content_digest(str(picture)), "path": str(picture)},
        {"index": gone, "digest": "another", "path": str(picture)},
    ]
    return Stored(outcome, folder / "result.json", None)


@pytest.mark.parametrize("width", [360, 1280])
@pytest.mark.parametrize("classes", [2, 10, 1000])
def test_the_page_in_a_browser(browser, tmp_path, classes, width):
    saved = stored(classes, tmp_path)
    page = opened(browser, report.write([saved]), width)
    assert page.inner_text(".ship").split() == saved.result.ship["sentence"].split()
    shipped = saved.result.row(saved.result.ship["throughput"]["row"])
    assert page.locator("h1 + .summary b").all_inner_texts() == [
        f"{shipped.top1:.1%} right",
        f"{1000 / shipped.fed_images_per_s:.2f} ms an image",
        "fp32 on ort",
    ]
    assert "pipe threshold" in page.inner_text(".doubts")
    if classes < 1000:
        assert page.locator(".matrix tr:first-child th span").first.text_content().startswith("=1+1 <img")
    assert page.locator("h2").all_inner_texts() == [
        *(
            "The statistics",
            "Accuracy against speed",
            "Latency",
            "Throughput by batch size",
            "End-to-end time",
            "Recall per class",
        ),
        "Worst confusions" if classes == 1000 else "Confusion matrix",
        *("The most confident mistakes", "Reliability", "Accuracy against coverage"),
        *("Labels that changed", "Rows that did not run", "How this was measured"),
    ]
    assert AWKWARD.replace("\x1b", "?") in page.inner_text("body")
    assert [page.locator(selector).count() for selector in ("a", "script", ".mark")] == [0, 0, 3]
    changed = page.locator("section", has_text="Labels that changed")
    assert [changed.locator(selector).count() for selector in ("img", ".gone")] == [1, 1]


def test_mistakes_are_grouped_by_confusion_and_the_surest_come_first(tmp_path):
    targets = np.array([0, 0, 0, 1, 1, 2])
    scored = row("torch fp32", np.array([1, 1, 0, 1, 2, 2]), 100)
    scored.confidences = [0.6, 0.8, 1, 1, 0.99, 1]
    outcome = result(targets, scored, names=["cat", "dog", "fox"])
    outcome.data["paths"] = [str(tmp_path / f"{index}.png") for index in range(6)]
    for seed, path in enumerate(outcome.data["paths"]):
        photo(30, 20, seed).save(path)
    outcome.data["digests"] = list(map(content_digest, outcome.data["paths"]))
    groups = confident_mistakes(outcome, scored)
    assert [(group["truth"], group["predicted"], group["count"]) for group in groups] == [
        ("cat", "dog", 2),
        ("dog", "fox", 1),
    ]
    assert [(image["name"], sure) for image, sure in groups[0]["images"] if image["url"]] == [
        ("1.png", 0.8),
        ("0.png", 0.6),
    ]


@pytest.mark.parametrize("width", [360, 1280])
def test_run_leaves_a_report(browser, demo, width):
    page = opened(browser, demo.json["report"], width)
    assert page.inner_text(".ship").split() == demo.json["ship"]["sentence"].split()
    assert "Training" in page.locator("h2").all_inner_texts()


def test_text_stays_text_in_tables(tmp_path):
    saved = [stored(10, tmp_path)]
    *ran, failed = csv.DictReader(io.StringIO(report.render(saved, "csv")))
    assert failed["reason"] == "'" + AWKWARD.replace("\x1b", "?")
    assert float(ran[2]["top1_change"]) == saved[0].result.rows[2].comparison["top1_change"] < 0

    page = MarkdownIt("commonmark").enable("table").render(report.render(saved, "md"))
    assert (page.count("<tr>"), "<img" in page, "<a " in page, "\x1b" in page) == (4, False, False, False)
    assert "&lt;img src=//x.invalid/a&gt; [link](//x.invalid) | [bold]" in page


def test_results_are_merged_and_the_printed_command_runs(digits, demo, tmp_path):
    write_json(tmp_path / "other.json", stored(10, tmp_path).result.to_json())
    done = pipe("report", "digits", "other.json", "--format", "csv", cwd=tmp_path)
    runs = [line["run"] for line in csv.DictReader(io.StringIO(done.stdout))]
    assert runs == ["1"] * len(demo.json["rows"]) + ["2"] * 4
    assert "different test images" in done.stderr
    page = Path(pipe("report", "digits", "other.json", "--json", cwd=tmp_path).json["report"])
    assert (page, "Run 2: Ship onnx/fp32.onnx" in page.read_text("utf-8")) == (
        digits.path / "results/report.html",
        True,
    )

    (tuned,) = (record for record in demo.json["rows"] if record["tuned"])
    command = (
        page.read_text("utf-8")
        .split("<pre>pipe bench ")[demo.json["rows"].index(tuned) + 1]
        .partition("<")[0]
    )
    (again,) = pipe("eval", "digits", *command.split()[1:], "--json", cwd=tmp_path).json["rows"]
    assert (again["id"], again["top_labels"]) == (tuned["id"], tuned["top_labels"])


def test_the_pareto_front_and_the_axes():
    assert charts.pareto_front([(1, 9), (2, 9), (3, 5), (4, 7), (5, 1)]) == [(5, 1), (4, 7), (2, 9)]
    assert [text for _, text in charts.ChartAxis.over([80.9, 84.8]).ticks()] == ["81", "82", "83", "84", "85"]
    assert [text for _, text in charts.ChartAxis.over([900, 52_000], is_log=True).ticks()] == [
        "1,000",
        "2,000",
        "5,000",
        "10k",
        "20k",
        "50k",
    ]


@pytest.mark.parametrize(("train_top1", "segments"), [([None, None, None], 0), ([None, 0.7, 0.9], 1)])
def test_the_curves_leave_out_the_training_top1_of_mixed_epochs(train_top1, segments):
    history = [
        {"epoch": number, "train_top1": top1, "val_top1": 0.8} for number, top1 in enumerate(train_top1, 1)
    ]
    lines = dict(charts.curves(history, "top1")["lines"])
    assert (len(lines["train"]), len(lines["val"])) == (segments, 2)
