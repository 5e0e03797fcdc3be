"""Named sets, from a server of the tests' own on loopback."""

import hashlib
import pickle
import shutil
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from scipy.io import savemat

from pipeline import events
from pipeline.data import downloads
from pipeline.data.sources import open_data
from pipeline.errors import BadInput
from tests.helpers import photo


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves tmp_path/served, and lists what was asked for."""

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            served.asked.append(self.path)

    (tmp_path / "served").mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "served")) as served:
        served.asked = []
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("PIPE_DATA_MIRROR", f"http://127.0.0.1:{served.server_port}/")
        monkeypatch.setenv("PIPE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield served
        served.shutdown()


@pytest.fixture
def publish(server, tmp_path, monkeypatch):
    """Serve a small fake of a data set from tmp_path/made, with checksums to match."""

    def serve(name):
        served = []
        for download in downloads.SETS[name]:
            path = tmp_path / "served" / download.name
            if download.unpacks_to:
                kind = "zip" if path.suffix == ".zip" else "gztar"
                shutil.move(shutil.make_archive("packed", kind, tmp_path / "made", download.unpacks_to), path)
            else:
                shutil.copy(tmp_path / "made" / download.name, path)
            served.append(download._replace(md5=hashlib.md5(path.read_bytes()).hexdigest()))
        monkeypatch.setitem(downloads.SETS, name, served)
        return path

    return serve


def cifar(folder, meta="batches.meta", batches=("data_batch_1", "test_batch"), prefix=""):
    folder.mkdir(parents=True)
    (folder / meta).write_bytes(pickle.dumps({f"{prefix}label_names": ["cat", "dog"]}))
    for name in batches:
        rows = np.random.default_rng(len(name)).integers(0, 256, (4, 3072), np.uint8)
        (folder / name).write_bytes(pickle.dumps({"data": rows, f"{prefix}labels": [0, 1, 1, 0]}))
    return folder


@pytest.fixture
def archive(publish, tmp_path):
    cifar(tmp_path / "made/cifar-10-batches-py")
    return publish("cifar10")


def test_a_set_is_downloaded_once_with_progress(server, archive):
    received = []
    with events.listening(received.append):
        first = open_data("cifar10").split("train")
    assert events.Progress("Megabytes of cifar-10-python.tar.gz", 1, 1) in received
    assert (first.source, first.fingerprint) == ("cifar10", open_data("cifar10").split("train").fingerprint)
    assert server.asked == ["/cifar-10-python.tar.gz"]


def test_a_damaged_download_is_not_kept(archive, tmp_path):
    intact = archive.read_bytes()
    archive.write_bytes(intact[:-100])
    with pytest.raises(BadInput, match="checksum"):
        open_data("cifar10")
    assert not [path for path in (tmp_path / "cache/cifar10").iterdir() if path.name != ".lock"]
    archive.write_bytes(intact)
    assert len(open_data("cifar10").split("test")) == 4


def test_offline_it_says_which_file_to_put_where(server, archive, tmp_path):
    server.shutdown()
    server.server_close()
    with pytest.raises(
        BadInput, match=f"/cifar-10-python.tar.gz elsewhere, and put it in {tmp_path}/cache/cifar10"
    ):
        open_data("cifar10")
    (tmp_path / "cache/cifar10" / archive.name).write_text("another file")
    with pytest.raises(BadInput, match="has the checksum"):
        open_data("cifar10")
    shutil.copy(archive, tmp_path / "cache/cifar10")
    assert len(open_data("cifar10").split("test")) == 4


def test_an_archive_reads_as_its_folder_does(archive, tmp_path):
    sources = archive, archive.parent, tmp_path / "made"
    assert len({open_data(str(source)).split("train").fingerprint for source in sources}) == 1
    archive.write_bytes(archive.read_bytes()[:5000])
    with pytest.raises(BadInput, match="cut short"):
        open_data(str(archive))
    tarfile.open(archive, "w:gz").close()
    with pytest.raises(BadInput, match="not the Python version"):
        open_data(str(archive))


def test_cifar100(publish, tmp_path):
    cifar(tmp_path / "made/cifar-100-python", "meta", ("train", "test"), "fine_")
    publish("cifar100")
    assert open_data("cifar100").split("train").targets.tolist() == [0, 1, 1, 0]


def test_tiny_imagenet_takes_its_names_from_words_txt(publish, tmp_path):
    root = tmp_path / "made/tiny-imagenet-200"
    for path in ("train/n00000001/images/a.JPEG", "train/n00000002/images/b.JPEG", "val/images/val_0.JPEG"):
        (root / path).parent.mkdir(parents=True)
        photo(8, 8).save(root / path)
    (root / "val/val_annotations.txt").write_text("val_0.JPEG\tn00000002\t0\t0\t7\t7\n")
    (root / "words.txt").write_text("n00000000\tentity\nn00000001\tcat, true cat\nn00000002\tdog\n")
    publish("tiny-imagenet")
    data = open_data("tiny-imagenet")
    assert data.labels(data.split("val").classes).names == ("cat, true cat", "dog")
    assert data.split("val").targets.tolist() == [1]


def test_flowers_count_from_one(publish, tmp_path):
    (tmp_path / "made/jpg").mkdir(parents=True)
    for number in range(1, 5):
        photo(8, 8).save(tmp_path / f"made/jpg/image_{number:05}.jpg")
    savemat(tmp_path / "made/imagelabels.mat", {"labels": [[77, 1, 102, 1]]})
    savemat(tmp_path / "made/setid.mat", {"trnid": [[3, 1]], "valid": [[2]], "tstid": [[4]]})
    publish("flowers102")
    train = open_data("flowers102").split("train")
    assert [train.classes[target] for target in train.targets] == ["passion flower", "blackberry lily"]
    (tmp_path / "made/jpg/image_00004.jpg").unlink()
    with pytest.raises(BadInput, match=r"image_00004\.jpg"):
        open_data("made").split("test")


def test_the_official_flowers_splits(real_data, tmp_path):
    root = shutil.copytree(real_data / "flowers-102", tmp_path / "flowers", copy_function=shutil.copyfile)
    root.chmod(0o755)
    (root / "jpg").mkdir()
    for number in range(1, 8190):
        (root / f"jpg/image_{number:05}.jpg").touch()
    train, val, test = map(open_data(str(root)).split, ("train", "val", "test"))
    assert np.bincount(train.targets).tolist() == np.bincount(val.targets).tolist() == [10] * 102
    assert (len(test), len({*train.images, *val.images, *test.images})) == (6149, 8189)
