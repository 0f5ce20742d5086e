"""From a phase (see phases.py) to the form that kernels take, for arrays of given shapes.

In a lowered graph:
- every contraction runs over columns, and its right operand is a Weight. So are scales with rows of their own;
- a computed operand of a product is a Cast;
- a transpose, a merge, a mask, an outer sum, a Reduce or a node of ir/scaling.py is only ever an output;
- a Concat only copies arguments;
- gathered rows, and each group's entries, are kinds of Load. A part of a route is only ever an output;
- any other reduction along a row is a composite;
- every width, and every weight's height, is a constant. Rows and batches stay run-time sizes, unless they broadcast.

Some kernel family can do each single step of such a graph.
"""

from dataclasses import replace

from gemmweave.errors import ProgramError
from gemmweave.ir.check import check_shapes
from gemmweave.ir.composites import ROW_REDUCTIONS, Composite
from gemmweave.ir.dtypes import UINT8
from gemmweave.ir.formula import formula
from gemmweave.ir.graph import Graph, Output
from gemmweave.ir.nodes import (
    SUM,
    Cast,
    Constant,
    Contract,
    Load,
    Node,
    OuterSum,
    Over,
    Reduce,
    Transpose,
    Weight,
    ancestors,
    transposed,
)
from gemmweave.ir.routing import GroupMatrix
from gemmweave.ir.scaling import Rescaled, ScaledContract, codes_and_scales, dequantized_in
from gemmweave.ir.shapes import ArgumentAxis, Shapes, can_broadcast, concrete
from gemmweave.ir.shaping import Merge
from gemmweave.target.instructions import MMAS, WIDEST_MMA
from gemmweave.transforms.arguments import specialize
from gemmweave.transforms.rewrite import rewrite
from gemmweave.transforms.routing import as_load, group_weight

WIDEST_WHOLE_ROW = 256  # of a matmul's result that is reduced. A wider one is reduced tile by tile


def lower(graph: Graph, shapes: Shapes) -> Graph:
    for node in graph.nodes:
        check_shapes(node, shapes)
        if isinstance(node, Load) and node.dtype is UINT8 and node.bits is None:
            raise ProgramError(f"{node.label} is uint8; convert it to a float type, or use gw.unpackbits")
    outputs = tuple(_by_partial_results(graph, peeled(each)) for each in graph.outputs)
    graph = rewrite(
        replace(graph, outputs=outputs), lambda node: _over_columns(node) or _as_composite(node) or as_load(node)
    )
    for matmul in graph.matmuls:
        _check_types(matmul)
    outputs = tuple(_with_tall_scales(_summed_in_a_mainloop(graph, each, shapes)) for each in graph.outputs)
    graph = replace(graph, outputs=outputs)
    _check_one_m(graph, shapes)
    return specialize(graph, _fixed_axes(graph, shapes), shapes)


def peeled(output: Output) -> Output:
    """A store transposes, merges and rounds by itself, so those last steps become properties of the output."""
    if isinstance(output.value, Transpose):
        output = replace(output, value=output.value.value, transposed=True)
    if isinstance(output.value, Merge) and not output.transposed:
        output = replace(output, value=output.value.value, merged=output.value.counts)
    if isinstance(output.value, Cast) and output.value.dtype is output.dtype:
        output = replace(output, value=output.value.value)
    return output


def is_tiled(reduction: Reduce) -> bool:
    """Whether each tile of a matmul reduces its own part of a row, so that the row is never whole."""
    behind = ancestors([reduction.value], stop=lambda node: isinstance(node, Contract | Composite | Reduce))
    width = reduction.value.width
    return width > WIDEST_WHOLE_ROW and any(isinstance(node, Contract) and node.shape[-1] == width for node in behind)


def is_large(gradient: Node) -> bool:
    """Whether it is a weight's gradient that only a GEMM can sum. That GEMM also sums its operands' columns cheaply."""
    return isinstance(gradient, OuterSum) and min(gradient.left.width, gradient.right.width) > WIDEST_MMA


def _by_partial_results(graph: Graph, output: Output) -> Output:
    """A reduction that a second kernel finishes loses its axis. So does any plain `.sum(-1)` beside a matmul."""
    value = output.value
    if not (isinstance(value, Reduce) and value.keeps_axis) or output.transposed or output.dtype.size == 1:
        return output
    is_plain_sum = value.monoid is SUM and output.merged is not None and bool(graph.matmuls)
    if not (is_plain_sum or is_tiled(value)):
        return output
    counts = list((1,) * len(value.shape) if output.merged is None else output.merged)
    for last in [place for place, count in enumerate(counts) if count][-1:]:
        counts[last] -= 1
    is_same = counts == [1] * (len(value.shape) - 1)
    return replace(output, value=replace(value, keeps_axis=False), merged=None if is_same else tuple(counts))


