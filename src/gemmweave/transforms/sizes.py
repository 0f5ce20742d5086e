"""Which run-time sizes of a graph are equal, where none of them is 1."""

from collections.abc import Hashable, Iterable

from gemmweave.ir.nodes import Node, OuterSum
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


def _members(dim: Dim) -> frozenset[Hashable]:
    return dim.axes | dim.multiples
