"""One gemm kernel, with every number that its source and its launch need.

"Rows" and "cols" here are those of the accumulators: M and N, or N and M where the operands are swapped. A warp holds
its rows in strips of 16.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from gemmweave.ir.dtypes import FP32
from gemmweave.ir.graph import Graph, Output, group_count
from gemmweave.ir.nodes import Load
from gemmweave.ir.scaling import BLOCK, scales_of
from gemmweave.kernels.gemm.scales import ScaleFactor
from gemmweave.kernels.planning.levels import Level, levels_of
from gemmweave.kernels.planning.matmul import MatmulPlan
from gemmweave.kernels.planning.outputs import Reduction, Store, choose_store, sums_an_operand
from gemmweave.kernels.planning.plan import ADDED_LATER, ALL_ROWS, Grid, RegisterSplit, Scratch
from gemmweave.kernels.planning.problem import Problem
from gemmweave.kernels.planning.terms import Terms, terms_of
from gemmweave.kernels.planning.tiles import BARRIER_BYTES, Tile, ceil_div, choose_copy, padded, place
from gemmweave.target.copies import GATHER, Copy

SCHEDULES = ("cooperative", "pingpong", "multistage")
LONG_STAGE = 128 * 256  # accumulators
# By the number of consumer warpgroups, the roomiest for the producer first.
REGISTER_SPLITS = {2: [RegisterSplit(40, 232), RegisterSplit(24, 240)], 3: [RegisterSplit(32, 160)]}
GATHERING_SPLITS = {2: [RegisterSplit(56, 224)], 3: [RegisterSplit(56, 152)]}
MAX_PREFETCH_REGISTERS = 32
BOOKKEEPING_REGISTERS = 28
MAX_SPLIT_SCRATCH = 64_000_000
MAX_STREAMED_PARTS = 16


class Factor(NamedTuple):
    """x or a weight, as each stage of the ring holds it."""

    load: Load
    tile: Tile
    copy: Copy
    left: bool  # it gives the accumulators their rows
    offset: int  # within a stage
    k_blocks: range  # those of its term


class WarpShape(NamedTuple):
    strips: int
    cols: int


def choose_copies(problem: Problem) -> dict[Load, Copy]:
    """The copies of the inputs and the weights. Each side has one tile, so it is column-major only as a whole."""
    matmuls, copies = problem.graph.matmuls, dict[Load, Copy]()
    for side in ([each.left for each in matmuls], [each.weight for each in matmuls]):
        loads = [load for load in side if isinstance(load, Load)]
        alike = all(problem.layouts[load].order == "col" for load in loads)
        copies |= {load: choose_copy(problem, load, alike) for load in loads}
    return copies | {load: Copy(GATHER, 16, copies[load].transposed) for load in copies if problem.gathers(load)}


def suits_a_producer(problem: Problem) -> bool:
    kinds = (copy.kind for copy in choose_copies(problem).values())
    return problem.gpu.has_setmaxnreg and all(kind.by_map or kind is GATHER for kind in kinds)


def matrix_bytes_of(graph: Graph) -> int:
    """The bytes per element of the result that the epilogue reads from whole matrices, such as a residual."""
    operands = (each for each in levels_of(graph)[0].operands if each.bits is None)
    return sum(each.dtype.size for each in operands if each.width > 1 and each.by_row)


@dataclass(frozen=True, repr=False, kw_only=True)
class GemmPlan(MatmulPlan):
    schedule: str
    swap: bool  # the weights take the tensor cores' rows, which a small M could not fill
    tile_m: int
    tile_n: int  # of each weight
    tile_k: int
    cluster_m: int
    cluster_n: int
    split_k: int
    stream_k: int = field(default=0, metadata=ADDED_LATER)  # the fewest k-blocks worth sharing a tile for; 0 is off
    band: int  # the height of a raster group, in clusters
    run_time_k: bool  # the kernel takes K from the call
    stages: int
    staging: int  # bytes per warp for each output's TMA stores; 0 stores from registers

    @cached_property
    def level(self) -> Level:
        return levels_of(self.problem.graph)[0]

    @cached_property
    def terms(self) -> Terms:
        terms = terms_of(self.problem.graph)
        assert terms
        return terms

    @cached_property
    def weights(self) -> int:
        """How many weights a stage holds."""
        return len(self.terms.matmuls[0])

    @cached_property
    def k(self) -> int:
        """The K of all terms, each but the last in whole k-blocks."""
        *earlier, last = (matmuls[0].weight.width for matmuls in self.terms.matmuls)
        return sum(padded(each, self.tile_k) for each in earlier) + last

    @property
    def k_blocks(self) -> int:
        return max(1, ceil_div(self.k, self.tile_k))

    @cached_property
    def promote(self) -> bool:
        return self.problem.promotes(self.level.matmuls[0])

    @cached_property
    def splits(self) -> bool:
        return self.problem.splits(self.level.matmuls[0])

    @cached_property
    def converts(self) -> bool:
        """Whether the mainloop is that of include/gemm/converting.cuh. TF32 needs none if TMA can round it."""
        if self.splits or not self.problem.gpu.has_wgmma or self.level.matmuls[0].weight.dtype is not FP32:
            return self.splits
        as_they_lie = (copy.kind.by_map and not copy.transposed for copy in choose_copies(self.problem).values())
        return not all(as_they_lie) or sums_an_operand(self.problem.graph)

    @cached_property
    def quantizes(self) -> bool:
        return any(each.is_quantized for each in self.level.outputs)

    @property
    def groups(self) -> int:
        """How many groups the rows lie in, or 0."""
        return next((ends.width for ends in self.problem.graph.ends), 0)

    @property
    def has_group_weights(self) -> bool:
        return group_count(self.level.matmuls[0].weight) > 0

    @cached_property
    def gathers(self) -> bool:
        return any(map(self.problem.gathers, self.level.matmuls[0].inputs[:2]))

    @property
    def producers(self) -> str:
        """Those of the further warpgroup that load, as a type of include/team.cuh."""
        if not self.has_producer:
            return "gw::Nobody"
        if self.gathers:
            return "gw::Warpgroup"
        if not self.scales:
            return "gw::Thread"
        # One warp is 2% faster, where a stage takes long enough for it to keep up with the scales.
        is_long = self.tile_m * self.tile_n * self.weights >= LONG_STAGE
        return "gw::Warp" if is_long and all(each.entries <= 128 for each in self.scales) else "gw::Warpgroup"

    def oriented(self, m: Any, n: Any) -> tuple[Any, Any]:
        """What holds for M and N, as it does for rows and columns."""
        return (n, m) if self.swap else (m, n)

    @property
    def tile(self) -> tuple[int, int]:
        return self.oriented(self.tile_m, self.tile_n)

    @property
    def cluster(self) -> tuple[int, int]:
        return self.oriented(self.cluster_m, self.cluster_n)

    # Warps.

    @property
    def has_producer(self) -> bool:
        """Whether a further warpgroup does the loading."""
        return self.schedule != "multistage"

    @property
    def threads(self) -> int:
        return 128 * (self.warpgroups + 1 if self.has_producer else self.warpgroups)

    @property
    def warps_per_tile(self) -> int:
        return 4 if self.schedule == "pingpong" else 4 * self.warpgroups

    @cached_property
    def warp_tile(self) -> WarpShape | None:
        """A warp's part of one weight's tile, if the tile divides. For mma.sync the squarest, which reads the least."""
        (rows, cols), warps = self.tile, self.warps_per_tile
        across = [1] if self.problem.gpu.has_wgmma else [count for count in (1, 2, 4, 8) if warps % count == 0]
        shapes = [
            WarpShape(rows * count // warps // 16, cols // count)
            for count in across
            if rows * count % (16 * warps) == 0 and cols % ((BLOCK if self.quantizes else 16) * count) == 0
        ]
        return min(shapes, key=lambda shape: 16 * shape.strips + self.weights * shape.cols, default=None)

    @property
    def accumulators(self) -> WarpShape:
        """A warp's part of all weights' tiles together."""
        assert self.warp_tile
        down, across = self.oriented(1, self.weights)
        return WarpShape(self.warp_tile.strips * down, self.warp_tile.cols * across)

    @property
    def fold(self) -> WarpShape:
        """The share of the accumulators that is multiplied at a time. Promotion needs registers for it twice."""
        strips, cols = self.accumulators
        if not (self.promote and self.problem.gpu.has_wgmma) or (strips * cols <= 128 and not self.splits):
            return self.accumulators
        return WarpShape(1, max(each for each in range(8, 129, 8) if cols % each == 0))

    @property
    def subtile(self) -> int:
        """The columns that go through the epilogue at a time: fewer where registers are short."""
        assert self.warp_tile
        if self.quantizes:
            return BLOCK
        strips, cols = self.accumulators
        is_crowded = strips * cols > (304 if self.matrix_bytes else 352) or self.matrix_bytes > 2
        return next(each for each in ((32, 16) if is_crowded else (64, 32, 16)) if self.warp_tile.cols % each == 0)

    # Registers.

    @cached_property
    def matrix_bytes(self) -> int:
        return matrix_bytes_of(self.problem.graph)

    @property
    def prefetched(self) -> int:
        """The subtiles of a matrix operand that are loaded before the mainloop. All but one take spare registers."""
        per_subtile = self.subtile // 8 * self.matrix_bytes
        return 1 + min(max(self.spare_registers - 8, 0), MAX_PREFETCH_REGISTERS) // per_subtile

    @property
    def prefetch_growth(self) -> int:
        """The further subtiles that are loaded for each finished one, into the registers of its accumulators."""
        return 2 if self.matrix_bytes <= 2 * self.weights else 1

    @cached_property
    def registers(self) -> int:
        """The accumulators and the epilogue's vectors live throughout. The mainloop and the epilogue take turns."""
        strips, cols = self.accumulators
        vectors = 0
        for operand in self.level.operands:
            by_row, by_col = self.oriented(operand.by_row, operand.width != 1)
            if by_row:
                vectors += 2 * strips
            else:
                vectors += ceil_div(cols * operand.dtype.size, 128) if by_col else 1

        mainloop = self.subtile // 8 * self.matrix_bytes
        mainloop += sum(8 + 2 * ceil_div(each.tile.rows, 16 * self.warps_per_tile) for each in self.summed.values())
        mainloop += self._operand_registers + self._scale_registers
        if not self.has_producer:
            mainloop += 20 + (16 if self.stream_k else 0)  # the addresses of its copies, and its place in the stream
            mainloop += ceil_div(self.tile_m, 16 * self.warpgroups) if self.gathers else 0
        epilogue = self.subtile // 4 * (len(self.level.results) - 1 + self.matrix_bytes)
        if not self.matrix_bytes:
            epilogue += 8
        return (
            strips * cols // 2 + vectors + max(mainloop, epilogue) + BOOKKEEPING_REGISTERS + (4 if self.groups else 0)
        )

    @property
    def _operand_registers(self) -> int:
        """What the mainloop holds of the operands, and of sums on their way to the accumulators."""
        (strips, cols), has_wgmma = self.accumulators, self.problem.gpu.has_wgmma
        if self.splits and not has_wgmma:
            return strips * (self.tile_k + 16) + 8
        part = self.fold.strips * self.fold.cols if self.promote else self.subtile if self.terms.scaling else 0
        if self.converts:
            return part // 2 + self.fold.strips * self.tile_k // (1 if self.splits else 2) + 16
        return part // 2 + (0 if has_wgmma else 8 * strips + cols // 2)  # two steps of both operands

    @property
    def _scale_registers(self) -> int:
        """A few scales fit among the bookkeeping, but not one for each column. Nor do their addresses."""
        return (self.fold.cols // 4 if self.scales_columns else 0) + (0 if self.has_producer else 2 * len(self.scales))

    @property
    def register_split(self) -> RegisterSplit | None:
        """A split, where the consumers need more than an even share of the registers."""
        is_tight = self.registers + 16 > self.launch_registers
        if not (is_tight and self.has_producer and self.blocks_per_sm == 1 and self.warpgroups in REGISTER_SPLITS):
            return None
        *roomy, last = (GATHERING_SPLITS if self.gathers else REGISTER_SPLITS)[self.warpgroups]
        if self.scales and not self.gathers:
            return (*roomy, last)[0]
        return next((split for split in roomy if self.registers + 12 <= split.consumer), last)

    # Shared memory.

    @cached_property
    def factors(self) -> tuple[Factor, ...]:
        """Each term's input and weights, in the order in which they lie in a stage, the left side first."""
        copies, first = choose_copies(self.problem), 0
        factors: list[Factor] = []
        for matmuls in self.terms.matmuls:
            x, weights, offset = matmuls[0].left, [matmul.weight for matmul in matmuls], 0
            assert isinstance(x, Load)
            k_blocks = range(first, first + padded(x.width, self.tile_k) // self.tile_k)
            for load in [*weights, x] if self.swap else [x, *weights]:
                rows, multicast = (self.tile_m, self.cluster_n) if load is x else (self.tile_n, self.cluster_m)
                tile = Tile(
                    self.problem.operand_type(load), rows, self.tile_k, copies[load].transposed, multicast=multicast
                )
                factors.append(Factor(load, tile, copies[load], (load is x) != self.swap, offset, k_blocks))
                offset += tile.bytes
            first = k_blocks.stop
        return tuple(factors)

    @cached_property
    def stage_factors(self) -> tuple[Factor, ...]:
        """Those that one stage holds: of the term with the longest K."""
        longest = max(self.factors, key=lambda each: len(each.k_blocks)).k_blocks
        return tuple(each for each in self.factors if each.k_blocks == longest)

    @cached_property
    def summed(self) -> dict[Output, Factor]:
        """The outputs that are a factor's sums along K, each with that factor."""
        outputs = (each for each in self.level.outputs if each.mainloop)
        return {output: next(each for each in self.factors if each.load is output.source) for output in outputs}

    @property
    def skips_rows(self) -> bool:
        """Whether the producer leaves out the strips of the input that lie past the end of M."""
        x = next(each for each in self.factors if each.left != self.swap)
        return self.has_producer and self.tile_m > 16 and not (x.tile.transposed or self.gathers)

    def side(self, left: bool) -> Tile:
        """The factors of one side, as one tile."""
        tiles = [each.tile for each in self.stage_factors if each.left == left]
        return replace(tiles[0], rows=len(tiles) * tiles[0].rows, slice=tiles[0].inner)

    @property
    def scale_bytes(self) -> int:
        """Those of one stage."""
        return sum(each.bytes for each in self.scales)

    @cached_property
    def scales(self) -> tuple[ScaleFactor, ...]:
        """The block scales of the input and of each weight, in the order in which they lie."""
        pairs, offset, found = [scales_of(matmul) for matmul in self.level.matmuls], 0, []
        owners = [(pairs[0][0], self.tile_m, not self.swap), *((each, self.tile_n, self.swap) for _, each in pairs)]
        for scales, lines, left in owners:
            if scales:
                found.append(ScaleFactor(scales, lines, left, offset))
                offset += found[-1].bytes
        return tuple(found)

    @property
    def scales_columns(self) -> bool:
        """Whether each column of the accumulators has a block scale of its own."""
        return any(each.span == 1 and not each.left for each in self.scales)

    @property
    def stage_bytes(self) -> int:
        size = self.level.matmuls[0].weight.dtype.size
        right = self.tile_m if self.swap else self.weights * self.tile_n
        return (self.tile_m + self.weights * self.tile_n + self.planes * right) * self.tile_k * size

    @cached_property
    def planes(self) -> int:
        """The converted copies of the right side that a stage holds."""
        if not (self.converts and self.problem.gpu.has_wgmma):
            return 0
        first = self.level.matmuls[0]
        right = first.left if self.swap else first.weight
        assert isinstance(right, Load)
        return 2 if self.splits and choose_copies(self.problem)[right].transposed else 1

    @cached_property
    def stores(self) -> tuple[Store, ...]:
        choose = partial(choose_store, self.problem, rows=16, subtile=self.subtile, staging=self.staging)
        plain = (output for output in self.level.outputs if output.is_plain)
        return tuple(choose(output, stage_rows=self.stage_rows, swapped=self.swap) for output in plain)

    @cached_property
    def _shared_memory(self) -> tuple[list[int], int]:
        barriers = 2 * self.stages + 2 if self.has_producer else (1 + self.weights) * self.stages
        regions = [(self.stages * self.stage_bytes, 1024), (barriers * BARRIER_BYTES, BARRIER_BYTES)]
        regions += [store.region(4 * self.warpgroups) for store in self.stores]
        return place([*regions, (self.stages * self.scale_bytes, 4), (8 * (self.groups + 2) if self.groups else 0, 4)])

    @property
    def offsets(self) -> list[int]:
        """The places in shared memory of the ring, the barriers, each store's staging, the scales, and the groups."""
        return self._shared_memory[0]

    @property
    def shared_bytes(self) -> int:
        return self._shared_memory[1]

    # The grid, and global scratch memory.

    @property
    def tiles_across(self) -> int:
        """In clusters."""
        return max(1, ceil_div(self.level.width, self.tile_n * self.cluster_n))

    @property
    def most_parts(self) -> int:
        """The most workers that are started for one tile."""
        if self.stream_k:
            return min(max(self.k_blocks // self.stream_k, 1), MAX_STREAMED_PARTS)
        return self.split_k

    @cached_property
    def grid(self) -> Grid:
        cluster, gpu = self.cluster_m * self.cluster_n, self.problem.gpu
        across = self.tiles_across * cluster * self.most_parts
        # A cluster cannot span the chip's groups of SMs, whose sizes are only sure to be even.
        usable = gpu.sms if cluster <= 2 else gpu.sms - gpu.sms // 8
        blocks = max(1, usable * self.blocks_per_sm // cluster) * cluster
        if self.groups:  # only the device knows how many tiles there are
            return Grid(ALL_ROWS, tiles_across=blocks, max_blocks=blocks, cluster=cluster)
        return Grid(tile_rows=self.tile_m * self.cluster_m, tiles_across=across, max_blocks=blocks, cluster=cluster)

    @property
    def shares_tiles(self) -> bool:
        return self.split_k > 1 or self.stream_k > 0

    @property
    def slot_bytes(self) -> int:
        """The scratch memory for one warp's partial sums: a line for a counter, and then its accumulators."""
        return 128 + 16 * self.accumulators.strips * self.accumulators.cols * 4

    @property
    def partial_sums(self) -> Scratch | None:
        grid, per_block = self.grid, self.warps_per_tile * self.slot_bytes
        if self.stream_k:
            return Scratch(self.level, fixed_bytes=2 * grid.max_blocks * per_block)
        if self.split_k > 1:
            return Scratch(self.level, unit_bytes=grid.tiles_across * per_block, unit_rows=grid.tile_rows)
        return None

    def suits(self, rows: int, batches: int) -> bool:
        return not self.partial_sums or self.partial_sums.bytes(rows, batches) <= MAX_SPLIT_SCRATCH

    @cached_property
    def reductions(self) -> tuple[Reduction, ...]:
        assert self.warp_tile
        found = (self.reduction(output, self.warp_tile.cols) for output in self.level.written if not output.is_plain)
        # A shared tile is finished by whichever block comes last, so that block must not add it to sums of its own.
        return tuple(replace(each, most_parts=ALL_ROWS) if self.shares_tiles else each for each in found)

    @property
    def scratch(self) -> tuple[Scratch, ...]:
        return (*super().scratch, self.partial_sums) if self.partial_sums else super().scratch
