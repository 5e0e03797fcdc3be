"""Where one process sits among those that train together."""

import os
from dataclasses import dataclass

from pipeline.errors import BadInput


@dataclass(frozen=True)
class DistInfo:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1
    """How many share this machine."""
    rendezvous_file: str | None = None
    """Where the ranks find each other. With none, torchrun's variables say where."""

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    @property
    def share(self) -> slice:
        """This rank's part of anything that the ranks divide."""
        return slice(self.rank, None, self.world_size)


def from_torchrun() -> DistInfo | None:
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return None
    names = {"RANK": "", "WORLD_SIZE": "", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    values = [os.environ.get(name, usual) for name, usual in names.items()]
    if not all(map(str.isdecimal, values)) or int(values[0]) >= int(values[1]):
        raise BadInput(f"{', '.join(names)} are not as torchrun sets them. Unset them, or use torchrun.")
    rank, world_size, local_rank, local_world_size = map(int, values)
    return DistInfo(rank, world_size, local_rank, local_world_size)


def is_rank_0() -> bool:
    """Or alone. Faulty variables are left for `from_torchrun` to report."""
    try:
        return (from_torchrun() or DistInfo()).is_rank0
    except BadInput:
        return True
