"""Arrays of any library, seen as an address with a shape and strides."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from gemmweave.ir.dtypes import FP32, DType, Numbers
from gemmweave.ir.spec import Shape, Spec

HOST = -1


def span(address: int, shape: Shape, strides: Shape, element_bytes: int) -> tuple[int, int]:
    """The addresses of an array's first byte and of the one after its last."""
    if 0 in shape:
        return address, address
    reach = [(size - 1) * stride * element_bytes for size, stride in zip(shape, strides, strict=True)]
    return address + sum(min(each, 0) for each in reach), address + sum(max(each, 0) for each in reach) + element_bytes


class Array(NamedTuple):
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

    def as_numpy(self) -> Numbers:
        """The same memory. For an array on a GPU, this is good for address arithmetic only."""
        low, high = self.span()
        if low == high:
            return np.empty(self.shape, self.dtype.numpy)
        memory = np.ctypeslib.as_array(ctypes.cast(low, ctypes.POINTER(ctypes.c_uint8)), (1,))
        memory = np.lib.stride_tricks.as_strided(memory, (high - low,), (1,))
        strides = tuple(stride * self.dtype.size for stride in self.strides)
        return np.ndarray(self.shape, self.dtype.numpy, memory, self.address - low, strides)


class Library(ABC):
    name: str

    @abstractmethod
    def read(self, value: Any, name: str) -> Array: ...

    @abstractmethod
    def empty(self, spec: Spec, like: Array) -> Any:
        """A new array on `like`'s device."""

    def stream(self, array: Array) -> int:
        """The stream that the library would use for the next operation on this GPU array."""
        raise NotImplementedError

    @contextmanager
    def workspace(self, nbytes: int, like: Array) -> Iterator[int]:
        """The address of memory for one launch. A library's own allocator knows its streams and captured graphs."""
        array = self.read(self.empty(Spec((-(-nbytes // 4),), FP32), like), "the workspace")
        yield array.address
        self.written(array)

    def before_write(self, value: Any, name: str) -> None:  # noqa: B027
        """Called on an `out`. Raises if it cannot be one."""

    def written(self, array: Array) -> None:  # noqa: B027
        """Called on an output once its computation is under way."""
