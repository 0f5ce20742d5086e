"""Reductions of traced values, and what is built on them: softmax, the k largest, and the cross-entropy."""

import math
from typing import Any, NamedTuple

from gemmweave.errors import ProgramError
from gemmweave.frontend.functions import public, traced
from gemmweave.frontend.integers import EXACT_INTEGERS
from gemmweave.frontend.rearrange import axis_of, reshape, whole_number
from gemmweave.frontend.tensor import Number, Tensor
from gemmweave.frontend.types import integer_type
from gemmweave.ir import composites, ops
from gemmweave.ir.composites import Composite, CompositeOp
from gemmweave.ir.dtypes import INT64, INTEGERS
from gemmweave.ir.nodes import (
    ABSMAX,
    ARGMAX,
    LOGSUMEXP,
    MAX,
    SUM,
    Apply,
    Cast,
    Iota,
    Load,
    Monoid,
    Node,
    Over,
    Reduce,
    ancestors,
)
from gemmweave.ir.shaping import Merge, Viewed

LARGEST_K = 16  # each thread keeps that many values and ids for each of its rows


class Selected(NamedTuple):
    values: Any
    indices: Any


@public
def absmax(x: Any) -> Any:
    """The largest magnitude among all elements, in fp32."""
    return Tensor(traced("absmax", x).recorder, Reduce(x.untransposed.node, ABSMAX, Over.ALL))


