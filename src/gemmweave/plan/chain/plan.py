"""One chain kernel, with every number that its source and its launch need."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from gemmweave.ir.graph import Bits, Cast, Matmul, Operand, Weight
from gemmweave.plan.chain.tiling import Layer, Tiling
from gemmweave.plan.copies import Copy
from gemmweave.plan.gpus import KIB
from gemmweave.plan.kernel import Grid, KernelPlan, Scratch
from gemmweave.plan.memory import BARRIER_BYTES, Store, Tile, choose_copy, choose_store, padded, place
from gemmweave.plan.problem import Layout
from gemmweave.plan.sums import Reduced, finishing_kernels

MAX_STEPS = 24  # in one kernel: more would save little traffic, and outgrow the instruction cache
SLOT_BYTES = 16 * KIB  # unless a block must be larger
PREFETCHED_ROW = KIB  # wider ones would leave L2 again before their use
# Registers a thread for (loaders, the others), by whether all loads are TMA's and the number of other warpgroups.
REGROUPED = {(True, 2): (24, 240), (True, 3): (32, 160), (False, 2): (56, 224), (False, 3): (56, 152)}


@dataclass(frozen=True)
class Stream:
    operand: Operand
    tile: Tile  # one warp's, or one warpgroup's if it is parked
    copy: Copy
    holding: str


@dataclass(frozen=True)
class Parking:
    left: Cast
    tile: Tile


@dataclass(frozen=True)
class WeightSource:
    weight: Weight
    tile: Tile  # all of a resident weight, or one block of a streamed one
    copy: Copy
    streamed: bool
    per_batch: bool


@dataclass(frozen=True)
class Table:
    operand: Operand
    padded: int
    starts_sums: bool


@dataclass(frozen=True)
class Ring:
    slot_bytes: int
    by_tma: bool  # only, so that one thread loads


Part = Stream | Parking | WeightSource | Table | Store | Ring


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
    parked: bool  # paired layers read their left operand from shared memory, which spares registers
    deep: bool  # inputs wider than 256 are read a block of K at a time
    run_time_k: bool  # so is the first, and the kernel takes its width from the call
    streamed: tuple[int, ...]  # the layers whose weights come through the ring
    cluster: int  # blocks that share those loads
    stagger: bool  # warpgroups take turns at the tensor cores
    slots: int  # of the ring
    stages: int  # tiles of each input in flight, a warp; 0 reads them straight into registers
    staging: int  # bytes a warp for each output's TMA stores; 0 stores from registers
    whole_lines: bool  # tiles are padded to lines of 128 bytes, which TMA loads with the fewest requests

    @cached_property
    def tiling(self) -> Tiling:
        choices = self.warp_rows, self.slice, self.paired, self.overlap, self.parked, self.deep, self.run_time_k
        return _tiling(self.problem, *choices, bool(self.streamed))

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.tiling.layers

    # Threads and registers.

    @property
    def threads(self) -> int:
        return 128 * (self.warpgroups + bool(self.streamed))

    @property
    def tile_rows(self) -> int:
        return 4 * self.warp_rows * (self.warpgroups * self.cluster if self.streamed else 1)

    @property
    def grid(self) -> Grid:
        blocks = self.problem.gpu.sms * self.blocks_per_sm // self.cluster * self.cluster
        return Grid(self.tile_rows, self.cluster, blocks, self.share, self.cluster)

    @property
    def registers(self) -> int:
        return self.tiling.registers

    @property
    def regrouped(self) -> tuple[int, int] | None:
        """Set where the loaders give their registers to the others."""
        if self.ring and self.problem.gpu.has_wgmma and self.blocks_per_sm == 1:
            return REGROUPED.get((self.ring.by_tma, self.warpgroups))
        return None

    @property
    def prefetches(self) -> Mapping[Operand, bool]:
        """Rows that go straight into registers, and whether L2 is asked for them a whole tile ahead."""
        problem, tiling = self.problem, self.tiling
        later = (each for index in range(1, len(self.layers)) for each in tiling.from_memory(index))
        wanted = {each: False for each in later if problem.graph.by_row(each) and each not in tiling.inputs}
        wanted |= dict.fromkeys(tiling.inputs if self.streamed and not self.stages else (), True)
        return {
            each: ahead
            for each, ahead in wanted.items()
            if problem.layouts[each].order == "row"
            and each.width * each.dtype.size <= PREFETCHED_ROW
            and not isinstance(each, Bits)
        }

    # Shared memory.

    @cached_property
    def per_batch(self) -> bool:
        """Whether shared memory is loaded again for each batch."""
        loads = [*(part.weight for part in self.weights.values() if not part.streamed), *self.tiling.tables]
        return any(map(self.problem.graph.by_batch, loads))

    @cached_property
    def streams(self) -> Mapping[Operand, Stream]:
        streams = {}
        for left in self.tiling.inputs if self.stages else ():
            copy, holding = choose_copy(self.problem, left), self.tiling.holdings[left]
            widened = self.whole_lines and holding == "fragment" and _gains_by_lines(copy)
            cols = self.tiling.block_depth(left) if holding == "deep" else _padded_k(left, widened)
            tile = Tile(left.dtype, 64 if holding == "parked" else self.warp_rows, cols, copy.transposed)
            streams[left] = Stream(left, tile, copy, holding)
        return streams

    @cached_property
    def parkings(self) -> Mapping[Cast, Parking]:
        lefts = (left for left, holding in self.tiling.holdings.items() if holding == "parked")
        return {left: Parking(left, Tile(left.dtype, 64, _padded_k(left))) for left in lefts if isinstance(left, Cast)}

    @property
    def biases(self) -> Mapping[Matmul, Operand]:
        """The tables that sums start from. That spares the epilogue a load and an addition, but puts the load before
        the multiplying, and it takes two other warpgroups that run freely to hide it there."""
        return self.tiling.biases if self.warpgroups > 2 and not self.stagger else {}

    @property
    def weights(self) -> Mapping[Matmul, WeightSource]:
        return _weights(self.tiling, self.streamed, self.cluster, self.whole_lines)

    @cached_property
    def ring(self) -> Ring | None:
        blocks = [part for part in self.weights.values() if part.streamed]
        if not blocks:
            return None
        largest = max(part.tile.bytes for part in blocks)
        return Ring(padded(largest, 1024), all(part.copy.kind.by_map for part in blocks))

    @cached_property
    def stores(self) -> tuple[Store, ...]:
        return tuple(
            choose_store(self.problem, output, self.warp_rows, layer.piece, self.staging)
            for layer in self.layers
            for output in layer.stage.outputs
            if not output.reduction
        )

    @cached_property
    def gains_by_staging(self) -> bool:
        """Not where a row's width leaves TMA boxes one sector wide: lanes store those as fast themselves."""
        return not all(
            output.value.width * output.dtype.size % 64 == layer.piece * output.dtype.size % 64 == 32
            and self.problem.layouts[output] == Layout("row", 16)
            for layer in self.layers
            for output in layer.stage.outputs
            if not output.reduction
        )

    @cached_property
    def parts(self) -> tuple[Part, ...]:
        return (
            *self.streams.values(),
            *self.parkings.values(),
            *dict.fromkeys(self.weights.values()),
            *(Table(each, width, each in self.biases.values()) for each, width in self.tiling.tables.items()),
            *self.stores,
            *([self.ring] if self.ring else []),
        )

    @cached_property
    def places(self) -> Mapping[Part, Place]:
        offsets, _ = self._shared_memory
        return {part: Place(*offsets[2 * index : 2 * index + 2]) for index, part in enumerate(self.parts)}

    @property
    def shared_bytes(self) -> int:
        return self._shared_memory[1]

    @cached_property
    def _shared_memory(self) -> tuple[list[int], int]:
        regions = []
        for size, alignment, barriers in map(self._needs, self.parts):
            regions += [(size, alignment), (barriers * BARRIER_BYTES, BARRIER_BYTES)]
        return place(regions)

    def _needs(self, part: Part) -> tuple[int, int, int]:
        """Bytes, their alignment, and barriers."""
        match part:
            case Stream(tile=tile):
                count = self.stages * self.warpgroups * (1 if part.holding == "parked" else 4)
                return count * tile.bytes, tile.alignment, count
            case Parking(tile=tile):
                return self.warpgroups * tile.bytes, tile.alignment, 0
            case WeightSource(tile=tile):
                return (0, 1, 0) if part.streamed else (tile.bytes, tile.alignment, 1)
            case Table():
                return (8 if part.starts_sums else 4) * part.padded, 16, 0
            case Store():
                return *part.region(4 * self.warpgroups), 0
            case Ring():
                return self.slots * part.slot_bytes, 1024, 2 * self.slots + self.warpgroups

    @cached_property
    def fewest_slots(self) -> int:
        """A warpgroup holds one block while it waits. In its turn it must get all that it needs without the others."""
        if not self.stagger:
            return 2 if self.streamed else 0
        turns = [0]
        for before, layer in zip((None, *self.layers), self.layers, strict=False):
            own = sum(self.blocks_a_slice(matmul) for matmul in layer.stage.matmuls if matmul not in layer.running)
            taken = len(layer.running) * before.slice // before.piece if before else 0
            # Its own blocks follow those of the running products, in this layer and in the one before.
            turns += [taken * (2 if before and before.overlap else 1) + max(own, turns[-1]), own]
        return 1 + max(1, *turns)

    def blocks_a_slice(self, matmul: Matmul) -> int:
        part = self.weights[matmul]
        return padded(matmul.weight.width, part.tile.cols) // part.tile.cols if part.streamed else 0

    # Reductions.

    @cached_property
    def reductions(self) -> tuple[Reduced, ...]:
        outputs = ((output, layer.piece) for layer in self.layers for output in layer.stage.outputs)
        return tuple(Reduced(output, piece) for output, piece in outputs if output.reduction)

    @property
    def scratch(self) -> tuple[Scratch, ...]:
        return tuple(each.scratch for each in self.reductions if each.scratch)

    def kernels(self) -> tuple[KernelPlan, ...]:
        return (self, *finishing_kernels(self.problem, self.reductions))


