"""Where one process sits among those that train together."""

import os
from dataclasses import dataclass

from pipeline.errors import BadInput


@dataclass(frozen=True)
class Seat:
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1
    """How many share this machine."""
    meeting_file: str | None = None
    """Where the ranks find each other. With none, torchrun's variables say where."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def share(self) -> slice:
        """This rank's part of anything that the ranks divide."""
        return slice(self.rank, None, self.ranks)


def from_torchrun() -> Seat | None:
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return None
    names = {"RANK": "", "WORLD_SIZE": "", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    values = [os.environ.get(name, usual) for name, usual in names.items()]
    if not all(map(str.isdecimal, values)) or int(values[0]) >= int(values[1]):
        raise BadInput(f"{', '.join(names)} are not as torchrun sets them. Unset them, or use torchrun.")
    rank, ranks, local_rank, local_ranks = map(int, values)
    return Seat(rank, ranks, local_rank, local_ranks)


def is_rank_0() -> bool:
    """Or alone. Faulty variables are left for `from_torchrun` to report."""
    try:
        return (from_torchrun() or Seat()).leads
    except BadInput:
        return True
