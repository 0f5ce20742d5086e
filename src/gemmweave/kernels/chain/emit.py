"""The source of a chain kernel. include/chain/kernel.cuh runs it."""

from typing import Any

from gemmweave.ir.nodes import Cast, Contract, Load, Node
from gemmweave.kernels.chain.plan import ChainPlan, Parking, Part, Stream, Table, WeightSource
from gemmweave.kernels.chain.tiling import STEP, Layer
from gemmweave.kernels.codegen.access import declare_reduction, declare_store, load_patch
from gemmweave.kernels.codegen.source import KernelSource
from gemmweave.kernels.codegen.text import call_with, closure, copy_type, literal, tile_type
from gemmweave.kernels.codegen.wgmma import MmaShape
from gemmweave.kernels.planning.tiles import padded
from gemmweave.target.copies import COVER


def emit(plan: ChainPlan, source: KernelSource) -> None:
    _Emitter(plan, source).emit()


class _Emitter:
    """The kernel declares what it keeps in shared memory, and then has a side that multiplies and one that loads."""

    def __init__(self, plan: ChainPlan, source: KernelSource) -> None:
        self.plan, self.tiling, self.residences = plan, plan.tiling, plan.tiling.residences
        self.source, self.names, self.parameters = source, source.names, source.parameters
        self.variables: dict[Part, str] = {}
        self.layer_types: list[str] = []

    def emit(self) -> None:
        plan, source, indices = self.plan, self.source, range(len(self.plan.layers))
        self._plan_constants()
        declared = (part for part in plan.parts if isinstance(part, Stream | Parking | WeightSource | Table))
        declarations = list(map(self._declare, declared))
        self.layer_types = list(map(self._layer_constants, indices))
        sinks = [declare_store(source, store, plan.places[store].offset) for store in plan.stores]
        sinks += [declare_reduction(source, each) for each in plan.reductions]
        layers = self._prefetches() + self._row_operands() + [line for index in indices for line in self._layer(index)]
        sides = [closure("auto tiles", [*sinks, *call_with("tiles", closure("const auto& walk", layers))])]
        if plan.ring:
            sides.append(closure("const auto& walk", list(filter(None, map(self._feed, indices)))))
        callee = f"gw::chain<Plan>({', '.join(['p.size', *self.variables.values()])})"
        source.body = [*declarations, "", *call_with(callee, *sides)]
        source.mma_shapes = [self._shape(matmul, layer) for layer in plan.layers for matmul in layer.level.matmuls]

    def _shape(self, matmul: Contract, layer: Layer) -> MmaShape:
        columns = layer.fold_cols if matmul in layer.promoted else layer.slice
        return MmaShape(self.plan.problem.mma(matmul), columns, in_registers=self.residences[matmul.left] != "parked")

    # Constants, and what is kept in shared memory.

    def _plan_constants(self) -> None:
        plan, ring = self.plan, self.plan.ring
        producer, consumer = plan.register_split or (0, 0)
        producers = "gw::Nobody"
        if ring:
            producers = "gw::Thread" if ring.by_tma else "gw::Warpgroup"
        self.source.constants(
            "plan",
            Mma=plan.problem.gpu.instruction.cuda,
            Producers=producers,
            warpgroups=plan.warpgroups,
            warps=4 * plan.warpgroups,
            warp_rows=plan.warp_rows,
            tile_rows=plan.tile_rows,
            cluster=plan.cluster,
            ring_stages=plan.slots,
            stage_bytes=ring and ring.slot_bytes,
            ring=ring and plan.places[ring].offset,
            ring_barriers=ring and plan.places[ring].barriers,
            producer_registers=producer if consumer else None,
            consumer_registers=consumer,
            per_batch=plan.per_batch,
            stagger=plan.stagger,
        )

    def _layer_constants(self, index: int) -> str:
        layer = self.plan.layers[index]
        return self.source.constants(
            self.names.give(layer, f"layer{index}"),
            "Plan",
            index=index,
            width=layer.level.width,
            slice=layer.slice,
            slices=layer.slices,
            looped=layer.looped,
            subtile=layer.subtile,
            fold_cols=layer.fold_cols if layer.promoted else None,
            overlap=layer.overlap,
            paired=index in self.plan.paired if layer.overlap else None,
        )

    def _declare(self, part: Stream | Parking | WeightSource | Table) -> str:
        plan, names, (offset, barriers) = self.plan, self.names, self.plan.places[part]
        members: dict[str, Any]
        match part:
            case Table(operand=operand):
                name, kind, arguments = names[operand], "ColumnTable", [self.parameters.tensor(operand)]
                members = {"Element": operand.dtype.cuda, "width": operand.width, "padded": part.padded}
                members |= {"offset": offset, "starts_accumulators": part.starts_accumulators}
            case Parking(left=left):
                name, kind, arguments = names.give(part, f"{names[left]}_parking"), "Parking", []
                relu = any(layer.level.ends_in_relu(left) for layer in plan.layers if left in layer.level.lefts)
                members = {"Tile": tile_type(part.tile), "offset": offset, "relu": relu}
            case Stream(operand=operand):
                name, deep = names.give(part, f"{names[operand]}_rows"), part.residence == "deep"
                kind, (arguments, members) = "DeepStream" if deep else "RowStream", self._copied(part, operand)
                members |= {"Team": "gw::Warpgroup" if part.residence == "parked" else "gw::Warp"}
                members |= {"stages": plan.stages, "passes": self.tiling.passes(operand) if deep else None}
                members |= {"offset": offset, "barriers": barriers}
            case WeightSource(weight=weight):
                name = names.give(part, names[weight]) if names[weight] in self.variables.values() else names[weight]
                matmul = next(matmul for matmul, source in plan.weights.items() if source == part)
                kind, (arguments, members) = "StreamedWeight", self._copied(part, matmul.left)
                members |= {"height": weight.height}
                if not part.streamed:
                    kind, members = "ResidentWeight", members | {"offset": offset, "barriers": barriers}
                if not part.streamed and plan.per_batch and not weight.by_batch:
                    members["per_batch"] = False
        self.variables[part] = name
        constants = self.source.constants(name, "Plan" if kind in ("ColumnTable", "ResidentWeight") else "", **members)
        return f"gw::{kind}<{constants}> {name}" + (f"({', '.join(arguments)});" if arguments else ";")

    def _copied(self, part: Stream | WeightSource, left: Node) -> tuple[list[str], dict[str, Any]]:
        """The arguments and constants of a source whose width is the K of `left`."""
        load = part.operand if isinstance(part, Stream) else part.weight
        arguments = [self.parameters.copied(load, part.tile, part.copy)]
        members = {"Tile": tile_type(part.tile), "Copy": copy_type(part.copy, part.tile)}
        if part.copy.kind is COVER:
            sizes = f"{part.tile.rows}, {load.width}, {part.tile.cols * load.dtype.size}"
            members["Tile"] = f"gw::CoverTile<{part.tile.dtype.cuda}, {sizes}>"
        if self.plan.run_time_k and left is self.plan.problem.graph.matmuls[0].left:
            return [*arguments, self.parameters.depth(left.width)], members
        if isinstance(part, WeightSource) and load in self.plan.problem.realigned:
            # Its copy ends in zeros, so cp.async need not cut a row's last chunk, which is slow.
            return arguments, members | {"width": padded(load.width, 16 // load.dtype.size)}
        return arguments, members | {"width": load.width}

    # The side that multiplies.

    def _prefetches(self) -> list[str]:
        return [
            f"walk.template prefetch<{operand.width}>({self.parameters.tensor(operand)}{', 1' if ahead else ''});"
            for operand, ahead in self.plan.prefetches.items()
        ]

    def _row_operands(self) -> list[str]:
        """Loads the per-row operands before the first layer, so that they have arrived when an epilogue needs them."""
        operands = dict.fromkeys(operand for layer in self.plan.layers for operand in layer.level.operands)
        return [
            f"const auto {self.names[operand]} = gw::load_rows({self.parameters.tensor(operand)}, walk.rows());"
            for operand in operands
            if operand.width == 1
        ]

    def _layer(self, index: int) -> list[str]:
        layer = self.plan.layers[index]
        level, (before, after) = layer.epilogue, self._inputs(index)
        known = {each for earlier in self.plan.layers[:index] for each in earlier.epilogue.statistics}
        before += [
            self.source.gathered(each, self._floats(each.rows)) for each in level.statistics if each not in known
        ]
        sinks = self._sinks(index, before, after)
        reads = {node: self._read(node, index) for node in (*level.earlier, *level.operands)}
        products = [self._product(matmul, index) for matmul in layer.matmuls]
        if layer.terms:
            products = [f"gw::sum_of({', '.join(products)})"]
        callee = f"gw::layer<{self.layer_types[index]}>({', '.join(['walk', *products])})"
        return [*before, *call_with(callee, self.source.epilogue(level, reads, sinks)), *after]

    def _inputs(self, index: int) -> tuple[list[str], list[str]]:
        """The lines that read inputs before this layer, and those that refill their streams after it."""
        plan, reads, refills = self.plan, [], []
        for operand, first in self.tiling.inputs.items():
            residence, stream = self.residences[operand], plan.streams and self.variables[plan.streams[operand]]
            multiplied = any(matmul.left is operand for matmul in plan.layers[first].level.matmuls)
            early = residence == "fragment" and (plan.ring or plan.layers[first].looped or not multiplied)
            if first == index and residence != "deep":
                rows = f"{stream}.{'take(walk)' if early else 'read()'}" if stream else self._load_fragment(operand)
                reads.append(f"const auto {self._left(operand)} = {rows};")
            last = self.tiling.last_reader(operand) if residence == "parked" else first
            if stream and last == index and residence != "deep" and not early:
                refills.append(f"{stream}.refill(walk);")
        return reads, refills

    def _sinks(self, index: int, before: list[str], after: list[str]) -> list[tuple[Node, str]]:
        """Where this layer's results go. Adds the lines that they need before and after it."""
        plan, names, level, sinks = self.plan, self.names, self.plan.layers[index].level, []
        for matmul in self._fed_by(index):
            name, left = names.give((matmul, "running"), f"product{index + 1}"), matmul.left
            assert isinstance(left, Cast)
            types = f"{self.layer_types[index + 1]}, {plan.problem.operand_type(left).cuda}"
            types += f", /*Relu=*/{literal(level.ends_in_relu(left))}{self._fold(matmul, index + 1)}"
            before.append(f"auto {name} = gw::running_product<{types}>(walk, {self._weight(matmul)});")
            sinks.append((level.result_for(left), name))
        for left in level.lefts:
            if self.residences[left] == "parked":
                parking = self.variables[plan.parkings[left]]
                after.append(f"const auto {self._left(left)} = {parking}.read();")
                sinks.append((level.result_for(left), parking))
            elif self.residences[left] == "fragment":
                relu = ", /*Relu=*/true" if level.ends_in_relu(left) else ""
                types = f"{plan.problem.operand_type(left).cuda}, {plan.warp_rows}, {left.width}{relu}"
                before.append(f"gw::Fragment<{types}> {self._left(left)};")
                sinks.append((level.result_for(left), self._left(left)))
        for kept in level.kept:
            before.append(f"gw::Values<{plan.warp_rows}, {padded(kept.width, STEP)}> {self._floats(kept)};")
            sinks.append((kept, self._floats(kept)))
        return sinks + [(output.source, names[output]) for output in level.outputs]

    def _product(self, matmul: Contract, index: int) -> str:
        left, types = matmul.left, self.layer_types[index] + self._fold(matmul, index)
        if self.residences[left] == "running":
            return self.names[matmul, "running"]
        if isinstance(left, Load) and self.residences[left] == "deep":
            return f"gw::deep_product<{types}>({self.variables[self.plan.streams[left]]}, {self._weight(matmul)})"
        bias = f", &{self.names[self.plan.biases[matmul]]}" if matmul in self.plan.biases else ""
        return f"gw::product<{types}>({self._left(left)}, {self._weight(matmul)}{bias})"

    def _read(self, node: Node, index: int) -> str:
        """How that layer's epilogue reads the patch `at` of an operand, or of an earlier layer's value."""
        level = self.plan.layers[index].level
        if node in level.matmuls or node in self.plan.biases.values():
            return "gw::already_added()"
        if node in level.earlier:
            floats = self._floats(node)
            return f"{floats}.read(at)" if node.width == level.width else f"gw::first_column({floats})"
        assert isinstance(node, Load)
        if node in self.tiling.from_memory(index):
            return load_patch(self.source, node)
        return self.names[node] if node.width == 1 else f"{self.names[node]}.read(at)"

    def _load_fragment(self, operand: Load) -> str:
        words = literal(self.plan.problem.is_contiguous(operand, 4) and operand.width * operand.dtype.size % 4 == 0)
        return f"gw::load_fragment<{operand.width}, /*Words=*/{words}>({self.parameters.operand(operand)}, walk.rows())"

    def _fold(self, matmul: Contract, index: int) -> str:
        return f", {self.plan.problem.fold(matmul)}" if matmul in self.plan.layers[index].promoted else ""

    # The producers' side.

    def _feed(self, index: int) -> str | None:
        layer = self.plan.layers[index]
        own, running = (
            [self._weight(matmul) for matmul in matmuls if self.plan.weights[matmul].streamed]
            for matmuls in ([each for each in layer.matmuls if each not in layer.running], self._fed_by(index))
        )
        if not own and not running:
            return None
        return f"gw::feed<{self.layer_types[index]}>({', '.join(['walk', *own])})({', '.join(running)});"

    def _fed_by(self, index: int) -> tuple[Contract, ...]:
        return self.plan.layers[index + 1].running if index in self.plan.paired else ()

    # A node may be held in several forms at once, and each needs a name.

    def _weight(self, matmul: Contract) -> str:
        return self.variables[self.plan.weights[matmul]]

    def _left(self, node: Node) -> str:
        if isinstance(node, Load):
            taken = node.width == 1
        else:
            taken = any(node in layer.level.kept for layer in self.plan.layers)
        return self.names.give((node, "left"), f"{self.names[node]}_left") if taken else self.names[node]

    def _floats(self, node: Node) -> str:
        return self.names[node] if node.inputs else self.names.give((node, "floats"), f"{self.names[node]}_floats")
