"""Splits a training step into a forward graph, which also returns what it saves, and a backward graph that reads that.

The backward graph's slots are the function's arguments, then a gradient for each result, and then the saved arrays.
Whatever is not saved it computes again, from the arguments and from what is.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from enum import Enum

from gemmweave.ir.composites import Composite
from gemmweave.ir.graph import Graph, Output
from gemmweave.ir.nodes import (
    LOGSUMEXP,
    SUM,
    Apply,
    Argument,
    Cast,
    Contract,
    Load,
    Node,
    Over,
    Reduce,
    Transpose,
    ancestors,
)
from gemmweave.transforms.arguments import array_at
from gemmweave.transforms.gradient import depending_on, gradients, prepared
from gemmweave.transforms.lower import is_tiled
from gemmweave.transforms.phases import logits_among
from gemmweave.transforms.rewrite import rewrite_nodes


class Saving(Enum):
    """What a forward pass saves beside its arguments."""

    SMALL = "small"  # what does not grow with a layer's width: computed weights, and the sums that take a phase
    LAYERS = "layers"  # also each layer's left operand and slopes


class Differentiated:
    """A graph, with respect to the arguments at some places. Its sizes must be fixed as `gradient.fixed_axes` says."""

    def __init__(self, graph: Graph, argument_count: int, wanted: Collection[int]) -> None:
        self._values = prepared([each.value for each in graph.outputs])
        outputs = (replace(each, value=value) for each, value in zip(graph.outputs, self._values, strict=True))
        self.graph, self._count = replace(graph, outputs=tuple(outputs), returns_tuple=True), argument_count
        self.arguments = [each for each in self.graph.arguments if each.index in wanted]
        active = depending_on(self._values, wanted)
        self.differentiable = tuple(each.dtype.is_float and each.value in active for each in self.graph.outputs)

    def saved(self, saving: Saving) -> list[Node]:
        """The values to save. The search starts where the backward pass reads the forward one, and goes back."""
        roots = [each for each in self._gradients(self.differentiable, self.arguments) if each]
        nodes, of_gradients = ancestors(roots), set[Node]()
        for node in nodes:
            if (isinstance(node, Load) and node.argument.index >= self._count) or of_gradients.intersection(
                node.inputs
            ):
                of_gradients.add(node)
        worthy = self._worth_saving(nodes, saving) - of_gradients
        return [node for node in ancestors(roots, stop=worthy.__contains__) if node in worthy]

    def _worth_saving(self, nodes: Sequence[Node], saving: Saving) -> set[Node]:
        matmuls = self.graph.matmuls
        weights = (each.right.value if isinstance(each.right, Transpose) else each.right for each in matmuls)
        worthy = {each for each in weights if isinstance(each, Cast)} | set(filter(_takes_a_phase, nodes))
        if saving is Saving.SMALL:
            return worthy
        multiplied: set[Node] = set()
        for node in nodes:
            if isinstance(node, Contract) or multiplied.intersection(node.inputs):
                multiplied.add(node)
        large: set[Node] = {each.left for each in matmuls if isinstance(each.left, Cast)}
        large |= {node.rows for node in multiplied if isinstance(node, Composite)}
        # Where two matmuls meet, as in a residual stream, one array stands for both.
        joins = (node for node in multiplied if isinstance(node, Apply) and _joins(node, multiplied))
        large.update(joins, (node for node in multiplied if isinstance(node, Contract) or _is_rounded(node)))
        widths = {each.width for each in logits_among(nodes)}
        return worthy | {each for each in large if each.shape[-1] not in widths}

    def forward(self, saved: Sequence[Node]) -> tuple[Graph, list[int]]:
        """The graph that returns these values too, and each one's place among its outputs. A result may serve."""
        outputs = list(self.graph.outputs)
        stored = [each.value if each.value.dtype is each.dtype else Cast(each.value, each.dtype) for each in outputs]
        for index, node in enumerate(each for each in saved if each not in stored[: len(self.graph.outputs)]):
            outputs.append(Output(node, node.dtype, name=f"saved{index}"))
            stored.append(node)
        return replace(self.graph, outputs=tuple(outputs)), list(map(stored.index, saved))

    def backward(
        self, saved: Sequence[Node], given: Sequence[bool], wanted: Collection[int]
    ) -> tuple[Graph, list[int]]:
        """The graph for results of which these have a gradient, and the arguments whose gradients it returns."""
        arguments = [each for each in self.arguments if each.index in wanted]
        found = {each: node for each, node in zip(arguments, self._gradients(given, arguments), strict=True) if node}
        first = self._count + len(self._values)
        loads = {
            node: array_at(first + index, f"saved{index}", node.dtype, node.shape) for index, node in enumerate(saved)
        }
        new = rewrite_nodes(found.values(), given=loads)
        outputs = tuple(Output(new[node], each.dtype, name=f"d_{each.name}") for each, node in found.items())
        return Graph(f"{self.graph.name}_backward", outputs), [each.index for each in found]

    def _gradients(self, given: Sequence[bool], arguments: Sequence[Argument]) -> list[Node | None]:
        arrays = [
            array_at(self._count + index, f"d_{self.graph.name_of(output)}", output.dtype, output.value.shape)
            if is_given
            else None
            for index, (output, is_given) in enumerate(zip(self.graph.outputs, given, strict=True))
        ]
        return gradients(self._values, arrays, arguments)


def _takes_a_phase(node: Node) -> bool:
    """A maximum is never saved. Its gradient looks for it among elements that must have the very same bits."""
    is_sum = isinstance(node, Reduce) and node.monoid in (SUM, LOGSUMEXP)
    return isinstance(node, Reduce) and is_sum and (node.over is not Over.COLS or is_tiled(node))


def _joins(node: Apply, multiplied: Collection[Node]) -> bool:
    return node.op.name in "+-" and all(each in multiplied for each in node.inputs) and len(set(node.inputs)) > 1


def _is_rounded(node: Node) -> bool:
    return isinstance(node, Cast) and node.dtype.is_float and node.dtype.size <= 2
