// How a chain uses the ring: each stage holds a block of one weight, in the order in which the layers multiply.
// A chain whose weights are all resident has no ring, and this does nothing.
#pragma once

#include <mma/multiply.cuh>
#include <pipeline/copy.cuh>
#include <pipeline/ring.cuh>

namespace gw {

template <class Plan>
class WeightRing {
  using Stages = Ring<Plan>;
  // At a stage's release, for each warp. After a wgmma one lane speaks for all, to each block of the cluster. After
  // ldmatrix every lane speaks for itself: ptxas drops a warp's barrier, and racecheck would then see a race.
  static constexpr bool by_lane = same<typename Plan::Mma, MmaSync>;
  static constexpr int arrivals = by_lane ? 32 : Plan::cluster;

 public:
  static GW_DEVICE void prepare() { Stages::prepare(Plan::warps * arrivals, Plan::stagger ? Plan::warpgroups : 0); }

  // The producers' side.
  template <class Tile, class Copy, class Source>
  GW_DEVICE void load(const Source& from, Window at) {
    static_assert(Tile::bytes <= Plan::stage_bytes && (Plan::ring | Plan::stage_bytes) % Tile::alignment == 0);
    using Reader = typename Copy::template Reader<Tile, typename Plan::Producers>;
    Stages::produce(next_, [&](u32 stage, u32 barrier) {
      if constexpr (Plan::cluster > 1) {
        ptx::barrier_arrive_expecting(barrier, Tile::bytes);
        const int rank = u32(ptx::block_index()) % Plan::cluster;
        Copy::template load_share<Tile, Plan::cluster>(stage, barrier, from, at, rank, (1 << Plan::cluster) - 1);
      } else {
        Reader(from, at).issue(stage, barrier);
        Reader::hand_over(barrier);
      }
    });
  }

  GW_DEVICE void drain() {
    if constexpr (Plan::ring_stages > 0) Stages::drain(next_);
  }

  // The consumers' side. `use` gets the next block, and starts multiplying it.
  template <class Tile, class Copy, class Use>
  GW_DEVICE void consume(Use use) {
    take_turn();
    use(Stages::template acquire<Copy>(next_).template tile<Tile>());
    Plan::Mma::commit();
    Plan::Mma::template wait<1>();  // the tensor cores still have this block to work on
    release();
    held_ = Stages::ticket(next_);
    next_.advance();
    if constexpr (by_lane) release();
  }

  // Frees the block that was consumed last. Its multiplying must have been waited for.
  GW_DEVICE void release() {
    if constexpr (Plan::ring_stages > 0) {
      if (by_lane && held_) ptx::fence_async_proxy();  // or TMA could refill the stage while ldmatrix still reads it
      if (held_ && lane() < arrivals) Stages::release(held_);
      held_ = 0;
    }
  }

  // With Plan::stagger, a warpgroup's turn lasts from the end of one epilogue to the next one's wait.
  GW_DEVICE void take_turn() {
    if constexpr (Plan::stagger) {
      if (!in_turn_) Stages::await_turn(group_, turn_phase_ ^= 1);
      in_turn_ = true;
    }
  }

  GW_DEVICE void pass_turn() {
    if constexpr (Plan::stagger) {
      Stages::pass_turn_to(group_ + 1 == Plan::warpgroups ? 0 : group_ + 1);
      in_turn_ = false;
    }
  }

 private:
  // The compiler cannot tell that this starts at 0. If it could, and a tile took whole turns of the ring, it would keep
  // each stage's descriptors in registers from one layer to the next.
  typename Stages::Place next_ = {warp_index() >> 8};
  u32 held_ = 0;  // the ticket of a stage that a wgmma may still be reading
  const int group_ = warp_index() / 4;
  int turn_phase_ = group_ != 0;  // the first warpgroup's first wait passes at once
  bool in_turn_ = false;
};

}  // namespace gw
