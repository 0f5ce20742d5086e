"""A program as a sequence of the smallest steps that a kernel can do. It may be cut between any two."""

from collections.abc import Mapping
from dataclasses import dataclass

from gemmweave.ir.graph import Graph, Matmul, Node, Norm, Operand, Output, ancestors
from gemmweave.plan.memo import once_a_graph
from gemmweave.plan.stages import stages_of


@dataclass(frozen=True)
class Steps:
    # Each step's main work: a matmul, a norm, or an elementwise value or an output that follows neither.
    anchors: tuple[Node | Output, ...]
    # Everything else joins the step of its latest input. What needs only arguments has no home: it is
    # computed again wherever it is used.
    homes: Mapping[Node | Output, int]
    last_uses: Mapping[Node, int]  # of the values that a later step needs

    def __len__(self) -> int:
        return len(self.anchors)


@once_a_graph
def steps_of(graph: Graph) -> Steps:
    anchors: list[Node | Output] = []
    homes: dict[Node | Output, int] = {}

    def place(each: Node | Output, home: int | None) -> None:
        homes[each] = len(anchors) if home is None else home
        if home is None:
            anchors.append(each)

    def latest(node: Node) -> int | None:
        return max((homes[child] for child in node.inputs if child in homes), default=None)

    def width(step: int) -> int:
        anchor = anchors[step]
        return anchor.value.width if isinstance(anchor, Output) else anchor.width

    for stage in stages_of(graph):
        # Norms first and matmuls by their left operand, so that those which one kernel can do are neighbours.
        lefts = [matmul.left for matmul in stage.matmuls]
        matmuls = sorted(stage.matmuls, key=lambda matmul: lefts.index(matmul.left))
        for node in dict.fromkeys((*stage.norms, *matmuls, *stage.body, *stage.lefts)):
            home = latest(node)
            if node in homes or (home is None and not isinstance(node, Matmul | Norm) and node not in stage.lefts):
                continue
            alone = isinstance(node, Matmul | Norm) or home is None or width(home) != node.width
            place(node, None if alone else home)
        for output in stage.outputs:
            home = homes.get(output.value)
            beside_a_matmul = home is not None and isinstance(anchors[home], Matmul)
            place(output, home if beside_a_matmul or not output.reduction else None)

    last_uses: dict[Node, int] = {}
    for user, home in homes.items():
        for used in (user.value,) if isinstance(user, Output) else user.inputs:
            if homes.get(used, home) < home:
                last_uses[used] = max(last_uses.get(used, 0), home)
    return Steps(tuple(anchors), homes, last_uses)


def may_overwrite(graph: Graph, output: Output, operand: Operand) -> bool:
    """Whether `output` may lie exactly on `operand`: each element is read before its own place is written,
    however the program is cut."""
    stages, homes = stages_of(graph), steps_of(graph).homes
    writer = next(index for index, stage in enumerate(stages) if output in stage.outputs)
    multiplied = any(matmul.left is operand for stage in stages[writer:] for matmul in stage.matmuls)
    read_later = any(operand in stage.operands for stage in stages[writer + 1 :])

    def reads(user: Node | Output) -> bool:
        return operand in ancestors([user.value] if isinstance(user, Output) else user.inputs, homes.__contains__)

    before = set(ancestors([output.value]))
    elsewhere = any(reads(user) for user, home in homes.items() if user not in before and home != homes[output])
    return not (multiplied or read_later or elsewhere or output.reduction)
