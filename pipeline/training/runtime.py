"""The process-wide switches that training sets, and puts back."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pipeline.errors import BadInput, Unavailable, summarize

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


@contextmanager
def prepared(threads: int, *, deterministic: bool = False) -> Iterator[None]:
    """Also words the errors that these switches, and torch.compile, can bring about."""
    before = torch.get_num_threads(), torch.backends.cudnn.benchmark
    torch.set_num_threads(threads)
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)
    try:
        with _keeping_freed_memory():
            yield
    except RuntimeError as error:
        if "does not have a deterministic implementation" in str(error):
            operator = str(error).split()[0]
            raise BadInput(f"torch has no deterministic {operator}. Leave out --deterministic.") from error
        if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            raise Unavailable(
                f"torch.compile failed ({summarize(error)}). It needs a C++ compiler, and Triton for a GPU. "
                "Install them, or leave out --compile."
            ) from error
        raise
    finally:
        torch.set_num_threads(before[0])
        torch.backends.cudnn.benchmark = before[1]
        if deterministic:
            torch.use_deterministic_algorithms(False)


@contextmanager
def _keeping_freed_memory() -> Iterator[None]:
    """glibc hands large blocks back to the kernel, so each step would fault its activations in afresh."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:  # to where glibc's own tuning ends up
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)
