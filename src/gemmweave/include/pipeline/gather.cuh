// A kind of copy whose tile has rows from anywhere, which TMA cannot load. They are whole chunks of 16 bytes.
#pragma once

#include <groups.cuh>
#include <pipeline/copy.cuh>

namespace gw {

struct Gather : CpAsync<16> {
  template <class T>
  using Source = Gathered<T>;

  // A thread keeps its column of chunks, and looks its rows up once for all of K.
  template <class Tile, class Team>
  class Reader {
    using T = typename Tile::Element;
    static constexpr int across = Tile::cols / Tile::chunk, down = Team::size / across;
    static constexpr int rounds = (Tile::rows + down - 1) / down;
    static_assert(!Tile::transposed && Team::size % across == 0 && down % 8 == 0);

   public:
    GW_DEVICE Reader(const Gathered<T>& from, Window at)
        : origin_(from.table.data + at.col + col()),
          pitch_(from.table.row_stride),
          cols_left_(at.cols - at.col - col()) {
#pragma unroll
      for (int round = 0; round < rounds; ++round) {
        const int row = at.row + round * down + line();
        sources_[round] = row < at.rows ? from.source_of(row) : -1;
      }
    }

    GW_DEVICE void advance() { origin_ += Tile::cols, cols_left_ -= Tile::cols; }
    GW_DEVICE void issue(u32 to, u32) const { issue_whole(to, 0, 1); }
    GW_DEVICE int whole_tiles() const { return ~0u >> 1; }  // none takes longer than another

    GW_DEVICE void issue_whole(u32 to, int part, int parts) const {
#pragma unroll
      for (int round = 0; round < rounds; ++round) {
        if (round * parts / rounds != part || (Tile::rows % down && round * down + line() >= Tile::rows)) continue;
        const bool inside = sources_[round] >= 0 && cols_left_ > 0;
        const u32 place = Tile::unswizzled(round * down, 0) + Tile::offset(line(), col());
        ptx::copy_async<16>(to + place, origin_ + sources_[round] * pitch_, inside);
      }
    }

    static GW_DEVICE void prepare(u32, const Gathered<T>&) {}
    static GW_DEVICE void hand_over(u32 barrier) { ptx::copy_async_arrive(barrier); }

   private:
    static GW_DEVICE int line() { return u32(Team::rank()) / across; }
    static GW_DEVICE int col() { return u32(Team::rank()) % across * Tile::chunk; }

    const T* origin_;
    i64 pitch_;
    int cols_left_, sources_[rounds];
  };
};

}  // namespace gw
