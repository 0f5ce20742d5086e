// Outputs that are quantised by blocks of 128 columns. The codes and the scales each find their block's scale, from
// values that are the same to the last bit.
#pragma once

#include <tile/fragment.cuh>

namespace gw {

// Own has the largest code, and whether scales are powers of two.
template <class Own>
GW_DEVICE float scale_for(float absmax) {
  const float scale = quotient(maximum(absmax, 1e-12f), Own::largest);
  return Own::power_of_two ? next_power_of_two(scale) : scale;
}

// As `quotient`, in three instructions. A block's scale is never tiny, and is infinite if any of its values is.
GW_DEVICE float code_for(float value, float scale) {
  const float reciprocal = ptx::reciprocal(scale), estimate = value * reciprocal;
  return ptx::fma(-ptx::fma(estimate, scale < infinity() ? scale : 0.0f, -value), reciprocal, estimate);
}

template <int Lanes>
GW_DEVICE float largest_over_lanes(float value) {
#pragma unroll
  for (int mask = 1; mask < Lanes; mask *= 2) value = maximum(value, shuffle(value, lane() ^ mask));
  return value;
}

// Those of a patch that is one block wide.
template <class Own>
GW_DEVICE RowValues<16> scales_of(Patch<16, 128> patch, const Values<16, 128>& values) {
  return RowValues<16>::from([&](int, int first) {
    float absmax[2] = {};
#pragma unroll
    for (int j = 0; j < 32; ++j) {
      const int i = j / 2 * 4 + first + j % 2;
      const bool inside = Own::width % 128 == 0 || patch.col_of(i) < patch.cols;
      absmax[j % 2] = maximum(absmax[j % 2], inside ? abs(values.at[0][i]) : 0.0f);
    }
    return scale_for<Own>(largest_over_lanes<4>(maximum(absmax[0], absmax[1])));
  });
}

template <class Own, class Store>
struct CodeStore : Store {
  using Store::Store;

  GW_DEVICE void write(Patch<16, 128> patch, const Values<16, 128>& values) {
    const RowValues<16> scales = scales_of<Own>(patch, values);
    Store::write(patch, map<code_for>(patch, values, scales));
  }
};

template <class Own>
struct ScaleStore {
  const Tensor<float>& to;

  GW_DEVICE void write(Patch<16, 128> patch, const Values<16, 128>& values) const {
    const RowValues<16> scales = scales_of<Own>(patch, values);
    const int half = lane() & 1, row = patch.row_of(0, 2 * half);
    if ((lane() & 2) || row >= patch.rows || patch.col >= patch.cols) return;
    ptx::store_global(to.address(patch.batch, row, patch.col / 128), half ? scales.at[0][1] : scales.at[0][0]);
  }
};

}  // namespace gw
