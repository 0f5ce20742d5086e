"""Names for a graph's ports and stages, and the program written out with them."""

from gemmweave.codegen.names import Names
from gemmweave.ir.formula import formula
from gemmweave.ir.graph import Graph, Node, Output, Scalar
from gemmweave.plan.stages import stages_of

_ENDINGS = {None: "{}", "absmax": "absmax({})", "packbits": "packbits({})", "column_sums": "({}).sum(-2)"}


class Outline:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.names = graph, Names()
        for port in graph.ports:
            if isinstance(port, Output):
                self.names.give(port, graph.name_of(port))
            else:
                self.names.give(port, port.name if isinstance(port, Scalar) else port.argument.name)
        self.hidden: dict[Node, str] = {}
        for index, stage in enumerate(stages_of(graph)):
            for node in (*stage.lefts, *stage.kept):
                self.hidden[node] = self.names.give(node, f"h{index}")
            for matmul in stage.matmuls:
                self.names.give((stage, matmul), f"sum{index}")

    def formulas(self) -> list[str]:
        lines = []
        for stage in stages_of(self.graph):
            for node in dict.fromkeys((*stage.kept, *stage.lefts)):
                lines += [f"{self.hidden[node]} = {formula(node, self.hidden)}"] if node.inputs else []
            for output in stage.outputs:
                value = self.hidden.get(output.source) or formula(output.source, self.hidden)
                ending = _ENDINGS.get(output.reduction, "({}).sum(-1)")
                lines.append(f"{self.names[output]} = {ending.format(value)}")
        return lines
