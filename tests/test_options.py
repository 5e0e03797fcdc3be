"""Each option is declared once, so its flag, its config key and its keyword take the same values."""

import inspect
import json
import os
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import pytest
import torch
import typer

from pipeline.errors import BadInput
from pipeline.images.preprocessing import PreprocessChanges
from pipeline.models.zoo.patchvae import Design
from pipeline.training.settings import TrainSettings
from stages.api import accepted, generate_keywords
from stages.bench_feed import FeedTrials
from stages.bench_train import Trials
from stages.cli import config, parser, registry
from stages.cli.common_options import CONFIG
from stages.common import option_kinds as kinds
from stages.common.column_options import Column
from stages.common.declarations import Group, OptionSet, option, options_of
from stages.common.options import (
    BuildOptions,
    DataOptions,
    RowFilter,
    RunOptions,
    Timing,
    TuneOptions,
)
from stages.common.preprocess_options import PREPROCESSING
from stages.compare import Limits
from stages.load import LoadOptions
from stages.pack import PackOptions
from stages.profile import ProfileOptions
from stages.summary import SummaryOptions
from stages.train.options import PATCHVAE_OPTIONS, SETTINGS, TrainOptions
from tests.helpers import ROOT, pipe

CLASSES = [
    DataOptions,
    BuildOptions,
    RunOptions,
    RowFilter,
    Timing,
    TuneOptions,
    LoadOptions,
    TrainOptions,
    PackOptions,
    Limits,
    Trials,
    FeedTrials,
    ProfileOptions,
    SummaryOptions,
]
KEYWORDS_OF = {
    "load": accepted.LOAD,
    "train": accepted.TRAIN,
    "export": accepted.EXPORT,
    "build": accepted.BUILD,
    "tune": accepted.TUNE,
    "bench": accepted.BENCHMARK,
    "eval": accepted.EVALUATE,
    "pack": accepted.PACK,
    "compress": accepted.COMPRESS,
    "compare": accepted.COMPARE,
}
# Values, good and bad, as a config file or a program would give them. A flag gives the same as text.
SAMPLES = {
    kinds.Kind: ["Net,v2"],
    Column: ["Dx, final", 2, "2", " "],
    kinds.Location: ["Photos, 2024/a b"],
    kinds.FilePath: ["Out, 2/x.json"],
    kinds.LabelSource: ["Cats, dogs.txt"],
    kinds.RecipeFile: ["recipe.json", "broken.json"],
    kinds.Integer: [4, "4", 0, -1, 2.5, "x"],
    kinds.Real: [0.5, 2, "1e-3", -1, "x"],
    kinds.Fraction: [0.01, "0.5%", -1, "x"],
    kinds.LayerList: ["Conv1", ["conv1", "fc"], "conv1, fc", []],
    kinds.Milestones: [3, [5, 2], "5,2", 0, "x"],
    kinds.BlockCount: [2, "2", "ALL", "some"],
    kinds.ImageSize: [32, [24, 32], "24X32", "1x2x3", "x"],
    kinds.PerChannel: [0.5, [0.1, 0.2, 0.3], "(0.1, 0.2, 0.3)", "x"],
    kinds.PixelRange: [255, "0..255", "0-1", "x"],
    kinds.ModelArguments: ["depth=3", ["a=1", "b=avg"], "depth"],
    kinds.Augmentations: [
        "flip",
        ["Flip", "crop"],
        "Random_Resized_Crop,cutout",
        "none",
        "mixup",
        "none,flip",
    ],
}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("recipe.json").write_text('{"ranges": "mse"}')
    Path("broken.json").write_text("{")


def samples_for(declared):
    kind = declared.kind
    if isinstance(kind, kinds.Switch):
        return [True, False] if kind.has_negative else [True]
    if type(kind) in SAMPLES:
        return SAMPLES[type(kind)]
    if declared.name in ("cuda_graphs", "nhwc"):
        return []  # the exceptions, which have a test of their own
    if kind.annotation.startswith("int"):
        return [2, [1, 8, 1], "1, 8", 0, "1,x"]
    choices = list(declared.choices() if callable(declared.choices) else declared.choices) or ["resnet"]
    return [*choices, choices[0].upper(), choices[:2], ", ".join(choices[:2]), "OneCycle", "nonsense"]


