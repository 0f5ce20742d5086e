// A matrix in shared memory, in the swizzled layout that TMA writes and that wgmma and ldmatrix read.
#pragma once

#include <team.cuh>

namespace gw {

template <class T>
GW_DEVICE u32 bits_of(T element) {
  if constexpr (same<T, float>) return ptx::float_bits(element);
  if constexpr (!same<T, float>) return element.bits;
}

// A register of an operand of this type, as the tensor cores should get it.
template <class T>
GW_DEVICE u32 as_operand(u32 bits) {
  return same<T, tf32> ? ptx::round_to_tf32(bits) : bits;
}

// The inner axis, the contiguous one, is the columns unless Transposed. It is cut into panels that are
// Swizzle bytes wide and lie one after another. Within a panel, each row's 16-byte chunks are permuted so
// that eight rows of one chunk touch every bank once.
template <class T, int Rows, int Cols, int Swizzle, bool Transposed = false>
struct Tile {
  using Element = T;
  using Transpose = Tile<T, Cols, Rows, Swizzle, !Transposed>;  // the same bytes
  static constexpr int rows = Rows, cols = Cols, swizzle = Swizzle;
  static constexpr bool transposed = Transposed;
  static constexpr int inner = Transposed ? Rows : Cols, outer = Transposed ? Cols : Rows;
  static constexpr int panel = Swizzle / sizeof(T), panel_bytes = outer * Swizzle;
  static constexpr int bytes = Rows * Cols * sizeof(T), alignment = 8 * Swizzle;
  static constexpr int chunk = 16 / sizeof(T), step = 2 * chunk;  // tensor cores take K in steps

  static_assert(Swizzle == 32 || Swizzle == 64 || Swizzle == 128);
  static_assert(inner % panel == 0 && outer % 8 == 0);

  // The offset that hardware is given: it applies the swizzle itself.
  static GW_DEVICE u32 unswizzled(u32 o, u32 i) {
    return i / panel * panel_bytes + o * Swizzle + i % panel * sizeof(T);
  }

  static GW_DEVICE u32 offset(u32 o, u32 i) {
    const u32 at = unswizzled(o, i);
    return at ^ (at >> 7 & (Swizzle / 16 - 1)) << 4;
  }

  // This lane's row for ldmatrix or stmatrix on the four 8x8 matrices at (row, col). They are numbered
  // down the rows first, as a left operand's registers are, or along the columns first.
  template <bool RowsFirst = true>
  static GW_DEVICE u32 matrices(u32 row, u32 col) {
    const u32 first = lane() >> 3 & 1, second = lane() >> 4;
    const u32 down = RowsFirst ? first : second, along = RowsFirst ? second : first;
    const u32 o = Transposed ? col : row, i = Transposed ? row : col;
    // The swizzle repeats every eight rows. Keeping the block's own offset out of it makes that a constant.
    return unswizzled(o, i - i % panel) +
           offset((lane() & 7) + 8 * (Transposed ? along : down), i % panel + chunk * (Transposed ? down : along));
  }
};

// A tile whose copy has been waited for, seen from (row, col). Only this can be read.
template <class Tile>
class Ready {
 public:
  using Layout = Tile;

  GW_DEVICE u32 address() const { return address_; }

  // The offset of (row, col) within the tile, as wgmma wants it.
  GW_DEVICE u32 offset() const {
    return Tile::transposed ? Tile::unswizzled(col_, row_) : Tile::unswizzled(row_, col_);
  }

  GW_DEVICE Ready from(int down, int along) const { return {address_, row_ + down, col_ + along}; }
  GW_DEVICE Ready in_next_tile() const { return {address_ + Tile::bytes, row_, col_}; }
  GW_DEVICE auto transposed() const { return Ready<typename Tile::Transpose>(address_, col_, row_); }

  template <bool RowsFirst = true>
  GW_DEVICE void load_matrices(u32* registers) const {
    if constexpr (Tile::transposed && Tile::chunk == 4) {  // ldmatrix transposes only 16-bit elements
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const u32 down = 8 * (RowsFirst ? r % 2 : r / 2), along = 4 * (RowsFirst ? r / 2 : r % 2);
        const u32 offset = Tile::offset(along + (lane() & 3), row_ + down + (lane() >> 2));
        registers[r] = ptx::load_shared<u32>(address_ + Tile::unswizzled(col_, 0) + offset);
      }
    } else {
      ptx::load_matrices<Tile::transposed>(registers, address_ + Tile::template matrices<RowsFirst>(row_, col_));
    }
  }

  // The same, for the tensor cores.
  template <bool RowsFirst = true>
  GW_DEVICE void load_operand(u32* registers) const {
    load_matrices<RowsFirst>(registers);
#pragma unroll
    for (int r = 0; r < 4; ++r) registers[r] = as_operand<typename Tile::Element>(registers[r]);
  }

 private:
  friend class Landed;
  template <class>
  friend class Ready;
  GW_DEVICE Ready(u32 address, int row, int col) : address_(address), row_(row), col_(col) {}

  u32 address_;
  int row_, col_;
};

// Shared memory whose writes have been waited for. Only the classes that do such a wait can make one.
class Landed {
 public:
  template <class Tile>
  GW_DEVICE Ready<Tile> tile(u32 offset = 0) const {
    return {address_ + offset, 0, 0};
  }

 private:
  template <class>
  friend class Ring;
  template <class, class, class>
  friend class Slot;
  template <class, class...>
  friend class Multistage;
  template <class>
  friend class Parking;
  template <class>
  friend class Held;
  template <class>
  friend class Converted;
  GW_DEVICE explicit Landed(u32 address) : address_(address) {}

  u32 address_;
};

}  // namespace gw
