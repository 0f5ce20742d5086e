"""`gw.quantize` and `gw.dequantize`."""

import operator
from contextlib import suppress
from typing import Any

from gemmweave.errors import ArgumentError, ProgramError
from gemmweave.frontend.functions import public, traced
from gemmweave.frontend.reductions import absmax
from gemmweave.frontend.tensor import Number, Tensor
from gemmweave.frontend.types import has_own_type
from gemmweave.ir import ops
from gemmweave.ir.dtypes import E8M0, FP32, DType, as_dtype
from gemmweave.ir.nodes import Cast, Node, transposed
from gemmweave.ir.routing import GroupMatrix
from gemmweave.ir.scaling import BLOCK, LEAST_ABSMAX, BlockCodes, BlockScales, Dequantized, Divided
from gemmweave.transforms import marks
from gemmweave.transforms.rewrite import rewrite_nodes
from gemmweave.transforms.routing import into_tables

Block = tuple[int | None, int | None]
BLOCKS: tuple[Block, ...] = ((1, BLOCK), (BLOCK, BLOCK), (1, None), (None, None))


@public
def quantize(x: Any, dtype: Any, block: Block, power_of_two: bool = False) -> tuple[Tensor, Tensor]:
    """FP8 codes, and an fp32 scale for each block: its absmax, at least 1e-12, over the type's largest value."""
    rows, cols = _block("quantize", traced("quantize", x), block)
    to, recorder = _fp8_type(dtype), x.recorder
    if not isinstance(power_of_two, bool):
        raise ProgramError(f"gw.quantize: power_of_two is {power_of_two!r}; use True or False")
    largest = int(float(to.limits.max))
    if cols is None:
        scale = ops.quotient(ops.maximum(_absmax(marks.detach(x), whole=rows is None), LEAST_ABSMAX), largest)
        scale = (ops.next_power_of_two(scale) if power_of_two else scale).to(FP32)
        return ops.quotient(x, scale).to(to), scale
    value = _with_fixed_blocks(x, rows)
    codes: Node
    if rows == 1:
        codes = own = BlockCodes(value, power_of_two, to)
        scales: Node = own.scales
    else:  # the largest of each row's blocks, and then of each 128 of those
        by_row = BlockScales(value, power_of_two=False, largest=1)
        scales = transposed(BlockScales(transposed(by_row), power_of_two, largest))
        codes = Cast(Divided(value, scales, BLOCK), to)
    return Tensor(recorder, codes), Tensor(recorder, scales)


@public
def dequantize(codes: Any, scales: Any, block: Block) -> Tensor:
    """Each code times its block's scale. As an operand of `@` it is never formed."""
    rows, cols = _block("dequantize", traced("dequantize", codes), block)
    recorder = codes.recorder
    if not (codes.node.dtype.is_fp8 and has_own_type(codes.node)):
        raise ProgramError(f"gw.dequantize: the codes `{codes}` are {codes.node.dtype}; give e4m3 or e5m2")
    node = recorder.node_of(traced("dequantize", scales), "gw.dequantize")
    if not (node.dtype.is_float or node.dtype is E8M0):
        raise ProgramError(f"gw.dequantize: the scales `{scales}` are {node.dtype}; give fp32, or view bytes as e8m0")
    own, others = (_table(each) for each in (codes.node, node))
    if isinstance(own, GroupMatrix) and isinstance(others, GroupMatrix) and own.ends is others.ends:
        tables = dequantize(Tensor(recorder, own.table), Tensor(recorder, others.table), block)
        return Tensor(recorder, GroupMatrix(tables.node, own.ends))
    if cols is None:
        return marks.dequantize(codes, _as_column(codes, scales, whole=rows is None))  # type: ignore[no-any-return]
    if scales.ndim != codes.ndim:
        raise ProgramError(f"gw.dequantize: `{codes}` has {codes.ndim} axes and `{scales}` has {scales.ndim}")
    values, node = (_with_fixed_blocks(each, rows) for each in (codes, scales))
    return Tensor(recorder, recorder.checked(Dequantized(values, node, rows or 1)))


def _fp8_type(dtype: Any) -> DType:
    with suppress(ArgumentError):
        if (found := as_dtype(dtype)).is_fp8:
            return found
    raise ProgramError(f"gw.quantize: dtype is {dtype}; use 'e4m3' or 'e5m2'")


def _block(use: str, value: Tensor, block: Any) -> Block:
    sizes = block if isinstance(block, tuple | list) else [block]
    given = tuple(operator.index(each) if isinstance(each, Number) else each for each in sizes)
    if not all(each is None or type(each) is int for each in given) or given not in BLOCKS:
        shown = given if sizes is block else given[0]
        raise ProgramError(f"gw.{use}: block is {shown!r}; use one of {', '.join(map(str, BLOCKS))}")
    if value.ndim < (2 if given[0] == BLOCK else 1):
        raise ProgramError(f"gw.{use}: `{value}` has {value.ndim} axes, too few for blocks of {given}")
    return BLOCKS[BLOCKS.index(given)]


def _table(value: Node) -> Node:
    return rewrite_nodes([value], into_tables)[value]


def _with_fixed_blocks(value: Tensor, block_rows: int | None) -> Node:
    """The number of blocks along an axis follows from its size, so that must be a constant."""
    return value.recorder.fixed(value.node, [-1] if block_rows == 1 else [-2, -1])


def _absmax(x: Any, whole: bool) -> Any:
    """That of each row or matrix, with the axes of x."""
    if whole and x.ndim == 2:
        return absmax(x)[None, None]
    by_row = ops.absolute(x).amax(-1, keepdim=True)
    return by_row.mT.amax(-1, keepdim=True) if whole and x.ndim > 1 else by_row


def _as_column(codes: Tensor, scales: Tensor, whole: bool) -> Tensor:
    """Scales for whole rows or matrices, with the axes of the codes. A single one may come with fewer."""
    recorder = codes.recorder
    shape, given = (recorder.shape_now(each.node) for each in (codes, scales))
    own = min(2 if whole else 1, len(shape))
    wanted = (*shape[:-own], *[1] * own)
    if given == wanted:
        return Tensor(recorder, recorder.fixed(scales.node, range(-own, 0)))
    if not (whole and len(given) <= len(shape) and set(given) <= {1}):
        raise ProgramError(f"gw.dequantize: `{codes}` has shape {shape}, so `{scales}` must have {wanted}, not {given}")
    one = Tensor(recorder, recorder.fixed(scales.node, range(len(given))))
    return one[(None,) * (len(shape) - len(given))]
