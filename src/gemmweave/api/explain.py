"""A compiled variant, in words."""

from gemmweave.codegen.outline import Outline
from gemmweave.ir.graph import Load, Operand
from gemmweave.plan.chain.plan import ChainPlan
from gemmweave.plan.copies import Copy
from gemmweave.plan.gemm.plan import GemmPlan
from gemmweave.plan.kernel import KernelPlan
from gemmweave.plan.memory import Store
from gemmweave.plan.partition import reason_for_cut
from gemmweave.plan.rows import RowsPlan
from gemmweave.plan.sums import SumsPlan
from gemmweave.runtime.executable import Variant
from gemmweave.runtime.geometry import Geometry
from gemmweave.runtime.nvrtc import Binary

Rows = list[tuple[str, str]]


def explain(variant: Variant, geometry: Geometry) -> str:
    program, count = variant.plan, len(variant.kernels)
    batch = f", batch {geometry.batches}" if geometry.batches > 1 else ""
    size = program.workspace_bytes(geometry.rows, geometry.batches)
    workspace = f"{size} bytes of" if size else "no"
    lines = [
        f"{geometry.graph.name} for {program.arch}, at M={geometry.rows}{batch}: "
        f"fused into {count} kernel{'s' if count > 1 else ''}, with {workspace} workspace",
        *(f"  {line}" for line in Outline(geometry.graph).formulas()),
    ]
    if variant.tuned_for:
        lines.append("The plan was tuned, for M from {} to {}.".format(*variant.tuned_for))
    if len(geometry.launches) > 1:
        lines.append(f"Launched {len(geometry.launches)} times a call: the leading axes' strides fold no further.")
    for plan, kernel, binary in zip(program.kernels, variant.kernels, variant.binaries, strict=True):
        outline = Outline(plan.problem.graph)
        if isinstance(plan, SumsPlan):
            lines += [
                "",
                f"{kernel.name} adds up the partial sums of {outline.names[plan.reduced.output]}, in a fixed order",
            ]
            continue
        if index := program.segments.index(plan):
            lines += ["", f"Cut here: {reason_for_cut(program.problem, *program.steps[index - 1 : index + 1])}."]
        rows = [("computes", formula) for formula in outline.formulas()] if len(program.segments) > 1 else []
        rows += _described(plan, outline) + _resources(plan, binary)
        width = max(len(label) for label, _ in rows)
        units = "CUDA cores" if not outline.graph.matmuls else "wgmma" if plan.problem.gpu.has_wgmma else "mma.sync"
        lines += ["", f"{kernel.name}, on {units}", *(f"  {label:{width}}  {text}" for label, text in rows)]
    return "\n".join(lines)


def _described(plan: KernelPlan, outline: Outline) -> Rows:
    if isinstance(plan, RowsPlan):
        return [("blocks", f"up to {plan.grid.max_blocks}; {plan.lanes} threads share a row")]
    assert isinstance(plan, ChainPlan | GemmPlan)
    rows = _chain(plan) if isinstance(plan, ChainPlan) else _gemm(plan)
    return rows + [_stored(store, outline) for store in plan.stores]


