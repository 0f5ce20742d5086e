"""The element types, and how values round to them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmweave.errors import ArgumentError, suggest

Numbers = NDArray[Any]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    long_name: str  # as NumPy and the frameworks have it
    size: int
    cuda: str  # the device library's name for it

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)  # types are compared by identity

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        scalar: type = getattr(np, self.long_name, None) or getattr(_ml_dtypes(), self.long_name)
        return np.dtype(scalar)

    @property
    def is_fp8(self) -> bool:
        return self in (E4M3, E5M2)

    @property
    def is_float(self) -> bool:
        return self in DTYPES

    @property
    def limits(self) -> Any:
        return _ml_dtypes().finfo(self.numpy) if self.is_float else np.iinfo(self.numpy)

    def elements_for(self, values: int) -> int:
        """How many elements hold so many values. A mask packs eight into each."""
        return -(-values // 8) if self is UINT8 else values

    def random(self, generator: "np.random.Generator", shape: tuple[int, ...], scale: float) -> Numbers:
        """Normal numbers times `scale`, the bits of a mask, a few powers of two, or else zeros and ones."""
        if self is E8M0:
            return self.round(np.asarray(2.0 ** generator.integers(-2, 2, shape)))
        if not self.is_float:
            return np.asarray(generator.integers(0, 256 if self is UINT8 else 2, shape, self.numpy))
        return self.round(np.asarray(generator.standard_normal(shape, np.float32) * np.float32(scale)))

    def round(self, values: Numbers) -> Numbers:
        """Rounds to nearest. FP8 saturates, where ml_dtypes alone would give NaN or infinity.

        An integer is rounded toward zero and saturates, and NaN gives 0.
        """
        if self in INTEGERS:
            values, bound = np.nan_to_num(np.asarray(values, np.float64)), -float(self.limits.min)
            inside = np.clip(values, -bound, np.nextafter(bound, 0)).astype(self.numpy)
            return np.where(values < bound, inside, self.limits.max).astype(self.numpy)
        if self is TF32:
            single = FP32.round(values)
            bits = single.view(np.uint32)
            rounded = np.asarray((bits + 0xFFF + (bits >> 13 & 1)) & np.uint32(0xFFFFE000)).view(np.float32)
            return np.where(np.isnan(single), single, rounded)
        if self.is_fp8:
            values = np.clip(values, -float(self.limits.max), float(self.limits.max))
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(values).astype(self.numpy)


def _ml_dtypes() -> Any:
    """The ml_dtypes module. Its import can take most of a second, and a call on GPU arrays does not need it."""
    import ml_dtypes

    return ml_dtypes


FP16 = DType("fp16", "float16", 2, "gw::f16")
BF16 = DType("bf16", "bfloat16", 2, "gw::bf16")
E4M3 = DType("e4m3", "float8_e4m3fn", 1, "gw::e4m3")
E5M2 = DType("e5m2", "float8_e5m2", 1, "gw::e5m2")
FP32 = DType("fp32", "float32", 4, "float")
DTYPES = (FP16, BF16, E4M3, E5M2, FP32)
UINT8 = DType("uint8", "uint8", 1, "gw::mask")  # no number, but eight bits of a mask
BOOL = DType("bool", "bool", 1, "gw::boolean")
INT32 = DType("int32", "int32", 4, "gw::int32")
INT64 = DType("int64", "int64", 8, "gw::int64")
INTEGERS = (INT32, INT64)
E8M0 = DType("e8m0", "float8_e8m0fnu", 1, "gw::e8m0")  # a power of two, as a scale. It is only ever read
TF32 = DType("tf32", "float32", 4, "gw::tf32")  # no array has it: an fp32 operand that is rounded as it is loaded
# The types that no config can name.
_OTHERS = {name: each for each in (UINT8, BOOL, *INTEGERS, E8M0) for name in (each.name, each.long_name)}

_ALIASES = {"half": FP16, "f16": FP16, "float": FP32, "f32": FP32, "float8_e4m3": E4M3}
DTYPE_NAMES = {name: dtype for dtype in DTYPES for name in (dtype.name, dtype.long_name)} | _ALIASES


_NOT_TYPES = {"tf32": "use fp32, with the option tf32=True", "fp8": "say which: 'e4m3' or 'e5m2'"}


def as_dtype(dtype: object, what: str = "dtype") -> DType:
    """The type that a name or a framework's dtype object stands for."""
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, str):
        name = dtype.lower()
        found = (DTYPE_NAMES | _OTHERS).get(name)
    else:
        # Objects must match exactly: ml_dtypes' own float8_e4m3 is another format, and `float` is 64 bits.
        name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]
        found = next((known for known in (*DTYPES, *_OTHERS.values()) if known.long_name == name), None)
    if found is None:
        known = ", ".join(known.name for known in (*DTYPES, BOOL, *INTEGERS))
        advice = suggest(name, known.split(", ")) if isinstance(dtype, str) else f"convert it to one of {known}"
        raise ArgumentError(f"{what}: the type {name!r} is not supported; {_NOT_TYPES.get(name, advice)}")
    return found
