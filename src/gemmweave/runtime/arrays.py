"""Arrays of any library, seen as an address with a shape and strides."""

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from gemmweave.errors import ArgumentError
from gemmweave.frontend.guards import Guard
from gemmweave.ir.dtypes import FP32, DType, Numbers, as_dtype
from gemmweave.ir.spec import Shape, Spec

HOST = -1


@cache
def element_type(library_dtype: Any, name: str) -> DType:
    """The type of the array `name`. Cached, since most libraries' arrays are read on every call."""
    return as_dtype(library_dtype, name)


def span(address: int, shape: Shape, strides: Shape, element_bytes: int) -> tuple[int, int]:
    """The addresses of an array's first byte and of the one after its last."""
    if 0 in shape:
        return address, address
    reach = [(size - 1) * stride * element_bytes for size, stride in zip(shape, strides, strict=True)]
    return address + sum(min(each, 0) for each in reach), address + sum(max(each, 0) for each in reach) + element_bytes


class Array(NamedTuple):
    """An array as a library has described it. native/dispatch.c reads the first five fields by position."""

    address: int
    shape: Shape
    strides: Shape  # in elements
    dtype: DType
    device: int  # a GPU's ordinal, or HOST
    library: "Library"
    owner: Any  # keeps the memory alive

    @property
    def place(self) -> str:
        return "the host" if self.device == HOST else f"cuda:{self.device}"

    def span(self) -> tuple[int, int]:
        return span(self.address, self.shape, self.strides, self.dtype.size)

    def bytes(self) -> Numbers:
        """The bytes of the array's whole span. On a GPU, this and `as_numpy` serve only address arithmetic."""
        low, high = self.span()
        if low == high:
            return np.empty(0, np.uint8)
        first = np.ctypeslib.as_array(ctypes.cast(low, ctypes.POINTER(ctypes.c_uint8)), (1,))
        return np.lib.stride_tricks.as_strided(first, (high - low,), (1,))

    def as_numpy(self) -> Numbers:
        """A NumPy array on the same memory."""
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype.numpy)
        strides = tuple(stride * self.dtype.size for stride in self.strides)
        return np.ndarray(self.shape, self.dtype.numpy, self.bytes(), self.address - self.span()[0], strides)


class Library(ABC):
    """How to read and make one library's arrays. `like` is always one of those, on the device that is meant."""

    name: str
    dialect = "numpy"  # whose methods its arrays have, where PyTorch's differ
    has_views = False  # whether a slice of an array can be written to, and lies in the array's own memory
    guards: tuple[Guard, ...] = ()  # they hold while it computes eagerly. While one fails, calls go through Python
    training_guards: tuple[Guard, ...] = ()  # they hold while its autograd is on
    finish: Callable[[Any], None] | None = None  # called with `like` once a call's kernels are under way

    @abstractmethod
    def read(self, value: Any, name: str) -> Array: ...

    def describe(self, value: Any, name: str) -> Array:
        """The same as `read`, for a use that drops no gradient."""
        return self.read(value, name)

    def wants_gradient(self, value: Any) -> bool:
        """Whether the library's autograd must see a call on this array, which `train` then makes."""
        return False

    def train(self, step: Any, arguments: Sequence[Any]) -> tuple[Any, ...]:
        raise NotImplementedError

    def reader(self, value: Any) -> int:
        """The address of a gw_tensor_reader by which C may read this kind of array without `read`, or 0."""
        return 0

    def is_recording(self, value: Any, is_part: bool = False) -> bool:
        """Whether a tracer of the library's must see a call on this array, which `record` then makes.

        A part of a function is also called while a tracer carries out what it has recorded.
        """
        return False

    def record(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def autocast(self, device: int) -> DType | None:
        """The type that the library would now round a matmul's fp32 operands to, if any."""
        return None

    def autocast_guards(self, device: int) -> tuple[Guard, ...]:
        """They hold while `autocast` gives what it gives now."""
        return ()

    def check_temporaries(self, like: Any) -> None:
        """Raises if arrays that are freed when a call returns would still be used after that."""
        return

    @abstractmethod
    def empty(self, spec: Spec, like: Any, *shape: int) -> Any:
        """A new array of this shape, with the spec's type and order."""

    def allocator(self, like: Any, spec: Spec) -> Callable[..., Any]:
        """The fastest function that does what `empty` does for this spec. A route calls it as `(like, *shape)`."""
        return partial(self.empty, spec)

    def stream(self, like: Any) -> int:
        """The stream that the library would use for the next operation on this GPU array."""
        raise NotImplementedError

    def on_stream(self, stream: Any, device: int) -> AbstractContextManager[Any]:
        """A context in which this stream of the library's, or this `cudaStream_t`, is current on the device."""
        raise ArgumentError(f"stream goes with the arrays of PyTorch and CuPy, and a is of {self.name}; leave it out")

    def workspace(self, like: Any, nbytes: int) -> tuple[int, object]:
        """Memory for one call, and its owner. A library's own allocator knows its streams."""
        spec = Spec((math.ceil(nbytes / FP32.size),), FP32)
        array = self.read(self.empty(spec, like, *spec.shape), "the workspace")
        return array.address, array

    def before_write(self, name: str, out: Any) -> None:
        """Raises if the output may not be written."""
        if self.is_read_only(out, name):
            raise ArgumentError(f"{name} is read-only; pass a writable array")

    def is_read_only(self, value: Any, name: str) -> bool:
        return False
