"""The values of a program that need an array of their own.

Kernels take each row through all of their work. So a value needs a temporary array, which an earlier phase writes,
if its rows are not those of its user, or if it is known only once all tiles are done:

- a matmul's computed right operand, such as `w.to(dtype)`;
- a sum over the rows, as a weight's gradient is;
- a reduction along a row that is too wide for one warp, such as a vocabulary's;
- a route, and a computed value whose rows it gathers;
- quantised codes and their scales, and what is dequantised for anything but a matmul;
- a transpose, a view or a concatenation that could not be removed.

A *slot* is the number of an array: the program's arguments come first, then its outputs, then those temporaries.
A *job* is what to write to one slot. phases.py puts the jobs in order.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from gemmweave.errors import ProgramError, UnsupportedError
from gemmweave.ir.dtypes import BF16, FP16, FP32, INT32, INTEGERS, UINT8
from gemmweave.ir.graph import Graph, Output
from gemmweave.ir.nodes import (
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
from gemmweave.ir.routing import LOOKING_UP, Dispatch, GroupMatrix, GroupOuterSum, Routed
from gemmweave.ir.scaling import Quantized, Rescaled, codes_and_scales
from gemmweave.ir.shaping import Concat, Merge, Viewed
from gemmweave.transforms.arguments import array_at
from gemmweave.transforms.chunks import Chunks, Loop, axis_in_array, is_read_in_place, loop_from
from gemmweave.transforms.concat import without_concat
from gemmweave.transforms.lower import is_tiled, peeled
from gemmweave.transforms.rewrite import rewrite_nodes
from gemmweave.transforms.routing import into_tables, quantized_first
from gemmweave.transforms.sizes import EqualSizes
from gemmweave.transforms.views import settled, without_view

MOST_TEMPORARIES = 256  # most take a phase, and the time to order those grows with the square of their number


class Jobs:
    """What to write to each slot: a value that needs nothing but arguments and other slots."""

    def __init__(self, graph: Graph, argument_count: int, is_gradient: bool, probabilities: Sequence[Node]) -> None:
        self._name = graph.name
        self.equal = EqualSizes(graph.nodes) if is_gradient else None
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
            if self.equal and output.dtype is value.dtype:
                self._slots.setdefault(value, slot)
            if isinstance(value, Merge) and value.value in self._slots and _is_whole(value.value):
                needed = [value.value]  # a copy of a row's sum costs less than a second sum
            given = {each: self._temporary(each, self.outputs) for each in needed}
            if not given:
                return output

    def _temporary(self, value: Node, written: Collection[int]) -> Load:
        """The Load of an array that holds the value, for which it queues a job.

        In a gradient's graph, one of the `written` slots may hold the value already, as a saved weight's does.
        """
        if value not in self._loads:
            if len(self._loads) == MOST_TEMPORARIES:
                raise UnsupportedError(
                    f"{self._name} needs more than {MOST_TEMPORARIES} temporary arrays, as for computed weights or "
                    "sums over the rows; fuse a few of its layers at a time"
                )
            slot, name = self._slots.get(value), f"temporary{len(self._loads)}"
            if slot is None or slot not in written:
                slot = self.returned.stop + len(self._loads)
                self._waiting.append((slot, Output(value, value.dtype, name=name)))
            self._loads[value] = array_at(slot, name, value.dtype, value.shape)
            if self.equal:
                self.equal.tie(self._loads[value].shape, value.shape)
        return self._loads[value]

    def hand_on(self, values: Collection[Node], writers: list[int], readers: Sequence[int]) -> list[int]:
        """Makes the readers take these values from arrays. Returns the new jobs, which must run with the writers."""
        roots = [self.outputs[slot].value for slot in readers]
        shared = (node for node in ancestors(roots, stop=values.__contains__) if node in values)
        new = rewrite_nodes(roots, _simplified, given={each: self._temporary(each, writers) for each in shared})
        for slot, value in zip(readers, roots, strict=True):
            if new[value] is not value:
                self.outputs[slot] = replace(self.outputs[slot], value=new[value])
        added, self._waiting = dict(reversed(self._waiting)), []
        self.outputs |= added
        return list(added)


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
