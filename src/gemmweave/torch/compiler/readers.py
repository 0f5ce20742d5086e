"""Reads the nodes of Dynamo's graph as actions.

Each reader has the signature of the PyTorch function of its name, and takes nodes where that takes tensors. Most take
their meaning from the tracer's own table.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

import gemmweave as gw
from gemmweave.frontend.routing import grouped_product
from gemmweave.frontend.spelling import CONDITIONS, ELEMENTWISE, PYTORCH, RMS_NORM_EPS
from gemmweave.torch.compiler.actions import Action, Kept, Kind, name_of, nodes_between, same
from gemmweave.torch.compiler.effects import example, has_effects, storages, symbol, writes
from gemmweave.torch.compiler.scaled import scaled_mm, scaled_mm_v2


def read_action(node: Node) -> Action | None:
    name = name_of(node)
    reader = _READERS.get(_OPERATORS.get(name) or name.removesuffix("_"))
    if name == "where" and node.op == "call_method":
        reader = _where_method
    if not reader or example(node) is None or not _bound(reader, node):
        return None
    action = reader(*node.args, **node.kwargs)
    if not action or (action.since and any(map(has_effects, nodes_between(action.since, node)))):
        return None
    operands = tuple(map(_constant, action.operands))
    nodes = [each for each in operands if isinstance(each, Node)]
    takes_numbers = action.kind in (Kind.ELEMENTWISE, Kind.NORM)
    if not all(example(each) is not None or (takes_numbers and symbol(each) is not None) for each in nodes):
        return None
    action = action._replace(operands=operands, in_place=writes(node))
    if not action.nodes or (action.in_place and storages(node) != storages(action.nodes[0])):
        return None
    shares_memory = any(storages(node) & storages(each) for each in action.nodes)
    return action._replace(is_view=shares_memory and not action.in_place)


def _bound(function: Callable[..., Any], node: Node) -> dict[str, Any]:
    try:
        return dict(inspect.signature(function).bind(*node.args, **node.kwargs).arguments)
    except TypeError:
        return {}


def _constant(operand: Any) -> Any:
    """A symbol that PyTorch has already fixed, as its number. Any other stays a value that is known at run time."""
    value = symbol(operand)
    return operand if value is None or value.node.expr.free_symbols else value.node.pytype(value.node.expr)


def _axis(tensor: Any, dim: Any) -> int | None:
    """The one axis that `dim` names, counted from the first."""
    dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
    rank = 0 if example(tensor) is None else example(tensor).ndim
    return dim % rank if type(dim) is int and rank else None


@dataclass(frozen=True)
class Spelled:
    """An entry of the tracer's table, as a function of one call's operands. The last ones go by these keywords."""

    function: str
    keywords: tuple[str, ...] = ()
    member: int | None = None  # of its results, if it has several

    @property
    def name(self) -> str:
        return repr(self)

    def __call__(self, *operands: Any) -> Any:
        first = len(operands) - len(self.keywords)
        result = PYTORCH[self.function](*operands[:first], **dict(zip(self.keywords, operands[first:], strict=True)))
        return result if self.member is None else result[self.member]


# Matmuls.


def product(x: Any, w: Any, bias: Any, stored_by_rows: bool) -> Any:
    result = x @ w.T if stored_by_rows else x @ w
    return result if bias is None else result + bias


def _matmul(x: Node, w: Node, bias: Node | None = None, *, stored_by_rows: bool = False) -> Action | None:
    axis = _axis(x, -1)
    return (
        None if axis is None else Action(Kind.MATMUL, product, (x, w, bias, stored_by_rows), axis, has_parameters=True)
    )


def _grouped_mm(input: Node, mat2: Node, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Action | None:
    ranks = [getattr(example(each), "ndim", None) for each in (input, mat2, offs)]
    if ranks != [2, 3, 1] or bias is not None or out_dtype not in (None, example(input).dtype):
        return None
    return Action(Kind.MATMUL, grouped_product, (input, mat2, offs), axis=1, has_parameters=True)


def _convolution(
    input: Node, weight: Node, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
) -> Action | None:
    """With a window of one element, it is a matmul along the channels."""
    if example(weight) is None or example(input) is None or groups != 1:
        return None
    window = example(weight).shape[2:]
    is_dense = set(tree_leaves(stride)) == {1} and set(tree_leaves(padding)) <= {0, "same", "valid"}
    if not (is_dense and all(type(size) is int and size == 1 for size in window)):
        return None
    return Action(
        Kind.MATMUL, product, (input, weight, bias, True), _axis(input, -1 - len(window)), has_parameters=True
    )


# Norms.


def _norm(function: Callable[..., Any], input: Node, normalized_shape: Any, *parameters: Any) -> Action | None:
    is_one_axis = isinstance(normalized_shape, tuple | list) and len(normalized_shape) == 1
    return (
        Action(Kind.NORM, function, (input, *parameters), _axis(input, -1), has_parameters=True)
        if is_one_axis
        else None
    )


def _layer_norm(input: Node, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Any:
    return _norm(gw.layer_norm, input, normalized_shape, weight, bias, eps)


def _rms_norm(input: Node, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Action | None:
    return _norm(gw.rms_norm, input, normalized_shape, weight, RMS_NORM_EPS if eps is None else eps)


def _mul(input: Any, other: Any) -> Action | None:
    """A product, or the end of `x * rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)`, as models write an RMS norm.

    Either x may first be widened to fp32: Llama's norm widens both, and T5's only the one that it squares.
    """
    for x, scale in ((input, other), (other, input)):
        total = _bound(lambda input: None, scale).get("input") if name_of(scale) == "rsqrt" else None
        terms = _bound(lambda input, other: None, total) if total and name_of(total) == "add" else {}
        mean, eps = terms.get("input"), terms.get("other")
        if name_of(mean) != "mean" or (isinstance(eps, Node) and symbol(eps) is None):
            continue
        given = _bound(lambda input, dim, keepdim=False: None, mean)
        squared = (
            read_action(given["input"]) if given.get("dim") in (-1, [-1], (-1,)) and given.get("keepdim") else None
        )
        if not (squared and example(x) is not None):
            continue
        base, source = squared.operands[0], _before_widening(x)
        squares = (Spelled("pow"), base, 2), (Spelled("square"), base), (Spelled("mul"), base, base)
        if (squared.function, *squared.operands) in squares and _before_widening(base) is source:
            first = min(each for each in (given["input"], base, x) if each is not source)
            return _rms_norm(source, [None], eps=eps)._replace(since=first)  # type: ignore[union-attr]
    return _elementwise("mul", input, other)


def _before_widening(x: Any) -> Any:
    action = read_action(x) if isinstance(x, Node) else None
    return action.nodes[0] if action and action.kind is Kind.CAST and example(x).dtype is torch.float32 else x


def standardized(x: Any, mean: Any, variance: Any, weight: Any, bias: Any, eps: Any) -> Any:
    scale = gw.rsqrt(variance + eps)
    scaled = (x - mean) * (scale if weight is None else scale * weight)
    return scaled if bias is None else scaled + bias


def _batch_norm(
    input: Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Action | None:
    operands = input, running_mean, running_var, weight, bias, eps
    return None if training else Action(Kind.ELEMENTWISE, standardized, operands, axis=1, has_parameters=True)


# Elementwise operations.


def _elementwise(name: str, /, *args: Any, inplace: bool = False, **kwargs: Any) -> Action | None:
    """`writes` says whether the node acts in place, so that argument is left out."""
    signature = inspect.signature(PYTORCH[name])
    if args and isinstance(args[-1], bool) and len(args) > len(signature.parameters):
        args = args[:-1]
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError:
        return None
    if name == "pow" and isinstance(_constant(bound.arguments["exponent"]), Node):
        return None
    return Action(Kind.ELEMENTWISE, Spelled(name, tuple(bound.kwargs)), (*bound.args, *bound.kwargs.values()))


def _where_method(input: Node, condition: Node, other: Any) -> Action | None:
    return _elementwise("where", condition, input, other)


def dropped(x: Any, kept: Any, probability: float) -> Any:
    return x * kept * (1 / (1 - probability))


def _dropout(input: Node, p: Any = 0.5, training: Any = True, inplace: bool = False) -> Action | None:
    p = _constant(p)
    is_random = training is True and isinstance(p, float) and 0 < p < 1
    return Action(Kind.ELEMENTWISE, dropped, (input, Kept(p), p)) if is_random else None


def remove_idle_dropouts(graph: Any) -> None:
    """In evaluation, eager dropout returns its input. PyTorch's compiler makes a copy, which misses later writes."""
    for node in [each for each in graph.nodes if name_of(each) == "dropout"]:
        given = _bound(_dropout, node)
        if given and (not given.get("training", True) or _constant(given.get("p")) == 0):
            node.replace_all_uses_with(given["input"])
            graph.erase_node(node)


