"""How a grid is cut into blocks and tiles."""

import math
from collections.abc import Callable
from typing import NamedTuple

from cgd_jax.sweeps.engine.sizes import Sizes

_VECTOR_LANES = 32  # A tile of fewer cells leaves part of each vector operation unused.
_LEAST_SAVING = 1.5  # the factor by which grouping must cut the work of a step


class Footprint(NamedTuple):
    """The bytes that one cell has to itself: in the arrays of one step, and between steps."""

    work: int
    state: int


class Layout(NamedTuple):
    """Block b holds the cells b, b + blocks, b + 2·blocks, …, which spreads the slow regions evenly.

    The cells are numbered with the `grouped` dimensions of the grid last, and `blocks` is a multiple of the number
    of groups. So all the cells of a block have the same values on those dimensions, and share what follows from them.
    """

    tile_size: int
    block_size: int
    blocks: int
    grouped: list[int]

    def halved(self) -> "Layout":
        """The layout for half the memory. A block of more than `block_size` cells is run in parts."""
        tile_size = max(1, self.tile_size // 2)
        tiles = self.block_size // self.tile_size
        return self._replace(tile_size=tile_size, block_size=tile_size * tiles if self.tile_size > 1 else tiles // 2)


def choose_layout(
    grid: tuple[int, ...],
    footprint: Callable[[list[int]], Footprint],
    sizes: Sizes,
    *,
    devices: int,
    threads: int,
    tile_size: int | None,
) -> Layout:
    """A first layout, from estimates. `footprint` is that of a cell if the given dimensions are grouped."""
    grouped = _dimensions_to_group(grid, footprint, max(sizes.least_group, tile_size or 1))
    work, state = footprint(grouped)
    cells, groups = math.prod(grid), math.prod(grid[dimension] for dimension in grouped)
    in_group = cells // groups
    tile_size = tile_size or _lanes(in_group, cells / devices / sizes.tiles_per_device, work, sizes)
    # Each size of block is compiled anew, so the sizes go up in fours.
    wanted_tiles = _ceil_power(4, min(in_group, cells / threads) / tile_size)
    most_tiles = _floor_power_of_two(min(sizes.block_cells, sizes.block_bytes / state) / tile_size)
    block_size = tile_size * min(wanted_tiles, most_tiles)
    return Layout(
        tile_size, block_size, groups * _count_blocks(in_group, tile_size, block_size, threads, groups), grouped
    )


def _dimensions_to_group(grid: tuple[int, ...], footprint: Callable[[list[int]], Footprint], least: int) -> list[int]:
    """Those that decide a large part of the work alone, as a seed that draws the batches or the data does."""
    grouped: list[int] = []
    in_group = math.prod(grid)
    for dimension, length in enumerate(grid):
        is_candidate = length > 1 and in_group // length >= least
        if is_candidate and _LEAST_SAVING * footprint([*grouped, dimension]).work <= footprint(grouped).work:
            grouped.append(dimension)
            in_group //= length
    return grouped


def _lanes(in_group: int, fair_share: float, work: int, sizes: Sizes) -> int:
    room = sizes.tile_bytes / work
    # Past a full vector, a heavy step gains little from more lanes, and wastes them as its runs finish.
    fitting = min(sizes.most_lanes, _floor_power_of_two(min(room, max(room / 2, _VECTOR_LANES))))
    # Spare lanes cost next to nothing in a small step, and let grids of many sizes share their compiled code.
    free = min(_VECTOR_LANES, room / _VECTOR_LANES)
    wanted = min(in_group, max(fair_share, _VECTOR_LANES))
    return min(fitting, _ceil_power(2, max(wanted, free)))


def _count_blocks(cells: int, tile_size: int, block_size: int, threads: int, groups: int) -> int:
    """The blocks of one group: as many as give each thread the same number, but no more than there are tiles."""
    multiple = threads // math.gcd(threads, groups)
    return min(math.ceil(cells / tile_size), multiple * math.ceil(cells / block_size / multiple))


def _floor_power_of_two(value: float) -> int:
    return 2 ** max(0, math.floor(math.log2(value)))


def _ceil_power(base: int, value: float) -> int:
    return base ** max(0, math.ceil(math.log2(value) / math.log2(base)))
