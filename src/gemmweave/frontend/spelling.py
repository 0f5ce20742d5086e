"""What PyTorch's and NumPy's functions and methods mean on traced values. Neither library is imported here.

Each entry has the parameters of the function of its name. A method is PyTorch's function with the value first.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from gemmweave.errors import ProgramError
from gemmweave.frontend import rearrange, reductions
from gemmweave.frontend.functions import gelu, layer_norm, power, rms_norm, traced
from gemmweave.frontend.rearrange import axis_of, whole_number
from gemmweave.frontend.recorder import is_host_number
from gemmweave.frontend.reductions import Selected
from gemmweave.frontend.tensor import Number, Tensor
from gemmweave.frontend.types import has_own_type, is_condition
from gemmweave.ir import ops
from gemmweave.ir.nodes import Cast
from gemmweave.transforms import marks

Table = Mapping[str, Callable[..., Any]]


def _unary(op: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda input: op(input)


def _binary(op: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda input, other: op(input, other)


def _scaled(op: ops.Op) -> Callable[..., Any]:
    return lambda input, other, *, alpha=None: op(input, other if alpha is None else other * alpha)


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    return ops.clamp(input, -math.inf if min is None else min, math.inf if max is None else max)


_SAME_NAME = (ops.exp, ops.tanh, ops.sin, ops.cos, ops.log, ops.log1p, ops.sqrt, ops.square)  # in both libraries
_ACTIVATIONS = (ops.relu, ops.silu, ops.sigmoid, ops.mish, ops.hardswish, ops.erf, ops.rsqrt)

# From floats to floats, element by element. The torch.compile back end reads these too.
ELEMENTWISE: Table = {
    **{op.name: _unary(op) for op in (*_SAME_NAME, *_ACTIVATIONS)},
    "add": _scaled(ops.add),
    **dict.fromkeys(("sub", "subtract"), _scaled(ops.subtract)),
    **dict.fromkeys(("mul", "multiply"), _binary(ops.multiply)),
    **dict.fromkeys(("div", "divide", "true_divide", "truediv"), _binary(ops.divide)),
    **dict.fromkeys(("neg", "negative"), _unary(ops.negative)),
    **dict.fromkeys(("abs", "absolute"), _unary(ops.absolute)),
    **dict.fromkeys(("clamp", "clip"), _clamp),
    "reciprocal": lambda input: ops.divide(1, input),
    "pow": lambda input, exponent: power(input, exponent),
    "maximum": _binary(ops.maximum),
    "minimum": _binary(ops.minimum),
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "hardtanh": lambda input, min_val=-1, max_val=1: marks.hardtanh(input, min_val, max_val),
    "relu6": lambda input: marks.hardtanh(input, 0, 6),
    "leaky_relu": lambda input, negative_slope=0.01: ops.leaky_relu(input, negative_slope),
    "gelu": lambda input, approximate="none": gelu(input, approximate),
    "softplus": lambda input, beta=1, threshold=20: ops.softplus(input, beta, threshold),
    "elu": lambda input, alpha=1: ops.elu(input, alpha),
    **dict.fromkeys(("logsigmoid", "log_sigmoid"), lambda input: -ops.softplus(-input)),
}


# Conditions.


def _on_conditions(op: Callable[..., Any]) -> Callable[..., Any]:
    def bitwise(*operands: Any) -> Any:
        recorder = next(each.recorder for each in operands if isinstance(each, Tensor))
        if not all(is_condition(recorder.node_of(each, "a bitwise operator")) for each in operands):
            raise ProgramError("a bitwise operator takes only comparisons and bool arrays; compare a number with != 0")
        return op(*operands)

    return bitwise


def _on_truths(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: op(*(each != 0 for each in operands))


_LOGIC: Table = {"and": ops.multiply, "or": ops.maximum, "xor": ops.not_equal, "not": lambda x: x == 0}
_COMPARISONS = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "ne": "not_equal"}
CONDITIONS: Table = {
    **{name: _binary(getattr(ops, name)) for name in _COMPARISONS.values()},
    **{f"bitwise_{name}": _on_conditions(op) for name, op in _LOGIC.items()},
    **{f"logical_{name}": _on_truths(op) for name, op in _LOGIC.items()},
    "where": lambda condition, input, other: ops.where(condition, input, other),
}


# Layers.


def _matmul(input: Any, other: Any) -> Any:
    return input @ other if isinstance(input, Tensor) else other.__rmatmul__(input)


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    product = _matmul(input, weight.T)
    return product if bias is None else product + bias


def _normalized(input: Tensor, normalized_shape: Any) -> Tensor:
    sizes = tuple(
        map(operator.index, normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape])
    )
    if sizes != tuple(input.shape[-1:]):
        raise ProgramError(
            f"a norm runs over the last axis, which has {input.shape[-1]} elements, and not over {sizes}"
        )
    return input


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    return rms_norm(_normalized(input, normalized_shape), weight, RMS_NORM_EPS if eps is None else eps)


RMS_NORM_EPS = 2.0**-23  # PyTorch's default, since it computes that norm in fp32


def _dropout(input: Any, p: Any = 0.5, training: bool = True, *, train: bool | None = None) -> Any:
    if (training if train is None else train) and (isinstance(p, Tensor) or p):
        raise ProgramError(
            "dropout in training needs random numbers, and a fused function draws none; pass "
            "mask = torch.rand(shape, device=device) >= p as an argument, and write h * mask / (1 - p)"
        )
    return input


def _glu(input: Tensor, dim: Any = -1) -> Any:
    value, gate = _sections(input, 2, dim)
    return value * ops.sigmoid(gate)


def _cross_entropy(
    input: Tensor,
    target: Any,
    *,
    ignore_index: Any = -100,
    reduction: str = "mean",
    label_smoothing: Any = 0.0,
) -> Any:
    if input.ndim > 2:
        raise ProgramError(
            "PyTorch's cross_entropy takes the second axis for the classes; flatten the leading ones, or use "
            "gw.cross_entropy, which takes the last"
        )
    return reductions.cross_entropy(input, target, ignore_index, reduction, label_smoothing)


# Reductions.


def _typed(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
        if not isinstance(keepdim, int):  # NumPy's third parameter is the type
            keepdim, dtype = False, keepdim
        result = function(input, dim, keepdim)
        return result if dtype is None else result.to(dtype)

    return reduce


def _softmax(function: Callable[..., Any]) -> Callable[..., Any]:
    def along(input: Tensor, dim: Any, dtype: Any = None) -> Any:
        if dim is None and input.ndim > 1:
            raise ProgramError(f"{function.__name__} of `{input}` has no dim; write dim=-1")
        return function(input, dim) if dtype is None else function(input, dim).to(dtype)

    return along


def _argmin(input: Tensor, dim: Any, keepdim: bool) -> Tensor:
    return reductions.argmax(-input, dim, keepdim)


def _extreme(elementwise: ops.Op, values: Callable[..., Any], indices: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
        if (isinstance(dim, Tensor) and not isinstance(dim, Number)) or is_host_number(dim):
            return elementwise(input, dim)
        if dim is None:
            return values(input, dim, keepdim)
        return Selected(values(input, dim, keepdim, monoid=marks.FIRST_MAX), indices(input, dim, keepdim))

    return extreme


def _topk(input: Tensor, k: Any, dim: Any = -1, largest: bool = True, sorted: bool = True) -> Selected:
    values, indices = reductions.topk(input if largest else -input, k, dim)
    return Selected(values if largest else -values, indices)


def _norm(input: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(p, Tensor) or p not in (2, "fro"):
        raise ProgramError(f"norm: p is {p!r}; for any but 2, write it with sum or amax")
    return ops.sqrt(reductions.total(input * input, dim, keepdim))


def _variance(input: Tensor, dim: Any, *, keepdim: bool = False, correction: Any = 1, unbiased: Any = None) -> Any:
    count = input.shape[axis_of(input, dim, "var")] - (correction if unbiased is None else int(unbiased))
    return reductions.total(ops.square(input - reductions.mean(input, dim, keepdims=True)), dim, keepdim) / count


def _deviation(input: Tensor, dim: Any, *, keepdim: bool = False, correction: Any = 1, unbiased: Any = None) -> Any:
    return ops.sqrt(_variance(input, dim, keepdim=keepdim, correction=correction, unbiased=unbiased))


def _gather(input: Tensor, dim: Any, index: Any) -> Any:
    has, wanted = (input.recorder.shape_now(each.node) for each in (traced("gather", index), input))
    if axis_of(input, dim, "gather") != input.ndim - 1 or has != (*wanted[:-1], index.shape[-1]) or has[-1] != 1:
        raise ProgramError("gather takes one element of each row, as in logits.gather(-1, labels[..., None])")
    return reductions.pick(input, index, "gather")


# Shapes.


def _sizes(given: Sequence[Any]) -> Sequence[Any]:
    """Sizes may come one by one, or together."""
    return given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given


def _reshape(input: Tensor, *sizes: Any, shape: Sequence[Any] = ()) -> Tensor:
    return rearrange.reshape(input, _sizes(sizes) or shape)


def _unflatten(input: Tensor, dim: Any, sizes: Sequence[Any]) -> Tensor:
    axis = axis_of(input, dim, "unflatten")
    return rearrange.reshape(input, sizes, range(axis, axis + 1))


def _transpose(input: Tensor, *axes: Any, dim0: Any = None, dim1: Any = None) -> Tensor:
    """Two axes are swapped, as in PyTorch. Any other number are an order, as in NumPy."""
    axes = (*axes, *(each for each in (dim0, dim1) if each is not None))
    if len(axes) == 2:
        return rearrange.swap_axes(input, *axes)
    return rearrange.permute(input, _sizes(axes) or range(input.ndim)[::-1])


def _numpys_transpose(input: Tensor, *axes: Any) -> Tensor:
    """A matrix's two axes are an order. NumPy refuses two axes of any other array, so those are still swapped."""
    return rearrange.permute(input, axes) if len(axes) == input.ndim == 2 else _transpose(input, *axes)


