"""Fits arrays of any rank and strides to what kernels see: batches of matrices that share one M."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple, Protocol

import numpy as np

from gemmweave.errors import ArgumentError, UnsupportedError
from gemmweave.ir.dtypes import BOOL, INTEGERS, UINT8
from gemmweave.ir.graph import Graph, Output, Port, group_count
from gemmweave.ir.nodes import Load, Over, Scalar, Weight
from gemmweave.ir.routing import Gathered, GroupLoad, Routed
from gemmweave.ir.shapes import Shapes, concrete
from gemmweave.ir.shaping import Counts, merged_shape, splitting
from gemmweave.ir.spec import Shape, Spec, swap_last
from gemmweave.ir.views import Strided
from gemmweave.kernels.planning.problem import Layout

MAX_TMA_STRIDE = 1 << 40


class Laid(Protocol):
    """Anything with a shape and strides, such as an Array or a Spec."""

    @property
    def shape(self) -> Shape: ...
    @property
    def strides(self) -> Shape: ...


# A call's arguments. Only the arrays among them are looked at, so a dict of those by their index will do too.
Arguments = Sequence[Any] | Mapping[int, Laid]


class Matrices(NamedTuple):
    """One port's memory, relative to its array's address."""

    offset: int = 0  # bytes
    batch_stride: int = 0  # elements. A matrix whose rows are gathered has one batch, and its number of rows here
    row_stride: int = 0
    col_stride: int = 0


@dataclass(frozen=True)
class Geometry:
    """One call as its kernels see it."""

    graph: Graph
    rows: int
    batches: int
    ports: tuple[Matrices, ...]
    # Leading axes that fold into neither rows nor batches cost a launch for each index. These are the
    # launches, each as a further offset in bytes for every port.
    launches: tuple[Shape, ...]

    @property
    def is_empty(self) -> bool:
        """Whether the call needs no kernel. An output that has elements is then a reduction of nothing."""
        return 0 in (self.rows, self.batches) or all(output.anchor.width == 0 for output in self.graph.outputs)

    def extent(self, port: Load | Output) -> tuple[int, int]:
        """The rows and columns of one of the port's matrices."""
        if isinstance(port, Weight) or (isinstance(port, Output) and port.is_outer_sum):
            return port.height, port.cols
        if isinstance(port, Output) and isinstance(port.value, Routed):
            return port.value.rows(self.rows), port.cols
        return 1 if isinstance(port, GroupLoad) else self.rows, port.cols

    def layouts(self, addresses: Sequence[int]) -> tuple[Layout, ...]:
        """What kernels may assume of each port, given an address for each argument and then each output."""
        return tuple(
            Layout() if isinstance(port, Scalar) else self._layout(port, index, addresses[self.holder(port)])
            for index, port in enumerate(self.graph.ports)
        )

    def holder(self, port: Port) -> int:
        """The index of the port's array or number, among the arguments and, counted from the end, the outputs."""
        if isinstance(port, Output):
            return self.graph.outputs.index(port) - len(self.graph.outputs)
        return port.index if isinstance(port, Scalar) else port.argument.index

    def _layout(self, port: Load | Output, index: int, address: int) -> Layout:
        if isinstance(port, Output) and not (port.is_outer_sum or (port.has_rows and port.has_columns)):
            return Layout()  # a reduction is written an element at a time
        if port.dtype in INTEGERS or (port.dtype is BOOL and isinstance(port, Output)):
            return Layout()  # and so are these, which are few
        offset, batch_stride, row_stride, col_stride = self.ports[index]
        (rows, cols), size = self.extent(port), port.dtype.size
        batch_stride = 0 if isinstance(port, Gathered) else batch_stride
        has_own_matrix = isinstance(port, Weight) or (isinstance(port, Output) and port.is_outer_sum)
        steps = (batch_stride, row_stride, col_stride)
        is_empty = cols == 0 or (rows == 0 and isinstance(port, Weight))
        if is_empty or not all(0 <= step * size < MAX_TMA_STRIDE for step in steps):
            return Layout()
        if col_stride == 1 or (cols == 1 and row_stride != 1):
            layout, pitch, run = Layout("row"), row_stride, cols
        elif row_stride == 1 and (has_own_matrix or not self.graph.is_routed):  # a group starts at any row
            layout, pitch, run = Layout("col"), col_stride, rows
        else:
            return Layout()
        # A store moves whole vectors, so an output's lines must also end on a boundary.
        whole_run = run * size if isinstance(port, Output) else 0
        shifts = (launch[index] for launch in self.launches)
        alignment = math.gcd(16, address + offset, batch_stride * size, pitch * size, whole_run, *shifts)
        return layout._replace(alignment=16 if alignment == 16 else 4 if alignment >= 4 else 1)


