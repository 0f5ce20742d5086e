"""The one PyTorch operator, gemmweave::call, through which compiled graphs run fused functions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gemmweave.api.traceable import FUNCTIONS
from gemmweave.errors import ArgumentError
from gemmweave.ir.dtypes import as_dtype
from gemmweave.ir.graph import Graph
from gemmweave.ir.spec import Spec, swap_last
from gemmweave.runtime.geometry import output_shapes

ARRAY, NUMBER = 0, 1  # in a pattern. Its other items are None, bools and strings, which are passed as they are


@dataclass(frozen=True)
class _Call:
    function: Any
    pattern: tuple[Any, ...]
    keywords: tuple[str, ...]  # of the pattern's last items

    def arguments(self, arrays: Sequence[Any], numbers: Sequence[float]) -> tuple[list[Any], dict[str, Any]]:
        sources = iter(arrays), iter(numbers)
        values = [next(sources[each]) if type(each) is int else each for each in self.pattern]
        first = len(values) - len(self.keywords)
        return values[:first], dict(zip(self.keywords, values[first:], strict=True))


_calls: dict[str, _Call] = {}
_tuples: dict[str, bool] = {}  # whether each call that was traced last returned one


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def name_call(key: str, pattern: tuple[Any, ...], keywords: tuple[str, ...] = ()) -> str:
    """What the operator is given for this way to call the function of `key`. It then lives as long as the process."""
    name = f"{key}{pattern}{keywords}"
    _calls[name] = _Call(FUNCTIONS[key], pattern, keywords)
    return name


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _returns_tuple(name: str) -> bool:
    return _tuples[name]


def can_take(value: Any) -> bool:
    """A plain call refuses what needs a gradient, and reads NumPy's numbers, which Dynamo takes for arrays."""
    if isinstance(value, torch.Tensor):
        return not (value.requires_grad and torch.is_grad_enabled())
    return not isinstance(value, np.ndarray)


def traced_call(key: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Dynamo traces this."""
    out, named = kwargs.get("out"), {name: value for name, value in kwargs.items() if name != "out"}
    arrays, numbers, pattern = [], [], []
    for value in (*args, *named.values()):
        if isinstance(value, torch.Tensor):
            arrays.append(value)
            pattern.append(ARRAY)
        elif value is None or isinstance(value, str | bool):
            pattern.append(value)  # type: ignore[arg-type]
        else:
            numbers.append(float(value))
            pattern.append(NUMBER)
    name = name_call(key, tuple(pattern), tuple(named))
    # Views that change nothing, but put each result's type and layout into what PyTorch's caches take as their key.
    results = [each.as_strided(each.shape, each.stride()).to(each.dtype) for each in CALL(name, arrays, numbers)]
    if out is not None:
        outs = out if isinstance(out, tuple | list) else [out]
        if [(each.shape, each.dtype) for each in outs] != [(each.shape, each.dtype) for each in results]:
            raise ArgumentError("out does not have the shapes and types of the results")
        results = [each.copy_(result) for each, result in zip(outs, results, strict=True)]
    return tuple(results) if _returns_tuple(name) else results[0]


def _run(name: str, arrays: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
    call = _calls[name]
    args, kwargs = call.arguments(arrays, numbers)
    results = call.function(*args, **kwargs)
    return list(results) if isinstance(results, tuple) else [results]


def _describe(name: str, arrays: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
    """The results on fake tensors. Sizes that the function fixes are guarded, and the others stay symbols."""
    call = _calls[name]
    args, kwargs = call.arguments([spec_of(each) for each in arrays], numbers)
    graph: Graph = call.function._graph(*args, **kwargs)
    given = call.function._program.flatten(*call.arguments(arrays, numbers))
    shapes = {
        argument.index: tuple(
            size if fixed is None else int(size)
            for fixed, size in zip(pattern, given[argument.index].shape, strict=True)
        )
        for argument, pattern in graph.patterns.items()
    }
    _tuples[name], results = graph.returns_tuple, []
    for output, shape in zip(graph.outputs, output_shapes(graph, shapes, torch.broadcast_shapes), strict=True):
        by_columns = output.order == "col" and len(shape) > 1
        result = arrays[0].new_empty(
            swap_last(shape) if by_columns else shape, dtype=getattr(torch, output.dtype.long_name)
        )
        results.append(result.mT if by_columns else result)
    return results


def spec_of(tensor: Any) -> Spec:
    """With the example's value for each symbolic size, and no guard on it."""
    shape = [size if isinstance(size, int) else size.node.hint or 2 for size in tensor.shape]
    return Spec(shape, as_dtype(tensor.dtype, "a tensor"))


_library = torch.library.Library("gemmweave", "DEF")
_library.define("call(str name, Tensor[] arrays, float[] numbers) -> Tensor[]", tags=torch.Tag.needs_exact_strides)
_library.impl("call", _run, "CompositeExplicitAutograd")
torch.library.register_fake("gemmweave::call", _describe, lib=_library)
CALL = torch.ops.gemmweave.call.default
