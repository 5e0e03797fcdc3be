"""Results on disk: saving one in its bundle, and opening one that a user names."""

import json
import math
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from pipeline import events, files, workspace
from pipeline.bundle import Bundle, Recipe
from pipeline.errors import BadInput, summarise
from pipeline.results import FORMAT, Result, Row

REPORT = "results/report.html"
_FIGURES = ("images", "top1", "top5", "loss", "agreement", "images_per_s", "fed_images_per_s")


class Stored(NamedTuple):
    result: Result
    path: Path
    bundle: Bundle | None
    """The one that holds it, if any does."""


def save(bundle: Bundle, result: Result) -> Path | None:
    stamp = "".join(filter(str.isdigit, result.created))
    name = f"results/{stamp[:8]}-{stamp[8:14]}-{stamp[14:17]}-{result.command}.json"
    try:
        with bundle.writing(name, Recipe()) as (draft, _):
            draft.write_text(files.to_json(result.to_json()), encoding="utf-8")
    except (OSError, BadInput) as error:
        cause = getattr(error, "strerror", None) or str(error).partition(". ")[0]
        events.warn(f"The result is not saved in the bundle ({cause}). To keep it, add --save FILE.")
        return None
    return bundle.path / name


def newest_in(bundle: Bundle) -> Stored | None:
    names = [name for name in bundle.manifest.files if name.startswith("results/") and name.endswith(".json")]
    for name in sorted((name for name in names if (bundle.path / name).is_file()), reverse=True):
        if bundle.is_intact(name):
            return Stored(_read(bundle.path / name), bundle.path / name, bundle)
        events.warn(f"{bundle.path / name} is damaged, so it is passed over.")
    return None


def open_result(path: Path | None) -> Stored:
    """A result file, or the newest result of a bundle; with no path, of the newest bundle."""
    if path is not None and not workspace.locate(path).is_dir():
        if not path.exists():
            raise BadInput(f"{path} does not exist. Name a bundle, or a file that `pipe bench --save` wrote.")
        holder = path.absolute().parent.parent
        is_held = path.absolute().parent.name == "results" and workspace.is_bundle(holder)
        return Stored(_read(path), path, Bundle(holder) if is_held else None)
    bundle = workspace.open_bundle(path)
    if found := newest_in(bundle):
        held = {record.sha256 for record in bundle.manifest.files.values()}
        if any(row.artifact and row.artifact["sha256"] not in held for row in found.result.ran):
            events.warn(
                f"The files of {bundle.path} have changed since its newest result. Run `pipe bench` again."
            )
        return found
    raise BadInput(f"{bundle.path} holds no result yet. Run `pipe bench` on it first.")


def _read(path: Path) -> Result:
    advice = "Name a file that `pipe bench`, `eval` or `run` saved."
    try:
        document = json.loads(files.read_text(path, most_mb=2000))
        if document["format"] > FORMAT:
            raise BadInput(f"{path} has format {document['format']}, from a newer pipe. Upgrade pipe.")
        if "rows" not in document:
            raise BadInput(f"{path} holds no rows. {advice}")
        result = Result(**_known(Result, document))
        result.rows = [Row(**_known(Row, row)) for row in document["rows"]]
        _check(result)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BadInput(f"{path} is not a whole result ({summarise(error)}). {advice}") from error
    return result


def _known(kind: Any, document: dict[str, Any]) -> dict[str, Any]:
    """Later versions may add fields."""
    return {field.name: document[field.name] for field in fields(kind) if field.name in document}


def _check(result: Result) -> None:
    if missing := {"source", "split", "images", "fingerprint"} - result.data.keys():
        raise KeyError(f"data.{min(missing)}")
    if missing := {"cpu", "cpus", "gpus"} - result.environment.keys():
        raise KeyError(f"environment.{min(missing)}")
    targets = result.data.get("targets")
    for row in result.ran:
        if not all(0 <= value < math.inf for name in _FIGURES if (value := getattr(row, name)) is not None):
            raise ValueError(f"{row.id} has a figure that is negative or not finite")
        if targets and row.top_labels and len(row.top_labels) != len(targets):
            raise ValueError(f"{row.id} has labels for {len(row.top_labels)} of {len(targets)} images")
