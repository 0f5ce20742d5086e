// The ways in which a layer gets `left @ weight.T`, a slice of columns at a time. Each has:
//
//   start(walk, slice, buffer)   starts multiplying that slice
//   acc(buffer)                 the result, once it has been waited for
#pragma once

#include <chain/walk.cuh>
#include <mma/fold.cuh>
#include <mma/tf32.cuh>

namespace gw {

// Starts acc (+)= left @ b.T over some of left's steps. A fold that waits takes four steps and Plan::fold_cols at a
// time.
template <class Plan, class Fold, class Accumulators, class Left, class Tile>
GW_DEVICE void multiply_block(Accumulators& acc, const Left& left, Steps steps, Ready<Tile> b, bool accumulate) {
  using Mma = typename Plan::Mma;
  if constexpr (same<Fold, Split>) {
    if (!accumulate) acc = {};
#pragma unroll
    for (int step = 0; step < Left::steps; step += 4) {
      if (step >= steps.count) continue;
      const SplitFragment<Plan::warp_rows, 4> some(left, steps.first + step);
      const auto right = [&](int col) { return b.from(col, step * Left::step); };
      if constexpr (same<Mma, MmaSync>) {
        Split::add(acc, some, steps.count - step, right);
      } else {
#pragma unroll
        for (int col = 0; col < Plan::slice; col += Plan::fold_cols) {
          Split::add<Plan::fold_cols>(acc, 0, col, some, steps.count - step, right(col), right(col).in_next_tile(),
                                      [] {});
          ptx::stop_hoisting(Plan::index << 16 | (steps.first + step) << 8 | col);
        }
      }
    }
  } else if constexpr (Fold::waits) {
    if (!accumulate) acc = {};
#pragma unroll
    for (int step = 0; step < Left::steps; step += 4) {
#pragma unroll
      for (int col = 0; col < Plan::slice; col += Plan::fold_cols) {
        if (step >= steps.count) continue;
        const Steps some = {steps.first + step, steps.count - step < 4 ? steps.count - step : 4};
        Fold::template add<Mma, Plan::warp_rows, Plan::fold_cols>(acc, 0, col, [&](auto& target) {
          Mma::multiply(target, left, some, b.from(col, step * Left::step), /*accumulate=*/false);
          Mma::commit();
        });
        ptx::stop_hoisting(Plan::index << 16 | some.first << 8 | col);
      }
    }
  } else {
    Mma::multiply(acc, left, steps, b, accumulate);
  }
}

// All of `left` is at hand. It holds two slices of accumulators, so that one can be computed while the other is
// activated. Given a table of biases, the accumulators start from that.
template <class Plan, class Fold, class Left, class Weight, class Bias>
struct Product {
  static constexpr bool commits = Weight::commits, biased = !same<Bias, void>;

  const Left& left;
  const Weight& weight;
  const Bias* bias;
  Values<Plan::warp_rows, Plan::slice> slices[2] = {};  // left uninitialised, nvcc 13.0 drops whole wgmmas

  template <class Chain>
  GW_DEVICE void start(const Walk<Chain>& walk, int slice, int buffer) {
    if constexpr (biased) {
      acc(buffer) = bias->read(walk.rows().template columns<Plan::slice>(slice * Plan::slice));
    } else if constexpr (Plan::consumer_registers == 0) {
      // This frees the last epilogue to work in place. But where nothing else keeps ptxas from putting that epilogue
      // off (see `layer`), reusing its accumulators' registers does.
      acc(buffer) = {};
    }
    multiply(acc(buffer), walk, slice, /*accumulate=*/biased);
  }

