"""Lets a vocabulary's gradient run over a chunk of the classes at a time, so that it never is whole in memory.

The logits' gradient `dz` has a column for each class, and only matmuls and sums read it. Each of those either has an
axis of classes itself, or adds up over them:

    dz = exp(h @ w[chunk].T - logsumexp) * dy - ...
    dw[chunk] = dz.T @ h
    dh += dz @ w[chunk]
"""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gemmweave.ir import ops
from gemmweave.ir.dtypes import FP32
from gemmweave.ir.graph import Graph, Output
from gemmweave.ir.nodes import (
    SUM,
    Apply,
    Cast,
    Constant,
    Contract,
    Iota,
    Load,
    Node,
    OuterSum,
    Over,
    Reduce,
    Scalar,
    Transpose,
    ancestors,
)
from gemmweave.transforms.arguments import array_at, resized
from gemmweave.transforms.rewrite import rewrite

FEWEST_CLASSES = 4096  # with no more than these, the logits are like any hidden layer

ClassAxis = int | None  # counted from the end, or None for a value that has no classes


class Loop(NamedTuple):
    """The work that can be done in chunks, as it lies in a graph."""

    classes: int
    operands: Mapping[Node, ClassAxis]  # what it reads
    results: Mapping[Node, ClassAxis]  # one without classes is a sum over them


class Chunks(NamedTuple):
    """The same for a phase, which reads and writes whole arrays."""

    classes: int
    axes: Mapping[int, int]  # the axis of classes in each slot that has one


def probabilities_among(nodes: Sequence[Node]) -> list[Node]:
    """The exponentials of a vocabulary's logits, from which `loop_from` starts."""

    def is_of_logits(node: Node) -> bool:
        return any(isinstance(each, Contract) and each.shape[-1] == node.width for each in _elementwise_behind([node]))

    found = (node for node in nodes if isinstance(node, Apply) and node.op is ops.exp and len(node.shape) > 1)
    wide = (node for node in found if isinstance(node.shape[-1], int) and node.width > FEWEST_CLASSES)
    return list(filter(is_of_logits, wide))


def loop_from(probabilities: Node, roots: Sequence[Node]) -> Loop | None:
    """The loop that takes all uses of these probabilities, unless one of them needs whole rows."""
    wide, after, results = {probabilities}, {probabilities}, dict[Node, ClassAxis]()
    for node in (each for each in ancestors(roots) if after.intersection(each.inputs)):
        after.add(node)
        if wide.intersection(node.inputs):
            if isinstance(node, Apply | Cast):
                wide.add(node)
            elif _takes_chunks(node, wide):
                results[node] = _class_axis(node, wide)
            else:
                return None
    if wide.intersection(roots) or not any(isinstance(each, Contract | OuterSum) for each in results):
        return None
    behind = _elementwise_behind([each for result in results for each in result.inputs if each in wide])
    operands = [*_other_factors(results, wide), *_read_by(behind, probabilities.width)]
    arrays = {_array_of(*each) for each in operands}
    arrays |= {_array_of(each, -1) for each in behind if each.shape[-1:] == (probabilities.width,)}
    is_cut_two_ways = len({array for array, _ in arrays}) < len(arrays)
    if is_cut_two_ways or any(node in after for node, _ in operands):
        return None
    return Loop(probabilities.width, dict(operands), results)


def is_read_in_place(operand: Node, axis: ClassAxis) -> bool:
    """Whether slices of an argument serve. Any other operand needs an array of its own."""
    if not isinstance(operand, Load) or axis is None:
        return isinstance(operand, Load)
    return operand.bits is None and operand.view.axes[axis].span is None


def axis_in_array(load: Load, axis: int) -> int:
    source = load.view.axes[axis].source
    assert source is not None
    return source


def for_one_chunk(graph: Graph, targets: Sequence[int], chunks: Chunks, count: int) -> Graph:
    """A phase's graph, for so many of the classes.

    Its slots are the phase's own, the chunk's first class, and what the earlier chunks have left of each sum.
    """
    start = Scalar(max(graph.slots_read) + 1, "first_class")

    def narrowed(node: Node) -> Node | None:
        if isinstance(node, Load) and (axis := chunks.axes.get(node.argument.index)) is not None:
            return replace(node, argument=resized(node.argument, {axis: count}))
        return Apply(ops.add, (Iota(count), start)) if isinstance(node, Iota) else None

    def continued(place: int, output: Output) -> Output:
        earlier = array_at(start.index + 1 + place, output.name, FP32, output.value.shape)
        return replace(output, value=Apply(ops.add, (output.value, Apply(ops.where, (start, earlier, Constant(0.0))))))

    outputs = enumerate(zip(rewrite(graph, narrowed).outputs, targets, strict=True))
    return replace(graph, outputs=tuple(y if slot in chunks.axes else continued(at, y) for at, (y, slot) in outputs))


def _takes_chunks(node: Node, wide: Collection[Node]) -> bool:
    match node:
        case Contract(over=Over.COLS):
            return node.right not in wide and len(node.right.shape) == 2
        case OuterSum():
            return (node.left in wide) != (node.right in wide)
    return isinstance(node, Reduce) and node.monoid is SUM and node.over in (Over.LEADING, Over.COLS)


def _class_axis(result: Node, wide: Collection[Node]) -> ClassAxis:
    if isinstance(result, OuterSum):
        return -2 if result.left in wide else -1
    return -1 if isinstance(result, Reduce) and result.over is Over.LEADING else None


def _elementwise_behind(roots: Sequence[Node]) -> tuple[Node, ...]:
    """The values that have the roots' columns, back to the matmuls and arrays that they are made from."""
    width = roots[0].width
    return ancestors(roots, stop=lambda node: not isinstance(node, Apply | Cast) or node.shape[-1:] != (width,))


def _other_factors(results: Collection[Node], wide: Collection[Node]) -> Iterator[tuple[Node, ClassAxis]]:
    for result in results:
        for factor in (each for each in result.inputs if each not in wide):
            yield _untransposed(factor, -1) if isinstance(result, Contract) else (factor, None)


def _read_by(nodes: Sequence[Node], classes: int) -> Iterator[tuple[Node, ClassAxis]]:
    for node in nodes:
        if node.shape[-1:] != (classes,):
            if not all(isinstance(each, Apply | Cast | Constant | Scalar) for each in ancestors([node])):
                yield node, None
        elif isinstance(node, Contract) and node.over is Over.COLS:
            yield node.left, None
            yield _untransposed(node.right, -2)
        elif not isinstance(node, Apply | Cast | Iota):
            yield node, -1


def _untransposed(weight: Node, axis: int) -> tuple[Node, ClassAxis]:
    return (weight.value, {-1: -2, -2: -1}[axis]) if isinstance(weight, Transpose) else (weight, axis)


def _array_of(operand: Node, axis: ClassAxis) -> tuple[Hashable, int | None]:
    """The array that the loop will read for an operand, and its axis of classes."""
    if isinstance(operand, Load) and is_read_in_place(operand, axis):
        return operand.argument, axis and axis_in_array(operand, axis)
    return operand, axis
