"""The PyTorch operator gemmweave::call, which stands for a fused function in PyTorch's graphs. Where a gradient is
needed, gemmweave::train does: it is the forward pass of a training step, whose backward pass is a gemmweave::call.

The first argument names a traced program by its content. PyTorch's caches take that name into their keys, so they can
never serve one program with code that was compiled for another.
"""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from gemmweave.api.arguments import read_arguments
from gemmweave.api.fused import Fused, TracedFunction
from gemmweave.api.traces import Choice, FixedTrace
from gemmweave.api.training import Saved, Step
from gemmweave.errors import ArgumentError
from gemmweave.frontend.integers import SMALL_INTEGERS
from gemmweave.frontend.recorder import Caller
from gemmweave.frontend.signature import Place, branch_of
from gemmweave.frontend.trace import Trace
from gemmweave.ir.dtypes import as_dtype
from gemmweave.ir.graph import Graph, fingerprint
from gemmweave.ir.nodes import Transpose
from gemmweave.ir.shapes import Dim, concrete
from gemmweave.ir.spec import Spec, swap_last
from gemmweave.runtime.geometry import output_shapes, output_specs
from gemmweave.torch.autocast import autocast_type
from gemmweave.torch.plain import check_plain, wants_gradient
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
    returned: Any  # what the function returns, with each output's index in its place
    trains: bool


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


class _Backward(NamedTuple):
    """The backward pass of a gemmweave::train. The places count among its `arrays`, and then its results."""

    program: str
    arrays: list[int]  # the places of what it reads of those
    numbers: list[int]  # and among its numbers
    first_gradient: int  # where the results' gradients go among the arrays that it reads
    differentiable: tuple[bool, ...]
    results: list[int]  # those whose gradient it reads
    targets: list[int]  # the array that each of its own results is the gradient of


_programs: dict[str, _Program] = {}
_backwards: dict[str, _Backward] = {}


def bind(function: Fused, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Binding, Trace]:
    """Traces a call, whose tensors may be fake and whose numbers symbolic, and makes its program known."""
    named = {name: value for name, value in kwargs.items() if name != "out"}
    given = function._signature.flatten(args, named)
    values = read_arguments(function._signature, list(map(_stand_in, given, function._signature.names(given))))
    device_type = next((each.device.type for each in given if isinstance(each, torch.Tensor)), "cuda")
    wanted = tuple(index for index, each in enumerate(given) if wants_gradient(each))
    if wanted and kwargs.get("out") is not None:
        raise ArgumentError("an argument requires a gradient, and out= has none; leave that out, or use no_grad")
    trace = function._traces.find(values, Caller(lambda: autocast_type(device_type), "torch", trains=bool(wanted)))
    for index in trace.pinned:
        int(given[index])  # which guards a symbol
    for index in trace.small:
        bool(abs(given[index]) <= SMALL_INTEGERS)  # and so does this
    kinds = tuple(_kind(each) if index in trace.graph.slots_read else UNUSED for index, each in enumerate(given))
    step = function._step(trace, wanted, values) if wanted else None
    trains = step is not None and any(step.differentiable)
    program = _register_step(step, values, kinds) if step and trains else _register(function, trace, values, kinds)
    places = tuple(function._signature.places(given, len(args), named))
    returned = _in_tuples(trace.returned(range(len(trace.graph.outputs))))
    return Binding(program, places, kinds, returned, trains), trace


def _register(function: Fused, trace: Trace, values: Sequence[Any], kinds: Sequence[str]) -> str:
    if trace.phases:
        function._phases_of(trace).outputs(values)  # which raises if a phase cannot be lowered
        return register(function, trace.graph, kinds, trace.phases)
    return register(function, function._traces.choose(values, trace).graph, kinds)


