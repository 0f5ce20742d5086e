"""Puts a call of a fused function in the place of each run."""

import hashlib
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

import gemmweave as gw
from gemmweave.torch.effects import example, has_effects, observe, symbol
from gemmweave.api.stored import store
from gemmweave.torch.operator import CALL, spec_of
from gemmweave.torch.runs import Order, Run, Search, has_one_row
from gemmweave.torch.steps import Kind, is_matmul, nodes_between, remove_idle_dropouts, same

_functions: dict[str, gw.Fused] = {}  # by their text, so that like layers share their kernels


class Outcome(NamedTuple):
    """What became of some matmuls."""

    matmuls: Sequence[Node]
    compiled: gw.Compiled | None = None
    reason: str = ""  # why they stay with PyTorch


class Value(NamedTuple):
    """An earlier result of a program. Its arguments come first."""

    place: int


class Input(NamedTuple):
    """A tensor or a number from outside a run, and the matrix that the run takes it as."""

    node: Node
    shape: tuple[int, ...]  # with -1 for the run's rows
    dtype: Any
    order: Order | None = None  # of the axes, once it has as many as its user


def rewrite(module: Any, options: Mapping[str, Any]) -> list[Outcome]:
    graph = module.graph
    if not any(map(is_matmul, graph.nodes)):
        return []
    remove_idle_dropouts(graph)
    try:
        observe(module)
    except Exception as error:  # the graph may hold any code, and Inductor may still compile it
        module.recompile()
        reason = f"PyTorch could not say what the graph changes: {error}"
        return [Outcome([node], reason=reason) for node in graph.nodes if is_matmul(node)]
    search = Search(graph.nodes, "cpu" if options.get("device") == "emulator" else "cuda")
    outcomes = [Outcome([node], reason=reason) for node, reason in search.reasons.items()]
    replaced: dict[Node, Node] = {}
    members: set[Node] = set()
    for run in search.runs():
        matmuls = [node for node, step in run.steps.items() if step.kind is Kind.MATMUL]
        try:
            program = _Program(run)
            function, specs = program.function(options), program.specs()
            compiled = function.compile(*specs)
            name = store(function, function._traces.find(specs))
            replaced |= _replace(graph, run, program, name, replaced)
            members.update(run.steps)
            outcomes.append(Outcome(matmuls, compiled))
        except gw.Error as error:
            outcomes.append(Outcome(matmuls, reason=str(error)))
    _remove_unused(list(replaced), members)
    graph.lint()
    module.recompile()
    return sorted(outcomes, key=lambda each: search.nodes.index(each.matmuls[0]))


class _Program:
    """A run as lines that refer to nothing in PyTorch's graph."""

    def __init__(self, run: Run) -> None:
        self._run, self._values = run, dict[Node | Input, Value]()
        self.inputs: dict[Input, Value] = {}
        self._lines: list[tuple[Callable[..., Any] | None, tuple[Any, ...]]] = []
        for node, step in run.steps.items():
            value = self._line(step.function, *(self._operand(node, each, at) for at, each in enumerate(step.operands)))
            self._values[node] = self._rounded(value, node) if self._is_rounded(node) else value
        self._results = [self._rounded(self._values[node], node) for node in run.outputs]

    def function(self, options: Mapping[str, Any]) -> gw.Fused:
        lines, results = self._lines, self._results

        def run(*x: Any) -> tuple[Any, ...]:
            values, arguments = list[Any](), iter(x)
            for function, operands in lines:
                given = (values[each.place] if isinstance(each, Value) else each for each in operands)
                values.append(function(*given) if function else next(arguments))
            return tuple(values[each.place] for each in results)

        named = [(getattr(each, "name", None) or getattr(each, "__name__", ""), rest) for each, rest in lines]
        text = repr((named, results, sorted(options.items())))
        run.__name__ = f"run_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        return _functions.get(text) or _functions.setdefault(text, gw.fuse(run, **options))

    def specs(self) -> list[gw.Spec]:
        first = next(iter(self._run.steps))
        whole = spec_of(example(first)).shape
        rows = torch.Size(whole).numel() // max(whole[self._run.orders[first][-1]], 1)
        return [gw.Spec([rows if size < 0 else size for size in each.shape], each.dtype) for each in self.inputs]

    def _line(self, function: Callable[..., Any] | None, *operands: Any) -> Value:
        if function is same:
            return Value(*operands[0])
        self._lines.append((function, operands))
        return Value(len(self._lines) - 1)

    def _rounded(self, value: Value, node: Node) -> Value:
        return self._line(_to, value, str(example(node).dtype).removeprefix("torch."))

    def _is_rounded(self, node: Node) -> bool:
        """PyTorch rounds every value. Here a written cast rounds, and so do values that may go through memory."""
        steps = self._run.steps
        readers = [step.kind for step in steps.values() if node in step.nodes]
        shared = Kind.MATMUL in readers and len(readers) > 1
        rounds = steps[node].kind is Kind.CAST or Kind.NORM in readers or shared
        return rounds and example(node).dtype is not torch.float32

    def _operand(self, user: Node, operand: Any, place: int) -> Any:
        if not isinstance(operand, Node):
            return operand
        kind, dtype = self._run.steps[user].kind, example(user).dtype
        if operand in self._run.steps and (place == 0 or kind is Kind.ELEMENTWISE):
            return self._values[operand]
        if symbol(operand) is not None:
            return self._input(Input(operand, (), torch.float32))
        tensor, order = example(operand), self._run.orders[user]
        dtype = dtype if kind is Kind.MATMUL and place < 2 else tensor.dtype  # which differ under autocast
        if kind is Kind.ELEMENTWISE:
            channels = ([1] * (len(order) - tensor.ndim) + list(tensor.shape))[order[-1]]
            rows = () if has_one_row(operand, user, order) else (-1,)
            return self._input(Input(operand, (*rows, int(channels)), dtype, order))
        if place == 0:
            return self._input(Input(operand, (-1, int(tensor.shape[-1])), dtype, tuple(range(tensor.ndim))))
        return self._input(Input(operand, tuple(map(int, tensor.shape)), dtype))

    def _input(self, given: Input) -> Value:
        return self.inputs.get(given) or self.inputs.setdefault(given, self._line(None))


