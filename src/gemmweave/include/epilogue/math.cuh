// The elementwise functions that epilogues call. NaN passes through all of them.
#pragma once

#include <ptx/ptx.cuh>

namespace gw {

using ptx::divide;
using ptx::maximum;
using ptx::minimum;
using ptx::rsqrt;
using ptx::sqrt;

constexpr float log2_e = 1.44269504f, ln_2 = 0.693147181f;

GW_DEVICE float infinity() { return ptx::bits_float(0x7F800000); }

template <class T>
GW_DEVICE T narrow(float x) {
  if constexpr (same<T, float>) {
    return x;
  } else if constexpr (same<T, boolean>) {
    return {x != 0.0f};
  } else if constexpr (same<T, int32> || same<T, int64>) {
    return ptx::truncate<T>(x);
  } else {
    return T{static_cast<decltype(T::bits)>(ptx::pack<T>(x, 0.0f))};
  }
}

// The nearest value that T can hold.
template <class T>
GW_DEVICE float rounded(float x) {
  return ptx::widen(narrow<T>(x));
}

// What an epilogue gets for a term that its accumulators already hold. Adding it changes nothing, so it is compiled
// out.
GW_DEVICE float already_added() { return -0.0f; }

// As a function it computes both sides. An operator might become a branch for each element.
GW_DEVICE float where(float condition, float a, float b) { return condition != 0.0f ? a : b; }

GW_DEVICE float relu(float x) { return maximum(x, 0.0f); }
GW_DEVICE float leaky_relu(float x, float slope) { return ptx::scale_if_negative(x, slope); }
GW_DEVICE float clamp(float x, float low, float high) { return minimum(maximum(x, low), high); }
GW_DEVICE float exp(float x) { return ptx::exp2(x * log2_e); }
GW_DEVICE float abs(float x) { return ptx::magnitude(x); }
GW_DEVICE float square(float x) { return x * x; }

// a / b rounded to nearest, by one step of Newton's from an estimate.
GW_DEVICE float quotient(float a, float b) {
  const float estimate = divide(a, b), better = ptx::fma(-ptx::fma(estimate, b, -a), ptx::reciprocal(b), estimate);
  return abs(better) < infinity() && estimate != 0.0f ? better : estimate;
}

GW_DEVICE float next_power_of_two(float x) {
  const float up = x < 0x1p-126f ? 0x1p24f : 1.0f, down = x < 0x1p-126f ? 0x1p-24f : 1.0f;  // for a subnormal one
  return x > 0.0f ? ptx::bits_float(ptx::float_bits(x * up) + 0x7FFFFF & 0x7F800000) * down : x;
}

// The logarithm of 1 + excess. Near 1 the absolute error of the instruction, which gave `log2`, would swamp the result.
GW_DEVICE float logarithm(float log2, float excess) {
  const float near = excess * (1.0f + excess * (excess * (1.0f / 3.0f) - 0.5f));
  return where(abs(excess) < 1.0f / 32.0f, near, log2 * ln_2);
}

GW_DEVICE float log(float x) { return logarithm(ptx::log2(x), x - 1.0f); }
GW_DEVICE float log1p(float x) { return logarithm(ptx::log2</*MayBeSubnormal=*/false>(1.0f + x), x); }

// For an exponent that is no integer. A negative x then gives NaN, but for minus infinity.
GW_DEVICE float power(float x, float exponent) {
  return ptx::exp2(exponent * ptx::log2(x == -infinity() ? infinity() : x));
}

GW_DEVICE float softplus(float x, float beta, float threshold) {
  const float scaled = x * beta;
  return where(scaled > threshold, x, (relu(scaled) + log1p(exp(-abs(scaled)))) * divide(1.0f, beta));
}

GW_DEVICE float elu(float x, float alpha) {
  const float near = x * (1.0f + x * (0.5f + x * (1.0f / 6.0f)));  // near 0, exp(x) - 1 cancels
  return where(x > 0.0f, x, alpha * where(x > -1.0f / 32.0f, near, exp(x) - 1.0f));
}

// x times a gate that goes to 0 far below zero. Minus infinity is made finite first, or it would give NaN and not 0.
GW_DEVICE float gated(float x, float gate) { return maximum(x, -1e30f) * gate; }

// These avoid tanh.approx, whose absolute error would swamp their small negative tails.
GW_DEVICE float sigmoid(float x) { return ptx::reciprocal(1.0f + exp(-x)); }
GW_DEVICE float silu(float x) { return gated(x, sigmoid(x)); }

GW_DEVICE float hardswish(float x) { return gated(x, clamp(x + 3.0f, 0.0f, 6.0f) * (1.0f / 6.0f)); }

// tanh(log(1 + e)) is n / (n + 2), with n = e (e + 2). From x = 20 on that is 1.
GW_DEVICE float mish(float x) {
  const float e = exp(minimum(x, 20.0f)), n = e * (e + 2.0f);
  return gated(x, n * ptx::reciprocal(n + 2.0f));
}

GW_DEVICE float gelu_tanh_gate(float x) {
  constexpr float linear = -1.59576912f * log2_e, cubic = 0.044715f * linear;
  return ptx::reciprocal(1.0f + ptx::exp2(x * (linear + cubic * (x * x))));
}

GW_DEVICE float gelu_tanh(float x) { return gated(x, gelu_tanh_gate(x)); }

GW_DEVICE float tanh(float x) {
  const float far = 1.0f - 2.0f * ptx::reciprocal(1.0f + ptx::exp2(x * (2.0f * log2_e)));
  return ptx::magnitude(x) < 0.06f ? x * (1.0f - x * x * (1.0f / 3.0f)) : far;  // near 0, `far` cancels
}

// The coefficients come lowest first.
template <class... Higher>
GW_DEVICE float polynomial(float x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) return lowest;
  if constexpr (sizeof...(higher) > 0) return polynomial(x, higher...) * x + lowest;
}

