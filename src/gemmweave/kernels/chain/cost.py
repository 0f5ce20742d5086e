"""How long a chain plan takes, in clocks, with each of many numbers of rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gemmweave.ir.dtypes import Numbers
from gemmweave.ir.graph import Output
from gemmweave.ir.nodes import Node
from gemmweave.kernels.chain.plan import ChainPlan, Stream, WeightSource
from gemmweave.kernels.planning.cost import (
    bytes_per_row,
    exposed_launch,
    lines_of,
    memory_clocks,
    smooth_max,
    store_clocks,
)
from gemmweave.kernels.planning.tiles import ceil_div
from gemmweave.target.copies import COVER
from gemmweave.target.costs import Clocks, Costs

CROWDING_BYTES = 32 * 1024  # of an SM's loads in flight, beyond which device memory gets slower


class TileClocks(NamedTuple):
    """The clocks that one warpgroup's rows take."""

    tensor: float  # of the tensor cores
    issue: float  # of the issue slots, or of the special-function units if they are busier
    alone: float  # from start to end, with the SM to itself


def rows_per_sm(anchors: Sequence[Node | Output], rows: Numbers, sms: int) -> Numbers:
    """A chain's tile of rows stays on one SM, and has 64 rows at least."""
    return 64 * np.ceil(rows / (64 * sms))


def clocks(plan: ChainPlan, rows: Numbers, cost: Costs) -> Clocks:
    """The longest of three bounds: the SMs' work, device memory, and TMA's rate for the inputs and outputs."""
    problem, gpu, all_rows = plan.problem, plan.problem.gpu, rows * plan.problem.batches
    tiles, start = np.ceil(rows / plan.tile_rows) * problem.batches * plan.cluster, cost.chain_start
    for part in dict.fromkeys(each for each in plan.weights.values() if not each.streamed):
        # All SMs ask L2 for the same lines at once.
        start = start + cost.resident_line * _lines(plan, part, cost) * np.minimum(tiles / gpu.sms + 0.1, 1.1)
        start = start + _loading(part, 128 * plan.warpgroups, cost)
    work = _streamed(plan, tiles, start, cost) if plan.streamed else _resident(plan, tiles, start, cost)

    # Nothing hides the first round's loads, or the last round's stores.
    loaded, stored = bytes_per_row(problem.graph)
    for each in plan.streams.values():
        if each.residence == "deep":  # the multiplying overlaps all but what the ring holds
            loaded -= max(0, each.operand.width - plan.stages * each.tile.cols) * each.operand.dtype.size
    at_once = np.minimum(all_rows, plan.grid.max_blocks * plan.warpgroups * 4 * plan.warp_rows)
    work = work + cost.exposed_rows * at_once * (loaded + stored) / gpu.bytes_per_clock
    work = work + exposed_launch(plan, tiles, cost)

    lines_in = sum(_lines(plan, each, cost) / each.tile.rows for each in plan.streams.values())
    lines_out = sum(ceil_div(each.output.cols, each.tile.cols) for each in plan.stores if each.tile)
    copying = (cost.line * lines_in + cost.stored_line * lines_out) * all_rows / gpu.sms
    memory = memory_clocks(problem, rows, cost) * (cost.with_share if plan.share else 1)
    warps = 4 * plan.warpgroups * plan.blocks_per_sm
    in_flight = warps * plan.stages * sum(each.tile.bytes for each in plan.streams.values())
    if in_flight > CROWDING_BYTES and not plan.streamed and not plan.share:
        memory = memory * cost.crowded
    if not plan.stages:
        memory = memory + cost.unstaged_byte * all_rows * loaded / gpu.bytes_per_clock
    if gpu.has_tma and not plan.staging and plan.gains_by_staging:
        memory = memory + cost.split_store / 2 * all_rows * stored / gpu.bytes_per_clock
    return smooth_max(work, memory, copying, order=cost.chain_memory_order)


