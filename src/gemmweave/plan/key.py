"""A problem without its sizes, as text. Tuning files hold it, so it must not change within their version."""

import json
from typing import Any

from gemmweave.ir.graph import Apply, Cast, Constant, Graph, Load, Matmul, Node, Norm, Scalar, Weight
from gemmweave.plan.problem import Layout, Problem

KEYED_OPTIONS = ("arch", "copy", "fast_accum", "plan")


def key_of(problem: Problem) -> dict[str, Any]:
    """Names are no part of it, so renaming a function or an argument loses nothing."""
    graph, options = problem.graph, problem.options
    names = {node: f"v{index}" for index, node in enumerate(graph.nodes)}
    lines = []
    for node in graph.nodes:
        text = _load(graph, node, problem.layouts[node]) if isinstance(node, Load) else _operation(node)
        lines.append(f"{names[node]} = {text.format(*(names[child] for child in node.inputs))}")
    for output in graph.outputs:
        value = f"{output.reduction}({names[output.value]})" if output.reduction else names[output.value]
        lines.append(f"return {value} as {output.dtype}, {_layout(problem.layouts[output])}")
    chosen = {name: getattr(options, name) for name in KEYED_OPTIONS} | {"arch": problem.gpu.arch}
    return {"program": lines, "options": json.loads(json.dumps(chosen, default=repr))}


def _load(graph: Graph, load: Load, layout: Layout) -> str:
    rows = load.shape[-2] if isinstance(load, Weight) else "M" if graph.by_row(load) else 1
    return f"{load.dtype}[{'batch, ' * graph.by_batch(load)}{rows}, {load.width}], {_layout(layout)}"


def _layout(layout: Layout) -> str:
    return f"order {layout.order}, aligned to {layout.alignment}"


def _operation(node: Node) -> str:
    match node:
        case Matmul():
            return "{} @ {}.T"
        case Cast():
            return f"{{}} as {node.dtype}"
        case Norm():
            return f"{'layer' if node.centered else 'rms'}_norm({{}}, {{}})"
        case Apply(op=op, operands=(_, _)) if not op.name.isidentifier():
            return f"{{}} {op.name} {{}}"
        case Apply():
            return f"{node.op.name}({', '.join(['{}'] * len(node.operands))})"
    assert isinstance(node, Scalar | Constant)
    return "number"
