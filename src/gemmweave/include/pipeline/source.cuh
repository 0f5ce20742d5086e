// Something that a persistent kernel keeps in shared memory: input rows, a weight or a per-column operand.
#pragma once

#include <team.cuh>

namespace gw {

// These are the moments at which the kernel calls on it, in their order. A source overrides what it needs.
struct Source {
  GW_DEVICE void prepare() {}  // before the block first meets; global memory is not yet safe to read
  template <class Walk>
  GW_DEVICE void start(const Walk&) {}  // a run of tiles begins: start loading
  GW_DEVICE void publish() {}           // all loads have been started, so their latencies overlap
  GW_DEVICE void finish() {}            // the run is over
};

}  // namespace gw
