// Warp specialisation. A block's first Plan::warps warps are consumers, which multiply. A further warpgroup may
// follow to do the loading: Plan::Producers says whether Nobody loads, one Thread of it, one Warp, or the whole
// Warpgroup. It needs few registers, so with setmaxnreg it may give the rest to the consumers.
#pragma once

#include <team.cuh>

namespace gw {

template <class Plan>
constexpr bool has_producers = Plan::Producers::size > 0;

// The one thread of the further warpgroup that prepares the ring.
template <class Plan>
GW_DEVICE bool leads_producers(int warp) {
  return warp == Plan::warps && Warp::leads();
}

// Calls produce() or consume(), whichever is this thread's role, once the kernel before has finished.
template <class Plan, class Produce, class Consume>
GW_DEVICE void split_roles(int warp, Produce produce, Consume consume) {
  if constexpr (has_producers<Plan>) {
    constexpr bool trades_registers = Plan::consumer_registers > 0;
    if (warp >= Plan::warps) {
      if constexpr (trades_registers) ptx::shrink_registers<Plan::producer_registers>();
      if (Plan::Producers::size == 1 && !leads_producers<Plan>(warp)) return;
      if (Plan::Producers::size == 32 && warp > Plan::warps) return;
      ptx::wait_for_earlier_kernels();
      return produce();
    }
    if constexpr (trades_registers) ptx::grow_registers<Plan::consumer_registers>();
  }
  ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();
  consume();
}

}  // namespace gw
