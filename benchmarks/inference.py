"""pipe beside timm, ONNX Runtime's quantiser, and OpenVINO with NNCF, on the CPU.

    python benchmarks/inference.py IMAGENET [--model NAME...] [--only RACE...] [--work FOLDER]

IMAGENET has train/, full-size photos for calibration and timing, and val/, the test set.
Run it with nothing else busy. It exits 1 if a target is missed. Ratios are medians and quartiles of rounds.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import loops
import numpy as np
import peers
from compression_speed import tuned_predict
from turns import PIPE, Scoreboard, cost_of, race_loops, race_streams

from pipeline.bundle.store import Bundle
from pipeline.engines.base import RunConfig
from pipeline.images.reading import find_images
from pipeline.measure.budget import AccuracyEstimator
from pipeline.results import tuning
from pipeline.results.records import Row
from pipeline.system import environment
from pipeline.system.devices import CPU
from pipeline.system.worker import Worker

HERE = Path(__file__).parent
TIMES_TIMM = {"resnet18.a1_in1k": 4, "resnet50.a1_in1k": 5}
COMPRESSION_GAINS = {"resnet50.a1_in1k": (1.5, 1.8)}
TIMM_SCRIPT = """
import sys, timm, torch
from PIL import Image
model = timm.create_model(sys.argv[1], pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_data_config(model.pretrained_cfg))
with torch.inference_mode():
    print(model(transform(Image.open(sys.argv[2]).convert("RGB"))[None])[0].softmax(0).topk(5))
