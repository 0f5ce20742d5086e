"""Splits a program into phases, each of which has one M and can be lowered. Most programs are one phase.

Kernels take each row through all of their work. So a value needs an array of its own, which an earlier phase writes,
if its rows are not those of its user, or if it is known only once all tiles are done:

- a matmul's computed right operand, such as `w.to(dtype)`;
- a sum over the rows, as a weight's gradient is;
- a reduction along a row that is too wide for one warp, such as a vocabulary's;
- a route, and a computed value whose rows it gathers;
- quantised codes and their scales, and what is dequantised for anything but a matmul;
- a transpose, a view or a concatenation that could not be removed.

The phases read and write *slots*: the program's arguments, then its outputs, then those temporary arrays.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

from gemmweave.errors import ProgramError
from gemmweave.ir.dtypes import BF16, FP16, FP32, INT32, INTEGERS, UINT8
from gemmweave.ir.graph import Graph, Output
from gemmweave.ir.nodes import (
    LOGSUMEXP,
    Apply,
    Cast,
    Contract,
    Load,
    Node,
    OuterSum,
    Over,
    Reduce,
    Transpose,
    ancestors,
    transposed,
)
from gemmweave.ir.routing import LOOKING_UP, Dispatch, Grouped, GroupMatrix, GroupOuterSum, Routed
from gemmweave.ir.scaling import Quantized, Rescaled, codes_and_scales
from gemmweave.ir.shapes import Dim
from gemmweave.ir.shaping import Concat, Merge, Viewed
from gemmweave.transforms.arguments import array_at
from gemmweave.transforms.chunks import Chunks, Loop, axis_in_array, is_read_in_place, loop_from, probabilities_among
from gemmweave.transforms.concat import without_concat
from gemmweave.transforms.lower import is_tiled, peeled
from gemmweave.transforms.marks import unmarked
from gemmweave.transforms.rewrite import rewrite, rewrite_nodes
from gemmweave.transforms.routing import into_tables, quantized_first
from gemmweave.transforms.sizes import EqualSizes
from gemmweave.transforms.views import settled, without_view


class Phase(NamedTuple):
    graph: Graph  # its arguments are numbered by their slots
    targets: tuple[int, ...]  # the slot of each of its outputs
    chunks: Chunks | None = None  # if it can run over a part of a vocabulary at a time


def phases_of(
    graph: Graph, argument_count: int, is_gradient: bool = False, is_chunk: bool = False
) -> tuple[Phase, ...]:
    """In a gradient's graph no run-time size is 1, so sizes that meet are equal. Its results often differ in rows."""
    graph = rewrite(graph, unmarked)
    may_chunk = is_gradient and not is_chunk and not any(isinstance(node, Grouped) for node in graph.nodes)
    probabilities = probabilities_among(graph.nodes) if may_chunk else []
    jobs = _Jobs(graph, argument_count, is_gradient, probabilities)
    slots = jobs.returned
    is_alone = any(isinstance(peeled(each).value, Rescaled) for each in jobs.outputs.values())
    has_one_m = len(jobs.outputs) == len(slots) and not (is_gradient or is_alone or _may_differ_in_rows(graph))
    batches = [list(slots)] if has_one_m else jobs.scheduled()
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


