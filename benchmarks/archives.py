"""Compares tar shards, Parquet and zip with the folder that they were made from."""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow
import pyarrow.parquet
from turns import Samples, Scoreboard

from pipeline.bundle.store import Bundle
from pipeline.bundle.targets import targets_for
from pipeline.data.dataset import Dataset
from pipeline.data.sources import open_data
from pipeline.engines.streams import Streams
from pipeline.system.environment import usable_cpus
from stages.common.context import Context
from stages.common.options import RunOptions

_SHARD_IMAGES = 200
_ROW_GROUP_IMAGES = 100  # as Hugging Face writes images
_SCALE = 10
# Opens and hashes the data, and feeds it shuffled. With no model, nothing hides what the data takes.
# It prints Linux's VmHWM, because ru_maxrss starts at the size of the parent process.
_FEED_ALL = """
import sys
from pipeline.data.sources import open_data
from pipeline.feeds.registry import open_feed
from pipeline.images.preprocessing import IMAGENET
from pipeline.system.devices import CPU
images = open_data(sys.argv[1]).first_of()
images.digests
for batch in open_feed("pillow", images, IMAGENET, 32, CPU, 2).batches(images.stratified_order()):
    batch.checked()
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


class Photo(NamedTuple):
    name: str
    content: bytes
    target: int


class EndToEnd:
    """The engine behind a feed, over every image in a shuffled order. `turn` gives images a second."""

    def __init__(self, bundle: Bundle, streams: Streams, source: Path) -> None:
        self._bundle = bundle
        self._streams = streams
        self._images = open_data(str(source)).first_of()
        self._feed = self._streams.feed("pillow", self._images, usable_cpus())

    def top_labels(self) -> np.ndarray:
        labels = np.full(len(self._images), -1)
        for batch, logits in self._streams.infer(self._feed.batches(self._images.stratified_order())):
            labels[batch.checked().indices] = logits.argmax(axis=1)
        return labels

    def top1(self) -> float:
        return float(np.mean(self.top_labels() == targets_for(self._bundle, self._images)))

    def turn(self) -> float:
        started = time.perf_counter()
        self.top_labels()
        return len(self._images) / (time.perf_counter() - started)


def photos_of(images: Dataset, copies: int) -> Iterator[Photo]:
    """Yield the images shuffled, as shards hold them. Copies differ, or Parquet would store each once."""
    assert images.paths
    assert images.targets is not None
    for copy in range(copies):
        for index in np.random.default_rng(copy).permutation(len(images)):
            path = Path(images.paths[index])
            name = f"{copy}-{path.name}" if copy else path.name
            yield Photo(name, path.read_bytes() + bytes(copy), int(images.targets[index]))


def write_forms(images: Dataset, copies: int, root: Path) -> dict[str, Path]:
    forms = {name: root / name for name in ("folder", "tar", "parquet")}
    for folder in forms.values():
        folder.mkdir(parents=True)
    forms["zip"] = root / "photos.zip"
    (forms["tar"] / "classes.txt").write_text("\n".join(images.classes), "utf-8")
    photos = photos_of(images, copies)
    with zipfile.ZipFile(forms["zip"], "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zipped:
        for number, shard in enumerate(iter(lambda: list(islice(photos, _SHARD_IMAGES)), [])):
            write_tar(shard, images.classes, forms["tar"] / f"{number:05}.tar")
            write_parquet(shard, images.classes, forms["parquet"] / f"{number:05}.parquet")
            for photo in shard:
                name = f"{images.classes[photo.target]}/{photo.name}"
                zipped.writestr(name, photo.content)
                (forms["folder"] / name).parent.mkdir(exist_ok=True)
                (forms["folder"] / name).write_bytes(photo.content)
    return forms


def write_tar(photos: list[Photo], classes: tuple[str, ...], path: Path) -> None:
    with tarfile.open(path, "w") as tar:
        for photo in photos:
            key, suffix = os.path.splitext(f"{classes[photo.target]}/{photo.name}")  # noqa: PTH122
            for name, content in ((key + suffix, photo.content), (f"{key}.cls", b"%d" % photo.target)):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


def write_parquet(photos: list[Photo], classes: tuple[str, ...], path: Path) -> None:
    rows = [
        {"image": {"bytes": photo.content, "path": photo.name}, "label": photo.target} for photo in photos
    ]
    features = {"image": {"_type": "Image"}, "label": {"names": classes, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pyarrow.Table.from_pylist(rows, metadata=metadata)
    pyarrow.parquet.write_table(table, path, row_group_size=_ROW_GROUP_IMAGES)


def peak_megabytes(source: Path) -> float:
    output = subprocess.run(
        [sys.executable, "-P", "-c", _FEED_ALL, source], stdout=subprocess.PIPE, check=True
    )
    return int(output.stdout) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="class folders, of which the test or else the val split is packed")
    parser.add_argument("bundle", type=Path, help="a model of these classes")
    parser.add_argument("--limit", type=int, default=400, help="the most images to pack")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    images = open_data(arguments.data).first_of("test", "val").sample(arguments.limit)
    board = Scoreboard()
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        os.environ["PIPE_CACHE"] = str(work / "cache")
        forms = write_forms(images, 1, work / "small")
        large_forms = write_forms(images, _SCALE, work / "large")
        archives = [name for name in forms if name != "folder"]

        print(f"Peak MB at {_SCALE * len(images):,} images against {len(images):,}, indexing included")
        for name in forms:
            peaks = [peak_megabytes(sources[name]) for sources in (large_forms, forms)]
            board.ratio(name, peaks[:1], peaks[1:], most=1.25)

        print("Top-1 against the folder's")
        bundle = Bundle(arguments.bundle)
        config = RunOptions().config()
        streams = Streams(config, bundle, Context(bundle).artifacts.for_config(config).path)
        contenders = {name: EndToEnd(bundle, streams, source) for name, source in forms.items()}
        top1 = {name: contender.top1() for name, contender in contenders.items()}
        for name in archives:
            board.ratio(name, [top1[name]], [top1["folder"]], least=1, most=1)

        print("End-to-end img/s in a shuffled order, against the folder's")
        rates: Samples = {name: [] for name in forms}
        for number in range(arguments.rounds):
            for name in list(forms) if number % 2 else reversed(forms):
                rates[name].append(contenders[name].turn())
        for name in archives:
            board.ratio(name, rates[name], rates["folder"], least=0.9)
    sys.exit(bool(board.missed))


if __name__ == "__main__":
    main()
