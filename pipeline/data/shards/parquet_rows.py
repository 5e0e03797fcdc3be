"""Parquet files with a column of images, as Hugging Face's `datasets` writes them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline import events
from pipeline.archives import parquet
from pipeline.archives.members import Archive, Index, report_damage
from pipeline.archives.parquet_pages import PageSlice
from pipeline.data.column_choice import ColumnChoice, ColumnError
from pipeline.data.shards.samples import Sample, Samples, as_cell, may_hold_labels
from pipeline.data.tabular import headings
from pipeline.data.tabular.list_sample import ListSample
from pipeline.errors import BadInput, summarize


def read(shards: list[Path], choice: ColumnChoice, *, skip_bad: bool) -> Samples:
    samples = Samples(shards[0])
    for shard in events.track(shards, "Indexing shards", len(shards)):
        try:
            with parquet.open_file(shard) as table:
                schema = table.schema_arrow
                image_column = _image_column(shard, schema, choice.image_column)
                label_columns = _label_columns(shard, schema, choice)
                wanted = {*_plain_columns(schema), *label_columns, *_group_columns(shard, schema, choice)}
                columns = _as_lists(table.read(sorted(wanted - {image_column}), use_threads=False))
        except parquet.errors() as error:
            report_damage(shard, summarize(error).rstrip("."), 0, skip_bad=skip_bad)
            continue
        _take_schema(samples, shard, schema, image_column)
        index = parquet.index(Archive.at(shard), image_column)
        _check(index, skip_bad=skip_bad)
        for name, image in index.members.items():
            row = parquet.row_of(name)
            cells = {
                column: as_cell(values[row], keep_whole=column in label_columns)
                for column, values in columns.items()
            }
            samples.rows.append(Sample(image, (name.rpartition("/")[2],), cells))
    _warn_if_slow(samples)
    return samples


def _as_lists(table: Any) -> dict[str, list[Any]]:
    """Times become text, since Python's own hold no nanoseconds."""
    from pyarrow import types

    return {
        name: (column.cast("string") if types.is_temporal(column.type) else column).to_pylist()
        for name, column in zip(table.column_names, table.columns, strict=True)
    }


def _warn_if_slow(samples: Samples) -> None:
    for row in samples.rows:
        location = row.image.location
        if isinstance(location, PageSlice) and location.is_slow:
            events.warn(
                f"{row.image.archive.path} is compressed with {location.codec} in pages of "
                f"{location.unpacked_size / 1e6:,.0f} MB, so reading one image unpacks many. For full speed, "
                "write it with compression='snappy' or 'none'."
            )
            return


def _check(index: Index, *, skip_bad: bool) -> None:
    if index.passed_over and not index.members and not index.damage:
        raise BadInput(
            f"{index.archive.path} has no image's bytes, at most their paths. Name the folder of the image "
            "files, or write it again with the images embedded."
        )
    index.check(skip_bad=skip_bad)


def _take_schema(samples: Samples, shard: Path, schema: Any, image_column: str) -> None:
    class_names = _class_labels(schema)
    if not samples.heading:
        samples.path = shard
        samples.heading = schema.names
        samples.image_column = schema.names.index(image_column)
        samples.class_names = class_names
        # A lone ClassLabel beside a column called label is something else, such as the domain.
        if len(class_names) == 1:
            plural = ["labels"] if "labels" in _plain_columns(schema) else []
            samples.label_column = next(
                name for name in ("label", *plural, *class_names) if name in schema.names
            )
    elif set(schema.names) != set(samples.heading) or class_names != samples.class_names:
        raise BadInput(
            f"{samples.path} and {shard} have different columns or class names. Name the shards of one data "
            "set, with a pattern or a folder."
        )


def _image_column(shard: Path, schema: Any, named: str | None) -> str:
    table = ListSample(shard, 1, schema.names, [])
    candidates = parquet.image_columns(schema)
    if not candidates:
        raise BadInput(
            f"{shard} has no column of image bytes. {table.describe_columns()} If it lists image files, save "
            "it as CSV, and name that."
        )
    if named:
        column: str = schema.names[table.named_column("--image-column", named)]
        if column in candidates:
            return column
    elif len(candidates) == 1:
        return candidates[0]
    raise ColumnError(f"{shard} has images under {' and '.join(candidates)}. Name one with --image-column.")


def _label_columns(shard: Path, schema: Any, choice: ColumnChoice) -> set[str]:
    """Return the columns that are marked as holding labels: by the user, the metadata or their headings."""
    headed = [
        field.name
        for field in schema
        if may_hold_labels(field.name, None) and _is_plain(getattr(field.type, "value_type", field.type))
    ]
    return {*headed, *_class_labels(schema), *_called(shard, schema, choice.label_column)}


def _group_columns(shard: Path, schema: Any, choice: ColumnChoice) -> list[str]:
    """A subject may be named by a value of any type, such as a date or a binary id."""
    words = headings.IMAGE_LIST.words(schema.names)
    flat = [column for column, field in enumerate(schema) if not field.type.num_fields]
    headed = headings.find_columns(words, flat, *headings.GROUPS)
    return _called(shard, schema, choice.group_column) or [schema.names[column] for column in headed]


def _called(shard: Path, schema: Any, name: str | None) -> list[str]:
    columns = ListSample(shard, 1, schema.names, []).columns_called(name) if name else []
    return [schema.names[column] for column in columns]


def _plain_columns(schema: Any) -> list[str]:
    """Return the columns of text and numbers. Others, such as embeddings, can be huge."""
    return [field.name for field in schema if _is_plain(field.type)]


def _is_plain(kind: Any) -> bool:
    from pyarrow import types

    if types.is_dictionary(kind):
        return _is_plain(kind.value_type)
    tests = (types.is_integer, types.is_floating, types.is_boolean)
    return str(kind) in ("string", "large_string", "string_view") or any(test(kind) for test in tests)


def _class_labels(schema: Any) -> dict[str, tuple[str, ...]]:
    """Return the names of each ClassLabel feature in the metadata that `datasets` leaves."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        # A list of labels is a Sequence or a List of one.
        features = {
            column: feature.get("feature", feature)
            for column, feature in features.items()
            if isinstance(feature, dict)
        }
        return {
            column: tuple(map(str, feature["names"]))
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("names") and column in schema.names
        }
    return {}
