// Hopper's ring: one thread loads by TMA, ahead of the warpgroups that multiply, and on across tiles.
//
// Cooperative warpgroups share each tile. In ping-pong two take alternate tiles and alternate at the tensor
// cores, so that one's epilogue is hidden by the other's mainloop.
#pragma once

#include <gemm/stage.cuh>

namespace gw {

template <class Plan>
class TmaRing {
  static constexpr int cluster = Plan::cluster_rows * Plan::cluster_cols;
  static constexpr int readers = Plan::pingpong ? 4 : Plan::warps;

 public:
  static constexpr int teams = Plan::pingpong ? 2 : 1;
  static constexpr int in_flight = 1;  // groups of wgmmas that may still read a stage when the next is issued

  // Called by the whole block.
  template <class... Feeds>
  static GW_DEVICE void prepare(const Feeds&... feeds) {
    if (warp_index() == Plan::warps && Warp::leads()) {
      (ptx::tma_prefetch_map(feeds.from), ...);
      for (int stage = 0; stage < Plan::stages; ++stage) {
        ptx::barrier_init(full(stage), 1);
        ptx::barrier_init(empty(stage), readers * cluster);  // a stage is refilled in all blocks at once
      }
      for (int team = 0; team < 2; ++team) ptx::barrier_init(turn(team), 4);
      ptx::fence_async_proxy();
    }
    sync_cluster<cluster>();
  }

  // Called by one thread.
  template <class... Feeds>
  static GW_DEVICE void produce(const Order<Plan>& order, const Feeds&... feeds) {
    Stage<Plan> stage;
    for (u32 turn = 0; order.has(turn); ++turn) {
      const Unit unit = order.unit(turn);
#pragma unroll 1
      for (int block = 0; block < unit.blocks; ++block, stage.advance()) {
        ptx::barrier_wait(empty(stage.index), stage.phase ^ 1);  // passes at once the first time round
        ptx::barrier_arrive_expecting(full(stage.index), (Feeds::Tile::bytes + ...));
        (load(feeds, stage, feeds.window(order, unit, block)), ...);
      }
    }
    // The other blocks still arrive at this one's barriers, so it must not leave before they have.
    for (int left = cluster > 1 ? Plan::stages : 0; left > 0; --left, stage.advance()) {
      ptx::barrier_wait(empty(stage.index), stage.phase ^ 1);
    }
  }

  // The consumers' side. `begin` and `end` bracket a unit's stages.
  GW_DEVICE void begin(const Order<Plan>& order, u32 number, const Unit&) {
    if constexpr (Plan::pingpong) {
      other_team_ = ~number & 1;
      if (number == 0) return;
      next_.skip(order.unit(number - 1).blocks);
      oldest_ = next_;
      ptx::barrier_wait(turn(number & 1), (number - 1) >> 1 & 1);
    }
  }

  GW_DEVICE auto acquire() {
    ptx::barrier_wait(full(next_.index), next_.phase);
    const auto tiles = next_.tiles();
    next_.advance();
    return tiles;
  }

  GW_DEVICE void refill() {}  // the producer does

  GW_DEVICE void release() {
    if constexpr (cluster > 1) {
      if (lane() < cluster) ptx::barrier_arrive_at(empty(oldest_.index), lane());
    } else {
      if (lane() == 0) ptx::barrier_arrive(empty(oldest_.index));
    }
    oldest_.advance();
  }

  GW_DEVICE void end() {
    if (Plan::pingpong && lane() == 0) ptx::barrier_arrive(turn(other_team_));
  }

 private:
  static GW_DEVICE u32 full(int stage) { return ptx::shared_base() + Plan::barriers + 8 * stage; }
  static GW_DEVICE u32 empty(int stage) { return full(Plan::stages + stage); }
  static GW_DEVICE u32 turn(int team) { return full(2 * Plan::stages + team); }

  // The blocks of one row of a cluster share the left tile, and those of one column the right.
  template <class Feed>
  static GW_DEVICE void load(const Feed& feed, const Stage<Plan>& stage, Window at) {
    constexpr int shares = Feed::left ? Plan::cluster_cols : Plan::cluster_rows;
    constexpr u16 column = (1 << Plan::cluster_rows) - 1, row = ((1 << cluster) - 1) / column;
    const int down = Order<Plan>::rank_down(), across = Order<Plan>::rank_across();
    Feed::Copy::template load_share<typename Feed::Tile, shares>(
        stage.address() + Feed::offset, full(stage.index), feed.from, at, Feed::left ? across : down,
        Feed::left ? row << down : column << across * Plan::cluster_rows);
  }

  Stage<Plan> next_, oldest_;
  int other_team_ = 0;
};

}  // namespace gw
