"""Trains with each regularizer in turn, and compares its test top-1 with that of the defaults.

    python benchmarks/regularizers.py DATA [--arch NAME] [--size 96] [--epochs 8] [--seeds 2]

DATA needs a test split. Without --arch, the default model is fine-tuned.
"""

import argparse
import statistics
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import pipe_classifier
from pipeline.images.augmentation import CUTMIX, MIXUP, RANDAUGMENT


def train_and_test(keywords: dict[str, Any]) -> tuple[float, dict[str, Any]]:
    """Return the test top-1, and the settings that the run chose."""
    with tempfile.TemporaryDirectory() as folder:
        bundle = pipe_classifier.train_model(out=Path(folder, "bundle"), **keywords)
        assert bundle is not None
        result = pipe_classifier.evaluate(
            bundle, engine="torch", precision="fp32", threads=keywords["threads"]
        )
        settings = tomllib.loads((bundle / "train.toml").read_text("utf-8"))
    (row,) = result.rows
    assert row.top1 is not None
    return row.top1, settings


def variants(defaults: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each adds one thing to the defaults."""
    changes: dict[str, dict[str, Any]] = {
        name: {"augment": [*defaults["augment"], name], "settle_epochs": defaults["settle-epochs"]}
        for name in (MIXUP, CUTMIX, RANDAUGMENT)
    }
    changes["ema"] = {"ema": True}
    if "pretrained" in defaults:
        changes["layer decay 0.75"] = {"layer_decay": 0.75}
    return changes


def report(name: str, top1: list[float], baseline: list[float]) -> None:
    gain = 100 * (statistics.mean(top1) - statistics.mean(baseline))
    print(f"{name:18} {gain:+5.1f} points   {'  '.join(f'{value:.1%}' for value in top1)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--arch")
    parser.add_argument("--size", type=int)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seeds", type=int, default=2)
    common = vars(parser.parse_args())
    seeds = range(common.pop("seeds"))

    runs = [train_and_test(common | {"seed": seed}) for seed in seeds]
    baseline = [top1 for top1, _ in runs]
    report("defaults", baseline, baseline)
    for name, changes in variants(runs[0][1]).items():
        report(name, [train_and_test(common | changes | {"seed": seed})[0] for seed in seeds], baseline)


if __name__ == "__main__":
    main()
