"""Lowers a program to a custom call for each of its phases, in the memory layout of runtime/native/ffi.h.

XLA's shapes are fixed and its arrays packed. So all but the addresses is settled here, and the kernels are loaded on
each device that the program might run on.
"""

import ctypes
import hashlib
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, POINTER, c_int, c_int64, c_void_p
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import numpy as jnp

from gemmweave.api.stored import stored_function
from gemmweave.errors import Error
from gemmweave.ir.dtypes import INT64, UINT8
from gemmweave.ir.graph import fingerprint
from gemmweave.ir.spec import Spec
from gemmweave.runtime.arrays import HOST
from gemmweave.runtime.device import Device
from gemmweave.runtime.executable import Executable
from gemmweave.runtime.geometry import Geometry, fold
from gemmweave.runtime.launcher import native

TARGET = "gemmweave"
_Launch, _Describe = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p), CFUNCTYPE(None, c_int, c_void_p, c_int64)
_Port = c_int64 * 5


class _Call(ctypes.Structure):
    _fields_ = (
        ("next", c_void_p),
        *((name, c_int64) for name in ("key", "device")),
        *((name, c_void_p) for name in ("driver", "recipe")),
        ("launch", _Launch),
        ("describe", _Describe),
        ("ports", POINTER(_Port)),
        *((name, c_int64) for name in ("port_count", "launch_count", "rows", "batches")),
    )


class _Buffer(NamedTuple):
    """Unless 64 bits are enabled, JAX holds an int64 as two int32, along a further axis."""

    array: Any
    spec: Spec


# By key and device. They are never dropped: XLA's executables find them through a list of raw addresses in C, and
# nothing tells us when one is freed.
_calls: dict[tuple[int, int], tuple[_Call, Executable]] = {}

for _platform, _handler in zip(("cpu", "CUDA"), native().ffi_handlers(), strict=True):
    jax.ffi.register_ffi_target(TARGET, _handler, platform=_platform)


def argument_specs(text: str, arrays: Sequence[Any]) -> list[Any]:
    """A Spec for each of the program's arrays, in its slot."""
    return stored_function(text).arguments([Spec(each.shape, each.dtype) for each in arrays], [])


def result_types(text: str, arrays: Sequence[Any]) -> list[Any]:
    """The shape and type of each result, as JAX holds it."""
    program = stored_function(text)
    specs = program._outputs(argument_specs(text, arrays), program.trace)
    return [jax.ShapeDtypeStruct(each.shape, jax.dtypes.canonicalize_dtype(each.dtype.numpy)) for each in specs]


def call(text: str, arrays: Sequence[Any], platform: str) -> list[Any]:
    program = stored_function(text)
    if platform == "cpu" and program._options.device == "auto":
        return _in_numpy(text, arrays)
    devices = [HOST] if platform == "cpu" else [each.local_hardware_id for each in jax.local_devices(backend="cuda")]
    slots = program.arguments([_Buffer(each, Spec(each.shape, each.dtype)) for each in arrays], [])
    run = partial(_phase, devices)
    results = program._phases_of(program.trace).run_by(run, slots) if program.trace.phases else run(program, slots)
    return [array[..., 0] if array.ndim > len(spec.shape) else array for array, spec in results]


def _in_numpy(text: str, arrays: Sequence[Any]) -> list[Any]:
    program, types = stored_function(text), result_types(text, arrays)

    def compute(*given: Any) -> list[Any]:
        results = program(*program.arguments(list(map(np.asarray, given)), []))
        return [each.astype(like.dtype, order="C") for each, like in zip(results, types, strict=True)]

    return list(jax.pure_callback(compute, types, *arrays))


def _phase(devices: Sequence[int], function: Any, inputs: Sequence[_Buffer | None]) -> list[_Buffer]:
    values = [each and each.spec for each in inputs]
    graph, outputs = function._traces.choose(values)
    specs = [Spec(each.shape, each.dtype) for each in outputs]  # XLA takes them by rows
    geometry, types = fold(graph, values, specs), list(map(_type_of, specs))
    if geometry.is_empty:
        return [_Buffer(jnp.zeros_like(each), spec) for each, spec in zip(types, specs, strict=True)]

    kernels, layouts = function._kernels, geometry.layouts([0] * (len(values) + len(specs)))
    executables = [kernels.executable(graph, layouts, kernels.target_on(each)) for each in devices]
    nbytes = max(each.workspace_bytes(geometry) for each in executables)
    plans = [str(each.variant(geometry).plan) for each in executables]
    content = repr((fingerprint(graph), values, function._options, plans))
    key = int(hashlib.sha256(content.encode()).hexdigest()[:15], 16)
    arguments = [each.index for each in graph.arguments]
    for device, executable in zip(devices, executables, strict=True):
        _add(key, device, executable, geometry, buffers=[*arguments, *range(-len(specs), 0)])
    custom_call = jax.ffi.ffi_call(TARGET, [*types, _type_of(Spec([nbytes], UINT8))])
    results = custom_call(*(each.array for slot in arguments if (each := inputs[slot])), key=np.int64(key))
    return list(map(_Buffer, results, specs))


def _type_of(spec: Spec) -> Any:
    if spec.dtype is INT64 and not jax.config.jax_enable_x64:
        return jax.ShapeDtypeStruct((*spec.shape, 2), np.int32)
    return jax.ShapeDtypeStruct(spec.shape, spec.dtype.numpy)


def _add(key: int, device: int, executable: Executable, geometry: Geometry, buffers: Sequence[int]) -> None:
    """Makes the call known to the handlers. `buffers` has the holder of each of the custom call's."""
    target = executable.target
    assert isinstance(target, Device)
    holders = [buffers.index(geometry.holder(port)) for port in geometry.graph.ports]
    ports = [
        _Port(holder, offset + shift, *strides)
        for shifts in geometry.launches
        for holder, (offset, *strides), shift in zip(holders, geometry.ports, shifts, strict=True)
    ]
    launch: Callable[..., int] | None = target.around_launch(geometry)
    added = _Call(
        key=key,
        device=device,
        driver=ctypes.addressof(target.driver),
        recipe=executable.recipe,
        launch=_Launch(launch) if launch else _Launch(),
        describe=_Describe(partial(_describe, executable, geometry)),
        ports=(_Port * len(ports))(*ports),
        port_count=len(holders),
        launch_count=len(geometry.launches),
        rows=geometry.rows,
        batches=geometry.batches,
    )
    if _calls.setdefault((key, device), (added, executable))[0] is added:
        native().add_ffi_call(ctypes.addressof(added))


def _describe(executable: Executable, geometry: Geometry, status: int, text: int, capacity: int) -> None:
    try:
        executable.fail(status, geometry.rows, geometry.batches)
    except Error as error:
        message = str(error).encode()[: capacity - 1] + b"\0"
        ctypes.memmove(text, message, len(message))
