"""Cuts a graph into stages. A stage is some matmuls of one width, and the epilogue on their sums."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

from gemmweave.ir.graph import Apply, Cast, Graph, Matmul, Node, Norm, Operand, Output, Scalar, ancestors
from gemmweave.ir.ops import add, relu
from gemmweave.plan.memo import once_a_graph


@dataclass(frozen=True, eq=False)
class Stage:
    width: int
    matmuls: tuple[Matmul, ...]  # none in a stage that only prepares an input, or applies a norm
    # The epilogue takes the sums and these, and computes `body` in order.
    scalars: tuple[Scalar, ...]
    operands: tuple[Operand, ...]
    earlier: tuple[Node, ...]  # unrounded values from earlier stages
    body: tuple[Node, ...]
    # What it leaves behind.
    lefts: tuple[Cast, ...]  # left operands of later matmuls
    kept: tuple[Node, ...]  # later stages' `earlier`
    outputs: tuple[Output, ...]

    @cached_property
    def inputs(self) -> tuple[Node, ...]:
        return (*self.matmuls, *self.earlier, *self.operands, *self.scalars)

    @cached_property
    def norms(self) -> tuple[Norm, ...]:
        """For each, the epilogue also takes its row's moments."""
        return tuple(node for node in self.body if isinstance(node, Norm))

    @cached_property
    def written(self) -> tuple[Output, ...]:
        """The outputs that the epilogue writes."""
        return tuple(output for output in self.outputs if not output.summed_input)

    @cached_property
    def results(self) -> tuple[Node, ...]:
        values = (*map(self.result_for, self.lefts), *self.kept, *(output.value for output in self.written))
        return tuple(dict.fromkeys(values))

    def rectifies(self, left: Cast) -> bool:
        """Whether `left` ends in a ReLU, which is then left to the instruction that rounds it."""
        return isinstance(left.value, Apply) and left.value.op is relu and left.value in self.body

    def result_for(self, left: Cast) -> Node:
        return left.value.inputs[0] if self.rectifies(left) else left.value

    @cached_property
    def computed(self) -> tuple[Node, ...]:
        """The part of `body` that the results need."""
        inputs = set(self.inputs)
        return tuple(node for node in ancestors(self.results, inputs.__contains__) if node not in inputs)

    @cached_property
    def cost(self) -> int:
        """The epilogue's instructions for one element."""
        return sum(
            node.op.cost if isinstance(node, Apply) else 2 * isinstance(node, Cast | Norm) for node in self.computed
        )

    @cached_property
    def special(self) -> int:
        """Those of them that go to the special-function units."""
        return sum(node.op.special for node in self.computed if isinstance(node, Apply))


def make_stage(
    width: int,
    fresh: Sequence[Node],
    earlier: Iterable[Node] = (),
    lefts: Iterable[Cast] = (),
    kept: Iterable[Node] = (),
    outputs: Iterable[Output] = (),
) -> Stage:
    """The stage that loads or computes the `fresh` nodes."""
    return Stage(
        width=width,
        matmuls=tuple(node for node in fresh if isinstance(node, Matmul)),
        scalars=tuple(node for node in fresh if isinstance(node, Scalar)),
        operands=tuple(node for node in fresh if isinstance(node, Operand)),
        earlier=tuple(earlier),
        body=tuple(node for node in fresh if not isinstance(node, Matmul | Scalar | Operand)),
        lefts=tuple(lefts),
        kept=tuple(kept),
        outputs=tuple(outputs),
    )


@once_a_graph
def stages_of(graph: Graph) -> tuple[Stage, ...]:
    """Each matmul is placed in the first stage that needs its sum, so a skip connection holds no registers."""
    depth: dict[Node, int] = {}
    wholes: dict[Node, None] = {}  # values that must be complete before anything is made of them
    for node in graph.nodes:
        waits_for = _needed_whole(node, depth)
        wholes |= dict.fromkeys(waits_for)
        steps = (depth[child] + (child in waits_for) for child in node.inputs)
        depth[node] = max(steps, default=0) + isinstance(node, Matmul)

    lefts = [left for left in dict.fromkeys(matmul.left for matmul in graph.matmuls) if isinstance(left, Cast)]
    ends: list[tuple[Cast | Output | None, Node]] = [(left, left.value) for left in lefts]
    ends += [(None, whole) for whole in wholes] + [(output, output.value) for output in graph.outputs]
    groups: dict[tuple[int, int], list[tuple[Cast | Output | None, Node]]] = defaultdict(list)
    for end, value in ends:
        groups[depth[value], value.width].append((end, value))

    done: set[Node] = set()
    drafts = []
    for (_, width), members in sorted(groups.items(), key=lambda group: group[0][0]):
        values = [value for _, value in members]
        cone = ancestors(values, lambda node: node in done or isinstance(node, Matmul))
        known = done | {node.value for node in cone if isinstance(node, Norm) and node not in done}
        cone = ancestors(values, lambda node: node in known or isinstance(node, Matmul))  # noqa: B023
        fresh = [node for node in cone if node not in known]
        drafts.append((width, members, fresh, [node for node in cone if node in known]))
        done.update(node for node in fresh if depth[node] > 0)  # what needs no matmul is cheaper to redo

    needed_later = {node for *_, earlier in drafts for node in earlier if node in done}
    return tuple(
        make_stage(
            width,
            fresh,
            earlier,
            lefts=(end for end, _ in members if isinstance(end, Cast)),
            kept=(node for node in fresh if node in needed_later or (None, node) in members),
            outputs=(end for end, _ in members if isinstance(end, Output)),
        )
        for width, members, fresh, earlier in drafts
    )


@once_a_graph
def sole_addends(graph: Graph) -> Mapping[Matmul, Operand]:
    """The matmuls and operands that are added to each other, and used for nothing else."""
    uses = Counter(child for node in graph.nodes for child in node.inputs)
    uses.update(output.value for output in graph.outputs)
    return {
        matmul: operand
        for node in graph.nodes
        if isinstance(node, Apply) and node.op is add
        for matmul, operand in permutations(node.inputs)
        if isinstance(matmul, Matmul) and isinstance(operand, Operand) and uses[matmul] == uses[operand] == 1
        if matmul.width == operand.width
    }


def _needed_whole(node: Node, depth: dict[Node, int]) -> tuple[Node, ...]:
    """A norm's rows, and a computed column that is broadcast."""
    if isinstance(node, Norm):
        return (node.value,)
    if isinstance(node, Apply):
        return tuple(child for child in node.inputs if depth[child] > 0 and child.width != node.width)
    return ()
