"""ONNX nodes that resize an image to the working resolution, as prediction does with Pillow.

An image is a (height, width, 3) uint8 tensor, `planes` are (1, 3, height, width), and a size is int64 (height, width).
"""

import numpy as np

from jaxcount.data.decoding import REDUCTION_FACTORS
from jaxcount.export.onnx_graph import GraphBuilder, Value
from jaxcount.inference.scale_selection import MIN_AMBIGUOUS_RATIO
from jaxcount.runs.manifest import PreprocessingConfig


def compute_target_size(
    graph: GraphBuilder, size: Value, config: PreprocessingConfig, scale: float | None, resize: bool
) -> Value:
    """Returns the size of the image at the working resolution.

    Args:
        scale: A fixed scale. With None, an image with the training images' aspect ratio is resized to their size.
        resize: Whether that resizing may exceed `MIN_AMBIGUOUS_RATIO`. If not, such an image is a runtime error,
            because it could be a mosaic or a crop, whose objects already have the right size.
    """
    lengths, factor = graph.cast(size, np.float64), config.scale * (scale or 1)
    if scale is None and config.photo_size:
        ratios = graph.Div(np.array(config.photo_size, np.float64), lengths)
        height_ratio, width_ratio = graph.Gather(ratios, 0), graph.Gather(ratios, 1)
        has_training_aspect = graph.Less(graph.Abs(graph.Sub(graph.Div(height_ratio, width_ratio), 1.0)), 0.02)
        ratio = graph.Where(has_training_aspect, height_ratio, 1.0)
        factor = graph.Mul(factor, ratio if resize else _reject_ambiguous_ratio(graph, ratio, config.photo_size))
    return graph.Max(graph.cast(graph.Round(graph.Mul(lengths, factor)), np.int64), 1)


def resize_image(graph: GraphBuilder, image: Value, size: Value, target_size: Value) -> Value:
    """Returns `image`, whose size is `size`, resampled to `target_size`."""

    def resample_image(graph: GraphBuilder) -> Value:
        planes = _resample_planes(graph, to_planes(graph, image), size, target_size, REDUCTION_FACTORS)
        return graph.Transpose(graph.Squeeze(planes, [0]), perm=(1, 2, 0))

    return graph.add_conditional(graph.reduce_pair_and(graph.Equal(size, target_size)), lambda _: image, resample_image)


def to_planes(graph: GraphBuilder, image: Value) -> Value:
    return graph.Unsqueeze(graph.Transpose(image, perm=(2, 0, 1)), [0])


def average_blocks(graph: GraphBuilder, planes: Value, block_size: int) -> Value:
    """Returns the rounded uint8 mean of each square block, as Pillow's `Image.reduce` does."""
    window, padding = [block_size] * 2, [0, 0, block_size - 1, block_size - 1]
    means = graph.AveragePool(graph.cast(planes, np.float32), kernel_shape=window, strides=window, pads=padding)
    return graph.cast(graph.Add(means, np.float32(0.5)), np.uint8)


def _reject_ambiguous_ratio(graph: GraphBuilder, ratio: Value, training_size: tuple[int, int]) -> Value:
    """Returns `ratio` through a node that fails if it is ambiguous.

    ONNX has no assertion. An out-of-bounds `Gather` is an error, and the runtime's message contains the node's name.
    """
    is_ambiguous = graph.Greater(graph.Abs(graph.Log(ratio)), np.log(MIN_AMBIGUOUS_RATIO))
    name = f"image_size_differs_from_training_size_{training_size[1]}x{training_size[0]}__export_with_scale_or_resize"
    return graph.add_node("Gather", [graph.Unsqueeze(ratio, [0]), graph.cast(is_ambiguous, np.int64)], {}, name)


def _resample_planes(
    graph: GraphBuilder, planes: Value, size: Value, target_size: Value, block_sizes: tuple[int, ...]
) -> Value:
    """Averages the largest blocks that leave at least `target_size` pixels, then interpolates to `target_size`."""
    if not block_sizes:
        return _resize_bilinear(graph, planes, size, target_size, block_size=1)
    block_size = block_sizes[0]
    return graph.add_conditional(
        graph.reduce_pair_and(graph.LessOrEqual(graph.Mul(target_size, block_size), size)),
        lambda graph: _resize_bilinear(graph, average_blocks(graph, planes, block_size), size, target_size, block_size),
        lambda graph: _resample_planes(graph, planes, size, target_size, block_sizes[1:]),
    )


def _resize_bilinear(graph: GraphBuilder, planes: Value, size: Value, target_size: Value, block_size: int) -> Value:
    """Applies Pillow's bilinear filter. `Resize` gets scales instead of sizes because the last block may be partial."""
    reduced_size = graph.cast(graph.Div(graph.Add(size, block_size - 1), block_size), np.float32)
    scales = graph.Div(graph.cast(graph.Mul(target_size, block_size), np.float32), graph.cast(size, np.float32))
    # The runtime floors the output size, and the float32 product can be just below `target_size`.
    is_below_target = graph.Less(graph.Mul(scales, reduced_size), graph.cast(target_size, np.float32))
    scales = graph.Where(is_below_target, graph.Mul(scales, 1 + np.finfo(np.float32).eps), scales)
    scales = graph.Concat(np.ones(2, np.float32), scales, axis=0)
    planes = graph.Resize(planes, None, scales, mode="linear", antialias=1, exclude_outside=1)
    return graph.Slice(planes, [0, 0], target_size, [2, 3])
