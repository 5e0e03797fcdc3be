import json
from pathlib import Path

import pytest

from pipeline.bundle.store import Bundle
from pipeline.errors import BadInput
from pipeline.training import schedule
from pipeline.training.settings import TrainSettings
from stages.cli import config, registry
from stages.common.options import MODEL_ARG
from tests.helpers import ROOT, outcome, pipe

OPTIONS = registry.load("train").options


def flags_of(tmp_path, content):
    (tmp_path / "run.toml").write_bytes(content.encode() if isinstance(content, str) else content)
    return config.expand([f"--config={tmp_path / 'run.toml'}"], OPTIONS)[:-1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_entries_become_flags(tmp_path, encoding):
    text = """weight_decay = 1e-4\r
        data = "café photos"
        size = [24, 32]
        augment = []
        balance = false
        resume = false
        deterministic = true
        [model-arg]
        shortcut = "projection"
        tag = "7"
    """
    assert flags_of(tmp_path, text.encode(encoding)) == [
        *("--weight-decay=0.0001", "--data=café photos", "--size=24,32", "--augment=none", "--no-balance"),
        *("--deterministic", "--model-arg=shortcut='projection'", "--model-arg=tag='7'"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing", "no setting"),
        ("epoch = 3", "Did you mean epochs"),
        ("arch = resnet18", "line 1"),
        ("[optimiser]\nlr = 3", r"table \[optimiser\]"),
        ("epochs 3\nlr = 1", "line 1"),
        pytest.param("#" * 1_000_001, "the limit for such a file is 1 MB", id="huge"),
        ("balance = 'no'", "true or false"),
        ("epochs = true", "takes a value"),
        ("batch-size = 8\nbatch_size = 16", "twice"),
        ("config = 'other.toml'", "unknown key"),
    ],
)
def test_a_faulty_file_is_explained(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        flags_of(tmp_path, text)


@pytest.mark.parametrize(
    ("typed", "left"),
    [
        ("--schedule=cosine", ["--schedule=step"]),
        ("--step-every=3", ["--step-factor=0.5"]),
        ("--schedule=step", None),
    ],
)
def test_a_typed_schedule_displaces_the_files(tmp_path, typed, left):
    everything = flags_of(tmp_path, 'schedule = "step"\nstep-at = [1, 2]\nstep-factor = 0.5')
    assert config.expand(["--config", str(tmp_path / "run.toml"), typed], OPTIONS)[:-3] == (
        left or everything
    )


@pytest.mark.parametrize(
    "text",
    [
        'data = "photos\\train"\r\nepochs = 3\r\n',
        'My settings\n\ndata = "photos\\\\train";\n; a comment\nepochs = 3;\n;;',
        "[train]\ndata = 'photos\\train'\nepochs = 3",
    ],
)
def test_a_config_reads_the_same_as_windows_saves_it(tmp_path, text):
    assert flags_of(tmp_path, text) == ["--data=photos/train", "--epochs=3"]


def test_model_args_are_literals_or_words():
    pairs = ["a=1", "b=0.5", "c=true", "d=None", "e=(1, 2)", "f=avg", "g='7'", "h=x=y", "a=2"]
    expected = {"a": 2, "b": 0.5, "c": True, "d": None, "e": [1, 2], "f": "avg", "g": "7", "h": "x=y"}
    assert json.dumps(MODEL_ARG.kind.from_python("model_arg", pairs)) == json.dumps(expected)


def test_typed_flags_win_and_the_bundles_own_file_repeats_the_run(tmp_path):
    paper = "--config", ROOT / "configs/cifar-he2016.toml"
    typed = "--data", "digits", "--epochs", 1, "--model-arg", "shortcut=projection", "--device", "cpu"
    bundle = Bundle(Path(pipe("train", *typed, *paper, "--json", cwd=tmp_path).json["bundle"]))
    settings = TrainSettings(**TrainSettings.pick_fields(bundle.manifest.training["settings"]))
    assert (settings.epochs, settings.nesterov, settings.weight_decay, settings.label_smoothing) == (
        1,
        False,
        1e-4,
        0,
    )
    assert [
        schedule.learning_rate(settings, step / 390) for step in (1, 31_900, 32_000, 48_000)
    ] == pytest.approx([0.1, 0.1, 0.01, 0.001])
    again = pipe("train", "--config", bundle.path / "train.toml", "--json", cwd=tmp_path).json["bundle"]
    assert again != str(bundle.path)
    assert outcome(again) == outcome(bundle.path)
