"""Which of PyTorch's tensors mean no more than their elements."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from gemmweave.errors import ArgumentError

STAND_INS = (FakeTensor, FunctionalTensor)  # what PyTorch's tracers pass in the place of a plain tensor


def is_watched(tensor: Any) -> bool:
    """Whether an operator on the tensor would now go to a tracer or a mode, and not straight to its kernel."""
    return isinstance(tensor, STAND_INS) or torch._C._len_torch_dispatch_stack() > 0


def wants_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()


def check_plain(tensor: Any, name: str) -> None:
    """Raises if the tensor means more than its elements, since a kernel would drop that in silence."""
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        reason = "is wrapped by a transform of torch.func; call gemmweave outside vmap, grad, jvp and functionalize"
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not isinstance(tensor, STAND_INS):
        plain = "its local shard, .to_local()" if hasattr(tensor, "to_local") else "the plain tensor that it stands for"
        reason = f"is a {type(tensor).__name__}, which has no memory of its own; pass {plain}"
    elif not (tensor.is_cuda or tensor.is_cpu) or tensor.layout is not torch.strided or tensor.is_nested:
        reason = "is not a plain dense tensor on the CPU or a CUDA device; convert it to one"
    elif tensor.is_neg():
        reason = "is not a plain dense tensor, but a view whose sign is not in its memory; pass .resolve_neg() of it"
    elif forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        reason = "has a forward-mode tangent, and gemmweave computes none; pass its primal"
    else:
        return
    raise ArgumentError(f"{name} {reason}")