# Operations along the channels.


def _along_an_axis(name: str, member: int | None, /, *args: Any, **kwargs: Any) -> Action | None:
    """A function of one tensor and of constants, one of which is `dim`."""
    try:
        bound = inspect.signature(PYTORCH[name]).bind(*args, **kwargs)
    except TypeError:
        return None
    bound.apply_defaults()
    (_, x), *others = bound.arguments.items()
    constants, axis = {key: _constant(value) for key, value in others}, _axis(x, bound.arguments["dim"])
    if axis is None or any(isinstance(each, Node) for each in tree_leaves(constants)):
        return None
    constants["dim"] = -1
    kind = Kind.ROWWISE if constants.get("keepdim", True) else Kind.REDUCTION
    return Action(kind, Spelled(name, tuple(constants), member), (x, *constants.values()), axis)


def columns(x: Any, start: int | None, stop: int | None, step: int | None) -> Any:
    return x[..., start:stop:step]


def _getitem(whole: Node, index: Any) -> Action | None:
    """One of several results, or a slice along one axis."""
    if name_of(whole) in _WITH_SEVERAL_RESULTS and example(whole) is None:
        action = _along_an_axis(name_of(whole), index, *whole.args, **whole.kwargs) if type(index) is int else None
        return action and action._replace(since=whole)
    items = list(index) if isinstance(index, tuple) else [index]
    if example(whole) is None or not all(isinstance(each, slice) or each is Ellipsis for each in items):
        return None
    if Ellipsis in items:
        at = items.index(Ellipsis)
        items[at : at + 1] = [slice(None)] * (example(whole).ndim - len(items) + 1)
    spans = {axis: tuple(map(_constant, (each.start or None, each.stop, each.step))) for axis, each in enumerate(items)}
    cuts = [(axis, span) for axis, span in spans.items() if span != (None, None, None)]
    if not cuts:
        return Action(Kind.RESHAPE, same, (whole,))
    (axis, span), *others = cuts
    is_constant = not any(isinstance(each, Node) for each in span)
    return Action(Kind.ROWWISE, columns, (whole, *span), axis) if is_constant and not others else None


