// Split-K. Each warp leaves its partial sums in scratch memory, and the last one to finish a part of a tile
// adds them all up, always in the same order. Nobody waits, so the blocks need not run at the same time.
#pragma once

#include <gemm/order.cuh>
#include <tally.cuh>

namespace gw {

template <class Plan, class Sums>
class SplitSums {
  using Four = Vector<float, 4>;
  static constexpr int fours = Sums::strips * Sums::count / 4;  // a lane's
  static constexpr i64 warp_bytes = 128 + Plan::splits * fours * 32 * sizeof(Four);
  static_assert(Plan::split_warp_bytes == warp_bytes);

 public:
  // `warp` counts the warps that share the tile, of which there are `warps`.
  GW_DEVICE SplitSums(u8* scratch, const Unit& unit, int warp, int warps)
      : mine_(scratch + (i64(unit.tile) * warps + warp) * warp_bytes), split_(unit.split), arrivals_((u64*)mine_) {}

  // Whether `sums` now holds the total.
  GW_DEVICE bool gather(Sums& sums) const {
#pragma unroll
    for (int f = 0; f < fours; ++f) {
      const float* v = four_of(sums, f);
      ptx::store_global(place(split_, f), Four{v[0], v[1], v[2], v[3]});
    }
    if (!arrivals_.is_last_of(Plan::splits)) return false;
    sums = {};
#pragma unroll(fours < 16 ? 16 / fours : 1)
    for (int split = 0; split < Plan::splits; ++split) {
#pragma unroll
      for (int f = 0; f < fours; ++f) {
        const Four part = ptx::load_published(place(split, f));
#pragma unroll
        for (int e = 0; e < 4; ++e) four_of(sums, f)[e] += part.at[e];
      }
    }
    return true;
  }

 private:
  static GW_DEVICE float* four_of(Sums& sums, int f) { return &sums.at[4 * f / Sums::count][4 * f % Sums::count]; }
  GW_DEVICE Four* place(int split, int f) const { return (Four*)(mine_ + 128) + (split * fours + f) * 32 + lane(); }

  u8* const mine_;
  const int split_;
  const Tally<8> arrivals_;
};

}  // namespace gw
