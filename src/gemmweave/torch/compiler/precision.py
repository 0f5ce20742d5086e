"""The precision that PyTorch gives a matmul, and the options that give a fused function the same."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from gemmweave.torch.compiler.actions import Action
from gemmweave.torch.compiler.effects import example


def uses_tf32() -> bool:
    """PyTorch's setting for CUDA, which the emulator follows too. Dynamo guards it, so a change compiles again.

    Every spelling sets `fp32_precision`. The older ones raise when they are read after it was set.
    """
    if hasattr(torch.backends.cuda.matmul, "fp32_precision"):
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    return bool(torch.get_float32_matmul_precision() != "highest")  # PyTorch 2.8


def is_fp32(node: Node, matmul: Action) -> bool:
    """Whether it multiplies fp32 operands. Under autocast the result's type tells, and theirs do not."""
    return example(node).dtype is torch.float32 and not matmul.is_scaled


def is_on_cuda_cores(node: Node, matmul: Action) -> bool:
    """Whether cuBLAS does without its tensor cores, so that the matmul may gain with nothing fused."""
    return is_fp32(node, matmul) and not uses_tf32()


def precision_options(matmuls: Mapping[Node, Action]) -> dict[str, Any]:
    """Only those that matter to these matmuls, so that other programs keep their text and their kernels."""
    scaled = [action for action in matmuls.values() if action.is_scaled]
    options = {
        "tf32": any(is_fp32(node, action) for node, action in matmuls.items()) and uses_tf32(),
        "fast_accum": bool(scaled) and all(action.fast_accum for action in scaled),
    }
    return {name: value for name, value in options.items() if value}
