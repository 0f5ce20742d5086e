// What a warp does with its tiles: the loop over K, then the epilogue.
#pragma once

#include <gemm/operands.cuh>
#include <gemm/split.cuh>
#include <multiply.cuh>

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

  // Calls epilogue(patch, each weight's sums...) on every piece of it.
  template <class Epilogue>
  GW_DEVICE void multiply(Epilogue epilogue) {
    Sums sums = {};
    if constexpr (Plan::splits > 1) {
      const SplitSums<Plan, Sums> split(scratch_, unit_, warp_, warps);
      sum_over_k(sums);
      if (!split.gather(sums)) return;
    } else {
      sum_over_k(sums);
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

  GW_DEVICE void sum_over_k(Sums& sums) {
    constexpr int in_flight = Plan::promote ? 0 : Ring::in_flight;
    ring_.begin(order_, number_, unit_);
#pragma unroll 1
    for (int block = 0; block < unit_.blocks; ++block) {
      const auto tiles = ring_.acquire();
      if constexpr (Plan::promote) {
        add_promoted(sums, tiles);
      } else {
        start(sums, tiles, 0, 0, true);
        Mma::template wait<in_flight>();
      }
      if (block >= in_flight) ring_.release();
    }
    ring_.end(number_);
    Mma::template wait<0>(sums);
    if (in_flight) ring_.release();
  }

  // Starts the part of the sums that begins at this strip and column.
  template <class Part, class Stage>
  GW_DEVICE void start(Part& part, const Stage& tiles, int strip, int col, bool accumulate) const {
    const auto left = [&](int s) {
      return tiles.left.from(first_row() + (strip + s) / strips * Plan::tile_rows + (strip + s) % strips * pitch, 0);
    };
    const auto right = [&](int c) {
      return tiles.right.from(first_col() + (col + c) / cols * Plan::tile_cols + (col + c) % cols, 0);
    };
    Mma::template multiply<Plan::Left::cols / Plan::Left::step>(part, left, right, accumulate);
    Mma::commit();
  }

  // FP8 tensor cores keep about 14 bits of a running sum, so they sum only one stage, and fp32 does the
  // rest. That goes a part at a time, to spare registers; meanwhile another warpgroup has the tensor cores.
  template <class Stage>
  GW_DEVICE void add_promoted(Sums& sums, const Stage& tiles) const {
    using Part = Values<16 * Plan::part_strips, Plan::part_cols>;
#pragma unroll
    for (int strip = 0; strip < Sums::strips; strip += Part::strips) {
#pragma unroll
      for (int first = 0; first < Sums::count; first += Part::count) {
        Part part = {};
        start(part, tiles, strip, 2 * first, false);
        Mma::template wait<0>(part);
#pragma unroll
        for (int i = 0; i < Part::strips * Part::count; ++i) {
          sums.at[strip + i / Part::count][first + i % Part::count] += part.at[i / Part::count][i % Part::count];
        }
        const bool last = strip + Part::strips == Sums::strips && first + Part::count == Sums::count;
        if (!last) ptx::stop_hoisting(strip << 16 | first);  // or ptxas starts the next part in registers of its own
      }
    }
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
