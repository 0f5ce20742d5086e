"""The table of elementwise operations. A row gives an operation's meaning, its code and its cost."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from gemmweave.errors import ProgramError
from gemmweave.ir.accuracy import APPROXIMATE, ARITHMETIC, PERIODIC, Accuracy
from gemmweave.ir.dtypes import Numbers


def bind(title: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """All arguments of a call of the language's function `title`, by position. A wrong call is shown the right one."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        shown = (each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self")
        raise ProgramError(f"{title}({', '.join(map(str, shown))}): {error}") from None
    bound.apply_defaults()
    return bound.args


@dataclass(frozen=True, eq=False)
class Op:
    """Calling a row on traced values records it. Its parameters are those of `numpy`."""

    name: str  # a function's name, or an operator's symbol
    numpy: Callable[..., Any]
    cpp: str  # for exports: an expression on floats, with {0}, {1}, ... `larger` and `smaller` pass NaN on
    _: KW_ONLY
    cuda: str = ""  # the same for kernels. By default, the function of its name in include/epilogue/math.cuh
    cost: int = 1  # instructions per element, for the planner
    special: int = 0  # how many of those go to the special-function units
    accuracy: Accuracy = ARITHMETIC
    onednn: str = ""  # oneDNN's algorithm, if it has one. The export's value.hpp mends its special cases
    has_precise: bool = False  # its function has a slower form, for kernels that round nothing to 16 bits

    def in_cuda(self, *operands: str, precise: bool = False) -> str:
        form = "</*Precise=*/true>" if precise and self.has_precise else ""
        return self.cuda.format(*operands) or f"gw::{self.name}{form}({', '.join(operands)})"

    def __call__(self, *args: object, **kwargs: object) -> Any:
        operands = bind(f"gw.{self.name}", inspect.signature(self.numpy), args, kwargs)
        for operand in operands:
            if isinstance(operand, Symbolic):
                return operand._apply(self, operands)
        advice = "use it inside a gw.fuse function, on the function's arguments"
        raise ProgramError(f"gw.{self.name} got no traced value; {advice}")


@cache
def _tail_series() -> Any:
    """log(erfc(z) / t) + z^2 is smooth in t = 2 / (2 + z): a short series gives 13 digits."""

    def smooth(t: float) -> float:
        z = 2 / t - 2
        return math.log(math.erfc(z) / t) + z * z

    return np.polynomial.Chebyshev.interpolate(np.vectorize(smooth), 20, domain=(2 / 28, 1))


def _normal_cdf(x: Numbers) -> Any:
    """NumPy has no erf, and math.erf on each element is a hundred times slower than this."""
    z = np.minimum(np.abs(x, dtype=np.float64) / math.sqrt(2), 26)
    t = 2 / (2 + z)
    tail = 0.5 * t * np.exp(_tail_series()(t) - z * z)
    return np.where(x < 0, tail, 1 - tail).astype(x.dtype)


def _erf(x: Numbers) -> Any:
    near = x * (2 / math.sqrt(math.pi)) * (1 - x * x / 3)
    far = 2 * _normal_cdf(x.astype(np.float64) * math.sqrt(2)) - 1  # near 0 this cancels
    return np.where(np.abs(x) < 1e-3, near, far).astype(x.dtype)


def _softplus(x: Numbers, beta: Any = 1, threshold: Any = 20) -> Any:
    return np.where(x * beta > threshold, x, np.logaddexp(0, x * beta) / beta)


def _elu(x: Numbers, alpha: Any = 1) -> Any:
    return np.where(x > 0, x, alpha * np.expm1(x))


def _sigmoid(x: Numbers) -> Any:
    return 1 / (1 + np.exp(-x))


def _gated(x: Numbers, gate: Numbers) -> Any:
    """x times a gate that goes to 0 far below zero. Minus infinity is made finite first, so that it gives 0."""
    return np.maximum(x, -1e30) * gate


def _gelu_tanh_gate(x: Numbers) -> Any:
    return _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))  # (1 + tanh u) / 2 = sigmoid 2u


