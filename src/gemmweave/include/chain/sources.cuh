// What a chain keeps in shared memory: its input rows, its weights and its per-column operands.
#pragma once

#include <chain/walk.cuh>
#include <copy.cuh>

namespace gw {

// The moments at which the kernel calls on each source, in their order. A source overrides what it needs.
struct Source {
  GW_DEVICE void prepare() {}  // before the block first meets; global memory is not yet safe to read
  template <class Plan>
  GW_DEVICE void start(const Walk<Plan>&) {}  // a run begins: start loading
  GW_DEVICE void publish() {}                 // all loads have been started, so their latencies overlap
  GW_DEVICE void finish() {}                  // the run is over
};

// An input's rows, loaded Plan::stages tiles ahead. Each warp has a ring of its own and refills it itself,
// so there is no producer, and no barrier between warps.
template <class Plan>
class RowStream : public Source {
  using Tile = typename Plan::Tile;
  using Stage = Slot<Tile, typename Plan::Copy, Warp>;
  static_assert(Plan::offset % Tile::alignment == 0);

 public:
  GW_DEVICE explicit RowStream(const typename Stage::Source& from) : from_(from), first_(warp_index() * Plan::stages) {}

  GW_DEVICE void prepare() {
    if (!Warp::leads()) return;
#pragma unroll
    for (int s = 0; s < Plan::stages; ++s) stage(s).prepare(from_);
  }

  template <class Chain>
  GW_DEVICE void start(const Walk<Chain>& walk) {
#pragma unroll 1
    for (int ahead = 0; ahead < Plan::stages; ++ahead) fill((next_ + ahead) % Plan::stages, walk, ahead);
  }

  GW_DEVICE auto read() const {
    return Fragment<typename Tile::Element, Tile::rows, Plan::width>::load(stage(next_).wait(phase_));
  }

  // Called once a layer has used what `read` returned. That proves the rows have left shared memory, so
  // they can be overwritten without a fence.
  template <class Chain>
  GW_DEVICE void refill(const Walk<Chain>& walk) {
    Warp::sync();
    fill(next_, walk, Plan::stages);
    if (++next_ == Plan::stages) next_ = 0, phase_ ^= 1;
  }

 private:
  GW_DEVICE Stage stage(int s) const {
    const u32 base = ptx::shared_base(), index = first_ + s;
    return {base + Plan::offset + index * Tile::bytes, base + Plan::barriers + index * 8};
  }

  template <class Chain>
  GW_DEVICE void fill(int s, const Walk<Chain>& walk, int ahead) const {
    if (!walk.has(ahead)) return;
    const auto at = walk.rows(ahead);
    stage(s).start(from_, {at.batch, at.row, 0, at.rows, Plan::width});
  }

  const typename Stage::Source& from_;
  const int first_;
  int next_ = 0, phase_ = 0;
};

// A weight source that holds the whole weight. Each has its own barrier, so the first layer starts while
// later weights are still on their way.
template <class Plan>
class ResidentWeight : public Source {
  using Tile = typename Plan::Tile;
  using Team = Block<Plan::threads>;
  using Whole = Slot<Tile, typename Plan::Copy, Team>;
  static_assert(Plan::offset % Tile::alignment == 0);

 public:
  GW_DEVICE explicit ResidentWeight(const typename Whole::Source& from)
      : from_(from), slot_(ptx::shared_base() + Plan::offset, ptx::shared_base() + Plan::barriers) {}

  GW_DEVICE void prepare() {
    if (Team::leads()) slot_.prepare(from_);
  }

  template <class Chain>
  GW_DEVICE void start(const Walk<Chain>& walk) {
    if (!Plan::per_batch && walk.run > 0) return;
    phase_ = Plan::per_batch ? walk.run & 1 : 0;
    slot_.start(from_, {Plan::per_batch ? walk.batch : 0, 0, 0, Plan::height, Plan::width});
  }

  // Warps that had no tile wait too: none may leave while its share of the copy is in flight.
  GW_DEVICE void finish() { slot_.wait(phase_); }

  // The weight from row n and column k on. A layer asks for (0, 0) first.
  GW_DEVICE Ready<Tile> block(int n, int k) const { return slot_.wait(phase_, n > 0 || k > 0).from(n, k); }

 private:
  const typename Whole::Source& from_;
  const Whole slot_;
  int phase_ = 0;
};

// A per-column operand, such as a bias. It is widened once, and ordered so that a lane gets its four
// values of 16 columns with one load.
template <class Plan>
class ColumnTable : public Source {
  static constexpr int rounds = (Plan::padded + Plan::threads - 1) / Plan::threads;
  using T = typename Plan::Element;

 public:
  GW_DEVICE explicit ColumnTable(const Tensor<T>& from) : from_(from) {}

  template <class Chain>
  GW_DEVICE void start(const Walk<Chain>& walk) {
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      const int col = round * Plan::threads + ptx::thread_index();
      const T* source = from_.data + walk.batch * from_.batch_stride + col * from_.col_stride;
      loaded_[round] = col < Plan::width ? ptx::load_global(source) : T{};
    }
  }

  GW_DEVICE void publish() {
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      const u32 col = round * Plan::threads + ptx::thread_index();
      const u32 place = col / 16 * 16 + col % 8 / 2 * 4 + col % 16 / 8 * 2 + col % 2;
      if (col < Plan::padded) ptx::store_shared(address() + 4 * place, ptx::widen(loaded_[round]));
    }
    ptx::sync_block();
  }

  template <int Rows, int Cols>
  GW_DEVICE Values<Rows, Cols> read(Patch<Rows, Cols> patch) const {
    Vector<float, 4> groups[Cols / 16];
#pragma unroll
    for (int g = 0; g < Cols / 16; ++g) {
      groups[g] = ptx::load_shared<Vector<float, 4>>(address() + 16 * (lane() & 3) + 4 * (patch.col + 16 * g));
    }
    return Values<Rows, Cols>::from([&](int, int i) { return groups[i / 8].at[i % 8 / 4 * 2 + i % 2]; });
  }

 private:
  static GW_DEVICE u32 address() { return ptx::shared_base() + Plan::offset; }

  const Tensor<T>& from_;
  T loaded_[rounds];
};

}  // namespace gw
