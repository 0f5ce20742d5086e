// One layer of a chain: multiply a slice of columns, then hand it to the epilogue a piece at a time.
#pragma once

#include <multiply.cuh>

namespace gw {

// `left @ weight.T`, where all of `left` is in registers. It holds two slices of sums, so that one can be
// computed while the other is activated.
template <class Plan, class Left, class Weight>
struct Product {
  const Left& left;
  Weight& weight;
  Values<Plan::warp_rows, Plan::slice> slices[2] = {};  // left uninitialised, nvcc 13.0 drops whole wgmmas

  GW_DEVICE void start(int slice) {
    Plan::Mma::multiply(sums(slice), left, weight.block(slice * Plan::slice, 0), Left::steps, false);
  }

  GW_DEVICE auto& sums(int slice) { return slices[slice % 2]; }
};

template <class Plan, class Left, class Weight>
GW_DEVICE Product<Plan, Left, Weight> product(const Left& left, Weight& weight) {
  return {left, weight};
}

// `left @ weight.T`, where the layer before writes `left` a piece at a time and each piece is multiplied at
// once. That layer is then never whole, so its width costs no registers.
template <class Plan, class T, bool Relu, class Weight>
struct RunningProduct {
  static_assert(Plan::slices == 1);

  Weight& weight;
  Values<Plan::warp_rows, Plan::slice> total = {};

  template <int Cols>
  GW_DEVICE void write(Patch<Plan::warp_rows, Cols> patch, const Values<Plan::warp_rows, Cols>& values) {
    if (patch.col > 0 && patch.col >= patch.cols) return;
    Fragment<T, Plan::warp_rows, Cols, Relu> piece;
    piece.write_from(0, patch, values);
    const int steps = patch.cols > 0 ? (patch.cols - patch.col + piece.step - 1) / piece.step : 1;
    Plan::Mma::multiply(total, piece, weight.block(0, patch.col), steps, patch.col > 0);
    Plan::Mma::commit();
  }

  GW_DEVICE void start(int) {}
  GW_DEVICE auto& sums(int) { return total; }
};

template <class Plan, class T, bool Relu, class Weight>
GW_DEVICE RunningProduct<Plan, T, Relu, Weight> running_product(Weight& weight) {
  return {weight};
}

// `layer<Plan>(rows, products...)(epilogue)` calls epilogue(patch, sums...) on every piece of the layer.
template <class Plan, class... Products>
GW_DEVICE auto layer(Patch<Plan::warp_rows, 0> rows, Products&&... products) {
  static_assert(Plan::slice % Plan::piece == 0 && Plan::piece % 16 == 0);
  using Mma = typename Plan::Mma;
  rows.cols = Plan::width;
  return [rows, &products...](auto epilogue) {
    constexpr int ahead = Plan::overlap ? 1 : 0;
#pragma unroll
    for (int next = 0; next < Plan::slices + ahead; ++next) {
      const int slice = next - ahead;
      if (next < Plan::slices) {
        (products.start(next), ...);
        Mma::commit();
      }
      if (slice < 0) continue;
      if (ahead && next < Plan::slices) {
        Mma::template wait<1>(products.sums(slice)...);
      } else {
        Mma::template wait<0>(products.sums(slice)...);
      }
#pragma unroll
      for (int col = 0; col < Plan::slice; col += Plan::piece) {
        epilogue(rows.template columns<Plan::piece>(slice * Plan::slice + col),
                 products.sums(slice).template columns<Plan::piece>(col)...);
      }
      if (slice + 1 < Plan::slices) ptx::stop_hoisting_and_sinking(Plan::index << 16 | slice);
    }
  };
}

}  // namespace gw
