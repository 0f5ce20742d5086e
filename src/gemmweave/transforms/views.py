"""Removes the views of computed values, by moving them back to the arguments.

`relu(x @ w.T + b)[:, :8]` becomes `relu(x @ w[:8].T + b[:8])`, which computes less and copies nothing. A view that
cannot move, such as a slice of a softmax, stays a node. transforms/phases.py then gives its value an array.

A merge cannot move back, since an argument's strides need not allow it. It moves forward instead:
`x.view(-1, K) @ w.T + c` becomes `x @ w.T + c.view(B, T, N)`, merged only as it is stored.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gemmweave.ir.composites import Composite
from gemmweave.ir.dtypes import UINT8
from gemmweave.ir.nodes import (
    Apply,
    Cast,
    Constant,
    Contract,
    Iota,
    Literal,
    Load,
    Node,
    Over,
    Reduce,
    Scalar,
    Transpose,
    ancestors,
    transposed,
)
from gemmweave.ir.routing import Combine, Dispatch, GroupMatrix, GroupRow
from gemmweave.ir.scaling import BLOCK, Dequantized, Quantized, Rescaled, blocks_in
from gemmweave.ir.shapes import Dim
from gemmweave.ir.shaping import Concat, Merge, Viewed, counts_between, groups, splitting
from gemmweave.ir.views import Axis, View

_Request = tuple[Node, View]
_Move = tuple[Sequence[_Request], Callable[[list[Node]], Node]]  # the views that it needs, and what it makes of them


class _Stuck(Exception):
    """The view cannot move behind some node."""


def without_view(node: Node) -> Node | None:
    """A rule for the rewriter."""
    match node:
        case Viewed():
            return viewed(node.value, node.view)
        case Transpose():
            return transposed(node.value)
        case Merge(value=Load() | Merge()) if node.is_squeeze:
            return viewed(node.value, squeezing(node))
        case Reduce(over=Over.ALL, value=Merge() | Transpose() as operand):
            return replace(node, value=operand.inputs[0])
    return None


def viewed(value: Node, view: View) -> Node:
    """That view of the value, with no node for it if it can move."""
    try:
        return _moved(value, view)
    except _Stuck:
        pass
    # What keeps it may be only an axis that it adds or drops, which a store can do.
    kept = [
        *(axis for axis in view.axes if axis.source is not None),
        *(Axis(s, range(i, i + 1)) for s, i in view.fixed),
    ]
    sources = [axis.source for axis in view.axes if axis.source is not None]
    same_rank = View(tuple(sorted(kept, key=lambda axis: axis.source or 0)))
    if same_rank != view and not view.expands and sources == sorted(sources) and len(kept) == len(value.shape):
        inner = viewed(value, same_rank)
        counts = counts_between(inner.shape, view.shape(value.shape))
        if counts is not None and not isinstance(inner, Viewed):
            return Merge(inner, counts)
    return Viewed(value, view)


def columns(value: Node, span: range) -> Node:
    *leading, _ = View.whole(len(value.shape)).axes
    return viewed(value, View((*leading, Axis(len(leading), span))))


def settled(value: Node) -> Node:
    """Moves reshapes to the end, and joins them where it can: `relu(x.view(-1, K))` becomes `relu(x).view(-1, K)`."""
    if isinstance(value, Transpose):
        return transposed(settled(value.value))
    inner, counts = (value.value, value.counts) if isinstance(value, Merge) else (value, (1,) * len(value.shape))
    while True:
        merges = [node for node in _unmoved(inner) if isinstance(node, Merge)]
        found = next(((merge, finer) for merge in merges if (finer := _before(inner, merge))), None)
        if not found:
            return inner if inner.shape == value.shape else Merge(inner, counts)
        merge, inner = found
        counts = tuple(map(sum, groups(merge.counts, counts)))


def _unmoved(value: Node) -> list[Node]:
    return [node for node in ancestors([value]) if isinstance(node, Merge | Viewed)]


def _before(value: Node, merge: Merge) -> Node | None:
    """The value with the axes that it would have without that merge, if that leaves fewer."""
    if len(value.shape) != len(merge.shape):
        return None
    for size, wanted, group in zip(value.shape, merge.shape, groups(merge.value.shape, merge.counts), strict=True):
        if size != wanted and (not group or sum(each != 1 for each in group) > 1):
            return None
    try:
        finer = _moved(value, splitting(merge.value.shape, merge.counts))
    except _Stuck:
        return None
    return finer if len(_unmoved(finer)) < len(_unmoved(value)) else None


def _moved(value: Node, view: View) -> Node:
    done: dict[_Request, Node] = {}
    stack = [(value, view)]
    while stack:  # not recursive: a long chain would pass Python's limit
        request = stack[-1]
        needed, build = _move(*request)
        if missing := [each for each in needed if each not in done]:
            stack += missing
        else:
            done[stack.pop()] = build([done[each] for each in needed])
    return done[value, view]


def _move(node: Node, view: View) -> _Move:
    """How to get this view of a node from views of its inputs."""
    if view.shape(node.shape) == node.shape and view.only_reshapes(node.shape):
        return (), lambda _: node
    match node:
        case Load(bits=None):
            return (), lambda _: replace(node, view=node.view.then(view))
        case _ if view.expands:
            raise _Stuck
        case Apply() | Cast() if node.dtype is not UINT8 and not all(map(_is_number, node.inputs)):
            return [_of_operand(each, node, view) for each in node.inputs], lambda new: _folded(node.with_inputs(new))
        case Iota() | Literal() if [axis.source for axis in view.axes] == [0]:
            first, (count,), (step,) = view.locate((node.width,), (1,))
            return (), lambda _: Literal.of(node.values[first + step * np.arange(count)])
        case Viewed():
            return (), lambda _: viewed(node.value, node.view.then(view))
        case Transpose():
            return (), lambda _: _of_transpose(node.value, View.whole(len(node.shape)).transposed().then(view))
        case Merge():
            return (), lambda _: _of_merge(node, view)
        case Rescaled():
            of_scales = _of_scales(node, view)
            return (), lambda _: node.with_inputs([viewed(node.values, view), viewed(node.scales, of_scales)])
        case GroupMatrix(table=Dequantized()) if len(view.axes) == 2:  # which a Viewed would have to form
            return [(node.table, view.behind_an_axis())], lambda new: replace(node, table=new[0])
        case GroupMatrix() if len(view.axes) == 2:
            return (), lambda _: replace(node, table=viewed(node.table, view.behind_an_axis()))
    return _by_rows_and_columns(node, view)


def _folded(node: Node) -> Node:
    """One column of a row of constants is a constant, and so is what is computed from it."""
    constants = [np.asarray(each.value, np.float32) for each in node.inputs if isinstance(each, Constant)]
    if len(constants) < len(node.inputs) or not isinstance(node, Apply):
        return node
    with np.errstate(all="ignore"):
        return Constant(float(node.op.numpy(*constants)))


def _is_number(node: Node) -> bool:
    return isinstance(node, Constant | Scalar) or not (
        node.shape or any(isinstance(each, Load) for each in ancestors([node]))
    )


def _of_operand(operand: Node, node: Node, view: View) -> _Request:
    """The part of an operand that an elementwise node's view needs. Where the operand broadcasts, that is all of it."""
    missing, axes, taken = len(node.shape) - len(operand.shape), list[Axis](), set[int]()
    if _is_number(operand):
        return operand, View.whole(0)

    if any(isinstance(operand.shape[axis - missing], Dim) for axis in view.cut_axes if axis >= missing):
        raise _Stuck  # whether it broadcasts shows only at run time

    def broadcasts(source: int) -> bool:
        return operand.shape[source - missing] == 1 != node.shape[source]

    for source, span in view.axes:
        if source is None or source < missing or (source in taken and broadcasts(source)):
            axes += [Axis(None)] if axes or not missing else []
        else:
            axes.append(Axis(source - missing, None if broadcasts(source) else span))
            taken.add(source)
    fixed = ((source - missing, 0 if broadcasts(source) else at) for source, at in view.fixed if source >= missing)
    return operand, View(tuple(axes), tuple(fixed))


