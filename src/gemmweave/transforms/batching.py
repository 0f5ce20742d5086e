"""A graph for a batch of calls: some arguments, and all that is computed from them, get a leading axis."""

from collections.abc import Collection
from dataclasses import replace

from gemmweave.errors import UnsupportedError
from gemmweave.ir.composites import Composite
from gemmweave.ir.formula import formula
from gemmweave.ir.graph import Graph
from gemmweave.ir.nodes import Apply, Argument, Cast, Contract, Load, Node, Over, Reduce, Transpose
from gemmweave.ir.routing import Grouped
from gemmweave.ir.scaling import Quantized, Rescaled
from gemmweave.ir.shapes import Dim
from gemmweave.ir.shaping import Concat, Merge, Viewed
from gemmweave.ir.views import Axis, View
from gemmweave.transforms.rewrite import moved
from gemmweave.transforms.views import viewed


def batched(graph: Graph, slots: Collection[int]) -> Graph:
    """The arguments in these slots have the new axis. So has each output whose rank has grown."""
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        if isinstance(node, Load) and node.argument.index in slots:
            new[node] = Load(_with_batch(node.argument), node.view.behind_an_axis(), node.bits)
        elif all(new[each] is each for each in node.inputs):
            new[node] = node
        else:
            new[node] = _batched(node, [new[each] for each in node.inputs])
    inspected = tuple(_with_batch(each) if each.index in slots else each for each in graph.inspected)
    return replace(graph, outputs=tuple(moved(each, new) for each in graph.outputs), inspected=inspected)


def _batched(node: Node, inputs: list[Node]) -> Node:
    def aligned() -> Node:
        """Shapes broadcast from the right, so an input with fewer axes needs more behind its batch."""
        pairs = zip(node.inputs, inputs, strict=True)
        return node.with_inputs(old if new is old else _widened(new, len(node.shape) + 1) for old, new in pairs)

    match node:
        case _ if any(isinstance(each, Grouped) for each in node.inputs):
            pass
        case Apply() | Cast() | Transpose():
            return aligned()
        case Concat() if set(inputs).isdisjoint(node.inputs):
            return aligned()
        case Composite() if inputs[1:] == list(node.inputs[1:]):
            return aligned()
        case Rescaled() if set(inputs).isdisjoint(node.inputs):
            return node.with_inputs(inputs)
        case Reduce(over=Over.COLS | Over.ROWS) | Quantized():
            return node.with_inputs(inputs)
        case Contract() if len(node.left.shape) > 1:
            return aligned()
        case Contract() if inputs[1] is node.right:  # the batch of vectors becomes the rows
            return node.with_inputs(inputs)
        case Viewed():
            return Viewed(inputs[0], node.view.behind_an_axis())
        case Merge():
            return Merge(inputs[0], (1, *node.counts) if node.counts else (len(inputs[0].shape),))
    raise UnsupportedError(f"`{formula(node)}` has no form for a batch")


def _with_batch(argument: Argument) -> Argument:
    sizes = enumerate((None, *argument.shape))
    shape = tuple(size if isinstance(size, int) else Dim.of(argument.index, axis) for axis, size in sizes)
    return replace(argument, shape=shape)


def _widened(value: Node, rank: int) -> Node:
    batch, *others = View.whole(len(value.shape)).axes
    added = [Axis(None)] * (rank - len(value.shape))
    return viewed(value, View((batch, *added, *others))) if added else value
