// The gemm kernel: x times one weight, or times several that share it, and an epilogue on their sums.
#pragma once

#include <bits.cuh>
#include <gemm/multistage.cuh>
#include <gemm/tiles.cuh>
#include <gemm/tma_ring.cuh>
#include <reductions.cuh>
#include <store.cuh>

namespace gw {

// `gemm<Plan>(size, k, scratch, feeds...)(body)` calls body(tiles) in every warp that multiplies.
template <class Plan, class... Feeds>
GW_DEVICE auto gemm(Size size, int k, u8* scratch, const Feeds&... feeds) {
  return [size, k, scratch, &feeds...](auto body) GW_INLINE {
    const Order<Plan> order(size, k);
    const auto consume = [&](auto& ring) {
      ptx::wait_for_earlier_kernels();
      ptx::let_next_kernel_start();
      Tiles tiles(order, ring, scratch);
      body(tiles);
    };

    if constexpr (Plan::multistage) {
      Multistage<Plan, Feeds...> ring(feeds...);
      consume(ring);
    } else {
      // A further warpgroup produces. It needs few registers, and gives the others the rest.
      constexpr bool regrouped = Plan::consumer_registers > 0;
      TmaRing<Plan>::prepare(feeds...);
      if (warp_index() >= Plan::warps) {
        if constexpr (regrouped) ptx::shrink_registers<Plan::producer_registers>();
        if (warp_index() == Plan::warps && Warp::leads()) {
          ptx::wait_for_earlier_kernels();
          TmaRing<Plan>::produce(order, feeds...);
        }
      } else {
        if constexpr (regrouped) ptx::grow_registers<Plan::consumer_registers>();
        TmaRing<Plan> ring;
        consume(ring);
      }
    }
  };
}

}  // namespace gw
