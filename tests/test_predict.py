import csv
import json
import os
from dataclasses import replace

import pytest
from PIL import Image

from pipeline.data.labels import Labels
from pipeline.data.sources import open_data
from pipeline.engines.base import RunConfig
from pipeline.results import result_files, tuning
from pipeline.system.devices import CPU
from stages import predict
from stages.common.context import Context
from tests.helpers import pipe


@pytest.fixture
def folder(tmp_path):
    """Forty digits, each named for its place and its value."""
    images = open_data("digits").split("train").sample(40)
    (tmp_path / "pictures").mkdir()
    for number, (picture, target) in enumerate(zip(images.images, images.targets, strict=True)):
        Image.fromarray(picture).save(tmp_path / "pictures" / f"{number:02}-{target}.png")
    return tmp_path / "pictures"


def test_json_lines_and_csv_have_a_line_for_each_image(digits, folder, tmp_path):
    (folder / "zz.png").write_text("not an image")
    common = "predict", "pictures", "--bundle", "digits", "--top", 2, "--precision", "fp32"
    *lines, bad = map(
        json.loads, pipe(*common, "--format", "jsonl", cwd=tmp_path, status=2).stdout.splitlines()
    )
    assert [line["image"][-5] for line in lines] == [line["top"][0]["label"] for line in lines]
    assert (len(lines), set(bad)) == (40, {"image", "error"})

    digits.update(labels=Labels(tuple(f'={digit}, "é"' for digit in range(10))))
    pipe(*common, "--engine", "torch", "--save", "out/labels.CSV", cwd=tmp_path, status=2)
    *rows, bad = csv.DictReader((tmp_path / "out/labels.CSV").read_text("utf-8").splitlines())
    assert [row["label_1"] for row in rows] == [f'\'={line["image"][-5]}, "é"' for line in lines]
    assert float(rows[0]["probability_2"]) == pytest.approx(lines[0]["top"][1]["probability"], rel=1e-2)
    assert (bad["label_1"], "zz.png" in bad["error"]) == ("", True)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["labels.CSV"]


def test_a_closed_pipe_ends_it_quietly(digits, folder, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    pipe("predict", folder, "--bundle", "digits", "--format", "csv", cwd=tmp_path, stdout=writer, status=141)
    os.close(writer)


def test_a_folder_is_listed_as_it_is_needed(digits, folder, monkeypatch):
    monkeypatch.setattr(predict, "_CHUNK_SIZE", 7)
    later = folder / "later"
    later.mkdir()
    way = predict.PredictConfig(RunConfig("ort", CPU, "fp32", 3, streams=2), "pillow")
    answers = predict.predict(Context(digits), predict.ImagePaths([folder]), way)
    found = (answer.prediction for answer in answers)
    first = next(found)
    Image.open(first.image).save(later / f"new-{first.image[-5]}.png")
    rest = list(found)
    assert [each.image[-5] for each in rest] == [each.top[0].label for each in rest]
    assert (len(rest), rest[-1].image[-9:-6]) == (40, "new")


def test_a_tuning_that_was_scored_as_lost_is_not_used(digits, folder, notes):
    (found,) = tuning.stored(digits)
    tuning.store(digits, replace(found, startup_s=0))
    result = result_files.newest_in(digits).result
    next(row for row in result.rows if row.tuned).verdict = "lost"
    result_files.save(digits, result)
    assert not predict.choose_config(Context(digits), None, predict.ImagePaths([folder])).tuned
    assert "lost accuracy" in notes[0]


@pytest.mark.parametrize(
    ("startup", "named", "expected"), [(0.3, False, True), (0.5, False, False), (0.3, True, False)]
)
def test_the_tuning_is_used_where_it_pays(digits, folder, startup, named, expected):
    (found,) = tuning.stored(digits)
    tuning.store(digits, replace(found, startup_s=startup, fed_images_per_s=100))
    config = RunConfig("ort", CPU, "fp32") if named else None
    way = predict.choose_config(Context(digits), config, predict.ImagePaths([folder]))
    assert (way.tuned, way.config == found.config) == (expected, expected)
