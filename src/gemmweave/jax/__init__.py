"""Fused functions under JAX's transforms. It is loaded when a tracer first arrives; plain arrays go by DLPack.

primitive.py has the primitive that stands for a fused function, with its rules for `grad` and `vmap`. ffi.py lowers it.
"""

import jax

from gemmweave.errors import UnsupportedError

LOWEST_VERSION = (0, 10)

if jax.__version_info__ < LOWEST_VERSION:
    _lowest = ".".join(map(str, LOWEST_VERSION))
    raise UnsupportedError(
        f"inside jit, grad and vmap gemmweave needs JAX {_lowest} or later, and this is {jax.__version__}; upgrade it"
    )
