// The loop over K, for each family of instructions. left(strip) and right(column) give the rows of a stage's
// two tiles that belong to that part of the accumulators. look(tiles) sees each stage once. Unless it `ends` the unit,
// another loop follows.
#pragma once

#include <gemm/stage.cuh>
#include <mma/fold.cuh>

namespace gw {

template <class Plan, class Fold, int Rows, int Cols, class Pipeline, class Left, class Right, class Look>
GW_DEVICE void mainloop(Wgmma, Fold fold, Values<Rows, Cols>& acc, Pipeline& pipeline, int blocks, Left left,
                        Right right, Look look, bool ends) {
  constexpr int steps = Plan::Left::cols / Plan::Left::step, in_flight = Fold::waits ? 0 : Pipeline::in_flight;
  constexpr int across = Cols / Plan::fold_cols, folds = Rows / 16 / Plan::fold_strips * across;
#pragma unroll 1
  for (int block = 0; block < blocks; ++block) {
    const auto tiles = pipeline.acquire();
    // While one share of the accumulators is folded, another warpgroup has the tensor cores.
#pragma unroll
    for (int index = 0; index < folds; ++index) {
      const int strip = index / across * Plan::fold_strips, col = index % across * Plan::fold_cols;
      if (index > 0) ptx::stop_hoisting(index);
      fold.of(tiles, left, right)
          .template add<Wgmma, 16 * Plan::fold_strips, Plan::fold_cols>(acc, strip, col, [&](auto& target) {
            const auto a = [&](int down) { return tiles.left.from(left(strip + down), 0); };
            Wgmma::multiply<steps>(target, a, tiles.right.from(right(col), 0), /*accumulate=*/!Fold::waits);
            Wgmma::commit();
            if (index == 0) pipeline.refill(), look(tiles);
          });
    }
    if constexpr (!Fold::waits) Wgmma::wait<in_flight>();
    if (block >= in_flight) pipeline.release();
  }
  if (ends) pipeline.end();
  if constexpr (!Fold::waits) Wgmma::wait<0>(acc);
  if constexpr (in_flight) pipeline.release();
}

// Each step's operands are loaded during the step before, also across the ring's barrier, and the copies
// are spread between the steps. So the tensor cores always have a step's work at hand.
template <class Plan, class Fold, int Rows, int Cols, class Pipeline, class Left, class Right, class Look>
GW_DEVICE void mainloop(MmaSync, Fold fold, Values<Rows, Cols>& acc, Pipeline& pipeline, int blocks, Left left,
                        Right right, Look look, bool) {
  constexpr int steps = Plan::Left::cols / Plan::Left::step;
  static_assert(steps % 2 == 0);
  MmaSync::Step<typename Plan::Left::Element, typename Plan::Right::Element, Rows, Cols> operands[2];
  auto tiles = pipeline.acquire();
  const auto load = [&](int step) {
    operands[step % 2].load([&](int strip) { return tiles.left.from(left(strip), 0); },
                            [&](int col) { return tiles.right.from(right(col), 0); }, step * Plan::Left::step);
  };

  const auto multiply_stage = [&](bool last, auto after_step) {
    fold.of(tiles, left, right).template add<MmaSync, Rows, Cols>(acc, 0, 0, [&](auto& target) {
      look(tiles);
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        if (step + 1 < steps) {
          load(step + 1);
        } else if (!last) {
          tiles = pipeline.acquire();
          load(0);
        }
        operands[step % 2].add_to(target);
        if (step + 1 < steps) after_step(step);
      }
    });
  };

  load(0);
  int block = 0;
  if constexpr (Pipeline::refills_in_parts) {  // a loop without a branch, which is 10% faster on an H100
#pragma unroll 1
    for (const int whole = pipeline.whole_refills(); block < whole; ++block) {
      multiply_stage(false, [&](int step) { pipeline.refill_whole(step, steps - 1); });
    }
  }
#pragma unroll 1
  for (; block < blocks; ++block) {
    multiply_stage(block + 1 == blocks, [&](int step) {
      if (step == 0) pipeline.refill();
    });
  }
}

}  // namespace gw
