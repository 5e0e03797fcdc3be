"""Plants wrong labels and copies in a copy of a data set, and counts how many `pipe audit` finds.

    python benchmarks/audit.py DATA [--size 112] [--limit N]

DATA is a folder of class folders, or has splits of them. 2% of the labels are changed, and the wrong labels
are compared with cleanlab's findings from the same features, which needs `pip install cleanlab`.
"""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from cleanlab import filter as cleanlab_filter
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

import pipe_classifier
from pipeline.audit import labels
from pipeline.data.sources import open_data
from pipeline.images.reading import read_image

COPIES_OF_EACH_KIND = 40
KINDS = ("resized", "recompressed", "cropped to 95%", "cropped to 90%", "cropped to 80%")


def save_copy(source: Path, kind: str, random: np.random.Generator) -> Path:
    image = read_image(str(source))
    if kind == "resized":
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BICUBIC)
    if kind.startswith("cropped"):
        kept = int(kind[-3:-1]) / 100
        left, top = random.random(2) * (1 - kept)
        box = np.array([left, top, left + kept, top + kept]) * [*image.size, *image.size]
        image = image.crop(tuple(box.round().tolist()))
    path = source.with_name(f"copy-{source.stem}.jpg")
    image.save(path, quality=30 if kind == "recompressed" else 85)
    return path


def plant(source: str, limit: int | None, root: Path) -> tuple[set[str], dict[str, list[set[str]]]]:
    """Return the images with wrong labels, and for each kind of copy, the pairs."""
    random = np.random.default_rng(0)
    data = open_data(source)
    files = []
    for split in data.readers:
        images = data.split(split).sample(limit)
        assert images.paths is not None
        assert images.targets is not None
        files += [
            (path, images.classes[target]) for path, target in zip(images.paths, images.targets, strict=True)
        ]
    classes = sorted({label for _, label in files})
    shuffled = random.permutation(len(files))
    relabelled = set(shuffled[: round(0.02 * len(files))].tolist())

    paths = []
    for index, (path, label) in enumerate(files):
        if index in relabelled:
            label = random.choice([other for other in classes if other != label])
        paths.append(root / label / f"{index}-{Path(path).name}")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, paths[-1])
    originals = (paths[index] for index in shuffled[::-1])
    pairs: dict[str, list[set[str]]] = {kind: [] for kind in KINDS}
    for kind in KINDS * COPIES_OF_EACH_KIND:
        original = next(originals)
        pairs[kind].append({str(original), str(save_copy(original, kind, random))})
    return {str(paths[index]) for index in relabelled}, pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--size", type=int)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--save", type=Path, help="keep the audit's files under this name")
    options = parser.parse_args()

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(labels, "suspects", wraps=labels.suspects) as spy,
    ):
        root = Path(folder, "data").resolve()
        wrong, pairs = plant(options.data, options.limit, root)
        started = time.process_time()
        audit = pipe_classifier.audit_data(
            root, size=options.size, save=options.save or Path(folder, "a.csv")
        )
        print(f"{audit['images']:,} images in {time.process_time() - started:.0f} s of CPU time")
        paths = open_data(str(root)).first_of().paths or []

    first = round(0.04 * audit["images"])
    ours = len(wrong.intersection(suspect["image"] for suspect in audit["suspected_labels"][:first]))
    features, targets, _ = spy.call_args.args
    model = LogisticRegression(C=0.01, max_iter=300)
    probabilities = cross_val_predict(model, features.numpy(), targets, cv=5, method="predict_proba")
    issues = cleanlab_filter.find_label_issues(
        targets, probabilities, return_indices_ranked_by="self_confidence", n_jobs=1
    )
    theirs = len(wrong.intersection(paths[index] for index in issues[:first]))
    print(
        f"Of {len(wrong)} wrong labels, the first {first} listed have {ours}, and cleanlab's have {theirs}."
    )
    print(f"pipe lists {len(audit['suspected_labels'])} in all, and cleanlab {len(issues)}.")

    groups = [set(group["images"]) for group in audit["duplicates"]]
    for kind, planted in pairs.items():
        print(f"{kind}: {sum(any(pair <= group for group in groups) for pair in planted)} of {len(planted)}")
    others = [group for group in audit["duplicates"] if not any("copy-" in name for name in group["images"])]
    print(f"Other groups: {len(others)}, of which {sum(group['exact'] for group in others)} are exact.")
    sys.exit(0 if ours >= max(theirs, 0.9 * len(wrong)) else 1)


if __name__ == "__main__":
    main()
