// The backward kernel: a chain's layers again and then their gradients, with the weights' gradients kept on the chip.
//
// Blocks are persistent. Each warpgroup takes 64 rows through every level, and adds their share of each weight's
// gradient to registers of its own. So warpgroups never wait for each other, and one multiplies while another is in an
// epilogue. A hidden layer that is too wide for that is cut into Plan::slices, and each block has one.
#pragma once

#include <backward/sums.cuh>
#include <epilogue/angles.cuh>
#include <epilogue/bits.cuh>
#include <epilogue/operand.cuh>
#include <epilogue/statistics.cuh>
#include <epilogue/table.cuh>

namespace gw {

// Starts acc (+)= left @ weight.T, with the left operand in registers or in its tile.
template <class Accumulators, class T, int Width, bool Relu, class Weight>
GW_DEVICE void start_product(Accumulators& acc, const Fragment<T, 16, Width, Relu>& left, Ready<Weight> weight,
                             bool accumulate) {
  Wgmma::multiply(acc, left, {0, left.steps}, weight, accumulate);
}

template <class Accumulators, class Left, class Weight>
GW_DEVICE void start_product(Accumulators& acc, Ready<Left> left, Ready<Weight> weight, bool accumulate) {
  Wgmma::multiply<Weight::cols / Weight::step>(acc, [&](int) { return left; }, weight, accumulate);
}

// One level. products(acc...) starts its matmuls, and outer_sums() those sums whose operands the level before has
// finished, which then run during this one's epilogue.
//
// The four warps meet at a barrier once in each level. An outer sum that level i starts goes on reading its tiles. Each
// warp waits for it in level i + 1, so after the barrier of level i + 2 those tiles may be overwritten. Level 0 waits
// for all sums of the previous rows before its barrier, after which any of their tiles may be.
template <class Plan, class Products, class OuterSums, class Epilogue, class... Accumulators>
GW_DEVICE void level(const RowWalk& walk, Products products, OuterSums outer_sums, Epilogue epilogue,
                     Accumulators... acc) {
  if constexpr (Plan::meets_first) walk.meet();
  products(acc...);
  if constexpr (sizeof...(acc) > 0) Wgmma::commit();
  if constexpr (Plan::is_first) Wgmma::wait<(sizeof...(acc) > 0)>();
  if constexpr (!Plan::meets_first) walk.meet();
  outer_sums();
  if constexpr (Plan::has_outer_sums) Wgmma::commit();
  Wgmma::wait<Plan::has_outer_sums ? 1 : 0>(acc...);

  auto rows = walk.rows;
  rows.col = Plan::sliced ? walk.first_col : 0, rows.cols = Plan::width;
  rows.looped = Plan::sliced && Plan::width % Plan::cols == 0;
#pragma unroll
  for (int col = 0; col < Plan::cols; col += Plan::subtile) {
    epilogue(rows.template columns<Plan::subtile>(col), acc.template columns<Plan::subtile>(col)...);
  }
}

// The outer sums that the last level has made the operands of. Nothing waits for them until the next tile has started.
template <class OuterSums>
GW_DEVICE void last_sums(const RowWalk& walk, OuterSums outer_sums) {
  walk.meet();
  outer_sums();
  Wgmma::commit();
}

// Loads the sources, and gives this warpgroup's walk.
template <class Plan, class... Sources>
GW_DEVICE RowWalk begin_walk(Size size, Sources&... sources) {
  (sources.prepare(), ...);
  ptx::fence_async_proxy();  // TMA must see the barriers
  sync_cluster<1>();
  ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();

  // The blocks of one group have the same rows at the same time, so L2 serves all slices but one.
  const u32 group = u32(ptx::block_index()) / Plan::slices, groups = u32(ptx::block_count()) / Plan::slices;
  const u32 warpgroup = warp_index() / 4, tiles_per_batch = (u32(size.rows) + 63) / 64;
  const RowWalk walk = {size,
                        tiles_per_batch,
                        /*tile=*/warpgroup * groups + group,
                        /*step=*/Plan::warps / 4 * groups,
                        /*end=*/tiles_per_batch * size.batches,
                        /*first_col=*/int(u32(ptx::block_index()) % Plan::slices * Plan::slice),
                        /*part=*/int(group * (Plan::warps / 4) + warpgroup),
                        /*warp=*/warp_index() % 4,
                        /*barrier=*/Warpgroup::barrier(),
                        /*region=*/own_region<Plan>(),
                        /*rows=*/{}};
  (sources.start(walk), ...);
  (sources.publish(), ...);
  return walk;
}

}  // namespace gw
