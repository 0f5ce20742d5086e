"""How far a correct kernel may be from exact arithmetic. tolerance.py adds these up."""

from typing import Any, NamedTuple

import numpy as np

from gemmweave.ir.dtypes import TF32, DType, Numbers


class Accuracy(NamedTuple):
    """An operation's own error."""

    name: str  # in an export's sample/estimate.hpp
    relative: float
    absolute: float = 0


class Estimate(NamedTuple):
    """A value in float64, and how far each element of a correct result can be from it."""

    value: Numbers
    slack: Numbers


class Precision(NamedTuple):
    """The options that trade accuracy for speed."""

    fast_accum: bool = False
    tf32: bool = False


FULL_PRECISION = Precision()
HALF_ULP = 2.0**-24  # one rounding to fp32
ARITHMETIC = Accuracy("arithmetic", 2.0**-22)
# What is built on the GPU's approximate exp2 and reciprocal. It may flush or clamp what fp16 could not hold.
APPROXIMATE = Accuracy("activation", 2.0**-15, absolute=2.0**-24)
PERIODIC = Accuracy("periodic", 0, absolute=2.0**-18)  # sin and cos
TF32_STEP = 2.0**-10


def spacing(value: Numbers, dtype: DType) -> Any:
    """An upper bound on the gap between `value` and its neighbours in `dtype`."""
    if dtype is TF32:
        return TF32_STEP * np.abs(value)
    if not dtype.is_float:
        return 1
    return np.maximum(float(dtype.limits.eps) * np.abs(value), float(dtype.limits.smallest_subnormal))