def output_specs(graph: Graph, arguments: Arguments) -> list[Spec]:
    """The arrays that a call with these arguments returns."""
    return specs_for(graph, {each.index: arguments[each.index].shape for each in graph.arguments})


def specs_for(graph: Graph, shapes: Shapes) -> list[Spec]:
    """The arrays that a call returns whose arguments have these shapes."""
    outputs = zip(output_shapes(graph, shapes), graph.outputs, strict=True)
    return [Spec(shape, output.dtype, output.order) for shape, output in outputs]


def output_shapes(graph: Graph, shapes: Shapes, join: Callable[..., Shape] = np.broadcast_shapes) -> list[Shape]:
    """The outputs' shapes. With a framework's own broadcasting as `join`, run-time sizes may be its symbols."""
    leading = {load: _leading_shape(load, shapes[load.argument.index]) for load in graph.loads}
    try:
        whole = join(*leading.values())
    except ValueError:
        given = {load.argument.name: shapes[load.argument.index] for load in leading if leading[load]}
        listed = ", ".join(f"{name} is {shape}" for name, shape in given.items())
        raise ArgumentError(f"{graph.name}: the arguments disagree on M or the batch: {listed}") from None
    for load in (each for each in graph.loads if isinstance(each, Gathered)):
        rows, wanted = load.view.shape(shapes[load.argument.index])[0], shapes[load.inverse.index][0]
        if rows != wanted:
            raise ArgumentError(f"{graph.name}: {load.label} has {rows} rows, and its route has {wanted}")
    results = []
    for output in graph.outputs:
        source, shape = concrete(output.source.shape, shapes, join), concrete(output.value.shape, shapes, join)
        if output.over is Over.ROWS and source[-2] != whole[-1]:
            raise ArgumentError(
                f"{graph.name} sums over {source[-2]} rows, but M is {whole[-1]}; one program has one M"
            )
        summed = concrete(output.leading, shapes, join)
        if output.over is Over.LEADING and any(a != b for a, b in zip_longest(summed[::-1], whole[::-1], fillvalue=1)):
            raise ArgumentError(f"{graph.name} sums over {summed} rows, but has {tuple(whole)}; one program has one M")
        if isinstance(output.source, Weight) and 0 in whole and 0 not in source[:-2]:
            raise UnsupportedError(f"{graph.name} sums a weight while it multiplies it, so it needs an M of 1 or more")
        if output.dtype is UINT8:
            shape = (*shape[:-1], output.cols)
        if output.merged is not None:
            shape = merged_shape(shape, output.merged)
        results.append(swap_last(shape) if output.transposed else shape)
    return results


def _leading_shape(load: Load, argument_shape: Shape) -> Shape:
    """The load's share of the program's (..., M)."""
    if load.lookups:
        return ()
    shape = load.view.shape(argument_shape)
    return (*shape[:-2], 1) if isinstance(load, Weight) else shape[:-1]


class _Axis(NamedTuple):
    size: int
    strides: Shape  # one for each port


def fold(graph: Graph, arguments: Arguments, outputs: Sequence[Laid]) -> Geometry:
    """Folds the program's leading axes, (..., M), into the rows and batches that kernels count.

    Neighbouring axes merge where one stride walks both in every port. The innermost group then gives the rows, the
    next the batches, and any further one more launches. A packed x of (4, 8, K) times one weight is 32 rows. With a
    weight for each of the 4, it is 4 batches of 8 rows.
    """
    views = [port_view(graph, port, arguments, outputs) for port in graph.ports]
    groups = _merge(graph, leading_axes(graph, views))
    rows, batches = [*groups, _Axis(1, (0,) * len(views))][:2]

    sizes = [0 if isinstance(port, Scalar) else port.dtype.size for port in graph.ports]
    ports = []
    for index, (port, view) in enumerate(zip(graph.ports, views, strict=True)):
        row_stride = stride_along(view, -2) if has_own_rows(port) else rows.strides[index]
        batch_stride = stride_along(view, -3) if group_count(port) else batches.strides[index]
        batch_stride = view.shape[0] if isinstance(port, Gathered) else batch_stride
        ports.append(Matrices(view.offset * sizes[index], batch_stride, row_stride, stride_along(view, -1)))
    launches = [(0,) * len(views)]
    for count, strides in groups[2:]:
        steps = [stride * size for stride, size in zip(strides, sizes, strict=True)]
        launches = [
            tuple(shift + at * step for shift, step in zip(launch, steps, strict=True))
            for at in range(count)
            for launch in launches
        ]
    for output in graph.outputs if len(launches) > 1 else ():
        if output.over in (Over.ALL, Over.LEADING):
            what = "absmax" if output.over is Over.ALL else "a gradient that sums all rows"
            raise UnsupportedError(
                f"{graph.name}: {what} needs leading axes that two strides can walk; make the arguments contiguous"
            )
    return Geometry(graph, rows.size, batches.size, tuple(ports), tuple(launches))


