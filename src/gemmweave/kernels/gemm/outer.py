"""A weight's gradient, `left.T @ right`, on the gemm kernel.

The operands' transposes are an ordinary GEMM, whose rows are the result's and whose K is the call's M. All that
concerns one block is planned as that GEMM. include/gemm/outer.cuh shares the long K among the blocks.

A bias's gradient, the column sums of an operand, is that GEMM's sum along K, and comes from the tiles that it loads.

With groups, each has a gradient of its own, over its own rows. They take the place of the parts of K.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from gemmweave.errors import UnsupportedError
from gemmweave.ir.dtypes import FP32, Numbers
from gemmweave.ir.graph import Graph, Output, Port, group_count
from gemmweave.ir.nodes import SUM, Argument, Contract, Load, Over, Reduce, Weight
from gemmweave.ir.shapes import Dim
from gemmweave.ir.views import View
from gemmweave.kernels.codegen.access import store_type
from gemmweave.kernels.codegen.outline import Outline
from gemmweave.kernels.codegen.source import KernelSource
from gemmweave.kernels.codegen.text import call_with, closure
from gemmweave.kernels.family import Description, describe_copy, describe_fp32
from gemmweave.kernels.gemm import cost as gemm_cost
from gemmweave.kernels.gemm import search
from gemmweave.kernels.gemm.emit import declare_factor, declare_plan, input_sums
from gemmweave.kernels.gemm.plan import GemmPlan, suits_a_producer
from gemmweave.kernels.planning.outputs import AddPartsPlan, PartialSums, Store
from gemmweave.kernels.planning.pins import Pins
from gemmweave.kernels.planning.plan import ALL_ROWS, Grid, KernelPlan, RegisterSplit, Scratch
from gemmweave.kernels.planning.problem import Layout, Problem
from gemmweave.kernels.planning.realign import RealignPlan, realignments, region_of
from gemmweave.kernels.planning.tiles import Tile, ceil_div
from gemmweave.target.costs import Clocks, Costs

SHORT, LONG = 128, 4096  # the cost model rates the GEMM at these two K, and draws a line through them
MOST_SHARERS = 8
STAGING = 2048  # bytes for each warp
MOST_SCRATCH = 40_000_000  # about what L2 holds
_ONE_BLOCK: dict[str, Any] = {"swap": False, "split_k": 1, "stream_k": 0, "run_time_k": True}
_SWAPPED: dict[str, Any] = {"row": "col", "col": "row", "any": "any"}


@dataclass(frozen=True, repr=False, kw_only=True)
class OuterPlan(KernelPlan):
    """The fields mean what a GemmPlan's do. `tile_m` runs along the result's rows, and `tile_k` along M."""

    realign: str
    split_k: int
    schedule: str
    warpgroups: int
    blocks_per_sm: int
    tile_m: int
    tile_n: int
    tile_k: int
    cluster_m: int
    cluster_n: int
    stages: int
    staging: int

    def as_gemm(self, depth: int) -> GemmPlan:
        fields = {name: value for name, value in self.choices.items() if name != "realign"} | _ONE_BLOCK
        problem = _transposed(self.problem, depth, self.matrices)
        band = ceil_div(search.RASTER_ROWS, self.tile_m * self.cluster_m)
        return GemmPlan(problem=problem, band=band, **fields)

    @cached_property
    def gemm(self) -> GemmPlan:
        return self.as_gemm(LONG)

    @property
    def output(self) -> Output:
        return self.problem.graph.outer_sums[0]

    @property
    def groups(self) -> int:
        return group_count(self.output)

    @property
    def matrices(self) -> int:
        """How many the kernel writes."""
        return self.groups or self.split_k

    @property
    def partial_sums(self) -> Mapping[Output, PartialSums]:
        outputs = (each for each in self.problem.graph.outputs if self.split_k > 1 or not each.is_outer_sum)
        return {each: PartialSums(each, self.split_k * self.sharers(each)) for each in outputs}

    @property
    def store(self) -> Store:
        """All blocks store their tiles at the same time, and L2 takes whole lines several times as fast as sectors."""
        in_parts = self.split_k > 1
        output = replace(self.output, dtype=FP32) if in_parts else self.output
        direct = Store(output, aligned=in_parts or self.problem.is_contiguous(output, 16), swapped=False)
        if direct.aligned and self.groups:
            (own,) = self.gemm.stores
            return replace(direct, tile=own.tile, stages=own.stages)
        if direct.aligned and self.staging:
            box = Tile(output.dtype, 16, min(self.gemm.subtile, STAGING // 16 // output.dtype.size))
            return replace(direct, tile=box, stages=1, unit=16 // output.dtype.size)
        return direct

    def sharers(self, output: Output) -> int:
        """The tiles that load the same columns share the work of summing them, so that none holds up its wave."""
        if output.is_outer_sum:
            return 1
        if output.source is self.output.sides[0]:
            return min(ceil_div(self.output.cols, self.tile_n), MOST_SHARERS)
        return min(ceil_div(self.output.height, self.tile_m), MOST_SHARERS)

    @property
    def grid(self) -> Grid:
        own = self.gemm.grid
        blocks = min(ceil_div(self.gemm.problem.rows, own.tile_rows) * own.tiles_across * self.matrices, own.max_blocks)
        return Grid(ALL_ROWS, tiles_across=blocks, max_blocks=blocks, cluster=own.cluster)

    @property
    def threads(self) -> int:
        return self.gemm.threads

    @property
    def shared_bytes(self) -> int:
        return self.gemm.shared_bytes

    @property
    def registers(self) -> int:
        return self.gemm.registers

    @property
    def register_split(self) -> RegisterSplit | None:
        return self.gemm.register_split

    @property
    def scratch(self) -> tuple[Scratch, ...]:
        return *map(region_of, self.problem.realigned), *(each.scratch for each in self.partial_sums.values())

    def kernels(self) -> tuple[KernelPlan, ...]:
        before = [RealignPlan(problem=self.problem)] if self.problem.realigned else []
        sums = tuple(self.partial_sums.values())
        after = [AddPartsPlan(problem=self.problem, sums=sums)] if sums else []
        return *before, self, *after


def _operands(graph: Graph) -> list[Load]:
    return [each for each in graph.outer_sums[0].sides if isinstance(each, Load)]


def _column_sums(graph: Graph) -> list[Output]:
    return [each for each in graph.outputs if not each.is_outer_sum]


@lru_cache(maxsize=256)
def _transposed_graph(graph: Graph, depth: int) -> Graph:
    (left, right), parts = _operands(graph), Dim.of(0, 0)
    rows = Load(Argument(0, left.argument.name, left.dtype, (parts, Dim.of(0, 1), depth)), View.whole(3))
    weight = Weight(Argument(1, right.argument.name, right.dtype, (parts, right.width, depth)), View.whole(3))
    product, summed = Contract(rows, weight), (rows if y.source is left else weight for y in _column_sums(graph))
    sums = (Output(Reduce(each, SUM, Over.COLS), FP32, mainloop=product) for each in summed)
    return Graph(graph.name, (Output(product, graph.outer_sums[0].dtype if graph.ends else FP32), *sums))


@lru_cache(maxsize=1024)
def _transposed(problem: Problem, depth: int, parts: int) -> Problem:
    """The GEMM over so many of the rows, with a batch for each part."""
    graph, given = _transposed_graph(problem.graph, depth), map(problem.layouts.__getitem__, _operands(problem.graph))
    layouts: dict[Port, Layout] = {each: Layout() if each.over else Layout("row", 16) for each in graph.outputs}
    layouts |= {load: each._replace(order=_SWAPPED[each.order]) for load, each in zip(graph.loads, given, strict=True)}
    gathered = [load for load, each in zip(graph.loads, _operands(problem.graph), strict=True) if problem.gathers(each)]
    height = max(problem.graph.outer_sums[0].height, 1)
    return Problem(graph, layouts, problem.gpu, problem.options, height, parts, gathered_along_k=gathered)


def _pipeline(gemm: Problem, has_groups: bool) -> dict[str, Any]:
    """Ping-pong hides the stores, but its smaller tiles lose more than that, unless K is as short as a group's rows."""
    if not suits_a_producer(gemm):
        return {"schedule": "multistage", "staging": 0}
    return {} if has_groups else {"schedule": "cooperative", "staging": STAGING}


