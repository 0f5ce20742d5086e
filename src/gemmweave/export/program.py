"""A graph as C++ statements on whole matrices. The reference and the oneDNN library each give them a meaning."""

import inspect
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from gemmweave.errors import UnsupportedError
from gemmweave.ir.accuracy import Accuracy, Precision
from gemmweave.ir.composites import ROW_REDUCTIONS, Composite
from gemmweave.ir.dtypes import E8M0, FP32, INTEGERS, TF32, UINT8
from gemmweave.ir.formula import bare
from gemmweave.ir.graph import Graph, group_count
from gemmweave.ir.meaning import multiplies_fp32
from gemmweave.ir.nodes import (
    ABSMAX,
    MAX,
    SUM,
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
    Weight,
)
from gemmweave.ir.ops import Op
from gemmweave.ir.probes import nudged_products
from gemmweave.ir.routing import Gathered, GroupOuterSum, GroupWeight, Routed
from gemmweave.ir.scaling import BlockCodes, BlockScales, Dequantized, Quantized, Rescaled, ScaledContract
from gemmweave.ir.shaping import Concat
from gemmweave.kernels.codegen.names import Names

LONGEST_INLINE = 80
_TAKEN = """
program ports kept matmul rounded layer_norm rms_norm infinity not_a_number
row_sums column_sums weight_sums outer_sum absmax packbits unpackbits route gathered of_group
group amax as_tf32 format_of tf32_format block_scales block_codes scaled dequantized divided
"""


def check_exportable(name: str, phases: Sequence[Graph], for_cuda: bool) -> None:
    """Raises for what an export's C interface or its reference lacks."""

    def refuse(what: str, advice: str) -> NoReturn:
        raise UnsupportedError(f"{name} has {what}, which an export cannot hold; {advice}")

    in_python = "export the rest, or call the function from Python"
    is_routed = any(graph.is_routed for graph in phases)
    if not any(graph.factors for graph in phases):
        refuse("no matmul", "call it from Python")
    only_for_cuda = {
        "groups of rows": is_routed,
        "block scales": any(map(has_block_scales, phases)),
        f"{len(phases)} phases": len(phases) > 1,
    }
    for what, is_there in only_for_cuda.items():
        if is_there and not for_cuda:
            raise UnsupportedError(f"{name} has {what}, which an export for oneDNN cannot hold; export it for CUDA")
    for dtype in (each.dtype for graph in phases for each in graph.ports if not isinstance(each, Scalar)):
        if dtype is E8M0:
            refuse("scales of e8m0", "convert them to fp32, which is exact")
        if not (dtype.is_float or dtype is UINT8 or (is_routed and dtype in INTEGERS)):
            refuse(f"an array of {dtype}", "use a float type, or a mask of bits")
    for node in (each for graph in phases for each in graph.nodes):
        if isinstance(node, Concat | GroupOuterSum):
            refuse("a copy that joins arrays" if isinstance(node, Concat) else "the gradient of experts", in_python)
        if isinstance(node, Composite) and (node.op.is_monoid or node.op.reduces) and not _is_row_maximum(node):
            refuse(node.op.name, in_python)
        if isinstance(node, Reduce) and node.monoid not in (SUM, ABSMAX) and not _is_row_maximum(node):
            refuse(node.monoid.name, in_python)
        if isinstance(node, Cast) and not node.dtype.is_float:
            refuse(f"a cast to {node.dtype}", in_python)
    for output in (each for graph in phases for each in graph.outputs):
        # It may gain axes of 1, as the absmax behind a scale for a whole row or matrix does.
        if output.merged is not None and output.merged.count(1) != len(output.value.shape):
            refuse("a result that is reshaped", "return it with the axes that it was computed with")


def _is_row_maximum(node: Composite | Reduce) -> bool:
    if isinstance(node, Composite):
        return node.op is ROW_REDUCTIONS[MAX]
    return node.monoid is MAX and node.over is Over.COLS


def has_block_scales(graph: Graph) -> bool:
    return any(isinstance(node, Quantized | Rescaled | ScaledContract) for node in graph.nodes)


class Operation(NamedTuple):
    function: str
    parameters: Sequence[str]
    expression: str
    accuracy: Accuracy
    onednn: str

    def declared(self, c_type: str) -> str:
        return ", ".join(c_type + each for each in self.parameters)


