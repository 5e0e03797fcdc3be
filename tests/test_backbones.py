"""`--pretrained` with backbones of every kind, and a frozen head."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import pipe_classifier
from pipeline.bundle import image_lists
from pipeline.bundle.architecture import PATCHVAE
from pipeline.bundle.store import Bundle
from pipeline.errors import BadInput, CheckFailed, Stopped
from pipeline.models import blocks, heads, weights
from pipeline.models.capture import surgery, tracing
from pipeline.models.graph_classifier import HEAD_KEYS, ProgramClassifier
from pipeline.models.zoo import registry, transformers_backbone
from pipeline.system.distributed.dist_info import DistInfo
from pipeline.system.distributed.process_group import ProcessGroup
from pipeline.training import linear_probe, onnx_classifier
from pipeline.training.logistic_regression import Examples, Solver
from pipeline.training.loop import LabelledFeed, Trainer
from pipeline.training.settings import TrainSettings
from stages.summary.options import SummaryOptions
from stages.summary.stage import summary
from stages.train import TrainOptions, training_setup
from tests.helpers import COLOURS, colour_folders, outcome, pipe
from tests.onnx_models import classifier

OWN_CLASS = """
from torch import nn

class Net(nn.Module):
    def __init__(self, outputs=7):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 12, 3), nn.BatchNorm2d(12), nn.ReLU(inplace=True))
        self.last = nn.Linear(12, outputs) if outputs else nn.Identity()

    def forward(self, images):
        return self.last(self.body(images).mean((2, 3)))
"""
ODD_CLASSES = """
import torch
from torch import nn

class Flat(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(192, 9), nn.ReLU(), nn.Linear(9, 4))

    def forward(self, images):
        return super().forward(images.reshape(-1, 192))

class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 4), nn.Linear(4, 4)
        self.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf]))

    def forward(self, images):
        return self.last((self.first(images.mean((2, 3))) + self.mask).softmax(1))
"""
TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    start_in(tmp_path, monkeypatch)


def start_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    colour_folders(tmp_path / "data/train", 12)
    colour_folders(tmp_path / "data/val", 8, seed=1)
    Path("net.py").write_text(OWN_CLASS)
    torch.manual_seed(0)


def saved_by_transformers(kind):
    """A folder as `save_pretrained` writes it, with a tiny model of random weights."""
    transformers = pytest.importorskip("transformers")
    patches = {"image_size": 32, "patch_size": 8}
    stages = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    windows = {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2}
    makers = {
        "dinov2": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**TINY, **patches)),
        "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**TINY, **patches)),
        "resnet": lambda: transformers.ResNetForImageClassification(transformers.ResNetConfig(**stages)),
        "swin": lambda: transformers.SwinModel(transformers.SwinConfig(**windows)),
        "clip": lambda: transformers.CLIPModel(
            transformers.CLIPConfig(text_config=TINY | {"vocab_size": 99}, vision_config=TINY | patches)
        ),
    }
    makers[kind]().save_pretrained(kind)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(kind)
    return kind


def own_class(outputs=7):
    """The keywords that name the user's class, with a checkpoint for it."""
    namespace = {}
    exec(OWN_CLASS, namespace)
    torch.save(namespace["Net"](outputs).state_dict(), "net.pth")
    return {"weights": "net.pth", "model_arg": {"outputs": outputs}, "size": 16}


def odd_class(name):
    Path("odd.py").write_text(ODD_CLASSES)
    namespace = {}
    exec(ODD_CLASSES, namespace)
    torch.save(namespace[name]().state_dict(), "odd.pth")
    return {"pretrained": f"odd.py:{name}", "weights": "odd.pth", "size": 8}


def train(**keywords):
    return Bundle(pipe_classifier.train_model(data="data", device="cpu", threads=1, **keywords))


def history(bundle):
    return bundle.manifest.training["history"]


@pytest.mark.parametrize("kind", ["dinov2", "vit", "resnet", "swin", "clip"])
def test_a_transformers_backbone_takes_another_size_and_gets_a_head(kind):
    bundle = train(pretrained=saved_by_transformers(kind), size=48)
    (fitted,) = history(bundle)
    assert (fitted["epoch"], fitted["val_top1"], bundle.preprocess.size) == (0, 1, (48, 48))

    # The stored graph needs no transformers, and computes what the library's model does.
    images = torch.randn(3, 3, 48, 48)
    backbone, _ = transformers_backbone.load(kind)
    model = weights.restore(bundle)
    head = [model.state_dict()[key] for key in HEAD_KEYS]
    expected = torch.nn.functional.linear(backbone(images), *head)
    torch.testing.assert_close(model(images), expected, rtol=1e-3, atol=1e-3)


