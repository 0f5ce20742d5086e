"""How long a chain plan takes, in clocks. The constants are fitted to sweeps on an H100."""

from gemmweave.ir.graph import Operand
from gemmweave.plan.chain.plan import ChainPlan
from gemmweave.plan.memory import ceil_div

LAUNCH = 3000
WEIGHT_BYTES_A_CLOCK = 64  # from L2 into one SM
WAIT = 120  # from a group's last wgmma to the epilogue's first instruction
TILE = 150  # a tile's bookkeeping
LOAD_LATENCY = 1500  # of device memory under load


def clocks(plan: ChainPlan) -> float:
    problem, gpu = plan.problem, plan.problem.gpu
    tensor, issue, alone = _one_tile(plan)
    tiles_a_batch = ceil_div(problem.rows, plan.tile_rows)
    tiles = tiles_a_batch * problem.batches
    blocks = min(tiles, plan.max_blocks)
    sharing = ceil_div(blocks, gpu.sms)
    a_block = ceil_div(tiles, blocks)
    a_run = min(a_block, tiles_a_batch) if plan.per_batch else a_block
    busy = min(plan.warpgroups, a_run)

    loaded, stored = _bytes_a_tile(plan)
    memory = (loaded + stored) * min(blocks, gpu.sms) / gpu.bytes_a_clock
    ahead = min(plan.stages, ceil_div(a_run, busy))
    latency = 0.0
    if ahead == 0:
        alone += LOAD_LATENCY
    elif a_run > busy:
        latency = LOAD_LATENCY / ahead
    team = busy * sharing
    a_round = _smooth_max(team * tensor, team * issue, team * memory, alone, latency)
    weights = sum(part.tile.bytes for part in set(plan.weights.values()))
    a_load = LOAD_LATENCY + weights / WEIGHT_BYTES_A_CLOCK
    rounds = (ceil_div(a_run, busy) + a_run / busy) / 2  # a last round with fewer warpgroups is quicker
    return LAUNCH + 10 * plan.warpgroups + a_block / a_run * (a_load + rounds * a_round)


def _one_tile(plan: ChainPlan) -> tuple[float, float, float]:
    """The clocks that a tile takes of the tensor cores, of the issue slots, and with the SM to itself."""
    gpu, strips = plan.problem.gpu, plan.warp_rows // 16
    tensor = issue = hidden = waits = 0.0
    for index, layer in enumerate(plan.layers):
        depth = sum(plan.weights[matmul].tile.cols for matmul in layer.stage.matmuls)
        multiply = 2 * plan.tile_rows * layer.padded * depth / gpu.flops_a_clock
        if gpu.has_wgmma:
            multiply *= max(1, 48 / layer.slice) ** 0.5 * (1 + 2 / layer.slice)
            issue += 4 * strips * layer.slices * depth / 16
        else:
            multiply = max(multiply, layer.padded * depth / 16)  # every warp reads the weight for itself
            issue += layer.padded * depth / 256 * (1 + 2 * strips)
        epilogue = strips * layer.padded / 2 * (layer.stage.cost + len(layer.stage.results))
        if layer.overlap or index in plan.paired:
            pieces = layer.slices if layer.overlap else layer.padded // layer.piece
            hidden += 0.7 * min(multiply, epilogue) * (1 - 1 / pieces)
        waits += 1 if layer.overlap else layer.slices
        tensor, issue = tensor + multiply, issue + epilogue
    for store in plan.stores:
        width = store.output.value.width
        issue += (
            30 * ceil_div(width, store.tile.cols)
            if store.tile
            else strips * width * (1 if store.aligned else 2)
        )
    issue += TILE / 3
    return tensor, issue, tensor + issue - hidden + TILE + waits * (WAIT if gpu.has_wgmma else 30)


def _bytes_a_tile(plan: ChainPlan) -> tuple[int, int]:
    graph = plan.problem.graph
    operands = [load for load in graph.loads if isinstance(load, Operand) and graph.by_row(load)]
    loaded = sum(operand.width * operand.dtype.size for operand in operands)
    stored = sum(output.value.width * output.dtype.size for output in graph.outputs)
    return plan.tile_rows * loaded, plan.tile_rows * stored


def _smooth_max(*bounds: float) -> float:
    """Bounds that are close to each other hurt more than the largest alone."""
    return float(sum(bound**4 for bound in bounds) ** 0.25)
