"""Images with several labels: lists, splits, and every command of the chain."""

import csv
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx
import pyarrow
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from sklearn import metrics
from torch import nn

import pipe_classifier as pc
from pipeline.bundle import splits
from pipeline.bundle.compression import Compression
from pipeline.bundle.store import Bundle
from pipeline.convert import cascade_graph
from pipeline.data import holdout
from pipeline.data.column_choice import ColumnChoice
from pipeline.data.dataset import Dataset
from pipeline.data.sources import open_data
from pipeline.measure.tagging import sigmoid
from pipeline.onnx_io.ort_session import open_session
from pipeline.results import verdict
from pipeline.tasks.multi_label import MultiLabelTask
from pipeline.tasks.registry import prediction_task
from tests.helpers import opened, outcome, pipe
from tests.servers import pipe_serve

TAGS = ("blue", "deep green", "red")
CHANNELS = (2, 1, 0)
FP32 = {"engine": "ort", "device": "cpu", "precision": "fp32"}


def tagged_images(folder, count):
    """Noisy squares, in which each tag brightens one channel. Returns each file's tags."""
    random = np.random.default_rng(0)
    tags_of = {}
    for number in range(count):
        has_tag = random.random(3) < (0.5, 0.35, 0.15)
        colour = np.zeros(3)
        colour[list(CHANNELS)] = 80 + 70 * has_tag + random.normal(0, 16, 3)
        pixels = (colour + random.integers(-20, 20, (16, 16, 3))).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
        tags_of[f"{number}.png"] = [tag for tag, is_present in zip(TAGS, has_tag, strict=True) if is_present]
    return tags_of


def one_hot(tags_of, order=TAGS):
    lines = [",".join([name, *(str(int(tag in tags)) for tag in order)]) for name, tags in tags_of.items()]
    return "\n".join([f"file,{','.join(order)}", *lines])


def in_cells(join):
    return lambda tags_of: "\n".join(
        ["file,labels", *(f"{name},{join(tags)}" for name, tags in tags_of.items())]
    )


def row_for_each_tag(tags_of):
    rows = sorted((tag, name) for name, tags in tags_of.items() for tag in tags or [""])
    return "\n".join(["image,tag", *(f"{name},{tag}" for tag, name in rows)])


FORMS = {
    "columns": one_hot,
    "columns in another order": lambda tags_of: one_hot(tags_of, TAGS[::-1]),
    "bars": in_cells("|".join),
    "quoted commas": in_cells(lambda tags: f'"{", ".join(tags)}"'),
    "unquoted commas": in_cells(",".join),
    "python lists": in_cells(lambda tags: f'"{tags}"'),
    "rows": row_for_each_tag,
}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagged")
    return folder, tagged_images(folder, 900)


def listed(pictures, tmp_path, text):
    (tmp_path / "images").symlink_to(pictures[0])
    (tmp_path / "list.csv").write_text(text)
    return str(tmp_path / "list.csv")


def tags_by_name(images):
    return {
        Path(path).name: sorted(images.classes[tag] for tag in np.flatnonzero(row))
        for path, row in zip(images.paths, images.targets, strict=True)
    }


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_list_gives_the_same_tags_and_splits(pictures, tmp_path, notes, form):
    _, tags_of = pictures
    data = open_data(listed(pictures, tmp_path, FORMS[form](tags_of)))
    assert tags_by_name(data.first_of()) == tags_of
    assert "as multi-label data, with 3 tags" in notes[-1]
    validation = splits.for_training(data).validation
    (tmp_path / "list.csv").write_text(one_hot(tags_of))
    assert tags_by_name(validation) == tags_by_name(splits.for_training(open_data(data.source)).validation)