def _lines(plan: ChainPlan, part: Stream | WeightSource, cost: Costs) -> Clocks:
    load = part.operand if isinstance(part, Stream) else part.weight
    return lines_of(plan.problem, load, part.tile, part.copy, cost)


def _loading(part: Stream | WeightSource, threads: int, cost: Costs) -> Clocks:
    """How long so many threads take over one tile. It takes them no time if TMA loads it."""
    if part.copy.kind.by_map:
        return 0
    load = part.operand if isinstance(part, Stream) else part.weight
    copies = part.tile.bytes / part.copy.bytes / threads * (2 if load.width % part.tile.cols else 1)  # with clipping
    at_once = threads * 16 * (4 if part.copy.bytes == 16 else 2)  # bytes that plain loads wait for together
    waits = ceil_div(part.tile.bytes, at_once) if part.copy.kind.blocking else 0
    return copies * (cost.cover if part.copy.kind is COVER else cost.chain_copy) + waits * cost.blocking_load


def _resident(plan: ChainPlan, tiles: Numbers, start: Clocks, cost: Costs) -> Clocks:
    """The SMs' clocks where all weights are resident."""
    problem, tile, most = plan.problem, _one_tile(plan, cost), plan.grid.max_blocks
    waves = np.maximum(1, tiles // plan.share // most) if plan.share else 1
    at_once = np.minimum(tiles, most)
    per_block = np.ceil(tiles / (at_once * waves))
    per_run = np.minimum(per_block, tiles / problem.batches) if plan.per_batch else per_block
    busy, others = np.minimum(plan.warpgroups, per_run), (np.ceil(at_once / problem.gpu.sms) - 1) * per_run

    alone: Clocks = tile.alone
    if plan.stages:
        alone = np.where(per_run > busy, _contended(cost, alone, cost.load_latency / plan.stages), alone)
    rounds = (np.ceil(per_run / busy) + per_run / busy) / 2  # a last round with fewer warpgroups is quicker
    block = start + rounds * _contended(cost, alone, busy * tile.tensor, busy * tile.issue)
    beside = _contended(cost, block, (others > 0) * (others + per_run) * tile.tensor, others * tile.issue)
    return waves * per_block / per_run * beside


def _streamed(plan: ChainPlan, tiles: Numbers, start: Clocks, cost: Costs) -> Clocks:
    """The SMs' clocks where weights stream: each round of tiles does its work, and waits a little for each block."""
    tile, busy, waits, loading = _one_tile(plan, cost), plan.warpgroups, 0.0, 0.0
    for layer in plan.layers:
        for matmul in layer.level.matmuls:
            part, loads = plan.weights[matmul], layer.slices * plan.blocks_per_slice(matmul)
            lines = loads * _lines(plan, part, cost)
            waits = waits + cost.ring_line * lines / (plan.slots - 1.5) / plan.cluster**cost.ring_multicast
            loading = loading + loads * _loading(part, 128, cost) + cost.line * lines
    work = _contended(cost, tile.alone, busy * tile.tensor, busy * tile.issue) * cost.ring_coupling
    # Warpgroups that do not take turns tend to want the same units at once, and three that do wait for each other.
    in_step = busy > 1 and not plan.biases and (plan.parked or (busy == 2 and not plan.overlap))
    if busy > 2 if plan.stagger else in_step:
        work = work * cost.lockstep
    blocks = np.minimum(tiles, plan.grid.max_blocks)
    rounds = np.ceil(tiles / blocks) * np.ceil(blocks / plan.problem.gpu.sms)
    return start + rounds * smooth_max(work + waits, loading, order=3)


def _one_tile(plan: ChainPlan, cost: Costs) -> TileClocks:
    gpu, tiling, strips = plan.problem.gpu, plan.tiling, plan.warp_rows // 16
    tensor = issue = special = 0.0
    idle = 0.0 if plan.stages else cost.load_latency
    for index, layer in enumerate(plan.layers):
        level, elements = layer.level, strips * layer.padded / 2  # of each lane
        steps = sum(ceil_div(matmul.weight.width * matmul.weight.dtype.size, 32) for matmul in level.matmuls)
        products = max((plan.problem.mma(matmul).products for matmul in level.matmuls), default=1)
        multiply = 128 * plan.warp_rows * layer.padded * steps * products / gpu.flops_per_clock
        per_element = level.cost + len(level.results) / 2 + 3 * len(level.composites)
        per_element += sum(each in tiling.tables for each in level.operands) / 2
        per_element -= 1.5 * sum(matmul in plan.biases for matmul in level.matmuls)
        per_element += 3 * sum(left.dtype.size == 4 for left in level.lefts)  # which lanes must trade
        epilogue = cost.chain_instruction * elements * per_element
        special = special + cost.chain_special * elements * level.special
        if gpu.has_wgmma:
            if any(tiling.residences[matmul.left] == "parked" for matmul in level.matmuls):
                read = layer.slices * steps * 32 * (64 + layer.slice)
                multiply = np.maximum(multiply, read / cost.shared_bytes_per_clock)
            multiply = multiply + cost.wgmma * strips * layer.slices * steps
            epilogue = epilogue + cost.slice * layer.slices
            # A warpgroup's own multiplying covers some of its epilogue, but for the first of the parts.
            subtiles = layer.padded // layer.subtile if index in plan.paired and layer.slices == 1 else 1
            parts = layer.slices if layer.overlap else subtiles
            idle = idle - cost.overlapped_share * np.minimum(multiply, epilogue) * (1 - 1 / parts)
            idle = idle + cost.slice_wait * (1 if layer.overlap else layer.slices)
        else:  # every warp reads the weight from shared memory for itself
            multiply = max(multiply, layer.padded * steps)
            issue = issue + layer.padded / 16 * steps * (1 + 2 * strips * products)
        for matmul in layer.promoted:
            if plan.problem.splits(matmul):  # two folds for each 32 of K, and each slice splits the left operand
                folds = 2 * ceil_div(matmul.weight.width, 32)
                splitting = 2.5 * matmul.weight.width * layer.slices * strips
                epilogue = epilogue + 1.5 * folds * elements + splitting
                if gpu.has_wgmma:
                    idle = idle + cost.drain * folds * layer.padded / layer.fold_cols
                else:
                    epilogue = epilogue + cost.warp_split * matmul.weight.width * layer.padded
                continue
            promotions = ceil_div(matmul.weight.width, plan.layers[index - 1].subtile if layer.running else 128)
            epilogue = epilogue + promotions * elements
            idle = idle + cost.drain * promotions * layer.padded / layer.fold_cols
        if tiling.from_memory(index):
            idle = idle + cost.operand_subtile * layer.padded / layer.subtile
        tensor, issue = tensor + multiply, issue + epilogue
    for stream in plan.streams.values():
        tiles = 1
        if stream.residence == "deep":  # nothing is queued behind a block of K, and later passes come from L2
            passes = tiling.passes(stream.operand)
            tiles = passes * ceil_div(stream.operand.width, stream.tile.cols)
            idle = idle + tiles * np.maximum(cost.drain, cost.load_latency / plan.stages / 2)
            issue = issue + tiles * 4 * stream.tile.bytes / cost.l2_bytes_per_clock * (1 - 1 / passes)
        issue = issue + tiles * _loading(stream, 128 if stream.residence == "parked" else 32, cost)
    for store in plan.stores:
        issued, waited = store_clocks(store, strips, store.output.cols, cost)
        issue, idle = issue + issued, idle + waited
    issue = np.maximum(issue, special)
    return TileClocks(tensor, issue, alone=tensor + issue + idle)


def _contended(cost: Costs, *bounds: Clocks) -> Clocks:
    return smooth_max(*bounds, order=cost.contention_order)
