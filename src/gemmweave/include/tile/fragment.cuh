// Matrices in a warp's registers. wgmma and mma.sync lay their accumulators out alike, so all of this serves both.
#pragma once

#include <epilogue/math.cuh>
#include <tile/shared.cuh>

namespace gw {

// The part of a matrix that a warp is working on: Rows x Cols from (row, col), clipped at (rows, cols).
template <int Rows, int Cols>
struct Patch {
  int batch, row, col, rows, cols;
  int strip = 0, first = 0;  // its place among the warp's strips and columns, known once loops are unrolled
  bool looped = false;       // `col` is a run-time value, and all of the columns lie inside

  // Where this lane's value `i` of the 16-row strip `down` lies. Values come in pairs of neighbours in a row;
  // two pairs, eight rows apart, make this lane's share of eight columns.
  GW_DEVICE int row_of(int down, int i) const { return row + 16 * down + 8 * (i / 2 % 2) + (lane() >> 2); }
  GW_DEVICE int col_of(int i) const { return col + 8 * (i / 4) + i % 2 + 2 * (lane() & 3); }

  template <int Width>
  GW_DEVICE Patch<Rows, Width> columns(int from) const {
    return {batch, row, col + from, rows, cols, strip, first + from, looped};
  }
};

// fp32 values, in the layout of the tensor cores' accumulators.
template <int Rows, int Cols>
struct Values {
  static constexpr int strips = Rows / 16, count = Cols / 2;
  float at[strips][count];

  // Calls visit(strip, i) for each of a lane's values.
  template <class Visit>
  static GW_DEVICE void each(Visit visit) {
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
#pragma unroll
      for (int i = 0; i < count; ++i) visit(strip, i);
    }
  }

  template <class F>
  static GW_DEVICE Values from(F value) {
    Values made;
    each([&](int strip, int i) GW_INLINE { made.at[strip][i] = value(strip, i); });
    return made;
  }

  template <int Width>
  GW_DEVICE Values<Rows, Width> columns(int first) const {
    return Values<Rows, Width>::from([&](int strip, int i) { return at[strip][first / 2 + i]; });
  }

  template <int Height>
  GW_DEVICE Values<Height, Cols> rows(int first_strip) const {
    return Values<Height, Cols>::from([&](int strip, int i) { return at[first_strip + strip][i]; });
  }

  // Adds `part` to the values from this strip and column on.
  template <int Height, int Width>
  GW_DEVICE void add(const Values<Height, Width>& part, int first_strip = 0, int first = 0) {
    part.each([&](int strip, int i) { at[first_strip + strip][first / 2 + i] += part.at[strip][i]; });
  }

  // As a whole layer that a later epilogue needs unrounded. Padding past Cols is dropped, and read as 0.
  template <int Width>
  GW_DEVICE void write(Patch<Rows, Width> patch, const Values<Rows, Width>& values) {
    values.each([&](int strip, int i) {
      if (patch.col / 2 + i < count) at[strip][patch.col / 2 + i] = values.at[strip][i];
    });
  }

  template <int Width>
  GW_DEVICE Values<Rows, Width> read(Patch<Rows, Width> patch) const {
    return Values<Rows, Width>::from(
        [&](int strip, int i) { return patch.col / 2 + i < count ? at[strip][patch.col / 2 + i] : 0.0f; });
  }
};

// One value for each row, the same in every column.
template <int Rows, class T = float>
struct RowValues {
  T at[Rows / 16][2];

  // value(strip, i) gives that of the row whose first element, among a lane's Values, is at[strip][i].
  template <class F>
  static GW_DEVICE RowValues from(F value) {
    RowValues made;
#pragma unroll
    for (int r = 0; r < Rows / 8; ++r) made.at[r / 2][r % 2] = value(r / 2, r % 2 * 2);
    return made;
  }
};

// A layer of one column, for a wider one to broadcast.
template <int Rows, int Cols>
GW_DEVICE RowValues<Rows> first_column(const Values<Rows, Cols>& values) {
  return RowValues<Rows>::from([&](int strip, int i) { return shuffle(values.at[strip][i], lane() & ~3); });
}

// A left operand of Width columns, padded with zeros to whole steps of 32 bytes. Eight consecutive accumulators,
// packed in 16-bit pairs, are exactly one step's four registers: a layer feeds the next with no shuffle.
// With Relu, `write` applies one while it rounds, which costs nothing.
template <class T, int Rows, int Width, bool Relu = false>
struct Fragment {
  static constexpr int strips = Rows / 16, step = 32 / sizeof(T), steps = Width ? (Width + step - 1) / step : 1;
  static_assert(is_16_bit<T> || is_fp8<T> || is_32_bit<T>, "no tensor-core instruction takes this type");
  u32 at[strips][4 * steps];

