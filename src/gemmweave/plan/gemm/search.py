"""The gemm plans that fit a problem."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from gemmweave.errors import UnsupportedError
from gemmweave.ir.graph import Bits, Graph, Operand
from gemmweave.plan.choices import Choices
from gemmweave.plan.gemm.plan import SCHEDULES, GemmPlan, choose_copies, matrix_bytes_of
from gemmweave.plan.gpus import KIB
from gemmweave.plan.memory import ceil_div
from gemmweave.plan.problem import Problem
from gemmweave.plan.stages import stages_of

MAX_SPLIT_SCRATCH = 64_000_000
MAX_STAGES = 12
BAND_ROWS = 2048  # a wave of blocks then covers about a square
FLAT_BAND_ROWS, HELD_BYTES = 512, 10_000_000  # where L2 holds all weights anyway, whole rows are up to 4% faster
THIN_STAGE = 18 * KIB
SPLITS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
SIZES = range(16, 513, 16)


def is_gemm(graph: Graph) -> bool:
    """One stage, whose weights have one type and multiply the same input."""
    first, *later = stages_of(graph)
    shared = {(matmul.left, matmul.weight.dtype) for matmul in first.matmuls}
    return not later and len(shared) == 1 and isinstance(first.matmuls[0].left, Operand)


def gemm_plans(problem: Problem) -> list[GemmPlan]:
    choices = Choices(problem.options.plan)
    stages = choices.integer("stages", range(MAX_STAGES, 1, -1), range(2, 33))
    stagings = choices.integer("staging", (4 * KIB, 2 * KIB, KIB, 0), range(16 * KIB + 1))
    leanest = list(_shapes(problem, choices, stages[-1], stagings[-1]))
    choices.finish("gemm")
    plans = [_with_buffers(plan, stages, stagings) for plan in leanest if not _obstacle(plan)]
    if not plans:
        reason = _obstacle(min(leanest, key=_distance_from_fitting))
        raise UnsupportedError(f"no gemm kernel fits{' this plan' if problem.options.plan else ''}: {reason}")
    return plans


def _shapes(problem: Problem, choices: Choices, stages: int, staging: int) -> Iterator[GemmPlan]:
    gpu, stage = problem.gpu, stages_of(problem.graph)[0]
    weight = stage.matmuls[0].weight
    by_tma = gpu.has_wgmma and all(copy.kind.by_map for copy in choose_copies(problem).values())
    deep, shallow = 128 // weight.dtype.size, 64 // weight.dtype.size
    band_rows = FLAT_BAND_ROWS if by_tma and _suits_flat_bands(problem) else BAND_ROWS
    for run_time_k, schedule, swap, tile_k in product(
        choices.flag("run_time_k", (False,)),
        choices.word("schedule", SCHEDULES[:2] if by_tma else SCHEDULES[2:], SCHEDULES),
        choices.flag("swap", (False, True) if gpu.has_wgmma and problem.rows <= 256 else (False,)),
        choices.integer("tile_k", (deep,) if gpu.has_wgmma else (deep, shallow), (shallow, deep)),
    ):
        specialised = schedule != "multistage"
        groups = (2,) if schedule == "pingpong" else (1, 2, 3) if specialised else (1, 2)
        for warpgroups, blocks_per_sm in product(
            choices.integer("warpgroups", groups, range(1, 5)),
            choices.integer("blocks_per_sm", (1,) if specialised else (1, 2), range(1, 9)),
        ):
            for tile_m, tile_n in _tiles(problem, choices, swap, warpgroups):
                tiles = ceil_div(problem.rows, tile_m), max(1, ceil_div(stage.width, tile_n))
                idle = gpu.sms * blocks_per_sm // (tiles[0] * tiles[1] * problem.batches)
                splits = [count for count in SPLITS if count <= min(idle, weight.width // tile_k // 2)]
                for (cluster_m, cluster_n), split_k in product(
                    _clusters(choices, tiles if specialised else (1, 1)),
                    choices.integer("split_k", [1, *splits[-2:]], range(1, 129)),
                ):
                    shape = (warpgroups, blocks_per_sm, schedule, swap, tile_m, tile_n, tile_k, cluster_m, cluster_n)
                    tall = tile_n * cluster_n if swap else tile_m * cluster_m
                    (band,) = choices.integer("band", [ceil_div(band_rows, tall)], range(1, 1025))
                    yield GemmPlan(problem, *shape, split_k, band, run_time_k, stages, staging)


def _suits_flat_bands(problem: Problem) -> bool:
    """Not with an operand of the result's shape, which they read 4% slower (both measured on an H100)."""
    graph, stage = problem.graph, stages_of(problem.graph)[0]
    held = sum(matmul.weight.nbytes for matmul in stage.matmuls) <= HELD_BYTES
    return held and problem.rows > 2 * BAND_ROWS and not matrix_bytes_of(graph)


