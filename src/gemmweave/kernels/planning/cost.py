"""What the families' cost models share. Sizes and costs may be arrays, so that one call rates many."""

from typing import Any

import numpy as np

from gemmweave.ir.dtypes import Numbers
from gemmweave.ir.graph import Graph, group_count
from gemmweave.ir.nodes import Load, Weight
from gemmweave.kernels.planning.outputs import Store
from gemmweave.kernels.planning.plan import KernelPlan
from gemmweave.kernels.planning.problem import Problem
from gemmweave.kernels.planning.tiles import Tile, ceil_div
from gemmweave.target.copies import Copy
from gemmweave.target.costs import Clocks, Costs

SLACK_REGISTERS = 32  # what ptxas takes beyond the estimate, where it may


def bytes_per_row(graph: Graph) -> tuple[int, int]:
    """The bytes that each row loads from device memory, and those that it stores."""
    loaded = sum(load.cols * load.dtype.size for load in graph.loads if load.by_row)
    return loaded, sum(each.cols * each.dtype.size for each in graph.outputs if each.has_rows and each.has_columns)


def busy_groups(groups: int, rows: Numbers | int) -> Any:
    """How many groups get a row. No plan can know the routing, so each is made for rows that fall at random."""
    return groups * (1 - (1 - 1 / groups) ** rows)


def bytes_of(problem: Problem, load: Load, rows: Numbers) -> Any:
    """An operand's bytes, in all batches."""
    if isinstance(load, Weight) and group_count(load):
        return load.nbytes * busy_groups(group_count(load), rows)
    if isinstance(load, Weight):
        return load.nbytes * (problem.batches if load.by_batch else 1)
    return load.cols * load.dtype.size * problem.batches * rows


def memory_clocks(problem: Problem, rows: Numbers, cost: Costs) -> Clocks:
    """What device memory takes to read each input and write each output once."""
    loaded, stored = bytes_per_row(problem.graph)
    split = sum(size for each in problem.graph.outputs if each.is_plain and (size := each.cols * each.dtype.size) % 32)
    weights = sum(bytes_of(problem, each, rows) for each in {matmul.weight for matmul in problem.graph.matmuls})
    per_row = (loaded + cost.stored_byte * (stored + cost.split_store * split)) * problem.batches
    return (per_row * rows + weights) / problem.gpu.bytes_per_clock


def lines_of(problem: Problem, load: Load, tile: Tile, copy: Copy, cost: Costs) -> Clocks:
    """The lines that one tile of an operand is loaded in, where an awkward one counts as more."""
    lines = tile.bytes / (tile.swizzle if copy.kind.by_map else 128)
    return lines * cost.split_sectors if problem.splits_sectors(load) and not copy.transposed else lines


def store_clocks(store: Store, strips: int, cols: int, cost: Costs) -> tuple[float, float]:
    """The clocks that a warp takes to store these strips and columns: those that it issues in, and that it waits."""
    if not store.tile:
        return cost.direct_column * strips * cols * (1 if store.aligned else 3), 0
    if store.unit:
        return cost.row_store * strips * cols / 2 / store.unit, 0
    boxes = 16 * strips / store.tile.rows * ceil_div(cols, store.tile.cols)
    return 0, cost.tma_store * boxes * (2 if store.stages == 1 else 1)


def exposed_launch(plan: KernelPlan, blocks: Numbers, cost: Costs) -> Clocks:
    """What the kernel before does not hide of a dependent launch.

    A launch is hidden if its blocks find room beside those of a like kernel, or on idle SMs.
    """
    gpu, together = plan.problem.gpu, plan.blocks_per_sm + 1
    registers = plan.registers + SLACK_REGISTERS <= gpu.register_limit(together * plan.threads) or plan.threads == 128
    beside = registers and not plan.register_split and plan.shared_bytes <= gpu.shared_limit(together)
    clusters = cost.cluster_start if plan.grid.cluster > 1 else 0
    if beside or not gpu.has_tma:
        return clusters
    return clusters + cost.exposed_launch * np.minimum(np.maximum(16 * blocks / gpu.sms - 8, 0), 1)


def smooth_max(*bounds: Any, order: float) -> Any:
    """The p-norm of this order. Bounds that are close cost more than the largest alone, more so at a low order."""
    return sum(bound**order for bound in bounds) ** (1 / order)
