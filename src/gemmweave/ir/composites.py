"""The table of composites: operations on whole rows that can be written in simpler nodes, such as norms and softmax.

A graph keeps a composite as one node. Its expansion says what it means. A kernel computes it in two parts: a few
statistics of each row, and then a function of one element and those statistics.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from gemmweave.ir import ops
from gemmweave.ir.accuracy import APPROXIMATE, ARITHMETIC, HALF_ULP, Estimate
from gemmweave.ir.dtypes import FP32, DType, Numbers
from gemmweave.ir.nodes import ARGMAX, LOGSUMEXP, MAX, SUM, Apply, Constant, Iota, Monoid, Node, Over, Reduce
from gemmweave.ir.shapes import SymbolicShape, broadcast


@dataclass(frozen=True)
class CompositeOp:
    name: str  # also of its function in the exports
    expansion: Callable[..., Node] = field(repr=False)  # takes the operands, of which the first has the rows
    allowance: Callable[..., Numbers] = field(repr=False)  # takes the exact result, and each operand's Estimate
    statistics: str  # their type, in include/epilogue/
    cuda: str  # an expression of one element, with {0}, {1}, ... for its operands and {row} for the statistics
    _: KW_ONLY
    is_monoid: bool = True  # the statistics' type is one of monoids.cuh, and not of statistics.cuh
    words: int = 2  # the floats that they take
    passes: int = 1  # over a row, that the cost model counts for them
    reduces: bool = False  # an element needs only the statistics, so the result has one column or its other operands'
    # These follow from the name. They are kept out of the repr, which a graph's fingerprint is made from.
    gives_ids: bool = field(default=False, repr=False)  # its result is columns of the row, and not values
    k: int = field(default=0, repr=False)  # how many of the row's largest it gives, if it is a top-k


class Statistics(NamedTuple):
    """What a kernel gathers of each row of a value. Several composites may share it."""

    rows: Node
    cuda: str
    is_monoid: bool
    words: int
    passes: int


class Composite(Node):
    op: CompositeOp
    operands: tuple[Node, ...]

    def _typed(self) -> tuple[DType, SymbolicShape]:
        return FP32, broadcast((*self.rows.shape[:-1], 1), *(each.shape for each in elementwise_inputs(self)))

    @property
    def rows(self) -> Node:
        """The operand whose statistics are taken."""
        return self.operands[0]

    @property
    def statistics(self) -> Statistics:
        return Statistics(self.rows, self.op.statistics, self.op.is_monoid, self.op.words, self.op.passes)


def elementwise_inputs(node: Node) -> Sequence[Node]:
    """The inputs of which a kernel needs the matching element to compute one of the node's."""
    return node.inputs[1:] if isinstance(node, Composite) and node.op.reduces else node.inputs


def _apply(op: ops.Op, *operands: Node | float) -> Node:
    return Apply(op, tuple(each if isinstance(each, Node) else Constant(float(each)) for each in operands))


def _reduced(rows: Node, monoid: Monoid) -> Node:
    return Reduce(rows, monoid, Over.COLS, keeps_axis=True)


# Norms.


def _mean(rows: Node) -> Node:
    return _apply(ops.divide, _reduced(rows, SUM), rows.width)


def _deviations(rows: Node, centered: bool) -> Node:
    return _apply(ops.subtract, rows, _mean(rows)) if centered else rows


def _inverse_deviation(rows: Node, eps: Node, *, centered: bool) -> Node:
    return _apply(ops.rsqrt, _apply(ops.add, _mean(_apply(ops.square, _deviations(rows, centered))), eps))


def _normalized(rows: Node, eps: Node, *, centered: bool) -> Node:
    return _apply(ops.multiply, _deviations(rows, centered), _inverse_deviation(rows, eps, centered=centered))


def _norm_allowance(result: Numbers, rows: Estimate, eps: Estimate, *, centered: bool) -> Any:
    """An element's own error, and that of the row's statistics, both in units of the row's deviation."""

    def mean_square(values: Numbers) -> Any:
        return np.mean(values * values, -1, keepdims=True)

    mean = rows.value.mean(-1, keepdims=True) if centered else 0
    variance = mean_square(rows.value - mean)
    # The mean is rounded to fp32, which leaves it no further off than the row's nearest element is.
    rounding = np.minimum(HALF_ULP * np.abs(mean), np.sqrt(variance))
    moved = rows.slack + 4 * ARITHMETIC.relative * np.abs(rows.value - mean) + rounding
    return (moved + np.sqrt(mean_square(moved)) * (1 + np.abs(result))) / np.sqrt(variance + eps.value)


def _inverse_deviation_allowance(result: Numbers, rows: Estimate, eps: Estimate, *, centered: bool) -> Any:
    """It moves, for its size, no more than a normalised element does."""
    moved = _norm_allowance(np.zeros(()), rows, eps, centered=centered).max(-1, keepdims=True, initial=0)
    return result * (moved + ARITHMETIC.relative)


def _norm(name: str, *, centered: bool, passes: int) -> CompositeOp:
    statistics = f"gw::Moments</*Centered=*/{'true' if centered else 'false'}>"
    allowance, cuda = partial(_norm_allowance, centered=centered), "gw::normalized({0}, {row}, {1})"
    expansion = partial(_normalized, centered=centered)
    return CompositeOp(name, expansion, allowance, statistics, cuda, is_monoid=False, passes=passes)


