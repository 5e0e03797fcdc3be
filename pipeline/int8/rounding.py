"""Quantizes weights per output channel, with error compensation, and so that no x86 kernel saturates."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

from pipeline.images.preprocessing import Floats
from pipeline.int8 import fp8
from pipeline.int8.graph import OnnxLayer

# Without VNNI, x86 adds the products of two adjacent input channels in 16 bits, and saturates silently.
# 255 x 128 still fits. Limiting each pair of weights to this sum loses far less than 7-bit weights would.
_PAIR_LIMIT = 128
_INT8_LIMIT = 127
_DAMPING = 0.05  # of the mean variance: the covariance comes from few images, and must not be overfitted
_BLOCK_SIZE = 64


def quantize_weight(
    layer: OnnxLayer, weight: Floats, covariance: Floats | None, min_scales: Floats, *, for_cpu: bool
) -> tuple[NDArray[np.int8], Floats]:
    """Return the int8 weight, and the scale of each output channel.

    Given the `covariance` of the layer's inputs, each weight compensates for the errors of those rounded
    before it, as in GPTQ (Frantar et al., 2022). Otherwise each is rounded to the nearest integer.
    """
    out_channels, in_channels = weight.shape[:2]
    can_saturate = for_cpu and not layer.is_depthwise
    limit_pairs = can_saturate and in_channels % 2 == 0  # with an odd count, pairs span kernel positions
    limit = _PAIR_LIMIT // 2 if can_saturate and not limit_pairs else _INT8_LIMIT

    rows = weight.reshape(out_channels, -1)
    scales = np.maximum(np.abs(rows).max(axis=1) / limit, min_scales)
    if limit_pairs:
        pair_sums = np.abs(weight[:, 0::2] + weight[:, 1::2]).reshape(out_channels, -1)
        scales = np.maximum(scales, pair_sums.max(axis=1) / (_PAIR_LIMIT - 1))  # both may round up
    scales = scales.astype(np.float32)
    scaled = rows / scales[:, None]
    if covariance is None:
        return np.rint(scaled).astype(np.int8).reshape(weight.shape), scales

    pair_stride = rows.shape[1] // in_channels if limit_pairs else None
    integers = _round_with_compensation(scaled, covariance, np.rint, limit, pair_stride)
    return integers.reshape(weight.shape).astype(np.int8), scales


def quantize_weight_to_fp8(
    weight: Floats, covariance: Floats | None, min_scales: Floats
) -> tuple[NDArray[Any], Floats]:
    """As `quantize_weight`, but to fp8."""
    rows = weight.reshape(len(weight), -1)
    scales = np.maximum(np.abs(rows).max(axis=1) / fp8.LARGEST, min_scales).astype(np.float32)
    scaled = rows / scales[:, None]
    if covariance is None:
        rounded = fp8.nearest(scaled)
    else:
        rounded = _round_with_compensation(scaled, covariance, fp8.nearest, fp8.LARGEST, pair_stride=None)
    return rounded.reshape(weight.shape).astype(fp8.DTYPE), scales


def _round_with_compensation(
    rows: Floats, covariance: Floats, nearest: Callable[[Floats], Floats], limit: int, pair_stride: int | None
) -> Floats:
    """Round `rows`, of shape [outputs, patch size]. Columns `pair_stride` apart form pairs.

    The output error is |E L|^2, for weight errors E and covariance L L'. As L is triangular, going from
    the last column to the first lets each one cancel what the later ones left in its own term.
    """
    groups, patch_size, _ = covariance.shape
    columns = np.ascontiguousarray(rows.reshape(groups, -1, patch_size).transpose(2, 0, 1))
    factor = _unit_cholesky(covariance)
    integers = np.empty_like(columns)
    errors = np.empty_like(columns).transpose(1, 0, 2)
    for end in range(len(columns), 0, -_BLOCK_SIZE):
        start = max(end - _BLOCK_SIZE, 0)
        from_later_blocks = factor[:, end:, start:end].transpose(0, 2, 1) @ errors[:, end:]
        for i in range(end - 1, start - 1, -1):
            from_this_block = factor[:, None, i + 1 : end, i] @ errors[:, i + 1 : end]
            rounded = nearest(columns[i] + from_later_blocks[:, i - start] + from_this_block[:, 0])
            if pair_stride and i // pair_stride % 2 == 0:
                partner = integers[i + pair_stride]
                rounded = np.minimum(np.maximum(rounded, -_PAIR_LIMIT - partner), _PAIR_LIMIT - partner)
            integers[i] = np.minimum(np.maximum(rounded, -limit), limit)
            errors[:, i] = columns[i] - integers[i]
    return integers.transpose(1, 2, 0).reshape(rows.shape)


def _unit_cholesky(covariance: Floats) -> Floats:
    """Return the lower Cholesky factor of each group's damped covariance, scaled to a diagonal of ones."""
    size = covariance.shape[1]
    mean_variance = np.einsum("gii->g", covariance) / size
    damped = covariance / np.where(mean_variance > 0, mean_variance, 1)[:, None, None].astype(np.float32)
    damped[:, np.arange(size), np.arange(size)] += np.float32(_DAMPING)
    # SciPy's, because it computes in float32.
    factor: Floats = np.stack([scipy.linalg.cholesky(matrix.T, check_finite=False).T for matrix in damped])
    factor /= np.einsum("gii->gi", factor).copy()[:, None, :]
    return factor
