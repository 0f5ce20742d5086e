"""Splits a program into phases, each of which has one M and can be lowered. Most programs are one phase.

temporaries.py finds the jobs: the outputs, and the values that need an array of their own. Here they are put in order,
and those with the same rows are gathered into one phase.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from itertools import zip_longest
from typing import NamedTuple

from gemmweave.ir.dtypes import UINT8
from gemmweave.ir.graph import Graph, Output
from gemmweave.ir.nodes import (
    LOGSUMEXP,
    Apply,
    Cast,
    Contract,
    Load,
    Node,
    Over,
    Reduce,
    ancestors,
    descendants,
    from_matmuls,
)
from gemmweave.ir.routing import Grouped, Routed
from gemmweave.ir.scaling import Quantized, Rescaled
from gemmweave.ir.shapes import Dim
from gemmweave.ir.shaping import Concat, Merge, Viewed
from gemmweave.transforms.chunks import Chunks, probabilities_among
from gemmweave.transforms.lower import is_tiled, peeled
from gemmweave.transforms.marks import unmarked
from gemmweave.transforms.rewrite import rewrite
from gemmweave.transforms.temporaries import Jobs


class Phase(NamedTuple):
    graph: Graph  # its arguments are numbered by their slots
    targets: tuple[int, ...]  # the slot of each of its outputs
    chunks: Chunks | None = None  # if it can run over a part of a vocabulary at a time


def phases_of(
    graph: Graph, argument_count: int, is_gradient: bool = False, is_chunk: bool = False
) -> tuple[Phase, ...]:
    """The graph's phases, in the order in which they run.

    In a gradient's graph no run-time size is 1, so sizes that broadcast together are equal, and its results often
    differ in rows. `is_chunk` marks the work on one chunk of a vocabulary, which is not cut into chunks again.
    """
    graph = rewrite(graph, unmarked)
    may_chunk = is_gradient and not is_chunk and not any(isinstance(node, Grouped) for node in graph.nodes)
    probabilities = probabilities_among(graph.nodes) if may_chunk else []
    jobs = Jobs(graph, argument_count, is_gradient, probabilities)
    slots = jobs.returned
    is_alone = any(isinstance(peeled(each).value, Rescaled) for each in jobs.outputs.values())
    has_one_m = len(jobs.outputs) == len(slots) and not (is_gradient or is_alone or _may_differ_in_rows(graph))
    batches = [list(slots)] if has_one_m else _Schedule(jobs).phases()
    if len(batches) == 1 and not jobs.chunks:
        return (Phase(replace(graph, outputs=tuple(jobs.outputs[slot] for slot in slots)), tuple(slots)),)
    phases = []
    for index, batch in enumerate(batches):
        own = Graph(f"{graph.name}_phase{index}", tuple(jobs.outputs[slot] for slot in batch))
        # A phase that only writes constants still needs an array, to tell it the library and the device.
        own = own if own.loads else replace(own, inspected=graph.arguments[:1])
        phases.append(Phase(own, tuple(batch), jobs.chunks.get(batch[0])))
    return tuple(phases)


def _may_differ_in_rows(graph: Graph) -> bool:
    """Whether the program itself may have given its outputs different rows. Those of its arguments must agree."""
    leading = (reversed(peeled(each).source.shape[:-1]) for each in graph.outputs)
    constants = ({size for size in sizes if isinstance(size, int)} - {1} for sizes in zip_longest(*leading))
    is_sliced = any(load.view.cut_axes for load in graph.loads) and any(len(each) > 1 for each in constants)
    if not graph.matmuls or any(load.view.moves_leading_axes for load in graph.loads):
        return True
    merges = (node for node in graph.nodes if isinstance(node, Merge) and not node.is_squeeze)
    return (
        is_sliced or any(merges) or any(isinstance(node, Viewed | Concat | Routed | Quantized) for node in graph.nodes)
    )


class _Schedule:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        # Each phase asks again of all jobs that are left. A job that changes gets a new Output.
        self._graph_of = cache(lambda *outputs: Graph("", outputs))
        self._together: dict[tuple[Output, Output], bool] = {}

    def phases(self) -> list[list[int]]:
        """The slots that each phase writes. What a phase has multiplied is handed on, and never multiplied again."""
        phases: list[list[int]] = []
        left = dict.fromkeys(sorted(self._jobs.outputs))
        while left:
            ready = self._ready(left)
            groups = self._grouped(ready)
            # Outputs and light work wait as long as they can, since a later phase may have their rows too.
            groups.sort(key=lambda each: (set(each) <= set(self._jobs.returned), not self._graph(each).matmuls))
            group = next((each for each in groups if not self._is_early(each, set(left) - set(ready))), groups[0])
            left = {slot: None for slot in left if slot not in group}
            phases.append(group + self._hand_on(group, list(left)))
        return phases

    def _ready(self, left: Collection[int]) -> list[int]:
        """Those of the jobs that read nothing which one of them has yet to write."""
        values = {slot: self._jobs.outputs[slot].value for slot in left}
        blocked = descendants(
            ancestors(values.values()), lambda node: isinstance(node, Load) and node.argument.index in left
        )
        return [slot for slot in left if values[slot] not in blocked]

    def _is_early(self, group: Sequence[int], blocked: Collection[int]) -> bool:
        """Whether a job that waits only for other groups would have to make this one's logits again."""
        logits, after = logits_among(self._graph(group).nodes), set(group)
        if not logits:
            return False
        reads = {slot: {load.argument.index for load in self._graph([slot]).loads} for slot in blocked}
        while later := {slot for slot in reads.keys() - after if reads[slot] & after}:
            after |= later
        return any(logits.intersection(self._graph([slot]).matmuls) for slot in reads.keys() - after)

    def _graph(self, slots: Sequence[int]) -> Graph:
        return self._graph_of(*(self._jobs.outputs[slot] for slot in slots))

    def _grouped(self, slots: Sequence[int]) -> list[list[int]]:
        groups: list[list[int]] = []
        for slot in slots:
            joined = [group for group in groups if any(self._go_together(slot, other) for other in group)]
            groups = [group for group in groups if group not in joined]
            groups.append(sorted([slot, *(other for group in joined for other in group)]))
        return sorted(groups)

    def _go_together(self, first: int, second: int) -> bool:
        pair = self._jobs.outputs[first], self._jobs.outputs[second]
        if pair not in self._together:
            self._together[pair] = self._suit_one_phase(first, second)
        return self._together[pair]

    def _suit_one_phase(self, *slots: int) -> bool:
        """Whether two jobs are sure to have the same rows, and gain by one phase."""
        if not self._jobs.chunks.keys().isdisjoint(slots):
            return self._jobs.chunks.get(slots[0]) is self._jobs.chunks.get(slots[1])
        first, second = (peeled(self._jobs.outputs[slot]).source for slot in slots)
        if isinstance(first, Concat | Rescaled) or isinstance(second, Concat | Rescaled):
            return False
        if isinstance(first, Routed) or isinstance(second, Routed):
            return isinstance(first, Routed) and isinstance(second, Routed) and first.sibling(second.part) is second
        mine, theirs = (set(self._graph([slot]).matmuls) for slot in slots)
        if self._jobs.equal and not self._jobs.equal.holds(
            *(peeled(self._jobs.outputs[slot]).leading for slot in slots)
        ):
            return False
        if mine & theirs:
            return True
        if bool(mine) != bool(theirs) and not set(slots) <= set(self._jobs.returned):
            return False
        reductions = [each for slot in slots if isinstance(each := peeled(self._jobs.outputs[slot]).value, Reduce)]
        if len({each.over for each in reductions}) > 1 and any(
            each.over is Over.COLS and is_tiled(each) for each in reductions
        ):
            return False  # beside a sum over its rows, a vocabulary's reduction could not run in rounds
        if self._jobs.equal:
            return True
        return len(first.shape) == len(second.shape) and all(
            a == b or (isinstance(a, Dim) and isinstance(b, Dim) and (a.axes <= b.axes or b.axes <= a.axes))
            for a, b in zip(first.shape[:-1], second.shape[:-1], strict=True)
        )

    def _hand_on(self, group: list[int], later: Sequence[int]) -> list[int]:
        """Lets the later jobs read what this group multiplies. Returns the further jobs that write that."""
        if group[0] in self._jobs.chunks:
            return []
        nodes = self._graph(group).nodes
        again = logits_among(nodes) if self._jobs.equal else set()
        multiplied = {
            node for node in from_matmuls(each for each in nodes if each not in again) if node.dtype is not UINT8
        }
        return self._jobs.hand_on(multiplied, group, [slot for slot in later if slot not in self._jobs.chunks])


def logits_among(nodes: Sequence[Node]) -> set[Node]:
    """The values between a matmul and the logsumexp of its wide rows. They are too large to keep, so are made again."""
    sums = (node for node in nodes if isinstance(node, Reduce) and node.monoid is LOGSUMEXP and is_tiled(node))
    between = Apply | Cast | Merge | Viewed
    behind = ancestors((each.value for each in sums), stop=lambda node: not isinstance(node, between))
    return {node for node in behind if isinstance(node, between | Contract) and node.shape[-1:] != (1,)}
