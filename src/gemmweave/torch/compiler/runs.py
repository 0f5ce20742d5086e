"""Finds the runs of a graph: connected actions that follow from matmuls, and can be one fused function."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, has_free_symbols

from gemmweave.torch.compiler.actions import MATMUL_TYPES, Action, Kind, name_of, nodes_between, parts_of, title_of
from gemmweave.torch.compiler.axes import Order, Rows, equal, is_packed, natural, order_after, rows_of
from gemmweave.torch.compiler.effects import example, has_effects, matmul_count, storages, writes
from gemmweave.torch.compiler.precision import is_fp32, is_on_cuda_cores
from gemmweave.torch.compiler.readers import read_action, side_by_side
from gemmweave.torch.operator import hint_of
from gemmweave.transforms.lower import WIDEST_WHOLE_ROW

TYPES = (*MATMUL_TYPES, torch.bool)

# A run is one node to autograd, so a graph that differentiates by itself could ask for what lies inside.
_DIFFERENTIATING = ("_enter_dual_level", "enter_dual_level", "grad", "backward")


class Run(NamedTuple):
    actions: dict[Node, Action]  # in the graph's order
    orders: Mapping[Node, Order]
    outputs: list[Node]

    @property
    def matmuls(self) -> list[Node]:
        return [node for node, action in self.actions.items() if action.kind is Kind.MATMUL]

    @property
    def costly(self) -> set[Node]:
        """The actions that may take a kernel or smaller tiles, so that the rest of the run may do better alone."""

        def is_costly(node: Node, action: Action) -> bool:
            if action.kind is Kind.ELEMENTWISE:
                by_batch = (rows_of(each, node, self.orders[node]) is Rows.BY_BATCH for each in action.flowing)
                return any(by_batch) or name_of(node) == "dropout"
            return action.kind in (Kind.NORM, Kind.ROWWISE, Kind.REDUCTION) and not action.is_view

        return {
            part for node, action in self.actions.items() if is_costly(node, action) for part in parts_of(node, action)
        }


class Search:
    """Grows runs forwards from each matmul, trims the last actions that gain nothing, and adds a norm before."""

    def __init__(self, nodes: Iterable[Node], device_type: str, left_out: Collection[Node]) -> None:
        self.nodes, self._device_type, self._left_out = list(nodes), device_type, left_out
        self.reasons: dict[Node, str] = {}  # why a matmul stays with PyTorch
        self._actions: dict[Node, Action] = {}
        self._orders: dict[Node, Order] = {}
        # Actions join only at the same depth, which counts the times that a path has left a run. So nothing that a run
        # needs can depend on it. Nor do they join across a node with an effect, as a run computes all at its end.
        self._depths: dict[Node, int] = {}
        self._floor = 0
        self._sharers: defaultdict[object, list[Node]] = defaultdict(list)  # the nodes so far on each storage
        self._annotations: object = None
        self._differentiates = any(getattr(each.target, "__name__", "") in _DIFFERENTIATING for each in self.nodes)
        for node in self.nodes:
            self._visit(node)
            for memory in storages(node):
                self._sharers[memory].append(node)
        while self._drop_idle_actions():
            pass
        for node in [each for each in self._actions if self._actions[each].kind is Kind.MATMUL]:
            self._take_norm_before(node)

    def runs(self) -> list[Run]:
        """The runs, in the order of their last actions."""
        outputs, _ = self._needed()
        together = connected(self._actions, lambda node: [*self._joined(node), *self._siblings(node)])
        groups = sorted(map(sorted, together), key=lambda nodes: nodes[-1])
        return [
            Run(
                {node: self._actions[node] for node in nodes}, self._orders, [node for node in nodes if node in outputs]
            )
            for nodes in groups
        ]

    def wasteful(self) -> set[Node]:
        """The actions that a run does better without, whatever its sizes.

        One kind works along rows that are written out anyway: a slice of those would even be multiplied twice. The
        other is a norm in training that is wide or ends the run, whose gradient takes several kernels of ours, and one
        of Inductor's.
        """
        (outputs, _), found, multiplied = self._needed(), set(), set()
        for node in sorted(self._actions, reverse=True):
            if node in multiplied or self._actions[node].kind is Kind.MATMUL:
                multiplied.update(self._joined(node))
        for node, action in self._actions.items():
            if action.kind in (Kind.ROWWISE, Kind.REDUCTION) and action.function is not side_by_side:
                found |= {node} if outputs.intersection(self._forms(self._joined(node)[0])) else set()
            elif action.kind is Kind.NORM and example(node).requires_grad:
                is_wide = hint_of(example(node).shape[-1]) > WIDEST_WHOLE_ROW
                found |= parts_of(node, action) if is_wide or node not in multiplied else set()
        return found

    # Growing runs forwards from their matmuls.

    def _visit(self, node: Node) -> None:
        if node.op.startswith("call") and node.meta.get("custom") != self._annotations:  # such as another stream
            self._annotations, self._floor = node.meta.get("custom"), max(self._depths.values(), default=0) + 1
        action = self._read(node)
        if action and self._join(node, action):
            return
        if matmul_count(node):
            self.reasons.setdefault(node, f"the back end does not read this form of {title_of(node)}")
        self._depths[node] = self._depth_after(node.all_input_nodes)
        if has_effects(node):
            self._floor = self._depths[node] = max(self._depths.values()) + 1

    def _read(self, node: Node) -> Action | None:
        return None if node in self._left_out else read_action(node)

    def _depth_after(self, outside: Iterable[Node], inside: Iterable[Node] = ()) -> int:
        leaving = (self._depths[each] + 1 if each in self._actions else self._depths[each] for each in outside)
        return max([self._floor, *leaving, *(self._depths[each] for each in inside)])

    def _join(self, node: Node, action: Action) -> bool:
        obstacle = _obstacle(node, action, self._device_type)
        if obstacle or self._differentiates:
            if action.kind is Kind.MATMUL:
                self.reasons[node] = obstacle or "the graph takes derivatives by itself"
            return False
        earlier = (each for each in action.flowing if each in self._actions)
        continued = (each for each in earlier if self._actions[each].kind is not Kind.REDUCTION)
        orders = {each: order_after(each, self._orders[each], node, action) for each in continued}
        inside = [each for each in orders if orders[each]]
        outside = [each for each in action.flowing if each not in inside] + action.parameters + action.numbers
        depth = self._depth_after(outside, inside)
        inside = [each for each in inside if self._depths[each] == depth]
        order = orders[inside[0]] if inside else natural(node, action.axis) if action.kind is Kind.MATMUL else None
        if not order or any(orders[each] != order for each in inside):
            return False
        if action.in_place and not (action.nodes[0] in inside and self._is_private(action.nodes[0], depth)):
            return False
        is_slice = action.kind is Kind.ROWWISE and action.is_view
        if not (is_slice or is_packed(node, natural(node) if action.kind is Kind.REDUCTION else order)):
            if action.kind is Kind.MATMUL:
                self.reasons[node] = "its channels are not last in memory; use torch.channels_last"
            return False
        if not all(rows_of(each, node, order) for each in action.flowing if each not in inside):
            return False
        self._actions[node], self._orders[node], self._depths[node] = action, order, depth
        return True

    def _is_private(self, node: Node, depth: int) -> bool:
        """Whether only the node's user can see it change: each tensor on its memory is an action with one reader."""
        sharers = (each for memory in storages(node) for each in self._sharers[memory])
        return all(each in self._actions and self._depths[each] == depth and len(each.users) == 1 for each in sharers)

    def _joined(self, node: Node) -> list[Node]:
        """The node's operands that are in its own run."""
        actions = (each for each in self._actions[node].nodes if each in self._actions)
        return [each for each in actions if self._depths[each] == self._depths[node]]

    def _siblings(self, node: Node) -> list[Node]:
        """The other matmuls on a matmul's input, as of q, k and v, if one GEMM can sum that input's gradient."""
        action = self._actions[node]
        if action.kind is not Kind.MATMUL or not all(example(each).requires_grad for each in (node, action.nodes[0])):
            return []
        users = (each for each in action.nodes[0].users if each is not node and each in self._actions)
        matmuls = (each for each in users if self._actions[each].kind is Kind.MATMUL)
        place = action.nodes[0], self._depths[node], self._orders[node]
        return [
            each for each in matmuls if (self._actions[each].nodes[0], self._depths[each], self._orders[each]) == place
        ]

    # Trimming their ends.

    def _needed(self) -> tuple[set[Node], set[Node]]:
        """The actions that are needed outside their run, and inside."""
        outputs, inner = set(), set()
        wanted = {
            node for node in self.nodes if node.op == "output" or (node not in self._actions and has_effects(node))
        }
        for node in reversed(self.nodes):
            action = self._actions.get(node)
            if node in wanted and (not action or (action.moves_data_only and not action.in_place)):
                wanted.update(node.all_input_nodes)
            elif node in wanted:
                outputs.add(node)
            if action and (node in outputs or node in inner):
                inner.update(self._joined(node))
                wanted.update(set(action.nodes) - set(self._joined(node)), action.numbers)
        return outputs, inner

    def _drop_idle_actions(self) -> bool:
        """Drops the actions at a run's end that gain nothing by being in it. Returns whether there were any."""
        outputs, inner = self._needed()
        readers = Counter(each for node in outputs | inner for each in self._joined(node))

        def is_idle(node: Node) -> bool:
            kind, joined = self._actions[node].kind, self._joined(node)
            if kind not in (Kind.MATMUL, Kind.NORM):
                is_a_copy = kind is Kind.CAST or self._actions[node].function is side_by_side
                return is_a_copy or example(node).dtype is torch.bool or self._scales_a_norm(node, outputs)
            if kind is Kind.MATMUL and (self._siblings(node) or _gains_alone(node, self._actions[node])):
                return False
            # These gain only where their operand need not be written out.
            return not joined or any(each in outputs or readers[each] > 1 for each in self._forms(joined[0]))

        idle = [node for node in self._actions if node not in inner and (node not in outputs or is_idle(node))]
        for node in idle:
            if self._actions.pop(node).kind is Kind.MATMUL:
                self.reasons[node] = _with_nothing_to_fuse(node) if node in outputs else "nothing uses its result"
        return bool(idle)

    def _forms(self, node: Node) -> list[Node]:
        """The node, and those of which it is only a view or a cast."""
        is_form = self._actions[node].kind in (Kind.PERMUTE, Kind.RESHAPE, Kind.CAST)
        return [node, *(self._forms(self._joined(node)[0]) if is_form else ())]

    def _scales_a_norm(self, node: Node, outputs: set[Node]) -> bool:
        """Whether the node only scales the norm of a value that is written out anyway."""
        joined = self._joined(node)
        if name_of(node) != "mul" or self._actions[node].kind is not Kind.ELEMENTWISE or len(joined) != 1:
            return False
        norm = self._forms(joined[0])[-1]
        return self._actions[norm].kind is Kind.NORM and not outputs.isdisjoint(self._forms(self._joined(norm)[0]))

    # Growing them backwards.

    def _take_norm_before(self, matmul: Node) -> None:
        """Adds a norm to the matmul's run, with the scaling, casts and reshapes between, if nothing else reads them."""
        chain: dict[Node, Action] = {}
        node, depth = self._actions[matmul].nodes[0], self._depths[matmul]
        while (
            node not in self._actions
            and (action := self._read(node))
            and not _obstacle(node, action, self._device_type)
        ):
            source = _row_by_row_source(node, action)
            private = all(each in chain or self._can_read(each, node, depth) for each in node.users)
            joins_another = any(each in self._actions for each in action.nodes if each is not source)
            if not source or not private or joins_another or self._crosses_an_effect(node, matmul):
                return
            chain[node] = action
            if action.kind is Kind.NORM:
                self._actions |= chain
                self._orders |= {each: natural(each) for each in chain}
                self._depths |= dict.fromkeys(chain, depth)
                return
            node = source

    def _can_read(self, reader: Node, node: Node, depth: int) -> bool:
        """Whether the reader is an action of this depth, with the node's rows."""
        action = self._actions.get(reader)
        if not action or node in action.parameters:
            return False
        return (
            self._depths[reader] == depth and order_after(node, natural(node), reader, action) == self._orders[reader]
        )

    def _crosses_an_effect(self, first: Node, last: Node) -> bool:
        between = (each for each in nodes_between(first, last) if each not in self._actions)
        return first.meta.get("custom") != last.meta.get("custom") or any(map(has_effects, between))


