"""NumPy, PyTorch, CuPy, JAX, Paddle, and all else with DLPack. None is imported before one of its arrays arrives."""

from functools import cache
from pkgutil import resolve_name
from typing import Any

import numpy as np

from gemmweave.runtime.arrays import Library
from gemmweave.runtime.buffers import Buffer, Buffers
from gemmweave.runtime.libraries.dlpack import DLPack, Jax
from gemmweave.runtime.libraries.paddle import Paddle
from gemmweave.runtime.libraries.strided import CuPy, NumPy


def library_of(value: object) -> Library | None:
    """The library whose array this is, or None if it is no array."""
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
        return _instance(Jax) if hasattr(kind, "shape") and kind.__name__ != "ShapeDtypeStruct" else None
    if "paddle" in roots and hasattr(kind, "stop_gradient"):  # an old Paddle has no DLPack, and must be told so
        return _instance(Paddle)
    if not hasattr(kind, "__dlpack__"):
        return None
    if "torch" in roots:  # by name, as a plug-in: its folder builds on all of gemmweave
        return _instance(resolve_name("gemmweave.torch.tensors:PyTorch"))
    return _instance(CuPy if "cupy" in roots else DLPack)


@cache
def _instance(library: type[Library]) -> Library:
    return library()
