"""Finds the runs of a graph: connected steps that follow from matmuls, and can be one fused function.

A run sees each of its tensors as a matrix: the channels are its columns, and all other axes make its rows.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gemmweave.torch.steps import MATMUL_TYPES, TYPES, Kind, Step, example, is_in_place, name_of, read_step

Order = tuple[int, ...]  # of a tensor's axes: the rows' from the outermost on, and then the channels
VIEWS = (Kind.PERMUTE, Kind.RESHAPE)


@dataclass
class Run:
    steps: dict[Node, Step]  # in the graph's order
    orders: Mapping[Node, Order]
    outputs: list[Node]


class Search:
    def __init__(self, nodes: Iterable[Node], device_type: str) -> None:
        self.nodes, self._device_type = list(nodes), device_type
        self.reasons: dict[Node, str] = {}  # why a matmul stays with PyTorch
        self._steps: dict[Node, Step] = {}
        self._orders: dict[Node, Order] = {}
        # Steps join only at the same depth, which counts the times that a path has left a run. So nothing that a run
        # needs can depend on it. Nor do they join across a node with an effect, as a run computes all at its end.
        self._depths: dict[Node, int] = {}
        self._floor = 0
        for node in self.nodes:
            self._visit(node)
        while self._drop_idle_steps():
            pass
        for node in [each for each in self._steps if self._steps[each].kind is Kind.MATMUL]:
            self._take_norm_before(node)

    def runs(self) -> list[Run]:
        groups = {node: [node] for node in self._steps}
        for node in self._steps:
            for joined in (each for each in self._joined(node) if groups[each] is not groups[node]):
                merged = groups[joined] + groups[node]
                groups |= dict.fromkeys(merged, merged)
        outputs, places = self._outputs(), {node: place for place, node in enumerate(self.nodes)}
        ordered = sorted(
            (sorted(each, key=places.__getitem__) for each in {id(g): g for g in groups.values()}.values()),
            key=lambda each: places[each[-1]],
        )
        return [
            Run({node: self._steps[node] for node in group}, self._orders, [node for node in group if node in outputs])
            for group in ordered
        ]

    def _visit(self, node: Node) -> None:
        step = read_step(node)
        if step and self._join(node, step):
            return
        self._depths[node] = self._depth_after(node.all_input_nodes)
        if is_in_place(node) or _has_other_effects(node):
            self._floor = self._depths[node] = max(self._depths.values()) + 1

    def _depth_after(self, outside: Iterable[Node], inside: Iterable[Node] = ()) -> int:
        leaving = (self._depths[each] + (each in self._steps) for each in outside)
        return max([self._floor, *leaving, *(self._depths[each] for each in inside)])

    def _join(self, node: Node, step: Step) -> bool:
        if obstacle := self._obstacle(node, step):
            if step.kind is Kind.MATMUL:
                self.reasons[node] = obstacle
            return False
        flowing = step.nodes if step.kind is Kind.ELEMENTWISE else step.nodes[:1]
        inside = [each for each in flowing if each in self._steps and self._order(node, step, each)]
        depth = self._depth_after((each for each in step.nodes if each not in inside), inside)
        inside = [each for each in inside if self._depths[each] == depth]
        order = self._order(node, step, inside[0]) if inside else _natural(node) if step.kind is Kind.MATMUL else None
        if not order or any(self._order(node, step, each) != order for each in inside):
            return False
        if step.in_place and not (step.nodes[0] in inside and self._is_private(step.nodes[0])):
            return False
        others = (each for each in step.nodes if each not in inside and step.kind is Kind.ELEMENTWISE)
        packed = step.kind is Kind.MATMUL or example(node).permute(order).is_contiguous()  # as a run's results are
        if not packed or not all(_spreads(each, node, order) for each in others):
            return False
        self._steps[node], self._orders[node], self._depths[node] = step, order, depth
        return True

    def _obstacle(self, node: Node, step: Step) -> str | None:
        result, operands = example(node), list(map(example, step.nodes))
        if result.requires_grad:
            return "it needs a gradient; compile and call the model under torch.no_grad()"
        if any(each.device != result.device for each in operands) or result.device.type != self._device_type:
            return f"it is on {result.device}, and fused functions run on {self._device_type}"
        if any(type(each).__name__ != "FakeTensor" or each.layout is not torch.strided for each in (result, *operands)):
            return "it has a sparse tensor, or one of a subclass"
        allowed = MATMUL_TYPES if step.kind is Kind.MATMUL else TYPES
        if result.dtype not in allowed or any(each.dtype not in TYPES for each in operands):
            return f"it is computed in {result.dtype}; use float16 or bfloat16, or autocast"
        if step.kind is Kind.MATMUL and (operands[1].ndim != 2 or any(each.ndim > 1 for each in operands[2:])):
            return "its right operand is not one matrix, or its bias not one vector"
        return None

    def _order(self, node: Node, step: Step, operand: Node) -> Order | None:
        """The node's, if it can follow this operand in a run."""
        order, before, after = self._orders[operand], example(operand).shape, example(node).shape
        if step.kind is Kind.PERMUTE:
            return tuple(map(step.operands[1].index, order))
        if step.kind in (Kind.MATMUL, Kind.NORM):
            return order if order == _natural(operand) else None
        if (_same(before, after) and example(operand).dtype == example(node).dtype) or step.kind is not Kind.RESHAPE:
            return order if _same(before, after) else None
        keeps_channels = order == _natural(operand) and _same(before[-1:], after[-1:])
        return _natural(node) if keeps_channels and example(operand).dtype == example(node).dtype else None

    def _is_private(self, node: Node) -> bool:
        """Whether only its one user can see it change."""
        step = self._steps[node]
        aliased = step.kind in (*VIEWS, Kind.CAST) or step.in_place
        return len(node.users) == 1 and (not aliased or self._is_private(step.nodes[0]))

    def _joined(self, node: Node) -> list[Node]:
        return [
            each for each in self._steps[node].nodes if each in self._steps and self._depths[each] == self._depths[node]
        ]

    def _outputs(self) -> set[Node]:
        """The steps that something outside their run needs. A view is made again outside, so that it still is one."""
        outputs, inner = set(), set()
        wanted = {node for node in self.nodes if node.op == "output" or (not node.users and node not in self._steps)}
        for node in reversed(self.nodes):
            step = self._steps.get(node)
            if node in wanted and (not step or step.kind in VIEWS):
                wanted.update(node.all_input_nodes)
            elif node in wanted:
                outputs.add(node)
            if step and (node in outputs or node in inner):
                inner.update(self._joined(node))
                wanted.update(set(step.nodes) - set(self._joined(node)))
        self._used = outputs | inner
        return outputs

    def _drop_idle_steps(self) -> bool:
        """Those at a run's end that gain nothing by it. Returns whether there were any."""
        outputs, readers = self._outputs(), dict[Node, list[Node]]()
        for node in (each for each in self._steps if each in self._used):
            for each in self._joined(node):
                readers.setdefault(each, []).append(node)

        def is_idle(node: Node) -> bool:
            step, joined = self._steps[node], self._joined(node)
            if node not in self._used:
                return True
            if node in readers:
                return False
            shared = not joined or any(each in outputs or len(readers[each]) > 1 for each in self._sources(joined[0]))
            if step.kind is Kind.MATMUL and shared:
                self.reasons[node] = "there is nothing to fuse with it, so cuBLAS is as fast"
            return (
                shared
                if step.kind in (Kind.MATMUL, Kind.NORM)
                else step.kind is Kind.CAST or self._scales_a_norm(node, outputs)
            )

        idle = [node for node in self._steps if is_idle(node)]
        for node in idle:
            del self._steps[node]
        return bool(idle)

    def _sources(self, node: Node) -> list[Node]:
        """The node, and those of which it is only another form."""
        is_form = self._steps[node].kind in (*VIEWS, Kind.CAST)
        return [node, *(self._sources(self._joined(node)[0]) if is_form else ())]

    def _scales_a_norm(self, node: Node, outputs: set[Node]) -> bool:
        """Of a value that is written out anyway."""
        joined = self._joined(node)
        norm = self._sources(joined[0])[-1] if len(joined) == 1 and self._steps[node].kind is Kind.ELEMENTWISE else None
        if norm is None or self._steps[norm].kind is not Kind.NORM or name_of(node) != "mul":
            return False
        return any(each in outputs for each in self._sources(self._joined(norm)[0]))

    def _take_norm_before(self, matmul: Node) -> None:
        """With the scaling, casts and reshapes after it, if nothing but this matmul's run reads them."""
        chain: dict[Node, Step] = {}
        node, depth = self._steps[matmul].nodes[0], self._depths[matmul]
        while node not in self._steps and (step := read_step(node)) and not self._obstacle(node, step):
            run = [each for each in self._steps if self._depths[each] == depth]
            readers = [each for each in node.users if each not in chain and each not in run]
            whole = [
                each
                for each in step.nodes
                if _same(example(each).shape[-1:], example(node).shape[-1:]) and example(each).ndim > 1
            ]
            plain = not step.in_place and step.kind not in (Kind.MATMUL, Kind.PERMUTE) and len(whole) == 1
            if (
                not plain
                or any(not _feeds_only(each, run) for each in readers)
                or self._crosses_an_effect(node, matmul)
            ):
                return
            if any(example(each).ndim > 1 for each in step.nodes if each is not whole[0]):
                return
            chain[node] = step
            if step.kind is Kind.NORM:
                self._steps |= chain
                self._orders |= {each: _natural(each) for each in chain}
                self._depths |= dict.fromkeys(chain, depth)
                return
            node = whole[0]

    def _crosses_an_effect(self, first: Node, last: Node) -> bool:
        between = self.nodes[self.nodes.index(first) : self.nodes.index(last)]
        return any(each not in self._steps and (is_in_place(each) or _has_other_effects(each)) for each in between)


def _feeds_only(node: Node, run: list[Node]) -> bool:
    """Whether it is a matmul whose parts all belong to the run."""
    parts = [part for whole in node.users for part in whole.users] if read_step(node) else []
    return bool(parts) and all(name_of(part) == "getitem" and part in run for part in parts)


def _has_other_effects(node: Node) -> bool:
    """Such as switching autocast or grad mode."""
    value = node.meta.get("example_value")
    return node.op.startswith("call") and (value is None or (not node.users and name_of(node) != "getitem"))


def _natural(node: Node) -> Order:
    return tuple(range(example(node).ndim))


def _same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in zip(first, second, strict=True))


def rows_of(operand: Node, user: Node, order: Order) -> list[Any]:
    """The sizes of an operand along the axes that make its user's rows."""
    shape = [1] * (example(user).ndim - example(operand).ndim) + list(example(operand).shape)
    return [shape[axis] for axis in order[:-1]]


def _spreads(operand: Node, user: Node, order: Order) -> bool:
    """Whether it has one row for all, or all rows."""
    rows = rows_of(operand, user, order)
    return _same(rows, [1] * len(rows)) or _same(rows, rows_of(user, user, order))
