"""What a release stored and promised, which every later version must still open and keep.

Nothing under released/ is ever changed. A new format gets a new folder beside the old.
"""

import inspect
import json
import shutil
from pathlib import Path

import pytest
import typer

import pipe_classifier
import pipeline
import stages
from pipeline.bundle import image_lists
from pipeline.bundle.store import Bundle
from pipeline.data.sources import open_data
from pipeline.results import result_files
from pipeline.results.tuning import Tuning
from pipeline.system import environment
from stages.cli.app import app_for
from tests.helpers import check_schema

RELEASED = Path(__file__).parent / "released/format-1"


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Bundle(shutil.copytree(RELEASED / "bundle", tmp_path / "artifacts/old"))


def is_subset(stored, current):
    """Whether `current` has all that `stored` has, at any depth. Its records may have more fields."""
    if isinstance(stored, dict) and isinstance(current, dict):
        return all(key in current and is_subset(value, current[key]) for key, value in stored.items())
    if isinstance(stored, list) and isinstance(current, list):
        return len(stored) == len(current) and all(map(is_subset, stored, current))
    return stored == current


def test_its_bundle_opens_whole(bundle):
    stored = json.loads((bundle.path / "bundle.json").read_bytes())
    assert all(map(bundle.is_intact, stored["files"]))
    assert stored.items() <= json.loads(json.dumps(bundle.manifest.to_json())).items()
    assert len(image_lists.recorded(bundle, image_lists.TRAINING)) > 1000
    (tuned,) = (json.loads(path.read_bytes()) for path in bundle.path.glob("tuning/*.json"))
    assert tuned.items() <= ({"format": 1} | Tuning.from_json(tuned).to_json()).items()


def test_its_model_gives_the_labels_that_its_result_recorded(bundle):
    old = result_files.newest_in(bundle).result
    new = stages.evaluate(bundle.path, engine=["torch", "ort"], precision="fp32", device="cpu", feed="pillow")
    assert new.data["fingerprint"] == old.data["fingerprint"]
    assert [row.top_labels for row in new.rows] == [old.row(old.reference).top_labels] * 2
    classifier = stages.Classifier.open(bundle.path, precision="int8", device="cpu")
    found = classifier.logits(open_data("digits").split("test").images).argmax(1)
    assert (found == old.row("ort-cpu-int8-b32-pillow").top_labels).mean() > 0.98  # CPUs round differently


def test_its_files_are_run_as_they_are_after_every_package_is_upgraded(bundle, monkeypatch):
    real = environment.version
    monkeypatch.setattr(pipeline, "__version__", "99.0")
    monkeypatch.setattr(environment, "version", lambda name: real(name) and "99.0")
    bundle.update(data=None)
    before = {path: path.read_bytes() for path in bundle.path.rglob("*") if path.is_file()}

    images = open_data("digits").split("test").images
    recorded = result_files.newest_in(bundle).result.row("ort-cpu-int8-b32-pillow").top_labels
    for precision in ("fp32", "int8"):
        classifier = stages.Classifier.open(bundle.path, precision=precision, device="cpu")
        assert (classifier.logits(images).argmax(1) == recorded).mean() > 0.98
    assert {path: path.read_bytes() for path in bundle.path.rglob("*") if path.is_file()} == before


def test_its_run_resumes(bundle):
    before = bundle.manifest.training["history"]
    stages.train_model(out=bundle.path, resume=True, epochs=len(before) + 1, device="cpu")
    *kept, added = Bundle(bundle.path).manifest.training["history"]
    assert (kept, added["val_top1"] > 0.9) == (before, True)


def test_its_result_opens_whole_and_can_be_compared_and_reported(tmp_path):
    stored = json.loads((path := RELEASED / "result.json").read_bytes())
    check_schema(stored)
    assert is_subset(stored, result_files.open_result(path).result.to_json())
    assert [change["failures"] for change in stages.compare_results(path, path)["changes"]] == [[]] * len(
        stored["rows"]
    )
    page = stages.write_report(path, save=tmp_path / "report.html").read_text("utf-8")
    assert all(row["id"] in page for row in stored["rows"])


def public_names():
    """Each command's flags, and each Python name with its keywords or attributes."""
    commands = typer.main.get_command(app_for("")).commands
    found = {
        f"pipe {name}": [
            flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-"
        ]
        for name, command in commands.items()
    }
    for package in (pipeline, stages, pipe_classifier):
        for name in package.__all__:
            thing = getattr(package, name)
            if not callable(thing):
                members = []
            elif inspect.isclass(thing):
                members = [*getattr(thing, "__dataclass_fields__", ()), *vars(thing)]
            else:
                members = [*inspect.signature(thing).parameters]
                for kind in getattr(thing.__annotations__.get("keywords"), "__args__", ()):
                    members += kind.__optional_keys__
            found[f"{package.__name__}.{name}"] = sorted(
                {each for each in members if not each.startswith("_")}
            )
    found["stages.Classifier.open"] = list(inspect.signature(stages.Classifier.open).parameters)
    return found


@pytest.mark.parametrize("release", ["format-1", "format-5"])
def test_its_flags_and_python_names_are_all_still_there(release):
    now, promised = public_names(), json.loads((RELEASED.parent / release / "names.json").read_bytes())
    assert {name: lost for name, members in promised.items() if (lost := {*members} - {*now[name]})} == {}
