"""ONNX nodes that run the ensemble over an image, with the tiles and padding of the inference engine."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcount import ops
from jaxcount.config.model import Weights
from jaxcount.data.sample import STRIDE
from jaxcount.export.onnx_graph import GraphBuilder, Value
from jaxcount.export.onnx_lowering import lower_function
from jaxcount.inference import tiling
from jaxcount.models.functional_model import FunctionalModel
from jaxcount.ops.resize import Dimension
from jaxcount.runs.manifest import PreprocessingConfig

MAX_WORKING_SIDE = 16384
"""The largest height or width at the working resolution in the graph's lookup table of tilings."""


class AxisTiling(NamedTuple):
    """The tiling of one spatial axis."""

    tile_length: Dimension
    padded_length: Dimension
    tile_count: Value
    spans: Value
    """(tile_count, 3): each tile's offset in the image, and the start and stop of its output within the tile."""


def apply_tiled_ensemble(
    graph: GraphBuilder,
    image: Value,
    size: Value,
    model: FunctionalModel,
    weights: Weights,
    config: PreprocessingConfig,
) -> tuple[Value, int]:
    """Adds the network to `graph`.

    Args:
        image: (height, width, 3) uint8 at the working resolution.
        size: Its int64 (height, width).
        weights: Arrays with a leading ensemble axis.

    Returns:
        The (classes, rows, columns) density of the padded image, averaged over members and flips, and its stride.
    """

    @jax.jit
    def apply_member(member: Weights, images: jax.Array) -> jax.Array:
        return model.build_network(member)(images).pool_density(images.shape[1] // STRIDE)

    multiple, member_count = model.extents.multiple, len(next(iter(weights.values())))
    members = [{name: weights[name][index] for name in model.shapes} for index in range(member_count)]
    smallest_batch = np.zeros((1, multiple, multiple, 3), np.float32)
    stride = multiple // jax.eval_shape(apply_member, members[0], smallest_batch).shape[1]

    padding = graph.Mod(graph.Neg(size), multiple)
    image = graph.Pad(image, graph.Concat([0, 0, 0], padding, [0], axis=0))
    is_exact = config.exact or (
        config.working_size is not None and graph.reduce_pair_and(graph.Equal(size, config.working_size))
    )
    rows, columns = (
        _look_up_tiling(graph, graph.Gather(graph.Add(size, padding), axis), model, is_exact) for axis in range(2)
    )
    tile_size = rows.tile_length, columns.tile_length

    def compute_tile_density(tile: jax.Array) -> jax.Array:
        images = (jnp.stack([tile, lax.rev(tile, [1])]) if config.flip else tile[None]) / 255
        images = ops.crop_or_pad(images, rows.padded_length, columns.padded_length)
        first_density, *other_densities = (apply_member(member, images) for member in members)
        density = ops.crop_or_pad(
            sum(other_densities, first_density) / member_count, *(side // stride for side in tile_size)
        )
        original, flipped = (lax.index_in_dim(density, index, keepdims=False) for index in (0, len(density) - 1))
        return jnp.moveaxis((original + lax.rev(flipped, [1])) / 2 if config.flip else original, -1, 0)

    def process_tile(graph: GraphBuilder, row: Value, column: Value) -> Value:
        spans = [graph.Gather(axis.spans, graph.Unsqueeze(i, [0])) for axis, i in ((rows, row), (columns, column))]
        offset, start, stop = (graph.Gather(graph.Concat(*spans, axis=0), field, axis=1) for field in range(3))
        tile = graph.Slice(image, offset, graph.Add(offset, graph.to_vector(tile_size)))
        density = lower_function(graph, compute_tile_density, (tile, (*tile_size, 3), np.uint8))
        return graph.Slice(density, graph.Div(start, stride), graph.Div(stop, stride), [1, 2])

    def process_row(graph: GraphBuilder, row: Value) -> Value:
        return graph.add_concat_loop(columns.tile_count, lambda graph, column: process_tile(graph, row, column), axis=2)

    return graph.add_concat_loop(rows.tile_count, process_row, axis=1), stride


def _look_up_tiling(graph: GraphBuilder, length: Value, model: FunctionalModel, is_exact: Value) -> AxisTiling:
    """Indexes a table of the engine's tiling for every `length`, so that the tiling rules have one definition."""
    multiple, table, all_spans = model.extents.multiple, [], list[tuple[int, int, int]]()
    for side in range(multiple, MAX_WORKING_SIDE + 1, multiple):
        spans, first_index = tiling.split_into_tiles(side, model.extents), len(all_spans)
        all_spans += [(tile.start, output.start - tile.start, output.stop - tile.start) for tile, output in spans]
        table.append(
            (
                spans[0].input_range.stop // multiple,
                tiling.get_padded_length(spans) // multiple,
                first_index,
                len(all_spans),
            )
        )

    index = graph.Sub(graph.Div(length, multiple), 1)
    # The runtime's out-of-bounds error contains the node's name.
    name = f"a_side_at_the_working_resolution_must_be_at_most_{MAX_WORKING_SIDE}_pixels"
    entry = graph.cast(graph.add_node("Gather", [np.array(table, np.int32), index], {}, name), np.int64)
    tile_length, bucket_length, start, stop = (graph.Gather(entry, field) for field in range(4))
    return AxisTiling(
        tile_length=multiple * graph.to_dimension(tile_length),
        padded_length=multiple * graph.to_dimension(graph.Where(is_exact, tile_length, bucket_length)),
        tile_count=graph.Sub(stop, start),
        spans=graph.cast(graph.Gather(np.array(all_spans, np.int32), graph.Range(start, stop, 1)), np.int64),
    )
