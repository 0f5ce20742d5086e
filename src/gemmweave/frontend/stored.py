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
from gemmweave.ir.dtypes import INT32, INTEGERS, as_dtype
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
from gemmweave.ir.routing import (
    MOST_CHOICES,
    MOST_EXPERTS,
    Combine,
    Dispatch,
    GroupMatrix,
    GroupOuterSum,
    GroupRow,
    Part,
    Routed,
)
from gemmweave.ir.scaling import BLOCK, BlockCodes, BlockScales, Dequantized, Divided, Rescaled
from gemmweave.ir.shapes import Dim, SymbolicShape
from gemmweave.ir.shaping import Concat, Merge, Viewed
from gemmweave.ir.views import Axis, View
from gemmweave.transforms import marks

_ROWS = [*vars(ops).values(), *vars(nodes).values(), *vars(marks).values(), *vars(composites).values()]
# With the number of operands, since a difference and a negation share their symbol.
OPS = {(row.name, len(inspect.signature(row.numpy).parameters)): row for row in _ROWS if isinstance(row, ops.Op)}
MONOIDS = {row.name: row for row in _ROWS if isinstance(row, nodes.Monoid)}
COMPOSITES = {row.name: row for row in (*_ROWS, *composites.SCALES.values()) if isinstance(row, CompositeOp)}


_KINDS = {
    Transpose: "transpose",
    OuterSum: "outer_sum",
    Concat: "concat",
    Dispatch: "dispatch",
    Combine: "combine",
    GroupRow: "group",
    GroupMatrix: "group",
    GroupOuterSum: "outer_sum",
}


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
        case Routed():
            return ["route", node.experts, node.part.value]
        case BlockScales():
            return ["scales", node.power_of_two, node.largest]
        case BlockCodes():
            return ["codes", node.power_of_two, node.dtype.name]
        case Rescaled():
            return ["dequantize" if isinstance(node, Dequantized) else "divide", node.block_rows]
    return [_KINDS[type(node)]]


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
        case _ if other := _routing(row, inputs) or _scaling(row, inputs):
            return other
    raise ValueError(f"{row!r} on {len(inputs)} values is no operation of gemmweave's")


def _routing(row: Any, inputs: Sequence[Node]) -> Node | None:
    """Kernels check what they look up, but count on the types and sizes."""

    def is_counted(node: Node, rank: int, most: int) -> bool:
        size = node.shape[-1] if len(node.shape) == rank else None
        return node.dtype in INTEGERS and isinstance(size, int) and 0 < size <= most

    def are_ends(node: Node) -> bool:
        return is_counted(node, 1, MOST_EXPERTS) and node.dtype is INT32

    def is_route(table: Node, tokens: Node, places: Node) -> bool:
        are_indices = is_counted(tokens, 2, 1) and is_counted(places, 2, MOST_CHOICES)
        return are_indices and tokens.dtype is places.dtype is INT32 and len(table.shape) == 2

    match row, inputs:
        case ["route", int(experts), str(part)], [ids] if is_counted(ids, 2, MOST_CHOICES):
            return Routed(ids, experts, Part(part)) if 0 < experts <= MOST_EXPERTS else None
        case ["dispatch"], [table, tokens, places] if is_route(table, tokens, places):
            return Dispatch(table, tokens, places)
        case ["combine"], [table, tokens, places, weights] if is_route(table, tokens, places):
            is_weighted = len(weights.shape) == 2 and weights.shape[1] == places.shape[1]
            return Combine(table, tokens, places, weights) if is_weighted or weights is Constant(1.0) else None
        case ["group"], [table, ends] if are_ends(ends) and table.shape[0] == ends.width:
            return {2: GroupRow, 3: GroupMatrix}[len(table.shape)](table, ends)
        case ["outer_sum"], [left, right, ends] if are_ends(ends):
            return GroupOuterSum(left, right, ends) if len(left.shape) == len(right.shape) == 2 else None
    return None


def _scaling(row: Any, inputs: Sequence[Node]) -> Node | None:
    """Each call checks the scales' shape against that of their values."""
    if not all(each.shape and isinstance(each.shape[-1], int) for each in inputs):
        return None
    match row, inputs:
        case ["scales", bool(power_of_two), int(largest)], [value] if 0 < largest < 1 << 24:
            return BlockScales(value, power_of_two, largest)
        case ["codes", bool(power_of_two), "e4m3" | "e5m2" as dtype], [value]:
            return BlockCodes(value, power_of_two, as_dtype(dtype))
        case ["dequantize" | "divide" as kind, int(rows)], [values, scales] if rows in (1, BLOCK):
            has_rows = all(len(each.shape) > 1 and isinstance(each.shape[-2], int) for each in inputs)
            return (
                (Divided if kind == "divide" else Dequantized)(values, scales, rows) if rows == 1 or has_rows else None
            )
    return None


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
