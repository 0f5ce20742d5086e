"""A graph as C++ statements on whole matrices. The reference and the oneDNN library each give them a meaning."""

import inspect
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from gemmweave.errors import UnsupportedError
from gemmweave.ir.accuracy import Accuracy
from gemmweave.ir.composites import Composite
from gemmweave.ir.dtypes import FP32, INTEGERS, UINT8
from gemmweave.ir.formula import bare
from gemmweave.ir.graph import Graph, group_count
from gemmweave.ir.nodes import (
    ABSMAX,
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
from gemmweave.ir.routing import Gathered, GroupOuterSum, GroupWeight, Routed
from gemmweave.ir.shaping import Concat
from gemmweave.kernels.codegen.names import Names

LONGEST_INLINE = 80
_TAKEN = """
program ports kept matmul rounded layer_norm rms_norm infinity not_a_number
row_sums column_sums weight_sums outer_sum absmax packbits unpackbits route gathered of_group
"""


def check_exportable(name: str, phases: Sequence[Graph], for_cuda: bool) -> None:
    """Raises for what an export's C interface or its reference lacks."""

    def refuse(what: str, advice: str) -> NoReturn:
        raise UnsupportedError(f"{name} has {what}, which an export cannot hold; {advice}")

    in_python = "export the rest, or call the function from Python"
    is_routed = any(graph.is_routed for graph in phases)
    if not any(graph.factors for graph in phases):
        refuse("no matmul", "call it from Python")
    if not for_cuda and (is_routed or len(phases) > 1):
        what = "groups of rows" if is_routed else f"{len(phases)} phases"
        raise UnsupportedError(f"{name} has {what}, which an export for oneDNN cannot hold; export it for CUDA")
    for dtype in (each.dtype for graph in phases for each in graph.ports if not isinstance(each, Scalar)):
        if not (dtype.is_float or dtype is UINT8 or (is_routed and dtype in INTEGERS)):
            refuse(f"an array of {dtype}", "use a float type, or a mask of bits")
    for node in (each for graph in phases for each in graph.nodes):
        if isinstance(node, Concat | GroupOuterSum):
            refuse("a copy that joins arrays" if isinstance(node, Concat) else "the gradient of experts", in_python)
        if isinstance(node, Composite) and (node.op.is_monoid or node.op.reduces):
            refuse(node.op.name, in_python)
        if isinstance(node, Reduce) and node.monoid not in (SUM, ABSMAX):
            refuse(node.monoid.name, in_python)
        if isinstance(node, Cast) and not node.dtype.is_float:
            refuse(f"a cast to {node.dtype}", in_python)
    if any(output.merged is not None for graph in phases for output in graph.outputs):
        refuse("a result that is reshaped", "return it with the axes that it was computed with")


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

    For oneDNN they are `recorded`: its values are lazy, so one that is used twice is `kept`. For the reference,
    `fp8_accumulation` names how the tensor cores accumulate FP8 products, which decides how far a result may be off.
    """

    def __init__(self, graph: Graph, *, recorded: bool = False, fp8_accumulation: str = "") -> None:
        ops = dict.fromkeys(node.op for node in graph.nodes if isinstance(node, Apply))
        self.operations = list(map(_operation, ops))
        self._recorded, self._fp8_accumulation = recorded, fp8_accumulation
        names, texts = Names(), dict[Node, str]()
        for word in (*_TAKEN.split(), *(op.name for op in ops if op.name.isidentifier())):
            names.give(word, word)

        self.lines: list[str] = []
        uses = Counter([*(child for node in graph.nodes for child in node.inputs), *(y.value for y in graph.outputs)])
        for node in graph.nodes:
            if isinstance(node, GroupWeight):  # all groups' would take too much memory, so the matmul loads each
                texts[node] = f"{graph.ports.index(node)}, {graph.ports.index(node.lookups[0])}, {group_count(node)}"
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
            case OuterSum() | Reduce(over=Over.LEADING):
                whole = (f"ports.in_one_batch({bare(each)})" if self._recorded else bare(each) for each in inputs)
                return f"{'column_sums' if isinstance(node, Reduce) else 'outer_sum'}({', '.join(whole)})"
            case Reduce():
                rows = f"ports.all_rows({arguments})" if self._recorded and node.over is Over.ROWS else arguments
                return f"{reduction_name(node)}({rows})"
            case Routed():
                return f"route({arguments}, {node.experts}, Part::{node.part.value})"
            case Contract():
                is_fp8 = self._fp8_accumulation and node.weight.dtype.is_fp8
                arguments += f", Accumulation::{self._fp8_accumulation}" if is_fp8 else ""
                return f"matmul(ports, {arguments})" if node.weight.lookups else f"matmul({arguments})"
        assert isinstance(node, Apply)
        if node.op.name.isidentifier():
            return f"{node.op.name}({arguments})"
        return f"({f' {node.op.name} '.join(inputs)})" if len(inputs) > 1 else f"({node.op.name}{inputs[0]})"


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
