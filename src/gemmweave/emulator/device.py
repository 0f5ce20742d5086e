"""The emulator as a device: the same launcher, on an emulated driver."""

import ctypes
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Literal

from gemmweave.emulator.compiler import ENTRY, build_kernel, build_machine, open_library
from gemmweave.ir.graph import Output, group_count
from gemmweave.ir.nodes import Scalar
from gemmweave.ir.routing import Gathered
from gemmweave.kernels.codegen.recipe import Kernel
from gemmweave.runtime.arrays import Array, span
from gemmweave.runtime.device import Device
from gemmweave.runtime.geometry import Geometry
from gemmweave.runtime.launcher import Call, Driver, native
from gemmweave.runtime.nvrtc import Binary
from gemmweave.target.architectures import Gpu


class Emulator(Device):
    # When asynchronous work takes effect: as late as is legal, or as early. Each finds faults that the
    # other hides. They also run warps and blocks in opposite orders.
    completion: Literal["late", "early"] = "late"

    def __init__(self) -> None:
        self._machine = open_library(build_machine(), ctypes.RTLD_GLOBAL)  # kernels link against it
        self._machine.gw_emulator_fault.restype = ctypes.c_char_p
        self._kernels: list[ctypes.CDLL] = []
        self._lock = threading.Lock()  # the machine's state is global
        self._last = threading.local()
        driver = Driver()
        self._machine.gw_emulator_driver(ctypes.byref(driver))
        super().__init__("emulator", driver)

    @property
    def launches(self) -> int:
        """How many kernels have been launched so far."""
        return int(self._machine.gw_emulator_launches())

    def gpu(self, arch: str | None) -> Gpu:
        """The emulated card has so few SMs that small cases wrap every ring."""
        gpu = super().gpu(arch)
        sms = 4 if gpu.has_tma else 3 if gpu.version >= 80 else 2
        return replace(gpu, sms=sms, bytes_per_clock=gpu.bytes_per_clock * sms // gpu.sms)

    def compile(self, kernel: Kernel) -> Binary:
        return Binary(build_kernel(kernel))

    def around_launch(self, geometry: Geometry) -> Callable[[int, int, int], int]:
        return partial(self._launch, geometry)

    def _launch(self, geometry: Geometry, driver: int, recipe: int, address: int) -> int:
        """Launches, after telling the machine which memory the call may touch."""
        call = Call.from_address(address)
        geometry = replace(geometry, rows=call.rows)
        with self._lock:
            self._machine.gw_emulator_reset(self.completion == "late")
            for index, port in enumerate(geometry.graph.ports):
                if not isinstance(port, Scalar):
                    data, *strides = call.ports[index]
                    shape = group_count(port) or call.batches, *geometry.extent(port)
                    shape = (1, strides[0], port.cols) if isinstance(port, Gathered) else shape
                    writable = isinstance(port, Output) or port.argument.index in geometry.graph.spent
                    self._allow(*span(data, shape, tuple(strides), port.dtype.size), writable=writable)
            if call.workspace_bytes:
                ctypes.memset(call.workspace, 0xFF, call.workspace_bytes)
                self._allow(call.workspace, call.workspace + call.workspace_bytes, writable=True)
            status = int(native().launch(driver, recipe, address))
            self._last.fault = self._machine.gw_emulator_fault().decode()
        return status

    def zero(self, array: Array, stream: int) -> None:
        array.as_numpy()[...] = 0

    def _allow(self, low: int, high: int, writable: bool) -> None:
        self._machine.gw_emulator_allow(ctypes.c_void_p(low), ctypes.c_void_p(high), writable)

    def _load(self, kernel: Kernel, binary: Binary) -> int:
        self._kernels.append(open_library(binary.image))
        return int(ctypes.cast(self._kernels[-1][ENTRY], ctypes.c_void_p).value or 0)

    def describe_failure(self, status: int) -> str:
        return f"the emulator found a fault: {self._last.fault}"


_creating = threading.Lock()


def emulator() -> Emulator:
    with _creating:  # a second machine in the process would share the first one's symbols, but not its lock
        return _emulator()


_emulator = cache(Emulator)
