"""One chain kernel, with every number that its source and its launch need."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from gemmweave.ir.dtypes import FP32
from gemmweave.ir.nodes import Cast, Contract, Load, Node, Weight
from gemmweave.kernels.chain.registers import registers
from gemmweave.kernels.chain.tiling import Layer, Residence, Tiling
from gemmweave.kernels.planning.matmul import MatmulPlan
from gemmweave.kernels.planning.outputs import Reduction, Store, choose_store
from gemmweave.kernels.planning.plan import ADDED_LATER, Grid, RegisterSplit
from gemmweave.kernels.planning.problem import Problem
from gemmweave.kernels.planning.tiles import BARRIER_BYTES, Tile, ceil_div, choose_copy, padded, place
from gemmweave.target.architectures import KIB
from gemmweave.target.copies import COVER, Copy
from gemmweave.target.instructions import WIDEST_MMA

SLOT_BYTES = 16 * KIB  # unless a block of a weight must be larger
PREFETCHED_ROW = KIB  # wider rows would leave L2 again before their use
# By the number of consumer warpgroups. A producer that computes its own addresses needs more than one that uses TMA.
TMA_REGISTER_SPLITS = {2: RegisterSplit(24, 240), 3: RegisterSplit(32, 160)}
REGISTER_SPLITS = {2: RegisterSplit(56, 224), 3: RegisterSplit(56, 152)}


class Stream(NamedTuple):
    """An input's rows on their way through shared memory."""

    operand: Load
    tile: Tile  # one warp's, or one warpgroup's if it is parked
    copy: Copy
    residence: Residence


class Parking(NamedTuple):
    """Room for a computed left operand that leaves the registers."""

    left: Cast
    tile: Tile


class WeightSource(NamedTuple):
    weight: Weight
    tile: Tile  # all of a resident weight, or one block of a streamed one
    copy: Copy
    streamed: bool


class Table(NamedTuple):
    """A per-column operand, such as a bias, widened to fp32."""

    operand: Load
    padded: int
    starts_accumulators: bool


class Ring(NamedTuple):
    slot_bytes: int
    by_tma: bool  # every streamed weight is, so one thread does all the loading


Part = Stream | Parking | WeightSource | Table | Store | Ring  # whatever takes shared memory


class Place(NamedTuple):
    offset: int
    barriers: int


