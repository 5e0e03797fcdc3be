"""A process's rank and the world size."""

import os
from dataclasses import dataclass

from pipeline.errors import BadInput


@dataclass(frozen=True)
class DistInfo:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    """The number of ranks on this machine."""
    rendezvous_file: str | None = None
    """Where the ranks find each other. With None, they use torchrun's environment variables."""

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    @property
    def share(self) -> slice:
        """The slice that selects this rank's part of a sequence."""
        return slice(self.rank, None, self.world_size)


def from_torchrun() -> DistInfo | None:
    """Read torchrun's environment variables. Returns None if torchrun did not start this process."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return None
    defaults = {"RANK": "", "WORLD_SIZE": "", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    values = [os.environ.get(name, default) for name, default in defaults.items()]
    if all(value.isdecimal() for value in values):
        rank, world_size, local_rank, local_world_size = map(int, values)
        if rank < world_size:
            return DistInfo(rank, world_size, local_rank, local_world_size)
    raise BadInput(
        f"The environment variables {', '.join(defaults)} must be whole numbers, with RANK below WORLD_SIZE. "
        "Unset them, or use torchrun."
    )


def is_main_process() -> bool:
    """Whether this is rank 0 or the only process. Invalid variables are left for the command to report."""
    try:
        dist = from_torchrun()
    except BadInput:
        return True
    return dist is None or dist.is_rank0
