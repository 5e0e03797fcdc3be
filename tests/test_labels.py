import pytest

from pipeline.data.labels import Labels
from pipeline.errors import BadInput
from pipeline.models.zoo.from_timm import imagenet_labels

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
def test_an_ambiguous_or_unknown_class_is_refused(name, message):
    with pytest.raises(BadInput, match=message):
        BIRDS.indices_of([name])


def test_numbers_with_leading_zeros():
    assert Labels(("7", "10")).indices_of(["010", "007"]) == [1, 0]


def test_imagenets_two_cranes_stay_apart():
    assert imagenet_labels().indices_of(["n03126707", "n02012849"]) == [517, 134]
    with pytest.raises(BadInput, match="numbers 134, 517"):
        imagenet_labels().indices_of(["crane"])