def test_a_head_on_a_transformer_exports_and_quantizes_with_its_positions_resampled_once():
    bundle = train(pretrained=saved_by_transformers("dinov2"), size=16)
    program = weights.program_in((bundle.path / "weights.safetensors").read_bytes())
    assert not [step for step in program.steps if "upsample" in step["op"]]
    result = pipe_classifier.evaluate(bundle.path, engine="ort", device="cpu", precision=["fp32", "int8"])
    assert [row.top1 for row in result.rows] == [1, 1]


def test_frozen_features_are_computed_once(monkeypatch):
    seen = []
    head_inputs = linear_probe.head_inputs
    monkeypatch.setattr(
        linear_probe, "head_inputs", lambda *args: seen.append(args[-1]) or head_inputs(*args)
    )
    monkeypatch.setattr(Trainer, "rest_of_epoch", lambda *_: pytest.fail("It took a step."))
    parent = pipe_classifier.load_model("net.py:Net", **own_class())
    train(pretrained=parent, freeze="all")
    assert seen == [2 * 36, 24]  # a set this small is also seen flipped


@pytest.mark.parametrize("outputs", [7, 1, 0])
def test_the_users_class_loses_its_head_if_it_has_one(outputs):
    bundle = train(pretrained="net.py:Net", **own_class(outputs))
    state = weights.restore(bundle).state_dict()
    assert state["new_head.weight"].shape == (3, 12)
    assert "last.weight" not in state
    assert history(bundle)[0]["val_top1"] == 1


def test_a_graph_is_fine_tuned_above_its_frozen_blocks():
    source = saved_by_transformers("vit")
    before = weights.restore(train(pretrained=source)).state_dict()
    after = weights.restore(train(pretrained=source, freeze=2, epochs=1, lr=0.01)).state_dict()
    changed = [key for key in before if not torch.equal(before[key], after[key])]
    assert any(".1." in key for key in changed)
    assert not any("embeddings" in key or ".0." in key for key in changed)

    backbone, preprocess = transformers_backbone.load(source)
    model = ProgramClassifier(transformers_backbone.capture(source, backbone, preprocess), (3, 32, 32), 3)
    assert max(blocks.block_numbers(model, HEAD_KEYS).values()) == 3


@pytest.mark.parametrize("steps_before_stop", [2, 6])
def test_a_graph_resumes_exactly(monkeypatch, steps_before_stop):
    flags = {"pretrained": "net.py:Net", "epochs": 3, **own_class()}
    whole = train(**flags, out="whole")
    steps = iter(range(1, 99))
    rest_of_epoch = Trainer.rest_of_epoch
    with monkeypatch.context() as during:
        during.setattr(
            Trainer,
            "rest_of_epoch",
            lambda *args: (next(steps) == steps_before_stop for _ in rest_of_epoch(*args)),
        )
        with pytest.raises(Stopped):
            train(**flags, out="stopped")
    pipe_classifier.train_model(out="stopped", resume=True)
    assert outcome("stopped") == outcome(whole.path)


def test_an_onnx_model_gets_a_new_head_twice_over():
    parent = pipe_classifier.load_model(classifier("m.onnx", layout="NHWC"))
    first = train(pretrained=parent)
    assert first.manifest.architecture.is_onnx
    assert first.manifest.training["settings"]["precision"] == "fp32"
    colours = COLOURS | {"yellow": (220, 220, 30)}
    colour_folders(Path("more"), 20, classes=colours)
    second = pipe_classifier.train_model(data="more", pretrained=first.path, device="cpu")
    result = pipe_classifier.evaluate(second, engine="ort", device="cpu", precision=["fp32", "int8"])
    assert [row.top1 for row in result.rows] == [1, 1]
    with pytest.raises(BadInput, match="only a new head"):
        train(pretrained=parent, freeze=1)
    with pytest.raises(BadInput, match="Leave out --size"):
        train(pretrained=parent, size=99)


def test_a_fitted_head_repeats_from_its_config_and_can_go_on_to_epochs(tmp_path):
    parent = train(arch="cifar_resnet8", epochs=1)
    bundle = train(pretrained=parent.path, freeze="all")
    repeated = pipe("train", "--config", bundle.path / "train.toml", "--out", "again", "--json", cwd=tmp_path)
    assert [epoch["val_loss"] for epoch in repeated.json["history"]] == [history(bundle)[0]["val_loss"]]
    pipe_classifier.train_model(out=bundle.path, resume=True, epochs=2)
    assert [epoch["epoch"] for epoch in history(Bundle(bundle.path))] == [0, 1, 2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"arch": "cifar_resnet8", "epochs": 0}, "--epochs 0 fits only a head"),
        ({"max_latency": 5}, "--max-latency applies only to --pretrained auto"),
        ({"weights": "net.pth"}, "--weights applies only to --pretrained my_net.py:Net"),
        ({"pretrained": "auto", "backbones": "a@big"}, "After the @ comes a size"),
        ({"pretrained": "auto", "backbones": "no.toml"}, "no.toml does not exist"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, message):
    with pytest.raises(BadInput, match=message):
        train(**flags)