def _of_scales(node: Rescaled, view: View) -> View:
    """The view of the scales that goes with this one. It must start at a block, and keep the blocks' axes last."""
    own, rank = 1 if node.block_rows == 1 else 2, len(node.shape)
    sources = [source for source, _ in (*view.axes, *view.fixed)]
    axes = list(view.axes)
    for back in range(-own, 0):
        if len(axes) < own or axes[back].source != rank + back or sources.count(rank + back) > 1:
            raise _Stuck
        if (span := axes[back].span) is not None:
            if span.start % BLOCK or span.step != 1 or not span:
                raise _Stuck
            axes[back] = Axis(rank + back, range(span.start // BLOCK, blocks_in(span.stop)))
    return replace(view, axes=tuple(axes))


def _of_transpose(value: Node, view: View) -> Node:
    """A transpose is not moved, or the kernel that computes its value would read across its arguments' rows."""
    return transposed(viewed(value, view.transposed())) if view.is_transposed else viewed(value, view)


def _of_merge(merge: Merge, view: View) -> Node:
    value, shape = merge.value, view.shape(merge.shape)
    if view.only_reshapes(merge.shape):
        if (counts := counts_between(shape, value.shape)) is not None:
            return viewed(value, splitting(shape, counts))
        if (counts := counts_between(value.shape, shape)) is not None:
            return Merge(value, counts)
    if not merge.is_squeeze:
        raise _Stuck
    return viewed(value, squeezing(merge).then(view))


def squeezing(merge: Merge) -> View:
    """The view that does what the merge does, if that only adds and drops axes of size 1."""
    shape = merge.value.shape
    kept = [
        max(group, key=lambda axis: shape[axis] != 1, default=None) for group in groups(range(len(shape)), merge.counts)
    ]
    return View(tuple(map(Axis, kept)), tuple((axis, 0) for axis in range(len(shape)) if axis not in kept))


def _by_rows_and_columns(node: Node, view: View) -> _Move:
    """The move behind a node that works along the last axis. That axis must stay the last, and the rows stay rows."""
    last = len(node.shape) - 1
    sources = [source for source, _ in (*view.axes, *view.fixed)]
    if not view.axes or view.axes[-1].source != last or sources.count(last) > 1:
        raise _Stuck
    *leading, (_, span) = view.axes
    span = None if span is not None and len(span) == node.shape[-1] and span == range(len(span)) else span
    # A value for each batch, such as adaLN's, would be computed again for each row.
    if last and leading and leading[-1].source is None:
        raise _Stuck
    rows = View((*leading, Axis(last)), view.fixed)
    keeps_rows = rows == View.whole(last + 1)
    match node:
        case Dispatch() | Combine() | GroupRow() if keeps_rows:
            return [(node.table, View((Axis(0), Axis(1, span))))], lambda new: replace(node, table=new[0])
        case Contract(right=GroupMatrix() as matrix) if not keeps_rows or _scatters(matrix, span):
            raise _Stuck
        case Contract() if len(node.right.shape) == 2 or keeps_rows:
            left, right = node.factors[0], transposed(node.factors[1])
            *batches, height, depth = View.whole(len(right.shape)).axes
            of_left = rows if len(left.shape) == last + 1 else View.whole(len(left.shape))
            return [
                (left, of_left),
                (right, View((*batches, height._replace(span=span), depth))),
            ], lambda new: Contract(*new)
        case Composite() if span is None or (node.op.reduces and len(node.inputs) > 1):
            others = [_of_operand(each, node, view) for each in node.inputs[1:]]
            return [(node.rows, rows), *others], node.with_inputs
        case Reduce(over=Over.COLS) | Cast() | Quantized() if span is None:
            return [(node.value, rows)], node.with_inputs
        case Concat():
            return _of_parts(node, rows, range(node.width) if span is None else span)
    raise _Stuck


def _scatters(matrix: GroupMatrix, span: range | None) -> bool:
    """Whether to take these columns of a product would leave its weights without a contiguous axis.

    That is so where a gate and an up are interleaved. Storing the product costs less than copying the weights.
    """
    table = matrix.table.inputs[0] if isinstance(matrix.table, Cast) else matrix.table
    is_by_columns = isinstance(table, Transpose) or (isinstance(table, Load) and table.view.is_transposed)
    return is_by_columns and span is not None and len(span) > 1 and span.step != 1


def _of_parts(concat: Concat, rows: View, span: range) -> _Move:
    needed = []
    for part, place in concat.places:
        if taken := [column - place.start for column in span if column in place]:
            own = range(taken[0], taken[-1] + span.step, span.step)
            needed.append((part, replace(rows, axes=(*rows.axes[:-1], rows.axes[-1]._replace(span=own)))))
    if not needed:
        raise _Stuck
    return needed if span.step > 0 else needed[::-1], lambda new: new[0] if len(new) == 1 else Concat(tuple(new))
