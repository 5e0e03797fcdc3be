"""Which rows run, on machines of each kind."""

import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.engines import ort, pytorch
from pipeline.engines.base import RunConfig
from pipeline.engines.registry import unsupported_reason
from pipeline.engines.tensorrt import library as tensorrt_library
from pipeline.onnx_io import ort_session
from pipeline.results import migration
from pipeline.results.records import Row
from pipeline.system import devices, environment, installation
from stages.bench import selection
from stages.common.options import RunOptions


def describe(selected):
    config = selected.config
    name = f"{config.engine} {config.device} {config.precision}"
    if unsupported_reason(config):
        return f"{name}?"
    return f"{name}!" if selected.is_required else name


@pytest.fixture
def rows_on(monkeypatch):
    def rows(machine, everything=False, **named):
        gpus = (devices.Gpu("GPU", 1, "13.0", "8.6"),) if "nvidia" in machine else ()
        for module in (devices, installation, ort, pytorch, tensorrt_library):
            monkeypatch.setattr(module, "nvidia_gpus", lambda: gpus)
        packages = ["onnxruntime-directml" if "windows" in machine else "onnxruntime-gpu", "cuda-bindings"]
        if "bare" not in machine:
            packages.append("tensorrt")
        if "openvino" in machine:
            packages.append("openvino")
        monkeypatch.setattr(environment, "has_bf16", lambda: "bf16" in machine)
        monkeypatch.setattr(
            environment, "distribution_version", lambda name: "1" if name in packages else None
        )
        monkeypatch.setattr(installation, "cuda_of", lambda _: None if "windows" in machine else 13)
        monkeypatch.setattr(
            ort_session, "start_failure", lambda _: "no adapter" if "headless" in machine else None
        )
        with monkeypatch.context() as during:
            during.setattr(sys, "platform", "win32" if "windows" in machine else "linux")
            selected = selection.select_configs(RunOptions(**named), everything=everything)
        return ", ".join(map(describe, selected))

    return rows


# "!" marks a row that must run, and "?" one that makes no sense.
@pytest.mark.parametrize(
    ("machine", "named", "expected"),
    [
        ("plain", {}, "torch cpu fp32, ort cpu fp32, ort cpu int8"),
        ("openvino", {"precisions": ("int8",)}, "ort cpu int8, openvino cpu int8"),
        ("openvino", {"engines": ("openvino",)}, "openvino cpu fp32!, openvino cpu int8!"),
        (
            "openvino bf16",
            {"engines": ("openvino",)},
            "openvino cpu fp32!, openvino cpu bf16!, openvino cpu int8!",
        ),
        ("openvino nvidia", {"precisions": ("int8",)}, "trt cuda int8"),
        ("plain", {"precisions": ("bf16",)}, "torch cpu bf16!"),
        ("plain", {"engines": ("torch-compile",)}, "torch-compile cpu fp32!"),
        ("nvidia", {"precisions": ("tf32",)}, "torch cuda tf32!, ort cuda tf32!, trt cuda tf32!"),
        ("plain", {"precisions": ("tf32",)}, "torch cpu tf32?, ort cpu tf32?"),
        ("plain", {"engines": ("ort",), "devices": ("webgpu",)}, "ort webgpu fp32!, ort webgpu fp16!"),
        ("plain", {"streams": (2,)}, "ort cpu fp32, ort cpu int8"),
        ("headless windows", {}, "torch cpu fp32, ort cpu fp32, ort cpu int8"),
        (
            "windows nvidia",
            {},
            "torch cpu fp32, ort dml fp32, ort dml fp16, trt cuda fp32, trt cuda fp16, trt cuda int8",
        ),
        ("windows", {}, "torch cpu fp32, ort dml fp32, ort dml fp16"),
        (
            "nvidia",
            {},
            "torch cuda fp32, torch cuda fp16, ort cuda fp32, ort cuda fp16, "
            "trt cuda fp32, trt cuda fp16, trt cuda int8",
        ),
        ("nvidia", {"precisions": ("int8",)}, "trt cuda int8"),
        ("bare nvidia", {"precisions": ("int8",)}, "ort cpu int8!"),
        ("nvidia", {"devices": ("cpu",)}, "torch cpu fp32!, ort cpu fp32!, ort cpu int8!"),
        ("bare nvidia", {"devices": ("cuda",), "precisions": ("fp16",)}, "torch cuda fp16!, ort cuda fp16!"),
        ("plain", {"devices": ("cuda",), "precisions": ("int8",)}, "trt cuda int8!"),
        ("plain", {"devices": ("dml",), "precisions": ("fp32",)}, "ort dml fp32!"),
        ("plain", {"engines": ("torch", "ort"), "precisions": ("int8",)}, "torch cpu int8?, ort cpu int8!"),
        (
            "plain",
            {"engines": ("ort",), "devices": ("auto", "cpu"), "precisions": ("fp16",)},
            "ort cpu fp16!",
        ),
    ],
)
def test_rows(rows_on, machine, named, expected):
    assert rows_on(machine, **named) == expected


def test_all_lists_what_cannot_run_but_does_not_demand_it(rows_on):
    assert (
        rows_on("plain", everything=True, precisions=("int8",))
        == "ort cpu int8, ort dml int8, openvino cpu int8, trt cuda int8"
    )


@given(
    st.builds(
        RunConfig,
        st.sampled_from(["ort", "torch-compile"]),
        st.just(devices.Device("cuda", 1)),
        st.just("int8"),
        st.integers(1, 99),
        st.none() | st.integers(1, 99),
        st.integers(1, 9),
        st.sampled_from(["float32", "uint8"]),
        st.booleans(),
        st.just(False),
        st.just(False),
    )
)
def test_a_row_holds_its_configuration_and_an_old_row_gets_it_from_its_id(config):
    row = Row.of(config, "simd")
    assert replace(row, id="anything").config == config
    old = {name: getattr(row, name) for name in ("id", "engine", "device", "precision", "batch_size", "feed")}
    assert Row(**migration.upgrade_row(old)) == row
