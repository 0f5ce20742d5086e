// The order in which a chain's warpgroups take their tiles of rows.
#pragma once

#include <fragment.cuh>

namespace gw {

// One warp's way through a run of tiles. Tiles are numbered through all batches.
template <class Plan>
struct Walk {
  static constexpr int tile_rows = 4 * Plan::warp_rows;

  Size size;
  u32 tiles_a_batch, tile, step, end;
  int first_row;  // this warp's, within a tile
  int run;        // how many runs this block has made before
  int batch;      // whose weights the run needs

  GW_DEVICE bool has(int ahead = 0) const { return tile + ahead * step < end; }

  GW_DEVICE Patch<Plan::warp_rows, 0> rows(int ahead = 0) const {
    const u32 t = tile + ahead * step;
    const u32 b = Plan::per_batch ? batch : size.batches == 1 ? 0 : t / tiles_a_batch;
    return {int(b), int((t - b * tiles_a_batch) * tile_rows + first_row), 0, size.rows, 0};
  }
};

// Calls `run` for each stretch of this block's tiles that shares one set of weights.
template <class Plan, class Run>
GW_DEVICE void for_each_run(Size size, Run run) {
  const u32 warp = warp_index(), group = warp / 4, block = ptx::block_index(), blocks = ptx::block_count();
  const u32 tiles_a_batch = (u32(size.rows) + Walk<Plan>::tile_rows - 1) / Walk<Plan>::tile_rows;
  const u32 tiles = tiles_a_batch * size.batches;
  const int first_row = warp % 4 * Plan::warp_rows;
  if constexpr (Plan::per_batch) {
    // A contiguous share for each block, so that it loads as few sets of weights as can be.
    const u32 share = tiles / blocks, extra = tiles % blocks;
    u32 first = block * share + (block < extra ? block : extra);
    const u32 last = first + share + (block < extra);
    for (int count = 0, batch = first / tiles_a_batch; first < last; ++count, ++batch) {
      const u32 batch_end = (batch + 1) * tiles_a_batch, end = batch_end < last ? batch_end : last;
      if (count > 0) ptx::sync_block();  // everyone has finished with the weights that will be replaced
      run(Walk<Plan>{size, tiles_a_batch, first + group, Plan::warpgroups, end, first_row, count, batch});
      first = end;
    }
  } else {
    // Blocks first, so that a small M spreads over the SMs before it shares their tensor cores.
    run(Walk<Plan>{size, tiles_a_batch, group * blocks + block, Plan::warpgroups * blocks, tiles, first_row, 0, 0});
  }
}

}  // namespace gw
