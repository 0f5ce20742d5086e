"""A program's arguments as a C struct, and each port as C++ expressions in its members.

The expressions come from the code that locates a real call's ports, run on symbols. A run-time size is its name, such
as "m", and a stride is an expression, such as `a.x.strides[0]`. So the offset of `x[2:]` comes out as the text
`2 * a.x.strides[0]`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple, cast

from gemmweave.errors import UnsupportedError
from gemmweave.export.program import reduction_name
from gemmweave.export.subject import Subject
from gemmweave.ir.dtypes import DType
from gemmweave.ir.graph import Output, Port
from gemmweave.ir.nodes import Argument, Load, Over, Reduce, Scalar, Weight
from gemmweave.ir.shapes import Dim
from gemmweave.ir.views import Strided, View
from gemmweave.kernels.codegen.names import Names, comment, identifier
from gemmweave.partition.steps import may_overwrite
from gemmweave.runtime.geometry import has_own_rows, output_shapes, port_view, stride_along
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

    @property
    def extents(self) -> list[str]:
        return list(map(_member, self.shape))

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


class Interface:
    def __init__(self, subject: Subject, prefix: str) -> None:
        self._subject, self._graph, self._names = subject, subject.graph, Names()
        graph, blanks = subject.graph, [each for each in (*subject.values, *subject.outs) if isinstance(each, Blank)]
        self.rank = max(len(each.shape) for each in blanks)
        if self.rank > MAX_RANK:
            raise UnsupportedError(f"{graph.name} has an array of {self.rank} axes, and an export takes {MAX_RANK}")
        self._arguments = sorted({load.argument for load in graph.loads}, key=lambda each: each.index)
        self._leading = self._leading_sizes(self._views(dict(enumerate(subject.values)), subject.outs))
        self._run_time = self._run_time_axes()

        used = {name: self._arguments_size(place) for place, name in self._run_time.items()}
        self.sizes = {name: used[name] for name in ("m", "k", *map(_size_name, range(1, MAX_RANK))) if name in used}
        for name in ("m", "k", "batch", *self.sizes, "int64_t", f"{prefix}_input", f"{prefix}_output"):
            self._names.give(name, name)

        scalars = sorted(graph.scalars, key=lambda each: each.index)
        given = {each.index: each.name for each in self._arguments} | {each.index: each.name for each in scalars}
        self.origins: dict[str, str] = {}  # of the members that could not keep their argument's name
        for index, name in sorted(given.items(), key=lambda each: identifier(each[1]) != each[1]):
            if (member := self._names.give(index, name)) != name:
                self.origins[member] = f"Argument {index + 1}, {comment(name).removeprefix('// ')}"
        self.scalars = {self._names[each.index]: subject.values[each.index] for each in scalars}
        self._inputs = {each.index: self._input(each) for each in self._arguments}
        outputs = list(self._outputs())
        self.arrays = [*self._inputs.values(), *outputs]

        views = self._views({at: each.symbolic for at, each in self._inputs.items()}, [y.symbolic for y in outputs])
        self.leading = list(map(_member, self._leading_sizes(views)))
        self.ports = list(map(self._port, graph.ports, views))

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
            for back, (source, _) in enumerate(reversed(load.view.axes[:-1])):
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
        weights = (each for each in self._graph.loads if isinstance(each, Weight) and each.argument == argument)
        depth = next(("a.k" if each in self._subject.deep_loads else str(each.width or 1) for each in weights), "")
        return Array(self._names[argument.index], argument.dtype, shape, _default_strides(blank, shape), depth=depth)

    def _outputs(self) -> Iterator[Array]:
        graph = self._graph
        shapes = output_shapes(graph, {at: each.symbolic.shape for at, each in self._inputs.items()}, _broadcast)
        for output, blank, shape in zip(graph.outputs, self._subject.outs, shapes, strict=True):
            under = [
                place
                for place, argument in enumerate(self._arguments, 1)
                if (self._inputs[argument.index].shape, argument.dtype.size) == (shape, output.dtype.size)
                and all(self._may_overwrite(output, load) for load in graph.loads if load.argument == argument)
            ]
            name, strides = self._names.give(output, graph.name_of(output)), _default_strides(blank, shape)
            yield Array(name, output.dtype, shape, strides, output=True, may_lie_on=under[:MAX_RANK])

    def _may_overwrite(self, output: Output, load: Load) -> bool:
        whole = View.whole(len(load.argument.shape))
        alike = load.view == (whole.transposed() if output.transposed else whole)
        return alike and may_overwrite(self._graph, output, load)

    def _views(self, arguments: Any, outs: Sequence[Any]) -> list[Strided]:
        return [port_view(self._graph, port, arguments, outs) for port in self._graph.ports]

    def _leading_sizes(self, views: Sequence[Strided]) -> tuple[Any, ...]:
        """The program's (..., M), innermost first. A weight's own rows are no part of it."""
        pairs = zip(self._graph.ports, views, strict=True)
        shapes = ((*view.shape[:-2], 1) if has_own_rows(port) else view.shape[:-1] for port, view in pairs)
        return _broadcast(*shapes)[::-1]

    def _port(self, port: Port, view: Strided) -> PortText:
        if isinstance(port, Scalar):
            return PortText(self._names[port.index], f"Port::of(a.{self._names[port.index]})")
        if isinstance(port, Output):
            name = label = self._names[port]
            kind = "total" if port.over is Over.LEADING else "output"
            if isinstance(port.value, Reduce) and port.over is not Over.LEADING:
                kind = reduction_name(port.value)
        else:
            name, label = self._names[port.argument.index], comment(port.label).removeprefix("// ")
            kind = "weight" if isinstance(port, Weight) else "operand"
        leading = [stride_along(view, -2 - back) for back in range(len(self.leading))]
        matrix = [view.shape[-1], stride_along(view, -1)]
        if kind in ("weight", "total"):  # its rows are its own, and not the program's
            matrix, leading[0] = [*matrix, view.shape[-2], leading[0]], 0
        where = f"a.{name}.data, {view.offset}, {{{_listed(leading)}}}, {_listed(matrix)}"
        return PortText(label, f"Port::of(Port::{kind}, Type::{port.dtype}, {where})")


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


def _broadcast(*shapes: Sequence[Any]) -> tuple[Any, ...]:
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


def _default_strides(blank: Blank, shape: Sequence[Size]) -> list[str]:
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
