// What a norm needs to know of a row. The variance is taken around the mean, in a second pass, so that
// a large mean costs it no digits.
#pragma once

#include <fragment.cuh>

namespace gw {

struct Moments {
  float mean, variance;  // for rms_norm, 0 and the mean square
};

GW_DEVICE float normalized(float x, Moments row, float eps) { return (x - row.mean) * ptx::rsqrt(row.variance + eps); }

// sum(f) adds up f(x) over a row of Width.
template <int Width, bool Centered, class Sum>
GW_DEVICE Moments moments_by(Sum sum) {
  const float mean = Centered ? divide(sum([](float x) { return x; }), Width) : 0.0f;
  return {mean, divide(sum([&](float x) { return (x - mean) * (x - mean); }), Width)};
}

// Of rows that a warp holds whole.
template <int Width, bool Centered, int Rows, int Cols>
GW_DEVICE RowValues<Rows, Moments> moments(const Values<Rows, Cols>& values) {
  constexpr Patch<Rows, Cols> whole = {};
  RowValues<Rows, Moments> all;
#pragma unroll
  for (int r = 0; r < Rows / 8; ++r) {
    all.at[r / 2][r % 2] = moments_by<Width, Centered>([&](auto term) {
      float sums[2] = {};
#pragma unroll
      for (int j = 0; j < Cols / 4; ++j) {
        const int i = j / 2 * 4 + r % 2 * 2 + j % 2;
        if (8 * (j / 2 + 1) <= Width || whole.col_of(i) < Width) sums[j % 2] += term(values.at[r / 2][i]);
      }
      return sum_over_lanes<4>(sums[0] + sums[1]);
    });
  }
  return all;
}

GW_DEVICE Moments element(Moments row, int, int) { return row; }

}  // namespace gw
