"""A program as a sequence of the smallest steps that a kernel can do. It may be cut between any two.

`relu(rms_norm(x) @ a.T + bias) @ b.T` has three steps: the norm, the first matmul with its bias and ReLU, and the
second matmul. `plan={"cuts": ...}` and the tuning files count these steps, so their order must not change.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from gemmweave.ir.composites import Composite
from gemmweave.ir.graph import Graph, Output
from gemmweave.ir.nodes import Apply, Contract, Load, Node, Over, Weight, ancestors
from gemmweave.ir.routing import Gathered, GroupOperand, Routed
from gemmweave.ir.shaping import Concat
from gemmweave.kernels.planning.levels import levels_of, once_per_graph
from gemmweave.transforms.lower import is_large


@dataclass(frozen=True)
class Steps:
    # Each step's main work: a matmul, a composite, or an elementwise value or an output that follows neither, as an
    # outer sum does.
    anchors: tuple[Node | Output, ...]
    # The step of each value and output. One that is no anchor joins the step of its latest input. What needs only
    # arguments has no home: it is computed again wherever it is used.
    homes: Mapping[Node | Output, int]
    last_uses: Mapping[Node, int]  # of the values that a later step needs

    def __len__(self) -> int:
        return len(self.anchors)


@once_per_graph
def steps_of(graph: Graph) -> Steps:
    anchors: list[Node | Output] = []
    homes: dict[Node | Output, int] = {}

    def start_step(anchor: Node | Output) -> None:
        homes[anchor] = len(anchors)
        anchors.append(anchor)

    def width_of(step: int) -> int:
        anchor = anchors[step]
        return anchor.source.width if isinstance(anchor, Output) else anchor.width

    summed = {each for output in graph.outer_sums if is_large(output.value) for each in output.sides}
    column_sums = [each for each in graph.outputs if each.over is Over.LEADING and each.source in summed]

    def start_outer_sums() -> None:
        """Each comes as soon as its operands are there, so that those need not be kept for long.

        A large one's operand's column sums follow it, so that one kernel can do both.
        """
        for output in graph.outer_sums:
            if output not in homes and all(isinstance(each, Load) or each in homes for each in output.sides):
                own = (each for each in column_sums if each.source in output.sides and each not in homes)
                for each in (output, *own):
                    start_step(each)

    apart = _looked_up_apart(graph)
    start_outer_sums()
    for level in levels_of(graph):
        # Composites first and matmuls by their left operand, so that those which one kernel can do are neighbours.
        lefts = [matmul.left for matmul in level.matmuls]
        matmuls = sorted(level.matmuls, key=lambda matmul: lefts.index(matmul.left))
        for node in [*level.composites, *matmuls, *level.nodes, *level.lefts]:
            if node in homes:
                continue
            latest = max((homes[child] for child in node.inputs if child in homes), default=None)
            if (
                isinstance(node, Contract | Composite)
                or (latest is None and (node in level.lefts or node in apart))
                or (latest is not None and width_of(latest) != node.width)
            ):
                start_step(node)
            elif latest is not None:
                homes[node] = latest
        for output in (each for each in level.outputs if each not in column_sums):
            home = homes.get(output.anchor)
            # A sum over rows leaves a part for each strip of 16, and a group's strips start anywhere.
            is_ragged = bool(graph.ends and output.over and output.over.takes_rows)
            if output.is_quantized:  # a GEMM may have no registers for whole blocks
                start_step(output)
            elif home is not None and (output.is_plain or (isinstance(anchors[home], Contract) and not is_ragged)):
                homes[output] = home
            else:
                start_step(output)
        start_outer_sums()

    last_uses: dict[Node, int] = {}
    for user, home in homes.items():
        for used in _inputs(user):
            if homes.get(used, home) < home:
                last_uses[used] = max(last_uses.get(used, 0), home)
    return Steps(tuple(anchors), homes, last_uses)


def _looked_up_apart(graph: Graph) -> set[Node]:
    """The values that need only arguments, and yet a step of their own, since only a rows kernel can look them up."""
    multiplied, gathered, looked_up = set[Node](), set[Node](), set[Node]()
    for node in graph.nodes if graph.is_routed else ():
        if isinstance(node, Contract) or multiplied.intersection(node.inputs):
            multiplied.add(node)
        elif isinstance(node, Gathered) or gathered.intersection(node.inputs):
            gathered.add(node)
        elif isinstance(node, GroupOperand) or looked_up.intersection(node.inputs):
            looked_up.add(node)
    in_epilogues = {each for node in multiplied if isinstance(node, Apply) for each in node.inputs}
    return gathered & in_epilogues | (gathered | looked_up) & {y.source for y in graph.outputs if not y.is_plain}


def may_overwrite(graph: Graph, output: Output, operand: Load) -> bool:
    """Whether the output may lie exactly on the operand.

    It may if each element is read before its own place is written, however the program is cut.
    """
    is_index = any(operand in each.lookups for each in graph.loads) or isinstance(output.value, Routed)
    if operand.lookups or is_index or operand in graph.ends:
        return False
    if graph.outer_sums:  # any other use may come last
        uses = [*(y.value for y in graph.outputs if y is not output), *graph.matmuls]
        uses += [node for node in graph.nodes if isinstance(node, Composite | Concat)]
        return output.is_plain and output.merged is None and operand not in ancestors(uses)
    levels, homes = levels_of(graph), steps_of(graph).homes
    writer = next(index for index, level in enumerate(levels) if output in level.outputs)
    is_multiplied = any(matmul.left is operand for level in levels[writer:] for matmul in level.matmuls)
    is_read_later = any(operand in level.operands for level in levels[writer + 1 :])
    before = set(ancestors([output.anchor]))
    others = (user for user, home in homes.items() if user not in before and home != homes[output])
    is_read_elsewhere = any(operand in ancestors(_inputs(user), stop=homes.__contains__) for user in others)
    is_reduced = any(isinstance(node, Composite) and node.op.reduces for node in graph.nodes)  # and so read again
    if is_reduced or output.is_quantized or output.merged is not None or isinstance(output.value, Concat):
        return False
    return output.is_plain and not (isinstance(operand, Weight) or is_multiplied or is_read_later or is_read_elsewhere)


def _inputs(user: Node | Output) -> tuple[Node, ...]:
    if isinstance(user, Output):
        return user.sides or (user.anchor,)
    return user.inputs
