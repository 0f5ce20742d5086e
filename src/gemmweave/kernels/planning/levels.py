"""Sorts a lowered graph into levels. A level is some matmuls of one width, and the epilogue on their accumulators.

A GEMM is one level, and a chain has one for each layer. `relu(x @ a.T) @ b.T + x @ c.T` has two: the first multiplies
by a, and leaves the ReLU as a left operand; the second multiplies by b and by c, and adds them.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, wraps
from itertools import permutations
from typing import TypeVar

from gemmweave.ir.composites import Composite, Statistics, elementwise_inputs
from gemmweave.ir.graph import Graph, Output
from gemmweave.ir.nodes import Apply, Cast, Contract, Iota, Literal, Load, Node, Scalar, ancestors
from gemmweave.ir.ops import add, cos, relu, sin, where

T = TypeVar("T")
End = Cast | Output | None  # why a level must finish a value: as a left operand, as an output, or to keep it whole


@dataclass(frozen=True, eq=False)
class Level:
    width: int
    nodes: Sequence[Node]  # all that it loads, multiplies or computes, in order
    _: KW_ONLY
    earlier: tuple[Node, ...] = ()  # unrounded values that it takes from earlier levels
    # What it leaves behind.
    lefts: tuple[Cast, ...] = ()  # operands of later matmuls and outer sums
    kept: tuple[Node, ...] = ()  # later levels' `earlier`
    outputs: tuple[Output, ...] = ()

    @cached_property
    def matmuls(self) -> tuple[Contract, ...]:
        """A level that only prepares an input, or applies a norm, has none."""
        return tuple(node for node in self.nodes if isinstance(node, Contract))

    @cached_property
    def operands(self) -> tuple[Load, ...]:
        return tuple(node for node in self.nodes if isinstance(node, Load))

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return tuple(node for node in self.nodes if isinstance(node, Scalar))

    @cached_property
    def constant_rows(self) -> tuple[Iota | Literal, ...]:
        return tuple(node for node in self.nodes if isinstance(node, Iota | Literal))

    @cached_property
    def inputs(self) -> tuple[Node, ...]:
        """What the epilogue takes."""
        return *self.matmuls, *self.earlier, *self.operands, *self.constant_rows, *self.scalars

    @cached_property
    def composites(self) -> tuple[Composite, ...]:
        return tuple(node for node in self.nodes if isinstance(node, Composite))

    @cached_property
    def statistics(self) -> tuple[Statistics, ...]:
        """What the epilogue also takes of each row, for its composites."""
        return tuple(dict.fromkeys(each.statistics for each in self.composites))

    @cached_property
    def written(self) -> tuple[Output, ...]:
        """The outputs that the epilogue writes. The mainloop writes the others."""
        return tuple(output for output in self.outputs if not output.mainloop)

    @cached_property
    def results(self) -> tuple[Node, ...]:
        """The values that the epilogue returns."""
        values = (*map(self.result_for, self.lefts), *self.kept, *(output.source for output in self.written))
        return tuple(dict.fromkeys(values))

    def ends_in_relu(self, left: Cast) -> bool:
        """Such a ReLU is left to the instruction that rounds the operand, where it costs nothing."""
        return isinstance(left.value, Apply) and left.value.op is relu and left.value in self.nodes

    def result_for(self, left: Cast) -> Node:
        return left.value.inputs[0] if self.ends_in_relu(left) else left.value

    @cached_property
    def computed(self) -> tuple[Node, ...]:
        """The nodes that the epilogue computes, in order."""
        inputs = set(self.inputs)
        return tuple(
            node for node in ancestors(self.results, inputs.__contains__, elementwise_inputs) if node not in inputs
        )

    def only_tests(self, value: Node) -> bool:
        """Whether the epilogue takes this input as the condition of a `where`, and in no other way."""
        operands = (
            each.inputs[1:] if isinstance(each, Apply) and each.op is where else each.inputs for each in self.computed
        )
        return value not in self.results and all(value not in each for each in operands)

    @property
    def is_periodic(self) -> bool:
        """Whether the epilogue takes a sine or a cosine."""
        return any(isinstance(node, Apply) and node.op in (sin, cos) for node in self.computed)

    @cached_property
    def cost(self) -> int:
        """The epilogue's instructions for one element."""
        others = sum(isinstance(node, Cast | Composite) for node in self.computed)
        return (
            2 * others
            + 3 * sum(each.is_quantized for each in self.outputs)
            + len(self.constant_rows)
            + sum(node.op.cost for node in self.computed if isinstance(node, Apply))
        )

    @cached_property
    def special(self) -> int:
        """How many of those instructions go to the special-function units."""
        return sum(node.op.special for node in self.computed if isinstance(node, Apply))


