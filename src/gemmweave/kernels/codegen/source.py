"""One kernel's CUDA file while a family writes it: named constants, a parameter struct, epilogues, an entry point."""

from collections.abc import Mapping, Sequence
from textwrap import wrap
from typing import Any

from gemmweave.ir.composites import Statistics
from gemmweave.ir.nodes import Iota, Literal, Node
from gemmweave.kernels.codegen.epilogue import epilogue_function
from gemmweave.kernels.codegen.names import comment, identifier, type_name
from gemmweave.kernels.codegen.outline import Outline
from gemmweave.kernels.codegen.parameters import Parameters, Placement
from gemmweave.kernels.codegen.recipe import Kernel, Text
from gemmweave.kernels.codegen.text import closure, indent, literal, table_function
from gemmweave.kernels.codegen.wgmma import MmaShape
from gemmweave.kernels.planning.levels import Level
from gemmweave.kernels.planning.plan import KernelPlan


class KernelSource:
    def __init__(self, plan: KernelPlan, family: str, placement: Placement) -> None:
        self.problem, self._plan, self._family = plan.problem, plan, family
        self._outline = Outline(plan.problem.graph)
        self.names = self._outline.names
        self.parameters = Parameters(plan.problem, self.names, placement)
        self.body: list[str] = []  # the entry point's lines
        self.mma_shapes: list[MmaShape] = []  # of the tensor-core instructions that it issues
        self.by_column = "gw::by_column"  # gives a patch of a row whose elements are a function of their column
        self._constants: list[str] = []
        self._tables: dict[str, list[str]] = {}
        self._epilogues: list[list[str]] = []

    def constants(self, name: str, base: str = "", **members: Any) -> str:
        """Declares a struct of types, given as text, and of numbers; None is left out. Returns the struct's name."""
        name = type_name(name)
        lines = [f"using {key} = {value};" for key, value in members.items() if isinstance(value, str)]
        for kind in (int, bool):
            values = ", ".join(f"{key}={literal(value)}" for key, value in members.items() if type(value) is kind)
            lines += [
                f"static constexpr {kind.__name__} {line.rstrip(',').replace('=', ' = ')};" for line in wrap(values, 76)
            ]
        heading = f"struct {name} : {base} {{" if base else f"struct {name} {{"
        self._constants += [heading, *indent(lines), "};"]
        return name

    def name_of(self, statistics: Statistics) -> str:
        """The variable that must hold them."""
        return self.names.give(statistics, "statistics")

    def gathered(self, statistics: Statistics, rows: str) -> str:
        """Declares them, for rows that a warp holds whole."""
        function = "row_reduce" if statistics.is_monoid else "row_statistics"
        call = f"gw::{function}<{statistics.cuda}, {statistics.rows.width}>({rows})"
        return f"const auto {self.name_of(statistics)} = {call};"

    def _constant_row(self, row: Iota | Literal) -> str:
        """An expression for the patch `at` of that row."""
        value = "float(column)"
        if isinstance(row, Literal):
            name = self.names.give((row, "table"), "table")
            self._tables[name], value = table_function(name, row.values), f"{name}(column)"
        return f"{self.by_column}(at, [](int column) {{ return {value}; }})"

    def mapped(self, level: Level, reads: Mapping[Node, str]) -> str:
        """Declares the level's function of one element, and returns its call on a patch `at`.

        `reads` has an expression for that patch of each operand, and of each value from an earlier level.
        """
        function = self.names.give((level, "epilogue"), f"epilogue{len(self._epilogues)}")
        inputs = {node: self.names.give(node, "term") for node in level.inputs if node not in level.matmuls}
        inputs |= {matmul: self.names[matmul, "accumulators"] for matmul in level.matmuls}
        statistics = {each: self.name_of(each) for each in level.statistics}
        self._epilogues.append(
            epilogue_function(function, level, inputs, statistics, self.names, self.problem.stays_in_fp32)
        )

        arguments = [inputs[matmul] for matmul in level.matmuls]
        arguments += [reads[node] for node in (*level.earlier, *level.operands)]
        arguments += [
            *map(self._constant_row, level.constant_rows),
            *map(self.parameters.scalar, level.scalars),
            *statistics.values(),
        ]
        return f"gw::{'map_periodic' if level.is_periodic else 'map'}<{function}>({', '.join(['at', *arguments])})"

    def epilogue(self, level: Level, reads: Mapping[Node, str], sinks: Sequence[tuple[Node, str]]) -> list[str]:
        """A lambda of a patch and its accumulators, which writes each of the level's results to its sinks."""
        call = self.mapped(level, reads)
        if len(sinks) == 1:
            body = [f"{sinks[0][1]}.write(at, {call});"]
        else:
            body = [f"const auto results = {call};"]
            for node, sink in sinks:
                index = f"[{level.results.index(node)}]" if len(level.results) > 1 else ""
                body.append(f"{sink}.write(at, results{index});")
        accumulators = (f"const auto& {self.names[matmul, 'accumulators']}" for matmul in level.matmuls)
        return closure(", ".join(["auto at", *accumulators]), body)

    def kernel(self) -> Kernel:
        plan, gpu = self._plan, self.problem.gpu
        name = f"{self._family}_{identifier(self.problem.graph.name)}"
        choices = ", ".join(f"{key}={value}" for key, value in plan.choices.items())
        heading = [f"Generated by gemmweave for {gpu.arch}.", "", *indent(self._outline.formulas()), ""]
        entry = [
            f"__global__ void __launch_bounds__({plan.threads}, {plan.blocks_per_sm})",
            f"{name}(const __grid_constant__ Params p) {{",
            *indent(self.body),
            "}",
        ]
        text = Text(
            heading="\n".join(comment(line).rstrip() for line in (*heading, *wrap(choices, 110))),
            header=f"{self._family}/kernel.cuh",
            shapes=tuple(self.mma_shapes) if gpu.has_wgmma else (),
            definitions="\n\n".join(map("\n".join, (self._constants, *self._tables.values(), *self._epilogues))),
            parameters="\n".join(self.parameters.declaration()),
            entry="\n".join(entry),
        )
        fields, parameter_bytes = self.parameters.layout()
        return Kernel(
            name=name,
            arch=gpu.arch,
            text=text,
            fields=fields,
            parameter_bytes=parameter_bytes,
            threads=plan.threads,
            shared_bytes=plan.shared_bytes,
            dependent=gpu.has_tma,
            grid=plan.grid,
        )
