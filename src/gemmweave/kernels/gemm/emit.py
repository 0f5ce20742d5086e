"""The source of a gemm kernel. include/gemm/kernel.cuh runs it."""

from dataclasses import replace
from typing import Any

from gemmweave.ir.graph import Output, group_count
from gemmweave.ir.nodes import Load, Node
from gemmweave.ir.routing import Gathered
from gemmweave.kernels.codegen.access import declare_reduction, declare_store, load_patch, vector_length
from gemmweave.kernels.codegen.names import type_name
from gemmweave.kernels.codegen.source import KernelSource
from gemmweave.kernels.codegen.text import call_with, closure, copy_type, indent, literal, tile_type
from gemmweave.kernels.codegen.wgmma import MmaShape
from gemmweave.kernels.gemm.plan import Factor, GemmPlan
from gemmweave.kernels.gemm.scales import ScaleFactor

_STAGE_SCALES = "stage_scales"


def emit(plan: GemmPlan, source: KernelSource) -> None:
    level, parameters = plan.level, source.parameters
    schedule = f"gw::SplitK<Plan, {plan.split_k}>" if plan.split_k > 1 else "gw::DataParallel<Plan>"
    schedule = f"gw::StreamK<Plan, {plan.stream_k}>" if plan.stream_k else schedule
    grouping = {"groups": plan.groups, "group_table": plan.offsets[-1], "group_weights": plan.has_group_weights}
    if plan.groups:
        declare_plan(plan, source, "gw::Grouped<Plan>", threads=plan.threads, **grouping)
    else:
        declare_plan(plan, source, schedule)
    factors = [declare_factor(plan, source, factor, factor.load) for factor in plan.factors]
    factors += [_declare_scales(source, each) for each in plan.scales]
    sinks = [declare_store(source, *placed) for placed in zip(plan.stores, plan.offsets[2:-2], strict=True)]
    sinks += [declare_reduction(source, each) for each in plan.reductions]

    fetches: list[str] = []
    reads: dict[Node, str] = {operand: _operand(plan, source, operand, fetches) for operand in level.operands}
    _, last, scaling = plan.terms
    reads |= dict.fromkeys(last.earlier, "gw::already_added()")
    epilogue = source.epilogue(last, reads, [(output.source, source.names[output]) for output in level.written])
    if scaling:
        accumulators = source.names[scaling.matmuls[0], "accumulators"]
        function = closure(f"auto at, const auto& {accumulators}", [f"return {source.mapped(scaling, reads)};"])
        multiply = call_with("tiles.multiply_scaled", function, epilogue)
    else:
        sums = [
            [input_sums(plan, source, y, f, parameters.tensor(y, swapped=not y.has_rows))]
            for y, f in plan.summed.items()
        ]
        multiply = call_with("tiles.multiply", epilogue, *sums)
    loop = ["while (tiles.next()) {", *indent([*fetches, *multiply]), "}"]
    memory = parameters.scratch(plan.partial_sums) if plan.partial_sums else "nullptr"
    memory = parameters.tensor(plan.problem.graph.ends[0]) if plan.groups else memory
    k = parameters.depth(plan.k) if plan.run_time_k else str(plan.k)
    callee = f"gw::gemm<Plan>({', '.join(['p.size', k, memory, *factors])})"
    source.body = call_with(callee, closure("auto& tiles", [*sinks, *loop]))


def declare_plan(plan: GemmPlan, source: KernelSource, schedule: str, **of_schedule: Any) -> None:
    mma = plan.problem.gpu.instruction.row_for(plan.side(left=True).dtype, plan.side(left=False).dtype)
    assert mma
    widths = [plan.fold.cols, plan.subtile] if plan.terms.scaling else [plan.fold.cols]
    source.mma_shapes = [MmaShape(mma, each, in_registers=plan.converts) for each in widths]

    assert plan.warp_tile
    producer, consumer = plan.register_split or (0, 0)
    source.constants(
        "plan",
        Mma=plan.problem.gpu.instruction.cuda,
        Producers=plan.producers,
        Schedule=schedule,
        Fold=_fold(plan, source),
        Left=tile_type(plan.side(left=True)),
        Right=tile_type(plan.side(left=False)),
        n=plan.level.width,
        weights=plan.weights,
        terms=len(plan.terms.matmuls),
        scaled_k_blocks=len(plan.factors[-1].k_blocks) if plan.terms.scaling else None,
        tile_rows=plan.tile[0],
        tile_cols=plan.tile[1],
        cluster=plan.grid.cluster,
        cluster_rows=plan.cluster[0],
        cluster_cols=plan.cluster[1],
        raster_group=plan.band,
        slot_bytes=plan.slot_bytes if plan.shares_tiles else None,
        warps=4 * plan.warpgroups,
        strips=plan.warp_tile.strips,
        warp_cols=plan.warp_tile.cols,
        fold_strips=plan.fold.strips,
        fold_cols=plan.fold.cols,
        subtile=plan.subtile,
        prefetched=plan.prefetched if plan.matrix_bytes else None,
        prefetch_growth=plan.prefetch_growth if plan.matrix_bytes else None,
        ring_stages=plan.stages,
        stage_bytes=plan.stage_bytes,
        ring=plan.offsets[0],
        ring_barriers=plan.offsets[1],
        producer_registers=producer,
        consumer_registers=consumer,
        swap=plan.swap,
        converts=plan.converts,
        lanes_read=bool(plan.scales or plan.converts or plan.summed),
        skips_rows=plan.skips_rows if plan.has_producer else None,
        pingpong=plan.schedule == "pingpong",
        **of_schedule,
    )


