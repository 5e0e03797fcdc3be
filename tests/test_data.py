import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from pipeline.data.dataset import Dataset
from pipeline.data.sources import open_data
from pipeline.errors import BadInput
from stages.predict import ImagePaths
from tests.helpers import colour_folders, photo


def test_digits_have_a_fixed_split():
    digits = open_data("digits")
    splits = [digits.split(name) for name in ("train", "val", "test")]
    assert list(map(len, splits)) == [1261, 181, 355]
    assert len({digest for split in splits for digest in split.digests}) == 1797
    assert not digits.mirror


def test_classes_are_in_imagefolder_order_across_splits(tmp_path):
    colour_folders(tmp_path / "train", 2)
    colour_folders(tmp_path / "Validation", 1, classes={"red": (200, 40, 40)})
    (tmp_path / "train/.ipynb_checkpoints").mkdir()
    (tmp_path / "train/red/._0.png").write_text("litter")
    (tmp_path / "test").mkdir()
    photo(8, 8).save(tmp_path / "test/unlabelled.png")
    data = open_data(str(tmp_path))
    assert set(data.readers) == {"train", "val"}
    assert data.split("train").targets.tolist() == [0, 0, 1, 1, 2, 2]
    assert (data.split("val").classes, data.split("val").targets.tolist()) == (("blue", "green", "red"), [2])


def test_a_class_may_be_called_train(tmp_path):
    colour_folders(tmp_path, 1, classes={"bus": (50, 50, 50), "train": (90, 90, 90)})
    assert open_data(str(tmp_path)).first_of().classes == ("bus", "train")


def test_a_flat_folder_has_no_labels(tmp_path):
    photo(8, 8).save(tmp_path / "a.JPG")
    images = open_data(str(tmp_path)).first_of()
    assert (len(images), images.targets) == (1, None)


def test_a_sample_is_seeded_and_holds_the_classes_in_proportion():
    targets = np.repeat([0, 1, 2], [600, 300, 100])
    whole = Dataset("test", "all", list(map(str, range(1000))), targets, ("a", "b", "c"))
    assert np.bincount(whole.sample(50).targets).tolist() == [30, 15, 5]
    assert whole.sample(50).images == whole.sample(50).images != whole.sample(50, seed=1).images


def test_the_fingerprint_follows_content_and_not_location(tmp_path):
    def fingerprint(name):
        return open_data(str(tmp_path / name)).first_of().fingerprint

    for name in ("here", "there"):
        colour_folders(tmp_path / name, 2)
    assert fingerprint("here") == fingerprint("there")
    photo(16, 16).save(tmp_path / "there/red/0.png")
    assert fingerprint("here") != fingerprint("there")


@pytest.mark.parametrize(
    ("meta", "batch", "prefix"), [("batches.meta", "test_batch", ""), ("meta", "test", "fine_")]
)
def test_cifar_rows_are_planes_of_colour(tmp_path, meta, batch, prefix):
    planes = np.stack([np.repeat([1, 2, 3], 1024), np.repeat([4, 5, 6], 1024)]).astype(np.uint8)
    (tmp_path / meta).write_bytes(pickle.dumps({f"{prefix}label_names".encode(): [b"cat", b"dog"]}))
    (tmp_path / batch).write_bytes(pickle.dumps({"data": planes, f"{prefix}labels": [1, 0]}))
    images = open_data(str(tmp_path)).split("test")
    assert images.images[:, 5, 7].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert (images.classes, images.targets.tolist()) == (("cat", "dog"), [1, 0])


def test_a_cifar_pickle_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "test_batch").touch()
    (tmp_path / "batches.meta").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(BadInput, match="not a CIFAR file"):
        open_data(str(tmp_path))
    assert not (tmp_path / "made").exists()


def test_tiny_imagenet(real_data):
    data = open_data(str(real_data / "tiny-imagenet"))
    assert np.bincount(data.split("train").targets).tolist() == [40] * 10
    val, listing = data.split("val"), (real_data / "tiny-imagenet/val/val_annotations.txt").read_text()
    assert len(val) == 200
    for path, target in zip(val.images, val.targets, strict=True):
        assert f"{Path(path).name}\t{val.classes[target]}" in listing


def test_a_folder_with_no_images_is_no_class(tmp_path):
    (tmp_path / "old/empty").mkdir(parents=True)
    photo(8, 8).save(tmp_path / "loose.png")
    assert open_data(str(tmp_path)).first_of().images == [str(tmp_path / "loose.png")]
    assert open_data(str(colour_folders(tmp_path, 1))).first_of().classes == ("blue", "green", "red")


@pytest.mark.parametrize(
    ("splits", "message"), [(("learn", "check"), "If they are splits"), (("train", "dev"), ": dev. ")]
)
def test_splits_under_other_names_get_a_warning(tmp_path, notes, splits, message):
    for split in splits:
        colour_folders(tmp_path / split, 1)
    open_data(str(tmp_path))
    assert message in notes[0]


def test_files_that_are_passed_over_are_counted(tmp_path, notes):
    root = colour_folders(tmp_path / "photos", 2)
    first_class = next(root.iterdir())
    (root / "phone").mkdir()
    for path in (
        first_class / "a.XCF",
        root / "phone/b.xcf",
        first_class / "notes",
        first_class / ".DS_Store",
    ):
        path.write_text("not read")
    assert len(open_data(str(root)).first_of()) == 6
    assert ImagePaths([root]).count == 6
    counted = [note for note in notes if "Left out 3 file(s)" in note]
    assert counted
    assert all("2 .xcf, 1 with no suffix" in note for note in counted)
