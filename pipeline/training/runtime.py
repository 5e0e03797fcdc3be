"""The process-wide switches that training sets, and puts back."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pipeline.errors import BadInput, Unavailable, summarise


@contextmanager
def prepared(threads: int, *, deterministic: bool) -> Iterator[None]:
    """Also words the errors that these switches, and torch.compile, can bring about."""
    before = torch.get_num_threads(), torch.backends.cudnn.benchmark
    torch.set_num_threads(threads)
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)
    try:
        yield
    except RuntimeError as error:
        if "does not have a deterministic implementation" in str(error):
            operator = str(error).split()[0]
            raise BadInput(f"torch has no deterministic {operator}. Leave out --deterministic.") from error
        if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            raise Unavailable(
                f"torch.compile failed ({summarise(error)}). It needs a C++ compiler, and Triton for a GPU. "
                "Install them, or leave out --compile."
            ) from error
        raise
    finally:
        torch.set_num_threads(before[0])
        torch.backends.cudnn.benchmark = before[1]
        if deterministic:
            torch.use_deterministic_algorithms(False)
