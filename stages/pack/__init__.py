"""`pipe pack`: writes a folder with only what production needs."""

from stages.pack.options import PackOptions
from stages.pack.stage import Pack, pack

__all__ = ["Pack", "PackOptions", "pack"]