def _chain(plan: ChainPlan) -> Rows:
    life = f"each for {plan.share} tiles or more" if plan.share else "persistent"
    at_a_time = f"{plan.warpgroups} x {4 * plan.warp_rows} rows at a time"
    rows = [("blocks", f"up to {plan.grid.max_blocks} at once, {life}; {at_a_time}")]
    if plan.ring:
        shared = f", shared by clusters of {plan.cluster}" * (plan.cluster > 1)
        rows.append(("ring", f"{plan.slots} slots of {plan.ring.slot_bytes} bytes{shared}"))
    rows += [(f"layer {index}", _layer(plan, index)) for index in range(len(plan.layers))]
    plural = "s" * (plan.stages > 1)
    for stream in plan.streams.values():
        unit = f"block{plural} of {stream.tile.cols} columns" if stream.holding == "deep" else f"tile{plural}"
        use = f"{plan.stages} {unit} ahead"
        rows.append(
            _copied(stream.operand, stream.copy, use + ", multiplied from there" * (stream.holding == "parked"))
        )
    for weight in dict.fromkeys(plan.weights.values()):
        use = "through the ring" if weight.streamed else "resident" + ", for each batch" * weight.per_batch
        rows.append(_copied(weight.weight, weight.copy, use))
    for load in plan.problem.graph.loads:
        if load in plan.tiling.tables:
            starts = ", which the sums start from" * (load in plan.biases.values())
            rows.append((load.label, f"widened into a table in shared memory{starts}"))
        elif isinstance(load, Operand) and load not in plan.streams:
            rows.append((load.label, "read straight into registers"))
    return rows


def _gemm(plan: GemmPlan) -> Rows:
    tile = f"{plan.tile_m} x {plan.tile_n} x {plan.tile_k}" + (
        f", of each of {plan.weights} weights" if plan.weights > 1 else ""
    )
    notes = [f"{plan.schedule}, {plan.warpgroups} x 128 threads multiply, {plan.stages} stages"]
    notes += ["operands swapped"] if plan.swap else []
    notes += [f"clusters of {plan.cluster_m} x {plan.cluster_n} share loads"] if plan.grid.cluster > 1 else []
    notes += [f"K split {plan.split_k} ways"] if plan.split_k > 1 else []
    rows = [("blocks", f"up to {plan.grid.max_blocks}, persistent"), ("tile", tile), ("schedule", ", ".join(notes))]
    if plan.feeds[0].load.dtype.is_fp8:
        rows.append(
            ("sums", f"promoted to fp32 every {plan.tile_k} of K" if plan.promote else "fast_accum: not promoted")
        )
    rows += [_copied(feed.load, feed.copy, "through the ring") for feed in plan.feeds]
    return rows + [(operand.label, "read straight into registers") for operand in plan.stage.operands]


def _layer(plan: ChainPlan, index: int) -> str:
    layer = plan.layers[index]
    work = ["norm"] * bool(layer.stage.norms) + [str(matmul.weight.width) for matmul in layer.stage.matmuls]
    notes = [f"{' and '.join(work) or 'no matmul'} -> {layer.stage.width}, as {layer.slices} x {layer.slice} columns"]
    notes += ["promoted to fp32"] if layer.promoted else []
    notes += ["each multiplied during the epilogue before"] if layer.overlap else []
    notes += ["added straight into the next layer"] if index in plan.paired else []
    return ", ".join(notes)


def _copied(load: Load, copy: Copy, use: str) -> tuple[str, str]:
    unit = "" if copy.kind.by_map else f" of {copy.bytes} bytes"
    order = ", column-major" if copy.transposed else ""
    reason = f" ({copy.reason})" if copy.reason else ""
    return load.argument.name, f"copy {copy.kind.name}{unit}{order}, {use}{reason}"


def _stored(store: Store, outline: Outline) -> tuple[str, str]:
    how = "from registers" if store.aligned else "from registers, an element at a time"
    return outline.names[store.output], f"{store.output.dtype}, stored {'by tma' if store.tile else how}"


def _resources(plan: KernelPlan, binary: Binary) -> Rows:
    used = binary.registers or f"about {plan.registers}"
    if plan.regrouped:
        used = f"{plan.regrouped[0]} in the producer, and up to {plan.regrouped[1]} in the others,"
    return [
        (
            "shared memory",
            f"{plan.shared_bytes} of {plan.problem.gpu.shared_limit(plan.blocks_per_sm)} bytes",
        ),
        ("registers", f"{used} a thread" + (f"; slow, since {binary.flaw}" if binary.flaw else "")),
        ("plan", str(plan.choices)),
    ]