def once_per_graph(derive: Callable[[Graph], T]) -> Callable[[Graph], T]:
    """A cache for as long as the graph lives. Levels are compared by identity, so none may be derived twice."""

    @wraps(derive)
    def remembered(graph: Graph) -> T:
        known: dict[object, T] = graph.derived
        return known[derive] if derive in known else known.setdefault(derive, derive(graph))

    return remembered


@once_per_graph
def levels_of(graph: Graph) -> tuple[Level, ...]:
    """The levels, in the order in which a kernel computes them.

    A level exists to finish some values, its ends, which have one depth and one width. It takes all that they need and
    that no earlier level has computed. So a matmul belongs to the first level that needs its result, and a skip
    connection holds no accumulators in the meantime.
    """
    return levels_with(graph, held=())


def levels_with(graph: Graph, held: Collection[Cast]) -> tuple[Level, ...]:
    """The levels of a kernel that holds these values rounded, where later epilogues can read them too."""
    depth, wholes = _depths(graph, held)
    lefts = [left for left in dict.fromkeys((*graph.factors, *held)) if isinstance(left, Cast)]
    ends: list[tuple[End, Node]] = [(left, left.value) for left in lefts] + [(None, whole) for whole in wholes]
    ends += [(output, output.anchor) for output in graph.outputs if not output.is_outer_sum]
    groups: dict[tuple[int, int], list[tuple[End, Node]]] = defaultdict(list)
    for end, value in ends:
        groups[depth[value], value.width].append((end, value))

    done: set[Node] = set()
    drafts = []
    for (_, width), members in sorted(groups.items(), key=lambda group: group[0][0]):
        values = [value for _, value in members]
        # A composite's rows come whole from an earlier level, even if they need no matmul.
        composites = (node for node in behind(values, done) if isinstance(node, Composite) and node not in done)
        known = done | {node.rows for node in composites}
        needed = behind(values, known)
        fresh = [node for node in needed if node not in known]
        drafts.append((width, members, fresh, [node for node in needed if node in known]))
        done.update(node for node in fresh if depth[node] > 0)  # what needs no matmul is cheaper to redo
        done.update(end for end, _ in members if isinstance(end, Cast) and end in held)

    needed_later = {node for *_, earlier in drafts for node in earlier if node in done and node not in held}
    return tuple(
        Level(
            width,
            fresh,
            earlier=tuple(earlier),
            lefts=tuple(end for end, _ in members if isinstance(end, Cast)),
            kept=tuple(node for node in fresh if node in needed_later or (None, node) in members),
            outputs=tuple(end for end, _ in members if isinstance(end, Output)),
        )
        for width, members, fresh, earlier in drafts
    )


def behind(values: Iterable[Node], known: set[Node]) -> tuple[Node, ...]:
    """What one epilogue needs for these values: everything back to the matmuls, and to what is known."""
    return ancestors(values, stop=lambda node: node in known or isinstance(node, Contract))


def _depths(graph: Graph, held: Collection[Cast]) -> tuple[dict[Node, int], list[Node]]:
    """How many levels each node must wait for, and the values that must be whole before anything is made of them.

    Those are a composite's rows, and a computed column that is broadcast to a wider value.
    """
    depth: dict[Node, int] = {}
    wholes: dict[Node, None] = {}
    for node in graph.nodes:
        waits_for: list[Node] = []
        if isinstance(node, Composite):
            waits_for = [node.rows]
        elif isinstance(node, Apply):
            waits_for = [child for child in node.inputs if depth[child] > 0 and child.width != node.width]
        wholes |= dict.fromkeys(waits_for)
        if not isinstance(node, Contract):
            waits_for = [*waits_for, *(child for child in node.inputs if child in held)]
        deepest = max((depth[child] + 1 if child in waits_for else depth[child] for child in node.inputs), default=0)
        depth[node] = deepest + 1 if isinstance(node, Contract) else deepest
    return depth, list(wholes)


@once_per_graph
def sole_addends(graph: Graph) -> Mapping[Contract, Load]:
    """The matmuls and operands that are added to each other, and used for nothing else."""
    uses = Counter(child for node in graph.nodes for child in node.inputs)
    uses.update(output.value for output in graph.outputs)
    return {
        matmul: operand
        for node in graph.nodes
        if isinstance(node, Apply) and node.op is add
        for matmul, operand in permutations(node.inputs)
        if isinstance(matmul, Contract) and isinstance(operand, Load) and uses[matmul] == uses[operand] == 1
        if matmul.width == operand.width
    }
