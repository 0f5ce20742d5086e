"""The source of a backward kernel. include/backward/kernel.cuh runs it."""

from gemmweave.ir.graph import Output
from gemmweave.ir.nodes import Cast, Contract, Load, Node, Weight
from gemmweave.kernels.backward.plan import BackwardPlan
from gemmweave.kernels.codegen.access import declare_store, load_patch
from gemmweave.kernels.codegen.source import KernelSource
from gemmweave.kernels.codegen.text import call_with, closure, copy_type, indent, literal, tile_type
from gemmweave.kernels.codegen.wgmma import MmaShape
from gemmweave.kernels.planning.outputs import PartialSums


def emit(plan: BackwardPlan, source: KernelSource) -> None:
    _Emitter(plan, source).emit()


class _Emitter:
    def __init__(self, plan: BackwardPlan, source: KernelSource) -> None:
        self.plan, self.schedule = plan, plan.schedule
        self.source, self.names, self.parameters = source, source.names, source.parameters

    def emit(self) -> None:
        plan, schedule, source, names = self.plan, self.schedule, self.source, self.names
        source.constants(
            "plan",
            warps=4 * plan.warpgroups,
            slice=plan.slice,
            slices=plan.slices,
            warpgroups_offset=plan.offsets["warpgroups"],
            warpgroup_bytes=plan.warpgroup_bytes,
        )
        loads = [*plan.resident, *schedule.inputs, *plan.tables]
        sources = [self._copied(each) if each not in plan.tables else self._table(each) for each in loads]
        sinks = [declare_store(source, store, plan.offsets[store]) for store in plan.stores]
        sinks += [*map(self._tile_store, plan.stored_tiles), *map(self._sum, plan.partial_sums)]

        tile = self._row_operands() + [line for index in range(len(schedule.levels)) for line in self._level(index)]
        if not schedule.levels:
            tile.append("gw::Wgmma::wait<0>();")
        if last := self._outer_sums(len(schedule.levels)):
            started = closure("", self._after_meeting(len(schedule.levels)) + last)
            tile += [*self._inputs(len(schedule.levels)), *call_with("gw::last_sums", ["walk"], started)]
        tile += [f"{self._source(each)}.advance();" for each in schedule.inputs]
        under_way = [*plan.problem.graph.outer_sums, *plan.stored_tiles]
        source.body = [
            *sources,
            f"auto walk = gw::begin_walk<Plan>({', '.join(['p.size', *map(self._source, loads)])});",
            *sinks,
            "#pragma unroll 1",
            "for (; walk.begin_tile(); walk.tile += walk.step) {",
            *indent(tile),
            "}",
            *(f"{names[each]}.settle();" for each in under_way),
            *map(self._stored_sum, plan.partial_sums),
        ]

    def _uses_wgmma(self, cols: int, in_registers: bool) -> None:
        mma = self.plan.problem.gpu.instruction.row_for(self.schedule.dtype, self.schedule.dtype)
        assert mma
        self.source.mma_shapes.append(MmaShape(mma, cols, in_registers))

    # What lives throughout.

    def _source(self, load: Load) -> str:
        if load in self.schedule.inputs:
            return self.names.give((load, "rows"), f"{self.names[load]}_rows")
        return self.names[load]

    def _copied(self, load: Load) -> str:
        plan, tile, copy, name = self.plan, self.plan.tile(load), self.plan.copy(load), self._source(load)
        if isinstance(load, Weight):
            kind, own = "SharedWeight", {"height": load.height, "offset": plan.offsets[load]}
        else:
            kind, own = "InputRows", {"stages": plan.stages_of(load), "offset": plan.own_offsets[load]}
        constants = self.source.constants(
            name,
            "Plan",
            Tile=tile_type(tile),
            Copy=copy_type(copy, tile),
            width=load.width,
            **own,
            barriers=plan.offsets[load, "barriers"],
            sliced=plan.is_sliced(load.height if isinstance(load, Weight) else load.width),
        )
        return f"gw::{kind}<{constants}> {name}({self.parameters.copied(load, tile, copy)});"

    def _table(self, load: Load) -> str:
        sizes = {"width": load.width, "padded": self.plan.tables[load], "offset": self.plan.offsets[load]}
        name = self.names[load]
        constants = self.source.constants(name, "Plan", Element=load.dtype.cuda, **sizes, starts_accumulators=False)
        return f"gw::ColumnTable<{constants}> {name}({self.parameters.tensor(load)});"

    def _tile_store(self, output: Output) -> str:
        tensor_map = self.parameters.tensor_map(output, self.plan.tile(self.plan.stored_tiles[output]))
        return f"const gw::TileStore {self.names[output]} = {{{tensor_map}}};"

    def _is_swapped(self, output: Output) -> bool:
        return output.is_outer_sum and self.plan.orientations[output].tall is not output.value.inputs[0]

    def _sum(self, sums: PartialSums) -> str:
        plan, output, name = self.plan, sums.output, self.names[sums.output]
        if not output.is_outer_sum:
            sizes = {"width": output.cols, "cols": plan.cols(output.cols), "subtile": plan.subtile(output.cols)}
            constants = self.source.constants(name, "", **sizes, sliced=plan.is_sliced(output.cols))
            return f"gw::HeldColumnSums<{constants}> {name};"
        tall, wide, strips, cols = plan.orientations[output]
        self._uses_wgmma(cols, in_registers=False)
        constants = self.source.constants(
            name,
            "Plan",
            height=tall.width,
            width=wide.width,
            strips=strips,
            cols=cols,
            rows_sliced=plan.is_sliced(tall.width),
            cols_sliced=plan.is_sliced(wide.width),
            aligned=not self._is_swapped(output),
        )
        return f"gw::OuterSum<{constants}> {name};"

    def _stored_sum(self, sums: PartialSums) -> str:
        return f"{self.names[sums.output]}.store(walk, {self.parameters.parts(sums, self._is_swapped(sums.output))});"

    # One tile.

    def _row_operands(self) -> list[str]:
        """Loads the per-row operands before the first level, so that they have arrived when an epilogue needs them."""
        operands = dict.fromkeys(each for level in self.schedule.levels for each in level.operands if each.width == 1)
        return [
            f"const auto {self.names[x]} = gw::load_rows({self.parameters.tensor(x)}, walk.rows);" for x in operands
        ]

    def _inputs(self, index: int) -> list[str]:
        arriving = (load for load, first in self.schedule.inputs.items() if first == index)
        return [f"const auto {self._tile(load)} = {self._source(load)}.read();" for load in arriving]

    def _level(self, index: int) -> list[str]:
        plan, schedule, level = self.plan, self.schedule, self.schedule.epilogues[index]
        lines, outer_sums = self._inputs(index), self._outer_sums(index)
        known = {each for earlier in schedule.epilogues[:index] for each in earlier.statistics}
        lines += [self.source.gathered(each, self._floats(each.rows)) for each in level.statistics if each not in known]
        lines += map(self._declare_held, level.lefts)
        lines += [f"gw::Values<16, {plan.cols(each.width)}> {self._floats(each)};" for each in level.kept]
        sinks = [(level.result_for(left), self._held(left)) for left in level.lefts]
        sinks += [(each, self._floats(each)) for each in level.kept]
        sinks += [(output.source, self._output(output)) for output in level.outputs if output not in plan.stored_tiles]

        lefts = (each.left for each in schedule.levels[index].matmuls)
        constants = self.source.constants(
            self.names.give((level, "constants"), f"level{index}"),
            width=level.width,
            cols=plan.cols(level.width),
            subtile=plan.subtile(level.width),
            sliced=plan.is_sliced(level.width),
            is_first=index == 0,
            has_outer_sums=bool(outer_sums),
            meets_first=not plan.in_registers and any(schedule.made_in.get(each) == index - 1 for each in lefts),
        )
        parameters = ", ".join(f"auto& {self.names[each, 'accumulators']}" for each in level.matmuls)
        settling = [f"{self.names[each]}.settle();" for each in plan.stored_tiles if index == 0]
        products = closure(parameters, [*(self._product(*each, index) for each in schedule.products(index)), *settling])
        reads = {node: self._read(node, index) for node in (*level.earlier, *level.operands)}
        epilogue = self.source.epilogue(level, reads, sinks)
        accumulators = [[f"gw::Values<16, {plan.cols(level.width)}>{{}}"] for _ in level.matmuls]
        arguments = ["walk"], products, closure("", self._after_meeting(index) + outer_sums), epilogue, *accumulators
        return lines + call_with(f"gw::level<{constants}>", *arguments)

    def _declare_held(self, value: Cast) -> str:
        plan, name = self.plan, self._held(value)
        constants = self.source.constants(
            name,
            "Plan",
            Tile=tile_type(plan.tile(value)),
            width=plan.cols(value.width),
            offset=plan.own_offsets.get(value, 0),
            relu=self.schedule.levels[self.schedule.made_in[value]].ends_in_relu(value),
            has_tile=value in plan.own_offsets,
            is_summed=bool(self.schedule.sums_of(value)),
        )
        return f"gw::Held<{constants}> {name}(walk);"

    def _product(self, first: Contract, matmul: Contract, index: int) -> str:
        in_registers, shared = self.plan.from_registers(matmul.left, index), self.plan.weights[matmul.weight]
        self._uses_wgmma(self.plan.cols(matmul.width), in_registers)
        left = f"{self._held(matmul.left)}.fragment" if in_registers else self._tile(matmul.left)
        weight = f"{self.names[shared]}.tile()" + ("" if shared is matmul.weight else ".transposed()")
        accumulate = f"/*accumulate=*/{literal(first is not matmul)}"
        return f"gw::start_product({self.names[first, 'accumulators']}, {left}, {weight}, {accumulate});"

    def _outer_sums(self, index: int) -> list[str]:
        started = ((y, self.plan.orientations[y]) for y, at in self.schedule.summed_in.items() if at == index)
        return [f"{self.names[y]}.add({self._tile(each.tall)}, {self._tile(each.wide)});" for y, each in started]

    def _after_meeting(self, index: int) -> list[str]:
        """Refills the stages that the tile before has left, or stores the tiles that the level before has made."""
        if index == 0:
            return [f"{self._source(each)}.refill(walk);" for each in self.schedule.inputs]
        made = ((y, each) for y, each in self.plan.stored_tiles.items() if self.schedule.made_in[each] == index - 1)
        return [f"{self.names[y]}.start(walk, {self._tile(each)});" for y, each in made]

    def _read(self, node: Node, index: int) -> str:
        """How that level's epilogue reads the patch `at` of an operand, or of an earlier level's value."""
        level = self.schedule.levels[index]
        if node in level.matmuls:
            return "gw::already_added()"
        if node in self.schedule.held and node.width != level.width:
            return f"gw::first_column(gw::read_patch(walk, {self._tile(node)}, gw::Patch<16, 16>{{}}))"
        if node in self.schedule.held or (node in self.schedule.inputs and node.width > 1):
            read = "read_condition" if level.only_tests(node) else "read_patch"
            return f"gw::{read}(walk, {self._tile(node)}, at)"
        if node in level.earlier:
            floats = self._floats(node)
            return f"{floats}.read(at)" if node.width == level.width else f"gw::first_column({floats})"
        assert isinstance(node, Load)
        if node.width == 1:
            return self.names[node]
        return f"{self.names[node]}.read(at)" if node in self.plan.tables else load_patch(self.source, node)

    def _output(self, output: Output) -> str:
        is_repeated = self.plan.slice and output.is_plain and not self.plan.is_sliced(output.cols)
        return f"gw::first_slice(walk, {self.names[output]})" if is_repeated else self.names[output]

    # A node may be held in several forms at once, and each needs a name.

    def _held(self, node: Node) -> str:
        return self.names.give(node, f"h{self.schedule.made_in[node]}")

    def _tile(self, node: Node) -> str:
        if isinstance(node, Load):
            return self.names.give((node, "tile"), f"{self.names[node]}_tile")
        return f"{self._held(node)}.tile()"

    def _floats(self, node: Node) -> str:
        return self.names.give((node, "floats"), "floats")
