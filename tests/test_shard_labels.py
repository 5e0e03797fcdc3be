"""Labels and groups in shards, where a split or a shard may show only some of the classes."""

import datetime
import json

import pyarrow
import pyarrow.parquet
import pytest

import pipe_classifier
from pipeline.bundle.store import Bundle
from pipeline.data.column_choice import ColumnChoice, ColumnError
from pipeline.data.sources import open_data
from tests.helpers import colour_folders
from tests.test_archives import labels_of, write_tar, write_zip

NAMES = ("eel", "dog", "cat")  # not in alphabetical order


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = colour_folders(tmp_path_factory.mktemp("pictures"), 12)
    return [path.read_bytes() for path in sorted(folder.rglob("*.png"))]


@pytest.fixture
def table(pictures, tmp_path):
    def write(name, features=None, **columns):
        count = len(next(iter(columns.values())))
        images = [{"bytes": pictures[index], "path": f"{index:02}.png"} for index in range(count)]
        metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
        content = pyarrow.table({"image": images, **columns}, metadata=metadata)
        pyarrow.parquet.write_table(content, tmp_path / f"{name}.parquet")
        return str(tmp_path)

    return write


def tags_of(images):
    return [[name for name, bit in zip(images.classes, row, strict=True) if bit] for row in images.targets]


@pytest.mark.parametrize("numbers", [[0, 0, 2], [2]])
@pytest.mark.parametrize("label_file", ["cls", "txt", None])
def test_a_split_that_lacks_classes_has_the_training_splits_names(pictures, tmp_path, numbers, label_file):
    for split, classes in (("train", [0, 1, 2] * 4), ("val", numbers)):
        members = {}
        for index, number in enumerate(classes):
            key = f"{index}" if label_file == "txt" else f"{NAMES[number]}/{index}"
            members[f"{key}.png"] = pictures[index]
            if label_file:
                members[f"{key}.{label_file}"] = str(
                    number if label_file == "cls" else NAMES[number]
                ).encode()
        write_tar(tmp_path / f"{split}-0.tar", members)
    assert labels_of(open_data(str(tmp_path)).split("val")) == sorted(NAMES[number] for number in numbers)


def test_a_folder_that_is_no_training_class_labels_nothing(pictures, tmp_path):
    write_zip(
        tmp_path / "train.zip", {f"{name}/{index}.png": pictures[index] for index, name in enumerate(NAMES)}
    )
    write_zip(tmp_path / "test.zip", {"mystery/0.png": pictures[0]})
    assert list(open_data(str(tmp_path)).readers) == ["train"]


@pytest.mark.parametrize(
    ("training", "testing", "expected"),
    [
        ([[0, 1], [2], [1, 2]], [[0], [2]], [["0"], ["2"]]),
        ([[0, 1], [2], [1, 2]], [[0, 1], [0, 1]], [["0", "1"]] * 2),
        ([[1, 1, 0], [0, 0, 1]], [[0, 1, 0]], [["1"]]),
        (["sea,desert", "sea", "desert"], ["sea,desert"], [["desert", "sea"]]),
    ],
)
def test_tags_are_read_as_in_the_training_split(table, training, testing, expected):
    table("train", labels=training * 4)
    assert tags_of(open_data(table("test", labels=testing)).split("test")) == expected


def test_training_is_multi_label_if_only_the_validation_set_shows_it(table, tmp_path):
    table("train", labels=[[0], [1], [2]] * 8)
    data = table("val", labels=[[0, 1], [2], [1]] * 2)
    bundle = pipe_classifier.train_model(data=data, arch="cifar_resnet8", epochs=1, out=tmp_path / "bundle")
    assert len(Bundle(bundle).manifest.tag_thresholds) == 3


def test_a_long_vector_of_floats_is_a_list_of_tags(table):
    vectors = [[float(place in tags) for place in range(80)] for tags in ((3, 79), (5,), (3,))]
    assert tags_of(open_data(table("train", labels=vectors)).first_of()) == [["3", "79"], ["5"], ["3"]]


def test_a_long_text_is_a_label_only_if_it_is_named(pictures, tmp_path):
    members = {}
    for index in range(6):
        members |= {f"{index}.png": pictures[index], f"{index}.txt": b"ab"[index % 2 :][:1] * 300}
    shard = str(write_tar(tmp_path / "0.tar", members))
    with pytest.raises(ColumnError, match="add --label-column txt"):
        open_data(shard)
    assert open_data(shard, ColumnChoice(label_column="txt")).first_of().classes == ("a" * 300, "b" * 300)


