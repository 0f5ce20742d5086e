"""Names for a graph's ports and hidden values, and the program written out with them."""

from gemmweave.ir.dtypes import UINT8
from gemmweave.ir.formula import formula
from gemmweave.ir.graph import Graph, Output
from gemmweave.ir.nodes import Cast, Node, Scalar
from gemmweave.kernels.codegen.names import Names
from gemmweave.kernels.planning.levels import levels_of


class Outline:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.names = graph, Names()
        for port in graph.ports:
            if isinstance(port, Output):
                self.names.give(port, graph.name_of(port))
            else:
                self.names.give(port, port.name if isinstance(port, Scalar) else port.argument.name)
        self.hidden: dict[Node, str] = {}
        for index, level in enumerate(levels_of(graph)):
            for node in (*level.lefts, *level.kept):
                self.hidden[node] = self.names.give(node, f"h{index}")
            for matmul in level.matmuls:
                self.names.give((matmul, "accumulators"), f"acc{index}")

    def formulas(self) -> list[str]:
        """A line of Python for each hidden value and each output."""
        lines = []
        for level in levels_of(self.graph):
            computed = (node for node in dict.fromkeys((*level.kept, *level.lefts)) if node.inputs)
            lines += [f"{self.hidden[node]} = {formula(node, self.hidden)}" for node in computed]
            for output in level.outputs:
                value = Cast(output.value, UINT8) if output.dtype is UINT8 else output.value
                lines.append(f"{self.names[output]} = {self.hidden.get(value) or formula(value, self.hidden)}")
        return lines + [f"{self.names[each]} = {formula(each.value, self.hidden)}" for each in self.graph.outer_sums]
