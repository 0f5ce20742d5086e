"""Calls PyTorch's and NumPy's names on traced values: finds the entry in spelling.py, and binds its arguments."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from typing import Any

import numpy as np

from gemmweave.errors import ProgramError
from gemmweave.frontend.functions import traced
from gemmweave.frontend.guards import Access
from gemmweave.frontend.spelling import CONDITIONS, ELEMENTWISE, METHODS, NUMPY, NUMPYS_METHODS, PYTORCH, Table
from gemmweave.frontend.tensor import OPERATIONS, Number, Tensor

_SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "ddof": "correction", "split_size": "split_size_or_sections"}
_PYTORCHS_KEYWORDS = {*_SYNONYMS.values(), "unbiased", "start_dim", "end_dim", "dim0", "dim1"}
_IDLE = ("out", "dtype", "weight", "size_average", "reduce")  # PyTorch's wrappers pass these on as None
# By their modules. jax.Array itself declares only some of its names.
_ARRAY_CLASSES = {"torch": "Tensor", "jax._src.array": "ArrayImpl", "cupy": "ndarray", "paddle": "Tensor"}
_REWRITES = {
    "mse_loss": "write (h - target).square().mean()",
    "nll_loss": "use gw.cross_entropy(logits, labels), which includes the log_softmax",
    **dict.fromkeys(("einsum", "dot"), "write it with @ and .T"),
    "zeros_like": "write the number 0, which broadcasts",
    "ones_like": "write the number 1, which broadcasts",
}


class NoSuchAttribute(ProgramError, AttributeError):
    """A name that real arrays lack too. So `hasattr` may say no, and `getattr` give its default."""


def _real_values_have(name: str, tensor: Tensor) -> bool:
    """Only a library that is loaded can have made the arrays. The guards trace again once another one is."""
    read = partial(tensor.recorder.watcher.read, Access.ITEM, sys.modules)
    loaded = [getattr(read(library), kind, None) for library, kind in _ARRAY_CLASSES.items()]
    own = (int, float, np.float64) if issubclass(type(tensor), Number) else ()
    return any(hasattr(kind, name) for kind in (np.ndarray, *own, *loaded))


def method(tensor: Tensor, name: str) -> Callable[..., Any]:
    if _plain(name) not in METHODS:
        nearest = get_close_matches(name, METHODS, n=1, cutoff=0.85)
        advice = f"did you mean {nearest[0]!r}?" if nearest else _REWRITES.get(name, OPERATIONS)
        error = ProgramError if _real_values_have(name, tensor) else NoSuchAttribute
        raise error(f".{name} is not supported on the traced value `{tensor}`; {advice}")

    def call(*args: Any, **kwargs: Any) -> Any:
        table = METHODS
        if name in NUMPYS_METHODS and not kwargs.keys() & _PYTORCHS_KEYWORDS:
            dialect = tensor.recorder.dialect()
            table = NUMPYS_METHODS if dialect == "numpy" or (not dialect and kwargs.keys() & _SYNONYMS) else table
        return _call(f".{name}", table, name, (tensor, *args), kwargs)

    return call


def _plain(name: str) -> str:
    """The function of which this may be the form that acts in place."""
    stem = name.removesuffix("_")
    return stem if stem in ELEMENTWISE or stem in CONDITIONS or stem == "masked_fill" else name


def pytorch(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return _call(f"PyTorch's {name}", PYTORCH, name, args, kwargs)


def numpy(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return _call(f"NumPy's {name}", NUMPY, name, args, kwargs)


def _call(title: str, table: Table, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    function = table.get(_plain(name))
    if function is None:
        raise ProgramError(f"{title} is not supported on a traced value; {_REWRITES.get(name, OPERATIONS)}")
    options = {_SYNONYMS.get(key, key): value for key, value in kwargs.items() if value is not None or key not in _IDLE}
    in_place = options.pop("inplace", False) or name.endswith("_")
    options.pop("_stacklevel", None)
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **options)
    except TypeError as error:
        parameters = ", ".join(signature.parameters)
        raise ProgramError(f"{title} of a traced value takes only {parameters}, and here: {error}") from None
    result = function(*args, **options)
    return traced(name, args[0]).overwrite(result) if in_place and result is not args[0] else result
