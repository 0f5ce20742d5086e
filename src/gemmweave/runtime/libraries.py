"""NumPy, PyTorch, CuPy, JAX, Paddle, and all else with DLPack. None is imported before one of its arrays arrives."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, cast

import numpy as np

from gemmweave.errors import ArgumentError
from gemmweave.ir.dtypes import BF16, E4M3, E5M2, FP16, FP32, UINT8, DType, as_dtype
from gemmweave.ir.spec import Shape, Spec, swap_last
from gemmweave.runtime.arrays import HOST, Array, Library
from gemmweave.runtime.buffers import Allocation, Buffer, Buffers
from gemmweave.runtime.cuda import cuda_device
from gemmweave.runtime.launcher import native

# By code and bits.
DLPACK_TYPES = {(2, 16): FP16, (4, 16): BF16, (10, 8): E4M3, (12, 8): E5M2, (2, 32): FP32, (1, 8): UINT8}
_DTYPES: dict[Any, DType] = {}


def _dtype(found: Any, name: str) -> DType:
    if found not in _DTYPES:
        _DTYPES[found] = as_dtype(found, name)
    return _DTYPES[found]


def _in_elements(value: Any, name: str) -> Shape:
    size = value.itemsize
    if any(stride % size for stride in value.strides):
        raise ArgumentError(f"{name} has strides {value.strides}, which are not whole elements; copy it first")
    return tuple(stride // size for stride in value.strides)


def _aligned(address: int, dtype: DType, name: str) -> int:
    if address % dtype.size:
        raise ArgumentError(f"{name} starts in the middle of a {dtype.size}-byte word; copy it first")
    return address


def _empty(module: Any, shape: Shape, spec: Spec) -> Any:
    if spec.order == "row":
        return module.empty(shape, spec.dtype.numpy)
    return module.empty(swap_last(shape), spec.dtype.numpy).swapaxes(-1, -2)


class NumPy(Library):
    name = "NumPy"

    def read(self, value: Any, name: str) -> Array:
        dtype = _dtype(value.dtype, name)
        return Array(
            _aligned(value.ctypes.data, dtype, name),
            value.shape,
            _in_elements(value, name),
            dtype,
            HOST,
            self,
            value,
        )

    def allocator(self, like: Array, spec: Spec) -> Callable[..., Any]:
        return lambda _, *shape: _empty(np, shape, spec)

    def is_read_only(self, value: Any, name: str) -> bool:
        return not value.flags.writeable


class PyTorch(Library):
    name = "PyTorch"

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self.grad_mode = self._torch.is_grad_enabled

    def read(self, value: Any, name: str) -> Array:
        if value.requires_grad and self._torch.is_grad_enabled():
            raise ArgumentError(
                f"{name} requires a gradient, and gemmweave computes none; call it under torch.no_grad(), or detach it"
            )
        if not (value.is_cuda or value.is_cpu) or value.layout is not self._torch.strided or value.is_neg():
            raise ArgumentError(f"{name} is not a plain dense tensor on the CPU or a CUDA device; convert it to one")
        dtype = _dtype(value.dtype, name)
        try:
            address = value.data_ptr()
        except RuntimeError:
            raise ArgumentError(f"{name} has no memory of its own; call gemmweave outside vmap and tracing") from None
        return Array(address, tuple(value.shape), value.stride(), dtype, value.get_device(), self, value)

    def exchange(self, value: Any) -> int:
        plain = type(value) in (self._torch.Tensor, self._torch.nn.Parameter)  # a subclass may mean anything
        return int(native().exchange_api(value)) if plain else 0

    def allocator(self, like: Array, spec: Spec) -> Callable[..., Any]:
        dtype, new_empty = getattr(self._torch, spec.dtype.long_name), self._torch.Tensor.new_empty
        if spec.order == "row" and spec.shape:  # a tuple of sizes and a dtype would each cost half a microsecond
            return cast(Callable[..., Any], new_empty) if like.dtype is spec.dtype else partial(new_empty, dtype=dtype)
        return lambda like, *shape: like.new_empty_strided(shape, Spec(shape, dtype, spec.order).strides, dtype=dtype)

    def stream(self, like: Any) -> int:
        return int(self._torch._C._cuda_getCurrentRawStream(like.get_device()))

    def workspace(self, like: Any, nbytes: int) -> tuple[int, object]:
        memory = like.new_empty(nbytes, dtype=self._torch.uint8)
        return memory.data_ptr(), memory

    def on_write(self, name: str) -> Callable[[Any], None]:
        """So that autograd notices if it had saved the old contents."""
        return cast(Callable[[Any], None], self._torch._C._increment_version)


class CuPy(Library):
    name = "CuPy"

    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]

    def read(self, value: Any, name: str) -> Array:
        dtype = _dtype(value.dtype, name)
        address = _aligned(value.data.ptr, dtype, name)
        return Array(address, value.shape, _in_elements(value, name), dtype, value.device.id, self, value)

    def allocator(self, like: Array, spec: Spec) -> Callable[..., Any]:
        def allocate(like: Any, *shape: int) -> Any:
            with like.device:
                return _empty(self._cupy, shape, spec)

        return allocate

    def stream(self, like: Any) -> int:
        return int(self._cupy.cuda.get_current_stream(like.device.id).ptr)


class DLPack(Library):
    """DLPack orders a producer's work before a stream of ours, but has no way back. So a call waits for its kernel."""

    name = "DLPack"
    _VERSION = (1, 1)  # the first with FP8
    _LEGACY_STREAM = 1
    _CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13

    def __init__(self) -> None:
        self.finish = self._wait

    def read(self, value: Any, name: str) -> Array:
        return self._read(value, name)[0]

    def is_read_only(self, value: Any, name: str) -> bool:
        return self._read(value, name)[1]

    def allocator(self, like: Array, spec: Spec) -> Callable[..., Any]:
        dtype = spec.dtype

        def allocate(like: Any, *shape: int) -> Any:
            namespace: Any = like.__array_namespace__() if hasattr(like, "__array_namespace__") else None
            if not hasattr(namespace, dtype.long_name):
                raise ArgumentError(f"gemmweave cannot make a {dtype} {type(like).__name__}; pass one as out=")
            return namespace.empty(shape, dtype=getattr(namespace, dtype.long_name), device=like.device)

        return allocate

    def stream(self, like: Any) -> int:
        return self._LEGACY_STREAM

    def workspace(self, like: Any, nbytes: int) -> tuple[int, object]:
        """Of our own, since not every producer can make an array."""
        device = self._device(like)
        memory = np.empty(nbytes, np.uint8) if device == HOST else Allocation(cuda_device(device), nbytes)
        return memory.address if isinstance(memory, Allocation) else memory.ctypes.data, memory

    def _read(self, value: Any, name: str) -> tuple[Array, bool]:
        device = self._device(value, name)
        try:
            capsule = self._capsule(value, **({} if device == HOST else {"stream": self._LEGACY_STREAM}))
            address, shape, strides, (code, bits, lanes), read_only = native().read_dlpack(capsule)
        except BufferError as error:
            raise ArgumentError(f"{name} cannot be read through DLPack: {error}; copy it first") from None
        dtype = DLPACK_TYPES.get((code, bits)) if lanes == 1 else None
        dtype = dtype or as_dtype(getattr(value, "dtype", f"DLPack type {code} of {lanes} x {bits} bits"), name)
        strides = Spec(shape, dtype).strides if strides is None else strides
        return Array(address, shape, strides, dtype, device, self, (value, capsule)), read_only

    def _capsule(self, value: Any, **stream: int) -> object:
        """Unless it is told not to, a producer may hand out a copy, in which a result would be lost."""
        try:
            return value.__dlpack__(**stream, max_version=self._VERSION, copy=False)
        except (TypeError, NotImplementedError):  # from before version 1
            return value.__dlpack__(**stream)

    def _wait(self, like: Any) -> None:
        if (device := self._device(like)) != HOST:
            cuda_device(device).synchronize(self._LEGACY_STREAM)

    def _device(self, value: Any, name: str = "an array") -> int:
        kind, ordinal = value.__dlpack_device__()
        if kind not in (self._CUDA, self._MANAGED, self._CPU, self._PINNED):
            raise ArgumentError(f"{name} is on a DLPack device of type {int(kind)}; move it to the CPU or a CUDA GPU")
        return int(ordinal) if kind in (self._CUDA, self._MANAGED) else HOST


