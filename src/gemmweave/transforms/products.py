"""What a large layer saves, and where its backward pass does the light work.

A GELU layer needs its result and its slope later. Its product `x @ w.T + b` alone gives both, in half the memory, and
the GEMM that makes the result's gradient can work them out in its epilogue.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from gemmweave.ir import ops
from gemmweave.ir.graph import Graph
from gemmweave.ir.nodes import Apply, Cast, Contract, Node, OuterSum, Over, Reduce, ancestors
from gemmweave.ir.routing import GroupRow
from gemmweave.transforms.adjoints import beside
from gemmweave.transforms.lower import is_large
from gemmweave.transforms.rewrite import rewrite

HIDING_DEPTH = 512  # the K from which a GEMM hides most of an activation that its epilogue makes again


def products_of(forward: Graph) -> Mapping[Contract, Node]:
    """Each deep matmul's product. It includes a bias, which may cancel much of it before it is rounded."""
    deep = (each for each in forward.matmuls if each.over is Over.COLS and each.left.width >= HIDING_DEPTH)
    products: dict[Contract, Node] = {each: each for each in deep}
    uses = Counter(each for node in forward.nodes for each in node.inputs)
    for node in (each for each in forward.nodes if isinstance(each, Apply) and each.op is ops.add):
        for matmul, bias in (node.inputs, node.inputs[::-1]):
            is_bias = len(bias.shape) == 1 or isinstance(bias, GroupRow)
            if isinstance(matmul, Contract) and matmul in products and uses[matmul] == 1 and is_bias:
                products[matmul] = node
    return products


def fewest_columns(saved: Sequence[Node], products: Mapping[Contract, Node]) -> set[Node]:
    """For each layer, these values or the products that they are made from, whichever are fewer."""
    layers: list[tuple[set[Contract], set[Node]]] = []
    for value in saved:
        behind = ancestors([value], stop=lambda node: isinstance(node, Contract))
        matmuls, values = {each for each in behind if isinstance(each, Contract)}, {value}
        for other in [each for each in layers if each[0] & matmuls]:
            layers.remove(other)
            matmuls, values = matmuls | other[0], values | other[1]
        layers.append((matmuls, values))

    chosen: set[Node] = set()
    for matmuls, values in layers:
        is_deep = matmuls and matmuls <= products.keys()
        chosen |= min(values, {products[each] for each in matmuls}, key=columns_of) if is_deep else values
    return chosen


def columns_of(nodes: Collection[Node]) -> int:
    return sum(size for node in nodes for size in node.shape[-1:] if isinstance(size, int))


def into_gemms(backward: Graph) -> Graph:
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
                return replace(node, right=Cast(beside(h.value, dh), h.dtype))
        return None

    return rewrite(backward, rule)
