"""What a graph means, in NumPy. Host arrays run through this, and every kernel is judged by it."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gemmweave.errors import ArgumentError
from gemmweave.ir.composites import Composite
from gemmweave.ir.dtypes import FP32, TF32, UINT8, Numbers
from gemmweave.ir.graph import Graph, Output
from gemmweave.ir.nodes import (
    Apply,
    Cast,
    Constant,
    Contract,
    Iota,
    Literal,
    Load,
    Node,
    OuterSum,
    Over,
    Reduce,
    Scalar,
    Transpose,
    ancestors,
)
from gemmweave.ir.routing import Gathered, GroupOperand, GroupOuterSum, GroupWeight, Part, Routed
from gemmweave.ir.scaling import BlockCodes, BlockScales, Rescaled, ScaledContract, block_absmax, scales_for, spread
from gemmweave.ir.shaping import Concat, merged_shape

Real = type[np.float32] | type[np.float64]
T = TypeVar("T")


@np.errstate(all="ignore")
def evaluate(graph: Graph, arguments: Sequence[Any], tf32: bool = False) -> list[Numbers]:
    """The outputs in their own types, from fp32 arithmetic."""
    rows = row_count(graph, arguments)

    def value_of(node: Node, inputs: list[Numbers]) -> Numbers:
        if tf32 and multiplies_fp32(node):
            inputs[:2] = map(TF32.round, inputs[:2])
        return compute(node, inputs, arguments, np.float32, rows)

    return [output.dtype.round(as_stored(output, value)) for output, value in interpret(graph, value_of)]


def interpret(graph: Graph, value_of: Callable[[Node, list[T]], T]) -> list[tuple[Output, T]]:
    """Each output with its value, where a node's follows from its inputs'. A value is freed after its last use."""
    values: dict[Node, T] = {}
    last_reader = {child: node for node in graph.nodes for child in node.inputs}
    returned = {output.value for output in graph.outputs}
    for node in graph.nodes:
        values[node] = value_of(node, [values[child] for child in node.inputs])
        for child in set(node.inputs) - returned:
            if last_reader[child] is node:
                del values[child]
    return [(output, values[output.value]) for output in graph.outputs]


def multiplies_fp32(node: Node) -> bool:
    return isinstance(node, Contract | OuterSum) and node.right.dtype is FP32


def row_count(graph: Graph, arguments: Sequence[Any]) -> int:
    """The M of a graph whose rows lie in groups."""
    with_rows = (load.lookups[0] if isinstance(load, Gathered) else load for load in graph.loads if load.by_row)
    counts = {load.view.shape(arguments[load.argument.index].shape)[-2] for load in with_rows}
    return int(max(counts - {1}, default=1))


def compute(node: Node, inputs: Sequence[Numbers], arguments: Sequence[Any], real: Real, rows: int = 1) -> Numbers:
    """One node's value, from the values of its inputs. Only a group's entries need to know the number of rows."""
    value: Any
    match node:
        case Constant():
            value = np.float32(node.value)
        case Iota() | Literal():
            value = node.values
        case Scalar():
            value = np.float32(arguments[node.index])
        case Gathered():
            value = _picked(view_of(node, arguments[node.argument.index]), _looked_up(node, arguments)[:, 0])
        case GroupOperand():
            value = _by_group(node, arguments, rows)
        case Routed():
            return _sorted(inputs[0], node.experts)[node.part]
        case Load():
            value = view_of(node, arguments[node.argument.index])
            if node.bits is not None:
                value = np.unpackbits(value, -1, node.bits, "little")
        case Apply():
            value = node.op.numpy(*inputs)
        case Cast():
            value = inputs[0] != 0 if node.dtype is UINT8 else node.dtype.round(inputs[0])
        case Transpose():
            value = inputs[0].mT
        case Concat():
            leading = np.broadcast_shapes(*(each.shape[:-1] for each in inputs))
            value = np.concatenate([np.broadcast_to(each, (*leading, each.shape[-1])) for each in inputs], -1)
        case Contract() | OuterSum():
            left, right = operands_of(node, inputs)
            if isinstance(node.right, GroupWeight):
                left = np.broadcast_to(left, (rows, left.shape[1]))
            value = product(node, left, right, arguments)
        case BlockScales():
            value = scales_for(block_absmax(inputs[0]), node)
        case BlockCodes():  # which its output rounds
            value = inputs[0] / spread(scales_for(block_absmax(inputs[0]), node.scales), 1, inputs[0].shape)
        case Rescaled():
            value = node.op.numpy(inputs[0], spread(inputs[1], node.block_rows, inputs[0].shape))
        case Reduce():
            axis = node.over.axes(inputs[0].ndim) if node.over is Over.LEADING else node.over.value
            value = node.monoid.numpy(inputs[0], axis=axis, keepdims=node.keeps_axis)
        case Composite():
            value = _expanded(node, inputs)
    return np.asarray(value).astype(real, copy=False)


def operands_of(node: Contract | OuterSum, inputs: Sequence[Numbers]) -> list[Numbers]:
    """What a product's two operands stand for, from the values of its inputs."""
    if not isinstance(node, ScaledContract):
        return list(inputs[:2])
    sides = zip(inputs[:2], inputs[2:], node.block_rows, strict=True)
    return [codes * spread(scales, rows, codes.shape) if rows else codes for codes, scales, rows in sides]


