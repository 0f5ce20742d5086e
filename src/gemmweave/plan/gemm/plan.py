"""One gemm kernel, with every number that its source and its launch need.

"Rows" and "cols" here are those of the tensor cores' sums: M and N, or N and M where the operands are swapped.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from gemmweave.ir.graph import Bits, Graph, Load, Operand, Output
from gemmweave.plan.copies import Copy
from gemmweave.plan.kernel import Grid, KernelPlan, Scratch
from gemmweave.plan.memory import BARRIER_BYTES, Store, Tile, ceil_div, choose_copy, choose_store, place
from gemmweave.plan.problem import Problem
from gemmweave.plan.stages import Stage, stages_of
from gemmweave.plan.sums import Reduced, finishing_kernels

SCHEDULES = ("cooperative", "pingpong", "multistage")
# Registers a thread for (producer, consumers), by the number of consumer warpgroups.
REGROUPED = {2: [(40, 232), (24, 240)], 3: [(32, 160)]}
MAX_AHEAD_REGISTERS = 32
BOOKKEEPING_REGISTERS = 28


class Feed(NamedTuple):
    load: Load
    tile: Tile
    copy: Copy
    left: bool  # it gives the sums their rows
    offset: int  # within a stage


def choose_copies(problem: Problem) -> dict[Load, Copy]:
    """For x, then each weight. The weights share one tile, so they can be column-major only together."""
    matmuls = stages_of(problem.graph)[0].matmuls
    x, alike = matmuls[0].left, all(problem.layouts[matmul.weight].order == "col" for matmul in matmuls)
    assert isinstance(x, Operand)
    return {x: choose_copy(problem, x)} | {each.weight: choose_copy(problem, each.weight, alike) for each in matmuls}


def matrix_bytes_of(graph: Graph) -> int:
    """An element of each of the epilogue's operands that have the result's shape."""
    operands = (each for each in stages_of(graph)[0].operands if not isinstance(each, Bits))
    return sum(each.dtype.size for each in operands if each.width > 1 and graph.by_row(each))


@dataclass(frozen=True, repr=False)
class GemmPlan(KernelPlan):
    schedule: str
    swap: bool  # the weights take the tensor cores' rows, which a small M could not fill
    tile_m: int
    tile_n: int  # of each weight
    tile_k: int
    cluster_m: int
    cluster_n: int
    split_k: int
    band: int  # rows of clusters that the tile order keeps together
    run_time_k: bool  # the kernel takes K from the call
    stages: int
    staging: int  # bytes a warp for each output's TMA stores; 0 stores from registers

    @cached_property
    def stage(self) -> Stage:
        return stages_of(self.problem.graph)[0]

    @property
    def weights(self) -> int:
        return len(self.stage.matmuls)

    @property
    def k(self) -> int:
        return self.stage.matmuls[0].weight.width

    @property
    def k_blocks(self) -> int:
        return max(1, ceil_div(self.k, self.tile_k))

    @property
    def promote(self) -> bool:
        return self.stage.matmuls[0].weight.dtype.is_fp8 and not self.problem.options.fast_accum

    def oriented(self, m: int, n: int) -> tuple[int, int]:
        return (n, m) if self.swap else (m, n)

    @property
    def tile(self) -> tuple[int, int]:
        return self.oriented(self.tile_m, self.tile_n)

    @property
    def cluster(self) -> tuple[int, int]:
        return self.oriented(self.cluster_m, self.cluster_n)

    # Warps.

    @property
    def specialised(self) -> bool:
        """Whether a further warpgroup does the loading."""
        return self.schedule != "multistage"

    @property
    def threads(self) -> int:
        return 128 * (self.warpgroups + self.specialised)

    @property
    def warps_a_tile(self) -> int:
        return 4 if self.schedule == "pingpong" else 4 * self.warpgroups

    @cached_property
    def warp_tile(self) -> tuple[int, int] | None:
        """A warp's strips of 16 rows, and its columns. For mma.sync the squarest, which reads the least."""
        (rows, cols), warps = self.tile, self.warps_a_tile
        across = [1] if self.problem.gpu.has_wgmma else [count for count in (1, 2, 4, 8) if warps % count == 0]
        shapes = [
            (rows * count // warps // 16, cols // count)
            for count in across
            if rows * count % (16 * warps) == 0 and cols % (16 * count) == 0
        ]
        return min(shapes, key=lambda shape: 16 * shape[0] + self.weights * shape[1], default=None)

    @property
    def sums(self) -> tuple[int, int]:
        """The same for all weights together."""
        assert self.warp_tile
        (strips, cols), (down, across) = self.warp_tile, self.oriented(1, self.weights)
        return strips * down, cols * across

    @property
    def part(self) -> tuple[int, int]:
        """The share of those that is multiplied at a time. Promotion needs registers for it twice."""
        strips, cols = self.sums
        if not (self.promote and self.problem.gpu.has_wgmma) or strips * cols <= 128:
            return strips, cols
        return 1, max(each for each in range(8, 129, 8) if cols % each == 0)

    @property
    def piece(self) -> int:
        """Columns that go through the epilogue at a time."""
        assert self.warp_tile
        crowded = self.sums[0] * self.sums[1] > 352 - 48 * bool(self.matrix_bytes) or self.matrix_bytes > 2
        return next(cols for cols in (64, 32, 16)[crowded:] if self.warp_tile[1] % cols == 0)

    # Registers.

    @cached_property
    def matrix_bytes(self) -> int:
        return matrix_bytes_of(self.problem.graph)

    @property
    def ahead(self) -> int:
        """Pieces of a matrix operand that are loaded before the mainloop. All but one take spare registers."""
        a_piece = self.piece // 8 * self.matrix_bytes
        return 1 + min(max(self.spare_registers - 8, 0), MAX_AHEAD_REGISTERS) // a_piece

    @property
    def growth(self) -> int:
        """Pieces that are loaded for each piece of sums, whose registers they take."""
        return 2 if self.matrix_bytes <= 2 * self.weights else 1

    @cached_property
    def registers(self) -> int:
        (strips, cols), (part_strips, part_cols) = self.sums, self.part
        vectors = 0
        for operand in self.stage.operands:
            by_row, by_col = self.oriented(self.problem.graph.by_row(operand), operand.width != 1)
            vectors += 2 * strips if by_row else ceil_div(cols * operand.dtype.size, 128) if by_col else 1
        mainloop = part_strips * part_cols // 2 if self.promote else 0
        mainloop += 0 if self.problem.gpu.has_wgmma else 8 * strips + cols // 2  # two steps of both operands
        mainloop += 0 if self.specialised else 20
        mainloop += sum(8 + 2 * ceil_div(each.tile.rows, 16 * self.warps_a_tile) for each in self.summed_feeds.values())
        mainloop += self.piece // 8 * self.matrix_bytes
        epilogue = self.piece // 4 * (len(self.stage.results) - 1 + self.matrix_bytes) + 8 * (not self.matrix_bytes)
        return strips * cols // 2 + vectors + max(mainloop, epilogue) + BOOKKEEPING_REGISTERS

    @property
    def regrouped(self) -> tuple[int, int] | None:
        """Set where the consumers need more than an even share of the registers."""
        tight = self.registers + 16 > self.even_registers
        if not (tight and self.specialised and self.blocks_per_sm == 1 and self.warpgroups in REGROUPED):
            return None
        *roomy, last = REGROUPED[self.warpgroups]
        return next((split for split in roomy if self.registers + 12 <= split[1]), last)

    # Shared memory.

    @cached_property
    def feeds(self) -> tuple[Feed, ...]:
        """Left ones first, in the order in which they lie in a stage."""
        (x, x_copy), *_ = (copies := choose_copies(self.problem)).items()
        x_side = [(x, Tile(x.dtype, self.tile_m, self.tile_k, x_copy.transposed, shares=self.cluster_n))]
        weight_side = [
            (weight, Tile(weight.dtype, self.tile_n, self.tile_k, copies[weight].transposed, shares=self.cluster_m))
            for weight in (matmul.weight for matmul in self.stage.matmuls)
        ]
        feeds: list[Feed] = []
        for load, tile in [*weight_side, *x_side] if self.swap else [*x_side, *weight_side]:
            offset = sum(feed.tile.bytes for feed in feeds)
            feeds.append(Feed(load, tile, copies[load], (load is x) != self.swap, offset))
        return tuple(feeds)

    @cached_property
    def summed_feeds(self) -> dict[Output, Feed]:
        """For the outputs that are an input's sums along K."""
        summed = (each for each in self.stage.outputs if each.summed_input)
        return {each: next(feed for feed in self.feeds if feed.load is each.summed_input) for each in summed}

    def side(self, left: bool) -> Tile:
        """One side's feeds as one tile."""
        tiles = [feed.tile for feed in self.feeds if feed.left == left]
        return replace(tiles[0], rows=len(tiles) * tiles[0].rows, cut=tiles[0].inner)

    @property
    def stage_bytes(self) -> int:
        size = self.stage.matmuls[0].weight.dtype.size
        return (self.tile_m + self.weights * self.tile_n) * self.tile_k * size

    @cached_property
    def stores(self) -> tuple[Store, ...]:
        return tuple(
            choose_store(self.problem, output, 16, self.piece, self.staging, self.swap)
            for output in self.stage.outputs
            if not output.reduction
        )

    @cached_property
    def _shared_memory(self) -> tuple[list[int], int]:
        barriers = 2 * self.stages + 2 if self.specialised else (1 + self.weights) * self.stages
        regions = [(self.stages * self.stage_bytes, 1024), (barriers * BARRIER_BYTES, BARRIER_BYTES)]
        return place([*regions, *(store.region(4 * self.warpgroups) for store in self.stores)])

    @property
    def offsets(self) -> list[int]:
        """Of the ring, the barriers, and each store's staging."""
        return self._shared_memory[0]

    @property
    def shared_bytes(self) -> int:
        return self._shared_memory[1]

    # The grid, and global scratch memory.

    @property
    def grid(self) -> Grid:
        cluster, gpu = self.cluster_m * self.cluster_n, self.problem.gpu
        across = max(1, ceil_div(self.stage.width, self.tile_n * self.cluster_n)) * cluster * self.split_k
        # A cluster cannot span the chip's groups of SMs, whose sizes are only sure to be even.
        usable = gpu.sms if cluster <= 2 else gpu.sms - gpu.sms // 8
        blocks = max(1, usable * self.blocks_per_sm // cluster) * cluster
        return Grid(self.tile_m * self.cluster_m, across, blocks, cluster=cluster)

    @property
    def split_warp_bytes(self) -> int:
        return 128 + self.split_k * 16 * self.sums[0] * self.sums[1] * 4  # a tally's line, then the partial sums

    @property
    def split_scratch(self) -> Scratch | None:
        tiles = self.grid.tiles_across // self.split_k
        a_row = tiles * self.warps_a_tile * self.split_warp_bytes
        return Scratch(self.stage, unit_bytes=a_row, unit_rows=self.grid.tile_rows) if self.split_k > 1 else None

    @cached_property
    def reductions(self) -> tuple[Reduced, ...]:
        return tuple(Reduced(output, self.piece) for output in self.stage.written if output.reduction)

    @property
    def scratch(self) -> tuple[Scratch, ...]:
        return tuple(filter(None, (self.split_scratch, *(each.scratch for each in self.reductions))))

    def kernels(self) -> tuple[KernelPlan, ...]:
        return (self, *finishing_kernels(self.problem, self.reductions))
