"""A call of a fused function, as Dynamo traces it: the operator, and a guard on the Python values that were read."""

import itertools
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch._dynamo.comptime import comptime
from torch.fx import Proxy
from torch.utils._pytree import tree_leaves, tree_map_only

from gemmweave.api.fused import Fused
from gemmweave.api.traces import REMEMBERED
from gemmweave.errors import ArgumentError, Error
from gemmweave.frontend.trace import Trace
from gemmweave.runtime import _native
from gemmweave.torch import operator

# Dynamo hands only constants to a function that it does not trace. So each fused function has a serial number, as
# text since an int would be taken for a size that may change.
_functions: WeakValueDictionary[str, Fused] = WeakValueDictionary()
_serials = map(str, itertools.count())
_pending = threading.local()  # takes the fake arguments from `_note_arguments` to `_bind`


class _Witness(_native.Witness):
    """What compiled code must know of a trace beside its Binding, where Dynamo can guard it."""

    def __init__(self, trace: Trace) -> None:
        self.guards, self.classes = trace.guards, operator.classes_of(trace)


def stand_in(function: Fused) -> Callable[..., Any]:
    """What Dynamo traces in the function's place. It makes what it cannot serve a plain call, outside its graph."""
    serial, defaults, witnesses = next(_serials), function._signature.defaults, _witnesses(function)
    _functions[serial] = function

    def call(*args: Any, **kwargs: Any) -> Any:
        named = {name: value for name, value in kwargs.items() if name != "out"}
        values = (*args, *named.values())
        # NumPy's numbers count too, which Dynamo takes for arrays.
        if any(isinstance(each, np.ndarray) for each in tree_leaves(values)):
            return _plain_call(serial, args, kwargs)
        comptime(_note_arguments)
        refusal, witness, *binding = _bind(serial, tuple(named))
        if refusal:
            raise ArgumentError(refusal)  # Dynamo then makes the plain call, which raises the true error
        if witness and not getattr(witnesses, witness).holds:  # the function changes what it reads
            return _plain_call(serial, args, kwargs)
        classes = getattr(witnesses, witness).classes if witness else ()
        return operator.call(operator.Binding(*binding), classes, defaults, args, kwargs)

    return call


def _witnesses(function: Fused) -> Any:
    """A witness for each of the function's latest traces."""
    return vars(function).setdefault("_witnesses", SimpleNamespace())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _plain_call(serial: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _functions[serial](*args, **kwargs)


def _note_arguments(context: Any) -> None:
    proxies = context.get_local("values").as_proxy()
    _pending.values = tree_map_only(Proxy, lambda each: each.node.meta["example_value"], proxies)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _bind(serial: str, keywords: tuple[str, ...]) -> tuple[Any, ...]:
    """Why the call is refused, the name of its witness, and the fields of its Binding."""
    function, values = _functions[serial], vars(_pending).pop("values")
    first = len(values) - len(keywords)
    try:
        binding, trace = operator.bind(function, values[:first], dict(zip(keywords, values[first:], strict=True)))
    except Error as error:
        return str(error), ""
    return "", _witness_for(function, trace), *binding


def _witness_for(function: Fused, trace: Trace) -> str:
    """The name of the trace's witness, if it needs one."""
    witnesses: dict[str, _Witness] = vars(_witnesses(function))
    wanted = _Witness(trace)
    if not (wanted.guards or wanted.classes):
        return ""
    for name, each in witnesses.items():
        if each.guards is wanted.guards and each.classes == wanted.classes:
            return name
    # Code that guards on a dropped witness is compiled again. So no name may come back, as an id() could.
    if len(witnesses) >= REMEMBERED:
        del witnesses[next(iter(witnesses))]
    name = f"trace_{next(_serials)}"
    witnesses[name] = wanted
    return name