class _Jobs:
    """What to write to each slot: a value that needs nothing but arguments and other slots."""

    def __init__(self, graph: Graph, argument_count: int, is_gradient: bool, probabilities: Sequence[Node]) -> None:
        self._equal = EqualSizes(graph.nodes) if is_gradient else None
        self._loads: dict[Node, Load] = {}  # of the values that have a temporary array
        self._slots: dict[Node, int] = {}  # in a gradient's graph, of the values that are written anyway
        self.returned = range(argument_count, argument_count + len(graph.outputs))
        self.outputs: dict[int, Output] = {}
        self.chunks: dict[int, Chunks] = {}  # of the slots that a loop writes
        self._waiting = list(enumerate(graph.outputs, argument_count))
        for each in probabilities:
            if loop := loop_from(each, [output.value for _, output in self._waiting]):
                self._set_apart(loop)
        while self._waiting:
            slot, output = self._waiting.pop()
            self.outputs[slot] = self._prepared(slot, output)

    def _set_apart(self, loop: Loop) -> None:
        """Makes a job of each of the loop's results, on arrays alone. The other jobs then read those."""
        given, axes = dict[Node, Node](), dict[int, int]()
        for operand, axis in loop.operands.items():
            load = given[operand] = operand if is_read_in_place(operand, axis) else self._temporary(operand, ())
            assert isinstance(load, Load)
            axes |= {load.argument.index: axis_in_array(load, axis)} if axis else {}
        inside, chunks = rewrite_nodes(loop.results, without_view, given), Chunks(loop.classes, axes)
        for result, axis in loop.results.items():
            # A sum must stay fp32 until its last chunk. Any other result may go straight into what is returned.
            uses = [job for job in self._waiting if result in ancestors([job[1].value])]
            if not (axis and len(uses) == 1 and _only_rounds(uses[0][1], result)):
                self._temporary(result, ())
                uses = self._waiting[-1:]
            slot, output = uses[0]
            self._waiting.remove(uses[0])
            self.outputs[slot], self.chunks[slot] = replace(output, value=inside[result]), chunks
            axes |= {slot: axis % len(result.shape)} if axis else {}
        arrays = {each: self._loads[each] for each in loop.results if each in self._loads}
        new = rewrite_nodes((output.value for _, output in self._waiting), given=arrays)
        self._waiting = [(slot, replace(output, value=new[output.value])) for slot, output in self._waiting]

    def _prepared(self, slot: int, output: Output) -> Output:
        given: dict[Node, Node] = {}
        while True:
            output = replace(output, value=settled(rewrite_nodes([output.value], _simplified, given)[output.value]))
            value, needed = output.value, list(_needing_arrays(output))
            if self._equal and output.dtype is value.dtype:
                self._slots.setdefault(value, slot)
            if isinstance(value, Merge) and value.value in self._slots and _is_whole(value.value):
                needed = [value.value]  # a copy of a row's sum costs less than a second sum
            given = {each: self._temporary(each, self.outputs) for each in needed}
            if not given:
                return output

    def _temporary(self, value: Node, written: Collection[int]) -> Load:
        """In a gradient's graph an output serves, such as a weight that is saved, if it is among the `written`."""
        if value not in self._loads:
            slot, name = self._slots.get(value), f"temporary{len(self._loads)}"
            if slot is None or slot not in written:
                slot = self.returned.stop + len(self._loads)
                self._waiting.append((slot, Output(value, value.dtype, name=name)))
            self._loads[value] = array_at(slot, name, value.dtype, value.shape)
            if self._equal:
                self._equal.tie(self._loads[value].shape, value.shape)
        return self._loads[value]

    def scheduled(self) -> list[list[int]]:
        """The slots that each phase writes. What a phase has multiplied is handed on, and never multiplied again."""
        phases: list[list[int]] = []
        left = dict.fromkeys(sorted(self.outputs))
        while left:
            ready = [
                slot for slot in left if not any(each.argument.index in left for each in self._graph([slot]).loads)
            ]
            groups = self._grouped(ready)
            # Outputs and light work wait as long as they can, since a later phase may have their rows too.
            groups.sort(key=lambda each: (set(each) <= set(self.returned), not self._graph(each).matmuls))
            group = next((each for each in groups if not self._is_early(each, set(left) - set(ready))), groups[0])
            left = {slot: None for slot in left if slot not in group}
            self._hand_on(group, list(left))
            phases.append(group)
        return phases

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
        return Graph("", tuple(self.outputs[slot] for slot in slots))

    def _grouped(self, slots: Sequence[int]) -> list[list[int]]:
        groups: list[list[int]] = []
        for slot in slots:
            joined = [group for group in groups if any(self._go_together(slot, other) for other in group)]
            groups = [group for group in groups if group not in joined]
            groups.append(sorted([slot, *(other for group in joined for other in group)]))
        return sorted(groups)

    def _go_together(self, *slots: int) -> bool:
        """Whether two jobs are sure to have the same rows, and gain by one phase."""
        if not self.chunks.keys().isdisjoint(slots):
            return self.chunks.get(slots[0]) is self.chunks.get(slots[1])
        first, second = (peeled(self.outputs[slot]).source for slot in slots)
        if isinstance(first, Concat | Rescaled) or isinstance(second, Concat | Rescaled):
            return False
        if isinstance(first, Routed) or isinstance(second, Routed):
            return isinstance(first, Routed) and isinstance(second, Routed) and first.sibling(second.part) is second
        mine, theirs = (set(self._graph([slot]).matmuls) for slot in slots)
        if self._equal and not self._equal.holds(*(peeled(self.outputs[slot]).leading for slot in slots)):
            return False
        if mine & theirs:
            return True
        if bool(mine) != bool(theirs) and not set(slots) <= set(self.returned):
            return False
        reductions = [each for slot in slots if isinstance(each := peeled(self.outputs[slot]).value, Reduce)]
        if len({each.over for each in reductions}) > 1 and any(
            each.over is Over.COLS and is_tiled(each) for each in reductions
        ):
            return False  # beside a sum over its rows, a vocabulary's reduction could not run in rounds
        if self._equal:
            return True
        return len(first.shape) == len(second.shape) and all(
            a == b or (isinstance(a, Dim) and isinstance(b, Dim) and (a.axes <= b.axes or b.axes <= a.axes))
            for a, b in zip(first.shape[:-1], second.shape[:-1], strict=True)
        )

    def _hand_on(self, group: list[int], later: Sequence[int]) -> None:
        if group[0] in self.chunks:
            return
        multiplied: set[Node] = set()
        nodes = self._graph(group).nodes
        again = logits_among(nodes) if self._equal else set()
        for node in (each for each in nodes if each not in again):
            if isinstance(node, Contract) or multiplied.intersection(node.inputs):
                multiplied.add(node)
        multiplied -= {node for node in multiplied if node.dtype is UINT8}
        for slot in (each for each in later if each not in self.chunks):
            output = self.outputs[slot]
            shared = [node for node in ancestors([output.value], multiplied.__contains__) if node in multiplied]
            given = {each: self._temporary(each, group) for each in shared}
            self.outputs[slot] = replace(output, value=rewrite_nodes([output.value], _simplified, given)[output.value])
        while self._waiting:
            slot, self.outputs[slot] = self._waiting.pop()
            group.append(slot)


