"""A level's epilogue as a C++ function of one element."""

from collections import Counter
from collections.abc import Mapping

from gemmweave.ir.composites import Composite, Statistics, elementwise_inputs
from gemmweave.ir.dtypes import FP32
from gemmweave.ir.formula import bare
from gemmweave.ir.nodes import Apply, Cast, Constant, Node
from gemmweave.ir.scaling import Rescaled
from gemmweave.kernels.codegen.names import Names
from gemmweave.kernels.codegen.text import float_literal
from gemmweave.kernels.planning.levels import Level

LONGEST_INLINE = 70


def epilogue_function(
    name: str,
    level: Level,
    inputs: Mapping[Node, str],
    statistics: Mapping[Statistics, str],
    names: Names,
    precise: bool,
) -> list[str]:
    """The function takes `level.inputs` and `level.statistics`, and returns `level.results`."""
    texts = dict(inputs)
    uses = Counter([*(child for node in level.computed for child in elementwise_inputs(node)), *level.results])
    lines = []
    for node in level.computed:
        texts[node] = _expression(node, [texts[child] for child in elementwise_inputs(node)], statistics, precise)
        long = len(texts[node]) > LONGEST_INLINE and node not in level.results
        if node.inputs and (uses[node] > 1 or long):
            temporary = names.give((level, node), "t")
            lines.append(f"  const float {temporary} = {bare(texts[node])};")
            texts[node] = temporary
    results = [bare(texts[node]) for node in level.results]
    several = len(results) > 1
    returned = f"gw::Results<float, {len(results)}>" if several else "float"
    parameters = ["gw::Angles angles"] if level.is_periodic else []
    parameters += [f"float {inputs[node]}" for node in level.inputs]
    parameters += [f"{each.cuda} {variable}" for each, variable in statistics.items()]
    value = f"{{{', '.join(results)}}}" if several else results[0]
    return [f"GW_DEVICE {returned} {name}({', '.join(parameters)}) {{", *lines, f"  return {value};", "}"]


def _expression(node: Node, operands: list[str], statistics: Mapping[Statistics, str], precise: bool) -> str:
    match node:
        case Apply() | Rescaled():
            return node.op.in_cuda(*operands, precise=precise)
        case Cast():
            return operands[0] if node.dtype is FP32 else f"gw::rounded<{node.dtype.cuda}>({bare(operands[0])})"
        case Composite():
            return node.op.cuda.format(*map(bare, operands), row=statistics[node.statistics])
        case Constant():
            return float_literal(node.value)
    raise AssertionError(f"{type(node).__name__} is not elementwise")