def leading_axes(graph: Graph, views: Sequence[Strided]) -> list[_Axis]:
    """The program's (..., M), innermost first. A weight's own rows are no part of it."""
    views = [
        view._replace(shape=(*shared_axes(port, view.shape), 1)) for port, view in zip(graph.ports, views, strict=True)
    ]
    leading = np.broadcast_shapes(*(view.shape[:-1] for view in views))
    return [
        _Axis(size, tuple(stride_along(view, -2 - back) for view in views))
        for back, size in enumerate(reversed(leading))
    ]


def keeps_rows(graph: Graph) -> bool:
    """Whether a row's place in its own matrix matters, so that batches may not be folded into more rows."""
    return graph.has_tall_blocks or any(output.over is Over.ROWS for output in graph.outputs)


def _merge(graph: Graph, axes: list[_Axis]) -> list[_Axis]:
    """Joins neighbouring axes wherever one stride walks both, in every port."""
    groups = axes[:1]
    for axis in (axis for axis in axes[1:] if axis.size != 1):
        inner = groups[-1]
        # A single row's strides say nothing. But what a kernel holds for a whole batch cannot go by row.
        varying = (port for port, stride in zip(graph.ports, axis.strides, strict=True) if stride)
        if len(groups) == 1 and keeps_rows(graph):
            groups.append(axis)
        elif inner.size == 1 and all(map(_has_rows, varying)):
            groups[-1] = axis
        elif inner.size != 1 and axis.strides == tuple(stride * inner.size for stride in inner.strides):
            groups[-1] = _Axis(axis.size * inner.size, inner.strides)
        else:
            groups.append(axis)
    return groups


def has_own_rows(port: Port) -> bool:
    """Whether the port is a matrix whose rows are not the program's."""
    if isinstance(port, Output):
        return port.is_outer_sum or isinstance(port.value, Routed)
    return isinstance(port, Weight | Gathered | GroupLoad)


def shared_axes(port: Port, shape: Shape) -> Shape:
    """The port's share of the program's (..., M), given its view's shape."""
    return (1,) if group_count(port) else (*shape[:-2], 1) if has_own_rows(port) else shape[:-1]


def _has_rows(port: Port) -> bool:
    return port.has_rows if isinstance(port, Output) else isinstance(port, Load) and port.by_row


def stride_along(view: Strided, axis: int) -> int:
    """The stride, or 0 along an axis that broadcasts, whatever the array says."""
    return view.strides[axis] if -axis <= len(view.shape) and view.shape[axis] != 1 else 0


def port_view(graph: Graph, port: Port, arguments: Arguments, outputs: Sequence[Laid]) -> Strided:
    """The port as (..., rows, columns), with at least those two axes."""
    offset, shape, strides = Strided(0, (), ())  # for a scalar
    if isinstance(port, Load):
        argument = arguments[port.argument.index]
        offset, shape, strides = port.view.locate(argument.shape, argument.strides)
    elif isinstance(port, Output):
        array = outputs[graph.outputs.index(port)]
        shape, strides = array.shape, array.strides
        if port.merged is not None:
            shapes = {each.index: arguments[each.index].shape for each in graph.arguments}
            fine = concrete(port.value.shape, shapes)
            shape, strides = _unmerged(array, (*fine[:-1], port.cols) if port.dtype is UINT8 else fine, port.merged)
        if port.transposed:
            shape, strides = swap_last(shape), swap_last(strides)
        elif port.has_rows and not port.has_columns:
            shape, strides = (*shape, 1), (*strides, 0)
        elif port.has_columns and not port.has_rows and not port.is_outer_sum:
            shape, strides = (*shape[:-1], 1, shape[-1]), (*strides[:-1], 0, strides[-1])
    missing = max(0, 2 - len(shape))
    return Strided(offset, (1,) * missing + shape, (0,) * missing + strides)


def _unmerged(array: Laid, fine: Shape, counts: Counts) -> tuple[Shape, Shape]:
    """The shape and strides of an output's value, within its array."""
    return fine, splitting(fine, counts).locate(array.shape, array.strides).strides
