"""Operations that compute what another one does, and differ only in how they are traced or differentiated.

No kernel ever sees them.
"""

from dataclasses import replace

from gemmweave.ir import ops
from gemmweave.ir.nodes import MAX, Apply, Cast, Load, Node, Reduce

detach = ops.Op("detach", lambda x: x, "{0}")
hardtanh = replace(ops.clamp, name="hardtanh")  # no gradient passes at its two ends, where a clamp's does
dequantize = replace(ops.multiply, name="dequantize")  # codes times scales that broadcast. A matmul takes them apart
FIRST_MAX = replace(MAX, name="max")  # the first of equals gets all of the gradient, which those of an amax share


def unmarked(node: Node) -> Node | None:
    """A rule for the rewriter."""
    match node:
        case Apply() if node.op is detach:
            return node.inputs[0]
        case Apply() if node.op is hardtanh:
            return Apply(ops.clamp, node.operands)
        case Apply() if node.op is dequantize:
            return Apply(ops.multiply, node.operands)
        case Reduce() if node.monoid is FIRST_MAX:
            return replace(node, monoid=MAX)
        case Cast(value=Load() | Cast() as value) if value.dtype is node.dtype:  # it kept a detached value's type
            return value
    return None
