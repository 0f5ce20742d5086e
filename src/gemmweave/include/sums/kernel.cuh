// The small kernels that finish a reduction: they merge the partial results that another kernel left behind.
#pragma once

#include <epilogue/monoids.cuh>

namespace gw {

// Where the finished results go.
template <class T>
struct Finished {
  const Tensor<T>& to;

  GW_DEVICE void store(int batch, int row, int col, float result) const {
    ptx::store_global(to.address(batch, row, col), narrow<T>(result));
  }
};

// The same for sums over rows that come in rounds. Their totals so far stay unrounded, in scratch memory.
template <class T, int Width>
struct RunningTotals {
  const Tensor<T>& to;
  float* totals;
  int continues;

  GW_DEVICE void store(int, int row, int col, float sum) const {
    float* const total = totals + i64(row) * Width + col;
    if (continues) sum += ptx::load_global(total);
    ptx::store_global(total, sum);
    Finished<T>{to}.store(0, row, col, sum);
  }
};

// Partial results are [batch][part][word][length]. A block takes 32 results at a time, and its warps share the parts.
template <class Plan, class Sink>
GW_DEVICE void finish_reduction(Size size, const u8* scratch, const Sink& to) {
  using Monoid = typename Plan::Monoid;
  constexpr int words = words_of<Monoid>;
  constexpr int in_flight = Plan::by_row ? 4 : 24;  // loads of each thread: the time is all their latency
  const int length = Plan::by_row ? size.rows : Plan::n, reduced = Plan::by_row ? Plan::n : size.rows;
  const int patches = (reduced + Plan::part - 1) / Plan::part;
  const int batches = Plan::across_batches ? 1 : size.batches, groups = (length + 31) / 32, warp = warp_index();
  const int parts =
      (patches < Plan::most_parts ? patches : Plan::most_parts) * (Plan::across_batches ? size.batches : 1);
  const auto place = [](int of_warp, int w) { return ptx::shared_base() + 4 * (32 * (words * of_warp + w) + lane()); };
  ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();

  for (int group = ptx::block_index(); group < groups * batches; group += ptx::block_count()) {
    const int batch = group / groups, index = group % groups * 32 + lane();
    const float* partial = (const float*)scratch + i64(batch) * parts * words * length + index;
    Monoid state;
    for (int first = warp; first < parts && index < length; first += in_flight * Plan::warps) {
      Monoid loaded[in_flight];
#pragma unroll
      for (int j = 0, part = first; j < in_flight; ++j, part += Plan::warps) {
        const auto word_at = [&](int w) { return ptx::load_global(partial + i64(part * words + w) * length); };
        loaded[j] = part < parts ? from_words<Monoid>(word_at) : Monoid();
      }
#pragma unroll
      for (const Monoid& each : loaded) state.merge(each);
    }
#pragma unroll
    for (int w = 0; w < words; ++w) ptx::store_shared(place(warp, w), word(state, w));
    ptx::sync_block();
    if (warp == 0 && index < length) {
      for (int other = 1; other < Plan::warps; ++other) {
        state.merge(from_words<Monoid>([&](int w) { return ptx::load_shared<float>(place(other, w)); }));
      }
      to.store(batch, Plan::by_row ? index : 0, Plan::by_row ? 0 : index, state.result());
    }
    ptx::sync_block();
  }
}

// Adds up whole copies of a matrix, [part][Plan::height][Plan::pitch]. A lane takes four elements, and Plan::sharers
// warps share the parts. A kernel calls this for several matrices, and each starts at another block.
template <class Plan, class Sink>
GW_DEVICE void add_parts(Size size, const u8* scratch, const Sink& to) {
  using Four = Vector<float, 4>;
  constexpr int fours = Plan::height * (Plan::pitch / 4), per_turn = 32 * Plan::warps / Plan::sharers;
  constexpr int in_flight = Plan::most < 16 ? Plan::most : 16;
  int parts = Plan::most;
  if constexpr (Plan::rows > 0) {
    const int tiles = (size.rows + Plan::rows - 1) / Plan::rows * size.batches;
    parts = tiles < parts / Plan::parts ? tiles * Plan::parts : parts;
  }
  const int warp = warp_index(), blocks = ptx::block_count();
  const auto place = [](int of_warp) { return ptx::shared_base() + sizeof(Four) * (32 * of_warp + lane()); };
  ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();

  for (int turn = (ptx::block_index() + blocks - Plan::first_turn % blocks) % blocks; turn * per_turn < fours;
       turn += blocks) {
    const int index = turn * per_turn + warp / Plan::sharers * 32 + lane();
    Four total = {};
    const auto add = [&](Four part) {
#pragma unroll
      for (int e = 0; e < 4; ++e) total.at[e] += part.at[e];
    };
    for (int first = warp % Plan::sharers; first < parts && index < fours; first += in_flight * Plan::sharers) {
      Four loaded[in_flight];
#pragma unroll
      for (int j = 0, part = first; j < in_flight; ++j, part += Plan::sharers) {
        loaded[j] = part < parts ? ptx::load_global((const Four*)scratch + i64(part) * fours + index) : Four{};
      }
#pragma unroll
      for (const Four& each : loaded) add(each);
    }
    if constexpr (Plan::sharers > 1) {
      ptx::sync_block();  // the turn before has been read
      ptx::store_shared(place(warp), total);
      ptx::sync_block();
      if (warp > 0) continue;
      for (int other = 1; other < Plan::warps; ++other) add(ptx::load_shared<Four>(place(other)));
    }
    const int row = index / (Plan::pitch / 4), col = index % (Plan::pitch / 4) * 4;
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      if (index < fours && col + e < Plan::width) to.store(0, row, col + e, total.at[e]);
    }
  }
}

}  // namespace gw
