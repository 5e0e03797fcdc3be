"""The ranks that train together. A team of one needs no process group, and takes the same calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, distributed, nn
from torch.distributed import FileStore  # type: ignore[attr-defined]

from pipeline.errors import PipeError, summarise
from pipeline.system.distributed.dist_info import Seat

T = TypeVar("T")

# The others wait while rank 0 hashes the data, which for ImageNet takes long.
_LONGEST_WAIT = timedelta(hours=6)


class Team:
    def __init__(self, seat: Seat, device: torch.device, messages: Any = None) -> None:
        self.seat, self.device = seat, device
        self._messages = messages

    @property
    def is_alone(self) -> bool:
        return self.seat.ranks == 1

    def gather(self, mine: T) -> list[T]:
        if self.is_alone:
            return [mine]
        everyones: list[Any] = [None] * self.seat.ranks
        distributed.all_gather_object(everyones, mine, self._messages)
        return everyones

    def lead(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work. Every rank gets its result, or its error."""
        if self.is_alone:
            return work()
        outcome: list[Any] = [None]
        if self.seat.leads:
            try:
                outcome = [work()]
            except PipeError as error:
                outcome = [error]
        distributed.broadcast_object_list(outcome, 0, self._messages)
        if isinstance(outcome[0], PipeError):
            raise outcome[0]
        return cast(T, outcome[0])

    def sum(self, mine: Tensor) -> list[float]:
        if not self.is_alone:
            distributed.all_reduce(mine)
        return mine.tolist()

    def share_buffers(self, model: nn.Module) -> None:
        """Give every rank the batch-norm statistics of rank 0, whose model is the one that is saved."""
        if not self.is_alone:
            for buffer in model.buffers():
                dense = buffer.contiguous()
                distributed.broadcast(dense, 0)
                buffer.copy_(dense)


@contextmanager
def joined(seat: Seat, device: torch.device) -> Iterator[Team]:
    if seat.ranks == 1:
        yield Team(seat, device)
        return
    backend = "nccl" if device.type == "cuda" and distributed.is_nccl_available() else "gloo"
    try:
        store = FileStore(seat.meeting_file, seat.ranks) if seat.meeting_file else None
        distributed.init_process_group(backend, store=store, rank=seat.rank, world_size=seat.ranks)
        messages = distributed.new_group(backend="gloo", timeout=_LONGEST_WAIT)
    except (RuntimeError, ValueError) as error:
        raise PipeError(
            f"The ranks could not reach each other ({summarise(error)}). Check torchrun's --rdzv-endpoint, "
            "and name the network with GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
        ) from error
    yield Team(seat, device, messages)
    # Not after a failure: the others would then fail too, and their errors would bury the cause.
    distributed.destroy_process_group()
