// The sums along K of x or of a weight, taken from the stages while the tensor cores multiply them.
//
// Every tile of a row, or of a column, sees the same values. The first Input::sharers of them take the stages in turn,
// and each writes its sums to a batch of its own. A tile's warps take the strips of 16 rows in turn.
#pragma once

#include <gemm/schedule.cuh>

namespace gw {

// The input has Input::rows rows of one side's tile, from Input::first_row on. The other side's has Input::across.
template <class Input, int Warps, class T>
class InputSums {
  static constexpr int turns = (Input::rows / 16 + Warps - 1) / Warps;

 public:
  GW_DEVICE InputSums(const Tensor<T>& to, const Unit& unit, int rows, int warp)
      : to_(to), unit_(unit), rows_(rows), warp_(warp) {}

  template <class Tiles>
  GW_DEVICE void add(const Tiles& tiles) {
    const bool is_own = turn_ == place();
    turn_ = turn_ + 1 == Input::sharers ? 0 : turn_ + 1;
    if (!is_own) return;
    if constexpr (Input::left) add_tile(tiles.left);
    if constexpr (!Input::left) add_tile(tiles.right);
    ptx::fence_async_proxy();  // a ring that feeds wgmma frees the stage for TMA with no fence of its own
  }

  GW_DEVICE void store() const {
    if (place() >= Input::sharers) return;
#pragma unroll
    for (int r = 0; r < 2 * turns; ++r) {
      const float sum = sum_over_lanes<4>(sums_[r / 2][r % 2]);
      const int row = (Input::left ? unit_.row : unit_.col) + strip(r / 2) + 8 * (r % 2) + (lane() >> 2);
      if (lane() % 4 || strip(r / 2) >= Input::rows || row >= rows_) continue;
      ptx::store_global(to_.address(unit_.batch * Input::sharers + place(), row, 0), narrow<T>(sum));
    }
  }

 private:
  GW_DEVICE int place() const { return u32(Input::left ? unit_.col : unit_.row) / Input::across; }
  GW_DEVICE int strip(int turn) const { return 16 * (turn * Warps + warp_); }

  template <class Tile>
  GW_DEVICE void add_tile(Ready<Tile> tile) {
    using Element = typename Choose<is_32_bit<typename Tile::Element>, tf32, typename Tile::Element>::Type;
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      if (strip(turn) >= Input::rows) break;
      float stage[2] = {};
#pragma unroll
      for (int k = 0; k < Tile::cols; k += Tile::step) {
        u32 words[4];
        tile.from(Input::first_row + strip(turn), k).load_matrices(words);
#pragma unroll
        for (int bit = 0; bit < 128; bit += 8 * sizeof(Element)) {
          stage[bit / 32 % 2] += ptx::widen(Element{decltype(Element::bits)(words[bit / 32] >> bit % 32)});
        }
      }
      sums_[turn][0] += stage[0], sums_[turn][1] += stage[1];
    }
  }

  const Tensor<T>& to_;
  const Unit& unit_;
  const int rows_, warp_;
  int turn_ = 0;
  float sums_[turns][2] = {};
};

}  // namespace gw
