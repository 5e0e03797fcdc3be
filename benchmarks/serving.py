"""What ships against what was measured: a standalone pack and `pipe serve`, on the CPU and on loopback.

    python benchmarks/serving.py BUNDLE PHOTOS [--peers PYTHON]

The bundle is tuned first, if it is not yet. PYTHON has litserve, bentoml, openvino and pillow.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import cycle, islice, takewhile
from pathlib import Path

import numpy as np
from compression_speed import tuned_predict
from http_load import Reply, form_request, plain_request, send_all
from turns import PIPE, Command, Scoreboard, Stream

import pipe_classifier
from pipeline.bundle.store import Bundle
from pipeline.images.reading import find_images

_CLIENTS = 16
_PASSES = 100
_START_SECONDS = 90
_PEERS = Path(__file__).with_name("serving_peers")


class Server(Command):
    """Its command ends with the flag that takes the port. It is suspended between its turns."""

    def __init__(self, command: Sequence[object], probe: bytes) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        super().__init__([*command, self.port], stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + _START_SECONDS
        while not self._answers(probe):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.close()
                sys.exit(f"{command} did not start.")
            time.sleep(0.5)
        self.send("suspend")

    def turn(self, requests: Iterator[tuple[int, bytes]], clients: int) -> tuple[list[Reply], float]:
        """Return the replies, and the seconds that all of them took."""
        self.send("resume")
        started = time.perf_counter()
        replies = send_all(self.port, requests, clients)
        seconds = time.perf_counter() - started
        self.send("suspend")
        return replies, seconds

    def _answers(self, probe: bytes) -> bool:
        with suppress(OSError, EOFError):
            return send_all(self.port, iter([(0, probe)]), 1)[0].status == 200
        return False


def _for_seconds(requests: list[bytes], seconds: float) -> Iterator[tuple[int, bytes]]:
    deadline = time.perf_counter() + seconds
    return takewhile(lambda _: time.perf_counter() < deadline, cycle(enumerate(requests)))


def _race(
    streams: dict[str, Stream], servers: dict[str, Server], requests: list[bytes], options: argparse.Namespace
) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
    """Return each contender's images per second, and each server's p99 in milliseconds, by round."""
    rates: dict[str, list[float]] = {name: [] for name in (*streams, *servers)}
    tails: dict[str, list[float]] = {name: [] for name in servers}
    expected: dict[int, int] = {}
    for server in servers.values():  # each worker compiles for every batch size that it meets
        server.turn(_for_seconds(requests, options.seconds), _CLIENTS)
    for _ in range(options.rounds):
        for name, stream in streams.items():
            rates[name].append(stream.images_per_s(options.seconds))
        for name, server in servers.items():
            replies, seconds = server.turn(_for_seconds(requests, options.seconds), _CLIENTS)
            answered = [reply for reply in replies if reply.status == 200]
            agreeing = [
                expected.setdefault(reply.key, reply.top_index) == reply.top_index for reply in answered
            ]
            if (
                len(answered) < len(replies) or np.mean(agreeing) < 0.9
            ):  # the peers' resize rounds differently
                sys.exit(f"{name} refused requests, or gave other labels.")
            rates[name].append(len(answered) / seconds)
            tails[name].append(1000 * float(np.percentile([reply.seconds for reply in answered], 99)))
    return rates, tails


def _added_latency_ms(server: Server, bundle: Bundle, photos: list[bytes]) -> float:
    """Return the median of what HTTP adds to one image's time, with each image run both ways in turn."""
    server.send("resume")
    with pipe_classifier.Classifier.open(bundle.path, tuned=True) as classifier:
        classifier.predict(photos[0])
        local_seconds = []

        def alternating() -> Iterator[tuple[int, bytes]]:
            for key, photo in islice(cycle(enumerate(photos)), 200):
                started = time.perf_counter()
                classifier.predict(photo)
                local_seconds.append(time.perf_counter() - started)
                yield key, plain_request(photo)

        replies = send_all(server.port, alternating(), 1)
    added = [reply.seconds - local for reply, local in zip(replies, local_seconds, strict=True)]
    print(f"  Classifier.predict takes {1000 * statistics.median(local_seconds):.1f} ms at the median.")
    return 1000 * statistics.median(added)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--peers", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=6, help="of each turn")
    options = parser.parse_args()

    bundle = Bundle(options.bundle)
    photos = [Path(path).read_bytes() for path in find_images(options.photos)]
    requests = list(map(form_request, photos))
    predict = tuned_predict(bundle, options.photos)
    board = Scoreboard()
    with tempfile.TemporaryDirectory() as work, ExitStack() as stack:
        pack = pipe_classifier.pack_model(bundle.path, out=Path(work, "pack")).path
        os.environ |= {"PEER_PACK": str(pack), "BENTOML_DO_NOT_TRACK": "True", "BENTOML_HOME": work}
        script = [sys.executable, pack / "predict.py", *[options.photos] * _PASSES, "--top", 1]
        streams = {
            name: stack.enter_context(closing(Stream(command)))
            for name, command in (("predict", predict), ("pack", script))
        }
        commands: dict[str, list[object]] = {"serve": [*PIPE, "serve", bundle.path, "--port"]}
        if options.peers:
            commands["LitServe"] = [options.peers, _PEERS / "with_litserve.py"]
            bentoml = [options.peers, "-m", "bentoml", "serve", "with_bentoml:Classifier"]
            commands["BentoML"] = [*bentoml, "--working-dir", _PEERS, "--host", "127.0.0.1", "--port"]
        servers = {
            name: stack.enter_context(closing(Server(command, requests[0])))
            for name, command in commands.items()
        }
        rates, tails = _race(streams, servers, requests, options)
        board.ratio("the pack on a folder, over pipe predict", rates["pack"], rates["predict"], least=0.95)
        board.ratio("16 clients, over pipe predict", rates["serve"], rates["predict"], least=0.8)
        for peer in list(servers)[1:]:
            board.ratio(f"16 clients, images/s: {peer}", rates["serve"], rates[peer], least=1.3)
            board.ratio(f"16 clients, p99 in ms: {peer}", tails["serve"], tails[peer], most=1)
        added_ms = _added_latency_ms(servers["serve"], bundle, photos)
        board.ratio("one client, ms added to Classifier.predict", [added_ms], [2], most=1)
    sys.exit(1 if board.missed else 0)


if __name__ == "__main__":
    main()
