"""`gw.route` and `gw.groups`."""

from typing import Any, NoReturn

from gemmweave.errors import ProgramError
from gemmweave.frontend.functions import public, traced
from gemmweave.frontend.rearrange import whole_number
from gemmweave.frontend.recorder import Recorder
from gemmweave.frontend.tensor import Selector, Tensor
from gemmweave.frontend.types import has_own_type, integer_type, returned_type
from gemmweave.ir.dtypes import INT32, UINT8
from gemmweave.ir.nodes import Cast, Constant, Node
from gemmweave.ir.routing import (
    MOST_CHOICES,
    MOST_EXPERTS,
    Combine,
    Dispatch,
    GroupMatrix,
    GroupRow,
    Part,
    Routed,
)


class Groups(Selector):
    """Rows that lie in groups. `w[groups]` is each row's own group's matrix, bias or scale."""

    def __init__(self, recorder: Recorder, ends: Node) -> None:
        self._recorder, self._ends = recorder, ends

    def __index__(self) -> NoReturn:
        raise ProgramError("groups index only the first axis of an array; stack a list of experts before the call")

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

    @public
    def dispatch(self, x: Any) -> Tensor:
        """A row of x for each choice of each token, in the order of the experts."""
        table = self._matrix("dispatch", x, self._places, "tokens")
        return Tensor(self._recorder, self._recorder.checked(Dispatch(table, self._tokens, self._places)))

    @public
    def combine(self, rows: Any, weights: Any = None) -> Tensor:
        """Each token's sum of its choices' rows. They are rounded first, and then weighted and added in fp32."""
        recorder, table = self._recorder, self._matrix("combine", rows, self._tokens, "choices")
        if not has_own_type(table):
            table = Cast(table, returned_type(table, recorder.first_matmul))
        factors: Node = Constant(1.0)
        if weights is not None:
            factors = _array(recorder, _by_choice(traced("combine", weights)))
            if integer_type(factors):
                raise ProgramError(
                    f"combine: the weights `{weights}` are integers; give the routing weights and not the ids, or "
                    "write .float()"
                )
            given, wanted = map(recorder.shape_now, (factors, self._places))
            if given != wanted:
                raise ProgramError(f"combine: the weights `{weights}` have shape {given}, and the ids {wanted}")
            factors = recorder.fixed(factors, [1])
        return Tensor(recorder, recorder.checked(Combine(table, self._tokens, self._places, factors)))

    def _matrix(self, use: str, value: Any, like: Node, what: str) -> Node:
        node = _array(self._recorder, traced(use, value))
        shape, rows = self._recorder.shape_now(node), self._recorder.shape_now(like)[0]
        if len(shape) != 2 or shape[0] != rows:
            tokens, hint = self._recorder.shape_now(self._places)[0], ""
            if use == "combine" and shape[:-1] == (tokens,):
                hint = ". Is by.dispatch(x) missing?"
            elif use == "combine" and shape[1:-1] == (rows,):
                hint = ". Is the index missing in w[by]?"
            raise ProgramError(
                f"{use}: `{value}` has shape {shape}; give a matrix with a row for each of {rows} {what}{hint}"
            )
        return node


@public
def route(ids: Any, experts: Any) -> Route:
    """Sorts each token's choices, (T, k), by their experts. An id outside 0 to `experts - 1` chooses none."""
    count = _group_count("gw.route", whole_number(experts, "gw.route: experts"))
    recorder = _integers("route", ids, "give the experts' ids, such as gw.topk(scores, k)[1]").recorder
    if ids.ndim not in (1, 2):
        raise ProgramError(f"gw.route: `{ids}` has {ids.ndim} axes; reshape it to (tokens, choices)")
    choices = recorder.fixed(_by_choice(ids).to(integer_type(ids.node)).node, [1])
    if not 0 < choices.width <= MOST_CHOICES:
        raise ProgramError(f"gw.route: a token has {choices.width} choices; it may have from 1 to {MOST_CHOICES}")
    ends = Routed(choices, count, Part.ENDS)
    recorder.zeroed_ends.add(ends)
    return Route(recorder, ends)


@public
def groups(ends: Any) -> Groups:
    """For rows that are sorted already. Group g has those from `ends[g - 1]` up to `ends[g]`."""
    recorder = _integers("groups", ends, "convert it with .to('int32')").recorder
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


def _integers(use: str, value: Any, advice: str) -> Tensor:
    if not integer_type(traced(use, value).node):
        raise ProgramError(f"gw.{use}: `{value}` holds no int32 or int64; {advice}")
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
