import json
import re
from dataclasses import replace

import numpy as np
import pytest

from pipeline.errors import BadInput
from pipeline.files import write_json
from pipeline.results.result_files import open_result
from stages.compare import Limits, compare
from tests.helpers import digit_files, pipe
from tests.made_up import result, row, spoiled, truth

TARGETS, LABELS = truth()


def run(seed=0, labels=LABELS, rate=400, noise=0.04):
    rows = (
        row("torch fp32", LABELS, 100, noise=noise, seed=seed),
        row("ort int8", labels, rate, noise=noise, seed=seed),
    )
    return result(TARGETS, *rows)


def status(base, new, **limits):
    error = compare(base, new, Limits(**limits)).error()
    return error.exit_status if error else 0


@pytest.mark.parametrize("noise", [0.02, 0.3])
def test_noise_alone_passes_nineteen_times_in_twenty(noise):
    assert sum(status(run(seed, noise=noise), run(seed + 100, noise=noise)) for seed in range(40)) <= 2


def test_a_fifth_slower_fails_unless_allowed():
    assert all(status(run(seed), run(seed + 100, rate=400 / 1.2)) == 1 for seed in range(10))
    assert status(run(), run(1, rate=400 / 1.2), max_slowdown=0.3) == 0
    assert status(run(rate=200), run(1)) == 0


def test_a_slower_machine_is_no_slower_model_and_a_faster_one_hides_none():
    def on(pace, rate=100):
        return result(TARGETS, row("torch fp32", LABELS, rate, pace=pace))

    assert (status(on(1), on(0.7)), status(on(1), on(1.25, rate=78))) == (0, 1)


def test_a_gpu_row_owes_nothing_to_the_hosts_pace():
    base, new = (result(TARGETS, row("torch fp32", LABELS, 100, pace=pace)) for pace in (1, 0.7))
    base.rows[0].device = new.rows[0].device = "cuda"
    assert status(base, new) == 1


def test_a_row_that_is_newly_lost_fails_though_its_total_holds():
    broken = LABELS.copy()
    broken[0] = -1
    assert "not finite" in str(compare(run(), run(labels=broken), Limits()).error())


def test_a_loss_fails_only_beyond_the_threshold_and_the_noise():
    assert status(run(), run(labels=spoiled(LABELS, 0.022))) == 1
    assert status(run(), run(labels=spoiled(LABELS, 0.022)), max_drop=0.03) == 0
    assert status(run(), run(labels=spoiled(LABELS, 0.003))) == 0
    few = [
        result(TARGETS[:100], row("torch fp32", labels, 100))
        for labels in (TARGETS[:100], spoiled(TARGETS[:100], 0.02))
    ]
    assert (few[0].rows[0].top1 - few[1].rows[0].top1 >= 0.01, status(*few)) == (True, 0)


@pytest.mark.parametrize("fate", ["missing", "skipped", "failed"])
def test_a_row_that_ran_must_run_again(fate):
    new = run()
    new.rows[1].status = fate
    new.rows = [kept for kept in new.rows if kept.status != "missing"]
    assert f"is now {fate}" in str(compare(run(), new, Limits()).error())
    assert status(new, run()) == 0


def test_a_tuned_row_is_held_to_its_successor():
    base, new = (
        result(TARGETS, row("torch fp32", LABELS, 100), row("ort int8", LABELS, *how))
        for how in ((400, 4), (300, 16))
    )
    for tuned in (base.rows[1], new.rows[1]):
        tuned.tuned = True
        tuned.objective = "throughput"
    assert re.search(r"The engine is \d+% slower\.", str(compare(base, new, Limits()).error()))
    assert status(new, base) == 0


def test_what_cannot_be_compared_is_said_and_fails_only_under_strict(notes):
    elsewhere, other_images = run(rate=100), run(labels=spoiled(LABELS, 0.5))
    elsewhere.environment["cpu"], other_images.data["fingerprint"] = "another", "another"
    for new in (elsewhere, other_images):
        assert (status(run(), new), status(run(), new, strict=True)) == (0, 2)
    assert [note.split()[0] for note in notes] == ["Speed", "Accuracy"]


@pytest.mark.parametrize(
    "text",
    ["", "[]", "{}", '{"format": 2}', '{"format": 1, "command": "load"}', '{"format": 1, "rows": [{}]}'],
)
def test_what_is_no_result_is_refused(tmp_path, text):
    (tmp_path / "result.json").write_text(text)
    with pytest.raises(BadInput, match=r"result\.json"):
        open_result(tmp_path / "result.json")


def test_a_file_against_a_bundle(digits, tmp_path):
    document = open_result(digits.path).result.to_json()
    (tmp_path / "same.json").write_text(json.dumps(document | {"from a later version": 1}), encoding="utf-16")
    assert "No regression." in pipe("compare", "same.json", "digits", "--strict", cwd=tmp_path).stdout
    document["rows"][1]["top1"] -= 0.05
    write_json(tmp_path / "worse.json", document)
    changes = pipe("compare", "digits", "worse.json", "--json", cwd=tmp_path, status=1).json["comparison"][
        "changes"
    ]
    assert [bool(change["failures"]) for change in changes[:3]] == [False, True, False]
    pipe("compare", "digits", "worse.json", "--max-drop", "6%", cwd=tmp_path)


