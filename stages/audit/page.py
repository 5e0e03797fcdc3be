"""An audit's page of pictures. Like the report, it has no script and fetches nothing."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.errors import PipeError
from stages.audit.inventory import Entry
from stages.audit.records import Audit
from stages.report import html, pictures

_MAX_SUSPECTS = 120
_MAX_GROUPS = 60
_MAX_PER_GROUP = 6
_MARK = b'<meta name="generator" content="pipe audit">'


def is_an_audit(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return _MARK in file.read(4096)
    return False


def render(audit: Audit, entries: list[Entry]) -> str:
    by_name = {entry.name: entry for entry in entries}

    def thumbnail(name: str) -> dict[str, Any]:
        with suppress(PipeError):  # the file may have gone since it was read
            return pictures.thumbnail(name, by_name[name].picture(pictures.SIDE))
        return pictures.thumbnail(name, None)

    return html.render(
        "audit.html",
        title=Path(audit.source).name,
        table_name=Path(audit.csv).name,
        audit=audit,
        suspects=[(suspect, thumbnail(suspect.image)) for suspect in audit.suspected_labels[:_MAX_SUSPECTS]],
        groups=[
            (group, list(map(thumbnail, group.images[:_MAX_PER_GROUP])))
            for group in audit.duplicates[:_MAX_GROUPS]
        ],
    )