def test_the_penalty_is_chosen_on_validation():
    def chosen(signal):
        targets = torch.arange(300) % 3
        features = torch.randn(300, 100) + signal * torch.eye(3, 100)[targets]
        examples = Examples(features, targets, torch.ones(300))
        is_training = torch.arange(300) < 200
        return Solver(examples.select(is_training), 3).fit_best(examples.select(~is_training)).penalty

    assert chosen(signal=0) >= 100
    assert chosen(signal=10) <= 1


def test_logistic_regression_equals_scikit_learns():
    from sklearn.linear_model import LogisticRegression

    targets = torch.arange(90) % 3
    features = torch.randn(90, 5) + torch.eye(3, 5)[targets]
    features = (features - features.mean(0)) / (features - features.mean(0)).square().mean().sqrt()
    fit = Solver(Examples(features, targets, torch.ones(90)), 3).fit(2.0)
    expected = LogisticRegression(C=1 / 4, tol=1e-8).fit(features.numpy(), targets.numpy())
    np.testing.assert_allclose(fit.weight, expected.coef_, atol=2e-3)


def test_a_last_layer_with_a_computed_weight_is_the_head():
    last = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(9, 4))
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 9), last).eval()
    backbone = surgery.without_head(tracing.capture(model, (3, 8, 8))).module()
    images = torch.rand(2, 3, 8, 8)
    assert torch.allclose(backbone(images), model[:2](images), atol=1e-5)


def test_register_tokens_are_not_patches():
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2WithRegistersConfig(image_size=28, patch_size=14, **TINY)
    model = transformers.Dinov2WithRegistersModel(config).eval()
    images = torch.rand(2, 3, 28, 28)
    features = transformers_backbone._PooledFeatures(model, has_trained_pooler=True)(images)
    assert torch.allclose(features[:, 16:], model(images).last_hidden_state[:, -4:].mean(1))


def test_large_classes_fill_the_sample_that_small_ones_leave():
    feed = LabelledFeed(None, np.repeat([0, 1, 2], [900, 30, 5]), (8, 8))
    sample = linear_probe._sample_images(feed, TrainSettings(), 500)
    assert np.bincount(feed.targets[sample.indices]).tolist() == [465, 30, 5]


def test_settings_with_no_effect_are_named_and_not_stored(caplog):
    source = saved_by_transformers("resnet")
    bundle = train(pretrained=source, epochs=0, lr=0.5, augment=["cutout"])
    assert "these have no effect: --lr." in caplog.text
    assert "cutout is drawn once" in caplog.text
    assert "lr =" not in (bundle.path / "train.toml").read_text()
    train(pretrained=source, epochs=1, freeze_bn=False)
    assert "--no-freeze-bn has no effect" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50"]
)
def test_a_hub_backbone_learns_ten_classes_and_exports(name, real_data):
    data = real_data / "tiny-imagenet"
    bundle = pipe_classifier.train_model(
        data=data, pretrained=f"hf/{name}", size=112, limit=100, device="cpu"
    )
    assert history(Bundle(bundle))[0]["val_top1"] > 0.6
    artifacts = pipe_classifier.export_onnx(bundle, precision=["fp32", "fp16"])
    assert [artifact.precision for artifact in artifacts] == ["fp32", "fp16"]


def test_a_size_that_a_graph_would_fold_into_the_batch_is_refused():
    parent = train(**odd_class("Flat"))
    with pytest.raises(BadInput, match="cannot take --size 16"):
        train(pretrained=parent.path, size=16)


@pytest.mark.parametrize("flags", [{}, {"epochs": 1, "ema": True}])
def test_a_mask_of_infinities_is_no_divergence(flags):
    bundle = train(**odd_class("Masked"), **flags)
    assert weights.restore(bundle).state_dict()["mask"].tolist() == [0, 0, 0, -np.inf]


@pytest.mark.parametrize("flags", [{}, {"epochs": 1}])
def test_features_that_overflow_are_explained(flags):
    with pytest.raises(CheckFailed, match="features are NaN or infinite"):
        train(**odd_class("Flat"), std=1e-30, **flags)


