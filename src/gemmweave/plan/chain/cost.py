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

SPECIAL = 8  # clocks of a scheduler's special-function unit, for one instruction
SHARED_BYTES_A_CLOCK = 128
L2_BYTES_A_CLOCK = 31  # for each SM of the chip
COALESCING = 2.4  # SMs ask for a block of a weight at much the same time, and this many share a read
PARKED = 190  # a slice, since reading both operands leaves shared memory no time for anything else
FROM_MEMORY = 500  # a piece of an epilogue's operand
DEEP_BLOCK = 150  # a block of a deep input: nothing is queued behind it
LONG_TILE = 0.86  # the constants above overestimate a tile whose weights are too many to be resident
LOCKSTEP = 1.1  # warpgroups that do not take turns tend to want the same units at once
THIRD = 1.06  # three warpgroups that take turns also wait for each other's epilogues
CLUSTER = 1.03


class Tile(NamedTuple):
    """The clocks that one warpgroup's rows take."""

    tensor: float  # of the tensor cores
    issue: float  # of the issue slots, or of the special-function units if they are busier
    alone: float  # from start to end, with the SM to itself


def clocks(plan: ChainPlan) -> float:
    problem, gpu = plan.problem, plan.problem.gpu
    sources = set(plan.weights.values())
    resident = sum(part.tile.bytes for part in sources if not part.streamed)
    start = START + START_A_WARPGROUP * plan.warpgroups + resident / WEIGHT_BYTES_A_CLOCK
    compute, waves = (_streamed(plan, start), 0) if plan.streamed else _resident(plan, start)

    loaded, stored = (problem.rows * problem.batches * each for each in bytes_a_row(problem.graph))
    for part in sources:
        loaded += part.weight.nbytes * problem.batches**part.per_batch
    memory = (loaded + stored + (IMBALANCE * stored / waves**0.5 if waves else 0)) / gpu.bytes_a_clock
    return joined(compute, memory, order=12)  # prefetching keeps these two well apart


