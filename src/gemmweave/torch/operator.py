"""The PyTorch operator gemmweave::call, which stands for a fused function in PyTorch's graphs.

Its first argument is the traced program itself, as text (api/stored.py). Its gradient is the one of an eager call
(autograd.py): under a tracer, that step's two passes come back here, each as a gemmweave::call of its own.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gemmweave.api.arguments import Value, read_arguments, wanting_gradients
from gemmweave.api.fused import Fused
from gemmweave.api.stored import StoredFunction, store, stored_function
from gemmweave.api.training import Step
from gemmweave.errors import ArgumentError
from gemmweave.frontend.integers import SMALL_INTEGERS
from gemmweave.frontend.recorder import Caller
from gemmweave.frontend.signature import Branch, Place, branch_of
from gemmweave.frontend.trace import Trace
from gemmweave.ir.dtypes import FP32, as_dtype
from gemmweave.ir.graph import Output
from gemmweave.ir.nodes import Transpose
from gemmweave.ir.shapes import Dim, concrete
from gemmweave.ir.spec import Spec, swap_last
from gemmweave.torch import autograd
from gemmweave.torch.autocast import autocast_type
from gemmweave.torch.plain import check_plain, is_watched, wants_gradient

# How the operator takes an argument. PyTorch's compiler would fix the value of a number that it passes to an operator,
# so one that may change goes as a tensor without axes.
ARRAY, NUMBER, CHANGING_NUMBER, UNUSED = "array", "number", "changing number", "unused"


class Binding(NamedTuple):
    """How one call of a fused function becomes a call of the operator. All of it is constant to Dynamo."""

    program: str
    places: tuple[Place, ...]  # of each flat argument in the call
    kinds: tuple[str, ...]
    returned: Any  # what the function returns, with each output's index in its place


def bind(function: Fused, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Binding, Trace]:
    """Traces a call, whose tensors may be fake and whose numbers symbolic. It raises what the call would."""
    named = {name: value for name, value in kwargs.items() if name != "out"}
    given = function._signature.flatten(args, named)
    values, wanted = _values(function, given), wanting_gradients(given)
    device_type = next((each.device.type for each in given if isinstance(each, torch.Tensor)), "cuda")
    if wanted and kwargs.get("out") is not None:
        raise ArgumentError("an argument requires a gradient, and out= has none; leave that out, or use no_grad")
    trace = function._traces.find(values, Caller(lambda: autocast_type(device_type), "torch", trains=bool(wanted)))
    for index in trace.pinned:
        int(given[index])  # which guards a symbol
    for index in trace.small:
        bool(abs(given[index]) <= SMALL_INTEGERS)  # and so does this
    function._outputs(values, trace)

    changing = [index for index, each in enumerate(given) if _kind(each) == CHANGING_NUMBER]
    text = store(function, trace, changing)
    program = stored_function(text)
    kinds = tuple(_kind(each) if index in program.graph.slots_read else UNUSED for index, each in enumerate(given))
    _step(program, given, [Spec((), FP32) if index in changing else each for index, each in enumerate(values)])
    places = tuple(function._signature.places(given, len(args), named))
    returned = _in_tuples(trace.returned(range(len(trace.graph.outputs))), classes_of(trace))
    return Binding(text, places, kinds, returned), trace


def _values(function: Fused, arguments: Sequence[Any]) -> list[Value]:
    return read_arguments(function._signature, list(map(_stand_in, arguments, function._signature.names(arguments))))


def _step(program: StoredFunction, arguments: Sequence[Any], values: Sequence[Value]) -> Step | None:
    wanted = tuple(slot for slot in program.arrays if wants_gradient(arguments[slot]))
    return program._step(program.trace, wanted, values[: program.slot_count]) if wanted else None


def call(
    binding: Binding, classes: Sequence[type], defaults: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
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
    return _filled(binding.returned, results, classes)


def classes_of(trace: Trace) -> tuple[type, ...]:
    """The named tuples and the like that the function returns its results in. Dynamo takes no class for a constant."""
    kinds = (each.kind for each in trace.nesting if isinstance(each, Branch))
    return tuple(dict.fromkeys(each for each in kinds if each not in (tuple, list, dict)))


def _in_tuples(returned: Any, classes: Sequence[type]) -> Any:
    """Dynamo can take only a tuple for a constant. So each branch becomes its type's name, its keys and its members.

    A type that is not built in stands as its place among the trace's `classes_of`.
    """
    branch = branch_of(returned)
    if branch is None:
        return returned
    kind = classes.index(branch.kind) if branch.kind in classes else branch.kind.__name__
    return kind, branch.keys, tuple(_in_tuples(returned[key], classes) for key in branch.keys)


def _filled(returned: Any, results: Sequence[Any], classes: Sequence[type]) -> Any:
    if not isinstance(returned, tuple):
        return None if returned is None else results[returned]
    kind, keys, members = returned
    filled = [_filled(each, results, classes) for each in members]
    if isinstance(kind, int):
        made = classes[kind]
        return made(zip(keys, filled, strict=True)) if issubclass(made, dict) else made(*filled)
    return dict(zip(keys, filled, strict=True)) if kind == "dict" else tuple(filled) if kind == "tuple" else filled


def as_tensor(number: Any, device: Any) -> Any:
    """A product is among the few uses of a symbolic float that do not make PyTorch compile for each value."""
    return torch.ones((), dtype=torch.float32, device=device) * number


def _spec_of(tensor: Any) -> Spec:
    """The tensor's Spec, with the example's value for each symbolic size, and no guard on it."""
    return Spec(map(hint_of, tensor.shape), as_dtype(tensor.dtype, "a tensor"))


def hint_of(number: Any) -> Any:
    """The example's value of what may be a symbol."""
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return number
    return number.node.pytype(2 if number.node.hint is None else number.node.hint)


