// The chain kernel: layers back to back, with the activations between them in registers.
//
// Blocks are persistent. Each warpgroup takes its rows through every layer, so while one is in an epilogue,
// another keeps the tensor cores busy.
#pragma once

#include <chain/inputs.cuh>
#include <chain/layer.cuh>
#include <chain/weights.cuh>
#include <epilogue/angles.cuh>
#include <epilogue/bits.cuh>
#include <epilogue/operand.cuh>
#include <epilogue/reductions.cuh>
#include <epilogue/statistics.cuh>
#include <epilogue/store.cuh>
#include <epilogue/table.cuh>
#include <pipeline/roles.cuh>

namespace gw {

// `chain<Plan>(size, sources...)(body, [feed])` calls body(tiles) in every warp that multiplies, and there
// tiles(layers) calls layers(walk) on each of the warp's tiles. Where weights stream, the producers call feed(walk).
template <class Plan, class... Sources>
GW_DEVICE auto chain(Size size, Sources&... sources) {
  // Named here, because NVRTC 12.6 loses a parameter pack inside a generic lambda's own lambdas.
  const auto start = [&](Walk<Plan> walk) GW_INLINE {
    (sources.start(walk), ...);
    (sources.publish(), ...);
  };
  const auto finish = [&]() GW_INLINE { (sources.finish(), ...); };
  return [size, start, finish, &sources...](auto body, auto... feed) GW_INLINE {
    const int warp = warp_index();
    WeightRing<Plan> ring;
    if (!has_producers<Plan> || warp < Plan::warps) (sources.prepare(), ...);
    if constexpr (has_producers<Plan>) {
      if (leads_producers<Plan>(warp)) ring.prepare();
    }
    ptx::fence_async_proxy();  // TMA must see the barriers
    sync_cluster<Plan::cluster>();

    const auto load_weights = [&](const Walk<Plan>& walk) GW_INLINE { (feed(walk), ...); };
    const auto produce = [&]() GW_INLINE {
      for_each_run(size, 0, ring, [&](Walk<Plan> walk) GW_INLINE {
#pragma unroll 1
        for (; walk.tile < walk.end; walk.tile += walk.step) load_weights(walk);
      });
      ring.drain();
    };
    const auto for_each_tile = [&](auto layers) GW_INLINE {
      for_each_run(size, warp, ring, [&](Walk<Plan> walk) GW_INLINE {
        if (walk.run > 0) {  // everyone must have finished with the weights that will be replaced
          if constexpr (same<typename Plan::Mma, MmaSync>) ptx::fence_async_proxy();  // TMA could overtake ldmatrix
          Block<32 * Plan::warps>::sync();
        }
        start(walk);
#pragma unroll 1
        for (; walk.tile < walk.end; walk.tile += walk.step) layers(walk);
        finish();
      });
    };
    split_roles<Plan>(warp, produce, [&]() GW_INLINE { body(for_each_tile); });
  };
}

}  // namespace gw
