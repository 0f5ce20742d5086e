"""A traced graph as plain lists and numbers, in the format of docs/pytorch.md.

Reading builds nodes only from gemmweave's own tables, so a file can name an operation but never bring its code.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from gemmweave.frontend.reductions import LARGEST_K
from gemmweave.frontend.signature import MOST_ARGUMENTS
from gemmweave.ir import composites, nodes, ops
from gemmweave.ir.composites import Composite, CompositeOp
from gemmweave.ir.dtypes import as_dtype
from gemmweave.ir.graph import Graph, Output
from gemmweave.ir.nodes import (
    Apply,
    Argument,
    Cast,
    Constant,
    Contract,
    Iota,
    Literal,
    Load,
    Node,
    OuterSum,
    Over,
    Reduce,
    Scalar,
    Transpose,
)
from gemmweave.ir.shapes import Dim, SymbolicShape
from gemmweave.ir.shaping import Concat, Merge, Viewed
from gemmweave.ir.views import Axis, View
from gemmweave.transforms import marks

_ROWS = [*vars(ops).values(), *vars(nodes).values(), *vars(marks).values(), *vars(composites).values()]
# With the number of operands, since a difference and a negation share their symbol.
OPS = {(row.name, len(inspect.signature(row.numpy).parameters)): row for row in _ROWS if isinstance(row, ops.Op)}
MONOIDS = {row.name: row for row in _ROWS if isinstance(row, nodes.Monoid)}
COMPOSITES = {row.name: row for row in (*_ROWS, *composites.SCALES.values()) if isinstance(row, CompositeOp)}


def write_graph(graph: Graph) -> dict[str, Any]:
    """The graph must not be lowered."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    return {
        "name": graph.name,
        "arguments": [
            [each.index, each.name, each.dtype.name, [None if isinstance(size, Dim) else size for size in each.shape]]
            for each in graph.arguments
        ],
        "nodes": [[*_written(node), [places[each] for each in node.inputs]] for node in graph.nodes],
        "outputs": [[places[each.value], each.name, each.dtype.name, each.order] for each in graph.outputs],
    }


def _written(node: Node) -> list[Any]:
    """The node's kind, and what it has beside its inputs."""
    match node:
        case Constant():
            return ["constant", repr(node.value)]  # JSON has no number for NaN or infinity
        case Iota():
            return ["iota", node.count]
        case Literal():
            return ["literal", node.data.hex()]
        case Scalar():
            return ["scalar", node.index, node.name]
        case Load():
            return ["load", node.argument.index, _written_view(node.view), node.bits]
        case Apply():
            return ["apply", node.op.name]
        case Composite():
            return ["composite", node.op.name]
        case Cast():
            return ["cast", node.dtype.name]
        case Reduce():
            return ["reduce", node.monoid.name, node.over.name.lower(), node.keeps_axis]
        case Contract():
            return ["contract", node.over.name.lower()]
        case Viewed():
            return ["view", _written_view(node.view)]
        case Merge():
            return ["merge", node.counts]
    return [{Transpose: "transpose", OuterSum: "outer_sum", Concat: "concat"}[type(node)]]


def _written_view(view: View) -> list[Any]:
    axes = [[source] if span is None else [source, span.start, span.stop, span.step] for source, span in view.axes]
    return [axes, view.fixed]


def read_graph(stored: Mapping[str, Any]) -> Graph:
    """Raises a ValueError, a TypeError or a LookupError for anything but a graph."""
    arguments = {each.index: each for each in map(_argument, stored["arguments"])}
    made: list[Node] = []
    for *row, inputs in stored["nodes"]:
        made.append(_node(row, [made[place] for place in inputs], arguments))
    outputs = tuple(_output(row, made) for row in stored["outputs"])
    if not (outputs and arguments):
        raise ValueError("it has no output, or takes no array")
    return Graph(str(stored["name"]), outputs, inspected=tuple(arguments.values()))


def _argument(row: Any) -> Argument:
    match row:
        case [int(slot), str(name), str(dtype), list(sizes)] if 0 <= slot < MOST_ARGUMENTS:
            shape = (Dim.of(slot, axis) if size is None else _count(size) for axis, size in enumerate(sizes))
            return Argument(slot, name, as_dtype(dtype), tuple(shape))
    raise ValueError(f"{row!r} is no argument")


