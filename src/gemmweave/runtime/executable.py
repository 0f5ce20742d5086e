"""A graph with fixed layouts, and the few compiled variants that serve all of its sizes."""

import ctypes
import threading
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple, NoReturn

from gemmweave.errors import ArgumentError, CompileError, DeviceError, UnsupportedError
from gemmweave.ir.graph import Graph
from gemmweave.kernels.planning.options import Options
from gemmweave.kernels.planning.problem import Layout, Problem
from gemmweave.partition.cost import plan_clocks
from gemmweave.partition.search import Ranked, partition
from gemmweave.partition.sizes import BATCH_RANGES, ROW_RANGES, Sizes, band_of, sizes_of
from gemmweave.runtime.device import OTHER_CONTEXT_REFUSAL, Device, Target
from gemmweave.runtime.geometry import Geometry
from gemmweave.runtime.launcher import MAX_PORTS, OTHER_CONTEXT, TOO_LARGE, Recipe, native
from gemmweave.runtime.remembered import remembered_repertoire, replayed
from gemmweave.runtime.variants import Variant, compile_each


class Tuned(NamedTuple):
    ranked: Ranked
    is_own: bool  # it was tuned for these very sizes


class _Choice(NamedTuple):
    sizes: Sizes
    ranked: Ranked

    @property
    def key(self) -> str:
        return repr((self.ranked.best, self.ranked.tuned_for))


