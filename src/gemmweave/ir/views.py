"""Constant views of an array: transposes, slices, single indices, new axes and split ones."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from gemmweave.errors import ProgramError
from gemmweave.ir.spec import Shape, Spec, T


class Axis(NamedTuple):
    source: int | None  # the array's axis, or None for a new one. The parts of a split axis share theirs
    span: range | None = None  # None takes all of it, whatever its size at run time. A new axis then has size 1


class Strided(NamedTuple):
    offset: int
    shape: Shape
    strides: Shape


@dataclass(frozen=True)
class View:
    axes: tuple[Axis, ...]
    fixed: tuple[tuple[int, int], ...] = ()  # (the argument's axis, the one index taken on it)

    @classmethod
    def whole(cls, rank: int) -> Self:
        return cls(tuple(Axis(axis) for axis in range(rank)))

    @classmethod
    def of(cls, key: object, shape: Shape, name: object) -> Self:
        """The view `[key]` of an array of this shape."""
        axes, fixed, sources = list[Axis](), list[tuple[int, int]](), iter(range(len(shape)))
        for item in _spelled_out(key, len(shape), name):
            source = None if item is None else next(sources)
            if source is None or (isinstance(item, slice) and item.start is item.stop is item.step is None):
                axes.append(Axis(source))
                continue
            try:
                picked = range(shape[source])[item]
            except (TypeError, ValueError):
                raise ProgramError(f"{name}: an index must be a constant integer, a slice, None or ...") from None
            except IndexError:
                raise ProgramError(f"{name}: index {item} is outside an axis of size {shape[source]}") from None
            if isinstance(picked, range):
                axes.append(Axis(source, picked))
            else:
                fixed.append((source, picked))
        return cls(tuple(axes), tuple(fixed))

    def shape(self, shape: tuple[T, ...]) -> tuple[T | int, ...]:
        """The view's shape, in an argument of this shape."""
        return tuple(
            len(span) if span is not None else 1 if source is None else shape[source] for source, span in self.axes
        )

    def locate(self, shape: Shape, strides: Shape) -> Strided:
        """Where the view lies in an argument of this shape and these strides."""
        offset = sum(strides[axis] * index for axis, index in self.fixed)
        steps = []
        for source, span in self.axes:
            stride = 0 if source is None else strides[source]
            offset += stride * span.start if span else 0
            steps.append(stride * span.step if span else stride)
        return Strided(offset, self.shape(shape), tuple(steps))

    def only_reshapes(self, shape: tuple[object, ...]) -> bool:
        """Whether the view takes all elements of an array of this shape, in their order."""
        packed = Spec([size if isinstance(size, int) else 2 for size in shape], "fp32")
        offset, sizes, strides = self.locate(packed.shape, packed.strides)
        steps = zip(sizes, strides, Spec(sizes, "fp32").strides, strict=True)
        in_order = all(size == 1 or stride == wanted for size, stride, wanted in steps)
        return offset == 0 and in_order and math.prod(sizes) == math.prod(packed.shape)

    def then(self, outer: "View") -> "View":
        """The one view that `outer` is of this one."""
        axes, fixed = [], list(self.fixed)
        started = {source for source, span in outer.axes if span is None}

        def place(source: int, index: int) -> int:
            """Where an index of one of this view's axes lies. Only its first use counts that axis's start."""
            span = self.axes[source].span
            start = span.start if span is not None and source not in started else 0
            started.add(source)
            return start + index * (1 if span is None else span.step)

        for source, span in outer.axes:
            if source is not None and span is None:
                axes.append(self.axes[source])
            elif source is None or span is None or self.axes[source].source is None:
                axes.append(Axis(None, None if span is None or len(span) == 1 else range(len(span))))
            else:
                inner, start = self.axes[source], place(source, span.start)
                step = span.step * (1 if inner.span is None else inner.span.step)
                axes.append(Axis(inner.source, range(start, start + len(span) * step, step)))
        for source, index in outer.fixed:
            if (axis := self.axes[source].source) is not None:
                fixed.append((axis, place(source, index)))
        return View(tuple(axes), tuple(fixed))

    def meets(self, other: "View") -> bool:
        """Whether two views of one argument have an element in common."""
        mine, theirs = self._indices(), other._indices()
        shared = (mine.keys() & theirs.keys()) - self._split_axes() - other._split_axes()
        return all(not set(mine[axis]).isdisjoint(theirs[axis]) for axis in shared)

    def _split_axes(self) -> set[int]:
        sources = [source for source, _ in (*self.axes, *self.fixed) if source is not None]
        return {source for source in sources if sources.count(source) > 1}

    def _indices(self) -> dict[int | None, range]:
        """The indices that the view takes along each axis that it does not take whole."""
        sliced = {source: span for source, span in self.axes if span is not None}
        return sliced | {axis: range(index, index + 1) for axis, index in self.fixed}

    @property
    def is_transposed(self) -> bool:
        """Whether the view's last two axes come in the other order than the argument has them."""
        sources = [axis.source for axis in self.axes[-2:] if axis.source is not None]
        return sources != sorted(sources)

    @property
    def expands(self) -> bool:
        """Whether a new axis has another size than 1."""
        return any(source is None and span is not None for source, span in self.axes)

    @property
    def moves_leading_axes(self) -> bool:
        """Whether the view does more than slices, indices, None and `.T` can."""
        plain = self.transposed() if self.is_transposed else self
        sources = [axis.source for axis in plain.axes if axis.source is not None]
        return bool(self._split_axes()) or sources != sorted(sources) or self.expands

    @property
    def cut_axes(self) -> set[int]:
        """The argument's axes that the view slices or indexes. It holds only for the sizes that those had."""
        return {axis for axis in self._indices() if axis is not None}

    def transposed(self) -> Self:
        return replace(self, axes=(*self.axes[:-2], *reversed(self.axes[-2:])))

    def behind_an_axis(self) -> "View":
        """The same view of each item of an array that has a further, first axis."""
        axes = (Axis(None if source is None else source + 1, span) for source, span in self.axes)
        return View((Axis(0), *axes), tuple((source + 1, index) for source, index in self.fixed))

    def describe(self, rank: int) -> str:
        """What follows the argument's name in Python: "", ".T" or "[0:64, :]"."""
        if self.is_transposed:
            return self.transposed().describe(rank) + ".T"
        if self == View.whole(rank):
            return ""
        if self.moves_leading_axes:
            return ".view(...)"
        items = [_axis_text(axis) for axis in self.axes]
        for axis, index in sorted(self.fixed):
            items.insert(axis, str(index))
        return f"[{', '.join(items)}]"


def _spelled_out(key: object, rank: int, name: object) -> list[Any]:
    """One item an axis, with the ellipsis and the unnamed last axes written as `:`."""
    items: list[Any] = list(key) if isinstance(key, tuple) else [key]
    for item in items:  # Python would take these for 0 or 1, or for their one element
        is_bool = isinstance(item, bool) or str(getattr(item, "dtype", "")).endswith("bool")
        if is_bool or getattr(item, "shape", None):
            raise ProgramError(f"{name}: an index must be a constant integer, a slice, None or ..., not {item!r}")
    if not any(item is Ellipsis for item in items):
        items.append(Ellipsis)
    at = next(place for place, item in enumerate(items) if item is Ellipsis)
    unnamed = rank - sum(item is not None for item in items) + 1
    if unnamed < 0:
        raise ProgramError(f"{name}: too many indices for {rank} axes")
    return [*items[:at], *[slice(None)] * unnamed, *items[at + 1 :]]


def _axis_text(axis: Axis) -> str:
    if axis.source is None:
        return "None"
    if axis.span is None:
        return ":"
    stop = axis.span.stop if axis.span.stop >= 0 else ""
    return f"{axis.span.start}:{stop}" + (f":{axis.span.step}" if axis.span.step != 1 else "")
