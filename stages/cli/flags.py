"""Every flag, declared once, and how its text becomes a stage's option."""

import ast
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from pipeline import events, files
from pipeline.bundle import workspace
from pipeline.bundle.store import Bundle
from pipeline.engines.base import RunConfig
from pipeline.errors import BadInput, require_choice
from pipeline.images.preprocessing import PreprocessChanges
from pipeline.int8.recipe import Int8Recipe
from stages.cli.terminal import Terminal
from stages.common.options import (
    DEFAULT_TIMEOUT,
    BuildOptions,
    DataOptions,
    Destination,
    RowFilter,
    RunOptions,
    Timing,
    TuneOptions,
    one,
)

T = TypeVar("T")

SOURCES = "timm/NAME, torchvision/NAME, hf/ORG/NAME, my_net.py:Net, or a checkpoint, .pt2 or ONNX file."


def option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


def switch(name: str, text: str) -> Any:
    return typer.Option(name, help=text, show_default=False)


Arch = Annotated[str | None, option("NAME", "cifar_resnet20, resnet50, torchvision/NAME, timm/NAME...")]
ModelArgs = Annotated[
    list[str] | None, option("K=V", "An argument for the model's constructor. May be repeated.")
]
Config = Annotated[Path | None, option("FILE", "A TOML file of flags. Those that are typed win.")]
Size = Annotated[str | None, option("N|HxW", "The model's input size.")]
Labels = Annotated[
    str | None, option("PATH", "A text or JSON file of class names, or a data set to take them from.")
]
DatasetSplits = Annotated[
    str | None,
    option("DATA", "A folder, a list, or digits, cifar10, cifar100, flowers102, tiny-imagenet or fake."),
]
Limit = Annotated[int | None, option("N", "Use a seeded sample of N images across the classes.")]
Feed = Annotated[str | None, option("FEED", "dali, simd, pillow or memory.")]
Workers = Annotated[int | None, option("N", "Threads that decode. Default: one for each CPU.")]
SkipBad = Annotated[bool, switch("--skip-bad", "Leave out the files that cannot be read, and count them.")]
Engine = Annotated[str | None, option("ENGINE", "torch, torch-compile, ort, openvino or trt.")]
Device = Annotated[str | None, option("DEVICE", "auto, cpu, cuda[:N], dml[:N] or webgpu.")]
Precision = Annotated[str | None, option("PRECISION", "fp32, tf32, fp16, bf16 or int8.")]
BatchSize = Annotated[str | None, option("N", "Images in a batch. Default: 32.")]
Threads = Annotated[str | None, option("N", "Threads that compute. Default: one for each core.")]
InputType = Annotated[str | None, option("TYPE", "float32, or uint8: NHWC bytes that the graph normalises.")]
Objective = Annotated[str | None, option("GOAL", "throughput or latency.")]
BundleOption = Annotated[Path | None, option("DIR", "The bundle. Default: the newest under artifacts/.")]
Everything = Annotated[bool, switch("--all", "Run every engine, device and precision.")]
Strict = Annotated[bool, switch("--strict", "Name no row to ship that is undecided.")]
Timeout = Annotated[float, option("SECONDS", "Fail a row that hangs for this long. Default: 600.")]
Save = Annotated[Path | None, option("FILE", "Write the result to this file too.")]


@dataclass
class BundleFlags:
    named: Annotated[Path | None, typer.Argument(metavar="BUNDLE", help="The same as --bundle.")] = None
    bundle: BundleOption = None

    def path(self) -> Path | None:
        if self.named and self.bundle:
            raise BadInput(f"Two bundles are named, {self.named} and {self.bundle}. Name one.")
        return self.named or self.bundle

    def open(self, terminal: Terminal) -> Bundle:
        return terminal.about(workspace.open_bundle(self.path()))


@dataclass
class DestinationFlags:
    out: Annotated[Path | None, option("DIR", "Where the bundle goes. Default: under artifacts/.")] = None
    overwrite: Annotated[bool, switch("--overwrite", "Replace the bundle that is there.")] = False

    def options(self) -> Destination:
        return Destination(self.out, self.overwrite)


@dataclass
class SourceFlags:
    weights: Annotated[Path | None, option("FILE", "The checkpoint for a class that is named.")] = None
    key: Annotated[str | None, option("NAME", "The checkpoint's entry to take, such as model_ema.")] = None
    onnx_output: Annotated[str | None, option("NAME", "The ONNX output that has the class scores.")] = None
    trust: Annotated[bool, switch("--trust", "Run the code in a TorchScript file or a pickled model.")] = (
        False
    )


