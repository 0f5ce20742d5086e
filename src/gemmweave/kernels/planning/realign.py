"""Operands that are copied to aligned rows in the workspace, by a small kernel before the one that multiplies them.

A weight of 63 columns has rows that neither TMA nor cp.async can load, and a kernel would gather it an element at a
time for every tile. One pass over it costs far less. The same goes for an input that many tiles read, and for
one whose rows are gathered.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from gemmweave.errors import UnsupportedError
from gemmweave.ir.dtypes import FP32
from gemmweave.ir.graph import group_count
from gemmweave.ir.nodes import Load, Weight
from gemmweave.ir.routing import Gathered
from gemmweave.kernels.planning.pins import Pins
from gemmweave.kernels.planning.plan import ALL_ROWS, Grid, KernelPlan, Scratch
from gemmweave.kernels.planning.problem import PADDED, Layout, Problem
from gemmweave.kernels.planning.tiles import pitch_bytes
from gemmweave.target.copies import GATHER

REALIGN = ("none", "weights", "all")


def realignments(problem: Problem, pins: Pins, inputs: Iterable[Load]) -> Iterator[tuple[str, Problem]]:
    """Each value of `realign` to try, with the problem that it leaves. "all" copies these inputs too."""
    weights = [each.weight for each in problem.graph.matmuls if each.width and _is_awkward(problem, each.weight)]
    awkward = [each for each in inputs if isinstance(each, Gathered) or _is_awkward(problem, each)]
    copied: dict[str, list[Load]] = {"none": [], "weights": [*weights], "all": [*weights, *awkward]}
    usual = ["none"]
    if problem.options.copy == "auto" and not pins.get("run_time_k"):
        usual += [name for name, gains in (("weights", weights), ("all", awkward)) if gains]
    stuck = next((each for each in awkward if isinstance(each, Gathered) and not _can_gather(problem, each)), None)
    for name in pins.word("realign", ["all"] if stuck else usual, legal=REALIGN):
        if stuck and name != "all":
            raise UnsupportedError(
                f"only cp.async gathers rows, which must be whole, aligned chunks of 16 bytes; {stuck.label} needs "
                "realign='all'"
            )
        if copied[name] and pins.get("run_time_k"):
            raise UnsupportedError("run_time_k does not go with realign")
        given = {load: problem.layouts[load] for load in copied[name]}
        yield name, replace(problem, layouts={**problem.layouts, **dict.fromkeys(given, PADDED)}, realigned=given)


def _can_gather(problem: Problem, load: Gathered) -> bool:
    is_allowed = problem.gpu.version >= GATHER.since and problem.options.copy in ("auto", "cp_async")
    is_alone = len({matmul.left for matmul in problem.graph.matmuls}) <= 1
    return is_allowed and is_alone and problem.is_contiguous(load, 16) and load.width * load.dtype.size % 16 == 0


def _is_awkward(problem: Problem, load: Load) -> bool:
    order, alignment = problem.layouts[load]
    is_worth_turning = load.dtype.is_fp8 or (isinstance(load, Weight) and load.dtype is FP32)
    is_scattered = order == "any" or (order == "col" and is_worth_turning)
    return load.width > 0 and (is_scattered or alignment < 16 or problem.splits_sectors(load))


def region_of(load: Load) -> Scratch:
    pitch = pitch_bytes(load)
    if not isinstance(load, Weight):
        return Scratch(load, unit_bytes=pitch)
    if load.by_batch:
        return Scratch(load, unit_bytes=pitch * load.height, unit_rows=ALL_ROWS)
    return Scratch(load, fixed_bytes=pitch * load.height * (group_count(load) or 1))


@dataclass(frozen=True, repr=False, kw_only=True)
class RealignPlan(KernelPlan):
    """That small kernel. The family in kernels/realign/ writes it."""

    threads, blocks_per_sm, shared_bytes, registers = 512, 2, 0, 48

    @property
    def operands(self) -> Mapping[Load, Layout]:
        return self.problem.realigned

    @property
    def grid(self) -> Grid:
        blocks = self.problem.gpu.sms
        if not all(
            isinstance(each, Weight) and each.nbytes * (group_count(each) or 1) < 16 * self.threads * blocks
            for each in self.operands
        ):
            blocks *= self.blocks_per_sm
        return Grid(ALL_ROWS, tiles_across=blocks, max_blocks=blocks)
