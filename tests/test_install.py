import tomllib

import pytest
from packaging.requirements import Requirement

from scripts import choose_extra
from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("system", "machine", "expected"),
    [
        ("linux", "x86_64", ["onnxruntime-gpu", "nvidia-dali-cuda120"]),
        ("linux", "aarch64", ["onnxruntime"]),
        ("win32", "AMD64", ["onnxruntime-directml"]),
        ("darwin", "arm64", ["onnxruntime"]),
        ("darwin", "x86_64", ["onnxruntime"]),
    ],
)
def test_each_platform_gets_one_onnxruntime(system, machine, expected):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    platform = {"sys_platform": system, "platform_machine": machine}
    assert [r.name for r in map(Requirement, listed) if r.marker and r.marker.evaluate(platform)] == expected


@pytest.mark.parametrize(
    ("driver", "machine", "extra"),
    [("580.65.06", "x86_64", "tensorrt"), (None, "x86_64", "rtx"), (None, "arm64", "")],
)
def test_the_extra_follows_the_driver(monkeypatch, capsys, driver, machine, extra):
    monkeypatch.setattr(choose_extra, "driver_version", lambda: driver)
    monkeypatch.setattr(choose_extra.platform, "system", lambda: "Linux")
    monkeypatch.setattr(choose_extra.platform, "machine", lambda: machine)
    choose_extra.main()
    assert capsys.readouterr().out.strip() == extra


def test_an_old_driver_gets_the_lines_to_use(monkeypatch):
    monkeypatch.setattr(choose_extra, "driver_version", lambda: "535.104.05")
    with pytest.raises(SystemExit, match=r"(?s)535\.104\.05.*tensorrt-cu12"):
        choose_extra.main()