@dataclass(frozen=True, repr=False, kw_only=True)
class ChainPlan(MatmulPlan):
    share: int = 0  # the tiles after which a block makes way for a new one, so faster SMs get more; 0 never does
    warp_rows: int
    slice: int  # the most columns that are multiplied at a time
    paired: tuple[int, ...]  # the layers whose subtiles go straight into the next layer's accumulators
    overlap: bool  # a slice is multiplied during the epilogue of the one before
    parked: bool  # paired layers read their left operand from shared memory, which spares registers
    deep: bool  # inputs wider than 256 are read a block of K at a time
    run_time_k: bool  # so is the first input, and the kernel takes its width from the call
    streamed: tuple[int, ...] = ()  # the layers whose weights come through the ring
    cluster: int = 1  # the blocks that share those loads
    stagger: bool = False  # warpgroups take turns at the tensor cores
    slots: int = 0  # the ring's stages
    stages: int = 0  # the tiles of each input that a warp has in flight; 0 reads them straight into registers
    staging: int = 0  # bytes per warp for each output's TMA stores; 0 stores from registers
    whole_lines: bool = False  # tiles are padded to lines of 128 bytes, which TMA loads with the fewest requests
    input_copy: str = field(default="auto", metadata=ADDED_LATER)  # the kind for the inputs, if `copy` leaves it open

    @cached_property
    def tiling(self) -> Tiling:
        return _tiling(**{each.name: getattr(self, each.name) for each in fields(Tiling)})

    @property
    def streams_weights(self) -> bool:
        return bool(self.streamed)

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.tiling.layers

    # Threads and registers.

    @property
    def threads(self) -> int:
        return 128 * (self.warpgroups + 1 if self.streamed else self.warpgroups)

    @property
    def tile_rows(self) -> int:
        return 4 * self.warp_rows * (self.warpgroups * self.cluster if self.streamed else 1)

    @property
    def grid(self) -> Grid:
        blocks = self.problem.gpu.sms * self.blocks_per_sm // self.cluster * self.cluster
        return Grid(self.tile_rows, self.cluster, max_blocks=blocks, share=self.share, cluster=self.cluster)

    @property
    def registers(self) -> int:
        return registers(self.tiling)

    @property
    def register_split(self) -> RegisterSplit | None:
        if self.ring and self.problem.gpu.has_setmaxnreg and self.blocks_per_sm == 1:
            return (TMA_REGISTER_SPLITS if self.ring.by_tma else REGISTER_SPLITS).get(self.warpgroups)
        return None

    @property
    def prefetches(self) -> Mapping[Load, bool]:
        """The operands whose rows go straight into registers, and whether L2 is asked for them a whole tile ahead."""
        problem, tiling = self.problem, self.tiling
        later = (each for index in range(1, len(self.layers)) for each in tiling.from_memory(index))
        wanted = {each: False for each in later if each.by_row and each not in tiling.inputs}
        wanted |= dict.fromkeys(tiling.inputs if self.streamed and not self.stages else (), True)
        return {
            each: ahead
            for each, ahead in wanted.items()
            if problem.layouts[each].order == "row"
            and each.width * each.dtype.size <= PREFETCHED_ROW
            and each.bits is None
        }

    # Shared memory.

    @cached_property
    def per_batch(self) -> bool:
        """Whether shared memory is loaded again for each batch."""
        loads = [*(part.weight for part in self.weights.values() if not part.streamed), *self.tiling.tables]
        return any(load.by_batch for load in loads)

    @cached_property
    def streams(self) -> Mapping[Load, Stream]:
        streams = {}
        for left in self.tiling.inputs if self.stages else ():
            residence = self.tiling.residences[left]
            if self.input_copy == COVER.name and residence == "fragment" and can_cover(self.problem, left):
                streams[left] = Stream(
                    left, _cover_tile(self.problem, left, self.warp_rows), Copy(COVER, 16, False), residence
                )
                continue
            copy = choose_copy(self.problem, left, wanted=self.input_copy)
            widened = self.whole_lines and residence == "fragment" and _gains_by_lines(copy)
            cols = self.tiling.block_depth(left) if residence == "deep" else _padded_k(left, widened)
            tile = Tile(
                self.problem.operand_type(left), 64 if residence == "parked" else self.warp_rows, cols, copy.transposed
            )
            streams[left] = Stream(left, tile, copy, residence)
        return streams

    @cached_property
    def parkings(self) -> Mapping[Cast, Parking]:
        lefts = (left for left, residence in self.tiling.residences.items() if residence == "parked")
        return {left: Parking(left, Tile(left.dtype, 64, _padded_k(left))) for left in lefts if isinstance(left, Cast)}

    @property
    def biases(self) -> Mapping[Contract, Load]:
        """The tables that accumulators start from.

        That spares the epilogue a load and an addition. But it puts the load before the multiplying, and it takes two
        other warpgroups that run freely to hide it there.
        """
        return self.tiling.biases if self.warpgroups > 2 and not self.stagger else {}

    @property
    def weights(self) -> Mapping[Contract, WeightSource]:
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
        choose = partial(choose_store, self.problem, rows=self.warp_rows, staging=self.staging)
        outputs = (
            (output, layer.subtile) for layer in self.layers for output in layer.level.outputs if output.is_plain
        )
        return tuple(choose(output, subtile=subtile, stage_rows=self.stage_rows) for output, subtile in outputs)

    @cached_property
    def gains_by_staging(self) -> bool:
        """False if every output's TMA boxes would be one sector wide, which lanes store as fast themselves."""
        return not all(
            output.cols * output.dtype.size % 64 == layer.subtile * output.dtype.size % 64 == 32
            and self.problem.is_contiguous(output, 16)
            for layer in self.layers
            for output in layer.level.outputs
            if output.is_plain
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
        """A part's bytes of shared memory, their alignment, and its number of barriers."""
        match part:
            case Stream(tile=tile):
                count = self.stages * self.warpgroups * (1 if part.residence == "parked" else 4)
                shifts = 4 * tile.rows if part.copy.kind is COVER else 0
                return count * (tile.bytes + shifts), tile.alignment, count
            case Parking(tile=tile):
                return self.warpgroups * tile.bytes, tile.alignment, 0
            case WeightSource(tile=tile):
                with_residuals = tile.dtype is FP32 and self.problem.gpu.has_wgmma
                return (0, 1, 0) if part.streamed else (tile.bytes * (1 + with_residuals), tile.alignment, 1)
            case Table():
                return (8 if part.starts_accumulators else 4) * part.padded, 16, 0
            case Store():
                return *part.region(4 * self.warpgroups), 0
            case Ring():
                return self.slots * part.slot_bytes, 1024, 2 * self.slots + self.warpgroups

    @cached_property
    def fewest_slots(self) -> int:
        """The smallest ring that cannot deadlock.

        A warpgroup holds one block while it waits for the next. Under `stagger` the others free nothing during its
        turn, so the ring must hold all the blocks of the longest turn.
        """
        if not self.stagger:
            return 2 if self.streamed else 0
        turns = [0]
        for before, layer in zip((None, *self.layers), self.layers, strict=False):
            own = sum(self.blocks_per_slice(matmul) for matmul in layer.level.matmuls if matmul not in layer.running)
            taken = len(layer.running) * before.slice // before.subtile if before else 0
            # Its own blocks follow those of the running products, in this layer and in the one before.
            turns += [taken * (2 if before and before.overlap else 1) + max(own, turns[-1]), own]
        return 1 + max(1, *turns)

    def blocks_per_slice(self, matmul: Contract) -> int:
        part = self.weights[matmul]
        return padded(matmul.weight.width, part.tile.cols) // part.tile.cols if part.streamed else 0

    # Reductions.

    @cached_property
    def reductions(self) -> tuple[Reduction, ...]:
        outputs = ((output, layer.subtile) for layer in self.layers for output in layer.level.outputs)
        return tuple(self.reduction(output, subtile) for output, subtile in outputs if not output.is_plain)


_tiling = lru_cache(maxsize=1024)(Tiling)  # many plans share one


def _padded_k(left: Node, whole_lines: bool = False) -> int:
    """The columns of an operand's tile. Only the steps that hold some of K are multiplied, however it is padded."""
    size = left.width * left.dtype.size
    return padded(size, 128 if whole_lines and size > 64 else 32) // left.dtype.size


def can_cover(problem: Problem, load: Load) -> bool:
    """Whether the input can come by the copy for unaligned rows, and needs to."""
    order, alignment = problem.layouts[load]
    is_free = problem.options.copy == "auto" and problem.gpu.version >= COVER.since
    return is_free and order == "row" and alignment < 16 and 0 < load.width <= WIDEST_MMA


def _cover_tile(problem: Problem, left: Load, rows: int) -> Tile:
    """Room for a row at any shift. An odd number of chunks spreads eight rows over all banks."""
    chunks = ceil_div((left.width - 1) * left.dtype.size + 16, 16) | 1
    return Tile(problem.operand_type(left), rows, chunks * 16 // left.dtype.size)


def _gains_by_lines(copy: Copy) -> bool:
    return copy.kind.by_map and not copy.transposed


@lru_cache(maxsize=1024)
def _weights(
    tiling: Tiling, streamed: tuple[int, ...], cluster: int, whole_lines: bool
) -> Mapping[Contract, WeightSource]:
    """Where each matmul finds its weight. Layers that share a weight get equal sources, and so one copy of it."""
    problem, layers = tiling.problem, tiling.layers
    # A running product takes its weight a subtile at a time. Other blocks are made as large as the largest of those.
    subtiles = (
        layers[index].slice * layers[index - 1].subtile * matmul.weight.dtype.size
        for index in streamed
        for matmul in layers[index].running
    )
    slot = max(SLOT_BYTES if problem.gpu.shared_per_block > 128 * KIB else SLOT_BYTES // 2, *subtiles, 0)
    sources = {}
    for index, layer in enumerate(layers):
        for matmul in layer.level.matmuls:
            weight, copy = matmul.weight, choose_copy(problem, matmul.weight)
            deep = tiling.block_depth(matmul.left) if tiling.residences[matmul.left] == "deep" else 0
            whole = _padded_k(weight, whole_lines and _gains_by_lines(copy))
            if index not in streamed:
                cols = padded(weight.width, deep) if deep else whole
                part = layer.slice if copy.transposed else 0
                tile = Tile(problem.operand_type(weight), layer.padded, cols, copy.transposed, slice=part)
            else:
                fitting = min(max(slot // layer.slice // 128, 1) * 128 // weight.dtype.size, whole)
                cols = layers[index - 1].subtile if matmul in layer.running else deep or fitting
                tile = Tile(problem.operand_type(weight), layer.slice, cols, copy.transposed, multicast=cluster)
            sources[matmul] = WeightSource(weight, tile, copy, index in streamed)
    return sources
