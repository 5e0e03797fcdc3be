"""Published data sets by name. Each is downloaded, checked and unpacked once, into the cache."""

import hashlib
import os
import shutil
import tarfile
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from pipeline import events, files
from pipeline.errors import BadInput, is_disk_full, summarize

_TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 10**6


class Download(NamedTuple):
    url: str
    md5: str
    """As published. It guards against damage and mix-ups."""
    unpacks_to: str | None = None

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


_TORONTO, _OXFORD = "https://www.cs.toronto.edu/~kriz", "https://www.robots.ox.ac.uk/~vgg/data/flowers/102"
SETS = {
    "cifar10": [
        Download(
            f"{_TORONTO}/cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a", "cifar-10-batches-py"
        )
    ],
    "cifar100": [
        Download(
            f"{_TORONTO}/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85", "cifar-100-python"
        )
    ],
    "flowers102": [
        Download(f"{_OXFORD}/imagelabels.mat", "e0620be6f572b9609742df49c70aed4d"),
        Download(f"{_OXFORD}/setid.mat", "a5357ecc9cb78c4bef273ce3793fc85c"),
        Download(f"{_OXFORD}/102flowers.tgz", "52808999861908f626f3c1f4e79d11fa", "jpg"),
    ],
    "tiny-imagenet": [
        Download(
            "https://cs231n.stanford.edu/tiny-imagenet-200.zip",
            "90528d7ca1a48142e341f4ef8d21d0de",
            "tiny-imagenet-200",
        )
    ],
}


def provide(name: str) -> Path:
    """The folder that holds the set."""
    folder = files.cache_folder(name)
    if _lacking(name):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):  # several ranks may want it at once
            for download in _lacking(name):
                path = folder / download.name
                if path.is_file():
                    _require_official(path, download)
                else:
                    _fetch(name, download, path)
                if download.unpacks_to:
                    _unpack(path, download.unpacks_to)
    return folder


def is_cached(name: str) -> bool:
    return not _lacking(name)


def _lacking(name: str) -> list[Download]:
    return [
        each for each in SETS[name] if not files.cache_folder(name, each.unpacks_to or each.name).exists()
    ]


def _url(download: Download) -> str:
    mirror = os.environ.get("PIPE_DATA_MIRROR")
    return f"{mirror.rstrip('/')}/{download.name}" if mirror else download.url


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _require_official(path: Path, download: Download) -> None:
    if (found := _md5(path)) != download.md5:
        raise BadInput(
            f"{path} has the checksum {found}, and the published file {download.md5}. Delete it to have it "
            f"downloaded again, or unpack it in {path.parent} to use it as it is."
        )


def _fetch(name: str, download: Download, path: Path) -> None:
    import http.client
    import urllib.request

    def fail(cause: str) -> BadInput:
        wanted = " and ".join(each.url for each in _lacking(name) if not (path.parent / each.name).exists())
        return BadInput(
            f"Could not download {_url(download)} ({cause}). Try again, or fetch {wanted} elsewhere, and "
            f"put {'them' if ' and ' in wanted else 'it'} in {path.parent}."
        )

    events.note(f"Downloading {_url(download)} to {path.parent}.")
    with files.temporary_beside(path) as temporary:
        with temporary.open("wb") as file:
            try:
                with urllib.request.urlopen(_url(download), timeout=_TIMEOUT_SECONDS) as response:
                    chunks = iter(lambda: response.read(_CHUNK_BYTES), b"")
                    megabytes = -(-(response.length or 0) // _CHUNK_BYTES) or None
                    file.writelines(events.track(chunks, f"Megabytes of {download.name}", megabytes))
            except (OSError, ValueError, http.client.HTTPException) as error:
                if is_disk_full(error):
                    raise
                raise fail(summarize(error)) from error
        if _md5(temporary) != download.md5:
            raise fail("its checksum is not the published one")
        files.atomic_rename(temporary, path)


def _unpack(archive: Path, content: str) -> None:
    """The folder appears in one step, so that one that exists is whole."""
    events.begin(f"Unpacking {archive.name}")
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=archive.parent) as temporary:
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                zipped.extractall(temporary)
        else:
            with tarfile.open(archive) as tarred:
                tarred.extractall(temporary, filter="data")
        shutil.move(Path(temporary, content), archive.parent / content)
