"""The operations that move a traced value's elements, and change none."""

import math
import operator
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import Any

from gemmweave.errors import ProgramError
from gemmweave.frontend.functions import public, traced
from gemmweave.frontend.tensor import Tensor
from gemmweave.ir.shaping import Concat, Merge, counts_between, splitting
from gemmweave.ir.spec import Shape
from gemmweave.ir.views import Axis, View


def whole_number(value: Any, what: str) -> int:
    if isinstance(value, Tensor) and value.node.shape:
        raise ProgramError(f"{what} is the array `{value}`; give a whole number, such as len({value})")
    try:
        return operator.index(value)
    except TypeError:
        raise ProgramError(f"{what} is {value!r}; give a whole number") from None


def axis_of(x: Tensor, axis: Any, use: str, rank: int | None = None) -> int:
    """The axis, counted from the first."""
    number, rank = whole_number(axis, f"{use}: the axis"), len(x.node.shape) if rank is None else rank
    if not -rank <= number < rank:
        raise ProgramError(f"{use}: axis is {number}, and `{x}` has {len(x.node.shape)} axes")
    return number % rank


@public
def concat(parts: Any, axis: Any = -1) -> Any:
    """The parts side by side, along the last axis or the one before it. Beside a matmul it costs no copy."""
    if not (isinstance(parts, list | tuple) and parts):
        raise ProgramError(f"gw.concat got {parts!r}; give it a list of arrays")
    first = next((each for each in parts if isinstance(each, Tensor)), parts[0])
    recorder, rank = traced("concat", first).recorder, len(first.node.shape)
    nodes = [recorder.node_of(each, "concat") for each in parts]
    if any(len(each.shape) != rank for each in nodes):
        raise ProgramError(f"concat: its parts have {' and '.join(str(len(each.shape)) for each in nodes)} axes")
    match rank - axis_of(first, axis, "concat"):
        case 1:
            return Tensor(recorder, recorder.checked(Concat(tuple(recorder.fixed(each, [-1]) for each in nodes))))
        case 2:
            return concat([each.T for each in parts]).T.alias(order="row")
    raise ProgramError(f"concat: axis is {axis}; only the last two axes can be joined")


def stack(parts: Sequence[Tensor], axis: Any = 0) -> Any:
    return concat([unsqueeze(traced("stack", each), axis) for each in parts], axis)


def split(x: Tensor, ends: Sequence[int], axis: int) -> tuple[Tensor, ...]:
    """The parts between these indices."""
    return tuple(x[(*[slice(None)] * axis, slice(*pair))] for pair in pairwise([0, *ends]))


def permute(x: Tensor, order: Sequence[Any]) -> Tensor:
    axes, plain = [axis_of(x, each, "permute") for each in order], list(range(x.ndim))
    if sorted(axes) != plain:
        raise ProgramError(f"permute: {tuple(order)} is no order of the {x.ndim} axes of `{x}`")
    if axes != plain and axes[:-2] == plain[:-2]:
        return x.T
    return x.seen_as(View(tuple(map(Axis, axes))))


def swap_axes(x: Tensor, first: Any, second: Any) -> Tensor:
    order, a, b = list(range(x.ndim)), axis_of(x, first, "transpose"), axis_of(x, second, "transpose")
    order[a], order[b] = b, a
    return permute(x, order)


def unsqueeze(x: Tensor, axis: Any) -> Tensor:
    return x[(*[slice(None)] * axis_of(x, axis, "unsqueeze", x.ndim + 1), None)]


def expand(x: Tensor, sizes: Sequence[Any]) -> Tensor:
    """Repeats axes of size 1, and adds leading ones. A size of -1 stays as it is."""
    given = [whole_number(each, "expand: a size") for each in sizes]
    wider = x[(None,) * (len(given) - x.ndim)]
    repeated = [axis for axis, size in enumerate(given) if size != -1 and size != wider.shape[axis]]
    if len(given) < x.ndim or any(wider.shape[axis] != 1 or given[axis] < 0 for axis in repeated):
        raise ProgramError(f"expand: `{x}` of shape {x.shape} cannot become {tuple(given)}")
    axes = (Axis(None, range(size)) if axis in repeated else Axis(axis) for axis, size in enumerate(given))
    return wider.seen_as(View(tuple(axes), tuple((axis, 0) for axis in repeated)))


def squeeze(x: Tensor, axes: Any = None) -> Tensor:
    given = range(x.ndim) if axes is None else axes if isinstance(axes, tuple | list) else [axes]
    chosen = [axis_of(x, each, "squeeze") for each in given]
    return x[tuple(0 if axis in chosen and x.shape[axis] == 1 else slice(None) for axis in range(x.ndim))]


def reshape(x: Tensor, sizes: Sequence[Any], axes: range | None = None) -> Tensor:
    """Gives some neighbouring axes, by default all, these sizes. It reads the old ones, but for one that -1 keeps."""
    axes, recorder = range(x.ndim) if axes is None else axes, x.recorder
    old = recorder.shape_now(x.node)[axes.start : axes.stop]
    given = [whole_number(each, "reshape: a size") for each in sizes]
    known = math.prod(size for size in given if size != -1)
    new = tuple(math.prod(old) // known if size == -1 and known else size for size in given)
    if math.prod(new) != math.prod(old) or given.count(-1) > 1 or min(new, default=0) < 0:
        raise ProgramError(f"reshape: `{x}` has the sizes {old}, which cannot become {tuple(given)}")

    if 0 in old and new != old:  # no element has to keep its place
        sizes = (*x.shape[: axes.start], *new, *x.shape[axes.stop :])
        empty = x.rearranged(recorder.fixed(x.node, axes))
        return empty.seen_as(View(tuple(Axis(None, None if size == 1 else range(size)) for size in sizes)))

    # The sizes that both ends have in common stay as they are, and only the middle is regrouped.
    before = _in_common(old, new)
    after = _in_common(old[before:][::-1], new[before:][::-1])
    free = given.index(-1) if -1 in given else len(new)
    kept = free if free < before else free + len(old) - len(new) if free >= len(new) - after else None
    node = recorder.fixed(x.node, (axis for place, axis in enumerate(axes) if place != kept))
    first, stop = axes.start + before, axes.stop - after
    shape = (*node.shape[:first], *new[before : len(new) - after], *node.shape[stop:])

    result = x.rearranged(node)
    if counts_between(shape, node.shape) is None:
        merging = counts_between(node.shape, shape) or (*[1] * first, stop - first, *[1] * (len(node.shape) - stop))
        result = result.rearranged(Merge(node, merging if shape else ()))
    counts = counts_between(shape, result.node.shape)
    assert counts is not None
    return result if shape == result.node.shape else result.seen_as(splitting(shape, counts))


def _in_common(first: Shape, second: Shape) -> int:
    """How many sizes the two shapes start with alike."""
    return len(list(takewhile(bool, map(operator.eq, first, second))))


def flatten(x: Tensor, first: Any = 0, last: Any = -1) -> Tensor:
    axes = range(axis_of(x, first, "flatten"), axis_of(x, last, "flatten") + 1) if x.ndim else range(0)
    return reshape(x, [-1], axes)
