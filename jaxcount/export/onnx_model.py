"""`Counter.predict` as one ONNX model, from an image's pixels to its counts."""

import json
from functools import partial
from importlib.metadata import version

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from onnx import helper

from jaxcount import ops
from jaxcount.config.model import PATCH_SIZE, Weights
from jaxcount.data.sample import STRIDE
from jaxcount.export.onnx_graph import OPSET, GraphBuilder, Tensor, Value, get_element_type
from jaxcount.export.onnx_lowering import lower_function
from jaxcount.export.onnx_resize import average_blocks, compute_target_size, resize_image, to_planes
from jaxcount.export.onnx_tiling import apply_tiled_ensemble
from jaxcount.inference import flags
from jaxcount.models.functional_model import get_functional_model
from jaxcount.ops.resize import Dimension
from jaxcount.runs.manifest import RunManifest

DESCRIPTION = (
    "Counts the objects in one image. photo: (height, width, 3) uint8, RGB, upright. counts: (classes,). "
    "density: (classes, ceil(height / 4), ceil(width / 4)); each map sums to its count."
)


def build_onnx_model(
    manifest: RunManifest, weights: Weights, scale: float | None = None, resize: bool = False
) -> onnx.ModelProto:
    """Returns a model with a dynamic input size and the tensors that `DESCRIPTION` lists.

    Args:
        weights: Arrays with a leading ensemble axis.
        scale: A fixed scale for every image.
        resize: Without `scale`, whether an image with the training images' aspect ratio is always resized to their
            size. By default, a size difference of more than 10% is a runtime error.
    """
    graph, image, class_count = GraphBuilder(), Tensor("photo"), len(manifest.classes)
    image_size = graph.Shape(image, end=2)
    working_size = compute_target_size(graph, image_size, manifest.view, scale, resize)
    pixels = resize_image(graph, image, image_size, working_size)
    model = get_functional_model(manifest.model)
    density, stride = apply_tiled_ensemble(graph, pixels, working_size, model, weights, manifest.view)

    working_shape, image_shape = (
        [graph.to_dimension(graph.Gather(size, axis)) for axis in range(2)] for size in (working_size, image_size)
    )
    grid_shape = [-(-side // stride) for side in working_shape]
    density = graph.Slice(density, [0, 0], graph.to_vector(grid_shape), [1, 2])
    postprocess = partial(_postprocess_density, manifest, working_shape, stride, image_shape)
    density = lower_function(graph, postprocess, (density, (class_count, *grid_shape), np.float32))
    has_content = graph.GreaterOrEqual(_measure_color_range(graph, pixels), np.float32(manifest.blank_contrast))
    density = graph.Mul(density, graph.cast(has_content, np.float32))
    # A float32 sum over a million cells would lose precision.
    counts = graph.cast(graph.ReduceSum(graph.cast(density, np.float64), [1, 2], keepdims=0), np.float32)

    outputs = [
        graph.add_output("counts", counts, np.float32, [class_count]),
        graph.add_output("density", density, np.float32, [class_count, "rows", "columns"]),
    ]
    inputs = [helper.make_tensor_value_info(image.name, get_element_type(np.uint8), ["height", "width", 3])]
    onnx_model = helper.make_model_gen_version(
        graph.build_graph("jaxcount", inputs, outputs),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="jaxcount",
        producer_version=version("jaxcount"),
        doc_string=DESCRIPTION,
    )
    metadata = manifest.model_dump(include={"classes", "model", "calibration", "class_calibrations"})
    helper.set_model_props(onnx_model, {key: json.dumps(value) for key, value in metadata.items()})
    return onnx_model


def _postprocess_density(
    manifest: RunManifest, working_shape: list[Dimension], stride: int, image_shape: list[Dimension], density: jax.Array
) -> jax.Array:
    """Applies the block thresholds and count factors, and resamples `density` to the input image's grid."""
    thresholds, factors = np.array([[[(c.threshold, c.factor) for c in manifest.calibrations]]], np.float32).T
    edges = [_compute_edges(side, stride) for side in working_shape]
    if thresholds.any():
        to_blocks = list(
            map(ops.compute_overlap_matrix, [_compute_edges(side, PATCH_SIZE) for side in working_shape], edges)
        )
        block_mask = (_resample_density(density, *to_blocks) > thresholds).astype(np.float32)
        density *= _resample_density(block_mask, *(matrix.T for matrix in to_blocks))
    image_edges = [_compute_edges(side, STRIDE) for side in image_shape]
    return _resample_density(density, *map(ops.compute_overlap_matrix, image_edges, edges)) * factors


def _resample_density(density: jax.Array, row_matrix: jax.Array, column_matrix: jax.Array) -> jax.Array:
    return jnp.einsum("krj,cj->krc", jnp.einsum("ri,kij->krj", row_matrix, density), column_matrix)


def _compute_edges(length: Dimension, stride: int) -> jax.Array:
    """Returns `ops.compute_cell_edges(length, stride)` for a symbolic `length`."""
    return jnp.minimum(jax.lax.iota(np.float32, -(-length // stride) + 1) * stride / jnp.array(length), 1)


def _measure_color_range(graph: GraphBuilder, image: Value) -> Value:
    """Returns the largest range of any denoised channel, which prediction compares with `blank_contrast`."""
    means = graph.cast(average_blocks(graph, to_planes(graph, image), flags.DENOISE_BLOCK_SIZE), np.float32)
    return graph.ReduceMax(graph.Sub(graph.ReduceMax(means, [2, 3]), graph.ReduceMin(means, [2, 3])), keepdims=0)
