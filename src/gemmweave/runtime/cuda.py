"""Real GPUs, through the driver."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from gemmweave.errors import CompileError, DeviceError
from gemmweave.kernels.codegen.recipe import Kernel
from gemmweave.runtime.arrays import Array
from gemmweave.runtime.device import OTHER_CONTEXT_REFUSAL, Device
from gemmweave.runtime.launcher import Driver
from gemmweave.runtime.nvrtc import Binary, compile_kernel, nvrtc_version
from gemmweave.target.architectures import Gpu
from gemmweave.target.cards import Card

_CONTEXT_CALLS = ("cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuCtxGetDevice")
_ENTRY_POINTS = ("cuLaunchKernelEx", "cuTensorMapEncodeTiled", *_CONTEXT_CALLS)
_ABI_VERSION = 12000  # the signatures in native/driver.h, and so the oldest driver that works
_DEFAULT_STREAMS = (0, 1, 2)  # the null, the legacy and the per-thread one


def bindings() -> Any:
    from cuda.bindings import driver

    return driver


def call(name: str, *arguments: Any) -> Any:
    """Calls the driver, and returns its first result."""
    status, *results = getattr(bindings(), name)(*arguments)
    if status:
        raise DeviceError(f"{name} failed: {_describe(status)}")
    return results[0] if results else None


def _describe(status: int) -> str:
    code = bindings().CUresult(status)
    return f"{bindings().cuGetErrorString(code)[1].decode()} ({code.name})"


@cache
def why_no_gpu() -> str | None:
    """The reason why no GPU can be used, or None if one can."""
    try:
        call("cuInit", 0)
    except DeviceError as error:
        return str(error)
    except Exception:  # without a driver the bindings raise, with a type that depends on their version
        return "no NVIDIA driver was found"
    if call("cuDriverGetVersion") < _ABI_VERSION:
        major, minor = driver_version()
        return f"the driver is for CUDA {major}.{minor}, and gemmweave needs one for CUDA 12.0 (525.60.13) or later"
    return None if call("cuDeviceGetCount") else "the driver reports no GPU"


def driver_version() -> tuple[int, int]:
    version = call("cuDriverGetVersion")
    return version // 1000, version % 1000 // 10


def current_ordinal() -> int:
    """The device of this thread's context, or the first."""
    return int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else 0


@cache
def card(ordinal: int) -> Card:
    if reason := why_no_gpu():
        raise DeviceError(f"there is no GPU: {reason}")
    handle = call("cuDeviceGet", ordinal)

    def attribute(name: str) -> int:  # one by one: asking for all properties takes milliseconds
        code = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", code, handle))

    return Card(
        name=call("cuDeviceGetName", 128, handle).partition(b"\0")[0].decode(),
        version=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        sms=attribute("MULTIPROCESSOR_COUNT"),
        shared_per_block=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        shared_per_sm=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
    )


class CudaDevice(Device):
    """A real GPU. It uses the device's primary context, as every framework does."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self.card = ordinal, card(ordinal)
        handle = call("cuDeviceGet", ordinal)
        self._context = call("cuDevicePrimaryCtxRetain", handle)
        entry_points = (int(call("cuGetProcAddress", name.encode(), _ABI_VERSION, 0)) for name in _ENTRY_POINTS)
        driver = Driver(*entry_points, int(self._context), int(handle), call("cuDriverGetVersion"))
        super().__init__(self.card.name, driver)

    @contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    def call(self, name: str, *arguments: Any) -> Any:
        """Calls the driver with this device's context current."""
        with self.current():
            return call(name, *arguments)

    def gpu(self, arch: str | None) -> Gpu:
        return self.card.gpu(arch)

    def compile(self, kernel: Kernel) -> Binary:
        compiler, driver = nvrtc_version()[0], driver_version()[0]
        if compiler > driver:
            raise CompileError(
                f"NVRTC {compiler} makes code that this CUDA {driver} driver cannot load; "
                f"install gemmweave with the extra cu{driver}, or update the driver"
            )
        return compile_kernel(kernel, self.card.version)

    def synchronize(self, stream: int) -> None:
        self.call("cuStreamSynchronize", stream)

    def zero(self, array: Array, stream: int) -> None:
        """Each line along the last axis is one 2D memset, with a row for each element."""
        foreign = int(call("cuCtxGetCurrent")) not in (0, self.driver.context)
        if foreign and stream in _DEFAULT_STREAMS and int(call("cuCtxGetDevice")) == self.driver.device:
            raise DeviceError(OTHER_CONTEXT_REFUSAL)  # as enter_context in native/launcher.c does
        *outer, count = array.shape or (1,)
        size = array.dtype.size
        *steps, step = (size * stride for stride in array.strides or (1,))
        with self.current():
            for index in np.ndindex(*outer):
                line = array.address + sum(map(operator.mul, index, steps)) + min(0, step * (count - 1))
                call("cuMemsetD2D8Async", line, max(abs(step), size), 0, size, count, stream)

    def _load(self, kernel: Kernel, binary: Binary) -> int:
        with self.current():
            function = call("cuModuleGetFunction", call("cuModuleLoadData", binary.image), kernel.name.encode())
            shared = bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", function, shared, kernel.shared_bytes)
        return int(function)

    def describe_failure(self, status: int) -> str:
        return f"the launch failed on {self.card.name}: {_describe(status)}"


@cache
def cuda_device(ordinal: int) -> CudaDevice:
    return CudaDevice(ordinal)