class Jax(DLPack):
    name = "JAX"

    def read(self, value: Any, name: str) -> Array:
        if isinstance(value, sys.modules["jax"].core.Tracer):
            raise ArgumentError(f"{name} is a JAX tracer; call gemmweave outside jit, grad and vmap")
        if len(value.devices()) != 1:
            raise ArgumentError(f"{name} is sharded over several devices; pass one device's shard")
        _dtype(value.dtype, name)
        return super().read(value, name)

    def on_write(self, name: str) -> Callable[[Any], None]:
        def refuse(outs: Any) -> None:
            raise ArgumentError(f"{name} is a JAX array, which cannot change; leave out= away and use the result")

        return refuse


class Paddle(DLPack):
    name = "Paddle"

    def allocator(self, like: Array, spec: Spec) -> Callable[..., Any]:
        def allocate(like: Any, *shape: int) -> Any:
            if spec.order == "row":
                return like.new_empty(list(shape), dtype=spec.dtype.long_name)
            return like.new_empty(list(swap_last(shape)), dtype=spec.dtype.long_name).mT

        return allocate


def library_of(value: object) -> Library | None:
    """None for what is no array."""
    kind: Any = type(value)
    return _library_of_type(kind)


@cache
def _library_of_type(kind: type) -> Library | None:
    roots = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if issubclass(kind, np.ndarray):
        return _instance(NumPy)
    if issubclass(kind, Buffer):
        return _instance(Buffers)
    if roots & {"jax", "jaxlib"}:
        return _instance(Jax) if hasattr(kind, "shape") else None
    if not hasattr(kind, "__dlpack__"):
        return None
    known = {"torch": PyTorch, "cupy": CuPy, "paddle": Paddle}
    return _instance(next((library for root, library in known.items() if root in roots), DLPack))


@cache
def _instance(library: type[Library]) -> Library:
    return library()