def _gelu_tanh(x: Numbers) -> Any:
    return _gated(x, _gelu_tanh_gate(x))


def _maximum(a: Numbers, b: Numbers) -> Any:
    """The GPU's maximum, for which -0 is less than +0. Which of them NumPy's own gives depends on the CPU."""
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


def _minimum(a: Numbers, b: Numbers) -> Any:
    return -_maximum(-a, -b)


def _clamp(x: Numbers, low: Any = -math.inf, high: Any = math.inf) -> Any:
    return _minimum(_maximum(x, low), high)


def _where(condition: Numbers, a: Numbers, b: Numbers) -> Any:
    return np.where(condition != 0, a, b)


def _next_power_of_two(x: Numbers) -> Any:
    """For a positive number, the least power of two that is no smaller. Any other stays."""
    fraction, exponent = np.frexp(x)
    return np.where((fraction > 0.5) & np.isfinite(x), np.ldexp(np.ones_like(x), exponent), x)


def _comparison(symbol: str, numpy: Callable[..., Any]) -> Op:
    return Op(symbol, numpy, f"{{0}} {symbol} {{1}}", cuda=f"float({{0}} {symbol} {{1}})")


_approximate = partial(Op, accuracy=APPROXIMATE, special=1)  # for what uses the special-function units

add = Op("+", lambda a, b: a + b, "{0} + {1}", cuda="({0} + {1})", onednn="binary_add")
subtract = Op("-", lambda a, b: a - b, "{0} - {1}", cuda="({0} - {1})", onednn="binary_sub")
multiply = Op("*", lambda a, b: a * b, "{0} * {1}", cuda="({0} * {1})", onednn="binary_mul")
divide = _approximate("/", lambda a, b: a / b, "{0} / {1}", cuda="gw::divide({0}, {1})", cost=6, onednn="binary_div")
negative = Op("-", lambda x: -x, "-{0}", cuda="(-{0})", cost=0)
less = _comparison("<", lambda a, b: a < b)
less_equal = _comparison("<=", lambda a, b: a <= b)
greater = _comparison(">", lambda a, b: a > b)
greater_equal = _comparison(">=", lambda a, b: a >= b)
equal = _comparison("==", lambda a, b: a == b)
not_equal = _comparison("!=", lambda a, b: a != b)
where = Op("where", _where, "{0} != 0 ? {1} : {2}")
maximum = Op("maximum", _maximum, "larger({0}, {1})")
minimum = Op("minimum", _minimum, "smaller({0}, {1})")
clamp = Op("clamp", _clamp, "smaller(larger({0}, {1}), {2})", cost=2)
relu = Op("relu", lambda x: np.maximum(x, 0) + 0, "{0} <= 0 ? 0 : {0}", onednn="eltwise_relu")  # -0 + 0 is +0
leaky_relu = Op("leaky_relu", lambda x, slope=0.01: np.where(x < 0, slope * x, x), "{0} < 0 ? {1} * {0} : {0}", cost=2)
exp = _approximate("exp", lambda x: np.exp(x), "std::exp({0})", cost=4)
sigmoid = _approximate("sigmoid", _sigmoid, "1 / (1 + std::exp(-{0}))", cost=8, special=2)
tanh = _approximate("tanh", lambda x: np.tanh(x), "std::tanh({0})", cost=12, special=2)
absolute = Op("abs", lambda x: np.abs(x), "std::fabs({0})", cost=0)
square = Op("square", lambda x: x * x, "{0} * {0}")
sqrt = _approximate("sqrt", lambda x: np.sqrt(x), "std::sqrt({0})", cost=4)
rsqrt = _approximate("rsqrt", lambda x: 1 / np.sqrt(x), "1 / std::sqrt({0})", cost=4)
log = _approximate("log", lambda x: np.log(x), "std::log({0})", cost=11)
log1p = _approximate("log1p", lambda x: np.log1p(x), "std::log1p({0})", cost=8)
power = _approximate("power", lambda x, exponent: x**exponent, "std::pow({0}, {1})", cost=9, special=2)  # not an int
sin = Op("sin", lambda x: np.sin(x), "std::sin({0})", cuda="angles.sin({0})", cost=7, special=1, accuracy=PERIODIC)
cos = Op("cos", lambda x: np.cos(x), "std::cos({0})", cuda="angles.cos({0})", cost=7, special=1, accuracy=PERIODIC)
erf = _approximate("erf", _erf, "std::erf({0})", cost=19, has_precise=True)
elu = _approximate("elu", _elu, "{0} > 0 ? {0} : {1} * std::expm1({0})", cost=12)

