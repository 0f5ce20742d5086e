"""One backward kernel, with every number that its source and its launch need."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gemmweave.ir.graph import Output
from gemmweave.ir.nodes import Cast, Load, Node, Weight
from gemmweave.kernels.backward.schedule import Schedule, schedule_of
from gemmweave.kernels.planning.outputs import AddPartsPlan, PartialSums, Store, choose_store
from gemmweave.kernels.planning.plan import Grid, KernelPlan, Scratch
from gemmweave.kernels.planning.tiles import BARRIER_BYTES, Tile, ceil_div, choose_copy, padded, place
from gemmweave.target.copies import Copy

ROWS = 64  # of a warpgroup's tile, and of one wgmma
STEP = 16
ALIGNMENT = 1024  # that suits every tile
BOOKKEEPING_REGISTERS = 30
WIDEST_TABLE = 4096


class Orientation(NamedTuple):
    """How an outer sum lies in the accumulators: the columns of `tall` are their rows."""

    tall: Node
    wide: Node
    strips: int
    cols: int

    @property
    def registers(self) -> int:
        return self.strips * self.cols // 2


@dataclass(frozen=True, repr=False, kw_only=True)
class BackwardPlan(KernelPlan):
    warpgroups: int
    slice: int  # the columns of the hidden layer that one block has; 0 is all
    in_registers: bool  # a level takes what the one before made from registers, and not from its tile
    stages: int  # tiles of each input that are on their way. One that the first two levels need has one more
    staging: int  # bytes per warp for each output's TMA stores; 0 stores from registers

    @property
    def schedule(self) -> Schedule:
        return schedule_of(self.problem.graph)

    @property
    def threads(self) -> int:
        return 128 * self.warpgroups

    # Columns.

    def is_sliced(self, width: int) -> bool:
        return self.slice > 0 and width == self.schedule.hidden_width

    def cols(self, width: int) -> int:
        """The columns that a block computes of a value of this width."""
        return self.slice if self.is_sliced(width) else padded(width, STEP)

    def subtile(self, width: int) -> int:
        return next(each for each in (64, 32, 16) if self.cols(width) % each == 0)

    @property
    def slices(self) -> int:
        return ceil_div(self.schedule.hidden_width, self.slice) if self.slice else 1

    @cached_property
    def orientations(self) -> Mapping[Output, Orientation]:
        """For each outer sum, that which pads less. On a tie the wider one is `wide`, which reads less."""

        def oriented(tall: Node, wide: Node) -> Orientation:
            return Orientation(tall, wide, ceil_div(self.cols(tall.width), ROWS), self.cols(wide.width))

        both = {y: (oriented(*y.value.inputs), oriented(*y.value.inputs[::-1])) for y in self.problem.graph.outer_sums}
        return {y: min(pair, key=lambda o: (o.cols > 256, o.registers, o.strips)) for y, pair in both.items()}

    # Where values are.

    def from_registers(self, left: Node, index: int) -> bool:
        """Whether that level's matmuls take this left operand from registers."""
        return self.in_registers and self.schedule.made_in.get(left) == index - 1

    def last_needed(self, value: Cast) -> int | None:
        """The last level during which its tile must stay, or None if it needs none. See `level` in kernel.cuh."""
        schedule = self.schedule
        multiplied = (each for each in schedule.multiplied_in(value) if not self.from_registers(value, each))
        summed = (each + 1 for each in schedule.sums_of(value))
        stored = [len(schedule.levels)] if value in self.stored_tiles.values() else []
        return max((*multiplied, *summed, *stored, *schedule.read_by_epilogues(value)), default=None)

    def tile(self, value: Node) -> Tile:
        if isinstance(value, Weight):
            return Tile(value.dtype, self.cols(value.height), self.cols(value.width), self.copy(value).transposed)
        is_tall = any(each.tall is value for each in self.orientations.values())
        return Tile(value.dtype, ROWS, padded(self.cols(value.width), ROWS if is_tall else STEP))

    def copy(self, load: Load) -> Copy:
        return choose_copy(self.problem, load, may_transpose=isinstance(load, Weight))

    def stages_of(self, load: Load) -> int:
        return self.stages + 1 if self.schedule.inputs[load] < 2 else self.stages

    @cached_property
    def weights(self) -> Mapping[Weight, Weight]:
        """The weight whose tile each one is read from: itself, or its transpose."""
        found: dict[Weight, Weight] = {}
        for weight in (matmul.weight for matmul in self.problem.graph.matmuls):
            transpose = Weight(weight.argument, weight.view.transposed())
            found.setdefault(weight, transpose if found.get(transpose) is transpose else weight)
        return found

    @property
    def resident(self) -> list[Weight]:
        return list(dict.fromkeys(self.weights.values()))

    @cached_property
    def tables(self) -> Mapping[Load, int]:
        """The per-column operands that are kept in shared memory, and their padded widths."""
        operands = (each for level in self.schedule.levels for each in level.operands if each.bits is None)
        vectors = (each for each in operands if 1 < each.width <= WIDEST_TABLE and not (each.by_row or each.by_batch))
        return {each: padded(each.width, self.cols(each.width)) for each in vectors if each not in self.schedule.inputs}

    @cached_property
    def stored_tiles(self) -> Mapping[Output, Cast]:
        """The outputs that an outer sum has in a tile anyway, from where TMA can store them as they are."""

        def has_own_columns(value: Cast) -> bool:
            return not self.slice or (self.is_sliced(value.width) and self.tile(value).cols == self.slice)

        summed = {(each.value, each.dtype): each for each in self.schedule.held if self.schedule.sums_of(each)}
        by_tma = (y for y in self.problem.graph.outputs if y.is_plain and self.problem.is_contiguous(y, 16))
        return {y: held for y in by_tma if (held := summed.get((y.value, y.dtype))) and has_own_columns(held)}

    @cached_property
    def stores(self) -> tuple[Store, ...]:
        """The other plain outputs."""
        return tuple(
            choose_store(self.problem, y, rows=16, subtile=self.subtile(y.cols), staging=self.staging, stage_rows=False)
            for y in self.problem.graph.outputs
            if y.is_plain and y not in self.stored_tiles
        )

    # Shared memory.

    @cached_property
    def _own_region(self) -> tuple[Mapping[Node, int], int]:
        """Where each tile lies in a warpgroup's region, and its size. A held one takes the first place that is free."""
        schedule, offsets, end = self.schedule, dict[Node, int](), 0
        for load in schedule.inputs:
            offsets[load], end = end, end + self.stages_of(load) * self.tile(load).bytes
        first_free, live = end, list[tuple[range, int]]()
        for value, made in schedule.made_in.items():
            if isinstance(value, Cast) and (last := self.last_needed(value)) is not None:
                live = sorted((each for each in live if each[1] >= made), key=lambda each: each[0].start)
                start, size = first_free, self.tile(value).bytes
                for taken, _ in live:
                    start = taken.stop if start + size > taken.start else start
                offsets[value], end = start, max(end, start + size)
                live.append((range(start, start + size), last))
        return offsets, end

    @property
    def own_offsets(self) -> Mapping[Node, int]:
        return self._own_region[0]

    @property
    def warpgroup_bytes(self) -> int:
        return self._own_region[1]

    @cached_property
    def _shared_memory(self) -> tuple[Mapping[object, int], int]:
        regions: dict[object, tuple[int, int]] = {"warpgroups": (self.warpgroups * self.warpgroup_bytes, ALIGNMENT)}
        regions |= {each: (self.tile(each).bytes, self.tile(each).alignment) for each in self.resident}
        regions |= {each: (4 * width, 16) for each, width in self.tables.items()}
        regions |= {each: each.region(4 * self.warpgroups) for each in self.stores}
        counts = dict.fromkeys(self.resident, 1) | {
            x: self.warpgroups * self.stages_of(x) for x in self.schedule.inputs
        }
        regions |= {(each, "barriers"): (count * BARRIER_BYTES, BARRIER_BYTES) for each, count in counts.items()}
        offsets, total = place(list(regions.values()))
        return dict(zip(regions, offsets, strict=True)), total

    @property
    def offsets(self) -> Mapping[object, int]:
        """The place of the warpgroups' regions, of each weight, table and store, and of each load's barriers."""
        return self._shared_memory[0]

    @property
    def shared_bytes(self) -> int:
        return self._shared_memory[1]

    # Registers.

    @cached_property
    def registers(self) -> int:
        """The sums live throughout. A level adds its accumulators, its left operands and its fp32 values."""
        schedule, levels = self.schedule, self.schedule.epilogues
        sums = sum(each.registers for each in self.orientations.values())
        sums += sum(2 * self.cols(y.cols) // self.subtile(y.cols) for each in levels for y in each.outputs if y.over)

        def working(index: int) -> float:
            level, cols = levels[index], self.cols(levels[index].width)
            made = (each for earlier in levels[: index + 1] for each in earlier.kept)
            kept = (
                each for each in made if each in level.kept or any(each in later.earlier for later in levels[index:])
            )
            lefts = {each.left for each in schedule.levels[index].matmuls if self.from_registers(each.left, index)}
            operands = sum(self.cols(each.width) / 4 for each in lefts)
            temporaries = 4 + min(level.cost, 8) + 4 * len(level.statistics) + 8 * len(level.constant_rows)
            floats = sum(self.cols(each.width) / 2 for each in kept)
            return max(len(level.matmuls) * cols / 2, 16) + max(operands, temporaries) + floats

        return sums + round(max(map(working, range(len(levels))), default=0)) + BOOKKEEPING_REGISTERS

    # The grid, and global scratch memory.

    @property
    def groups(self) -> int:
        """How many blocks have each slice."""
        return max(self.problem.gpu.sms // self.slices, 1)

    @property
    def grid(self) -> Grid:
        return Grid(ROWS * self.warpgroups, tiles_across=self.slices, max_blocks=self.groups * self.slices, is_exact=1)

    @cached_property
    def partial_sums(self) -> tuple[PartialSums, ...]:
        """Each warpgroup leaves a part of an outer sum, and each warp one of a column sum."""
        per_block = {y: self.warpgroups * (1 if y.is_outer_sum else 4) for y in self.problem.graph.outputs if y.over}
        return tuple(PartialSums(y, self.groups * n, self.grid.tile_rows, n) for y, n in per_block.items())

    @property
    def scratch(self) -> tuple[Scratch, ...]:
        return tuple(each.scratch for each in self.partial_sums)

    def kernels(self) -> tuple[KernelPlan, ...]:
        return self, AddPartsPlan(problem=self.problem, sums=self.partial_sums)
