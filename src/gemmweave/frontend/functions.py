"""The public operations that are more than one row of the elementwise table."""

from dataclasses import replace
from typing import Any

from gemmweave.errors import ProgramError
from gemmweave.frontend.tensor import Tensor
from gemmweave.ir import ops
from gemmweave.ir.graph import Norm


def gelu(x: Any, approximate: str = "none") -> Any:
    """GELU by erf, or by tanh with `approximate="tanh"`."""
    if approximate not in ("none", "tanh"):
        raise ProgramError(f"gw.gelu: approximate is {approximate!r}; use 'none' or 'tanh'")
    return ops.gelu_tanh(x) if approximate == "tanh" else ops.gelu_erf(x)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Any:
    """Normalises the last axis to mean 0 and variance 1, then scales and shifts it."""
    scaled = _norm("layer_norm", x, weight, eps, centered=True)
    return scaled if bias is None else scaled + bias


def rms_norm(x: Any, weight: Any = None, eps: Any = 1e-5) -> Any:
    """Normalises the last axis to a mean square of 1, then scales it."""
    return _norm("rms_norm", x, weight, eps, centered=False)


def absmax(x: Any) -> Any:
    """The largest magnitude among all elements, in fp32. It can only be returned."""
    tensor = replace(_traced("absmax", x), transposed=False)
    tensor.recorder.node_of(tensor, "absmax")
    return replace(tensor, reduction="absmax")


def _norm(name: str, x: Any, weight: Any, eps: Any, centered: bool) -> Any:
    recorder = _traced(name, x).recorder
    value, eps = recorder.node_of(x, name), recorder.node_of(eps, name)
    if not value.shape or eps.shape:
        raise ProgramError(f"gw.{name} takes an array and a single number for eps")
    normal = Tensor(recorder, recorder.add(Norm(value.shape, value, eps, centered)))
    return normal if weight is None else normal * weight


def _traced(name: str, x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        raise ProgramError(f"gw.{name} got a {type(x).__name__}; use it inside a gw.fuse function")
    return x
