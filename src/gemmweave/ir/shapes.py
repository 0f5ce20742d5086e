"""Shapes whose sizes may be known only at run time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Self

import numpy as np

from gemmweave.ir.spec import Shape

ArgumentAxis = tuple[int, int]  # an argument's index, and one of its axes
Shapes = Mapping[int, Shape]  # the shapes of one call's arrays, by their index among the arguments


@dataclass(frozen=True)
class Dim:
    """A run-time size: what these axes of the arguments broadcast to. `x @ w.T + c` has the rows of x and c."""

    axes: frozenset[ArgumentAxis]
    multiples: frozenset[tuple[ArgumentAxis, int]] = frozenset()  # further axes, each times a number

    @classmethod
    def of(cls, index: int, axis: int) -> Self:
        return cls(frozenset([(index, axis)]))

    @property
    def sources(self) -> frozenset[ArgumentAxis]:
        """All axes that the size depends on."""
        return self.axes | {axis for axis, _ in self.multiples}


Size = int | Dim
SymbolicShape = tuple[Size, ...]

ANY_ROWS = Dim(frozenset())  # of a value that differs from row to row, and has as many as whatever it meets


def times(size: Size, factor: int) -> Size:
    if isinstance(size, int):
        return size * factor
    multiples = {(axis, 1) for axis in size.axes} | size.multiples
    return Dim(frozenset(), frozenset((axis, own * factor) for axis, own in multiples))


def broadcast(*shapes: SymbolicShape) -> SymbolicShape:
    """NumPy's rule, for sizes that are taken to agree. Whether they do shows only with a call's shapes."""
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(reversed([_common([size for size in sizes if size != 1]) for sizes in columns]))


def can_broadcast(*shapes: Shape) -> bool:
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        return False
    return True


def _common(sizes: list[Size]) -> Size:
    dims = [size for size in sizes if isinstance(size, Dim)]
    if dims and len(dims) == len(sizes):
        axes, multiples = zip(*((dim.axes, dim.multiples) for dim in dims), strict=True)
        return Dim(frozenset().union(*axes), frozenset().union(*multiples))
    return next((size for size in sizes if isinstance(size, int)), 1)


def concrete(shape: SymbolicShape, shapes: Shapes, join: Callable[..., Shape] = np.broadcast_shapes) -> Shape:
    """The shape in one call. With a framework's own broadcasting as `join`, the sizes may be its symbols."""

    def size_of(dim: Dim) -> int:
        sizes = [(shapes[index][axis],) for index, axis in dim.axes]
        sizes += [(shapes[index][axis] * factor,) for (index, axis), factor in dim.multiples]
        return join(*sizes)[0] if sizes else 1

    return tuple(size_of(size) if isinstance(size, Dim) else size for size in shape)
