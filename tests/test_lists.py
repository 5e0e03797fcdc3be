"""Lists of files and labels, as people and spreadsheets save them."""

import csv
import io
import re
import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from pipeline.bundle import targets
from pipeline.data.labels import Labels
from pipeline.data.sources import open_data
from pipeline.errors import BadInput
from tests.strategies import ENCODINGS, NAMES

TRUTH = [("a 1.jpg", "cat"), ("b.PNG", "sea lion"), ("c.jpg", "cat")]


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(name.encode())


def pairs(images):
    return [
        (Path(path).name, images.classes[target])
        for path, target in zip(images.images, images.targets, strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.csv", "images/a 1.jpg,cat\nimages/b.PNG,sea lion\nimages/c.jpg,cat"),
        (
            "l.csv",
            "\ufeffFile;Class\r\n.\\images\\a 1.jpg;cat\r\n;\r\n\r\nimages\\b.PNG;sea lion;\r\n"
            "images\\c.jpg;Cat\r\n",
        ),
        (
            "l.csv",
            'sep=;\nPets;;\nlabel;width;image\ncat;3;"A 1.JPG"\nsea lion;4;b.png\ncat;5;C:\\photos\\c.jpg',
        ),
        ("l.csv", ",id,breed\n0,a 1,cat\n1,b,sea lion\n2,c,cat\n3,c,cat"),
        ("l.tsv", "a 1.jpg\tcat\nb.PNG\tsea lion\nc.jpg\tcat"),
        ("l.txt", "a 1.jpg cat\nb.PNG   sea lion\rc.jpg cat\n\n"),
    ],
)
def test_a_list_names_each_files_class(tmp_path, name, text):
    touch(tmp_path, *(f"images/{file}" for file, _ in TRUTH), "images/unlisted.jpg", "README.txt")
    (tmp_path / name).write_bytes(text.encode())
    for source in (tmp_path, tmp_path / name):
        assert pairs(open_data(str(source)).first_of()) == TRUTH


@given(
    NAMES, st.sampled_from(",;\t"), st.sampled_from(["\n", "\r\n"]), ENCODINGS, st.booleans(), st.booleans()
)
def test_any_table_reads_back_as_it_was_written(names, delimiter, newline, encoding, has_heading, is_spaced):
    words = [word for name in names for word in set(re.split(r"[\s,;|]+", name.casefold()))]
    assume(len(set(words)) == len(words))  # names that share words may be lists of tags
    rows = [(f"{number}.jpg", name) for number, name in enumerate(names)]
    text = io.StringIO()
    table = csv.writer(text, delimiter=delimiter, lineterminator=newline * 2 if is_spaced else newline)
    table.writerows([("file", "label"), *rows] if has_heading else rows)
    with tempfile.TemporaryDirectory() as folder:
        touch(Path(folder), *dict(rows))
        path = Path(folder, "list.csv")
        path.write_bytes(text.getvalue().encode(encoding))
        assert pairs(open_data(str(path)).first_of()) == rows


def test_imagenets_val_txt_beside_class_folders(tmp_path):
    touch(tmp_path, "train/n1/x.jpg", "train/n2/x.jpg", *(f"val/{number}.JPEG" for number in range(12)))
    (tmp_path / "val.txt").write_text("".join(f"{number}.JPEG {11 - number}\n" for number in range(12)))
    data = open_data(str(tmp_path))
    assert (list(data.readers), data.split("train").classes) == (["train", "val"], ("n1", "n2"))
    assert data.split("val").targets.tolist() == list(range(11, -1, -1))
    assert targets.renumber(data.split("val"), Labels(tuple("abcdefghijklmnop"))).tolist() == list(
        range(11, -1, -1)
    )


def test_splits_come_from_the_lists_names_or_from_a_column(tmp_path):
    touch(tmp_path, "train/1.jpg", "test/1.jpg")
    for name, label in (("train", "cat"), ("test_labels", "dog")):
        (tmp_path / f"{name}.csv").write_text(f"1.jpg,{label}")
    by_name = open_data(str(tmp_path))
    (tmp_path / "all.csv").write_text("file,split,label\ntrain/1.jpg,train,cat\ntest/1.jpg,Test,dog")
    for data in (by_name, open_data(str(tmp_path / "all.csv"))):
        assert {split: (data.split(split).images, data.split(split).classes) for split in data.readers} == {
            "train": ([str(tmp_path / "train/1.jpg")], ("cat",)),
            "test": ([str(tmp_path / "test/1.jpg")], ("dog",)),
        }


def listed(root, text, name="l.csv"):
    (root / name).write_text(text)
    return open_data(str(root)).first_of()


@pytest.mark.parametrize(
    "text",
    [
        "row,id,label\n0,2,1\n1,0,1\n2,1,0",
        "Unnamed: 0,label,Image-ID\n0,1,2\n1,1,0\n2,0,1",
        "id,file_name,label\n0,2,1\n1,0,1\n2,1,0",
        "index,code,label\n0,2,1\n1,0,1\n2,1,0",
        "label,id\n1,2\n1,0\n0,1",
        "1,2\n1,0\n0,1",
        "0,1\n2.jpg,1\n0.jpg,1\n1.jpg,0",
    ],
)
def test_row_and_class_numbers_are_not_taken_for_numbered_images(tmp_path, text):
    touch(tmp_path, *(f"images/{number}.jpg" for number in range(3)))
    assert pairs(listed(tmp_path, text)) == [("2.jpg", "1"), ("0.jpg", "1"), ("1.jpg", "0")]


