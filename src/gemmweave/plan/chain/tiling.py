"""How a chain's layers are cut up for one warp, and where its left operands live."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from gemmweave.ir.graph import Bits, Cast, Matmul, Node, Operand
from gemmweave.plan.memory import ceil_div, padded
from gemmweave.plan.problem import Problem
from gemmweave.plan.stages import Stage, sole_addends, stages_of

STEP = 16  # columns of one 16-bit tensor-core step
WIDEST_SUMS = 256  # of one wgmma, and all that registers hold beside the rest
PROMOTED_EVERY = 128
WIDEST_TABLE = 8192
BOOKKEEPING_REGISTERS = 26  # ptxas keeps wgmma out of the first 24

Left = Operand | Cast
# Whole in registers, whole in shared memory, a block of K at a time, or a piece at a time as it is made.
Holding = Literal["fragment", "parked", "deep", "running"]


@dataclass(frozen=True)
class Layer:
    stage: Stage
    slice: int  # columns that are multiplied at a time
    slices: int
    piece: int  # columns that go through the epilogue at a time
    overlap: bool  # the next slice is multiplied during this one's epilogue
    running: tuple[Matmul, ...]  # summed while the layer before makes their left operand
    promoted: tuple[Matmul, ...]
    looped: int = 0  # slices that are a loop in the code; the rest are unrolled

    @property
    def padded(self) -> int:
        return self.slice * self.slices

    @property
    def part(self) -> int:
        """Columns of a promoted product that are multiplied at a time: they need registers twice."""
        return max(each for each in range(STEP, 65 if self.slice > 128 else 129, STEP) if self.slice % each == 0)


@dataclass(frozen=True, eq=False)
class Tiling:
    """Its fields are those of ChainPlan."""

    problem: Problem
    warp_rows: int
    slice: int
    paired: tuple[int, ...]
    overlap: bool
    parked: bool
    deep: bool
    run_time_k: bool
    streams: bool  # any weight

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        return stages_of(self.problem.graph)

    @cached_property
    def holdings(self) -> Mapping[Left, Holding]:
        """Of every left operand, and of the inputs that a first layer without a matmul prepares."""
        graph, stages = self.problem.graph, self.stages
        running = {matmul.left for index in self.paired for matmul in feeds(stages, index)}
        holdings: dict[Left, Holding] = {}
        if not stages[0].matmuls and (stages[0].lefts or stages[0].kept):
            prepared = (each for each in stages[0].operands if graph.by_row(each) and each.dtype.size == 2)
            holdings = {each: "fragment" for each in prepared if 1 < each.width <= WIDEST_SUMS}
        for index, stage in enumerate(stages):
            for left in (matmul.left for matmul in stage.matmuls):
                first = self.run_time_k and left is graph.matmuls[0].left
                if isinstance(left, Operand) and (first or (self.deep and left.width > WIDEST_SUMS)):
                    holdings[left] = "deep"
                elif left in running:
                    holdings[left] = "running"
                elif self.parked and index in self.paired and left.dtype.size == 2:
                    holdings.setdefault(left, "parked")
                else:
                    holdings.setdefault(left, "fragment")
        return holdings

    @cached_property
    def inputs(self) -> Mapping[Operand, int]:
        """The operands that come as left ones do, each with the first layer that needs it."""
        inputs: dict[Operand, int] = {}
        for index, stage in enumerate(self.stages):
            for node in (*(matmul.left for matmul in stage.matmuls), *stage.operands):
                if isinstance(node, Operand) and node in self.holdings:
                    inputs.setdefault(node, index)
        return inputs

    def in_registers(self, operand: Operand, index: int) -> bool:
        """Whether that layer's epilogue finds the operand in its fragment. Where registers are short enough
        for parking, a residual is read from memory again instead."""
        held = self.holdings.get(operand) == "fragment" and operand.dtype.size == 2 and operand.width > 1
        return held and not (self.parked and index > self.inputs[operand])

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(map(self._layer, range(len(self.stages))))

    def _layer(self, index: int) -> Layer:
        stage = self.stages[index]
        fed = feeds(self.stages, index - 1) if index - 1 in self.paired else ()
        unit = max((32 // left.dtype.size for left in stage.lefts), default=STEP)
        width = padded(stage.width, unit)
        size = width if fed else _slice_width(width, max(self.slice, unit), unit)
        count = ceil_div(width, size)
        pieces = (64, 32, 48, 16) if stage.outputs else (64, 48, 32, 16)  # 48 would be stored in boxes of 16
        piece = next(columns for columns in pieces if size % columns == 0 and columns % unit == 0)
        promoted = tuple(matmul for matmul in stage.matmuls if self._promotes(matmul))
        blocking = promoted or any(self.holdings[matmul.left] == "deep" for matmul in stage.matmuls)
        overlap = self.overlap and count > 1 and bool(stage.matmuls) and not blocking

        # Registers cannot be indexed at run time.
        indexed = [*stage.kept, *(each for each in stage.lefts if self.holdings[each] != "running")]
        indexed += [each for each in stage.earlier if each.width > 1]
        indexed += [each for each in stage.operands if self.in_registers(each, index)]
        looped = 0 if indexed or width <= WIDEST_SUMS else stage.width // size
        # ptxas 13.0 may give a left operand's registers to a piece, if its last use is in the loop.
        held = self.problem.gpu.has_wgmma and any(self.holdings[each.left] == "fragment" for each in stage.matmuls)
        looped = min(looped, count - 1) if held or overlap else looped
        looped -= looped % 2 * overlap
        return Layer(stage, size, count, piece, overlap, fed, promoted, looped)

    def _promotes(self, matmul: Matmul) -> bool:
        long = matmul.weight.width > PROMOTED_EVERY or self.holdings[matmul.left] == "deep"
        return matmul.weight.dtype.is_fp8 and long and not self.problem.options.fast_accum

    def block_depth(self, left: Left) -> int:
        """The columns of a deep input that come at a time: more where the weight's block stays small."""
        slices = [layer.slice for layer in self.layers if any(each.left is left for each in layer.stage.matmuls)]
        return (256 if max(slices) <= 32 else 128) // left.dtype.size

    def last_reader(self, left: Left) -> int:
        return max(index for index, stage in enumerate(self.stages) if any(each.left is left for each in stage.matmuls))

    def passes(self, left: Left) -> int:
        """How often a deep input is read."""
        return sum(layer.slices for layer in self.layers for matmul in layer.stage.matmuls if matmul.left is left)

    @cached_property
    def tables(self) -> Mapping[Operand, int]:
        """The per-column operands that are kept in shared memory, and their padded widths."""
        widths: dict[Operand, int] = {}
        for layer in self.layers:
            for operand in layer.stage.operands:
                per_column = 1 < operand.width <= WIDEST_TABLE and not self.problem.graph.by_row(operand)
                if per_column and operand not in self.inputs and not isinstance(operand, Bits):
                    widths[operand] = max(widths.get(operand, 0), layer.padded)
        return widths

    @cached_property
    def biases(self) -> Mapping[Matmul, Operand]:
        """The tables that sums may start from. Tensor cores cut their sums short, so this is only for layers
        that are rounded to 16 bits or fewer straight after. Such a table takes twice the room."""
        hidden = {matmul for stage in self.stages if not stage.kept and not stage.outputs for matmul in stage.matmuls}
        return {
            matmul: bias
            for matmul, bias in sole_addends(self.problem.graph).items()
            if matmul in hidden and self.holdings[matmul.left] in ("fragment", "parked")
            if self.tables.get(bias, WIDEST_TABLE) <= WIDEST_TABLE // 2 and not matmul.weight.dtype.is_fp8
        }

    def from_memory(self, index: int) -> list[Operand]:
        """The operands that this layer's epilogue loads as it goes."""
        operands = (each for each in self.stages[index].operands if each.width != 1 and each not in self.tables)
        return [each for each in operands if not self.in_registers(each, index)]

    @cached_property
    def registers(self) -> int:
        """An estimate of a thread's peak."""
        spans: dict[tuple[Node, int], list[int]] = {}  # (a value, its bytes an element): the layers that hold it
        for index, stage in enumerate(self.stages):
            lefts = [*(matmul.left for matmul in stage.matmuls), *stage.lefts]
            lefts += [operand for operand in stage.operands if self.in_registers(operand, index)]
            held = [(left, left.dtype.size) for left in lefts if self.holdings[left] == "fragment"]
            for key in (*held, *((node, 4) for node in (*stage.kept, *stage.earlier))):
                spans.setdefault(key, []).append(index)

        peak = 0.0
        for index, layer in enumerate(self.layers):
            stage = layer.stage
            live = len(stage.matmuls) * layer.slice / 2 * (2 if layer.overlap else 1)
            made = spent = 0.0
            for (node, size), (first, *later) in spans.items():
                count = padded(node.width, STEP) * size / 8
                if first == index and node in (*stage.lefts, *stage.kept) and (size == 4 or isinstance(node, Cast)):
                    # The last slice's results take the place of its sums, as far as ptxas manages that.
                    reused = 256 if size == 4 else 0 if self.streams and self.problem.gpu.has_wgmma else 160
                    made += (layer.padded - min(layer.slice, reused) * bool(stage.matmuls)) * size / 8
                elif first <= index <= max(later, default=first):
                    live += count
                    spent += count * (max(later, default=first) == index)
            # Without a matmul, each value that is read for the last time makes room as it goes.
            live += made if stage.matmuls or len(stage.earlier + stage.kept) == 0 else max(0, made - spent) + 16
            for after in self.layers[index + 1 : index + 2]:
                live += len(after.running) * after.slice / 2 + (layer.slice / 4 if after.running else 0)
                live += after.part / 2 if set(after.running) & set(after.promoted) else 0
            live += layer.part / 2 if set(layer.promoted) - set(layer.running) else 0
            deep = [matmul.left for matmul in stage.matmuls if self.holdings[matmul.left] == "deep"]
            live += max((self.block_depth(left) * left.dtype.size / 8 + 4 for left in deep), default=0)
            operands = [each for each in stage.operands if each.width > 1 and not self.in_registers(each, index)]
            live += len(self.from_memory(index)) * layer.piece / 4
            # A paired layer peaks between its epilogues, when the next sums are started beside the last piece.
            roomy = index in self.paired and not layer.overlap and layer.slices > 1
            peak = max(peak, live + (4 if (operands or stage.cost > 4) and not roomy else 0))
        peak += 0 if self.problem.gpu.has_wgmma else 6  # the weight's fragments
        return round(peak * self.warp_rows / 16) + BOOKKEEPING_REGISTERS + 4 * self.streams


def feeds(stages: tuple[Stage, ...], index: int) -> tuple[Matmul, ...]:
    """The next stage's matmuls that can take stage `index` a piece at a time: none reads it later."""
    if index + 1 >= len(stages) or stages[index + 1].width > WIDEST_SUMS:
        return ()
    later: set[Left] = {matmul.left for stage in stages[index + 2 :] for matmul in stage.matmuls}
    made = set(stages[index].lefts) - later
    return tuple(matmul for matmul in stages[index + 1].matmuls if matmul.left in made)


def _slice_width(width: int, most: int, unit: int) -> int:
    """Slices are equal. Take the widest that pads little: each further slice counts as 8 wasted columns."""
    return min(range(unit, most + 1, unit), key=lambda size: (ceil_div(width, size) * (size + 8), -size))