  template <class Chain>
  GW_DEVICE void multiply(Values<Plan::warp_rows, Plan::slice>& into, const Walk<Chain>& walk, int slice,
                          bool accumulate) const {
    constexpr int per_block = Weight::depth / Left::step;
#pragma unroll
    for (int first = 0; first < Left::steps; first += per_block) {
      const Steps steps = {first, Left::steps - first < per_block ? Left::steps - first : per_block};
      weight.with(walk, slice * Plan::slice, first * Left::step,
                  [&](auto block) { multiply_block<Plan, Fold>(into, left, steps, block, accumulate || first > 0); });
    }
  }

  GW_DEVICE auto& acc(int buffer) { return slices[buffer]; }
};

template <class Plan, class Fold = Direct, class Left, class Weight, class Bias = void>
GW_DEVICE auto product(const Left& left, const Weight& weight, const Bias* bias = nullptr) {
  return Product<Plan, Fold, Left, Weight, Bias>{left, weight, bias};
}

// Two products that are added, as at a skip connection. The second goes on in the first one's accumulators.
template <class First, class Second>
struct SumOfProducts : First {
  Second second;

  template <class Chain>
  GW_DEVICE void start(const Walk<Chain>& walk, int slice, int buffer) {
    First::start(walk, slice, buffer);
    second.multiply(First::acc(buffer), walk, slice, /*accumulate=*/true);
  }
};

template <class First, class Second, class... Others>
GW_DEVICE auto sum_of(const First& first, const Second& second, const Others&... others) {
  if constexpr (sizeof...(Others) > 0) {
    return sum_of(SumOfProducts<First, Second>{first, second}, others...);
  } else {
    return SumOfProducts<First, Second>{first, second};
  }
}

// `left` comes from a DeepStream, a block of K at a time, so its width costs no registers.
template <class Plan, class Fold, class Stream, class Weight>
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
                  [&](auto block) { multiply_block<Plan, Fold>(total, left, {0, left.steps}, block, true); });
      if constexpr (!Weight::commits) Plan::Mma::commit();
      Plan::Mma::template wait<0>(total);
      walk.ring.release();
      stream.refill(walk);
    }
  }

  GW_DEVICE auto& acc(int) { return total; }
};

template <class Plan, class Fold = Direct, class Stream, class Weight>
GW_DEVICE auto deep_product(Stream& stream, const Weight& weight) {
  return DeepProduct<Plan, Fold, Stream, Weight>{stream, weight};
}

// The layer before writes `left` a subtile at a time, and each subtile is multiplied at once. That layer is then
// never whole, so its width costs no registers.
template <class Plan, class T, bool Relu, class Fold, class Chain, class Weight>
struct RunningProduct {
  static_assert(Plan::slices == 1);
  static constexpr bool commits = true;

  const Walk<Chain>& walk;
  const Weight& weight;
  Values<Plan::warp_rows, Plan::slice> total = {};

  template <int Cols>
  GW_DEVICE void write(Patch<Plan::warp_rows, Cols> patch, const Values<Plan::warp_rows, Cols>& values) {
    if (!patch.looped && patch.col > 0 && patch.col >= patch.cols) return;
    Fragment<T, Plan::warp_rows, Cols, Relu> subtile;
    subtile.write_from(0, patch, values);
    const int left = patch.looped ? Cols : patch.cols > 0 ? patch.cols - patch.col : 1;
    const Steps steps = {0, left < Cols ? (left + subtile.step - 1) / subtile.step : subtile.steps};
    weight.with(walk, 0, patch.col, [&](auto block) {
      multiply_block<Plan, Fold>(total, subtile, steps, block, patch.looped || patch.col > 0);
    });
    if constexpr (!Weight::commits) Plan::Mma::commit();
  }

  GW_DEVICE void start(const Walk<Chain>&, int, int) {}
  GW_DEVICE auto& acc(int) { return total; }
};

template <class Plan, class T, bool Relu, class Fold = Direct, class Chain, class Weight>
GW_DEVICE auto running_product(const Walk<Chain>& walk, const Weight& weight) {
  return RunningProduct<Plan, T, Relu, Fold, Chain, Weight>{walk, weight};
}

}  // namespace gw
