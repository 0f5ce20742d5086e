"""The source of a rows kernel."""

from gemmweave.ir.graph import Output
from gemmweave.ir.nodes import Load, Node
from gemmweave.ir.routing import Gathered
from gemmweave.ir.scaling import BlockCodes, Rescaled
from gemmweave.ir.shaping import Concat
from gemmweave.kernels.codegen.access import quantizing
from gemmweave.kernels.codegen.source import KernelSource
from gemmweave.kernels.codegen.text import call_with, closure, literal
from gemmweave.kernels.planning.levels import Level
from gemmweave.kernels.rows.plan import RowsPlan


def emit(plan: RowsPlan, source: KernelSource) -> None:
    source.by_column, passes = "gw::by_span", []
    keeping = {"kept_cols": plan.kept_cols, "kept_offset": plan.exchange_bytes} if plan.kept else {}
    source.constants("plan", "", threads=plan.threads, lanes=plan.lanes, **keeping)
    # Loaded once, since the compiler cannot move a load past the stores of a pass.
    for each in (node for node in plan.problem.graph.nodes if isinstance(node, Load)):
        if each.lookups:
            passes.append(f"const auto {source.names[each]} = {_picked(source, each)};")
        elif each.width == 1 and each not in _block_rows(plan):
            passes.append(f"const float {source.names[each]} = row.load_one({source.parameters.tensor(each)});")
    if kept := plan.kept:
        passes.append(f"const gw::KeptRow {source.names[kept]}({source.parameters.tensor(kept)}, row);")
    for statistics, level in plan.measured.items():
        gather = f"{'reduce' if statistics.is_monoid else 'statistics'}<{statistics.cuda}, {level.width}>"
        compute = closure("auto at", [f"return {source.mapped(level, _reads(plan, source, level))};"])
        passes += call_with(f"const auto {source.name_of(statistics)} = row.template {gather}", compute)
    for level, sinks in zip(plan.writing, _sinks(plan, source), strict=True):
        visit = "each_together" if any(each.is_quantized for each in level.outputs) else "each"
        epilogue = source.epilogue(level, _reads(plan, source, level), sinks)
        passes += call_with(f"row.template {visit}<{level.width}>", epilogue)
    source.body += call_with("gw::for_each_row<Plan>", ["p.size"], closure("auto row", passes))


def _picked(source: KernelSource, load: Load) -> str:
    parameters = source.parameters
    where = (
        parameters.gathered(load)
        if isinstance(load, Gathered)
        else f"{parameters.tensor(load)}, {parameters.ends(load)}"
    )
    return f"row.pick({where}){'.read_one()' if load.width == 1 else ''}"


def _sinks(plan: RowsPlan, source: KernelSource) -> list[list[tuple[Node, str]]]:
    """Declares the stores of each pass that writes."""

    def store(output: Output, name: str, column: int = 0) -> str:
        aligned = plan.problem.is_contiguous(output, 16) and column * output.dtype.size % 16 == 0
        tensor = source.parameters.tensor(output) + (f".from_column({column})" if column else "")
        kind = f"gw::SpanStore<{output.dtype.cuda}, /*Aligned=*/{literal(aligned)}>"
        if isinstance(output.value, BlockCodes):
            kind, tensor = f"gw::SpanCodeStore<{quantizing(source, output)}, {kind}>", f"{{{tensor}}}"
        elif output.is_quantized:
            kind = f"gw::SpanScaleStore<{quantizing(source, output)}>"
        source.body.append(f"const {kind} {name} = {{{tensor}}};")
        return name

    first, names = plan.problem.graph.outputs[0], source.names
    if isinstance(first.value, Concat):
        return [[(part, store(first, names.give(place, "part"), place.start))] for part, place in first.value.places]
    return [[(each.source, store(each, names[each])) for each in level.outputs] for level in plan.writing]


def _block_rows(plan: RowsPlan) -> dict[Node, int]:
    """The operands that are block scales, each with the rows of its blocks."""
    return {node.scales: node.block_rows for node in plan.problem.graph.nodes if isinstance(node, Rescaled)}


def _reads(plan: RowsPlan, source: KernelSource, level: Level) -> dict[Node, str]:
    reads: dict[Node, str] = {}
    for operand in level.operands:
        kind = "" if operand.bits else f"</*Aligned=*/{literal(source.problem.is_contiguous(operand, 16))}>"
        if rows := _block_rows(plan).get(operand):
            reads[operand] = f"gw::load_scale</*BlockRows=*/{rows}>({source.parameters.tensor(operand)}, at)"
        elif operand.width == 1:
            reads[operand] = source.names[operand]
        elif operand is plan.kept:
            reads[operand] = f"{source.names[operand]}.read(at)"
        elif operand.lookups:
            reads[operand] = f"{source.names[operand]}.template read{kind}(at)"
        else:
            reads[operand] = f"gw::load_span{kind}({source.parameters.tensor(operand)}, at)"
    return reads
