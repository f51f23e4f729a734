"""Splits an image into tiles whose shapes come from a small set, because each shape is compiled."""

import math
from typing import NamedTuple

from jaxcount.config.model import Extents
from jaxcount.runs.manifest import PreprocessingConfig

MAX_MARGIN, MIN_SHARD_WIDTH = 128, 96


class Span(NamedTuple):
    """A tile along one axis: the pixels that it takes as input, and those among them whose density it outputs."""

    input_range: slice
    output_range: slice

    def get_cells(self, stride: int) -> slice:
        """Returns the output range in the cells of the tile's own map."""
        return slice(
            (self.output_range.start - self.input_range.start) // stride,
            (self.output_range.stop - self.input_range.start) // stride,
        )


class TileGrid(NamedTuple):
    """The tiles of an image, and the height and width to which each is padded."""

    rows: list[Span]
    columns: list[Span]
    padded_size: tuple[int, int]


def plan_tiles(size: tuple[int, int], view: PreprocessingConfig, extents: Extents) -> TileGrid:
    """Returns the tiles of an image whose height and width at the working resolution are `size`."""
    rows, columns = (split_into_tiles(side, extents) for side in size)
    is_exact = view.exact or size == view.working_size
    height, width = (axis[0].input_range.stop if is_exact else get_padded_length(axis) for axis in (rows, columns))
    return TileGrid(rows, columns, (height, width))


def split_into_tiles(length: int, extents: Extents) -> list[Span]:
    """Returns equal, overlapping tiles that are aligned to the backbone's stride, which avoids seams."""
    length = round_up(length, extents.multiple)
    if length <= extents.largest_side:
        return _split_with_overlap(length, 1, 0, extents.multiple)
    margin = round_up(min(MAX_MARGIN, extents.tile_side // 8, extents.receptive_margin), extents.multiple)
    tile_count = math.ceil((length - 2 * margin) / (extents.tile_side - 2 * margin))
    return _split_with_overlap(length, tile_count, margin, extents.multiple)


def split_across_devices(length: int, device_count: int, extents: Extents) -> list[Span]:
    """Returns at most `device_count` equal shards. They overlap by the receptive field, so only rounding changes."""
    shard_count = min(device_count, length // max(MIN_SHARD_WIDTH, 4 * extents.receptive_margin))
    margin = round_up(extents.receptive_margin, extents.multiple) if shard_count > 1 else 0
    return _split_with_overlap(length, max(1, int(shard_count)), margin, extents.multiple)


def get_padded_length(tiles: list[Span]) -> int:
    """Returns the padded length of the `tiles` of one axis.

    A single tile is padded to 64, 96, 128, 192, 256, 384, 512 or a multiple of 256, so that images of similar sizes
    share compiled code. Several tiles already share theirs.
    """
    length = tiles[0].input_range.stop
    bucket_step = min(256, 2 ** max(0, (length - 1).bit_length() - 2))
    return max(64, round_up(length, bucket_step)) if len(tiles) == 1 else length


def round_up(length: float, multiple: int) -> int:
    return math.ceil(length / multiple) * multiple


def _split_with_overlap(length: int, tile_count: int, margin: int, multiple: int) -> list[Span]:
    step = round_up((length - 2 * margin) / tile_count, multiple)
    side, edges = step + 2 * margin, [0, *range(margin + step, length - margin, step), length]
    starts = [min(index * step, length - side) for index in range(len(edges) - 1)]
    return [Span(slice(start, start + side), slice(*edges[i : i + 2])) for i, start in enumerate(starts)]
