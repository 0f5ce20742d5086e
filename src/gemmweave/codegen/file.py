"""What every generated file has: a heading, named constants, a parameter struct, epilogues, an entry point."""

from collections.abc import Iterable, Mapping, Sequence
from textwrap import wrap
from typing import Any

from gemmweave.codegen.epilogue import epilogue_function
from gemmweave.codegen.names import Names, comment, identifier, type_name
from gemmweave.codegen.recipe import Kernel, Parameters
from gemmweave.codegen.wgmma import HEADER, Shape, wgmma_header
from gemmweave.ir.formula import formula
from gemmweave.ir.graph import Graph, Load, Matmul, Node, Operand, Output, Scalar
from gemmweave.plan.kernel import KernelPlan, Scratch
from gemmweave.plan.memory import Copy, Store, Tile
from gemmweave.plan.stages import Stage, stages_of


class Outline:
    """Names for a graph's ports and stages, and the program written out with them."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.names = graph, Names()
        for port in graph.ports:
            if isinstance(port, Output):
                self.names.give(port, f"y{graph.outputs.index(port)}" if len(graph.outputs) > 1 else "y")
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
                lines.append(f"{self.hidden[node]} = {formula(node, self.hidden)}")
            for output in stage.outputs:
                value = self.hidden.get(output.value) or formula(output.value, self.hidden)
                ending = {"absmax": "absmax({})", "row_sums": "({}).sum(-1)", "column_sums": "({}).sum(-2)"}
                lines.append(f"{self.names[output]} = {ending.get(output.reduction or '', '{}').format(value)}")
        return lines


class KernelFile(Outline):
    def __init__(self, plan: KernelPlan, family: str, scratch: Sequence[Scratch] = ()) -> None:
        super().__init__(plan.problem.graph)
        self._plan, self._family = plan, family
        self.parameters = Parameters(self.graph, self.names, scratch)
        self._constants: list[str] = []
        self._epilogues: list[str] = []

    @property
    def mma(self) -> str:
        return "gw::Wgmma" if self._plan.problem.gpu.has_wgmma else "gw::MmaSync"

    def constants(self, name: str, base: str = "", **members: Any) -> str:
        """Declares a struct of types, given as text, and numbers; None is left out. Returns its name."""
        name = type_name(name)
        lines = [f"using {key} = {value};" for key, value in members.items() if isinstance(value, str)]
        for kind in (int, bool):
            values = ", ".join(f"{key}={literal(value)}" for key, value in members.items() if type(value) is kind)
            lines += [
                f"static constexpr {kind.__name__} {line.rstrip(',').replace('=', ' = ')};" for line in wrap(values, 76)
            ]
        heading = f"struct {name} : {base} {{" if base else f"struct {name} {{"
        self._constants += [heading, *(f"  {line}" for line in lines), "};"]
        return name

    def source_of(self, load: Load, tile: Tile, copy: Copy) -> str:
        """The parameter that a copy reads."""
        return self.parameters.tensor_map(load, tile) if copy.kind == "tma" else self.parameters.tensor(load)

    def declare_store(self, store: Store, offset: int) -> str:
        output, name = store.output, self.names[store.output]
        if store.tile:
            plan = self.constants(name, Tile=tile_type(store.tile), stages=store.stages, offset=offset)
            return f"gw::TmaStore<{plan}> {name}({self.parameters.tensor_map(output, store.tile, store.swapped)});"
        kind = f"gw::DirectStore<{output.dtype.cuda}, /*Aligned=*/{literal(store.aligned)}>"
        return f"const {kind} {name}({self.parameters.tensor(output, store.swapped)});"

    def paired(self, operand: Operand) -> bool:
        """Whether its rows can be read two elements at a time."""
        order, alignment = self._plan.problem.layouts[operand]
        return order == "row" and alignment >= 2 * operand.dtype.size and operand.width % 2 == 0

    def load_matrix(self, operand: Operand, swapped: bool = False) -> str:
        paired = literal(self.paired(operand) and not swapped)
        return f"gw::load_matrix</*Paired=*/{paired}>({self.parameters.tensor(operand, swapped)}, at)"

    def epilogue(self, stage: Stage, reads: Mapping[Node, str], sinks: Iterable[tuple[Node, str]]) -> list[str]:
        """A lambda's lines: the stage's function on a patch `at`, with each result written to its sinks."""
        sums = {matmul: self.names[stage, matmul] for matmul in stage.matmuls}
        function = self.names.give((stage, "epilogue"), f"epilogue{stages_of(self.graph).index(stage)}")
        inputs = {
            node: sums[node] if node in sums and isinstance(node, Matmul) else self.names[node] for node in stage.inputs
        }
        self._epilogues += [*epilogue_function(function, stage, inputs, self.names), ""]

        arguments = [*sums.values(), *(reads[node] for node in (*stage.earlier, *stage.operands))]
        arguments += [self.parameters.scalar(scalar) for scalar in stage.scalars]
        call = f"gw::map<{function}>({', '.join(['at', *arguments])})"
        sinks = list(sinks)
        if len(sinks) == 1:
            body = [f"{sinks[0][1]}.write(at, {call});"]
        else:
            body = [f"const auto results = {call};"]
            for node, sink in sinks:
                index = f"[{stage.results.index(node)}]" if len(stage.results) > 1 else ""
                body.append(f"{sink}.write(at, results{index});")
        parameters = ", ".join(["auto at", *(f"const auto& {name}" for name in sums.values())])
        return [f"[&]({parameters}) {{", *indent(body), "}"]

    def finish(self, body: list[str], shapes: Sequence[Shape]) -> Kernel:
        plan, gpu = self._plan, self._plan.problem.gpu
        name = f"{self._family}_{identifier(self.graph.name)}"
        headers = {HEADER: wgmma_header(shapes)} if gpu.has_wgmma and shapes else {}
        choices = ", ".join(f"{key}={value}" for key, value in plan.choices.items())
        lines = [
            comment(f"Generated by gemmweave for {gpu.arch}."),
            "//",
            *(comment(f"  {line}") for line in self.formulas()),
            "//",
            *map(comment, wrap(choices, 110)),
            f"#define GW_ARCH {gpu.version}",
            *(f"#include <{header}>" for header in (*headers, f"{self._family}/kernel.cuh")),
            "",
            "namespace {",
            "",
            *self._constants,
            "",
            *self._epilogues,
            "}  // namespace",
            "",
            *self.parameters.declaration(),
            "",
            f'extern "C" __global__ void __launch_bounds__({plan.threads}, {plan.blocks_per_sm})',
            f"{name}(const __grid_constant__ Params p) {{",
            *indent(body),
            "}",
        ]
        fields, parameter_bytes = self.parameters.layout()
        return Kernel(
            name=name,
            arch=gpu.arch,
            source="\n".join(lines) + "\n",
            headers=headers,
            fields=fields,
            parameter_bytes=parameter_bytes,
            threads=plan.threads,
            shared_bytes=plan.shared_bytes,
            dependent=gpu.has_tma,
            grid=plan.grid,
        )


def literal(value: int) -> str:
    return str(value).lower()


def indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" if line else "" for line in lines]


def call_with(callee: str, function: list[str]) -> list[str]:
    """`callee(function);`, where the function spans lines."""
    return [f"{callee}({function[0]}", *function[1:-1], f"{function[-1]});"]


def tile_type(tile: Tile) -> str:
    transposed = ", true" if tile.transposed else ""
    return f"gw::Tile<{tile.dtype.cuda}, {tile.rows}, {tile.cols}, {tile.swizzle}{transposed}>"


def copy_type(copy: Copy, tile: Tile) -> str:
    aligned = literal(copy.bytes == 16)
    kinds = {
        "tma": f"gw::Tma<{tile.box}>",
        "cp_async": f"gw::CpAsync<{copy.bytes}>",
        "sync": f"gw::Sync<{aligned}>",
    }
    return kinds[copy.kind]
