"""Splits a training step into a forward graph, which also returns what it saves, and a backward graph that reads that.

The backward graph's slots are the function's arguments, then a gradient for each result, and then the saved arrays.
Whatever is not saved it computes again, from the arguments and from what is.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from functools import cache, cached_property
from itertools import compress

from gemmweave.ir import ops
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
    descendants,
    from_matmuls,
)
from gemmweave.ir.routing import GroupMatrix, Routed
from gemmweave.transforms.arguments import array_at
from gemmweave.transforms.gradient import depending_on, gradients, operand_type, prepared
from gemmweave.transforms.losses import unit_gradients
from gemmweave.transforms.lower import is_tiled
from gemmweave.transforms.phases import logits_among
from gemmweave.transforms.products import columns_of, fewest_columns, into_gemms, products_of
from gemmweave.transforms.rewrite import rewrite_nodes

NARROW_FRACTION = 1 / 4  # of the widest layer, at most


class Saving(Enum):
    """What a forward pass saves beside its arguments."""

    NOTHING = "nothing"
    SMALL = "small"  # computed weights, routes, the sums that take a phase, and the layers that are narrow
    PRODUCTS = "products"  # as LAYERS, but a deep layer's rounded products, if those are fewer. See products.py
    LAYERS = "layers"  # each layer's left operand and slopes
    GRADIENTS = "gradients"  # those of a vocabulary's loss, for a gradient of 1. See losses.py


class Differentiated:
    """A graph, with respect to the arguments at some places. Its sizes must be fixed as `gradient.fixed_axes` says."""

    def __init__(self, graph: Graph, argument_count: int, wanted: Collection[int]) -> None:
        self._values = prepared([each.value for each in graph.outputs])
        outputs = (replace(each, value=value) for each, value in zip(graph.outputs, self._values, strict=True))
        self.graph, self._count = replace(graph, outputs=tuple(outputs), returns_tuple=True), argument_count
        self.arguments = [each for each in self.graph.arguments if each.index in wanted]
        active = depending_on(self._values, wanted)
        self.differentiable = tuple(each.dtype.is_float and each.value in active for each in self.graph.outputs)
        self._products = products_of(self.graph)
        self.saved: Callable[[Saving], list[Node]] = cache(self._saved)

    def _saved(self, saving: Saving) -> list[Node]:
        """The values to save. The search starts where the backward pass reads the forward one, and goes back."""
        if saving in (Saving.NOTHING, Saving.GRADIENTS):
            return [] if saving is Saving.NOTHING else list(dict.fromkeys(self._unit_gradients.values()))
        roots = [each for each in self._gradients(self.differentiable, self.arguments) if each]
        nodes = ancestors(roots)
        of_gradients = descendants(nodes, lambda node: isinstance(node, Load) and node.argument.index >= self._count)

        def reached(worthy: Collection[Node]) -> list[Node]:
            return [node for node in ancestors(roots, stop=worthy.__contains__) if node in worthy]

        saved = reached(self._worth_saving(nodes, saving) - of_gradients)
        return reached(fewest_columns(saved, self._products)) if saving is Saving.PRODUCTS else saved

    def _worth_saving(self, nodes: Sequence[Node], saving: Saving) -> set[Node]:
        matmuls = self.graph.matmuls
        rights = (each.right.table if isinstance(each.right, GroupMatrix) else each.right for each in matmuls)
        weights = (each.value if isinstance(each, Transpose) else each for each in rights)
        # A 16-bit copy of each quantised weight would take twice the model's memory.
        rounded = (each for each in weights if isinstance(each, Cast) and not _is_from_codes(each))
        worthy = {*rounded} | set(filter(_takes_a_phase, nodes))
        multiplied = from_matmuls(nodes)
        large: set[Node] = {each.left for each in matmuls if isinstance(each.left, Cast)}
        large |= {node.rows for node in multiplied if isinstance(node, Composite)}
        # Where two matmuls meet, as in a residual stream, one array stands for both.
        joins = (node for node in multiplied if isinstance(node, Apply) and _joins(node, multiplied))
        large.update(joins, (node for node in multiplied if isinstance(node, Contract) or _is_rounded(node)))
        if saving is Saving.SMALL:
            widest = max((each.width for each in matmuls), default=0)
            large = {each for each in large & multiplied if 1 < columns_of([each]) <= NARROW_FRACTION * widest}
        vocabularies = {(each.width,) for each in logits_among(nodes)}
        return worthy | {each for each in large if each.shape[-1:] not in vocabularies}

    @cached_property
    def _unit_gradients(self) -> Mapping[Argument, Node]:
        losses = list(compress(self._values, self.differentiable))
        return unit_gradients(self.graph, losses[0], self.arguments, self._count) if len(losses) == 1 else {}

    def _stored(self, node: Node, saving: Saving) -> Node:
        """A saved value as it waits."""
        matmuls = (matmul for matmul, product in self._products.items() if product is node)
        matmul = next(matmuls, None) if saving is Saving.PRODUCTS else None
        return Cast(node, operand_type(matmul)) if matmul else node

    def forward(self, saving: Saving) -> tuple[Graph, list[int]]:
        """The graph that returns the saved values too, and each one's place among its outputs. A result may serve."""
        saved, outputs = [self._stored(each, saving) for each in self.saved(saving)], list(self.graph.outputs)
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
            node: array_at(first + index, f"saved{index}", self._stored(node, saving).dtype, node.shape)
            for index, node in enumerate(saved)
        }
        new = rewrite_nodes(found.values(), given=loads)
        outputs = tuple(Output(new[node], each.dtype, name=f"d_{each.name}") for each, node in found.items())
        graph = Graph(f"{self.graph.name}_backward", outputs)
        if saving in (Saving.PRODUCTS, Saving.LAYERS):
            graph = into_gemms(graph)
        return graph, [each.index for each in found]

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


def _takes_a_phase(node: Node) -> bool:
    """A maximum is never saved. Its gradient looks for it among elements that must have the very same bits."""
    if isinstance(node, Routed):
        return True
    is_sum = isinstance(node, Reduce) and node.monoid in (SUM, LOGSUMEXP)
    return isinstance(node, Reduce) and is_sum and (node.over is not Over.COLS or is_tiled(node))


def _is_from_codes(weight: Node) -> bool:
    return any(isinstance(node, Load) and node.dtype.is_fp8 for node in ancestors([weight]))


def _joins(node: Apply, multiplied: Collection[Node]) -> bool:
    return node.op.name in "+-" and all(each in multiplied for each in node.inputs) and len(set(node.inputs)) > 1


def _is_rounded(node: Node) -> bool:
    return isinstance(node, Cast) and node.dtype.is_float and node.dtype.size <= 2
