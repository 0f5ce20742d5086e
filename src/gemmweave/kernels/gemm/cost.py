"""How long a gemm plan takes, in clocks, with each of many numbers of rows."""

from collections.abc import Sequence

import numpy as np

from gemmweave.ir.dtypes import Numbers
from gemmweave.ir.graph import Output
from gemmweave.ir.nodes import Contract, Node, Over, ancestors
from gemmweave.kernels.gemm.plan import GemmPlan
from gemmweave.kernels.gemm.waves import Waves, tiles_down, waves_of
from gemmweave.kernels.planning.cost import (
    busy_groups,
    exposed_launch,
    lines_of,
    memory_clocks,
    smooth_max,
    store_clocks,
)
from gemmweave.target.costs import Clocks, Costs

NEIGHBOURS = 16  # the SMs that reach L2 together
LONG_TILE = 6  # times L2's size: stream-K's workers share nothing of such operands, as of a vocabulary's


def rows_per_sm(anchors: Sequence[Node | Output], rows: Numbers, sms: int) -> Numbers | None:
    """A GEMM spreads its tiles evenly, however few its rows are."""
    if all(isinstance(each, Output) and each.over is Over.LEADING for each in anchors):
        return rows / sms
    matmuls = [each for each in anchors if isinstance(each, Contract)]
    quantized = sum(isinstance(each, Output) and each.is_quantized for each in anchors)
    if len(matmuls) + quantized < len(anchors) or len({each.width for each in matmuls}) > 1:
        return None
    feeding = ancestors((each.left for each in matmuls), stop=lambda node: isinstance(node, Contract))
    return rows / sms if set(matmuls).isdisjoint(feeding) else None


def clocks(plan: GemmPlan, rows: Numbers, cost: Costs) -> Clocks:
    """The start, and then the longest of three bounds: the busiest SM's work, the power limit, and device memory."""
    gpu, waves = plan.problem.gpu, waves_of(plan, rows)
    blocks = waves.workers * plan.grid.cluster
    mainloop = waves.k_blocks * _one_stage(plan, rows, waves, cost)
    epilogue = _epilogue(plan, cost) + cost.tile + (cost.stream_k_unit if plan.stream_k else 0)
    if plan.schedule == "pingpong":  # an epilogue has as long as the other warpgroup's mainloop
        each = mainloop / waves.units
        work = each + epilogue + (waves.units - 1) * smooth_max(each, (each + epilogue) / 2, order=cost.turns_order)
    else:
        refill = 0 if plan.has_producer else cost.load_latency / 2  # a multistage ring starts empty for every tile
        work = mainloop + waves.units * (epilogue + refill) / np.ceil(blocks / gpu.sms)

    stages_per_sm = waves.tiles * plan.grid.cluster * plan.k_blocks / gpu.sms
    loaded = sum(each.tile.bytes / each.tile.multicast for each in plan.stage_factors)
    energy = cost.tensor_power * _tensor_clocks(plan, cost) + cost.l2_power * loaded
    energy = energy + cost.shared_power * _shared_reads(plan)
    work = smooth_max(work, stages_per_sm * energy, order=cost.power_order)
    read_again, out_of_step = _bytes_read_again(plan, rows, waves, cost)
    streaming = work * waves.streamed / waves.tiles  # the whole tiles' work hides none of this part's reads
    work = work - streaming + smooth_max(streaming, out_of_step / gpu.bytes_per_clock, order=cost.streamed_order)
    cuts_per_row = (plan.level.width - 1) // plan.tile_n * (len(plan.stores) + plan.matrix_bytes / 2)
    if plan.groups:
        read_again = read_again + _bytes_for_second_tiles(plan, rows, cost)
    wasted = read_again + cost.cut_row_bytes * cuts_per_row * rows * plan.problem.batches
    memory = memory_clocks(plan.problem, rows, cost) + wasted / gpu.bytes_per_clock

    partial_sums = (1 + waves.parts) * plan.warps_per_tile * plan.slot_bytes / cost.partial_bytes_per_clock
    handover = (waves.parts > 1) * (cost.handover + partial_sums)
    start = cost.gemm_start + exposed_launch(plan, blocks, cost)
    start = start + cost.scales_start * bool(plan.scales) + cost.lookup * (bool(plan.groups) + plan.gathers)
    return start + smooth_max(work, memory + cost.idle_epilogues * epilogue, order=cost.memory_order) + handover


