// Schedules, which hand a GEMM's work to its blocks as units. Plan::Schedule is one of them. Each has:
//
//   prepare()                                     called by the whole block, before anything else
//   rows_of(unit), cols_of(unit)                  where the unit's tile is cut off
//   has(number), unit(number)                     this block's units in turn. Producers and consumers both walk them
//   complete(acc, unit, warp, warps, multiply)    calls multiply(), and says whether `acc` then holds a finished tile.
//                                                 `warp` counts among the `warps` that share the tile
//
// Here "rows" and "cols" are those of the accumulators: M and N, or N and M if Plan::swap.
#pragma once

#include <tile/fragment.cuh>

namespace gw {

// A tile of the result, over a range of K.
struct Unit {
  int batch, row, col;
  int first_k_block, k_blocks;
  int part, parts;        // its place among the units that share the tile
  u32 first_slot;         // of their partial sums
  int group, start, end;  // where M is in groups: the unit's own, and that one's rows
};

// The tiles in the order in which they are handed out. A worker is a cluster, and its tile has one for each block.
template <class Plan>
class Raster {
  static constexpr u32 cluster = Plan::cluster;
  static constexpr u32 height = Plan::cluster_rows * Plan::tile_rows, width = Plan::cluster_cols * Plan::tile_cols;

 public:
  static constexpr bool cuts_many_tiles = false;  // whether M ends in more than the last row of tiles
  static constexpr bool has_empty_units = false;  // whether a unit may have no k-blocks

  const int rows, cols, k;

  GW_DEVICE Raster(Size size, int depth)
      : rows(Plan::swap ? Plan::n : size.rows),
        cols(Plan::swap ? size.rows : Plan::n),
        k(depth),
        down_((rows + height - 1) / height),
        across_((cols + width - 1) / width),
        tiles(down_ * across_ * size.batches) {}

  static GW_DEVICE void prepare() {}
  GW_DEVICE int rows_of(const Unit&) const { return rows; }
  GW_DEVICE int cols_of(const Unit&) const { return cols; }

  // This block's place in its cluster. Ranks run down first.
  static GW_DEVICE int rank_down() { return u32(ptx::block_index()) % Plan::cluster_rows; }
  static GW_DEVICE int rank_across() { return u32(ptx::block_index()) % cluster / Plan::cluster_rows; }

 private:
  const u32 down_, across_;

 protected:
  const u32 tiles;

  static GW_DEVICE u32 worker() { return ptx::block_index() / cluster; }
  static GW_DEVICE u32 workers() { return ptx::block_count() / cluster; }
  // What this worker gets on each turn, where the workers take one item each.
  static GW_DEVICE u32 in_turn(u32 turn) { return worker() + turn * workers(); }

  GW_DEVICE u32 k_blocks() const { return k > 0 ? u32(k - 1) / Plan::Left::cols + 1 : 1; }

  // Tiles go down a raster group of Plan::raster_group rows before they go across, so that the blocks that run together
  // share both operands in L2. Each group reads all of the other operand, so a short last one joins the one before.
  GW_DEVICE Unit whole(u32 tile) const {
    constexpr u32 group = Plan::raster_group;
    const u32 batch = tile / (down_ * across_), in_batch = tile % (down_ * across_);
    const u32 last_top = down_ > group ? (down_ - group / 2 - 1) / group * group : 0;
    const u32 usual_top = in_batch / (group * across_) * group, top = usual_top < last_top ? usual_top : last_top;
    const u32 in_group = in_batch - top * across_, tall = top < last_top ? group : down_ - top;
    const int row = (top + in_group % tall) * height + rank_down() * Plan::tile_rows;
    const int col = in_group / tall * width + rank_across() * Plan::tile_cols;
    return {int(batch), row, col, /*first_k_block=*/0, int(k_blocks()), /*part=*/0, /*parts=*/1, /*first_slot=*/0};
  }

  // A warp's place in one of a worker's slots for partial sums.
  static GW_DEVICE u8* slot(u8* scratch, u32 index, int warp, int warps) {
    return scratch + ((i64(index) * cluster + ptx::block_index() % cluster) * warps + warp) * Plan::slot_bytes;
  }
};

// A unit is a whole tile.
template <class Plan>
struct DataParallel : Raster<Plan> {
  GW_DEVICE DataParallel(Size size, int depth, u8*) : Raster<Plan>(size, depth) {}

  GW_DEVICE bool has(u32 number) const { return this->in_turn(number) < this->tiles; }
  GW_DEVICE Unit unit(u32 number) const { return this->whole(this->in_turn(number)); }

  template <class Accumulators, class Multiply>
  GW_DEVICE bool complete(Accumulators&, const Unit&, int, int, Multiply multiply) const {
    multiply();
    return true;
  }
};

}  // namespace gw
