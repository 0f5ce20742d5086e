"""Cuts a graph into stages. A stage is some matmuls of one width, and the epilogue on their sums."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, lru_cache

from gemmweave.errors import UnsupportedError
from gemmweave.ir.formula import formula
from gemmweave.ir.graph import Apply, Cast, Graph, Matmul, Node, Norm, Operand, Output, Scalar, ancestors
from gemmweave.ir.ops import relu


@dataclass(frozen=True, eq=False)
class Stage:
    width: int
    matmuls: tuple[Matmul, ...]  # none in a stage that only prepares an input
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
    def results(self) -> tuple[Node, ...]:
        values = (*map(self.result_for, self.lefts), *self.kept, *(output.value for output in self.outputs))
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
        return sum(node.op.cost if isinstance(node, Apply) else 2 * isinstance(node, Cast) for node in self.computed)


@lru_cache(maxsize=64)
def stages_of(graph: Graph) -> tuple[Stage, ...]:
    """Each matmul is placed in the first stage that needs its sum, so a skip connection holds no registers."""
    depth: dict[Node, int] = {}
    for node in graph.nodes:
        depth[node] = max((depth[child] for child in node.inputs), default=0) + isinstance(node, Matmul)
    lefts = [left for left in dict.fromkeys(matmul.left for matmul in graph.matmuls) if isinstance(left, Cast)]
    groups: dict[tuple[int, int], list[Cast | Output]] = defaultdict(list)
    ends: list[Cast | Output] = [*lefts, *graph.outputs]
    for end in ends:
        groups[depth[end.value], end.value.width].append(end)

    done: set[Node] = set()
    drafts = []
    for (_, width), members in sorted(groups.items(), key=lambda group: group[0][0]):
        cone = ancestors((end.value for end in members), lambda node: node in done or isinstance(node, Matmul))
        _check(cone, width, depth)
        fresh = [node for node in cone if node not in done]
        drafts.append((width, members, fresh, [node for node in cone if node in done]))
        done.update(node for node in fresh if depth[node] > 0)  # what needs no matmul is cheaper to redo

    needed_later = {node for *_, earlier in drafts for node in earlier}
    return tuple(
        Stage(
            width=width,
            matmuls=tuple(node for node in fresh if isinstance(node, Matmul)),
            scalars=tuple(node for node in fresh if isinstance(node, Scalar)),
            operands=tuple(node for node in fresh if isinstance(node, Operand)),
            earlier=tuple(earlier),
            body=tuple(node for node in fresh if not isinstance(node, Matmul | Scalar | Operand)),
            lefts=tuple(end for end in members if isinstance(end, Cast)),
            kept=tuple(node for node in fresh if node in needed_later),
            outputs=tuple(end for end in members if isinstance(end, Output)),
        )
        for width, members, fresh, earlier in drafts
    )


def _check(cone: tuple[Node, ...], width: int, depth: dict[Node, int]) -> None:
    for node in cone:
        if isinstance(node, Norm):
            raise UnsupportedError(f"no kernel covers {'layer_norm' if node.centered else 'rms_norm'} yet")
        if depth[node] > 0 and node.width != width:
            raise UnsupportedError(
                f"no kernel yet broadcasts a computed column, here `{formula(node)}`, across {width} columns"
            )


def may_overwrite(graph: Graph, output: Output, operand: Operand) -> bool:
    """Whether `output` may lie exactly on `operand`: each element is read before its own place is written."""
    stages = stages_of(graph)
    writer = next(index for index, stage in enumerate(stages) if output in stage.outputs)
    multiplied = any(matmul.left is operand for stage in stages[writer:] for matmul in stage.matmuls)
    read_later = any(operand in stage.operands for stage in stages[writer + 1 :])
    return not (multiplied or read_later or output.reduction)
