"""The HTML report. It has no script, and fetches nothing."""

from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import jinja2
from markupsafe import Markup

from pipeline import formatting
from pipeline.bundle import workspace
from pipeline.bundle.store import Bundle
from pipeline.data.dataset import ALL_SPLIT
from pipeline.images.preprocessing import FLOAT32
from pipeline.results import result_files
from pipeline.results.records import Result, Row
from pipeline.results.result_files import Stored
from stages.report import charts, classes, tables


def render(found: Sequence[Stored]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else formatting.printable(value),
    )
    templates.filters["figure"] = formatting.figure
    results = [each.result for each in found]
    every = tables.entries(results)
    ran = [each for each in every if each.row.status == "ok"]
    history = _history(found[0])
    return templates.get_template("report.html").render(
        title=PureWindowsPath(results[0].bundle).name,
        verdicts=tables.verdicts(results),
        ran=ran,
        others=[each for each in every if each.row.status != "ok"],
        columns=tables.columns_for(ran),
        scatter=charts.accuracy_against_speed(ran),
        latencies=charts.latencies(ran),
        batches=charts.throughput_by_batch(ran),
        shares=charts.time_shares(ran),
        curves=[charts.curves(history, measure) for measure in ("loss", "top1")] if history else [],
        runs=[_run(result, every) for result in results],
    )


def _history(stored: Stored) -> list[dict[str, Any]]:
    """Only while the bundle still has the weights that were measured, or a file made from them."""
    path = Path(stored.result.bundle)
    bundle = stored.bundle or (Bundle(path) if workspace.is_bundle(path) else None)
    if bundle is None or not bundle.manifest.training:
        return []
    is_same = any(result_files.is_current(bundle, row) for row in stored.result.rows)
    return list(bundle.manifest.training["history"]) if is_same else []


def _run(result: Result, every: list[tables.Entry]) -> dict[str, Any]:
    row = classes.subject(result)
    versions = {"Python": result.environment.get("python"), **result.environment.get("versions", {})}
    return {
        "result": result,
        "subject": next((each for each in every if each.row is row), None),
        "recalls": row and classes.recalls(result, row),
        "confusions": row and classes.confusions(result, row),
        "changed": row and classes.changed_images(result, row),
        "versions": ", ".join(f"{name} {version}" for name, version in versions.items() if version),
        "commands": list(dict.fromkeys(command(result, each) for each in result.ran)),
    }


def command(result: Result, row: Row) -> str:
    """What measures this row again."""
    data, config = result.data, row.config
    flags = {
        "--data": data["source"],
        "--split": data["split"] if data["split"] != ALL_SPLIT else None,
        "--limit": data.get("limit"),
        "--keep-accuracy": result.keep_accuracy,
        **{f"--{name}": getattr(row, name) for name in ("engine", "device", "precision", "feed")},
        "--batch-size": row.batch_size,
        "--threads": config.threads,
        "--streams": config.streams if config.streams != 1 else None,
        "--input-type": config.input_type if config.input_type != FLOAT32 else None,
        "--cuda-graphs": None if config.cuda_graphs else "off",
    }
    words = [word for pair in flags.items() if pair[1] is not None for word in pair]
    words += ["--skip-bad"] * bool(data.get("unreadable"))
    return formatting.command("pipe", "eval" if result.command == "eval" else "bench", result.bundle, *words)
