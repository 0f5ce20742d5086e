"""A problem without its sizes, as text. Tuning files hold it, so it must not change within their version."""

import json
import re
from collections.abc import Sequence
from typing import Any

from gemmweave.ir.composites import Composite
from gemmweave.ir.dtypes import TF32, UINT8
from gemmweave.ir.graph import Output, group_count
from gemmweave.ir.nodes import (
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
    Scalar,
    Weight,
)
from gemmweave.ir.routing import GroupOuterSum, Routed
from gemmweave.ir.scaling import Rescaled, ScaledContract
from gemmweave.ir.shaping import Concat
from gemmweave.kernels.planning.problem import Layout, Problem

KEYED_OPTIONS = ("arch", "copy", "fast_accum", "plan")
_REDUCTIONS = {Over.COLS: "row_sums", Over.ROWS: "column_sums", Over.LEADING: "sums_of_all_rows", Over.ALL: "absmax"}


def key_of(problem: Problem) -> dict[str, Any]:
    """Names and numbers are no part of it, so renaming a function or changing a constant loses nothing."""
    graph, listing = problem.graph, _Listing(problem)
    anchors = [listing.name_of(output.anchor) for output in graph.outputs]
    for output, name in zip(graph.outputs, anchors, strict=True):
        value = f"{ending}({name})" if (ending := _ending(output)) else name
        listing.lines.append(f"return {value} as {output.dtype}, {_layout(problem.layouts[output])}")
    chosen = {name: getattr(problem.options, name) for name in KEYED_OPTIONS} | {"arch": problem.gpu.arch}
    return {"program": listing.lines, "options": json.loads(json.dumps(chosen, default=repr))}


def without_repeats(program: Sequence[str]) -> list[str]:
    """A key's lines, with each operation once. A stored key may repeat what a program wrote twice."""
    lines: dict[str, str] = {}
    names: dict[str, str] = {}
    for line in map(str, program):
        name, _, text = line.rpartition(" = ") if line.startswith("return") else line.partition(" = ")
        text = re.sub(r"\bv\d+\b", lambda found: names.get(found[0], ""), text)
        is_unique = ", order " in text  # a load, or an output
        names[name] = lines.setdefault(f"{len(lines)}: {text}" if is_unique else text, f"v{len(lines)}")
    return list(lines)


class _Listing:
    """A line for each node, after those of its inputs from left to right. A constant gets one for each use."""

    def __init__(self, problem: Problem) -> None:
        self.lines: list[str] = []
        self._problem, self._layouts, self._names = problem, problem.layouts, dict[Node, str]()

    def name_of(self, root: Node) -> str:
        finished: list[str] = []  # the names of the inputs so far, of the nodes on the stack
        stack = [(root, False)]
        while stack:  # not recursive: a long chain would pass Python's limit
            node, has_inputs = stack.pop()
            if node in self._names and not isinstance(node, Constant):
                finished.append(self._names[node])
            elif has_inputs:
                inputs = [finished.pop() for _ in node.inputs][::-1]
                self._names[node] = name = f"v{len(self.lines)}"
                self.lines.append(f"{name} = {self._text(node, inputs)}")
                finished.append(name)
            else:
                stack += [(node, True), *((child, False) for child in reversed(node.inputs))]
        return finished.pop()

    def _text(self, node: Node, inputs: list[str]) -> str:
        match node:
            case Load():
                rows = node.height if isinstance(node, Weight) else "M" if node.by_row else 1
                batch = "batch, " if node.by_batch else ""
                if node.lookups:
                    batch = f"{group_count(node)} groups, " if group_count(node) else "gathered, "
                return f"{node.dtype}[{batch}{rows}, {node.width}], {_layout(self._layouts[node])}{self._tie(node)}"
            case Routed():
                return f"{node.part.value} of {inputs[0]} among {node.experts}"
            case ScaledContract():
                return f"{inputs[0]} @ {inputs[1]}.T by {inputs[2]}, {inputs[3]} in blocks of {node.block_rows} rows"
            case Contract() | OuterSum():
                product = (
                    f"{inputs[0]} @ {inputs[1]}.T" if isinstance(node, Contract) else f"{inputs[0]}.T @ {inputs[1]}"
                )
                product += f" by {inputs[2]}" if isinstance(node, GroupOuterSum) else ""
                return f"{product} in tf32" if self._problem.operand_type(node.right) is TF32 else product
            case Rescaled():
                return f"{node.op.name}({', '.join(inputs)}) in blocks of {node.block_rows} rows"
            case Cast():
                return f"{inputs[0]} as {node.dtype}"
            case Apply(op=op, operands=(_, _)) if not op.name.isidentifier():
                return f" {op.name} ".join(inputs)
            case Apply() | Composite():
                return f"{node.op.name}({', '.join(inputs)})"
            case Concat():
                return f"concat({', '.join(inputs)})"
            case Iota() | Literal():
                return f"{'columns' if isinstance(node, Iota) else 'numbers'}[{node.width}]"
        assert isinstance(node, Scalar | Constant)
        return "number"

    def _tie(self, load: Load) -> str:
        """A backward kernel holds a weight and its transpose in one tile, so its plans may not fit two arrays."""
        if not (self._problem.graph.outer_sums and isinstance(load, Weight)):
            return ""
        transpose = self._names.get(Weight(load.argument, load.view.transposed()))
        return f", the transpose of {transpose}" if transpose else ""


def _ending(output: Output) -> str:
    if output.is_quantized:
        return "codes" if output.is_plain else "scales"
    if output.mainloop:
        return "left_sums" if output.has_rows else "right_sums"
    if output.over is Over.COLS and output.monoid and output.monoid is not SUM:
        return output.monoid.name
    if output.over:
        return _REDUCTIONS[output.over]
    return "packbits" if output.dtype is UINT8 else ""


def _layout(layout: Layout) -> str:
    return f"order {layout.order}, aligned to {layout.alignment}"
