// The loop over K, for each family of instructions. left(strip) and right(column) give the rows of a stage's
// two tiles that belong to that part of the sums. look(tiles) sees each stage once.
//
// FP8 tensor cores keep about 14 bits of a running sum. With Plan::promote they sum only one stage, and
// fp32 does the rest.
#pragma once

#include <gemm/stage.cuh>
#include <multiply.cuh>

namespace gw {

template <class Plan, int Rows, int Cols, class Ring, class Left, class Right, class Look>
GW_DEVICE void mainloop(Wgmma, Values<Rows, Cols>& sums, Ring& ring, int blocks, Left left, Right right, Look look) {
  constexpr int steps = Plan::Left::cols / Plan::Left::step, in_flight = Plan::promote ? 0 : Ring::in_flight;
#pragma unroll 1
  for (int block = 0; block < blocks; ++block) {
    const auto tiles = ring.acquire();
    const auto start = [&](auto& part, int strip, int col) {
      const auto a = [&](int down) { return tiles.left.from(left(strip + down), 0); };
      Wgmma::multiply<steps>(part, a, tiles.right.from(right(col), 0), !Plan::promote);
      Wgmma::commit();
      if (strip == 0 && col == 0) ring.refill(), look(tiles);
    };

    if constexpr (Plan::promote) {
      // A part at a time, to spare registers. While it is added, another warpgroup has the tensor cores.
      constexpr int across = Cols / Plan::part_cols, parts = Rows / 16 / Plan::part_strips * across;
#pragma unroll
      for (int index = 0; index < parts; ++index) {
        const int strip = index / across * Plan::part_strips, col = index % across * Plan::part_cols;
        if (index > 0) ptx::stop_hoisting(index);
        Values<16 * Plan::part_strips, Plan::part_cols> part = {};
        start(part, strip, col);
        Wgmma::wait<0>(part);
        sums.add(part, strip, col);
      }
    } else {
      start(sums, 0, 0);
      Wgmma::wait<in_flight>();
    }
    if (block >= in_flight) ring.release();
  }
  ring.end();
  if constexpr (!Plan::promote) Wgmma::wait<0>(sums);
  if constexpr (in_flight) ring.release();
}

// Each step's operands are loaded during the step before, also across the ring's barrier, and the copies
// are spread between the steps. So the tensor cores always have a step's work at hand.
template <class Plan, int Rows, int Cols, class Ring, class Left, class Right, class Look>
GW_DEVICE void mainloop(MmaSync, Values<Rows, Cols>& sums, Ring& ring, int blocks, Left left, Right right, Look look) {
  constexpr int steps = Plan::Left::cols / Plan::Left::step;
  static_assert(steps % 2 == 0);
  MmaSync::Step<typename Plan::Left::Element, typename Plan::Right::Element, Rows, Cols> operands[2];
  auto tiles = ring.acquire();
  const auto load = [&](int step) {
    operands[step % 2].load([&](int strip) { return tiles.left.from(left(strip), 0); },
                            [&](int col) { return tiles.right.from(right(col), 0); }, step * Plan::Left::step);
  };

  const auto multiply_stage = [&](bool last, auto after_step) {
    Values<Rows, Cols> stage_sums = {};
    look(tiles);
#pragma unroll
    for (int step = 0; step < steps; ++step) {
      if (step + 1 < steps) {
        load(step + 1);
      } else if (!last) {
        tiles = ring.acquire();
        load(0);
      }
      operands[step % 2].add_to(Plan::promote ? stage_sums : sums);
      if (step + 1 < steps) after_step(step);
    }
    if constexpr (Plan::promote) sums.add(stage_sums);
  };

  load(0);
  int block = 0;
  if constexpr (Ring::takes_turns) {  // a loop without a branch, which is 10% faster on an H100
#pragma unroll 1
    for (const int whole = ring.whole_refills(); block < whole; ++block) {
      multiply_stage(false, [&](int step) { ring.refill_whole(step, steps - 1); });
    }
  }
#pragma unroll 1
  for (; block < blocks; ++block) {
    multiply_stage(block + 1 == blocks, [&](int step) {
      if (step == 0) ring.refill();
    });
  }
}

}  // namespace gw
