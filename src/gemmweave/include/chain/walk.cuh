// The order in which a chain's warpgroups take their tiles of rows.
//
// With resident weights each warpgroup has tiles of its own. Where weights stream, all warpgroups of a cluster
// need them at the same time, so they share one tall tile.
#pragma once

#include <chain/weight_ring.cuh>
#include <pipeline/source.cuh>

namespace gw {

// One warp's way through a run of tiles. Tiles are numbered through all batches.
template <class Plan>
struct Walk {
  WeightRing<Plan>& ring;
  Size size;
  u32 tiles_per_batch, tile, step, end;
  int first_row;  // this warp's, within a tile
  int run;        // how many runs this block has made before
  int batch;      // whose weights the run needs

  GW_DEVICE u32 ahead(int tiles) const { return tile + tiles * step; }
  GW_DEVICE Patch<Plan::warp_rows, 0> rows() const { return rows_of(tile); }

  // Asks L2 for an operand's rows, of this tile or a later one. They must be contiguous.
  template <int Width, class T>
  GW_DEVICE void prefetch(const Tensor<T>& from, int tiles = 0) const {
    constexpr int line = 128 / sizeof(T);
    const auto at = rows_of(ahead(tiles));
    const int cols = ahead(tiles) < end ? Width : 0;
#pragma unroll
    for (int down = 0; down < Plan::warp_rows; down += 16) {
#pragma unroll
      for (int across = 0; across < Width; across += 2 * line) {
        const int row = at.row + down + (lane() & 15), col = across + (lane() >> 4) * line;
        if (row < at.rows && col < cols) ptx::prefetch_global(from.address(at.batch, row, 0) + col);
      }
    }
  }

  GW_DEVICE Patch<Plan::warp_rows, 0> rows_of(u32 t) const {
    const u32 b = Plan::per_batch ? batch : size.batches == 1 ? 0 : t / tiles_per_batch;
    return {int(b), int((t - b * tiles_per_batch) * Plan::tile_rows + first_row), 0, size.rows, 0};
  }
};

// Calls `run` for each stretch of this block's tiles that shares one set of resident weights.
template <class Plan, class Run>
GW_DEVICE void for_each_run(Size size, u32 warp, WeightRing<Plan>& ring, Run run) {
  constexpr u32 teams = Plan::ring_stages ? 1 : Plan::warpgroups, team_warps = Plan::warps / teams;
  static_assert(Plan::tile_rows == Plan::cluster * team_warps * Plan::warp_rows);
  const u32 team = teams == 1 ? 0 : warp / team_warps, rank = u32(ptx::block_index()) % Plan::cluster;
  const u32 block = u32(ptx::block_index()) / Plan::cluster, blocks = u32(ptx::block_count()) / Plan::cluster;
  const u32 tiles_per_batch = (u32(size.rows) + Plan::tile_rows - 1) / Plan::tile_rows;
  const u32 tiles = tiles_per_batch * size.batches;
  const int first_row = (rank * team_warps + warp % team_warps) * Plan::warp_rows;
  if constexpr (Plan::per_batch) {
    // A contiguous share for each block, so that it loads as few sets of weights as can be.
    const u32 share = tiles / blocks, extra = tiles % blocks;
    u32 first = block * share + (block < extra ? block : extra);
    const u32 last = first + share + (block < extra);
    for (int count = 0, batch = first / tiles_per_batch; first < last; ++count, ++batch) {
      const u32 batch_end = (batch + 1) * tiles_per_batch, end = batch_end < last ? batch_end : last;
      run(Walk<Plan>{ring, size, tiles_per_batch, first + team, teams, end, first_row, count, batch});
      first = end;
    }
  } else {
    // Blocks first, so that a small M spreads over the SMs before it shares their tensor cores.
    run(Walk<Plan>{ring, size, tiles_per_batch, team * blocks + block, teams * blocks, tiles, first_row, 0, 0});
  }
}

}  // namespace gw
