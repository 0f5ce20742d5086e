"""The element types, and how values round to them."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gemmweave.errors import ArgumentError, suggest

Numbers = NDArray[Any]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    numpy: np.dtype[Any]
    cuda: str  # the device library's name for it

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)  # types are compared by identity

    @property
    def size(self) -> int:
        return self.numpy.itemsize

    @property
    def is_fp8(self) -> bool:
        return self.size == 1

    @property
    def limits(self) -> Any:
        return ml_dtypes.finfo(self.numpy)

    def round(self, values: Numbers) -> Numbers:
        """Rounds to nearest. FP8 saturates, where ml_dtypes alone would give NaN or infinity."""
        if self.is_fp8:
            values = np.clip(values, -float(self.limits.max), float(self.limits.max))
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(values).astype(self.numpy)


FP16 = DType("fp16", np.dtype(np.float16), "gw::f16")
BF16 = DType("bf16", np.dtype(ml_dtypes.bfloat16), "gw::bf16")
E4M3 = DType("e4m3", np.dtype(ml_dtypes.float8_e4m3fn), "gw::e4m3")
E5M2 = DType("e5m2", np.dtype(ml_dtypes.float8_e5m2), "gw::e5m2")
FP32 = DType("fp32", np.dtype(np.float32), "float")
DTYPES = (FP16, BF16, E4M3, E5M2, FP32)

DTYPE_NAMES = {name: dtype for dtype in DTYPES for name in (dtype.name, dtype.numpy.name)} | {
    "half": FP16,
    "f16": FP16,
    "float": FP32,
    "f32": FP32,
    "float8_e4m3": E4M3,
}


def as_dtype(dtype: object, what: str = "dtype") -> DType:
    """The type that a name or a framework's dtype object stands for."""
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, str):
        name = dtype.lower()
        found = DTYPE_NAMES.get(name)
    else:
        # Objects must match exactly: ml_dtypes' own float8_e4m3 is another format, and `float` is 64 bits.
        name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]
        found = next((known for known in DTYPES if known.numpy.name == name), None)
    if found is None:
        known = ", ".join(known.name for known in DTYPES)
        advice = suggest(name, known.split(", ")) if isinstance(dtype, str) else f"convert it to one of {known}"
        raise ArgumentError(f"{what}: the type {name!r} is not supported; {advice}")
    return found
