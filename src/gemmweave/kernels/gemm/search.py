"""The gemm plans that fit a problem."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from gemmweave.errors import UnsupportedError
from gemmweave.ir.graph import Graph, group_count
from gemmweave.ir.nodes import Load, Over
from gemmweave.ir.routing import Gathered
from gemmweave.ir.scaling import BLOCK, ScaledContract, scales_of
from gemmweave.kernels.gemm.plan import SCHEDULES, GemmPlan, matrix_bytes_of, suits_a_producer
from gemmweave.kernels.planning.levels import levels_of
from gemmweave.kernels.planning.outputs import has_unaligned_rows
from gemmweave.kernels.planning.pins import Pins
from gemmweave.kernels.planning.problem import Problem
from gemmweave.kernels.planning.realign import realignments
from gemmweave.kernels.planning.terms import terms_of
from gemmweave.kernels.planning.tiles import ceil_div, padded
from gemmweave.target.architectures import KIB
from gemmweave.target.instructions import WIDEST_MMA

MAX_STAGES = 12
RASTER_ROWS = 2048  # the height of a raster group, at which a wave of blocks covers about a square
# Where L2 holds all weights anyway, flatter groups are up to 4% faster.
FLAT_RASTER_ROWS, L2_HELD_BYTES = 512, 10_000_000
THIN_STAGE = 18 * KIB
SPLITS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
STREAM_K = 8  # k-blocks: about what it costs to hand a tile's sums to another block
OUT_OF_STEP = 8  # workers that are at different places in K miss L2, and lose about one k-block in so many
MAX_STREAMED_WAVES = 8  # with more, an uneven one costs no more than that
MAX_SWAPPED_ROWS = 512
MOST_MATRIX_BYTES = 24
SMALL_TILE, MANY_WAVES, LARGE_WEIGHT = 128 * 160, 3, 256
TILE_SIZES = range(16, 513, 16)
BUFFERS = {
    "stages": lambda now: (now - 1, now + 1, now + 3),
    "staging": lambda now: (0, 2 * KIB, 4 * KIB),
    "stream_k": lambda now: (now // 2, now * 2),
    "band": lambda now: (now // 2, now * 2),
}


def refusal(graph: Graph) -> str | None:
    terms = terms_of(graph)
    if not terms:
        return "a gemm kernel multiplies one input by weights of one width, or adds matmuls up"
    if any(isinstance(each, Gathered) for each in levels_of(graph)[0].operands):
        return "a gemm kernel gathers only its input"
    if len({(left, right and right.block_rows) for left, right in map(scales_of, graph.matmuls)}) > 1 or (
        len(terms.matmuls) > 1 and any(isinstance(each, ScaledContract) for each in graph.matmuls)
    ):
        return "a gemm kernel has one input with block scales, and weights whose blocks are alike"
    if len(graph.ends) > 1 or len({group_count(each.weight) for each in graph.matmuls}) > 1:
        return "a gemm kernel has one grouping, which all or none of its weights follow"
    if graph.ends and (terms.scaling or any(y.over and y.over.takes_rows for y in graph.outputs)):
        return "a gemm kernel with groups neither scales a term of a sum, nor sums over the rows"
    return None


def has_rivals(graph: Graph) -> bool:
    """A chain can add matmuls up too. And it reads matrices as it needs them, where a GEMM holds some of each ahead."""
    return len({matmul.left for matmul in graph.matmuls}) > 1 or matrix_bytes_of(graph) > MOST_MATRIX_BYTES


def plans(problem: Problem, pins: Pins) -> list[GemmPlan]:
    """Each shape is first tried with its smallest buffers. One that fits then gets the best that it has room for."""
    stages = pins.integer("stages", usual=range(MAX_STAGES, 1, -1), legal=range(2, 33))
    stagings = pins.integer("staging", usual=(4 * KIB, 2 * KIB, KIB, 0), legal=range(16 * KIB + 1))
    (stage_rows,) = pins.flag("stage_rows", [any(has_unaligned_rows(problem, each) for each in problem.graph.outputs)])
    inputs = [matmul.left for matmul in problem.graph.matmuls if isinstance(matmul.left, Load)]
    leanest = [
        GemmPlan(
            problem=aligned, realign=realign, stage_rows=stage_rows, stages=stages[-1], staging=stagings[-1], **shape
        )
        for realign, aligned in realignments(problem, pins, inputs)
        for shape in _shapes(aligned, pins)
    ]
    fitting = [_with_buffers(plan, stages, stagings) for plan in leanest if not _obstacle(plan)]
    if not fitting:
        reason = _obstacle(min(leanest, key=_distance_from_fitting))
        raise UnsupportedError(f"no gemm kernel fits{' this plan' if pins else ''}: {reason}")
    return fitting


def _shapes(problem: Problem, pins: Pins) -> Iterator[dict[str, Any]]:
    """The fields of a plan other than its buffers."""
    gpu, size = problem.gpu, problem.graph.matmuls[0].weight.dtype.size
    by_producer, together = suits_a_producer(problem), _rows_together(problem)
    deep, shallow = 128 // size, 64 // size
    depths = (deep,) if isinstance(problem.graph.matmuls[0], ScaledContract) else (deep, shallow)
    prunes = not problem.options.plan and _has_room_for_large_tiles(problem)
    raster_rows = FLAT_RASTER_ROWS if by_producer and _suits_flat_raster(problem) else RASTER_ROWS
    for run_time_k, schedule, swap, tile_k in product(
        pins.flag("run_time_k", usual=(False,)),
        pins.word("schedule", usual=SCHEDULES[:2] if by_producer else SCHEDULES[2:], legal=SCHEDULES),
        pins.flag("swap", usual=(False, True) if gpu.has_wgmma and together <= MAX_SWAPPED_ROWS else (False,)),
        pins.integer("tile_k", usual=(deep,) if gpu.has_wgmma else depths, legal=depths[::-1]),
    ):
        has_producer = schedule != "multistage"
        groups = {"cooperative": (1, 2, 3), "pingpong": (2,), "multistage": (1, 2)}[schedule]
        for warpgroups, blocks_per_sm in product(
            pins.integer("warpgroups", usual=groups, legal=range(1, 5)),
            pins.integer("blocks_per_sm", usual=(1,) if has_producer else (1, 2), legal=range(1, 9)),
        ):
            block = {"run_time_k": run_time_k, "schedule": schedule, "swap": swap, "tile_k": tile_k}
            block |= {"warpgroups": warpgroups, "blocks_per_sm": blocks_per_sm}
            for tile_m, tile_n in _tiles(problem, pins, swap, 1 if schedule == "pingpong" else warpgroups):
                at_once = 2 if schedule == "pingpong" else blocks_per_sm
                if prunes and _is_too_small(problem, tile_m, tile_n, at_once):
                    continue
                down, across = ceil_div(together, tile_m), max(1, ceil_div(problem.graph.matmuls[0].width, tile_n))
                for (cluster_m, cluster_n), (split_k, stream_k) in product(
                    _clusters(pins, down, across) if has_producer else _clusters(pins, 1, 1),
                    _sharings(problem, pins, down * across * problem.batches / blocks_per_sm / gpu.sms, tile_k),
                ):
                    height = tile_n * cluster_n if swap else tile_m * cluster_m
                    (band,) = pins.integer("band", usual=[ceil_div(raster_rows, height)], legal=range(1, 1025))
                    tile = {"tile_m": tile_m, "tile_n": tile_n, "cluster_m": cluster_m, "cluster_n": cluster_n}
                    yield block | tile | {"split_k": split_k, "stream_k": stream_k, "band": band}


def _rows_together(problem: Problem) -> int:
    """The rows that meet one weight. With groups it is twice their mean, since they are never even."""
    return min([problem.rows, *(ceil_div(2 * problem.rows, ends.width) for ends in problem.graph.ends)])


def _has_room_for_large_tiles(problem: Problem) -> bool:
    """Promotion, or an epilogue with many arrays, takes the registers that those need."""
    graph, first = problem.graph, problem.graph.matmuls[0]
    is_light = matrix_bytes_of(graph) <= 4 and len(graph.outputs) <= 3 and len(graph.loads) <= 8
    is_large = min(first.width, first.weight.width) >= LARGE_WEIGHT
    is_large &= not graph.ends or _rows_together(problem) > MAX_SWAPPED_ROWS
    return is_large and is_light and problem.gpu.has_wgmma and not problem.promotes(first)


def _is_too_small(problem: Problem, tile_m: int, tile_n: int, at_once: int) -> bool:
    """A small tile loads more for each product, so it pays only where large ones would not fill the chip.

    Most tiles are small, and leaving them out is what makes a large GEMM quick to plan.
    """
    (first, *_), sms = problem.graph.matmuls, problem.gpu.sms
    weights = sum(each.left is first.left for each in problem.graph.matmuls)
    waves = (problem.fewest_rows or problem.rows) * problem.batches * first.width / (tile_m * tile_n * sms)
    return at_once * tile_m * tile_n * weights < SMALL_TILE and waves >= MANY_WAVES * at_once


def _sharings(problem: Problem, pins: Pins, waves: float, tile_k: int) -> list[tuple[int, int]]:
    """The values of split_k and stream_k to try, for a tile that makes so many waves at the problem's rows."""
    graph = problem.graph
    k_blocks = max(matmul.weight.width for matmul in graph.matmuls) // tile_k
    splits = [count for count in SPLITS if count <= min(1 / waves, k_blocks // 2)]
    fewest_waves = waves * (problem.fewest_rows or problem.rows) / problem.rows
    sums_columns = any(each.over and each.over.takes_rows for each in graph.outputs)  # whose scratch would grow with M
    streams = k_blocks > STREAM_K and fewest_waves < MAX_STREAMED_WAVES and not sums_columns and "split_k" not in pins
    least_gain = max(STREAM_K, k_blocks // OUT_OF_STEP)
    if graph.ends:
        splits, streams = [], False
    pairs = product(
        pins.integer("split_k", usual=[1, *splits[-2:]], legal=range(1, 129)),
        pins.integer("stream_k", usual=(0, min(least_gain, 1024)) if streams else (0,), legal=range(1025)),
    )
    return [(split_k, stream_k) for split_k, stream_k in pairs if split_k == 1 or not stream_k or "split_k" in pins]


def _suits_flat_raster(problem: Problem) -> bool:
    """Flat groups read an operand of the result's shape 4% slower (measured on an H100), so that rules them out."""
    is_held = not problem.graph.ends and sum(matmul.weight.nbytes for matmul in problem.graph.matmuls) <= L2_HELD_BYTES
    return is_held and problem.rows > 2 * RASTER_ROWS and not matrix_bytes_of(problem.graph)


def _tiles(problem: Problem, pins: Pins, swap: bool, warpgroups: int) -> Iterator[tuple[int, int]]:
    width, least = problem.graph.matmuls[0].width, 64 * warpgroups  # what the warps need along one side
    height = _rows_together(problem)
    if any(each.is_quantized for each in problem.graph.outputs):
        width = padded(width, BLOCK)
    if not problem.gpu.has_wgmma:
        sizes_m = _covering([16, 32, 64, 128, 256], height)[::-1]  # on a tie, tall is 2% faster
        sizes_n = _covering([16, 32, 64, 96, 128, 192, 256], max(width, least))
    else:  # any multiple of 16 columns is one instruction, and an odd one may fill the chip
        rows, cols = (width, height) if swap else (height, width)
        heights, widths = _covering([64, 128, 192, 256], max(rows, least)), _covering(list(range(16, 257, 16)), cols)
        heights = [each for each in heights if each % least == 0] or heights
        sizes_m, sizes_n = (widths, heights) if swap else (heights, widths)
    return product(pins.integer("tile_m", sizes_m, TILE_SIZES), pins.integer("tile_n", sizes_n, TILE_SIZES))


def _covering(sizes: list[int], extent: int) -> list[int]:
    """The sizes up to the first that covers the extent."""
    return [size for size in sizes if size < extent] + [size for size in sizes if size >= extent][:1]


def _clusters(pins: Pins, tiles_down: int, tiles_across: int) -> list[tuple[int, int]]:
    """Pairs, unless others are pinned: larger clusters leave SMs unused. A short x is not shared, as L2 holds it."""
    shares_x = tiles_down >= 8 and tiles_across > 1
    down = pins.integer("cluster_m", usual=(1, 2) if tiles_down > 1 else (1,), legal=(1, 2, 4))
    across = pins.integer("cluster_n", usual=(1, 2) if shares_x else (1,), legal=(1, 2, 4))
    return [(m, n) for m, n in product(down, across) if m * n <= max(2, down[0] * across[0])]


def _with_buffers(lean: GemmPlan, stages: list[int], stagings: list[int]) -> GemmPlan:
    """Spends the spare shared memory: on four stages first, then on staging, then on a deeper ring."""
    problem, grid = lean.problem, lean.grid
    room = problem.gpu.shared_limit(lean.blocks_per_sm) - lean.shared_bytes - 512
    if lean.stage_bytes <= THIN_STAGE:  # leave room for the next kernel's block to start beside this one
        room = min(room, problem.gpu.shared_limit(2) - lean.shared_bytes - 512)
    waves = ceil_div(ceil_div(problem.rows, grid.tile_rows) * grid.tiles_across * problem.batches, grid.max_blocks)
    loads = MAX_STAGES if lean.run_time_k or lean.groups else waves * ceil_div(lean.k_blocks, lean.most_parts)
    useful = loads + 1 if lean.has_producer else 4

    def stages_beside(staging: int) -> int:
        left = room - (staging - lean.staging) * 4 * lean.warpgroups * len(lean.stores)
        return min(lean.stages + left // (lean.stage_bytes + lean.scale_bytes), stages[0], max(useful, lean.stages))

    wanted = max(min(4, stages_beside(lean.staging)), lean.stages)
    staging = next((each for each in stagings if stages_beside(each) >= wanted), lean.staging)
    if lean.swap and lean.tile_m <= 32:
        staging = lean.staging  # for so few rows, staging would only add latency
    return replace(lean, stages=max(stages_beside(staging), lean.stages), staging=staging)


def _obstacle(plan: GemmPlan) -> str | None:
    gpu, problem = plan.problem.gpu, plan.problem
    if plan.swap and not gpu.has_wgmma:
        return f"swap needs wgmma, which {gpu.arch} lacks"
    if plan.swap and (
        plan.level.constant_rows
        or plan.quantizes
        or any(each.bits is not None for each in plan.level.operands)
        or any(not each.is_plain and each.over is not Over.ALL for each in plan.level.written)
    ):
        return "swap does not go with .sum, with masks of bits, with quantising, or with columns' indices"
    if reason := _sharing_obstacle(plan):
        return reason
    if plan.schedule == "pingpong" and plan.warpgroups != 2:
        return "the pingpong schedule takes two warpgroups"
    if plan.quantizes and plan.tile_n % BLOCK:
        return f"to quantise, a tile needs whole blocks of {BLOCK} columns"
    if not plan.warp_tile:
        return f"a tile of {plan.tile_m} x {plan.tile_n} does not divide among {plan.warps_per_tile} warps"
    if plan.run_time_k and plan.scales:
        return "run_time_k does not go with block scales"
    if plan.terms.scaling and plan.converts:
        return "a sum of fp32 matmuls cannot scale one of them"
    if gpu.has_wgmma and plan.accumulators.cols > WIDEST_MMA:
        return f"a wgmma has at most {WIDEST_MMA} columns, and all weights together would need {plan.accumulators.cols}"
    if plan.registers > plan.register_limit:
        return plan.shortage()
    if reason := plan.wgmma_obstacle(plan.fold.cols):
        return reason
    if plan.has_producer and not suits_a_producer(problem):
        return f"the {plan.schedule} schedule needs sm_90, and TMA for x and the weights"
    if plan.grid.cluster > (8 if plan.has_producer and gpu.has_clusters else 1):
        return "clusters need the cooperative or pingpong schedule, and have at most 8 blocks"
    for load, name in zip(plan.level.matmuls[0].inputs[:2], ("cluster_n", "cluster_m"), strict=True):
        if problem.gathers(load) and getattr(plan, name) > 1:
            return f"each block gathers its own rows, so {name} must be 1"
    if any(each.tile.outer % (8 * each.tile.multicast) for each in plan.factors):
        return "each block of a cluster must load whole groups of 8 rows of a shared tile"
    if len(plan.terms.matmuls) > 1 and (plan.run_time_k or not plan.has_producer):
        return "a sum of matmuls needs the cooperative or pingpong schedule, and no run_time_k"
    if not plan.suits(problem.rows, problem.batches):
        return "its partial sums would need more than 64 MB of workspace"
    return plan.shortage()


def _sharing_obstacle(plan: GemmPlan) -> str | None:
    name = "stream_k" if plan.stream_k else "split_k"
    if not plan.shares_tiles:
        return None
    if plan.groups:
        return f"{name} does not go with groups"
    if plan.stream_k and plan.split_k > 1:
        return "stream_k does not go with split_k"
    if plan.level.written != plan.level.outputs:
        return f"{name} does not go with the .sum of an input"
    if plan.run_time_k:
        return f"run_time_k does not go with {name}"
    if plan.terms.scaling:
        return f"{name} does not go with a sum of matmuls that scales one of them"
    if plan.split_k > plan.k_blocks:
        return f"split_k is {plan.split_k}, but K has only {plan.k_blocks} blocks of {plan.tile_k}"
    if plan.stream_k and 2 * (plan.grid.max_blocks + 1) ** 2 * plan.k_blocks >= 1 << 32:
        return "stream_k counts in 32 bits, and K is too long for that"
    return None


def _distance_from_fitting(plan: GemmPlan) -> tuple[bool, int]:
    """Orders plans so that the first one's obstacle is one that no other choice would have removed."""
    return plan.warp_tile is None, plan.registers if plan.warp_tile else 0
