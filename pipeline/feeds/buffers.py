"""Batch-sized arrays that are used again, since the kernel must clear the pages of every fresh one."""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Buffers:
    """An array's memory comes back only when nothing refers to it, so a batch may be held for any time."""

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self._shape, self._dtype = shape, dtype
        self._free: list[NDArray[Any]] = []

    def take(self, count: int) -> NDArray[Any]:
        memory = self._free.pop() if self._free else np.empty(self._shape, self._dtype)
        lent = np.asarray(memory.data)  # through a memoryview, so that views keep `lent` alive
        weakref.finalize(lent, self._free.append, memory)
        return lent[:count]
