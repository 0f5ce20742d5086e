"""`gw.route` and `gw.groups`, and the check that a program keeps their rows apart from others."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from gemmweave.errors import ProgramError
from gemmweave.frontend.functions import traced
from gemmweave.frontend.rearrange import whole_number
from gemmweave.frontend.recorder import Recorder
from gemmweave.frontend.tensor import Selector, Tensor
from gemmweave.frontend.types import has_own_type, integer_type, returned_type
from gemmweave.ir import ops
from gemmweave.ir.composites import Composite
from gemmweave.ir.dtypes import INT32, UINT8
from gemmweave.ir.formula import formula
from gemmweave.ir.nodes import Apply, Cast, Constant, Contract, Node, Over, Reduce, Transpose, ancestors
from gemmweave.ir.routing import (
    MOST_CHOICES,
    MOST_EXPERTS,
    Combine,
    Dispatch,
    Grouped,
    GroupMatrix,
    GroupRow,
    Part,
    Routed,
)
from gemmweave.ir.shaping import Concat, Merge, Viewed
from gemmweave.ir.views import Axis, View
from gemmweave.transforms.rewrite import rewrite_nodes
from gemmweave.transforms.routing import into_tables
from gemmweave.transforms.views import viewed


class Groups(Selector):
    """Rows that lie in groups. `w[groups]` is each row's own group's matrix, bias or scale."""

    def __init__(self, recorder: Recorder, ends: Node) -> None:
        self._recorder, self._ends = recorder, ends

    def select(self, table: Tensor) -> Tensor:
        if not 1 <= table.ndim <= 3:
            raise ProgramError(f"`{table}` has {table.ndim} axes; give a number, a row or a matrix for each group")
        entries = self._recorder.fixed(_array(self._recorder, table[:, None] if table.ndim == 1 else table), [0])
        kind = GroupMatrix if table.ndim == 3 else GroupRow
        return Tensor(self._recorder, self._recorder.checked(kind(entries, self._ends)))


class Route(Groups):
    """The tokens' choices, sorted by their experts."""

    def __init__(self, recorder: Recorder, ends: Routed) -> None:
        super().__init__(recorder, ends)
        self._tokens, self._places = ends.sibling(Part.TOKENS), ends.sibling(Part.PLACES)

    @property
    def counts(self) -> Tensor:
        """The int32 number of each expert's rows."""
        return Tensor(self._recorder, self._places.sibling(Part.COUNTS))

    def dispatch(self, x: Any) -> Tensor:
        """A row of x for each choice of each token, in the order of the experts."""
        table = self._matrix("dispatch", x, self._places, "tokens")
        return Tensor(self._recorder, self._recorder.checked(Dispatch(table, self._tokens, self._places)))

    def combine(self, rows: Any, weights: Any = None) -> Tensor:
        """Each token's sum of its choices' rows. They are rounded first, and then weighted and added in fp32."""
        recorder, table = self._recorder, self._matrix("combine", rows, self._tokens, "choices")
        if not has_own_type(table):
            table = Cast(table, returned_type(table, recorder.first_matmul))
        factors: Node = Constant(1.0)
        if weights is not None:
            factors = _array(recorder, _by_choice(traced("combine", weights)))
            given, wanted = map(recorder.shape_now, (factors, self._places))
            if given != wanted:
                raise ProgramError(f"combine: the weights `{weights}` have shape {given}, and the ids {wanted}")
            factors = recorder.fixed(factors, [1])
        return Tensor(recorder, recorder.checked(Combine(table, self._tokens, self._places, factors)))

    def _matrix(self, use: str, value: Any, like: Node, what: str) -> Node:
        node = _array(self._recorder, traced(use, value))
        shape, rows = self._recorder.shape_now(node), self._recorder.shape_now(like)[0]
        if len(shape) != 2 or shape[0] != rows:
            raise ProgramError(
                f"{use}: `{value}` has shape {shape}; give a matrix with a row for each of {rows} {what}"
            )
        return node


def route(ids: Any, experts: Any) -> Route:
    """Sorts each token's choices, (T, k), by their experts. An id outside 0 to `experts - 1` chooses none."""
    count = _group_count("gw.route", whole_number(experts, "gw.route: experts"))
    recorder = _integers("route", ids).recorder
    if ids.ndim not in (1, 2):
        raise ProgramError(f"gw.route: `{ids}` has {ids.ndim} axes; reshape it to (tokens, choices)")
    choices = recorder.fixed(_by_choice(ids).to(integer_type(ids.node)).node, [1])
    if not 0 < choices.width <= MOST_CHOICES:
        raise ProgramError(f"gw.route: a token has {choices.width} choices; it may have from 1 to {MOST_CHOICES}")
    ends = Routed(choices, count, Part.ENDS)
    recorder.zeroed_ends.add(ends)
    return Route(recorder, ends)


def groups(ends: Any) -> Groups:
    """For rows that are sorted already. Group g has those from `ends[g - 1]` up to `ends[g]`."""
    recorder = _integers("groups", ends).recorder
    if ends.ndim != 1:
        raise ProgramError(f"gw.groups: `{ends}` has {ends.ndim} axes; give one number for each group")
    _group_count("gw.groups", len(ends))
    node = recorder.fixed(ends.to(INT32).node, [0])
    recorder.zeroed_ends.add(node)
    return Groups(recorder, node)


def grouped_product(x: Tensor, w: Tensor, ends: Tensor) -> Tensor:
    """PyTorch's `grouped_mm`. Only this product is zero past the last end, and not what is then made of it."""
    _group_count("grouped_mm", len(ends))
    return x @ w[Groups(x.recorder, x.recorder.fixed(ends.node, [0]))]


def _integers(use: str, value: Any) -> Tensor:
    if not integer_type(traced(use, value).node):
        raise ProgramError(f"gw.{use}: `{value}` holds no int32 or int64; convert it with .to('int32')")
    return traced(use, value)


def _group_count(use: str, count: int) -> int:
    if not 0 < count <= MOST_EXPERTS:
        raise ProgramError(f"{use}: there are {count} groups; there may be from 1 to {MOST_EXPERTS}")
    return count


def _by_choice(value: Tensor) -> Tensor:
    return value[:, None] if value.ndim == 1 else value


def _array(recorder: Recorder, value: Tensor) -> Node:
    node = recorder.node_of(value, "routing")
    if node.dtype is UINT8:
        raise ProgramError(f"`{value}` is a mask of bits, which cannot be routed or grouped; unpack it first")
    return node


# A sorted row is not the token that has the same index, and a group's entry has a meaning only beside such rows.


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
        case Apply() | Cast() | Composite() | Concat() | Reduce(over=Over.COLS):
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
            raise ProgramError(f"`{formula(each)}` meets rows that are sorted by expert; dispatch it first")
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
    if isinstance(value, Cast):
        return Cast(_zeroed(value.value, ends), value.dtype)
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