def _to(x: Any, dtype: str) -> Any:
    return x.to(dtype)


def _replace(graph: Any, run: Run, program: _Program, name: str, replaced: Mapping[Node, Node]) -> dict[Node, Node]:
    """Puts the operator's call behind the run's last step. Returns the node that stands for each output."""
    members = [node for node in graph.nodes if node in run.steps]  # replacing other runs may have moved some
    first, last = members[0], members[-1]
    sources = [replaced.get(each.node, each.node) for each in program.inputs]
    shapes = [_shape(node, run.orders[node], sources) for node in run.outputs]
    marker, results, device = last.next, {}, example(last).device
    with graph.inserting_before(marker):
        arrays = [_matrix(graph, *each, device) for each in zip(program.inputs, sources, strict=True)]
        call = graph.call_function(CALL, (name, arrays, []))
        for index, (node, shape) in enumerate(zip(run.outputs, shapes, strict=True)):
            sizes = [graph.call_method("size", size) if isinstance(size, tuple) else size for size in shape]
            result = graph.call_method("view", (graph.call_function(operator.getitem, (call, index)), sizes))
            order = run.orders[node]
            if order != tuple(sorted(order)):
                result = graph.call_method("permute", (result, tuple(map(order.index, sorted(order)))))
            result.meta["example_value"], results[node] = example(node), result

    if "custom" in last.meta:  # such as the stream to run on
        for node in nodes_between(last.next, marker.prev):
            node.meta["custom"] = last.meta["custom"]

    # What reads an output before the run's end moves behind it.
    late, node = set(results), first
    while node is not last:
        node, moved = node.next, node
        if moved not in results and late.intersection(moved.all_input_nodes):
            late.add(moved)
            marker.prepend(moved)
    for node, result in results.items():
        node.replace_all_uses_with(result, lambda user: user not in results)
    return results


def _matrix(graph: Any, given: Input, node: Node, device: Any) -> Node:
    tensor, order = example(given.node), given.order
    if tensor is None:  # as in operator.as_tensor
        one = graph.call_function(torch.ones, ((),), {"dtype": given.dtype, "device": device})
        return graph.call_function(operator.mul, (one, node))
    if tensor.dtype != given.dtype:
        node = graph.call_method("to", (node, given.dtype))
    if order is None:
        return node
    if -1 in given.shape and order != tuple(sorted(order)):
        padded = graph.call_function(operator.getitem, (node, (*[None] * (len(order) - tensor.ndim), ...)))
        node = graph.call_method("permute", (padded, order))
    return graph.call_method("contiguous", (graph.call_method("reshape", (node, given.shape)),))


def _shape(node: Node, order: Order, sources: list[Node]) -> list[Any]:
    """The node's shape, in this order. A symbolic size becomes a graph input, a source and its axis, or else -1."""
    inputs = ((each, each.meta.get("example_value")) for each in node.graph.find_nodes(op="placeholder"))
    known: list[tuple[Any, Any]] = [(each, size) for each, size in inputs if isinstance(size, torch.SymInt)]
    tensors = [each for each in sources if example(each) is not None]
    known += [((source, axis), size) for source in tensors for axis, size in enumerate(example(source).shape)]

    def find(size: Any) -> Any:
        equal = (place for place, other in known if statically_known_true(other == size))
        return size if isinstance(size, int) else next(equal, -1)

    *rows, channels = (example(node).shape[axis] for axis in order)
    sizes = list(map(find, rows))
    if sizes.count(-1) > 1:
        raise gw.UnsupportedError("its result has several dynamic sizes that none of its inputs has")
    return [*sizes, int(channels)]


def _remove_unused(doomed: list[Node], replaced: set[Node]) -> None:
    """Erases these nodes, and what only they needed. Effects stay, unless a run has taken their place."""
    erased = set()
    while doomed:
        node = doomed.pop()
        needed = node.users or node.op == "placeholder" or (has_effects(node) and node not in replaced)
        if node not in erased and not needed:
            doomed += node.all_input_nodes
            node.graph.erase_node(node)
            erased.add(node)
