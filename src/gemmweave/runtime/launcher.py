"""Recipes in the memory layout of native/launcher.h."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_int32, c_int64, c_void_p
from functools import cache
from types import ModuleType

from gemmweave.errors import Error, UnsupportedError
from gemmweave.kernels.codegen.recipe import Field, Kernel
from gemmweave.kernels.planning.plan import Grid, Scratch
from gemmweave.partition.plan import Plan
from gemmweave.partition.sizes import Sizes

TOO_LARGE, OTHER_CONTEXT = -2, -4
MAX_PARAMETER_BYTES = 32764
MAX_PORTS = 1024


@cache
def native() -> ModuleType:
    try:
        from gemmweave.runtime import _native
    except ImportError as error:
        raise Error("gemmweave's launcher is not built; install the package with `pip install .`") from error
    return _native


class Driver(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("launch_kernel", "encode_tensor_map")),
        *((name, c_void_p) for name in ("get_context", "push_context", "pop_context", "get_device", "context")),
        *((name, c_int32) for name in ("device", "version")),
    )


class _Field(ctypes.Structure):
    _fields_ = tuple((name, c_int32) for name in Field._fields)


class _Kernel(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("fields", POINTER(_Field)),
        *((name, c_int32) for name in ("field_count", "threads", "shared_bytes", "dependent", *Grid._fields)),
    )


class Call(ctypes.Structure):
    _fields_ = (
        ("ports", POINTER(c_int64 * 4)),  # an address and three strides, or a scalar
        *((name, c_int64) for name in ("rows", "batches", "stream", "workspace", "workspace_bytes")),
        *((name, c_int32) for name in ("depth", "sms")),
    )


class _Scratch(ctypes.Structure):
    _fields_ = tuple((name, c_int64) for name in Scratch._fields[1:])


class _Variant(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in Sizes._fields),
        ("kernels", POINTER(_Kernel)),
        ("scratch", POINTER(_Scratch)),
        ("kernel_count", c_int32),
        ("scratch_count", c_int32),
        ("intermediate_bytes", c_int64),
        ("round_rows", c_int64),
    )


class Recipe(ctypes.Structure):
    """A recipe is never changed once made, so a thread can launch from one while another adds a variant."""

    _fields_ = (("variants", POINTER(_Variant)), ("variant_count", c_int32), ("sms", c_int32))

    def with_variant(self, sizes: Sizes, plan: Plan, kernels: Sequence[Kernel], functions: Sequence[int]) -> "Recipe":
        packed = (_Kernel * len(kernels))(*map(_pack, kernels, functions))
        regions = (_Scratch * len(plan.scratch))(*(_Scratch(*region[1:]) for region in plan.scratch))
        added = _Variant(*sizes, packed, regions, len(packed), len(regions), plan.intermediate_bytes, plan.round_rows)
        variants = [*self.variants[: self.variant_count], added]
        recipe = Recipe((_Variant * len(variants))(*variants), len(variants))
        vars(recipe)["keeps_alive"] = self, packed, regions  # the copied variants point into these
        return recipe


def _pack(kernel: Kernel, function: int) -> _Kernel:
    if kernel.parameter_bytes > MAX_PARAMETER_BYTES:
        raise UnsupportedError(f"{kernel.name} has too many operands: a launch takes {MAX_PARAMETER_BYTES} bytes")
    fields = (_Field * len(kernel.fields))(*(_Field(*field) for field in kernel.fields))
    return _Kernel(function, fields, len(fields), kernel.threads, kernel.shared_bytes, kernel.dependent, *kernel.grid)
