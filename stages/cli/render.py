"""Each result in its two forms: words and tables for people, and fields of the JSON document."""

from dataclasses import asdict
from typing import Any

from pipeline import formatting
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import ALL_SPLIT
from pipeline.results.records import Row
from pipeline.results.tuning import Tuning
from pipeline.system.devices import nvidia_gpus
from stages.bench import Outcome
from stages.cli import tables
from stages.cli.terminal import Terminal, plain, short
from stages.common.artifacts import Artifact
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


def artifacts(terminal: Terminal, bundle: Bundle, made: list[Artifact]) -> None:
    terminal.fields |= {
        "bundle": str(bundle.path),
        "artifacts": [asdict(artifact) | {"path": str(artifact.path)} for artifact in made],
    }
    if not made:
        return
    table = tables.new("file", ">size", "")
    for artifact in made:
        if check := artifact.details.get("check"):
            remark = f"logits off by {_share(check['relative_error'])}"
        else:
            remark = "built" if nvidia_gpus() else "built, not run: no GPU here"
        if found := artifact.details.get("int8"):
            remark += f"; {_keeps(found['judgement'])}"
            if layers := found["recipe"]["keep_float"]:
                remark += f", with {', '.join(layers)} in float ({found['share_in_float']:.0%} of the work)"
        name = artifact.path.relative_to(bundle.path).as_posix()
        table.add_row(
            plain(name), formatting.size(artifact.bytes), plain(remark + " (reused)" * artifact.reused)
        )
    terminal.say()
    terminal.show(table)


def outcome(terminal: Terminal, outcome: Outcome) -> None:
    result = outcome.result
    terminal.fields |= result.to_json()
    ran = [row for row in result.rows if row.status == "ok"]
    if ran:
        data = result.data
        split = "" if data["split"] == ALL_SPLIT else f" ({data['split']})"
        terminal.say()
        heading = f"{data['images']:,} images of {short(data['source'])}{split}"
        heading += f" ({data['unreadable']:,} unreadable left out)" if data.get("unreadable") else ""
        terminal.say(", ".join([heading, *tables.shared_settings(ran)]), "bold")
        for table in tables.of_rows(ran, terminal.width):
            terminal.show(table)
            terminal.say()
        for device, hardware in {row.device: row.hardware for row in ran}.items():
            terminal.say(f"{device}: {hardware}", "dim")
        doubts: dict[tuple[str | None, str | None], list[str]] = {}
        for row in (row for row in ran if row.verdict in ("lost", "undecided")):
            doubts.setdefault((row.verdict, row.verdict_reason), []).append(row.id)
        for (verdict, why), named in doubts.items():
            terminal.say(
                f"{str(verdict).capitalize()}: {', '.join(named)}. {why}", "red" if verdict == "lost" else ""
            )
        for note in dict.fromkeys(row.options["note"] for row in ran if "note" in row.options):
            terminal.say(note, "dim")
    by_cause: dict[tuple[str, str | None], list[str]] = {}
    for row in result.rows:
        if row.status != "ok":
            by_cause.setdefault((row.status, row.reason), []).append(row.id)
    for (status, reason), ids in by_cause.items():
        said_below = outcome.error is not None and reason == str(outcome.error)
        terminal.say(
            f"{status.capitalize()} {', '.join(ids)}{'.' if said_below else f': {reason}'}", "yellow"
        )
    if outcome.saved_as:
        terminal.say(f"Saved as {short(outcome.saved_as)}", "dim")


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
        terminal.say(f"It {_keeps(found.judgement)}, on {found.judgement['images']:,} judging images.")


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


def _keeps(judgement: dict[str, Any]) -> str:
    return f"keeps about {judgement['kept']:.1%} of fp32's top-1"


def _share(fraction: float) -> str:
    return "under 0.01%" if fraction < 1e-4 else f"{fraction:.2%}"
