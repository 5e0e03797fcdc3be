import json
import subprocess
import sys

import pytest

from pipeline import files
from pipeline.engines.ort import OrtEngine
from pipeline.engines.registry import ENGINES, register_engine
from pipeline.precisions.registry import PRECISIONS, Precision, register_precision
from tests.helpers import ROOT, pipe

PLUGIN = {"PIPE_PLUGINS": "tests.example_plugin"}
QUICK = ("--limit", 64, "--rounds", 2, "--feed", "pillow", "--json")


def test_bench_gives_a_new_engine_and_precision_their_rows_and_files(digits, tmp_path):
    named = ("--engine", "plain,ort", "--device", "cpu", "--precision", "fp24,cal24")
    document = pipe("bench", *named, *QUICK, cwd=tmp_path, env=PLUGIN).json
    _, *rows = document["rows"]
    assert [(row["engine"], row["precision"]) for row in rows] == [
        ("plain", "fp24"),
        ("plain", "cal24"),
        ("ort", "fp24"),
        ("ort", "cal24"),
    ]
    for row in rows:
        own_file = digits.path / f"onnx/{row['precision']}.onnx"
        assert (row["status"], row["agreement"]) == ("ok", 1)
        assert row["artifact"]["sha256"] == files.sha256(own_file)
        assert row["options"].get("budget") == ("met" if row["precision"] == "cal24" else None)
        assert ("example engine" in row["options"].get("note", "")) == (row["engine"] == "plain")

    # The bundle stays usable without the plug-in.
    pipe("report", "--format", "md", cwd=tmp_path)
    pipe("pack", cwd=tmp_path)


@pytest.mark.slow
def test_tune_tries_them_without_their_being_named(digits, tmp_path):
    script = f"""
import json, stages, tests.example_plugin
bundle = {str(digits.path)!r}
found = stages.tune_settings(bundle, device="cpu", precision="fp24", feed="pillow", time_limit=3)
print(json.dumps(found))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    tuning = json.loads(done.stdout)
    timed = {trial["id"].split("-")[0] for trial in tuning["trials"] if trial["fed_images_per_s"]}
    assert timed == {"ort", "plain"}
    assert (tuning["precision"], tuning["judgement"]["standing"]) == ("fp24", "met")

    row = pipe("eval", "--tuned", "--limit", 64, "--json", cwd=tmp_path, env=PLUGIN).json["rows"][-1]
    assert (row["tuned"], row["precision"], row["agreement"]) == (True, "fp24", 1)
    assert (
        "out of date"
        in pipe("eval", "--objective", "throughput", "--engine", "ort", "--limit", 8, cwd=tmp_path).stderr
    )


def test_a_plugin_that_cannot_be_imported_is_named(tmp_path):
    done = pipe("list", cwd=tmp_path, env={"PIPE_PLUGINS": "no_such_plugin"}, status=2)
    assert "Cannot import 'no_such_plugin'" in done.stderr


def test_what_child_processes_could_not_import_is_refused():
    class Local(OrtEngine):
        pass

    with pytest.raises(ValueError, match="top level of a module"):
        register_engine("local", Local)
    with pytest.raises(ValueError, match="top level of a module"):
        register_precision(Precision("local", bits=8, convert=lambda conversion: None))
    with pytest.raises(ValueError, match="already an engine"):
        register_engine("torch", OrtEngine)
    assert "local" not in ENGINES.keys() | PRECISIONS.keys()
