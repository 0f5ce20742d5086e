// The small kernel for norms, reductions and elementwise steps that fit no GEMM. Plan::lanes threads share a row, and
// each takes eight adjacent columns at a time. A norm goes over its row up to four times, and L1 serves all but the
// first. A vocabulary's row is too long for the caches, and is kept in shared memory.
#pragma once

#include <epilogue/angles.cuh>
#include <epilogue/monoids.cuh>
#include <epilogue/quantize.cuh>
#include <epilogue/statistics.cuh>
#include <groups.cuh>

namespace gw {

// A thread's eight columns. They are as many as its share of a 16 x 16 patch, so `map` serves them too.
using Span = Patch<16, 16>;
using Eight = Values<16, 16>;

// As much of a span as one instruction moves.
template <class T>
using Run = Vector<T, sizeof(T) >= 4 ? 16 / sizeof(T) : 8>;

// If Aligned, rows are contiguous and start at multiples of 16 bytes.
template <bool Aligned, class T>
GW_DEVICE Eight load_span(const Tensor<T>& from, Span at) {
  constexpr int count = sizeof(Run<T>) / sizeof(T);
  const T* source = from.address(at.batch, at.row, at.col);
  if (Aligned && (at.looped || at.col + 8 <= at.cols)) {
    Run<T> runs[8 / count];
#pragma unroll
    for (int r = 0; r < 8 / count; ++r) runs[r] = ptx::load_global(reinterpret_cast<const Run<T>*>(source) + r);
    return Eight::from([&](int, int e) { return ptx::widen(runs[e / count].at[e % count]); });
  }
  return Eight::from([&](int, int e) {
    return at.col + e < at.cols ? ptx::widen(ptx::load_global(source + e * from.col_stride)) : 0.0f;
  });
}

GW_DEVICE Eight load_span(const Tensor<mask>& from, Span at) {
  const u32 bits = at.col < at.cols ? ptx::load_global(from.address(at.batch, at.row, at.col / 8)).bits : 0;
  return Eight::from([&](int, int e) { return float(bits >> e & 1); });
}

// The scale of the block that a span lies in.
template <int BlockRows, class T>
GW_DEVICE float load_scale(const Tensor<T>& from, Span at) {
  return ptx::widen(ptx::load_global(from.address(at.batch, at.row / BlockRows, at.col / 128)));
}

// A row that is known when the kernel is compiled: value(column) gives each element.
template <class Value>
GW_DEVICE Eight by_span(Span at, Value value) {
  return Eight::from([&](int, int e) { return value(at.col + e); });
}

template <class T, bool Aligned>
struct SpanStore {
  const Tensor<T> to;

  GW_DEVICE void write(Span at, const Eight& values) const {
    constexpr int count = sizeof(Run<T>) / sizeof(T);
    T* const target = to.address(at.batch, at.row, at.col);
    const bool whole = Aligned && (at.looped || at.col + 8 <= at.cols);
    Run<T> runs[8 / count];
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const T value = runs[e / count].at[e % count] = narrow<T>(values.at[0][e]);
      if (!whole && at.col + e < at.cols) ptx::store_global(target + e * to.col_stride, value);
    }
#pragma unroll
    for (int r = 0; whole && r < 8 / count; ++r) ptx::store_global(reinterpret_cast<Run<T>*>(target) + r, runs[r]);
  }
};

// Sixteen lanes hold a block of 128 columns. See epilogue/quantize.cuh.
template <class Own>
GW_DEVICE float scale_of(Span at, const Eight& values) {
  float absmax = 0;
#pragma unroll
  for (int e = 0; e < 8; ++e) absmax = maximum(absmax, at.looped || at.col + e < at.cols ? abs(values.at[0][e]) : 0.0f);
  return scale_for<Own>(largest_over_lanes<16>(absmax));
}

template <class Own, class Store>
struct SpanCodeStore {
  const Store store;

  GW_DEVICE void write(Span at, const Eight& values) const {
    store.write(at, map<code_for>(at, values, scale_of<Own>(at, values)));
  }
};

template <class Own>
struct SpanScaleStore {
  const Tensor<float> to;

  GW_DEVICE void write(Span at, const Eight& values) const {
    const float scale = scale_of<Own>(at, values);
    if (at.col % 128 == 0 && at.col < at.cols) ptx::store_global(to.address(at.batch, at.row, at.col / 128), scale);
  }
};

// One row of a table, or zeros. Those read the first row all the same, since a branch would keep loads from
// overlapping.
template <class T>
class PickedRow {
 public:
  GW_DEVICE PickedRow(const Tensor<T>& table, i64 offset, bool exists)
      : row_{table.data + (exists ? offset : 0), 0, 0, table.col_stride}, exists_(exists) {}

  GW_DEVICE float read_one() const { return exists_ ? ptx::widen(ptx::load_global(row_.data)) : 0.0f; }

  template <bool Aligned>
  GW_DEVICE Eight read(Span at) const {
    const Eight values = load_span<Aligned>(row_, at);
    return Eight::from([&](int, int e) { return exists_ ? values.at[0][e] : 0.0f; });
  }

 private:
  const Tensor<T> row_;
  const bool exists_;
};

template <class Plan>
struct Row {
  static_assert(Plan::lanes <= 32 || Plan::lanes == Plan::threads);

  int batch, index, rows;

  // An operand of one column.
  template <class T>
  GW_DEVICE float load_one(const Tensor<T>& from) const {
    return index < rows ? ptx::widen(ptx::load_global(from.address(batch, index, 0))) : 0.0f;
  }