def _register_step(step: Step, values: Sequence[Any], kinds: Sequence[str]) -> str:
    """Both passes are made known at once, since PyTorch's caches may never ask for the backward one."""
    (forward, inputs), (backward, later_inputs) = step.passes(values, Saved.KEEPS)
    first = _register(forward.function, forward.function.trace, inputs, kinds)
    later = [UNUSED if slot is None else kinds[slot] if slot < step.count else ARRAY for slot in backward.reads]
    second = _register(backward.function, backward.function.trace, later_inputs, later)

    arrays = [slot for slot, kind in enumerate(kinds) if kind in (ARRAY, CHANGING_NUMBER)]
    numbers = [slot for slot, kind in enumerate(kinds) if kind == NUMBER]
    read, first_saved = set(backward.reads), step.count + len(step.differentiable)
    arguments = [place for place, slot in enumerate(arrays) if slot in read]
    name = hashlib.sha256(repr((first, second, forward.targets, backward.targets)).encode()).hexdigest()[:32]
    _programs[name] = _programs[first]
    _backwards[name] = _Backward(
        second,
        arrays=arguments + [len(arrays) + at for slot, at in enumerate(forward.targets, first_saved) if slot in read],
        numbers=[place for place, slot in enumerate(numbers) if slot in read],
        first_gradient=len(arguments),
        differentiable=step.differentiable,
        results=[index for index in range(len(step.differentiable)) if step.count + index in read],
        targets=list(map(arrays.index, backward.targets)),
    )
    return name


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
    results, out = (TRAIN if binding.trains else CALL)(binding.program, arrays, numbers), kwargs.get("out")
    if out is not None:
        outs = out if isinstance(out, (tuple, list)) else [out]  # Dynamo 2.8 cannot trace a union
        if [(each.shape, each.dtype) for each in outs] != [(each.shape, each.dtype) for each in results]:
            raise ArgumentError("out does not have the shapes and types of the results")
        results = [each.copy_(result) for each, result in zip(outs, results, strict=True)]
    return _filled(binding.returned, results)


def _in_tuples(returned: Any) -> Any:
    """Dynamo can take only a tuple for a constant. So each branch becomes its type's name, its keys and its members."""
    branch = branch_of(returned)
    if branch is None:
        return returned
    if branch.kind not in (tuple, list, dict):
        raise ArgumentError(f"a traced graph cannot hold a result in a {branch.kind.__name__}; use a tuple or a dict")
    return branch.kind.__name__, branch.keys, tuple(_in_tuples(returned[key]) for key in branch.keys)


def _filled(returned: Any, results: Sequence[Any]) -> Any:
    if not isinstance(returned, tuple):
        return None if returned is None else results[returned]
    kind, keys, members = returned
    filled = [_filled(each, results) for each in members]
    return dict(zip(keys, filled, strict=True)) if kind == "dict" else tuple(filled) if kind == "tuple" else filled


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


def _save(ctx: Any, inputs: Any, output: Sequence[Any]) -> None:
    name, arrays, numbers = inputs
    backward = ctx.backward = _backwards[name]
    ctx.save_for_backward(*([*arrays, *output][place] for place in backward.arrays))
    ctx.numbers, ctx.counts = [numbers[place] for place in backward.numbers], (len(arrays), len(numbers))
    pairs = zip_longest(output, backward.differentiable)
    ctx.mark_non_differentiable(*(result for result, has_gradient in pairs if not has_gradient))


def _differentiate(ctx: Any, given: Sequence[Any]) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise ArgumentError("a fused function has no second derivative inside a traced graph; trace gw.vjp of it")
    backward, arrays = ctx.backward, list(ctx.saved_tensors)
    arrays[backward.first_gradient : backward.first_gradient] = (given[each].contiguous() for each in backward.results)
    found = dict(zip(backward.targets, CALL(backward.program, arrays, ctx.numbers), strict=True))
    return None, list(map(found.get, range(ctx.counts[0]))), None if ctx.counts[1] else []


_library = torch.library.Library("gemmweave", "DEF")
for _name in ("call", "train"):
    _schema = f"{_name}(str program, Tensor[] arrays, float[] numbers) -> Tensor[]"
    _library.define(_schema, tags=torch.Tag.needs_exact_strides)
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemmweave::{_name}", _describe, lib=_library)
torch.library.register_autograd("gemmweave::train", _differentiate, setup_context=_save, lib=_library)
CALL, TRAIN = torch.ops.gemmweave.call.default, torch.ops.gemmweave.train.default
