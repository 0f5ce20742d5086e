"""What a level's accumulators hold: one left operand times its weights, or a sum of matmuls with different ones.

`x @ w.T + (t @ b.T) * s` needs only one set of accumulators. The kernel multiplies x by w, and goes on along K
with t and b. One term may have factors, as that one has. It comes last, and is multiplied a subtile at a time into
spare registers, from where it is scaled and added.
"""

from collections import Counter
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from gemmweave.ir.graph import Graph
from gemmweave.ir.nodes import Apply, Contract, Load, Node
from gemmweave.ir.ops import add, divide, multiply, negative
from gemmweave.kernels.planning.levels import Level, behind, levels_of, once_per_graph


class Terms(NamedTuple):
    matmuls: tuple[tuple[Contract, ...], ...]  # of each term in turn. Those of one term share their left operand
    epilogue: Level  # it takes the whole sum as its one matmul, and the other terms as `earlier` values of zero
    scaling: Level | None = None  # makes the last term of its matmul, if it has factors


@once_per_graph
def terms_of(graph: Graph) -> Terms | None:
    """None if no gemm kernel can compute the graph."""
    if graph.outer_sums:
        return None
    level, *later = levels_of(graph)
    lefts = {matmul.left for matmul in level.matmuls}
    types = {(matmul.left.dtype, matmul.weight.dtype) for matmul in level.matmuls}
    if later or len(types) != 1 or not all(isinstance(left, Load) for left in lefts):
        return None
    if len(lefts) == 1:
        return Terms((level.matmuls,), level)
    return sum_in(level)


@lru_cache(maxsize=1024)
def sum_in(level: Level) -> Terms | None:
    """None unless the level's matmuls are only ever added to each other."""
    if any(matmul.width != level.width or not matmul.weight.width for matmul in level.matmuls):
        return None
    uses = Counter([*(child for node in level.computed for child in node.inputs), *level.results])
    sums = (node for node in reversed(level.computed) if isinstance(node, Apply) and node.op is add)
    return next(filter(None, (_as_terms(level, _addends(each, uses), uses) for each in sums)), None)


def _addends(total: Node, uses: Counter[Node]) -> list[Node]:
    """The operands of a tree of additions, as far down as nothing else reads the partial sums."""
    found: list[Node] = []
    stack = list(total.inputs)
    while stack:
        node = stack.pop()
        if isinstance(node, Apply) and node.op is add and uses[node] == 1:
            stack += node.inputs
        else:
            found.append(node)
    return found


def _as_terms(level: Level, addends: list[Node], uses: Counter[Node]) -> Terms | None:
    known = set(level.earlier)
    own = {each: Level(level.width, behind([each], known), kept=(each,)) for each in addends if each not in known}
    # The longest K first: each step of the tensor cores truncates all that the accumulators hold by then.
    terms = [each for each in addends if each in own and own[each].matmuls]
    terms.sort(key=lambda each: (not isinstance(each, Contract), -own[each].matmuls[0].weight.width))
    matmuls = [matmul for each in terms for matmul in own[each].matmuls]
    if not 1 < len(terms) == len(matmuls) or set(matmuls) != set(level.matmuls) or len(set(matmuls)) < len(terms):
        return None
    *bare, last = terms
    if any(uses[each] > 1 for each in terms) or not all(isinstance(each, Contract) for each in bare):
        return None
    # A matrix is read once, in the epilogue.
    has_matrix = any((each.by_row and each.width > 1) or each.bits is not None for each in own[last].operands)
    if has_matrix or not _is_multiple(last, matmuls[-1], uses):
        return None
    earlier = (*level.earlier, *terms[1:])
    needed = behind([*level.results, *(left.value for left in level.lefts)], set(earlier))
    epilogue = replace(level, nodes=[node for node in needed if node not in earlier], earlier=earlier)
    return Terms(tuple((each,) for each in matmuls), epilogue, None if isinstance(last, Contract) else own[last])


def _is_multiple(term: Node, matmul: Contract, uses: Counter[Node]) -> bool:
    """Whether the term is the matmul times or over other values, and nothing else reads anything on the way."""
    while isinstance(term, Apply) and term.op in (multiply, divide, negative):
        inner = [each for each in term.inputs if matmul in behind([each], set())]
        if len(inner) > 1 or uses[inner[0]] > 1 or (term.op is divide and inner[0] is not term.inputs[0]):
            return False
        (term,) = inner
    return term is matmul
