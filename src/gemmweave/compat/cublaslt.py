"""cuBLASLt's 16 epilogues, with the arguments, keys and results of nvmath-python's `matmul`.

cuBLASLt's bias and masks run down D's columns, so the kernel computes D's transpose, whichever order D is stored in.
N counts the kernel's rows, and is free to change.
"""

import math
from collections import namedtuple
from collections.abc import Mapping
from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np

import gemmweave as gw
from gemmweave.api.dispatcher import untraced
from gemmweave.compat import nvmath
from gemmweave.errors import suggest
from gemmweave.ir.dtypes import BF16, FP16, DType, as_dtype
from gemmweave.runtime.libraries import library_of

__all__ = ["Epilog", "MatmulComputeType", "MatmulEpilog", "matmul", "program"]


class Epilog(IntEnum):
    DEFAULT = 1
    RELU = 2
    BIAS = 4
    RELU_BIAS = 6
    GELU = 32
    GELU_BIAS = 36
    RELU_AUX = 130
    RELU_AUX_BIAS = 134
    DRELU = 136
    DRELU_BGRAD = 152
    GELU_AUX = 160
    GELU_AUX_BIAS = 164
    DGELU = 192
    DGELU_BGRAD = 208
    BGRADA = 256
    BGRADB = 512


MatmulEpilog = Epilog


class MatmulComputeType(IntEnum):
    """The values of cublasComputeType_t that gemmweave has."""

    COMPUTE_32F = 68
    COMPUTE_32F_FAST_TF32 = 77


_CUDA_TYPES = {0: "fp32", 2: "fp16", 14: "bf16", 28: "e4m3", 29: "e5m2"}  # cudaDataType_t
_INPUTS = {"BIAS": "bias", "DRELU": "relu_aux", "DGELU": "gelu_aux"}  # by a word of the epilogue's name
_EPILOG_INPUTS = dict.fromkeys((*_INPUTS.values(), "aux_quantization_scale"))
_IN_ANY_ORDER = (Epilog.DEFAULT, Epilog.RELU, Epilog.GELU, Epilog.BGRADA)  # the others ask for a column-major D
_OPTIONS = {
    "compute_type": None,
    "result_type": None,
    "result_amax": False,
    "fast_accumulation": False,
    "inplace": False,
}


def program(
    epilog: Epilog | int | str | None = None,
    *,
    result_type: Any = None,
    result_amax: bool = False,
    aux_type: Any = None,
    aux_amax: bool = False,
    order: str = "col",
    **options: Any,
) -> gw.Fused:
    """The epilogue as a fused function, to compile, tune or export. `options` are those of `gw.fuse`.

    It returns D, or a tuple of D and then the epilogue's other outputs, the aux's amax and D's amax. `order` is
    D's in memory: "col" or "row".
    """
    if order not in ("col", "row"):
        raise gw.ArgumentError(f"order is {order!r}; {suggest(order, ('col', 'row'))}")
    epilog, wanted, wanted_aux = _epilog(epilog), _type(result_type, "result_type"), _type(aux_type, "aux_type")
    words, keys = epilog.name.split("_"), _output_keys(epilog, aux_amax, result_amax)
    if (aux_amax or wanted_aux) and "gelu_aux" not in keys:
        raise gw.ArgumentError(f"aux_type and aux_amax go with GELU_AUX and GELU_AUX_BIAS, and this is {epilog.name}")

    def function(
        a: Any,
        b: Any,
        c: Any = None,
        *,
        alpha: Any = None,
        beta: Any = None,
        bias: Any = None,
        relu_aux: Any = None,
        gelu_aux: Any = None,
        scale_a: Any = None,
        scale_b: Any = None,
        scale_c: Any = None,
        scale_d: Any = None,
        scale_aux: Any = None,
    ) -> Any:
        _check_inputs(epilog, {"bias": bias, "relu_aux": relu_aux, "gelu_aux": gelu_aux})
        if c is not None and beta is None:
            raise gw.ArgumentError("c is given without beta; give both")
        d_type = wanted or (a if c is None else c).node.dtype
        wide_type = _wide_type(d_type, c)
        m = a.shape[-2]

        scale_b = scale_b[None] if getattr(scale_b, "ndim", 0) == 1 else scale_b  # a vector has one for each column
        z = _scaled(b.mT @ a.mT, alpha, scale_a, scale_b)
        if c is not None:  # with a beta of 0, C may hold anything
            z = z + gw.where(beta != 0, _scaled(c.mT, beta, scale_c), 0)
        if bias is not None:
            z = z + bias.mT
        d = z
        if "RELU" in words or "GELU" in words:
            d = gw.relu(z) if "RELU" in words else gw.gelu(z, approximate="tanh")
        elif relu_aux is not None:
            d = gw.where(gw.unpackbits(relu_aux.mT, m), z, 0)
        elif gelu_aux is not None:
            d = z * _gelu_slope(_scaled(gelu_aux.mT[..., :m], scale_aux))

        extras = {
            "relu_aux": lambda: gw.packbits(z >= 0).mT,
            "gelu_aux": lambda: _scaled(z, scale_aux).to(wanted_aux or wide_type).mT,
            "bgrada": lambda: a.sum(-1).to(wide_type),
            "bgradb": lambda: b.sum(-2).to(wide_type),
            "gelu_aux_amax": lambda: gw.absmax(z),
            "result_amax": lambda: gw.absmax(d),
        } | dict.fromkeys(("drelu_bgrad", "dgelu_bgrad"), lambda: d.sum(-2).to(wide_type))
        results = namedtuple("Results", ["d", *keys])  # type: ignore[misc]
        result = _scaled(d, scale_d).to(d_type).mT.alias(order=order)
        return results._make([result, *(extras[key]() for key in keys)]) if keys else result

    function.__name__ = f"matmul_{epilog.name.lower()}"
    return gw.fuse(function, **options)


