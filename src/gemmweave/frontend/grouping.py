"""Checks that a program keeps the rows of its groups apart from others.

A sorted row is not the token that has the same index, and a group's entry has a meaning only beside such rows.
"""

from collections.abc import Mapping, Sequence
from typing import NoReturn

import numpy as np

from gemmweave.errors import ProgramError
from gemmweave.frontend.recorder import Recorder
from gemmweave.ir import ops
from gemmweave.ir.composites import Composite
from gemmweave.ir.dtypes import UINT8
from gemmweave.ir.formula import formula
from gemmweave.ir.nodes import Apply, Cast, Constant, Contract, Node, Over, Reduce, Transpose, ancestors
from gemmweave.ir.routing import (
    Combine,
    Dispatch,
    Grouped,
    GroupMatrix,
    GroupRow,
    Part,
    Routed,
)
from gemmweave.ir.scaling import BlockCodes, Quantized, Rescaled
from gemmweave.ir.shaping import Concat, Merge, Viewed
from gemmweave.ir.views import Axis, View
from gemmweave.transforms.rewrite import rewrite_nodes
from gemmweave.transforms.routing import into_tables
from gemmweave.transforms.views import viewed


def with_groups_checked(values: Sequence[Node], recorder: Recorder) -> list[Node]:
    """The same values, with zeros in the rows past the last end. Raises where rows that do not belong together meet."""
    if not any(isinstance(node, Grouped | Dispatch) for node in ancestors(values)):
        return list(values)
    new = rewrite_nodes(values, _tidied)
    values, ends, rowless = [new[each] for each in values], dict[Node, Node](), set[Node]()
    for node in ancestors(values):
        _check_matrices(node)
        if own := _ends_of(node, ends, recorder):
            ends[node] = own
        rows = [each for each in _by_row(node) if len(each.shape) > 1]
        if isinstance(node, GroupRow) or (rows and rowless.issuperset(rows) and not isinstance(node, Contract)):
            rowless.add(node)
        stray = [each for each in node.inputs if each in rowless and (each not in rows or isinstance(node, Contract))]
        if stray or (len(node.shape) != 2 and rowless.intersection(node.inputs)):
            _refuse_entry(next(each for each in node.inputs if each in rowless))
    for value in (each for each in values if each in rowless or isinstance(each, GroupMatrix)):
        _refuse_entry(value)
    zeroed = set(rewrite_nodes(recorder.zeroed_ends, _tidied).values())
    return [_zeroed(each, {node: own for node, own in ends.items() if own in zeroed}) for each in values]


def _tidied(node: Node) -> Node | None:
    if isinstance(node, Viewed) and isinstance(node.value, GroupMatrix):
        return viewed(node.value, node.view)
    return node.value.own_transpose() if isinstance(node, Transpose) else into_tables(node)


def _by_row(node: Node) -> Sequence[Node]:
    """The inputs whose first axis the node keeps."""
    match node:
        case Apply() | Cast() | Composite() | Concat() | Reduce(over=Over.COLS) | Quantized() | Rescaled(block_rows=1):
            return node.inputs
        case Contract(over=Over.COLS):
            return [node.left]
        case Viewed() if node.view.axes[:1] == (Axis(0),):
            return node.inputs
        case Merge(counts=(first, *_)) if first == 1 or (first and node.is_squeeze):
            return node.inputs
    return ()


def _ends_of(node: Node, known: Mapping[Node, Node], recorder: Recorder) -> Node | None:
    """The ends of the groups that the node's rows lie in, if they do."""
    if isinstance(node, Grouped):
        return node.ends
    if isinstance(node, Dispatch | Combine):
        assert isinstance(node.tokens, Routed)
        own = node.tokens.sibling(Part.ENDS)
        if isinstance(node, Combine) and known.get(node.table, own) is not own:
            raise ProgramError(f"combine: the rows of `{formula(node.table)}` are in the order of other groups")
        return own if isinstance(node, Dispatch) else None
    by_row = _by_row(node)
    inputs = [*by_row, node.right] if isinstance(node, Contract) and isinstance(node.right, GroupMatrix) else by_row
    found = {known[each] for each in inputs if each in known}
    if len(found) > 1:
        raise ProgramError(f"`{formula(node)}` mixes the rows of two routes or groupings; combine one of them first")
    if not found:
        return None
    ends = found.pop()
    for each in (each for each in by_row if each not in known and len(each.shape) == len(node.shape) > 1):
        if isinstance(ends, Routed) and recorder.read_size(each.shape[0]) != 1:
            raise ProgramError(
                f"`{formula(each)}` meets rows that are sorted by expert; dispatch it first. Routing weights go to "
                "by.combine(rows, weights), and what each expert has takes the index [by]"
            )
    return ends


def _check_matrices(node: Node) -> None:
    is_product = isinstance(node, Contract) and len(node.left.shape) == 2
    for each in node.inputs[:1] if is_product else node.inputs:
        if isinstance(each, GroupMatrix):
            raise ProgramError(
                f"`{formula(each)}` is a matrix for each row, which can only be the right operand of rows with two "
                "axes; compute on the whole array before you index it, and give a bias or a scale the shape (E, N)"
            )


def _refuse_entry(entry: Node) -> NoReturn:
    raise ProgramError(f"`{formula(entry)}` differs from row to row, so it must first meet rows with two axes")


def _zeroed(value: Node, ends: Mapping[Node, Node]) -> Node:
    if isinstance(value, Transpose | Merge | Viewed) or value.dtype is UINT8:
        return value.with_inputs(_zeroed(each, ends) for each in value.inputs)
    if value not in ends or len(value.shape) != 2 or _past_the_end(value) == 0:
        return value
    if isinstance(value, Cast | BlockCodes):
        return value.with_inputs([_zeroed(value.value, ends)])
    own_end = GroupRow(viewed(ends[value], View((Axis(0), Axis(None)))), ends[value])  # which is not 0 in any group
    return Apply(ops.where, (own_end, value, Constant(0.0)))


@np.errstate(all="ignore")
def _past_the_end(value: Node) -> float:
    """The number that fills the value's rows past the last end, or NaN if that is not known."""
    known: dict[Node, float] = {}
    for node in ancestors([value], stop=lambda node: not isinstance(node, Apply | Cast)):
        if isinstance(node, Grouped | Dispatch) or (isinstance(node, Contract) and isinstance(node.right, Grouped)):
            known[node] = 0
        elif isinstance(node, Constant):
            known[node] = node.value
        elif isinstance(node, Apply | Cast) and known.keys() >= set(node.inputs):
            inputs = [np.asarray(known[each], np.float32) for each in node.inputs]
            known[node] = float(node.op.numpy(*inputs) if isinstance(node, Apply) else node.dtype.round(*inputs))
    return known.get(value, np.nan)