@pytest.mark.parametrize(
    ("name", "is_linear"),
    [
        ("cifar_resnet8", True),
        ("timm/dla46_c", True),  # a 1 x 1 convolution
        ("timm/deit_tiny_distilled_patch16_224", True),  # the mean of two heads
        ("torchvision/squeezenet1_1", False),
        (PATCHVAE, False),  # its hidden layers are new too
    ],
)
def test_a_head_is_linear_if_nothing_else_is_new_or_follows_it(name, is_linear):
    architecture = registry.configure(registry.describe(name, 10)[0], (32, 32), {})
    assert heads.is_linear(registry.build(architecture), architecture, (32, 32)) == is_linear


def test_a_head_that_is_not_linear_takes_epochs():
    architecture, _ = registry.describe("squeezenet1_1", 10)
    torch.save(registry.build(architecture).state_dict(), "squeeze.pth")
    flags = {"data": "data", "pretrained": "squeeze.pth", "arch": "squeezenet1_1", "device": "cpu"}
    options = TrainOptions(**flags, given_settings={"freeze": "all"})
    group = ProcessGroup(DistInfo(), torch.device("cpu"))
    assert training_setup.prepare(options, options.open_data(), group).settings.epochs == 20
    with pytest.raises(BadInput, match="it needs epochs"):
        pipe_classifier.train_model(**flags, epochs=0)


def test_an_onnx_backbone_runs_on_the_threads_given(monkeypatch):
    threads = []
    run_batches = onnx_classifier.run_batches

    def recording(session, batches):
        threads.append(session.get_session_options().intra_op_num_threads)
        return run_batches(session, batches)

    monkeypatch.setattr(onnx_classifier, "run_batches", recording)
    pipe_classifier.train_model(data="data", pretrained=classifier("m.onnx"), device="cpu", threads=3)
    assert threads[-1] == 3


def test_a_bundles_weights_in_the_users_class_bring_its_images_and_preprocessing():
    parent = train(arch="cifar_resnet8", epochs=1, size=16, mean=0.25)
    Path("same.py").write_text(
        "from pipeline.models.zoo import registry\n"
        "def make(): return registry.build(registry.describe('cifar_resnet8', 3)[0])\n"
    )
    child = train(pretrained="same.py:make", weights=parent.path / "weights.safetensors")
    assert len(image_lists.recorded(child, image_lists.INHERITED)) == 36
    assert child.preprocess == parent.preprocess


def test_a_copy_of_a_bundles_onnx_model_brings_its_preprocessing():
    parent = Bundle(pipe_classifier.load_model(classifier("m.onnx"), mean=0.25))
    shutil.copy(parent.path / "model.onnx", "copy.onnx")
    assert train(pretrained="copy.onnx").preprocess == parent.preprocess


def test_a_resumed_run_keeps_its_weights_and_its_search():
    own = odd_class("Flat")
    parent = train(**own, out="own")
    search = {"pretrained": "auto", "backbones": parent.path, "max_latency": 1000}
    train(**search, out="searched")
    for out, first_command, changes in [
        ("own", own, {"weights": "other.pth"}),
        ("searched", search, {"backbones": "timm/resnet18"}),
        ("searched", search, {"max_latency": 0.5}),
    ]:
        train(**first_command, out=out, resume=True)
        with pytest.raises(BadInput, match="cannot change in a resumed run"):
            train(**first_command | changes, out=out, resume=True)


@pytest.mark.parametrize(
    ("kind", "expected"), [("vit", [1, *[2] * 6, *[3] * 6, None]), ("resnet", [1, *[2] * 3, *[3] * 4, None])]
)
def test_the_summary_of_a_graph_numbers_the_blocks_that_freeze_counts(kind, expected):
    # Trained, since the exporter merges equal biases, by which the layers are named.
    bundle = train(pretrained=saved_by_transformers(kind), epochs=1)
    assert [layer.block for layer in summary(str(bundle.path), SummaryOptions()).layers] == expected


def test_a_saved_folder_with_no_image_processor_is_not_blamed_on_the_network():
    source = saved_by_transformers("resnet")
    Path(source, "preprocessor_config.json").unlink()
    with pytest.raises(BadInput, match="Save its image processor there too"):
        train(pretrained=source)


def test_a_live_module_with_layer_decay_is_not_called_random(notes):
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 9), torch.nn.Linear(9, 3))
    pipe_classifier.train_model(module, data="data", size=8, epochs=1, layer_decay=0.5, device="cpu")
    (note,) = [note for note in notes if note.startswith("Each block")]
    assert "--pretrained" not in note


def test_transformers_does_not_warn_of_the_head_that_is_left_off(caplog):
    transformers_backbone.load(saved_by_transformers("vit"))
    assert "classifier.weight" not in caplog.text
