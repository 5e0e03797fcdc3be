"""What `compare` and `explain` find, for people and as JSON."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline import formatting
from pipeline.bundle.store import Bundle
from stages.cli import tables
from stages.cli.terminal import Terminal, plain, short
from stages.compare import Comparison
from stages.explain import Explanation

_MOST_LAYERS, _MOST_SUSPECTS = 8, 4


def comparison(terminal: Terminal, base: Path, new: Path, found: Comparison) -> None:
    terminal.fields |= {
        "results": [str(path.absolute()) for path in (base, new)],
        "comparison": asdict(found),
    }
    terminal.say(f"{short(new)} against {short(base)}", "bold")
    table = tables.new(
        "row", ">top-1", ">change, points", ">engine\ntime", ">fed\ntime", ">machine\ntime", ""
    )
    for change in found.changes:
        top1 = change.top1
        accuracy = (
            (f"{top1['new']:.2%}", formatting.points(top1["new"] - top1["base"], top1["interval"]))
            if top1
            else "--"
        )
        engine, fed = (change.speed.get(name, {}) for name in ("images_per_s", "fed_images_per_s"))
        speeds = _longer(engine), _longer(fed), f"{engine['machine_slowdown']:+.0%}" if engine else "-"
        outcome = plain("fails", "red") if change.failures else plain("passes", "green")
        table.add_row(plain(change.id), *accuracy, *speeds, outcome)
    terminal.show(table)
    terminal.say()
    limits = found.limits
    terminal.say(
        f"A row fails beyond both the noise (in brackets) and the limits: "
        f"{100 * limits.max_drop:g} points of top-1, "
        f"and {100 * limits.max_slowdown:g}% more time, after the machine's own change.",
        "dim",
    )
    if found.added:
        terminal.say(f"Not in the baseline: {', '.join(found.added)}.", "dim")
    for change in found.changes:
        if change.new_id not in (None, change.id):
            terminal.say(f"{change.id} is now tuned as {change.new_id}.", "dim")
        for failure in change.failures:
            terminal.say(f"{change.id}: {failure}", "red")
    if not found.error():
        terminal.say(f"No regression{' in what could be compared' * bool(found.not_compared)}.", "bold")


def _longer(found: dict[str, Any]) -> str:
    return f"{found['own_slowdown']:+.0%} [{found['noise']:.0%}]" if found else "-"


def explanation(terminal: Terminal, bundle: Bundle, found: Explanation) -> None:
    terminal.fields |= {"bundle": str(bundle.path), "explanation": asdict(found)}
    terminal.say()
    terminal.say(f"{found.row}, one change at a time, on {found.images:,} images", "bold")
    table = tables.new("step", ">top-1", ">labels\nchanged", ">divergence", "")
    for step in found.steps:
        changed = "-" if step.labels_changed is None else f"{step.labels_changed:,}"
        divergence = (
            "not finite" if step.not_finite else "-" if step.divergence is None else f"{step.divergence:.1e}"
        )
        remark = f"not run: {step.reason}" if step.reason else step.change
        table.add_row(step.name, formatting.percent(step.top1) or "-", changed, divergence, plain(remark))
    terminal.show(table)
    if found.layers:
        terminal.say()
        terminal.say(
            "Layers, the worst first. Signal to noise is in dB: of its own rounding, and of all so far.",
            "bold",
        )
        table = tables.new(
            "layer", ">own", ">so far", ">peak" if found.layers[0].clipped is None else ">clipped", ""
        )
        for layer in found.layers[:_MOST_LAYERS]:
            extent = f"{layer.peak:.3g}" if layer.clipped is None else f"{layer.clipped:.2%}"
            table.add_row(
                plain(layer.name),
                f"{layer.own_snr_db:.1f}",
                f"{layer.total_snr_db:.1f}",
                extent,
                plain(layer.fault or ""),
            )
        terminal.show(table)
    if likely := [suspect for suspect in found.suspects if suspect.likely]:
        terminal.say()
        terminal.say("Preprocessing that fits better", "bold")
        table = tables.new(">top-1", ">loss", "")
        for suspect in likely[:_MOST_SUSPECTS]:
            table.add_row(f"{suspect.top1:.2%}", f"{suspect.loss_ratio - 1:+.0%}", suspect.flags)
        terminal.show(table)
    elif found.suspects:
        terminal.say()
        terminal.say(
            f"None of {len(found.suspects)} other ways to prepare the images fits the labels clearly better."
        )
    terminal.say()
    terminal.say(found.sentence, "bold")
    if found.remedy:
        terminal.say(f"To undo that: {found.remedy}")
