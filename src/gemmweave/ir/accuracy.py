"""How far a correct kernel may be from exact arithmetic. tolerance.py adds these up."""

from typing import NamedTuple

from gemmweave.ir.dtypes import Numbers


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
