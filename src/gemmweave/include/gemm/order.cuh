// The order in which blocks take a GEMM's tiles.
//
// Here "rows" and "cols" are those of the tensor cores' sums: M and N, or N and M if Plan::swap.
#pragma once

#include <fragment.cuh>

namespace gw {

// A tile of the result, over a range of K.
struct Unit {
  int batch, row, col;
  int first_block, blocks;  // of K
  u32 tile;                 // numbered through the whole problem
  int split;
};

// The producer and the consumers each walk this same sequence.
template <class Plan>
class Order {
  static constexpr u32 cluster = Plan::cluster_rows * Plan::cluster_cols;
  static constexpr u32 height = Plan::cluster_rows * Plan::tile_rows, width = Plan::cluster_cols * Plan::tile_cols;

 public:
  const int rows, cols, k;

  GW_DEVICE Order(Size size, int depth)
      : rows(Plan::swap ? Plan::n : size.rows),
        cols(Plan::swap ? size.rows : Plan::n),
        k(depth),
        down_((rows + height - 1) / height),
        across_((cols + width - 1) / width),
        count_(down_ * across_ * size.batches * Plan::splits) {}

  // This block's place in its cluster. Ranks run down first.
  static GW_DEVICE int rank_down() { return u32(ptx::block_index()) % Plan::cluster_rows; }
  static GW_DEVICE int rank_across() { return u32(ptx::block_index()) % cluster / Plan::cluster_rows; }

  GW_DEVICE bool has(u32 turn) const { return index(turn) < count_; }

  // Tiles go down a band of Plan::band rows of clusters before they go across, so that the blocks that run
  // together share both operands in L2.
  GW_DEVICE Unit unit(u32 turn) const {
    const u32 split = index(turn) % Plan::splits, numbered = index(turn) / Plan::splits;
    const u32 batch = numbered / (down_ * across_), in_batch = numbered % (down_ * across_);
    const u32 top = in_batch / (Plan::band * across_) * Plan::band, in_band = in_batch - top * across_;
    const u32 band = down_ - top < Plan::band ? down_ - top : Plan::band;
    const u32 blocks = k > 0 ? u32(k - 1) / Plan::Left::cols + 1 : 1;
    const int first = split * blocks / Plan::splits, end = (split + 1) * blocks / Plan::splits;
    return {int(batch),
            int((top + in_band % band) * height + rank_down() * Plan::tile_rows),
            int(in_band / band * width + rank_across() * Plan::tile_cols),
            first,
            end - first,
            numbered * cluster + ptx::block_index() % cluster,
            int(split)};
  }

 private:
  static GW_DEVICE u32 index(u32 turn) { return ptx::block_index() / cluster + turn * (ptx::block_count() / cluster); }

  const u32 down_, across_, count_;
};

}  // namespace gw
