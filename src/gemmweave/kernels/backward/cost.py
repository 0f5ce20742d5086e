"""How long a backward plan takes, in clocks, with each of many numbers of rows."""

import numpy as np

from gemmweave.ir.dtypes import Numbers
from gemmweave.kernels.backward.plan import ROWS, STEP, BackwardPlan
from gemmweave.kernels.planning.cost import memory_clocks, smooth_max, store_clocks
from gemmweave.target.costs import Clocks, Costs


def clocks(plan: BackwardPlan, rows: Numbers, cost: Costs) -> Clocks:
    """The start, and then the longer of the SMs' work and device memory's."""
    problem = plan.problem
    tiles = np.ceil(rows / ROWS) * problem.batches
    together = np.minimum(np.ceil(tiles / plan.groups), plan.warpgroups)
    work = np.ceil(tiles / plan.groups / plan.warpgroups) * _one_round(plan, together, cost)
    weights = cost.resident_line * sum(plan.tile(each).bytes for each in plan.resident) / 128
    sums = cost.direct_column * 2 * sum(each.registers for each in plan.orientations.values())
    memory = memory_clocks(problem, rows, cost)
    start = cost.backward_starts * cost.chain_start + weights
    return start + sums + smooth_max(work, memory, order=cost.memory_order)


def _one_round(plan: BackwardPlan, warpgroups: Numbers, cost: Costs) -> Clocks:
    """The time in which each warpgroup of an SM does one tile.

    The units that they share bound it, and so does one warpgroup's own way, on which each level waits for the last.
    """
    schedule, tensor, shared, issue = plan.schedule, 0.0, 0.0, 0.0
    path: Clocks = cost.drain

    def multiplying(steps: int, cols: int, left_in_tile: bool) -> Clocks:
        nonlocal tensor, shared
        own = steps * (2 * ROWS * cols * STEP / plan.problem.gpu.flops_per_clock + cost.wgmma)
        read = steps * 2 * STEP * (cols + (ROWS if left_in_tile else 0))
        tensor, shared = tensor + own, shared + read
        return np.maximum(own, read / cost.shared_bytes_per_clock)

    def summing(index: int) -> Clocks:
        started = (plan.orientations[output] for output, at in schedule.summed_in.items() if at == index)
        return sum(multiplying(each.strips * ROWS // STEP, each.cols, left_in_tile=True) for each in started)

    for index, level in enumerate(schedule.epilogues):
        cols = plan.cols(level.width)
        for _, each in schedule.products(index):
            path = path + multiplying(
                plan.cols(each.left.width) // STEP, cols, not plan.from_registers(each.left, index)
            )
        moved = len(level.lefts) + len(level.earlier) + len(level.operands)
        per_element = level.cost + moved + 2 * sum(bool(each.over) for each in level.outputs)
        own = cols / 2 * np.maximum(cost.chain_instruction * per_element, 2 * cost.special * level.special) + cost.slice
        stores = (each for each in plan.stores if each.output in level.outputs)
        issued, waited = map(sum, zip((0, 0), *(store_clocks(each, 1, cols, cost) for each in stores), strict=True))
        issue, shared = issue + own + issued, shared + 2 * ROWS * cols * moved
        is_read_directly = (each.by_row and each.width > 1 and each not in schedule.inputs for each in level.operands)
        loading = cost.load_latency * any(is_read_directly)
        path = path + 2 * cost.drain + np.maximum(own + issued + waited + loading, summing(index))
    path = path + summing(len(schedule.levels))

    loaded = sum(plan.tile(each).bytes for each in schedule.inputs)
    path = path + sum(cost.load_latency for each in schedule.inputs if plan.copy(each).kind.blocking)
    units = tensor, (shared + loaded) / cost.shared_bytes_per_clock, issue, loaded / cost.l2_bytes_per_clock
    return smooth_max(path, warpgroups * smooth_max(*units, order=cost.units_order), order=cost.contention_order)
