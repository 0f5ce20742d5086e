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
