"""Camera frames to tiles: an overview, then an optional grid of slices."""

import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from omni_duplex.models.minicpmo.config import VisionConfig
from omni_duplex.runtime.images import decode_image, invalid_image

Tile: TypeAlias = NDArray[np.uint8]  # [height, width, 3]
_Size: TypeAlias = tuple[int, int]  # width, height

MAX_ASPECT_RATIO = 32  # beyond it, a tile's long side has more patches than makes any sense


def count_tiles(size: _Size, max_slices: int, config: VisionConfig, max_pixels: int) -> int:
    width, height = size
    if width * height > max_pixels:
        raise invalid_image(f"has {width}x{height} pixels, over the limit of {max_pixels}")
    if max(size) > MAX_ASPECT_RATIO * min(size):
        raise invalid_image(f"is {width}x{height}, narrower than 1:{MAX_ASPECT_RATIO}")
    grid = slice_grid(size, max_slices, config)
    return 1 + (grid[0] * grid[1] if grid else 0)


def cut_tiles(data: bytes, max_slices: int, config: VisionConfig) -> list[Tile]:
    """Decodes and resizes, so keep it off the event loop."""
    image = decode_image(data)
    tiles = [np.asarray(image.resize(tile_size(image.size, config), Image.Resampling.BICUBIC))]
    if grid := slice_grid(image.size, max_slices, config):
        (columns, rows), (width, height) = grid, slice_size(image.size, grid, config)
        whole = np.asarray(image.resize((width * columns, height * rows), Image.Resampling.BICUBIC))
        tiles += [tile for band in np.split(whole, rows) for tile in np.split(band, columns, 1)]
    return tiles


def tile_size(size: tuple[float, float], config: VisionConfig) -> _Size:
    """About `tile_side` squared pixels in whole patches, in the same proportions."""
    aspect = size[0] / size[1]
    height = int(config.tile_side / math.sqrt(aspect))
    return _multiple(int(height * aspect), config.patch_size), _multiple(height, config.patch_size)


def slice_size(size: _Size, grid: _Size, config: VisionConfig) -> _Size:
    width, height = (_multiple(side, parts) / parts for side, parts in zip(size, grid, strict=True))
    return tile_size((width, height), config)


def slice_grid(size: _Size, max_slices: int, config: VisionConfig) -> _Size | None:
    """Columns and rows: about one slice per tile of area, as near the image's shape as can be."""
    wanted = min(math.ceil(size[0] * size[1] / config.tile_side**2), max_slices)
    if wanted <= 1:
        return None
    grids = [
        (columns, slices // columns)
        for slices in range(max(wanted - 1, 2), min(wanted + 1, max_slices) + 1)
        for columns in range(1, slices + 1)
        if slices % columns == 0
    ]
    shape = math.log(size[0] / size[1])
    return min(grids, key=lambda grid: abs(shape - math.log(grid[0] / grid[1])))


def _multiple(length: int, step: int) -> int:
    return max(round(length / step), 1) * step