def _obstacle(node: Node, action: Action, device_type: str) -> str | None:
    result, operands = example(node), list(map(example, action.nodes))
    if any(each.device != result.device for each in operands) or result.device.type != device_type:
        return f"it is on {result.device}, and fused functions run on {device_type}"
    if any(type(each).__name__ != "FakeTensor" or each.layout is not torch.strided for each in (result, *operands)):
        return "it has a sparse tensor, or one of a subclass"
    if action.refusal:
        return action.refusal
    allowed = MATMUL_TYPES if action.kind is Kind.MATMUL else TYPES if action.axis is None else (*TYPES, torch.int64)
    numbers = operands[:1] if action.kind is Kind.REDUCTION or action.is_grouped else operands  # and no labels or ends
    numbers = numbers[2:] if action.is_scaled else numbers  # nor codes, which their reader has checked
    if result.dtype not in allowed or any(each.dtype not in TYPES for each in numbers):
        return f"it is computed in {result.dtype}; use float16, bfloat16 or float32"
    if action.kind is Kind.MATMUL and (obstacle := _matmul_obstacle(node, action)):
        return obstacle
    if result.requires_grad and free_unbacked_symbols(result.shape):
        return "it needs a gradient, and its number of rows depends on data"
    return None


def _matmul_obstacle(node: Node, matmul: Action) -> str | None:
    weight, is_convolution = example(matmul.nodes[1]), name_of(node).startswith("conv")
    is_one = weight.ndim == 2 or matmul.is_grouped or is_convolution
    if not is_one or (matmul.bias and example(matmul.bias).ndim > 1):
        return "its right operand is not one matrix, or its bias not one vector"
    if has_free_symbols(weight.shape) or 0 in weight.shape:
        return "its right operand's shape is dynamic, or empty; for a weight, use torch._dynamo.mark_static"
    if is_convolution and is_fp32(node, matmul):  # Dynamo does not guard that setting, so a change would be missed
        return "it is a convolution in fp32, whose precision cuDNN's own setting decides; use 16 bits, or autocast"
    if matmul.is_scaled and example(node).requires_grad:
        return "it needs a gradient, which PyTorch does not define for it; use torch.no_grad()"
    return None


