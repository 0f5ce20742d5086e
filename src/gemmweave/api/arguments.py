"""Reads a call's arguments and its `out`, and says what is wrong with them."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gemmweave.errors import ArgumentError
from gemmweave.frontend.signature import Branch, Signature
from gemmweave.frontend.trace import Given, Static
from gemmweave.ir.dtypes import DTYPES
from gemmweave.ir.graph import Graph
from gemmweave.ir.ops import Symbolic
from gemmweave.ir.spec import Spec
from gemmweave.runtime.aliasing import check_distinct
from gemmweave.runtime.arrays import HOST, Array
from gemmweave.runtime.libraries import library_of
from gemmweave.tune.data import Blank

Value = Array | Spec | Blank | Given | Static


def read_arguments(signature: Signature, arguments: Sequence[Any]) -> list[Value]:
    return list(map(_read, arguments, signature.names(arguments)))


def _read(argument: Any, name: str) -> Value:
    if isinstance(argument, Symbolic):
        raise ArgumentError(f"{name} is a traced value; inside a fused function, call the plain one (`.__wrapped__`)")
    if library := library_of(argument):
        return library.describe(argument, name)
    if argument is None or isinstance(argument, str | bool | Branch | Spec | Given):
        return argument
    if isinstance(argument, numbers.Real) or any(type(argument) is dtype.numpy.type for dtype in DTYPES):
        try:
            return Given(argument)
        except OverflowError:
            raise ArgumentError(f"{name} is too large for a float") from None
    if isinstance(argument, np.bool_):
        return bool(argument)
    wanted = "an array, a number, or a plain list, tuple or dict of those, with strings or ints for keys"
    hint = ". To compile without arrays, use gw.Spec(shape, dtype)" if hasattr(argument, "shape") else ""
    raise ArgumentError(f"{name} is a {type(argument).__name__}; pass {wanted}{hint}")


def wanting_gradients(arguments: Sequence[Any]) -> tuple[int, ...]:
    """The places of the arrays that their library wants a gradient for."""
    libraries = enumerate(map(library_of, arguments))
    return tuple(index for index, library in libraries if library and library.wants_gradient(arguments[index]))


def read_sizes(m: object) -> list[int]:
    """The numbers of rows that `m` gives. It may be one, several, or None."""
    m = m.tolist() if hasattr(m, "tolist") else m
    sizes: list[Any] = [] if m is None else list(m) if isinstance(m, Iterable) else [m]
    in_range = all(isinstance(each, numbers.Integral) and 0 < int(each) < 1 << 31 for each in sizes)
    if m is not None and not (sizes and in_range):
        raise ArgumentError(f"m is {m!r}; give a number of rows from 1 to 2^31 - 1, or a list of them")
    return list(map(int, sizes))


def read_max_m(max_m: object) -> int | None:
    if max_m is None:
        return None
    if isinstance(max_m, bool) or not (isinstance(max_m, numbers.Integral) and 0 < int(max_m) < 1 << 31):
        raise ArgumentError(f"max_m is {max_m!r}; give a number of rows from 1 to 2^31 - 1")
    return int(max_m)


def laid_out(value: Value) -> Any:
    """The value, with a Blank in place of an array or a Spec."""
    return Blank.of(value) if isinstance(value, Array | Spec) else value


def described(value: Value) -> Spec | Given | Static:
    """The value, with a Spec in place of an array."""
    if not isinstance(value, Array | Blank):
        return value
    column_major = len(value.shape) > 1 and value.strides[-2] == 1 and value.strides[-1] != 1
    return Spec(value.shape, value.dtype, "col" if column_major else "row")


def lead_array(signature: Signature, values: Sequence[Value]) -> Array | None:
    """The first array, whose device and library the others share and the outputs get."""
    named = zip(signature.names(values), values, strict=True)
    arrays = [(name, value) for name, value in named if isinstance(value, Array)]
    for name, array in arrays[1:]:
        check_together(*arrays[0], name, array)
    return arrays[0][1] if arrays else None


def check_together(lead_name: str, lead: Array, name: str, array: Array) -> None:
    if array.device != lead.device:
        raise ArgumentError(f"{name} is on {array.place} and {lead_name} on {lead.place}; move them to one device")
    if array.device != HOST and array.library is not lead.library:
        raise ArgumentError(
            f"{name} comes from {array.library.name} and {lead_name} from {lead.library.name}, which order their "
            "work on different streams; convert one with from_dlpack"
        )


def out_names(graph: Graph) -> list[str]:
    return [f"out[{index}]" for index in range(len(graph.outputs))] if graph.returns_tuple else ["out"]


def given_outs(graph: Graph, out: Any) -> tuple[Any, ...]:
    several, count = isinstance(out, tuple | list), len(graph.outputs)
    given = tuple(out) if several else (out,)
    if len(given) != count or (graph.returns_tuple and not several):
        wanted = f"a tuple of {count} arrays" if graph.returns_tuple else "one array"
        raise ArgumentError(f"out holds {len(given)} for the {count} outputs of {graph.name}; pass {wanted}")
    return given


def read_outs(graph: Graph, out: Any, specs: Sequence[Spec], lead: Array) -> list[Array]:
    arrays: list[Array] = []
    for value, spec, name in zip(given_outs(graph, out), specs, out_names(graph), strict=True):
        library = library_of(value)
        if library is None:
            raise ArgumentError(f"{name} is a {type(value).__name__}; pass an array")
        library.before_write(name, value)
        array = library.read(value, name)
        if array.shape != spec.shape or array.dtype is not spec.dtype:
            raise ArgumentError(
                f"{name} is {array.dtype} of shape {array.shape}, but the result is {spec.dtype} of shape "
                f"{spec.shape}; they must match"
            )
        check_together("the inputs", lead, name, array)
        check_distinct(array, name, zip(arrays, out_names(graph), strict=False))
        arrays.append(array)
    return arrays
