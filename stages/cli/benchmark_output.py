"""The output that several commands share: the table of rows, the recommendation, and the files made."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline import formatting
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import ALL_SPLIT
from pipeline.files import write_json
from pipeline.system.devices import nvidia_gpus
from stages.bench import Outcome
from stages.cli import advice, tables
from stages.cli.terminal import Terminal, plain, short
from stages.common.artifacts import Artifact


def print_benchmark(
    terminal: Terminal,
    bundle: Bundle,
    outcome: Outcome,
    save: Path | None,
    artifacts: list[Artifact] | None = None,
    report: Path | None = None,
    *,
    verbose: bool = False,
) -> None:
    try:
        if save:
            write_json(save, outcome.result.to_json())
    finally:  # in this order, so that neither a closed pipe nor a failed write loses the result
        if artifacts is not None:
            print_artifacts(terminal, bundle, artifacts)
        _print_outcome(terminal, outcome)
    if report:
        terminal.fields["report"] = str(report)
        terminal.say(f"The report is {short(report)}", "dim")
    if not outcome.error:
        advice.next_steps(
            terminal, bundle, has_loss=any(row.verdict == "lost" for row in outcome.result.rows)
        )
    if outcome.result.ship:
        terminal.say()
        terminal.say(outcome.result.ship["sentence"], "bold")
    if outcome.error:
        raise outcome.error


def print_artifacts(terminal: Terminal, bundle: Bundle, made: list[Artifact]) -> None:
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
            remark += f"; {describe_estimate(found['judgement'])}"
            if layers := found["recipe"]["keep_float"]:
                remark += f", with {', '.join(layers)} in float ({found['share_in_float']:.0%} of the work)"
        name = artifact.path.relative_to(bundle.path).as_posix()
        table.add_row(
            plain(name), formatting.size(artifact.bytes), plain(remark + " (reused)" * artifact.reused)
        )
    terminal.say()
    terminal.show(table)


def _print_outcome(terminal: Terminal, outcome: Outcome) -> None:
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


def describe_estimate(judgement: dict[str, Any]) -> str:
    return f"keeps about {judgement['kept']:.1%} of fp32's top-1"


def _share(fraction: float) -> str:
    return "under 0.01%" if fraction < 1e-4 else f"{fraction:.2%}"
