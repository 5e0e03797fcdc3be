"""Runs a function on every rank: in this process, in child processes, or as one of torchrun's."""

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
RankFunction = Callable[[TrainOptions, DatasetSplits, "ProcessGroup"], T]
"""What each rank runs. It must be picklable."""
Resolver = Callable[[TrainOptions], TrainOptions]

_SECONDS_TO_COLLECT_ERRORS = 1


def launch(
    function: RankFunction[T],
    options: TrainOptions,
    *,
    resolve: Resolver | None = None,
    isolate: bool = False,
) -> T | None:
    """Run `function` on every rank, and return rank 0's result. torchrun's other ranks return None.

    `resolve` completes the options first. It runs only once, on rank 0's machine, so other machines need no
    access to the bundle. With `isolate`, even a single rank gets a process of its own.
    """
    dist = from_torchrun()
    if dist is not None:
        if options.nproc not in (None, dist.local_world_size):
            raise BadInput("torchrun has started the processes already. Leave out --nproc.")
        result = _run_rank(dist, function, options, resolve)
        return result if dist.is_rank0 else None

    if resolve is not None:
        options = resolve(options)
    world_size = options.nproc or 1
    TorchEngine.require(options.device_of(world_size - 1))
    if world_size == 1 and not isolate:
        return _run_rank(DistInfo(), function, options)
    if world_size > 1:
        options.open_data()  # a download or a wrong path is dealt with once, before the ranks start
    return _spawn(function, options, world_size)


def _run_rank(
    dist: DistInfo, function: RankFunction[T], options: TrainOptions, resolve: Resolver | None = None
) -> T:
    with nullcontext() if dist.is_rank0 else events.silenced():
        # A single process reads the data first, so that a wrong path is reported before torch loads.
        data = options.open_data() if dist.world_size == 1 and resolve is None else None
        from pipeline.system.distributed.process_group import init_distributed

        device = torch_device(options.device_of(dist.local_rank))
        with init_distributed(dist, device) as group:
            if resolve is not None:
                options = group.run_on_rank0(partial(resolve, options))
            return function(options, data or options.open_data(), group)


def _spawn(function: RankFunction[T], options: TrainOptions, world_size: int) -> T:
    """Run each rank in a child process. One rank's failure ends the others, and is reported once."""
    env = _loopback_environment()
    with (
        tempfile.TemporaryDirectory() as folder,
        ThreadPoolExecutor(world_size) as pool,
        ExitStack() as stack,
    ):
        workers = []
        for rank in range(world_size):
            # A Worker builds one object in its process, and passes it as the first argument of each call.
            make_dist_info = partial(
                DistInfo,
                rank=rank,
                world_size=world_size,
                local_rank=rank,
                local_world_size=world_size,
                rendezvous_file=str(Path(folder, "rendezvous")),
            )
            workers.append(stack.enter_context(Worker(make_dist_info, env=env)))
        # A call blocks, so each has a thread. The copied context carries the event listeners into it.
        calls: list[Future[T]] = [
            pool.submit(copy_context().run, partial(worker.call, _run_rank, function, options))
            for worker in workers
        ]
        try:
            return _rank0_result(calls)
        except KeyboardInterrupt:
            stopped = _stop_ranks(workers, calls)
            if stopped is not None:
                raise stopped from None
            raise


def _loopback_environment() -> dict[str, str]:
    """Return the variables that keep the ranks' traffic on this machine."""
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}
    return {}


def _rank0_result(calls: list[Future[T]]) -> T:
    """Wait for the ranks. Return rank 0's result, or raise the error that best explains a failure."""
    wait(calls, return_when=FIRST_EXCEPTION)
    wait(calls, _SECONDS_TO_COLLECT_ERRORS)
    errors = _errors_so_far(calls)
    if errors:
        causes = [error for error in errors if not _may_be_lost_peer(error)]
        raise (causes or errors)[0]
    return calls[0].result()


def _may_be_lost_peer(error: BaseException) -> bool:
    """When one rank dies, torch raises a RuntimeError in the others, which says nothing of the cause."""
    return isinstance(error, UnexpectedError) and error.is_runtime_error


def _stop_ranks(workers: list[Worker[DistInfo]], calls: list[Future[T]]) -> Stopped | None:
    """Ask the ranks to save and stop. Returns their Stopped error, which says how to resume, if they did."""
    for worker in workers:
        worker.ask_to_stop()
    wait(calls, return_when=FIRST_EXCEPTION)
    return next((error for error in _errors_so_far(calls) if isinstance(error, Stopped)), None)


def _errors_so_far(calls: list[Future[T]]) -> list[BaseException]:
    errors = [call.exception() for call in calls if call.done()]
    return [error for error in errors if error is not None]
