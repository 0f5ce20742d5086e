// The ring for every GPU and every kind of copy: the threads that multiply also load, some stages ahead.
#pragma once

#include <gemm/stage.cuh>
#include <multiply.cuh>

namespace gw {

template <class Plan, class... Feeds>
class Multistage : Feeds... {
  using Team = Block<32 * Plan::warps>;
  static constexpr int ahead = Plan::stages - 1, groups = (Feeds::Copy::groups + ...);

 public:
  static constexpr int teams = 1, in_flight = 0;

  GW_DEVICE Multistage(const Order<Plan>& order, const Feeds&... feeds) : Feeds(feeds)..., order_(order) {
    if (Team::leads()) {
      for (int stage = 0; stage < Plan::stages; ++stage) {
        (Feeds::Copy::template prepare<Team>(barrier<Feeds>(stage), feeds.from), ...);
      }
      ptx::fence_async_proxy();
    }
  }

  GW_DEVICE void begin(const Order<Plan>&, u32, const Unit& unit) {
    Team::sync();  // the barriers exist, and the last unit's stages are free
    unit_ = unit;
    loaded_ = 0;
#pragma unroll 1
    for (int stage = 0; stage < ahead; ++stage) load_next();
  }

  GW_DEVICE auto acquire() {
    (Feeds::Copy::template wait_stage<(ahead - 1) * groups>(barrier<Feeds>(next_.index), next_.phase), ...);
    if constexpr (same<typename Plan::Mma, Wgmma>) ptx::fence_async_proxy();
    Team::sync();  // everyone's part has landed, and everyone has left the stage before
    if (!loads_last_) load_next();
    const auto tiles = next_.tiles();
    next_.advance();
    return tiles;
  }

  GW_DEVICE void release() {
    if (loads_last_) load_next();
  }

  GW_DEVICE void end(u32) {}

 private:
  template <class Feed>
  static GW_DEVICE u32 barrier(int stage) {
    return ptx::shared_base() + Plan::barriers + 8 * (Feed::index * Plan::stages + stage);
  }

  // A stage is closed even past the end of K, so that the number of pending groups stays the same.
  GW_DEVICE void load_next() {
    if (loaded_ < unit_.blocks) {
      (Feeds::Copy::template issue<typename Feeds::Tile, Team>(free_.address() + Feeds::offset,
                                                               barrier<Feeds>(free_.index), Feeds::from,
                                                               Feeds::window(order_, unit_, loaded_)),
       ...);
      free_.advance();
      ++loaded_;
    }
    (Feeds::Copy::close_stage(), ...);
  }

  const Order<Plan>& order_;
  // Every other warpgroup loads after it multiplies, so the tensor cores have work while either is loading.
  // That takes a stage to spare.
  const bool loads_last_ = ahead > 1 && (Plan::warps == 4 || warp_index() / 4 % 2 == 0);
  Unit unit_ = {};
  Stage<Plan> next_, free_;
  int loaded_ = 0;
};

}  // namespace gw
