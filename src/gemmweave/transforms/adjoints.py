"""The adjoints of broadcasting and of views: sums, and placing a value among zeros.

The sizes that these need as numbers must be constants, and a run-time size must not be 1. `gradient.fixed_axes` sees
to both.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise, zip_longest
from typing import NamedTuple

from gemmweave.ir import ops
from gemmweave.ir.composites import Composite
from gemmweave.ir.nodes import (
    SUM,
    Apply,
    Cast,
    Constant,
    Contract,
    Iota,
    Load,
    Node,
    OuterSum,
    Over,
    Reduce,
    ancestors,
    transposed,
)
from gemmweave.ir.routing import Combine, Dispatch, Routed
from gemmweave.ir.shapes import ANY_ROWS, SymbolicShape
from gemmweave.ir.shaping import Concat, Merge
from gemmweave.ir.views import Axis, View
from gemmweave.transforms.views import columns, viewed

ZERO = Constant(0.0)


def added(values: Sequence[Node]) -> Node:
    return reduce(lambda total, value: Apply(ops.add, (total, value)), values)


def with_rank(value: Node, rank: int) -> Node:
    """The value with leading axes of size 1 added or dropped."""
    extra, axes = len(value.shape) - rank, View.whole(len(value.shape)).axes
    if extra <= 0:
        return viewed(value, View((*[Axis(None)] * -extra, *axes)))
    return viewed(value, View(axes[extra:], tuple((axis, 0) for axis in range(extra))))


# Broadcasting.


def expanded(value: Node, like: Node) -> Node:
    """The value, broadcast to the shape of another."""
    if _lacks(value.shape[-1:], like.shape[-1:]):
        width = like.shape[-1]
        value = beside(value, Iota(width) if isinstance(width, int) else like)
    return with_rows_of(value, like)


def with_rows_of(value: Node, like: Node) -> Node:
    """The value, broadcast along all axes of another but the last. If it can be, the other is not computed for that."""
    if _lacks(value.shape[:-1], like.shape[:-1]):
        for source in (*filter(_is_at_hand, ancestors([like], inputs_of=_with_the_same_rows)), like):
            if _lacks(value.shape[:-1], source.shape[:-1]):
                value = beside(value, columns(source, range(1)))
    missing = len(like.shape) - len(value.shape)
    return with_rank(value, len(like.shape)) if missing > 0 else value


def _is_at_hand(node: Node) -> bool:
    return isinstance(node, Routed) or (isinstance(node, Load) and node.bits is None and node.shape[-1:] != (0,))


def _with_the_same_rows(node: Node) -> Sequence[Node]:
    if isinstance(node, Dispatch | Combine):
        return [node.tokens if isinstance(node, Dispatch) else node.places]
    if isinstance(node, Contract):
        return [node.left] if node.over is Over.COLS else []
    return node.inputs if isinstance(node, Apply | Cast | Composite) or getattr(node, "keeps_axis", False) else []


def _lacks(shape: SymbolicShape, wanted: SymbolicShape) -> bool:
    pairs = zip_longest(reversed(shape), reversed(wanted), fillvalue=1)
    return any(size in (1, ANY_ROWS) and other not in (1, ANY_ROWS) for size, other in pairs)


def beside(value: Node, other: Node) -> Node:
    """The value in the shape that both broadcast to. A compiler drops the other, whose elements are of no account."""
    return Apply(ops.where, (other, value, value))


def summed_to(value: Node, like: Node, shape: SymbolicShape) -> Node:
    """The gradient of an operand of this shape that was broadcast to `like`, given that of `like`.

    Both gradients may be smaller than their values, and then count as broadcast.
    """
    rank = len(like.shape)
    axes = [axis for axis, size in enumerate(((1,) * rank + shape)[len(shape) :]) if size == 1 != like.shape[axis]]
    if axes:
        value = summed_along(expanded(value, like), axes)
    return with_rank(value, len(shape)) if len(value.shape) > len(shape) else value


def summed_along(value: Node, axes: Sequence[int]) -> Node:
    """The sum along these axes. They stay with a size of 1, unless they are all the leading ones."""
    rank = len(value.shape)
    last, leading = rank - 1, [axis for axis in range(rank - 1) if value.shape[axis] != 1]
    if last in axes and not isinstance(value.shape[last], int):  # a loss for each row
        column = viewed(value, View((*View.whole(rank).axes, Axis(None))))
        return viewed(with_rank(summed_along(column, axes), rank + 1), View(View.whole(rank).axes, ((rank, 0),)))
    if leading and set(leading) <= set(axes):
        value = Reduce(value, SUM, Over.LEADING)
    else:
        value = reduce(_summed_as_rows, (each for each in axes if each != last), value)
    return Reduce(value, SUM, Over.COLS, keeps_axis=True) if last in axes else value


def _summed_as_rows(value: Node, axis: int) -> Node:
    rows = len(value.shape) - 2
    *batches, cols = View.whole(rows + 1).axes
    sums = Reduce(_swapped(value, axis, rows), SUM, Over.ROWS)
    return _swapped(viewed(sums, View((*batches, Axis(None), cols))), axis, rows)


def axis_by_axis(node: Node) -> Node | None:
    """A rule for the rewriter. A sum over all leading axes becomes one for each, which any strides allow."""
    if isinstance(node, OuterSum) and max(len(each.shape) for each in node.inputs) > 3:
        value: Node = Contract(node.left, node.right, Over.ROWS)
    elif isinstance(node, Reduce) and node.over is Over.LEADING and len(node.value.shape) > 3:
        value = node.value
    else:
        return None
    axes = (axis for axis, size in enumerate(value.shape[: -len(node.shape)]) if size != 1)
    return with_rank(reduce(_summed_as_rows, reversed(list(axes)), value), len(node.shape))


def _swapped(value: Node, first: int, second: int) -> Node:
    axes = list(View.whole(len(value.shape)).axes)
    if {first, second} == {len(axes) - 2, len(axes) - 1}:
        return transposed(value)
    axes[first], axes[second] = axes[second], axes[first]
    return viewed(value, View(tuple(axes)))


# Views.


class _Block(NamedTuple):
    """A value that fills a box of an array."""

    value: Node
    spans: tuple[range | None, ...]  # along each axis, with a step of 1; None is all of it


def placed(parts: Sequence[tuple[Node, View]], like: Node) -> Node:
    """An array in another's shape that holds the sum of the parts, each where its view lies, and zeros elsewhere.

    Slices that lie side by side, as a gate and an up do in one weight, become one concatenation.
    """
    shape = like.shape
    boxes: dict[tuple[range | None, ...], list[Node]] = {}
    for value, view in parts:
        if 0 not in value.shape:
            block = _as_block(value, view, shape)
            boxes.setdefault(block.spans, []).append(block.value)
    blocks = [_Block(added(values), spans) for spans, values in boxes.items()]
    for axis in reversed(range(len(shape))):
        size = shape[axis]
        if isinstance(size, int):
            blocks = [_joined(row, axis, size) for row in _rows_along(blocks, axis)]
    return added([each.value for each in blocks]) if blocks else expanded(ZERO, like)


def _as_block(value: Node, view: View, shape: SymbolicShape) -> _Block:
    """Undoes all of a view but its slices. The gaps that a step leaves are filled with zeros."""
    rank = len(view.axes)
    repeated = [place for place, (source, span) in enumerate(view.axes) if source is None and span is not None]
    value = with_rank(summed_along(value, repeated), rank) if repeated else value
    if view == View.whole(len(shape)).transposed():
        return _Block(transposed(value), (None,) * rank)

    # An axis of the array may have been split into several, whose indices times their steps add up to its own.
    axes: list[Axis] = []
    steps: list[list[int]] = []
    spans: list[range | None] = []
    for source, size in enumerate(shape):
        parts = [(place, span) for place, (own, span) in enumerate(view.axes) if own == source]
        start = sum(index for axis, index in view.fixed if axis == source) + sum(min(s) for _, s in parts if s)
        long = sorted(((place, s) for place, s in parts if s and len(s) > 1), key=lambda each: -abs(each[1].step))
        whole = [Axis(place) for place, span in parts if span is None]
        rising = [Axis(place, None if span.step > 0 else range(len(span))[::-1]) for place, span in long]
        axes += whole or rising or [Axis(None)]
        steps.append([abs(span.step) for _, span in long] or [1])
        box = range(start, start + sum(max(span) - min(span) for _, span in long) + 1)
        spans.append(None if whole or len(box) == size else box)
    unused = set(range(rank)) - {axis.source for axis in axes}
    value = viewed(value, View(tuple(axes), tuple((place, 0) for place in sorted(unused))))
    for axis, (own, span, size) in enumerate(zip(steps, spans, shape, strict=True)):
        if own != [1]:
            assert isinstance(size, int)
            value = _resized(_spread(value, axis, own), axis, len(span) if span else size)
    return _Block(value, tuple(spans))


def _spread(value: Node, axis: int, steps: Sequence[int]) -> Node:
    """Makes one axis of those from `axis` on, whose indices lie these falling steps apart."""
    end, axes = axis + len(steps), View.whole(len(value.shape)).axes
    if steps[-1] > 1:
        value, steps = viewed(value, View((*axes[:end], Axis(None), *axes[end:]))), [*steps, 1]
    for place in reversed(range(axis, axis + len(steps) - 1)):
        value = _resized(value, place + 1, steps[place - axis])
        value = Merge(value, (*[1] * place, 2, *[1] * (len(value.shape) - place - 2)))
    return value


def _resized(value: Node, axis: int, size: int) -> Node:
    """Cut off, or followed by zeros."""
    length, axes = value.shape[axis], list(View.whole(len(value.shape)).axes)
    assert isinstance(length, int)
    if length < size:
        spans = tuple(range(length) if each == axis else None for each in range(len(axes)))
        return _joined([_Block(value, spans)], axis, size).value
    axes[axis] = Axis(axis, range(size))
    return viewed(value, View(tuple(axes)))


def _rows_along(blocks: Sequence[_Block], axis: int) -> list[list[_Block]]:
    """Groups of blocks that differ only in their place along the axis, and do not overlap there."""
    rows: list[list[_Block]] = []
    for block in sorted(blocks, key=lambda each: (each.spans[axis] or range(1)).start):
        span, others = block.spans[axis], _whole_along(block, axis)
        alike = (row for row in rows if _whole_along(row[-1], axis) == others)
        row = next((row for row in alike if span and (last := row[-1].spans[axis]) and last.stop <= span.start), None)
        if row is None:
            rows.append(row := [])
        row.append(block)
    return rows


def _whole_along(block: _Block, axis: int) -> tuple[range | None, ...]:
    return *block.spans[:axis], None, *block.spans[axis + 1 :]


def _joined(row: Sequence[_Block], axis: int, size: int) -> _Block:
    spans = [span for each in row if (span := each.spans[axis])]
    if not spans:
        return row[0]
    last = len(row[0].spans) - 1
    values = [_swapped(each.value, axis, last) for each in row]
    line = with_rank(_resized(expanded(ZERO, row[0].value), axis, 1), last + 1)
    zeros, parts = _swapped(line, axis, last), []
    for value, (before, after) in zip_longest(values, pairwise([range(0), *spans, range(size, size)])):
        if gap := after.start - before.stop:
            parts.append(beside(zeros, Iota(gap)))
        parts += [value] if value else []
    return _Block(_swapped(Concat(tuple(parts)), axis, last), _whole_along(row[0], axis))
