"""Matmuls of dequantised values, which are never formed.

Block scales stay with their codes, for the kernel to apply as it goes along K. A scale for a whole row or matrix is
the same for all of K, and so multiplies the product.
"""

from dataclasses import replace
from typing import NamedTuple

from gemmweave.errors import ProgramError
from gemmweave.frontend.recorder import Recorder
from gemmweave.ir import ops
from gemmweave.ir.formula import formula
from gemmweave.ir.nodes import Apply, Contract, Node, Transpose, transposed
from gemmweave.ir.routing import Dispatch, GroupMatrix, GroupRow
from gemmweave.ir.scaling import BLOCK, Dequantized
from gemmweave.ir.shaping import Merge, Viewed
from gemmweave.ir.views import Axis, View
from gemmweave.transforms import marks
from gemmweave.transforms.views import viewed


class _Operand(NamedTuple):
    """As (..., rows, K)."""

    codes: Node  # with their block scales, if they have any
    factor: Node | None = None  # for each row, (..., rows or 1, 1)


def is_dequantized(value: Node) -> bool:
    """Whether the value is what `gw.dequantize` gave, in whatever arrangement."""
    while isinstance(value, Transpose | Viewed | Merge | GroupMatrix | Dispatch):
        value = value.inputs[0]
    return isinstance(value, Dequantized) or (isinstance(value, Apply) and value.op is marks.dequantize)


def product_of_codes(left: Node, right: Node, recorder: Recorder) -> Node:
    """`left @ right`, where each is dequantised or plain FP8."""
    x, w = _checked(left), _checked(transposed(right))
    product = recorder.checked(Contract(x.codes, w.codes))
    by_column = w.factor and _as_row(w.factor)
    if by_column and len(x.codes.shape) == 1:
        by_column = viewed(by_column, View((Axis(1),), ((0, 0),)))
    for factor in filter(None, (x.factor, by_column)):
        product = recorder.checked(Apply(ops.multiply, (product, factor)))
    return product


def _checked(value: Node) -> _Operand:
    found = _operand(value, is_transposed=False) if is_dequantized(value) else _Operand(value)
    if not found:
        raise ProgramError(
            f"the scales of `{formula(value)}` change within 128 of K, or its slice starts within a block, so tensor "
            "cores cannot multiply its codes; dequantize it as (rows, K) in whole blocks, or round both operands "
            "with .to('bf16')"
        )
    return found


def _operand(value: Node, is_transposed: bool) -> _Operand | None:
    """The parts of the value, or of its transpose."""
    match value:
        case Dequantized():
            if not is_transposed:
                return _Operand(value)
            return _Operand(value.with_inputs(map(transposed, value.inputs))) if value.block_rows == BLOCK else None
        case Apply():
            codes, scales = map(transposed, value.inputs) if is_transposed else value.inputs
            return _Operand(codes, scales) if scales.shape[-1] == 1 else None
        case Transpose():
            return _operand(value.value, not is_transposed)
        case Viewed(value=Viewed() as first):
            return _operand(Viewed(first.value, first.view.then(value.view)), is_transposed)
        case Viewed() if value.view.is_transposed:
            return _operand(Viewed(value.value, value.view.transposed()), not is_transposed)
        case Viewed():
            moved = viewed(value.value, value.view)
            return None if isinstance(moved, Viewed | Merge) else _operand(moved, is_transposed)
        case GroupMatrix() if inner := _operand(value.table, is_transposed):
            return _Operand(*(each and replace(value, table=each) for each in inner))  # type: ignore[arg-type]
        case Dispatch() | Merge() if not is_transposed and (inner := _operand(value.inputs[0], False)):
            return _with_rows_moved(inner, value)
    return None


def _with_rows_moved(operand: _Operand, moving: Dispatch | Merge) -> _Operand | None:
    def moved(value: Node) -> Node:
        return moving.with_inputs([value, *moving.inputs[1:]])

    codes, factor = operand
    if isinstance(moving, Merge) and moving.counts[-1:] != (1,):
        return None
    if isinstance(codes, Dequantized):
        return _Operand(codes.with_inputs(map(moved, codes.inputs))) if codes.block_rows == 1 else None
    assert factor
    if all(size == 1 for size in factor.shape):
        return _Operand(moved(codes), Merge(factor, (len(factor.shape),)))
    return _Operand(moved(codes), moved(factor)) if 1 not in factor.shape[:-1] else None


def _as_row(factor: Node) -> Node:
    """A weight's column of scales, as it meets the product."""
    if isinstance(factor, GroupMatrix):
        return GroupRow(viewed(factor.table, View((Axis(0), Axis(1)), ((2, 0),))), factor.ends)
    return transposed(factor)
