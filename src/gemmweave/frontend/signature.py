"""A function's parameters, seen as one flat list of arguments."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gemmweave.errors import ArgumentError, ProgramError

Kind = inspect.Parameter


Place = int | str | tuple[int, int | str] | None  # a position, a keyword, a branch's index and a key, or the default
MOST_ARGUMENTS = 1 << 16
MOST_LEVELS = 64  # of nesting, which keeps the recursive walks far from Python's limit
_TOO_NESTED = (
    f"more than {MOST_LEVELS} levels of lists, tuples or dicts, more than {MOST_ARGUMENTS} values in them, "
    "or a list that holds itself"
)
OPTIONS = ("arch", "copy", "fast_accum", "tf32", "device", "recompute", "plan")  # of gw.fuse, for a message


@dataclass(frozen=True)
class Branch:
    """What the flat list holds in place of a list, a tuple or a dict."""

    kind: type
    keys: tuple[int | str, ...]

    @property
    def is_mapping(self) -> bool:
        return issubclass(self.kind, dict)

    def rebuilt(self, members: Sequence[Any]) -> Any:
        if self.is_mapping:
            return self.kind(zip(self.keys, members, strict=True))
        return getattr(self.kind, "_make", self.kind)(members)  # a named tuple's own __new__ may take anything


def branch_of(value: Any) -> Branch | None:
    kind = type(value)
    if kind in (dict, OrderedDict) and all(type(key) in (int, str) for key in value):
        return Branch(kind, tuple(value))
    is_sequence = kind in (list, tuple) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
    return Branch(kind, tuple(range(len(value)))) if is_sequence else None


def flattened(values: Sequence[Any]) -> list[Any]:
    """The values with a Branch in place of each list, tuple or dict, and then the members of each of those in turn."""
    flat, levels = list(values), [0] * len(values)
    for index, value in enumerate(flat):  # which grows meanwhile
        if branch := branch_of(value):
            flat[index] = branch
            flat += [value[key] for key in branch.keys]
            levels += [levels[index] + 1] * len(branch.keys)
            if levels[index] == MOST_LEVELS or len(flat) > MOST_ARGUMENTS:
                raise ArgumentError(f"got {_TOO_NESTED}")
    return flat


def check_result(name: str, returned: Any) -> None:
    """Raises if what the function returned is nested beyond the limits of arguments."""
    try:
        flattened([returned])
    except ArgumentError:
        raise ProgramError(f"{name} returned {_TOO_NESTED}") from None


def unflattened(flat: Sequence[Any]) -> list[Any]:
    values = list(flat)
    for index in reversed(range(len(flat))):
        if type(branch := flat[index]) is Branch:
            start = len(values) - len(branch.keys)
            values[index] = branch.rebuilt(values[start:])
            del values[start:]
    return values


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """The same lists, tuples and dicts, with the function applied to all else in them, from left to right."""
    branch = branch_of(value)
    return branch.rebuilt([mapped(value[key], function) for key in branch.keys]) if branch else function(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(value, found.append)
    return found


def _members(flat: Sequence[Any]) -> list[tuple[int, int | str]]:
    """The branch and the key of each value that is in one. Those values end the flat list."""
    return [(index, key) for index, each in enumerate(flat) if type(each) is Branch for key in each.keys]


class Signature:
    """The flat list has the named arguments first, then any `*args`, and then the members of each branch in turn."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name: str = getattr(function, "__name__", "program")
        try:
            self.python = inspect.signature(function)
        except (TypeError, ValueError):
            raise ArgumentError(
                f"gw.fuse cannot read the parameters of {self.name}; wrap it, as in lambda x, w: {self.name}(x, w)"
            ) from None
        parameters = self.python.parameters.values()
        _refuse_layers(function, self.python)
        if any(each.kind is Kind.VAR_KEYWORD or each.name == "out" for each in parameters):
            raise ProgramError(f"{self.name}: a fused function cannot take **kwargs or a parameter named `out`")
        self._positional = [each.name for each in parameters if each.kind < Kind.VAR_POSITIONAL]
        self._keywords = [each.name for each in parameters if each.kind is Kind.KEYWORD_ONLY]
        self._rest = next((each.name for each in parameters if each.kind is Kind.VAR_POSITIONAL), None)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        try:
            bound = self.python.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(f"{self.name}{self.python}: {error}{self._advice(args, kwargs)}") from None
        bound.apply_defaults()
        named = [bound.arguments[name] for name in (*self._positional, *self._keywords)]
        return flattened([*named, *(bound.arguments[self._rest] if self._rest else ())])

    def _advice(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """The end of the message for a call that does not fit the parameters."""
        unknown = [name for name in kwargs if name not in self.python.parameters]
        if "max_m" in unknown:
            return "; max_m belongs to .compile(..., max_m=...)"
        if option := next((name for name in unknown if name in OPTIONS), None):
            return f"; {option} is an option, so write gw.fuse(function, {option}=...)"
        if _is_in_a_class(self.function) and len(args) + len(kwargs) == len(self._positional) - 1:
            return "; a fused function in a class gets no `self`, so make it a @staticmethod that takes the weights"
        return ""

    @property
    def defaults(self) -> tuple[Any, ...]:
        """The default of each named argument, in the flat order."""
        return tuple(self.python.parameters[name].default for name in (*self._positional, *self._keywords))

    def places(self, flat: Sequence[Any], count: int, names: Collection[str]) -> list[Place]:
        """Where each flat argument is in a call with `count` by position and these by name."""
        first = len(self._positional)
        named = (name if name in names else None for name in (*self._positional[count:], *self._keywords))
        return [*range(min(count, first)), *named, *range(first, count), *_members(flat)]

    def unflatten(self, flat: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        values = unflattened(flat)
        first, rest = len(self._positional), len(self._positional) + len(self._keywords)
        return [*values[:first], *values[rest:]], dict(zip(self._keywords, values[first:rest], strict=True))

    def names(self, flat: Sequence[Any]) -> list[str]:
        """Each flat argument's name, such as `x`, `weights0` or `layers[1]['bias']`."""
        names, members = self._positional + self._keywords, _members(flat)
        names += [f"{self._rest}{index}" for index in range(len(flat) - len(members) - len(names))]
        for branch, key in members:
            names.append(f"{names[branch]}[{key!r}]")
        return names


def _is_in_a_class(function: Callable[..., Any]) -> bool:
    """Whether it was defined in a class's body, and is not bound to an object."""
    *scope, _ = getattr(function, "__qualname__", "").split(".")
    return bool(scope) and scope[-1] != "<locals>" and not inspect.ismethod(function)


def _refuse_layers(function: Callable[..., Any], signature: inspect.Signature) -> None:
    """The two ways in which people try to fuse an object with its weights."""
    if hasattr(function, "named_parameters"):
        raise ProgramError(
            f"gw.fuse got the module {type(function).__name__}; use torch.compile(module, backend='gemmweave'), "
            "or fuse a function that takes the weights as arguments"
        )
    if list(signature.parameters)[:1] in (["self"], ["cls"]) and _is_in_a_class(function):
        name = function.__name__
        raise ProgramError(
            f"{name} is a method, and `self` is no array; make it a @staticmethod above @gw.fuse, or fuse the bound "
            f"method in __init__: self.{name} = gw.fuse(self.{name}). Either takes the weights as arguments"
        )
