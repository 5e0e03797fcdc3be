"""`pipe pack`: what production needs, and nothing else."""

from stages.pack.options import PackOptions
from stages.pack.stage import Pack, pack

__all__ = ["Pack", "PackOptions", "pack"]
