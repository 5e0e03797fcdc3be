"""Files of class names, as people and spreadsheets save them."""

import csv
import io
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.labels import Labels
from pipeline.data.tabular.label_files import read_labels
from pipeline.errors import BadInput
from tests.strategies import ENCODINGS, NAMES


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
        ("a.csv", '1,n01443537,"tench, Tinca"\n0,n01440764,cat'),
        ("a.csv", 'synset,name,index\nn01443537,"tench, Tinca",1\nn01440764,cat,0'),
        ("a.txt", "1 n01443537 tench, Tinca\n0 n01440764 cat"),
        ("a.txt", "n01443537 1 tench, Tinca\nn01440764 0 cat"),
        ("a.csv", 'row,class_id,name\n0,1,"tench, Tinca"\n1,0,cat'),
        ("a.txt", "row,class_id,name\n0,1,tench, Tinca\n1,0,cat"),
        ("a.csv", ',id,name\n0,1,"tench, Tinca"\n1,0,cat'),
        ("a.csv", 'index,label,name\n0,1,"tench, Tinca"\n1,0,cat'),
        ("a.csv", 'images,ClassId,SignName\n0,1,"tench, Tinca"\n1,0,cat'),
        ("a.csv", 'name,images\ncat,30\n"tench, Tinca",12'),
        ("a.csv", 'name,notes\ncat,pet\n"tench, Tinca",fish'),
        ("a.csv", '1,"tench, Tinca",12\n0,cat,30'),
        ("a.csv", "tench, Tinca,1\ncat,0"),
        ("a.txt", "tench, Tinca: 1\ncat: 0"),
        ("a.txt", "2\ttench, Tinca\n1\tcat"),
        ("a.json", '{"tench, Tinca": 1, "cat": 0}'),
        ("a.json", '{"id2label": {"1": "tench, Tinca", "0": "cat"}, "layers": 3}'),
        ("a.json", '{"0": ["n01440764", "cat"], "1": ["n01443537", "tench, Tinca"]}'),
    ],
)
def test_label_files(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode("utf-8-sig"))
    labels = read_labels(tmp_path / name, classes=2)
    assert labels == Labels(("cat", "tench, Tinca"), ("n01440764", "n01443537") if "n014" in text else None)


@pytest.mark.parametrize(
    "names",
    [
        ("background", "cat", "dog"),
        ("10 cents", "50 cents"),
        ("0", "1", "2"),
        ("name", "cat"),
        ("1 cent", "2 euro"),
        ("2 stars", "1 star", "3 stars"),
        ("0 mph", "30 mph"),
        ("5 cents", "1 euro", "2 pounds"),
        ("1,000 yen", "2,000 yen"),
        ("type 1", "type 0"),
        ("Boeing 747", "Airbus 320"),
    ],
)
def test_no_label_is_taken_for_a_title_or_a_number(tmp_path, names):
    (tmp_path / "a.txt").write_text("\n".join(names))
    assert read_labels(tmp_path / "a.txt", classes=2).names == names


def test_a_note_says_how_a_number_before_a_space_was_read(tmp_path, notes):
    for count, first, note in ((12, "kind a", "as class numbers"), (2, "1 kind a", "as part of the names")):
        (tmp_path / "a.txt").write_text(
            "".join(f"{index + 1} kind {chr(97 + index)}\n" for index in range(count))
        )
        assert read_labels(tmp_path / "a.txt", count).names[0] == first
        assert note in notes[-1]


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
        path = Path(folder, "a.json" if form in ("list", "map") else "a.csv")
        path.write_bytes(text.getvalue().encode(encoding))
        assert read_labels(path, len(names)).names == tuple(names)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '["cat",]', "line 1"),
        ("a.json", '{"0": "cat", "2": "dog"}', "class 1"),
        ("a.json", '["cat", ""]', "class 1"),
        ("a.json", "3", "neither"),
        ("a.txt", "0 cat\n2 dog", "lacks or repeats one near 1"),
        ("a.txt", "2 euro\n1 cent", "or part of its name"),
        ("a.csv", "0,1,dog\n1,0,cat", "which column"),
        ("a.csv", "row,class_id,name\n0,7,dog\n1,3,cat", "lacks or repeats"),
        ("a.csv", "0,n01440764,cat\n0,n01443537,dog", "lacks or repeats"),
        ("a.txt", "\n", "no labels"),
        pytest.param("a.txt", "a\n" * 4_000_000, "more than the 1,000,000 classes", id="too many"),
    ],
)
def test_a_faulty_label_file_says_where(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(BadInput, match=message):
        read_labels(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        "id,name\n0,\n1,\n2,\n",
        "0,\r\n1,\r\n2,\r\n",
        "0,,\n1,,\n2,,\n",
        "0,cat\n1,\n2,hen\n",
        "id,name\n0,cat\n1,\n2,hen\n",
        "id,name,count\n0,,5\n1,,7\n2,,9\n",
        "index\tlabel\n0\t\n1\t\n2\t\n",
    ],
)
@pytest.mark.parametrize("classes", [None, 3])
def test_an_empty_name_cell_is_refused(tmp_path, text, classes):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    with pytest.raises(BadInput, match="has no name for class"):
        read_labels(tmp_path / "labels.csv", classes)
