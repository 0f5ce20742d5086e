"""How a run sees a tensor as a matrix: one axis is the channels, and all others make the rows."""

import math
from enum import Enum, auto
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gemmweave.torch.compiler.actions import Action, Kind
from gemmweave.torch.compiler.effects import example

Order = tuple[int, ...]  # of a tensor's axes: the rows' from the outermost on, and then the channels


class Rows(Enum):
    """Which rows an operand has, of those of its user."""

    ALL = auto()
    ONE = auto()  # for all of them, as a bias has
    BY_BATCH = auto()  # one for each index of the outer axes, as a modulation has for each image


def natural(node: Node, channels: int | None = None) -> Order:
    """The node's axes as they come, but with the channels last."""
    return tuple(sorted(range(example(node).ndim), key=lambda axis: axis == channels))


def equal(first: Any, second: Any) -> bool:
    """Whether two shapes are equal, whatever their symbols stand for."""
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in zip(first, second, strict=True))


def order_after(operand: Node, order: Order, node: Node, action: Action) -> Order | None:
    """The order of the node's axes, given its operand's. None if the node cannot follow that operand in a run.

    A reduction keeps its operand's order, though it has lost the last of those axes.
    """
    before, after = example(operand), example(node)
    if action.kind is Kind.PERMUTE:
        return tuple(map(action.operands[1].index, order))
    if action.axis is not None:
        return order if order == natural(operand, action.axis) else None
    if action.kind is Kind.RESHAPE and before.dtype != after.dtype:  # a view of the bits
        return None
    if action.kind is Kind.ELEMENTWISE:
        return order if before.ndim == after.ndim and rows_of(operand, node, order) is Rows.ALL else None
    if equal(before.shape, after.shape):
        return order
    keeps_channels = order == natural(operand) and equal(before.shape[-1:], after.shape[-1:])
    return natural(node) if action.kind is Kind.RESHAPE and keeps_channels else None


def is_packed(node: Node, order: Order) -> bool:
    """Whether the node's tensor is laid out as a run's results are."""
    tensor, inside = example(node), 1
    for axis in reversed(order):
        if not statically_known_true((tensor.shape[axis] == 1) | (tensor.stride(axis) == inside)):
            return False
        inside *= tensor.shape[axis]
    return True


def sizes_of(operand: Node, order: Order) -> list[Any]:
    """The operand's sizes in its user's order, with 1 for the axes that it lacks."""
    shape = [1] * (len(order) - example(operand).ndim) + list(example(operand).shape)
    return [shape[axis] for axis in order]


def row_count(operand: Node, order: Order) -> Any:
    return math.prod(sizes_of(operand, order)[:-1])


def rows_of(operand: Node, user: Node, order: Order) -> Rows | None:
    """None if it broadcasts in any other way."""
    own, whole = sizes_of(operand, order)[:-1], sizes_of(user, order)[:-1]
    if equal(own, whole):
        return Rows.ALL
    while own and statically_known_true(own[-1] == 1):
        own.pop()
    if not own:
        return Rows.ONE
    return Rows.BY_BATCH if equal(own, whole[: len(own)]) else None
