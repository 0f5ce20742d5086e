// Groups of threads that do one job together.
#pragma once

#include <ptx/ptx.cuh>

namespace gw {

GW_DEVICE int lane() { return ptx::thread_index() & 31; }
GW_DEVICE int warp_index() { return ptx::uniform(ptx::thread_index() >> 5); }

GW_DEVICE float shuffle(float value, int lane) { return ptx::bits_float(ptx::shuffle(ptx::float_bits(value), lane)); }

// Over each group of Lanes neighbouring lanes. All of them get the same bits.
template <int Lanes>
GW_DEVICE float sum_over_lanes(float value) {
#pragma unroll
  for (int mask = 1; mask < Lanes; mask *= 2) value += shuffle(value, lane() ^ mask);
  return value;
}

// A warp's running sum of Count numbers, which count(index) gives. Calls use(index, the sum before it, its number).
// A lane reads each of its own numbers twice, and the second time just before it uses it.
template <int Count, class Number, class Use>
GW_DEVICE void scan(Number count, Use use) {
  constexpr int share = (Count + 31) / 32;
  const int first = lane() * share, end = first + share < Count ? first + share : Count;
  int own = 0;
  for (int index = first; index < end; ++index) own += count(index);
  int sum = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = ptx::shuffle(sum, lane() - distance);
    sum += lane() >= distance ? earlier : 0;
  }
  sum -= own;
  for (int index = first; index < end; ++index) {
    const int number = count(index);
    use(index, sum, number);
    sum += number;
  }
}

// Every thread of a cluster of this many blocks meets.
template <int Blocks>
GW_DEVICE void sync_cluster() {
  ptx::sync_warp();
  if constexpr (Blocks > 1) ptx::sync_cluster();
  if constexpr (Blocks == 1) ptx::sync_block();
}

struct Nobody {
  static constexpr int size = 0;
};

struct Thread {
  static constexpr int size = 1;
  static GW_DEVICE bool leads() { return true; }
};

struct Warp {
  static constexpr int size = 32;
  static GW_DEVICE int rank() { return lane(); }
  static GW_DEVICE bool leads() { return ptx::elect(); }
  static GW_DEVICE void sync() { ptx::sync_warp(); }
};

struct Warpgroup {
  static constexpr int size = 128;
  static GW_DEVICE int rank() { return ptx::thread_index() & 127; }
  static GW_DEVICE bool leads() { return warp_index() % 4 == 0 && ptx::elect(); }
  static GW_DEVICE int barrier() { return 2 + warp_index() / 4; }
  static GW_DEVICE void sync() { ptx::sync_threads(barrier(), size); }
};

// A block's first Threads threads.
template <int Threads>
struct Block {
  static constexpr int size = Threads;
  static GW_DEVICE int rank() { return ptx::thread_index(); }
  static GW_DEVICE bool leads() { return warp_index() == 0 && ptx::elect(); }
  static GW_DEVICE void sync() { ptx::sync_threads(1, size); }
};

}  // namespace gw
