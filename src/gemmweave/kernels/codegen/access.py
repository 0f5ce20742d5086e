"""The C++ by which an epilogue loads its operands and writes its outputs."""

from gemmweave.ir.graph import Output
from gemmweave.ir.nodes import Load, Over
from gemmweave.ir.scaling import BlockCodes, BlockScales
from gemmweave.kernels.codegen.source import KernelSource
from gemmweave.kernels.codegen.text import literal, tile_type
from gemmweave.kernels.planning.outputs import Reduction, Store


def declare_store(source: KernelSource, store: Store, offset: int) -> str:
    """`offset` is that of its staging boxes in shared memory."""
    name, ragged = source.names[store.output], bool(source.problem.graph.ends)
    kind = store_type(source, name, store, offset, ragged=ragged)
    if store.by_tma and store.tile:
        to = source.parameters.tensor_map(store.output, store.tile, store.swapped, ragged)
    else:
        to = source.parameters.tensor(store.output, store.swapped)
    if isinstance(store.output.value, BlockCodes):
        return f"gw::CodeStore<{quantizing(source, store.output)}, {kind}> {name}({to});"
    return f"{'' if store.by_tma else 'const '}{kind} {name}({to});"


def quantizing(source: KernelSource, output: Output) -> str:
    """Declares how the scales of a quantised output are chosen."""
    scales = output.value.scales if isinstance(output.value, BlockCodes) else output.value
    assert isinstance(scales, BlockScales)
    name = source.names.give((output, "blocks"), f"{source.names[output]}_blocks")
    return source.constants(name, width=scales.value.width, largest=scales.largest, power_of_two=scales.power_of_two)


def store_type(source: KernelSource, name: str, store: Store, offset: int, ragged: bool = False) -> str:
    """The type in include/epilogue/store.cuh. A ragged one clips at the end of any group."""
    if not store.tile:
        return f"gw::DirectStore<{store.output.dtype.cuda}, /*Aligned=*/{literal(store.aligned)}>"
    if store.unit:
        return f"gw::RowStore<{source.constants(name, Tile=tile_type(store.tile), unit=store.unit, offset=offset)}>"
    constants = source.constants(name, Tile=tile_type(store.tile), stages=store.stages, offset=offset)
    if ragged:
        return f"gw::RaggedStore<{constants}, /*Swapped=*/{literal(store.swapped)}>"
    return f"gw::TmaStore<{constants}>"


def declare_reduction(source: KernelSource, reduction: Reduction) -> str:
    output, name, parameters = reduction.output, source.names[reduction.output], source.parameters
    if isinstance(output.value, BlockScales):
        return f"const gw::ScaleStore<{quantizing(source, output)}> {name} = {{{parameters.tensor(output)}}};"
    if not reduction.scratch:
        kind = f"gw::BitStore</*Words=*/{literal(source.problem.is_contiguous(output, 4))}>"
        return f"const {kind} {name} = {{{parameters.tensor(output)}}};"
    scratch = parameters.scratch(reduction.scratch)
    if output.over is Over.ALL:
        return f"gw::AbsMax<Plan> {name}({parameters.tensor(output)}, {scratch});"
    if output.over is Over.COLS:
        rows = ", p.size.rows" if source.problem.graph.ends else ""
        return f"gw::RowPartials<{reduction.monoid.cuda}, {reduction.part_cols}> {name}({scratch}{rows});"
    constants = source.constants(name, width=output.source.width, most_parts=reduction.most_parts)
    return f"const gw::ColumnSums<Plan, {constants}> {name}(p.size, {scratch});"


def vector_length(source: KernelSource, operand: Load) -> int:
    """How many of the operand's elements a lane loads at a time."""
    for length in (8, 4, 2) if operand.dtype.size == 2 else (2,):
        if operand.width % length == 0 and source.problem.is_contiguous(operand, length * operand.dtype.size):
            return length
    return 1


def load_patch(source: KernelSource, operand: Load) -> str:
    """An expression that loads the patch `at` from device memory."""
    tensor = source.parameters.tensor(operand)
    if operand.bits is not None:
        words = literal(source.problem.is_contiguous(operand, 4) and operand.width % 32 == 0)
        return f"gw::load_bits</*Words=*/{words}>({tensor}, at)"
    return f"gw::load_matrix</*Length=*/{vector_length(source, operand)}>({tensor}, at)"
