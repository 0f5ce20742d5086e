"""Brings routing into the form that kernels take."""

from dataclasses import replace
from functools import reduce

from gemmweave.ir import ops
from gemmweave.ir.nodes import Apply, Cast, Constant, Contract, Load, Node, OuterSum, Over, transposed
from gemmweave.ir.routing import (
    Combine,
    Dispatch,
    Gathered,
    GroupMatrix,
    GroupOperand,
    GroupOuterSum,
    GroupRow,
    GroupWeight,
)
from gemmweave.ir.scaling import Quantized
from gemmweave.ir.views import Axis, View
from gemmweave.transforms.views import columns


def into_tables(node: Node) -> Node | None:
    """A rule for the rewriter. Work on a group's matrix is done on the whole table, and rows are rounded before they
    are gathered. A GEMM can then load both as they are."""
    match node:
        case Cast(value=Dispatch() as rows) if node.dtype.is_float and node.dtype.size <= rows.dtype.size:
            return rows if node.dtype is rows.dtype else replace(rows, table=Cast(rows.table, node.dtype))
        case Apply() | Cast():
            arrays = (each for each in node.inputs if each.shape)
            ends, *others = {each.ends if isinstance(each, GroupMatrix) else None for each in arrays} or [None]
            if ends and not others:
                tables = (each.table if isinstance(each, GroupMatrix) else each for each in node.inputs)
                return GroupMatrix(node.with_inputs(tables), ends)
        case Contract(right=GroupMatrix(), over=Over.ROWS):
            return Contract(transposed(node.left), transposed(node.right))
    return None


def quantized_first(node: Node) -> Node | None:
    """A rule for the rewriter. Each token is quantised once, and its codes and scales are gathered."""
    if isinstance(node, Quantized) and isinstance(rows := node.value, Dispatch):
        return replace(rows, table=replace(node, value=rows.table))
    return None


def as_load(node: Node) -> Node | None:
    """A rule for lowering, when all tables and indices are arrays."""
    match node:
        case Dispatch(table=Load() as table, tokens=Load() as tokens, places=Load() as places):
            return _gathered(table, tokens, inverse=places)
        case Combine():
            terms = (_choice(node, range(slot, slot + 1)) for slot in range(node.places.width))
            return reduce(lambda total, term: Apply(ops.add, (total, term)), terms)
        case GroupRow(table=Load() as table, ends=Load() as ends):
            view = table.view.then(View((Axis(0), Axis(None), Axis(1))))
            return GroupOperand(table.argument, view, lookups=(ends,))
        case GroupOuterSum() if not all(isinstance(each, Gathered) for each in (node.left, node.right)):
            return None  # its kernel can gather one side
        case OuterSum():
            return node.with_inputs(
                Cast(each, each.dtype) if isinstance(each, Gathered) else each for each in node.inputs
            )
    return None


def group_weight(matrix: GroupMatrix) -> GroupWeight:
    assert isinstance(matrix.table, Load) and isinstance(matrix.ends, Load)
    return GroupWeight(matrix.table.argument, matrix.table.view, lookups=(matrix.ends,))


def _gathered(table: Node, index: Node, inverse: Node) -> Gathered:
    assert isinstance(table, Load) and isinstance(index, Load) and isinstance(inverse, Load)
    return Gathered(table.argument, table.view, lookups=(index,), inverse=inverse.argument)


def _choice(combine: Combine, slot: range) -> Node:
    """One term of the sum. The weight of a choice of no expert may be anything, NaN too."""
    place = columns(combine.places, slot)
    row, weights = _gathered(combine.table, place, inverse=combine.tokens), combine.weights
    if weights is Constant(1.0):
        return row
    is_chosen = Apply(ops.greater_equal, (place, Constant(0.0)))
    return Apply(ops.multiply, (row, Apply(ops.where, (is_chosen, columns(weights, slot), Constant(0.0)))))
