"""What every generated file has: a heading, named constants, a parameter struct, epilogues, an entry point."""

from collections.abc import Iterable, Mapping, Sequence
from textwrap import wrap
from typing import Any

from gemmweave.codegen.epilogue import epilogue_function
from gemmweave.codegen.names import comment, identifier, type_name
from gemmweave.codegen.outline import Outline
from gemmweave.codegen.recipe import Kernel, Parameters, Text
from gemmweave.codegen.wgmma import Shape
from gemmweave.ir.graph import Bits, Load, Node, Norm, Operand, Output
from gemmweave.plan.copies import Copy
from gemmweave.plan.kernel import KernelPlan
from gemmweave.plan.memory import Store, Tile
from gemmweave.plan.program import Plan
from gemmweave.plan.stages import Stage
from gemmweave.plan.sums import Reduced


class KernelFile(Outline):
    def __init__(self, plan: KernelPlan, family: str, program: Plan) -> None:
        super().__init__(plan.problem.graph)
        self._plan, self._family = plan, family
        self.parameters = Parameters(self.graph, self.names, program)
        self._constants: list[str] = []
        self._epilogues: list[list[str]] = []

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
        return self.parameters.tensor_map(load, tile) if copy.kind.by_map else self.parameters.tensor(load)

    def declare_store(self, store: Store, offset: int) -> str:
        output, name = store.output, self.names[store.output]
        if store.tile:
            plan = self.constants(name, Tile=tile_type(store.tile), stages=store.stages, offset=offset)
            return f"gw::TmaStore<{plan}> {name}({self.parameters.tensor_map(output, store.tile, store.swapped)});"
        kind = f"gw::DirectStore<{output.dtype.cuda}, /*Aligned=*/{literal(store.aligned)}>"
        return f"const {kind} {name}({self.parameters.tensor(output, store.swapped)});"

    def declare_reduction(self, reduced: Reduced) -> str:
        output, name = reduced.output, self.names[reduced.output]
        if not reduced.scratch:
            kind = f"gw::BitStore</*Words=*/{literal(self.contiguous(output, 4))}>"
            return f"const {kind} {name} = {{{self.parameters.tensor(output)}}};"
        scratch = self.parameters.scratch(reduced.scratch)
        if output.reduction == "absmax":
            return f"gw::AbsMax<Plan> {name}({self.parameters.tensor(output)}, {scratch});"
        return f"const gw::{'RowSums' if output.reduction == 'row_sums' else 'ColumnSums'} {name} = {{{scratch}}};"

    def contiguous(self, port: Load | Output, alignment: int) -> bool:
        """Whether its rows are, and start at multiples of this many bytes."""
        layout = self._plan.problem.layouts[port]
        return layout.order == "row" and layout.alignment >= alignment

    def run_of(self, operand: Operand) -> int:
        """How many of its elements a lane loads at a time."""
        for run in (8, 4, 2) if operand.dtype.size == 2 else (2,):
            if operand.width % run == 0 and self.contiguous(operand, run * operand.dtype.size):
                return run
        return 1

    def load_matrix(self, operand: Operand) -> str:
        if isinstance(operand, Bits):
            words = literal(self.contiguous(operand, 4) and operand.width % 32 == 0)
            return f"gw::load_bits</*Words=*/{words}>({self.parameters.tensor(operand)}, at)"
        return f"gw::load_matrix</*Run=*/{self.run_of(operand)}>({self.parameters.tensor(operand)}, at)"

    def moments_of(self, norm: Norm) -> str:
        return self.names.give((norm, "moments"), "moments")

    def mapped(self, stage: Stage, reads: Mapping[Node, str]) -> str:
        """Declares the stage's function of one element, and returns its call on a patch `at`."""
        function = self.names.give((stage, "epilogue"), f"epilogue{len(self._epilogues)}")
        inputs = {node: self.names[(stage, node) if node in stage.matmuls else node] for node in stage.inputs}
        moments = {norm: self.moments_of(norm) for norm in stage.norms}
        self._epilogues.append(epilogue_function(function, stage, inputs, moments, self.names))

        arguments = [inputs[matmul] for matmul in stage.matmuls]
        arguments += [reads[node] for node in (*stage.earlier, *stage.operands)]
        arguments += [*map(self.parameters.scalar, stage.scalars), *moments.values()]
        return f"gw::map<{function}>({', '.join(['at', *arguments])})"

    def epilogue(self, stage: Stage, reads: Mapping[Node, str], sinks: Sequence[tuple[Node, str]]) -> list[str]:
        """A lambda that writes each of the stage's results to its sinks."""
        call = self.mapped(stage, reads)
        if len(sinks) == 1:
            body = [f"{sinks[0][1]}.write(at, {call});"]
        else:
            body = [f"const auto results = {call};"]
            for node, sink in sinks:
                index = f"[{stage.results.index(node)}]" if len(stage.results) > 1 else ""
                body.append(f"{sink}.write(at, results{index});")
        sums = (f"const auto& {self.names[stage, matmul]}" for matmul in stage.matmuls)
        return closure(", ".join(["auto at", *sums]), body)

    def finish(self, body: list[str], shapes: Sequence[Shape]) -> Kernel:
        plan, gpu = self._plan, self._plan.problem.gpu
        name = f"{self._family}_{identifier(self.graph.name)}"
        choices = ", ".join(f"{key}={value}" for key, value in plan.choices.items())
        heading = [f"Generated by gemmweave for {gpu.arch}.", "", *(f"  {line}" for line in self.formulas()), ""]
        entry = [
            f"__global__ void __launch_bounds__({plan.threads}, {plan.blocks_per_sm})",
            f"{name}(const __grid_constant__ Params p) {{",
            *indent(body),
            "}",
        ]
        text = Text(
            heading="\n".join(comment(line).rstrip() for line in (*heading, *wrap(choices, 110))),
            header=f"{self._family}/kernel.cuh",
            shapes=tuple(shapes) if gpu.has_wgmma else (),
            definitions="\n\n".join(map("\n".join, (self._constants, *self._epilogues))),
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


def literal(value: int) -> str:
    return str(value).lower()


def indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" if line else "" for line in lines]


def closure(parameters: str, body: Iterable[str]) -> list[str]:
    return [f"[&]({parameters}) {{", *indent(body), "}"]


def call_with(callee: str, *closures: list[str], first: str = "") -> list[str]:
    """`callee(first, closures...);`, where the closures span lines."""
    arguments = [first] * bool(first) + ["\n".join(each) for each in closures]
    return f"{callee}({', '.join(arguments)});".split("\n")


def tile_type(tile: Tile) -> str:
    transposed = ", true" if tile.transposed else ""
    return f"gw::Tile<{tile.dtype.cuda}, {tile.rows}, {tile.cols}, {tile.swizzle}{transposed}>"


def copy_type(copy: Copy, tile: Tile) -> str:
    return copy.kind.cuda.format(box=tile.box, bytes=copy.bytes, aligned=literal(copy.bytes == 16))
