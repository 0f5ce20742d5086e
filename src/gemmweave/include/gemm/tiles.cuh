// What a warp does with its tiles: the mainloop, then the epilogue.
#pragma once

#include <gemm/converting.cuh>
#include <gemm/input_sums.cuh>
#include <gemm/mainloop.cuh>
#include <gemm/operands.cuh>
#include <pipeline/roles.cuh>

namespace gw {

template <class Plan, class Pipeline>
class Tiles {
  using Mma = typename Plan::Mma;
  using Schedule = typename Plan::Schedule;
  static constexpr bool grouped = same<Mma, Wgmma>;  // four warps then share each strip of 64 rows
  static constexpr int warps = Plan::warps / Pipeline::teams, pitch = grouped ? 64 : 16;
  static constexpr int strips = Plan::strips, cols = Plan::warp_cols, warps_across = Plan::tile_cols / cols;
  // The weights' accumulators lie side by side, or, swapped, one under the other.
  using Accumulators = Values<16 * strips*(Plan::swap ? Plan::weights : 1), cols*(Plan::swap ? 1 : Plan::weights)>;
  static_assert(warps / warps_across * strips * 16 == Plan::tile_rows && (!grouped || warps_across == 1));

 public:
  GW_DEVICE Tiles(const Schedule& schedule, Pipeline& pipeline)
      : schedule_(schedule),
        pipeline_(pipeline),
        warp_(warp_index() % warps),
        number_(warp_index() / warps - Pipeline::teams) {}

  GW_DEVICE bool next() {
    number_ += Pipeline::teams;
    if (!schedule_.has(number_)) return false;
    unit_ = schedule_.unit(number_);
    return true;
  }

  // This warp's part of the current tile.
  GW_DEVICE WarpTile<strips, cols, pitch> mine() const {
    const int row = unit_.row + first_row() + (grouped ? warp_ % 4 * 16 : 0);
    return {{unit_.batch, row, unit_.col + first_col(), schedule_.rows_of(unit_), schedule_.cols_of(unit_)}};
  }

  // The same part of an operand that has a matrix for each group. Past the last group it is empty, and reads as zeros.
  GW_DEVICE bool has_group() const { return unit_.group < Plan::groups; }
  GW_DEVICE WarpTile<strips, cols, pitch> of_group() const {
    auto tile = mine();
    tile.top.batch = unit_.group;
    if (!has_group()) tile.top.rows = tile.top.cols = 0;
    return tile;
  }

  template <class Input, class T>
  GW_DEVICE InputSums<Input, warps, T> input_sums(const Tensor<T>& to) const {
    return {to, unit_, Input::left ? schedule_.rows : schedule_.cols, int(warp_)};
  }

  // Calls epilogue(patch, each weight's accumulators...) on every subtile of it. The others are what input_sums gives.
  template <class Epilogue, class... Others>
  GW_DEVICE void multiply(Epilogue epilogue, Others... others) {
    // A warpgroup without rows would finish no sooner than the others, but the power that it saves speeds them up.
    if constexpr (Schedule::cuts_many_tiles && has_producers<Plan> && !Plan::swap && !Plan::converts && warps > 4) {
      if (unit_.row + first_row() >= schedule_.rows_of(unit_)) return pipeline_.sit_out(unit_);
    }
    Accumulators acc = {};
    const auto multiply_unit = [&]() GW_INLINE {
      pipeline_.begin(schedule_, number_, unit_);
      if (Schedule::has_empty_units && unit_.k_blocks == 0) return pipeline_.end();
      sum_over_k<Plan>(typename Plan::Fold{}, acc, unit_.k_blocks, /*ends=*/true, others...);
    };
    if (!schedule_.complete(acc, unit_, warp_, warps, multiply_unit)) return;
    (others.store(), ...);
    for_each_subtile([&](auto at) GW_INLINE { finish<0>(epilogue, acc, at); });
  }

