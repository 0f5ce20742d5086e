"""The source of a rows kernel."""

from gemmweave.codegen.file import KernelFile, call_with, closure, literal
from gemmweave.codegen.recipe import Kernel
from gemmweave.ir.graph import Bits, Node
from gemmweave.plan.program import Plan
from gemmweave.plan.rows import RowsPlan
from gemmweave.plan.stages import Stage


def rows_kernel(plan: RowsPlan, program: Plan) -> Kernel:
    file, stage = KernelFile(plan, "rows", program), plan.stage
    file.constants("plan", threads=plan.threads, lanes=plan.lanes, width=stage.width)
    stores, passes = [], []
    for output in stage.outputs:
        kind = f"gw::SpanStore<{output.dtype.cuda}, /*Aligned=*/{literal(file.contiguous(output, 16))}>"
        stores.append(f"const {kind} {file.names[output]} = {{{file.parameters.tensor(output)}}};")
    for norm, measured in plan.measures.items():
        callee = f"const auto {file.moments_of(norm)} = row.template moments</*Centered=*/{literal(norm.centered)}>"
        passes += call_with(callee, closure("auto at", [f"return {file.mapped(measured, _reads(file, measured))};"]))
    sinks = [(output.value, file.names[output]) for output in stage.outputs]
    passes += call_with("row.each", file.epilogue(stage, _reads(file, stage), sinks))
    loop = call_with("gw::for_each_row<Plan>", closure("auto row", passes), first="p.size")
    return file.finish([*stores, *loop], [])


def _reads(file: KernelFile, stage: Stage) -> dict[Node, str]:
    reads: dict[Node, str] = {}
    for operand in stage.operands:
        load = "load_one" if operand.width == 1 else f"load_span</*Aligned=*/{literal(file.contiguous(operand, 16))}>"
        load = "load_span" if isinstance(operand, Bits) and operand.width > 1 else load
        reads[operand] = f"gw::{load}({file.parameters.tensor(operand)}, at)"
    return reads
