"""A program's arguments as a C struct, and each port as C++ expressions in its members.

The expressions come from the code that locates a real call's ports, run on symbols. A run-time size is its name, such
as "m", and a stride is an expression, such as `a.x.strides[0]`. So the offset of `x[2:]` comes out as the text
`2 * a.x.strides[0]`.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, zip_longest
from typing import Any, NamedTuple, cast

from gemmweave.errors import UnsupportedError
from gemmweave.export.program import reduction_name
from gemmweave.export.subject import Subject
from gemmweave.ir.dtypes import DType
from gemmweave.ir.graph import Graph, Output, Port, group_count
from gemmweave.ir.nodes import Argument, Load, Over, Reduce, Scalar, Weight
from gemmweave.ir.routing import Routed
from gemmweave.ir.shapes import Dim
from gemmweave.ir.views import Strided, View
from gemmweave.kernels.codegen.names import Names, comment, identifier
from gemmweave.partition.steps import may_overwrite
from gemmweave.runtime.geometry import has_own_rows, keeps_rows, output_shapes, port_view, shared_axes, stride_along
from gemmweave.tune.data import Blank

MAX_RANK = 8  # Extents in arrays.hpp

Size = int | str  # fixed, or the name of a run-time one


class Array(NamedTuple):
    """An array among the struct's members."""

    name: str
    dtype: DType
    shape: tuple[Size, ...]
    strides: Sequence[str]  # its default ones
    output: bool = False
    depth: str = ""  # the K of a weight
    may_lie_on: Sequence[int] = ()  # the inputs that it may overwrite in place, counted from 1
    experts: int = 0  # that its ids choose among
    are_ends: bool = False

    @property
    def extents(self) -> list[str]:
        return list(map(_member, self.shape))

    @property
    def bytes(self) -> str:
        """The size of a packed array."""
        return " * ".join([f"size_t({self.dtype.size})", *self.extents])

    @property
    def row_axis(self) -> int:
        return self.shape.index("m") if "m" in self.shape else -1

    @property
    def symbolic(self) -> Any:
        """The array as a Strided of symbols."""
        strides = tuple(_Expression(f"a.{self.name}.strides[{axis}]") for axis in range(len(self.shape)))
        return Strided(0, cast(Any, self.shape), cast(Any, strides))


class PortText(NamedTuple):
    label: str
    code: str


class PhaseText(NamedTuple):
    leading: Sequence[str]
    ports: Sequence[PortText]
    keeps_rows: bool