def test_a_new_driver_is_the_same_machine_and_another_gpu_is_not():
    base, slower = run(), run(1, rate=200)
    base.environment["gpus"] = [{"name": "L4", "cuda_driver": "12.8"}]
    slower.environment["gpus"] = [{"name": "L4", "cuda_driver": "13.0"}]
    assert status(base, slower) == 1
    slower.environment["gpus"][0]["name"] = "T4"
    assert status(base, slower) == 0


def test_a_baseline_that_used_dali_still_gates_where_there_is_none():
    base, same, worse = run(), run(1), run(1, spoiled(LABELS, 0.05))
    for base_row in base.rows:
        base_row.id = base_row.id.replace("pillow", "dali")
        base_row.feed = "dali"
    for new in (same, worse):
        new.environment["versions"]["dali"] = None
    assert (status(base, same), status(base, worse)) == (0, 1)


def on_images(positions, labels, name="torch fp32", model="first"):
    """An untimed result of one model on some of the images."""
    scored = row(name, labels[positions], 100)
    scored.images_per_s = scored.fed_images_per_s = scored.latency_ms = scored.rounds = None
    subset = result(TARGETS[positions], scored)
    subset.data["digests"] = [f"image {position}" for position in positions]
    subset.data["fingerprint"] = str(hash(tuple(positions)))
    subset.model_sha256 = model
    return subset


EVERY_IMAGE = np.arange(len(TARGETS))


def test_accuracy_is_compared_on_the_images_that_both_scored(notes):
    base = on_images(EVERY_IMAGE, LABELS)
    fewer = EVERY_IMAGE[:0:-1]
    (change,) = compare(base, on_images(fewer, LABELS), Limits()).changes
    assert (change.top1["images"], change.top1["base"], change.failures) == (9999, change.top1["new"], [])
    assert "only on the 9,999 test images" in notes[0]
    assert status(base, on_images(fewer, LABELS), strict=True) == 2
    assert status(base, on_images(fewer, spoiled(LABELS, 0.9))) == 1
    assert status(base, on_images(EVERY_IMAGE[::-1], LABELS), strict=True) == 0


def test_a_comparison_of_nothing_is_no_pass():
    base = on_images(EVERY_IMAGE[:500], LABELS)
    error = compare(base, on_images(EVERY_IMAGE[500:], LABELS), Limits()).error()
    assert (error.exit_status, "no test image in common" in str(error)) == (2, True)


def test_two_models_on_different_engines_are_compared_by_their_reference_rows():
    base = on_images(EVERY_IMAGE, LABELS)
    assert status(base, on_images(EVERY_IMAGE, LABELS, "ort fp32", model="second")) == 0
    worse = on_images(EVERY_IMAGE, spoiled(LABELS, 0.05), "ort fp32", model="second")
    assert "Its top-1 fell" in str(compare(base, worse, Limits()).error())
    same_model = on_images(EVERY_IMAGE, LABELS, "ort fp32")
    assert "is now missing" in str(compare(base, same_model, Limits()).error())


def test_a_retrained_model_on_the_same_engine_must_still_have_every_row():
    base = run()
    new = result(TARGETS, row("torch fp32", LABELS, 100, batch_size=16))
    base.model_sha256 = "first"
    new.model_sha256 = "second"
    assert "is now missing" in str(compare(base, new, Limits()).error())


def test_a_better_model_that_ruins_one_class_fails():
    labels = np.where((TARGETS == 3) & (EVERY_IMAGE < 5000), 4, TARGETS)
    base = on_images(EVERY_IMAGE, LABELS)
    new = on_images(EVERY_IMAGE, labels, model="second")
    assert new.rows[0].top1 > base.rows[0].top1
    assert re.search(r"class '3' fell from \d+% to 50%", str(compare(base, new, Limits()).error()))
    assert status(base, new, max_drop=0.05) == 0


def test_a_deleted_test_image_does_not_hide_a_broken_model(digits, tmp_path):
    paths = digit_files(tmp_path)
    lines = [f"{path.name},{path.stem}\n" for path in paths]
    (tmp_path / "test.csv").write_text("".join(lines))
    arguments = "eval", "digits", "--data", "test.csv", "--engine", "ort", "--precision", "fp32", "--save"
    pipe(*arguments, "base.json", cwd=tmp_path)
    (tmp_path / "test.csv").write_text("".join(lines[1:]))
    digits.update(preprocess=replace(digits.preprocess, mean=(1.0, 1.0, 1.0), std=(9.0, 9.0, 9.0)))
    pipe(*arguments, "new.json", cwd=tmp_path)
    assert "Its top-1 fell" in pipe("compare", "base.json", "new.json", cwd=tmp_path, status=1).stderr
