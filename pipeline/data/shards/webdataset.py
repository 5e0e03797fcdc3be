"""WebDataset: an image and the files that share its key, as 001.jpg and 001.cls do, are one sample."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from pipeline import events
from pipeline.archives import tree
from pipeline.archives.members import Index, Member
from pipeline.data.column_choice import ColumnChoice, ColumnError
from pipeline.data.readers import folders
from pipeline.data.shards.samples import Sample, Samples, as_cell, may_hold_labels
from pipeline.data.tabular import headings
from pipeline.errors import BadInput
from pipeline.images.reading import is_hidden, is_image_name, warn_of_other_files

_LABEL_SUFFIXES = (".cls", ".class", ".label", ".txt", ".json")
_IMAGE = "image"
_MAX_LABEL_BYTES = 10**7


def has_label_files(archive: Path, choice: ColumnChoice) -> bool:
    """Whether most images have a file beside them that could hold a label."""
    keyed = _keyed(tree.index(archive), choice, Counter())
    has_files = [bool(label_files) for _, _, label_files in keyed]
    return 2 * sum(has_files) > len(has_files)


def read(shards: list[Path], choice: ColumnChoice, *, skip_bad: bool) -> Samples:
    samples = Samples(shards[0])
    other_suffixes: Counter[str] = Counter()
    for shard in events.track(shards, "Indexing shards", len(shards)):
        index = tree.index(shard)
        index.check(skip_bad=skip_bad)
        for name, label_files in _one_image_for_each_key(index, choice, other_suffixes):
            cells = _cells(label_files, choice, skip_bad=skip_bad)
            samples.rows.append(Sample(index.members[name], tuple(name.split("/")), cells))
    warn_of_other_files(shards[0] if len(shards) == 1 else shards[0].parent, other_suffixes)
    columns = dict.fromkeys(column for row in samples.rows for column in row.cells)
    samples.heading = list(dict.fromkeys((_IMAGE, *columns)))
    samples.label_column = _label_column(samples)
    return samples


def _label_column(samples: Samples) -> str | None:
    """A text file is a label only if its texts recur, since it more often holds a caption."""
    if "cls" in samples.heading:
        return "cls"
    if any(headings.matches(word, headings.LABEL) for word in headings.IMAGE_LIST.words(samples.heading)):
        return None
    for column in ("json", "txt"):
        texts = [row.cells[column] for row in samples.rows if row.cells.get(column)]
        if texts and 2 * len(set(texts)) <= len(texts):
            return column
    return None


def _one_image_for_each_key(
    index: Index, choice: ColumnChoice, other_suffixes: Counter[str]
) -> Iterator[tuple[str, dict[str, Member]]]:
    keyed = list(_keyed(index, choice, other_suffixes))
    extension = choice.image_column
    if extension and keyed:
        example = keyed[0][0]
        keyed = [entry for entry in keyed if entry[0].lower().endswith(f".{extension.lower().lstrip('.')}")]
        if not keyed:
            raise ColumnError(
                f"{index.archive.path} has no image that ends in .{extension}. Give --image-column an "
                f"extension, such as that of {example}."
            )
    image_of_key: dict[str, str] = {}
    for name, key, label_files in keyed:
        if label_files and image_of_key.setdefault(key, name) != name:
            raise ColumnError(
                f"{image_of_key[key]} and {name} in {index.archive.path} are one sample. Name the extension "
                f"of the image to use, as in --image-column {name.removeprefix(key).lstrip('.')}."
            )
        yield name, label_files


def _keyed(
    index: Index, choice: ColumnChoice, other_suffixes: Counter[str]
) -> Iterator[tuple[str, str, dict[str, Member]]]:
    """Yield each image's name, its key, and the label files of that key by extension."""
    images = []
    texts = []
    for name in index.members:
        parts = name.split("/")
        if any(map(is_hidden, parts)):
            continue
        if is_image_name(parts[-1]):
            images.append(name)
        elif name.lower().endswith(_LABEL_SUFFIXES):
            texts.append(name)
        else:
            other_suffixes[PurePosixPath(name).suffix.lower()] += 1
    if not choice.label_column and _is_zip_of_class_folders(index, images):
        texts = [name for name in texts if name.lower().endswith(".cls")]  # others are captions or boxes
    # WebDataset's key ends at the first dot, but tars of files such as cat.0.jpg are made by hand too.
    share_stems = not set(map(_to_last_dot, images)).isdisjoint(map(_to_last_dot, texts))
    key_of = _to_last_dot if share_stems else _to_first_dot
    label_files: dict[str, dict[str, Member]] = defaultdict(dict)
    for name in texts:
        key = key_of(name)
        label_files[key][name[len(key) + 1 :].lower()] = index.members[name]
    for name in images:
        yield name, key_of(name), label_files.get(key_of(name), {})


def _is_zip_of_class_folders(index: Index, images: list[str]) -> bool:
    if not index.archive.path.lower().endswith(tree.ZIP):
        return False
    parents = {name.split("/")[-2] for name in images if "/" in name}
    return sum(map(folders.could_be_class, parents)) > 1


def _to_last_dot(name: str) -> str:
    return name.rpartition(".")[0]


def _to_first_dot(name: str) -> str:
    return name[: name.index(".", name.rfind("/") + 1)]


def _cells(label_files: dict[str, Member], choice: ColumnChoice, *, skip_bad: bool) -> dict[str, str]:
    """A JSON object gives a column for each key. Any other file is a column that its extension names."""
    cells: dict[str, str] = {}
    for extension, member in label_files.items():
        try:
            if member.location.size > _MAX_LABEL_BYTES:
                raise ValueError("it is too large for a label")
            text = member.read().decode("utf-8-sig")
            value = json.loads(text) if extension.endswith("json") else text
        except (OSError, ValueError, RecursionError) as error:
            problem = f"Cannot read {member}: {error}."
            if not skip_bad:
                raise BadInput(f"{problem} Replace it, or leave such files out with --skip-bad.") from error
            events.warn(problem)
            continue
        values = value if isinstance(value, dict) else {extension.partition(".")[0]: value}
        for column, cell in values.items():
            cells[column] = as_cell(cell, keep_whole=may_hold_labels(column, choice.label_column))
    return cells
