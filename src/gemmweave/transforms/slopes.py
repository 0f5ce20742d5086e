"""The derivative of each elementwise operation, written in the operations themselves, so that it has one too."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gemmweave.ir import ops
from gemmweave.ir.nodes import Apply, Constant, Node
from gemmweave.ir.ops import cos, exp, log, sigmoid, sin, tanh, where
from gemmweave.transforms import marks


@dataclass(frozen=True, eq=False)
class Expression(ops.Symbolic):
    """A node with Python's operators, so that a rule reads as its formula."""

    node: Node

    def _apply(self, op: ops.Op, operands: Sequence[object]) -> "Expression":
        return Expression(Apply(op, tuple(map(node_of, operands))))


def node_of(value: Any) -> Node:
    return value.node if isinstance(value, Expression) else value if isinstance(value, Node) else Constant(float(value))


class Gate(NamedTuple):
    """A slope that is 0 wherever the condition is, even for a gradient that is infinite or NaN."""

    condition: Any
    slope: Any = 1
    inverted: bool = False  # the gradient passes where the condition is 0


def _normal_density(x: Any) -> Any:
    return exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))


def _finite(x: Any) -> Any:
    """x as a factor of something that vanishes far from 0, where infinity would give NaN."""
    return ops.clamp(x, -1e9, 1e9)


def _gelu_tanh_gate(x: Any) -> Any:
    gate, linear = ops.gelu_tanh_gate(x), math.sqrt(8 / math.pi)
    return (gate - gate * gate) * (linear + 3 * 0.044715 * linear * ops.minimum(x * x, 1e18))


def _silu(x: Any) -> Any:
    gate = sigmoid(x)
    return gate + (gate - gate * gate) * _finite(x)


def _mish(x: Any) -> Any:
    gate = tanh(ops.softplus(x))
    return gate + (1 - gate * gate) * sigmoid(x) * _finite(x)


def _softplus(y: Any, x: Any, beta: Any, threshold: Any) -> Any:
    is_linear, slope = x * beta > threshold, sigmoid(x * beta)
    is_one_there = isinstance(threshold.node, Constant) and threshold.node.value >= 18  # a sigmoid, in fp32
    of_beta = Gate(is_linear, (x * slope - y) / beta, inverted=True)
    return slope if is_one_there else where(is_linear, 1, slope), of_beta, None


def _larger(a: Any, b: Any) -> Gate:
    """For a, in the maximum of both. Equals share the gradient."""
    return Gate(a < b, where(ops.equal(a, b), 0.5, 1), inverted=True)


def _clamp(y: Any, x: Any, low: Any, high: Any) -> Any:
    return Gate((x >= low) * (x <= high)), Gate((x < low) * (low < high)), Gate(ops.maximum(x > high, high < low))


# Each takes the result and the operands, and gives a slope for each operand: a value, a Gate, or None for no gradient.
# At a kink they give what PyTorch does.
SLOPES: Mapping[ops.Op, Callable[..., Sequence[Any]]] = {
    ops.add: lambda y, a, b: (1, 1),
    ops.subtract: lambda y, a, b: (1, -1),
    ops.multiply: lambda y, a, b: (b, a),
    ops.divide: lambda y, a, b: (1 / b, -(y / b)),
    ops.quotient: lambda y, a, b: (1 / b, -(y / b)),
    ops.next_power_of_two: lambda y, x: (x <= 0,),
    marks.dequantize: lambda y, a, b: (b, a),
    ops.negative: lambda y, x: (-1,),
    ops.where: lambda y, condition, a, b: (None, Gate(condition), Gate(condition, inverted=True)),
    ops.maximum: lambda y, a, b: (_larger(a, b), _larger(b, a)),
    ops.minimum: lambda y, a, b: (_larger(b, a), _larger(a, b)),
    ops.clamp: _clamp,
    marks.hardtanh: lambda y, x, low, high: (Gate((x > low) * (x < high)), Gate(x <= low), Gate(x >= high)),
    ops.relu: lambda y, x: (Gate(y),),  # the next layer's left operand serves, so nothing else is kept
    ops.leaky_relu: lambda y, x, slope: (where(x > 0, 1, slope), ops.minimum(x, 0)),
    ops.exp: lambda y, x: (y,),
    ops.sigmoid: lambda y, x: (y - y * y,),
    ops.tanh: lambda y, x: (1 - y * y,),
    ops.absolute: lambda y, x: ((x > 0) - (x < 0),),
    ops.square: lambda y, x: (x + x,),
    ops.sqrt: lambda y, x: (0.5 / y,),
    ops.rsqrt: lambda y, x: (y * y * y * -0.5,),
    ops.log: lambda y, x: (1 / x,),
    ops.log1p: lambda y, x: (1 / (1 + x),),
    ops.power: lambda y, x, exponent: (exponent * ops.power(x, exponent - 1), y * log(x)),
    ops.sin: lambda y, x: (cos(x),),
    ops.cos: lambda y, x: (-sin(x),),
    ops.erf: lambda y, x: (exp(-(x * x)) * (2 / math.sqrt(math.pi)),),
    ops.elu: lambda y, x, alpha: (where(x > 0, 1, alpha * exp(ops.minimum(x, 0))), ops.elu(ops.minimum(x, 0))),
    ops.silu: lambda y, x: (_silu(x),),
    ops.normal_cdf: lambda y, x: (_normal_density(x),),
    ops.gelu_erf: lambda y, x: (ops.normal_cdf(x) + _normal_density(x) * _finite(x),),
    ops.gelu_tanh_gate: lambda y, x: (_gelu_tanh_gate(x),),
    ops.gelu_tanh: lambda y, x: (ops.gelu_tanh_gate(x) + _gelu_tanh_gate(x) * _finite(x),),
    ops.softplus: _softplus,
    ops.mish: lambda y, x: (_mish(x),),
    ops.hardswish: lambda y, x: (Gate(x > -3, where(x < 3, x * (1 / 3) + 0.5, 1)),),
}

# Their slopes can leave the range of a 16-bit type where the gradient itself does not, so they are never rounded.
UNBOUNDED = (ops.divide, ops.quotient, marks.dequantize, ops.exp, ops.sqrt, ops.rsqrt, ops.log, ops.log1p, ops.power)
