"""Guards: the Python values that a function read while it was traced. Its graph is right only while they hold.

A `Watcher` sees each Python function that runs during a trace, and follows the paths in its bytecode (reads.py) through
the live objects. Each hop becomes a guard. Where a path ends, as in `helper(self.config)`, the object is *loose*:
anything may be done with it. So a loose container is guarded whole, and each path with no known start is tried on each
loose object. That guards a little too much, but needs no interpreter of Python.
"""

import contextvars
import functools
import inspect
import sys
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from types import BuiltinMethodType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from gemmweave.frontend.reads import Hop, Read, reads_of

MISSING: Any = NotImplemented  # an object that C knows too
# What these packages read, and what they call, never reaches a function's result.
_UNWATCHED = ("gemmweave", "importlib", "_frozen_importlib", "logging", "warnings")
_SPELLINGS = ("torch.nn.functional", "torch.functional", "torch.overrides")  # these only hand a traced value on
_CONTAINERS = (dict, list, set, deque)
_ONLY_WRITE = ("append", "appendleft", "extend", "insert", "add", "update", "clear", "discard")
_METADATA = ("shape", "ndim", "dtype", "device", "size")
_VALUES = (bool, int, float, complex, str, bytes, np.generic, MethodType)


class Access(IntEnum):
    ITEM = 0  # holder[key]
    ATTRIBUTE = 1  # getattr(holder, key)
    CALL = 2  # holder(*key)


class Guard(NamedTuple):
    """One read, and what it gave. native/guards.c checks these same fields on every call."""

    access: Access
    holder: Any
    key: Any
    expected: Any  # or MISSING
    by_value: bool  # an equal object will do
    name: str

    @classmethod
    def of(cls, access: Access, holder: Any, key: Any, name: str = "") -> "Guard":
        """The guard that holds now."""
        value = _fetch(access, holder, key)
        return cls(access, holder, key, value, _is_value(value), name or str(key))

    def holds(self) -> bool:
        value = _fetch(self.access, self.holder, self.key)
        if value is self.expected or not self.by_value or type(value) is not type(self.expected):
            return value is self.expected
        return repr(value) == repr(self.expected) if type(value) is float else bool(value == self.expected)


def _fetch(access: Access, holder: Any, key: Any) -> Any:
    with suppress(Exception):
        if access is Access.ITEM:
            return holder.get(key, MISSING) if type(holder) is dict else holder[key]
        return getattr(holder, key) if access is Access.ATTRIBUTE else holder(*key)
    return MISSING


def _is_value(value: Any) -> bool:
    if issubclass(type(value), tuple | frozenset):
        return all(map(_is_value, value))
    return issubclass(type(value), _VALUES)


def _keys(mapping: Mapping[Any, Any]) -> str:
    return repr(list(mapping))


def _elements(array: Any) -> bytes | str:
    return array.tobytes() if isinstance(array, np.ndarray) else repr(array.tolist())


def _package(module: object) -> str:
    return str(module).partition(".")[0]


