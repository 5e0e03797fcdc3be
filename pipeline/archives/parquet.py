"""Indexes the images in a column of a Parquet file. Each is called COLUMN/ROW/FILE_NAME."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

from pipeline import events
from pipeline.archives import index_cache, parquet_pages
from pipeline.archives.members import Archive, Index, plain_name
from pipeline.archives.parquet_pages import Page, PageSlice
from pipeline.errors import BadInput, summarize

_ROWS_AT_ONCE = 16
_LENGTH_BYTES = 4  # before each value in a page


def open_file(path: str | Path) -> Any:
    """Return a ParquetFile that streams its pages. Raises one of `errors()` for a damaged file."""
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False)


def errors() -> tuple[type[Exception], ...]:
    import pyarrow

    return pyarrow.ArrowException, OSError, ValueError, LookupError, RecursionError


def image_columns(schema: Any) -> list[str]:
    """Return the columns that hold bytes, or structs of bytes and a path, and the structs alone if any."""
    import pyarrow

    def is_binary(kind: Any) -> bool:
        return kind in (pyarrow.binary(), pyarrow.large_binary(), pyarrow.binary_view())

    structs = [
        field.name
        for field in schema
        if pyarrow.types.is_struct(field.type)
        and any(inner.name == "bytes" and is_binary(inner.type) for inner in field.type)
    ]
    return structs or [field.name for field in schema if is_binary(field.type)]


def row_of(name: str) -> int:
    return int(name.split("/")[1])


@functools.lru_cache(maxsize=8)
def index(archive: Archive, column: str) -> Index:
    rows, damage = index_cache.cached(archive, lambda: _scan(archive, column), column)
    entries = (
        (f"{quote(column, safe='')}/{row}/{name}", PageSlice(*location) if location else None)
        for row, name, location in rows
    )
    return Index.of(archive, entries, damage)


def _scan(archive: Archive, column: str) -> index_cache.Scan:
    rows = []
    damage = None
    try:
        with open_file(archive.path) as table, Path(archive.path).open("rb") as file:
            first_row = 0
            for group in range(table.num_row_groups):
                try:
                    images = list(_scan_row_group(table, file, group, column))
                except errors() as error:
                    damage = f"row group {group} cannot be read ({summarize(error)})"
                else:
                    rows += [(row, *image) for row, image in enumerate(images, start=first_row)]
                first_row += table.metadata.row_group(group).num_rows
    except errors() as error:
        damage = summarize(error)
    return rows, damage


def _scan_row_group(
    table: Any, file: BinaryIO, group: int, column: str
) -> Iterator[tuple[str, PageSlice | None]]:
    """Yield each row's file name, and where the bytes that pyarrow reads for it lie."""
    metadata = table.metadata.row_group(group)
    chunks = {chunk.path_in_schema: chunk for chunk in map(metadata.column, range(metadata.num_columns))}
    chunk = chunks.get(f"{column}.bytes") or chunks[column]
    if "DELTA_BYTE_ARRAY" in chunk.encodings:
        raise BadInput(
            f"{file.name} stores each image as its difference from the last, so none can be read alone. "
            "Write it again with pyarrow's defaults."
        )
    finder = _ValueFinder(parquet_pages.pages(file, chunk))
    for batch in table.iter_batches(_ROWS_AT_ONCE, [group], [column], use_threads=False):
        events.heartbeat()
        for cell in batch.column(0).to_pylist():
            image = cell if isinstance(cell, dict) else {"bytes": cell}
            name = plain_name(str(image.get("path") or "").replace("\\", "/").rpartition("/")[2])
            yield name or "image", finder.find(image["bytes"]) if image["bytes"] else None


class _ValueFinder:
    """Finds a column chunk's values in its pages, which hold them in order, or once each in a dictionary."""

    def __init__(self, pages: Iterator[Page]) -> None:
        self._pages = pages
        self._page: Page | None = None
        self._position = 0
        self._seen: dict[tuple[int, int], PageSlice] = {}

    def find(self, value: bytes) -> PageSlice:
        key = len(value), hash(value)
        if key not in self._seen:
            self._seen[key] = self._search(value)
        return self._seen[key]

    def _search(self, value: bytes) -> PageSlice:
        while True:
            if self._page:
                start = self._position + _LENGTH_BYTES
                if not self._page.content.startswith(value, start):
                    start = self._page.content.find(value)
                if start >= 0:
                    self._position = start + len(value)
                    return self._page.slice(start, len(value))
            self._page = None  # so that two pages are never held
            self._page = next(self._pages, None)
            self._position = 0
            if self._page is None:
                raise ValueError("an image is in none of its pages")
