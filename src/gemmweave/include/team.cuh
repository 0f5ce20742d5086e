// Groups of threads that do one job together.
#pragma once

#include <ptx/ptx.cuh>

namespace gw {

GW_DEVICE int lane() { return ptx::thread_index() & 31; }
GW_DEVICE int warp_index() { return ptx::uniform(ptx::thread_index() >> 5); }

GW_DEVICE float shuffle(float value, int lane) { return ptx::bits_float(ptx::shuffle(ptx::float_bits(value), lane)); }

struct Warp {
  static constexpr int size = 32;
  static GW_DEVICE int rank() { return lane(); }
  static GW_DEVICE bool leads() { return ptx::elect(); }
  static GW_DEVICE void sync() { ptx::sync_warp(); }
};

template <int Threads>
struct Block {
  static constexpr int size = Threads;
  static GW_DEVICE int rank() { return ptx::thread_index(); }
  static GW_DEVICE bool leads() { return warp_index() == 0 && ptx::elect(); }
  static GW_DEVICE void sync() { ptx::sync_block(); }
};

}  // namespace gw