def test_a_tag_whose_column_is_blank_for_hundreds_of_lines_is_kept(pictures, tmp_path):
    rarest_last = dict(sorted(pictures[1].items(), key=lambda item: "red" in item[1]))
    source = listed(pictures, tmp_path, one_hot(rarest_last).replace(",0", ","))
    assert tags_by_name(open_data(source).first_of()) == pictures[1]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["[1, 0, 1]", "[0, 0, 0]", "[0, 1, 0]"], ["0+2", "", "1"]),
        (["[0 1 3]", "[2]", "[]"], ["0+1+3", "2", ""]),
        (["[np.str_('a'), np.str_('b')]", "nan", "a"], ["a+b", "", "a"]),
        (["a,b", "b,c", "a;c", "a", "b", "c"], ["a+b", "b+c", "a+c", "a", "b", "c"]),
        (["sand dune + sun", "sun", "sand dune"], ["sand dune+sun", "sun", "sand dune"]),
        (["car", "police car", "truck", "fire truck"], ["car", "police car", "truck", "fire truck"]),
    ],
)
def test_cells_are_split_into_their_tags_and_no_further(pictures, tmp_path, cells, expected):
    lines = [f'{number}.png,"{cell}"' for number, cell in enumerate(cells)]
    source = listed(pictures, tmp_path, "\n".join(["file,label", *lines]))
    images = open_data(source, ColumnChoice(multi_label=True)).first_of()
    assert list(map("+".join, tags_by_name(images).values())) == expected


def test_a_small_split_is_read_with_the_training_lists_tags(pictures, tmp_path):
    listed(pictures, tmp_path, "file,label\n0.png,a b\n1.png,a\n2.png,b\n3.png,c")
    (tmp_path / "list.csv").rename(tmp_path / "train.csv")
    (tmp_path / "val.csv").write_text("file,label\n4.png,a c")
    assert tags_by_name(open_data(str(tmp_path)).split("val")) == {"4.png": ["a", "c"]}


def test_a_stray_second_label_gets_a_warning(pictures, tmp_path, notes):
    tags_of = {f"{number}.png": TAGS[: 1 + (number == 7)] for number in range(50)}
    open_data(listed(pictures, tmp_path, one_hot(tags_of)))
    assert "Only 1 of the 50 images" in notes[0]


def test_parquet_keeps_its_tags_names_and_its_untagged_images(pictures, tmp_path):
    folder, tags_of = pictures
    tags_of = dict(list(tags_of.items())[:30])
    table = pyarrow.table(
        {
            "image": [{"bytes": (folder / name).read_bytes(), "path": name} for name in tags_of],
            "labels": [list(map(TAGS.index, tags)) for tags in tags_of.values()],
        }
    )
    features = {"labels": {"_type": "Sequence", "feature": {"_type": "ClassLabel", "names": TAGS}}}
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    parquet.write_table(table, tmp_path / "train.parquet")
    assert tags_by_name(open_data(str(tmp_path / "train.parquet")).first_of()) == tags_of


def test_the_flag_settles_what_a_list_leaves_open(pictures, tmp_path):
    source = listed(pictures, tmp_path, "file,label\n0.png,red\n1.png,\n2.png,blue\n2.png,red\n")
    with pytest.raises(pc.BadInput, match="add --multi-label"):
        open_data(source).first_of()
    expected = {"0.png": ["red"], "1.png": [], "2.png": ["blue", "red"]}
    assert tags_by_name(open_data(source, ColumnChoice(multi_label=True)).first_of()) == expected
    Path(source).write_text("0.png,red\n1.png\n2.png,blue,red\n")
    assert tags_by_name(open_data(source, ColumnChoice(multi_label=True)).first_of()) == expected
    Path(source).write_text("file,label\n0.png,a|b\n1.png,a\n2.png,b\n")
    assert open_data(source, ColumnChoice(multi_label=False)).first_of().classes == ("a", "a|b", "b")


