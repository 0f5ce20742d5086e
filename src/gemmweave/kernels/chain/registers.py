"""An estimate of the registers that a chain's thread needs.

It is the peak, over the layers, of what is live in one: its accumulators, the values that it makes or that pass
through it, and its temporaries. For each 16 rows, a column of fp32 takes half a register in each thread, and one of
16 bits a quarter. So in 64-256-128, the second layer holds 64 registers of left operand and 64 of accumulators.
"""

from collections.abc import Mapping
from functools import lru_cache

from gemmweave.ir.nodes import Cast, Node
from gemmweave.kernels.chain.tiling import STEP, Tiling
from gemmweave.kernels.planning.tiles import padded

BOOKKEEPING_REGISTERS = 26  # ptxas keeps wgmma out of the first 24
SPLIT_REGISTERS = 24  # four steps of an fp32 left operand in two parts, less what they free

Lifetimes = Mapping[tuple[Node, int], list[int]]  # by a value and its bytes per element: the layers that hold it


@lru_cache(maxsize=1024)
def registers(tiling: Tiling) -> int:
    lifetimes = _lifetimes(tiling)
    peak = max(_values(tiling, lifetimes, index) + _working(tiling, index) for index in range(len(tiling.layers)))
    if not tiling.problem.gpu.has_wgmma:
        peak += 6  # the weight's fragments
    return round(peak * tiling.warp_rows / 16) + BOOKKEEPING_REGISTERS + (4 if tiling.streams_weights else 0)


def _lifetimes(tiling: Tiling) -> Lifetimes:
    lifetimes: dict[tuple[Node, int], list[int]] = {}
    for index, level in enumerate(tiling.levels):
        lefts = [*(matmul.left for matmul in level.matmuls), *level.lefts]
        lefts += [operand for operand in level.operands if tiling.in_registers(operand, index)]
        held = [(left, left.dtype.size) for left in lefts if tiling.residences[left] == "fragment"]
        for key in (*held, *((node, 4) for node in (*level.kept, *level.earlier))):
            lifetimes.setdefault(key, []).append(index)
    return lifetimes


def _values(tiling: Tiling, lifetimes: Lifetimes, index: int) -> float:
    """The registers of the whole values that a layer makes, reads, or keeps for a later one."""
    layer, level = tiling.layers[index], tiling.levels[index]
    live = made = freed = 0.0
    for (node, size), (first, *later) in lifetimes.items():
        last = max(later, default=first)
        if first == index and node in (*level.lefts, *level.kept) and (size == 4 or isinstance(node, Cast)):
            # The last slice's results take the place of its accumulators, as far as ptxas manages that.
            reusable = 0 if tiling.streams_weights and tiling.problem.gpu.has_wgmma else 160
            reused = min(layer.slice, 256 if size == 4 else reusable) if level.matmuls else 0
            made += (layer.padded - reused) * size / 8
        elif first <= index <= last:
            count = padded(node.width, STEP) * size / 8
            live += count
            freed += count if last == index else 0
    if level.matmuls or not (level.earlier or level.kept):
        return live + made
    return live + max(0, made - freed) + 16  # each value that is read for the last time makes room as it goes


def _working(tiling: Tiling, index: int) -> float:
    """The registers of a layer's accumulators, of those of a layer paired with it, and of its temporaries."""
    layer, level = tiling.layers[index], tiling.levels[index]
    count = len(layer.epilogue.matmuls) * layer.slice / 2 * (2 if layer.overlap else 1)
    if index in tiling.paired and (after := tiling.layers[index + 1]).running:
        count += len(after.running) * after.slice / 2 + layer.slice / 4
        if set(after.running) & set(after.promoted):
            count += after.fold_cols / 2
    if set(layer.promoted) - set(layer.running):
        count += layer.fold_cols / 2
    if any(map(tiling.problem.splits, (*level.matmuls, *(after.running if index in tiling.paired else ())))):
        count += SPLIT_REGISTERS if tiling.problem.gpu.has_wgmma else SPLIT_REGISTERS + 20 - layer.fold_cols / 2
    deep = [matmul.left for matmul in level.matmuls if tiling.residences[matmul.left] == "deep"]
    count += max((tiling.block_depth(left) * left.dtype.size / 8 + 4 for left in deep), default=0)
    count += sum(2 * each.words for each in level.statistics if each.is_monoid)
    count += len(tiling.from_memory(index)) * layer.subtile / 4
    # A paired layer peaks between its epilogues, when the next slice is started beside the last subtile.
    peaks_between = index in tiling.paired and not layer.overlap and layer.slices > 1
    loads = any(each.width > 1 and not tiling.in_registers(each, index) for each in level.operands)
    return count + 4 if (loads or level.cost > 4) and not peaks_between else count
