"""The backward plans that fit a problem."""

from dataclasses import replace
from itertools import product
from typing import Any

from gemmweave.errors import UnsupportedError
from gemmweave.ir.dtypes import BF16, FP16
from gemmweave.ir.graph import Graph
from gemmweave.ir.nodes import Over
from gemmweave.ir.shaping import Concat
from gemmweave.kernels.backward.plan import BackwardPlan
from gemmweave.kernels.backward.schedule import schedule_of
from gemmweave.kernels.planning.pins import Pins
from gemmweave.kernels.planning.problem import Problem
from gemmweave.target.architectures import KIB
from gemmweave.target.instructions import WIDEST_MMA

BYTES_IN_FLIGHT = 48 * KIB  # on one SM. More would not make device memory faster
MOST_SLICES = 32  # each reads all of the inputs again


def refusal(graph: Graph) -> str | None:
    if not graph.outer_sums:
        return "a backward kernel is for a weight's gradient"
    if graph.is_routed:
        return "a backward kernel has no gathered rows and no groups"
    types = {each.dtype for each in graph.factors}
    if types not in ({FP16}, {BF16}) or any(each.weight.by_batch for each in graph.matmuls):
        return "a backward kernel multiplies in one 16-bit type, by weights that all batches share"
    if any(isinstance(node, Concat) or node.shape[-1:] == (0,) for node in graph.nodes):
        return "a backward kernel has no concatenated or empty values"
    if not all((y.is_plain and not y.is_quantized) or y.over is Over.LEADING for y in graph.outputs):
        return "a backward kernel stores no masks or codes, and no reductions but sums over all rows"
    return None


def plans(problem: Problem, pins: Pins) -> list[BackwardPlan]:
    """Each shape is first tried with its smallest buffers. One that fits then gets the best that it has room for."""
    if not problem.gpu.has_wgmma:
        raise UnsupportedError(f"a backward kernel needs wgmma, which {problem.gpu.arch} lacks")
    hidden = schedule_of(problem.graph).hidden_width
    slices = [0, *(each for each in (32, 48, 64, 96, 128) if each < hidden <= MOST_SLICES * each)]
    stages = pins.integer("stages", usual=(1, 2, 3, 4), legal=range(1, 9))
    stagings = pins.integer("staging", usual=(0, 2 * KIB, 4 * KIB), legal=range(16 * KIB + 1))
    leanest = [
        BackwardPlan(
            problem=problem, warpgroups=count, slice=cols, in_registers=held, stages=stages[0], staging=stagings[0]
        )
        for count, cols, held in product(
            pins.integer("warpgroups", usual=(1, 2, 3, 4), legal=range(1, 5)),
            pins.integer("slice", usual=slices, legal=range(0, WIDEST_MMA + 1, 16)),
            pins.flag("in_registers", usual=(True, False)),
        )
    ]
    fitting = [_with_buffers(plan, stages, stagings) for plan in leanest if not _obstacle(plan)]
    if not fitting:
        reason = _obstacle(min(leanest, key=lambda plan: plan.registers / plan.register_limit))
        raise UnsupportedError(f"no backward kernel fits{' this plan' if pins else ''}: {reason}")
    return fitting


def _obstacle(plan: BackwardPlan) -> str | None:
    if plan.slice and not plan.schedule.hidden_width:
        return "a matmul or a norm runs along its widest layer, which therefore has no slices"
    widths = [*(plan.cols(each.width) for each in plan.schedule.levels), *(o.cols for o in plan.orientations.values())]
    if max(widths) > WIDEST_MMA:
        return f"it holds at most {WIDEST_MMA} columns of a layer, and one has {max(widths)}"
    return plan.shortage()


def _with_buffers(plan: BackwardPlan, stages: list[int], stagings: list[int]) -> BackwardPlan:
    """Spends the spare shared memory: on one box for each store, then on deeper inputs, then on more boxes."""
    per_stage = plan.warpgroups * sum(plan.tile(each).bytes for each in plan.schedule.inputs)
    deeper: list[dict[str, Any]] = [{"stages": each} for each in stages[1:] if (each - 1) * per_stage < BYTES_IN_FLIGHT]
    boxes = [{"staging": each} for each in stagings[1:] if plan.stores]
    for change in (*boxes[:1], *deeper, *boxes[1:]):
        if not (roomier := replace(plan, **change)).shortage():
            plan = roomier
    return plan
