"""Starts the ranks of one machine: this process alone, or a child for each."""

import socket
import tempfile
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, nullcontext
from contextvars import copy_context
from pathlib import Path

from pipeline import events
from pipeline.data import Data, open_data
from pipeline.engines.pytorch import torch_device
from pipeline.errors import Stopped
from pipeline.training.seat import Seat
from pipeline.worker import Worker
from stages.train.options import TrainOptions

_SECONDS_FOR_OTHER_ERRORS = 1


def alone(options: TrainOptions, data: Data) -> Path:
    return _Rank(Seat()).train(options, data)


def together(options: TrainOptions, ranks: int) -> Path:
    """This process only watches, so that one rank's failure ends the others and is reported once."""
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
    env = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback) if loopback else {}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(ranks) as pool, ExitStack() as stack:
        seats = [Seat(rank, ranks, rank, ranks, str(Path(folder, "ranks"))) for rank in range(ranks)]
        workers = [stack.enter_context(Worker(_Rank, seat, env=env)) for seat in seats]
        calls = [pool.submit(copy_context().run, worker.call, "train", options) for worker in workers]
        try:
            return _outcome(calls)
        except KeyboardInterrupt:
            for worker in workers:
                worker.ask_to_stop()
            wait(calls, return_when=FIRST_EXCEPTION)
            errors = (call.exception() for call in calls if call.done())
            if stopped := next((error for error in errors if isinstance(error, Stopped)), None):
                raise stopped from None
            raise


def _outcome(calls: list[Future[Path]]) -> Path:
    wait(calls, return_when=FIRST_EXCEPTION)
    done, _ = wait(calls, _SECONDS_FOR_OTHER_ERRORS)
    if errors := [error for call in calls if call in done and (error := call.exception())]:
        # A rank that loses a peer raises a RuntimeError, which says nothing of the cause.
        raise min(errors, key=lambda error: str(error).startswith("RuntimeError"))
    return calls[0].result()


class _Rank:
    def __init__(self, seat: Seat) -> None:
        self._seat = seat

    def train(self, options: TrainOptions, data: Data | None = None) -> Path:
        from pipeline.training.team import joined
        from stages.train import session

        device = torch_device(options.device_of(self._seat.local_rank))
        with joined(self._seat, device) as team, nullcontext() if self._seat.leads else events.silenced():
            return session.run(options, data or open_data(options.source, skip_bad=options.skip_bad), team)
