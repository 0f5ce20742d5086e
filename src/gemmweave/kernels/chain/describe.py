"""A chain plan in words."""

from gemmweave.ir.dtypes import FP32
from gemmweave.ir.nodes import Weight
from gemmweave.kernels.chain.plan import ChainPlan
from gemmweave.kernels.codegen.outline import Outline
from gemmweave.kernels.family import Description, describe_copy, describe_fp32, describe_store


def describe(plan: ChainPlan, outline: Outline) -> Description:
    life = f"each for {plan.share} tiles or more" if plan.share else "persistent"
    at_a_time = f"{plan.warpgroups} x {4 * plan.warp_rows} rows at a time"
    lines = [("blocks", f"up to {plan.grid.max_blocks} at once, {life}; {at_a_time}")]
    if plan.ring:
        shared = f", shared by clusters of {plan.cluster}" if plan.cluster > 1 else ""
        lines.append(("ring", f"{plan.slots} slots of {plan.ring.slot_bytes} bytes{shared}"))
    lines += [(f"layer {index}", _layer(plan, index)) for index in range(len(plan.layers))]
    if any(each.dtype is FP32 for each in plan.problem.graph.factors):
        lines.append(describe_fp32(plan.problem))
    plural = "s" if plan.stages > 1 else ""
    for stream in plan.streams.values():
        unit = f"block{plural} of {stream.tile.cols} columns" if stream.residence == "deep" else f"tile{plural}"
        use = ", multiplied from there" if stream.residence == "parked" else ""
        lines.append(describe_copy(stream.operand, stream.copy, f"{plan.stages} {unit} ahead{use}"))
    for each in dict.fromkeys(plan.weights.values()):
        resident = "resident, for each batch" if each.weight.by_batch else "resident"
        lines.append(describe_copy(each.weight, each.copy, "through the ring" if each.streamed else resident))
    for load in plan.problem.graph.loads:
        if load in plan.tiling.tables:
            starts = ", which the sums start from" if load in plan.biases.values() else ""
            lines.append((load.label, f"widened into a table in shared memory{starts}"))
        elif not isinstance(load, Weight) and load not in plan.streams:
            lines.append((load.label, "read straight into registers"))
    return lines + [describe_store(store, outline) for store in plan.stores]


def _layer(plan: ChainPlan, index: int) -> str:
    layer = plan.layers[index]
    work = [str(matmul.weight.width) for matmul in layer.level.matmuls]
    work[:0] = dict.fromkeys(each.op.name if each.op.is_monoid else "norm" for each in layer.level.composites)
    text = f"{' and '.join(work) or 'no matmul'} -> {layer.level.width}, as {layer.slices} x {layer.slice} columns"
    if layer.promoted:
        text += ", promoted to fp32"
    if layer.overlap:
        text += ", each multiplied during the epilogue before"
    if index in plan.paired:
        text += ", added straight into the next layer"
    return text