class Interface:
    def __init__(self, subject: Subject, prefix: str) -> None:
        self._subject, self._graph, self._names = subject, subject.graph, Names()
        graph, blanks = subject.graph, [each for each in (*subject.values, *subject.outs) if isinstance(each, Blank)]
        self.rank = max(len(each.shape) for each in blanks)
        if self.rank > MAX_RANK:
            raise UnsupportedError(f"{graph.name} has an array of {self.rank} axes, and an export takes {MAX_RANK}")
        self._arguments = sorted({load.argument for load in graph.loads}, key=lambda each: each.index)
        self._run_time = self._run_time_axes()

        used = {name: self._arguments_size(place) for place, name in self._run_time.items()}
        self.sizes = {name: used[name] for name in ("m", "k", *map(_size_name, range(1, MAX_RANK))) if name in used}
        for name in (
            "m",
            "k",
            "batch",
            *self.sizes,
            "int64_t",
            "temporary_bytes",
            f"{prefix}_input",
            f"{prefix}_output",
        ):
            self._names.give(name, name)

        scalars = sorted(graph.scalars, key=lambda each: each.index)
        given = {each.index: each.name for each in self._arguments} | {each.index: each.name for each in scalars}
        self.origins: dict[str, str] = {}  # of the members that could not keep their argument's name
        for index, name in sorted(given.items(), key=lambda each: identifier(each[1]) != each[1]):
            if (member := self._names.give(index, name)) != name:
                self.origins[member] = f"Argument {index + 1}, {comment(name).removeprefix('// ')}"
        self.scalars = {self._names[each.index]: subject.values[each.index] for each in scalars}
        self._inputs = {each.index: self._input(each) for each in self._arguments}
        self.phases, self.temporaries = list[PhaseText](), list[Array]()
        outputs = list(self._outputs())
        self.arrays = [*self._inputs.values(), *outputs]
        self.phases = self.phases or [self._phase(graph, self._inputs, outputs)]

    @cached_property
    def _leading(self) -> tuple[Any, ...]:
        return _leading_sizes(
            self._graph, _views(self._graph, dict(enumerate(self._subject.values)), self._subject.outs)
        )

    @property
    def usual(self) -> dict[str, int]:
        """The sample's M, K0 and Batch."""
        m, batch = [*self._leading, 1][:2]
        return {"m": max(m, 1), "k": self._graph.factors[0].width, "batch": 1 if self._subject.config else batch}

    def member_for(self, index: int) -> str:
        """The member that stands for the argument at this place."""
        return self._names[index]

    def _run_time_axes(self) -> dict[tuple[Argument, int], str]:
        """The name of each axis of an argument that the C API takes at run time.

        Each leading axis of the program is such a size, unless a load fixes it, or one argument's axis serves as two
        of them. An axis that was broadcast when the program was compiled stays 1.
        """
        places, fixed = defaultdict[tuple[Argument, int], set[int]](set), set[int]()
        for load in self._graph.loads:
            for back, (source, _) in enumerate(reversed(() if load.lookups else load.view.axes[:-1])):
                if source is None or (isinstance(load, Weight) and back == 0):
                    continue
                size = load.shape[-2 - back]
                if not isinstance(size, Dim):
                    fixed |= {back} if size != 1 else set()
                elif self._arguments_size((load.argument, source)) == self._leading[back]:
                    places[load.argument, source].add(back)
        fixed = fixed.union(*(backs for backs in places.values() if len(backs) > 1))
        names = {place: _size_name(min(backs)) for place, backs in places.items() if not backs & fixed}
        return names | {(load.argument, load.view.axes[-1].source or 0): "k" for load in self._subject.deep_loads}

    def _arguments_size(self, place: tuple[Argument, int]) -> int:
        return int(self._subject.values[place[0].index].shape[place[1]])

    def _input(self, argument: Argument) -> Array:
        blank = self._subject.values[argument.index]
        shape = tuple(self._run_time.get((argument, axis), size) for axis, size in enumerate(blank.shape))
        graphs = [each.subject.graph for each in self._subject.phases] or [self._graph]
        loads = [each for graph in graphs for each in graph.loads if each.argument.index == argument.index]
        weights = (each for each in loads if isinstance(each, Weight))
        depth = next(("a.k" if each in self._subject.deep_loads else str(each.width or 1) for each in weights), "")
        array = Array(self._names[argument.index], argument.dtype, shape, default_strides(blank, shape), depth=depth)
        routes = (node for graph in graphs for node in graph.nodes if isinstance(node, Routed) and node.ids in loads)
        are_ends = any(each in graph.ends for graph in graphs for each in loads)
        return array._replace(experts=next((each.experts for each in routes), 0), are_ends=are_ends)

    def _outputs(self) -> Iterator[Array]:
        graph = self._graph
        shapes = output_shapes(graph, {at: each.symbolic.shape for at, each in self._inputs.items()}, broadcast)
        for output, blank, shape in zip(graph.outputs, self._subject.outs, shapes, strict=True):
            under = [
                place
                for place, argument in enumerate(self._arguments, 1)
                if (self._inputs[argument.index].shape, argument.dtype.size) == (shape, output.dtype.size)
                and all(self._may_overwrite(output, load) for load in graph.loads if load.argument == argument)
            ]
            name, strides = self._names.give(output, graph.name_of(output)), default_strides(blank, shape)
            yield Array(name, output.dtype, shape, strides, output=True, may_lie_on=under[:MAX_RANK])

    def _may_overwrite(self, output: Output, load: Load) -> bool:
        whole = View.whole(len(load.argument.shape))
        alike = load.view == (whole.transposed() if output.transposed else whole)
        return alike and may_overwrite(self._graph, output, load)

    def _phase(self, graph: Graph, arguments: Mapping[int, Array], outputs: Sequence[Array]) -> PhaseText:
        views = _views(graph, {at: each.symbolic for at, each in arguments.items()}, [y.symbolic for y in outputs])
        leading, names = (
            _leading_sizes(graph, views),
            {y: each.name for y, each in zip(graph.outputs, outputs, strict=True)},
        )
        ports = [self._port(port, view, len(leading), names) for port, view in zip(graph.ports, views, strict=True)]
        return PhaseText(list(map(_member, leading)), ports, keeps_rows(graph))

    def _port(self, port: Port, view: Strided, axes: int, names: Mapping[Output, str]) -> PortText:
        if isinstance(port, Scalar):
            return PortText(self._names[port.index], f"Port::of(a.{self._names[port.index]})")
        if isinstance(port, Output):
            name = label = names[port]
            kind = "total" if port.over is Over.LEADING else "route" if isinstance(port.value, Routed) else "output"
            if isinstance(port.value, Reduce) and port.over is not Over.LEADING:
                kind = reduction_name(port.value)
        else:
            name, label = self._names[port.argument.index], comment(port.label).removeprefix("// ")
            kind = (
                "by_group"
                if group_count(port)
                else "table"
                if port.lookups
                else "weight"
                if isinstance(port, Weight)
                else "operand"
            )
        leading = [stride_along(view, -2 - back) for back in range(axes)]
        matrix = [view.shape[-1], stride_along(view, -1)]
        if has_own_rows(port) or kind == "total":
            matrix, leading[0] = [*matrix, view.shape[-2], leading[0]], 0
        if kind in ("by_group", "table"):
            matrix, leading = [*matrix, stride_along(view, -3) if kind == "by_group" else view.shape[0]], [0]
        where = f"a.{name}.data, {view.offset}, {{{_listed(leading)}}}, {_listed(matrix)}"
        return PortText(label, f"Port::of(Port::{kind}, Type::{port.dtype}, {where})")