class Watcher:
    """Runs one function, and collects its guards."""

    def __init__(self, on_enter: Callable[[FrameType], None]) -> None:
        self._on_enter = on_enter
        self._guards: dict[tuple[Access, int, Any], Guard] = {}
        self._loose: dict[int, Any] = {}
        self._startless: dict[Read, None] = {}
        self._frames: set[FrameType] = set()
        self._entered: set[tuple[int, int]] = set()

    @property
    def guards(self) -> tuple[Guard, ...]:
        return tuple(self._guards.values())

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._loosen(function)
        debugger = sys.gettrace()
        self._frames.add(sys._getframe())
        sys.settrace(self._enter)
        try:
            return function(*args, **kwargs)
        finally:
            sys.settrace(debugger)
            self._frames.clear()

    def watches(self, frame: FrameType) -> bool:
        """Whether the frame belongs to the user's function or to what that calls, and not to gemmweave."""
        return frame in self._frames

    def has_seen(self, test: Callable[[Any], bool]) -> bool:
        """Whether the code that has started so far names an object that passes the test."""
        return any(map(test, list(self._loose.values())))

    def _enter(self, frame: FrameType, event: str, _: object) -> None:
        """Reads are followed before the code runs, so that a function which changes what it reads is traced again."""
        module = frame.f_globals.get("__name__")
        if frame.f_back not in self._frames or _package(module) in _UNWATCHED or module in _SPELLINGS:
            return
        self._frames.add(frame)
        self._on_enter(frame)
        if (identity := (id(frame.f_code), id(frame.f_globals))) in self._entered:
            return
        self._entered.add(identity)
        for read in reads_of(frame.f_code):
            kind, name = read.hops[0]
            if kind == "global" and name in frame.f_globals:
                self._follow(frame.f_globals, read)
            elif kind == "module":
                self._loosen(sys.modules.get(str(name)))
            elif kind != "global":
                self._try_everywhere(read)

    def _try_everywhere(self, read: Read) -> None:
        if read.hops and read not in self._startless:
            self._startless[read] = None
            for each in list(self._loose.values()):
                self._follow(each, read)

    def _follow(self, value: Any, read: Read) -> None:
        for at, hop in enumerate(read.hops):
            value = self._hop(value, hop)
            if value is MISSING:  # if Python code computes it, the result is one of the loose objects
                return self._try_everywhere(read._replace(hops=read.hops[at + 1 :]))
        if read.looks_inside:
            self._loosen(value, by_name=True)
        return None

    def _hop(self, holder: Any, hop: Hop) -> Any:
        """Guards one hop, and returns its value, or MISSING if there is none or only running code would give it."""
        kind, key, holder_type = hop.kind, hop.key, type(holder)
        if kind == "cell":
            names = holder.__code__.co_freevars if holder_type is FunctionType else ()
            if key not in names:
                return MISSING
            return self.read(Access.ATTRIBUTE, holder.__closure__[names.index(key)], "cell_contents", str(key))
        if kind in ("attribute", "optional"):
            return self._attribute(holder, str(key), kind == "optional")
        if issubclass(holder_type, Mapping):
            if holder_type is not dict and key not in holder:  # looking it up might add it
                return self.read(Access.CALL, holder.get, (key, MISSING), str(key))
            return self.read(Access.ITEM, holder, key)
        if kind == "item" and issubclass(holder_type, list | tuple | deque):
            return self.read(Access.ITEM, holder, key, f"[{key}]")
        self._loosen(holder, by_name=kind == "item")
        return MISSING

    def _attribute(self, holder: Any, name: str, optional: bool) -> Any:
        holder_type, found = type(holder), inspect.getattr_static(holder, name, MISSING)
        if issubclass(holder_type, _CONTAINERS) and name in _ONLY_WRITE:
            return MISSING
        if holder_type is ModuleType and found is not MISSING:
            if name != "__dict__":
                return self.read(Access.ITEM, vars(holder), name)
            for key, value in list(vars(holder).items()):  # only its settings: its code would reach everything
                if not (key.startswith("__") or callable(value) or type(value) is ModuleType):
                    self._loosen(self.read(Access.ITEM, vars(holder), key))
            return MISSING
        getter = getattr(type(found), "__get__", None)
        if found is MISSING or isinstance(found, property) or inspect.isfunction(getter):
            # An attribute that is set later would hide a missing one, or a cached property.
            if (optional or found is not MISSING) and type(getattr(holder, "__dict__", None)) is dict:
                self.read(Access.ITEM, vars(holder), name)
            if found is not MISSING or hasattr(holder_type, "__getattr__") or hasattr(holder, "__path__"):
                self._loosen(holder)
            return MISSING
        guard = Guard.of(Access.ATTRIBUTE, holder, name)
        if guard.holds() and type(guard.expected) is not BuiltinMethodType:
            return self.read(Access.ATTRIBUTE, holder, name)
        if name not in _METADATA:  # a method or a view in C, which may read all of its object
            self._loosen(holder, by_name=name in ("item", "tolist"))
        return MISSING

    def read(self, access: Access, holder: Any, key: Any, name: str = "") -> Any:
        """Makes one read, and guards it."""
        identity = (access, id(holder), tuple(map(id, key)) if access is Access.CALL else key)
        guard = Guard.of(access, holder, key, name)
        self._guards.setdefault(identity, guard)
        return guard.expected

    def _loosen(self, value: Any, by_name: bool = False) -> None:
        kind = type(value)
        module = value.__module__ if kind is FunctionType else kind.__module__
        if value is MISSING or value is sys.modules or _package(module) in _UNWATCHED:
            return
        # A model's weights are loose merely as members of its dictionaries. Reading them would cost every call.
        is_array = hasattr(kind, "__dlpack__") and hasattr(kind, "tolist")
        if is_array and (by_name or kind is np.ndarray or all(size == 1 for size in value.shape)):
            self.read(Access.CALL, _elements, (value,), "an array's elements")
        if id(value) in self._loose or (_is_value(value) and not issubclass(kind, tuple | MethodType)):
            return
        self._loose[id(value)] = value
        for member in self._members(value):
            self._loosen(member)
        for read in list(self._startless):
            self._follow(value, read)

    def _members(self, value: Any) -> list[Any]:
        """The objects that code can get from this one without naming an attribute. Guards those that can change."""
        kind = type(value)
        if issubclass(kind, Mapping):
            self.read(Access.CALL, _keys if len(value) else len, (value,), "a dict's keys")
            return [*value, *(self.read(Access.ITEM, value, key) for key in list(value))]
        if issubclass(kind, list | deque):
            self.read(Access.CALL, len, (value,), "a list's length")
            return [self.read(Access.ITEM, value, index, f"[{index}]") for index in range(len(value))]
        if issubclass(kind, set):
            self.read(Access.CALL, _keys, (value,), "a set's members")
        if issubclass(kind, tuple | set | frozenset):
            return list(value)
        if kind is FunctionType:
            return [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        if kind is MethodType:
            return [value.__self__, value.__func__]
        if kind is BuiltinMethodType:
            return [] if type(value.__self__) is ModuleType or value.__name__ in _ONLY_WRITE else [value.__self__]
        if issubclass(kind, functools.partial):
            return [value.func, *value.args, *value.keywords.values()]
        if kind is contextvars.ContextVar:
            return [self.read(Access.CALL, value.get, (MISSING,), value.name)]
        if issubclass(kind, weakref.ref):
            return [value()]
        if kind is functools._lru_cache_wrapper:  # `settings()` is a global in all but name
            constant = not inspect.signature(value).parameters
            return [value.__wrapped__, *([self.read(Access.CALL, value, (), value.__name__)] if constant else [])]
        # Operators and properties run a class's functions without naming them, and those may have closures.
        classes = value.__mro__ if issubclass(kind, type) else kind.__mro__
        code = (each for base in classes for each in vars(base).values() if type(each) in (FunctionType, property))
        functions = (getattr(each, "fget", each) for each in code)
        return [each for each in functions if type(each) is FunctionType and each.__closure__]