_SILU = "larger({0}, -1e30f) / (1 + std::exp(-{0}))"
_GELU = "larger({0}, -1e30f) / 2 * std::erfc({0} * -0.70710678f)"
_GELU_TANH = "larger({0}, -1e30f) / (1 + std::exp({0} * -1.59576912f * (1 + 0.044715f * {0} * {0})))"
silu = _approximate("silu", lambda x: _gated(x, _sigmoid(x)), _SILU, cost=8, special=2, onednn="eltwise_swish, 1")
gelu_erf = _approximate(
    "gelu", lambda x: _gated(x, _normal_cdf(x)), _GELU, cost=12, onednn="eltwise_gelu_erf", has_precise=True
)
gelu_tanh = _approximate("gelu_tanh", _gelu_tanh, _GELU_TANH, cost=9, special=2, onednn="eltwise_gelu_tanh")

# For quantising, whose codes must be those of a division that is rounded to nearest.
quotient = Op("quotient", lambda a, b: a / b, "{0} / {1}", cost=10, special=1)
_NEXT_POWER = "{0} > 0 && std::isfinite({0}) ? std::exp2(std::ceil(std::log2(double({0})))) : {0}"
next_power_of_two = Op("next_power_of_two", _next_power_of_two, _NEXT_POWER, cost=5)

# The factors of x in the two GELUs, which their slopes need. Beside the GELU itself they cost next to nothing.
_GELU_TANH_GATE = "1 / (1 + std::exp({0} * -1.59576912f * (1 + 0.044715f * {0} * {0})))"
normal_cdf = _approximate(
    "normal_cdf", _normal_cdf, "std::erfc({0} * -0.70710678f) / 2", cost=3, special=0, has_precise=True
)
gelu_tanh_gate = _approximate("gelu_tanh_gate", _gelu_tanh_gate, _GELU_TANH_GATE, cost=2, special=0)

_SOFTPLUS = "{0} * {1} > {2} ? {0} : (larger({0} * {1}, 0) + std::log1p(std::exp(-std::fabs({0} * {1})))) / {1}"
_MISH = "larger({0}, -1e30f) * std::tanh(std::log1p(std::exp({0})))"
_HARDSWISH = "larger({0}, -1e30f) * (smaller(larger({0} + 3, 0), 6) / 6)"
softplus = _approximate("softplus", _softplus, _SOFTPLUS, cost=15, special=2)
mish = _approximate("mish", lambda x: _gated(x, np.tanh(np.logaddexp(0, x))), _MISH, cost=11, special=2)
hardswish = Op("hardswish", lambda x: _gated(x, _clamp(x + 3, 0, 6) / 6), _HARDSWISH, cost=6)


def as_method(op: Op, reflected: bool = False) -> Callable[["Symbolic", object], Any]:
    return lambda self, other: self._apply(op, (other, self) if reflected else (self, other))


class Symbolic(ABC):
    """A value that records the operations applied to it, by their rows or by Python's operators."""

    @abstractmethod
    def _apply(self, op: Op, operands: Sequence[object]) -> Any: ...

    def __neg__(self) -> Any:
        return self._apply(negative, (self,))

    __add__, __radd__ = as_method(add), as_method(add, reflected=True)
    __sub__, __rsub__ = as_method(subtract), as_method(subtract, reflected=True)
    __mul__, __rmul__ = as_method(multiply), as_method(multiply, reflected=True)
    __truediv__, __rtruediv__ = as_method(divide), as_method(divide, reflected=True)
    __lt__, __le__ = as_method(less), as_method(less_equal)
    __gt__, __ge__ = as_method(greater), as_method(greater_equal)