@pytest.mark.parametrize("named", [None, "genres"])
def test_a_list_of_class_labels_needs_no_known_heading(table, named):
    features = {"genres": {"_type": "Sequence", "feature": {"_type": "ClassLabel", "names": NAMES}}}
    data = table("train", features, genres=[[0, 1], [2], [1]])
    assert tags_of(open_data(data, ColumnChoice(label_column=named)).first_of()) == [
        ["eel", "dog"],
        ["cat"],
        ["dog"],
    ]


def test_a_column_called_labels_outranks_another_class_label(table):
    features = {"domain": {"_type": "ClassLabel", "names": ["photo"]}}
    data = table("train", features, domain=[0, 0, 0], labels=list(NAMES))
    assert open_data(data).first_of().classes == tuple(sorted(NAMES))


@pytest.mark.parametrize(
    ("heading", "named", "subject"),
    [
        ("day", "day", lambda number: datetime.date(2020, 1, number)),
        ("subject", None, lambda number: pyarrow.scalar(number, pyarrow.timestamp("ns"))),
        ("patient", None, lambda number: bytes([200, number])),
    ],
)
def test_groups_may_be_of_any_type(table, heading, named, subject):
    data = table("train", label=[0, 1] * 6, **{heading: [subject(1 + index // 3) for index in range(12)]})
    assert len(set(open_data(data, ColumnChoice(group_column=named)).first_of().groups)) == 4


def test_a_wildcard_does_not_hide_a_missing_shard(table, tmp_path, notes):
    for number in (0, 2):
        table(f"train-0000{number}-of-00003", label=[0, 1])
    assert len(open_data(str(tmp_path / "*.parquet")).first_of()) == 4
    assert any("Only 2 of the 3 shards" in note for note in notes)
    notes.clear()
    table("train-00001-of-00003", label=[0, 1])
    assert len(open_data(str(tmp_path / "train-00001-*")).first_of()) == 2
    assert not any("Only" in note for note in notes)


def test_a_pattern_that_joins_two_series_gets_a_warning(table, tmp_path, notes):
    for name in ("test", "test_ood"):
        table(f"{name}-00000-of-00001", label=[0, 1])
    assert len(open_data(str(tmp_path / "*.parquet")).first_of()) == 4
    assert any("several series of shards" in note for note in notes)


def test_every_split_has_the_order_of_the_class_numbers(table):
    for split in ("train", "test"):
        data = table(split, label=[0, 1, 2], label_name=list(NAMES))
    assert open_data(data).split("test").classes == NAMES


@pytest.mark.parametrize(
    ("training", "testing"),
    [
        ({"eel/0": 1, "dog/1": 2, "cat/2": 3}, {"eel/0": 1, "dog/1": 2}),
        ({"north/0": 0, "north/1": 1, "south/2": 2}, {"north/0": 0, "south/1": 1}),
    ],
)
def test_numbers_stay_numbers_unless_the_training_split_names_them_from_0(
    pictures, tmp_path, training, testing
):
    for split, numbers in (("train", training), ("test", testing)):
        images = {f"{key}.png": pictures[0] for key in numbers}
        labels = {f"{key}.cls": str(number).encode() for key, number in numbers.items()}
        write_tar(tmp_path / f"{split}-0.tar", dict(sorted((images | labels).items())))
    data = open_data(str(tmp_path))
    assert data.split("train").classes == tuple(map(str, training.values()))
    assert data.split("test").classes == tuple(map(str, testing.values()))


def test_a_split_with_only_the_tags_0_and_1_is_not_a_column_of_bits(table):
    table("train", tags=["0 1", "2", "1", "0"] * 2)
    data = open_data(table("val", tags=["0", "1"]), ColumnChoice(label_column="tags"))
    assert tags_of(data.split("val")) == [["0"], ["1"]]


def test_a_split_of_one_class_folder_is_labelled_with_a_warning(pictures, tmp_path, notes):
    for index, name in enumerate(NAMES):
        write_tar(tmp_path / f"train-{index}.tar", {f"{name}/0.png": pictures[index]})
    write_tar(tmp_path / "val-0.tar", {"dog/1.png": pictures[3]})
    assert labels_of(open_data(str(tmp_path)).split("val")) == ["dog"]
    assert any("gets its folder's class, 'dog'" in note for note in notes)


@pytest.mark.parametrize("other", [{"source": 1}, [101, 7, 102]])
def test_a_nested_column_called_labels_does_not_outrank_a_class_label(table, other):
    features = {"category": {"_type": "ClassLabel", "names": NAMES}}
    data = table("train", features, category=[0, 1, 2], labels=[other] * 3)
    assert open_data(data).first_of().classes == NAMES