def side_by_side(*parts: Any) -> Any:
    return gw.concat(parts)


def _concatenation(tensors: Any, dim: Any = 0) -> Action | None:
    axis = _axis(tensors[0], dim) if isinstance(tensors, list | tuple) else None
    if axis is None or any(example(each) is None or example(each).ndim != example(tensors[0]).ndim for each in tensors):
        return None
    return Action(Kind.ROWWISE, side_by_side, tuple(tensors), axis)


def _cross_entropy(
    input: Node,
    target: Node,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: Any = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: Any = 0.0,
) -> Action | None:
    if (weight, size_average, reduce) != (None, None, None) or _axis(input, -1) != 1:
        return None
    if example(target) is None or example(target).dtype is not torch.int64:
        return None
    operands = input, target, ignore_index, reduction, label_smoothing
    return Action(Kind.REDUCTION, gw.cross_entropy, operands, axis=1, has_parameters=True)


# What changes no value.


def _keeping_values(kind: Kind) -> Callable[..., Action]:
    return lambda input, *_, **__: Action(kind, same, (input,))


def _permute(input: Node, *dims: Any) -> Action | None:
    order = dims[0] if len(dims) == 1 and isinstance(dims[0], tuple | list) else dims
    if not all(isinstance(each, int) for each in order):
        return None
    return Action(Kind.PERMUTE, same, (input, tuple(each % len(order) for each in order)))


def _transpose(input: Node, dim0: object, dim1: object) -> Action | None:
    order = [] if example(input) is None else list(range(example(input).ndim))
    if not (order and isinstance(dim0, int) and isinstance(dim1, int)):
        return None
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(input, order)


_RESHAPES = ("view", "reshape", "flatten", "unflatten", "contiguous", "squeeze", "unsqueeze")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_ALONG_AN_AXIS = "glu softmax log_softmax normalize sum mean amax amin argmax argmin logsumexp norm var std"
_WITH_SEVERAL_RESULTS = ("chunk", "split", "topk", "max", "min")
_OPERATORS = {f"i{name}": name for name in ("add", "sub", "mul", "truediv", "pow")}
_OPERATORS |= {"and_": "bitwise_and", "or_": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_not"}
_READERS: dict[str, Callable[..., Action | None]] = {
    "linear": lambda input, weight, bias=None: _matmul(input, weight, bias, stored_by_rows=True),
    **dict.fromkeys(("matmul", "mm", "bmm"), lambda input, other: _matmul(input, other)),
    "addmm": lambda input, mat1, mat2: _matmul(mat1, mat2, bias=input),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
    "_grouped_mm": _grouped_mm,
    "_scaled_mm": scaled_mm,
    "_scaled_mm_v2": scaled_mm_v2,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "batch_norm": _batch_norm,
    **{name: partial(_elementwise, name) for name in (*ELEMENTWISE, *CONDITIONS, *_COMPARISONS, "masked_fill")},
    "mul": _mul,
    "dropout": _dropout,
    **{name: partial(_along_an_axis, name, None) for name in _ALONG_AN_AXIS.split()},
    "getitem": _getitem,
    **dict.fromkeys(("cat", "concat", "concatenate"), _concatenation),
    "cross_entropy": _cross_entropy,
    **dict.fromkeys(("to", "type_as", "type", "float", "half", "bfloat16", "bool"), _keeping_values(Kind.CAST)),
    **dict.fromkeys(_RESHAPES, _keeping_values(Kind.RESHAPE)),
    "permute": _permute,
    "transpose": _transpose,
}
