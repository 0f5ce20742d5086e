"""Tiles in shared memory: their layout, their place, and the copy that fills them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from gemmweave.errors import UnsupportedError
from gemmweave.ir.dtypes import DType
from gemmweave.ir.graph import Load, Output
from gemmweave.plan.copies import COPY_KINDS, Copy, CopyKind, kinds_on
from gemmweave.plan.problem import Problem

BARRIER_BYTES = 8
MAX_BOX = 256  # elements along one axis of a TMA box


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def padded(size: int, unit: int) -> int:
    """At least one unit: an empty axis is computed as zeros."""
    return max(1, ceil_div(size, unit)) * unit


@dataclass(frozen=True)
class Tile:
    """See include/tile.cuh."""

    dtype: DType
    rows: int
    cols: int
    transposed: bool = False
    cut: int = 0  # the tile is used in parts of this many inner elements, which must be whole panels
    shares: int = 1  # blocks of a cluster that each load a share of it

    @property
    def inner(self) -> int:
        return self.rows if self.transposed else self.cols

    @property
    def outer(self) -> int:
        return self.cols if self.transposed else self.rows

    @property
    def swizzle(self) -> int:
        return math.gcd(128, self.inner * self.dtype.size, self.cut * self.dtype.size)

    @property
    def panel(self) -> int:
        return self.swizzle // self.dtype.size

    @property
    def box(self) -> int:
        """The outer extent of one TMA box."""
        lines = self.outer // self.shares
        return next(size for size in range(min(lines, MAX_BOX), 0, -8) if lines % size == 0)

    @property
    def bytes(self) -> int:
        return self.rows * self.cols * self.dtype.size

    @property
    def alignment(self) -> int:
        return 8 * self.swizzle


@lru_cache(maxsize=1024)
def choose_copy(problem: Problem, load: Load, may_transpose: bool = True) -> Copy:
    gpu, wanted, (order, alignment) = problem.gpu, problem.options.copy, problem.layouts[load]
    transposed = order == "col" and may_transpose and not load.dtype.is_fp8
    scattered = None
    if order == "any":
        scattered, alignment = "it is contiguous along neither of its last two axes", 1
    elif order == "col" and not transposed:
        who = "FP8 tensor cores need" if load.dtype.is_fp8 else "the weight beside it needs"
        scattered, alignment = f"{who} it contiguous along K", 1

    present = kinds_on(gpu)

    def obstacle(kind: CopyKind) -> str:
        if kind not in present:
            return f"{gpu.arch} has none (it came with sm_{kind.since})"
        misaligned = f"its address and strides are not all multiples of {kind.alignment} bytes"
        return (scattered or misaligned) if alignment < kind.alignment else ""

    legal = [kind for kind in present if not obstacle(kind)]
    kind = next((each for each in COPY_KINDS if each.name == wanted), legal[0])
    if kind not in legal:
        choices = " or ".join(map(repr, (*(each.name for each in legal), "auto")))
        raise UnsupportedError(f"copy={wanted!r} cannot load {load.label}: {obstacle(kind)}; use {choices}")
    faster = present[: present.index(kind)]
    reason = obstacle(faster[-1]) if wanted == "auto" and faster else ""
    return Copy(kind, 16 if alignment == 16 else max(kind.alignment, load.dtype.size), transposed, reason)


@dataclass(frozen=True)
class Store:
    """See include/store.cuh."""

    output: Output
    aligned: bool  # rows are contiguous whole multiples of 16 bytes
    swapped: bool  # the kernel writes its transpose
    tile: Tile | None = None  # one warp's staging box, for a TMA store
    stages: int = 0

    def region(self, warps: int) -> tuple[int, int]:
        return (warps * self.stages * self.tile.bytes, self.tile.alignment) if self.tile else (0, 1)


def can_tma_store(problem: Problem, output: Output) -> bool:
    order, alignment = problem.layouts[output]
    return problem.gpu.has_tma and not output.reduction and order != "any" and alignment == 16


def choose_store(problem: Problem, output: Output, rows: int, piece: int, staging: int, swapped: bool = False) -> Store:
    """By TMA, if a box fits the `staging` bytes that each warp may have. Epilogues come `piece` columns wide."""
    order, alignment = problem.layouts[output]
    along_rows = order == ("col" if swapped else "row")
    aligned = along_rows and alignment == 16
    if can_tma_store(problem, output):
        for cols in (64, 32, 16):
            tile = Tile(output.dtype, rows, cols, transposed=not along_rows)
            if piece % cols == 0 and tile.bytes <= staging and 32 <= tile.inner * output.dtype.size <= 128:
                return Store(output, aligned, swapped, tile, min(staging // tile.bytes, 4))
    return Store(output, aligned, swapped)


def place(regions: Sequence[tuple[int, int]]) -> tuple[list[int], int]:
    """The offsets of regions given as (bytes, alignment), and the total. Strictest first leaves no gaps."""
    offsets, end = [0] * len(regions), 0
    for index in sorted(range(len(regions)), key=lambda index: -regions[index][1]):
        size, alignment = regions[index]
        offsets[index] = ceil_div(end, alignment) * alignment
        end = offsets[index] + size
    return offsets, end
