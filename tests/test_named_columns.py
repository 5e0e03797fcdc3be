"""The bundle remembers the columns that were named, and decides whether file names give classes."""

import json
from dataclasses import replace

import pytest

from pipe_classifier import BadInput, evaluate, train_model
from pipeline.bundle.store import Bundle
from pipeline.data.column_choice import ColumnChoice
from stages.common.inputs import BundleData, Inputs
from stages.common.options import BuildOptions, DataOptions
from stages.report import page
from stages.train import resume
from stages.train.options import TrainOptions
from tests.helpers import photo
from tests.test_lists import touch


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    root = tmp_path_factory.mktemp("columns")
    for number in range(24):
        photo(16, 16, seed=number).save(root / f"{number}.png")
    rows = [f"{number}.png,{'xyz'[number % 3]},{('cat', 'dog')[number % 2]}\n" for number in range(24)]
    (root / "l.csv").write_text("file,label,kind\n" + "".join(rows))
    train_model(data=root / "l.csv", label_column=3, arch="cifar_resnet8", epochs=1, out=root / "model")
    return Bundle(root / "model")


def classes(bundle, **options):
    return BundleData(bundle, Inputs(DataOptions(**options))).test_set.classes


def test_later_commands_read_the_same_columns(bundle):
    assert bundle.manifest.labels.names == ("cat", "dog")
    assert classes(bundle) == classes(bundle, data=bundle.manifest.data) == ("cat", "dog")
    assert classes(bundle, columns=ColumnChoice(label_column="label")) == ("x", "y", "z")
    resumed = resume.resolve(TrainOptions(resume=True, resume_from=bundle.path))
    assert resumed.open_data().first_of().classes == ("cat", "dog")
    assert 'label-column = "3"' in (bundle.path / "train.toml").read_text()


def test_only_a_bundle_with_columns_has_the_newer_format(bundle):
    assert json.loads((bundle.path / "bundle.json").read_text())["format"] == 2
    plain = replace(bundle.manifest, columns=ColumnChoice()).to_json()
    assert (plain["format"], "columns" in plain) == (1, False)


def test_a_wrong_column_of_the_bundles_data_is_an_error(bundle):
    with pytest.raises(BadInput, match="no column 'breed'"):
        classes(bundle, columns=ColumnChoice(label_column="breed"))


@pytest.mark.parametrize(("words", "expected"), [(("cat", "dog"), ("cat", "dog")), (("rome", "oslo"), ())])
def test_classes_in_file_names_are_used_only_if_the_model_has_them(bundle, tmp_path, words, expected):
    touch(tmp_path, *(f"{word}_{number}.jpg" for word in words for number in (1, 2)))
    assert classes(bundle, data=str(tmp_path)) == expected


def test_a_folder_calibrates_even_if_its_table_gives_no_single_class(tmp_path):
    touch(tmp_path, "a.jpg", "b.jpg")
    (tmp_path / "l.csv").write_text("file,desert,sea\na.jpg,1,0\nb.jpg,1,1")
    assert len(Inputs(build=BuildOptions(calibration=str(tmp_path))).calibration.first_of()) == 2


def test_the_reports_command_names_the_columns(bundle):
    result = evaluate(bundle.path, engine="torch", precision="fp32", group_column="none")
    assert "--label-column 3 --group-column none" in page.command(result, result.ran[0])
