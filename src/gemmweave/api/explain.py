"""A compiled variant, in words."""

from gemmweave.codegen.file import Outline
from gemmweave.ir.graph import Load, Operand
from gemmweave.plan.chain.plan import ChainPlan, Layer
from gemmweave.plan.gemm.plan import GemmPlan, SumsPlan
from gemmweave.plan.kernel import KernelPlan
from gemmweave.plan.memory import Copy, Store
from gemmweave.runtime.executable import Variant
from gemmweave.runtime.geometry import Geometry
from gemmweave.runtime.nvrtc import Binary

Rows = list[tuple[str, str]]


def explain(variant: Variant, geometry: Geometry) -> str:
    outline, count = Outline(geometry.graph), len(variant.kernels)
    batch = f", batch {geometry.batches}" if geometry.batches > 1 else ""
    lines = [
        f"{geometry.graph.name} for {variant.plan.arch}, at M={geometry.rows}{batch}: "
        f"fused into {count} kernel{'s' if count > 1 else ''}",
        *(f"  {line}" for line in outline.formulas()),
    ]
    if len(geometry.launches) > 1:
        lines.append(f"Launched {len(geometry.launches)} times a call: the leading axes' strides fold no further.")
    for plan, kernel, binary in zip(variant.plan.kernels, variant.kernels, variant.binaries, strict=True):
        if isinstance(plan, SumsPlan):
            lines += ["", f"{kernel.name} adds up the partial sums of {outline.names[plan.output]}, in a fixed order"]
            continue
        assert isinstance(plan, ChainPlan | GemmPlan)
        rows = _chain(plan, outline) if isinstance(plan, ChainPlan) else _gemm(plan, outline)
        rows += _resources(plan, binary, geometry)
        width = max(len(label) for label, _ in rows)
        lines += ["", f"{kernel.name}, on {'wgmma' if plan.problem.gpu.has_wgmma else 'mma.sync'}"]
        lines += [f"  {label:{width}}  {text}" for label, text in rows]
    return "\n".join(lines)


def _chain(plan: ChainPlan, outline: Outline) -> Rows:
    life = f"each for {plan.share} tiles or more" if plan.share else "persistent"
    rows = [
        (
            "blocks",
            f"up to {plan.grid.max_blocks} at once, {life}; {plan.warpgroups} x {plan.tile_rows} rows at a time",
        )
    ]
    rows += [(f"layer {index}", _layer(layer, index in plan.paired)) for index, layer in enumerate(plan.layers)]
    rows += [_copied(each.operand, each.copy, f"{plan.stages} tiles ahead") for each in plan.streams.values()]
    for weight in dict.fromkeys(plan.weights.values()):
        rows.append(_copied(weight.weight, weight.copy, "resident" + (", for each batch" if weight.per_batch else "")))
    for load in plan.problem.graph.loads:
        if load in plan.tables:
            rows.append((load.label, "widened into a table in shared memory"))
        elif isinstance(load, Operand) and load not in plan.streams:
            rows.append((load.label, "read straight into registers"))
    return rows + [_stored(store, outline) for store in plan.stores]


def _gemm(plan: GemmPlan, outline: Outline) -> Rows:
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
    rows += [(operand.label, "read straight into registers") for operand in plan.stage.operands]
    return rows + [_stored(store, outline) for store in plan.stores]


def _layer(layer: Layer, paired: bool) -> str:
    depths = " and ".join(str(matmul.weight.width) for matmul in layer.stage.matmuls) or "no matmul"
    notes = [f"{depths} -> {layer.stage.width}, as {layer.slices} x {layer.slice} columns"]
    notes += ["each multiplied during the epilogue before"] if layer.overlap else []
    notes += ["added straight into the next layer"] if paired else []
    return ", ".join(notes)


def _copied(load: Load, copy: Copy, use: str) -> tuple[str, str]:
    unit = "" if copy.kind == "tma" else f" of {copy.bytes} bytes"
    order = ", column-major" if copy.transposed else ""
    return load.argument.name, f"copy {copy.kind}{unit}{order}, {use}" + (f" ({copy.reason})" if copy.reason else "")


def _stored(store: Store, outline: Outline) -> tuple[str, str]:
    how = "from registers" if store.aligned else "from registers, an element at a time"
    return outline.names[store.output], f"{store.output.dtype}, stored {'by tma' if store.tile else how}"


def _resources(plan: KernelPlan, binary: Binary, geometry: Geometry) -> Rows:
    used = binary.registers or f"about {plan.registers}"
    if isinstance(plan, GemmPlan) and plan.regrouped:
        used = f"{plan.regrouped[0]} in the producer, and up to {plan.regrouped[1]} in the others,"
    workspace = sum(region.bytes(geometry.rows, geometry.batches) for region in plan.scratch)
    return [
        (
            "shared memory",
            f"{plan.shared_bytes} of {plan.problem.gpu.shared_limit(plan.blocks_per_sm)} bytes",
        ),
        ("registers", f"{used} a thread" + (f"; slow, since {binary.flaw}" if binary.flaw else "")),
        ("workspace", f"{workspace} bytes" if workspace else "none"),
        ("plan", str(plan.choices)),
    ]