def _views(graph: Graph, arguments: Any, outs: Sequence[Any]) -> list[Strided]:
    def view(port: Port) -> Strided:
        if not isinstance(port, Output) or port.merged is None:
            return port_view(graph, port, arguments, outs)
        # Undoing a merge takes real sizes. An export's only add axes of 1, so those are dropped here.
        out, unmerged = outs[graph.outputs.index(port)], replace(port, merged=None)
        squeezed = Strided(0, tuple(compress(out.shape, port.merged)), tuple(compress(out.strides, port.merged)))
        return port_view(replace(graph, outputs=(unmerged,)), unmerged, arguments, [squeezed])

    return list(map(view, graph.ports))


def _leading_sizes(graph: Graph, views: Sequence[Strided]) -> tuple[Any, ...]:
    """The program's (..., M), innermost first."""
    return broadcast(*(shared_axes(port, view.shape) for port, view in zip(graph.ports, views, strict=True)))[::-1]


@dataclass(frozen=True)
class _Expression:
    """A C expression that takes the place of a stride in the usual arithmetic on views."""

    text: str

    def __str__(self) -> str:
        return self.text

    def __mul__(self, factor: int) -> "_Expression | int":
        return self if factor == 1 else _Expression(f"{factor} * {self}") if factor else 0

    def __add__(self, other: "_Expression | int") -> "_Expression":
        return _Expression(f"{self} + {other}") if other else self

    __radd__ = __add__


def broadcast(*shapes: Sequence[Any]) -> tuple[Any, ...]:
    """NumPy's rule, for shapes that are known to agree and whose sizes may be names."""
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)[::-1]


def _size_name(back: int) -> str:
    """The name of the leading axis that is `back` axes outside the rows."""
    return ("m", "batch")[back] if back < 2 else f"batch{back}"


def _member(size: Size) -> str:
    return f"a.{size}" if isinstance(size, str) else str(size)


def _listed(sizes: Sequence[Size]) -> str:
    return ", ".join(map(_member, sizes))


def default_strides(blank: Blank, shape: Sequence[Size]) -> list[str]:
    """Expressions for strides in the order that the compiled array has, and with its padding.

    The axes are visited from the innermost out. An array of (m, 32) in column order, with 8 elements of padding after
    each column, gets the strides `1` and `(m + 8)`.
    """
    strides, inside = ["0"] * len(shape), 1
    factor, names = 1, list[str]()  # the extent of the axes inside is their product
    order = sorted(range(len(shape)), key=lambda axis: (abs(blank.strides[axis]), blank.shape[axis] > 1, -axis))
    for axis in order:
        step, size = abs(blank.strides[axis]), shape[axis]
        if not step:
            continue
        padding = max(step - inside, 0) if blank.shape[axis] > 1 else 0
        if padding and names:
            factor, names = 1, [f"({_product(factor, names)} + {padding})"]
        else:
            factor += padding
        strides[axis] = _product(factor, names)
        factor, names = (factor, [*names, size]) if isinstance(size, str) else (factor * size, names)
        inside = (inside + padding) * max(blank.shape[axis], 1)
    return strides


def _product(factor: int, names: Sequence[str]) -> str:
    return " * ".join(names if names and factor == 1 else [*names, str(factor)])
