// The chain kernel: layers back to back, with the activations between them in registers.
//
// Blocks are persistent. Each warpgroup takes a tile of rows through every layer on its own, so while one
// is in an epilogue, another keeps the tensor cores busy.
#pragma once

#include <chain/layer.cuh>
#include <chain/sources.cuh>
#include <operand.cuh>
#include <store.cuh>

namespace gw {

// `chain<Plan>(size, sources...)(body)` calls body(walk) on each of this warp's tiles.
template <class Plan, class... Sources>
GW_DEVICE auto chain(Size size, Sources&... sources) {
  return [size, &sources...](auto body) {
    (sources.prepare(), ...);
    ptx::fence_async_proxy();  // TMA must see the barriers
    ptx::sync_block();
    ptx::wait_for_earlier_kernels();
    ptx::let_next_kernel_start();

    for_each_run<Plan>(size, [&](Walk<Plan> walk) {
      (sources.start(walk), ...);
      (sources.publish(), ...);
#pragma unroll 1
      for (; walk.has(); walk.tile += walk.step) body(walk);
      (sources.finish(), ...);
    });
  };
}

}  // namespace gw
