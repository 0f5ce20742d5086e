"""Tiles in shared memory: their layout, their place, and the copy that fills them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from gemmweave.errors import UnsupportedError
from gemmweave.ir.dtypes import DType
from gemmweave.ir.nodes import Load, Node
from gemmweave.kernels.planning.problem import Problem
from gemmweave.target.copies import COPY_KINDS, Copy, CopyKind, kinds_on

BARRIER_BYTES = 8
MAX_BOX = 256  # elements along one axis of a TMA box


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def padded(size: int, unit: int) -> int:
    """The size in whole units, and at least one: an empty axis is computed as zeros."""
    return max(1, ceil_div(size, unit)) * unit


def pitch_bytes(value: Node) -> int:
    """The bytes of a value's row in the workspace: whole sectors, and for a long row whole lines of the cache."""
    size = value.width * value.dtype.size
    return padded(size, 128 if size > 512 else 32)


@dataclass(frozen=True)
class Tile:
    """A swizzled matrix in shared memory. include/tile/shared.cuh describes the layout."""

    dtype: DType
    rows: int
    cols: int
    transposed: bool = False
    slice: int = 0  # the tile is used in parts of this many inner elements, which must be whole panels
    multicast: int = 1  # the blocks of a cluster that each load a share of it into all of them

    @property
    def inner(self) -> int:
        return self.rows if self.transposed else self.cols

    @property
    def outer(self) -> int:
        return self.cols if self.transposed else self.rows

    @property
    def swizzle(self) -> int:
        return math.gcd(128, self.inner * self.dtype.size, self.slice * self.dtype.size)

    @property
    def panel(self) -> int:
        return self.swizzle // self.dtype.size

    @property
    def box(self) -> int:
        """The outer extent of one TMA box."""
        lines = self.outer // self.multicast
        return next(size for size in range(min(lines, MAX_BOX), 0, -8) if lines % size == 0)

    @property
    def bytes(self) -> int:
        return self.rows * self.cols * self.dtype.size

    @property
    def alignment(self) -> int:
        return 8 * self.swizzle


@lru_cache(maxsize=1024)
def choose_copy(problem: Problem, load: Load, may_transpose: bool = True, wanted: str = "auto") -> Copy:
    """The copy that the options or the plan ask for, or else the fastest that the operand's layout allows."""
    gpu, (order, alignment) = problem.gpu, problem.layouts[load]
    wanted = wanted if problem.options.copy == "auto" else problem.options.copy
    mma_transposes = not load.dtype.is_fp8  # fp32 is turned on its way through the registers
    transposed = order == "col" and may_transpose and mma_transposes
    scattered = None
    if order == "any":
        scattered, alignment = "it is contiguous along neither of its last two axes", 1
    elif order == "col" and not transposed:
        who = "the weight beside it needs" if mma_transposes else "FP8 tensor cores need"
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
    return Copy(kind, 16 if alignment >= 16 else max(kind.alignment, load.dtype.size), transposed, reason)


def place(regions: Sequence[tuple[int, int]]) -> tuple[list[int], int]:
    """Offsets for regions of (bytes, alignment), and the total. The most aligned come first, which leaves no gaps."""
    offsets, end = [0] * len(regions), 0
    for index in sorted(range(len(regions)), key=lambda index: -regions[index][1]):
        size, alignment = regions[index]
        offsets[index] = ceil_div(end, alignment) * alignment
        end = offsets[index] + size
    return offsets, end
