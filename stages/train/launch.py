"""Starts the ranks of one machine: this process alone, or a child for each."""

import socket
import tempfile
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, nullcontext
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pipeline import events
from pipeline.data.dataset import DatasetSplits
from pipeline.engines.pytorch import TorchEngine, torch_device
from pipeline.errors import BadInput, Stopped, UnexpectedError
from pipeline.system.distributed.dist_info import DistInfo, from_torchrun
from pipeline.system.worker import Worker
from stages.train.options import TrainOptions

if TYPE_CHECKING:
    from pipeline.system.distributed.process_group import ProcessGroup

T = TypeVar("T")
Task = Callable[[TrainOptions, DatasetSplits, "ProcessGroup"], T]
"""What each rank does. It is sent to them by pickle."""

_SECONDS_FOR_OTHER_ERRORS = 1


def anywhere(task: Task[T], options: TrainOptions) -> T | None:
    """In torchrun's seat, in which only rank 0 gets the result; or else in --nproc child processes."""
    if dist := from_torchrun():
        require_same_ranks(options, dist)
        result = _Rank(dist).work(task, options)
        return result if dist.is_rank0 else None
    ranks = options.nproc or 1
    TorchEngine.require(options.device_of(ranks - 1))
    return together(task, options, ranks)


def require_same_ranks(options: TrainOptions, dist: DistInfo) -> None:
    if options.nproc not in (None, dist.local_world_size):
        raise BadInput("torchrun has started the processes already. Leave out --nproc.")


def alone(task: Task[T], options: TrainOptions, data: DatasetSplits | None = None) -> T:
    return _Rank(DistInfo()).work(task, options, data)


def together(task: Task[T], options: TrainOptions, ranks: int) -> T:
    """This process only watches, so that one rank's failure ends the others and is reported once."""
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
    env = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback) if loopback else {}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(ranks) as pool, ExitStack() as stack:
        seats = [DistInfo(rank, ranks, rank, ranks, str(Path(folder, "ranks"))) for rank in range(ranks)]
        workers = [stack.enter_context(Worker(partial(_Rank, dist), env=env)) for dist in seats]
        calls = [
            pool.submit(copy_context().run, partial(worker.call, _Rank.work, task, options))
            for worker in workers
        ]
        try:
            outcome: T = _outcome(calls)
            return outcome
        except KeyboardInterrupt:
            for worker in workers:
                worker.ask_to_stop()
            wait(calls, return_when=FIRST_EXCEPTION)
            errors = (call.exception() for call in calls if call.done())
            if stopped := next((error for error in errors if isinstance(error, Stopped)), None):
                raise stopped from None
            raise


def _outcome(calls: list[Future[T]]) -> T:
    wait(calls, return_when=FIRST_EXCEPTION)
    done, _ = wait(calls, _SECONDS_FOR_OTHER_ERRORS)
    if errors := [error for call in calls if call in done and (error := call.exception())]:
        # A rank that loses a peer raises a RuntimeError, which says nothing of the cause.
        raise min(errors, key=lambda error: isinstance(error, UnexpectedError) and error.is_runtime_error)
    return calls[0].result()


class _Rank:
    def __init__(self, dist: DistInfo) -> None:
        self._dist = dist

    def work(self, task: Task[T], options: TrainOptions, data: DatasetSplits | None = None) -> T:
        from pipeline.system.distributed.process_group import init_distributed

        device = torch_device(options.device_of(self._dist.local_rank))
        with (
            init_distributed(self._dist, device) as team,
            nullcontext() if self._dist.is_rank0 else events.silenced(),
        ):
            return task(options, data or options.open_data(), team)
