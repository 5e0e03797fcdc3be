import shutil
from dataclasses import replace

import pytest

from pipeline.bundle import image_lists, splits
from pipeline.bundle.architecture import Architecture
from pipeline.bundle.image_lists import ImageList
from pipeline.bundle.manifest import Manifest
from pipeline.bundle.store import Bundle
from pipeline.bundle.targets import targets_for
from pipeline.data.sources import open_data
from pipeline.errors import BadInput
from pipeline.images.preprocessing import Preprocess
from tests.helpers import colour_folders

UNLABELLED = Manifest(Architecture("cifar_resnet8", 3), None, Preprocess((16, 16), (0, 0, 0), (1, 1, 1)))


@pytest.fixture
def bundle(tmp_path):
    return Bundle.create(tmp_path / "bundle", UNLABELLED)


def test_the_splits_of_one_folder_hold_when_it_moves_and_grows(bundle, tmp_path, notes):
    training, validation, is_held_out = splits.for_training(
        open_data(str(colour_folders(tmp_path / "a", 20)))
    )
    ImageList.of(training, is_held_out=is_held_out).store(bundle, image_lists.TRAINING)
    ImageList.of(validation, is_held_out=is_held_out).store(bundle, image_lists.VALIDATION)
    assert "42 training, 6 validation and 12 test images" in notes[0]

    moved = shutil.move(tmp_path / "a", tmp_path / "b")
    shutil.copy(colour_folders(tmp_path / "c", 1, seed=1) / "red/0.png", moved / "red/00.png")
    data = open_data(str(moved))
    test_set = splits.for_testing(bundle, data)
    assert len(test_set) == 13
    assert set(test_set.digests).isdisjoint(training.digests + validation.digests)
    calibration, int8_validation, _ = splits.for_int8(bundle, data, test_set)
    assert sorted(calibration.digests + int8_validation.digests) == sorted(
        training.digests + validation.digests
    )


def test_a_copy_of_a_test_image_does_not_calibrate(bundle, tmp_path):
    colour_folders(tmp_path / "data/train", 3)
    colour_folders(tmp_path / "data/val", 2, seed=1)
    shutil.copy(tmp_path / "data/val/red/0.png", tmp_path / "data/train/red/copy.png")
    data = open_data(str(tmp_path / "data"))
    images, validation, is_held_out = splits.for_int8(bundle, data, splits.for_testing(bundle, data))
    assert (len(images), len(validation), images.split, validation.split, is_held_out) == (
        6,
        3,
        "train",
        "train",
        False,
    )


def test_int8_is_validated_on_neither_training_nor_test_images(bundle):
    data = open_data("digits")
    images, validation, _ = splits.for_int8(bundle, data, data.split("test"))
    assert (len(images), images.split, len(validation), validation.split) == (256, "train", 181, "val")
    images, validation, _ = splits.for_int8(bundle, data, data.split("val"))
    assert (len(images), len(validation), validation.split) == (256, 512, "train")
    assert set(images.digests).isdisjoint(validation.digests)


def test_calibration_takes_a_fifth_of_the_only_folder(bundle, tmp_path):
    data = open_data(str(colour_folders(tmp_path / "data", 10)))
    images, validation, is_held_out = splits.for_int8(bundle, data, splits.for_testing(bundle, data))
    assert (len(images), len(validation), is_held_out) == (4, 2, True)


def test_a_model_with_no_labels_takes_the_datas_classes_only_if_the_counts_match(bundle, tmp_path, notes):
    images = open_data(str(colour_folders(tmp_path / "data", 1))).first_of()
    assert targets_for(bundle, images).tolist() == [0, 1, 2]
    assert "0 = blue, 1 = green, 2 = red" in notes[0]
    bundle.update(architecture=replace(UNLABELLED.architecture, classes=4))
    with pytest.raises(BadInput, match="--labels"):
        targets_for(bundle, images)


def test_holding_out_leaves_every_class_an_image_to_train_on(tmp_path):
    colour_folders(tmp_path, 20)
    colour_folders(tmp_path, 1, seed=1, classes={f"rare{n}": (99, 99, 99) for n in range(20)})
    training, validation, _ = splits.for_training(open_data(str(tmp_path)))
    assert (len(set(training.targets)), len(training), len(validation)) == (23, 62, 6)
