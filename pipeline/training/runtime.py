"""The process-wide settings that training changes, and restores afterwards."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pipeline.errors import BadInput, Unavailable, summarize

# The parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4


@contextmanager
def prepared(threads: int, *, deterministic: bool = False) -> Iterator[None]:
    """Set up the process for training. Failures of determinism and of torch.compile become PipeErrors."""
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    previous_threads = torch.get_num_threads()
    previous_benchmark = torch.backends.cudnn.benchmark
    torch.set_num_threads(threads)
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)
    try:
        with _keeping_freed_memory():
            yield
    except RuntimeError as error:
        # torch has no exception type for this.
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
        torch.set_num_threads(previous_threads)
        torch.backends.cudnn.benchmark = previous_benchmark
        if deterministic:
            torch.use_deterministic_algorithms(was_deterministic)


def autocast(device: torch.device, precision: str, *, caches_weights: bool = True) -> torch.autocast:
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled=precision != "fp32", cache_enabled=caches_weights)


@contextmanager
def _keeping_freed_memory() -> Iterator[None]:
    """Stop glibc from returning large blocks to the kernel, which makes every step page-fault them again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:  # these are the values that glibc's dynamic tuning reaches
        libc.mallopt(_M_MMAP_MAX, 65536)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)
