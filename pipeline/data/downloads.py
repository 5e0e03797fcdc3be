"""Published data sets by name. Each is downloaded, checked and unpacked once, into the cache."""

import hashlib
import math
import os
import shutil
import tarfile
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
    """The published checksum. It guards against damage and mix-ups, not against tampering."""
    unpacks_to: str | None = None

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


_TORONTO = "https://www.cs.toronto.edu/~kriz"
_OXFORD = "https://www.robots.ox.ac.uk/~vgg/data/flowers/102"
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
    """Return the cache folder that holds the data set, after downloading whatever is missing."""
    folder = files.cache_folder(name)
    if _missing(name):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):  # several ranks may ask for it at once
            for download in _missing(name):
                path = folder / download.name
                if path.is_file():
                    _verify_checksum(path, download)
                else:
                    _fetch(name, download, path)
                if download.unpacks_to:
                    _unpack(path, download.unpacks_to)
    return folder


def is_cached(name: str) -> bool:
    return not _missing(name)


def _missing(name: str) -> list[Download]:
    folder = files.cache_folder(name)
    return [
        download for download in SETS[name] if not (folder / (download.unpacks_to or download.name)).exists()
    ]


def _url(download: Download) -> str:
    mirror = os.environ.get("PIPE_DATA_MIRROR")
    return f"{mirror.rstrip('/')}/{download.name}" if mirror else download.url


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _verify_checksum(path: Path, download: Download) -> None:
    md5 = _md5(path)
    if md5 != download.md5:
        raise BadInput(
            f"{path} has the checksum {md5}, but the published one is {download.md5}. Delete it to have it "
            f"downloaded again, or unpack it in {path.parent} to use it as it is."
        )


def _fetch(name: str, download: Download, path: Path) -> None:
    import http.client
    import urllib.request

    url = _url(download)
    events.note(f"Downloading {url} to {path.parent}.")
    with files.temporary_beside(path) as temporary:
        with temporary.open("wb") as file:
            try:
                with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
                    chunks = iter(lambda: response.read(_CHUNK_BYTES), b"")
                    megabytes = math.ceil(response.length / _CHUNK_BYTES) if response.length else None
                    file.writelines(events.track(chunks, f"Megabytes of {download.name}", megabytes))
            except (OSError, ValueError, http.client.HTTPException) as error:
                if is_disk_full(error):
                    raise
                raise _download_error(name, url, summarize(error)) from error
        if _md5(temporary) != download.md5:
            raise _download_error(name, url, "its checksum is not the published one")
        files.atomic_rename(temporary, path)


def _download_error(name: str, url: str, cause: str) -> BadInput:
    folder = files.cache_folder(name)
    urls = [download.url for download in _missing(name) if not (folder / download.name).exists()]
    pronoun = "them" if len(urls) > 1 else "it"
    return BadInput(
        f"Could not download {url} ({cause}). Try again, or fetch {' and '.join(urls)} elsewhere, and "
        f"put {pronoun} in {folder}."
    )


def _unpack(archive: Path, content: str) -> None:
    """Unpack the folder `content` beside the archive, atomically: if it exists, it is complete."""
    events.begin(f"Unpacking {archive.name}")
    with files.temporary_beside(archive.parent / content) as temporary:
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                zipped.extractall(temporary)
        else:
            with tarfile.open(archive) as tarred:
                tarred.extractall(temporary, filter="data")
        shutil.move(Path(temporary, content), archive.parent / content)
