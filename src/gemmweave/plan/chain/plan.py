"""One chain kernel, with every number that its source and its launch need."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gemmweave.ir.graph import Cast, Matmul, Node, Operand, Weight
from gemmweave.plan.kernel import Grid, KernelPlan
from gemmweave.plan.memory import (
    BARRIER_BYTES,
    Copy,
    Store,
    Tile,
    ceil_div,
    choose_copy,
    choose_store,
    padded,
    place,
)
from gemmweave.plan.stages import Stage, stages_of

STEP = 16  # columns of one tensor-core step
BOOKKEEPING_REGISTERS = 26  # ptxas keeps wgmma out of the first 24


@dataclass(frozen=True)
class Layer:
    stage: Stage
    slice: int  # columns that are multiplied at a time
    slices: int
    piece: int  # columns that go through the epilogue at a time
    overlap: bool  # the next slice is multiplied during this one's epilogue
    running: tuple[Matmul, ...]  # summed while the layer before makes their left operand

    @property
    def padded(self) -> int:
        return self.slice * self.slices


@dataclass(frozen=True)
class Stream:
    operand: Operand
    tile: Tile
    copy: Copy


@dataclass(frozen=True)
class Resident:
    weight: Weight
    tile: Tile
    copy: Copy
    per_batch: bool


@dataclass(frozen=True)
class Table:
    operand: Operand
    padded: int


Part = Stream | Resident | Table | Store


class Place(NamedTuple):
    offset: int
    barriers: int


@dataclass(frozen=True, repr=False)
class ChainPlan(KernelPlan):
    share: int  # tiles after which a block makes way for a new one, so faster SMs get more; 0 never does
    warp_rows: int
    slice: int  # the most columns that are multiplied at a time
    paired: tuple[int, ...]  # the layers whose pieces go straight into the next layer's sums
    overlap: bool
    stages: int  # tiles of each input in flight, a warp; 0 reads them straight into registers
    staging: int  # bytes a warp for each output's TMA stores; 0 stores from registers

    @property
    def tile_rows(self) -> int:
        return 4 * self.warp_rows

    @property
    def grid(self) -> Grid:
        return Grid(self.tile_rows, 1, self.problem.gpu.sms * self.blocks_per_sm, self.share)

    @cached_property
    def per_batch(self) -> bool:
        """Whether shared memory is loaded again for each batch."""
        loads = [*(part.weight for part in self.weights.values()), *self.tables]
        return any(map(self.problem.graph.by_batch, loads))

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        stages = stages_of(self.problem.graph)
        layers = []
        for index, stage in enumerate(stages):
            fed = feeds(stages, index - 1) if index - 1 in self.paired else ()
            width = padded(stage.width, STEP)
            size = width if fed else _slice_width(width, self.slice)
            count = ceil_div(width, size)
            piece = next(columns for columns in (64, 48, 32, 16) if size % columns == 0)
            layers.append(Layer(stage, size, count, piece, self.overlap and count > 1, fed))
        return tuple(layers)

    @cached_property
    def inputs(self) -> tuple[Operand, ...]:
        """The left operands that come from memory."""
        lefts = dict.fromkeys(matmul.left for matmul in self.problem.graph.matmuls)
        return tuple(left for left in lefts if isinstance(left, Operand))

    @cached_property
    def streams(self) -> Mapping[Operand, Stream]:
        streams = {}
        for left in self.inputs if self.stages else ():
            copy = choose_copy(self.problem, left)
            tile = Tile(left.dtype, self.warp_rows, padded(left.width, STEP), copy.transposed)
            streams[left] = Stream(left, tile, copy)
        return streams

    @cached_property
    def weights(self) -> Mapping[Matmul, Resident]:
        """Layers that share a weight get equal parts, and so one copy of it."""
        weights = {}
        for layer in self.layers:
            for matmul in layer.stage.matmuls:
                weight, copy = matmul.weight, choose_copy(self.problem, matmul.weight)
                cut = layer.slice if copy.transposed else 0
                tile = Tile(weight.dtype, layer.padded, padded(weight.width, STEP), copy.transposed, cut)
                weights[matmul] = Resident(weight, tile, copy, self.problem.graph.by_batch(weight))
        return weights

    @cached_property
    def tables(self) -> Mapping[Operand, Table]:
        widths: dict[Operand, int] = {}
        for layer in self.layers:
            for operand in layer.stage.operands:
                if operand.width != 1 and not self.problem.graph.by_row(operand) and operand not in self.inputs:
                    widths[operand] = max(widths.get(operand, 0), layer.padded)
        return {operand: Table(operand, width) for operand, width in widths.items()}

    @cached_property
    def stores(self) -> tuple[Store, ...]:
        return tuple(
            choose_store(self.problem, output, self.warp_rows, layer.piece, self.staging)
            for layer in self.layers
            for output in layer.stage.outputs
        )

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        return (
            *self.streams.values(),
            *dict.fromkeys(self.weights.values()),
            *self.tables.values(),
            *self.stores,
        )

    @property
    def places(self) -> Mapping[Part, Place]:
        offsets, _ = self._shared_memory
        return {part: Place(*offsets[2 * index : 2 * index + 2]) for index, part in enumerate(self.parts)}

    @property
    def shared_bytes(self) -> int:
        return self._shared_memory[1]

    @cached_property
    def _shared_memory(self) -> tuple[list[int], int]:
        warps, regions = 4 * self.warpgroups, []
        for part in self.parts:
            match part:
                case Stream(tile=tile):
                    size, alignment, barriers = (
                        warps * self.stages * tile.bytes,
                        tile.alignment,
                        warps * self.stages,
                    )
                case Resident(tile=tile):
                    size, alignment, barriers = tile.bytes, tile.alignment, 1
                case Table():
                    size, alignment, barriers = 4 * part.padded, 16, 0
                case Store():
                    (size, alignment), barriers = part.region(warps), 0
            regions += [(size, alignment), (barriers * BARRIER_BYTES, BARRIER_BYTES)]
        return place(regions)

    @cached_property
    def registers(self) -> int:
        first: dict[Node, int] = {}
        last: dict[Node, int] = {}
        for index, layer in enumerate(self.layers):
            stage = layer.stage
            lefts = [matmul.left for matmul in stage.matmuls if matmul not in layer.running]
            streamed = [operand for operand in stage.operands if operand in self.inputs]
            first |= dict.fromkeys((*stage.lefts, *stage.kept), index)
            for node in (*lefts, *streamed, *stage.earlier):
                first.setdefault(node, index)
                last[node] = index
        kept = {node for layer in self.layers for node in layer.stage.kept}

        peak = 0.0
        for index, layer in enumerate(self.layers):
            live = len(layer.stage.matmuls) * layer.slice / 2 * (2 if layer.overlap else 1)
            for node in last:
                # The last slice's results take the place of its sums, as far as ptxas manages that.
                made_here = first[node] == index and not isinstance(node, Operand)
                columns = layer.padded - min(layer.slice, 160) if made_here else padded(node.width, STEP)
                live += columns / (2 if node in kept else 4) if first[node] <= index <= last[node] else 0
            for after in self.layers[index + 1 : index + 2]:
                live += len(after.running) * after.slice / 2 + (layer.slice / 4 if after.running else 0)
            operands = [each for each in layer.stage.operands if each.width > 1 and each not in self.inputs]
            live += sum(layer.piece / 4 for each in operands if each not in self.tables)
            peak = max(peak, live + (4 if operands or layer.stage.cost > 4 else 0))
        peak += 0 if self.problem.gpu.has_wgmma else 6  # the weight's fragments
        return round(peak * self.warp_rows / 16) + BOOKKEEPING_REGISTERS


def feeds(stages: tuple[Stage, ...], index: int) -> tuple[Matmul, ...]:
    """The next stage's matmuls that can take stage `index` a piece at a time: none reads it later."""
    if index + 1 >= len(stages) or stages[index + 1].width > 256:
        return ()
    later: set[Cast | Operand] = {matmul.left for stage in stages[index + 2 :] for matmul in stage.matmuls}
    made = set(stages[index].lefts) - later
    return tuple(matmul for matmul in stages[index + 1].matmuls if matmul.left in made)


def _slice_width(width: int, most: int) -> int:
    """Slices are equal. Take the widest that pads little: each further slice counts as 8 wasted columns."""
    return min(range(STEP, most + 1, STEP), key=lambda size: (ceil_div(width, size) * (size + 8), -size))