  template <class Tile>
  static GW_DEVICE Fragment load(Ready<Tile> tile) {
    Fragment loaded;
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
#pragma unroll
      for (int k = 0; k < steps; ++k) tile.from(16 * strip, k * step).load_operand(loaded.at[strip] + 4 * k);
    }
    return loaded;
  }

  template <int Cols>
  GW_DEVICE void write(Patch<Rows, Cols> patch, const Values<Rows, Cols>& values) {
    write_from(patch.col, patch, values);
  }

  // Rounds `values` into the columns from `first` on. Past its edge the patch holds epilogue(0), which may
  // be NaN or infinite, so a weight's zero padding alone would not cancel it.
  template <int Cols>
  GW_DEVICE void write_from(int first, Patch<Rows, Cols> patch, const Values<Rows, Cols>& values) {
    static_assert(Cols % step == 0);
#pragma unroll
    for (int strip = 0; strip < strips; ++strip) {
      const auto value = [&](int i) {
        const bool inside = patch.looped || patch.col + 8 * (i / 4 + 1) <= patch.cols || patch.col_of(i) < patch.cols;
        return inside ? values.at[strip][i] : 0.0f;
      };
      const auto pair = [&](int p) { return packed(value(2 * p), value(2 * p + 1)); };
      const auto word = [&](int i) { return as_operand<T>(ptx::float_bits(Relu ? relu(value(i)) : value(i))); };
#pragma unroll
      for (int r = 0; r < Cols / step * 4; r += 2) {
        if (first / step * 4 + r >= 4 * steps) continue;
        u32* const to = at[strip] + first / step * 4 + r;
        if constexpr (is_16_bit<T>) {
          to[0] = pair(r), to[1] = pair(r + 1);
        } else if constexpr (is_32_bit<T>) {
          spread_pair(to[r % 4 ? -1 : 0], to[r % 4 ? 1 : 2], word(r), word(r + 1));
          continue;
        } else {
          gather_fours(to, pair(2 * r) | pair(2 * r + 1) << 16, pair(2 * r + 2) | pair(2 * r + 3) << 16);
        }
        // Pinned, or the conversion drifts to its use and the floats stay in registers until then.
        ptx::pin(to[0]), ptx::pin(to[1]);
      }
    }
  }

  // As an epilogue's operand, such as a residual.
  template <int Cols>
  GW_DEVICE Values<Rows, Cols> read(Patch<Rows, Cols> patch) const {
    static_assert(is_16_bit<T>);
    return Values<Rows, Cols>::from([&](int strip, int i) {
      const int pair = patch.col / 4 + i / 2;
      return pair < 4 * steps ? ptx::widen(T{u16(at[strip][pair] >> 16 * (i % 2))}) : 0.0f;
    });
  }

 private:
  static GW_DEVICE u32 packed(float low, float high) {
    if constexpr (is_32_bit<T>) return 0;  // which is never packed
    if constexpr (!is_32_bit<T>) return Relu ? ptx::pack_relu<T>(low, high) : ptx::pack<T>(low, high);
  }

  // Of eight 32-bit columns, a lane has two neighbours, and needs the one of its number and the one four further on.
  static GW_DEVICE void spread_pair(u32& near, u32& far, u32 even, u32 odd) {
    const bool is_odd = lane() & 1, is_late = lane() & 2;
    const int holder = (lane() & ~3) + 2 * is_odd + is_late;
    const u32 one = ptx::shuffle(is_late ? odd : even, holder), other = ptx::shuffle(is_late ? even : odd, holder ^ 2);
    near = is_odd ? other : one, far = is_odd ? one : other;
    ptx::pin(near), ptx::pin(far);
  }

  // An FP8 register holds four adjacent columns of 16, where a lane has two of the first eight (`near`) and two
  // of the last (`far`), each for both of its rows. So the four lanes of a row trade them.
  static GW_DEVICE void gather_fours(u32* rows, u32 near, u32 far) {
    const bool odd = lane() & 1, late = lane() & 2;
    const int holder = (lane() & ~3) + 2 * odd + late;
    const u32 one = ptx::shuffle(odd ? far : near, holder), other = ptx::shuffle(odd ? near : far, holder ^ 1);
    const u32 low = late ? other : one, high = late ? one : other;
    rows[0] = (low & 0xFFFF) | high << 16, rows[1] = low >> 16 | (high & 0xFFFF0000);
  }
};

// A warpgroup's left operand that wgmma reads from shared memory, so that it takes no registers.
template <class Tile>
struct Parked {
  static constexpr int step = Tile::step, steps = Tile::cols / step;
  Ready<Tile> tile;
};

// Several results of one epilogue.
template <class T, int N>
struct Results {
  static constexpr int count = N;
  T at[N];
  GW_DEVICE const T& operator[](int index) const { return at[index]; }
};

// The element (strip, i) of an epilogue's operand. A scalar, or one row's statistics, is the same for all.
template <class T>
GW_DEVICE T element(T uniform, int, int) {
  return uniform;
}

template <int Rows, class T>
GW_DEVICE T element(const RowValues<Rows, T>& values, int strip, int i) {
  return values.at[strip][i / 2 % 2];
}

template <int Rows, int Cols>
GW_DEVICE float element(const Values<Rows, Cols>& values, int strip, int i) {
  return values.at[strip][i];
}

// Applies a function of one element to a whole patch.
template <auto Epilogue, int Rows, int Cols, class... Operands>
GW_DEVICE auto map(Patch<Rows, Cols>, const Operands&... operands) {
  const auto one = [&](int strip, int i) { return Epilogue(element(operands, strip, i)...); };
  using Result = decltype(one(0, 0));
  if constexpr (same<Result, float>) {
    return Values<Rows, Cols>::from(one);
  } else {
    Results<Values<Rows, Cols>, Result::count> all;
    Values<Rows, Cols>::each([&](int strip, int i) GW_INLINE {
      const Result results = one(strip, i);
#pragma unroll
      for (int r = 0; r < Result::count; ++r) all.at[r].at[strip][i] = results[r];
    });
    return all;
  }
}

}  // namespace gw
