"""The one PyTorch operator, gemmweave::call, which stands for a fused function in PyTorch's graphs.

Its first argument names a traced program by its content. PyTorch's caches take that name into their keys, so they can
never serve one program with code that was compiled for another.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gemmweave.api.arguments import read_arguments
from gemmweave.api.fused import Fused, TracedFunction
from gemmweave.api.traces import Choice, FixedTrace
from gemmweave.errors import ArgumentError
from gemmweave.frontend.integers import SMALL_INTEGERS
from gemmweave.frontend.recorder import Caller
from gemmweave.frontend.signature import Place
from gemmweave.frontend.trace import Trace
from gemmweave.ir.dtypes import as_dtype
from gemmweave.ir.graph import Graph, fingerprint
from gemmweave.ir.nodes import Transpose
from gemmweave.ir.shapes import Dim, concrete
from gemmweave.ir.spec import Spec, swap_last
from gemmweave.runtime.geometry import output_shapes, output_specs
from gemmweave.torch.autocast import autocast_type
from gemmweave.torch.plain import check_plain
from gemmweave.transforms.arguments import load_scalars
from gemmweave.transforms.phases import Phase

# How the operator takes an argument. PyTorch's compiler would fix the value of a number that it passes to an operator,
# so one that may change goes as a tensor without axes.
ARRAY, NUMBER, CHANGING_NUMBER, UNUSED = "array", "number", "changing number", "unused"


class Binding(NamedTuple):
    """How one call of a fused function becomes a call of the operator. All of it is constant to Dynamo."""

    program: str
    places: tuple[Place, ...]  # of each flat argument in the call
    kinds: tuple[str, ...]
    returns_tuple: bool


class _Lowered(FixedTrace):
    """A trace whose graph is lowered already."""

    def choose(self, values: Sequence[Any], chosen: Trace | None = None) -> Choice:
        trace = chosen or self.find(values)
        return Choice(trace, trace.graph, output_specs(trace.graph, values))


class _Program(TracedFunction):
    """What the operator runs. It holds nothing of the user's, and lives as long as the process."""

    def __init__(self, function: Fused, trace: Trace, kinds: Sequence[str]) -> None:
        super().__init__(trace, function._options, _Lowered)
        self._kinds = kinds

    def arguments(self, arrays: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
        if len(arrays) == len(self._kinds):
            return list(arrays)
        tensors, floats = iter(arrays), iter(numbers)
        return [None if kind == UNUSED else next(floats if kind == NUMBER else tensors) for kind in self._kinds]


_programs: dict[str, _Program] = {}


def bind(function: Fused, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Binding, Trace]:
    """Traces a call, whose tensors may be fake and whose numbers symbolic, and makes its program known."""
    named = {name: value for name, value in kwargs.items() if name != "out"}
    given = function._signature.flatten(args, named)
    values = read_arguments(function._signature, list(map(_stand_in, given, function._signature.names(given))))
    device_type = next((each.device.type for each in given if isinstance(each, torch.Tensor)), "cuda")
    trace = function._traces.find(values, Caller(lambda: autocast_type(device_type), "torch"))
    graph = trace.graph if trace.phases else function._traces.choose(values, trace).graph
    if trace.phases:
        function._phases_of(trace).outputs(values)  # which raises if a phase cannot be lowered
    for index in trace.pinned:
        int(given[index])  # which guards a symbol
    for index in trace.small:
        bool(abs(given[index]) <= SMALL_INTEGERS)  # and so does this
    kinds = tuple(_kind(each) if index in graph.slots_read else UNUSED for index, each in enumerate(given))
    places = tuple(function._signature.places(given, len(args), named))
    return Binding(register(function, graph, kinds, trace.phases), places, kinds, graph.returns_tuple), trace


def register(function: Fused, graph: Graph, kinds: Sequence[str], phases: Sequence[Phase] = ()) -> str:
    """The name by which the operator finds this graph. It is lowered, unless it has these phases."""
    name = hashlib.sha256(repr((fingerprint(graph), tuple(kinds), function._options)).encode()).hexdigest()[:32]
    if name not in _programs:
        changing = {index for index, kind in enumerate(kinds) if kind == CHANGING_NUMBER}
        loading = tuple(each._replace(graph=load_scalars(each.graph, changing)) for each in phases)
        _programs[name] = _Program(function, Trace(load_scalars(graph, changing), phases=loading), kinds)
    function._kernels.share_tunings(_programs[name]._kernels)
    return name


def call(binding: Binding, defaults: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls the operator. Dynamo traces this."""
    given: list[Any] = []
    for index, place in enumerate(binding.places):
        if isinstance(place, tuple):
            given.append(given[place[0]][place[1]])
        else:
            given.append(defaults[index] if place is None else kwargs[place] if isinstance(place, str) else args[place])
    device = next(each.device for each, kind in zip(given, binding.kinds, strict=True) if kind == ARRAY)
    arrays, numbers = [], []
    for value, kind in zip(given, binding.kinds, strict=True):
        if kind == NUMBER:
            numbers.append(float(value))
        elif kind != UNUSED:
            arrays.append(value if kind == ARRAY else as_tensor(value, device))
    results, out = CALL(binding.program, arrays, numbers), kwargs.get("out")
    if out is not None:
        outs = out if isinstance(out, (tuple, list)) else [out]  # Dynamo 2.8 cannot trace a union
        if [(each.shape, each.dtype) for each in outs] != [(each.shape, each.dtype) for each in results]:
            raise ArgumentError("out does not have the shapes and types of the results")
        results = [each.copy_(result) for each, result in zip(outs, results, strict=True)]
    return tuple(results) if binding.returns_tuple else results[0]


def as_tensor(number: Any, device: Any) -> Any:
    """A product is among the few uses of a symbolic float that do not make PyTorch compile for each value."""
    return torch.ones((), dtype=torch.float32, device=device) * number


def spec_of(tensor: Any) -> Spec:
    """The tensor's Spec, with the example's value for each symbolic size, and no guard on it."""
    return Spec(map(_example, tensor.shape), as_dtype(tensor.dtype, "a tensor"))


def _example(number: Any) -> Any:
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return number
    return number.node.pytype(2 if number.node.hint is None else number.node.hint)


def _stand_in(value: Any, name: str) -> Any:
    if isinstance(value, torch.Tensor):
        check_plain(value, name)
        return spec_of(value)
    return bool(value) if isinstance(value, torch.SymBool) else _example(value)


def _kind(value: Any) -> str:
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return CHANGING_NUMBER if value.node.expr.free_symbols else NUMBER
    return ARRAY if isinstance(value, torch.Tensor) else NUMBER


def _find(name: str) -> _Program:
    if name not in _programs:
        raise ArgumentError("this graph holds a fused function that another process traced; trace it again in this one")
    return _programs[name]


def _run(name: str, arrays: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
    program = _find(name)
    results = program(*program.arguments(arrays, numbers))
    return list(results) if isinstance(results, tuple) else [results]


def _describe(name: str, arrays: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
    """The results on fake tensors. Sizes that the program fixes are guarded, and the others stay symbols."""
    program = _find(name)
    graph, given = program.trace.graph, program.arguments(arrays, numbers)
    shapes = {}
    for argument in graph.arguments:
        sizes = zip(argument.shape, given[argument.index].shape, strict=True)
        shapes[argument.index] = tuple(size if isinstance(wanted, Dim) else int(size) for wanted, size in sizes)
    results, shapes_of = [], _traced_shapes if program.trace.phases else output_shapes
    for output, shape in zip(graph.outputs, shapes_of(graph, shapes, torch.broadcast_shapes), strict=True):
        by_columns = output.order == "col" and len(shape) > 1
        dtype = getattr(torch, output.dtype.long_name)
        result = arrays[0].new_empty(swap_last(shape) if by_columns else shape, dtype=dtype)
        results.append(result.mT if by_columns else result)
    return results


def _traced_shapes(graph: Graph, shapes: Any, join: Any) -> list[Any]:
    """The outputs' shapes, in a graph that is not lowered."""
    results = []
    for output in graph.outputs:
        shape = list(concrete(output.value.shape, shapes, join))
        if shape:
            axis = -2 if isinstance(output.value, Transpose) else -1
            shape[axis] = output.dtype.elements_for(shape[axis])
        results.append(tuple(shape))
    return results


_library = torch.library.Library("gemmweave", "DEF")
_library.define("call(str program, Tensor[] arrays, float[] numbers) -> Tensor[]", tags=torch.Tag.needs_exact_strides)
_library.impl("call", _run, "CompositeExplicitAutograd")
torch.library.register_fake("gemmweave::call", _describe, lib=_library)
CALL = torch.ops.gemmweave.call.default
