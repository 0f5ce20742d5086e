// A kind of copy for a chain's input whose rows start anywhere, as 13 or 63 columns of 16 bits do.
//
// cp.async needs aligned addresses. So it copies the aligned chunks of 16 bytes that cover each row, and the row lands
// shifted by up to 15 bytes. Lanes undo that shift as they read their elements.
#pragma once

#include <pipeline/copy.cuh>
#include <tile/fragment.cuh>

namespace gw {

// Rows of Pitch bytes, without a swizzle, and then a word for each row's shift.
template <class T, int Rows, int Cols, int Pitch>
struct CoverTile {
  using Element = T;
  static constexpr int rows = Rows, cols = Cols, pitch = Pitch, shifts = Rows * Pitch;
  static constexpr int bytes = shifts + 4 * Rows, alignment = 16;
  static constexpr u32 chunks = (Cols * sizeof(T) + 31 - sizeof(T)) / 16;  // that a row may touch
  static_assert(16 * chunks <= Pitch && Pitch % 16 == 0);
};

struct Cover : CpAsync<16> {
  template <class Tile, class Team>
  class Reader {
    using T = typename Tile::Element;

   public:
    GW_DEVICE Reader(const Tensor<T>& from, Window at)
        : first_((const u8*)(from.data + at.batch * from.batch_stride)), pitch_(from.row_stride * sizeof(T)), at_(at) {}

    GW_DEVICE void issue(u32 to, u32) const {
      const u8* const end = first_ + (at_.rows - 1) * pitch_ + Tile::cols * sizeof(T);
#pragma unroll
      for (u32 first = 0; first < Tile::rows * Tile::chunks; first += Team::size) {
        const u32 down = (first + Team::rank()) / Tile::chunks, along = (first + Team::rank()) % Tile::chunks * 16;
        if (down >= Tile::rows) break;
        const u8* const row = first_ + (at_.row + down) * pitch_;
        const u32 shift = u64(row) % 16, place = to + down * Tile::pitch + along;
        const u8* const source = row - shift + along;
        const bool wanted = at_.row + int(down) < at_.rows && along < shift + Tile::cols * sizeof(T);
        if (wanted && (source < first_ || source + 16 > end)) {
          copy_edge(place, source, end);
        } else {
          ptx::copy_async<16>(place, source, wanted);
        }
        if (along == 0) ptx::store_shared(to + Tile::shifts + 4 * down, shift);
      }
      Team::sync();  // for the plain stores
    }

    static GW_DEVICE void prepare(u32 barrier, const Tensor<T>&) { ptx::barrier_init(barrier, Team::size); }
    static GW_DEVICE void close(u32 barrier) { ptx::copy_async_arrive(barrier); }

   private:
    // A chunk that sticks out of the matrix, at its start or its end.
    GW_DEVICE void copy_edge(u32 to, const u8* from, const u8* end) const {
#pragma unroll 1
      for (int e = 0; e < 16; ++e) {
        ptx::store_shared(to + e, first_ <= from + e && from + e < end ? ptx::load_global(from + e) : u8(0));
      }
    }

    const u8* first_;
    i64 pitch_;
    Window at_;
  };
};

template <class Left, class T, int Rows, int Cols, int Pitch>
GW_DEVICE Left read_fragment(Ready<CoverTile<T, Rows, Cols, Pitch>> tile) {
  constexpr int count = 4 / sizeof(T);  // elements in a register
  Left left = {};
#pragma unroll
  for (int r = 0; r < Rows / 8; ++r) {
    const u32 down = 8 * r + (lane() >> 2), shift = ptx::load_shared<u32>(tile.address() + Rows * Pitch + 4 * down);
    const u32 mine = tile.address() + down * Pitch + shift + 4 * (lane() & 3);
#pragma unroll
    for (int chunk = 0; chunk < 2 * Left::steps; ++chunk) {
#pragma unroll
      for (int e = 0; e < count; ++e) {
        if ((4 * chunk + (lane() & 3)) * count + e >= Cols) continue;
        const u32 bits = bits_of(ptx::load_shared<T>(mine + 16 * chunk + e * sizeof(T)));
        left.at[r / 2][2 * chunk + r % 2] |= as_operand<T>(bits) << 32 / count * e;
      }
    }
  }
  return left;
}

template <class Left, class Tile>
GW_DEVICE Left read_fragment(Ready<Tile> tile) {
  return Left::load(tile);
}

}  // namespace gw