@pytest.mark.parametrize("has_groups", [False, True])
def test_splits_keep_a_rare_tag_on_every_side_and_each_group_whole(has_groups):
    random = np.random.default_rng(0)
    targets = (random.random((600, 6)) < [0.6, 0.3, 0.1, 0, 0, 0]).astype(np.uint8)
    targets[[0, 100, 200], 3] = targets[[0, 100, 300, 400], 4] = targets[[0, 200, 500], 5] = 1
    groups = (np.arange(600) // 4).astype(str) if has_groups else None
    images = Dataset("", "all", [f"{n}.png" for n in range(600)], targets, tuple("abcdef"), groups=groups)
    is_validation, is_test = holdout.choose(images, needs_test_set=True)
    sides = is_validation + 2 * is_test
    assert all(targets[sides == side].any(axis=0).all() for side in range(3))
    assert (is_validation.mean(), is_test.mean()) == pytest.approx((0.1, 0.2), abs=0.03)
    assert not has_groups or (np.ptp(sides.reshape(-1, 4), axis=1) == 0).all()


TRAINING = {"arch": "cifar_resnet8", "size": 16, "epochs": 4, "augment": "none", "device": "cpu"}


@pytest.fixture(scope="module")
def trained(pictures, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    path = pc.train_model(
        data=listed(pictures, folder, one_hot(pictures[1])), out=folder / "tags", **TRAINING
    )
    pc.export_onnx(path, precision=["fp32", "int8"])
    return path


@pytest.fixture
def bundle(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Bundle(shutil.copytree(trained, tmp_path / "artifacts/tags"))


def test_the_bundle_has_its_best_epochs_thresholds_in_a_format_of_its_own(bundle):
    manifest = bundle.manifest
    history = manifest.training["history"]
    best = max(reversed(history), key=lambda epoch: round(epoch["val_map"], 12))
    assert (manifest.format, manifest.labels.names, manifest.tag_thresholds) == (
        5,
        TAGS,
        best["tag_thresholds"],
    )
    assert (best["val_map"] > 0.95, best["val_top1"], manifest.training["settings"]["balance"]) == (
        True,
        None,
        True,
    )
    for name in ("onnx/fp32.onnx", "weights.safetensors"):
        copy = shutil.copy(bundle.path / name, ".") if name.endswith("onnx") else bundle.path / name
        assert Bundle(pc.load_model(copy)).manifest.tag_thresholds == manifest.tag_thresholds


def test_resuming_a_finished_run_keeps_the_thresholds_chosen_since(bundle, tmp_path):
    copy = Bundle(shutil.copytree(bundle.path, tmp_path / "copy"))
    chosen = [0.25] * len(copy.manifest.tag_thresholds)
    copy.update(tag_thresholds=chosen)
    pc.train_model(out=copy.path, resume=True)
    assert Bundle(copy.path).manifest.tag_thresholds == chosen


def test_a_run_with_mixed_images_resumes_exactly(bundle):
    how = TRAINING | {
        "data": bundle.manifest.data,
        "limit": 200,
        "augment": "mixup,cutmix",
        "schedule": "step",
        "step_every": 5,
    }
    whole = pc.train_model(out="whole", **how | {"epochs": 2})
    pc.train_model(out="parts", **how | {"epochs": 1})
    assert outcome(pc.train_model(out="parts", resume=True, epochs=2))[:2] == outcome(whole)[:2]


def test_a_rare_tag_counts_for_more(bundle):
    targets = np.array([[1, 0, 0]] * 16 + [[0, 1, 1]] * 4 + [[0, 1, 0]] * 12, np.uint8)
    task = MultiLabelTask.for_training(bundle.manifest, label_smoothing=0, balanced_on=targets)
    losses = task.image_losses(torch.zeros(3, 3), torch.eye(3)) / np.log(2)
    assert losses.tolist() == pytest.approx([3, 3, 4])


def test_a_frozen_backbone_gets_a_head_for_the_tags(bundle):
    path = pc.train_model(
        data=bundle.manifest.data, pretrained=str(bundle.path), freeze="all", device="cpu", out="head"
    )
    (epoch,) = Bundle(path).manifest.training["history"]
    assert (epoch["val_map"] > 0.95, epoch["tag_thresholds"]) == (True, Bundle(path).manifest.tag_thresholds)


def test_the_rows_have_scikit_learns_measures_of_what_predict_gives(bundle, pictures, tmp_path, browser):
    flags = ("--engine", "ort,torch", "--device", "cpu", "--precision", "fp32,int8", "--feed", "pillow")
    document = pipe("eval", *flags, "--json", cwd=tmp_path).json
    reference, *others = sorted(document["rows"], key=lambda row: row["id"] != document["reference"])
    paths = document["data"]["paths"]
    truth = [[tag in pictures[1][Path(path).name] for tag in TAGS] for path in paths]
    classifier = pc.Classifier.open(bundle.path, **FP32)
    given = [[tag in answer.labels for tag in TAGS] for answer in classifier.predict(paths)]
    assert reference["top1"] is None
    assert reference["map"] == pytest.approx(metrics.average_precision_score(truth, classifier.logits(paths)))
    assert reference["f1"] == pytest.approx(metrics.f1_score(truth, given, average="macro"))
    assert [tag["recall"] for tag in reference["classes"]] == pytest.approx(
        metrics.recall_score(truth, given, average=None)
    )
    for row in (row for row in others if row["status"] == "ok"):
        low, high = row["comparison"]["interval"]
        assert low < row["comparison"]["map_change"] == pytest.approx(row["map"] - reference["map"])
        assert (high > 0, row["verdict"] != "lost", "mAP" in row["verdict_reason"]) == (True, True, True)

    pipe("report", "--save", "report.html", cwd=tmp_path)
    text = opened(browser, tmp_path / "report.html", 390).inner_text("body")
    assert ("Average precision per tag" in text, "top-1" in text) == (True, False)
    explanation = pipe("explain", "--precision", "int8", "--device", "cpu", "--json", cwd=tmp_path).json[
        "explanation"
    ]
    assert all(step["map"] > 0.9 and step["top1"] is None for step in explanation["steps"])


def test_one_named_column_scores_that_tag(bundle):
    (row,) = pc.evaluate(bundle.path, data=bundle.manifest.data, label_column="red", **FP32).rows
    assert [tag["label"] for tag in row.classes if tag["images"]] == ["red"]
    assert row.map > 0.9


def test_a_row_that_ruins_one_tag_is_lost_and_fails_the_gate(bundle, tmp_path):
    result = pc.evaluate(bundle.path, engine=["torch", "ort"], device="cpu", precision="fp32")
    base = tmp_path / "base.json"
    base.write_text(json.dumps(result.to_json()))
    row = next(row for row in result.rows if row.engine == "ort")
    row.logits = [[blue, green, -red] for blue, green, red in row.logits]
    verdict.compare_with_reference(result)
    assert (row.verdict, "average precision of tag 'red' falls" in row.verdict_reason) == ("lost", True)
    (tmp_path / "new.json").write_text(json.dumps(result.to_json()))
    pipe("compare", base, base, cwd=tmp_path)
    assert "Its mAP fell" in pipe("compare", base, "new.json", "--json", cwd=tmp_path, status=1).json["error"]


def test_predict_a_pack_and_the_server_give_the_same_labels(bundle, pictures, tmp_path):
    folder, tags_of = pictures
    paths = [folder / name for name in list(tags_of)[:30]]
    records = pipe("predict", *paths, "--bundle", "tags", "--device", "cpu", "--json", cwd=tmp_path).json[
        "predictions"
    ]
    labels = [record["labels"] for record in records]
    assert (
        np.mean([sorted(given) == tags_of[path.name] for given, path in zip(labels, paths, strict=True)])
        > 0.8
    )
    assert {0, 1, 2} <= set(map(len, labels))
    pipe("predict", *paths, "--bundle", "tags", "--device", "cpu", "--save", "tags.csv", cwd=tmp_path)
    assert [row["labels"] for row in csv.DictReader(Path("tags.csv").read_text().splitlines())] == list(
        map("|".join, labels)
    )

    pack = pc.pack_model(bundle.path, **FP32).path
    assert "a sigmoid to each" in (pack / "README.md").read_text()
    assert [
        top[0]["labels"] for top in runpy.run_path(pack / "predict.py")["Classifier"]().predict(paths)
    ] == labels
    with pipe_serve(pack, cwd=tmp_path) as server:
        assert [
            server.client.post("/predict", content=path.read_bytes()).json()["labels"] for path in paths
        ] == labels


def test_a_cascade_passes_on_the_images_near_a_threshold_in_the_runtime_and_in_one_graph(bundle, pictures):
    paths = [pictures[0] / name for name in list(pictures[1])[:40]]
    expected = pc.Classifier.open(bundle.path, **FP32).logits(paths)
    cheap = Bundle(pc.train_model(data=bundle.manifest.data, out="cheap", **TRAINING | {"epochs": 1}))
    cheap_logits = pc.Classifier.open(cheap.path, **FP32).logits(paths)
    margins = prediction_task(cheap.manifest).margins(cheap_logits)
    min_margin = float(np.median(margins))
    expected = np.where((margins < min_margin)[:, None], expected, cheap_logits)
    shutil.copytree(bundle.path, cheap.path / "original")
    digest = bundle.hashes("weights.safetensors")["weights.safetensors"]
    cheap.update(
        compression=Compression("student+cascade", "a copy", digest, 0.99, "fp32", min_margin, 0.5, True)
    )
    np.testing.assert_allclose(pc.Classifier.open(cheap.path, **FP32).logits(paths), expected, atol=1e-4)

    models = (onnx.load(stage.path / "onnx/fp32.onnx") for stage in (cheap, bundle))
    graph = cascade_graph.joined(
        *models, min_margin, has_features=False, tag_thresholds=cheap.manifest.tag_thresholds
    )
    images = bundle.preprocess.normalize(np.stack([Image.open(path) for path in paths]))
    np.testing.assert_allclose(
        open_session(graph.SerializeToString()).run(None, {"images": images})[0], expected, atol=1e-4
    )
    with pytest.raises(pc.BadInput, match="these are fixed"):
        pc.fit_threshold(cheap.path)


def channel_means(*ending):
    linear = nn.Linear(3, 3)
    with torch.no_grad():
        linear.weight.copy_(20 * torch.eye(3)[list(CHANNELS)])
        linear.bias.fill_(-5)  # far from the best thresholds
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear, *ending).eval()


LOADING = {"size": 16, "mean": 0, "std": 1, "labels": list(TAGS)}


@pytest.mark.parametrize("as_onnx", [False, True])
def test_a_loaded_model_keeps_its_sigmoids(pictures, tmp_path, monkeypatch, as_onnx):
    monkeypatch.chdir(tmp_path)
    source = model = channel_means(nn.Sigmoid())
    if as_onnx:
        source = "model.onnx"
        torch.onnx.export(model, (torch.zeros(2, 3, 16, 16),), source, dynamic_shapes=({0: "batch"},))
    pixels = np.asarray(Image.open(pictures[0] / "0.png"))
    expected = model(torch.tensor(pixels).permute(2, 0, 1)[None] / 255)[0].tolist()
    (answer,) = pc.Classifier.open(pc.load_model(source, **LOADING), **FP32).predict(pixels)
    assert [
        guess.probability for guess in sorted(answer.top, key=lambda guess: guess.index)
    ] == pytest.approx(expected, abs=1e-5)
    (answer,) = pc.Classifier.open(pc.load_model(source, multi_label=False, **LOADING), **FP32).predict(
        pixels
    )
    assert (sum(guess.probability for guess in answer.top), answer.labels) == (pytest.approx(1), None)


def test_raw_logits_need_the_flag_and_get_their_thresholds_from_validation_images(bundle, tmp_path):
    data = bundle.manifest.data
    with pytest.raises(pc.BadInput, match="load it again with --multi-label"):
        pc.evaluate(pc.load_model(channel_means(), **LOADING), data=data, **FP32)
    with pytest.raises(pc.BadInput, match="ends in a softmax"):
        pc.load_model(channel_means(nn.Softmax(1)), multi_label=True, **LOADING)
    path = pc.load_model(channel_means(), multi_label=True, data=data, **LOADING)
    with pytest.raises(pc.BadInput, match="--min-accuracy applies only to a model that gives each image one"):
        pc.fit_threshold(path, min_accuracy=0.9)
    found = pipe("threshold", path, "--json", cwd=tmp_path).json
    assert found["earlier_f1"] < 0.7 < 0.9 < found["f1"]
    assert Bundle(path).manifest.tag_thresholds == pytest.approx(
        sigmoid(np.full(3, 20 * 115 / 255 - 5)), abs=0.03
    )


def test_an_audit_says_that_it_finds_only_duplicates(bundle, tmp_path):
    done = pipe("audit", "--data", bundle.manifest.data, "--pretrained", "none", "--limit", 50, cwd=tmp_path)
    assert "needs one label for each image" in done.stderr
