"""How long a chain plan takes, in clocks. The constants are fitted to sweeps on an H100."""

from typing import NamedTuple

from gemmweave.ir.graph import Load
from gemmweave.plan.chain.plan import ChainPlan, Stream, WeightSource
from gemmweave.plan.cost import bytes_a_row, joined, late_start
from gemmweave.plan.memory import ceil_div

START = 3400  # from a block's launch to its first data
START_A_WARPGROUP = 110
START_A_CLUSTER = 150
START_LATE = 630  # see late_start
FIRST_LOAD = 0.55  # the shares of the first round's loads, and of the last one's stores, that nothing overlaps
LAST_STORE = 0.65
WEIGHT_BYTES_A_CLOCK = 55  # from L2 into one SM
LOAD_LATENCY = 880  # of device memory under load
UNSTAGED = 680  # what remains of it for rows that go straight into registers

# TMA's time goes by lines, of up to 128 bytes.
WEIGHT_LINE = 0.21  # of a resident weight
CROWDED_LINE = 0.78  # more, when every SM asks for it
STREAMED_LINE = 2.1
HOT_LINE = 0.43  # the same for a streamed one
INPUT_LINE = 0.979
STORED_LINE = 3.3
ASKEW = 2.5  # times as long, where lines start amid a sector of 32 bytes
STRADDLING = 1.16  # the same, where they start amid a line of L2

# What device memory loses.
IMBALANCE = 0.06  # SMs get unequal shares of its speed, the more so the more they write
SPLIT_SECTORS = 0.079  # for each warpgroup that writes rows which end amid a sector
DIRECT_STORES = 1.4
DIRECT_LOADS = 1.9
SHARE = 0.897
SHARE_OF_SHORT_LINES = 1.4

WGMMA_OVERHEAD = 4.1  # for each instruction, on the tensor cores
WGMMA_WAIT = 97  # from a group's last wgmma to the epilogue's first instruction
MMA_SYNC_HIDDEN = 0.63  # the share of a warp's multiplying that overlaps its own other instructions
PAIRING = 21  # for each piece that goes straight into the next layer
HIDDEN = 0.4  # the share of an epilogue that its own warpgroup's wgmma can cover
EPILOGUE = 1.25  # clocks an instruction
TABLE = 0.5  # instructions that an element's wait for a table is worth
TILE = 68  # a tile's bookkeeping
ROUND = 150  # waiting for the next tile's input, even if it has arrived
SLICE = 9.3  # the fences around a slice
TALL = 0.968  # a warp's strips share some of their waits
BOX = 87  # a TMA store
DIRECT = 3.2  # a column of a strip, stored from registers
CONTENTION = 2  # the order of the norm that joins bounds; a lower one lets them add up more
APART = 2.6  # the same for arithmetic and device memory, which prefetching keeps apart
ARRIVING = 2.9  # and for arithmetic and streamed weights

SPECIAL = 6.7  # clocks of a scheduler's special-function unit, for one instruction
SHARED_BYTES_A_CLOCK = 130
L2_BYTES_A_CLOCK = 38  # for each SM of the chip
COALESCING = 2.3  # SMs ask for a block of a weight at much the same time, and this many share a read
PARKED = 86  # a slice, since reading both operands leaves shared memory no time for anything else
FROM_MEMORY = 430  # a piece of an epilogue's operand
DEEP_BLOCK = 110  # a block of a deep input: nothing is queued behind it
STREAMED = 1.05  # the ring's barriers
LONG_TILE = 0.899  # the constants above overestimate a tile whose weights are too many to be resident
LOCKSTEP = 1.1  # warpgroups that do not take turns tend to want the same units at once
THIRD = 1.06  # three warpgroups that take turns also wait for each other's epilogues
CLUSTER = 1.03


class Tile(NamedTuple):
    """The clocks that one warpgroup's rows take."""

    tensor: float  # of the tensor cores
    issue: float  # of the issue slots, or of the special-function units if they are busier
    alone: float  # from start to end, with the SM to itself


def clocks(plan: ChainPlan) -> float:
    problem, gpu, rows = plan.problem, plan.problem.gpu, plan.problem.rows * plan.problem.batches
    blocks = min(ceil_div(problem.rows, plan.tile_rows) * problem.batches * plan.cluster, gpu.sms)
    lines = sum(_lines(part.weight, part) for part in set(plan.weights.values()) if not part.streamed)
    start = START + START_A_WARPGROUP * plan.warpgroups + lines * (WEIGHT_LINE + CROWDED_LINE * blocks / gpu.sms)
    compute, waves = (_streamed(plan, start), 0) if plan.streamed else _resident(plan, start)

    compute *= TALL ** (plan.warp_rows > 16) * STREAMED ** bool(plan.streamed)

    loaded, stored = bytes_a_row(problem.graph)
    for each in plan.streams.values():
        if each.holding == "deep":  # the multiplying overlaps all but what the ring holds
            loaded -= max(0, each.operand.width - plan.stages * each.tile.cols) * each.operand.dtype.size
    at_once = min(rows, plan.grid.max_blocks * plan.warpgroups * 4 * plan.warp_rows)
    compute += at_once * (FIRST_LOAD * loaded + LAST_STORE * stored) / gpu.bytes_a_clock
    compute += START_LATE * late_start(plan, blocks) + START_A_CLUSTER * (plan.cluster > 1)

    a_row = sum(INPUT_LINE * _lines(each.operand, each) / each.tile.rows for each in plan.streams.values())
    a_row += sum(STORED_LINE * ceil_div(each.output.value.width, each.tile.cols) for each in plan.stores if each.tile)
    return joined(compute, _memory(plan, waves), a_row * rows / gpu.sms, order=APART)


