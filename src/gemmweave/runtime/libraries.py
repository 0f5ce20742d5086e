"""NumPy, PyTorch, CuPy, JAX, and anything else with DLPack. None is imported before one of its arrays arrives."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from gemmweave.errors import ArgumentError
from gemmweave.ir.dtypes import BF16, E4M3, E5M2, FP16, FP32, DType, as_dtype
from gemmweave.ir.spec import Shape, Spec, swap_last
from gemmweave.runtime.arrays import HOST, Array, Library
from gemmweave.runtime.buffers import Allocation, Buffer, Buffers
from gemmweave.runtime.cuda import cuda_device
from gemmweave.runtime.launcher import native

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


def _empty(module: Any, spec: Spec) -> Any:
    if spec.order == "row":
        return module.empty(spec.shape, spec.dtype.numpy)
    return module.empty(swap_last(spec.shape), spec.dtype.numpy).swapaxes(-1, -2)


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

    def empty(self, spec: Spec, like: Array) -> Any:
        return _empty(np, spec)

    def before_write(self, value: Any, name: str) -> None:
        if not value.flags.writeable:
            raise ArgumentError(f"{name} is read-only; pass a writable array")


class PyTorch(Library):
    name = "PyTorch"

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]

    def read(self, value: Any, name: str) -> Array:
        if value.requires_grad and self._torch.is_grad_enabled():
            raise ArgumentError(
                f"{name} requires a gradient, and gemmweave computes none; call it under torch.no_grad(), or detach it"
            )
        if not (value.is_cuda or value.is_cpu) or value.layout is not self._torch.strided or value.is_neg():
            raise ArgumentError(f"{name} is not a plain dense tensor on the CPU or a CUDA device; convert it to one")
        dtype = _dtype(value.dtype, name)
        return Array(value.data_ptr(), tuple(value.shape), value.stride(), dtype, value.get_device(), self, value)

    def empty(self, spec: Spec, like: Array) -> Any:
        dtype = getattr(self._torch, spec.dtype.numpy.name)
        if spec.order == "row":
            return like.owner.new_empty(spec.shape, dtype=dtype)
        return like.owner.new_empty_strided(spec.shape, spec.strides, dtype=dtype)

    def stream(self, array: Array) -> int:
        return int(self._torch._C._cuda_getCurrentRawStream(array.device))

    def before_write(self, value: Any, name: str) -> None:
        if not value.is_inference():  # so that autograd notices if it had saved the old contents
            self._torch.autograd.graph.increment_version(value)


class CuPy(Library):
    name = "CuPy"

    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]

    def read(self, value: Any, name: str) -> Array:
        dtype = _dtype(value.dtype, name)
        address = _aligned(value.data.ptr, dtype, name)
        return Array(address, value.shape, _in_elements(value, name), dtype, value.device.id, self, value)

    def empty(self, spec: Spec, like: Array) -> Any:
        with like.owner.device:
            return _empty(self._cupy, spec)

    def stream(self, array: Array) -> int:
        return int(self._cupy.cuda.get_current_stream(array.device).ptr)


class DLPack(Library):
    """DLPack orders a producer's work before a stream of ours, but has no way back. So a call waits for its kernel."""

    name = "DLPack"
    _LEGACY_STREAM = 1
    _CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
    _TYPES = {(2, 16): FP16, (4, 16): BF16, (10, 8): E4M3, (12, 8): E5M2, (2, 32): FP32}  # noqa: RUF012

    def read(self, value: Any, name: str) -> Array:
        kind, ordinal = value.__dlpack_device__()
        on_gpu = kind in (self._CUDA, self._MANAGED)
        if not on_gpu and kind not in (self._CPU, self._PINNED):
            raise ArgumentError(f"{name} is on a DLPack device of type {int(kind)}; move it to the CPU or a CUDA GPU")
        capsule = value.__dlpack__(stream=self._LEGACY_STREAM) if on_gpu else value.__dlpack__()
        address, shape, strides, code, bits = native().read_dlpack(capsule)
        dtype = self._TYPES.get((code, bits)) or as_dtype(getattr(value, "dtype", f"DLPack type {code}"), name)
        strides = Spec(shape, dtype).strides if strides is None else strides
        return Array(address, shape, strides, dtype, ordinal if on_gpu else HOST, self, (value, capsule))

    def empty(self, spec: Spec, like: Array) -> Any:
        value = like.owner[0]
        namespace = value.__array_namespace__() if hasattr(value, "__array_namespace__") else None
        if not hasattr(namespace, spec.dtype.numpy.name):
            raise ArgumentError(f"gemmweave cannot make a {spec.dtype} {type(value).__name__}; pass one as out=")
        assert namespace is not None
        return namespace.empty(spec.shape, dtype=getattr(namespace, spec.dtype.numpy.name), device=value.device)

    def stream(self, array: Array) -> int:
        return self._LEGACY_STREAM

    @contextmanager
    def workspace(self, nbytes: int, like: Array) -> Iterator[int]:
        """Of our own, since not every producer can make an array."""
        memory = np.empty(nbytes, np.uint8) if like.device == HOST else Allocation(cuda_device(like.device), nbytes)
        yield memory.address if isinstance(memory, Allocation) else memory.ctypes.data
        self.written(like)

    def written(self, array: Array) -> None:
        if array.device != HOST:
            cuda_device(array.device).synchronize(self._LEGACY_STREAM)


class Jax(DLPack):
    name = "JAX"

    def read(self, value: Any, name: str) -> Array:
        if isinstance(value, sys.modules["jax"].core.Tracer):
            raise ArgumentError(f"{name} is a JAX tracer; call gemmweave outside jit, grad and vmap")
        if len(value.devices()) != 1:
            raise ArgumentError(f"{name} is sharded over several devices; pass one device's shard")
        _dtype(value.dtype, name)
        return super().read(value, name)

    def before_write(self, value: Any, name: str) -> None:
        raise ArgumentError(f"{name} is a JAX array, which cannot change; leave out= away and use the result")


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
    return _instance(PyTorch if "torch" in roots else CuPy if "cupy" in roots else DLPack)


@cache
def _instance(library: type[Library]) -> Library:
    return library()