def _tiles(problem: Problem, choices: Choices, swap: bool, warpgroups: int) -> Iterator[tuple[int, int]]:
    stage, least = stages_of(problem.graph)[0], 64 * warpgroups  # what the warps need along one side
    if not problem.gpu.has_wgmma:
        sizes_m = _covering([16, 32, 64, 128, 256], problem.rows)[::-1]  # on a tie, tall is 2% faster
        sizes_n = _covering([16, 32, 64, 96, 128, 192, 256], max(stage.width, least))
    else:  # any multiple of 16 columns is one instruction, and an odd one may fill the chip
        rows, cols = (stage.width, problem.rows) if swap else (problem.rows, stage.width)
        heights, widths = _covering([64, 128, 192, 256], max(rows, least)), _covering(list(range(16, 257, 16)), cols)
        sizes_m, sizes_n = (widths, heights) if swap else (heights, widths)
    return product(choices.integer("tile_m", sizes_m, SIZES), choices.integer("tile_n", sizes_n, SIZES))


def _covering(sizes: list[int], extent: int) -> list[int]:
    """Up to the first that covers the extent."""
    return [size for size in sizes if size < extent] + [size for size in sizes if size >= extent][:1]


def _clusters(choices: Choices, tiles: tuple[int, int]) -> list[tuple[int, int]]:
    """Pairs, unless pinned: larger clusters leave SMs unused. A short x is not worth sharing: L2 holds it."""
    down = choices.integer("cluster_m", (1, 2)[: tiles[0]], (1, 2, 4))
    across = choices.integer("cluster_n", (1, 2)[: tiles[1]] if tiles[0] >= 8 else (1,), (1, 2, 4))
    return [(m, n) for m, n in product(down, across) if m * n <= max(2, down[0] * across[0])]


def _with_buffers(lean: GemmPlan, stages: list[int], stagings: list[int]) -> GemmPlan:
    """Four stages come first, then staging, then a deeper ring."""
    grid, room = lean.grid, lean.problem.gpu.shared_limit(lean.blocks_per_sm) - lean.shared_bytes - 512
    turns = ceil_div(
        ceil_div(lean.problem.rows, grid.tile_rows) * grid.tiles_across * lean.problem.batches, grid.max_blocks
    )
    blocks = MAX_STAGES if lean.run_time_k else turns * ceil_div(lean.k_blocks, lean.split_k)
    useful = blocks + 1 if lean.specialised else 4

    if lean.stage_bytes <= THIN_STAGE:  # leave room for the next kernel's block to start beside this one
        room = min(room, lean.problem.gpu.shared_limit(2) - lean.shared_bytes - 512)

    def depth_beside(staging: int) -> int:
        left = room - (staging - lean.staging) * 4 * lean.warpgroups * len(lean.stores)
        return min(lean.stages + left // lean.stage_bytes, stages[0], max(useful, lean.stages))

    wanted = min(4, max(depth_beside(lean.staging), lean.stages))
    staging = next((each for each in stagings if depth_beside(each) >= wanted), lean.staging)
    if lean.swap and lean.tile_m <= 32:
        staging = lean.staging  # for so few rows, staging would only add latency
    return replace(lean, stages=max(depth_beside(staging), lean.stages), staging=staging)


def _obstacle(plan: GemmPlan) -> str | None:
    gpu, problem = plan.problem.gpu, plan.problem
    if plan.swap and not gpu.has_wgmma:
        return f"swap needs wgmma, which {gpu.arch} lacks"
    masks = any(isinstance(each, Bits) for each in plan.stage.operands)
    if plan.swap and (masks or any(each.reduction not in (None, "absmax") for each in plan.stage.written)):
        return "swap does not go with .sum, or with masks of bits"
    if plan.split_k > 1 and plan.stage.written != plan.stage.outputs:
        return "split_k does not go with the .sum of an input"
    if plan.schedule == "pingpong" and plan.warpgroups != 2:
        return "the pingpong schedule takes two warpgroups"
    if not plan.warp_tile:
        return f"a tile of {plan.tile_m} x {plan.tile_n} does not divide among {plan.warps_a_tile} warps"
    if gpu.has_wgmma and plan.sums[1] > 256:
        return f"a wgmma has at most 256 columns, and all weights together would need {plan.sums[1]}"
    if plan.registers > plan.register_limit:
        return plan.shortage()
    if reason := plan.wgmma_obstacle(plan.part[1]):
        return reason
    if plan.specialised and not (gpu.has_wgmma and all(feed.copy.kind.by_map for feed in plan.feeds)):
        return f"the {plan.schedule} schedule needs sm_90, and TMA for x and the weights"
    if plan.grid.cluster > (8 if plan.specialised else 1):
        return "clusters need the cooperative or pingpong schedule, and have at most 8 blocks"
    if any(feed.tile.outer % (8 * feed.tile.shares) for feed in plan.feeds):
        return "each block of a cluster must load whole groups of 8 rows of a shared tile"
    if plan.run_time_k and plan.split_k > 1:
        return "run_time_k does not go with split_k"
    if plan.split_k > plan.k_blocks:
        return f"split_k is {plan.split_k}, but K has only {plan.k_blocks} blocks of {plan.tile_k}"
    if plan.split_scratch and plan.split_scratch.bytes(problem.rows, problem.batches) > MAX_SPLIT_SCRATCH:
        return "split-K would need more than 64 MB of workspace"
    return plan.shortage()


def _distance_from_fitting(plan: GemmPlan) -> tuple[bool, int]:
    """Whose obstacle to report: one that no other choice would have removed."""
    return plan.warp_tile is None, plan.registers if plan.warp_tile else 0
