"""The nodes of block scales: FP8 codes, with a scale for each block of them that multiplies.

A block is 128 columns of one row, or of 128 rows. Those at an edge are partial. A scale for a whole row or matrix
broadcasts as any operand does, and needs none of these nodes.
"""

from dataclasses import field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gemmweave.ir import ops
from gemmweave.ir.dtypes import FP32, DType, Numbers
from gemmweave.ir.nodes import Contract, Load, Node
from gemmweave.ir.routing import GroupMatrix
from gemmweave.ir.shapes import SymbolicShape, broadcast

BLOCK = 128
LEAST_ABSMAX = 1e-12  # so that a block of zeros has a scale to divide by


def blocks_in(size: int, block: int = BLOCK) -> int:
    return -(-size // block)


class Quantized(Node):
    """One result of quantising each 128 columns of a row. Only a store can make it, since it needs the whole block."""

    value: Node
    power_of_two: bool


class BlockScales(Quantized):
    largest: int  # the code that a block's absmax gets

    def _typed(self) -> tuple[DType, SymbolicShape]:
        return FP32, (*self.value.shape[:-1], blocks_in(self.value.width))


class BlockCodes(Quantized):
    to: DType

    def _typed(self) -> tuple[DType, SymbolicShape]:
        return self.to, self.value.shape

    @property
    def scales(self) -> BlockScales:
        return BlockScales(self.value, self.power_of_two, int(float(self.to.limits.max)))


class Rescaled(Node):
    """Each value meets its block's scale. Both are read from memory, and the result is stored or multiplied."""

    op: ClassVar[ops.Op]

    values: Node
    scales: Node
    block_rows: int

    def _typed(self) -> tuple[DType, SymbolicShape]:
        own = 1 if self.block_rows == 1 else 2  # the axes that are cut into blocks
        return FP32, (*broadcast(self.values.shape[:-own], self.scales.shape[:-own]), *self.values.shape[-own:])


class Dequantized(Rescaled):
    op = ops.multiply


class Divided(Rescaled):
    """What is then rounded to codes."""

    op = ops.quotient


def dequantized_in(operand: Node) -> Dequantized | None:
    """The block-scaled value that a matmul's operand is, or that it is each group's matrix of."""
    inner = operand.table if isinstance(operand, GroupMatrix) else operand
    return inner if isinstance(inner, Dequantized) else None


def codes_and_scales(operand: Node) -> tuple[Node, ...]:
    """What a matmul reads for an operand. One without block scales is read as it is."""
    if not (inner := dequantized_in(operand)):
        return (operand,)
    return tuple(replace(operand, table=each) if isinstance(operand, GroupMatrix) else each for each in inner.inputs)


def multiplied_type(operand: Node) -> DType:
    """The type that the tensor cores read an operand in."""
    return codes_and_scales(operand)[0].dtype


class Scales(NamedTuple):
    """Those of one operand of a lowered matmul."""

    load: Load
    block_rows: int


class ScaledContract(Contract):
    """In a lowered graph, a product of codes. The sum over each 128 of K is multiplied by its two scales.

    A side without scales has a Constant for them, and 0 block rows.
    """

    left_scales: Node = field(kw_only=True)
    right_scales: Node = field(kw_only=True)
    block_rows: tuple[int, int] = field(kw_only=True)


def scales_of(matmul: Contract) -> tuple[Scales | None, Scales | None]:
    """Those of the left operand, and those of the weight."""
    if not isinstance(matmul, ScaledContract):
        return None, None
    sides = zip((matmul.left_scales, matmul.right_scales), matmul.block_rows, strict=True)
    left, right = (Scales(node, rows) if isinstance(node, Load) else None for node, rows in sides)
    return left, right


def spread(scales: Numbers, block_rows: int, shape: tuple[int, ...]) -> Numbers:
    """Each element's scale, for values of this shape."""
    by_column = np.repeat(scales, BLOCK, -1)[..., : shape[-1]]
    return by_column if block_rows == 1 else np.repeat(by_column, block_rows, -2)[..., : shape[-2], :]


def block_absmax(values: Numbers) -> Any:
    starts = np.arange(0, values.shape[-1], BLOCK)
    return np.maximum.reduceat(np.abs(values), starts, -1) if len(starts) else values


def scales_for(absmax: Numbers, node: BlockScales) -> Any:
    scales = np.maximum(absmax, np.float32(LEAST_ABSMAX)) / np.float32(node.largest)
    return ops.next_power_of_two.numpy(scales) if node.power_of_two else scales
