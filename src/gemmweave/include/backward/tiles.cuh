// The values that a backward kernel keeps in shared memory. Each is a tile of 16-bit elements, which wgmma reads along
// its rows for a layer's matmul and down its columns for a weight's gradient. So one copy serves both.
#pragma once

#include <pipeline/copy.cuh>
#include <pipeline/ring.cuh>
#include <pipeline/source.cuh>
#include <tile/fragment.cuh>

namespace gw {

// One warpgroup's way through its tiles of 64 rows, which are numbered through all batches.
// They run from the last row to the first, since the kernel before has left its last rows in L2, and the next starts
// with the first.
struct RowWalk {
  static constexpr int batch = 0;  // whose weights and tables it needs: all share them
  Size size;
  u32 tiles_per_batch, tile, step, end;
  int first_col;  // of this block's slice of the hidden layer
  int part;       // this warpgroup's number among those that have the same slice
  // These are kept, since every level would wait for them between its matmul and its epilogue.
  int warp;           // in its warpgroup
  int barrier;        // the warpgroup's
  u32 region;         // of shared memory, likewise
  Patch<16, 0> rows;  // this warp's of the present tile

  GW_DEVICE Window window(u32 of_tile, int col, int cols) const {
    const u32 place = end - 1 - of_tile, b = size.batches == 1 ? 0 : place / tiles_per_batch;
    return {int(b), int(place - b * tiles_per_batch) * 64, col, size.rows, cols};
  }

  // Whether there is another tile.
  GW_DEVICE bool begin_tile() {
    const Window at = window(tile, 0, 0);
    rows = {at.batch, at.row + 16 * warp, 0, at.rows, 0};
    return tile < end;
  }

  // After it, wgmma sees the tiles that were written, and TMA cannot overtake the reads of any.
  GW_DEVICE void meet() const {
    ptx::fence_async_proxy();
    ptx::sync_threads(barrier, Warpgroup::size);
  }
};

// Each warpgroup has a region of its own, of Plan::warpgroup_bytes.
template <class Plan>
GW_DEVICE u32 own_region() {
  return ptx::shared_base() + Plan::warpgroups_offset + warp_index() / 4 * Plan::warpgroup_bytes;
}

// A weight, or with Plan::sliced the rows of it that make this block's slice.
template <class Plan>
class SharedWeight : public Source {
  using Team = Block<32 * Plan::warps>;
  using Whole = Slot<typename Plan::Tile, typename Plan::Copy, Team>;

 public:
  GW_DEVICE explicit SharedWeight(const typename Whole::Source& from) : from_(from) {}

  GW_DEVICE void prepare() {
    if (Team::leads()) slot_.prepare(from_);
  }

  GW_DEVICE void start(const RowWalk& walk) {
    slot_.start(from_, {0, Plan::sliced ? walk.first_col : 0, 0, Plan::height, Plan::width});
  }

  GW_DEVICE void publish() { slot_.wait(0); }
  GW_DEVICE auto tile() const { return slot_.wait(0, /*again=*/true); }

 private:
  const typename Whole::Source& from_;
  const Whole slot_ = {ptx::shared_base() + Plan::offset, ptx::shared_base() + Plan::barriers};
};

// An array's rows, loaded Plan::stages tiles ahead.
template <class Plan>
class InputRows : public Source {
  using Tile = typename Plan::Tile;
  using Stage = Slot<Tile, typename Plan::Copy, Warpgroup>;

 public:
  GW_DEVICE explicit InputRows(const typename Stage::Source& from) : from_(from) {}

  GW_DEVICE void prepare() {
    if (!Warpgroup::leads()) return;
    for (int index = 0; index < Plan::stages; ++index) stage(index).prepare(from_);
  }

  GW_DEVICE void start(const RowWalk& walk) {
#pragma unroll 1
    for (int index = 0; index < Plan::stages; ++index) load(walk, index, walk.tile + index * walk.step);
  }

  GW_DEVICE Ready<Tile> read() const { return stage(next_.index).wait(next_.phase); }

  GW_DEVICE void advance() { next_.advance(); }

  // Called once all four warps have finished with the tile before.
  GW_DEVICE void refill(const RowWalk& walk) const {
    const int before = (next_.index ? next_.index : Plan::stages) - 1;
    if (walk.tile >= walk.step) load(walk, before, walk.tile + (Plan::stages - 1) * walk.step);
  }

