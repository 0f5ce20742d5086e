"""The emulator's conversions between number formats, against those of ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import gemmweave as gw

TYPES = [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


def converted(values, dtype):
    """Through a kernel, as the operand of a product that is zero."""
    values = np.resize(values, (-(-values.size // 64), 64))
    x, a, b = (np.zeros(shape, np.float16) for shape in [(len(values), 16), (16, 16), (64, 16)])
    convert = gw.fuse(lambda x, a, b, v: gw.where(x @ a.T @ b.T, 0, v).to(dtype), device="emulator")
    return values, convert(x, a, b, values)


def every_value(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size, dtype=f"u{size}").view(dtype)


def assert_same_numbers(got, wanted):
    with np.errstate(invalid="ignore"):  # signalling NaNs
        got, wanted = got.astype(np.float32), wanted.astype(np.float32)
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(np.signbit(got[wanted == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize("dtype", TYPES)
def test_every_bit_pattern_widens_as_in_ml_dtypes(dtype):
    values, widened = converted(every_value(dtype), "fp32")
    assert_same_numbers(widened, values)


@pytest.mark.parametrize("dtype", TYPES)
@np.errstate(over="ignore", invalid="ignore")
def test_every_tie_and_its_neighbours_round_as_in_ml_dtypes(dtype):
    exact = np.unique(every_value(dtype).astype(np.float64))
    exact = exact[np.isfinite(exact)]
    beyond = 2 * exact[-1] - exact[-2]
    ties = ((np.append(-beyond, exact) + np.append(exact, beyond)) / 2).astype(np.float32)
    special = [np.inf, -np.inf, np.nan, -0.0, 1e-45, 3.4e38]
    points = np.concatenate([exact, ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf), special])
    values, rounded = converted(points.astype(np.float32), dtype)
    saturated = np.clip(values, exact[0], exact[-1]) if rounded.itemsize == 1 else values
    assert_same_numbers(rounded, saturated.astype(dtype))