def as_flags(declared, value):
    if isinstance(value, bool):
        return [declared.flag if value else declared.flag.replace("--", "--no-")]
    texts = [str(item) for item in value] if isinstance(value, list) else [str(value)]
    if declared.kind.is_repeated:
        return [f"{declared.flag}={text}" for text in texts]
    return [f"{declared.flag}={','.join(texts)}"]


def from_flags(options, arguments):
    parsed = []
    app = typer.Typer(add_completion=False)
    parser.add_command(
        app, "test", registry.Command(options | CONFIG, lambda _, values: parsed.append(values))
    )
    app(config.expand(arguments, options | CONFIG), standalone_mode=False)
    return parsed[0].without("config")


def from_config(options, name, value):
    Path("run.toml").write_text(f"{name} = {json.dumps(value)}")
    return from_flags(options, ["--config", "run.toml"])


def outcome(declared, parse, *arguments):
    """The value and every options object that has it, or the refusal."""
    try:
        values = parse(*arguments)
    except BadInput as error:
        return str(error)
    built = [values.by_name]
    for options_class in CLASSES:
        own = options_of(options_class)
        if declared.name in own and own[declared.name].kind is declared.kind:
            try:
                built.append(values.build(options_class))
            except BadInput as error:
                built.append(str(error))
    return built


@pytest.mark.parametrize("command", registry.NAMES)
def test_flags_config_keys_and_keywords_take_the_same_values(command):
    keywords = KEYWORDS_OF.get(command, OptionSet())
    for declared in registry.load(command).options:
        name = declared.name
        if declared.group is Group.ARGUMENTS or name == "config":
            continue
        alone = OptionSet(declared)
        parse_keywords = keywords.parse if name in keywords else alone.parse
        for value in samples_for(declared):
            expected = outcome(declared, from_flags, alone, as_flags(declared, value))
            assert outcome(declared, from_config, alone, name, value) == expected, (name, value)
            assert outcome(declared, parse_keywords, {name: value}) == expected, (name, value)


@pytest.mark.parametrize("command", KEYWORDS_OF)
def test_each_flag_is_a_keyword(command):
    flags = registry.load(command).options.without_group(Group.ARGUMENTS) - KEYWORDS_OF[command]
    assert set(flags.names) <= {"json", "debug", "verbose", "bundle", "save", "config", "log_every"}


def test_aliases_and_case_reach_the_options():
    keywords = {
        "augment": "flip",
        "optimizer": "AdamW",
        "schedule": "One_Cycle",
        "size": "24X32",
        "mean": 0.5,
    }
    options = accepted.TRAIN.parse(keywords).build(TrainOptions)
    assert options.given_settings == {"augment": ("mirror",), "optimizer": "adamw", "schedule": "one-cycle"}
    assert options.preprocess == PreprocessChanges(size=(24, 32), mean=(0.5, 0.5, 0.5))
    assert accepted.TRAIN.parse({"schedule": "onecycle"}).get("schedule") == "one-cycle"


def test_cuda_graphs_is_on_or_off_as_text_and_a_bool_in_python():
    options = options_of(RunOptions)
    expected = RunOptions(cuda_graphs=(True, False))
    assert from_flags(options, ["--cuda-graphs", "ON,off"]).build(RunOptions) == expected
    assert from_config(options, "cuda-graphs", ["on", "off"]).build(RunOptions) == expected
    assert options.parse({"cuda_graphs": [True, False]}).build(RunOptions) == expected


