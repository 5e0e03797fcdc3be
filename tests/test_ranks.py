"""Two gloo ranks on loopback."""

import os
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

from pipeline.bundle.manifest import WEIGHTS
from pipeline.bundle.store import Bundle
from pipeline.errors import BadInput
from stages.bench import evaluate
from stages.common.context import Context
from stages.common.inputs import Inputs
from stages.common.options import DataOptions, RunOptions
from stages.train import train
from tests.helpers import ROOT, Finished, choosing, interrupt, outcome, pipe

RUN = "train", "--epochs", "4", "--batch-size", "64", "--device", "cpu", "--log-every", "1"


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return pipe(*RUN, "--nproc", 2, "--json", cwd=tmp_path_factory.mktemp("ranks"))


def test_one_rank_prints_and_validation_counts_each_image_once(two_ranks):
    assert two_ranks.stderr.count("Epoch 1 of 4: 19 of 19, ") == 1
    bundle = Bundle(Path(two_ranks.json["bundle"]))
    assert list(bundle.path.parent.iterdir()) == [bundle.path]
    best = two_ranks.json["history"][bundle.manifest.training["best_epoch"] - 1]
    context = Context(bundle, Inputs(DataOptions(split="val", feeds=("pillow",))))
    (row,) = evaluate(context, RunOptions(("torch",), ("cpu",), ("fp32",))).result.rows
    assert (row.images, row.top1, row.loss) == (
        181,
        best["val_top1"],
        pytest.approx(best["val_loss"], abs=1e-5),
    )


def test_two_ranks_reach_the_weights_of_one(colours):
    """With statistics frozen, only the order of the sums differs."""
    options = choosing(colours, epochs=1, batch_size=8, accumulate=2, freeze_bn=True, lr=0.01)
    one, two = (train(replace(options, nproc=ranks)).path / WEIGHTS for ranks in (1, 2))
    torch.testing.assert_close(*map(safetensors.torch.load_file, (one, two)), atol=1e-5, rtol=0)


def torchrun(*arguments, cwd):
    with socket.create_server(("127.0.0.1", 0)) as free:
        rendezvous = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            *rendezvous,
            "-m",
            "stages",
            *arguments,
        ],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return Finished(0, done.stdout, done.stderr).json


@pytest.mark.slow
def test_torchrun_gives_what_nproc_does(two_ranks, tmp_path):
    assert outcome(torchrun(*RUN, "--json", cwd=tmp_path)["bundle"]) == outcome(two_ranks.json["bundle"])


@pytest.mark.slow
def test_eval_under_torchrun_counts_as_one_process_does(digits, tmp_path):
    (digits.path / "onnx/fp16.onnx").unlink()  # both ranks will want to make it
    arguments = (
        "eval",
        "--engine",
        "ort",
        "--device",
        "cpu",
        "--precision",
        "fp16,int8",
        "--batch-size",
        "50",
        "--json",
    )
    results = len(list(digits.path.glob("results/*.json")))
    shared = torchrun(*arguments, cwd=tmp_path)["rows"]
    alone = pipe(*arguments, cwd=tmp_path).json["rows"]
    assert [row["options"]["ranks"] for row in shared] == [2, 2]
    for key in ("id", "images", "top1", "top5", "balanced_top1", "loss", "top_labels"):
        assert [row[key] for row in shared] == [row[key] for row in alone]
    assert len(list(digits.path.glob("results/*.json"))) == results + 2


@pytest.mark.slow
def test_a_signal_to_the_launcher_saves_and_resumes_on_as_many_ranks(two_ranks, tmp_path):
    log = interrupt(
        *RUN, "--nproc", 2, cwd=tmp_path, after="Epoch 1 of 4: 3 of", sent=signal.SIGTERM, status=130
    )
    assert log.count("Stopped and saved") == 1
    resumed = pipe("train", "--resume", "--json", cwd=tmp_path).json["bundle"]
    assert outcome(resumed) == outcome(two_ranks.json["bundle"])


def test_a_fault_in_the_second_rank_is_reported_as_itself(colours, tmp_path):
    data = Path(colours.data).rename(tmp_path / "train")
    for number in range(2):
        (tmp_path / "val/red").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"val/red/{number}.png").write_bytes(
            (data / "red/0.png").read_bytes()[: None if not number else 40]
        )
    with pytest.raises(BadInput, match=r"1\.png"):
        train(replace(colours, data=str(tmp_path), nproc=2))
