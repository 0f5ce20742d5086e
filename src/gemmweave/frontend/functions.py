"""The public operations that are more than one row of the elementwise table."""

import functools
import inspect
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from gemmweave.errors import ProgramError
from gemmweave.frontend.recorder import advice_for_several
from gemmweave.frontend.tensor import Number, Tensor
from gemmweave.frontend.types import integer_type
from gemmweave.ir import composites, ops
from gemmweave.ir.composites import Composite, CompositeOp
from gemmweave.ir.dtypes import UINT8
from gemmweave.ir.nodes import Cast, Constant, Load

P = ParamSpec("P")
R = TypeVar("R")


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Marks a `gw.*` function or a route's method, so that a wrong keyword or count gets a ProgramError."""
    signature = inspect.signature(function)
    title = f"{'by' if 'self' in signature.parameters else 'gw'}.{function.__name__}"

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        ops.bind(title, signature, args, kwargs)
        return function(*args, **kwargs)

    return checked


@public
def gelu(x: Any, approximate: str = "none") -> Any:
    """GELU by erf, or by tanh with `approximate="tanh"`."""
    if approximate not in ("none", "tanh"):
        raise ProgramError(f"gw.gelu: approximate is {approximate!r}; use 'none' or 'tanh'")
    return ops.gelu_tanh(x) if approximate == "tanh" else ops.gelu_erf(x)


@public
def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Any:
    """Normalises the last axis to mean 0 and variance 1, then scales and shifts it."""
    scaled = _norm(composites.layer_norm, x, weight, eps)
    return scaled if bias is None else scaled + bias


@public
def rms_norm(x: Any, weight: Any = None, eps: Any = 1e-5) -> Any:
    """Normalises the last axis to a mean square of 1, then scales it."""
    return _norm(composites.rms_norm, x, weight, eps)


def power(x: Any, exponent: Any) -> Any:
    """`x ** exponent`. One of them is a constant, or an int argument."""
    if isinstance(exponent, Number) and isinstance(exponent.example, numbers.Integral):
        exponent = operator.index(exponent)
    if not isinstance(x, Tensor) and not isinstance(exponent, Tensor):
        return x**exponent
    if isinstance(exponent, Tensor):
        if isinstance(x, Tensor) or not x > 0:
            raise ProgramError(f"**: the exponent `{exponent}` is no constant; for a positive base, use exp and log")
        if isinstance(x, numbers.Integral) and integer_type(exponent.node):
            raise ProgramError(
                f"**: {x} to the integers `{exponent}` would not be exact; for floats, write {x}.0 there"
            )
        return ops.exp(exponent * math.log(x))
    constant = x.recorder.node_of(exponent, "**")
    assert isinstance(constant, Constant)
    value = constant.value
    if not math.isfinite(value):
        raise ProgramError(f"**: the exponent is {value}; give a finite number")
    if abs(value) == 0.5:
        return ops.sqrt(x) if value > 0 else ops.rsqrt(x)
    if not value.is_integer():
        return ops.power(x, value)
    result = ops.where(x, 1, 1) if value == 0 else x if abs(value) > 1 else x * 1
    for bit in f"{abs(int(value)):b}"[1:]:  # by squaring, which keeps the sign of a negative base
        result = result * result * x if bit == "1" else result * result
    return 1 / result if value < 0 else result


@public
def packbits(x: Any) -> Any:
    """One bit for each element, set where it is not 0: eight to a uint8 along the last axis, lowest first.

    It can only be returned, perhaps transposed.
    """
    if not traced("packbits", x).node.shape:
        raise ProgramError("gw.packbits takes an array, and got a single number")
    return Tensor(x.recorder, Cast(x.node, UINT8))


@public
def unpackbits(mask: Any, count: int) -> Any:
    """The first `count` bits of each row of a uint8 argument, lowest first, as 0 or 1."""
    load = traced("unpackbits", mask).node
    if not (isinstance(load, Load) and load.dtype is UINT8 and load.shape):
        raise ProgramError(f"gw.unpackbits got `{mask}`; give it an argument of uint8, or a view of one")
    count = operator.index(count) if isinstance(count, Number) else count
    if not isinstance(count, int):
        raise ProgramError(f"gw.unpackbits: count is {count!r}; give a whole number of bits")
    bits = mask.recorder.checked(Load(load.argument, load.view, bits=count))
    return Tensor(mask.recorder, bits) != 0  # a computed value, of which there are no views


def _norm(op: CompositeOp, x: Any, weight: Any, eps: Any) -> Any:
    recorder = traced(op.name, x).recorder
    rows, eps = x.node, recorder.node_of(eps, op.name)
    if not rows.shape or eps.shape:
        raise ProgramError(f"gw.{op.name} takes an array and a single number for eps")
    if isinstance(weight, Sequence | numbers.Real | np.generic | Number):
        raise ProgramError(
            f"gw.{op.name}: weight is `{weight}`, and must be an array. There is no normalized_shape, since a norm "
            "runs over the last axis, and eps goes by keyword; to scale by a number, multiply the result"
        )
    normal = Tensor(recorder, Composite(op, (rows, eps)))
    return normal if weight is None else normal * weight


def traced(name: str, x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        advice = advice_for_several(x) or "use it inside a gw.fuse function, on the function's arguments"
        raise ProgramError(f"gw.{name} got a {type(x).__name__}; {advice}")
    return x
