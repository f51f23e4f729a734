"""Array operations on NHWC maps: convolution, pooling, normalization and count-conserving resizing."""

from jaxcount.ops.bands import apply_in_bands
from jaxcount.ops.convolution import conv, conv_transpose
from jaxcount.ops.norms import rms_normalize
from jaxcount.ops.pooling import max_pool, overlapping_max_pool, sum_pool
from jaxcount.ops.resize import (
    change_stride,
    compute_cell_edges,
    compute_overlap_matrix,
    crop_or_pad,
    resize_density,
    upsample,
)

__all__ = [
    "apply_in_bands",
    "change_stride",
    "compute_cell_edges",
    "compute_overlap_matrix",
    "conv",
    "conv_transpose",
    "crop_or_pad",
    "max_pool",
    "overlapping_max_pool",
    "resize_density",
    "rms_normalize",
    "sum_pool",
    "upsample",
]
