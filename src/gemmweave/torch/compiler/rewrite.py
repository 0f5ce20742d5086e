"""Puts a call of a fused function in the place of each run that gains by it."""

import operator
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols, statically_known_true

import gemmweave as gw
from gemmweave.torch.compiler import gain
from gemmweave.torch.compiler.actions import Kind, nodes_between, title_of
from gemmweave.torch.compiler.axes import Order, Rows, natural
from gemmweave.torch.compiler.effects import (
    checkpointed,
    example,
    has_effects,
    matmul_count,
    observe,
    storages,
    written,
)
from gemmweave.torch.compiler.program import Compilation, Input, Program
from gemmweave.torch.compiler.readers import remove_idle_dropouts
from gemmweave.torch.compiler.runs import Run, Search
from gemmweave.torch.operator import CALL


class Outcome(NamedTuple):
    """What became of some matmuls. A node that stands for several is there as many times."""

    matmuls: Sequence[Node]
    passes: Sequence[gw.Compiled] = ()  # the forward one, and in training the backward one
    reason: str = ""  # why they stay with PyTorch


def fuse_runs(module: Any, options: Mapping[str, Any]) -> list[Outcome]:
    modules = _with_checkpoints(module)
    for each in modules:
        remove_idle_dropouts(each.graph)
    try:
        observe(module)
    except Exception as error:  # the graph may hold any code, and Inductor may still compile it
        for each in modules:
            each.recompile()
        reason = f"PyTorch could not say what the graph changes: {error}"
        return [_left(node, reason) for node in module.graph.nodes if matmul_count(node)]
    return [outcome for each in modules for outcome in _rewrite_graph(each, dict(options))]


def _with_checkpoints(module: Any) -> list[Any]:
    bodies = (body for node in module.graph.nodes for body in checkpointed(node))
    return list(dict.fromkeys([module, *(each for body in bodies for each in _with_checkpoints(body))]))


def _left(node: Node, reason: str) -> Outcome:
    return Outcome([node] * max(matmul_count(node), 1), reason=reason)


def _rewrite_graph(module: Any, options: dict[str, Any]) -> list[Outcome]:
    graph, places = module.graph, {node: place for place, node in enumerate(module.graph.nodes)}
    programs, reasons = _choose(list(places), options)
    outcomes = [_left(node, reason) for node, reason in reasons.items()]
    replaced: dict[Node, Node] = {}
    members: set[Node] = set()
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # NVRTC lets go of the GIL
        compiling = [[pool.submit(_compiled, each, program.device) for each in program.passes] for program in programs]
    for program, futures in zip(programs, compiling, strict=True):
        try:
            passes = [each.result() for each in futures]
            replaced |= _replace(graph, program, replaced)
            members.update(program.run.actions)
            outcomes.append(Outcome(program.run.matmuls, passes))
        except gw.Error as error:
            outcomes.append(Outcome(program.run.matmuls, reason=str(error)))
    _remove_unused(graph, members)
    graph.lint()
    module.recompile()
    return sorted(outcomes, key=lambda each: places[each.matmuls[0]])


def _compiled(compilation: Compilation, device: Any) -> Any:
    with torch.cuda.device(device.index if device.type == "cuda" else -1):  # a new thread starts on the first GPU
        return compilation.function.compile(*compilation.specs)


def _choose(nodes: Sequence[Node], options: dict[str, Any]) -> tuple[list[Program], dict[Node, str]]:
    """The runs to fuse, and why each other matmul stays. A run that fails is tried again without its costly actions."""
    left_out: set[Node] = set()
    failures: dict[Node, str] = {}
    while True:
        search = Search(nodes, _device_type(options), left_out)
        programs, more = [], search.wasteful()
        for run in () if more else search.runs():
            try:
                programs.append(_worthy_program(run, options))
            except gw.Error as error:
                failures |= dict.fromkeys(run.matmuls, str(error))
                more |= run.costly
        if not more:
            fused = {node for each in programs for node in each.run.matmuls}
            return programs, {node: reason for node, reason in (search.reasons | failures).items() if node not in fused}
        left_out |= more


def _device_type(options: Mapping[str, Any]) -> str:
    return "cpu" if options.get("device") == "emulator" else "cuda"


def _worthy_program(run: Run, options: dict[str, Any]) -> Program:
    program = Program(run, options)
    saved, node = set().union(*map(storages, program.saved)), next(iter(run.actions))
    while saved and (node := node.next).op != "output":
        if node not in run.actions and written(node) & saved:
            raise gw.UnsupportedError(f"{title_of(node)} later changes in place what its backward pass would read")
    if (ratio := gain.relative_time(program, options)) > gain.WORTHWHILE:
        others = (node for node, action in run.actions.items() if action.kind is not Kind.MATMUL and not action.is_view)
        names = ", ".join(dict.fromkeys(map(title_of, others)))
        how = f"fused with {names}" if names else "in gemmweave's kernels"
        raise gw.UnsupportedError(f"{how}, it is expected to take {ratio:.2f} times as long")
    return program