def _lines(load: Load, part: Stream | WeightSource) -> float:
    if not part.copy.kind.by_map:
        return part.tile.bytes / 128
    pitch = load.width * load.dtype.size
    return (
        part.tile.bytes
        / part.tile.swizzle
        * ASKEW ** (pitch % 32 > 0)
        * STRADDLING ** (pitch > 128 and pitch % 128 > 0)
    )


def _memory(plan: ChainPlan, waves: int) -> float:
    problem, gpu = plan.problem, plan.problem.gpu
    loaded, stored = (float(problem.rows * problem.batches * each) for each in bytes_a_row(problem.graph))
    if any(each.output.value.width * each.output.dtype.size % 32 for each in plan.stores):
        stored *= 1 + SPLIT_SECTORS * plan.warpgroups * plan.blocks_per_sm
    stored *= DIRECT_STORES ** (gpu.has_tma and not plan.staging and plan.gains_by_staging)
    stored *= 1 + (IMBALANCE / waves**0.5 if waves else 0)
    loaded *= DIRECT_LOADS ** (not plan.stages)
    loaded += sum(part.weight.nbytes * problem.batches**part.per_batch for part in set(plan.weights.values()))
    short = any(each.width * each.dtype.size % 128 for each in plan.tiling.inputs)
    return (loaded + stored) / gpu.bytes_a_clock * (SHARE * SHARE_OF_SHORT_LINES**short if plan.share else 1)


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
        alone = _joined(alone, LOAD_LATENCY / plan.stages) + ROUND
    rounds = (ceil_div(a_run, busy) + a_run / busy) / 2  # a last round with fewer warpgroups is quicker
    block = start + rounds * _joined(alone, busy * tile.tensor, busy * tile.issue)
    others = (sharing - 1) * a_run
    return runs * _joined(block, (others + a_run) * tile.tensor if others else 0, others * tile.issue), waves


def _streamed(plan: ChainPlan, start: float) -> float:
    assert plan.ring
    problem, gpu, tile, busy = plan.problem, plan.problem.gpu, _one_tile(plan), plan.warpgroups
    units = ceil_div(problem.rows, plan.tile_rows) * problem.batches * plan.cluster
    blocks = min(units, plan.grid.max_blocks)
    count = streamed = lines = latency = 0.0
    for layer in plan.layers:
        for matmul in layer.stage.matmuls:
            source, loads = plan.weights[matmul], layer.slices * plan.blocks_a_slice(matmul)
            count, streamed = count + loads, streamed + loads * source.tile.bytes
            lines += loads * _lines(source.weight, source)
            # Plain loads wait for memory a few at a time.
            latency += loads * source.tile.bytes / (512 * source.copy.bytes) * source.copy.kind.blocking
    arriving = max(
        streamed / WEIGHT_BYTES_A_CLOCK,
        lines * (STREAMED_LINE + HOT_LINE * min(blocks / gpu.sms, 1)) / plan.cluster,
        streamed / plan.cluster / COALESCING * min(blocks, gpu.sms) / (L2_BYTES_A_CLOCK * gpu.sms),
        (count / (plan.slots - 1.5) + latency / 2) * LOAD_LATENCY,
    )
    work = _joined(tile.alone, busy * tile.tensor, busy * tile.issue)
    in_step = not plan.stagger and busy > 1 and not plan.biases and (plan.parked or (busy == 2 and not plan.overlap))
    weights = sum(each.weight.nbytes for each in problem.graph.matmuls)
    work *= LONG_TILE if weights > 0.9 * gpu.shared_a_block else 1
    work *= LOCKSTEP**in_step * THIRD ** (busy > 2 and plan.stagger) * CLUSTER ** (plan.cluster > 1)
    a_round = joined(work, arriving, order=ARRIVING) * ceil_div(blocks, gpu.sms)
    return start + ceil_div(units, blocks) * a_round


def _one_tile(plan: ChainPlan) -> Tile:
    gpu, tiling, strips = plan.problem.gpu, plan.tiling, plan.warp_rows // 16
    tensor = issue = special = 0.0
    idle = 0.0 if plan.stages else UNSTAGED
    for index, layer in enumerate(plan.layers):
        stage = layer.stage
        steps = sum(ceil_div(matmul.weight.width * matmul.weight.dtype.size, 32) for matmul in stage.matmuls)
        multiply = 128 * plan.warp_rows * layer.padded * steps / gpu.flops_a_clock
        an_element = stage.cost + len(stage.results) / 2 + 3 * len(stage.norms)
        an_element += TABLE * sum(each in tiling.tables for each in stage.operands)
        an_element -= (1 + TABLE) * sum(matmul in plan.biases for matmul in stage.matmuls)
        epilogue = EPILOGUE * strips * layer.padded / 2 * an_element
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
            epilogue += SLICE * layer.slices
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
