"""The small kernel that copies operands to aligned rows. It takes no segment: another family's plan asks for it."""

from gemmweave.ir.dtypes import Numbers
from gemmweave.ir.graph import group_count
from gemmweave.ir.nodes import Weight
from gemmweave.kernels.codegen.outline import Outline
from gemmweave.kernels.codegen.source import KernelSource
from gemmweave.kernels.family import Description, Family
from gemmweave.kernels.planning.cost import bytes_of
from gemmweave.kernels.planning.realign import RealignPlan, region_of
from gemmweave.kernels.planning.tiles import pitch_bytes
from gemmweave.target.costs import Clocks, Costs


def emit(plan: RealignPlan, source: KernelSource) -> None:
    source.body = ["gw::ptx::wait_for_earlier_kernels();", "gw::ptx::let_next_kernel_start();"]
    for index, (load, (order, alignment)) in enumerate(plan.operands.items()):
        size, is_weight = load.dtype.size, isinstance(load, Weight)
        vector = max(alignment // size, 1) if order == "row" else 1
        while load.width % vector:
            vector //= 2
        constants = source.constants(
            source.names[load],
            threads=plan.threads,
            first_block=plan.grid.max_blocks * index // len(plan.operands),
            width=load.width,
            pitch=pitch_bytes(load) // size,
            vector=vector,
            by_columns=order == "col",
        )
        rows = str(load.height) if isinstance(load, Weight) else "p.size.rows"
        batches = "1" if is_weight and not load.by_batch else "p.size.batches"
        arguments = [source.parameters.original(load), source.parameters.scratch(region_of(load)), rows]
        if groups := group_count(load):
            arguments += [str(groups), f"gw::BusyGroups<{groups}>{{{{}}, {source.parameters.ends(load)}}}"]
        elif load.lookups:
            members = f"{arguments[0]}, {source.parameters.tensor(load.lookups[0])}"
            arguments += [batches, f"gw::GatheredRows<{load.dtype.cuda}>{{{{{members}}}}}"]
        else:
            arguments.append(batches)
        source.body.append(f"gw::realign<{constants}>({', '.join(arguments)});")


def describe(plan: RealignPlan, outline: Outline) -> Description:
    return [(load.label, f"copied to rows of {pitch_bytes(load)} bytes in the workspace") for load in plan.operands]


def clocks(plan: RealignPlan, rows: Numbers, cost: Costs) -> Clocks:
    moved = sum(bytes_of(plan.problem, load, rows) for load in plan.operands)
    return cost.small_kernel + cost.realign_passes * moved / plan.problem.gpu.bytes_per_clock + 0 * rows


FAMILY = Family("realign", RealignPlan, clocks=clocks, emit=emit, describe=describe)