class Statements:
    """The body of the C++ function `program`, and the elementwise operations that it calls.

    For oneDNN they are `recorded`: its values are lazy, so one that is used twice is `kept`. For the reference, each
    product names how it is accumulated, which decides how far a result may be off.
    """

    def __init__(self, graph: Graph, precision: Precision, *, recorded: bool = False, for_cuda: bool = False) -> None:
        ops = dict.fromkeys(node.op for node in graph.nodes if isinstance(node, Apply))
        self.operations = list(map(_operation, ops))
        self._graph, self._precision, self._recorded, self._for_cuda = graph, precision, recorded, for_cuda
        self._nudged = {} if recorded else nudged_products(graph, precision)
        names, texts = Names(), dict[Node, str]()
        for word in (*_TAKEN.split(), *(op.name for op in ops if op.name.isidentifier())):
            names.give(word, word)

        self.lines: list[str] = []
        uses = Counter([*(child for node in graph.nodes for child in node.inputs), *(y.value for y in graph.outputs)])
        for node in graph.nodes:
            if isinstance(node, GroupWeight):  # all groups' would take too much memory, so the matmul loads each
                texts[node] = f"group.load({graph.ports.index(node)})"
                continue
            if isinstance(node, Load | Scalar):
                name = names.give(node, node.name if isinstance(node, Scalar) else node.argument.name)
                text = f"ports.load({graph.ports.index(node)})"
                if isinstance(node, Load) and node.lookups:
                    places = f"{graph.ports.index(node)}, {graph.ports.index(node.lookups[0])}"
                    is_gathered = isinstance(node, Gathered)
                    text = (
                        f"gathered(ports, {places})"
                        if is_gathered
                        else f"of_group(ports, {places}, {group_count(node)})"
                    )
                if isinstance(node, Load) and node.bits is not None:
                    text = f"unpackbits({text}, {node.bits})"
            else:
                texts[node] = text = self._expression(node, [texts[child] for child in node.inputs])
                is_short = uses[node] == 1 and len(text) <= LONGEST_INLINE and not isinstance(node, Cast)
                if is_short or isinstance(node, Constant):
                    continue
                name = names.give(node, "h" if isinstance(node, Cast) else "t")
                text = f"kept({bare(text)})" if recorded and uses[node] > 1 else bare(text)
            self.lines.append(f"const Value {name} = {text};")
            texts[node] = name
        for output in graph.outputs:
            value = bare(texts[output.value])
            if output.dtype is UINT8:
                value = f"packbits({value})"
            self.lines.append(f"ports.store({graph.ports.index(output)}, {value});")

    def _expression(self, node: Node, inputs: list[str]) -> str:
        arguments = ", ".join(map(bare, inputs))
        match node:
            case Constant():
                return float_literal(node.value)
            case Iota() | Literal():
                return f"ports.row({{{', '.join(map(float_literal, node.values))}}})"
            case Cast():
                return f"rounded({arguments}, Type::{node.dtype})"
            case Composite():
                return f"{node.op.name}({arguments})"
            case Contract() | OuterSum():
                return self._product(node, list(map(bare, inputs)))
            case Reduce(over=Over.LEADING):
                return f"column_sums({self._in_one_batch(arguments)})"
            case Reduce() if _is_row_maximum(node):
                return f"amax({arguments})"
            case Reduce():
                rows = f"ports.all_rows({arguments})" if self._recorded and node.over is Over.ROWS else arguments
                return f"{reduction_name(node)}({rows})"
            case Routed():
                return f"route({arguments}, {node.experts}, Part::{node.part.value})"
            case BlockScales():
                return f"block_scales({arguments}, {_scale_rule(node)})"
            case BlockCodes():
                return f"block_codes({arguments}, {_scale_rule(node.scales)})"
            case Rescaled():
                function = "dequantized" if isinstance(node, Dequantized) else "divided"
                return f"{function}({arguments}, {node.block_rows})"
        assert isinstance(node, Apply)
        if node.op.name.isidentifier():
            return f"{node.op.name}({arguments})"
        return f"({f' {node.op.name} '.join(inputs)})" if len(inputs) > 1 else f"({node.op.name}{inputs[0]})"

    def _product(self, node: Contract | OuterSum, inputs: list[str]) -> str:
        left, right = inputs[:2]
        if self._precision.tf32 and multiplies_fp32(node):
            left, right = f"as_tf32({left})", f"as_tf32({right})"
        if dtype := self._nudged.get(node):
            left = f"ports.nudged({left}, {'tf32_format' if dtype is TF32 else f'format_of(Type::{dtype})'})"
        if isinstance(node, ScaledContract):
            sides = zip((left, right), inputs[2:], node.block_rows, strict=True)
            left, right = (f"scaled({codes}, {scales}, {rows})" if rows else codes for codes, scales, rows in sides)
        kind = self._accumulation(node)
        accumulation = f", Accumulation::{kind}" if kind and not self._recorded else ""
        if isinstance(node, OuterSum):
            return f"outer_sum({self._in_one_batch(left)}, {self._in_one_batch(right)}{accumulation})"
        if not node.weight.lookups:
            return f"matmul({left}, {right}{accumulation})"
        groups = f"{self._graph.ports.index(node.weight.lookups[0])}, {group_count(node.weight)}, {node.width}"
        return f"matmul(ports, {groups}, {left}, [](const Ports& group) {{ return {right}; }}{accumulation})"

    def _accumulation(self, node: Contract | OuterSum) -> str | None:
        """The product's `Accumulation` in estimate.hpp, unless it is the default."""
        if multiplies_fp32(node):
            return "tf32"
        if not (self._for_cuda and isinstance(node, Contract) and node.weight.dtype.is_fp8):  # oneDNN widens FP8
            return None
        return "fast_fp8" if self._precision.fast_accum and not isinstance(node, ScaledContract) else "fp8"

    def _in_one_batch(self, value: str) -> str:
        return f"ports.in_one_batch({value})" if self._recorded else value


def _scale_rule(node: BlockScales) -> str:
    return f"{{{node.largest}, /*power_of_two=*/{str(node.power_of_two).lower()}}}"


def reduction_name(node: Reduce) -> str:
    """The name of a reduction's function, and of its kind of port, in an export's support files."""
    if isinstance(node.value, Weight):
        return "weight_sums"
    return {Over.COLS: "row_sums", Over.ROWS: "column_sums", Over.ALL: "absmax"}[node.over]


def float_literal(value: float) -> str:
    single = FP32.round(np.asarray(value))[()]
    if math.isfinite(single):
        return f"{single!s}f"
    return "not_a_number" if math.isnan(single) else "-infinity" if single < 0 else "infinity"


def _operation(op: Op) -> Operation:
    parameters = tuple(inspect.signature(op.numpy).parameters)
    function = op.name if op.name.isidentifier() else f"operator{op.name}"
    return Operation(function, parameters, op.cpp.format(*parameters), op.accuracy, op.onednn)
