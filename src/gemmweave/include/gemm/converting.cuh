// The loops over K for fp32 operands that the tensor cores cannot take as they lie in the stage.
//
// wgmma reads its right operand from shared memory, and only along K. So the warps that multiply first convert that
// tile into planes at the end of its stage: they turn it, and round it to TF32 or split it. They convert the left
// operand in registers.
#pragma once

#include <gemm/stage.cuh>
#include <mma/fold.cuh>
#include <mma/tf32.cuh>

namespace gw {

template <class Plan>
class Converted {
  using Right = typename Plan::Right;
  using Plane = Tile<tf32, Right::rows, Right::cols, 4 * Right::cols>;
  static constexpr bool splits = same<typename Right::Element, float>, in_place = splits && !Right::transposed;
  static constexpr int first = Plan::Left::bytes + (in_place ? 0 : Right::bytes);
  static constexpr int warps = Plan::pingpong ? 4 : Plan::warps;
  static_assert(first + (1 + splits) * Plane::bytes <= Plan::stage_bytes);

 public:
  using Team = typename Choose<Plan::pingpong, Warpgroup, Block<32 * warps>>::Type;

  // The team must meet before the planes are read.
  GW_DEVICE explicit Converted(StageTiles<Plan> stage) : tiles(stage) {
    constexpr int across = Right::cols / Right::step, pieces = Right::rows / 16 * across;
    const u32 warp = u32(warp_index()) % warps;
#pragma unroll
    for (u32 piece = warp, turn = 0; turn < (pieces + warps - 1) / warps; ++turn, piece += warps) {
      if (pieces % warps != 0 && piece >= pieces) break;
      const u32 row = piece / across * 16, k = piece % across * Right::step;
      const u32 place = tiles.left.address() + first + Plane::matrices(row, k);
      u32 words[4];
      tiles.right.from(row, k).load_operand(words);
      if constexpr (!in_place) ptx::store_matrices<false>(place, words);
      if constexpr (splits) {
#pragma unroll
        for (u32& word : words) word = residual_of(word);
        ptx::store_matrices<false>(place + Plane::bytes, words);
      }
    }
    ptx::fence_async_proxy();
  }

  GW_DEVICE Ready<Plane> leading() const { return Landed(tiles.left.address()).tile<Plane>(first); }
  GW_DEVICE Ready<Plane> residual() const { return Landed(tiles.left.address()).tile<Plane>(first + Plane::bytes); }

  StageTiles<Plan> tiles;
};

// Rows of the left operand, in registers. left(strip) gives each strip's place in the tile.
template <int Rows, class Tile, class Left>
GW_DEVICE auto load_strips(Ready<Tile> tile, Left left) {
  Fragment<typename Tile::Element, Rows, Tile::cols> loaded;
#pragma unroll
  for (int strip = 0; strip < Rows / 16; ++strip) {
#pragma unroll
    for (int k = 0; k < loaded.steps; ++k)
      tile.from(left(strip), k * Tile::step).load_operand(loaded.at[strip] + 4 * k);
  }
  return loaded;
}

// The parameters are those of the loops in mainloop.cuh. Where producers fill the ring, the next stage is converted
// while this one is multiplied.
template <class Plan, class Fold, int Rows, int Cols, class Pipeline, class Left, class Right, class Look>
GW_DEVICE void converting_mainloop(Wgmma, Fold, Values<Rows, Cols>& acc, Pipeline& pipeline, int blocks, Left left,
                                   Right right, Look look, bool ends) {
  constexpr int steps = Plan::Left::cols / Plan::Left::step;
  const int own_rows = warp_index() % 4 * 16;
  Converted<Plan> next(pipeline.acquire());
#pragma unroll 1
  for (int block = 0; block < blocks; ++block) {
    const Converted<Plan> stage = next;
    const auto convert_next = [&](bool now) GW_INLINE {
      if (now && block + 1 < blocks) next = Converted<Plan>(pipeline.acquire());
    };
    pipeline.refill(), look(stage.tiles);
    if constexpr (same<Fold, Split>) {
#pragma unroll
      for (int strip = 0; strip < Rows / 16; ++strip) {
        const SplitFragment<16, steps> a(
            load_strips<16>(stage.tiles.left, [&](int) { return left(strip) + own_rows; }));
        if (strip == 0) Converted<Plan>::Team::sync();
#pragma unroll
        for (int col = 0; col < Cols; col += Plan::fold_cols) {
          if (strip + col > 0) ptx::stop_hoisting(strip * Cols + col);
          Split::add<Plan::fold_cols>(acc, strip, col, a, steps, stage.leading().from(right(col), 0),
                                      stage.residual().from(right(col), 0),
                                      [&]() GW_INLINE { convert_next(Pipeline::in_flight && strip + col == 0); });
        }
      }
    } else {
      const auto a = load_strips<Rows>(stage.tiles.left, [&](int strip) { return left(strip) + own_rows; });
      Converted<Plan>::Team::sync();
      Wgmma::multiply(acc, a, {0, steps}, stage.leading().from(right(0), 0), /*accumulate=*/true);
      Wgmma::commit();
      convert_next(Pipeline::in_flight);
      Wgmma::wait<0>(acc);
    }
    pipeline.release();
    convert_next(!Pipeline::in_flight);
  }
  if (ends) pipeline.end();
}

// mma.sync has both operands in registers. Rounding them needs no loop of its own, so this only splits.
template <class Plan, int Rows, int Cols, class Pipeline, class Left, class Right, class Look>
GW_DEVICE void converting_mainloop(MmaSync, Split, Values<Rows, Cols>& acc, Pipeline& pipeline, int blocks, Left left,
                                   Right right, Look look, bool) {
  constexpr int steps = Plan::Left::cols / Plan::Left::step;
#pragma unroll 1
  for (int block = 0; block < blocks; ++block) {
    const auto tiles = pipeline.acquire();
    pipeline.refill(), look(tiles);
    const SplitFragment<Rows, steps> a(load_strips<Rows>(tiles.left, left));
    Split::add(acc, a, steps, [&](int col) { return tiles.right.from(right(col), 0); });
  }
}

}  // namespace gw
