// The gemm kernel: x times one weight, or times several that share it, and an epilogue on the products.
#pragma once

#include <epilogue/angles.cuh>
#include <epilogue/bits.cuh>
#include <epilogue/quantize.cuh>
#include <epilogue/reductions.cuh>
#include <epilogue/store.cuh>
#include <gemm/block_scales.cuh>
#include <gemm/grouped.cuh>
#include <gemm/multistage.cuh>
#include <gemm/outer.cuh>
#include <gemm/specialized.cuh>
#include <gemm/split_k.cuh>
#include <gemm/stream_k.cuh>
#include <gemm/tiles.cuh>
#include <pipeline/roles.cuh>

namespace gw {

// `gemm<Plan>(size, k, memory, factors...)(body)` calls body(tiles) in every warp that multiplies. The memory is the
// schedule's: its scratch, or the groups' ends.
template <class Plan, class Memory, class... Factors>
GW_DEVICE auto gemm(Size size, int k, Memory memory, const Factors&... factors) {
  return [size, k, memory, &factors...](auto body) GW_INLINE {
    const typename Plan::Schedule schedule(size, k, memory);
    using Pipeline =
        typename Choose<has_producers<Plan>, Specialized<Plan, Factors...>, Multistage<Plan, Factors...>>::Type;
    Pipeline pipeline(factors...);
    schedule.prepare();
    const auto produce = [&]() GW_INLINE { pipeline.produce(schedule); };
    const auto consume = [&]() GW_INLINE {
      Tiles<Plan, Pipeline> tiles(schedule, pipeline);
      body(tiles);
    };
    split_roles<Plan>(warp_index(), produce, consume);
  };
}

}  // namespace gw
