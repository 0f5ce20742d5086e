"""Removes concatenations along the last axis, so that the joined value never reaches memory.

A concatenation moves forward through elementwise work until a matmul takes it. Then it is a sum of matmuls, each with
its slice of the weight. That would pad each narrow part to the tensor cores' 16 columns. So narrow parts, such as those
of a positional encoding, first become one elementwise value, in which constants say what each column computes:

    concat([x, sin(x * 2), cos(x * 2)])    t = x[:, [0, 1, 2, 0, 1, 2, 0, 1, 2]]
                                           where(kind == 0, t, where(kind == 1, sin(t * 2), cos(t * 2)))

What is left, such as a wide concatenation that is returned, is copied by a kernel of its own.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import groupby

from gemmweave.ir import ops
from gemmweave.ir.dtypes import FP32, UINT8
from gemmweave.ir.nodes import (
    Apply,
    Cast,
    Constant,
    Contract,
    Iota,
    Literal,
    Load,
    Node,
    OuterSum,
    Scalar,
    ancestors,
    transposed,
)
from gemmweave.ir.routing import GroupOuterSum
from gemmweave.ir.scaling import dequantized_in
from gemmweave.ir.shaping import Concat, Merge, Viewed
from gemmweave.ir.views import Axis, View
from gemmweave.transforms.views import columns, viewed

NARROW_COLUMNS = 16
MOST_SOURCES = 24  # the single columns that a joined value may select from. Each takes two registers of a thread
MOST_NODES = 12  # in a part that is joined with others


def without_concat(node: Node) -> Node | None:
    """A rule for the rewriter."""
    match node:
        case Concat(operands=(GroupOuterSum() as first, *others)) if all(_shares_left(first, y) for y in others):
            # All experts' gradients are larger than the rows, so those are what is joined.
            return replace(first, right=Concat(tuple(each.inputs[1] for each in node.operands)))
        case Concat():
            return _joined(node.operands)
        case Merge(counts=(*leading, 2)) if set(leading) <= {1} and not node.is_squeeze and _is_cheap(node.value):
            return _flattened(node.value)
        case Apply() | Cast() if node.dtype is not UINT8:
            whole = [each for each in node.inputs if isinstance(each, Concat) and each.width == node.shape[-1]]
            return _part_by_part(node, whole[0]) if whole else None
        case Contract() if isinstance(concat := node.factors[0], Concat) and not dequantized_in(node.right):
            weight = transposed(node.factors[1])
            terms: list[Node] = [Contract(part, columns(weight, place)) for part, place in concat.places]
            return reduce(lambda total, term: Apply(ops.add, (total, term)), terms)
        case GroupOuterSum():
            return None
        case OuterSum(right=Concat() as concat):
            return Concat(tuple(without_concat(part := OuterSum(node.left, each)) or part for each in concat.operands))
        case OuterSum(left=Concat()):
            return transposed(without_concat(swapped := transposed(node)) or swapped)
    return None


def _shares_left(first: GroupOuterSum, other: Node) -> bool:
    return isinstance(other, GroupOuterSum) and replace(other, right=first.right) is first


def _part_by_part(node: Node, concat: Concat) -> Node:
    parts = []
    for _, place in concat.places:
        inputs = [each if each.shape[-1:] in ((), (1,)) else columns(each, place) for each in node.inputs]
        is_rounded = isinstance(node, Cast) and isinstance(inputs[0], Load | Cast) and inputs[0].dtype is node.dtype
        parts.append(inputs[0] if is_rounded else node.with_inputs(inputs))
    return Concat(tuple(parts))


def _flattened(value: Node) -> Node | None:
    """`(x[..., None] * frequencies).flatten(-2)` is a concatenation too."""
    *leading, count, width = value.shape
    if not (isinstance(count, int) and isinstance(width, int) and 0 < count * width <= 256):
        return None
    kept = (*View.whole(len(leading)).axes, Axis(len(leading) + 1))
    joined = _joined([viewed(value, View(kept, ((len(leading), index),))) for index in range(count)])
    return None if isinstance(joined, Concat) else joined


def _joined(parts: Sequence[Node]) -> Node:
    """The parts side by side, with each run of narrow ones as one value."""
    flat = [each for part in parts for each in (part.operands if isinstance(part, Concat) else [part])]
    flat = [each for each in flat if each.width] or flat[:1]
    # Each column of a matmul becomes a matmul of its own, which is worth it only for a few, such as a colour.
    is_tiny = sum(each.width for each in flat) <= 4
    joined: list[Node] = []
    for is_narrow, members in groupby(flat, lambda each: is_tiny or (each.width <= NARROW_COLUMNS and _is_cheap(each))):
        run = list(members)
        one = _as_one(run) if is_narrow and len(run) > 1 else None
        joined += [one] if one else run
    return joined[0] if len(joined) == 1 else Concat(tuple(joined))


def _is_cheap(part: Node) -> bool:
    nodes = ancestors([part])
    return len(nodes) <= MOST_NODES and all(isinstance(each, _CHEAP) for each in nodes)


_CHEAP = (Apply, Cast, Load, Constant, Scalar, Iota, Literal)


def _as_one(parts: Sequence[Node]) -> Node | None:
    concat = Concat(tuple(parts))
    if concat.width > 256:
        return None
    by_column = {
        column: part if part.width == 1 else columns(part, range(index, index + 1))
        for part, place in concat.places
        for index, column in enumerate(place)
    }
    value = _selected(by_column, concat.width)
    nodes = ancestors([value], stop=lambda node: not isinstance(node, Apply | Cast))
    if any(isinstance(each, Viewed) for each in nodes) or sum(isinstance(each, Load) for each in nodes) > MOST_SOURCES:
        return None
    if value.width == 1:  # all columns are alike
        value = Apply(ops.where, (Iota(concat.width), value, value))
    return value if concat.dtype is FP32 else Cast(value, concat.dtype)


def _selected(by_column: Mapping[int, Node], width: int) -> Node:
    """One value that has each of these single columns in its place. What its other columns hold is of no account.

    Columns that apply the same operation share it, and their operands are joined in the same way.
    """
    kinds = {column: _kind(node) for column, node in by_column.items()}
    examples = {kinds[column]: node for column, node in by_column.items()}
    if len(set(by_column.values())) == 1:
        return next(iter(by_column.values()))
    computed = {column for column, node in by_column.items() if kinds[column] not in (node, Constant)}
    operands = []
    for place in range(max((len(by_column[column].inputs) for column in computed), default=0)):
        # A column that computes nothing here goes along as a first operand, and is then taken as it is.
        passed = {} if place else {column: node for column, node in by_column.items() if column not in computed}
        own = {column: by_column[column].inputs[place] for column in computed if by_column[column].inputs[place:]}
        operands.append(_selected(dict(sorted((own | passed).items())), width))

    def row(values: Mapping[int, float]) -> Node:
        return Literal.of([values.get(column, 0) for column in range(width)])

    def choice(column: int) -> Node:
        node = examples[kinds[column]]
        if column in computed:
            return node.with_inputs(operands[: len(node.inputs)])
        if operands:
            return operands[0]
        constants = {at: each.value for at, each in by_column.items() if isinstance(each, Constant)}
        return row(constants) if isinstance(node, Constant) else node

    chosen = {column: choice(column) for column in by_column}
    result, *others = choices = list(dict.fromkeys(chosen.values()))
    numbers = row({column: choices.index(node) for column, node in chosen.items()})
    for number, other in enumerate(others, 1):
        result = Apply(ops.where, (Apply(ops.equal, (numbers, Constant(float(number)))), other, result))
    return result


def _kind(node: Node) -> Hashable:
    """What columns must have in common to share a node."""
    if isinstance(node, Apply | Cast) and _is_cheap(node):
        return node.op if isinstance(node, Apply) else node.dtype
    return Constant if isinstance(node, Constant) else node
