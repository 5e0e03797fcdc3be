"""Weights to integers: within what an x86 processor sums without saturating, and with errors that cancel."""

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

from pipeline.images.preprocessing import Floats
from pipeline.int8.graph import Layer

# Without VNNI, x86 adds the products of two neighbouring input channels in 16 bits, and saturates in
# silence. 255 x 128 still fits. Holding each pair to this sum costs far less than 7-bit weights would.
_PAIR_LIMIT = 128
_LIMIT = 127
_DAMPING = 0.05  # of the mean variance: the covariance comes from few images, and must not be fitted exactly
_BLOCK = 64


def round_weights(
    layer: Layer, weight: Floats, covariance: Floats | None, finest: Floats, *, for_cpu: bool
) -> tuple[NDArray[np.int8], Floats]:
    """The integers, and each output's scale, which is at least `finest`.

    With the `covariance` of its inputs, each weight makes up for the errors of those before it, as in GPTQ
    (Frantar et al., 2022). Without, it goes to the nearest integer.
    """
    outputs, inputs = weight.shape[:2]
    saturates = for_cpu and not layer.is_depthwise
    paired = saturates and inputs % 2 == 0  # with an odd count, pairs straddle the kernel's taps
    limit = _PAIR_LIMIT // 2 if saturates and not paired else _LIMIT
    rows = weight.reshape(outputs, -1)
    scales = np.maximum(np.abs(rows).max(axis=1) / limit, finest)
    if paired:
        sums = np.abs(weight[:, 0::2] + weight[:, 1::2]).reshape(outputs, -1)
        scales = np.maximum(scales, sums.max(axis=1) / (_PAIR_LIMIT - 1))  # both may round up
    scales = scales.astype(np.float32)
    exact = rows / scales[:, None]
    if covariance is None:
        return np.rint(exact).astype(np.int8).reshape(weight.shape), scales
    columns = np.ascontiguousarray(exact.reshape(layer.groups, -1, rows.shape[1]).transpose(2, 0, 1))
    integers = _compensated(columns, covariance, limit, rows.shape[1] // inputs if paired else 0)
    return integers.transpose(1, 2, 0).reshape(weight.shape).astype(np.int8), scales


def _compensated(columns: Floats, covariance: Floats, limit: int, taps: int) -> Floats:
    """`columns` is inputs, groups, outputs. With `taps`, columns that far apart form pairs.

    The output error is |E L|^2 for weight errors E and covariance L L'. As L is triangular, rounding
    from the last column to the first lets each cancel what the later ones left in its own term.
    """
    count = len(columns)
    level = np.einsum("gii->g", covariance) / count
    damped = covariance / np.where(level > 0, level, 1)[:, None, None].astype(np.float32)
    damped[:, np.arange(count), np.arange(count)] += np.float32(_DAMPING)
    factor = np.stack([scipy.linalg.cholesky(each.T, check_finite=False).T for each in damped])  # in float32
    factor /= np.einsum("gii->gi", factor).copy()[:, None, :]
    integers, errors = np.empty_like(columns), np.empty_like(columns).transpose(1, 0, 2)
    for end in range(count, 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        carried = factor[:, end:, start:end].transpose(0, 2, 1) @ errors[:, end:]
        for at in range(end - 1, start - 1, -1):
            recent = factor[:, None, at + 1 : end, at] @ errors[:, at + 1 : end]
            chosen = np.rint(columns[at] + carried[:, at - start] + recent[:, 0])
            if taps and at // taps % 2 == 0:
                other = integers[at + taps]
                chosen = np.minimum(np.maximum(chosen, -_PAIR_LIMIT - other), _PAIR_LIMIT - other)
            integers[at] = np.minimum(np.maximum(chosen, -limit), limit)
            errors[:, at] = columns[at] - integers[at]
    return integers