@untraced
def matmul(
    a: Any,
    b: Any,
    /,
    c: Any = None,
    *,
    alpha: Any = None,
    beta: Any = None,
    epilog: Epilog | int | str | None = None,
    epilog_inputs: Mapping[str, Any] | None = None,
    quantization_scales: Any = None,
    options: Any = None,
    preferences: Any = None,
    stream: Any = None,
    **others: Any,
) -> Any:
    """`epilog(alpha * a @ b + beta * c)`. Returns D, or with further outputs D and a dict of them."""
    nvmath.settings(others, {}, "matmul's argument")
    chosen = nvmath.settings(options, _OPTIONS | {"device": "auto", "arch": None}, "the option", nvmath.NEUTRAL_OPTIONS)
    preferred = nvmath.settings(preferences, {"epilog": None}, "the preference", nvmath.NEUTRAL_PREFERENCES)["epilog"]
    chosen |= nvmath.settings(preferred, {"aux_type": None, "aux_amax": False}, "the epilog preference")
    chosen["tf32"] = _asks_for_tf32(chosen.pop("compute_type"))
    scales = nvmath.settings(quantization_scales, dict.fromkeys("abcd"), "the scale")
    inputs = nvmath.settings(epilog_inputs, _EPILOG_INPUTS, "the epilog input")
    inputs |= {"scale_aux": inputs.pop("aux_quantization_scale")} | {f"scale_{key}": scales[key] for key in scales}
    if (inplace := chosen.pop("inplace")) and c is None:
        raise gw.ArgumentError("inplace writes the result into c, which is not given")
    if inplace:
        chosen["result_type"] = None  # nvmath-python ignores it, since D has c's type

    # A vector is a matrix of one row or column, and loses that axis again in D.
    flat_a, flat_b = (getattr(each, "ndim", 2) == 1 for each in (a, b))
    a, b = a[None] if flat_a else a, b[:, None] if flat_b else b
    c = c[:, None] if getattr(c, "ndim", 2) == 1 else c
    epilog = _epilog(epilog)
    fused, keys = _program(epilog, order="col" if flat_a or flat_b else _order_of_d(epilog, a, c), **chosen)
    given = {name: value for name, value in {"alpha": alpha, "beta": beta, **inputs}.items() if value is not None}
    padded = _has_padding(a, keys)
    with nvmath.on_stream(stream, a):
        out = _outputs(fused, keys, (a, b, c), given, c if inplace else None) if inplace or padded else None
        results = fused(a, b, c, **given, out=out and tuple(view for _, view in out))
    d, *extras = [whole for whole, _ in out] if out else results if keys else [results]
    batch = tuple(d.shape[:-2])
    d = d[..., 0, 0] if flat_a and flat_b else d[..., 0, :] if flat_a else d[..., 0] if flat_b else d
    return (d, {key: _shaped(key, each, batch) for key, each in zip(keys, extras, strict=True)}) if keys else d


def _wide_type(d_type: DType, c: Any) -> DType:
    """The type of an aux output or a bias gradient. It is D's, or with an FP8 D one of 16 bits that c decides."""
    if d_type.is_fp8 and c is not None:
        return BF16 if c.node.dtype.is_fp8 else as_dtype(c.node.dtype)
    return FP16 if d_type.is_fp8 else d_type


def _order_of_d(epilog: Epilog, a: Any, c: Any) -> str:
    """As in nvmath-python, D has c's order, or else the epilogue's, or else a's."""
    if c is not None:
        return nvmath.order_of(c, "c")
    return nvmath.order_of(a, "a") if epilog in _IN_ANY_ORDER else "col"


