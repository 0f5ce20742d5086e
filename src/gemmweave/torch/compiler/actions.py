"""A node of Dynamo's graph as an action: what a fused function does in its place."""

import operator
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch.fx import Node

import gemmweave as gw
from gemmweave.frontend.quantization import Block
from gemmweave.frontend.routing import grouped_product
from gemmweave.ir.scaling import BLOCK, blocks_in
from gemmweave.torch.compiler.effects import example, symbol

MATMUL_TYPES = (torch.float16, torch.bfloat16, torch.float32)  # of a result


class Kind(Enum):
    MATMUL = auto()  # on x, a weight, a bias or None, and whether the weight is (N, K). Or else grouped, or scaled
    NORM = auto()  # on x, a weight and a bias or None, and eps
    ELEMENTWISE = auto()
    ROWWISE = auto()  # each row of its result comes from a whole row, as in a softmax, a slice or a concatenation
    REDUCTION = auto()  # its result has no channels, so it ends a run. A loss takes labels as its second operand
    CAST = auto()  # to the node's own type, which may be the same
    PERMUTE = auto()  # by the order of the axes
    RESHAPE = auto()


class Kept(NamedTuple):
    """An operand that is no node: the elements that a dropout keeps."""

    probability: float  # that one is dropped


class Scaling(NamedTuple):
    """How the scales of a scaled matmul's operand lie, with that operand seen as (rows, K)."""

    block: Block
    is_transposed: bool  # they are stored with K first

    def dequantized(self, codes: Any, scales: Any) -> Any:
        scales = scales.T if self.is_transposed else scales
        if self.block == (BLOCK, BLOCK):  # which may be padded along K
            scales = scales[:, : blocks_in(codes.shape[-1])]
        return gw.dequantize(codes, scales, self.block)


def scaled_product(x: Any, w: Any, bias: Any, x_scales: Any, w_scales: Any, left: Scaling, right: Scaling) -> Any:
    result = left.dequantized(x, x_scales) @ right.dequantized(w.T, w_scales).T
    return result if bias is None else result + bias


class Action(NamedTuple):
    kind: Kind
    function: Callable[..., Any]  # on gemmweave's values
    operands: tuple[Any, ...]  # nodes and constants
    axis: int | None = None  # of its first operand that must be the channels, if that matters
    has_parameters: bool = False  # only its first operand has the run's rows
    in_place: bool = False
    is_view: bool = False  # its result is a view, or the very tensor that it was given
    since: Node | None = None  # the first of the earlier nodes that the action also stands for
    fast_accum: bool = False  # a scaled matmul's `use_fast_accum`
    refusal: str | None = None  # why no run can take it, if its reader knows

    @property
    def nodes(self) -> list[Node]:
        """The operands that are tensors."""
        return [each for each in self.operands if example(each) is not None]

    @property
    def flowing(self) -> list[Node]:
        """The tensors whose elements line up with the run's rows and channels."""
        return self.nodes[:1] if self.has_parameters else self.nodes

    @property
    def parameters(self) -> list[Node]:
        return self.nodes[1:] if self.has_parameters else []

    @property
    def numbers(self) -> list[Node]:
        """The operands that are sizes or floats, and are known only at run time."""
        return [each for each in self.operands if symbol(each) is not None]

    @property
    def is_grouped(self) -> bool:
        """Whether it multiplies x by a matrix for each group. Its last operand is then the groups' ends."""
        return self.function is grouped_product

    @property
    def is_scaled(self) -> bool:
        """Whether it multiplies FP8 codes. Their scales then follow the bias among its operands."""
        return self.function is scaled_product

    @property
    def bias(self) -> Node | None:
        """A matmul's bias."""
        return None if self.is_grouped else self.operands[2]

    def has_row_scales_at(self, place: int) -> bool:
        """Whether this operand is scales that have a row for each of the run's."""
        return self.is_scaled and place == 3 and self.operands[5].block[0] == 1

    @property
    def moves_data_only(self) -> bool:
        """Such an action is made again outside a run if it is needed there, so that a view stays a view."""
        return self.is_view or self.kind in (Kind.PERMUTE, Kind.RESHAPE)


def same(x: Any, *_: object) -> Any:
    """The function of an action that changes no value."""
    return x


def name_of(node: Any) -> str:
    """The name of the node's PyTorch function, method or operator. A function that only shares that name has none."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    is_known = any(getattr(each, name, None) is node.target for each in (operator, torch, torch.nn.functional))
    return name if is_known else ""


def title_of(node: Node) -> str:
    """What a message calls the node's operation, whatever it is."""
    return f"`{getattr(node.target, '__name__', node.target)}`"


def parts_of(node: Node, action: Action) -> set[Node]:
    """The nodes that the action stands for."""
    earlier = (
        each for each in node.all_input_nodes if action.since and each >= action.since and each not in action.operands
    )
    return {node}.union(*(parts_of(each, action) for each in earlier))


def nodes_between(first: Node, last: Node) -> Iterator[Node]:
    """The nodes from `first` to `last`, both included."""
    while first is not last:
        yield first
        first = first.next
    yield last