  template <class T>
  GW_DEVICE PickedRow<T> pick(Gathered<T> from) const {
    const int source = index < rows ? from.source_of(index) : -1;
    return {from.table, source * from.table.row_stride, source >= 0};
  }

  template <class T, int Groups>
  GW_DEVICE PickedRow<T> pick(const Tensor<T>& table, Ends<Groups> ends) const {
    const int group = first_above<Groups>(index, [&](int each) { return ends[each]; });
    return {table, group * table.batch_stride, group < Groups};
  }

  // Calls `visit` on each of this thread's spans of a row of Width.
  template <int Width, class Visit>
  GW_DEVICE void each(Visit visit) const {
    if (index >= rows) return;
    constexpr bool whole = Width % 8 == 0;
#pragma unroll 2
    for (int col = ptx::thread_index() % Plan::lanes * 8; col < Width; col += Plan::lanes * 8) {
      visit(Span{batch, index, col, rows, Width, 0, 0, whole});
    }
  }

  // The same for a `visit` that shuffles, and so needs whole warps. Lanes without a span get one that is cut off.
  template <int Width, class Visit>
  GW_DEVICE void each_together(Visit visit) const {
    static_assert(Plan::lanes >= 16);
    if constexpr (Plan::lanes >= 32 && Width % 256 == 0) return each<Width>(visit);
    for (int col = 0; col < Width; col += Plan::lanes * 8) {
      visit(Span{batch, index, col + ptx::thread_index() % Plan::lanes * 8, rows, index < rows ? Width : 0});
    }
  }

  // The statistics of the values that `compute` gives for each span. All of the block's threads must call it. The first
  // pass takes the whole row, so that its loads from device memory overlap.
  template <class Statistics, int Width, class Compute>
  GW_DEVICE Statistics statistics(Compute compute) const {
    return Statistics::template of<Width, Width>([&](int, auto term) {
      float total = 0;
      each<Width>([&](Span at) {
        const Eight values = compute(at);
        float sums[2] = {};
#pragma unroll
        for (int e = 0; e < 8; ++e) sums[e % 2] += at.looped || at.col + e < at.cols ? term(values.at[0][e]) : 0.0f;
        total += sums[0] + sums[1];
      });
      return merge_row(Sum{total}).total;
    });
  }

  // The same for a monoid, which takes one pass.
  template <class Monoid, int Width, class Compute>
  GW_DEVICE Monoid reduce(Compute compute) const {
    Monoid state;
    each<Width>([&](Span at) {
      const Eight values = compute(at);
      state.add([&](auto visit) {
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          if (at.looped || at.col + e < at.cols) visit(values.at[0][e], at.col + e);
        }
      });
    });
    return merge_row(state);
  }

 private:
  template <class Monoid>
  static GW_DEVICE Monoid merge_row(Monoid mine) {
    if constexpr (Plan::lanes <= 32) {
      return merge_lanes<Plan::lanes>(mine);
    } else {
      constexpr int warps = Plan::threads / 32;
      const auto place = [](int warp, int w) { return ptx::shared_base() + 4 * (w * warps + warp); };
      mine = merge_lanes<32>(mine);
      ptx::sync_block();  // the results before have been read
#pragma unroll
      for (int w = 0; w < words_of<Monoid>; ++w) {
        if (lane() == 0) ptx::store_shared(place(ptx::thread_index() / 32, w), word(mine, w));
      }
      ptx::sync_block();
      const auto word_at = [&](int w) { return ptx::load_shared<float>(place(lane(), w)); };
      return merge_lanes<32>(lane() < warps ? from_words<Monoid>(word_at) : Monoid());
    }
  }
};

// A 16-bit operand whose first Plan::kept_cols columns wait in shared memory. A thread reads only what it has copied.
template <class Plan, class T>
class KeptRow {
 public:
  GW_DEVICE KeptRow(const Tensor<T>& from, const Row<Plan>& row) : from_(from) {
    row.template each<Plan::kept_cols>(
        [&](Span at) { ptx::copy_async<16>(place(at), from.address(at.batch, at.row, at.col), true); });
    ptx::copy_async_commit();
    ptx::copy_async_wait<0>();
  }

  GW_DEVICE Eight read(Span at) const {
    if (at.col >= Plan::kept_cols) return load_span</*Aligned=*/true>(from_, at);
    const Run<T> run = ptx::load_shared<Run<T>>(place(at));
    return Eight::from([&](int, int e) { return ptx::widen(run.at[e]); });
  }

 private:
  static GW_DEVICE u32 place(Span at) { return ptx::shared_base() + Plan::kept_offset + at.col * sizeof(T); }

  const Tensor<T>& from_;
};

template <class Plan, class Body>
GW_DEVICE void for_each_row(Size size, Body body) {
  constexpr u32 tile_rows = Plan::threads / Plan::lanes;
  const u32 tiles_per_batch = (u32(size.rows) + tile_rows - 1) / tile_rows;
  ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();
  for (u32 tile = ptx::block_index(); tile < tiles_per_batch * size.batches; tile += ptx::block_count()) {
    const u32 batch = size.batches == 1 ? 0 : tile / tiles_per_batch;
    const u32 row = (tile - batch * tiles_per_batch) * tile_rows + ptx::thread_index() / Plan::lanes;
    body(Row<Plan>{int(batch), int(row), size.rows});
  }
}

}  // namespace gw
