"""Training images must not be scored in silence, in whatever form they come back."""

import shutil

import numpy as np
import pytest
from PIL import Image

import pipe_classifier
from pipeline.bundle import image_lists, splits
from pipeline.bundle.image_lists import INHERITED, TRAINING
from pipeline.bundle.store import Bundle
from pipeline.data import near_duplicates
from pipeline.data.dataset import Dataset, DatasetSplits
from pipeline.data.near_duplicates import NO_MATCH
from pipeline.errors import BadInput
from stages.common.context import Context
from tests.helpers import photo

QUICK = {"arch": "cifar_resnet8", "size": 16, "epochs": 1, "device": "cpu"}
ON_TORCH = {"engine": "torch", "device": "cpu", "feed": "pillow"}


def scene(seed):
    return photo(24, 24, seed).resize((96, 96), Image.Resampling.BICUBIC)


def write_scenes(root, seeds):
    for seed in seeds:
        folder = root / "ab"[seed % 2]
        folder.mkdir(parents=True, exist_ok=True)
        scene(seed).save(folder / f"{seed}.png")
    return root


def save_again(root, suffix=".png", **how):
    for path in list(root.rglob("*.png")):
        image = Image.open(path).copy()
        path.unlink()
        image.save(path.with_suffix(suffix), **how)


def names_of_test_images(bundle_path):
    paths = Context(Bundle(bundle_path)).data.test_set.paths
    return sorted(path.rpartition("/")[2].partition(".")[0] for path in map(_as_posix, paths))


def _as_posix(path):
    return path.replace("\\", "/")


@pytest.fixture
def trained(tmp_path, monkeypatch):
    """A bundle that was trained on one folder of 50 images, of which 10 are left to test on."""
    monkeypatch.chdir(tmp_path)
    write_scenes(tmp_path / "data", range(50))
    return pipe_classifier.train_model(data="data", out="trained", **QUICK)


@pytest.mark.parametrize(
    "how", [{"compress_level": 1}, {"suffix": ".jpg", "quality": 80}, {"suffix": ".bmp"}]
)
def test_the_splits_hold_when_the_files_are_saved_again(trained, tmp_path, how):
    before = names_of_test_images(trained)
    save_again(tmp_path / "data", **how)
    assert names_of_test_images(trained) == before
    result = pipe_classifier.evaluate(trained, **ON_TORCH)
    assert (result.data["images"], result.data["leakage"]) == (10, [])


def test_the_same_pixels_are_recognized_under_another_name_and_folder(trained, tmp_path):
    moved = shutil.move(tmp_path / "data", tmp_path / "moved")
    save_again(moved, compress_level=1)
    for path in list(moved.rglob("*.png")):
        path.rename(path.with_stem(f"copy of {path.stem}"))
    assert pipe_classifier.evaluate(trained, data=moved, **ON_TORCH).data["images"] == 10


def test_images_that_cannot_be_matched_get_a_warning(trained, tmp_path):
    for path in (tmp_path / "data").rglob("*.png"):
        Image.open(path).rotate(90).save(path)
    (warning,) = pipe_classifier.evaluate(trained, **ON_TORCH).data["leakage"]
    assert "40 of the 40 training and validation images are no longer in the data as they were" in warning


def test_an_edited_copy_of_the_folder_gets_a_note(trained, tmp_path):
    copy = shutil.copytree(tmp_path / "data", tmp_path / "copy")
    for path in copy.rglob("*.png"):
        Image.open(path).rotate(90).save(path)
    notes = " ".join(pipe_classifier.evaluate(trained, data=copy, **ON_TORCH).notes)
    assert f"36 image(s) of {copy} have the names of training images" in notes


def test_weights_are_still_loaded_and_fine_tuned_if_their_record_is_lost(trained, caplog):
    shutil.rmtree(trained / "roles")
    loaded = pipe_classifier.load_model(trained / "weights.safetensors")
    assert Bundle(loaded).manifest.labels.names == ("a", "b")
    pipe_classifier.train_model(data="data", pretrained=str(trained / "weights.safetensors"), **QUICK)
    assert caplog.text.count("is missing or damaged, so they may get into the test set") == 2


def test_a_bundle_that_knows_only_bytes_says_so(trained, tmp_path):
    for path in (trained / "roles").glob("*.npz"):
        path.unlink()
    copy = shutil.copytree(tmp_path / "data", tmp_path / "copy")
    save_again(copy, compress_level=1)
    assert "only by their bytes" in " ".join(pipe_classifier.evaluate(trained, data=copy, **ON_TORCH).notes)


