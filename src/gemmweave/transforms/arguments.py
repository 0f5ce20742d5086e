"""Transforms that change how a graph takes its arguments."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from gemmweave.ir.dtypes import FP32, DType
from gemmweave.ir.graph import Graph
from gemmweave.ir.nodes import Argument, Load, Node, Scalar
from gemmweave.ir.shapes import ArgumentAxis, Dim, Shapes, SymbolicShape
from gemmweave.ir.views import View
from gemmweave.transforms.rewrite import Rule, rewrite


def specialize(graph: Graph, axes: Collection[ArgumentAxis], shapes: Shapes) -> Graph:
    """Fixes these axes at the sizes that they have in one call."""

    inspected = tuple(_fixed(each, axes, shapes) for each in graph.inspected)
    return replace(rewrite(graph, specializing(axes, shapes)), inspected=inspected)


def specializing(axes: Collection[ArgumentAxis], shapes: Shapes) -> Rule:
    def fixed(load: Load) -> Load:
        changes: dict[str, Any] = {
            name: _fixed(each, axes, shapes) for name, each in load.members.items() if isinstance(each, Argument)
        }
        if load.lookups:
            changes["lookups"] = tuple(map(fixed, load.lookups))
        return replace(load, **changes)

    return lambda node: fixed(node) if isinstance(node, Load) else None


def _fixed(argument: Argument, axes: Collection[ArgumentAxis], shapes: Shapes) -> Argument:
    return resized(argument, {axis: shapes[index][axis] for index, axis in axes if index == argument.index})


def resized(argument: Argument, sizes: Mapping[int, int]) -> Argument:
    return replace(argument, shape=tuple(sizes.get(axis, size) for axis, size in enumerate(argument.shape)))


def array_at(slot: int, name: str, dtype: DType, like: SymbolicShape) -> Load:
    """A further argument, with the constant sizes of this shape, and run-time sizes of its own."""
    shape = tuple(size if isinstance(size, int) else Dim.of(slot, axis) for axis, size in enumerate(like))
    return Load(Argument(slot, name, dtype, shape), View.whole(len(shape)))


def load_scalars(graph: Graph, indices: Collection[int]) -> Graph:
    """Takes the numbers at these places among the arguments as fp32 arrays without axes."""

    def rule(node: Node) -> Node | None:
        if isinstance(node, Scalar) and node.index in indices:
            return Load(Argument(node.index, node.name, FP32, ()), View.whole(0))
        return None

    return rewrite(graph, rule)
