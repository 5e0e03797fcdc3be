import math
from dataclasses import replace

import psutil
import pytest
from PIL import Image

from pipeline.bundle.store import Bundle
from pipeline.data.sources import open_data
from pipeline.engines.base import RunConfig
from pipeline.errors import CheckFailed, PipeError
from pipeline.images.preprocessing import Preprocess
from pipeline.models import weights
from pipeline.precisions.variants import OnnxVariant
from pipeline.results import tuning
from pipeline.runtime.session import EngineSession
from pipeline.system import cgroups, environment
from pipeline.system.devices import CPU
from stages import tune
from stages.common import tunings
from stages.common.context import Context
from stages.common.inputs import Inputs
from stages.common.options import BuildOptions, DataOptions, RunOptions, TuneOptions
from stages.tune.search import Search
from stages.tune.space import Candidate, SearchSpace
from tests.helpers import needs_simd, pipe

ORT = RunOptions(("ort",), ("cpu",))


def candidate(batch_size):
    return Candidate(RunConfig("ort", CPU, "fp32", batch_size), "pillow")


class Pretender:
    """Its rate is its batch size, on a machine that slows down by a tenth in every turn."""

    speed = 1.0

    def __init__(self, entered):
        self.size = entered.config.batch_size
        if self.size == 666:
            raise PipeError("It crashed.")

    def call(self, method, *_):
        Pretender.speed *= 0.9
        return [self.size / 1000] if method is EngineSession.batch_latencies else self.size * Pretender.speed

    def close(self):
        pass


def winner(sizes, max_latency=None, refused=(), deadline=math.inf):
    def refuse(trial):
        return "It loses accuracy." if trial.candidate.config.batch_size in refused else None

    with Search(Pretender, refuse, True, max_latency, 0, deadline) as search:
        search.try_candidates(list(map(candidate, sizes)))
    return search.best.candidate.config.batch_size, search


def test_the_fastest_that_is_allowed_wins():
    assert winner([10, 666, 80, 20, 40, 5])[0] == 80
    assert winner([10, 80, 20, 40, 5], refused=[80])[0] == 40
    assert winner([80, 40, 10, 20], max_latency=25)[0] == 20
    size, search = winner([80, 40], max_latency=25)
    assert (size, search.is_too_slow(search.best)) == (40, True)


@pytest.mark.parametrize(("change", "laps"), [({"input_type": "uint8"}, 1), ({"threads": 1}, 2)])
def test_a_change_of_the_input_type_alone_starts_no_second_lap(change, laps):
    start = candidate(10)
    starts_of_laps = []

    def open_session(entered):
        return Pretender(start if entered == start else candidate(20))

    def no_neighbours(best):
        starts_of_laps.append(best)
        return []

    with Search(open_session, lambda _: None, True, None, 0, math.inf) as search:
        search.try_candidates([start])
        search.climb([no_neighbours, lambda best: [best.with_config(**change)]])
    assert (search.best.candidate, len(starts_of_laps)) == (start.with_config(**change), laps)


def test_the_first_trial_is_not_dropped_for_having_idled_while_the_others_started():
    class SlowAfterIdling(Pretender):
        last_used = None

        def call(self, method, *_):
            is_cold = SlowAfterIdling.last_used is not self and not hasattr(self, "was_timed")
            SlowAfterIdling.last_used = self
            if method is EngineSession.end_to_end_rate:
                self.was_timed = True
            return self.size / 3 if is_cold and self.size == 40 else self.size

    with Search(SlowAfterIdling, lambda _: None, True, None, 0, math.inf) as search:
        search.try_candidates([candidate(40), candidate(30)])
    assert search.best.candidate == candidate(40)