// The normal distribution's tail beyond t, for t from 0 to 15, as 2 to the power of a minimax polynomial. The relative
// error is under 1.5e-5 up to 4, and the absolute error under 1e-8 beyond. The polynomial is fitted to reach -128 at
// 15, where exp2 flushes to 0. A kernel that stays in fp32 takes the Precise one, whose error is fp32's own.
template <bool Precise>
GW_DEVICE float normal_tail(float t) {
  if constexpr (Precise) {
    return ptx::exp2(polynomial(t, -1.0f, -1.15110433f, -4.59221750e-1f, -5.24303056e-2f, 6.91458443e-3f,
                                4.33863424e-5f, -3.10851756e-4f, 8.91858363e-5f, -1.39169761e-5f, 1.21996675e-6f,
                                -4.69587356e-8f));
  }
  return ptx::exp2(polynomial(t, -1.0f, -1.15091109f, -4.59688514e-1f, -5.24276532e-2f, 7.62096234e-3f, -6.73893897e-4f,
                              2.60357865e-5f));
}

template <bool Precise = false>
GW_DEVICE float normal_cdf(float x) {
  const float tail = normal_tail<Precise>(minimum(abs(x), 15.0f));
  return x < 0.0f ? tail : 1.0f - tail;
}

// From -15 down this is -0, with no instruction spent on it.
template <bool Precise = false>
GW_DEVICE float gelu(float x) {
  const float t = minimum(abs(x), 15.0f);
  return maximum(x, -0.0f) - t * normal_tail<Precise>(t);
}

template <bool Precise = false>
GW_DEVICE float erf(float x) {
  const float s = x * x,
              far = 1.0f - 2.0f * normal_tail<Precise>(minimum(abs(x) * 1.41421356f, 15.0f));  // near 0 it cancels
  const float near = x * (1.12837917f + s * (-0.376126389f + s * (0.112837917f + s * (s * 0.00522f - 0.0268662f))));
  return s < 0.25f ? near : x < 0.0f ? -far : far;
}

}  // namespace gw
