"""Published models on real images give their published answers. The hub models are downloaded."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from pipeline.images.reading import find_images
from tests.helpers import needs_dali, needs_tensorrt, pipe

IMAGENET_STATISTICS = "--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225"


def right(row):
    return round(row["top1"] * row["images"])


@pytest.mark.parametrize(
    ("file", "arch", "running", "expected"),
    [
        ("resnet20-12fca82f.th", "cifar_resnet20", "--engine ort --precision fp32 --batch-size 333", 9173),
        pytest.param(
            "resnet20-12fca82f.th", "cifar_resnet20", "--batch-size 1,7,1000", 9173, marks=pytest.mark.slow
        ),
        pytest.param("resnet32-d509ac18.th", "cifar_resnet32", "", 9263, marks=pytest.mark.slow),
    ],
)
def test_cifar_checkpoints(real_data, tmp_path, file, arch, running, expected):
    pipe(
        "load", real_data / "models" / file, "--arch", arch, "--size", 32, *IMAGENET_STATISTICS, cwd=tmp_path
    )
    arguments = (
        "eval",
        "--data",
        real_data / "cifar-10-batches-py",
        *running.split(),
        "--device",
        "cpu",
        "--json",
    )
    rows = pipe(*arguments, cwd=tmp_path).json["rows"]
    # The published count is of fp32. A CPU that has bf16 adds a row, whose rounding moves a few labels.
    assert {right(row) for row in rows if row["precision"] == "fp32"} == {expected}
    assert all(row["verdict"] == "kept" for row in rows if row["precision"] != "fp32")
    assert {row["images"] for row in rows} == {10_000}


def assert_timms_top_five(name, predictions):
    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for prediction in predictions:
        with torch.no_grad():
            best = (
                model(transform(Image.open(prediction["image"]).convert("RGB"))[None])[0].softmax(0).topk(5)
            )
        assert [guess["index"] for guess in prediction["top"]] == best.indices.tolist()
        np.testing.assert_allclose(
            [guess["probability"] for guess in prediction["top"]], best.values, atol=1e-4
        )


@pytest.fixture(scope="module")
def resnet18(real_data, tmp_path_factory):
    return pipe("load", "timm/resnet18.a1_in1k", "--json", cwd=tmp_path_factory.mktemp("resnet18")).json[
        "bundle"
    ]


def test_predict_gives_timms_top_five(real_data, resnet18, tmp_path):
    images = find_images(real_data / "imagenet/train")[::30]
    predictions = pipe("predict", *images, "--bundle", resnet18, "--json", cwd=tmp_path).json["predictions"]
    assert [prediction["image"] for prediction in predictions] == images
    assert predictions[0]["top"][0]["label"] == "tench, Tinca tinca"
    assert_timms_top_five("resnet18.a1_in1k", predictions)


def test_synset_folders_are_matched_by_name(real_data, resnet18, tmp_path):
    running = "--engine", "ort", "--precision", "fp32", "--feed", "pillow", "--json"
    (row,) = pipe("eval", resnet18, "--data", real_data / "imagenet", *running, cwd=tmp_path).json["rows"]
    assert (right(row), row["images"]) == (529, 650)


@pytest.mark.slow
@needs_dali
def test_the_feeds_agree_on_resnet18s_labels(real_data, resnet18, tmp_path):
    running = "--engine", "ort", "--precision", "fp32", "--feed", "pillow,dali", "--json"
    pillow, dali = pipe(
        "eval", resnet18, "--data", real_data / "imagenet/train", *running, cwd=tmp_path
    ).json["rows"]
    assert np.mean(np.equal(pillow["top_labels"], dali["top_labels"])) >= 0.99


@pytest.mark.slow
def test_predict_passes_over_digits_for_resnet50(real_data, digits, tmp_path):
    done = pipe("predict", *find_images(real_data / "imagenet/train")[::10], "--json", cwd=tmp_path)
    assert "using timm/resnet50.a1_in1k" in done.stderr
    assert_timms_top_five("resnet50.a1_in1k", done.json["predictions"])


@pytest.mark.slow
@needs_dali
@needs_tensorrt
def test_resnet50_through_every_stage(real_data, tmp_path):
    arguments = "run", "timm/resnet50.a1_in1k", "--data", real_data / "imagenet", "--device", "cpu", "--json"
    document = pipe(*arguments, "--engine", "torch,ort", "--time-limit", 20, cwd=tmp_path).json
    torch_row, ort_row, int8_row = document["rows"][:3]
    assert right(torch_row) == right(ort_row) == pytest.approx(551, abs=3)
    assert (int8_row["precision"], int8_row["images"], document["tuning"]["precision"]) == (
        "int8",
        650,
        "int8",
    )
    assert (int8_row["top1"] >= 0.99 * torch_row["top1"], int8_row["agreement"] >= 0.97) == (True, True)
    pipe("build", cwd=tmp_path)
    assert len(list(tmp_path.glob("artifacts/*/engines/*.plan"))) == 3

    running = "--engine", "torch,ort", "--precision", "fp32", "--device", "cpu", "--feed", "pillow", "--json"
    assert list(map(right, pipe("eval", *running, cwd=tmp_path).json["rows"])) == pytest.approx(
        [551, 551], abs=1
    )
