"""JAX's arrays, and all others that have DLPack."""

import sys
from collections.abc import Mapping, Sequence
from pkgutil import resolve_name
from typing import Any

import numpy as np

from gemmweave.errors import ArgumentError
from gemmweave.ir.dtypes import BF16, BOOL, E4M3, E5M2, E8M0, FP16, FP32, INT32, INT64, UINT8, as_dtype
from gemmweave.ir.spec import Spec
from gemmweave.runtime.arrays import HOST, Array, Library, element_type
from gemmweave.runtime.buffers import Allocation
from gemmweave.runtime.cuda import cuda_device
from gemmweave.runtime.launcher import native

# The element types, by DLPack's type code and number of bits.
DLPACK_TYPES = {(2, 16): FP16, (4, 16): BF16, (10, 8): E4M3, (12, 8): E5M2, (2, 32): FP32, (1, 8): UINT8}
DLPACK_TYPES |= {(6, 8): BOOL, (0, 32): INT32, (0, 64): INT64, (14, 8): E8M0}


class DLPack(Library):
    """DLPack orders a producer's work before a stream of ours, but has no way back. So a call waits for its kernel."""

    name = "DLPack"
    _VERSION = (1, 1)  # the first with FP8
    _LEGACY_STREAM = 1
    _CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13

    def read(self, value: Any, name: str) -> Array:
        return self._read(value, name)[0]

    def is_read_only(self, value: Any, name: str) -> bool:
        return self._read(value, name)[1]

    def empty(self, spec: Spec, like: Any, *shape: int) -> Any:
        namespace: Any = like.__array_namespace__() if hasattr(like, "__array_namespace__") else None
        if not hasattr(namespace, spec.dtype.long_name):
            raise ArgumentError(f"gemmweave cannot make a {spec.dtype} {type(like).__name__}; pass one as out=")
        return namespace.empty(shape, dtype=getattr(namespace, spec.dtype.long_name), device=like.device)

    def stream(self, like: Any) -> int:
        return self._LEGACY_STREAM

    def workspace(self, like: Any, nbytes: int) -> tuple[int, object]:
        """The memory is gemmweave's own, since not every producer can make an array."""
        device = self._device(like)
        memory = np.empty(nbytes, np.uint8) if device == HOST else Allocation(cuda_device(device), nbytes)
        return memory.address if isinstance(memory, Allocation) else memory.ctypes.data, memory

    def _read(self, value: Any, name: str) -> tuple[Array, bool]:
        """The array, and whether it is read-only."""
        device = self._device(value, name)
        try:
            capsule = self._capsule(value, **({} if device == HOST else {"stream": self._LEGACY_STREAM}))
            address, shape, strides, (code, bits, lanes), read_only = native().read_dlpack(capsule)
        except BufferError as error:
            raise ArgumentError(f"{name} cannot be read through DLPack: {error}; copy it first") from None
        except RuntimeError as error:
            raise ArgumentError(
                f"{name} cannot be read through DLPack: {error}. If a graph is being captured, pass PyTorch's or "
                "CuPy's own arrays: a call on any other waits for its kernel"
            ) from error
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

    def finish(self, like: Any) -> None:
        if (device := self._device(like)) != HOST:
            cuda_device(device).synchronize(self._LEGACY_STREAM)

    def _device(self, value: Any, name: str = "an array") -> int:
        kind, ordinal = value.__dlpack_device__()
        if kind not in (self._CUDA, self._MANAGED, self._CPU, self._PINNED):
            raise ArgumentError(f"{name} is on a DLPack device of type {int(kind)}; move it to the CPU or a CUDA GPU")
        return int(ordinal) if kind in (self._CUDA, self._MANAGED) else HOST


class Jax(DLPack):
    name = "JAX"

    def is_recording(self, value: Any, is_part: bool = False) -> bool:
        return isinstance(value, sys.modules["jax"].core.Tracer)

    def record(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return resolve_name("gemmweave.jax.primitive:record")(function, args, kwargs)  # which builds on all else

    def read(self, value: Any, name: str) -> Array:
        if self.is_recording(value):
            raise ArgumentError(f"{name} is a JAX tracer, which only a call takes; pass a gw.Spec, or leave jit")
        if value.is_deleted():
            raise ArgumentError(f"{name} has been deleted, or donated to a jitted function")
        if len(value.devices()) != 1:
            raise ArgumentError(f"{name} is sharded over several devices; pass one device's shard")
        element_type(value.dtype, name)
        return super().read(value, name)

    def before_write(self, name: str, out: Any) -> None:
        raise ArgumentError(f"{name} is a JAX array, which cannot change; leave out= away and use the result")
