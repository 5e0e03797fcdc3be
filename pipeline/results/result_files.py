"""Results on disk: saving one in its bundle, and opening one that a user names."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pipeline import events, files
from pipeline.bundle import workspace
from pipeline.bundle.manifest import Provenance, is_result
from pipeline.bundle.store import Bundle
from pipeline.errors import BadInput, summarize
from pipeline.results.records import FORMAT, Result, Row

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
        with bundle.writing(name, Provenance()) as (temporary, _):
            temporary.write_text(files.to_json(result.to_json()), encoding="utf-8")
    except (OSError, BadInput) as error:
        cause = getattr(error, "strerror", None) or str(error).partition(". ")[0]
        events.warn(f"The result is not saved in the bundle ({cause}). To keep it, add --save FILE.")
        return None
    return bundle.path / name


def all_in(bundle: Bundle) -> Iterator[Stored]:
    """The newest first."""
    names = filter(is_result, bundle.manifest.files)
    for name in sorted((name for name in names if (bundle.path / name).is_file()), reverse=True):
        if bundle.is_intact(name):
            yield Stored(_read(bundle.path / name), bundle.path / name, bundle)
        else:
            events.warn(f"{bundle.path / name} is damaged, so it is passed over.")


def newest_in(bundle: Bundle) -> Stored | None:
    return next(all_in(bundle), None)


def is_current(bundle: Bundle, row: Row) -> bool:
    """Whether the bundle still holds the file that the row ran, and all that this was made from."""
    if row.artifact is None:
        return False
    digest = row.artifact["sha256"]
    records = bundle.manifest.files
    return any(digest in records[name].digests and bundle.has_current_inputs(name) for name in records)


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
        if any(row.artifact and not is_current(bundle, row) for row in found.result.ran):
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
        if "rows" not in document or "workload" in document:
            raise BadInput(f"{path} holds no rows of engines. {advice}")
        result = Result(**files.known_fields(Result, document))
        result.rows = [Row(**files.known_fields(Row, row)) for row in document["rows"]]
        _check(result)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BadInput(f"{path} is not a whole result ({summarize(error)}). {advice}") from error
    return result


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
