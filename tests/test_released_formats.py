"""Bundles of formats 2 to 5, as their release stored them. Nothing under released/ is ever changed.

Each holds a tiny captured model, trained on the files of `write_stripes`, and the result of one `eval`.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pipe_classifier as pc
from pipeline.bundle.store import Bundle
from pipeline.results import result_files
from tests.helpers import check_schema
from tests.test_released import is_subset

RELEASED = Path(__file__).parent / "released"
FORMATS = (2, 3, 4, 5)
ON_CPU = {"engine": "ort", "precision": "fp32", "device": "cpu"}


def write_stripes(folder, number):
    """Return the list that this format's model was trained on, and its first 100 files."""
    folder.mkdir()
    random = np.random.RandomState(0)  # NumPy never changes this generator's numbers
    rows = [("scan", "answer", "roll")]
    for index in range(800):
        direction, axis = (("flat", 0), ("upright", 1))[index % 2]
        width, period = (("narrow", 7), ("wide", 11))[index // 2 % 2]
        angles = 2 * np.pi * (np.indices((32, 32))[axis] / period + random.uniform())
        grey = 128 + random.uniform(2, 30) * np.sin(angles) + random.normal(0, 25, (32, 32))
        pixels = grey.clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels.astype(np.uint16) * 16 if number == 2 else pixels).save(
            folder / f"{index}.png"
        )
        answer = f"{direction};{width}" if number == 5 else f"{direction}-{width}"
        rows.append((f"{index}.png", answer, f"roll-{index // 4}"))
    with (folder / "list.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "list.csv", [folder / f"{index}.png" for index in range(100)]


@pytest.fixture
def opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def open_copy(number):
        bundle = Bundle(shutil.copytree(RELEASED / f"format-{number}/bundle", tmp_path / "artifacts/old"))
        return bundle, *write_stripes(tmp_path / "stripes", number)

    return open_copy


@pytest.mark.parametrize("number", FORMATS)
def test_a_bundle_and_its_result_open_whole(number, opened):
    bundle, _, _ = opened(number)
    stored = json.loads((bundle.path / "bundle.json").read_bytes())
    assert stored["format"] == number
    assert all(map(bundle.is_intact, stored["files"]))
    assert is_subset(stored, json.loads(json.dumps(bundle.manifest.to_json())))

    (path,) = bundle.path.glob("results/*.json")
    stored = json.loads(path.read_bytes())
    check_schema(stored)
    assert is_subset(stored, result_files.open_result(path).result.to_json())


@pytest.mark.parametrize("number", FORMATS)
def test_a_bundle_gives_its_answers_with_no_file_made_again(number, opened):
    bundle, _, files = opened(number)
    expected = json.loads((RELEASED / f"format-{number}/predictions.json").read_bytes())
    with pc.Classifier.open(bundle.path, build=False, **ON_CPU) as classifier:
        found = classifier.predict(files)
    assert [each.label for each in found] == expected["label"]
    assert [each.accepted for each in found] == expected["accepted"]
    assert [each.probability for each in found] == pytest.approx(expected["probability"], abs=1e-3)


@pytest.mark.parametrize("number", FORMATS)
def test_a_bundle_is_tested_on_the_images_that_its_result_recorded(number, opened):
    bundle, data, _ = opened(number)
    old = result_files.newest_in(bundle).result
    columns = {"image_column": "scan", "label_column": "answer", "group_column": "roll"}
    new = pc.evaluate(bundle.path, data=data, feed="pillow", **columns, **ON_CPU | {"engine": "torch"})
    assert new.data["images"] == old.data["images"]
    assert new.rows[0].top_labels == old.row(old.reference).top_labels


def test_a_run_with_a_weight_average_resumes(opened):
    bundle, data, _ = opened(2)
    before = bundle.manifest.training["history"]
    pc.train_model(out=bundle.path, data=data, resume=True, epochs=len(before) + 1, device="cpu")
    *kept, added = Bundle(bundle.path).manifest.training["history"]
    assert kept == before
    assert added["val_top1"] == pytest.approx(before[-1]["val_top1"], abs=0.1)
