"""What a graph means, in NumPy. Host arrays run through this, and every kernel is judged by it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gemmweave.ir.composites import Composite
from gemmweave.ir.dtypes import UINT8, Numbers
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
from gemmweave.ir.shaping import Concat, merged_shape

Real = type[np.float32] | type[np.float64]


@np.errstate(all="ignore")
def evaluate(graph: Graph, arguments: Sequence[Any]) -> list[Numbers]:
    """The outputs in their own types, from fp32 arithmetic."""
    values: dict[Node, Numbers] = {}
    last_reader = {child: node for node in graph.nodes for child in node.inputs}
    returned = {output.value for output in graph.outputs}
    for node in graph.nodes:
        values[node] = compute(node, [values[child] for child in node.inputs], arguments, np.float32)
        for child in set(node.inputs) - returned:
            if last_reader[child] is node:
                del values[child]
    return [output.dtype.round(as_stored(output, values[output.value])) for output in graph.outputs]


def compute(node: Node, inputs: Sequence[Numbers], arguments: Sequence[Any], real: Real) -> Numbers:
    """One node's value, from the values of its inputs."""
    value: Any
    match node:
        case Constant():
            value = np.float32(node.value)
        case Iota() | Literal():
            value = node.values
        case Scalar():
            value = np.float32(arguments[node.index])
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
        case Contract():
            value = inputs[0] @ inputs[1].mT if node.over is Over.COLS else inputs[0].mT @ inputs[1]
        case OuterSum():
            value = outer_sum(*inputs)
        case Reduce():
            axis = node.over.axes(inputs[0].ndim) if node.over is Over.LEADING else node.over.value
            value = node.monoid.numpy(inputs[0], axis=axis, keepdims=node.keeps_axis)
        case Composite():
            value = _expanded(node, inputs)
    return np.asarray(value).astype(real, copy=False)


def outer_sum(left: Numbers, right: Numbers) -> Numbers:
    leading = np.broadcast_shapes(left.shape[:-1], right.shape[:-1])
    a, b = (np.broadcast_to(each, (*leading, each.shape[-1])) for each in (left, right))
    return np.tensordot(a, b, axes=(range(len(leading)), range(len(leading))))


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
