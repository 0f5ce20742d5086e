// Block-scaled FP8: each k-block's sums are multiplied by the scales of their row and of their column.
//
// The scales ride with the stage, as fp32. They have any strides, so threads copy them, and never TMA. A side has one
// for each span of its tile's lines that is sure to lie within one block.
#pragma once

#include <gemm/stage.cuh>
#include <mma/fold.cuh>

namespace gw {

// Each stage's scales have Ring::scale_bytes, from Ring::scales on. Within the stages they would be padded to a
// kilobyte.
template <class Ring>
GW_DEVICE u32 scales_of_stage(u32 stage) {
  return ptx::shared_base() + Ring::scales + (stage - ptx::shared_base()) / Ring::stage_bytes * Ring::scale_bytes;
}

// One operand's scales in one stage, from Own::place on. A column of their array is a k-block.
template <class Own>
struct ScaleTile : Own {
  static constexpr int rows = Own::lines / Own::span, cols = 1;
  static constexpr int bytes = 0;  // of those that the barrier counts
};

template <bool IsGathered>
struct ScaleCopy : CpAsync<4> {
  template <class T>
  using Source = typename Choose<IsGathered, Gathered<T>, Tensor<T>>::Type;

  template <class Tile, class Team>
  class Reader {
    using T = typename Tile::Element;
    static constexpr int rounds = (Tile::rows + Team::size - 1) / Team::size;

   public:
    GW_DEVICE Reader(const Source<T>& from, Window at) {
      if constexpr (IsGathered) table_ = &from.table;
      if constexpr (!IsGathered) table_ = &from;
#pragma unroll
      for (int round = 0; round < rounds; ++round) {
        const int line = at.row + entry(round) * Tile::span;
        const bool inside = entry(round) < Tile::rows && line < at.rows && Tile::k_blocks > 0;
        int row = inside ? int(u32(line) / Tile::block_rows) : -1;
        if constexpr (IsGathered) row = row < 0 ? -1 : from.source_of(row);
        exists_[round] = row >= 0;
        sources_[round] = table_->address(at.batch, row, at.col);
      }
    }

    GW_DEVICE void advance() {
#pragma unroll
      for (const T*& source : sources_) source += table_->col_stride;
    }

    GW_DEVICE void issue(u32 stage, u32) const {
      const u32 to = scales_of_stage<Tile>(stage) + Tile::place;
#pragma unroll
      for (int round = 0; round < rounds; ++round) {
        if (entry(round) >= Tile::rows) continue;
        if constexpr (same<T, float>) {
          ptx::copy_async<4>(to + 4 * entry(round), sources_[round], exists_[round]);
        } else {
          ptx::store_shared(to + 4 * entry(round),
                            exists_[round] ? ptx::widen(ptx::load_global(sources_[round])) : 0.0f);
          ptx::fence_block();  // the wait for cp.async then covers this store too
        }
      }
    }

    GW_DEVICE int whole_tiles() const { return ~0u >> 1; }
    GW_DEVICE void issue_whole(u32 to, int part, int) const {
      if (part == 0) issue(to, 0);
    }

    static GW_DEVICE void prepare(u32, const Source<T>&) {}

   private:
    static GW_DEVICE int entry(int round) { return round * Team::size + Team::rank(); }

    const Tensor<T>* table_;
    const T* sources_[rounds];
    bool exists_[rounds];
  };
};

// The fold. Own says where each side's scales lie among a stage's, and their span, which is 0 for a side that has none.
template <class Own>
struct BlockScales {
  static constexpr bool waits = true;

  template <class Left, class Right>
  struct OfStage {
    u32 scales;
    Left left;
    Right right;

    template <class Mma, int Rows, int Cols, class Accumulators, class Multiply>
    GW_DEVICE void add(Accumulators& acc, int strip, int col, Multiply multiply) const {
      constexpr Patch<Rows, Cols> own = {};
      const int warp_row = same<Mma, Wgmma> ? ptx::thread_index() % 128 / 32 * 16 : 0;
      const auto by_row = RowValues<Rows>::from([&](int down, int i) {
        return scale<Own::left_span>(scales + Own::left_place, left(strip + down) + warp_row, own.row_of(0, i));
      });
      const auto by_column = Values<16, Cols>::from([&](int, int i) {
        return scale<Own::right_span>(scales + Own::right_place, right(col + i / 4 * 8), own.col_of(i % 2));
      });
      Values<Rows, Cols> part = {};
      multiply(part);
      Mma::template wait<0>(part);
      part.each([&](int down, int i) {
        float& sum = acc.at[strip + down][col / 2 + i];
        sum = ptx::fma(part.at[down][i], element(by_row, down, i) * by_column.at[0][i], sum);
      });
    }
  };

  template <class Tiles, class Left, class Right>
  static GW_DEVICE OfStage<Left, Right> of(const Tiles& tiles, Left left, Right right) {
    return {scales_of_stage<Own>(tiles.left.address()), left, right};
  }

 private:
  // That of a line of the tile. A span of more than one line is a multiple of 16, so then `first` alone decides.
  template <int Span>
  static GW_DEVICE float scale(u32 scales, u32 first, u32 further) {
    if constexpr (Span == 0) return 1;
    if constexpr (Span != 0) return ptx::load_shared<float>(scales + 4 * (Span == 1 ? first + further : first / Span));
  }
};

}  // namespace gw
