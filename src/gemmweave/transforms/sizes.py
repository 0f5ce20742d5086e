"""Which run-time sizes of a graph are equal, where none of them is 1."""

from collections.abc import Hashable, Iterable

from gemmweave.ir.graph import Graph
from gemmweave.ir.nodes import Argument, Node, OuterSum
from gemmweave.ir.routing import Dispatch, Routed
from gemmweave.ir.shapes import Dim, Size, SymbolicShape


class EqualSizes:
    """Axes that broadcast together are equal, since none is 1. This sorts them into classes."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._classes: dict[Hashable, frozenset[Hashable]] = {}
        for node in nodes:
            self.tie(node.shape, node.shape)
            if isinstance(node, OuterSum):
                self.tie(node.left.shape[:-1], node.right.shape[:-1])

    def tie(self, first: SymbolicShape, second: SymbolicShape) -> None:
        """Notes that two shapes broadcast together."""
        for a, b in zip(reversed(first), reversed(second), strict=False):
            if isinstance(a, Dim) and isinstance(b, Dim):
                joined = frozenset().union(*(self._classes.get(axis, {axis}) for axis in _members(a) | _members(b)))
                self._classes |= dict.fromkeys(joined, joined)

    def holds(self, first: SymbolicShape, second: SymbolicShape) -> bool:
        """Whether two shapes are sure to be equal, but for leading sizes of 1."""
        rank = max(len(first), len(second))
        mine, theirs = ([1] * (rank - len(shape)) + list(map(self._class_of, shape)) for shape in (first, second))
        return mine == theirs

    def _class_of(self, size: Size) -> Hashable:
        if not isinstance(size, Dim):
            return size
        return next((self._classes[each] for each in _members(size) if each in self._classes), _members(size))


def axes_of_m(graph: Graph) -> list[tuple[Argument, int]]:
    """The arguments' axes that are M, in a graph that is not lowered. There are none if the program fixes it.

    M is the tokens of its first route, or else the rows of its first matmul, or else those of its first array.
    """
    equal = EqualSizes(graph.nodes)
    for node in (each for each in graph.nodes if isinstance(each, Dispatch)):
        equal.tie(node.table.shape[:1], node.places.shape[:1])
    ids = [node.ids for node in graph.nodes if isinstance(node, Routed)]
    m = [*ids, *graph.factors, *graph.loads][0].shape[-2:-1]
    axes = ((each, axis, size) for each in graph.arguments for axis, size in enumerate(each.shape))
    return [(each, axis) for each, axis, size in axes if isinstance(size, Dim) and equal.holds((size,), m)]


def _members(dim: Dim) -> frozenset[Hashable]:
    return dim.axes | dim.multiples