def _scale_of(norm: CompositeOp, *, centered: bool) -> CompositeOp:
    return replace(
        norm,
        name=f"{norm.name}_scale",
        expansion=partial(_inverse_deviation, centered=centered),
        allowance=partial(_inverse_deviation_allowance, centered=centered),
        cuda="gw::inverse_deviation({row}, {0})",
        reduces=True,
    )


layer_norm = _norm("layer_norm", centered=True, passes=2)
rms_norm = _norm("rms_norm", centered=False, passes=1)
# What each norm multiplies a row by, which its gradient needs.
SCALES = {layer_norm: _scale_of(layer_norm, centered=True), rms_norm: _scale_of(rms_norm, centered=False)}


# The k largest of each row, in falling order. Of equals the first comes first, and NaN is the largest.


def _largest(rows: Node, place: Node, *, k: int, ids: bool) -> Node:
    """Each round takes the largest of what is left. `place` says which round's result a column gets."""
    columns, result = Iota(rows.width), place
    taken: Node = Constant(0.0)
    for rank in range(k):
        value = _reduced(_apply(ops.where, taken, -np.inf, rows), MAX)
        is_value = _apply(ops.add, _apply(ops.equal, rows, value), _apply(ops.not_equal, rows, rows))
        column = _reduced(_apply(ops.where, taken, 0, is_value), ARGMAX)
        taken = _apply(ops.add, taken, _apply(ops.equal, columns, column))
        result = _apply(ops.where, _apply(ops.equal, place, rank), column if ids else value, result)
    return result


def _value_allowance(result: Numbers, rows: Estimate, *_: Estimate) -> Any:
    return np.broadcast_to(rows.slack, rows.value.shape).max(-1, keepdims=True)


def _id_allowance(result: Numbers, rows: Estimate, *_: Estimate) -> Any:
    """An id is exact, unless another element is so near that the two may change places."""
    slack, ids = np.broadcast_to(rows.slack, rows.value.shape), result.astype(np.int64)
    own, own_slack = (np.take_along_axis(each, ids, -1)[..., None] for each in (rows.value, slack))
    near = np.abs(rows.value[..., None, :] - own) < slack[..., None, :] + own_slack
    return np.where(near.sum(-1) > 1, rows.value.shape[-1], 0)


@cache
def largest(k: int, *, ids: bool) -> CompositeOp:
    """Its operands are the rows and `Iota(k)`."""
    member, allowance = ("id", _id_allowance) if ids else ("value", _value_allowance)
    expansion, cuda = partial(_largest, k=k, ids=ids), f"{{row}}.{member}({{0}})"
    name, statistics = f"top{k}_{member}s", f"gw::Largest<{k}>"
    return CompositeOp(
        name, expansion, allowance, statistics, cuda, words=2 * k, passes=k, reduces=True, gives_ids=ids, k=k
    )


def ids_of(values: Composite) -> Composite:
    """The columns that some of the k largest come from. A slice of them is narrower than k."""
    return Composite(largest(values.op.k, ids=True), values.operands)


# Reductions of rows that a kernel holds whole, and softmax.


def _sum_allowance(result: Numbers, rows: Estimate) -> Any:
    return (rows.slack + 4 * ARITHMETIC.relative * np.abs(rows.value)).sum(-1, keepdims=True)


def _log_sum_error(rows: Estimate) -> Any:
    """How far the logarithm of a row's sum of exponentials may be off."""
    high, exact = (LOGSUMEXP.numpy(each, axis=-1, keepdims=True) for each in (rows.value + rows.slack, rows.value))
    return high - exact + APPROXIMATE.relative


def _logsumexp_allowance(result: Numbers, rows: Estimate) -> Any:
    return _log_sum_error(rows) + ARITHMETIC.relative * np.abs(result)


def _log_softmax_allowance(result: Numbers, rows: Estimate) -> Any:
    return np.where(np.isinf(result), 0, rows.slack + _logsumexp_allowance(result, rows))


def _softmax_allowance(result: Numbers, rows: Estimate) -> Any:
    return result * np.expm1(rows.slack + _log_sum_error(rows) + APPROXIMATE.relative) + APPROXIMATE.absolute


def _log_softmax(rows: Node) -> Node:
    shifted = _apply(ops.subtract, rows, _reduced(rows, MAX))
    return _apply(ops.subtract, shifted, _reduced(shifted, LOGSUMEXP))


def _softmax(rows: Node) -> Node:
    return _apply(ops.exp, _log_softmax(rows))


softmax = CompositeOp("softmax", _softmax, _softmax_allowance, LOGSUMEXP.cuda, "{row}.softmax({0})")
log_softmax = CompositeOp("log_softmax", _log_softmax, _log_softmax_allowance, LOGSUMEXP.cuda, "{row}.log_softmax({0})")

_ALLOWANCES = {SUM: _sum_allowance, MAX: _value_allowance, ARGMAX: _id_allowance, LOGSUMEXP: _logsumexp_allowance}
ROW_REDUCTIONS = {
    each: CompositeOp(
        each.name,
        partial(_reduced, monoid=each),
        allowance,
        each.cuda,
        "{row}.result()",
        reduces=True,
        gives_ids=each is ARGMAX,
    )
    for each, allowance in _ALLOWANCES.items()
}