def product(node: Contract | OuterSum, left: Numbers, right: Numbers, arguments: Sequence[Any]) -> Any:
    """The node's product of these two operands, which need not be its own."""
    if isinstance(node, GroupOuterSum):
        assert isinstance(node.ends, Load)
        groups = _rows_of_groups(view_of(node.ends, arguments[node.ends.argument.index]))
        rows = np.broadcast_shapes(left.shape[:1], right.shape[:1])
        left, right = (np.broadcast_to(each, (*rows, each.shape[1])) for each in (left, right))
        return np.stack([left[own].T @ right[own] for own in groups])
    if isinstance(node, OuterSum):
        return _outer_sum(left, right)
    if isinstance(node.right, GroupWeight):
        result = np.zeros((len(left), right.shape[1]), left.dtype)
        for own, weight in zip(_rows_of_groups(_looked_up(node.right, arguments)), right, strict=True):
            result[own] = left[own] @ weight.T
        return result
    return left @ right.mT if node.over is Over.COLS else left.mT @ right


def _outer_sum(left: Numbers, right: Numbers) -> Numbers:
    leading = np.broadcast_shapes(left.shape[:-1], right.shape[:-1])
    a, b = (np.broadcast_to(each, (*leading, each.shape[-1])) for each in (left, right))
    return np.tensordot(a, b, axes=(range(len(leading)), range(len(leading))))


def _looked_up(load: Load, arguments: Sequence[Any]) -> Numbers:
    return view_of(load.lookups[0], arguments[load.lookups[0].argument.index])


def _picked(table: Numbers, indices: Numbers) -> Numbers:
    """These rows of the table, and zeros for an index of -1."""
    return np.concatenate([table, np.zeros((1, table.shape[1]), table.dtype)])[indices]


def _rows_of_groups(ends: Numbers) -> list[slice]:
    if (np.diff(ends) < 0).any():
        raise ArgumentError(f"the groups' ends are {ends}; they must never fall, so give the counts' cumulative sum")
    return [slice(*pair) for pair in pairwise([0, *np.maximum(ends, 0)])]


def _by_group(load: GroupOperand, arguments: Sequence[Any], rows: int) -> Numbers:
    groups = np.full(rows, -1)
    for group, own in enumerate(_rows_of_groups(_looked_up(load, arguments))):
        groups[own] = group
    return _picked(view_of(load, arguments[load.argument.index])[:, 0], groups)


def _sorted(ids: Numbers, experts: int) -> dict[Part, Numbers]:
    groups = np.where((ids >= 0) & (ids < experts), ids, experts).astype(np.int64).ravel()
    order, counts = np.argsort(groups, kind="stable"), np.bincount(groups, minlength=experts + 1)[:experts]
    tokens, slots = (np.where(groups[order] < experts, each, -1)[:, None] for each in divmod(order, ids.shape[1]))
    places = np.where(groups < experts, np.argsort(order), -1).reshape(ids.shape)
    return dict(zip(Part, (tokens, slots, places, counts.cumsum(), counts), strict=True))


def _expanded(composite: Composite, inputs: Sequence[Numbers]) -> Numbers:
    """A composite's value in float64, so that it is rounded only once: the norm of a constant row is exactly 0."""
    values = {node: value.astype(np.float64) for node, value in zip(composite.inputs, inputs, strict=True)}
    result = composite.op.expansion(*composite.inputs)
    for node in ancestors([result], stop=values.__contains__):
        if node not in values:
            values[node] = compute(node, [values[child] for child in node.inputs], (), np.float64)
    return values[result]


def as_stored(output: Output, value: Numbers) -> Numbers:
    """A value as the output's array has it, but not yet rounded."""
    if output.dtype is UINT8:
        value = np.packbits(value != 0, -1, "little")
    if output.merged is not None:
        value = value.reshape(merged_shape(value.shape, output.merged))
    return value.mT if output.transposed else value


def view_of(load: Load, array: Numbers) -> Numbers:
    """The elements that a load reads, without a copy."""
    offset, shape, strides = load.view.locate(array.shape, array.strides)
    if 0 in shape:
        return np.empty(shape, array.dtype)
    bits = array.view(f"u{array.itemsize}")  # as_strided cannot carry all of ml_dtypes' types
    first = as_strided(bits, (2,), (offset,))[1:]
    return as_strided(first, shape, strides).view(array.dtype)