@pytest.mark.parametrize(
    ("rates", "rounds", "wins"), [([99, 130, 99, 130, 130], 3, False), ([99, 110, 110, 110, 110], 4, True)]
)
def test_a_challenger_must_beat_the_best_in_all_rounds_but_one(rates, rounds, wins):
    class Scripted(Pretender):
        def __init__(self, entered):
            self.rates = iter(rates if entered == candidate(2) else [100] * 9)

        def call(self, method, *_):
            return next(self.rates) if method is EngineSession.end_to_end_rate else None

    with Search(Scripted, lambda _: None, True, None, 0, math.inf) as search:
        search.try_candidates([candidate(1)])
        assert search.try_candidates([candidate(2)]) is wins
    assert len(search.trials[candidate(2)].rates) == rounds


def test_past_the_deadline_it_tries_only_until_one_can_be_used():
    size, search = winner([666, 10, 20, 80], refused=[10], deadline=0)
    assert (size, [trial.rejection for trial in search.trials.values()]) == (
        20,
        ["It crashed.", "It loses accuracy.", None],
    )


def test_the_search_keeps_to_what_is_named(monkeypatch):
    monkeypatch.setattr(environment, "default_threads", lambda: 8)
    monkeypatch.setattr(environment, "usable_cpus", lambda: 16)
    photos = Preprocess((224, 224), (0, 0, 0), (1, 1, 1))

    def around(named, for_throughput=True):
        space = SearchSpace(named, ("pillow",), photos, ("int8",), for_throughput, has_latency_limit=False)
        (start,) = space.starting_points()
        return {
            (c.config.batch_size, c.config.threads, c.config.streams) for a in space.axes() for c in a(start)
        }

    assert around(ORT) >= {(4, None, 8), (4, None, 4), (4, None, 1), (4, 16, 16), (1, None, 8), (16, None, 8)}
    space = SearchSpace(ORT, ("pillow",), photos, ("int8",), for_throughput=True, has_latency_limit=False)
    for threads, sizes in ((2, [4]), (4, [64, 4])):  # the batch grows only while each thread has little to do
        neighbours = space._vary_batch_size(candidate(16).with_config(threads=threads))
        assert [near.config.batch_size for near in neighbours] == sizes
    assert around(ORT, for_throughput=False) == {(1, None, 1), (1, 4, 1), (1, 16, 1)}
    assert around(replace(ORT, batch_sizes=(2, 7), threads=(2,), streams=(1,))) == {(2, 2, 1), (7, 2, 1)}


def test_a_tuning_is_stored_and_benchmarked(digits, tmp_path):
    arguments = (
        "tune",
        "--objective",
        "latency",
        "--engine",
        "ort",
        "--device",
        "cpu",
        "--time-limit",
        2,
        "--json",
    )
    found = pipe(*arguments, cwd=tmp_path).json["tuning"]
    assert (found["engine"], found["batch_size"], found["streams"]) == ("ort", 1, 1)
    assert found["precision"] == "fp32" or found["judgement"]["standing"] == "met"
    document = pipe("bench", "--tuned", "--limit", 50, "--json", cwd=tmp_path).json
    reference, row = document["rows"]
    assert (reference["id"], reference["tuned"]) == (document["reference"], False)
    assert (row["tuned"], row["objective"], row["precision"]) == (True, "latency", found["precision"])
    assert row["id"] in [trial["id"] for trial in found["trials"]]


def test_a_latency_that_nothing_reaches_fails_and_keeps_the_old_tuning(digits):
    before = tuning.stored(digits)
    with pytest.raises(CheckFailed, match="Raise --max-latency"):
        tune.tune(Context(digits), ORT, TuneOptions(max_latency_ms=1e-6, time_limit=0))
    assert tuning.stored(digits) == before
    assert not psutil.Process().children()


