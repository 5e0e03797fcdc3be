"""`pipe eval` under torchrun: each rank scores a share of the batches, and rank 0 reports them all."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from pipeline import events
from pipeline.engines.base import RunConfig
from pipeline.errors import BadInput, PipeError
from pipeline.system import environment
from pipeline.system.devices import Device, only_visible
from pipeline.system.distributed.dist_info import DistInfo, from_torchrun

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    dist: DistInfo = field(default_factory=DistInfo)
    gather: Callable[[Any], list[Any]] = lambda mine: [mine]

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank does the work, and gets all the results, or else the first error."""
        mine: T | PipeError
        try:
            mine = work()
        except PipeError as error:
            mine = error
        for outcome in (outcomes := self.gather(mine)):
            if isinstance(outcome, PipeError):
                raise outcome
        return outcomes

    def require_same(self, what: str, mine: object, remedy: str) -> None:
        everyones = self.gather(mine)
        for rank in (rank for rank, theirs in enumerate(everyones) if theirs != everyones[0]):
            raise BadInput(f"Rank {rank} has other {what} than rank 0. {remedy}")

    def share_of(self, config: RunConfig) -> RunConfig:
        """Ranks on one machine divide its cores."""
        threads = max(environment.default_threads() // self.dist.local_world_size, config.streams)
        return (
            replace(config, threads=config.threads or threads) if self.dist.local_world_size > 1 else config
        )


ALONE = Ranks()


@contextmanager
def joined() -> Iterator[Ranks]:
    """Enter it before anything looks for a GPU: each rank then sees its own as the only one."""
    dist = from_torchrun()
    if dist is None or dist.world_size == 1:
        yield ALONE
        return
    if dist.local_world_size > 1:
        os.environ.update(only_visible(Device("cuda", dist.local_rank)))
    import torch

    from pipeline.system.distributed import process_group

    with (
        process_group.init_distributed(dist, torch.device("cpu")) as group,
        nullcontext() if dist.is_rank0 else events.silenced(),
    ):
        yield Ranks(dist, group.all_gather)
