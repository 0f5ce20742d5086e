"""What is derived from a graph, kept for as long as the graph is."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

from gemmweave.ir.graph import Graph

T = TypeVar("T")


def once_a_graph(derive: Callable[[Graph], T]) -> Callable[[Graph], T]:
    """Stages are compared by identity, so unlike an LRU cache this never derives them twice."""
    known: WeakKeyDictionary[Graph, T] = WeakKeyDictionary()

    @wraps(derive)
    def remembered(graph: Graph) -> T:
        return known[graph] if graph in known else known.setdefault(graph, derive(graph))

    return remembered
