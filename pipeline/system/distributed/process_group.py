"""The ranks that train together. A team of one needs no process group, and takes the same calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, distributed, nn
from torch.distributed import FileStore  # type: ignore[attr-defined]

from pipeline.errors import PipeError, summarize
from pipeline.system.distributed.dist_info import DistInfo

T = TypeVar("T")

# The others wait while rank 0 hashes the data, which for ImageNet takes long.
_LONGEST_WAIT = timedelta(hours=6)


class ProcessGroup:
    def __init__(self, dist: DistInfo, device: torch.device, messages: Any = None) -> None:
        self.dist, self.device = dist, device
        self._messages = messages

    @property
    def is_alone(self) -> bool:
        return self.dist.world_size == 1

    def all_gather(self, mine: T) -> list[T]:
        if self.is_alone:
            return [mine]
        everyones: list[Any] = [None] * self.dist.world_size
        distributed.all_gather_object(everyones, mine, self._messages)
        return everyones

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work. Every rank gets its result, or its error."""
        if self.is_alone:
            return work()
        outcome: list[Any] = [None]
        if self.dist.is_rank0:
            try:
                outcome = [work()]
            except PipeError as error:
                outcome = [error]
        distributed.broadcast_object_list(outcome, 0, self._messages)
        if isinstance(outcome[0], PipeError):
            raise outcome[0]
        return cast(T, outcome[0])

    def all_reduce(self, mine: Tensor) -> list[float]:
        if not self.is_alone:
            distributed.all_reduce(mine)
        return mine.tolist()

    def broadcast_buffers(self, model: nn.Module) -> None:
        """Give every rank the batch-norm statistics of rank 0, whose model is the one that is saved."""
        if not self.is_alone:
            for buffer in model.buffers():
                dense = buffer.contiguous()
                distributed.broadcast(dense, 0)
                buffer.copy_(dense)


@contextmanager
def init_distributed(dist: DistInfo, device: torch.device) -> Iterator[ProcessGroup]:
    if dist.world_size == 1:
        yield ProcessGroup(dist, device)
        return
    backend = "nccl" if device.type == "cuda" and distributed.is_nccl_available() else "gloo"
    try:
        store = FileStore(dist.rendezvous_file, dist.world_size) if dist.rendezvous_file else None
        distributed.init_process_group(backend, store=store, rank=dist.rank, world_size=dist.world_size)
        messages = distributed.new_group(backend="gloo", timeout=_LONGEST_WAIT)
    except (RuntimeError, ValueError) as error:
        raise PipeError(
            f"The ranks could not reach each other ({summarize(error)}). Check torchrun's --rdzv-endpoint, "
            "and name the network with GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
        ) from error
    yield ProcessGroup(dist, device, messages)
    # Not after a failure: the others would then fail too, and their errors would bury the cause.
    distributed.destroy_process_group()