def _gains_alone(node: Node, matmul: Action) -> bool:
    """It may by reaching the tensor cores. Or its bias's gradient comes with the weight's, and takes no pass."""
    trains_a_bias = matmul.bias and all(example(each).requires_grad for each in (node, *matmul.parameters))
    return bool(trains_a_bias) or is_on_cuda_cores(node, matmul)


def _row_by_row_source(node: Node, action: Action) -> Node | None:
    """The action's one operand that has its rows, if it keeps them and their channels."""
    if action.in_place or action.kind not in (Kind.NORM, Kind.ELEMENTWISE, Kind.CAST, Kind.RESHAPE):
        return None
    sources = [each for each in action.flowing if order_after(each, natural(each), node, action) == natural(node)]
    if len(sources) != 1 or not equal(example(sources[0]).shape[-1:], example(node).shape[-1:]):
        return None
    others = (each for each in action.flowing if each not in sources)
    return sources[0] if all(rows_of(each, node, natural(node)) for each in others) else None


def _readers_of(node: Node) -> list[Node]:
    """The nodes that use its elements, through whatever views and casts."""
    found = []
    for user in node.users:
        action, is_view = read_action(user), storages(user) & storages(node) and not writes(user)
        if user.op != "output" and (is_view or (action and action.kind is Kind.CAST)):
            found += _readers_of(user)
        elif user.op == "output" or storages(user):  # and so no question about its size
            found.append(user)
    return found


def _with_nothing_to_fuse(matmul: Node) -> str:
    names = ("the graph's output" if each.op == "output" else title_of(each) for each in _readers_of(matmul))
    readers = " and ".join(dict.fromkeys(names)) or "no other tensor"
    return f"its result goes to {readers}; there is nothing to fuse with it, so cuBLAS is as fast"


def connected(nodes: Collection[Node], neighbours: Callable[[Node], Iterable[Node]]) -> list[frozenset[Node]]:
    groups = {node: frozenset([node]) for node in nodes}
    for node in nodes:
        merged = groups[node].union(*(groups[each] for each in neighbours(node) if each in groups))
        groups |= dict.fromkeys(merged, merged)
    return list(dict.fromkeys(groups.values()))