@pytest.mark.parametrize(
    ("options", "name", "value", "expected"),
    [
        (accepted.LOAD, "labels", ["tench, Tinca tinca", 7], ("tench, Tinca tinca", "7")),
        (accepted.LOAD, "labels", np.array(["a", "b"]), ("a", "b")),
        (accepted.LOAD, "labels", Path("a,b.txt"), "a,b.txt"),
        (accepted.LOAD, "size", np.int64(8), (8, 8)),
        (accepted.LOAD, "mean", np.array([0.5, 0.25, 0], np.float32), (0.5, 0.25, 0.0)),
        (accepted.LOAD, "std", torch.tensor([0.5]), (0.5, 0.5, 0.5)),
        (accepted.LOAD, "model_arg", {"depths": (1, 2), "tag": "7"}, {"depths": (1, 2), "tag": "7"}),
        (accepted.LOAD, "model_arg", [("depth", 3)], {"depth": 3}),
        (accepted.LOAD, "trust", np.True_, True),
        (accepted.TRAIN, "epochs", np.int64(3), 3),
        (accepted.TRAIN, "limit", 1e3, 1000),
        (accepted.TRAIN, "lr", np.float32(0.5), 0.5),
        (accepted.TRAIN, "device", torch.device("cuda:1"), "cuda:1"),
        (accepted.TRAIN, "augment", [], ()),
        (accepted.TRAIN, "augment", {"mirror"}, ("mirror",)),
        (accepted.TRAIN, "step_at", [5, 2, 5], (2, 5, 5)),
        (accepted.BENCHMARK, "batch_size", iter([1, 8]), (1, 8)),
        (accepted.BENCHMARK, "batch_size", np.array([1, 8]), (1, 8)),
        (accepted.BENCHMARK, "threads", range(1, 3), (1, 2)),
        (accepted.BENCHMARK, "keep_float", ["a,b"], ("a,b",)),
        (accepted.BENCHMARK, "engine", None, None),
    ],
)
def test_keywords_take_pythons_own_values(options, name, value, expected):
    assert repr(options.parse({name: value}).get(name)) == repr(expected)


def test_a_new_option_needs_only_its_declaration():
    @dataclass(frozen=True)
    class Serving:
        max_batch: int = option(kinds.INTEGER, "The largest batch.", Group.RUNTIME, default=8)

    options = options_of(Serving)
    assert from_flags(options, []).build(Serving) == Serving(8)
    assert from_flags(options, ["--max-batch", "2"]).build(Serving) == Serving(2)
    assert from_config(options, "max-batch", 2).build(Serving) == Serving(2)
    assert options.parse({"max_batch": 2}).build(Serving) == Serving(2)


def test_the_librarys_settings_are_all_declared():
    assert SETTINGS.keys() == {field.name for field in fields(TrainSettings)}
    assert PREPROCESSING.keys() == {field.name for field in fields(PreprocessChanges)}
    assert {declared.name: declared.default for declared in PATCHVAE_OPTIONS} == vars(Design())


def test_the_keywords_types_are_current():
    assert generate_keywords.PATH.read_text("utf-8") == generate_keywords.render(), "Run `make keywords`."


def test_classifier_takes_only_declared_run_options():
    from pipe_classifier import Classifier

    keywords = inspect.signature(Classifier.open).parameters.keys() - {"bundle", "tuned", "build"}
    assert keywords <= set(options_of(RunOptions, TuneOptions).names)


@pytest.mark.parametrize(
    ("command", "titles", "hidden"),
    [
        ("run", ["Model", "Data", "Training", "Runtime", "Tuning", "Output"], ["momentum", "workspace"]),
        ("predict", ["Runtime", "Output"], ["workspace", "calibration", "recipe"]),
        ("pretrain", ["PatchVAE", "Optimizer and schedule"], ["label_smoothing"]),
    ],
)
def test_help_has_titled_groups_and_leaves_out_rare_flags(tmp_path, command, titles, hidden):
    text = pipe(command, "--help", cwd=tmp_path).stdout
    options = registry.load(command).options
    assert [title for title in titles if f"\n{title}:\n" not in text] == []
    assert [name for name in hidden if options[name].flag in text] == []


def test_help_lists_what_plugins_register(tmp_path):
    plugin = (
        "from pipeline.engines.registry import *\nclass Mine(OrtEngine): ...\nregister_engine('mine', Mine)"
    )
    Path("my_plugin.py").write_text(plugin)
    search_path = os.pathsep.join([str(ROOT), str(tmp_path)])
    done = pipe("bench", "--help", cwd=tmp_path, env={"PIPE_PLUGINS": "my_plugin", "PYTHONPATH": search_path})
    assert "trt, mine." in " ".join(done.stdout.split())


def test_values_that_the_first_release_took_keep_their_meaning():
    assert [kinds.INTEGER.from_text("epochs", text) for text in ("2.0", "1e3")] == [2, 1000]
    assert json.dumps([kinds.REAL.from_python("lr", value) for value in (0, 0.0, "0")]) == "[0, 0.0, 0.0]"
    assert kinds.ImageSize().from_python("size", ()) is None
    assert kinds.PerChannel().from_python("mean", []) is None
