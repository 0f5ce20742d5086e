// The ways in which the products over a part of K reach the accumulators. Each has:
//
//   add<Mma, Rows, Cols>(acc, strip, col, multiply)
//
// which calls multiply(target) to add those products to `target`, a matrix of Rows x Cols. That stands for the
// accumulators from this strip and column on. A gemm first asks `of(tiles, left, right)` for the fold of one stage.
#pragma once

#include <mma/multiply.cuh>

namespace gw {

// For a fold that is the same in every stage.
template <class Fold>
struct InEveryStage {
  template <class... Stage>
  GW_DEVICE const Fold& of(const Stage&...) const {
    return static_cast<const Fold&>(*this);
  }
};

// The tensor cores add to the accumulators themselves. A wgmma may still be running when this returns.
struct Direct : InEveryStage<Direct> {
  static constexpr bool waits = false;

  template <class Mma, int Rows, int Cols, class Multiply>
  static GW_DEVICE void add(Values<Rows, Cols>& acc, int, int, Multiply multiply) {
    multiply(acc);
  }
};

// FP8 tensor cores keep about 14 bits of a running sum. So they sum only a short part of K, and fp32 adds that to the
// accumulators. The part needs registers of its own, so callers may take the accumulators a share at a time.
struct Promote : InEveryStage<Promote> {
  static constexpr bool waits = true;

  template <class Mma, int Rows, int Cols, class Accumulators, class Multiply>
  static GW_DEVICE void add(Accumulators& acc, int strip, int col, Multiply multiply) {
    Values<Rows, Cols> part = {};
    multiply(part);
    Mma::template wait<0>(part);
    acc.add(part, strip, col);
  }
};

// For a term of a sum that has a factor, as in `x @ w.T + (t @ b.T) * s`. The same, but scaled(strip, col, part) is
// added.
template <class Function>
struct Scale : InEveryStage<Scale<Function>> {
  static constexpr bool waits = true;

  Function scaled;

  template <class Mma, int Rows, int Cols, class Accumulators, class Multiply>
  GW_DEVICE void add(Accumulators& acc, int strip, int col, Multiply multiply) const {
    Values<Rows, Cols> part = {};
    multiply(part);
    Mma::template wait<0>(part);
    acc.add(scaled(strip, col, part), strip, col);
  }
};

}  // namespace gw
