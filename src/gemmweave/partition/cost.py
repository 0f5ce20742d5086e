"""How long a program's segments take, in clocks: each one's kernels, and the traffic between them."""

from dataclasses import replace

import numpy as np

from gemmweave.ir.dtypes import Numbers
from gemmweave.ir.graph import Output
from gemmweave.ir.nodes import Contract
from gemmweave.kernels.families import FAMILIES, clocks_of
from gemmweave.kernels.planning.problem import Problem
from gemmweave.kernels.planning.tiles import pitch_bytes
from gemmweave.partition.plan import Plan
from gemmweave.partition.steps import steps_of
from gemmweave.target.costs import Clocks, Costs, costs_for


def plan_clocks(plan: Plan, rows: Numbers | int, batches: int, cost: Costs | None = None) -> Clocks:
    """The plan's time at each of these sizes, which need not be those that it was planned for."""
    rows, cost, total = np.asarray(rows, float), cost or costs_for(plan.arch), np.zeros(())
    for steps, main in zip(plan.steps, plan.main_kernels, strict=True):
        if batches != main.problem.batches:
            main = replace(main, problem=replace(main.problem, batches=batches))
        total = total + clocks_of(main, rows, cost) + exposed_traffic(plan.problem, steps, rows * batches, cost)
    return total


def optimistic_clocks(problem: Problem, steps: range, rows: Numbers, cost: Costs) -> Clocks:
    """A guess that needs no plan: a launch, and then the tensor cores or device memory at full speed."""
    gpu, whole, rows = problem.gpu, steps_of(problem.graph), rows * problem.batches
    anchors = whole.anchors[steps.start : steps.stop]
    weights = sum(each.weight.nbytes for each in anchors if isinstance(each, Contract))
    outer_sums = (each for each in anchors if isinstance(each, Output) and each.is_outer_sum)
    weights += sum(2 * each.height * each.cols for each in outer_sums)
    guesses = (family.rows_per_sm(anchors, rows, gpu.sms) for family in FAMILIES)
    rows_per_sm = next(guess for guess in guesses if guess is not None)
    outputs = (each for each in problem.graph.outputs if whole.homes[each] in steps and each.is_plain)
    per_row = _crossing_bytes(problem, steps) + sum(each.cols * each.dtype.size for each in outputs)
    work = np.maximum(weights * rows_per_sm / gpu.flops_per_clock, (rows * per_row + weights) / gpu.bytes_per_clock)
    return cost.small_kernel + work + exposed_traffic(problem, steps, rows, cost)


def exposed_traffic(problem: Problem, steps: range, rows: Numbers, cost: Costs) -> Clocks:
    return cost.intermediate_share * _crossing_bytes(problem, steps) / problem.gpu.bytes_per_clock * rows


def _crossing_bytes(problem: Problem, steps: range) -> int:
    """The bytes in each row of the intermediates that these steps write or read."""
    whole = steps_of(problem.graph)
    values = (value for value, last in whole.last_uses.items() if (whole.homes[value] in steps) != (last in steps))
    return sum(map(pitch_bytes, values))