def _resident(plan: ChainPlan, start: float) -> tuple[float, int]:
    """Also returns the number of waves of blocks."""
    problem, gpu, tile = plan.problem, plan.problem.gpu, _one_tile(plan)
    tiles_a_batch = ceil_div(problem.rows, plan.tile_rows)
    tiles = tiles_a_batch * problem.batches
    waves = max(1, tiles // plan.share // plan.grid.max_blocks) if plan.share else 1
    at_once = min(tiles, plan.grid.max_blocks)
    a_block = ceil_div(tiles, at_once * waves)
    a_run = min(a_block, tiles_a_batch) if plan.per_batch else a_block
    runs, busy, sharing = waves * a_block / a_run, min(plan.warpgroups, a_run), ceil_div(at_once, gpu.sms)

    alone = tile.alone
    if plan.stages and a_run > busy:
        alone = _joined(alone, LOAD_LATENCY / plan.stages)
    rounds = (ceil_div(a_run, busy) + a_run / busy) / 2  # a last round with fewer warpgroups is quicker
    block = start + rounds * _joined(alone, busy * tile.tensor, busy * tile.issue)
    others = (sharing - 1) * a_run
    return runs * _joined(block, (others + a_run) * tile.tensor if others else 0, others * tile.issue), waves


def _streamed(plan: ChainPlan, start: float) -> float:
    assert plan.ring
    problem, gpu, tile, busy = plan.problem, plan.problem.gpu, _one_tile(plan), plan.warpgroups
    units = ceil_div(problem.rows, plan.tile_rows) * problem.batches * plan.cluster
    blocks = min(units, plan.grid.max_blocks)
    count = streamed = latency = 0.0
    for layer in plan.layers:
        for matmul in layer.stage.matmuls:
            source, loads = plan.weights[matmul], layer.slices * plan.blocks_a_slice(matmul)
            count, streamed = count + loads, streamed + loads * source.tile.bytes
            # Plain loads wait for memory a few at a time.
            latency += loads * source.tile.bytes / (512 * source.copy.bytes) * (source.copy.kind == "sync")
    arriving = max(
        streamed / WEIGHT_BYTES_A_CLOCK,
        streamed / plan.cluster / COALESCING * min(blocks, gpu.sms) / (L2_BYTES_A_CLOCK * gpu.sms),
        (count / (plan.slots - 1.5) + latency / 2) * LOAD_LATENCY,
    )
    work = _joined(tile.alone, busy * tile.tensor, busy * tile.issue)
    in_step = not plan.stagger and busy > 1 and (plan.parked or (busy == 2 and not plan.overlap))
    weights = sum(each.weight.nbytes for each in problem.graph.matmuls)
    work *= LONG_TILE if weights > 0.9 * gpu.shared_a_block else 1
    work *= LOCKSTEP**in_step * THIRD ** (busy > 2 and plan.stagger) * CLUSTER ** (plan.cluster > 1)
    a_round = joined(work, arriving, order=4) * ceil_div(blocks, gpu.sms)
    return start + ceil_div(units, blocks) * a_round


def _one_tile(plan: ChainPlan) -> Tile:
    gpu, tiling, strips = plan.problem.gpu, plan.tiling, plan.warp_rows // 16
    tensor = issue = special = 0.0
    idle = 0.0 if plan.stages else LOAD_LATENCY
    for index, layer in enumerate(plan.layers):
        stage = layer.stage
        steps = sum(ceil_div(matmul.weight.width * matmul.weight.dtype.size, 32) for matmul in stage.matmuls)
        multiply = 128 * plan.warp_rows * layer.padded * steps / gpu.flops_a_clock
        epilogue = EPILOGUE * strips * layer.padded / 2 * (stage.cost + len(stage.results) / 2 + 3 * len(stage.norms))
        special += SPECIAL * strips * layer.padded / 2 * stage.special
        pieces = layer.padded // layer.piece if index in plan.paired else 0
        holdings = [tiling.holdings[matmul.left] for matmul in stage.matmuls]
        if gpu.has_wgmma:
            if "parked" in holdings:
                multiply = max(multiply, layer.slices * steps * 32 * (64 + layer.slice) / SHARED_BYTES_A_CLOCK)
                idle += PARKED * layer.slices
            multiply += WGMMA_OVERHEAD * strips * layer.slices * steps
            parts = layer.slices if layer.overlap else pieces if layer.slices == 1 and pieces else 1
            idle += WGMMA_WAIT * (1 if layer.overlap else layer.slices) + PAIRING * pieces
            idle -= HIDDEN * min(multiply, epilogue) * (1 - 1 / parts)
        else:  # every warp reads the weight from shared memory for itself
            multiply = max(multiply, layer.padded * steps)
            issue += layer.padded / 16 * steps * (1 + 2 * strips)
            idle -= MMA_SYNC_HIDDEN * multiply
        for matmul in layer.promoted:
            promotions = ceil_div(matmul.weight.width, plan.layers[index - 1].piece if layer.running else 128)
            epilogue += promotions * strips * layer.padded / 2
            idle += 2 * WGMMA_WAIT * promotions * layer.padded / layer.part
        idle += FROM_MEMORY * layer.padded / layer.piece * bool(tiling.from_memory(index))
        tensor, issue = tensor + multiply, issue + epilogue
    for stream in plan.streams.values():
        if stream.holding == "deep":
            blocks = tiling.passes(stream.operand) * ceil_div(stream.operand.width, stream.tile.cols)
            idle += blocks * max(DEEP_BLOCK, LOAD_LATENCY / plan.stages / 2)
            issue += blocks * stream.tile.bytes * 4 / L2_BYTES_A_CLOCK * (1 - 1 / tiling.passes(stream.operand))
    for store in plan.stores:
        width = store.output.value.width
        if store.tile:
            idle += BOX * ceil_div(width, store.tile.cols)
        else:
            issue += DIRECT * strips * width * (1 if store.aligned else 2)
    return Tile(tensor, max(issue + TILE / 3, special), tensor + max(issue, special) + idle + TILE)


def _joined(*bounds: float) -> float:
    return joined(*bounds, order=CONTENTION)
