// What a chain keeps in shared memory: its input rows, its weights and its per-column operands.
#pragma once

#include <chain/walk.cuh>

namespace gw {

// The moments at which the kernel calls on each source, in their order. A source overrides what it needs.
struct Source {
  GW_DEVICE void prepare() {}  // before the block first meets; global memory is not yet safe to read
  template <class Plan>
  GW_DEVICE void start(const Walk<Plan>&) {}  // a run begins: start loading
  GW_DEVICE void publish() {}                 // all loads have been started, so their latencies overlap
  GW_DEVICE void finish() {}                  // the run is over
};

}  // namespace gw