_tiling = lru_cache(maxsize=1024)(Tiling)  # many plans share one


def _padded_k(left: Operand | Cast | Weight, whole_lines: bool = False) -> int:
    """Only the steps that hold some of K are multiplied, however it is padded."""
    size = left.width * left.dtype.size
    return padded(size, 128 if whole_lines and size > 64 else 32) // left.dtype.size


def _gains_by_lines(copy: Copy) -> bool:
    return copy.kind.by_map and not copy.transposed


@lru_cache(maxsize=1024)
def _weights(
    tiling: Tiling, streamed: tuple[int, ...], cluster: int, whole_lines: bool
) -> Mapping[Matmul, WeightSource]:
    """Layers that share a weight get equal sources, and so one copy of it."""
    problem, layers = tiling.problem, tiling.layers
    # A running product takes its weight a piece at a time. Other blocks are made as large as the largest of those.
    pieces = (
        layers[index].slice * layers[index - 1].piece * matmul.weight.dtype.size
        for index in streamed
        for matmul in layers[index].running
    )
    slot = max(SLOT_BYTES // (1 if problem.gpu.shared_a_block > 128 * KIB else 2), *pieces, 0)
    sources = {}
    for index, layer in enumerate(layers):
        for matmul in layer.stage.matmuls:
            weight, copy = matmul.weight, choose_copy(problem, matmul.weight)
            deep = tiling.block_depth(matmul.left) if tiling.holdings[matmul.left] == "deep" else 0
            whole = _padded_k(weight, whole_lines and _gains_by_lines(copy))
            if index not in streamed:
                cols = padded(weight.width, deep) if deep else whole
                tile = Tile(weight.dtype, layer.padded, cols, copy.transposed, layer.slice if copy.transposed else 0)
            else:
                fitting = min(max(slot // layer.slice // 128, 1) * 128 // weight.dtype.size, whole)
                cols = layers[index - 1].piece if matmul in layer.running else deep or fitting
                tile = Tile(weight.dtype, layer.slice, cols, copy.transposed, shares=cluster)
            sources[matmul] = WeightSource(weight, tile, copy, index in streamed, problem.graph.by_batch(weight))
    return sources
