"""NumPy and CuPy, whose arrays state their own address and strides."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gemmweave.errors import ArgumentError
from gemmweave.ir.spec import Shape, Spec, swap_last
from gemmweave.runtime.arrays import HOST, Array, Library, element_type
from gemmweave.runtime.buffers import GraphAllocation
from gemmweave.runtime.cuda import cuda_device


def _read(library: Library, value: Any, name: str, address: int, device: int) -> Array:
    """Both libraries count in bytes, so their arrays can lie where no kernel could read them."""
    dtype = element_type(value.dtype, name)
    size = dtype.size
    if address % size:
        raise ArgumentError(f"{name} starts in the middle of a {size}-byte word; copy it first")
    if any(stride % size for stride in value.strides):
        raise ArgumentError(f"{name} has strides {value.strides}, which are not whole elements; copy it first")
    return Array(address, value.shape, tuple(stride // size for stride in value.strides), dtype, device, library, value)


def _empty(module: Any, shape: Shape, spec: Spec) -> Any:
    if spec.order == "row":
        return module.empty(shape, spec.dtype.numpy)
    return module.empty(swap_last(shape), spec.dtype.numpy).swapaxes(-1, -2)


class NumPy(Library):
    name = "NumPy"
    has_views = True

    def read(self, value: Any, name: str) -> Array:
        if hasattr(value, "mask"):
            raise ArgumentError(f"{name} is a masked array, whose mask would be lost; pass {name}.filled(0)")
        return _read(self, value, name, value.ctypes.data, HOST)

    def empty(self, spec: Spec, like: Any, *shape: int) -> Any:
        return _empty(np, shape, spec)

    def is_read_only(self, value: Any, name: str) -> bool:
        return not value.flags.writeable


class CuPy(Library):
    name = "CuPy"
    has_views = True

    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]

    def read(self, value: Any, name: str) -> Array:
        return _read(self, value, name, value.data.ptr, value.device.id)

    def empty(self, spec: Spec, like: Any, *shape: int) -> Any:
        with like.device:
            return _empty(self._cupy, shape, spec)

    def stream(self, like: Any) -> int:
        return int(self._cupy.cuda.get_current_stream(like.device.id).ptr)

    @contextmanager
    def on_stream(self, stream: Any, device: int) -> Iterator[None]:
        cuda = self._cupy.cuda
        if isinstance(stream, int) and not isinstance(stream, bool):
            stream = cuda.ExternalStream(stream)
        if not isinstance(stream, cuda.Stream | cuda.ExternalStream):
            raise ArgumentError(f"stream is {stream!r}; give a cupy.cuda.Stream, or its handle")
        with cuda.Device(device), stream:
            yield

    def workspace(self, like: Any, nbytes: int) -> tuple[int, object]:
        """CuPy's pool knows nothing of graphs, and would hand out again what a captured kernel still writes to."""
        if not self._is_capturing(like):
            return super().workspace(like, nbytes)
        memory = GraphAllocation(cuda_device(like.device.id), nbytes, self.stream(like))
        return memory.address, memory

    def check_temporaries(self, like: Any) -> None:
        if self._is_capturing(like):
            raise ArgumentError(
                "a graph that CuPy captures cannot keep the arrays between a function's phases; fuse each phase, as "
                "explain() shows them, as a function of its own, and keep their results"
            )

    def _is_capturing(self, like: Any) -> bool:
        stream = self._cupy.cuda.get_current_stream(like.device.id)
        return bool(stream.ptr and stream.is_capturing())
