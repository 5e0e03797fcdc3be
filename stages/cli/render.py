"""Each result in its two forms: words and tables for people, and fields of the JSON document."""

from dataclasses import asdict

from pipeline import formatting
from pipeline.bundle.store import Bundle
from pipeline.results.records import Row
from pipeline.results.tuning import Tuning
from stages.cli import tables
from stages.cli.benchmark_output import describe_estimate
from stages.cli.terminal import Terminal, plain, short
from stages.pack import Pack
from stages.summary import Summary


def bundle(terminal: Terminal, bundle: Bundle) -> None:
    manifest, training = bundle.manifest, bundle.manifest.training
    terminal.fields |= {
        "bundle": str(bundle.path),
        "architecture": manifest.architecture.name,
        "labels": manifest.labels.names if manifest.labels else None,
        "preprocess": asdict(manifest.preprocess),
        "history": training["history"] if training else [],
    }
    if manifest.architecture.is_autoencoder:
        drawn = [short(bundle.path / name) for name in manifest.files if name.endswith(".png")]
        terminal.say(f"{short(bundle.path)}: a pretrained PatchVAE.", "bold")
        terminal.say(f"See what it has learnt in {' and '.join(drawn)}." if drawn else "")
        return
    classes = f"{manifest.architecture.classes:,} classes{'' if manifest.labels else ' with no labels'}"
    terminal.say(f"{short(bundle.path)}: {manifest.architecture.name}, {classes}.", "bold")
    if training and training["best_epoch"]:
        best = next(epoch for epoch in training["history"] if epoch["epoch"] == training["best_epoch"])
        top1, balanced = f"{best['val_top1']:.2%}", f"{best['val_balanced_top1']:.2%}"
        aside = f" ({balanced} balanced)" if balanced != top1 else ""
        terminal.say(f"It holds the weights of epoch {best['epoch']}, with a val top-1 of {top1}{aside}.")
    else:
        terminal.say(f"Preprocessing: {' '.join(manifest.preprocess.flags().values())}")


def tuning(terminal: Terminal, bundle: Bundle, found: Tuning) -> None:
    terminal.fields |= {"bundle": str(bundle.path), "tuning": found.to_json()}
    chosen = Row.of(found.config, found.feed).id
    terminal.say()
    terminal.show(tables.of_trials(found.trials, chosen))
    terminal.say(
        "Each ran in turns with the leader of its time, so figures far apart in the list may drift.", "dim"
    )
    config, latency = found.config, found.latency_ms
    threads = config.threads_per_stream
    shape = f", {config.streams} stream(s) of {threads} thread(s)" * (config.device.kind == "cpu")
    terminal.say()
    terminal.say(
        f"Best for {found.objective}: {config}, batch {config.batch_size}{shape}, "
        f"{config.input_type} input from the {found.feed} feed.",
        "bold",
    )
    speed = f"{formatting.figure(found.fed_images_per_s)} images/s from files to labels"
    terminal.say(f"{speed}, and {formatting.figure(latency['p50'])} ms for a batch.")
    if found.judgement:
        terminal.say(
            f"It {describe_estimate(found.judgement)}, on {found.judgement['images']:,} judging images."
        )


def pack(terminal: Terminal, made: Pack) -> None:
    terminal.fields["pack"] = asdict(made) | {"path": str(made.path)}
    table = tables.new("file", ">size")
    for name in made.files:
        table.add_row(plain(name), formatting.size((made.path / name).stat().st_size))
    terminal.say()
    terminal.show(table)
    terminal.say()
    terminal.say(f"{short(made.path)}: {made.engine} {made.precision} on {made.device}.", "bold")
    terminal.say("Its README.md is the model card, and says how to run it.")


def summary(terminal: Terminal, found: Summary) -> None:
    terminal.fields |= {
        "architecture": found.architecture.name,
        "preprocess": asdict(found.preprocess),
        "layers": list(map(asdict, found.layers)),
        "parameters": found.parameters,
        "multiply_adds": found.multiply_adds,
    }
    table = tables.new(">block", "layer", "kind", "output", ">parameters", ">multiply-adds")
    for layer in found.layers:
        counts = (f"{count:,}" if count else "" for count in (layer.parameters, layer.multiply_adds))
        shape = "x".join(map(str, layer.shape or ()))
        table.add_row(str(layer.block or ""), plain(layer.name or "(model)"), layer.kind, shape, *counts)
    terminal.show(table)
    terminal.say()
    terminal.say(f"{found.architecture.name}, {found.architecture.classes:,} classes.", "bold")
    terminal.say(
        f"{found.parameters:,} parameters, and {found.multiply_adds:,} multiply-adds for one image of "
        f"{'x'.join(map(str, found.preprocess.size))}."
    )