@dataclass
class OnnxFlags:
    calibration: Annotated[str | None, option("DATA", "Images for int8. Default: the training split.")] = None
    force: Annotated[bool, switch("--force", "Remake ONNX files and engines even if they are current.")] = (
        False
    )
    keep_accuracy: Annotated[
        float | None, option("X", "The share of fp32's top-1 to keep. Default: 0.99.")
    ] = None
    keep_float: Annotated[str | None, option("LAYERS", "Layers that int8 and fp16 leave in fp32.")] = None
    recipe: Annotated[Path | None, option("FILE", "Replay the int8 recipe of this JSON or ONNX file.")] = None
    search_time: Annotated[
        float | None,
        option("SECONDS", "How long to look for an int8 recipe if the first falls short. Default: 300."),
    ] = None

    def options(self) -> BuildOptions:
        layers = (
            None
            if self.keep_float is None
            else tuple(filter(None, map(str.strip, self.keep_float.split(","))))
        )
        recipe = Int8Recipe.read(self.recipe) if self.recipe else None
        return BuildOptions(
            self.calibration, self.force, self.keep_accuracy, layers, recipe, self.search_time
        )


@dataclass
class MakeFlags(OnnxFlags):
    workspace: Annotated[
        int | None, option("MIB", "The most scratch memory that a TensorRT layer may use.")
    ] = None
    optimization_level: Annotated[
        int | None, option("0..5", "How long TensorRT looks for faster kernels. Default: 3.")
    ] = None

    def options(self) -> BuildOptions:
        return replace(
            super().options(), workspace_mib=self.workspace, optimization_level=self.optimization_level
        )


@dataclass
class TuneFlags:
    objective: Objective = None
    max_latency: Annotated[float | None, option("MS", "The most that a batch may take, at p90.")] = None
    time_limit: Annotated[float | None, option("SECONDS", "How long to tune. Default: 90.")] = None

    def options(self) -> TuneOptions:
        return TuneOptions(
            one("--objective", names("--objective", self.objective)), self.max_latency, self.time_limit
        )


@dataclass
class SelectionFlags:
    everything: Everything = False
    tuned: Annotated[bool, switch("--tuned", "Run only the tuned setting and the reference.")] = False
    objective: Objective = None
    timeout: Timeout = DEFAULT_TIMEOUT

    def options(self, *, strict: bool = False) -> RowFilter:
        return RowFilter(
            self.everything, self.tuned, TuneFlags(self.objective).options().objective, strict, self.timeout
        )


@dataclass
class DataFlags:
    data: DatasetSplits = None
    split: Annotated[str | None, option("SPLIT", "The split to score. Default: test, or else val.")] = None
    limit: Limit = None
    feed: Feed = None
    workers: Workers = None
    skip_bad: SkipBad = False

    def options(self) -> DataOptions:
        return DataOptions(
            self.data, self.split, self.limit, names("--feed", self.feed), self.workers, self.skip_bad
        )


@dataclass
class RunFlags:
    engine: Engine = None
    device: Device = None
    precision: Precision = None
    batch_size: BatchSize = None
    threads: Threads = None
    streams: Annotated[
        str | None, option("N", "Batches that run at once, and share the threads. Default: 1.")
    ] = None
    input_type: InputType = None
    cuda_graphs: Annotated[
        str | None, option("on|off", "Replay a batch's kernels as one launch. Default: on.")
    ] = None

    def options(self) -> RunOptions:
        for word in (graphs := names("--cuda-graphs", self.cuda_graphs)):
            require_choice("--cuda-graphs", word, ("on", "off"))
        return RunOptions(
            names("--engine", self.engine),
            names("--device", self.device),
            names("--precision", self.precision),
            counts("--batch-size", self.batch_size),
            counts("--threads", self.threads),
            counts("--streams", self.streams),
            names("--input-type", self.input_type),
            tuple(word == "on" for word in graphs),
        )

    def one_config(self) -> RunConfig | None:
        """None if no flag is given. What is left out is ONNX Runtime, in fp32."""
        return None if (options := self.options()) == RunOptions() else options.config()


