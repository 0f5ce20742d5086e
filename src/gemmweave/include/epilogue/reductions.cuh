// Outputs that reduce an epilogue's results. Their order is fixed, so they repeat bit for bit.
#pragma once

#include <epilogue/monoids.cuh>
#include <pipeline/counter.cuh>

namespace gw {

// Magnitudes order as their bits do, with NaN above all. Each of the grid's warps reports as it leaves.
template <class Plan>
class AbsMax {
 public:
  GW_DEVICE AbsMax(const Tensor<float>& to, u8* scratch)
      : to_(to), largest_((u64*)scratch), arrivals_((u64*)scratch + 1) {
    largest_.finish_opening(largest_.start_opening());
    arrivals_.finish_opening(arrivals_.start_opening());
  }

  GW_DEVICE ~AbsMax() {
#pragma unroll
    for (int mask = 16; mask > 0; mask /= 2) mine_ = maximum(mine_, shuffle(mine_, lane() ^ mask));
    if (lane() == 0) largest_.raise_to(ptx::float_bits(mine_) & 0x7FFFFFFF);
    if (arrivals_.is_last_of(ptx::block_count() * Plan::warps) && lane() == 0) {
      ptx::store_global(to_.data, ptx::bits_float(largest_.close()));
    }
  }

  template <int Cols>
  GW_DEVICE void write(Patch<16, Cols> patch, const Values<16, Cols>& values) {
    const bool whole = patch.row + 16 <= patch.rows && patch.col + Cols <= patch.cols;
#pragma unroll
    for (int i = 0; i < values.count; ++i) {
      if (whole || (patch.row_of(0, i) < patch.rows && patch.col_of(i) < patch.cols)) {
        mine_ = maximum(mine_, ptx::magnitude(values.at[0][i]));
      }
    }
  }

 private:
  const Tensor<float>& to_;
  const GlobalCounter<31> largest_;
  const GlobalCounter<16> arrivals_;
  float mine_ = 0;
};

// These two leave partial results in scratch memory, as [batch][part][word][row or column], for sums/kernel.cuh. Here a
// part is PartCols of a row, whose patches must come one after another. The lanes meet only at the end of a part.
template <class Monoid, int PartCols>
class RowPartials {
 public:
  // Where patches are cut off at the ends of groups, they do not tell the number of rows.
  GW_DEVICE explicit RowPartials(u8* scratch, int rows = 0) : partials_((float*)scratch), all_rows_(rows) {}

  template <int Cols>
  GW_DEVICE void write(Patch<16, Cols> patch, const Values<16, Cols>& values) {
    const int within = Cols == PartCols ? 0 : patch.first;
    if (patch.col - within >= patch.cols) return;
    const i64 part = i64(patch.batch) * ((patch.cols + PartCols - 1) / PartCols) + patch.col / PartCols;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (within == 0) rows_[r] = Monoid();
      add_row(rows_[r], patch, values, 0, 2 * r);
      if (within + Cols < PartCols) continue;
      const Monoid whole = merge_lanes<4>(rows_[r]);
      const int row = patch.row_of(0, 2 * r);
#pragma unroll
      for (int w = 0; w < words_of<Monoid>; ++w) {
        float* const to = partials_ + (part * words_of<Monoid> + w) * (all_rows_ ? all_rows_ : patch.rows) + row;
        if (lane() % 4 == 0 && row < patch.rows) ptx::store_global(to, word(whole, w));
      }
    }
  }

 private:
  float* const partials_;
  const int all_rows_;
  Monoid rows_[2];  // a lane has two
};

// The sums of the columns 2 * lane() and 2 * lane() + 1 of a patch.
//
// A column is spread over eight lanes. On each of three steps a lane gives half of its columns to a partner and adds
// the other half to the partner's, which takes 14 shuffles for 64 columns where summing each column would take 48.
template <int Cols>
GW_DEVICE Vector<float, 2> column_pair(Patch<16, Cols> patch, const Values<16, Cols>& values) {
  constexpr int blocks = Cols <= 16 ? 2 : Cols <= 32 ? 4 : 8;  // of eight columns
  static_assert(Cols <= 8 * blocks);
  auto inside = values;
  if (patch.row + 16 > patch.rows) {
    inside = values.from([&](int, int i) { return patch.row_of(0, i) < patch.rows ? values.at[0][i] : 0.0f; });
  }
  float sums[2 * blocks] = {};
#pragma unroll
  for (int j = 0; j < Cols / 4; ++j) {
    const int i = j / 2 * 4 + j % 2;
    sums[j] = inside.at[0][i] + inside.at[0][i + 2];
  }
#pragma unroll
  for (int step = 0; step < 3; ++step) {
    const int half = blocks >> step;
    if (half < 2) continue;
    const bool keeps_late = lane() & 2 * half;
#pragma unroll
    for (int j = 0; j < blocks; ++j) {
      if (j >= half) continue;
      const float early = sums[j], late = sums[j + half];
      sums[j] = (keeps_late ? late : early) + shuffle(keeps_late ? early : late, lane() ^ 2 * half);
    }
  }
#pragma unroll
  for (int e = 0; e < 2; ++e) {
#pragma unroll
    for (int mask = 4 * blocks; mask < 32; mask *= 2) sums[e] += shuffle(sums[e], lane() ^ mask);
  }
  return {sums[0], sums[1]};
}

// Here each strip of 16 rows is a part, up to Own::most_parts of them. With more rows than that, a part belongs to one
// of the grid's warps, which adds all its strips to it. Only one thread ever adds to an address, so the order is fixed.
template <class Plan, class Own>
class ColumnSums {
 public:
  GW_DEVICE ColumnSums(Size size, u8* scratch) : sums_((float*)scratch), strips_((size.rows + 15) / 16) {
    if (!accumulates()) return;
    for (int batch = 0; batch < size.batches; ++batch) {
      // A small grid also clears the parts of the warps that it lacks.
      for (int part = own_part(); part < Own::most_parts; part += ptx::block_count() * Plan::warps) {
#pragma unroll 4
        for (int col = lane(); col < Own::width; col += 32) ptx::store_global(row_of(batch, part) + col, 0.0f);
      }
    }
    Warp::sync();
  }

  template <int Cols>
  GW_DEVICE void write(Patch<16, Cols> patch, const Values<16, Cols>& values) const {
    if (patch.row >= patch.rows) return;
    const Vector<float, 2> sums = column_pair(patch, values);
    float* const to = row_of(patch.batch, accumulates() ? own_part() : patch.row / 16);
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const int col = patch.col + 2 * lane() + e;
      if (2 * lane() >= Cols || col >= patch.cols) continue;
      accumulates() ? ptx::add_global(to + col, sums.at[e]) : ptx::store_global(to + col, sums.at[e]);
    }
  }

 private:
  static GW_DEVICE int own_part() { return ptx::block_index() * Plan::warps + (ptx::thread_index() >> 5); }
  GW_DEVICE bool accumulates() const { return strips_ > Own::most_parts; }

  GW_DEVICE float* row_of(int batch, int part) const {
    return sums_ + (i64(batch) * (accumulates() ? Own::most_parts : strips_) + part) * Own::width;
  }

  float* const sums_;
  const int strips_;
};

}  // namespace gw