@pytest.mark.parametrize("change", ["weights", "preprocess", "machine", "library", "budget", "damage"])
def test_a_stale_tuning_is_not_used(digits, monkeypatch, change):
    (found,) = tunings.current(Context(digits))
    inputs = Inputs(build=BuildOptions(keep_accuracy=0.999 if change == "budget" else None))
    if change == "weights":
        model = weights.restore(digits)
        model.linear.bias.data += 1
        digits.write_model(weights.serialize(model.state_dict()))
    elif change == "preprocess":
        digits.update(preprocess=replace(digits.preprocess, channel_order="bgr"))
    elif change == "machine":
        monkeypatch.setattr(environment, "usable_cpus", lambda: 999)
    elif change == "library":
        monkeypatch.setattr(environment, "version", lambda _: "99")
    elif change == "damage":
        next((digits.path / "tuning").iterdir()).write_text("{")
    assert found.objective == "throughput"
    assert tunings.current(Context(digits, inputs)) == []


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "300000 100000"}, 3),
        (
            "3:cpu,cpuacct:/docker/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_threads_follow_a_containers_quota(tmp_path, monkeypatch, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)), raising=False)
    assert environment.usable_cpus() == expected
    assert environment.default_threads() <= expected


def test_a_tuning_lists_its_own_validation_images_and_leaves_int8_alone(digits, tmp_path):
    def tune_on(folder):
        inputs = Inputs(DataOptions(feeds=("pillow",)), BuildOptions(str(tmp_path / folder)))
        named = replace(ORT, precisions=("fp16",))
        return tune.current_or_new(Context(digits, inputs), named, TuneOptions(time_limit=0))

    images = open_data("digits").split("train").images
    for number, picture in enumerate(images[:40]):
        folder = tmp_path / ("first" if number < 20 else "second")
        folder.mkdir(exist_ok=True)
        Image.fromarray(picture).save(folder / f"{number}.png")

    int8_before = digits.hashes("onnx/int8-cpu.onnx")
    first = tune_on("first")
    checked_on = tuning.validation_digests(digits, first)
    assert set() < checked_on < set(open_data(str(tmp_path / "first")).first_of().digests)
    assert tune_on("first").created == first.created
    second = tune_on("second")
    assert second.created != first.created
    assert tuning.validation_digests(digits, second).isdisjoint(checked_on)
    assert Bundle(digits.path).hashes("onnx/int8-cpu.onnx") == int8_before
    assert Context(digits, may_build=False).artifacts.onnx(OnnxVariant("int8", "cpu")).reused


@needs_simd
@pytest.mark.parametrize("has_same_labels", [True, False])
def test_large_photos_get_the_reduced_feed_only_once_it_is_checked(
    digits, tmp_path, monkeypatch, has_same_labels
):
    images = open_data("digits").split("test").sample(300)
    for index, (pixels, target) in enumerate(zip(images.images, images.targets, strict=True)):
        (tmp_path / "large" / str(target)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((256, 256), Image.Resampling.NEAREST).save(
            tmp_path / "large" / str(target) / f"{index}.jpg"
        )
    decoded = []

    class InProcess:
        """The reduced feed is the faster, and gives either its own labels or others."""

        def __init__(self, spec, _):
            self.session = EngineSession(spec)
            self.is_reduced = spec.feed == "reduced"

        def call(self, method, *arguments):
            if method is EngineSession.end_to_end_rate:
                return 200.0 if self.is_reduced else 100.0
            result = method(self.session, *arguments)
            if method is EngineSession.logits and self.is_reduced:
                decoded.append(
                    self.session.feed.dataset.read(
                        0, None, self.session.feed.min_decoded_side(self.session.feed.preprocess)
                    ).size
                )
                return result if has_same_labels else result[::-1]
            return result

        def close(self):
            pass

    monkeypatch.setattr(tune.stage, "start_session", InProcess)
    inputs = Inputs(
        DataOptions(str(tmp_path / "large")), BuildOptions(str(tmp_path / "large"), keep_accuracy=0.95)
    )
    found = tune.tune(Context(digits, inputs), replace(ORT, precisions=("fp32",)), TuneOptions())
    assert decoded == [(32, 32)]
    assert (found.feed == "reduced") == has_same_labels
