"""All that gemmweave knows of PyTorch.

tensors.py reads its tensors. operator.py stands for a fused function in its graphs, and dynamo.py puts that there
under torch.compile. The back end, `torch.compile(model, backend="gemmweave")`, is in compiler/.
"""

from typing import Any

import torch

from gemmweave.errors import UnsupportedError

__all__ = ["backend", "explain"]

LOWEST_VERSION = (2, 8)  # the first whose compiler keeps the strides of an operator's inputs on request

if tuple(int(part) for part in torch.__version__.split(".")[:2]) < LOWEST_VERSION:
    _lowest = ".".join(map(str, LOWEST_VERSION))
    raise UnsupportedError(f"gemmweave needs PyTorch {_lowest} or later, and this is {torch.__version__}; upgrade it")

from gemmweave.torch import operator  # noqa: E402, F401  # it registers itself, so that a saved graph can be loaded


def __getattr__(name: str) -> Any:
    """The back end needs PyTorch's compiler, whose import takes a second that a plain call should not wait for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gemmweave.torch import compiler

    return getattr(compiler, name)