class Executable:
    """Compiles a variant when a size that takes it is first asked for. `recall` finds a tuned plan for a range."""

    def __init__(
        self,
        graph: Graph,
        layouts: Sequence[Layout],
        options: Options,
        target: Target,
        recall: Callable[[Problem, str | None], Tuned | None] = lambda problem, gpu: None,
    ) -> None:
        if len(graph.ports) > MAX_PORTS:
            raise UnsupportedError(
                f"{graph.name} has {len(graph.ports)} operands and results, and a call takes {MAX_PORTS}; "
                "fuse a few of its layers at a time"
            )
        self.graph, self.layouts, self.target, self._options = graph, layouts, target, options
        self._problem, self._stretches = cache(self._problem_for), cache(remembered_repertoire)
        self._tuned = cache(lambda problem: recall(problem, target.name))
        self._compiled: dict[str, Variant] = {}  # by their choices
        self._variants: dict[Sizes, Variant] = {}
        self._loaded: set[Sizes] = set()
        self._latest = Recipe()  # keeps the older ones alive, which other threads may still launch from
        self.recipe = ctypes.c_void_p(ctypes.addressof(self._latest))  # routes point at this
        self._lock = threading.RLock()

    def problem(self, geometry: Geometry) -> Problem:
        """The problem of the range that this call's sizes lie in."""
        sizes = sizes_of(geometry.rows, geometry.batches)
        return self._problem(sizes.min_rows, sizes.max_rows, sizes.max_batches)

    def variant(self, geometry: Geometry) -> Variant:
        with self._lock:
            return self._variants[self._serving(geometry)]

    def load(self, geometry: Geometry) -> None:
        """Makes `recipe` serve these sizes."""
        with self._lock:
            self._load([self._serving(geometry)])

    def workspace_bytes(self, geometry: Geometry) -> int:
        """What a call of these sizes needs. It loads their kernels."""
        self.load(geometry)
        nbytes = int(native().workspace_bytes(self.recipe.value, geometry.rows, geometry.batches))
        return nbytes if nbytes >= 0 else self.fail(nbytes, geometry.rows, geometry.batches)

    def prepare(self, geometry: Geometry, max_rows: int) -> None:
        """Builds, in parallel, the variants for every M up to this one, and loads them if there is a device."""
        with self._lock:
            choices = [self._choose(replace(geometry, rows=1))]
            while choices[-1].sizes.max_rows < max_rows:
                choices.append(self._choose(replace(geometry, rows=choices[-1].sizes.max_rows + 1)))
            built = self._build(choices)
            if isinstance(self.target, Device):
                self._load(built)

    def fail(self, status: int, rows: int, batches: int) -> NoReturn:
        """Raises the error for a status of the launcher's."""
        assert isinstance(self.target, Device)
        if status == TOO_LARGE:
            raise ArgumentError(
                f"{self.graph.name}: {batches} batches of {rows} rows are too many for one call; "
                "M must stay under 2^31 - 1024, and the tiles of all batches under 2^30"
            )
        cause = OTHER_CONTEXT_REFUSAL if status == OTHER_CONTEXT else self.target.describe_failure(status)
        raise DeviceError(f"{self.graph.name}: {cause}")

    def _problem_for(self, low: int, high: int, batches: int) -> Problem:
        gpu, layouts = self.target.gpu(self._options.arch), dict(zip(self.graph.ports, self.layouts, strict=True))
        rows, batches = min(high, ROW_RANGES[-1]), min(batches, BATCH_RANGES[-1])
        return Problem(self.graph, layouts, gpu, self._options, rows, batches, fewest_rows=low)

    def _serving(self, geometry: Geometry) -> Sizes:
        known = (sizes for sizes in self._variants if sizes.holds(geometry.rows, geometry.batches))
        return next(known, None) or self._build([self._choose(geometry)])[0]

    def _choose(self, geometry: Geometry) -> _Choice:
        """A tuned plan for its own range. Elsewhere the band's, unless the model expects the tuned one to beat it."""
        sizes, problem = sizes_of(geometry.rows, geometry.batches), self.problem(geometry)
        tuned = self._tuned(problem)
        if tuned and tuned.is_own:
            return _Choice(sizes, tuned.ranked)
        # Pins may suit only sizes near those that they were chosen for, so they are planned range by range.
        band = problem if self._options.plan else self._problem(*band_of(geometry.rows), sizes.max_batches)
        stretches = self._stretches(band)
        index = min(bisect_left([last for last, _ in stretches], geometry.rows), len(stretches) - 1)
        if index > 0:
            sizes = sizes._replace(min_rows=max(sizes.min_rows, stretches[index - 1][0] + 1))
        if index + 1 < len(stretches):
            sizes = sizes._replace(max_rows=min(sizes.max_rows, stretches[index][0]))
        rows = min(sizes.max_rows, band.rows)
        default = replayed(band.at(rows, band.batches), stretches[index][1])
        if 0 < (at_once := default.best.round_rows) < sizes.min_rows:  # the kernels never see more rows than that
            default = self._for_a_round(replace(geometry, rows=at_once)) or default
        if tuned and plan_clocks(tuned.ranked.best, rows, band.batches) < default.clocks:
            return _Choice(sizes, tuned.ranked)
        return _Choice(sizes, default)

    def _for_a_round(self, geometry: Geometry) -> Ranked | None:
        ranked = self._choose(geometry).ranked
        return ranked if ranked.best.round_rows == geometry.rows else None

    def _build(self, choices: Sequence[_Choice]) -> list[Sizes]:
        """Compiles each plan once. Where a default one has a flaw, a search at that size gives it runners-up."""
        fresh = [each for each in choices if each.sizes not in self._variants]
        plans = {each.key: each.ranked for each in fresh if each.key not in self._compiled}
        self._compiled |= zip(plans, compile_each(list(plans.values()), self.target), strict=True)
        for each in fresh:
            built = self._compiled[each.key]
            if any(binary.flaw for binary in built.binaries) and not built.tuned_for:
                (built,) = compile_each([partition(each.ranked.problem)], self.target)
            if failed := next((binary for binary in built.binaries if binary.failed), None):
                raise CompileError(f"NVRTC refused {built.plan}, since {failed.flaw}; pin smaller tiles")
            self._variants[each.sizes] = built
        return [each.sizes for each in choices]

    def _load(self, built: Sequence[Sizes]) -> None:
        assert isinstance(self.target, Device)
        for sizes in (each for each in built if each not in self._loaded):
            variant = self._variants[sizes]
            functions = list(map(self.target.function, variant.kernels, variant.binaries))
            self._latest = self._latest.with_variant(sizes, variant.plan, variant.kernels, functions)
            self.recipe.value = ctypes.addressof(self._latest)
            self._loaded.add(sizes)