def refusal(graph: Graph) -> str | None:
    operands = _operands(graph) if len(graph.outer_sums) == 1 else []
    are_theirs = (y.over is Over.LEADING and y.source in operands and y.cols for y in _column_sums(graph))
    if len(operands) == 2 and all(are_theirs) and not (graph.ends and _column_sums(graph)):
        return None
    return "a gemm kernel sums one weight's gradient from two arrays, and their columns"


def plans(problem: Problem, pins: Pins) -> list[OuterPlan]:
    """Each tile is tried with as many parts as fill one wave, two or three."""
    found, others = [], {}
    own = {name: value for name, value in pins.items() if name not in ("realign", "split_k")}
    for realign, aligned in realignments(problem, pins, _operands(problem.graph)):
        gemm = _transposed(aligned, LONG, 1)
        fixed = _ONE_BLOCK | _pipeline(gemm, has_groups=bool(problem.graph.ends)) | {"realign": "none"}
        if others := {name: fixed[name] for name in own.keys() & fixed.keys() if own[name] != fixed[name]}:
            continue
        for block in search.plans(gemm, Pins(own | fixed)):
            if not pins and _loads_slowly(block):
                continue
            fields = {name: getattr(block, name) for name in OuterPlan.field_names()}
            whole = replace(OuterPlan(problem=aligned, **fields), realign=realign)
            tiles, nbytes = whole.grid.max_blocks, PartialSums(whole.output, 1).scratch.fixed_bytes
            most = min(ceil_div(problem.rows, 2 * block.tile_k), MOST_SCRATCH // max(nbytes, 1))
            parts = {max(min(waves * block.grid.max_blocks // tiles, most), 1) for waves in (1, 2, 3)}
            usual, legal = ([1], [1]) if whole.groups else (sorted(parts), range(1, 1025))
            found += [replace(whole, split_k=each) for each in pins.integer("split_k", usual, legal)]
    if others and not found:
        raise UnsupportedError(f"plan: the gemm kernel of this weight's gradient runs only with {others}")
    return found


def _loads_slowly(block: GemmPlan) -> bool:
    """Both operands are transposed, so an odd tile has short lines in shared memory. And a small one rereads them."""
    sides = (block.tile_m, block.problem.rows), (block.tile_n, block.level.width)
    unit = 64 if block.has_producer else 32
    return any(side < whole and (side % unit or side < 2 * unit) for side, whole in sides)


def clocks(plan: OuterPlan, rows: Numbers, cost: Costs) -> Clocks:
    height = np.array(plan.gemm.problem.rows, float)
    short, long = (gemm_cost.clocks(each, height, cost) for each in (plan.as_gemm(SHORT), plan.gemm))
    depth = np.ceil(rows / plan.tile_k / plan.matrices) * plan.tile_k * plan.problem.batches
    return short + (long - short) * np.maximum(depth - SHORT, 0) / (LONG - SHORT)


def emit(plan: OuterPlan, source: KernelSource) -> None:
    gemm, name = plan.gemm, source.names[plan.output]
    if plan.groups:
        declare_plan(gemm, source, "gw::OverGroups<Plan>", groups=plan.groups)
    else:
        declare_plan(gemm, source, f"gw::OverRows<Plan, {plan.split_k}>")
    ports = zip(gemm.factors, _operands(plan.problem.graph), strict=True)
    factors = [declare_factor(gemm, source, factor, port, swapped=True) for factor, port in ports]
    parts = {y: source.names.give(each, "parts") for y, each in plan.partial_sums.items()}
    lines = [
        f"const auto {parts[y]} = {source.parameters.parts(each, swapped=not y.is_outer_sum)};"
        for y, each in plan.partial_sums.items()
    ]
    lines.append(_sink(plan, source, parts.get(plan.output)))
    summed = zip(_column_sums(plan.problem.graph), gemm.summed.values(), strict=True)
    sinks = [name, *(input_sums(gemm, source, y, factor, parts[y], plan.sharers(y)) for y, factor in summed)]
    sizes = f"{{{plan.output.height}, p.size.batches}}, /*k=*/p.size.rows, nullptr"
    multiply = f"tiles.multiply_batches({', '.join(sinks)});"
    if plan.groups:
        ends = source.parameters.tensor(plan.problem.graph.ends[0])
        sizes = f"{{{plan.output.height}, {plan.groups}}}, /*k=*/p.size.rows, {ends}"
        multiply = f"tiles.multiply([&](auto at, const auto& sums) GW_INLINE {{ {name}.write(at, sums); }});"
    body = closure("auto& tiles", [*lines, f"while (tiles.next()) {multiply}"])
    source.body = call_with(f"gw::gemm<Plan>({sizes}, {', '.join(factors)})", body)


def _sink(plan: OuterPlan, source: KernelSource, parts: str | None) -> str:
    name, store = source.names[plan.output], plan.store
    kind = store_type(source, name, store, offset=plan.gemm.offsets[2])
    if store.by_tma and store.tile:
        return f"{kind} {name}({source.parameters.tensor_map(plan.output, store.tile)});"
    to = parts or source.parameters.tensor(plan.output)
    if not parts and (continues := source.parameters.continues()):
        adding = f"{kind.removesuffix('>')}, /*Adds=*/true>" if store.tile else "gw::DirectAdd"
        return f"const gw::RunningStore<{kind}, {adding}> {name} = {{{to}, {continues}}};"
    return f"const {kind} {name}({to});"


def describe(plan: OuterPlan, outline: Outline) -> Description:
    schedule = f"{plan.schedule}, {plan.warpgroups} x 128 threads multiply, {plan.stages} stages"
    whose = f"each of {plan.groups} groups'" if plan.groups else "the"
    lines = [
        ("blocks", f"{plan.grid.max_blocks}, persistent"),
        ("tile", f"{plan.tile_m} x {plan.tile_n} of {whose} gradient, over {plan.tile_k} rows at a time"),
        ("schedule", schedule + (f", the rows split {plan.split_k} ways" if plan.split_k > 1 else "")),
    ]
    if plan.output.sides[0].dtype is FP32:
        lines.append(describe_fp32(plan.problem))
    return lines + [describe_copy(each.load, each.copy, "through the ring") for each in plan.gemm.factors]