"""


def pipe(*arguments: object) -> Any:
    command = [*PIPE, *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return json.loads(done.stdout)


@dataclass
class Races:
    model: str
    data: Path
    work: Path
    rounds: int
    board: Scoreboard

    def __post_init__(self) -> None:
        self.photos = self.data / "train"
        self.bundle = self.work / "bundle"
        self.int8 = self.bundle / "onnx/int8-cpu.onnx"
        pipe("load", f"timm/{self.model}", "--data", self.data, "--out", self.bundle)
        if not (self.work / peers.ORT_INT8).exists():
            with Worker(loops.Chores) as chores:
                chores.call(loops.Chores.make_files, self.model, self.work, self.photos)
        self.tunings = {}
        for objective in tuning.OBJECTIVES:
            bundle = Bundle(self.bundle)
            if not any(
                t.objective == objective and tuning.is_current(bundle, t) for t in tuning.stored(bundle)
            ):
                pipe("tune", self.bundle, "--objective", objective, "--device", "cpu", "--split", "train")
        for tuned in tuning.stored(Bundle(self.bundle)):
            self.tunings[tuned.objective] = tuned
            print(f"  tuned for {tuned.objective}: {Row.of(tuned.config, tuned.feed).id}")

    def throughput(self) -> None:
        ours = tuned_predict(Bundle(self.bundle), self.photos)
        names = "openvino-queue", "openvino", "ort", "timm"
        rates = race_streams({"pipe": ours} | {name: self._peer(name) for name in names}, self.rounds, 3)
        for name, least in zip(names, (1.2, 1.2, 2.2, TIMES_TIMM.get(self.model, 0)), strict=True):
            self.board.ratio(f"files to labels, images/s: {name}", rates["pipe"], rates[name], least)

    def compression(self) -> None:
        """A cascade that needs no training. Its speed depends on the images, so these are the test set's."""
        out = self.work / "compressed"
        if not out.exists():
            pipe("compress", self.bundle, "--data", self.data, "--method", "cascade", "--out", out)
        if not out.exists():
            print("  `pipe compress` recommends the original")
        test_set = self.data / "val"
        commands = {
            "compressed": tuned_predict(Bundle(out if out.exists() else self.bundle), test_set),
            "its own tuned int8": tuned_predict(Bundle(self.bundle), test_set),
            "openvino-queue": self._peer("openvino-queue", test_set),
        }
        rates = race_streams(commands, self.rounds, 6)
        ours = rates.pop("compressed")
        for name, least in zip(rates, COMPRESSION_GAINS.get(self.model, (0, 0)), strict=True):
            self.board.ratio(f"compressed, images/s: {name}", ours, rates[name], least)

    def latency(self) -> None:
        tuned = self.tunings[tuning.LATENCY]
        ours = loops.BenchRow, self.bundle, self.photos, tuned.config, self.bundle / tuned.file
        theirs = {n: (loops.Peer, n, self.model, self.work, self.photos) for n in ("openvino", "ort", "timm")}
        times = race_loops({"pipe": ours, **theirs}, 4 * self.rounds)
        fastest = min(theirs, key=lambda name: statistics.median(times[name]))
        self.board.ratio(f"latency at batch 1, ms: {fastest}", times["pipe"], times[fastest], most=1)

    def overhead(self) -> None:
        for engine, size in (("ort", 1), ("ort", 8), ("openvino", 1), ("openvino", 8)):
            ours = loops.BenchRow, self.bundle, self.photos, RunConfig(engine, CPU, "int8", size), self.int8
            bare = loops.Bare, engine, self.int8, size, self.model, self.photos
            times = race_loops({"pipe": ours, "bare": bare}, 3 * self.rounds)
            self.board.ratio(
                f"{engine} at batch {size}, ms: a bare loop", times["pipe"], times["bare"], 0.97, 1.03
            )

    def fidelity(self) -> None:
        files = [self.work / peers.FP32, self.int8, self.work / peers.NNCF]
        with Worker(loops.Chores) as chores:
            exact, *rounded = chores.call(loops.Chores.logits, files, self.model, self.data / "val")
        ours, theirs = map(AccuracyEstimator(exact), rounded)
        changed = [round((1 - estimate.agreement) * estimate.images) for estimate in (ours, theirs)]
        self.board.ratio("labels that int8 changes: NNCF", changed[:1], changed[1:], most=0.75)
        self.board.ratio("divergence from fp32: NNCF", [ours.divergence], [theirs.divergence], most=1)
        bare = {str(path): (loops.Bare, "openvino", path, 1, self.model, self.photos) for path in files[1:]}
        times, peer_times = race_loops(bare, 6 * self.rounds).values()
        self.board.ratio("the int8 file in OpenVINO, ms: NNCF's", times, peer_times, most=1)

    def feeds(self) -> None:
        ours = {n: [sys.executable, HERE / "loops.py", n, self.bundle, self.photos] for n in ("simd", "dali")}
        rates = race_streams({**ours, "dataloader": self._peer("dataloader")}, self.rounds, 2)
        for name in ours:
            self.board.ratio(
                f"the {name} feed, images/s: a DataLoader", rates[name], rates["dataloader"], 1.4
            )

    def cold_start(self) -> None:
        image = find_images(self.photos)[0]
        commands: Any = (
            [*PIPE, "predict", image, "--bundle", self.bundle],
            [sys.executable, "-c", TIMM_SCRIPT, self.model, image],
        )
        costs = np.array([[cost_of(command) for command in commands] for _ in range(self.rounds + 1)])
        # Without the first round, which warms up, and indexed by command, then seconds or MB, then round.
        ours, theirs = costs[1:].transpose(1, 2, 0)
        self.board.ratio("one image from a cold start, s: a timm script", ours[0], theirs[0], most=1 / 6)
        self.board.ratio("the same, peak MB", ours[1], theirs[1], most=0.4)

    def memory(self) -> None:
        peaks = []
        for copies in (10, 1):
            with tempfile.TemporaryDirectory() as folder:
                for number, image in enumerate(map(Path, find_images(self.data / "val")[::2] * copies)):
                    link = Path(folder, image.parent.name, f"{number}{image.suffix}")
                    link.parent.mkdir(exist_ok=True)
                    link.symlink_to(image)
                running = "--engine", "ort", "--device", "cpu", "--precision", "int8"
                peaks.append(cost_of([*PIPE, "eval", self.bundle, "--data", folder, *running])[1])
        self.board.ratio("eval on ten times the images, peak MB: itself", peaks[:1], peaks[1:], most=1.1)

    def limit(self) -> None:
        """Compare the engines' rate of multiply-adds with a large matrix product's, the machine's limit."""
        multiply_adds = pipe("summary", self.bundle)["multiply_adds"]
        tuned = self.tunings[tuning.THROUGHPUT]
        for config, file in (
            (RunConfig("ort", CPU, "fp32", 4), "onnx/fp32.onnx"),
            (tuned.config, tuned.file),
        ):
            row = loops.BenchRow, self.bundle, self.photos, config, self.bundle / file
            times = race_loops({"row": row, "product": [loops.Product]}, 2 * self.rounds)
            work = multiply_adds * config.batch_size * config.streams
            ours = [work / ms / 1e6 for ms in times["row"]]
            product = [loops.Product.SIDE**3 / ms / 1e6 for ms in times["product"]]
            self.board.ratio(f"{config}, GMAC/s: an fp32 product", ours, product)

    def _peer(self, name: str, folder: Path | None = None) -> list[object]:
        return [sys.executable, HERE / "peers.py", name, self.model, self.work, folder or self.photos]


RACES = (
    "throughput",
    "compression",
    "latency",
    "overhead",
    "fidelity",
    "feeds",
    "cold_start",
    "memory",
    "limit",
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", nargs="+", default=list(TIMES_TIMM), help="timm's names")
    parser.add_argument("--only", nargs="+", choices=RACES, default=RACES)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--work", type=Path, help="keep the models here, and reuse them in later runs")
    arguments = parser.parse_args()
    board = Scoreboard()

    print(f"{environment.cpu_name()} ({', '.join(environment.cpu_features())}), {peers.THREADS} threads")
    with tempfile.TemporaryDirectory() as temporary:
        for model in arguments.model:
            print(model, flush=True)
            work = (arguments.work or Path(temporary)).resolve() / model
            races = Races(model, arguments.data.resolve(), work, arguments.rounds, board)
            for name in arguments.only:
                getattr(races, name)()
    return int(bool(board.missed))


if __name__ == "__main__":
    sys.exit(main())
