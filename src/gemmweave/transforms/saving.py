"""Splits a training step into a forward graph, which also returns what it saves, and a backward graph that reads that.

The backward graph's slots are the function's arguments, then a gradient for each result, and then the saved arrays.
Whatever is not saved it computes again, from the arguments and from what is.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from functools import cache, cached_property
from itertools import starmap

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
    OuterSum,
    Over,
    Reduce,
    Transpose,
    ancestors,
)
from gemmweave.transforms.adjoints import beside
from gemmweave.transforms.arguments import array_at
from gemmweave.transforms.chunks import probabilities_among, softmax_of
from gemmweave.transforms.gradient import depending_on, gradients, operand_type, prepared
from gemmweave.transforms.lower import is_large, is_tiled, peeled
from gemmweave.transforms.phases import logits_among, phases_of
from gemmweave.transforms.rewrite import rewrite, rewrite_nodes

NARROW = 1 / 4  # of the widest layer, at most
HIDING_DEPTH = 512  # the K from which a GEMM hides most of an activation that its epilogue makes again


class Saving(Enum):
    """What a forward pass saves beside its arguments."""

    NOTHING = "nothing"
    SMALL = "small"  # computed weights, the sums that take a phase, and the layers that are NARROW
    PRODUCTS = "products"  # as LAYERS, but a deep layer's matmuls, rounded, if they are fewer than its values
    LAYERS = "layers"  # each layer's left operand and slopes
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

        def reached(worthy: Collection[Node]) -> list[Node]:
            return [node for node in ancestors(roots, stop=worthy.__contains__) if node in worthy]

        saved = reached(self._worth_saving(nodes, saving) - of_gradients)
        return reached(_with_products(saved)) if saving is Saving.PRODUCTS else saved

    def _worth_saving(self, nodes: Sequence[Node], saving: Saving) -> set[Node]:
        matmuls = self.graph.matmuls
        weights = (each.right.value if isinstance(each.right, Transpose) else each.right for each in matmuls)
        worthy = {each for each in weights if isinstance(each, Cast)} | set(filter(_takes_a_phase, nodes))
        multiplied: set[Node] = set()
        for node in nodes:
            if isinstance(node, Contract) or multiplied.intersection(node.inputs):
                multiplied.add(node)
        large: set[Node] = {each.left for each in matmuls if isinstance(each.left, Cast)}
        large |= {node.rows for node in multiplied if isinstance(node, Composite)}
        # Where two matmuls meet, as in a residual stream, one array stands for both.
        joins = (node for node in multiplied if isinstance(node, Apply) and _joins(node, multiplied))
        large.update(joins, (node for node in multiplied if isinstance(node, Contract) or _is_rounded(node)))
        if saving is Saving.SMALL:
            widest = max((each.width for each in matmuls), default=0)
            large = {each for each in large & multiplied if _has_columns(each, most=NARROW * widest)}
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
        return self._returning([_stored(each, saving) for each in self.saved(saving)])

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
            node: array_at(first + index, f"saved{index}", _stored(node, saving).dtype, node.shape)
            for index, node in enumerate(saved)
        }
        new = rewrite_nodes(found.values(), given=loads)
        outputs = tuple(Output(new[node], each.dtype, name=f"d_{each.name}") for each, node in found.items())
        graph = Graph(f"{self.graph.name}_backward", outputs)
        if saving in (Saving.PRODUCTS, Saving.LAYERS):
            graph = _for_gemms(graph)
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


def _with_products(saved: Sequence[Node]) -> set[Node]:
    """A GELU layer saves its result and its slope, where its matmul would do. A gated layer saves three for two."""
    layers: list[tuple[set[Node], set[Node]]] = []  # the matmuls of each, and what is saved of them
    for value in saved:
        matmuls = {each for each in ancestors([value], lambda node: isinstance(node, Contract)) if _is_layer(each)}
        joined = [each for each in layers if each[0] & matmuls]
        layers = [each for each in layers if each not in joined]
        layers.append((matmuls.union(*(each for each, _ in joined)), {value}.union(*(each for _, each in joined))))

    def fewer(matmuls: set[Node], values: set[Node]) -> set[Node]:
        is_hidden = any(each.inputs[0].width >= HIDING_DEPTH for each in matmuls)
        return min(values, matmuls, key=_columns) if is_hidden else values

    return set().union(*starmap(fewer, layers))


def _is_layer(node: Node) -> bool:
    return isinstance(node, Contract) and node.over is Over.COLS


def _columns(nodes: Collection[Node]) -> int:
    return sum(size for node in nodes for size in node.shape[-1:] if isinstance(size, int))


def _has_columns(node: Node, most: float) -> bool:
    return 1 < _columns([node]) <= most


def _stored(node: Node, saving: Saving) -> Node:
    return Cast(node, operand_type(node)) if saving is Saving.PRODUCTS and isinstance(node, Contract) else node


def _for_gemms(backward: Graph) -> Graph:
    """Moves the light work of a backward pass into its GEMMs.

    A large layer's bias sums the rounded operand of its weight's gradient, which that GEMM loads anyway. An activation
    that is made again waits for its own gradient's matmul, whose epilogue has the saved products at hand.
    """
    outer_sums = filter(is_large, backward.nodes)
    rounded = {each.value: each for node in outer_sums for each in node.inputs if isinstance(each, Cast)}

    def rule(node: Node) -> Node | None:
        if isinstance(node, Reduce) and node.over is Over.LEADING and node.value in rounded:
            return replace(node, value=rounded[node.value])
        if isinstance(node, OuterSum) and isinstance(h := node.right, Cast) and isinstance(h.value, Apply):
            siblings = (each for each in backward.matmuls if each.left is node.left and each.width == h.width)
            if (dh := next(siblings, None)) and not any(isinstance(each, Contract) for each in ancestors([h])):
                return OuterSum(node.left, Cast(beside(h.value, dh), h.dtype))
        return None

    return rewrite(backward, rule)


def _has_bounded_scratch(graph: Graph, argument_count: int, classes: int) -> bool:
    """Whether one phase has all the work on the logits, and can take its rows in rounds."""

    def has_logits(node: Node) -> bool:
        behind = ancestors([node], stop=lambda each: not isinstance(each, Apply | Cast | Composite))
        return any(isinstance(each, Contract) and each.shape[-1:] == node.shape[-1:] == (classes,) for each in behind)

    phases = (each.graph for each in phases_of(graph, argument_count, is_gradient=True))
    first, *others = (each for each in phases if any(map(has_logits, each.matmuls)))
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
