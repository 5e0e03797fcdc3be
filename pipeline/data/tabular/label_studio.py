"""What is particular to Label Studio's exports: their columns, their nested JSON and their image URLs."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

BOOKKEEPING = r"id|annotation id|annotator|agreement|lead time|(created|updated) at"
"""The headings of the columns that Label Studio adds to those of the project."""
CHOICE = "choice"
"""The name of the class column in its template for image classification."""
JSON_EXPORT = re.compile(r'\s*\[\s*\{.*"(annotations|annotation_id)"', re.DOTALL)
_LOCAL_FILE = re.compile(r".*/data/local-files/?\?d=(.+)")
_UPLOAD = re.compile(r"(?:^|/)upload/(?:\d+/)?[0-9a-f]{8}-([^/]+)$")


def is_export(heading: list[str]) -> bool:
    return "annotation id" in heading and "annotator" in heading


def flattened(document: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield a task of the full JSON export as the CSV export's rows. Any other object is one row as it is."""
    data = document.get("data")
    if not (isinstance(data, dict) and isinstance(document.get("annotations"), list)):
        yield document
        return
    annotations = [entry for entry in _objects(document["annotations"]) if not entry.get("was_cancelled")]
    for annotation in annotations or [{}]:
        row = data | {"annotation_id": annotation.get("id"), "annotator": None}
        for result in _objects(annotation.get("result")):
            if isinstance(result.get("value"), dict) and "choices" in result["value"]:
                row[str(result.get("from_name", "choice"))] = result["value"]["choices"]
        yield row


def _objects(entries: Any) -> list[dict[str, Any]]:
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def path_of_url(url: str) -> str:
    """Return the path that a URL encodes, without its query."""
    local_file = _LOCAL_FILE.fullmatch(url)
    if local_file:
        return unquote(local_file[1])
    return unquote(re.sub(r"^\w+://[^/]*([^?]*).*", r"\1", url))


def name_before_upload(url: str) -> str | None:
    """Return an uploaded file's name without the hash that Label Studio put in front of it."""
    upload = _UPLOAD.search(path_of_url(url))
    return upload[1] if upload else None