 private:
  GW_DEVICE Stage stage(int index) const { return {address_ + index * Tile::bytes, barriers_ + 8 * index}; }

  GW_DEVICE void load(const RowWalk& walk, int index, u32 tile) const {
    if (tile < walk.end) stage(index).start(from_, walk.window(tile, Plan::sliced ? walk.first_col : 0, Plan::width));
  }

  const typename Stage::Source& from_;
  const u32 address_ = own_region<Plan>() + Plan::offset;
  const u32 barriers_ = ptx::shared_base() + Plan::barriers + 8 * Plan::stages * (warp_index() / 4);
  Cursor<Plan::stages> next_;
};

// A value that an epilogue makes, rounded. The next layer may take it from registers, and all others from its tile.
template <class Plan>
class Held {
  using Tile = typename Plan::Tile;

 public:
  Fragment<typename Tile::Element, 16, Plan::width, Plan::relu> fragment;

  GW_DEVICE explicit Held(const RowWalk& walk) : address_(walk.region + Plan::offset), warp_(walk.warp) {}

  template <int Cols>
  GW_DEVICE void write(Patch<16, Cols> patch, const Values<16, Cols>& values) {
    fragment.write_from(patch.first, patch, values);
    if constexpr (!Plan::has_tile) return;
    // A row past the end of M holds what the biases make of zeros, and must add nothing to a sum.
    if (Plan::is_summed && patch.row + 16 > patch.rows) {
#pragma unroll
      for (int r = patch.first / 4; r < (patch.first + Cols) / 4; ++r) {
        if (patch.row_of(0, 2 * r) >= patch.rows) fragment.at[0][r] = 0;
      }
    }
    const u32 own_rows = address_ + Tile::unswizzled(16 * warp_, 0);
    const int end = patch.first + Cols < Plan::width ? patch.first + Cols : Tile::cols;  // its padding is zeros
#pragma unroll
    for (int col = patch.first; col < end; col += 16) {
      u32 pairs[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) pairs[r] = col < Plan::width ? fragment.at[0][col / 4 + r] : 0;
      ptx::store_matrices<false>(own_rows + Tile::matrices(0, col), pairs);
    }
  }

  // The warps must have met since they wrote it.
  GW_DEVICE Ready<Tile> tile() const { return Landed(address_).tile<Tile>(); }

 private:
  const u32 address_;
  const int warp_;
};

// An output that is a whole tile. The tile must stay as it is until the store has settled.
struct TileStore {
  const TensorMap& to;

  template <class Tile>
  GW_DEVICE void start(const RowWalk& walk, Ready<Tile> tile) const {
    if (!Warpgroup::leads()) return;
#pragma unroll
    for (int col = 0; col < Tile::cols; col += Tile::panel) {
      const u32 panel = tile.address() + Tile::unswizzled(0, col);
      ptx::tma_store(panel, to, walk.first_col + col, walk.rows.row, walk.rows.batch);
    }
    ptx::tma_store_commit();
  }

  GW_DEVICE void settle() const {
    if (Warpgroup::leads()) ptx::tma_store_wait<0>();
  }
};

// A tile as an epilogue's operand.
template <class Tile, int Cols>
GW_DEVICE Values<16, Cols> read_patch(const RowWalk& walk, Ready<Tile> tile, Patch<16, Cols> patch) {
  using Rounded = Fragment<typename Tile::Element, 16, Cols>;
  return Rounded::load(tile.from(16 * walk.warp, patch.first)).read(Patch<16, Cols>{});
}

// The same, where the epilogue only asks whether an element is 0.
template <class Tile, int Cols>
GW_DEVICE Values<16, Cols> read_condition(const RowWalk& walk, Ready<Tile> tile, Patch<16, Cols> patch) {
  const auto pairs = Fragment<typename Tile::Element, 16, Cols>::load(tile.from(16 * walk.warp, patch.first));
  Values<16, Cols> flags;
#pragma unroll
  for (int r = 0; r < Cols / 4; ++r) ptx::are_nonzero(pairs.at[0][r], flags.at[0][2 * r], flags.at[0][2 * r + 1]);
  return flags;
}

}  // namespace gw
