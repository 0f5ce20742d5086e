// An epilogue's operands, read straight from global memory. Beyond a tensor's edge they are 0.
#pragma once

#include <fragment.cuh>

namespace gw {

// An operand of one column: a value for each row, or, with a row stride of 0, one for all.
template <class T, int Rows, int Cols>
GW_DEVICE RowValues<Rows> load_rows(const Tensor<T>& from, Patch<Rows, Cols> patch) {
  RowValues<Rows> values;
#pragma unroll
  for (int i = 0; i < Rows / 8; ++i) {
    const int row = patch.row_of(i / 2, 2 * (i % 2));
    const T* source = from.data + patch.batch * from.batch_stride + row * from.row_stride;
    values.at[i / 2][i % 2] = row < patch.rows ? ptx::widen(ptx::load_global(source)) : 0.0f;
  }
  return values;
}

// An operand of the patch's own shape. If Paired, its rows are contiguous, aligned pairs of elements.
template <bool Paired, class T, int Rows, int Cols>
GW_DEVICE Values<Rows, Cols> load_matrix(const Tensor<T>& from, Patch<Rows, Cols> patch) {
  const i64 step = Paired ? 1 : from.col_stride;
  Vector<T, 2> pairs[Rows / 16][Cols / 4] = {};
#pragma unroll
  for (int strip = 0; strip < Rows / 16; ++strip) {
#pragma unroll
    for (int i = 0; i < Cols / 2; i += 2) {
      const int row = patch.row_of(strip, i), col = patch.col_of(i);
      const T* source = from.data + patch.batch * from.batch_stride + row * from.row_stride + col * step;
      Vector<T, 2>& pair = pairs[strip][i / 2];
      if (row >= patch.rows || (!patch.looped && col >= patch.cols)) continue;
      if constexpr (Paired) {
        pair = ptx::load_global(reinterpret_cast<const Vector<T, 2>*>(source));
      } else {
        pair.at[0] = ptx::load_global(source);
        if (col + 1 < patch.cols) pair.at[1] = ptx::load_global(source + step);
      }
    }
  }
  return Values<Rows, Cols>::from([&](int strip, int i) { return ptx::widen(pairs[strip][i / 2].at[i % 2]); });
}

// Asks L2 for Cols columns of a patch's rows, which must be contiguous.
template <int Cols, class T, int Rows, int Own>
GW_DEVICE void prefetch_patch(const Tensor<T>& from, Patch<Rows, Own> patch) {
  constexpr int line = 128 / sizeof(T);
#pragma unroll
  for (int down = 0; down < Rows; down += 16) {
#pragma unroll
    for (int across = 0; across < Cols; across += 2 * line) {
      const int row = patch.row + down + (lane() & 15), col = patch.col + across + (lane() >> 4) * line;
      if (row >= patch.rows || col >= patch.cols) continue;
      ptx::prefetch_global(from.data + patch.batch * from.batch_stride + row * from.row_stride + col);
    }
  }
}

// A left operand that has no room in shared memory. If Words, its rows are contiguous, aligned runs of 4 bytes.
template <int Width, bool Words, class T, int Rows>
GW_DEVICE Fragment<T, Rows, Width> load_fragment(const Tensor<T>& from, Patch<Rows, 0> rows) {
  constexpr int count = 4 / sizeof(T);
  Fragment<T, Rows, Width> fragment = {};
#pragma unroll
  for (int strip = 0; strip < Rows / 16; ++strip) {
#pragma unroll
    for (int r = 0; r < 4 * fragment.steps; ++r) {
      const int row = rows.row_of(strip, 2 * r), col = (r / 2 * 4 + (lane() & 3)) * count;
      const i64 step = Words ? 1 : from.col_stride;
      const T* source = from.data + rows.batch * from.batch_stride + row * from.row_stride + col * step;
#pragma unroll
      for (int e = 0; e < (Words ? 1 : count); ++e) {
        if (row >= rows.rows || col + e >= Width) continue;
        fragment.at[strip][r] |= Words ? ptx::load_global(reinterpret_cast<const u32*>(source))
                                       : u32(ptx::load_global(source + e * step).bits) << 32 / count * e;
      }
    }
  }
  return fragment;
}

}  // namespace gw
