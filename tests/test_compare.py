import json
import re

import pytest

from pipeline.errors import BadInput
from pipeline.files import write_json
from pipeline.results.result_files import open_result
from stages.compare import Limits, compare
from tests.helpers import pipe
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