def test_new_images_are_all_scored_with_no_warning(trained, tmp_path):
    fresh = write_scenes(tmp_path / "fresh", range(100, 120))
    result = pipe_classifier.evaluate(trained, data=fresh, **ON_TORCH)
    assert (result.data["images"], result.data["leakage"]) == (20, [])


def test_a_model_file_keeps_the_record_of_its_bundle(trained, tmp_path):
    (onnx_file,) = pipe_classifier.export_onnx(trained, precision="fp32")
    shutil.copy(onnx_file.path, "copy.onnx")
    expected = names_of_test_images(trained)
    original = Bundle(trained).manifest
    for source in (trained / "weights.safetensors", onnx_file.path, "copy.onnx"):
        loaded = pipe_classifier.load_model(source)
        manifest = Bundle(loaded).manifest
        assert names_of_test_images(loaded) == expected
        assert (manifest.labels, manifest.preprocess) == (original.labels, original.preprocess)

    (tmp_path / "net.py").write_text(
        "from pipeline.bundle.architecture import Architecture\nfrom pipeline.models.zoo import registry\n"
        "def build(): return registry.build(Architecture('cifar_resnet8', 2))"
    )
    loaded = pipe_classifier.load_model("net.py:build", weights=trained / "weights.safetensors")
    assert names_of_test_images(loaded) == expected

    pipe_classifier.load_model(trained / "weights.safetensors", out=trained, overwrite=True)
    assert names_of_test_images(trained) == expected


def test_a_model_file_without_its_bundle_gets_a_note(trained):
    shutil.copy(trained / "weights.safetensors", "copy.safetensors")
    shutil.rmtree(trained)
    loaded = pipe_classifier.load_model("copy.safetensors", arch="cifar_resnet8", size=16)
    result = pipe_classifier.evaluate(loaded, data="data", **ON_TORCH)
    assert "no record of the model's training images" in " ".join(result.notes)


def test_fine_tuning_inherits_the_record_from_a_copy_of_the_weights(trained, tmp_path):
    shutil.copy(trained / "weights.safetensors", "copy.safetensors")
    other = write_scenes(tmp_path / "other", range(100, 130))
    tuned = pipe_classifier.train_model(data=other, pretrained="copy.safetensors", **QUICK)
    assert image_lists.recorded(Bundle(tuned), INHERITED) == image_lists.recorded(Bundle(trained), TRAINING)
    save_again(tmp_path / "data", compress_level=1)
    assert pipe_classifier.evaluate(tuned, data="data", **ON_TORCH).data["images"] == 50 - 36


def test_calibration_images_stay_out_of_the_test_set_when_saved_again(digits, tmp_path):
    data = write_scenes(tmp_path / "data", range(30))
    digits.update(data=str(data), files={"weights.safetensors": digits.manifest.files["weights.safetensors"]})
    Context(digits).calibration.record("int8")
    save_again(data, compress_level=1)
    context = Context(Bundle(digits.path))
    assert len(context.data.test_set.without(context.calibration.digests())) == 24


def test_duplicates_across_splits_are_named_in_the_report_and_the_card(tmp_path, monkeypatch, notes):
    monkeypatch.chdir(tmp_path)
    write_scenes(tmp_path / "data/train", range(40))
    write_scenes(tmp_path / "data/val", range(100, 110))
    scene(2).save("data/val/a/same.bmp")
    scene(4).crop((3, 2, 94, 93)).resize((64, 64)).save("data/val/a/cropped.jpg")
    bundle = pipe_classifier.train_model(data="data", **QUICK)
    assert "1 of the 12 validation images are near duplicates" in " ".join(notes)

    result = pipe_classifier.evaluate(bundle, engine="ort", device="cpu", precision="fp32")
    same, near = result.data["leakage"]
    assert "1 of the 12 test images are also in the training set" in same
    assert "val/a/same.bmp and train/a/2.png" in same
    assert "val/a/cropped.jpg and train/a/4.png" in near
    page = pipe_classifier.write_report(result, save="report.html").read_text()
    assert page.index("val/a/cropped.jpg") < page.index("<table")
    pipe_classifier.pack_model(bundle, out="pack", engine="ort", device="cpu", precision="fp32")
    card = (tmp_path / "pack/README.md").read_text()
    assert "are near duplicates of training images" in card
    assert "cropped" in card
    assert str(tmp_path) not in card


