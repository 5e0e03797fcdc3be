"""Lists of files and labels, and files of class names, as people and spreadsheets save them."""

import csv
import io
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline import roles
from pipeline.data import open_data
from pipeline.errors import BadInput
from pipeline.label_files import read_labels
from pipeline.labels import Labels, fold

TRUTH = [("a 1.jpg", "cat"), ("b.PNG", "sea lion"), ("c.jpg", "cat")]
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
NAMES = st.lists(
    st.text("abcéß猫 ,;'\"-", min_size=2, max_size=8)
    .map(str.strip)
    .filter(lambda name: name[:1].isalpha() and name[-1:].isalpha()),
    min_size=2,
    max_size=6,
    unique_by=fold,
)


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
            "\ufeffFile;Class\r\n.\\images\\a 1.jpg;cat\r\n;\r\n\r\nimages\\b.PNG;sea "
            "lion;\r\nimages\\c.jpg;Cat\r\n",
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
    rows = [(f"{number}.jpg", name) for number, name in enumerate(names)]
    text = io.StringIO()
    table = csv.writer(text, delimiter=delimiter, lineterminator=newline * (1 + is_spaced))
    table.writerows([("file", "label")] * has_heading + rows)
    with tempfile.TemporaryDirectory() as folder:
        touch(Path(folder), *dict(rows))
        (path := Path(folder, "list.csv")).write_bytes(text.getvalue().encode(encoding))
        assert pairs(open_data(str(path)).first_of()) == rows


def test_imagenets_val_txt_beside_class_folders(tmp_path):
    touch(tmp_path, "train/n1/x.jpg", "train/n2/x.jpg", *(f"val/{number}.JPEG" for number in range(12)))
    (tmp_path / "val.txt").write_text("".join(f"{number}.JPEG {11 - number}\n" for number in range(12)))
    data = open_data(str(tmp_path))
    assert (list(data.readers), data.split("train").classes) == (["train", "val"], ("n1", "n2"))
    assert data.split("val").targets.tolist() == list(range(11, -1, -1))
    assert roles.renumber(data.split("val"), Labels(tuple("abcdefghijklmnop"))).tolist() == list(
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
        ("", "does not start with images"),
    ],
)
def test_a_doubtful_list_is_refused(tmp_path, text, message):
    touch(tmp_path, "x/a.jpg", "y/a.jpg", "b.jpg")
    (tmp_path / "l.csv").write_text(text)
    with pytest.raises(BadInput, match=message):
        assert open_data(str(tmp_path / "l.csv")).first_of().digests


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "cat \r\n\r\ntench, Tinca\r\n;\n"),
        ("a.txt", "Class names\ncat;\ntench, Tinca;"),
        ("a.txt", "1 tench, Tinca\n0 cat"),
        ("a.txt", "{0: 'cat',\n 1: 'tench, Tinca'}"),
        ("a.txt", "Synsets\nn01440764 cat\nn01443537 tench, Tinca"),
        ("a.csv", 'label\ncat\n"tench, Tinca"'),
        ("a.csv", 'My model,\nindex,name\n0,cat\n1,"tench, Tinca"'),
        ("a.csv", 'id,checked,class name\n0,yes,cat\n1,no,"tench, Tinca"'),
        ("a.csv", "name;id\r\ntench, Tinca;2\r\ncat;1\r\n"),
        ("a.json", '{"tench, Tinca": 1, "cat": 0}'),
        ("a.json", '{"id2label": {"1": "tench, Tinca", "0": "cat"}, "layers": 3}'),
        ("a.json", '{"0": ["n01440764", "cat"], "1": ["n01443537", "tench, Tinca"]}'),
    ],
)
def test_label_files(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
    found = read_labels(tmp_path / name, classes=2)
    assert found == Labels(("cat", "tench, Tinca"), ("n01440764", "n01443537") if "n014" in text else None)


@pytest.mark.parametrize(
    "names", [("background", "cat", "dog"), ("10 cents", "50 cents"), ("0", "1", "2"), ("name", "cat")]
)
def test_no_label_is_taken_for_a_title_or_a_number(tmp_path, names):
    (tmp_path / "a.txt").write_text("\n".join(names))
    assert read_labels(tmp_path / "a.txt", classes=2).names == names


@given(
    NAMES,
    st.sampled_from(["lines", "numbered", "list", "map"]),
    st.sampled_from(["\n", "\r\n\r\n"]),
    ENCODINGS,
)
def test_any_labels_read_back_as_they_were_written(names, form, newline, encoding):
    text = io.StringIO()
    if form in ("list", "map"):
        json.dump(names if form == "list" else dict(enumerate(names)), text, ensure_ascii=False)
    else:
        rows = list(enumerate(names))[::-1] if form == "numbered" else [[name] for name in names]
        csv.writer(text, lineterminator=newline, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "a.json" if form in ("list", "map") else "a.csv")).write_bytes(
            text.getvalue().encode(encoding)
        )
        assert read_labels(path, len(names)).names == tuple(names)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '["cat",]', "line 1"),
        ("a.json", '{"0": "cat", "2": "dog"}', "class 1"),
        ("a.json", '["cat", ""]', "class 1"),
        ("a.json", "3", "neither"),
        ("a.txt", "0 cat\n2 dog", "lacks or repeats one near 1"),
        ("a.txt", "\n", "no labels"),
        pytest.param("a.txt", "a\n" * 4_000_000, "more than the 1,000,000 classes", id="too many"),
    ],
)
def test_a_faulty_label_file_says_where(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(BadInput, match=message):
        read_labels(tmp_path / name)
