"""The nodes of a mixture of experts: rows that lie in groups, each of which has weights of its own.

`ends` says where each group's rows end. A router's ids make such groups: T tokens of k choices each become T * k
rows, sorted by their expert. Choices of no expert come last, beyond all ends.

    ids  [[1, 0],      tokens [0, 0, 1, -1]     places [[1, 0],      ends [1, 3]
          [1, 9]]      slots  [1, 0, 0, -1]             [2, -1]]
"""

from dataclasses import field
from enum import Enum

from gemmweave.ir.dtypes import FP32, INT32, DType
from gemmweave.ir.nodes import Argument, Load, Node, OuterSum, Weight, transposed
from gemmweave.ir.shapes import ANY_ROWS, SymbolicShape, broadcast, times

MOST_EXPERTS = 2048  # kernels keep a few numbers for each in shared memory
MOST_CHOICES = 64  # a combination is a sum with a term for each


class Part(Enum):
    """What sorting the ids gives. Each is int32, and is -1 for a choice of no expert."""

    TOKENS = "tokens"  # (T * k, 1): each row's token
    SLOTS = "slots"  # (T * k, 1): which of that token's choices it is
    PLACES = "places"  # (T, k): each choice's row
    ENDS = "ends"  # (E,)
    COUNTS = "counts"  # (E,)


class Routed(Node):
    """One part of the ids' stable sort."""

    ids: Node
    experts: int
    part: Part

    def _typed(self) -> tuple[DType, SymbolicShape]:
        if self.part in (Part.TOKENS, Part.SLOTS):
            return INT32, (times(self.ids.shape[0], self.ids.width), 1)
        return INT32, self.ids.shape if self.part is Part.PLACES else (self.experts,)

    def rows(self, tokens: int) -> int:
        """The part's rows, as a matrix."""
        return 1 if len(self.shape) == 1 else tokens if self.part is Part.PLACES else tokens * self.ids.width

    def sibling(self, part: Part) -> "Routed":
        return Routed(self.ids, self.experts, part)


class Dispatch(Node):
    """Each sorted row gets its token's row of the table, or zeros."""

    table: Node
    tokens: Node
    places: Node

    def _typed(self) -> tuple[DType, SymbolicShape]:
        return self.table.dtype, (self.tokens.shape[0], self.table.shape[1])


class Combine(Node):
    """Each token gets the weighted sum of its choices' rows of the table, in fp32 and in the order of the choices."""

    table: Node
    tokens: Node
    places: Node
    weights: Node  # (T, k), or a constant

    def _typed(self) -> tuple[DType, SymbolicShape]:
        return FP32, (broadcast(self.places.shape, self.weights.shape)[0], self.table.shape[1])


class Grouped(Node):
    """For each row, its own group's entry of the table. Past the last end that is zeros."""

    table: Node
    ends: Node


class GroupRow(Grouped):
    """From a table of (E, N), such as the experts' biases."""

    def _typed(self) -> tuple[DType, SymbolicShape]:
        return self.table.dtype, (ANY_ROWS, self.table.shape[1])


class GroupMatrix(Grouped):
    """From a table of (E, N, K). It is only ever a right operand, whose product is exactly 0 past the last end."""

    def _typed(self) -> tuple[DType, SymbolicShape]:
        return self.table.dtype, self.table.shape[1:]

    def own_transpose(self) -> Node:
        return GroupMatrix(transposed(self.table), self.ends)


class GroupOuterSum(OuterSum):
    """An outer sum for each group, over its own rows: the gradient of a GroupMatrix's table."""

    ends: Node

    def _typed(self) -> tuple[DType, SymbolicShape]:
        return FP32, (self.ends.width, *super()._typed()[1])


LOOKING_UP = (Routed, Dispatch, Combine, Grouped)  # the nodes whose kernels read all of their inputs from memory


# In a lowered graph, these loads stand for the nodes above. What they look up is a port but no input, since no
# epilogue computes with it.


class Gathered(Load):
    """The rows of a matrix that a column of indices names. A negative one gives zeros."""

    lookups: tuple[Load] = field(kw_only=True)
    inverse: Argument = field(kw_only=True)  # the other index of the same sort. It has as many rows as the matrix

    def _typed(self) -> tuple[DType, SymbolicShape]:
        dtype, (_, width) = super()._typed()
        return dtype, (self.lookups[0].shape[0], width)

    def table_rows(self, rows: int) -> int:
        """The matrix's rows, where so many are gathered. Both indices have an element for each choice."""
        own, other = self.lookups[0].argument.shape[1], self.inverse.shape[1]
        assert isinstance(own, int) and isinstance(other, int)
        return rows * own // other


class GroupLoad(Load):
    """A view with a matrix for each group. Its lookup is the groups' ends."""

    lookups: tuple[Load] = field(kw_only=True)

    def _typed(self) -> tuple[DType, SymbolicShape]:
        dtype, shape = super()._typed()
        return dtype, shape[1:]


class GroupWeight(GroupLoad, Weight):
    pass


class GroupOperand(GroupLoad):
    """Its matrices have one row, so within a tile it is read as a bias is."""
