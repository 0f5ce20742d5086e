"""A program: the outputs, and through them all the nodes that they need.

The tracer's graph has a Dim for each size that the function did not read. transforms/lower.py turns it into the form
that kernels take, in which only rows and batches are still Dims.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gemmweave.ir.dtypes import UINT8, DType
from gemmweave.ir.nodes import Argument, Contract, Load, Monoid, Node, OuterSum, Over, Reduce, Scalar, Weight, ancestors
from gemmweave.ir.ops import Op
from gemmweave.ir.routing import Gathered, GroupLoad, GroupOuterSum, Routed
from gemmweave.ir.scaling import BLOCK, BlockScales, Quantized, Rescaled, ScaledContract
from gemmweave.ir.shapes import ArgumentAxis, Dim, Shapes, SymbolicShape, broadcast
from gemmweave.ir.shaping import Counts


@dataclass(frozen=True, eq=False, repr=False)
class Output:
    """An array that the program returns. The properties describe it in a lowered graph."""

    value: Node
    dtype: DType  # which the value is rounded to
    transposed: bool = False  # the array has the value's rows as its columns
    order: str = "row"  # of the array that a call allocates
    name: str = ""  # where its place among the outputs does not say it
    mainloop: Contract | None = None  # for an operand's sum along K: the contraction that has its tiles at hand
    merged: Counts | None = None  # where the array has other axes than the value: the counts of that Merge

    @property
    def over(self) -> Over | None:
        """What the output is reduced along, if anything. Each tile of its kernel then leaves a partial result."""
        if isinstance(self.value, OuterSum):
            return Over.LEADING
        return self.value.over if isinstance(self.value, Reduce) else None

    @property
    def monoid(self) -> Monoid | None:
        return self.value.monoid if isinstance(self.value, Reduce) else None

    @property
    def source(self) -> Node:
        """The value before it is reduced or quantised."""
        return self.value.value if isinstance(self.value, Reduce | Quantized) else self.value

    @property
    def anchor(self) -> Node:
        """The node whose kernel writes the output."""
        return self.mainloop or self.source

    @property
    def is_outer_sum(self) -> bool:
        return isinstance(self.value, OuterSum)

    @property
    def sides(self) -> tuple[Node, ...]:
        """An outer sum's two operands. Any other output has none."""
        return (self.value.left, self.value.right) if isinstance(self.value, OuterSum) else ()

    @property
    def leading(self) -> SymbolicShape:
        """The (..., M) of what the output is made from."""
        sources = self.value.inputs if isinstance(self.value, Routed) else self.sides or [self.anchor]
        return broadcast(*(each.shape[:-1] for each in sources))

    @property
    def height(self) -> int:
        """The rows of an outer sum, which are not the program's."""
        return self.sides[0].width

    @property
    def is_plain(self) -> bool:
        """Whether the output holds a number for each element: it is not reduced, a mask or the blocks' scales."""
        return self.over is None and self.dtype is not UINT8 and not isinstance(self.value, BlockScales)

    @property
    def is_quantized(self) -> bool:
        """Whether it holds codes or scales, which a kernel makes from whole blocks of the source."""
        return isinstance(self.value, Quantized)

    @property
    def has_rows(self) -> bool:
        """Whether the output has an element for each of the program's rows."""
        return self.over in (None, Over.COLS) and not isinstance(self.source, Weight)

    @property
    def has_columns(self) -> bool:
        """Whether the output has an element for each of the anchor's columns."""
        return self.over in (None, Over.ROWS, Over.LEADING) or isinstance(self.source, Weight)

    @property
    def cols(self) -> int:
        """The elements of the array that one row takes."""
        if isinstance(self.value, BlockScales):
            return self.value.width
        return self.dtype.elements_for(self.anchor.width) if self.has_columns else 1


Port = Load | Scalar | Output  # whatever a call binds to memory or to a number


