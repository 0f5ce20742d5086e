"""The tuner's own arrays, laid out as the user's are, and what the results must be.

Rows repeat with a short period. So the float64 reference is needed only for the first few, and most other rows have
the very same bits as one of those. Under stream-K some do not, since tiles are split at different places in K.
A sum over the rows is a multiple of one period's sum, and the rest's.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from gemmweave.errors import ArgumentError
from gemmweave.ir.accuracy import Estimate, Precision
from gemmweave.ir.dtypes import DType, Numbers
from gemmweave.ir.graph import Graph, Output
from gemmweave.ir.meaning import evaluate, row_count, view_of
from gemmweave.ir.nodes import Load
from gemmweave.ir.routing import Gathered, Routed
from gemmweave.ir.shapes import Dim, concrete
from gemmweave.ir.shaping import groups
from gemmweave.ir.spec import Shape, Spec
from gemmweave.ir.tolerance import compare, estimates, judge, repeated_sum
from gemmweave.kernels.planning.tiles import ceil_div
from gemmweave.runtime.aliasing import overlaps_itself
from gemmweave.runtime.arrays import Array, span
from gemmweave.runtime.geometry import output_specs

PERIOD = 67  # no tile's height shares a factor with it
SUM_PERIOD = 1031  # a sum's allowance grows with each repeat, so there are fewer
POOL = 1_000_003  # random numbers, which a larger array repeats
POISON = 0xFF  # NaN in every type


@dataclass(frozen=True)
class Blank:
    """An array without its memory."""

    shape: Shape
    strides: Shape
    dtype: DType
    address: int = 0  # modulo 16

    @classmethod
    def of(cls, array: Array | Spec) -> Self:
        """The array's layout.

        An axis of one element may have a stride of 0, as in `v[None]`. At another size its rows would then share their
        memory, so it gets a packed stride.
        """
        strides, extent = list(array.strides), 1
        for axis, size in reversed(list(enumerate(array.shape))):
            if not strides[axis] and (size == 1 or 0 in array.shape):
                strides[axis] = extent
            if size != 1:
                extent = max(extent, abs(strides[axis]) * max(size, 1))
        return cls(array.shape, tuple(strides), array.dtype, array.address % 16 if isinstance(array, Array) else 0)

    def with_shape(self, shape: Shape) -> "Blank":
        """The same layout at another shape.

        An axis that is packed outside another stays so. Any other keeps its stride, unless the axes inside have grown
        past it. Then it grows in steps of 16 elements, which keeps its alignment.
        """
        strides, old, new = list(self.strides), 1, 1  # the extents of the axes inside
        for axis in sorted(range(len(shape)), key=lambda axis: (abs(strides[axis]), self.shape[axis] > 1)):
            if step := abs(strides[axis]):
                shortfall = max(0, new - step) if new > old else 0
                moved = new if step == old else step + 16 * ceil_div(shortfall, 16)
                strides[axis] = moved if strides[axis] > 0 else -moved
                old, new = step * self.shape[axis], moved * shape[axis]
        return Blank(shape, tuple(strides), self.dtype, self.address)

    @cached_property
    def extent(self) -> tuple[int, int]:
        """The first element's offset in memory that is aligned to 16 bytes, and that memory's size."""
        low, high = span(self.address, self.shape, self.strides, self.dtype.size)
        return self.address - low // 16 * 16, high - low // 16 * 16

    def new_memory(self) -> Numbers:
        memory = np.empty(self.extent[1] + 16, np.uint8)
        return memory[-memory.ctypes.data % 16 :][: self.extent[1]]

    def view(self, memory: Numbers) -> Numbers:
        strides = tuple(stride * self.dtype.size for stride in self.strides)
        return np.ndarray(self.shape, self.dtype.numpy, memory, self.extent[0], strides)


def fixed_m(graph: Graph) -> ArgumentError:
    return ArgumentError(
        f"M cannot change in {graph.name}, which slices its rows or reads their number, as .mean(0) and blocks of "
        "128 rows do; compile it for each M"
    )


def at_m(graph: Graph, values: Sequence[Any], outs: Sequence[Blank], m: int) -> tuple[list[Any], list[Blank]]:
    """The same arguments and outputs, with `m` rows."""
    if not graph.row_axes:
        raise fixed_m(graph)
    values = list(values)
    for argument, axis in graph.row_axes.items():
        shape = values[argument.index].shape
        values[argument.index] = values[argument.index].with_shape((*shape[:axis], m, *shape[axis + 1 :]))
    for load in (each for each in graph.loads if isinstance(each, Gathered) and isinstance(each.inverse.shape[0], Dim)):
        for index, axis in (load.argument.index, load.view.axes[0].source or 0), (load.inverse.index, 0):
            shape, rows = values[index].shape, max(load.table_rows(m), 1)
            values[index] = values[index].with_shape((*shape[:axis], rows, *shape[axis + 1 :]))
    return values, [out.with_shape(spec.shape) for out, spec in zip(outs, output_specs(graph, values), strict=True)]


class Data:
    """Random inputs for one call, and the check of its results."""

    def __init__(self, graph: Graph, values: Sequence[Any], outs: Sequence[Blank], precision: Precision, scale: float):
        self.graph, self._values, self.outs, self._precision = graph, values, outs, precision
        scales = weight_scales(graph)
        self._memories = {
            index: _random(each, seed=index, scale=scales.get(index, scale))
            for index, each in enumerate(values)
            if isinstance(each, Blank)
        }

        route_at_random(graph, self.arguments())

        self._sums = [each for each in graph.outputs if each.over and each.over.takes_rows]
        self._period = SUM_PERIOD if self._sums else PERIOD
        # Groups do not repeat, and need the whole reference.
        repeats = all(len(each.anchor.shape) > 1 for each in graph.outputs) and not graph.is_routed
        # Nor can rows repeat that share their memory, as sliding windows do.
        shared = any(overlaps_itself(values[each.index].shape, values[each.index].strides) for each in graph.row_axes)
        self._row_axes = {each.index: axis for each, axis in graph.row_axes.items()} if repeats and not shared else {}
        for index, axis in self._row_axes.items():
            _repeat(np.moveaxis(_bits(values[index].view(self._memories[index])), axis, 0), self._period)

    @cached_property
    def expected(self) -> list[Estimate]:
        return self._estimates(probed=False)

    @cached_property
    def _probed(self) -> list[Estimate]:
        return self._estimates(probed=True)

    def _estimates(self, probed: bool) -> list[Estimate]:
        """An estimate of each output: of its first period, if it has rows."""
        first = estimates(self.graph, self._first_rows(self._period), self._precision, probed)
        rows = max((self._values[index].shape[axis] for index, axis in self._row_axes.items()), default=0)
        if not self._sums or rows <= self._period:
            return first
        times = (rows - 1) // self._period
        rest = estimates(self.graph, self._first_rows(rows - times * self._period), self._precision, probed)
        shapes = {index: each.shape for index, each in enumerate(self._values) if isinstance(each, Blank)}
        return [
            repeated_sum(y, own, times, other, depth=math.prod(concrete(y.leading, shapes))) if y in self._sums else own
            for y, own, other in zip(self.graph.outputs, first, rest, strict=True)
        ]

    def overflows(self) -> bool:
        """Whether even NumPy fails the check in fp32, so that it says nothing of a kernel."""
        arguments = self._first_rows(self._period)
        results = evaluate(self.graph, arguments, self._precision.tf32)
        return judge(self.graph, arguments, results, self._precision).mismatches > 0

    def arguments(self, array: Callable[[Blank, Numbers], Any] = Blank.view) -> list[Any]:
        """A call's arguments. `array` makes each array from its Blank and its memory."""
        return [
            array(each, self._memories[index]) if isinstance(each, Blank) else each
            for index, each in enumerate(self._values)
        ]

    def _first_rows(self, count: int) -> list[Any]:
        arguments = self.arguments()
        for index, axis in self._row_axes.items():
            arguments[index] = _first(arguments[index], axis, count)
        return arguments

    def is_right(self, memories: Sequence[Numbers]) -> bool:
        """Whether the outputs in these memories are right."""
        return self._matches(memories, self.expected) or self._matches(memories, self._probed)

    def _matches(self, memories: Sequence[Numbers], wanted: Sequence[Estimate]) -> bool:
        for output, out, memory, expected in zip(self.graph.outputs, self.outs, memories, wanted, strict=True):
            result, axis = out.view(memory), _row_axis(output)
            periods = _distinct_periods(result, axis, self._period) if self._row_axes and axis else [result]
            if any(compare(each, expected, output.dtype).mismatches for each in periods):
                return False
        return True


