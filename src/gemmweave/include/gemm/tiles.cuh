// What a warp does with its tiles: the mainloop, then the epilogue.
#pragma once

#include <gemm/input_sums.cuh>
#include <gemm/mainloop.cuh>
#include <gemm/operands.cuh>
#include <gemm/split.cuh>

namespace gw {

template <class Plan, class Ring>
class Tiles {
  using Mma = typename Plan::Mma;
  static constexpr bool grouped = same<Mma, Wgmma>;  // four warps then share each strip of 64 rows
  static constexpr int warps = Plan::warps / Ring::teams, pitch = grouped ? 64 : 16;
  static constexpr int strips = Plan::strips, cols = Plan::warp_cols, warps_across = Plan::tile_cols / cols;
  // The weights' sums lie side by side, or, swapped, one under the other.
  using Sums = Values<16 * strips*(Plan::swap ? Plan::weights : 1), cols*(Plan::swap ? 1 : Plan::weights)>;
  static_assert(warps / warps_across * strips * 16 == Plan::tile_rows && (!grouped || warps_across == 1));

 public:
  GW_DEVICE Tiles(const Order<Plan>& order, Ring& ring, u8* scratch)
      : order_(order),
        ring_(ring),
        scratch_(scratch),
        warp_(warp_index() % warps),
        number_(warp_index() / warps - Ring::teams) {}

  GW_DEVICE bool next() {
    number_ += Ring::teams;
    if (!order_.has(number_)) return false;
    unit_ = order_.unit(number_);
    return true;
  }

  // This warp's part of the current tile.
  GW_DEVICE WarpTile<strips, cols, pitch> mine() const {
    const int row = unit_.row + first_row() + (grouped ? warp_ % 4 * 16 : 0);
    return {{unit_.batch, row, unit_.col + first_col(), order_.rows, order_.cols}};
  }

  template <class Input, class T>
  GW_DEVICE InputSums<Input, warps, T> input_sums(const Tensor<T>& to) const {
    return {to, unit_, Input::left ? order_.rows : order_.cols, int(warp_)};
  }

  // Calls epilogue(patch, each weight's sums...) on every piece of it. The others are what input_sums gives.
  template <class Epilogue, class... Others>
  GW_DEVICE void multiply(Epilogue epilogue, Others... others) {
    Sums sums = {};
    if constexpr (Plan::splits > 1) {
      const SplitSums<Plan, Sums> split(scratch_, unit_, warp_, warps);
      sum_over_k(sums);
      if (!split.gather(sums)) return;
    } else {
      sum_over_k(sums, others...);
      (others.store(), ...);
    }
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
#pragma unroll
      for (int col = 0; col < cols; col += Plan::piece) {
        finish<0>(epilogue, sums, mine().strip(strip).template columns<Plan::piece>(col));
      }
    }
  }

 private:
  GW_DEVICE int first_row() const { return (grouped ? warp_ / 4 : warp_ / warps_across) * strips * pitch; }
  GW_DEVICE int first_col() const { return warp_ % warps_across * cols; }

  template <class... Others>
  GW_DEVICE void sum_over_k(Sums& sums, Others&... others) {
    // Where each of the sums' strips and columns lies in a stage.
    const auto left = [&](int strip) {
      return first_row() + strip / strips * Plan::tile_rows + strip % strips * pitch;
    };
    const auto right = [&](int col) { return first_col() + col / cols * Plan::tile_cols + col % cols; };
    ring_.begin(order_, number_, unit_);
    mainloop<Plan>(Mma{}, sums, ring_, unit_.blocks, left, right, [&](const auto& stage) { (others.add(stage), ...); });
  }

  template <int Weight, class Epilogue, class... Pieces>
  static GW_DEVICE void finish(Epilogue& epilogue, const Sums& sums, Patch<16, Plan::piece> at,
                               const Pieces&... pieces) {
    if constexpr (Weight == Plan::weights) {
      epilogue(at, pieces...);
    } else {
      const int strip = at.strip + (Plan::swap ? Weight * strips : 0),
                col = at.first + (Plan::swap ? 0 : Weight * cols);
      finish<Weight + 1>(epilogue, sums, at, pieces...,
                         sums.template rows<16>(strip).template columns<Plan::piece>(col));
    }
  }

  const Order<Plan>& order_;
  Ring& ring_;
  u8* const scratch_;
  const u32 warp_;
  u32 number_;  // of the current unit, among this block's
  Unit unit_ = {};
};

}  // namespace gw
