"""The rows kernel's plans, and their cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gemmweave.ir.composites import Composite, Statistics, elementwise_inputs
from gemmweave.ir.dtypes import Numbers
from gemmweave.ir.graph import Graph
from gemmweave.ir.nodes import Load, Node, ancestors
from gemmweave.ir.scaling import BLOCK
from gemmweave.ir.shaping import Concat
from gemmweave.kernels.planning.cost import bytes_per_row, smooth_max
from gemmweave.kernels.planning.levels import Level
from gemmweave.kernels.planning.pins import Pins
from gemmweave.kernels.planning.plan import Grid, KernelPlan
from gemmweave.kernels.planning.problem import Problem
from gemmweave.kernels.planning.tiles import ceil_div, padded
from gemmweave.target.copies import kinds_on
from gemmweave.target.costs import Clocks, Costs

SPAN = 8  # the columns that a thread takes at a time
MOST_LANES = 1024  # then an SM has one row at a time, and all of its shared memory for it
LANES = (1, 2, 4, 8, 16, 32, 128, 256, 512, MOST_LANES)
LONG_ROW = 1 << 15


@dataclass(frozen=True, repr=False, kw_only=True)
class RowsPlan(KernelPlan):
    lanes: int  # the threads that share a row: part of a warp, or the whole block

    @property
    def threads(self) -> int:
        return max(self.lanes, 128)

    @cached_property
    def measured(self) -> Mapping[Statistics, Level]:
        """The passes that gather statistics. Nothing else is kept from one pass to the next."""
        gathered = (node.statistics for node in self.problem.graph.nodes if isinstance(node, Composite))
        return {each: _pass([each.rows], kept=(each.rows,)) for each in gathered}

    @cached_property
    def writing(self) -> tuple[Level, ...]:
        """The last passes: one for each width of the outputs, or for each part of a concatenation."""
        outputs = self.problem.graph.outputs
        if isinstance(concat := outputs[0].value, Concat):
            return tuple(_pass([part], kept=(part,)) for part in concat.operands)
        widths = dict.fromkeys(each.source.width for each in outputs)
        by_width = ([each for each in outputs if each.source.width == width] for width in widths)
        return tuple(_pass([each.source for each in alike], outputs=tuple(alike)) for alike in by_width)

    @property
    def width(self) -> int:
        return max(each.width for each in (*self.measured.values(), *self.writing))

    @property
    def grid(self) -> Grid:
        return Grid(tile_rows=self.threads // self.lanes, tiles_across=1, max_blocks=64 * self.problem.gpu.sms)

    @cached_property
    def kept(self) -> Load | None:
        """The operand that waits in shared memory between the passes."""
        if self.lanes < MOST_LANES or all(kind.blocking for kind in kinds_on(self.problem.gpu)):
            return None
        rows = (each for level in self.measured.values() for each in level.operands if each.by_row and not each.lookups)
        whole = (each for each in rows if each.dtype.size == 2 and each.width >= SPAN)
        return next((each for each in whole if self.problem.is_contiguous(each, 16)), None)

    @property
    def kept_cols(self) -> int:
        room = (self.problem.gpu.shared_limit() - self.exchange_bytes) // 2
        return min(self.kept.width // SPAN, room // SPAN // self.lanes * self.lanes) * SPAN if self.kept else 0

    @property
    def shared_bytes(self) -> int:
        return self.exchange_bytes + 2 * self.kept_cols

    @property
    def exchange_bytes(self) -> int:
        """Where the warps merge their statistics."""
        return 4 * self.threads // 32 * max((each.words for each in self.measured if each.is_monoid), default=1)

    @property
    def registers(self) -> int:
        operands = max(len(each.operands) for each in (*self.measured.values(), *self.writing))
        return min(32 + 2 * SPAN * operands, self.register_limit)


def _pass(values: Sequence[Node], **ends: Any) -> Level:
    return Level(values[0].width, ancestors(values, inputs_of=elementwise_inputs), **ends)


def refusal(graph: Graph) -> str | None:
    if graph.matmuls or not all(output.is_plain or output.is_quantized for output in graph.outputs):
        return "a rows kernel has no matmuls, partial results or masks"
    return None


def plans(problem: Problem, pins: Pins) -> list[RowsPlan]:
    is_long = any(isinstance(node, Composite) and node.rows.width > LONG_ROW for node in problem.graph.nodes)
    fewest = BLOCK // SPAN if any(each.is_quantized for each in problem.graph.outputs) else 1
    legal = [each for each in LANES if each >= fewest]
    lanes = pins.integer("lanes", usual=legal[-1:] if is_long else legal[:-1], legal=legal)
    return [RowsPlan(problem=problem, lanes=each) for each in lanes]


def clocks(plan: RowsPlan, rows: Numbers, cost: Costs) -> Clocks:
    problem, gpu = plan.problem, plan.problem.gpu
    rows, spans = rows * problem.batches, ceil_div(plan.width, SPAN * plan.lanes)
    passes = 1 + sum(each.passes for each in plan.measured)
    waves = np.ceil(rows * plan.lanes / (gpu.sms * gpu.threads_per_sm // 2))
    meeting = 4 if plan.lanes > 32 else 2  # what the lanes' exchange after a pass is worth in spans
    latency = waves * (cost.round_of_loads * ceil_div(spans, 2) + cost.span * passes * (spans + meeting))
    if any(load.lookups for load in problem.graph.loads):
        latency = latency + waves * cost.lookup
    # With too few lanes a warp's loads scatter, and with too many spans a row leaves L1 between its passes.
    again = 1 + 0.05 * max(0, spans - 4) * (0.25 if plan.kept else 1)
    waste = max(1, min(8, ceil_div(plan.width, SPAN)) / plan.lanes) * again
    memory = waste * rows * sum(bytes_per_row(problem.graph)) / gpu.bytes_per_clock
    instructions = sum(padded(each.width, SPAN) * each.cost for each in (*plan.measured.values(), *plan.writing))
    issue = cost.chain_instruction * rows * instructions / (128 * gpu.sms)  # an SM issues for 128 threads at a time
    return cost.rows_start + np.maximum(smooth_max(latency, memory, order=4), issue)
