"""A compiled variant, in words."""

from gemmweave.codegen.file import Outline
from gemmweave.ir.graph import Load, Operand
from gemmweave.plan.chain.plan import ChainPlan, Layer
from gemmweave.plan.memory import Copy, Store
from gemmweave.plan.planner import KernelPlan, choices_of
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
        rows = [*_chain(plan, outline), *_resources(plan, binary)]
        width = max(len(label) for label, _ in rows)
        lines += ["", f"{kernel.name}, on {'wgmma' if plan.problem.gpu.has_wgmma else 'mma.sync'}"]
        lines += [f"  {label:{width}}  {text}" for label, text in rows]
    return "\n".join(lines)


def _chain(plan: ChainPlan, outline: Outline) -> Rows:
    life = f"each for {plan.share} tiles or more" if plan.share else "persistent"
    rows = [
        (
            "blocks",
            f"up to {plan.max_blocks} at once, {life}; {plan.warpgroups} x {plan.tile_rows} rows at a time",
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


def _resources(plan: KernelPlan, binary: Binary) -> Rows:
    used = binary.registers or f"about {plan.registers}"
    return [
        (
            "shared memory",
            f"{plan.shared_bytes} of {plan.problem.gpu.shared_limit(plan.blocks_per_sm)} bytes",
        ),
        ("registers", f"{used} a thread" + (f"; slow, since {binary.flaw}" if binary.flaw else "")),
        ("plan", str(choices_of(plan))),
    ]