def _shaped(key: str, extra: Any, batch: tuple[int, ...]) -> Any:
    """An amax has one axis. In a batch a bias gradient is a column for each, even that of a shared operand."""
    if "amax" in key:
        return extra[None]
    if "bgrad" not in key or not batch:
        return extra
    shape = (*batch, extra.shape[-1], 1)
    column = extra[..., None]
    return column.expand(shape) if hasattr(column, "expand") else np.broadcast_to(column, shape)


@lru_cache(maxsize=256)
def _program(epilog: Epilog, fast_accumulation: bool, **chosen: Any) -> tuple[gw.Fused, list[str]]:
    keys = _output_keys(epilog, chosen["aux_amax"], chosen["result_amax"])
    return program(epilog, fast_accum=bool(fast_accumulation), **chosen), keys


def _output_keys(epilog: Epilog, aux_amax: bool, result_amax: bool) -> list[str]:
    """nvmath-python's names for the outputs that follow D."""
    name = epilog.name.lower()
    own = name.removesuffix("_bias")
    wanted = {own: "aux" in name or "bgrad" in name, "gelu_aux_amax": aux_amax, "result_amax": result_amax}
    return [key for key, is_wanted in wanted.items() if is_wanted]


def _has_padding(a: Any, keys: list[str]) -> bool:
    """Whether an aux output's columns need padding: a mask's to 16 bytes, or GELU's to 8 elements."""
    unit = 128 if "relu_aux" in keys else 8 if "gelu_aux" in keys else 1
    return bool(library_of(a) and a.shape[-2] % unit)


def _outputs(fused: gw.Fused, keys: list[str], args: Any, given: dict[str, Any], d: Any) -> list[tuple[Any, Any]]:
    """Each output, and the part of it that the kernel writes."""
    library, pairs = library_of(args[0]), []
    assert library
    for key, spec in zip(("d", *keys), fused.outputs(*args, **given), strict=True):
        if key == "d" and d is not None:
            pairs.append((d, d))
            continue
        shape = list(spec.shape)
        if unit := {"relu_aux": 16, "gelu_aux": 8}.get(key):
            shape[-2] += -shape[-2] % unit
        whole = library.allocator(args[0], spec)(args[0], *shape)
        pairs.append((whole, whole[..., : spec.shape[-2], :] if unit else whole))
    return pairs


def _scaled(value: Any, *scales: Any) -> Any:
    """The value times each scale that is given. One that is a matrix is transposed, as D is.

    The scales are multiplied together first, which costs nothing per element.
    """
    given = (each for each in scales if each is not None)
    first, *others = [each.mT if getattr(each, "ndim", 0) > 1 else each for each in given] or [None]
    return value if first is None else value * math.prod(others, start=first)


def _gelu_slope(x: Any) -> Any:
    """GELU is x times the sigmoid of u(x). Beyond 20 its slope is 0 or 1, and x cubed could overflow."""
    square = gw.minimum(x * x, 400)
    linear, cubic = math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715
    sigmoid = gw.sigmoid(x * (linear + cubic * square))
    return sigmoid + (sigmoid - sigmoid * sigmoid) * (x * (linear + 3 * cubic * square))


def _check_inputs(epilog: Epilog, inputs: Mapping[str, Any]) -> None:
    needed = {_INPUTS[word] for word in epilog.name.split("_") if word in _INPUTS}
    for name, value in inputs.items():
        if (name in needed) != (value is not None):
            raise gw.ArgumentError(f"the epilog {epilog.name} {'needs' if name in needed else 'takes no'} {name!r}")


def _epilog(epilog: Epilog | int | str | None) -> Epilog:
    try:
        return Epilog[epilog.upper()] if isinstance(epilog, str) else Epilog(1 if epilog is None else epilog)
    except (KeyError, ValueError):
        raise gw.ArgumentError(f"epilog is {epilog!r}; {suggest(epilog, Epilog.__members__)}") from None


def _asks_for_tf32(compute_type: Any) -> bool:
    if compute_type not in (None, *MatmulComputeType):
        known = " or ".join(f"MatmulComputeType.{each.name} ({each.value})" for each in MatmulComputeType)
        raise gw.ArgumentError(f"the option 'compute_type' is {compute_type!r}; use {known}")
    return bool(compute_type == MatmulComputeType.COMPUTE_32F_FAST_TF32)


def _type(given: Any, name: str) -> DType | None:
    """Reads a type, which may be gemmweave's, a framework's, or nvmath-python's CudaDataType."""
    if isinstance(given, int):
        given = _CUDA_TYPES.get(given, f"CUDA type {given}")
    return None if given is None else as_dtype(given, name)
