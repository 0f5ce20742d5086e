// The places that a chain's weights can come from. Each has:
//
//   depth                  the most columns of K that it hands out at a time
//   with(walk, n, k, use)  calls `use` on the weight from row n and column k on, to start multiplying it
#pragma once

#include <chain/walk.cuh>
#include <mma/tf32.cuh>

namespace gw {

// All of it stays in shared memory. Each has its own barrier, so the first layer starts while later weights
// are still on their way.
template <class Plan>
class ResidentWeight : public Source {
  using Tile = typename Plan::Tile;
  using Team = Block<32 * Plan::warps>;
  using Whole = Slot<Tile, typename Plan::Copy, Team>;
  static_assert(Plan::offset % Tile::alignment == 0);

 public:
  static constexpr int depth = Tile::cols;
  static constexpr bool commits = false;

  GW_DEVICE explicit ResidentWeight(const typename Whole::Source& from) : from_(from) {}

  GW_DEVICE void prepare() {
    if (Team::leads()) slot_.prepare(from_);
  }

  template <class Chain>
  GW_DEVICE void start(const Walk<Chain>& walk) {
    is_new_ = Plan::per_batch || walk.run == 0;
    if (!is_new_) return;
    phase_ = Plan::per_batch ? walk.run & 1 : 0;
    slot_.start(from_, {Plan::per_batch ? walk.batch : 0, 0, 0, Plan::height, Plan::width});
  }

  // For wgmma's split products, a second tile follows with the residuals.
  GW_DEVICE void publish() {
    if constexpr (same<typename Tile::Element, float> && same<typename Plan::Mma, Wgmma>) {
      if (!is_new_) return;
      const u32 first = slot_.wait(phase_).address();
#pragma unroll 4
      for (u32 byte = 16 * Team::rank(); byte < Tile::bytes; byte += 16 * Team::size) {
        auto words = ptx::load_shared<Vector<u32, 4>>(first + byte);
        for (u32& word : words.at) word = residual_of(word);
        ptx::store_shared(first + Tile::bytes + byte, words);
      }
      ptx::fence_async_proxy();
      Team::sync();
    }
  }

  // Warps that had no tile wait too: none may leave while its share of the copy is in flight.
  GW_DEVICE void finish() { slot_.wait(phase_); }

  // A layer asks for (0, 0) first.
  template <class Chain, class Use>
  GW_DEVICE void with(const Walk<Chain>& walk, int n, int k, Use use) const {
    walk.ring.take_turn();
    use(slot_.wait(phase_, n > 0 || k > 0).from(n, k));
  }

 private:
  const typename Whole::Source& from_;
  const Whole slot_ = {ptx::shared_base() + Plan::offset, ptx::shared_base() + Plan::barriers};
  int phase_ = 0;
  bool is_new_ = false;
};

// It comes through the ring again for every tile of rows. `width` is given where K is a run-time value.
template <class Plan>
class StreamedWeight : public Source {
  using Tile = typename Plan::Tile;
  using Copy = typename Plan::Copy;
  using From = typename Copy::template Source<typename Tile::Element>;

 public:
  static constexpr int depth = Tile::cols;
  static constexpr bool commits = true;  // each block's multiplying is a group of its own

  GW_DEVICE explicit StreamedWeight(const From& from, int width = Plan::width) : from_(from), width_(width) {}

  template <class Chain, class Use>
  GW_DEVICE void with(const Walk<Chain>& walk, int, int, Use use) const {
    walk.ring.template consume<Tile, Copy>(use);
  }

  // These two are for the producers.
  template <class Chain>
  GW_DEVICE void load(const Walk<Chain>& walk, int n, int k) const {
    walk.ring.template load<Tile, Copy>(from_, {walk.rows().batch, n, k, Plan::height, width_});
  }

  template <class Chain>
  GW_DEVICE void load_slice(const Walk<Chain>& walk, int n) const {
#pragma unroll 1
    for (int k = 0; k == 0 || k < width_; k += depth) load(walk, n, k);
  }

 private:
  const From& from_;
  const int width_;
};

}  // namespace gw
