// An epilogue's operands, read straight from global memory. Beyond a tensor's edge they are 0.
#pragma once

#include <tile/fragment.cuh>

namespace gw {

// An operand of one column: a value for each row, or, with a row stride of 0, one for all.
template <class T, int Rows, int Cols>
GW_DEVICE RowValues<Rows> load_rows(const Tensor<T>& from, Patch<Rows, Cols> patch) {
  return RowValues<Rows>::from([&](int strip, int i) {
    const int row = patch.row_of(strip, i);
    const T* source = from.address(patch.batch, row, 0);
    return row < patch.rows ? ptx::widen(ptx::load_global(source)) : 0.0f;
  });
}

// A row that is known when the kernel is compiled: value(column) gives each element.
template <int Rows, int Cols, class Value>
GW_DEVICE Values<Rows, Cols> by_column(Patch<Rows, Cols> patch, Value value) {
  // The compiler cannot tell that this is 0. Otherwise it loads a table once for all tiles, and keeps it in registers.
  const int zero = u32(patch.row) >> 31;
  return Values<Rows, Cols>::from([&](int, int i) { return value(patch.col_of(i) + zero); });
}

// An operand of the patch's own shape, as it arrives. Nothing waits for memory before `widened`.
//
// A lane loads Length adjacent elements at a time. Above 1, rows are contiguous, aligned multiples of that. From 4 on,
// which takes 16-bit elements, a row's four lanes load whole sectors and trade them afterwards.
template <int Length, class T, int Rows, int Cols>
class Arriving {
  static constexpr int length = Length == 8 && Cols % 32 ? 4 : Length, pairs_per_load = (length + 1) / 2;
  using Pair = Vector<T, 2>;
  using Word = typename Choose<(length > 1 && sizeof(T) == 2), u32, Pair>::Type;  // two neighbours in a row

 public:
  GW_DEVICE void load(const Tensor<T>& from, Patch<Rows, Cols> patch) {
    const i64 step = length > 1 ? 1 : from.col_stride;
    const int own = length == 8 ? 8 * (lane() & 3) : 2 * (lane() & 3) + (length == 4 && lane() & 1 ? 6 : 0);
#pragma unroll
    for (int r = 0; r < Rows / 8; ++r) {
      const int row = patch.row_of(r / 2, 2 * (r % 2));
      const T* const line = from.address(patch.batch, row, 0);
#pragma unroll
      for (int block = 0; block < Cols / 8; block += pairs_per_load) {
        const int col = patch.col + 8 * block + own;
        Vector<Word, pairs_per_load> loaded = {};
        if (row < patch.rows && (patch.looped || col < patch.cols)) {
          if constexpr (length > 1) loaded = ptx::load_global(reinterpret_cast<const decltype(loaded)*>(line + col));
          if constexpr (length == 1) {
            loaded.at[0].at[0] = ptx::load_global(line + col * step);
            if (col + 1 < patch.cols) loaded.at[0].at[1] = ptx::load_global(line + (col + 1) * step);
          }
        }
#pragma unroll
        for (int p = 0; p < pairs_per_load; ++p) words_[r][block + p] = loaded.at[p];
      }
    }
  }

  GW_DEVICE Values<Rows, Cols> widened() {
    if constexpr (length >= 4) trade(1);
    if constexpr (length == 8) trade(2);
    return Values<Rows, Cols>::from(
        [&](int strip, int i) { return element(words_[2 * strip + i / 2 % 2][i / 4], i % 2); });
  }

 private:
  // One step of a transposition among four lanes: each gives a partner the half of its words that it wants.
  GW_DEVICE void trade(int distance) {
    const bool upper = lane() & distance;
#pragma unroll
    for (auto& row : words_) {
#pragma unroll
      for (int w = 0; w < Cols / 8; ++w) {
        if (w & distance) continue;
        const u32 traded = ptx::shuffle(upper ? row[w] : row[w | distance], lane() ^ distance);
        row[w] = upper ? traded : row[w];
        row[w | distance] = upper ? row[w | distance] : traded;
      }
    }
  }

  static GW_DEVICE float element(Pair pair, int which) { return ptx::widen(pair.at[which]); }
  static GW_DEVICE float element(u32 word, int which) { return ptx::widen(T{u16(word >> 16 * which)}); }

  Word words_[Rows / 8][Cols / 8];
};

template <int Length, class T, int Rows, int Cols>
GW_DEVICE Values<Rows, Cols> load_matrix(const Tensor<T>& from, Patch<Rows, Cols> patch) {
  Arriving<Length, T, Rows, Cols> operand;
  operand.load(from, patch);
  return operand.widened();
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
      const T* source = from.address(rows.batch, row, 0) + col * step;
#pragma unroll
      for (int e = 0; e < (Words ? 1 : count); ++e) {
        if (row >= rows.rows || col + e >= Width) continue;
        fragment.at[strip][r] |= Words ? ptx::load_global(reinterpret_cast<const u32*>(source))
                                       : bits_of(ptx::load_global(source + e * step)) << 32 / count * e;
      }
      fragment.at[strip][r] = as_operand<T>(fragment.at[strip][r]);
    }
  }
  return fragment;
}

}  // namespace gw