def _over_columns(node: Node) -> Node | None:
    """`a.T @ b` runs over the columns of `a.T` and `b.T`, which are only views."""
    if isinstance(node, OuterSum):
        summed = replace(node, left=_operand(node.left), right=_operand(node.right))
        return as_load(summed) or summed
    if not isinstance(node, Contract):
        return None
    sides = node.factors[0], transposed(node.factors[1])
    (left, *left_scales), (right, *right_scales) = map(codes_and_scales, sides)
    if not (left_scales or right_scales):
        return Contract(_operand(left), _weight(right))
    first, second = (each.block_rows if each else 0 for each in map(dequantized_in, sides))
    return ScaledContract(
        left,
        _weight(right),
        left_scales=_scales(left_scales[0], first) if first else Constant(1.0),
        right_scales=_weight(right_scales[0]) if second else Constant(1.0),
        block_rows=(first, second),
    )


def _weight(matrix: Node) -> Weight:
    if isinstance(matrix, GroupMatrix):
        return group_weight(matrix)
    assert isinstance(matrix, Load)
    return Weight(matrix.argument, matrix.view)


def _scales(scales: Node, block_rows: int) -> Node:
    return scales if block_rows == 1 else _weight(scales)


def _operand(value: Node) -> Node:
    """A computed fp32 value needs no rounding. But a Cast is what tells a kernel to hold it for the tensor cores."""
    return value if isinstance(value, Load | Cast) else Cast(value, value.dtype)


def _with_tall_scales(output: Output) -> Output:
    if isinstance(node := output.value, Rescaled):
        return replace(output, value=replace(node, scales=_scales(node.scales, node.block_rows)))
    return output


def _as_composite(node: Node) -> Node | None:
    if isinstance(node, Reduce) and node.keeps_axis:
        return Composite(ROW_REDUCTIONS[node.monoid], node.inputs)
    return None


def _check_one_m(graph: Graph, shapes: Shapes) -> None:
    if not can_broadcast(*(concrete(output.leading, shapes) for output in graph.outputs)):
        computed = [concrete(output.anchor.shape, shapes) for output in graph.outputs]
        pairs = zip(graph.outputs, computed, strict=True)
        listed = " and ".join(f"`{formula(output.anchor)}` of shape {shape}" for output, shape in pairs)
        raise ProgramError(f"{graph.name} computes {listed}; one program has one M and one batch")


def _check_types(matmul: Contract) -> None:
    left, weight, name = matmul.left, matmul.weight, matmul.weight.argument.name
    if not any(row.right is weight.dtype for row in MMAS):
        raise ProgramError(f"the weight `{name}` is {weight.dtype}; convert it to fp32, fp16, bf16, e4m3 or e5m2")
    if not any((row.left, row.right) == (left.dtype, weight.dtype) for row in MMAS):
        scaled = f". If `{name}` has scales, write gw.dequantize({name}, scales, block)" if weight.dtype.is_fp8 else ""
        raise ProgramError(
            f"`{formula(left)}` is {left.dtype} and `{name}` is {weight.dtype}; a matmul's inputs "
            f"share one type or are both FP8, so convert the left one with .to({weight.dtype.name!r}){scaled}"
        )


def _summed_in_a_mainloop(graph: Graph, output: Output, shapes: Shapes) -> Output:
    """An operand's sum along K is its contraction's work, since that kernel has the operand's tiles at hand."""
    if (
        output.monoid is not SUM
        or output.over is Over.LEADING
        or not isinstance(output.source, Load)
        or graph.is_routed
        or any(isinstance(each, ScaledContract) for each in graph.matmuls)
    ):
        return output
    summed = output.source if output.over is Over.COLS else transposed(output.source)
    # With several left operands the kernel is a chain, which has its own way to sum its x.
    is_only_left = len(summed.shape) > 1 and all(each.left is summed for each in graph.matmuls)
    for matmul in (each for each in graph.matmuls if concrete(each.shape, shapes)[-1]):
        is_weight = summed is Load(matmul.weight.argument, matmul.weight.view)
        if is_weight or is_only_left:
            operand = matmul.weight if is_weight else summed
            return replace(output, value=Reduce(operand, SUM, Over.COLS), mainloop=matmul)
    return output


def _fixed_axes(graph: Graph, shapes: Shapes) -> set[ArgumentAxis]:
    """All axes but those that every load takes whole as rows or batches, and that do not broadcast."""
    fixed = set()
    for load in graph.loads:
        leading = load.view.axes[: -2 if isinstance(load, Weight) else -1]
        free = {axis.source for axis in leading if axis.span is None}
        fixed |= {(load.argument.index, axis) for axis in range(len(load.argument.shape)) if axis not in free}
    # A left operand's rows are M even when there is one, so a first call at M=1 fixes nothing.
    lefts = {each.argument for each in graph.factors if isinstance(each, Load)}
    others = (argument.index for argument in graph.arguments if argument not in lefts)
    return fixed | {(index, axis) for index in others for axis, size in enumerate(shapes[index]) if size == 1}
