"""How a GEMM's schedule spreads its tiles over the workers, at each of many sizes. include/gemm/ does the same."""

from typing import Any, NamedTuple

import numpy as np

from gemmweave.ir.dtypes import Numbers
from gemmweave.kernels.gemm.plan import GemmPlan
from gemmweave.kernels.planning.cost import busy_groups

_QUANTILES = (-1.53, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.53)  # the middles of a normal distribution's eighths


class Waves(NamedTuple):
    """A worker is a cluster of blocks. The counts after `tiles` are those of the busiest."""

    workers: Numbers  # that have work
    tiles: Numbers  # of all workers together
    k_blocks: Numbers
    units: Numbers  # whole tiles, and parts of tiles
    parts: Numbers  # of the tile that it shares with others; 1 if it shares none
    streamed: Numbers | int = 0  # the tiles that are laid end to end, of all workers together


def tiles_down(plan: GemmPlan, rows: Numbers) -> Any:
    """The workers' tiles along M. With groups it is the number to expect, where a group's rows are about normal."""
    height = plan.tile_m * plan.cluster_m
    if not plan.groups:
        return np.ceil(rows / height)
    busy = busy_groups(plan.groups, np.maximum(rows, 1))
    mean = rows / busy
    sizes = (mean + deviations * np.sqrt(mean * (1 - 1 / plan.groups)) for deviations in _QUANTILES)
    return np.ceil(busy * sum(np.ceil(np.maximum(size, 1) / height) for size in sizes) / len(_QUANTILES))


def waves_of(plan: GemmPlan, rows: Numbers) -> Waves:
    grid, blocks = plan.grid, plan.k_blocks
    tiles = tiles_down(plan, rows) * (plan.tiles_across * plan.problem.batches)
    workers = np.minimum(tiles * plan.most_parts, grid.max_blocks // grid.cluster)
    if not plan.stream_k:
        units = np.ceil(tiles * plan.split_k / workers)
        return Waves(workers, tiles, units * -(-blocks // plan.split_k), units, np.full_like(tiles, plan.split_k))

    uneven, parts, units = tiles % workers, np.maximum(workers // tiles, 1), np.ceil(tiles / workers)
    streams = (uneven > 0) & (uneven * blocks + plan.stream_k * workers <= blocks // parts * workers)
    streamed = np.where((tiles > workers) & (2 * uneven < workers), uneven + workers, np.maximum(uneven, 1))
    return Waves(
        workers=np.where(streams, workers, np.minimum(workers, tiles * parts)),
        tiles=tiles,
        k_blocks=np.where(streams, np.ceil(tiles * blocks / workers), units * np.ceil(blocks / parts)),
        units=units + streams,
        parts=np.where(streams, np.ceil(workers / streamed) + 1, parts),
        streamed=streams * streamed,
    )