def grouped(targets, groups):
    pixels = np.arange(len(targets), dtype=np.uint8).reshape(-1, 1, 1, 1).repeat(3, axis=3)
    images = Dataset("list", "all", pixels, np.array(targets), ("a", "b"), groups=np.array(groups))
    return DatasetSplits("list", {"all": lambda: images})


def test_a_group_is_in_one_split_even_with_several_classes():
    groups = [f"p{index // 5}" for index in range(200)] + [""] * 20
    targets = [int(index % 15 == 0) for index in range(220)]
    training, validation, _ = splits.for_training(grouped(targets, groups))
    in_training = set(training.groups) - {""}
    assert in_training.isdisjoint(validation.groups)
    assert np.count_nonzero(training.groups != "") == 5 * len(in_training)
    assert 140 <= len(training) <= 170
    assert set(validation.targets) == set(training.targets) == {0, 1}


def test_too_few_groups_are_refused_with_the_way_out():
    with pytest.raises(BadInput, match=r"too few groups.*--group-column none"):
        splits.for_training(grouped([0] * 20 + [1] * 20, ["x"] * 20 + ["y"] * 20))


def write_shots(root, subjects, columns="image,label,patient_id"):
    (root / "images").mkdir(parents=True)
    lines = [columns]
    for subject in range(subjects):
        for shot in range(4):
            scene(subject).crop((shot, 4 - shot, 92 + shot, 96 - shot)).save(
                root / f"images/{subject}_{shot}.png"
            )
            cells = [
                f"images/{subject}_{shot}.png",
                "ab"[subject % 2],
                f"P{subject}",
                ("train", "test")[shot // 3],
            ]
            lines.append(",".join(cells[: columns.count(",") + 1]))
    (root / "labels.csv").write_text("\n".join(lines))
    return root / "labels.csv"


def test_no_subject_is_both_trained_and_tested_on_even_with_a_limit(tmp_path):
    table = write_shots(tmp_path, 20)
    bundle = Bundle(pipe_classifier.train_model(data=table, out=tmp_path / "b", limit=20, **QUICK))
    in_training = set(image_lists.identities_in(bundle, TRAINING).groups)
    test_set = Context(bundle).data.test_set
    assert len(test_set) >= 16
    assert in_training.isdisjoint(test_set.groups)
    assert pipe_classifier.evaluate(bundle.path, **ON_TORCH).data["leakage"] == []


def test_a_tables_own_splits_that_share_subjects_get_a_warning(tmp_path):
    table = write_shots(tmp_path, 20, "image,label,patient_id,split")
    bundle = pipe_classifier.train_model(data=table, out=tmp_path / "b", **QUICK)
    *_, warning = pipe_classifier.evaluate(bundle, **ON_TORCH).data["leakage"]
    assert "18 of the 20 test images are in groups that also have training images" in warning


def test_a_run_that_was_split_without_groups_resumes_on_those_splits(tmp_path):
    table = write_shots(tmp_path, 20, "image,label")
    bundle = pipe_classifier.train_model(data=table, out=tmp_path / "b", **QUICK)
    shutil.rmtree(tmp_path / "images")
    write_shots(tmp_path, 20)
    pipe_classifier.train_model(out=bundle, resume=True, epochs=2)
    assert len(Bundle(bundle).manifest.training["history"]) == 2


def thumbnails(images):
    return np.stack([near_duplicates.thumbnail(image) for image in images])


def test_near_duplicates_are_found_among_many_shots_of_each_subject():
    shots = [
        scene(seed).crop((shift / 20, 0, 92 + shift / 20, 92)) for seed in range(8) for shift in range(40)
    ]
    queries = thumbnails([scene(3).crop((1, 1, 93, 93)), scene(99)])
    copy, stranger = near_duplicates.find(queries, thumbnails(shots))
    assert (copy // 40, stranger) == (3, NO_MATCH)


def test_images_that_all_look_alike_are_not_duplicates():
    part = np.asarray(scene(0), float)
    alike = thumbnails(
        Image.fromarray((0.95 * part + 0.05 * np.asarray(scene(seed))).astype(np.uint8))
        for seed in range(1, 101)
    )
    flat = np.full((1, 16, 16), 7, np.uint8)
    references = np.concatenate([alike[:80], flat])
    assert (near_duplicates.find(np.concatenate([alike[80:], flat]), references) == NO_MATCH).all()
    assert near_duplicates.find(alike[5:6], references).tolist() == [5]