def _split(tensor: Tensor, split_size_or_sections: Any, dim: Any = 0) -> tuple[Tensor, ...]:
    axis, sizes = axis_of(tensor, dim, "split"), split_size_or_sections
    length = tensor.shape[axis]
    if not isinstance(sizes, Sequence):
        size = whole_number(sizes, "split: the size")
        sizes = [min(size, length - start) for start in range(0, length, size)] if size > 0 else [size]
    sizes = [whole_number(each, "split: a size") for each in sizes]
    if sum(sizes) != length or min(sizes, default=0) < 0:
        raise ProgramError(f"split: the sizes {sizes} do not add up to the {length} of `{tensor}`")
    return rearrange.split(tensor, list(accumulate(sizes)), axis)


def _chunk(input: Tensor, chunks: Any, dim: Any = 0) -> tuple[Tensor, ...]:
    count, length = whole_number(chunks, "chunk: the count"), input.shape[axis_of(input, dim, "chunk")]
    if count < 1:
        raise ProgramError(f"chunk: the count is {count}; give 1 or more")
    return _split(input, -(-length // count) if length else [0] * count, dim)


def _sections(ary: Tensor, indices_or_sections: Any, axis: Any = 0) -> tuple[Tensor, ...]:
    """NumPy's split."""
    axis = axis_of(ary, axis, "split")
    if isinstance(indices_or_sections, Sequence):
        return rearrange.split(ary, [*indices_or_sections, ary.shape[axis]], axis)
    count = whole_number(indices_or_sections, "split: the count")
    if count < 1 or ary.shape[axis] % count:
        raise ProgramError(
            f"`{ary}` has {ary.shape[axis]} elements along axis {axis}, which are no {count} equal parts"
        )
    return _chunk(ary, count, axis)


def _clone(input: Tensor) -> Tensor:
    return input.alias(made=input.untransposed.node, writes=[], seen=0, cast_to=None, keeps_type=True)


def _detach(input: Tensor) -> Tensor:
    value = input.untransposed.node
    if not value.dtype.is_float:
        return input
    detached = marks.detach(input.untransposed).node
    return input.alias(made=Cast(detached, value.dtype) if has_own_type(value) else detached, seen=len(input.writes))


_CASTS = {"float": "fp32", "half": "fp16", "bfloat16": "bf16", "bool": "bool", "int": "int32", "long": "int64"}

PYTORCH: Table = {
    **ELEMENTWISE,
    **CONDITIONS,
    **{short: CONDITIONS[name] for short, name in _COMPARISONS.items()},
    "eq": _binary(ops.equal),
    "masked_fill": lambda input, mask, value: ops.where(mask, value, input),
    **dict.fromkeys(("matmul", "mm", "bmm"), _matmul),
    "addmm": lambda input, mat1, mat2: _matmul(mat1, mat2) + input,
    "linear": _linear,
    "layer_norm": lambda input, normalized_shape, weight=None, bias=None, eps=1e-5: layer_norm(
        _normalized(input, normalized_shape), weight, bias, eps
    ),
    "rms_norm": _rms_norm,
    "normalize": lambda input, p=2, dim=1, eps=1e-12: input / ops.maximum(_norm(input, p, dim, keepdim=True), eps),
    "dropout": _dropout,
    "glu": _glu,
    "cross_entropy": _cross_entropy,
    "softmax": _softmax(reductions.softmax),
    "log_softmax": _softmax(reductions.log_softmax),
    "sum": _typed(reductions.total),
    **{name: _typed(getattr(reductions, name)) for name in ("mean", "amax", "amin", "argmax", "logsumexp")},
    "argmin": _typed(_argmin),
    "max": _extreme(ops.maximum, reductions.amax, reductions.argmax),
    "min": _extreme(ops.minimum, reductions.amin, _argmin),
    "topk": _topk,
    "norm": _norm,
    "var": _variance,
    "std": _deviation,
    "gather": _gather,
    **dict.fromkeys(("cat", "concat", "concatenate"), lambda tensors, dim=0: rearrange.concat(tensors, dim)),
    "stack": lambda tensors, dim=0: rearrange.stack(tensors, dim),
    "chunk": _chunk,
    "split": _split,
    "unbind": lambda input, dim=0: tuple(rearrange.squeeze(each, dim) for each in _split(input, 1, dim)),
    **dict.fromkeys(("view", "reshape"), _reshape),
    **dict.fromkeys(("view_as", "reshape_as"), lambda input, other: rearrange.reshape(input, other.shape)),
    "flatten": lambda input, start_dim=0, end_dim=-1: rearrange.flatten(input, start_dim, end_dim),
    "unflatten": _unflatten,
    "unsqueeze": lambda input, dim: rearrange.unsqueeze(input, dim),
    "squeeze": lambda input, dim=None: rearrange.squeeze(input, dim),
    "t": lambda input: input.T,
    "transpose": _transpose,
    "swapaxes": rearrange.swap_axes,
    "permute": lambda input, *order, dims=(): rearrange.permute(input, _sizes(order) or dims),
    "expand": lambda input, *sizes: rearrange.expand(input, _sizes(sizes)),
    "broadcast_to": lambda input, shape: rearrange.expand(input, shape),
    "expand_as": lambda input, other: rearrange.expand(input, other.shape),
    "contiguous": lambda input: _clone(input).alias(order="row") if input.is_transposed else input,
    "detach": _detach,
    "clone": _clone,
}

METHODS: Table = {
    **{name: function for name, function in PYTORCH.items() if name not in ("cat", "concat", "concatenate", "stack")},
    **{name: partial(lambda dtype, input: input.to(dtype), dtype) for name, dtype in _CASTS.items()},
    **dict.fromkeys(("type", "type_as"), lambda input, other: input.to(other)),
    "astype": lambda input, dtype, copy=True: (_clone(input) if copy else input).to(dtype),
    "copy": _clone,
    "where": lambda input, condition, other: ops.where(condition, input, other),
    "size": lambda input, dim=None: input.shape if dim is None else input.shape[axis_of(input, dim, "size")],
    "dim": lambda input: input.ndim,
    "numel": lambda input: math.prod(input.shape),
}

_SHARED = "add subtract multiply divide negative absolute reciprocal maximum minimum matmul"
_SHARED += " sum mean amax amin argmax argmin concatenate stack reshape squeeze swapaxes broadcast_to"
NUMPY: Table = {
    **{name: PYTORCH[name] for name in (*_SHARED.split(), *(op.name for op in _SAME_NAME))},
    **CONDITIONS,
    "equal": PYTORCH["eq"],
    "invert": PYTORCH["bitwise_not"],
    "power": PYTORCH["pow"],
    "var": partial(_variance, correction=0),
    "std": partial(_deviation, correction=0),
    "max": PYTORCH["amax"],
    "min": PYTORCH["amin"],
    "clip": lambda a, a_min=None, a_max=None: _clamp(a, a_min, a_max),
    "expand_dims": PYTORCH["unsqueeze"],
    "transpose": lambda a, axes=(): _transpose(a, axes),
    "split": lambda ary, indices_or_sections, dim=0: list(_sections(ary, indices_or_sections, dim)),
}

# Those that differ from PyTorch's. The arrays' library decides, and without one, the keywords.
NUMPYS_METHODS: Table = {
    **{name: NUMPY[name] for name in ("max", "min", "var", "std")},
    "flatten": lambda input, *axes: _clone(rearrange.flatten(input, *axes)),
    "transpose": _numpys_transpose,
}
