import pytest

from pipeline.errors import BadInput
from pipeline.labels import Labels, read_labels

BIRDS = Labels(
    ("tench, Tinca tinca", "crane", "Café owl", "crane"), ("n00000001", "n00000002", "n00000003", "n4")
)


def test_classes_are_found_by_name_or_synset_and_not_by_position():
    assert BIRDS.indices_of(["n4", "cafe\u0301_OWL", "n00000002", "tench"]) == [3, 2, 1, 0]


def test_class_numbers_are_numbers():
    assert Labels(tuple("abcdefghijkl")).indices_of(["0", "10", "2"]) == [0, 10, 2]


def test_labels_that_are_numbers_are_names():
    sorted_as_text = Labels(("1", "10", "2"))
    assert sorted_as_text.indices_of(["2", "10"]) == [2, 1]
    with pytest.raises(BadInput, match="not among"):
        sorted_as_text.indices_of(["0"])


@pytest.mark.parametrize(
    ("name", "message"), [("crane", "numbers 1, 3"), ("Cafe owls", "Did you mean Café owl")]
)
def test_a_doubtful_class_is_refused(name, message):
    with pytest.raises(BadInput, match=message):
        BIRDS.indices_of([name])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "cat\ncafé\n".encode()),
        ("a.txt", "cat \r\n\r\ncafé".encode("utf-8-sig")),
        ("a.txt", "cat\r\ncafé".encode("utf-16")),
        ("a.txt", "n01440764 cat\nn01443537 café".encode()),
        ("a.json", '["cat", "café"]'.encode()),
        ("a.json", '{"1": "café", "0": "cat"}'.encode()),
    ],
)
def test_label_files(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_labels(tmp_path / name).names == ("cat", "café")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('["cat",]', "line 1"),
        ('{"0": "cat", "2": "dog"}', "class 1"),
        ('["cat", ""]', "class 1"),
        ("3", "neither"),
    ],
)
def test_a_faulty_json_file_says_where(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(BadInput, match=message):
        read_labels(tmp_path / "a.json")