def declare_factor(plan: GemmPlan, source: KernelSource, factor: Factor, port: Load, swapped: bool = False) -> str:
    """The factor is the port, or if `swapped` its transpose. Its K then runs over the rows."""
    ragged = swapped and bool(source.problem.graph.ends)
    constants = source.constants(
        source.names.give((factor, "factor"), f"{source.names[port]}_factor"),
        Tile=tile_type(factor.tile),
        Copy=copy_type(factor.copy, factor.tile, ragged),
        index=plan.factors.index(factor),
        offset=factor.offset,
        first_k_block=factor.k_blocks.start,
        k_blocks=None if plan.run_time_k else len(factor.k_blocks),
        groups=group_count(port) or None,
        left=factor.left,
    )
    whole = source.parameters.copied(port, factor.tile, factor.copy, swapped, ragged)
    if plan.skips_rows and factor.left != plan.swap:
        strips = source.parameters.tensor_map(port, replace(factor.tile, rows=16, multicast=1), swapped)
        return f"gw::Input<{constants}>({whole}, {strips})"
    return f"gw::{'RaggedFactor' if ragged else 'GroupFactor' if group_count(port) else 'Factor'}<{constants}>({whole})"


def input_sums(plan: GemmPlan, source: KernelSource, output: Output, factor: Factor, to: str, sharers: int = 1) -> str:
    """What sums the factor along K, into the rows of the tensor `to`."""
    above = sum(each.tile.rows for each in plan.factors if each.left == factor.left and each.offset < factor.offset)
    sizes = {"first_row": above, "rows": factor.tile.rows, "across": plan.tile[1 if factor.left else 0]}
    constants = source.constants(source.names[output], "", **sizes, sharers=sharers, left=factor.left)
    return f"tiles.template input_sums<{constants}>({to})"


def _fold(plan: GemmPlan, source: KernelSource) -> str:
    if not plan.scales:
        return plan.problem.fold(plan.level.matmuls[0])
    members = {"scales": plan.offsets[-2], "scale_bytes": plan.scale_bytes, "stage_bytes": plan.stage_bytes}
    for side, left in (("left", True), ("right", False)):
        first = next((each for each in plan.scales if each.left == left), None)
        members |= {f"{side}_span": first.span if first else 0, f"{side}_place": first.place if first else 0}
    return f"gw::BlockScales<{source.constants(source.names.give(_STAGE_SCALES, _STAGE_SCALES), '', **members)}>"


def _declare_scales(source: KernelSource, factor: ScaleFactor) -> str:
    (load, block_rows), parameters = factor.scales, source.parameters
    is_gathered = isinstance(load, Gathered)
    tile = source.constants(
        source.names.give((factor, "tile"), f"{source.names[load]}_tile"),
        type_name(source.names[_STAGE_SCALES]),
        Element=load.dtype.cuda,
        lines=factor.lines,
        span=factor.span,
        block_rows=block_rows,
        k_blocks=load.width,
        place=factor.place,
    )
    constants = source.constants(
        source.names.give((factor, "factor"), f"{source.names[load]}_factor"),
        Tile=f"gw::ScaleTile<{tile}>",
        Copy=f"gw::ScaleCopy</*IsGathered=*/{literal(is_gathered)}>",
        index=0,
        offset=0,
        first_k_block=0,
        groups=group_count(load) or None,
        left=factor.left,
    )
    table = parameters.gathered(load) if is_gathered else parameters.tensor(load)
    return f"gw::{'GroupFactor' if group_count(load) else 'Factor'}<{constants}>({table})"


def _operand(plan: GemmPlan, source: KernelSource, operand: Load, fetches: list[str]) -> str:
    """How the epilogue reads the operand. What must happen before the mainloop goes into `fetches`."""
    name, tensor = source.names[operand], source.parameters.tensor(operand, plan.swap)
    by_row, by_col = plan.oriented(operand.by_row, operand.width != 1)
    tile = "tiles.of_group()" if operand.lookups else "tiles.mine()"
    if operand.bits is not None and by_col:
        fetches.append(f"gw::prefetch_bits({tensor}, tiles.mine());")
        return load_patch(source, operand)
    if by_row and by_col:
        length = 1 if plan.swap else vector_length(source, operand)
        fetches.append(f"auto {name} = gw::fetch_matrix<Plan, /*Length=*/{length}>({tensor}, tiles.mine());")
    elif by_row or by_col:
        fetches.append(f"const auto {name} = gw::fetch_{'rows' if by_row else 'columns'}({tensor}, {tile});")
    else:
        one = f"gw::fetch_one({tensor}, {tile})"
        fetches.append(f"const auto {name} = {f'tiles.has_group() ? {one} : 0.0f' if operand.lookups else one};")
        return name
    return f"{name}.read(at)"
