"""How an epilogue's results reach their outputs: stored as they are, packed into a mask, or reduced."""

from collections.abc import Mapping
from dataclasses import dataclass

from gemmweave.ir.graph import Graph, Output
from gemmweave.ir.nodes import Monoid, Over
from gemmweave.kernels.planning.plan import ALL_ROWS, Grid, KernelPlan, Scratch
from gemmweave.kernels.planning.problem import Problem
from gemmweave.kernels.planning.tiles import Tile, ceil_div, padded


@dataclass(frozen=True)
class Store:
    """A plain output. See include/epilogue/store.cuh."""

    output: Output
    aligned: bool  # rows are contiguous whole multiples of 16 bytes
    swapped: bool  # the kernel writes its transpose
    tile: Tile | None = None  # one warp's staging box, if it has one
    stages: int = 0
    unit: int = 0  # the elements that a lane stores from the box at a time; 0 where TMA does

    @property
    def by_tma(self) -> bool:
        return bool(self.tile and not self.unit)

    def region(self, warps: int) -> tuple[int, int]:
        """The bytes of shared memory that it takes, and their alignment."""
        return (warps * self.stages * self.tile.bytes, self.tile.alignment) if self.tile else (0, 1)


def sums_an_operand(graph: Graph) -> bool:
    """Whether a mainloop also sums the tiles that it multiplies. TMA must then not round them to TF32."""
    return any(each.mainloop or (graph.outer_sums and not each.is_outer_sum) for each in graph.outputs)


def can_tma_store(problem: Problem, output: Output) -> bool:
    order, alignment = problem.layouts[output]
    return problem.gpu.has_tma and output.is_plain and order != "any" and alignment >= 16


def has_unaligned_rows(problem: Problem, output: Output) -> bool:
    """Whether lanes had better store it along its rows. Eight rows under 32 bytes lie side by side anyway."""
    order, alignment = problem.layouts[output]
    return output.is_plain and order == "row" and alignment < 16 and output.cols * output.dtype.size > 32


def choose_store(
    problem: Problem, output: Output, *, rows: int, subtile: int, staging: int, stage_rows: bool, swapped: bool = False
) -> Store:
    """A store through a box of `rows` that divides the subtile, if one fits the `staging` bytes of each warp."""
    (order, alignment), size = problem.layouts[output], output.dtype.size
    along_rows = order == ("col" if swapped else "row")
    aligned, by_tma = along_rows and alignment >= 16, can_tma_store(problem, output)
    if by_tma or (stage_rows and not swapped and has_unaligned_rows(problem, output)):
        for cols in (64, 32, 16):
            tile = Tile(output.dtype, rows, cols, transposed=not along_rows)
            if subtile % cols == 0 and tile.bytes <= staging and 32 <= tile.inner * size <= 128:
                if by_tma:
                    return Store(output, aligned, swapped, tile, stages=min(staging // tile.bytes, 4))
                return Store(output, aligned, swapped, tile, stages=1, unit=max(alignment // size, 1))
    return Store(output, aligned, swapped)


@dataclass(frozen=True)
class Reduction:
    """An output with fewer elements than its value: a reduction, a mask or scales. See include/epilogue/reductions.cuh.

    Over rows or columns, each piece of 16 rows and `part_cols` leaves a partial result in scratch memory, and a
    second kernel combines those in a fixed order. Over everything, the warps meet at two counters.
    """

    output: Output
    part_cols: int
    most_parts: int  # of a sum over rows. With more strips than this, each warp adds its own into one part

    @property
    def monoid(self) -> Monoid:
        assert self.output.monoid
        return self.output.monoid

    @property
    def scratch(self) -> Scratch | None:
        width = self.output.source.width
        match self.output.over:
            case Over.ALL:
                return Scratch(self.output, fixed_bytes=16)
            case Over.COLS:
                return Scratch(self.output, unit_bytes=4 * self.monoid.words * ceil_div(width, self.part_cols))
            case Over.ROWS | Over.LEADING:
                return Scratch(self.output, unit_bytes=4 * width, unit_rows=16, most_units=self.most_parts)
        return None


def _totals(*sums: Output) -> Mapping[Output, Scratch]:
    return {y: Scratch((y, "total"), fixed_bytes=4 * y.cols * (y.height if y.is_outer_sum else 1)) for y in sums}


@dataclass(frozen=True, repr=False, kw_only=True)
class FinishPlan(KernelPlan):
    """That second kernel. The family in kernels/sums/ writes it."""

    reduction: Reduction
    threads, blocks_per_sm = 512, 2

    @property
    def choices(self) -> dict[str, object]:
        return {}

    @property
    def by_row(self) -> bool:
        return self.reduction.output.has_rows

    @property
    def grid(self) -> Grid:
        blocks = self.problem.gpu.sms * self.blocks_per_sm
        if self.by_row:
            return Grid(tile_rows=32, tiles_across=1, max_blocks=blocks)
        return Grid(ALL_ROWS, tiles_across=max(1, ceil_div(self.reduction.output.cols, 32)), max_blocks=blocks)

    @property
    def shared_bytes(self) -> int:
        return 4 * self.threads * self.reduction.monoid.words

    @property
    def registers(self) -> int:
        return 32

    @property
    def totals(self) -> Mapping[Output, Scratch]:
        return _totals(self.reduction.output) if self.reduction.output.over is Over.LEADING else {}


@dataclass(frozen=True)
class PartialSums:
    """A sum over all rows, of which several workers each leave a whole copy in scratch memory, in fp32."""

    output: Output
    most_parts: int
    # If `rows` is not 0, there are only so many `parts` for each so many rows of each batch.
    rows: int = 0
    parts: int = 0

    @property
    def height(self) -> int:
        return self.output.height if self.output.is_outer_sum else 1

    @property
    def pitch(self) -> int:
        return padded(self.output.cols, 4)

    @property
    def scratch(self) -> Scratch:
        return Scratch(self.output, fixed_bytes=4 * self.height * self.pitch * self.most_parts)


@dataclass(frozen=True, repr=False, kw_only=True)
class AddPartsPlan(KernelPlan):
    """The kernel that adds those copies. The family in kernels/sums/ writes it."""

    sums: tuple[PartialSums, ...]
    threads, blocks_per_sm, shared_bytes, registers = 256, 2, 16 * 256, 96

    @property
    def choices(self) -> dict[str, object]:
        return {}

    @property
    def sharers(self) -> int:
        """The warps that share the parts of one group of 128 elements."""
        return self.threads // 32 if max(self.sums, key=lambda each: each.height).most_parts >= 16 else 1

    @property
    def totals(self) -> Mapping[Output, Scratch]:
        return _totals(*(each.output for each in self.sums))

    def turns(self, sums: PartialSums) -> int:
        """How many blocks one sum would keep busy."""
        return ceil_div(sums.height * sums.pitch * self.sharers, 4 * self.threads)

    @property
    def grid(self) -> Grid:
        blocks = max(min(sum(map(self.turns, self.sums)), 16 * self.problem.gpu.sms), 1)
        return Grid(ALL_ROWS, tiles_across=blocks, max_blocks=blocks)
