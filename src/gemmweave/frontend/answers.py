"""What a traced value's `.shape` and `.dtype` are: objects that answer each question truly, or refuse it."""

import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn, Self

from gemmweave.errors import ArgumentError, ProgramError
from gemmweave.ir.dtypes import BOOL, E8M0, UINT8, DType, as_dtype
from gemmweave.ir.shapes import Size, SymbolicShape


def _as_a_tuple(function: Callable[[Any, Any], Any]) -> Callable[["WatchedShape", Any], Any]:
    return lambda self, other: function(self[:], other[:] if type(other) is WatchedShape else other)


class WatchedShape(Sequence[int]):
    """A shape that gets each size from `read` only when it is asked for, so that the others stay run-time sizes."""

    def __init__(self, sizes: SymbolicShape, read: Callable[[Size], int]) -> None:
        self._sizes, self._read = sizes, read

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return tuple

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, axis: int | slice) -> Any:
        return tuple(map(self._read, self._sizes[axis])) if isinstance(axis, slice) else self._read(self._sizes[axis])

    def __iter__(self) -> Iterator[int]:
        return iter([self._read(size) for size in self._sizes])

    def numel(self) -> int:
        return math.prod(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self[:] == tuple(other)

    def __hash__(self) -> int:
        return hash(self[:])

    def __repr__(self) -> str:
        return repr(self[:])

    __add__, __radd__ = _as_a_tuple(operator.add), _as_a_tuple(lambda own, other: other + own)
    __mul__ = __rmul__ = _as_a_tuple(operator.mul)
    __lt__, __le__, __gt__, __ge__ = map(_as_a_tuple, (operator.lt, operator.le, operator.gt, operator.ge))


def _type_of(spelling: object) -> DType:
    if not isinstance(spelling, str):
        return as_dtype(spelling)
    return as_dtype("".join(spelling).rpartition(".")[2])  # a plain string, whose == asks nothing further


class TypeName(str):
    """An element type's name, such as "bfloat16". It equals the type in every spelling, and in every library."""

    @property
    def itemsize(self) -> int:
        return _type_of(self).size

    @property
    def name(self) -> Self:
        return self

    @property
    def is_floating_point(self) -> bool:
        return _type_of(self).is_float or _type_of(self) is E8M0

    @property
    def is_signed(self) -> bool:
        return _type_of(self) not in (BOOL, UINT8, E8M0)

    is_complex = False

    def __getattr__(self, name: str) -> Any:
        """NumPy's type answers its own names, such as `kind` and `type`."""
        if name in ("abbr", "to_complex", "to_real"):  # the rest of PyTorch's
            raise ProgramError(f".{name} is not supported on a traced value's dtype; compare the dtype with ==")
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(_type_of(self).numpy, name)

    def __str__(self) -> Self:
        return self

    def __eq__(self, other: object) -> bool:
        with suppress(ArgumentError):
            return _type_of(other) is _type_of(self)
        return False

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        """No one hash equals that of each spelling, so a lookup would miss in silence."""
        raise ProgramError("a traced value's dtype cannot be looked up in a dict or a set; compare it with ==")


@cache
def type_name(dtype: DType) -> TypeName:
    """The one name of each type, so that `x.dtype is w.dtype` is true where they are the same."""
    return TypeName(dtype.long_name)


class OwnDevice:
    """The one device of all of a call's arrays. It serves only `.to(x.device)`, since a trace holds for any device."""

    def _refuse(self, *_: object) -> NoReturn:
        raise ProgramError("a traced value's device is not known; all arrays of a call are on the same one")

    __eq__ = __hash__ = __str__ = __getattr__ = _refuse


def is_torch_type(value: Any) -> bool:
    """Whether this is one of PyTorch's element types, or takes nothing else."""
    torch = sys.modules.get("torch")
    return torch is not None and (type(value) is torch.dtype or value is torch.finfo)


def is_array_class(value: Any) -> bool:
    return issubclass(type(value), type) and (hasattr(value, "__dlpack__") or value.__name__ == "Array")
