// The ways in which a layer gets `left @ weight.T`, a slice of columns at a time. Each has:
//
//   start(walk, slice, buffer)   starts multiplying that slice
//   sums(buffer)                 the result, once it has been waited for
#pragma once

#include <chain/walk.cuh>

namespace gw {

// Starts sums (+)= left @ b.T over some of left's steps. FP8 tensor cores keep about 14 bits of a running sum,
// so if Promote they sum only 128 of K, a part of the columns at a time, and fp32 does the rest.
template <class Plan, bool Promote, class Sums, class Left, class Tile>
GW_DEVICE void multiply_block(Sums& sums, const Left& left, Steps steps, Ready<Tile> b, bool accumulate) {
  using Mma = typename Plan::Mma;
  if constexpr (Promote) {
    if (!accumulate) sums = {};
#pragma unroll
    for (int step = 0; step < Left::steps; step += 4) {
#pragma unroll
      for (int col = 0; col < Plan::slice; col += Plan::part) {
        if (step >= steps.count) continue;
        Values<Plan::warp_rows, Plan::part> part = {};
        const Steps some = {steps.first + step, steps.count - step < 4 ? steps.count - step : 4};
        Mma::multiply(part, left, some, b.from(col, step * Left::step), false);
        Mma::commit();
        Mma::template wait<0>(part);
        sums.add(part, 0, col);
        ptx::stop_hoisting(Plan::index << 16 | some.first << 8 | col);
      }
    }
  } else {
    Mma::multiply(sums, left, steps, b, accumulate);
  }
}

// All of `left` is at hand. It holds two slices of sums, so that one can be computed while the other is activated.
// Given a table of biases, the sums start from that.
template <class Plan, bool Promote, class Left, class Weight, class Bias>
struct Product {
  static constexpr bool commits = Weight::commits, biased = !same<Bias, void>;

  const Left& left;
  const Weight& weight;
  const Bias* bias;
  Values<Plan::warp_rows, Plan::slice> slices[2] = {};  // left uninitialised, nvcc 13.0 drops whole wgmmas

  template <class Chain>
  GW_DEVICE void start(const Walk<Chain>& walk, int slice, int buffer) {
    constexpr int a_block = Weight::depth / Left::step;
    if constexpr (biased) {
      sums(buffer) = bias->read(walk.rows().template columns<Plan::slice>(slice * Plan::slice));
    } else if constexpr (Plan::consumer_registers == 0) {
      // This frees the last epilogue to work in place. But where nothing else keeps ptxas from putting that epilogue
      // off (see `layer`), reusing its sums' registers does.
      sums(buffer) = {};
    }
#pragma unroll
    for (int first = 0; first < Left::steps; first += a_block) {
      const Steps steps = {first, Left::steps - first < a_block ? Left::steps - first : a_block};
      weight.with(walk, slice * Plan::slice, first * Left::step, [&](auto block) {
        multiply_block<Plan, Promote>(sums(buffer), left, steps, block, biased || first > 0);
      });
    }
  }

  GW_DEVICE auto& sums(int buffer) { return slices[buffer]; }
};

template <class Plan, bool Promote = false, class Left, class Weight, class Bias = void>
GW_DEVICE Product<Plan, Promote, Left, Weight, Bias> product(const Left& left, const Weight& weight,
                                                             const Bias* bias = nullptr) {
  return {left, weight, bias};
}

// `left` comes from a DeepStream, a block of K at a time, so its width costs no registers.
template <class Plan, bool Promote, class Stream, class Weight>
struct DeepProduct {
  static constexpr bool commits = true;

  Stream& stream;
  const Weight& weight;
  Values<Plan::warp_rows, Plan::slice> total = {};

  template <class Chain>
  GW_DEVICE void start(const Walk<Chain>& walk, int slice, int) {
    Plan::Mma::template wait<0>();
    total = {};
#pragma unroll 1
    for (int k = 0; k == 0 || k < stream.width; k += Stream::depth) {
      const auto left = stream.read();
      weight.with(walk, slice * Plan::slice, k,
                  [&](auto block) { multiply_block<Plan, Promote>(total, left, {0, left.steps}, block, true); });
      if constexpr (!Weight::commits) Plan::Mma::commit();
      Plan::Mma::template wait<0>(total);
      walk.ring.release();
      stream.refill(walk);
    }
  }

  GW_DEVICE auto& sums(int) { return total; }
};

template <class Plan, bool Promote = false, class Stream, class Weight>
GW_DEVICE DeepProduct<Plan, Promote, Stream, Weight> deep_product(Stream& stream, const Weight& weight) {
  return {stream, weight};
}

// The layer before writes `left` a piece at a time, and each piece is multiplied at once. That layer is then
// never whole, so its width costs no registers.
template <class Plan, class T, bool Relu, bool Promote, class Chain, class Weight>
struct RunningProduct {
  static_assert(Plan::slices == 1);
  static constexpr bool commits = true;

  const Walk<Chain>& walk;
  const Weight& weight;
  Values<Plan::warp_rows, Plan::slice> total = {};

  template <int Cols>
  GW_DEVICE void write(Patch<Plan::warp_rows, Cols> patch, const Values<Plan::warp_rows, Cols>& values) {
    if (!patch.looped && patch.col > 0 && patch.col >= patch.cols) return;
    Fragment<T, Plan::warp_rows, Cols, Relu> piece;
    piece.write_from(0, patch, values);
    const int left = patch.looped ? Cols : patch.cols > 0 ? patch.cols - patch.col : 1;
    const Steps steps = {0, left < Cols ? (left + piece.step - 1) / piece.step : piece.steps};
    weight.with(walk, 0, patch.col, [&](auto block) {
      multiply_block<Plan, Promote>(total, piece, steps, block, patch.looped || patch.col > 0);
    });
    if constexpr (!Weight::commits) Plan::Mma::commit();
  }

  GW_DEVICE void start(const Walk<Chain>&, int, int) {}
  GW_DEVICE auto& sums(int) { return total; }
};

template <class Plan, class T, bool Relu, bool Promote = false, class Chain, class Weight>
GW_DEVICE RunningProduct<Plan, T, Relu, Promote, Chain, Weight> running_product(const Walk<Chain>& walk,
                                                                                const Weight& weight) {
  return {walk, weight};
}

}  // namespace gw
