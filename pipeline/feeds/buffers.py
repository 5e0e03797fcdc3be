"""A pool of batch-sized arrays. Reuse saves the kernel from zeroing the pages of every new one."""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray


class BufferPool:
    """An array returns to the pool only when nothing refers to it, so a batch may be held for any time."""

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self._shape = shape
        self._dtype = dtype
        self._free: list[NDArray[Any]] = []

    def take(self, count: int) -> NDArray[Any]:
        memory = self._free.pop() if self._free else np.empty(self._shape, self._dtype)
        lent = np.asarray(memory.data)  # through a memoryview, so that views keep `lent` alive
        weakref.finalize(lent, self._free.append, memory)
        return lent[:count]
