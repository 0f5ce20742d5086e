"""The small kernels that finish a reduction. They take no segment themselves: another family's plan asks for them."""

import numpy as np

from gemmweave.ir.dtypes import Numbers
from gemmweave.ir.graph import Output
from gemmweave.ir.nodes import Over
from gemmweave.kernels.codegen.outline import Outline
from gemmweave.kernels.codegen.source import KernelSource
from gemmweave.kernels.family import Description, Family
from gemmweave.kernels.planning.outputs import AddPartsPlan, FinishPlan
from gemmweave.kernels.planning.plan import KernelPlan
from gemmweave.target.costs import Clocks, Costs


def emit(plan: FinishPlan, source: KernelSource) -> None:
    output, scratch, parameters = plan.reduction.output, plan.reduction.scratch, source.parameters
    assert scratch
    part = plan.reduction.part_cols if plan.by_row else 16
    sizes = {"warps": plan.threads // 32, "n": output.source.width, "part": part, "most_parts": scratch.most_units}
    kinds = {"by_row": plan.by_row, "across_batches": output.over is Over.LEADING}
    source.constants("plan", "", Monoid=plan.reduction.monoid.cuda, **sizes, **kinds)
    source.body = [f"gw::finish_reduction<Plan>(p.size, {parameters.scratch(scratch)}, {_sink(plan, source, output)});"]


def _sink(plan: KernelPlan, source: KernelSource, output: Output) -> str:
    parameters, dtype = source.parameters, output.dtype.cuda
    if output in plan.totals and (continues := parameters.continues()):
        members = [parameters.tensor(output), f"(float*){parameters.scratch(plan.totals[output])}", continues]
        return f"gw::RunningTotals<{dtype}, {output.cols}>{{{', '.join(members)}}}"
    return f"gw::Finished<{dtype}>{{{parameters.tensor(output)}}}"


def describe(plan: FinishPlan, outline: Outline) -> Description:
    return [(outline.names[plan.reduction.output], "its partial results are merged, in a fixed order")]


def clocks(plan: FinishPlan, rows: Numbers, cost: Costs) -> Clocks:
    scratch = plan.reduction.scratch
    assert scratch
    parts = np.minimum(np.ceil(rows / scratch.unit_rows), scratch.most_units) * plan.problem.batches
    return cost.small_kernel + parts * scratch.unit_bytes / plan.problem.gpu.bytes_per_clock


def emit_parts(plan: AddPartsPlan, source: KernelSource) -> None:
    source.constants("plan", warps=plan.threads // 32, sharers=plan.sharers)
    first_turn = 0
    for each in plan.sums:
        sizes = {"height": each.height, "width": each.output.cols, "pitch": each.pitch, "first_turn": first_turn}
        own = source.constants(
            source.names[each.output], "Plan", **sizes, most=each.most_parts, rows=each.rows, parts=each.parts
        )
        scratch, to = source.parameters.scratch(each.scratch), _sink(plan, source, each.output)
        source.body.append(f"gw::add_parts<{own}>(p.size, {scratch}, {to});")
        first_turn += plan.turns(each)


def describe_parts(plan: AddPartsPlan, outline: Outline) -> Description:
    return [
        (outline.names[each.output], f"up to {each.most_parts} parts are added, in a fixed order") for each in plan.sums
    ]


def clocks_of_parts(plan: AddPartsPlan, rows: Numbers, cost: Costs) -> Clocks:
    """The parts are written once and read once."""
    total = 0
    for each in plan.sums:
        parts = (
            np.ceil(rows / each.rows) * each.parts * plan.problem.batches if each.rows else each.most_parts + 0 * rows
        )
        total += 8 * each.height * each.pitch * np.minimum(parts, each.most_parts)
    return cost.small_kernel + total / plan.problem.gpu.bytes_per_clock


FAMILY = Family("sums", FinishPlan, clocks=clocks, emit=emit, describe=describe)
PARTS = Family("sums", AddPartsPlan, clocks=clocks_of_parts, emit=emit_parts, describe=describe_parts)
