"""Copies and pickles the Python function inside a fused one, though it be a lambda or a closure, or wrap one.

Either way, a lambda that reads `self.scale` then reads it from the module's copy, as a bound method would.
"""

import copy
import io
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

from gemmweave.frontend.vjp import VectorJacobianProduct

_FUNCTIONS = (FunctionType, partial, VectorJacobianProduct)  # what may be a lambda, or wrap one


def _contents(cell: CellType) -> Any:
    with suppress(ValueError):  # its variable was never assigned
        return cell.cell_contents
    return None


def _held_by(function: Any) -> list[Any]:
    """The values in a function's closure, or what a wrapper was made from."""
    if isinstance(function, partial):
        return [function.func, *function.args, *function.keywords.values()]
    if isinstance(function, VectorJacobianProduct):
        return [function.forward]
    return list(map(_contents, function.__closure__ or ())) if isinstance(function, FunctionType) else []


def deep_copy(function: Any, memo: dict[int, Any]) -> Any:
    """A copy of the function. Its closure gets the copy of each object that is being copied, and shares the rest."""
    if not isinstance(function, FunctionType):
        memo |= {id(each): deep_copy(each, memo) for each in _held_by(function) if isinstance(each, _FUNCTIONS)}
        return copy.deepcopy(function, memo)
    if not function.__closure__:
        return function
    pairs = zip(function.__closure__, _held_by(function), strict=True)
    cells = tuple(CellType(memo[id(value)]) if id(value) in memo else cell for cell, value in pairs)
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, dict(vars(function))
    return twin


def portable(function: Callable[..., Any]) -> object:
    """What to pickle in the function's place."""
    return _ByValue(function) if isinstance(function, _FUNCTIONS) else function


@dataclass(frozen=True)
class _ByValue:
    """Pickles as its function. The objects that it holds go to the outer pickler, so that they keep their identity."""

    function: Callable[..., Any]

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        held: set[int] = set()  # by the functions that have been pickled so far
        shared: list[Any] = []

        def persistent_id(_: object, value: Any) -> int | None:
            if isinstance(value, _FUNCTIONS):
                held.update(map(id, _held_by(value)))
            elif id(value) in held and hasattr(value, "__dict__") and not isinstance(value, ModuleType | type):
                shared.append(value)
                return len(shared) - 1
            return None

        stream = io.BytesIO()
        type("Pickler", (cloudpickle.Pickler,), {"persistent_id": persistent_id})(stream).dump(self.function)
        return _load, (stream.getvalue(), shared)


def _load(stream: bytes, shared: Sequence[Any]) -> Any:
    unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": lambda _, place: shared[place]})
    return unpickler(io.BytesIO(stream)).load()
