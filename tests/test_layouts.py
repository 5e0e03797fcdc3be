"""Benchmarks with split lists of their own, folders named like splits, and classes in file names."""

import pytest

from pipeline.data.sources import open_data
from pipeline.errors import BadInput
from pipeline.images import heif
from tests.test_lists import pairs, touch


def by_split(root):
    data = open_data(str(root))
    return {split: pairs(data.split(split)) for split in data.readers}


def test_cub_has_its_own_split(tmp_path):
    touch(tmp_path, "images/001.Jay/a.jpg", "images/001.Jay/b.jpg", "images/002.Auk/c.jpg")
    (tmp_path / "images.txt").write_text("1 001.Jay/a.jpg\n2 001.Jay/b.jpg\n3 002.Auk/c.jpg\n")
    (tmp_path / "image_class_labels.txt").write_text("3 2\n1 1\n2 1\n")
    (tmp_path / "classes.txt").write_text("1 001.Jay\n2 002.Auk\n")
    with pytest.raises(BadInput, match=r"has no train_test_split\.txt"):
        by_split(tmp_path)
    (tmp_path / "train_test_split.txt").write_text("1 1\n2 0\n3 1\n")
    assert by_split(tmp_path) == {
        "train": [("a.jpg", "001.Jay"), ("c.jpg", "002.Auk")],
        "test": [("b.jpg", "001.Jay")],
    }


@pytest.mark.parametrize(
    ("images", "training", "test", "line"),
    [
        ("food-101/images/{0}/", "food-101/meta/train.txt", "food-101/meta/test.txt", "{0}/{0}_{1}"),
        ("images/{0}/", "labels/train1.txt", "labels/test1.txt", "{0}/{0}_{1}.jpg"),
        ("Images/{0}/", "TrainImages.txt", "TestImages.txt", "{0}/{0}_{1}.jpg"),
        ("{0}/", "train.txt", "test.txt", "./{0}/{0}_{1}.jpg"),
        ("images/", "annotations/trainval.txt", "annotations/test.txt", "{0}_{1} 1 2 3"),
    ],
)
def test_lists_of_paths_give_the_splits(tmp_path, images, training, test, line):
    touch(tmp_path, training, test, "labels/train10.txt")
    for name, number in ((training, 1), (test, 2)):
        touch(tmp_path, *(f"{images.format(kind)}{kind}_{number}.jpg" for kind in ("pie", "soup")))
        (tmp_path / name).write_text("".join(line.format(kind, number) + "\r\n" for kind in ("pie", "soup")))
    assert by_split(tmp_path) == {
        "train": [("pie_1.jpg", "pie"), ("soup_1.jpg", "soup")],
        "test": [("pie_2.jpg", "pie"), ("soup_2.jpg", "soup")],
    }


@pytest.mark.parametrize(
    ("training", "test"),
    [("train", "test1"), ("Train", "test_images"), ("training_set", "test"), ("train/train", "test1/test1")],
)
def test_file_names_give_the_classes_beside_an_unlabelled_test_folder(tmp_path, notes, training, test):
    names = ["cat.0.jpg", "cat.1.jpg", "dog.0.jpg", "dog.1.jpg"]
    touch(tmp_path, f"{test}/1.jpg", *(f"{training}/{name}" for name in names))
    assert by_split(tmp_path) == {"train": [(name, name[:3]) for name in names]}
    assert any("from the file names: cat, dog" in note for note in notes)


@pytest.mark.parametrize("folder", ["", "images/"])
def test_a_flat_folder_may_have_its_classes_in_the_names(tmp_path, folder):
    touch(
        tmp_path, *(f"{folder}{name}_{n}.jpg" for name in ("Abyssinian", "great_pyrenees") for n in (1, 12))
    )
    assert open_data(str(tmp_path)).first_of().classes == ("Abyssinian", "great_pyrenees")


@pytest.mark.parametrize(
    "names",
    [("IMG_{}", "DSC_{}"), ("img{}", "Screenshot ({})"), ("cat.{}", "dog.{}", "{}"), ("p00_{}", "p01_{}")],
)
def test_other_names_give_no_classes(tmp_path, names):
    touch(tmp_path, *(name.format(number) + ".jpg" for name in names for number in (1, 2)))
    assert open_data(str(tmp_path)).first_of().targets is None


def test_folders_named_like_splits_are_splits(tmp_path):
    touch(tmp_path, "seg_train/cat/a.jpg", "seg_train/dog/b.jpg", "seg_test/dog/c.jpg")
    assert by_split(tmp_path) == {"test": [("c.jpg", "dog")], "train": [("a.jpg", "cat"), ("b.jpg", "dog")]}


@pytest.mark.parametrize(
    "names", [("train", "test1", "test2"), ("train", "unlabeled"), ("cat", "dog", "test")]
)
def test_a_splits_name_is_never_a_class_in_silence(tmp_path, notes, names):
    touch(tmp_path, *(f"{name}/1.jpg" for name in names))
    open_data(str(tmp_path))
    assert "If they are splits" in notes[0]


CUB_LISTS = {
    "images.txt": "1 cat/a.jpg",
    "image_class_labels.txt": "1 1",
    "classes.txt": "1 cat",
    "train_test_split.txt": "1 1",
}


@pytest.mark.parametrize(
    ("names", "lists"),
    [
        (["cat/x.heic"], {}),
        (["train/cat/a.jpg", "train/dog/b.jpg", "val/cat/x.heic"], {}),
        (["train/a.jpg", "train/x.heic"], {"train/metadata.csv": "file_name,label\na.jpg,cat"}),
        (["cat/a.jpg", "dog/b.jpg", "dog/x.heic"], {"train.txt": "cat/a.jpg", "test.txt": "dog/b.jpg"}),
        (["images/cat/a.jpg", "images/cat/x.heic"], CUB_LISTS),
    ],
)
def test_files_that_are_passed_over_are_counted(tmp_path, monkeypatch, notes, names, lists):
    monkeypatch.setattr(heif, "has_plugin", lambda: False)
    touch(tmp_path, *names)
    for name, text in lists.items():
        (tmp_path / name).write_text(text)
    try:
        by_split(tmp_path)
    except BadInput as error:  # the first has no images
        notes.append(str(error))
    assert sum(f"1 .heic. {heif.INSTALL_ADVICE}" in note for note in notes) == 1


@pytest.mark.parametrize("listed", ["1.jpg", "cat/1.jpg\nbird/1.jpg"])
def test_lists_that_do_not_fit_leave_the_class_folders(tmp_path, notes, listed):
    touch(tmp_path, "cat/1.jpg", "dog/1.jpg")
    (tmp_path / "train.txt").write_text(listed)
    (tmp_path / "test.txt").write_text("dog/1.jpg")
    assert by_split(tmp_path) == {"all": [("1.jpg", "cat"), ("1.jpg", "dog")]}
    assert any("not its lists" in note for note in notes)
