// What a norm needs to know of a row. It takes several passes, unlike those of monoids.cuh. Each kind is a type with:
//
//   of<Width, Sampled>(sum)   those of a row of Width. sum(columns, f) adds up f(x) over the row's first columns, and
//                             Sampled is a number of columns that is cheap to go over once more
//
// and whatever its row of ir/composites.py calls on each element.
#pragma once

#include <tile/fragment.cuh>

namespace gw {

// A plain fp32 sum misses the mean by a few of its last bits, and the norm magnifies that where the row's spread is
// small: a constant row would not give 0. So a first pass only estimates the mean, to within sqrt(Width / Sampled)
// standard deviations, and a second adds the mean of the differences from that estimate, which are small and exact in
// just those rows. The variance is taken around the result, so that a large mean costs it no digits either.
template <bool Centered>
struct Moments {
  float mean, variance;  // unless Centered, 0 and the mean square

  template <int Width, int Sampled, class Sum>
  static GW_DEVICE Moments of(Sum sum) {
    float mean = 0;
    if constexpr (Centered) {
      constexpr float largest = 3.40282347e38f;  // the sum of a row of these may round up to infinity
      const float estimate =
          clamp(sum(Sampled, [](float x) { return x * (1.0f / (Sampled ? Sampled : 1)); }), -largest, largest);
      mean = estimate + divide(sum(Width, [&](float x) { return ptx::subtract(x, estimate); }), Width);
    }
    const auto squared_deviation = [&](float x) { return ptx::subtract(x, mean) * ptx::subtract(x, mean); };
    return {mean, divide(sum(Width, squared_deviation), Width)};
  }
};

template <bool Centered>
GW_DEVICE float inverse_deviation(Moments<Centered> row, float eps) {
  return ptx::rsqrt(row.variance + eps);
}

template <bool Centered>
GW_DEVICE float normalized(float x, Moments<Centered> row, float eps) {
  return ptx::subtract(x, row.mean) * inverse_deviation(row, eps);
}

// The statistics of rows that a warp holds whole. Those have at most about 256 columns, so a sample of 32 is enough.
template <class Statistics, int Width, int Rows, int Cols>
GW_DEVICE RowValues<Rows, Statistics> row_statistics(const Values<Rows, Cols>& values) {
  constexpr Patch<Rows, Cols> whole = {};
  return RowValues<Rows, Statistics>::from([&](int strip, int first) GW_INLINE {
    return Statistics::template of<Width, (Width < 32 ? Width : 32)>([&](int columns, auto term) {
      float sums[2] = {};
#pragma unroll
      for (int j = 0; j < Cols / 4; ++j) {
        const int i = j / 2 * 4 + first + j % 2;
        if (8 * (j / 2) >= columns) continue;
        if (8 * (j / 2 + 1) <= columns || whole.col_of(i) < columns) sums[j % 2] += term(values.at[strip][i]);
      }
      return sum_over_lanes<4>(sums[0] + sums[1]);
    });
  });
}

}  // namespace gw
