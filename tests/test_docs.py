"""The docs' commands are real, and those of the README and the walk are run as they are written."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from stages.cli import registry
from stages.cli.app import app_for
from tests.helpers import ROOT, Finished, examples, started

PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted(ROOT.glob("docs/*.md")))]


def lines_of(page):
    lines = (line for block in examples(page, "sh") for line in block.replace("\\\n", " ").splitlines())
    return [shlex.split(part, comments=True) for line in lines for part in re.split(r" (?:&&|\|) ", line)]


def follow(page, folder):
    """Run each line that starts with pipe or python, and give what each printed."""
    said = []
    for program, *arguments in (words for words in lines_of(page) if words[:1] in (["pipe"], ["python"])):
        if program == "pipe":
            process = started(arguments, folder)
        else:
            process = subprocess.Popen(
                [sys.executable, *arguments], cwd=folder, stdout=subprocess.PIPE, text=True
            )
        stdout, stderr = process.communicate()
        is_noise = arguments[0] == "compare" and "slower" in stderr  # no test asserts a speed
        assert process.returncode == 0 or is_noise, f"{arguments}: {stderr}"
        said.append((arguments, Finished(0, stdout, stderr)))
    return said


@pytest.mark.parametrize("page", PAGES)
def test_every_command_and_flag_exists(page):
    known = typer.main.get_command(app_for("")).commands
    inline = map(str.split, re.findall(r"`(pipe [^`]+)`", (ROOT / page).read_text("utf-8")))
    for words in (
        words[words.index("pipe") + 1 :] for words in (*lines_of(page), *inline) if "pipe" in words
    ):
        if words[0].islower() and not words[0].startswith("-"):
            flags = {flag for each in known[words[0]].params for flag in (*each.opts, *each.secondary_opts)}
            assert {word.partition("=")[0] for word in words if word.startswith("--")} <= {
                *flags,
                "--help",
            }, words


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", (ROOT / page).read_text("utf-8")):
        name, _, anchor = target.partition("#")
        path = (ROOT / page).parent / (name or Path(page).name)
        assert path.exists(), target
        headings = re.findall(r"^#+ (.+)", path.read_text("utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
        ], target


def test_every_page_and_command_is_listed():
    readme, listed = ((ROOT / page).read_text("utf-8") for page in ("README.md", "docs/commands.md"))
    assert [page for page in PAGES[1:] if f"({page})" not in readme] == []
    assert [name for name in registry.NAMES if not re.search(rf"`pipe {name}[` ]", listed)] == []


def ends_with_a_recommendation(output):
    """Its details are indented under it. With few test images it may be unconfirmed, and not say Ship."""
    headline = [line for line in output.splitlines() if not line.startswith(" ")][-1]
    return re.match(r"(Ship|Fastest|Best latency|Best throughput)\b", headline) is not None


@pytest.fixture
def photos(real_data, tmp_path):
    """Three of Tiny ImageNet's classes as one's own photos, and one more of the first."""
    classes = sorted((real_data / "tiny-imagenet/train").iterdir())[:3]
    for folder in classes:
        shutil.copytree(folder / "images", tmp_path / "my-photos" / folder.name)
    shutil.move(min((tmp_path / "my-photos" / classes[0].name).iterdir()), tmp_path / "photo.jpg")
    return tmp_path


@pytest.mark.slow
def test_the_walk(photos):
    said = {arguments[0]: done.stdout for arguments, done in follow("docs/walkthrough.md", photos)}
    assert ends_with_a_recommendation(said["run"])
    label = said["predict"].splitlines()[1].split(maxsplit=1)[1]
    assert f'"label": "{label}"' in said["shipped/predict.py"].partition("}")[0]
    assert "ort-cpu-fp32" in said["compare"] or "ort-cuda-fp32" in said["compare"]


@pytest.mark.slow
def test_the_readme(photos, real_data):
    import torch

    from pipeline.models.zoo import registry as zoo

    shutil.copytree(real_data / "imagenet/train", photos / "imagenet")
    torch.save(zoo.build(zoo.describe("resnet18", 3)[0]).state_dict(), photos / "best.pth")
    said = follow("README.md", photos)
    assert len(said) == sum(words[:1] == ["pipe"] for words in lines_of("README.md")) > 5
    assert all(ends_with_a_recommendation(done.stdout) for arguments, done in said if arguments[0] == "run")
