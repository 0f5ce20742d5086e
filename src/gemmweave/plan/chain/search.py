"""The chain plans that fit a problem."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from gemmweave.errors import UnsupportedError
from gemmweave.ir.graph import Operand
from gemmweave.plan.chain.plan import MAX_STEPS, ChainPlan
from gemmweave.plan.chain.tiling import WIDEST_SUMS, feeds
from gemmweave.plan.choices import Choices
from gemmweave.plan.cost import bytes_a_row
from gemmweave.plan.gpus import KIB
from gemmweave.plan.memory import can_tma_store, ceil_div
from gemmweave.plan.problem import Problem
from gemmweave.plan.stages import stages_of
from gemmweave.plan.steps import steps_of

# On an SM. Fewer leave device memory idle, and twice as many make it 5% slower (measured on an H100).
BYTES_IN_FLIGHT = 24 * KIB
BYTES_A_SHARE = 160 * KIB  # enough to pay for starting a block
RING_BYTES = 64 * KIB  # what it takes to cover L2's latency, beside the blocks in use
MAX_SLOTS = 10


def chain_plans(problem: Problem) -> list[ChainPlan]:
    if len(steps_of(problem.graph)) > MAX_STEPS:
        raise UnsupportedError(f"a chain kernel holds at most {MAX_STEPS} matmuls and norms")
    if any(output.summed_input for output in problem.graph.outputs):
        raise UnsupportedError("only a gemm kernel sums a matmul's input")
    choices = Choices(problem.options.plan)
    staged = any(can_tma_store(problem, output) for output in problem.graph.outputs)
    stages = choices.integer("stages", (0, 1, 2, 3, 4), range(17))
    stagings = choices.integer("staging", (0, KIB, 2 * KIB) if staged else (0,), range(16 * KIB + 1))
    slots = choices.integer("slots", range(2, MAX_SLOTS + 1), range(33))
    lines = choices.flag("whole_lines", (False, True) if problem.gpu.has_tma else (False,))
    tilings, blocks = list(_tilings(problem, choices)), list(_blocks(problem, choices))
    choices.finish("chain")

    distinct = {(plan.warp_rows, plan.layers, *plan.tiling.holdings.values()): plan for plan in tilings[::-1]}
    # Most of what does not fit is short of registers, and that is quick to find.
    roomy = [plan for plan in distinct.values() if plan.registers <= 255]
    leanest = [
        _lean(replace(plan, whole_lines=lines[0], **block), stages, stagings, slots)  # type: ignore[arg-type]
        for plan in roomy or [min(tilings, key=lambda plan: plan.registers)]
        for block in blocks
    ]
    fitting = [plan for plan in leanest if not _obstacle(plan) and _worth_trying(plan)]
    fitting = fitting or [plan for plan in leanest if not _obstacle(plan)]
    if not fitting:
        nearest = min(leanest, key=_distance_from_fitting)
        raise UnsupportedError(
            f"no chain kernel fits{' this plan' if problem.options.plan else ''}: {_obstacle(nearest)}"
        )
    if len(lines) > 1:
        fitting += _with_whole_lines(fitting, stages, stagings, slots)
    return [_with_buffers(plan, stages, stagings, slots) for plan in fitting]


def _with_whole_lines(plans: list[ChainPlan], *buffers: Sequence[int]) -> list[ChainPlan]:
    """Those that it changes, and that still fit."""
    if all(matmul.weight.width * matmul.weight.dtype.size % 128 == 0 for matmul in plans[0].problem.graph.matmuls):
        return []
    wider = (_lean(replace(plan, whole_lines=True), *buffers) for plan in plans)
    return [new for old, new in zip(plans, wider, strict=True) if new.parts != old.parts and not _obstacle(new)]


def _tilings(problem: Problem, choices: Choices) -> Iterator[ChainPlan]:
    gpu, graph, pins = problem.gpu, problem.graph, problem.options.plan
    tall = ceil_div(problem.rows, 64) * problem.batches > gpu.sms and not any(each.reduction for each in graph.outputs)
    widest = max((matmul.left.width for matmul in graph.matmuls if isinstance(matmul.left, Operand)), default=0)
    wide = any(stage.width > WIDEST_SUMS for stage in stages_of(graph)[:-1])
    for warp_rows, columns, paired, overlap, parked, deep, run_time_k in product(
        choices.integer("warp_rows", (16, 32) if tall else (16,), (16, 32, 64)),
        choices.integer("slice", (32, 64, 128, 256), range(16, 257, 16)),
        _pairings(problem, choices),
        choices.flag("overlap", (False, True) if gpu.has_wgmma else (False,)),
        choices.flag("parked", (False, True) if gpu.has_wgmma and wide else (False,)),
        choices.flag("deep", (False, True) if widest > WIDEST_SUMS else (False,)),
        choices.flag("run_time_k", (False,)),
    ):
        if not parked or warp_rows == 16 or "warp_rows" in pins:
            tiling = warp_rows, columns, paired, overlap, parked, deep, run_time_k
            yield ChainPlan(problem, 1, 1, 0, *tiling, (), 1, False, 0, 0, 0, False)


def _pairings(problem: Problem, choices: Choices) -> list[tuple[int, ...]]:
    """No layer, those that cannot be whole, the widest ones that do not touch, or all that can."""
    stages = stages_of(problem.graph)
    able = [index for index in range(len(stages)) if feeds(stages, index)]
    wide = [index for index in able if stages[index].width > WIDEST_SUMS]
    multiplying = [index for index in able if stages[index].matmuls or index in wide]
    apart: list[int] = []
    for index in sorted(multiplying, key=lambda index: -stages[index].width):
        if index - 1 not in apart and index + 1 not in apart:
            apart.append(index)
    usual = (tuple(sorted(each)) for each in ([], wide, apart, multiplying))
    return choices.subset("paired", list(dict.fromkeys(usual)), able)


def _blocks(problem: Problem, choices: Choices) -> Iterator[dict[str, object]]:
    gpu, pins = problem.gpu, problem.options.plan
    tiles_an_sm = ceil_div(ceil_div(problem.rows, 64) * problem.batches, gpu.sms)
    usual_share = ceil_div(BYTES_A_SHARE, 64 * max(sum(bytes_a_row(problem.graph)), 1))
    tallied = any(output.reduction == "absmax" for output in problem.graph.outputs)
    for streamed in _streamings(problem, choices):
        most = min(tiles_an_sm, 3 if streamed else 6)
        for warpgroups, blocks_per_sm, share, cluster, stagger in product(
            choices.integer("warpgroups", range(1, most + 1), range(1, 9)),
            choices.integer("blocks_per_sm", (1, 2, 4)[: 1 if streamed else 2 + (problem.batches > 1)], range(1, 9)),
            choices.integer("share", (0,) if streamed or tallied else (0, usual_share), range(1 << 16)),
            choices.integer("cluster", (1, 2) if streamed and gpu.has_wgmma else (1,), (1, 2)),
            choices.flag("stagger", (False, True) if streamed and gpu.has_wgmma else (False,)),
        ):
            # Several blocks on an SM pay only where blocks load weights often: one computes while another waits.
            shared = "share" in pins or not share or (blocks_per_sm > 1 and tiles_an_sm > 8 * share)
            several = (share or problem.batches > 1) and warpgroups * blocks_per_sm <= 6
            if shared and ("blocks_per_sm" in pins or blocks_per_sm == 1 or several):
                block = {"warpgroups": warpgroups, "blocks_per_sm": blocks_per_sm, "share": share}
                yield block | {"streamed": streamed, "cluster": cluster, "stagger": stagger}


def _streamings(problem: Problem, choices: Choices) -> list[tuple[int, ...]]:
    """None if the weights may fit. If they may not, all but the smallest, which fit a sixth of shared memory."""
    graph, room, pins = problem.graph, problem.gpu.shared_limit(), problem.options.plan
    sizes = {
        index: sum(matmul.weight.nbytes for matmul in stage.matmuls)
        for index, stage in enumerate(stages_of(graph))
        if stage.matmuls
    }
    total = sum(each.nbytes for each in {matmul.weight for matmul in graph.matmuls})
    streamed = sorted(sizes, key=sizes.__getitem__)
    kept = 0
    while streamed[1:] and (kept := kept + sizes[streamed[0]]) <= room // 6:
        del streamed[0]
    usual = [()] * (total < room) + [tuple(sorted(streamed))] * (total > room // 2 or bool(sizes and kept > room))
    if any(pins.get(name) for name in ("run_time_k", "stagger", "slots")) or pins.get("cluster") == 2:
        usual = [tuple(sizes)]
    elif sizes:
        usual += [tuple(sizes)] * (total > room // 2 and len(streamed) < len(sizes) and room < 128 * KIB)
    return choices.subset("streamed", usual, list(sizes))


def _lean(plan: ChainPlan, stages: Sequence[int], stagings: Sequence[int], slots: Sequence[int]) -> ChainPlan:
    """With the smallest buffers that it can work with."""
    needs_stream = any(plan.tiling.holdings[each] != "fragment" for each in plan.tiling.inputs)
    depth = next((each for each in stages if each >= needs_stream), stages[0])
    count = next((each for each in slots if each >= plan.fewest_slots), slots[0]) if plan.streamed else 0
    return replace(plan, stages=depth, staging=stagings[0], slots=count)


def _with_buffers(lean: ChainPlan, stages: list[int], stagings: list[int], slots: list[int]) -> ChainPlan:
    """Buffers only cost shared memory, so a shape takes the best that fit."""
    tiling, rows = lean.tiling, lean.warpgroups * lean.blocks_per_sm * 4 * lean.warp_rows
    deep = [each for each in tiling.inputs if tiling.holdings[each] == "deep"]
    widths = (tiling.block_depth(each) if each in deep else each.width for each in tiling.inputs)
    a_stage = rows * sum(width * each.dtype.size for width, each in zip(widths, tiling.inputs, strict=True))
    rounds = ceil_div(lean.problem.rows * lean.problem.batches, rows * lean.problem.gpu.sms)
    ideal = ceil_div(BYTES_IN_FLIGHT, max(a_stage, 1))
    ideal = ideal + 2 if deep else min(ideal, rounds if rounds > 2 else 1)  # a second tile would delay the first

    def preference(pair: tuple[int, int]) -> tuple[float, ...]:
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
    """A turn should hold no epilogue, so paired layers must be one piece to a slice."""
    whole = all(plan.layers[index].piece == plan.layers[index].slice for index in plan.paired)
    return not plan.stagger or (whole and not plan.overlap) or "stagger" in plan.problem.options.plan


def _obstacle(plan: ChainPlan) -> str | None:
    gpu, holdings = plan.problem.gpu, plan.tiling.holdings
    if plan.registers > plan.register_limit:
        return plan.shortage()
    if plan.parked and not (gpu.has_wgmma and plan.warp_rows == 16):
        return "parked needs wgmma, and warp_rows of 16"
    if not plan.stages and any(holdings[each] != "fragment" for each in plan.tiling.inputs):
        return "a parked or deep input needs stages of 1 or more"
    if plan.reductions and (plan.warp_rows != 16 or plan.share):
        return "a reduction needs warp_rows of 16, and a share of 0"
    if plan.run_time_k and (reason := _why_k_is_fixed(plan)):
        return f"run_time_k needs {reason}"
    if not plan.ring:
        return "cluster and stagger need streamed weights" if plan.cluster > 1 or plan.stagger else plan.shortage()
    if plan.tile_rows > 1024 or plan.share:
        return "streaming needs a tile of at most 1024 rows, and a share of 0"
    if plan.cluster > 1 and not (gpu.has_wgmma and plan.ring.by_tma):
        return "a cluster needs sm_90, and TMA for the streamed weights"
    if plan.stagger and (plan.warpgroups == 1 or "deep" in holdings.values()):
        return "stagger needs two warpgroups or more, and no deep input"
    if plan.slots < plan.fewest_slots:
        return f"the ring needs {plan.fewest_slots} slots or more"
    widest = max(layer.slice for layer in plan.layers if layer.stage.matmuls)
    if reason := plan.wgmma_obstacle(widest):
        return reason
    return plan.shortage()


def _why_k_is_fixed(plan: ChainPlan) -> str | None:
    graph = plan.problem.graph
    x = graph.matmuls[0].left if graph.matmuls else None
    if not isinstance(x, Operand) or any(x in layer.stage.operands for layer in plan.layers):
        return "a first input that is only multiplied"
    if not all(source.streamed for matmul, source in plan.weights.items() if matmul.left is x):
        return "the first input's weights streamed"
    return None


def _distance_from_fitting(plan: ChainPlan) -> tuple[float, ...]:
    """Whose obstacle to report: one that no other choice would have removed."""
    return plan.stagger, plan.cluster, max(plan.registers - plan.register_limit, 0), plan.shared_bytes