def _output(row: Any, made: Sequence[Node]) -> Output:
    match row:
        case [int(place), str(name), str(dtype), "row" | "col" as order]:
            return Output(made[place], as_dtype(dtype), order=order, name=name)
    raise ValueError(f"{row!r} is no output")


def _node(row: Any, inputs: Sequence[Node], arguments: Mapping[int, Argument]) -> Node:
    match row, inputs:
        case ["constant", str(value)], []:
            return Constant(float(value))
        case ["iota", count], []:
            return Iota(_count(count))
        case ["literal", str(data)], []:
            return Literal(bytes.fromhex(data))
        case ["scalar", int(slot), str(name)], [] if 0 <= slot < MOST_ARGUMENTS and slot not in arguments:
            return Scalar(slot, name)
        case ["load", slot, view, bits], []:
            return Load(arguments[slot], _view(view, arguments[slot].shape), None if bits is None else _count(bits))
        case ["apply", str(name)], _ if (name, len(inputs)) in OPS:
            return Apply(OPS[name, len(inputs)], tuple(inputs))
        case ["composite", str(name)], _ if op := _composite(name, len(inputs)):
            return Composite(op, tuple(inputs))
        case ["cast", str(dtype)], [value]:
            return Cast(value, as_dtype(dtype))
        case ["reduce", str(monoid), str(over), bool(keeps_axis)], [value]:
            return Reduce(value, MONOIDS[monoid], Over[over.upper()], keeps_axis)
        case ["contract", "rows" | "cols" as over], [left, right]:
            return Contract(left, right, Over[over.upper()])
        case ["view", view], [value]:
            return Viewed(value, _view(view, value.shape))
        case ["merge", list(counts)], [value] if sum(counts) == len(value.shape) or not counts:
            return Merge(value, tuple(map(_count, counts)))
        case ["transpose"], [value]:
            return Transpose(value)
        case ["outer_sum"], [left, right]:
            return OuterSum(left, right)
        case ["concat"], [_, *_] if all(isinstance(each.shape[-1], int) for each in inputs):
            return Concat(tuple(inputs))
    raise ValueError(f"{row!r} on {len(inputs)} values is no operation of gemmweave's")


def _composite(name: str, operand_count: int) -> CompositeOp | None:
    op, largest = COMPOSITES.get(name), re.fullmatch(r"top(\d+)_(id|value)s", name)
    if largest and 0 < int(largest[1]) <= LARGEST_K:
        op = composites.largest(int(largest[1]), ids=largest[2] == "id")
    if op is None:
        return None
    parameters = inspect.signature(op.expansion).parameters.values()
    return op if operand_count == sum(each.kind is not each.KEYWORD_ONLY for each in parameters) else None


def _view(row: Any, shape: SymbolicShape) -> View:
    """No kernel checks its addresses, so a view must stay within the array."""
    axes, fixed = row
    view = View(
        tuple(
            Axis(None if source is None else _count(source), range(*span) if span else None) for source, *span in axes
        ),
        tuple((_count(source), _count(index)) for source, index in fixed),
    )
    taken: dict[int, list[range | None]] = defaultdict(list)
    for source, span in (*view.axes, *((source, range(index, index + 1)) for source, index in view.fixed)):
        if source is not None:
            taken[source].append(span)
    is_inside = all(source < len(shape) and _fits(spans, shape[source]) for source, spans in taken.items())
    if 0 not in view.shape(shape) and not (is_inside and len(taken) == len(shape)):
        raise ValueError(f"the view {row!r} reaches outside its array")
    return view


def _fits(spans: Sequence[range | None], size: int | Dim) -> bool:
    """The indices of the parts of a split axis add up."""
    if isinstance(size, Dim):
        return list(spans) == [None]
    ends = [sorted((span[0], span[-1])) if span else (0, size - 1) for span in spans]
    return sum(low for low, _ in ends) >= 0 and sum(high for _, high in ends) < size


def _count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is no size or index")
    return value