def _replace(graph: Any, program: Program, replaced: Mapping[Node, Node]) -> dict[Node, Node]:
    """Puts the operator's call behind the run's last action. Returns the node that stands for each output."""
    run = program.run
    first, last = min(run.actions), max(run.actions)  # replacing other runs may have moved some
    sources = {each: replaced.get(each.node, each.node) for each in program.inputs if not each.kept}
    orders = {
        node: natural(node) if run.actions[node].kind is Kind.REDUCTION else run.orders[node] for node in run.outputs
    }
    shapes = [_shape(node, order, list(sources.values())) for node, order in orders.items()]
    marker, results = last.next, {}
    with graph.inserting_before(marker):
        arrays = _arrays(graph, program.inputs, sources, program.device)
        call = graph.call_function(CALL, (program.text, [arrays[slot] for slot in program.stored.arrays], []))
        for index, ((node, order), shape) in enumerate(zip(orders.items(), shapes, strict=True)):
            sizes = [graph.call_method("size", size) if isinstance(size, tuple) else size for size in shape]
            result = graph.call_method("view", (graph.call_function(operator.getitem, (call, index)), sizes))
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


def _arrays(graph: Any, inputs: Sequence[Input], sources: Mapping[Input, Node], device: Any) -> list[Node]:
    """Each input in the shape that the program takes. Some give the others their sizes, and so are made first."""
    by_batch = (each for each in sources if each.rows is Rows.BY_BATCH)
    arrays = {each: _array(graph, each, sources[each], (-1, 1), device) for each in by_batch}
    leading = (*(graph.call_method("size", (each, 0)) for each in list(arrays.values())[:1]), -1)
    for each, node in sources.items():
        if each not in arrays:
            arrays[each] = _array(graph, each, node, leading if each.rows is Rows.ALL else (), device)
    whole = next(array for each, array in arrays.items() if each.rows is Rows.ALL)
    for each in inputs:
        if each.kept:  # PyTorch's own dropout draws the mask, so its generator and checkpoints work as ever
            sizes = [*(graph.call_method("size", (whole, axis)) for axis in range(len(leading))), *each.shape]
            ones = graph.call_method("new_ones", (whole, sizes), {"dtype": example(each.node).dtype})
            kept = graph.call_function(torch.nn.functional.dropout, (ones, each.kept.probability))
            arrays[each] = graph.call_method("bool", (kept,))
    return [arrays[each] for each in inputs]


def _array(graph: Any, given: Input, node: Node, leading: Sequence[Any], device: Any) -> Node:
    tensor, order = example(given.node), given.order
    if tensor is None:  # as in operator.as_tensor
        one = graph.call_function(torch.ones, ((),), {"dtype": given.dtype, "device": device})
        return graph.call_function(operator.mul, (one, node))
    if tensor.dtype != given.dtype:
        node = graph.call_method("to", (node, given.dtype))
    if order is None:
        return graph.call_method("flatten", (node, 1)) if tensor.ndim > max(len(given.shape), 2) else node
    if leading and order != tuple(sorted(order)):
        padded = graph.call_function(operator.getitem, (node, (*[None] * (len(order) - tensor.ndim), ...)))
        node = graph.call_method("permute", (padded, order))
    node = graph.call_method("reshape", (node, (*leading, *given.shape)))
    return node if given.keeps_strides else graph.call_method("contiguous", (node,))


def _shape(node: Node, order: Order, sources: list[Node]) -> list[Any]:
    """The node's shape, in this order. A symbolic size becomes a graph input, a source and its axis, or else -1."""
    inputs = ((each, each.meta.get("example_value")) for each in node.graph.find_nodes(op="placeholder"))
    known: list[tuple[Any, Any]] = [(each, size) for each, size in inputs if isinstance(size, torch.SymInt)]
    tensors = [each for each in sources if example(each) is not None]
    known += [((source, axis), size) for source in tensors for axis, size in enumerate(example(source).shape)]

    def find(size: Any) -> Any:
        equal = (place for place, other in known if statically_known_true(other == size))
        return next(equal, -1) if has_free_symbols(size) else int(size)

    sizes = [find(example(node).shape[axis]) for axis in order]
    if sizes.count(-1) > 1:
        raise gw.UnsupportedError("its result has several dynamic sizes that none of its inputs has")
    return sizes


def _remove_unused(graph: Any, replaced: set[Node]) -> None:
    """Erases these nodes, the dead code that still reads them, and what only they needed. Other effects stay."""
    dead = set(replaced)
    for node in graph.nodes:
        if not dead.isdisjoint(node.all_input_nodes):
            dead.add(node)
    doomed = sorted(dead)
    erased = set()
    while doomed:
        node = doomed.pop()
        needed = node.users or node.op in ("placeholder", "output") or (has_effects(node) and node not in replaced)
        if node not in erased and not needed:
            doomed += node.all_input_nodes
            node.graph.erase_node(node)
            erased.add(node)
