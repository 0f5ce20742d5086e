"""How long a chain plan takes, in clocks. The constants are fitted to sweeps on an H100."""

from typing import NamedTuple

from gemmweave.plan.chain.plan import ChainPlan
from gemmweave.plan.cost import bytes_a_row, joined
from gemmweave.plan.memory import ceil_div

START = 1700  # from a block's launch to its first data
START_A_WARPGROUP = 140
WEIGHT_BYTES_A_CLOCK = 82  # from L2 into one SM
LOAD_LATENCY = 1000  # of device memory under load
IMBALANCE = 0.12  # SMs get unequal shares of memory's speed, the more so the more they write

WGMMA_OVERHEAD = 5.2  # for each instruction, on the tensor cores
WGMMA_WAIT = 35  # from a group's last wgmma to the epilogue's first instruction
MMA_SYNC_HIDDEN = 0.63  # the share of a warp's multiplying that overlaps its own other instructions
PAIRING = 55  # for each piece that goes straight into the next layer
HIDDEN = 0.43  # the share of an epilogue that its own warpgroup's wgmma can cover
EPILOGUE = 1.2  # clocks an instruction
TILE = 36  # a tile's bookkeeping
BOX = 17  # a TMA store
DIRECT = 0.91  # a column of a strip, stored from registers
CONTENTION = 1.6  # the order of the norm that joins bounds; a lower one lets them add up more


class Tile(NamedTuple):
    """The clocks that one tile of rows takes."""

    tensor: float  # of the tensor cores
    issue: float  # of the issue slots
    alone: float  # from start to end, with the SM to itself


def clocks(plan: ChainPlan) -> float:
    problem, gpu, tile = plan.problem, plan.problem.gpu, _one_tile(plan)
    tiles_a_batch = ceil_div(problem.rows, plan.tile_rows)
    tiles = tiles_a_batch * problem.batches
    waves = max(1, tiles // plan.share // plan.grid.max_blocks) if plan.share else 1
    at_once = min(tiles, plan.grid.max_blocks)
    a_block = ceil_div(tiles, at_once * waves)
    a_run = min(a_block, tiles_a_batch) if plan.per_batch else a_block
    runs, busy, sharing = waves * a_block / a_run, min(plan.warpgroups, a_run), ceil_div(at_once, gpu.sms)

    alone = tile.alone + (0 if plan.stages else LOAD_LATENCY)
    if plan.stages and a_run > busy:
        alone = _joined(alone, LOAD_LATENCY / plan.stages)
    weights = sum(part.tile.bytes for part in set(plan.weights.values()))
    start = START + START_A_WARPGROUP * plan.warpgroups + weights / WEIGHT_BYTES_A_CLOCK
    rounds = (ceil_div(a_run, busy) + a_run / busy) / 2  # a last round with fewer warpgroups is quicker
    block = start + rounds * _joined(alone, busy * tile.tensor, busy * tile.issue)
    others = (sharing - 1) * a_run
    compute = runs * _joined(block, (others + a_run) * tile.tensor if others else 0, others * tile.issue)

    loaded, stored = (problem.rows * problem.batches * each for each in bytes_a_row(problem.graph))
    loaded += weights * (problem.batches if plan.per_batch else 1)
    memory = (loaded + stored + IMBALANCE * stored / waves**0.5) / gpu.bytes_a_clock
    return joined(compute, memory, order=12)  # prefetching keeps these two well apart


def _one_tile(plan: ChainPlan) -> Tile:
    gpu, strips = plan.problem.gpu, plan.warp_rows // 16
    tensor = issue = idle = 0.0
    for index, layer in enumerate(plan.layers):
        steps = sum(plan.weights[matmul].tile.cols for matmul in layer.stage.matmuls) / 16
        multiply = 32 * plan.tile_rows * layer.padded * steps / gpu.flops_a_clock
        epilogue = EPILOGUE * strips * layer.padded / 2 * (layer.stage.cost + len(layer.stage.results) / 2)
        pieces = layer.padded // layer.piece if index in plan.paired else 0
        if gpu.has_wgmma:
            multiply += WGMMA_OVERHEAD * strips * layer.slices * steps
            parts = layer.slices if layer.overlap else pieces if layer.slices == 1 and pieces else 1
            idle += WGMMA_WAIT * (1 if layer.overlap else layer.slices) + PAIRING * pieces
            idle -= HIDDEN * min(multiply, epilogue) * (1 - 1 / parts)
        else:  # every warp reads the weight from shared memory for itself
            multiply = max(multiply, layer.padded * steps)
            issue += layer.padded / 16 * steps * (1 + 2 * strips)
            idle -= MMA_SYNC_HIDDEN * multiply
        tensor, issue = tensor + multiply, issue + epilogue
    for store in plan.stores:
        width = store.output.value.width
        if store.tile:
            idle += BOX * ceil_div(width, store.tile.cols)
        else:
            issue += DIRECT * strips * width * (1 if store.aligned else 2)
    return Tile(tensor, issue + TILE / 3, tensor + issue + idle + TILE)


def _joined(*bounds: float) -> float:
    return joined(*bounds, order=CONTENTION)
