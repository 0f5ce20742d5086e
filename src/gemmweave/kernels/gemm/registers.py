"""An estimate of the registers that a gemm's thread needs, and how producers and consumers share an SM's."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gemmweave.kernels.planning.plan import RegisterSplit
from gemmweave.kernels.planning.tiles import ceil_div

if TYPE_CHECKING:
    from gemmweave.kernels.gemm.plan import GemmPlan

# By the number of consumer warpgroups, the roomiest for the producer first.
REGISTER_SPLITS = {2: [RegisterSplit(40, 232), RegisterSplit(24, 240)], 3: [RegisterSplit(32, 160)]}
GATHERING_SPLITS = {2: [RegisterSplit(56, 224)], 3: [RegisterSplit(56, 152)]}
BOOKKEEPING_REGISTERS = 28


def registers(plan: GemmPlan) -> int:
    """The accumulators and the epilogue's vectors live throughout. The mainloop and the epilogue take turns."""
    strips, cols = plan.accumulators
    vectors = 0
    for operand in plan.level.operands:
        by_row, by_col = plan.oriented(operand.by_row, operand.width != 1)
        if by_row:
            vectors += 2 * strips
        else:
            vectors += ceil_div(cols * operand.dtype.size, 128) if by_col else 1

    mainloop = plan.subtile // 8 * plan.matrix_bytes
    mainloop += sum(8 + 2 * ceil_div(each.tile.rows, 16 * plan.warps_per_tile) for each in plan.summed.values())
    mainloop += _operand_registers(plan) + _scale_registers(plan)
    if not plan.has_producer:
        mainloop += 20 + (16 if plan.stream_k else 0)  # the addresses of its copies, and its place in the stream
        mainloop += ceil_div(plan.tile_m, 16 * plan.warpgroups) if plan.gathers else 0
    epilogue = plan.subtile // 4 * (len(plan.level.results) - 1 + plan.matrix_bytes)
    if not plan.matrix_bytes:
        epilogue += 8
    return strips * cols // 2 + vectors + max(mainloop, epilogue) + BOOKKEEPING_REGISTERS + (4 if plan.groups else 0)


def _operand_registers(plan: GemmPlan) -> int:
    """What the mainloop holds of the operands, and of sums on their way to the accumulators."""
    (strips, cols), has_wgmma = plan.accumulators, plan.problem.gpu.has_wgmma
    if plan.splits and not has_wgmma:
        return strips * (plan.tile_k + 16) + 8
    part = plan.fold.strips * plan.fold.cols if plan.promote else plan.subtile if plan.terms.scaling else 0
    if plan.converts:
        return part // 2 + plan.fold.strips * plan.tile_k // (1 if plan.splits else 2) + 16
    return part // 2 + (0 if has_wgmma else 8 * strips + cols // 2)  # two steps of both operands


def _scale_registers(plan: GemmPlan) -> int:
    """A few scales fit among the bookkeeping, but not one for each column. Nor do their addresses."""
    return (plan.fold.cols // 4 if plan.scales_columns else 0) + (0 if plan.has_producer else 2 * len(plan.scales))


def register_split(plan: GemmPlan) -> RegisterSplit | None:
    """A split, where the consumers need more than an even share of the registers."""
    is_tight = plan.registers + 16 > plan.launch_registers
    if not (is_tight and plan.has_producer and plan.blocks_per_sm == 1 and plan.warpgroups in REGISTER_SPLITS):
        return None
    *roomy, last = (GATHERING_SPLITS if plan.gathers else REGISTER_SPLITS)[plan.warpgroups]
    if plan.scales and not plan.gathers:
        return (*roomy, last)[0]
    return next((split for split in roomy if plan.registers + 12 <= split.consumer), last)
