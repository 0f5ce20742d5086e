"""How to read and make PyTorch's tensors."""

import ctypes
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ctypes import c_int64, c_void_p, py_object
from functools import cached_property, partial
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from gemmweave.errors import ArgumentError
from gemmweave.frontend.guards import Access, Guard
from gemmweave.ir.dtypes import DType
from gemmweave.ir.spec import Spec
from gemmweave.runtime.arrays import HOST, Array, Library, element_type
from gemmweave.runtime.launcher import native
from gemmweave.torch import autograd, operator
from gemmweave.torch.autocast import autocast_guards, autocast_type
from gemmweave.torch.plain import STAND_INS, check_plain, is_watched, wants_gradient

# The members of a gw_tensor_reader that are PyTorch's own functions.
_SYMBOLS = {
    "requires_grad": "_ZNK3c1010TensorImpl13requires_gradEv",
    "is_negated": "_ZN2at6native6is_negERKNS_6TensorE",
    "storage_bytes": "aoti_torch_get_storage_size",
    "storage_offset": "aoti_torch_get_storage_offset",
    "version_counter": "_ZN5torch8autograd4impl15version_counterERKN2at6TensorE",
    "bump_version": "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
}


class _Reader(ctypes.Structure):
    _functions = tuple((name, c_void_p) for name in _SYMBOLS)
    _fields_ = (("exchange", c_void_p), ("handle_offset", c_int64), *_functions, ("grad_mode", py_object))


def _device_type(device: int) -> str:
    return "cpu" if device == HOST else "cuda"


class PyTorch(Library):
    name, dialect = "PyTorch", "torch"
    # Each mode of PyTorch's, such as make_fx's or FakeTensorMode, fails one of the first two.
    _no_mode = (
        Guard(Access.ITEM, vars(_python_dispatch), "_is_in_torch_dispatch_mode", False, False, "a mode"),
        Guard(Access.CALL, torch._C._len_torch_dispatch_stack, (), 0, True, "a mode"),
    )
    has_views = True
    guards = (
        *_no_mode,
        Guard(Access.CALL, torch._C._is_tracing, (), False, False, "torch.jit.trace"),
        Guard(Access.ITEM, vars(forward_ad), "_current_level", -1, True, "forward mode"),
    )

    training_guards = (Guard(Access.CALL, torch.is_grad_enabled, (), True, False, "grad mode"),)

    def read(self, value: Any, name: str) -> Array:
        array = self.describe(value, name)
        if wants_gradient(value):
            raise ArgumentError(
                f"{name} requires a gradient, which this use would drop; detach it, or use torch.no_grad()"
            )
        return array

    def wants_gradient(self, value: Any) -> bool:
        return wants_gradient(value)

    def train(self, step: Any, arguments: Sequence[Any]) -> tuple[Any, ...]:
        return autograd.run(step, arguments)

    def describe(self, value: Any, name: str) -> Array:
        if torch._C._is_tracing():
            raise ArgumentError("torch.jit.trace cannot see what a fused function does; use torch.compile")
        check_plain(value, name)
        dtype, no_memory = element_type(value.dtype, name), f"{name} has no memory for its elements"
        if isinstance(value, STAND_INS) or torch._is_functional_tensor(value):
            raise ArgumentError(f"{no_memory}; pass a real tensor, or a gw.Spec to compile()")
        array = Array(value.data_ptr(), tuple(value.shape), value.stride(), dtype, value.get_device(), self, value)
        (low, high), start = array.span(), value.storage_offset() * dtype.size
        if low < high and (low == start or start + high - low > value.untyped_storage().nbytes()):
            raise ArgumentError(f"{no_memory}: its storage was freed or shrunk. Under FSDP, call it inside forward")
        return array

    def reader(self, value: Any) -> int:
        plain = type(value) in (torch.Tensor, torch.nn.Parameter)  # a subclass may mean anything
        return ctypes.addressof(self._reader) if plain and self._reader else 0

    @cached_property
    def _reader(self) -> _Reader | None:
        """The gw_tensor_reader, or None if this PyTorch lacks a part of it. Python then reads tensors, more slowly."""
        sample, offset = torch.ones(1, device="cpu"), object.__basicsize__
        exchange = native().exchange_api(sample)
        if exchange and c_void_p.from_address(id(sample) + offset).value == sample._cdata:
            with suppress(AttributeError):
                library = ctypes.CDLL(torch._C.__file__)  # a search in it goes on into the libraries that it needs
                functions = (ctypes.cast(library[symbol], c_void_p) for symbol in _SYMBOLS.values())
                return _Reader(exchange, offset, *functions, torch.is_grad_enabled)
        return None

    def is_recording(self, value: Any, is_part: bool = False) -> bool:
        return is_watched(value) or not (is_part or all(guard.holds() for guard in self._no_mode))

    def record(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        binding, trace = operator.bind(function, args, kwargs)
        return operator.call(binding, operator.classes_of(trace), function._signature.defaults, args, kwargs)

    def autocast(self, device: int) -> DType | None:
        return autocast_type(_device_type(device))

    def autocast_guards(self, device: int) -> tuple[Guard, ...]:
        return autocast_guards(_device_type(device))

    def empty(self, spec: Spec, like: Any, *shape: int) -> Any:
        strides = Spec(shape, spec.dtype, spec.order).strides
        return like.new_empty_strided(shape, strides, dtype=getattr(torch, spec.dtype.long_name))

    def allocator(self, like: Any, spec: Spec) -> Any:
        """`new_empty` takes the sizes one by one. A tuple of them and a dtype would each cost half a microsecond."""
        if spec.order != "row" or not spec.shape:
            return super().allocator(like, spec)
        dtype = getattr(torch, spec.dtype.long_name)
        return torch.Tensor.new_empty if like.dtype is dtype else partial(torch.Tensor.new_empty, dtype=dtype)

    def stream(self, like: Any) -> int:
        return int(torch._C._cuda_getCurrentRawStream(like.get_device()))

    def on_stream(self, stream: Any, device: int) -> Any:
        if isinstance(stream, int) and not isinstance(stream, bool):
            stream = torch.cuda.get_stream_from_external(stream, device)
        if not isinstance(stream, torch.cuda.Stream) or stream.device_index != device:
            raise ArgumentError(f"stream is {stream!r}; give a torch.cuda.Stream of cuda:{device}, or its handle")
        return torch.cuda.stream(stream)

    def workspace(self, like: Any, nbytes: int) -> tuple[int, object]:
        memory = like.new_empty(nbytes, dtype=torch.uint8)
        return memory.data_ptr(), memory

    def before_write(self, name: str, out: Any) -> None:
        """Counts the write, so that autograd notices if it had saved the old contents."""
        torch._C._increment_version((out,))
