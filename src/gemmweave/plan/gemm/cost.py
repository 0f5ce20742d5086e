"""How long a gemm plan takes, in clocks. The constants are fitted to sweeps on an H100."""

from gemmweave.plan.cost import bytes_a_row, joined, late_start
from gemmweave.plan.gemm.plan import Feed, GemmPlan
from gemmweave.plan.memory import ceil_div

START = 2000  # from the launch to the first stage's arrival
START_A_CLUSTER = 190
START_LATE = 970  # see late_start
START_A_LINE = 0.35  # of the first stage
LOAD_LATENCY = 1500
L2_BYTES_A_CLOCK = 43  # for each SM of the chip
NEIGHBOURS = 16  # SMs that reach L2 together
COALESCING = 0.33
UNCOALESCED = 0.085  # the share of reads that neighbours never share
POWER = 0.042  # of L2's time counts on top in a long kernel, since its traffic lowers the clock
SHARED_BYTES_A_CLOCK = 170  # as the tensor cores' operands
LINE = 1.6  # for each line of a tile, of up to 128 bytes, from L2 into the SM
EMPTY_LINE = 4  # TMA is slow to fill a row past the end of x with zeros
LAST_EMPTY_LINE = 2  # the same, where only the last tiles have such rows
STAGE = 110  # a warp's own time for a stage: barriers, and issuing
DRAIN = 190  # waiting for all wgmmas, where a stage must be finished before the next
PROMOTION = 0.43  # for each column of a strip
A_COPY = 9.2  # one copy instruction of a multistage ring
TILE = 180  # a tile's bookkeeping
EPILOGUE = 1.3  # clocks an instruction
BOX = 49  # a TMA store
STORED_BYTE = 0.015  # of a tile, from the SM to L2
MATRIX_BYTE = 0.004  # the same for an operand, in pieces of 64 columns
NARROW = 0.3  # what stores lose of memory's speed, for each further box in a line of 64 columns
DIRECT = 5.2  # a column of a strip, stored from registers
SPLIT = 2300  # the fences and the tally
PARTIAL_BYTES_A_CLOCK = 68
CLUSTER = 1.01  # its blocks wait for each other
ASKEW = 1.25  # for x, and again for the result, if its rows end amid a sector of 32 bytes
SWAP = 1.04
PINGPONG = 0.955
CONTENTION = 4  # the orders of the norms that join bounds: within a stage, and with device memory
APART = 3


def clocks(plan: GemmPlan) -> float:
    problem, gpu, grid = plan.problem, plan.problem.gpu, plan.grid
    units = ceil_div(problem.rows, grid.tile_rows) * grid.tiles_across * problem.batches
    blocks = min(units, grid.max_blocks)
    turns, sharing = ceil_div(units, blocks), ceil_div(blocks, gpu.sms)
    mainloop = ceil_div(plan.k_blocks, plan.split_k) * _one_stage(plan, min(blocks, gpu.sms), sharing, turns)
    epilogue = _epilogue(plan) + TILE
    if plan.schedule == "pingpong":
        compute = mainloop + epilogue + PINGPONG * (turns - 1) * joined(mainloop, (mainloop + epilogue) / 2, order=12)
    else:
        refill = 0 if plan.specialised else LOAD_LATENCY  # a multistage ring starts empty for every tile
        compute = turns * (mainloop + (epilogue + refill) / sharing)
    compute *= CLUSTER ** (grid.cluster > 1) * SWAP**plan.swap

    loaded, stored = (problem.rows * problem.batches * each for each in bytes_a_row(problem.graph))
    for weight in {matmul.weight for matmul in plan.stage.matmuls}:
        loaded += weight.nbytes * (problem.batches if problem.graph.by_batch(weight) else 1)
    narrow = max((64 / store.tile.cols - 1 for store in plan.stores if store.tile), default=1)
    memory = (loaded + stored * (1 + NARROW * narrow)) / gpu.bytes_a_clock

    start = START + START_A_CLUSTER * (grid.cluster > 1) + START_A_LINE * plan.stage_bytes / 128
    total = start + START_LATE * late_start(plan, blocks) + joined(compute, memory + epilogue, order=APART)
    return total * ASKEW ** _askew_sides(plan)


def _askew_sides(plan: GemmPlan) -> int:
    """The same for all of a problem's plans, so it decides only whether a chain is cut."""
    weight, results = plan.stage.matmuls[0].weight, (store.output for store in plan.stores)
    loads = weight.width * weight.dtype.size % 32 > 0
    return loads + any(each.value.width * each.dtype.size % 32 for each in results)