@dataclass
class TimingFlags:
    warmup: Annotated[int | None, option("N", "Batches to run before timing.")] = None
    iterations: Annotated[
        int | None, option("N", "Batches to time. Default: at least 10, and a second's worth.")
    ] = None
    rounds: Annotated[int | None, option("N", "Turns that each row takes at timing. Default: 10.")] = None

    def options(self) -> Timing:
        return Timing(self.warmup, self.iterations, self.rounds)


@dataclass
class PreprocessFlags:
    size: Size = None
    resize: Annotated[str | None, option("MODE", "crop, squash or pad.")] = None
    crop_fraction: Annotated[float | None, option("X", "The input size over the resized size.")] = None
    interpolation: Annotated[str | None, option("FILTER", "bilinear, bicubic, lanczos or nearest.")] = None
    mean: Annotated[str | None, option("A,B,C", "Subtracted from each channel.")] = None
    std: Annotated[str | None, option("A,B,C", "Divides each channel.")] = None
    channel_order: Annotated[str | None, option("ORDER", "rgb or bgr.")] = None
    pixel_range: Annotated[
        str | None, option("1|255", "The top of the pixel scale, before mean and std.")
    ] = None

    def options(self) -> PreprocessChanges:
        sides = _values("--size", self.size and self.size.lower().replace("x", ","), int, "N or HxW")
        if len(sides) > 2:
            raise BadInput(f"--size takes N or HxW, not '{self.size}'.")
        pixel_range = self.pixel_range and self.pixel_range.removeprefix("0..").removeprefix("0-")
        return PreprocessChanges(
            size=(sides[0], sides[-1]) if sides else None,
            mean=_per_channel("--mean", self.mean),
            std=_per_channel("--std", self.std),
            resize=one("--resize", names("--resize", self.resize)),
            crop_fraction=self.crop_fraction,
            interpolation=one("--interpolation", names("--interpolation", self.interpolation)),
            channel_order=one("--channel-order", names("--channel-order", self.channel_order)),
            pixel_range=one("--pixel-range", _values("--pixel-range", pixel_range, int, "1 or 255")),
        )


def names(flag: str, text: str | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_values(flag, text, str.lower, "names")))


def counts(flag: str, text: str | None) -> tuple[int, ...]:
    return tuple(dict.fromkeys(_values(flag, text, int, "whole numbers")))


def require_writable(save: Path | None, flag: str = "--save") -> None:
    folder = save and next(parent for parent in save.absolute().parents if parent.exists())
    if save and folder and (save.is_dir() or not folder.is_dir() or not files.takes_files(folder)):
        raise BadInput(f"Cannot write a file at {save}. Give {flag} a name such as result.json.")


def share(flag: str, text: str, suspicious: float) -> float:
    """A fraction, or a percentage. From `suspicious` on, a bare number was likely meant as a percentage."""
    value = (
        one(flag, _values(flag, text.strip().removesuffix("%"), float, "a fraction or a percentage")) or 0.0
    )
    if text.strip().endswith("%"):
        return value / 100
    if suspicious <= value < math.inf:
        events.warn(f"{flag} {text} means {value:.0%}. For {value:g}%, write the percent sign.")
    return value


def model_args(pairs: list[str] | None) -> dict[str, Any]:
    args = {}
    for pair in pairs or ():
        name, _, text = (part.strip() for part in pair.partition("="))
        if not (name.isidentifier() and text):
            raise BadInput(f"--model-arg takes NAME=VALUE, as in shortcut=projection, not '{pair}'.")
        args[name] = _literal(text)
    return args


def _literal(text: str) -> Any:
    """As the bundle will store it. What is no number, list, true, false or none is a word."""
    try:
        value = ast.literal_eval(text.capitalize() if text.lower() in ("true", "false", "none") else text)
        return json.loads(json.dumps(value, allow_nan=False))
    except (ValueError, SyntaxError, TypeError):
        return text


def _per_channel(flag: str, text: str | None) -> tuple[float, ...] | None:
    values = _values(flag, text and text.strip("[]() "), float, "numbers with commas between them")
    return values * 3 if len(values) == 1 else values or None


def _values(flag: str, text: str | None, convert: Callable[[str], T], expected: str) -> tuple[T, ...]:
    try:
        return () if text is None else tuple(convert(part.strip()) for part in text.split(","))
    except ValueError:
        raise BadInput(f"{flag} takes {expected}, not '{text}'.") from None
