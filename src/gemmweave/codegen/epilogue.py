"""A stage's epilogue as a C++ function of one element."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from gemmweave.codegen.names import Names
from gemmweave.ir.dtypes import FP32
from gemmweave.ir.formula import bare
from gemmweave.ir.graph import Apply, Cast, Constant, Node, Norm
from gemmweave.plan.stages import Stage

LONGEST_INLINE = 70


def epilogue_function(
    name: str, stage: Stage, inputs: Mapping[Node, str], moments: Mapping[Norm, str], names: Names
) -> list[str]:
    """Takes `stage.inputs` and each norm's moments, and returns `stage.results`."""
    texts = dict(inputs)
    uses = Counter([*(child for node in stage.computed for child in node.inputs), *stage.results])
    lines = []
    for node in stage.computed:
        texts[node] = _expression(node, [texts[child] for child in node.inputs], moments)
        long = len(texts[node]) > LONGEST_INLINE and node not in stage.results
        if node.inputs and (uses[node] > 1 or long):
            temporary = names.give((stage, node), "t")
            lines.append(f"  const float {temporary} = {bare(texts[node])};")
            texts[node] = temporary
    results = [bare(texts[node]) for node in stage.results]
    several = len(results) > 1
    returned = f"gw::Results<float, {len(results)}>" if several else "float"
    parameters = ", ".join(
        [*(f"float {inputs[node]}" for node in stage.inputs), *(f"gw::Moments {each}" for each in moments.values())]
    )
    value = f"{{{', '.join(results)}}}" if several else results[0]
    return [f"GW_DEVICE {returned} {name}({parameters}) {{", *lines, f"  return {value};", "}"]


def _expression(node: Node, operands: list[str], moments: Mapping[Norm, str]) -> str:
    match node:
        case Apply():
            return node.op.cuda.format(*operands)
        case Cast():
            return operands[0] if node.dtype is FP32 else f"gw::rounded<{node.dtype.cuda}>({bare(operands[0])})"
        case Norm():
            return f"gw::normalized({bare(operands[0])}, {moments[node]}, {bare(operands[1])})"
        case Constant():
            return _literal(node.value)
    raise AssertionError(f"{type(node).__name__} is not elementwise")


def _literal(value: float) -> str:
    single = FP32.round(np.asarray(value))[()]
    if not math.isfinite(single):
        return f"gw::ptx::bits_float({int(single.view(np.uint32)):#x}u)"
    return f"({single!s}f)" if np.signbit(single) else f"{single!s}f"