def _tensor_clocks(plan: GemmPlan, cost: Costs) -> Clocks:
    """What the tensor cores take for one stage."""
    flops: float = 2 * plan.tile_m * plan.tile_n * plan.weights * plan.tile_k * _products(plan)
    flops = flops * (cost.split_waits if plan.splits else 1)
    return flops * plan.factors[0].load.dtype.size / 2 / plan.problem.gpu.flops_per_clock


def _products(plan: GemmPlan) -> int:
    return plan.problem.mma(plan.level.matmuls[0]).products


def _shared_reads(plan: GemmPlan) -> float:
    """The bytes that they read from shared memory for it."""
    (strips, cols), k_bytes = plan.accumulators, plan.tile_k * plan.factors[0].load.dtype.size
    if plan.planes:  # the left side goes through the registers once, and the right one as it is converted
        return (plan.warps_per_tile / 4 * strips * (64 + _products(plan) * cols) + (1 + plan.planes) * cols) * k_bytes
    if plan.problem.gpu.has_wgmma:
        return plan.warps_per_tile / 4 * strips * (64 * cols / plan.fold.cols + cols) * k_bytes
    return plan.warps_per_tile * (16 * strips + cols) * k_bytes


def _one_stage(plan: GemmPlan, rows: Numbers, waves: Waves, cost: Costs) -> Clocks:
    """The clocks in which all blocks of an SM multiply one stage each.

    Three things bound them: the units that the blocks share, one warp's own work, and the latency of the loads.
    """
    gpu, (strips, cols), factors = plan.problem.gpu, plan.accumulators, plan.stage_factors
    tensor, read = _tensor_clocks(plan, cost), _shared_reads(plan)
    if plan.scales_columns:
        tensor = tensor + cost.column_scale * strips * cols
    alone: Clocks = tensor * 4 / plan.warps_per_tile
    if gpu.has_wgmma and (plan.promote or plan.converts or not plan.has_producer):  # nothing is queued behind a wgmma
        folds = strips * cols // (plan.fold.strips * plan.fold.cols)
        alone = alone + cost.drain * (folds * (2 if plan.splits else 1) + plan.converts)
    elif gpu.has_wgmma:  # only those on one accumulator wait for each other
        alone = alone / strips * cost.lone_warpgroup

    # The tiles that M ends in are slower, and hold up the kernel as far as their workers have no others.
    at_the_end = (rows % plan.tile_m > 0) / np.minimum(waves.units, tiles_down(plan, rows))
    if plan.groups:  # every group has such a tile, but its last rows are the next group's, and need no filling
        at_the_end = 0 * at_the_end
    into_sm: Clocks = cost.line * sum(lines_of(plan.problem, each.load, each.tile, each.copy, cost) for each in factors)
    if plan.skips_rows:
        into_sm = into_sm + at_the_end * _last_tile(plan, rows, cost)
    blocks_per_sm = waves.workers * plan.grid.cluster / gpu.sms
    from_l2 = _bytes_from_l2(plan, rows, waves, cost) * np.minimum(blocks_per_sm, 1) / cost.l2_bytes_per_clock

    together = np.ceil(blocks_per_sm)
    shared = together * smooth_max(tensor, read / cost.shared_bytes_per_clock, into_sm, from_l2, order=cost.units_order)
    if not plan.has_producer:  # the warps that multiply also load, and take longer over a tile that they must clip
        copies = sum(each.tile.bytes / each.copy.bytes for each in factors if not each.copy.kind.by_map)
        blocked = cost.load_latency if any(each.copy.kind.blocking for each in factors) else 0
        shared = shared + blocked / together + cost.copy * copies / 128 * (1 + 2 * at_the_end)
    # A multistage ring issues its loads during the stage, which leaves them that much less time.
    stages_ahead = plan.stages - 1 if plan.has_producer else plan.stages - 1.5
    latency = cost.load_latency + (cost.cluster_latency if plan.grid.cluster > 1 else 0)
    return smooth_max(shared, alone, cost.stage, latency / stages_ahead, order=8)


def _last_tile(plan: GemmPlan, rows: Numbers, cost: Costs) -> Clocks:
    """What TMA takes on top for a stage of the tile that M ends in: to fill rows with zeros, and to load by strips."""
    strips = np.ceil(rows % plan.tile_m / 16)
    by_strips = strips <= 2 * plan.tile_m // 48
    filled = np.where(by_strips, 16 * strips, plan.tile_m) - rows % plan.tile_m
    return cost.filled_line * filled + by_strips * (cost.strip * strips - cost.line * (plan.tile_m - 16 * strips))


