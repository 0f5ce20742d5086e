// The fold of block-scaled FP8: each k-block's sums are multiplied by the scales of their row and of their column.
//
// Scales have any strides, so the warps that multiply load them straight from global memory. Lanes that need the same
// scales share that work. Each loads those of another of four k-blocks, a whole round before they are needed, and a
// shuffle hands them out.
#pragma once

#include <gemm/operands.cuh>
#include <groups.cuh>
#include <mma/fold.cuh>

namespace gw {

constexpr int scale_block = 128, scale_round = 4;

// Count lines of one array of scales, whose columns are the k-blocks. A line of -1 reads as zeros.
template <class Own, int Count>
class ScaleLines {
  using T = typename Own::Element;

 public:
  // line(i) gives each line of the codes, of which there are `lines`. This lane loads the k-block `turn` of each round.
  template <class From, class Line>
  GW_DEVICE ScaleLines(const From& from, int batch, int lines, int first_k_block, int turn, Line line)
      : from_(table_of(from)), batch_(batch), k_block_(first_k_block + turn) {
#pragma unroll
    for (int i = 0; i < Count; ++i) lines_[i] = line(i) < lines ? source_of(from, u32(line(i)) / Own::block_rows) : -1;
    load();
  }

  GW_DEVICE void next_round() {
#pragma unroll
    for (int i = 0; i < Count; ++i) now_[i] = ptx::widen(coming_[i]);
    k_block_ += scale_round;
    load();
  }

  GW_DEVICE float from_lane(int i, int holder) const { return shuffle(now_[i], holder); }

 private:
  static GW_DEVICE const Tensor<T>& table_of(const Tensor<T>& from) { return from; }
  static GW_DEVICE const Tensor<T>& table_of(const Gathered<T>& from) { return from.table; }
  static GW_DEVICE int source_of(const Tensor<T>&, int line) { return line; }
  static GW_DEVICE int source_of(const Gathered<T>& from, int line) { return from.source_of(line); }

  GW_DEVICE void load() {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const bool inside = lines_[i] >= 0 && k_block_ < Own::k_blocks;
      coming_[i] = inside ? ptx::load_global(from_.address(batch_, lines_[i], k_block_)) : T{};
    }
  }

  const Tensor<T>& from_;
  const int batch_;
  int k_block_, lines_[Count];
  T coming_[Count];
  float now_[Count] = {};
};

// Each of the next three has the scales of one operand, for a warp's part of a tile:
//
//   next_round(), take(turn)   the second makes those of that k-block of the round the current ones
//   of(place, i)               the scale of a lane's value i, in the strip or from the column on that `place` says

// Those of the accumulators' rows. The four lanes of a row take turns.
template <class Own>
struct RowScales : ScaleLines<Own, 2 * Own::extent> {
  float current[2 * Own::extent];

  template <class From, class Tile>
  GW_DEVICE RowScales(const From& from, Tile tile, int first_k_block)
      : ScaleLines<Own, 2 * Own::extent>(from, tile.top.batch, tile.top.rows, first_k_block, lane() & 3,
                                         [&](int i) { return tile.strip(i / 2).row_of(0, 2 * (i % 2)); }) {}

  GW_DEVICE void take(int turn) {
#pragma unroll
    for (int i = 0; i < 2 * Own::extent; ++i) current[i] = this->from_lane(i, (lane() & ~3) + turn);
  }

  GW_DEVICE float of(int strip, int i) const { return current[2 * strip + i / 2 % 2]; }
};

// One for each column. Lanes four apart have the same columns.
template <class Own>
struct ColumnScales : ScaleLines<Own, Own::extent / 4> {
  float current[Own::extent / 4];

  template <class From, class Tile>
  GW_DEVICE ColumnScales(const From& from, Tile tile, int first_k_block)
      : ScaleLines<Own, Own::extent / 4>(from, tile.top.batch, tile.top.cols, first_k_block, lane() >> 2 & 3,
                                         [&](int i) { return tile.top.col_of(i / 2 * 4 + i % 2); }) {}

  GW_DEVICE void take(int turn) {
#pragma unroll
    for (int i = 0; i < Own::extent / 4; ++i) current[i] = this->from_lane(i, 4 * turn + (lane() & 3));
  }

  GW_DEVICE float of(int col, int i) const { return current[col / 4 + i / 4 * 2 + i % 2]; }
};

// One for each 128 columns. A tile may start within a block, so it has one for each of its spans of Own::span columns,
// which never straddle two. Each four lanes load those of one span.
template <class Own, int Spans = Own::extent / Own::span>
struct SpanScales : ScaleLines<Own, (Spans + 7) / 8> {
  float current[Spans];

  template <class From, class Tile>
  GW_DEVICE SpanScales(const From& from, Tile tile, int first_k_block)
      : ScaleLines<Own, (Spans + 7) / 8>(from, tile.top.batch, tile.top.cols, first_k_block, lane() & 3, [&](int i) {
          return tile.top.col + (8 * i + (lane() >> 2)) % Spans * Own::span;
        }) {}

  GW_DEVICE void take(int turn) {
#pragma unroll
    for (int span = 0; span < Spans; ++span) current[span] = this->from_lane(span / 8, 4 * (span % 8) + turn);
  }

  GW_DEVICE float of(int col, int i) const { return current[(col + 8 * (i / 4)) / Own::span]; }
};

struct Unscaled {
  static GW_DEVICE void next_round() {}
  static GW_DEVICE void take(int) {}
  static GW_DEVICE float of(int, int) { return 1; }
};

// Two weights' scales. The first has Extent strips or columns of the accumulators, and the second the rest.
template <int Extent, class First, class Second>
struct Beside {
  First first;
  Second second;

  GW_DEVICE void next_round() { first.next_round(), second.next_round(); }
  GW_DEVICE void take(int turn) { first.take(turn), second.take(turn); }
  GW_DEVICE float of(int place, int i) const {
    return place < Extent ? first.of(place, i) : second.of(place - Extent, i);
  }
};

template <int Extent, class First, class... Others>
GW_DEVICE auto beside(const First& first, const Others&... others) {
  if constexpr (sizeof...(Others) == 0) {
    return first;
  } else {
    return Beside<Extent, First, decltype(beside<Extent>(others...))>{first, beside<Extent>(others...)};
  }
}

template <class OfRows, class OfColumns>
class BlockScales {
 public:
  static constexpr bool waits = true;

  GW_DEVICE BlockScales(const OfRows& rows, const OfColumns& columns) : rows_(rows), columns_(columns) {}

  // The first share of a k-block has strip and column 0.
  template <class Mma, int Rows, int Cols, class Accumulators, class Multiply>
  GW_DEVICE void add(Accumulators& acc, int strip, int col, Multiply multiply) {
    Values<Rows, Cols> part = {};
    multiply(part);
    if (strip == 0 && col == 0) {
      if (turn_ == 0) rows_.next_round(), columns_.next_round();
      rows_.take(turn_), columns_.take(turn_);
      turn_ = (turn_ + 1) % scale_round;
    }
    Mma::template wait<0>(part);
    part.each([&](int down, int i) {
      float& sum = acc.at[strip + down][col / 2 + i];
      sum = ptx::fma(part.at[down][i], rows_.of(strip + down, i) * columns_.of(col + 8 * (i / 4), i % 4), sum);
    });
  }

 private:
  OfRows rows_;
  OfColumns columns_;
  u32 turn_ = 0;
};

}  // namespace gw