def route_at_random(graph: Graph, arguments: Sequence[Any]) -> None:
    """Makes the indices valid, and the groups about as even as a trained router's. It leaves Specs alone."""
    random = np.random.default_rng(0)
    for ends in graph.ends:
        if isinstance(array := arguments[ends.argument.index], np.ndarray):
            counts = random.multinomial(row_count(graph, arguments), np.full(ends.width, 1 / ends.width))
            view_of(ends, array)[...] = counts.cumsum()
    for node in (each for each in graph.nodes if isinstance(each, Gathered | Routed)):
        index = node.lookups[0] if isinstance(node, Gathered) else node.ids
        count = arguments[node.inverse.index].shape[0] if isinstance(node, Gathered) else node.experts
        assert isinstance(index, Load)
        if isinstance(array := arguments[index.argument.index], np.ndarray):
            indices = view_of(index, array)
            indices[...] = random.integers(count, size=indices.shape)


def weight_scales(graph: Graph) -> dict[int, float]:
    """The scale of each random weight, by its index, at which values keep their size from layer to layer."""
    return {matmul.weight.argument.index: 1 / math.sqrt(matmul.weight.width or 1) for matmul in graph.matmuls}


def _first(array: Numbers, axis: int, count: int) -> Numbers:
    return array.swapaxes(axis, 0)[:count].swapaxes(0, axis)