  // The same where the last term of a sum has a factor: scale(patch, products) gives what it adds to that subtile.
  template <class Scaling, class Epilogue>
  GW_DEVICE void multiply_scaled(Scaling scale, Epilogue epilogue) {
    const auto scaled = [&](int strip, int col, const auto& part)
                            GW_INLINE { return scale(mine().strip(strip).template columns<Plan::subtile>(col), part); };
    Accumulators acc = {};
    pipeline_.begin(schedule_, number_, unit_);
    sum_over_k<Plan>(typename Plan::Fold{}, acc, unit_.k_blocks - Plan::scaled_k_blocks, /*ends=*/false);
    sum_over_k<BySubtiles>(Scale<decltype(scaled)>{{}, scaled}, acc, Plan::scaled_k_blocks, /*ends=*/true);
    for_each_subtile([&](auto at) GW_INLINE { finish<0>(epilogue, acc, at); });
  }

  // For OverRows: adds up the units of all batches, and writes the sums to the batch of `sink` that is their part.
  template <class Sink, class... Others>
  GW_DEVICE void multiply_batches(Sink& sink, Others... others) {
    Accumulators acc = {};
#pragma unroll 1
    do {
      pipeline_.begin(schedule_, number_, unit_);
      sum_over_k<Plan>(typename Plan::Fold{}, acc, unit_.k_blocks, /*ends=*/true, others...);
    } while (unit_.batch + 1 < schedule_.batches && next());
    unit_.batch = unit_.part;
    (others.store(), ...);
    const auto write = [&](auto at, const auto& sums) GW_INLINE { sink.write(at, sums); };
    for_each_subtile([&](auto at) GW_INLINE { finish<0>(write, acc, at); });
  }

 private:
  struct BySubtiles : Plan {
    static constexpr int fold_strips = 1, fold_cols = Plan::subtile;
  };

  GW_DEVICE int first_row() const { return (grouped ? warp_ / 4 : warp_ / warps_across) * strips * pitch; }
  GW_DEVICE int first_col() const { return warp_ % warps_across * cols; }

  template <class Use>
  GW_DEVICE void for_each_subtile(Use use) const {
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
#pragma unroll
      for (int col = 0; col < cols; col += Plan::subtile) use(mine().strip(strip).template columns<Plan::subtile>(col));
    }
  }

  template <class Shares, class Fold, class... Others>
  GW_DEVICE void sum_over_k(Fold fold, Accumulators& acc, int k_blocks, bool ends, Others&... others) {
    // Where each of the accumulators' strips and columns lies in a stage.
    const auto left = [&](int strip) {
      return first_row() + strip / strips * Plan::tile_rows + strip % strips * pitch;
    };
    const auto right = [&](int col) { return first_col() + col / cols * Plan::tile_cols + col % cols; };
    const auto look = [&](const auto& stage) { (others.add(stage), ...); };
    if constexpr (Plan::converts)
      converting_mainloop<Plan>(Mma{}, fold, acc, pipeline_, k_blocks, left, right, look, ends);
    if constexpr (!Plan::converts) mainloop<Shares>(Mma{}, fold, acc, pipeline_, k_blocks, left, right, look, ends);
  }

  template <int Weight, class Epilogue, class... Subtiles>
  static GW_DEVICE void finish(Epilogue& epilogue, const Accumulators& acc, Patch<16, Plan::subtile> at,
                               const Subtiles&... subtiles) {
    if constexpr (Weight == Plan::weights) {
      epilogue(at, subtiles...);
    } else {
      const int strip = at.strip + (Plan::swap ? Weight * strips : 0),
                col = at.first + (Plan::swap ? 0 : Weight * cols);
      finish<Weight + 1>(epilogue, acc, at, subtiles...,
                         acc.template rows<16>(strip).template columns<Plan::subtile>(col));
    }
  }

  const Schedule& schedule_;
  Pipeline& pipeline_;
  const u32 warp_;
  u32 number_;  // of the current unit, among this block's
  Unit unit_ = {};
};

}  // namespace gw
