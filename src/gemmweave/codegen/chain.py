"""The source of a chain kernel."""

from typing import Any

from gemmweave.codegen.file import KernelFile, call_with, closure, copy_type, literal, tile_type
from gemmweave.codegen.recipe import Kernel
from gemmweave.codegen.wgmma import Shape
from gemmweave.ir.graph import Cast, Matmul, Node, Operand
from gemmweave.plan.chain.plan import ChainPlan, Parking, Part, Stream, Table, WeightSource
from gemmweave.plan.chain.tiling import STEP, Layer, Left
from gemmweave.plan.memory import padded
from gemmweave.plan.program import Plan


def chain_kernel(plan: ChainPlan, program: Plan) -> Kernel:
    return _ChainFile(plan, program).kernel()


class _ChainFile(KernelFile):
    def __init__(self, plan: ChainPlan, program: Plan) -> None:
        super().__init__(plan, "chain", program)
        self.plan, self.tiling, self.holdings = plan, plan.tiling, plan.tiling.holdings
        self._plan_constants()
        self.sources: dict[Part, str] = {}
        sources = (part for part in plan.parts if isinstance(part, Stream | Parking | WeightSource | Table))
        self.declarations = list(map(self._declare, sources))
        self.layer_types = list(map(self._layer_constants, range(len(plan.layers))))

    def kernel(self) -> Kernel:
        plan, indices = self.plan, range(len(self.plan.layers))
        sinks = [self.declare_store(store, plan.places[store].offset) for store in plan.stores]
        sinks += map(self.declare_reduction, plan.reductions)
        layers = [
            *self._prefetches(),
            *self._row_operands(),
            *(line for index in indices for line in self._layer(index)),
        ]
        sides = [closure("auto tiles", [*sinks, *call_with("tiles", closure("const auto& walk", layers))])]
        if plan.ring:
            sides.append(closure("const auto& walk", list(filter(None, map(self._feed, indices)))))
        callee = f"gw::chain<Plan>({', '.join(['p.size', *self.sources.values()])})"
        shapes = [self._shape(matmul, layer) for layer in plan.layers for matmul in layer.stage.matmuls]
        return self.finish([*self.declarations, "", *call_with(callee, *sides)], shapes)

    def _shape(self, matmul: Matmul, layer: Layer) -> Shape:
        columns = layer.part if matmul in layer.promoted else layer.slice
        return Shape(columns, matmul.left.dtype, matmul.weight.dtype, self.holdings[matmul.left] != "parked")

    # Constants and sources.

    def _plan_constants(self) -> None:
        plan, ring = self.plan, self.plan.ring
        producer, consumer = plan.regrouped or (0, 0)
        self.constants(
            "plan",
            Mma=self.mma,
            Loaders=ring and ("gw::Thread" if ring.by_tma else "gw::Warpgroup"),
            warpgroups=plan.warpgroups,
            warps=4 * plan.warpgroups,
            warp_rows=plan.warp_rows,
            tile_rows=plan.tile_rows,
            cluster=plan.cluster,
            slots=plan.slots,
            slot_bytes=ring and ring.slot_bytes,
            ring=ring and plan.places[ring].offset,
            ring_barriers=ring and plan.places[ring].barriers,
            producer_registers=producer if consumer else None,
            consumer_registers=consumer,
            per_batch=plan.per_batch,
            stagger=plan.stagger,
        )

    def _layer_constants(self, index: int) -> str:
        layer = self.plan.layers[index]
        return self.constants(
            self.names.give(layer, f"layer{index}"),
            "Plan",
            index=index,
            width=layer.stage.width,
            slice=layer.slice,
            slices=layer.slices,
            looped=layer.looped,
            piece=layer.piece,
            part=layer.part if layer.promoted else None,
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
                members |= {"offset": offset, "starts_sums": part.starts_sums}
            case Parking(left=left):
                name, kind, arguments = names.give(part, f"{names[left]}_parking"), "Parking", []
                relu = any(layer.stage.rectifies(left) for layer in plan.layers if left in layer.stage.lefts)
                members = {"Tile": tile_type(part.tile), "offset": offset, "relu": relu}
            case Stream(operand=operand):
                name, deep = names.give(part, f"{names[operand]}_rows"), part.holding == "deep"
                kind, (arguments, members) = "DeepStream" if deep else "RowStream", self._copied(part, operand)
                members |= {"Team": "gw::Warpgroup" if part.holding == "parked" else "gw::Warp", "stages": plan.stages}
                members |= {"passes": self.tiling.passes(operand) if deep else None}
                members |= {"offset": offset, "barriers": barriers}
            case WeightSource(weight=weight):
                name = names.give(part, names[weight]) if names[weight] in self.sources.values() else names[weight]
                matmul = next(matmul for matmul, source in plan.weights.items() if source == part)
                kind, (arguments, members) = "StreamedWeight", self._copied(part, matmul.left)
                members |= {"height": weight.shape[-2]}
                if not part.streamed:
                    kind, members = "ResidentWeight", members | {"offset": offset, "barriers": barriers}
                    members |= {"per_batch": False} if plan.per_batch and not part.per_batch else {}
        self.sources[part] = name
        constants = self.constants(name, "Plan" if kind in ("ColumnTable", "ResidentWeight") else "", **members)
        return f"gw::{kind}<{constants}> {name}" + (f"({', '.join(arguments)});" if arguments else ";")

    def _copied(self, part: Stream | WeightSource, left: Left) -> tuple[list[str], dict[str, Any]]:
        """The arguments and constants of a source whose width is the K of `left`."""
        load = part.operand if isinstance(part, Stream) else part.weight
        arguments = [self.source_of(load, part.tile, part.copy)]
        members = {"Tile": tile_type(part.tile), "Copy": copy_type(part.copy, part.tile)}
        if self.plan.run_time_k and left is self.graph.matmuls[0].left:
            return [*arguments, self.parameters.depth(left.width)], members
        return arguments, members | {"width": load.width}

    # The side that multiplies.

    def _prefetches(self) -> list[str]:
        return [
            f"walk.template prefetch<{operand.width}>({self.parameters.tensor(operand)}{', 1' * ahead});"
            for operand, ahead in self.plan.prefetches.items()
        ]

    def _row_operands(self) -> list[str]:
        """Loaded before the first layer, so that they have arrived when an epilogue needs them."""
        operands = dict.fromkeys(operand for layer in self.plan.layers for operand in layer.stage.operands)
        return [
            f"const auto {self.names[operand]} = gw::load_rows({self.parameters.tensor(operand)}, walk.rows());"
            for operand in operands
            if operand.width == 1
        ]

    def _layer(self, index: int) -> list[str]:
        stage = self.plan.layers[index].stage
        before, after = self._inputs(index)
        for norm in stage.norms:
            moments = f"gw::moments<{norm.width}, /*Centered=*/{literal(norm.centered)}>({self._floats(norm.value)})"
            before.append(f"const auto {self.moments_of(norm)} = {moments};")
        sinks = self._sinks(index, before, after)
        reads = {node: self._read(node, index) for node in (*stage.earlier, *stage.operands)}
        products = [self._product(matmul, index) for matmul in stage.matmuls]
        callee = f"gw::layer<{self.layer_types[index]}>({', '.join(['walk', *products])})"
        return [*before, *call_with(callee, self.epilogue(stage, reads, sinks)), *after]

    def _inputs(self, index: int) -> tuple[list[str], list[str]]:
        """The lines that read inputs before this layer, and those that refill their streams after it."""
        plan, reads, refills = self.plan, [], []
        for operand, first in self.tiling.inputs.items():
            holding, stream = self.holdings[operand], plan.streams and self.sources[plan.streams[operand]]
            multiplied = any(matmul.left is operand for matmul in plan.layers[first].stage.matmuls)
            early = holding == "fragment" and (plan.ring or plan.layers[first].looped or not multiplied)
            if first == index and holding != "deep":
                rows = f"{stream}.{'take(walk)' if early else 'read()'}" if stream else self._load_fragment(operand)
                reads.append(f"const auto {self._left(operand)} = {rows};")
            last = self.tiling.last_reader(operand) if holding == "parked" else first
            if stream and last == index and holding != "deep" and not early:
                refills.append(f"{stream}.refill(walk);")
        return reads, refills

    def _sinks(self, index: int, before: list[str], after: list[str]) -> list[tuple[Node, str]]:
        """Where this layer's results go. Adds the lines that they need before and after it."""
        plan, names, stage, sinks = self.plan, self.names, self.plan.layers[index].stage, []
        for matmul in self._fed_by(index):
            name, left = names.give((matmul, "running"), f"product{index + 1}"), matmul.left
            assert isinstance(left, Cast)
            types = f"{self.layer_types[index + 1]}, {left.dtype.cuda}, /*Relu=*/{literal(stage.rectifies(left))}"
            types += self._promotion(matmul, index + 1)
            before.append(f"auto {name} = gw::running_product<{types}>(walk, {self._weight(matmul)});")
            sinks.append((stage.result_for(left), name))
        for left in stage.lefts:
            if self.holdings[left] == "parked":
                parking = self.sources[plan.parkings[left]]
                after.append(f"const auto {self._left(left)} = {parking}.read();")
                sinks.append((stage.result_for(left), parking))
            elif self.holdings[left] == "fragment":
                types = f"{left.dtype.cuda}, {plan.warp_rows}, {left.width}{', /*Relu=*/true' * stage.rectifies(left)}"
                before.append(f"gw::Fragment<{types}> {self._left(left)};")
                sinks.append((stage.result_for(left), self._left(left)))
        for kept in stage.kept:
            before.append(f"gw::Values<{plan.warp_rows}, {padded(kept.width, STEP)}> {self._floats(kept)};")
            sinks.append((kept, self._floats(kept)))
        return sinks + [(output.value, names[output]) for output in stage.outputs]

    def _product(self, matmul: Matmul, index: int) -> str:
        left, types = matmul.left, self.layer_types[index] + self._promotion(matmul, index)
        if self.holdings[left] == "running":
            return self.names[matmul, "running"]
        if isinstance(left, Operand) and self.holdings[left] == "deep":
            return f"gw::deep_product<{types}>({self.sources[self.plan.streams[left]]}, {self._weight(matmul)})"
        bias = f", &{self.names[self.plan.biases[matmul]]}" if matmul in self.plan.biases else ""
        return f"gw::product<{types}>({self._left(left)}, {self._weight(matmul)}{bias})"

    def _read(self, node: Node, index: int) -> str:
        stage = self.plan.layers[index].stage
        if node in stage.earlier:
            return (
                f"{self._floats(node)}.read(at)"
                if node.width == stage.width
                else f"gw::first_column({self._floats(node)})"
            )
        assert isinstance(node, Operand)
        if node in self.plan.biases.values():
            return "gw::already_added()"
        if node in self.tiling.from_memory(index):
            return self.load_matrix(node)
        return self.names[node] if node.width == 1 else f"{self.names[node]}.read(at)"

    def _load_fragment(self, operand: Operand) -> str:
        words = literal(self.contiguous(operand, 4) and operand.width * operand.dtype.size % 4 == 0)
        return f"gw::load_fragment<{operand.width}, /*Words=*/{words}>({self.parameters.tensor(operand)}, walk.rows())"

    def _promotion(self, matmul: Matmul, index: int) -> str:
        return ", /*Promote=*/true" * (matmul in self.plan.layers[index].promoted)

    # The loaders' side.

    def _feed(self, index: int) -> str | None:
        layer = self.plan.layers[index]
        own, running = (
            [self._weight(matmul) for matmul in matmuls if self.plan.weights[matmul].streamed]
            for matmuls in ([each for each in layer.stage.matmuls if each not in layer.running], self._fed_by(index))
        )
        if not own and not running:
            return None
        return f"gw::feed<{self.layer_types[index]}>({', '.join(['walk', *own])})({', '.join(running)});"

    def _fed_by(self, index: int) -> tuple[Matmul, ...]:
        return self.plan.layers[index + 1].running if index in self.plan.paired else ()

    # A node may be held in several forms at once, and each needs a name.

    def _weight(self, matmul: Matmul) -> str:
        return self.sources[self.plan.weights[matmul]]

    def _left(self, node: Left) -> str:
        if isinstance(node, Operand):
            taken = node.width == 1
        else:
            taken = any(node in layer.stage.kept for layer in self.plan.layers)
        return self.names.give((node, "left"), f"{self.names[node]}_left") if taken else self.names[node]

    def _floats(self, node: Node) -> str:
        return self.names[node] if node.inputs else self.names.give((node, "floats"), f"{self.names[node]}_floats")
