// The gradients of weights and biases, which stay in registers across all of a warpgroup's tiles. At the end each is
// stored as one part, for sums/kernel.cuh to add up.
#pragma once

#include <backward/tiles.cuh>
#include <epilogue/reductions.cuh>
#include <epilogue/store.cuh>
#include <mma/multiply.cuh>

namespace gw {

// left.T @ right. The left one's columns are the accumulators' rows, in strips of 64.
template <class Plan>
struct OuterSum {
  Values<16 * Plan::strips, Plan::cols> sums = {};

  template <class Left, class Right>
  GW_DEVICE void add(Ready<Left> left, Ready<Right> right) {
    const auto strip_of = [&](int strip) { return left.transposed().from(64 * strip, 0); };
    Wgmma::multiply<4>(sums, strip_of, right.transposed(), /*accumulate=*/true);
  }

  GW_DEVICE void settle() { Wgmma::wait<0>(sums); }

  GW_DEVICE void store(const RowWalk& walk, const Tensor<float>& parts) const {
    if (!Plan::rows_sliced && !Plan::cols_sliced && walk.first_col > 0) return;  // the first slice has it too
    const int top = Plan::rows_sliced ? walk.first_col : 0, left = Plan::cols_sliced ? walk.first_col : 0;
    const int bottom = Plan::rows_sliced && top + Plan::slice < Plan::height ? top + Plan::slice : Plan::height;
#pragma unroll
    for (int strip = 0; strip < Plan::strips; ++strip) {
      const int row = top + 64 * strip + walk.warp * 16;
      // From this lane's own corner every offset is a constant. Addresses for each element would make the sums spill.
      const int own_row = row + (lane() >> 2), own_col = left + 2 * (lane() & 3);
      float* const corner = parts.address(walk.part, own_row, own_col);
#pragma unroll
      for (int i = 0; i < sums.count; i += Plan::aligned ? 2 : 1) {
        const int down = i / 2 % 2 * 8, along = i / 4 * 8 + i % 2;
        if (down >= bottom - own_row || along >= Plan::width - own_col) continue;
        float* const to = corner + down * parts.row_stride + along * parts.col_stride;
        const float* const own = &sums.at[strip][i];
        if constexpr (Plan::aligned) ptx::store_global((Vector<float, 2>*)to, Vector<float, 2>{own[0], own[1]});
        if constexpr (!Plan::aligned) ptx::store_global(to, own[0]);
      }
    }
  }
};

// A value's column sums. Here each warp is a part.
template <class Plan>
struct HeldColumnSums {
  Vector<float, 2> pairs[Plan::cols / Plan::subtile] = {};

  GW_DEVICE void write(Patch<16, Plan::subtile> patch, const Values<16, Plan::subtile>& values) {
    const Vector<float, 2> own = column_pair(patch, values);
    Vector<float, 2>& total = pairs[patch.first / Plan::subtile];
    total.at[0] += own.at[0], total.at[1] += own.at[1];
  }

  GW_DEVICE void store(const RowWalk& walk, const Tensor<float>& parts) const {
    if (!Plan::sliced && walk.first_col > 0) return;
    float* const own = parts.address(4 * walk.part + walk.warp, 0, 0);
#pragma unroll
    for (int first = 0; first < Plan::cols; first += Plan::subtile) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const int col = walk.first_col + first + 2 * lane() + e;
        if (2 * lane() >= Plan::subtile || col >= Plan::width) continue;
        ptx::store_global(own + col, pairs[first / Plan::subtile].at[e]);
      }
    }
  }
};

// An output that all slices compute, and that only the first writes.
template <class Sink>
struct FirstSlice {
  const RowWalk& walk;
  Sink& sink;

  template <class At, class Results>
  GW_DEVICE void write(At at, const Results& results) const {
    if (walk.first_col == 0) sink.write(at, results);
  }
};

template <class Sink>
GW_DEVICE FirstSlice<Sink> first_slice(const RowWalk& walk, Sink& sink) {
  return {walk, sink};
}

}  // namespace gw