def _one_stage(plan: GemmPlan, busy_sms: int, sharing: int, turns: int) -> float:
    """For all the blocks that share an SM."""
    gpu, (strips, cols) = plan.problem.gpu, plan.sums
    steps = plan.stage_bytes / (plan.tile_m + plan.weights * plan.tile_n) / 32
    tensor = plan.warps_a_tile * strips * cols * steps * 512 / gpu.flops_a_clock
    parts = strips * cols // (plan.part[0] * plan.part[1])
    if gpu.has_wgmma:
        read = plan.warps_a_tile / 4 * strips * (64 * cols / plan.part[1] + cols) * 32 * steps
        alone = tensor * 4 / plan.warps_a_tile + STAGE
        alone += parts * DRAIN + strips * cols * PROMOTION if plan.promote else 0 if plan.specialised else DRAIN
        alone -= STAGE if plan.specialised and not plan.promote and tensor > STAGE else 0  # the next is queued
    else:
        read = plan.warps_a_tile * (16 * strips + cols) * 32 * steps * SHARED_BYTES_A_CLOCK / 128
        alone = tensor * 4 / plan.warps_a_tile + STAGE
    from_l2 = sum(feed.tile.bytes / _readers(plan, feed) for feed in plan.feeds)
    into_sm = LINE * sum(feed.tile.bytes / (feed.tile.swizzle if feed.copy.kind.by_map else 128) for feed in plan.feeds)
    if plan.specialised:
        down = ceil_div(plan.problem.rows, plan.grid.tile_rows)
        empty = min(plan.tile_m, -plan.problem.rows % plan.grid.tile_rows)
        into_sm += empty * (EMPTY_LINE if plan.problem.rows < plan.tile_m else LAST_EMPTY_LINE / min(turns, down))
    from_l2 += UNCOALESCED * sum(feed.tile.bytes / feed.tile.shares for feed in plan.feeds)
    from_l2 *= busy_sms / (L2_BYTES_A_CLOCK * gpu.sms)
    shared = sharing * joined(tensor, read / SHARED_BYTES_A_CLOCK, into_sm, from_l2, order=CONTENTION)
    shared += POWER * from_l2 * min(turns / 8, 1) * plan.specialised
    if not plan.specialised:
        slow = sum(feed.tile.bytes / feed.copy.bytes for feed in plan.feeds if not feed.copy.kind.by_map) / plan.threads
        blocking = LOAD_LATENCY * any(feed.copy.kind.blocking for feed in plan.feeds)
        shared += blocking / sharing + A_COPY * slow * plan.warpgroups
    # A multistage ring issues its loads during the stage, which leaves them that much less time.
    ahead = plan.stages - 1 if plan.specialised else plan.stages - 1.6
    return joined(shared, alone, LOAD_LATENCY / ahead, order=CONTENTION * 2)


def _readers(plan: GemmPlan, feed: Feed) -> float:
    """How many blocks one read from L2 serves. Without multicast, neighbouring SMs still share some."""
    if not plan.specialised:  # a multistage ring is too slow for the order of its tiles to matter
        return float(NEIGHBOURS ** (COALESCING / 2))
    rows = plan.oriented(plan.problem.rows, plan.stage.width)[0]
    down = max(1, min(ceil_div(rows, plan.tile[0]), plan.band * plan.cluster[0], NEIGHBOURS // plan.cluster[1]))
    alongside = 1 if plan.split_k > 1 else NEIGHBOURS / down if feed.left else down
    return float(feed.tile.shares * max(1, alongside / feed.tile.shares) ** COALESCING)


def _epilogue(plan: GemmPlan) -> float:
    assert plan.warp_tile
    (strips, cols), stage = plan.warp_tile, plan.stage
    # Each of an SM's four schedulers has one warp of each warpgroup that shares the tile.
    issue = EPILOGUE * strips * cols / 2 * (stage.cost + len(stage.results) / 2 + len(stage.operands) / 2)
    waits = MATRIX_BYTE * plan.matrix_bytes * plan.tile_m * plan.tile_n * 64 / plan.piece
    for store in plan.stores:
        waits += STORED_BYTE * plan.tile_m * plan.tile_n * store.output.dtype.size
        if store.tile:
            waits += BOX * strips * cols / store.tile.cols * (2 if store.stages == 1 else 1)
        else:
            issue += DIRECT * strips * cols * (1 if store.aligned else 3)
    if plan.split_k > 1:
        partial_bytes = plan.tile_m * plan.tile_n * plan.weights * 4
        waits += SPLIT + (1 + plan.split_k) * partial_bytes / PARTIAL_BYTES_A_CLOCK
    return issue * plan.warps_a_tile / 4 + waits
