"""The source of a chain kernel."""

from typing import Any

from gemmweave.codegen.file import KernelFile, call_with, copy_type, indent, literal, tile_type
from gemmweave.codegen.recipe import Kernel
from gemmweave.codegen.wgmma import Shape
from gemmweave.ir.graph import Cast, Matmul, Node, Operand
from gemmweave.plan.chain.plan import STEP, ChainPlan, Layer, Part, Resident, Stream, Table
from gemmweave.plan.memory import Store, padded


def chain_kernel(plan: ChainPlan) -> Kernel:
    return _ChainFile(plan).kernel()


class _ChainFile(KernelFile):
    def __init__(self, plan: ChainPlan) -> None:
        super().__init__(plan, "chain")
        self.plan = plan
        self.sources: dict[Part, str] = {}
        self.loaded: set[Node] = set()  # the inputs that are in registers so far

    def kernel(self) -> Kernel:
        plan = self.plan
        self.constants(
            "plan",
            Mma=self.mma,
            warpgroups=plan.warpgroups,
            threads=plan.threads,
            warp_rows=plan.warp_rows,
            per_batch=plan.per_batch,
        )
        parts = [self._declare(part) for part in plan.parts]
        layers = [self._layer_constants(index, layer) for index, layer in enumerate(plan.layers)]
        tile = self._row_operands()
        for index in range(len(layers)):
            tile += self._layer(index, layers)
        loop = f"gw::chain<Plan>({', '.join(['p.size', *self.sources.values()])})"
        body = [*parts, "", *call_with(loop, ["[&](const auto& walk) {", *indent(tile), "}"])]
        shapes = [
            Shape(layer.slice, matmul.left.dtype, matmul.weight.dtype)
            for layer in plan.layers
            for matmul in layer.stage.matmuls
        ]
        return self.finish(body, shapes)

    def _declare(self, part: Part) -> str:
        offset, barriers = self.plan.places[part]
        members: dict[str, Any]
        match part:
            case Store():
                return self.declare_store(part, offset)
            case Table(operand=operand):
                name, kind, source = self.names[operand], "ColumnTable", self.parameters.tensor(operand)
                members = {"Element": operand.dtype.cuda, "width": operand.width, "padded": part.padded}
                constants = self.constants(name, "Plan", **members, offset=offset)
            case Stream(operand=operand, tile=tile, copy=copy):
                name = self.names.give(part, f"{self.names[operand]}_rows")
                kind, source = "RowStream", self.source_of(operand, tile, copy)
                members = {"Tile": tile_type(tile), "Copy": copy_type(copy, tile), "width": operand.width}
                constants = self.constants(name, **members, stages=self.plan.stages, offset=offset, barriers=barriers)
            case Resident(weight=weight, tile=tile, copy=copy):
                name = self.names[weight]
                name = self.names.give(part, name) if name in self.sources.values() else name
                kind, source = "ResidentWeight", self.source_of(weight, tile, copy)
                members = {"Tile": tile_type(tile), "Copy": copy_type(copy, tile), "height": weight.shape[-2]}
                members |= {"width": weight.width, "offset": offset, "barriers": barriers}
                members |= {"per_batch": False} if self.plan.per_batch and not part.per_batch else {}
                constants = self.constants(name, "Plan", **members)
        self.sources[part] = name
        return f"gw::{kind}<{constants}> {name}({source});"

    def _layer_constants(self, index: int, layer: Layer) -> str:
        name = self.names.give(layer, f"layer{index}")
        return self.constants(
            name,
            "Plan",
            index=index,
            width=layer.stage.width,
            slice=layer.slice,
            slices=layer.slices,
            piece=layer.piece,
            overlap=layer.overlap,
        )

    def _row_operands(self) -> list[str]:
        """Loaded before the first layer, so that they have arrived when an epilogue needs them."""
        operands = dict.fromkeys(operand for layer in self.plan.layers for operand in layer.stage.operands)
        return [
            f"const auto {self.names[operand]} = gw::load_rows({self.parameters.tensor(operand)}, walk.rows());"
            for operand in operands
            if operand.width == 1
        ]

    def _layer(self, index: int, constants: list[str]) -> list[str]:
        plan, names, layer = self.plan, self.names, self.plan.layers[index]
        stage, lines, refills = layer.stage, [], []
        for node in (*(matmul.left for matmul in stage.matmuls), *stage.operands):
            if isinstance(node, Operand) and node in plan.inputs and node not in self.loaded:
                self.loaded.add(node)
                stream = self.sources[plan.streams[node]] if plan.streams else None
                rows = f"{stream}.read()" if stream else self._load_fragment(node)
                lines.append(f"const auto {self._left(node)} = {rows};")
                refills += [f"{stream}.refill(walk);"] if stream else []

        sinks: list[tuple[Node, str]] = []
        running = plan.layers[index + 1].running if index in plan.paired else ()
        for matmul in running:
            name, left = names.give((matmul, "running"), f"product{index + 1}"), matmul.left
            assert isinstance(left, Cast)
            arguments = f"{constants[index + 1]}, {left.dtype.cuda}, /*Relu=*/{literal(stage.rectifies(left))}"
            lines.append(f"auto {name} = gw::running_product<{arguments}>({self.sources[plan.weights[matmul]]});")
            sinks.append((stage.result_for(left), name))
        for left in stage.lefts:
            if not any(matmul.left is left for matmul in running):
                relu = ", /*Relu=*/true" if stage.rectifies(left) else ""
                lines.append(
                    f"gw::Fragment<{left.dtype.cuda}, {plan.warp_rows}, {left.width}{relu}> {self._left(left)};"
                )
                sinks.append((stage.result_for(left), self._left(left)))
        for kept in stage.kept:
            lines.append(f"gw::Values<{plan.warp_rows}, {padded(kept.width, STEP)}> {names[kept]};")
            sinks.append((kept, names[kept]))
        sinks += [(output.value, names[output]) for output in stage.outputs]

        products = [self._product(matmul, layer, constants[index]) for matmul in stage.matmuls]
        reads = {node: self._read(node) for node in (*stage.earlier, *stage.operands)}
        callee = f"gw::layer<{constants[index]}>({', '.join(['walk.rows()', *products])})"
        return [*lines, *call_with(callee, self.epilogue(stage, reads, sinks)), *refills]

    def _load_fragment(self, operand: Operand) -> str:
        arguments = f"{operand.width}, /*Paired=*/{literal(self.paired(operand))}"
        return f"gw::load_fragment<{arguments}>({self.parameters.tensor(operand)}, walk.rows())"

    def _left(self, node: Node) -> str:
        """A left operand's fragment. Where the node is also held as floats, those have its own name."""
        as_floats = any(node in layer.stage.kept for layer in self.plan.layers)
        if as_floats or (isinstance(node, Operand) and node.width == 1):
            return self.names.give((node, "left"), f"{self.names[node]}_left")
        return self.names[node]

    def _product(self, matmul: Matmul, layer: Layer, constants: str) -> str:
        if matmul in layer.running:
            return self.names[matmul, "running"]
        return f"gw::product<{constants}>({self._left(matmul.left)}, {self.sources[self.plan.weights[matmul]]})"

    def _read(self, node: Node) -> str:
        if isinstance(node, Operand) and node.width == 1:
            return self.names[node]
        if isinstance(node, Operand) and node not in self.plan.inputs and node not in self.plan.tables:
            return self.load_matrix(node)
        return f"{self.names[node]}.read(at)"