def _distinct_periods(array: Numbers, axis: int, period: int) -> Iterator[Numbers]:
    """The first period, and each that differs from the one before. That one also fills up a short last one."""
    rows = array.swapaxes(axis, 0)
    yield _first(array, axis, period)
    differs = (_bits(rows[period:]) != _bits(rows[:-period])).any(tuple(range(1, rows.ndim)))
    for start in period + period * np.unique(np.flatnonzero(differs) // period):
        own = rows[start : start + period]
        yield np.concatenate([own, rows[start - period + len(own) : start]]).swapaxes(0, axis)


def _row_axis(output: Output) -> int:
    """The array's axis of rows, counted from the end, or 0 where the rows are reduced away."""
    if not output.has_rows:
        return 0
    axis = -1 if output.transposed or not output.has_columns else -2
    if output.merged is None:
        return axis
    axes = groups(range(-len(output.value.shape), 0), output.merged)
    return next((place for place, group in enumerate(axes, -len(axes)) if axis in group), 0)


def _random(blank: Blank, seed: int, scale: float) -> Numbers:
    memory = blank.new_memory()
    elements = memory.view(f"u{blank.dtype.size}")
    elements[:POOL] = _bits(blank.dtype.random(np.random.default_rng(seed), (min(len(elements), POOL),), scale))
    _repeat(elements, POOL)
    return memory


def _repeat(array: Numbers, filled: int) -> None:
    """Fills the array with copies of its first `filled` items."""
    while filled < len(array):
        array[filled : 2 * filled] = array[: min(filled, len(array) - filled)]
        filled *= 2


def _bits(array: Numbers) -> Numbers:
    return array.view(f"u{array.itemsize}")
