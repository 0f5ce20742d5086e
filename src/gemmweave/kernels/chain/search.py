"""The chain plans that fit a problem."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from gemmweave.errors import UnsupportedError
from gemmweave.ir.dtypes import FP32
from gemmweave.ir.graph import Graph
from gemmweave.ir.nodes import Load, Over
from gemmweave.ir.scaling import Quantized, Rescaled, ScaledContract
from gemmweave.ir.shaping import Concat
from gemmweave.kernels.chain.plan import ChainPlan, can_cover
from gemmweave.kernels.chain.tiling import pairable
from gemmweave.kernels.planning.cost import bytes_per_row
from gemmweave.kernels.planning.levels import levels_of
from gemmweave.kernels.planning.options import COPIES
from gemmweave.kernels.planning.outputs import can_tma_store, has_unaligned_rows
from gemmweave.kernels.planning.pins import Pins
from gemmweave.kernels.planning.problem import Problem
from gemmweave.kernels.planning.realign import realignments
from gemmweave.kernels.planning.tiles import ceil_div, choose_copy
from gemmweave.target.architectures import KIB
from gemmweave.target.instructions import WIDEST_MMA

# On one SM. Fewer leave device memory idle, and twice as many make it 5% slower (measured on an H100).
BYTES_IN_FLIGHT = 24 * KIB
BYTES_PER_SHARE = 160 * KIB  # enough to pay for starting a block
RING_BYTES = 64 * KIB  # what it takes to cover L2's latency, beside the blocks in use
MAX_SLOTS = 10
INPUT_COPIES = (*COPIES, "cover")
BUFFERS = {
    "stages": lambda now: (now - 1, now + 1, now + 3),
    "staging": lambda now: (0, 2 * KIB, 4 * KIB),
    "slots": lambda now: (now // 2,),
}


def refusal(graph: Graph) -> str | None:
    if any(isinstance(node, Concat) for node in graph.nodes):
        return "only a rows kernel joins arrays"
    if graph.is_routed:
        return "a chain kernel has no gathered rows and no groups"
    if any(isinstance(node, ScaledContract | Quantized | Rescaled) for node in graph.nodes):
        return "a chain kernel has no block scales"
    if graph.outer_sums:
        return "a chain kernel does not sum a weight's gradient"
    return "only a gemm kernel sums a matmul's input" if any(output.mainloop for output in graph.outputs) else None


def plans(problem: Problem, pins: Pins) -> list[ChainPlan]:
    """The plans with each way to bring the operands in."""
    (stage_rows,) = pins.flag("stage_rows", [any(has_unaligned_rows(problem, each) for each in problem.graph.outputs)])
    inputs = [matmul.left for matmul in problem.graph.matmuls if isinstance(matmul.left, Load)]
    uncovered = [each for each in inputs if not (can_cover(problem, each) or problem.is_contiguous(each, 16))]
    found, refusals = [], []
    for realign, aligned in realignments(problem, pins, uncovered):
        aligned = aligned if _suits_wgmma(aligned) else replace(aligned, gpu=aligned.gpu.without_wgmma())
        for input_copy in pins.word("input_copy", _input_copies(aligned, inputs), legal=INPUT_COPIES):
            try:
                found += _plans(aligned, pins, realign=realign, input_copy=input_copy, stage_rows=stage_rows)
            except UnsupportedError as error:
                refusals.append(error)
    if not found:
        raise refusals[0]
    return found


def _suits_wgmma(problem: Problem) -> bool:
    """wgmma reads an fp32 weight as it lies in shared memory, so that must be along K, and for TF32 rounded by TMA.

    mma.sync is much slower, but has every weight in registers on its way.
    """
    copies = (choose_copy(problem, each.weight) for each in problem.graph.matmuls if each.weight.dtype is FP32)
    return all(not each.transposed and (each.kind.by_map or not problem.options.tf32) for each in copies)


def _input_copies(problem: Problem, inputs: list[Load]) -> list[str]:
    """TMA is slow on rows that split sectors, so there cp.async is a rival."""
    if any(can_cover(problem, each) for each in inputs):
        return ["cover"]
    is_open = problem.options.copy == "auto" and problem.gpu.has_tma
    return ["auto", "cp_async"] if is_open and any(map(problem.splits_sectors, inputs)) else ["auto"]


def _plans(problem: Problem, pins: Pins, **copies: Any) -> list[ChainPlan]:
    """Each tiling is tried in each kind of block, with the smallest buffers. One that fits then gets better ones."""
    staged = copies["stage_rows"] or any(can_tma_store(problem, output) for output in problem.graph.outputs)
    stages = pins.integer("stages", (0, 1, 2, 3, 4), range(17))
    stagings = pins.integer("staging", (0, KIB, 2 * KIB) if staged else (0,), range(16 * KIB + 1))
    slots = pins.integer("slots", range(2, MAX_SLOTS + 1), range(33))
    lines = pins.flag("whole_lines", (False, True) if problem.gpu.has_tma else (False,))
    tilings, blocks = list(_tilings(problem, pins)), [block | copies for block in _blocks(problem, pins)]

    distinct = {(plan.warp_rows, plan.layers, *plan.tiling.residences.values()): plan for plan in tilings[::-1]}
    # Most of what does not fit is short of registers, and that is quick to find.
    roomy = [plan for plan in distinct.values() if plan.registers <= 255]
    leanest = [
        _lean(replace(plan, whole_lines=lines[0], **block), stages, stagings, slots)
        for plan in roomy or [min(tilings, key=lambda plan: plan.registers)]
        for block in blocks
    ]
    fitting = [plan for plan in leanest if not _obstacle(plan) and _worth_trying(plan)]
    fitting = fitting or [plan for plan in leanest if not _obstacle(plan)]
    if not fitting:
        reason = _obstacle(min(leanest, key=_distance_from_fitting))
        raise UnsupportedError(f"no chain kernel fits{' this plan' if pins else ''}: {reason}")
    if len(lines) > 1:
        fitting += _with_whole_lines(fitting, stages, stagings, slots)
    return [_with_buffers(plan, stages, stagings, slots) for plan in fitting]


def _with_whole_lines(plans: list[ChainPlan], *buffers: Sequence[int]) -> list[ChainPlan]:
    """The plans whose tiles change when they are padded to whole lines, and that then still fit."""
    if all(matmul.weight.width * matmul.weight.dtype.size % 128 == 0 for matmul in plans[0].problem.graph.matmuls):
        return []
    wider = (_lean(replace(plan, whole_lines=True), *buffers) for plan in plans)
    return [new for old, new in zip(plans, wider, strict=True) if new.parts != old.parts and not _obstacle(new)]


def _tilings(problem: Problem, pins: Pins) -> Iterator[ChainPlan]:
    gpu, graph = problem.gpu, problem.graph
    tall = ceil_div(problem.rows, 64) * problem.batches > gpu.sms and all(each.is_plain for each in graph.outputs)
    widest = max((matmul.left.width for matmul in graph.matmuls if isinstance(matmul.left, Load)), default=0)
    wide = any(level.width > WIDEST_MMA for level in levels_of(graph)[:-1])
    values: dict[str, list[Any]] = {
        "warp_rows": pins.integer("warp_rows", (16, 32) if tall else (16,), (16, 32, 64)),
        "slice": pins.integer("slice", (32, 64, 128, 256), range(16, 257, 16)),
        "paired": _pairings(problem, pins),
        "overlap": pins.flag("overlap", (False, True) if gpu.has_wgmma else (False,)),
        "parked": pins.flag("parked", (False, True) if gpu.has_wgmma and wide else (False,)),
        "deep": pins.flag("deep", (False, True) if widest > WIDEST_MMA else (False,)),
        "run_time_k": pins.flag("run_time_k", (False,)),
    }
    plans = (ChainPlan(problem=problem, **dict(zip(values, each, strict=True))) for each in product(*values.values()))
    return (plan for plan in plans if not plan.parked or plan.warp_rows == 16 or "warp_rows" in pins)


def _pairings(problem: Problem, pins: Pins) -> list[tuple[int, ...]]:
    """The sets of layers to pair: none, those too wide to be whole, the widest that do not touch, or all."""
    levels = levels_of(problem.graph)
    able = [index for index in range(len(levels)) if pairable(levels, index)]
    wide = [index for index in able if levels[index].width > WIDEST_MMA]
    multiplying = [index for index in able if levels[index].matmuls or index in wide]
    apart: list[int] = []
    for index in sorted(multiplying, key=lambda index: -levels[index].width):
        if index - 1 not in apart and index + 1 not in apart:
            apart.append(index)
    usual = (tuple(sorted(each)) for each in ([], wide, apart, multiplying))
    return pins.subset("paired", list(dict.fromkeys(usual)), able)


def _blocks(problem: Problem, pins: Pins) -> Iterator[dict[str, Any]]:
    """The fields of a plan that concern a whole block."""
    gpu = problem.gpu
    tiles_per_sm = ceil_div(ceil_div(problem.rows, 64) * problem.batches, gpu.sms)
    usual_share = ceil_div(BYTES_PER_SHARE, 64 * max(sum(bytes_per_row(problem.graph)), 1))
    counts_warps = any(output.over is Over.ALL for output in problem.graph.outputs)
    resident_blocks = (1, 2, 4) if problem.batches > 1 else (1, 2)
    for streamed in _streamings(problem, pins):
        most = min(tiles_per_sm, 3 if streamed else 6)
        for warpgroups, blocks_per_sm, share, cluster, stagger in product(
            pins.integer("warpgroups", range(1, most + 1), range(1, 9)),
            pins.integer("blocks_per_sm", (1,) if streamed else resident_blocks, range(1, 9)),
            pins.integer("share", (0,) if streamed or counts_warps else (0, usual_share), range(1 << 16)),
            pins.integer("cluster", (1, 2) if streamed and gpu.has_clusters else (1,), (1, 2)),
            pins.flag("stagger", (False, True) if streamed and gpu.has_wgmma else (False,)),
        ):
            # Several blocks on an SM pay only where blocks load weights often: one computes while another waits.
            shared = "share" in pins or not share or (blocks_per_sm > 1 and tiles_per_sm > 8 * share)
            several = (share or problem.batches > 1) and warpgroups * blocks_per_sm <= 6
            if shared and ("blocks_per_sm" in pins or blocks_per_sm == 1 or several):
                block = {"warpgroups": warpgroups, "blocks_per_sm": blocks_per_sm, "share": share}
                yield block | {"streamed": streamed, "cluster": cluster, "stagger": stagger}


def _streamings(problem: Problem, pins: Pins) -> list[tuple[int, ...]]:
    """The sets of layers to stream.

    That is none if the weights may fit. If they may not, it is all but the smallest, which stay in a sixth of shared
    memory. Where shared memory is small, it is also all of them.
    """
    graph, room = problem.graph, problem.gpu.shared_limit()
    sizes = {
        index: sum(matmul.weight.nbytes for matmul in level.matmuls)
        for index, level in enumerate(levels_of(graph))
        if level.matmuls
    }
    total = sum(each.nbytes for each in {matmul.weight for matmul in graph.matmuls})
    streamed = sorted(sizes, key=sizes.__getitem__)
    kept = 0
    while streamed[1:] and (kept := kept + sizes[streamed[0]]) <= room // 6:
        del streamed[0]
    usual: list[tuple[int, ...]] = [()] if total < room else []
    if total > room // 2 or kept > room:
        usual.append(tuple(sorted(streamed)))
    if any(pins.get(name) for name in ("run_time_k", "stagger", "slots")) or pins.get("cluster") == 2:
        usual = [tuple(sizes)]
    elif total > room // 2 and len(streamed) < len(sizes) and room < 128 * KIB:
        usual.append(tuple(sizes))
    return pins.subset("streamed", usual, list(sizes))


def _lean(plan: ChainPlan, stages: Sequence[int], stagings: Sequence[int], slots: Sequence[int]) -> ChainPlan:
    """The plan with the smallest buffers that it can work with."""
    needs_stream = any(plan.tiling.residences[each] != "fragment" for each in plan.tiling.inputs)
    depth = next((each for each in stages if each > 0 or not needs_stream), stages[0])
    count = next((each for each in slots if each >= plan.fewest_slots), slots[0]) if plan.streamed else 0
    return replace(plan, stages=depth, staging=stagings[0], slots=count)


def _with_buffers(lean: ChainPlan, stages: list[int], stagings: list[int], slots: list[int]) -> ChainPlan:
    """The plan with the best buffers that fit. They cost only shared memory, so they need no search of their own."""
    tiling, rows = lean.tiling, lean.warpgroups * lean.blocks_per_sm * 4 * lean.warp_rows
    deep = [each for each in tiling.inputs if tiling.residences[each] == "deep"]
    widths = (tiling.block_depth(each) if each in deep else each.width for each in tiling.inputs)
    stage_bytes = rows * sum(width * each.dtype.size for width, each in zip(widths, tiling.inputs, strict=True))
    rounds = ceil_div(lean.problem.rows * lean.problem.batches, rows * lean.problem.gpu.sms)
    ideal = ceil_div(BYTES_IN_FLIGHT, max(stage_bytes, 1))
    ideal = ideal + 2 if deep else min(ideal, rounds if rounds > 2 else 1)  # a second tile would delay the first

    def preference(pair: tuple[int, int]) -> tuple[float, ...]:
        """The lowest is best: any stages before none, staging if it gains, and then stages near the ideal."""
        depth, staging = pair
        if rounds == 1 and not deep and not lean.streamed:
            return depth == 0, depth, staging  # with nothing to overlap, staging only adds latency
        return depth == 0, (staging == 0) == lean.gains_by_staging, abs(depth - ideal), -staging

    options = sorted((pair for pair in product(stages, stagings) if pair[0] >= lean.stages), key=preference)
    if not lean.ring:
        plans = (replace(lean, stages=depth, staging=staging) for depth, staging in options)
        return next(plan for plan in plans if not plan.shortage())

    # Enough slots come first, then the other buffers, then more slots.
    limit, slot = lean.problem.gpu.shared_limit(lean.blocks_per_sm), lean.ring.slot_bytes + 16
    enough = min(2 + ceil_div(RING_BYTES, 2 * slot), lean.slots + (limit - lean.shared_bytes) // slot, slots[-1])
    plans = (replace(lean, stages=depth, staging=size, slots=max(enough, lean.slots)) for depth, size in options)
    plan = next(plan for plan in plans if not plan.shortage())
    return replace(plan, slots=min(plan.slots + (limit - plan.shared_bytes) // slot, slots[-1]))


def _worth_trying(plan: ChainPlan) -> bool:
    """Under `stagger` a turn should hold no epilogue, so a paired layer's slice must be one subtile.

    Nor should it hold a gated layer that reads a parked input, which takes a third longer (measured on an H100).
    """
    whole = all(plan.layers[index].subtile == plan.layers[index].slice for index in plan.paired)
    parked_gate = plan.parked and any(len(layer.level.matmuls) > 1 for layer in plan.layers)
    return (
        not plan.stagger or (whole and not plan.overlap and not parked_gate) or "stagger" in plan.problem.options.plan
    )


def _obstacle(plan: ChainPlan) -> str | None:
    gpu, residences = plan.problem.gpu, plan.tiling.residences
    if plan.registers > plan.register_limit:
        return plan.shortage()
    split = [each for each in plan.problem.graph.matmuls if gpu.has_wgmma and plan.problem.splits(each)]
    if split and (plan.warp_rows != 16 or any(plan.weights[each].streamed for each in split)):
        return "fp32 needs warp_rows of 16, and its weights resident in shared memory, with their residuals"
    if plan.parked and not (gpu.has_wgmma and plan.warp_rows == 16):
        return "parked needs wgmma, and warp_rows of 16"
    if not plan.stages and any(residences[each] != "fragment" for each in plan.tiling.inputs):
        return "a parked or deep input needs stages of 1 or more"
    if plan.reductions and (plan.warp_rows != 16 or plan.share):
        return "a reduction needs warp_rows of 16, and a share of 0"
    if plan.run_time_k and (reason := _why_k_is_fixed(plan)):
        return f"run_time_k needs {reason}"
    if not plan.ring:
        return "cluster and stagger need streamed weights" if plan.cluster > 1 or plan.stagger else plan.shortage()
    if plan.tile_rows > 1024 or plan.share:
        return "streaming needs a tile of at most 1024 rows, and a share of 0"
    if plan.cluster > 1 and not (gpu.has_clusters and plan.ring.by_tma):
        return "a cluster needs sm_90, and TMA for the streamed weights"
    if plan.stagger and (plan.warpgroups == 1 or "deep" in residences.values()):
        return "stagger needs two warpgroups or more, and no deep input"
    if plan.slots < plan.fewest_slots:
        return f"the ring needs {plan.fewest_slots} slots or more"
    widest = max(layer.slice for layer in plan.layers if layer.level.matmuls)
    if reason := plan.wgmma_obstacle(widest):
        return reason
    return plan.shortage()


def _why_k_is_fixed(plan: ChainPlan) -> str | None:
    graph = plan.problem.graph
    x = graph.matmuls[0].left if graph.matmuls else None
    if not isinstance(x, Load) or any(x in layer.level.operands for layer in plan.layers):
        return "a first input that is only multiplied"
    if not all(source.streamed for matmul, source in plan.weights.items() if matmul.left is x):
        return "the first input's weights streamed"
    return None


def _distance_from_fitting(plan: ChainPlan) -> tuple[float, ...]:
    """Orders plans so that the first one's obstacle is one that no other choice would have removed."""
    return plan.stagger, plan.cluster, max(plan.registers - plan.register_limit, 0), plan.shared_bytes
