"""Lets torch.compile trace through a fused function, without importing PyTorch or slowing any other call."""

import ctypes
import functools
import gc
import sys
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from typing import Any, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from gemmweave.runtime.launcher import Dispatcher

Kind = TypeVar("Kind", bound=type)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

FUNCTIONS: WeakValueDictionary[str, Any] = WeakValueDictionary()
_counters: defaultdict[str, Any] = defaultdict(count)


def register(function: object, name: str) -> str:
    """A key for it that is the same in every run of a script, so that PyTorch's caches find their graphs again."""
    key = f"{name}#{next(_counters[name])}"
    FUNCTIONS[key] = function
    return key


def traceable(kind: Kind) -> Kind:
    """Dynamo follows only a `__call__` in Python, which would add half a microsecond to every call.

    So one is put straight into the class's dictionary, where Dynamo looks. Python's own calls still take the C slot.
    """
    (members,) = gc.get_referents(vars(kind))
    members["__call__"] = _call
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))
    return kind


def untraced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For what makes programs when it is called. Dynamo breaks its graph there, and stays out."""
    disabled: list[Callable[Arguments, Result]] = []

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not disabled and "torch._dynamo" in sys.modules:
            import torch

            disabled.append(torch.compiler.disable(function))
        return (disabled[0] if disabled else function)(*args, **kwargs)

    return call


def _call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "torch" in sys.modules:
        import torch

        if torch.compiler.is_compiling():
            from gemmweave.api import torch_operator

            if all(map(torch_operator.can_take, (*args, *kwargs.values()))):
                return torch_operator.traced_call(self._key, args, kwargs)
    return Dispatcher.__call__(self, *args, **kwargs)