def logits_among(nodes: Sequence[Node]) -> set[Node]:
    """The values between a matmul and the logsumexp of its wide rows. They are too large to keep, so are made again."""
    sums = (node for node in nodes if isinstance(node, Reduce) and node.monoid is LOGSUMEXP and is_tiled(node))
    between = Apply | Cast | Merge | Viewed
    behind = ancestors((each.value for each in sums), stop=lambda node: not isinstance(node, between))
    return {node for node in behind if isinstance(node, between | Contract) and node.shape[-1:] != (1,)}


def _only_rounds(output: Output, value: Node) -> bool:
    stored = peeled(output)
    return stored.value is value and not stored.transposed and stored.merged is None


def _simplified(node: Node) -> Node | None:
    return without_view(node) or without_concat(node) or into_tables(node) or quantized_first(node)


def _needing_arrays(output: Output) -> Iterator[Node]:
    """The values nearest to the output that one kernel cannot hand to the next within a phase."""
    stored = peeled(output)
    root = stored.value
    if isinstance(root, Concat):
        yield from (part for part in root.operands if not isinstance(part, Load))
        return
    types = (FP32,) if stored.over is Over.ALL else (FP32, FP16, BF16, *INTEGERS)  # that a reduction is stored in
    is_stored = stored.over and not stored.transposed and stored.dtype in types
    if isinstance(root, Routed):
        is_stored = stored.dtype is INT32 and not stored.transposed and stored.merged is None
    if isinstance(root, Quantized | Rescaled):
        is_stored = isinstance(root, Rescaled) or stored.dtype is root.dtype
        is_stored = is_stored and stored.dtype is not UINT8
    arrays: set[Node] = set()  # that a kernel reads from memory, and at other rows than its own

    def from_memory(nodes: Sequence[Node]) -> None:
        arrays.update(each for each in nodes if each.shape and not isinstance(each, Load | Transpose | Viewed))

    def inputs_of(node: Node) -> Sequence[Node]:
        if isinstance(node, Contract):
            lefts, rights = codes_and_scales(node.factors[0]), codes_and_scales(transposed(node.factors[1]))
            if len(lefts) > 1 or len(rights) > 1:
                from_memory([each for each in lefts if not isinstance(each, Dispatch)])
            from_memory([each for each in rights if not isinstance(each, GroupMatrix)])
            return *lefts, *rights
        if isinstance(node, (*LOOKING_UP, Rescaled)):
            from_memory(node.inputs)
        elif isinstance(node, GroupOuterSum):
            from_memory([node.ends])
        return node.inputs

    def ends_here(node: Node) -> bool:
        return node in arrays or _is_whole(node) or isinstance(node, Viewed | Transpose)

    for node in ancestors(inputs_of(root) if is_stored else [root], ends_here, inputs_of):
        if isinstance(node, Cast) and node.dtype is UINT8:
            raise ProgramError("packbits can only be returned, but here it goes on into another operation")
        if isinstance(node, Viewed | Transpose):
            yield node.value
        elif ends_here(node):
            yield node


def _is_whole(node: Node) -> bool:
    """Whether only a store can finish the value."""
    if isinstance(node, Reduce):
        return node.over is not Over.COLS or is_tiled(node)
    return isinstance(node, Merge | Concat | OuterSum | Routed | Quantized | Rescaled)