def group_count(port: Port) -> int:
    """How many matrices the port has if it has one for each group, and else 0."""
    if isinstance(port, Output) and isinstance(port.value, GroupOuterSum):
        return port.value.ends.width
    return port.lookups[0].width if isinstance(port, GroupLoad) else 0


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    name: str
    outputs: tuple[Output, ...]
    returns_tuple: bool = True
    inspected: tuple[Argument, ...] = ()  # those whose shape the function read, and may never load
    # The slots of arrays that nobody reads after the call, which has new outputs. Intermediates may lie in both.
    spent: frozenset[int] = frozenset()

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """Every node, each after its inputs."""
        return ancestors(root for output in self.outputs for root in (output.anchor, output.value))

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        own = [node for node in self.nodes if isinstance(node, Load)]
        return tuple(dict.fromkeys((*own, *(each for load in own for each in load.lookups))))

    @cached_property
    def ends(self) -> tuple[Load, ...]:
        """In a lowered graph, the ends of the groups that its rows lie in."""
        found = [load.lookups[0] for load in self.loads if isinstance(load, GroupLoad)]
        summed = (y.value.ends for y in self.outputs if isinstance(y.value, GroupOuterSum))
        return tuple(dict.fromkeys(each for each in (*found, *summed) if isinstance(each, Load)))

    @cached_property
    def is_routed(self) -> bool:
        """Whether a lowered graph sorts, gathers or groups rows. A row's place among all rows then matters."""
        return bool(self.ends) or any(isinstance(node, Gathered | Routed) for node in self.nodes)

    @cached_property
    def has_tall_blocks(self) -> bool:
        """Whether each 128 of a lowered graph's rows share their scales. A row's place in its matrix then matters."""
        heights = [node.block_rows for node in self.nodes if isinstance(node, Rescaled)]
        return BLOCK in (*heights, *(node.block_rows[0] for node in self.nodes if isinstance(node, ScaledContract)))

    @cached_property
    def scalars(self) -> tuple[Scalar, ...]:
        return tuple(node for node in self.nodes if isinstance(node, Scalar))

    @cached_property
    def slots_read(self) -> frozenset[int]:
        """The indices of the arguments that it reads, arrays and numbers alike."""
        return frozenset(each.index for each in self.arguments) | {each.index for each in self.scalars}

    @cached_property
    def matmuls(self) -> tuple[Contract, ...]:
        return tuple(node for node in self.nodes if isinstance(node, Contract))

    @cached_property
    def outer_sums(self) -> tuple[Output, ...]:
        return tuple(output for output in self.outputs if output.is_outer_sum)

    @cached_property
    def factors(self) -> tuple[Node, ...]:
        """The values with rows that tensor cores read: left operands, and both operands of each outer sum."""
        summed = (each for output in self.outer_sums for each in output.sides)
        return tuple(dict.fromkeys((*(matmul.left for matmul in self.matmuls), *summed)))

    @cached_property
    def ports(self) -> tuple[Port, ...]:
        return *self.loads, *self.scalars, *self.outputs

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        """The arrays that the graph depends on."""
        inverses = (load.inverse for load in self.loads if isinstance(load, Gathered))
        return tuple(dict.fromkeys((*(load.argument for load in self.loads), *inverses, *self.inspected)))

    @cached_property
    def row_axes(self) -> Mapping[Argument, int]:
        """The axis that is M, in each argument that has one. Empty if the program fixes M."""
        with_rows = (load for load in self.loads if load.by_row and not load.lookups)
        axes = {load.argument: load.view.axes[-2].source or 0 for load in with_rows}
        return axes if all(isinstance(argument.shape[axis], Dim) for argument, axis in axes.items()) else {}

    @cached_property
    def free_axes(self) -> tuple[ArgumentAxis, ...]:
        """The axes of the arguments that it loads whose sizes are known only at run time."""
        loaded = dict.fromkeys(load.argument for load in self.loads)
        sizes = ((each.index, axis, size) for each in loaded for axis, size in enumerate(each.shape))
        return tuple((index, axis) for index, axis, size in sizes if isinstance(size, Dim))

    @cached_property
    def derived(self) -> dict[object, Any]:
        """What later stages have worked out from the graph. It is kept here, so that it is freed with the graph."""
        return {}

    def name_of(self, output: Output) -> str:
        return output.name or (f"y{self.outputs.index(output)}" if len(self.outputs) > 1 else "y")

    def accepts(self, shapes: Shapes) -> bool:
        """Whether arrays of these shapes have each size that the graph fixes. Their ranks must agree."""
        return all(each.accepts(shapes[each.index]) for each in self.arguments)


def fingerprint(graph: Graph) -> str:
    """A name for the graph's content.

    It is equal, in any process, for graphs that compute the same from the same arguments, whatever their names.
    """
    places = {node: place for place, node in enumerate(dict.fromkeys((*graph.nodes, *graph.loads)))}

    def content(member: Any) -> Any:
        if isinstance(member, Node):
            return "node", places[member]
        if isinstance(member, Argument):
            return member.index, member.dtype, member.shape
        if isinstance(member, Op):
            return member.name, member.cpp
        if isinstance(member, dict):
            return [content(value) for name, value in member.items() if name != "name"]
        return tuple(map(content, member)) if type(member) is tuple else member

    nodes = [(type(node).__name__, content(node.members)) for node in places]
    outputs = [content(vars(output)) for output in graph.outputs]
    return hashlib.sha256(repr((nodes, outputs, content(graph.inspected), graph.returns_tuple)).encode()).hexdigest()
