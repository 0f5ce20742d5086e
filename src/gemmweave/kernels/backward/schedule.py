"""The order of the work on one tile of rows, which no choice of a plan changes.

Every 16-bit value is *held*: rounded into a tile of shared memory, from where a matmul, an outer sum or a later
epilogue reads it. For `relu(x @ a.T) @ b.T` the levels are

    0   h = relu(x @ a.T)
    1   dz = where(h, dy @ b, 0)      while db += dy.T @ h
    2   dx = dz @ a                   while da += dz.T @ x
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from gemmweave.ir.dtypes import DType
from gemmweave.ir.graph import Graph, Output
from gemmweave.ir.nodes import Apply, Cast, Contract, Load, Node
from gemmweave.kernels.planning.levels import Level, levels_with, once_per_graph
from gemmweave.kernels.planning.terms import sum_in


@dataclass(frozen=True, eq=False)
class Schedule:
    graph: Graph

    @property
    def dtype(self) -> DType:
        return self.graph.factors[0].dtype

    @cached_property
    def held(self) -> tuple[Cast, ...]:
        operands = {each for node in self.graph.nodes if isinstance(node, Apply) for each in node.inputs}
        casts = (node for node in self.graph.nodes if isinstance(node, Cast) and node.dtype is self.dtype)
        return tuple(each for each in casts if each in self.graph.factors or (each in operands and each.width > 1))

    @cached_property
    def levels(self) -> tuple[Level, ...]:
        return levels_with(self.graph, set(self.held))

    @cached_property
    def inputs(self) -> Mapping[Load, int]:
        """The arrays whose rows are loaded into tiles, each with the first level that needs it."""
        matrices = (each for each in self.graph.loads if each.by_row and each.width > 1 and each.dtype is self.dtype)
        loads = dict.fromkeys([*(each for each in self.graph.factors if isinstance(each, Load)), *matrices])
        return {load: min(self.reads(load)) for load in loads if self.reads(load)}

    @cached_property
    def made_in(self) -> Mapping[Node, int]:
        return {left: index for index, level in enumerate(self.levels) for left in level.lefts}

    @cached_property
    def summed_in(self) -> Mapping[Output, int]:
        """The level that starts each outer sum. It is one past the last, if that makes an operand."""
        return {y: max(self.made_in.get(each, -1) for each in y.value.inputs) + 1 for y in self.graph.outer_sums}

    def multiplied_in(self, value: Node) -> list[int]:
        return [index for index, level in enumerate(self.levels) if any(each.left is value for each in level.matmuls)]

    def sums_of(self, value: Node) -> list[int]:
        return [index for output, index in self.summed_in.items() if value in output.value.inputs]

    def read_by_epilogues(self, value: Node) -> list[int]:
        return [index for index, level in enumerate(self.levels) if value in (*level.earlier, *level.operands)]

    def reads(self, value: Node) -> list[int]:
        return [*self.multiplied_in(value), *self.sums_of(value), *self.read_by_epilogues(value)]

    @cached_property
    def epilogues(self) -> tuple[Level, ...]:
        """Each level with one matmul for each set of accumulators."""
        return tuple(terms.epilogue if (terms := sum_in(each)) and not terms.scaling else each for each in self.levels)

    def products(self, index: int) -> list[tuple[Contract, Contract]]:
        """Each matmul of a level, after the one whose accumulators it adds to, which may be itself."""
        own, all_matmuls = self.epilogues[index].matmuls, self.levels[index].matmuls
        return [*zip(own, own, strict=True), *((own[0], each) for each in all_matmuls if each not in own)]

    @cached_property
    def hidden_width(self) -> int:
        """The width that blocks can share out by columns, since nothing runs along it; or 0."""
        graph = self.graph
        width = max(each.width for each in (*graph.factors, *graph.matmuls))
        along = [*(matmul.left for matmul in graph.matmuls), *(each for level in self.levels for each in level.kept)]
        is_square = any(all(each.width == width for each in y.value.inputs) for y in graph.outer_sums)
        return 0 if is_square or any(each.width == width for each in along) else width


schedule_of = once_per_graph(Schedule)
