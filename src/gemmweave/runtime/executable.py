"""A graph with fixed layouts, and the few compiled variants that serve all of its sizes."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass

from gemmweave.codegen.generate import generate
from gemmweave.codegen.recipe import Kernel
from gemmweave.errors import ArgumentError, DeviceError
from gemmweave.ir.graph import Graph
from gemmweave.plan.kernel import KernelPlan
from gemmweave.plan.partition import partition
from gemmweave.plan.planner import Candidate
from gemmweave.plan.problem import Layout, Options, Problem
from gemmweave.plan.program import Plan
from gemmweave.runtime.arrays import HOST, Array
from gemmweave.runtime.device import Call, Device, Target
from gemmweave.runtime.geometry import Geometry
from gemmweave.runtime.launcher import NO_VARIANT, TOO_LARGE, Recipe, Sizes
from gemmweave.runtime.nvrtc import Binary

_NO_WORKSPACE = nullcontext(0)
ATTEMPTS = 6
UNBOUNDED = 1 << 62
# Each range of sizes is planned once, for its upper end. Ranges with equal plans share one compiled kernel.
# Just past a whole wave of a chain's tiles, other kernels may win. Those sizes have ranges of their own.
ROW_RANGES = sorted([*(1 << power for power in range(4, 17)), 1 << 18, 1 << 20, 5120, 10240, 20480])
BATCH_RANGES = (1, 4, 16, 64, 256, 4096)


@dataclass(frozen=True)
class Variant:
    plan: Plan
    kernels: tuple[Kernel, ...]
    binaries: tuple[Binary, ...]


class Executable:
    def __init__(self, graph: Graph, layouts: Sequence[Layout], options: Options, target: Target) -> None:
        self.graph, self.target = graph, target
        self._layouts, self._options = dict(zip(graph.ports, layouts, strict=True)), options
        self._variants: dict[Sizes, Variant] = {}
        self._recipe = Recipe()
        self._lock = threading.RLock()

    def problem(self, geometry: Geometry) -> Problem:
        sizes = _sizes(geometry)
        rows, batches = min(sizes.max_rows, ROW_RANGES[-1]), min(sizes.max_batches, BATCH_RANGES[-1])
        gpu = self.target.gpu(self._options.arch)
        return Problem(self.graph, self._layouts, gpu, self._options, rows, batches, sizes.min_rows)

    def variant(self, geometry: Geometry) -> Variant:
        with self._lock:
            sizes = _sizes(geometry)
            if sizes not in self._variants:
                self._variants[sizes] = self._build(self.problem(geometry))
            return self._variants[sizes]

    def launch(self, geometry: Geometry, ports: list[int | float], lead: Array) -> None:
        """`ports` has an address or a number for each. `lead` gives the stream, and the workspace's allocator."""
        device = self.target
        assert isinstance(device, Device)
        needed = self._recipe.workspace_bytes(geometry.rows, geometry.batches)
        if needed == NO_VARIANT:
            with self._lock:
                variant = self.variant(geometry)
                functions = list(map(device.function, variant.kernels, variant.binaries))
                self._recipe = self._recipe.with_variant(_sizes(geometry), variant.plan, variant.kernels, functions)
            needed = self._recipe.workspace_bytes(geometry.rows, geometry.batches)
        stream = 0 if lead.device == HOST else lead.library.stream(lead)
        with lead.library.workspace(needed, lead) if needed > 0 else _NO_WORKSPACE as workspace:
            status = device.launch(self._recipe, Call(geometry, ports, stream, workspace, max(needed, 0)))
        if status == TOO_LARGE:
            raise ArgumentError(
                f"{self.graph.name}: {geometry.batches} batches of {geometry.rows} rows are too many for one call; "
                "M must stay under 2^31 - 1024, and the tiles of all batches under 2^30"
            )
        if status:
            raise DeviceError(f"{self.graph.name}: {device.describe_failure(status)}")

    def _build(self, problem: Problem) -> Variant:
        """The best plans that compile cleanly. Registers are only estimated, so the first may spill."""
        rankings = partition(problem)
        binaries, tried = dict[str, Binary](), set[KernelPlan]()
        for _ in range(ATTEMPTS):
            plan = Plan(problem, tuple(ranking[0].plan for ranking in rankings))
            kernels = generate(plan)
            new = [kernel for kernel in kernels if kernel.source not in binaries]
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                binaries |= zip((kernel.source for kernel in new), pool.map(self.target.compile, new), strict=True)
            variant = Variant(plan, kernels, tuple(binaries[kernel.source] for kernel in kernels))
            found = {each: binary.slowdown for each, binary in zip(plan.kernels, variant.binaries, strict=True)}
            rankings = [_reranked(ranking, found[ranking[0].plan], tried) for ranking in rankings]
            tried.update(plan.segments)
            if tuple(ranking[0].plan for ranking in rankings) == plan.segments:
                break
        return variant  # if a flaw remains, `explain` names it


def _reranked(ranking: list[Candidate], slowdown: float, tried: set[KernelPlan]) -> list[Candidate]:
    """With what the compiler said of the first. If that is flawed, so are those with no more room."""
    (clocks, first), *others = ranking
    if slowdown == 1 or first in tried:
        return ranking
    roomier = (each for each in others if each.plan in tried or each.plan.spare_registers > first.spare_registers)
    return sorted([Candidate(clocks * slowdown, first), *roomier], key=lambda each: each.clocks)


def _sizes(geometry: Geometry) -> Sizes:
    return Sizes(*_range(geometry.rows, ROW_RANGES), *_range(geometry.batches, BATCH_RANGES))


def _range(size: int, ends: Sequence[int]) -> tuple[int, int]:
    low = max((end + 1 for end in ends[:-1] if end < size), default=0)
    return low, min((end for end in ends[:-1] if end >= size), default=UNBOUNDED)
