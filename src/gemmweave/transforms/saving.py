"""Splits a training step into a forward graph, which also returns what it saves, and a backward graph that reads that.

The backward graph's slots are the function's arguments, then a gradient for each result, and then the saved arrays.
Whatever is not saved it computes again, from the arguments and from what is.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from functools import cache, cached_property

from gemmweave.ir import ops
from gemmweave.ir.composites import Composite
from gemmweave.ir.dtypes import FP16
from gemmweave.ir.graph import Graph, Output
from gemmweave.ir.nodes import (
    LOGSUMEXP,
    SUM,
    Apply,
    Argument,
    Cast,
    Constant,
    Contract,
    Load,
    Node,
    Over,
    Reduce,
    Transpose,
    ancestors,
)
from gemmweave.ir.shapes import Dim
from gemmweave.transforms.arguments import array_at
from gemmweave.transforms.chunks import probabilities_among, softmax_of
from gemmweave.transforms.gradient import depending_on, gradients, prepared
from gemmweave.transforms.lower import is_tiled, peeled
from gemmweave.transforms.phases import logits_among, phases_of
from gemmweave.transforms.rewrite import rewrite_nodes


class Saving(Enum):
    """What a forward pass saves beside its arguments."""

    NOTHING = "nothing"
    SMALL = "small"  # what does not grow with a layer's width: computed weights, and the sums that take a phase
    LAYERS = "layers"  # also each layer's left operand and slopes
    GRADIENTS = "gradients"  # those of a vocabulary's loss, for a gradient of 1. The backward pass only scales them


class Differentiated:
    """A graph, with respect to the arguments at some places. Its sizes must be fixed as `gradient.fixed_axes` says."""

    def __init__(self, graph: Graph, argument_count: int, wanted: Collection[int]) -> None:
        self._values = prepared([each.value for each in graph.outputs])
        outputs = (replace(each, value=value) for each, value in zip(graph.outputs, self._values, strict=True))
        self.graph, self._count = replace(graph, outputs=tuple(outputs), returns_tuple=True), argument_count
        self.arguments = [each for each in self.graph.arguments if each.index in wanted]
        active = depending_on(self._values, wanted)
        self.differentiable = tuple(each.dtype.is_float and each.value in active for each in self.graph.outputs)
        self.saved: Callable[[Saving], list[Node]] = cache(self._saved)

    def _saved(self, saving: Saving) -> list[Node]:
        """The values to save. The search starts where the backward pass reads the forward one, and goes back."""
        if saving in (Saving.NOTHING, Saving.GRADIENTS):
            return [] if saving is Saving.NOTHING else list(dict.fromkeys(self._unit_gradients.values()))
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

    @cached_property
    def _unit_gradients(self) -> Mapping[Argument, Node]:
        """The gradients of a function whose one result with a gradient is a vocabulary's loss. Any other has none.

        The forward pass makes them while it has the logits, a round of rows at a time, which spares it a GEMM. In fp16
        they would underflow before a loss scale could apply.
        """
        losses = [value for value, has in zip(self._values, self.differentiable, strict=True) if has]
        if [each.shape for each in losses] != [()] or any(each.right.dtype is FP16 for each in self.graph.matmuls):
            return {}
        found = gradients(losses, [Constant(1.0)], self.arguments)
        softmaxes = {each: softmax_of(each) for each in probabilities_among(ancestors(filter(None, found)))}
        if len(softmaxes) != 1 or None in softmaxes.values():
            return {}
        new = rewrite_nodes(filter(None, found), given={old: new for old, new in softmaxes.items() if new})
        unit = {each: new[node] for each, node in zip(self.arguments, found, strict=True) if node}
        classes = next(iter(softmaxes)).width
        return unit if _has_bounded_scratch(self._returning(list(unit.values()))[0], self._count, classes) else {}

    def forward(self, saving: Saving) -> tuple[Graph, list[int]]:
        """The graph that returns the saved values too, and each one's place among its outputs. A result may serve."""
        return self._returning(self.saved(saving))

    def _returning(self, saved: Sequence[Node]) -> tuple[Graph, list[int]]:
        outputs = list(self.graph.outputs)
        stored = [each.value if each.value.dtype is each.dtype else Cast(each.value, each.dtype) for each in outputs]
        for index, node in enumerate(each for each in saved if each not in stored[: len(self.graph.outputs)]):
            outputs.append(Output(node, node.dtype, name=f"saved{index}"))
            stored.append(node)
        return replace(self.graph, outputs=tuple(outputs)), list(map(stored.index, saved))

    def backward(self, saving: Saving, given: Sequence[bool], wanted: Collection[int]) -> tuple[Graph, list[int]]:
        """The graph for results of which these have a gradient, and the arguments whose gradients it returns."""
        arguments = [each for each in self.arguments if each.index in wanted]
        nodes = (self._scaled if saving is Saving.GRADIENTS else self._gradients)(given, arguments)
        found = {each: node for each, node in zip(arguments, nodes, strict=True) if node}
        first, saved = self._count + len(self._values), self.saved(saving)
        loads = {
            node: array_at(first + index, f"saved{index}", node.dtype, node.shape) for index, node in enumerate(saved)
        }
        new = rewrite_nodes(found.values(), given=loads)
        outputs = tuple(Output(new[node], each.dtype, name=f"d_{each.name}") for each, node in found.items())
        return Graph(f"{self.graph.name}_backward", outputs), [each.index for each in found]

    def _gradients(self, given: Sequence[bool], arguments: Sequence[Argument]) -> list[Node | None]:
        return gradients(self._values, self._given(given), arguments)

    def _scaled(self, given: Sequence[bool], arguments: Sequence[Argument]) -> list[Node | None]:
        scale = self._given(given)[self.differentiable.index(True)]
        unit = map(self._unit_gradients.get, arguments)
        return [Apply(ops.multiply, (each, scale)) if each and scale else None for each in unit]

    def _given(self, given: Sequence[bool]) -> list[Node | None]:
        return [
            array_at(self._count + index, f"d_{self.graph.name_of(output)}", output.dtype, output.value.shape)
            if is_given
            else None
            for index, (output, is_given) in enumerate(zip(self.graph.outputs, given, strict=True))
        ]


def _has_bounded_scratch(graph: Graph, argument_count: int, classes: int) -> bool:
    """Whether one phase has all the work on the logits, and can take its rows in rounds."""

    def has_logits(node: Node) -> bool:
        return node.shape[-1:] == (classes,) and any(isinstance(size, Dim) for size in node.shape)

    phases = (each.graph for each in phases_of(graph, argument_count, is_gradient=True))
    first, *others = (each for each in phases if any(map(has_logits, each.nodes)))
    outputs = list(map(peeled, first.outputs))
    return not others and not any(has_logits(y.value) or y.over in (Over.ROWS, Over.ALL) for y in outputs)


def _takes_a_phase(node: Node) -> bool:
    """A maximum is never saved. Its gradient looks for it among elements that must have the very same bits."""
    is_sum = isinstance(node, Reduce) and node.monoid in (SUM, LOGSUMEXP)
    return isinstance(node, Reduce) and is_sum and (node.over is not Over.COLS or is_tiled(node))


def _joins(node: Apply, multiplied: Collection[Node]) -> bool:
    return node.op.name in "+-" and all(each in multiplied for each in node.inputs) and len(set(node.inputs)) > 1


def _is_rounded(node: Node) -> bool:
    return isinstance(node, Cast) and node.dtype.is_float and node.dtype.size <= 2
