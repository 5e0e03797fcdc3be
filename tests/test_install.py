import tomllib
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from pipeline.system import environment, installation
from pipeline.system.devices import Gpu
from scripts import choose_extra
from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("system", "machine", "expected"),
    [
        ("linux", "x86_64", ["onnxruntime-gpu", "nvidia-dali-cuda120"]),
        ("linux", "aarch64", ["onnxruntime-gpu", "nvidia-dali-cuda120"]),
        ("linux", "ppc64le", ["onnxruntime"]),
        ("win32", "AMD64", ["onnxruntime-directml"]),
        ("darwin", "arm64", ["onnxruntime"]),
        ("darwin", "x86_64", ["onnxruntime"]),
    ],
)
def test_each_platform_gets_one_onnxruntime(system, machine, expected):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    platform = {"sys_platform": system, "platform_machine": machine}
    assert [
        r.name
        for r in map(Requirement, listed)
        if r.name.startswith(("onnxruntime", "nvidia-dali")) and r.marker.evaluate(platform)
    ] == expected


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


@pytest.mark.parametrize(
    ("packages", "torch_cuda", "gpu", "expected"),
    [
        (["onnxruntime-gpu", "nvidia-dali-cuda120", "tensorrt-cu13"], 13, ("13.0", "8.6"), {}),
        (
            ["onnxruntime-gpu", "onnxruntime"],
            13,
            None,
            {"onnxruntime package": "then `pip install onnxruntime-gpu`"},
        ),
        (["nvidia-dali-cuda120", "nvidia-dali-cuda130"], 13, None, {"dali package": "overwrite one another"}),
        ([], 13, ("12.4", "8.6"), {"driver": "Update it to 580 or newer"}),
        (["tensorrt-cu13"], 12, ("12.4", "8.6"), {"driver": "tensorrt is built for CUDA 13"}),
        ([], 13, ("13.0", "7.0"), {"driver": "dropped GPUs as old as"}),
        ([], None, ("12.4", "8.6"), {"torch build": "whl/cu126"}),
        ([], None, ("13.0", "6.1"), {"torch build": "whl/cu126"}),
        ([], 13, ("12.8", "12.0"), {"driver": "to 580 or newer."}),
        ([], None, None, {}),
    ],
)
def test_doctor_names_what_stands_between_a_machine_and_its_gpu(
    monkeypatch, tmp_path, packages, torch_cuda, gpu, expected
):
    (tmp_path / "version.py").write_text(f"cuda: Optional[str] = {torch_cuda and f'{torch_cuda}.0'!r}\n")
    specs = {"torch": SimpleNamespace(origin=tmp_path / "__init__.py")}
    monkeypatch.setattr(installation.importlib.util, "find_spec", specs.get)
    monkeypatch.setattr(installation, "nvidia_gpus", lambda: [Gpu("GPU", 1, *gpu)] if gpu else [])
    monkeypatch.setattr(environment, "distribution_version", lambda name: "1" if name in packages else None)
    found = {name: fault for name, fault in installation.faults().items() if fault}
    assert found.keys() == expected.keys()
    assert all(expected[name] in found[name] for name in found)


def test_the_cuda_version_is_read_without_importing():
    import onnxruntime
    import torch

    for library, version in (
        ("torch", torch.version.cuda),
        ("onnxruntime", getattr(onnxruntime, "cuda_version", "")),
    ):
        assert installation.cuda_of(library) == (int(version.partition(".")[0]) if version else None)
