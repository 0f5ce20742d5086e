"""The gemm kernel: one input times one or more weights of any size, and an epilogue on the products.

plan.py derives every number from a few choices, search.py lists the choices that fit, and cost.py ranks them. outer.py
sums a weight's gradient with the same kernel.
"""

from gemmweave.ir.dtypes import FP32
from gemmweave.kernels.codegen.outline import Outline
from gemmweave.kernels.family import Description, Family, describe_copy, describe_fp32, describe_store
from gemmweave.kernels.gemm import outer
from gemmweave.kernels.gemm.cost import clocks, rows_per_sm
from gemmweave.kernels.gemm.emit import emit
from gemmweave.kernels.gemm.plan import GemmPlan
from gemmweave.kernels.gemm.search import BUFFERS, has_rivals, plans, refusal


def describe(plan: GemmPlan, outline: Outline) -> Description:
    tile = f"{plan.tile_m} x {plan.tile_n} x {plan.tile_k}"
    if plan.weights > 1:
        tile += f", of each of {plan.weights} weights"
    schedule = f"{plan.schedule}, {plan.warpgroups} x 128 threads multiply, {plan.stages} stages"
    if plan.swap:
        schedule += ", operands swapped"
    if plan.grid.cluster > 1:
        schedule += f", clusters of {plan.cluster_m} x {plan.cluster_n} share loads"
    if plan.groups:
        schedule += f", over {plan.groups} groups of rows"
    if plan.split_k > 1:
        schedule += f", K split {plan.split_k} ways"
    if plan.stream_k:
        schedule += ", stream-K where the waves are uneven"
    lines = [("blocks", f"up to {plan.grid.max_blocks}, persistent"), ("tile", tile), ("schedule", schedule)]
    if len(plan.terms.matmuls) > 1:
        lines.append(("terms", f"{len(plan.terms.matmuls)} matmuls in turn, into one set of accumulators"))
    if plan.scales:
        lines.append(("sums", f"scaled by their blocks' scales every {plan.tile_k} of K"))
    elif plan.level.matmuls[0].weight.dtype is FP32:
        lines.append(describe_fp32(plan.problem))
    elif plan.problem.mma(plan.level.matmuls[0]).needs_promotion:
        promoted = f"promoted to fp32 every {plan.tile_k} of K"
        lines.append(("sums", promoted if plan.promote else "fast_accum: not promoted"))
    lines += [describe_copy(each.load, each.copy, "through the ring") for each in plan.factors]
    lines += [(operand.label, "read straight into registers") for operand in plan.level.operands]
    return lines + [describe_store(store, outline) for store in plan.stores]


FAMILY = Family(
    "gemm",
    GemmPlan,
    on_tensor_cores=True,
    refusal=refusal,
    has_rivals=has_rivals,
    plans=plans,
    clocks=clocks,
    emit=emit,
    describe=describe,
    rows_per_sm=rows_per_sm,
    buffers=BUFFERS,
)
OUTER = Family(
    "gemm",
    outer.OuterPlan,
    on_tensor_cores=True,
    refusal=outer.refusal,
    has_rivals=lambda graph: True,
    plans=outer.plans,
    clocks=outer.clocks,
    emit=outer.emit,
    describe=outer.describe,
    buffers={"stages": BUFFERS["stages"]},
)