def _stand_in(value: Any, name: str) -> Any:
    if isinstance(value, torch.Tensor):
        check_plain(value, name)
        return _spec_of(value)
    return bool(value) if isinstance(value, torch.SymBool) else hint_of(value)


def _kind(value: Any) -> str:
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return CHANGING_NUMBER if value.node.expr.free_symbols else NUMBER
    return ARRAY if isinstance(value, torch.Tensor) else NUMBER


def _run(text: str, arrays: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
    program = stored_function(text)
    return list(program(*program.arguments(arrays, numbers)))


def _run_with_autograd(text: str, arrays: Sequence[Any], numbers: Sequence[float]) -> Any:
    if not any(map(is_watched, arrays)):
        return _run(text, arrays, numbers)  # which trains by itself, and saves a second pass through the dispatcher
    program = stored_function(text)
    arguments = program.arguments(arrays, numbers)
    if step := _step(program, arguments, _values(program, arguments)):
        return list(autograd.run(step, arguments))
    with torch._C._AutoDispatchBelowAutograd():
        return CALL(text, arrays, numbers)


def _describe(text: str, arrays: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
    """The results on fake tensors. Sizes that the program fixes are guarded, and the others stay symbols."""
    program = stored_function(text)
    given, shapes = program.arguments(arrays, numbers), {}
    for argument in program.graph.arguments:
        sizes = zip(argument.shape, given[argument.index].shape, strict=True)
        shapes[argument.index] = tuple(size if isinstance(wanted, Dim) else int(size) for wanted, size in sizes)
    return [_empty(output, shapes, like=arrays[0]) for output in program.graph.outputs]


def _empty(output: Output, shapes: Any, like: Any) -> Any:
    shape, dtype = list(concrete(output.value.shape, shapes, torch.broadcast_shapes)), output.dtype
    if shape:
        axis = -2 if isinstance(output.value, Transpose) else -1
        shape[axis] = dtype.elements_for(shape[axis])
    by_columns = output.order == "col" and len(shape) > 1
    result = like.new_empty(swap_last(tuple(shape)) if by_columns else shape, dtype=getattr(torch, dtype.long_name))
    return result.mT if by_columns else result


_library = torch.library.Library("gemmweave", "DEF")
_library.define("call(str program, Tensor[] arrays, float[] numbers) -> Tensor[]", tags=torch.Tag.needs_exact_strides)
_library.impl("call", _run, "CompositeExplicitAutograd")
_library.impl("call", _run_with_autograd, "Autograd")
torch.library.register_fake("gemmweave::call", _describe, lib=_library)
CALL = torch.ops.gemmweave.call.default
