"""Fits arrays of any rank and strides to what kernels see: batches of matrices that share one M."""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple, Protocol

import numpy as np

from gemmweave.errors import ArgumentError
from gemmweave.ir.graph import Graph, Load, Operand, Output, Port, Scalar, Weight, ancestors
from gemmweave.ir.spec import Shape, Spec, swap_last
from gemmweave.ir.views import Strided
from gemmweave.plan.problem import Layout

MAX_TMA_STRIDE = 1 << 40


class Laid(Protocol):
    """An array or a Spec."""

    @property
    def shape(self) -> Shape: ...
    @property
    def strides(self) -> Shape: ...


class Matrices(NamedTuple):
    """One port's memory, relative to its array's address."""

    offset: int = 0  # bytes
    batch_stride: int = 0  # elements
    row_stride: int = 0
    col_stride: int = 0


@dataclass(frozen=True)
class Geometry:
    graph: Graph
    rows: int
    batches: int
    ports: tuple[Matrices, ...]
    # Leading axes that fold into neither rows nor batches cost a launch for each index. These are the
    # launches, each as a further offset in bytes for every port.
    launches: tuple[Shape, ...]

    @cached_property
    def packed(self) -> bytes:
        """A gw_port for each port, lacking only its address."""
        return b"".join(struct.pack("4q", 0, *port[1:]) for port in self.ports)

    def extent(self, port: Load | Output) -> tuple[int, int]:
        """The rows and columns of one of the port's matrices."""
        if isinstance(port, Weight):
            return port.shape[-2], port.width
        return self.rows, port.value.width if isinstance(port, Output) else port.width

    def layouts(self, addresses: Sequence[int]) -> tuple[Layout, ...]:
        """What kernels may assume of each port, given the address of its array."""
        return tuple(
            Layout() if isinstance(port, Scalar) else self._layout(port, index, addresses[index])
            for index, port in enumerate(self.graph.ports)
        )

    def _layout(self, port: Load | Output, index: int, address: int) -> Layout:
        offset, batch_stride, row_stride, col_stride = self.ports[index]
        (rows, cols), size = self.extent(port), port.dtype.size
        steps = (batch_stride, row_stride, col_stride)
        if (
            cols == 0
            or (rows == 0 and isinstance(port, Weight))
            or not all(0 <= step * size < MAX_TMA_STRIDE for step in steps)
        ):
            return Layout()
        if col_stride == 1 or (cols == 1 and row_stride != 1):
            layout, pitch, run = Layout("row"), row_stride, cols
        elif row_stride == 1:
            layout, pitch, run = Layout("col"), col_stride, rows
        else:
            return Layout()
        whole_run = run * size if isinstance(port, Output) else 0
        shifts = (launch[index] for launch in self.launches)
        alignment = math.gcd(16, address + offset, batch_stride * size, pitch * size, whole_run, *shifts)
        return layout._replace(alignment=16 if alignment == 16 else 4 if alignment >= 4 else 1)


def output_specs(graph: Graph, arguments: Mapping[int, Laid]) -> list[Spec]:
    """The arrays that a call with these arguments returns."""
    leading = {load: _leading_shape(load, arguments[load.argument.index].shape) for load in graph.loads}
    try:
        np.broadcast_shapes(*leading.values())
    except ValueError:
        shapes = {
            load.argument.name: arguments[load.argument.index].shape for load in leading if leading[load]
        }
        listed = ", ".join(f"{name} is {shape}" for name, shape in shapes.items())
        raise ArgumentError(f"{graph.name}: the arguments disagree on M or the batch: {listed}") from None
    specs = []
    for output in graph.outputs:
        sources = (leading[node] for node in ancestors([output.value]) if isinstance(node, Load))
        rows = np.broadcast_shapes(*sources)
        shape = (*rows, output.value.width)[len(rows) + 1 - len(output.value.shape) :]
        reduced = {"absmax": (), "row_sums": shape[:-1], "column_sums": (*shape[:-2], *shape[-1:])}
        shape = (
            reduced[output.reduction]
            if output.reduction
            else swap_last(shape)
            if output.transposed
            else shape
        )
        specs.append(Spec(shape, output.dtype, output.order))
    return specs


def _leading_shape(load: Load, argument_shape: Shape) -> Shape:
    """The load's share of the program's (..., M)."""
    shape = load.view.shape(argument_shape)
    return (*shape[:-2], 1) if isinstance(load, Weight) else shape[:-1]


def fold(graph: Graph, arguments: Mapping[int, Laid], outputs: Sequence[Laid]) -> Geometry:
    views = [_view(graph, port, arguments, outputs) for port in graph.ports]
    shapes = [
        (*view.shape[:-2], 1) if isinstance(port, Weight) else view.shape[:-1]
        for port, view in zip(graph.ports, views, strict=True)
    ]
    leading = np.broadcast_shapes(*shapes)
    # For each leading axis, innermost first: its size, and every port's stride along it.
    axes = [
        (
            size,
            [
                view.strides[-2 - back] if back < len(shape) and shape[-1 - back] != 1 else 0
                for view, shape in zip(views, shapes, strict=True)
            ],
        )
        for back, size in enumerate(reversed(leading))
    ]
    # Kernels read these once for all the rows of a batch.
    once = [isinstance(port, Load) and not graph.by_row(port) for port in graph.ports]
    groups = axes[:1]
    for size, strides in axes[1:]:
        inner_size, inner_strides = groups[-1]
        if size == 1:
            continue
        if inner_size == 1 and not any(stride and fixed for stride, fixed in zip(strides, once, strict=True)):
            groups[-1] = size, strides
        elif inner_size != 1 and strides == [stride * inner_size for stride in inner_strides]:
            groups[-1] = size * inner_size, inner_strides
        else:
            groups.append((size, strides))
    (rows, row_strides), (batches, batch_strides) = [*groups, (1, [0] * len(views))][:2]

    sizes = [0 if isinstance(port, Scalar) else port.dtype.size for port in graph.ports]
    ports = []
    for index, (port, (offset, shape, strides)) in enumerate(zip(graph.ports, views, strict=True)):
        row_stride = (
            (strides[-2] if shape[-2] != 1 else 0) if isinstance(port, Weight) else row_strides[index]
        )
        ports.append(
            Matrices(
                offset * sizes[index], batch_strides[index], row_stride, strides[-1] if shape[-1] != 1 else 0
            )
        )
    launches = tuple(
        tuple(
            size * sum(at * strides[index] for at, (_, strides) in zip(place, groups[2:], strict=True))
            for index, size in enumerate(sizes)
        )
        for place in product(*(range(size) for size, _ in groups[2:]))
    )
    return Geometry(graph, rows, batches, tuple(ports), launches)


def _view(graph: Graph, port: Port, arguments: Mapping[int, Laid], outputs: Sequence[Laid]) -> Strided:
    """The port as (..., rows, columns), with at least those two axes."""
    offset, shape, strides = Strided(0, (), ())
    if isinstance(port, Operand | Weight):
        argument = arguments[port.argument.index]
        offset, shape, strides = port.view.locate(argument.shape, argument.strides)
    elif isinstance(port, Output):
        array = outputs[graph.outputs.index(port)]
        shape, strides = array.shape, array.strides
        if port.transposed:
            shape, strides = swap_last(shape), swap_last(strides)
    missing = max(0, 2 - len(shape))
    return Strided(offset, (1,) * missing + shape, (0,) * missing + strides)
