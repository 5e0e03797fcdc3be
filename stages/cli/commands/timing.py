"""The commands that find where the time goes."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pipeline.data.sources import FAKE
from pipeline.errors import BadInput, reject_flags, require_range
from pipeline.profiling.records import Detail
from stages import bench_feed, bench_train, profile
from stages.cli import flags, speeds
from stages.cli.flags import BundleFlags, MakeFlags, PreprocessFlags, RunFlags, TimingFlags, option, switch
from stages.cli.terminal import Terminal
from stages.cli.training_flags import Augment, FeedingFlags, Nproc, StepFlags, TrainingFlags, augmentations
from stages.common.context import Context
from stages.common.inputs import Inputs
from stages.common.options import DataOptions, one
from stages.train import TrainOptions


def bench_train_command(
    terminal: Terminal,
    *,
    feeding: FeedingFlags,
    arch: flags.Arch = None,
    model_arg: flags.ModelArgs = None,
    step: StepFlags,
    nproc: Nproc = None,
    layout: Annotated[str | None, option("LAYOUT", "nhwc, as pipe trains, or nchw.")] = None,
    forward_only: Annotated[
        bool, switch("--forward-only", "Leave out the backward pass and the update.")
    ] = False,
    timing: TimingFlags,
    epochs: Annotated[int | None, option("N", "Time N whole passes over the images.")] = None,
    test_pass: Annotated[bool, switch("--test-pass", "Time a pass over the validation images too.")] = False,
    preprocess: PreprocessFlags,
    save: flags.Save = None,
) -> None:
    """Time training steps, split into data, forward, backward and update.

    --feed and --layout take comma lists. --feed preloaded repeats one batch that is on the device already,
    as is done with no --data.

    Example: pipe bench-train --arch resnet50 --data imagenet --feed dali,preloaded --layout nhwc,nchw
    """
    feeds, layouts = flags.names("--feed", feeding.feed), flags.names("--layout", layout or "nhwc")
    trials = bench_train.Trials(feeds, layouts, forward_only, timing.options(), epochs, test_pass)
    options = _training(replace(feeding, feed=None), step, arch, model_arg, preprocess)
    flags.require_writable(save)
    if found := bench_train.bench_train(replace(options, nproc=nproc), trials):
        speeds.training(terminal, found, save)


def bench_feed_command(
    terminal: Terminal,
    *,
    data: flags.DatasetSplits = None,
    feed: Annotated[
        str | None, option("FEEDS", "Some of dali, simd, pillow and memory. Default: all.")
    ] = None,
    batch_size: Annotated[int, option("N", "Images in a batch. Default: 128.")] = 128,
    workers: flags.Workers = None,
    device: flags.Device = None,
    limit: flags.Limit = None,
    skip_bad: flags.SkipBad = False,
    augment: Augment = None,
    rounds: Annotated[int, option("N", "Repeat the passes in turns, for intervals. Default: 1.")] = 1,
    preprocess: PreprocessFlags,
    save: flags.Save = None,
) -> None:
    """Time a training pass and a test pass of each feed, beside PyTorch's DataLoader.

    Example: pipe bench-feed --data cifar10 --workers 4
    """
    kinds, place = (
        None if augment is None else augmentations(augment),
        one("--device", flags.names("--device", device)),
    )
    trials = bench_feed.FeedTrials(
        flags.names("--feed", feed), batch_size, place, kinds, preprocess.options(), rounds
    )
    flags.require_writable(save)
    found = bench_feed.bench_feed(DataOptions(data, limit=limit, workers=workers, skip_bad=skip_bad), trials)
    speeds.feeds(terminal, found, save)
    if found.error:
        raise found.error


def profile_command(
    terminal: Terminal,
    *,
    bundle: BundleFlags,
    running: RunFlags,
    data: flags.DatasetSplits = None,
    feed: flags.Feed = None,
    train: Annotated[bool, switch("--train", "Profile a training step, of --arch or of the bundle.")] = False,
    arch: flags.Arch = None,
    model_arg: flags.ModelArgs = None,
    step: StepFlags,
    size: flags.Size = None,
    warmup: Annotated[int, option("N", "Runs before profiling. Default: 3.")] = 3,
    iterations: Annotated[int, option("N", "Runs to profile. Default: 10.")] = 10,
    top: Annotated[int, option("N", "Rows to print. Default: 20.")] = 20,
    shapes: Annotated[bool, switch("--shapes", "Give each operator's input shapes.")] = False,
    stacks: Annotated[bool, switch("--stacks", "Give the Python lines that called each operator.")] = False,
    trace: Annotated[
        Path, option("FILE", f"The Chrome trace. Default: {profile.DEFAULT_TRACE.as_posix()}.")
    ] = profile.DEFAULT_TRACE,
    cprofile: Annotated[
        bool, switch("--cprofile", "Profile the Python functions too, with the feed.")
    ] = False,
    nsight: Annotated[bool, switch("--nsight", "Only mark the runs for Nsight, with NVTX ranges.")] = False,
    make: MakeFlags,
    save: flags.Save = None,
) -> None:
    """Show the time and memory of each operator, in inference or in a training step.

    Example: pipe profile --engine ort --precision int8 --shapes
    """
    options = profile.ProfileOptions(Detail(iterations, shapes, stacks), warmup, trace, cprofile, nsight)
    require_range("--top", top, 1)
    flags.require_writable(save)
    flags.require_writable(trace, "--trace")
    reject_flags("only to whole batches, and not to each operator", cuda_graphs=running.cuda_graphs)
    if train or arch or step.pretrained:
        reject_flags(
            "only to inference",
            engine=running.engine,
            streams=running.streams,
            input_type=running.input_type,
            **vars(make),
        )
        if bundle.path() and step.pretrained:
            raise BadInput("A bundle and --pretrained both name the model. Name one.")
        if bundle.path() or not (arch or step.pretrained):
            opened = bundle.open(terminal)
            step, data = replace(step, pretrained=str(opened.path)), data or opened.manifest.data
        batch_size = one("--batch-size", flags.counts("--batch-size", running.batch_size))
        feeding = FeedingFlags(
            data, batch_size, running.precision, feed=feed, device=running.device, threads=running.threads
        )
        found = profile.profile_training(
            _training(feeding, step, arch, model_arg, PreprocessFlags(size)), options
        )
    else:
        reject_flags("only with --train", model_arg=model_arg, size=size, **vars(step))
        inputs = Inputs(DataOptions(data, feeds=flags.names("--feed", feed)), make.options())
        config = running.options().config()
        found = profile.profile_inference(Context(bundle.open(terminal), inputs), config, options)
    if found:
        speeds.profile(terminal, found, top, save)


def _training(
    feeding: FeedingFlags,
    step: StepFlags,
    arch: str | None,
    model_arg: list[str] | None,
    preprocess: PreprocessFlags,
) -> TrainOptions:
    fields: dict[str, Any] = feeding.fields() | {"data": feeding.data or FAKE}
    return TrainingFlags(**vars(step)).options(
        None, **fields, arch=arch, model_args=flags.model_args(model_arg), preprocess=preprocess.options()
    )
