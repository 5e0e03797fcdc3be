"""What `eval` and `compare` say of each class and each image."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import precision_recall_fscore_support

from pipe_classifier import BadInput, evaluate
from pipeline.data.sources import open_data
from pipeline.results import image_table
from stages.compare import Limits, compare
from tests.helpers import pipe
from tests.made_up import result, row, truth


@pytest.fixture
def folders(tmp_path):
    """Forty digits, of which the first is filed wrongly, and three images of a class that is no digit."""
    digits = open_data("digits").split("test").sample(43)
    names = [str((digits.targets[0] + 1) % 10), *map(str, digits.targets[1:40]), *["=letter"] * 3]
    for index, (image, name) in enumerate(zip(digits.images, names, strict=True)):
        (tmp_path / "data" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "data" / name / f"image{index}.png")
    return tmp_path / "data"


def test_eval_scores_each_class_and_each_image_and_counts_what_it_leaves_out(digits, folders, tmp_path):
    with pytest.raises(BadInput, match=r"'=letter'.*--skip-unknown"):
        evaluate(digits.path, data=folders)
    flags = "--engine", "ort", "--precision", "fp32,int8", "--skip-unknown", "--save", "images.csv", "--json"
    done = pipe("eval", "--data", folders, *flags, cwd=tmp_path)
    assert (done.json["data"]["images"], done.json["data"]["unknown_classes"]) == (40, {"=letter": 3})
    assert "3 of unknown classes left out" in " ".join(done.stderr.split())
    assert "precision" in done.stderr

    table = (tmp_path / "images.csv").read_text()
    assert table == max(digits.path.glob("results/*-eval.csv")).read_text()
    lines = list(csv.DictReader(io.StringIO(table)))
    assert all(Path(line["image"]).parent.name == line["label"] for line in lines)
    (misfiled,) = (line for line in lines if line["image"].endswith("image0.png"))
    assert (misfiled["correct"], float(misfiled["confidence"]) > 0.5) == ("0", True)
    for scored, suffix in zip(done.json["rows"], ("", f" {done.json['rows'][1]['id']}"), strict=True):
        labels = [line["label"] for line in lines]
        expected = precision_recall_fscore_support(labels, [line[f"prediction{suffix}"] for line in lines])
        actual = [
            [metrics[key] for metrics in scored["classes"]] for key in ("precision", "recall", "f1", "images")
        ]
        np.testing.assert_allclose(actual, expected)


def with_confidences(targets, labels):
    scored = row("torch fp32", labels, 100)
    scored.confidences = np.linspace(0.5, 1, len(labels)).tolist()
    return result(targets, scored, names=[f"=class {index}" for index in range(10)])


def test_compare_lists_the_images_that_are_newly_wrong():
    targets, _ = truth(100)
    before = targets.copy()
    before[[3, 4]] = 9
    after = targets.copy()
    after[[4, 10, 51]] = 9
    new = with_confidences(targets, after)
    new.data["paths"] = [f"/photos/{index}.jpg" for index in range(100)]
    (change,) = compare(with_confidences(targets, before), new, Limits()).changes
    assert [
        (mistake["image"], mistake["label"], mistake["prediction"]) for mistake in change.newly_wrong
    ] == [
        ("/photos/51.jpg", "=class 1", "=class 9"),
        ("/photos/10.jpg", "=class 0", "=class 9"),
    ]


def test_labels_stay_text_in_the_table_of_images():
    first, *_ = csv.DictReader(io.StringIO(image_table.render(with_confidences(*truth(20)))))
    assert (first["image"], first["label"], first["prediction"]) == ("val/0", "'=class 0", "'=class 0")
