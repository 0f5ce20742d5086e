// The elementwise functions that epilogues call. NaN passes through all of them.
#pragma once

#include <ptx/ptx.cuh>

namespace gw {

using ptx::divide;
using ptx::maximum;
using ptx::minimum;

constexpr float log2_e = 1.44269504f;

template <class T>
GW_DEVICE T narrow(float x) {
  if constexpr (same<T, float>) {
    return x;
  } else {
    return T{static_cast<decltype(T::bits)>(ptx::pack<T>(x, 0.0f))};
  }
}

// The nearest value that T can hold.
template <class T>
GW_DEVICE float rounded(float x) {
  return ptx::widen(narrow<T>(x));
}

GW_DEVICE float relu(float x) { return maximum(x, 0.0f); }
GW_DEVICE float leaky_relu(float x, float slope) { return ptx::scale_if_negative(x, slope); }
GW_DEVICE float clamp(float x, float low, float high) { return minimum(maximum(x, low), high); }
GW_DEVICE float exp(float x) { return ptx::exp2(x * log2_e); }

// These avoid tanh.approx, whose absolute error would swamp their small negative tails.
GW_DEVICE float sigmoid(float x) { return ptx::reciprocal(1.0f + exp(-x)); }
GW_DEVICE float silu(float x) { return x * sigmoid(x); }

GW_DEVICE float gelu_tanh(float x) {
  constexpr float linear = -1.59576912f * log2_e, cubic = 0.044715f * linear;
  return x * ptx::reciprocal(1.0f + ptx::exp2(x * (linear + cubic * (x * x))));
}

GW_DEVICE float tanh(float x) {
  const float far = 1.0f - 2.0f * ptx::reciprocal(1.0f + ptx::exp2(x * (2.0f * log2_e)));
  return ptx::magnitude(x) < 0.06f ? x - x * x * x * (1.0f / 3.0f) : far;  // near 0, `far` cancels
}

// relu(x) - |x| P(-|x|), with the normal tail P as 2 to the power of a minimax polynomial. The relative
// error is under 1.3e-5 up to |x| = 4, and the absolute error under 1e-8 beyond.
GW_DEVICE float gelu(float x) {
  const float t = minimum(ptx::magnitude(x), 6.0f);
  float log_tail = 2.94814633e-5f;
  log_tail = log_tail * t - 7.11081275e-4f;
  log_tail = log_tail * t + 7.76872952e-3f;
  log_tail = log_tail * t - 5.26910664e-2f;
  log_tail = log_tail * t - 4.59486441e-1f;
  log_tail = log_tail * t - 1.15096041f;
  return relu(x) - t * ptx::exp2(log_tail * t - 1.0f);
}

}  // namespace gw
