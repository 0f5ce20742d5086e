"""How a chain's layers are cut up for one warp, and where its left operands live.

A warp takes a few rows through every layer. It multiplies a layer a *slice* of columns at a time, and hands each slice
to the epilogue a *subtile* at a time. Usually the results fill a fragment of registers, which is the next layer's left
operand. But a layer of 1024 columns would not fit there. So a *paired* layer gives each subtile straight to the next
layer, which multiplies it and adds the product to its own accumulators. The wide layer is then never whole.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from gemmweave.ir.dtypes import FP32
from gemmweave.ir.nodes import Contract, Load, Node
from gemmweave.kernels.planning.levels import Level, levels_of, sole_addends
from gemmweave.kernels.planning.problem import Problem
from gemmweave.kernels.planning.terms import Terms, sum_in
from gemmweave.kernels.planning.tiles import ceil_div, padded
from gemmweave.target.instructions import WIDEST_MMA

STEP = 16  # the columns of one 16-bit tensor-core step
PROMOTED_EVERY = 128
WIDEST_TABLE = 8192

# Where a left operand lives: whole in registers, whole in shared memory, a block of K at a time as it is loaded, or a
# subtile at a time as a paired layer makes it.
Residence = Literal["fragment", "parked", "deep", "running"]


@dataclass(frozen=True, kw_only=True)
class Layer:
    level: Level
    slice: int  # the columns that are multiplied at a time
    slices: int
    subtile: int  # the columns that go through the epilogue at a time
    overlap: bool  # the next slice is multiplied during this one's epilogue
    running: tuple[Contract, ...]  # the matmuls that accumulate while the layer before makes their left operand
    promoted: tuple[Contract, ...]
    looped: int  # how many slices are a loop in the code; the rest are unrolled
    terms: Terms | None  # if its matmuls are added up in one set of accumulators

    @property
    def matmuls(self) -> tuple[Contract, ...]:
        """In the order in which they are multiplied."""
        return tuple(matmul for (matmul,) in self.terms.matmuls) if self.terms else self.level.matmuls

    @property
    def epilogue(self) -> Level:
        """It has one matmul for each set of accumulators."""
        return self.terms.epilogue if self.terms else self.level

    @property
    def padded(self) -> int:
        return self.slice * self.slices

    @property
    def fold_cols(self) -> int:
        """The columns of a promoted product that are multiplied at a time: they need registers twice."""
        return max(each for each in range(STEP, 65 if self.slice > 128 else 129, STEP) if self.slice % each == 0)


@dataclass(frozen=True, eq=False, kw_only=True)
class Tiling:
    """The part of a ChainPlan that concerns one warp. The fields are explained there."""

    problem: Problem
    warp_rows: int
    slice: int
    paired: tuple[int, ...]
    overlap: bool
    parked: bool
    deep: bool
    run_time_k: bool
    streams_weights: bool

    @cached_property
    def levels(self) -> tuple[Level, ...]:
        return levels_of(self.problem.graph)

    @cached_property
    def residences(self) -> Mapping[Node, Residence]:
        """Where every left operand lives, and each input that a first layer without a matmul prepares."""
        graph, levels = self.problem.graph, self.levels
        running = {matmul.left for index in self.paired for matmul in pairable(levels, index)}
        residences: dict[Node, Residence] = {}
        if not levels[0].matmuls and (levels[0].lefts or levels[0].kept):
            prepared = (each for each in levels[0].operands if each.by_row and each.dtype.size == 2)
            residences = {each: "fragment" for each in prepared if 1 < each.width <= WIDEST_MMA}
        for index, level in enumerate(levels):
            for left in (matmul.left for matmul in level.matmuls):
                has_any_k = self.run_time_k and left is graph.matmuls[0].left
                if isinstance(left, Load) and (has_any_k or (self.deep and left.width > WIDEST_MMA)):
                    residences[left] = "deep"
                elif left in running:
                    residences[left] = "running"
                elif self.parked and index in self.paired and left.dtype.size == 2:
                    residences.setdefault(left, "parked")
                else:
                    residences.setdefault(left, "fragment")
        return residences

    @cached_property
    def inputs(self) -> Mapping[Load, int]:
        """The operands that are loaded as left ones are, each with the first layer that needs it."""
        inputs: dict[Load, int] = {}
        for index, level in enumerate(self.levels):
            for node in (*(matmul.left for matmul in level.matmuls), *level.operands):
                if isinstance(node, Load) and node in self.residences:
                    inputs.setdefault(node, index)
        return inputs

    def in_registers(self, operand: Load, index: int) -> bool:
        """Whether that layer's epilogue finds the operand in its fragment.

        Where registers are short enough for parking, a residual is read from memory again instead.
        """
        is_held = self.residences.get(operand) == "fragment" and operand.dtype.size == 2 and operand.width > 1
        return is_held and not (self.parked and index > self.inputs[operand])

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(map(self._layer, range(len(self.levels))))

    def _layer(self, index: int) -> Layer:
        level = self.levels[index]
        running = pairable(self.levels, index - 1) if index - 1 in self.paired else ()
        unit = max([STEP, *(32 // left.dtype.size for left in level.lefts)])
        width = padded(level.width, unit)
        size = width if running else _slice_width(width, max(self.slice, unit), unit)
        count = ceil_div(width, size)
        subtiles = [64, 32, 48, 16] if level.outputs else [64, 48, 32, 16]  # 48 would be stored in boxes of 16
        if len(level.constant_rows) > 1:  # as in an encoding. Each takes as many registers as a subtile
            subtiles = [16, 32]
        promoted = tuple(matmul for matmul in level.matmuls if self._promotes(matmul))
        waits = promoted or any(self.residences[matmul.left] == "deep" for matmul in level.matmuls)
        overlap = self.overlap and count > 1 and bool(level.matmuls) and not waits

        # Registers cannot be indexed at run time, so a layer that reads or writes any by column is unrolled.
        indexed = [*level.kept, *(each for each in level.lefts if self.residences[each] != "running")]
        indexed += [each for each in level.earlier if each.width > 1]
        indexed += [each for each in level.operands if self.in_registers(each, index)]
        looped = 0 if indexed or width <= WIDEST_MMA else level.width // size
        # ptxas 13.0 may give a left operand's registers to a subtile, if its last use is in the loop.
        in_fragment = any(self.residences[each.left] == "fragment" for each in level.matmuls)
        if overlap or (in_fragment and self.problem.gpu.has_wgmma):
            looped = min(looped, count - 1)
        if overlap:
            looped -= looped % 2  # the loop takes both buffers in each turn
        return Layer(
            level=level,
            slice=size,
            slices=count,
            subtile=next(columns for columns in subtiles if size % columns == 0 and columns % unit == 0),
            overlap=overlap,
            running=running,
            promoted=promoted,
            looped=looped,
            terms=None if waits or running else self._terms(level),
        )

    def _terms(self, level: Level) -> Terms | None:
        """A chain has no registers to spare for scaling a term."""
        kinds = {(self.problem.mma(matmul), self.residences[matmul.left]) for matmul in level.matmuls}
        terms = sum_in(level) if len(kinds) == 1 else None
        return terms if terms and not terms.scaling else None

    def _promotes(self, matmul: Contract) -> bool:
        is_long = matmul.weight.width > PROMOTED_EVERY or self.residences[matmul.left] == "deep"
        return (is_long and self.problem.promotes(matmul)) or self.problem.splits(matmul)

    def block_depth(self, left: Node) -> int:
        """The columns of a deep input that come at a time: more where the weight's block stays small."""
        slices = [layer.slice for layer in self.layers if any(each.left is left for each in layer.level.matmuls)]
        return (256 if max(slices) <= 32 else 128) // left.dtype.size

    def last_reader(self, left: Node) -> int:
        return max(index for index, level in enumerate(self.levels) if any(each.left is left for each in level.matmuls))

    def passes(self, left: Node) -> int:
        """How often a deep input is read."""
        return sum(layer.slices for layer in self.layers for matmul in layer.level.matmuls if matmul.left is left)

    @cached_property
    def tables(self) -> Mapping[Load, int]:
        """The per-column operands that are kept in shared memory, and their padded widths."""
        widths: dict[Load, int] = {}
        for layer in self.layers:
            for operand in layer.level.operands:
                per_column = 1 < operand.width <= WIDEST_TABLE and not operand.by_row
                if per_column and operand not in self.inputs and operand.bits is None:
                    widths[operand] = max(widths.get(operand, 0), layer.padded)
        return widths

    @cached_property
    def biases(self) -> Mapping[Contract, Load]:
        """The tables that accumulators may start from. Such a table takes twice the room.

        Tensor cores truncate their running sums, so this is only for layers that are rounded to 16 bits or fewer
        straight after.
        """
        epilogues = (layer.epilogue for layer in self.layers)
        hidden = {matmul for level in epilogues if not level.kept and not level.outputs for matmul in level.matmuls}
        return {
            matmul: bias
            for matmul, bias in sole_addends(self.problem.graph).items()
            if matmul in hidden and self.residences[matmul.left] in ("fragment", "parked")
            if matmul.left.dtype is not FP32
            if self.tables.get(bias, WIDEST_TABLE) <= WIDEST_TABLE // 2 and not self.problem.mma(matmul).needs_promotion
        }

    def from_memory(self, index: int) -> list[Load]:
        """The operands that this layer's epilogue loads as it goes."""
        operands = (each for each in self.levels[index].operands if each.width != 1 and each not in self.tables)
        return [each for each in operands if not self.in_registers(each, index)]


def pairable(levels: tuple[Level, ...], index: int) -> tuple[Contract, ...]:
    """The next level's matmuls that can take level `index` a subtile at a time, since nothing reads it later."""
    if index + 1 >= len(levels) or levels[index + 1].width > WIDEST_MMA:
        return ()
    later = {matmul.left for level in levels[index + 2 :] for matmul in level.matmuls}
    made = set(levels[index].lefts) - later
    return tuple(matmul for matmul in levels[index + 1].matmuls if matmul.left in made)


def _slice_width(width: int, most: int, unit: int) -> int:
    """The widest equal slices that pad the layer little. Each further slice counts as 8 wasted columns."""
    return min(range(unit, most + 1, unit), key=lambda size: (ceil_div(width, size) * (size + 8), -size))
