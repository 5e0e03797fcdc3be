"""What --save may replace, and how it writes."""

import json
import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline import files
from pipeline.errors import BadInput
from stages import write_report
from stages.common import outputs
from tests.helpers import photo, pipe

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="it needs links and named pipes")


@pytest.fixture
def folder(digits, tmp_path):
    photo(40, 40).save(tmp_path / "a.png")
    photo(40, 40, seed=1).save(tmp_path / "b.png")
    (tmp_path / "labels.csv").write_text("image,label\na.png,1\nb.png,2\n")
    (tmp_path / "labels.jsonl").write_text('{"image": "a.png", "label": "1"}\n')
    (tmp_path / "names.json").write_text('["zero", "one"]')
    return tmp_path


@pytest.mark.parametrize(
    ("command", "file", "reason"),
    [
        ("eval --data labels.csv --save", "labels.csv", "an input of this command"),
        ("predict a.png --format csv --save", "a.png", "an input of this command"),
        ("predict . --format csv --save", "b.png", "an image"),
        ("predict a.png --save", "labels.csv", "not a file that pipe wrote"),
        ("predict a.png --save", "labels.jsonl", "not a file that pipe wrote"),
        ("bench-feed --save", "names.json", "not a file that pipe wrote"),
        ("bench --save", "artifacts/digits/bundle.json", "part of a bundle"),
        ("report --save", "artifacts/digits/weights.safetensors", "part of a bundle"),
        ("profile --trace", "artifacts/digits/onnx/fp32.onnx", "part of a bundle"),
    ],
)
def test_a_file_that_the_user_needs_is_not_replaced(folder, command, file, reason):
    content = (folder / file).read_bytes()
    refused = pipe(*command.split(), file, cwd=folder, status=2)
    assert f"would replace {file}, which is {reason}" in refused.stderr
    assert (folder / file).read_bytes() == content


@pytest.mark.parametrize(
    "command",
    [
        "predict a.png --bundle digits --format csv --save",
        "predict a.png --bundle digits --format jsonl --save",
        "eval --engine ort --precision fp32 --limit 20 --save",
        "profile --engine ort --trace",
        "report --format csv --save",
        "report --format md --save",
        "report --format html --save",
    ],
)
def test_an_empty_file_or_an_earlier_output_is_replaced(folder, command):
    (folder / "out.txt").touch()
    pipe(*command.split(), "out.txt", cwd=folder)
    assert (folder / "out.txt").stat().st_size
    outputs.require_replaceable(folder / "out.txt", "--save")


def test_other_programs_files_are_not_taken_for_pipes(tmp_path):
    (tmp_path / "bundle.json").write_text('{"name": "a web page"}')
    (tmp_path / "report.md").write_text("an earlier report")
    outputs.require_replaceable(tmp_path / "report.md", "--save")
    (tmp_path / "tasks.json").write_text('{"tasks": [{"command": "make"}]}')
    with pytest.raises(BadInput, match="not a file that pipe wrote"):
        outputs.require_replaceable(tmp_path / "tasks.json", "--save")


@posix_only
def test_a_link_to_itself_is_refused(tmp_path):
    (tmp_path / "loop.json").symlink_to("loop.json")
    with pytest.raises(BadInput, match="Cannot write"):
        outputs.require_replaceable(tmp_path / "loop.json", "--save")


def test_the_python_api_is_guarded_too(digits):
    with pytest.raises(BadInput, match="part of a bundle"):
        write_report(digits.path, save=digits.path / "bundle.json")


@posix_only
def test_a_link_is_judged_by_its_target_and_written_through(folder):
    (folder / "link.csv").symlink_to("labels.csv")
    pipe("predict", "a.png", "--bundle", "digits", "--save", "link.csv", cwd=folder, status=2)
    (folder / "labels.csv").unlink()
    pipe("predict", "a.png", "--bundle", "digits", "--save", "link.csv", cwd=folder)
    assert (folder / "labels.csv").read_text().startswith("image,label_1")
    pipe("report", "--save", "link.csv", cwd=folder)
    assert (folder / "labels.csv").read_text().startswith("run,id")
    assert (folder / "link.csv").is_symlink()


@posix_only
def test_a_named_pipe_is_written_to(folder):
    os.mkfifo(folder / "queue.jsonl")
    reader = os.open(folder / "queue.jsonl", os.O_RDONLY | os.O_NONBLOCK)
    pipe("predict", "a.png", "--bundle", "digits", "--save", "queue.jsonl", cwd=folder)
    assert json.loads(os.read(reader, 10_000))["image"] == "a.png"
    os.close(reader)
    assert stat.S_ISFIFO((folder / "queue.jsonl").stat().st_mode)


def test_a_second_command_cannot_write_the_same_file(folder):
    with outputs.streaming(folder / "out/labels.csv") as file:
        file.write("the first command's\n")
        file.flush()
        second = pipe(
            "predict", "a.png", "--bundle", "digits", "--save", "out/labels.csv", cwd=folder, status=2
        )
    assert "Another command is writing out/labels.csv" in second.stderr
    assert [path.name for path in (folder / "out").iterdir()] == ["labels.csv"]
    assert (folder / "out/labels.csv").read_text() == "the first command's\n"


def test_writing_removes_what_a_kill_left_in_the_folder_and_nothing_in_use(tmp_path):
    (tmp_path / ".draft-0123abcd-old.json").write_text("half")
    (tmp_path / ".draft-0123abcd-old.json.in-use").touch()
    (tmp_path / ".draft-89abcdef-pack/1").mkdir(parents=True)
    (tmp_path / ".draft-notes.txt").write_text("the user's")
    with files.temporary_beside(tmp_path / "slow.json") as in_use:
        in_use.write_text("{}")
        files.write_bytes(tmp_path / "quick.json", b"{}")
        files.atomic_rename(in_use, tmp_path / "slow.json")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".draft-notes.txt", "quick.json", "slow.json"]


def test_writers_in_one_folder_do_not_trip_over_each_others_cleaning(tmp_path):
    def write(number):
        with files.temporary_beside(tmp_path / str(number)) as temporary:
            temporary.write_text(str(number))
            return int(temporary.read_text())

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(write, range(300))) == list(range(300))
    assert not list(tmp_path.iterdir())
