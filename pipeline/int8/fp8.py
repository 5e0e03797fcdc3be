"""fp8 as TensorRT has it: E4M3, with four bits of exponent and three of mantissa."""

import ml_dtypes
import numpy as np

from pipeline.images.preprocessing import Floats

DTYPE = np.dtype(ml_dtypes.float8_e4m3fn)
LARGEST = 448


def nearest(values: Floats) -> Floats:
    """Round to fp8. A value past the largest saturates, as it does in QuantizeLinear."""
    return np.asarray(np.clip(values, -LARGEST, LARGEST).astype(DTYPE), np.float32)