@pytest.mark.parametrize("text", ["0,1\n1,0", "a,b,label\n0,1,cat\n1,0,dog"])
def test_two_columns_that_could_be_the_images_are_refused(tmp_path, text):
    touch(tmp_path, "0.jpg", "1.jpg")
    with pytest.raises(BadInput, match="Name it with --image-column"):
        listed(tmp_path, text)


@pytest.mark.parametrize(
    ("on_disk", "absent", "present", "same_name"),
    [
        ("cat/2.jpg", "cat/1.jpg", "cat/2.jpg", "dog/1.jpg"),
        ("cat/2.jpg", "cat/1.jpg", "cat/2.jpg", "backup/cat/1.jpg"),
        ("cat/2.jpg", "cat/1.jpg", "cat/2.jpg", "1.jpg"),
        ("a/cat/2.jpg", "/old/a/cat/1.jpg", "/old/a/cat/2.jpg", "b/cat/1.jpg"),
        ("val/2.jpg", "1.jpg", "2.jpg", "train/1.jpg"),
        ("val/2.jpg", "1", "2", "masks/1.png"),
        ("images/2.jpg", "1", "2", "test_images/1.jpg"),
        ("val/cat/2.jpg", "cat/1.jpg", "cat/2.jpg", "train/cat/1.jpg"),
    ],
)
def test_a_missing_image_is_not_replaced_by_another_of_its_name(
    tmp_path, on_disk, absent, present, same_name
):
    touch(tmp_path, on_disk, same_name)
    (tmp_path / "val.csv").write_text(f"{present},cat\n{absent},cat")
    existing, missing = open_data(str(tmp_path / "val.csv")).first_of().images
    assert (existing, Path(missing).exists()) == (str(tmp_path / on_disk), False)


def test_a_val_list_may_be_held_out_from_the_training_folder(tmp_path):
    touch(tmp_path, *(f"{split}/{name}.jpg" for split in ("train", "test") for name in "abcd"))
    (tmp_path / "train.csv").write_text("a,cat\nb,dog")
    (tmp_path / "val.csv").write_text("c,cat\nd,dog")
    assert open_data(str(tmp_path)).split("val").images == [
        str(tmp_path / f"train/{name}.jpg") for name in "cd"
    ]
    (tmp_path / "val.csv").write_text("a,cat\nd,dog")
    with pytest.raises(BadInput, match="No image of"):
        open_data(str(tmp_path)).split("val")


def test_a_list_whose_images_are_all_under_another_split_says_so(tmp_path):
    touch(tmp_path, "train/a.jpg", "train/b.jpg")
    with pytest.raises(BadInput, match=r"'a' may be .*train.a\.jpg"):
        listed(tmp_path, "a,cat\nb,dog", "val.csv")
    assert pairs(listed(tmp_path, "train/a,cat\ntrain/b,dog", "val.csv")) == [
        ("a.jpg", "cat"),
        ("b.jpg", "dog"),
    ]


@pytest.mark.parametrize(
    ("train", "name", "text"),
    [
        ("labels.csv", "sample_submission.csv", "id,label\nc,cat"),
        ("trainLabels.csv", "sampleSubmission.csv", "id,label\nc,cat"),
        ("train.csv", "test.csv", "id,age\nc,4"),
        ("labels.csv", "test.csv", "id,age,sex\nc,4,f"),
        ("train.csv", "test.csv", "id,age,label\nc,4,"),
    ],
)
def test_a_contests_other_lists_are_not_labels(tmp_path, train, name, text):
    touch(tmp_path, "train/a.jpg", "train/b.jpg", "test/c.jpg")
    (tmp_path / name).write_text(text)
    assert pairs(listed(tmp_path, "id,age,label\na,3,cat\nb,5,dog", train)) == [
        ("a.jpg", "cat"),
        ("b.jpg", "dog"),
    ]
    assert len(open_data(str(tmp_path)).readers) == 1


@pytest.mark.parametrize("name", ["trainLabels", "TrainLabels", "CIFARTrain", "trainlabels", "TRAIN_2"])
def test_a_lists_name_gives_its_split_however_it_is_written(tmp_path, name):
    touch(tmp_path, "train/1.jpg", "test/1.jpg")
    images = listed(tmp_path, "id,label\n1,cat", f"{name}.csv")
    assert (images.split, images.images) == ("train", [str(tmp_path / "train/1.jpg")])


