"""Lets torch.compile trace through a fused function, without importing PyTorch or slowing any other call."""

import ctypes
import gc
import sys
from collections import defaultdict
from itertools import count
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from gemmweave.runtime.launcher import Dispatcher

Kind = TypeVar("Kind", bound=type)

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


def _call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "torch" in sys.modules:
        import torch

        if torch.compiler.is_compiling():
            from gemmweave.api import torch_operator

            if not torch_operator.needs_gradient([*args, *kwargs.values()]):  # which the plain call refuses
                return torch_operator.traced_call(self._key, args, kwargs)
    return Dispatcher.__call__(self, *args, **kwargs)
