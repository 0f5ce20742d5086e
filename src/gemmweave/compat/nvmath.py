"""The conventions of nvmath-python 1.1 that are not about the mathematics: options, memory order and streams."""

import dataclasses
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from gemmweave.errors import ArgumentError, suggest
from gemmweave.runtime.arrays import HOST
from gemmweave.runtime.libraries import library_of

# Settings that gemmweave lacks, with the value of each that asks for nothing. None never does either.
NEUTRAL_OPTIONS = {
    "scale_type": 0,  # CUDA_R_32F, which None stands for
    "block_scaling": False,
    "sm_count_target": 0,
    "device_id": 0,
    "memory_limit": "80%",
    "blocking": "auto",
}
NEUTRAL_PREFERENCES = {
    "reduction_scheme_mask": 7,  # every scheme
    "max_waves_count": 0,
    "numerical_impl_mask": (1 << 64) - 1,  # every implementation
    "limit": 8,
}


def settings(given: Any, defaults: dict[str, Any], kind: str, neutral: Mapping[str, Any] = {}) -> dict[str, Any]:
    """The keys of `defaults`, from a dict or a dataclass. Any other key that asks for something is refused."""
    if given is None:
        return defaults.copy()
    if dataclasses.is_dataclass(given) and not isinstance(given, type):
        neutral = {each.name: each.default for each in dataclasses.fields(given)} | dict(neutral)
        given = {each.name: getattr(given, each.name) for each in dataclasses.fields(given)}
    if not isinstance(given, Mapping):
        raise ArgumentError(f"expected a dict of {kind}s, and got a {type(given).__name__}")
    for name, value in given.items():
        if name in defaults or value is None or (name in neutral and value == neutral[name]):
            continue
        advice = suggest(name, defaults) if defaults and name not in neutral else "leave it out"
        raise ArgumentError(f"{kind} {name!r} has no meaning in gemmweave; {advice}")
    return {name: given.get(name, default) for name, default in defaults.items()}


def order_of(matrix: Any, name: str) -> str:
    """The matrix's order, "row" or "col". Where both strides are 1, it counts as "col"."""
    library = library_of(matrix)
    if library is None or len(strides := library.read(matrix, name).strides) < 2:
        return "col"
    return "row" if strides[-2] != 1 and strides[-1] == 1 else "col"


def on_stream(stream: Any, operand: Any) -> AbstractContextManager[Any]:
    """Makes a stream, or a `cudaStream_t`, current in the operand's library: results are then allocated on it too."""
    library = None if stream is None else library_of(operand)
    if library is None or (device := library.read(operand, "a").device) == HOST:  # a call on the host is synchronous
        return nullcontext()
    return library.on_stream(stream, device)