def total(x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    """The sum along one of the last two axes, or of all elements."""
    axis = _one_axis_or_none(x, axis, "sum")
    if axis is None:
        result = _total_of_rows(_by_rows(x))
        return result[(None,) * x.ndim] if keepdims else result
    if axis == x.ndim - 2:
        sums = Tensor(x.recorder, Reduce(x.node, SUM, Over.ROWS))
        return sums[..., None, :] if keepdims else sums
    if axis < x.ndim - 1:
        raise ProgramError(f"`{x}`: axis is {axis}; only one of the last two axes can be summed or averaged, or all")
    return _along_rows(x, SUM, axis, keepdims)


def mean(x: Tensor, axis: Any = None, keepdims: bool = False) -> Any:
    one = _one_axis_or_none(x, axis, "mean")
    if one is not None:
        return total(x, one, keepdims) / x.shape[one]
    sums = _by_rows(x)
    count = 1 if _holds_rows(x) else x.shape[-1]
    return total(x, None, keepdims) / _total_of_rows(ops.where(sums, count, count))  # M stays a run-time size


def amax(x: Tensor, axis: Any = None, keepdims: bool = False, monoid: Monoid = MAX) -> Tensor:
    return _along_rows(x, monoid, axis, keepdims)


def amin(x: Tensor, axis: Any = None, keepdims: bool = False, monoid: Monoid = MAX) -> Any:
    return -amax(-x, axis, keepdims, monoid)


def argmax(x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    return _along_rows(x, ARGMAX, axis, keepdims).to(INT64)


@public
def logsumexp(x: Any, axis: Any = -1, keepdims: bool = False) -> Any:
    """log(exp(x).sum(-1)), with no overflow."""
    return _along_rows(traced("logsumexp", x), LOGSUMEXP, axis, keepdims)


@public
def softmax(x: Any, axis: Any = -1) -> Any:
    """exp(x) over its sum along the last axis."""
    return _composite(composites.softmax, x, axis)


@public
def log_softmax(x: Any, axis: Any = -1) -> Any:
    """x less its logsumexp along the last axis."""
    return _composite(composites.log_softmax, x, axis)


@public
def topk(x: Any, k: Any, axis: Any = -1) -> Selected:
    """The k largest values along the last axis, in falling order, and their int64 columns. Of equals the first wins."""
    width, k = _width(traced("topk", x), axis, "topk"), whole_number(k, "topk: k")
    if not 0 < k <= min(width, LARGEST_K):
        raise ProgramError(f"topk: k is {k}; give a number from 1 to {min(width, LARGEST_K)}, for a row of {width}")
    values, ids = (Composite(composites.largest(k, ids=each), (x.node, Iota(k))) for each in (False, True))
    return Selected(Tensor(x.recorder, values), Tensor(x.recorder, ids).to(INT64))


def pick(x: Tensor, column: Any, use: str) -> Any:
    """Each row's element in that column, as (..., 1). Nothing is indexed.

    A column that is not there gives NaN, which among integers is 0.
    """
    width = _width(x, -1, use)
    picked = total(ops.where(Tensor(x.recorder, Iota(width)) == column, x, 0), -1, keepdims=True)
    return picked if integer_type(x.node) else ops.where((column >= 0) * (column < width), picked, math.nan)


@public
def cross_entropy(
    logits: Any, labels: Any, ignore_index: Any = -100, reduction: str = "mean", label_smoothing: Any = 0.0
) -> Any:
    """The loss of each row's logits, along the last axis, for its label. The logits never reach memory."""
    recorder = traced("cross_entropy", logits).recorder
    if recorder.node_of(labels, "cross_entropy").dtype not in INTEGERS:
        raise ProgramError(f"cross_entropy: the labels `{labels}` are no int32 or int64; give each row's class")
    if reduction not in ("mean", "sum", "none"):
        raise ProgramError(f"cross_entropy: reduction is {reduction!r}; use 'mean', 'sum' or 'none'")
    if recorder.shape_now(labels.node) != recorder.shape_now(logits.node)[:-1]:
        shapes = [recorder.shape_now(each.node) for each in (logits, labels)]
        raise ProgramError("cross_entropy: logits of shape {} need one label a row, and got {}".format(*shapes))
    if recorder.shape_now(recorder.node_of(ignore_index, "cross_entropy: ignore_index"))[-1:] not in ((), (1,)):
        raise ProgramError(
            f"cross_entropy: ignore_index is the array `{ignore_index}`; give a number. There are no class weights, "
            "so multiply the losses of reduction='none' by a weight for each row"
        )
    label = labels[..., None]
    target = pick(logits, label, "cross_entropy")
    if isinstance(label_smoothing, Number) or label_smoothing:
        # Without smoothing, a logit of minus infinity must not make the loss NaN.
        smoothed = target + label_smoothing * (mean(logits, -1, keepdims=True) - target)
        target = ops.where(label_smoothing, smoothed, target) if isinstance(label_smoothing, Number) else smoothed
    counts = label != ignore_index
    losses = ops.where(counts, logsumexp(logits, keepdims=True) - target, 0)
    if reduction == "none":
        return losses[..., 0]
    return _total_of_rows(losses) if reduction == "sum" else _total_of_rows(losses) / _total_of_rows(counts)


def _one_axis_or_none(x: Tensor, axis: Any, use: str) -> int | None:
    """None stands for all axes."""
    if not isinstance(axis, tuple | list):
        return None if axis is None else axis_of(x, axis, use)
    axes = sorted(axis_of(x, each, use) for each in axis)
    if len(axes) != 1 and axes != list(range(x.ndim)):
        raise ProgramError(f"{use} of `{x}`: the axes are {tuple(axis)}; give one axis, or all")
    return axes[0] if len(axes) == 1 else None


def _width(x: Tensor, axis: Any, use: str) -> int:
    """The length of the rows that `use` goes along."""
    axis = 0 if axis is None and x.ndim == 1 else _one_axis_or_none(x, axis, use)
    if axis != x.ndim - 1:
        given = "all axes" if axis is None else f"axis {axis}"
        raise ProgramError(f"{use} of `{x}` runs over {given}; it can run only along the last axis, as in {use}(-1)")
    width = x.shape[-1]
    if use != "sum" and not 0 < width <= EXACT_INTEGERS:  # a column's index is a float
        raise ProgramError(f"{use} of `{x}`: its rows have {width} elements; they may have from 1 to 2^24")
    return width


def _along_rows(x: Tensor, monoid: Monoid, axis: Any, keepdims: bool) -> Tensor:
    _width(x, axis, monoid.name)
    reduced = Reduce(x.node, monoid, Over.COLS, keeps_axis=True)
    counts = (*[1] * (x.ndim - 2), 2) if x.ndim > 1 else ()
    return Tensor(x.recorder, reduced if keepdims else Merge(reduced, counts))


def _composite(op: CompositeOp, x: Any, axis: Any) -> Tensor:
    _width(traced(op.name, x), axis, op.name)
    return Tensor(x.recorder, Composite(op, (x.node,)))


def _holds_rows(x: Tensor) -> bool:
    """Whether the last axis is the program's rows, as that of some labels or of a loss for each row is."""

    def drops_columns(node: Node) -> bool:
        return isinstance(node, Merge | Viewed) and len(node.shape) < len(node.value.shape) and _ends_in_one(node)

    behind = ancestors([x.node], stop=lambda node: not isinstance(node, Apply | Cast))
    leaves = [node for node in behind if node.shape and not isinstance(node, Apply | Cast)]
    are_labels = all(isinstance(node, Load) and not node.dtype.is_float for node in leaves)
    return x.ndim < 2 or are_labels or any(map(drops_columns, leaves))


def _ends_in_one(node: Merge | Viewed) -> bool:
    last = len(node.value.shape) - 1
    return node.value.shape[-1] == 1 if isinstance(node, Merge) else any(axis == last for axis, _ in node.view.fixed)


def _by_rows(x: Tensor) -> Tensor:
    """A value of one column with the same total."""
    return x[..., None] if _holds_rows(x) else _along_rows(x, SUM, -1, keepdims=True)


def _total_of_rows(column: Tensor) -> Tensor:
    """Each leading axis takes a sum of its own, in a fixed order."""
    while column.ndim > 1:
        column = Tensor(column.recorder, Reduce(column.node, SUM, Over.ROWS))
    return reshape(column, ())