@pytest.mark.parametrize(("heading", "gone"), [("id,label\n", 1), ("Pets\nid,kind\n", 30), ("", 2)])
def test_first_rows_whose_images_are_missing_are_no_titles(tmp_path, heading, gone):
    touch(tmp_path, "a.jpg", "b.jpg")
    images = listed(
        tmp_path, heading + "".join(f"x{number},cat\n" for number in range(gone)) + "a,cat\nb,dog"
    )
    assert images.targets.tolist() == [0] * (gone + 1) + [1]
    with pytest.raises(BadInput, match=r"Cannot read .*x0"):
        assert images.digests


def test_class_numbers_put_the_names_in_order(tmp_path):
    touch(tmp_path, "a.jpg", "b.jpg", "c.jpg")
    images = listed(tmp_path, "file,label,class_name\na.jpg,10,ant\nb.jpg,0,dog\nc.jpg,2,cat")
    assert (images.classes, images.targets.tolist()) == (("dog", "cat", "ant"), [2, 0, 1])


def shards(root, first, second):
    touch(root, f"{first}/a.jpg", f"{first}/b.jpg", f"{second}/c.jpg")
    return "a.jpg,cat\nb.jpg,dog\nc.jpg,cat"


@pytest.mark.parametrize(
    "names", [("images_01", "images_02"), ("part1", "part2"), ("train/shard-0", "train/shard-1")]
)
def test_a_list_labels_folders_that_are_named_as_shards(tmp_path, notes, names):
    text = shards(tmp_path, *names)
    assert len(open_data(str(tmp_path)).first_of().classes) == 2
    assert "only shards of one data set" in notes[0]
    assert pairs(listed(tmp_path, text)) == [("a.jpg", "cat"), ("b.jpg", "dog"), ("c.jpg", "cat")]


@pytest.mark.parametrize(("under", "name"), [("", "l.csv"), ("train/", "train.csv"), ("train/", "l.csv")])
def test_a_list_and_folders_that_disagree_are_refused(tmp_path, under, name):
    with pytest.raises(BadInput, match=r"00 holds both 'cat' and 'dog'.*name it as --data.*move the list"):
        listed(tmp_path, shards(tmp_path, f"{under}00", f"{under}01"), name)
    assert open_data(str(tmp_path / name)).first_of().targets.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    "text",
    [
        "cat/0.jpg 7\ncat/1.jpg 7\ndog/2.jpg 3",
        "0 cat\n1 dog",
        "0.jpg,a cat\n1.jpg,the same cat\n2.jpg,a dog",
        "0.jpg,train\n1.jpg,test\n2.jpg,train",
        'Pets\n"A quote\nof two lines"',
    ],
)
def test_class_folders_are_used_beside_a_file_that_does_not_contradict_them(tmp_path, notes, text):
    touch(tmp_path, "cat/0.jpg", "cat/1.jpg", "dog/2.jpg")
    assert pairs(listed(tmp_path, text, "l.txt")) == [("0.jpg", "cat"), ("1.jpg", "cat"), ("2.jpg", "dog")]
    assert not notes


def test_many_folders_with_the_same_names_are_searched_in_linear_time(tmp_path, monkeypatch):
    names = [f"{folder}/scans/{number}" for folder in range(200) for number in range(3)]
    touch(tmp_path, *(f"images/{name}.jpg" for name in names))
    calls = []
    normalize = unicodedata.normalize

    def counting_normalize(form, text):
        calls.append(text)
        return normalize(form, text)

    monkeypatch.setattr(unicodedata, "normalize", counting_normalize)
    images = listed(tmp_path, "".join(f"{name},cat\n" for name in names))
    assert images.images == [f"{tmp_path}/images/{name}.jpg" for name in names]
    assert len(calls) < 20 * len(names)


def test_saved_predictions_are_not_taken_for_labels(tmp_path):
    touch(tmp_path, "a.jpg")
    (tmp_path / "labels.csv").write_text("image,label_1,index_1,probability_1,error\na.jpg,cat,0,0.9,")
    assert open_data(str(tmp_path)).first_of().targets is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x/a.jpg,cat\nb.jpg", "Line 2"),
        ("b.jpg,cat\nb.jpg,dog", "two classes, 'cat' and 'dog'"),
        ("a.jpg,cat", "could be .*x.a.jpg or .*y.a.jpg"),
        ('b.jpg,"cat\nx/a.jpg,dog', "quote in line 1"),
        ("b.jpg,cat,7", "which column"),
        ("b.jpg\nx/a.jpg", "no labels"),
        ("gone.jpg,cat", "Cannot read .*gone.jpg"),
        (
            "file,label,class_id\nb.jpg,cat,0\nx/a.jpg,dog,1\n" + "b.jpg,cat,0\n" * 200 + "y/a.jpg,cat,2",
            "do not match one to one",
        ),
        ("file,species,breed\nb.jpg,cat,manx\nx/a.jpg,cat,rex", "which column .* has the class"),
        ("", "does not start with images"),
    ],
)
def test_an_ambiguous_list_is_refused(tmp_path, text, message):
    touch(tmp_path, "x/a.jpg", "y/a.jpg", "b.jpg")
    (tmp_path / "l.csv").write_text(text)
    with pytest.raises(BadInput, match=message):
        assert open_data(str(tmp_path / "l.csv")).first_of().digests