def _tiles_down(plan: GemmPlan, rows: Numbers) -> tuple[Clocks, Clocks]:
    """The workers' tiles down the accumulators' rows: for one weight, and in one raster group."""
    rows = rows / busy_groups(plan.groups, np.maximum(rows, 1)) if plan.groups else rows
    down = np.ceil(plan.oriented(rows, max(plan.level.width, 1))[0] / (plan.tile[0] * plan.cluster[0]))
    return down, down / np.maximum(np.ceil(down / plan.band - 0.5), 1)


def _bytes_from_l2(plan: GemmPlan, rows: Numbers, waves: Waves, cost: Costs) -> Clocks:
    """What L2 delivers for one stage. Neighbouring SMs share some reads, if they are at the same place in K."""
    neighbours = NEIGHBOURS / plan.grid.cluster
    down = np.minimum(_tiles_down(plan, rows)[1], neighbours)
    apart = np.where(waves.streamed > 0, waves.streamed / waves.tiles / 2, waves.parts > 1)
    total = 0
    for each in plan.stage_factors:
        readers = (neighbours / down if each.left else down) ** (cost.shared_reads * (1 - apart))
        lines = lines_of(plan.problem, each.load, each.tile, each.copy, cost)
        saving = cost.input_multicast if each.left != plan.swap else cost.weight_multicast
        total = total + 128 * lines / each.tile.multicast**saving / readers
    return total


def _bytes_read_again(plan: GemmPlan, rows: Numbers, waves: Waves, cost: Costs) -> tuple[Clocks, Clocks]:
    """What comes from device memory once more, because L2 no longer holds it when it is next needed.

    Each raster group reads the whole right operand, and each of its waves reads its part of the left one.
    The second result is what stream-K adds, whose workers are at different places in K.
    """
    (down, group), k_bytes = _tiles_down(plan, rows), plan.k * plan.factors[0].load.dtype.size
    if plan.groups:  # each is a GEMM of its own
        own = waves.tiles / busy_groups(plan.groups, np.maximum(rows, 1))
        count, waves = waves.tiles / own, waves._replace(tiles=own)
    else:
        count = 1
    left = k_bytes * plan.side(left=True).rows * plan.cluster[0]  # of one tile
    right = k_bytes * plan.side(left=False).rows * plan.cluster[1]
    across, groups = waves.tiles / down / plan.problem.batches, down / group

    def misses(bytes_between: Clocks) -> Clocks:
        return 1 - 1 / (1 + (bytes_between / cost.l2_bytes) ** 4)

    for_groups = (groups - 1) * across * right * misses(group * left + across * right)
    for_waves = np.maximum(waves.tiles / waves.workers - groups, 0) * group * left
    one_wave = group * left + np.minimum(waves.workers / group, across) * right
    per_tile = right * (1 - 1 / group) * misses(one_wave) + left * (1 - 1 / across) * misses(group * left)
    apart = np.maximum(cost.streamed_misses, misses((left + right) / LONG_TILE))
    return count * (for_groups + for_waves * misses(one_wave)), apart * waves.streamed * per_tile


def _bytes_for_second_tiles(plan: GemmPlan, rows: Numbers, cost: Costs) -> Clocks:
    """Where a group has a second tile, the two drift apart, and one reads part of the weights from device memory."""
    busy = busy_groups(plan.groups, np.maximum(rows, 1))
    weights = sum(each.weight.nbytes for each in plan.level.matmuls)
    return cost.drifted_share * weights * np.clip(tiles_down(plan, rows) - busy, 0, busy)


def _epilogue(plan: GemmPlan, cost: Costs) -> Clocks:
    assert plan.warp_tile
    (strips, cols), level = plan.warp_tile, plan.level
    per_element = level.cost + len(level.results) / 2 + len(level.operands) / 2 + 4 * len(plan.reductions)
    issue = strips * cols / 2 * np.maximum(cost.instruction * per_element, cost.special * level.special)
    waits = cost.operand_subtile * plan.matrix_bytes / 2 * strips * cols / plan.subtile
    for store in plan.stores:
        issued, waited = store_clocks(store, strips, cols, cost)
        lines = plan.tile_m * plan.tile_n * store.output.dtype.size / 128
        issue, waits = issue + issued, waits + waited + cost.stored_line * lines
    # Each of an SM's four schedulers has one warp of each warpgroup that shares the tile.
    # Beside a mainloop, its wgmma keeps the schedulers and shared memory busy.
    return (issue * plan.warps_per_tile / 4 + waits) * (cost.beside_mainloop if plan.schedule == "pingpong" else 1)
